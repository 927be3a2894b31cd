//! The polls of async-profiler-agent and of hooks alone, and those of a `Catcher` whose stacks were the library's.

use super::interval::Interval;
use super::wire::{ACTIVITIES, Reader};
use crate::poll::{Activity, Poll, Source};

/// A poll that a sample happened to hit, as async-profiler-agent writes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PollV1 {
    /// The timestamp counter before the poll.
    pub before: u64,
    /// The timestamp counter after it.
    pub after: u64,
}

impl PollV1 {
    /// The event's name.
    pub const NAME: &str = "tokio.PollcatchV1";

    /// Its bytes.
    pub fn encode(&self) -> [u8; 16] {
        (u128::from(self.after) << 64 | u128::from(self.before)).to_le_bytes()
    }

    /// `None` if the bytes are malformed.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Option<PollV1> {
        let both = u128::from_le_bytes(bytes.try_into().ok()?);
        Some(PollV1 { before: both as u64, after: (both >> 64) as u64 }).filter(|poll| poll.before <= poll.after)
    }
}

/// A poll over a `Catcher`'s threshold. An empty text and a task id of 0 mean none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PollV2<'a> {
    /// Random, and the same for all of one `Catcher`'s events.
    pub run: u64,
    /// Counts the run's records from 0.
    pub sequence: u64,
    /// The process.
    pub process_id: u32,
    /// The polled thread.
    pub thread_id: u32,
    /// The poll, or as much of it as has passed.
    pub interval: Interval,
    /// Whether it has ended.
    pub finished: bool,
    /// Whether it is long only by time that was allowed.
    pub excused: bool,
    /// What it mostly did.
    pub activity: Activity,
    /// The threshold in force.
    pub threshold_ns: u64,
    /// The time inside `allow_blocking`, or after the runtime's work was handed to another thread.
    pub excused_ns: u64,
    /// The estimated time blocked. 0 if the activity is unknown.
    pub blocked_ns: u64,
    /// The estimated time on a CPU. 0 if the activity is unknown.
    pub cpu_ns: u64,
    /// Tokio's id for the task.
    pub task_id: u64,
    /// The thread's name.
    pub thread_name: &'a str,
    /// The label of the wrapped future.
    pub label: &'a str,
    /// `file:line:column`.
    pub spawned_at: &'a str,
}

impl<'a> PollV2<'a> {
    /// The event's name.
    pub const NAME: &'static str = "pollcatch.PollV2";

    /// `None` if the bytes are malformed.
    pub fn decode(bytes: &'a [u8]) -> Option<PollV2<'a>> {
        let input = &mut Reader(bytes);
        let (run, sequence, process_id, thread_id) = (input.u64()?, input.u64()?, input.u32()?, input.u32()?);
        let (interval, flags) = (Interval::read(input)?, input.u8()?);
        Some(PollV2 {
            run,
            sequence,
            process_id,
            thread_id,
            interval,
            finished: flags & 1 != 0,
            excused: flags & 2 != 0,
            activity: ACTIVITIES.get(usize::from(input.u8()?)).copied().unwrap_or_default(),
            threshold_ns: input.u64()?,
            excused_ns: input.u64()?,
            blocked_ns: input.u64()?,
            cpu_ns: input.u64()?,
            task_id: input.u64()?,
            thread_name: input.text()?,
            label: input.text()?,
            spawned_at: input.text()?,
        })
    }

    /// The poll, without samples.
    pub fn to_poll(&self, start_unix_ns: i64) -> Poll {
        let text = |text: &str| (!text.is_empty()).then(|| text.into());
        let estimate = |nanos: u64| (self.activity != Activity::Unknown).then_some(nanos);
        let duration_ns = self.interval.nanos_to(self.interval.end);
        let is_starved = self.activity == Activity::Descheduled;
        let own_ns = self.blocked_ns.saturating_add(self.cpu_ns);
        Poll {
            source: Source::Catcher,
            run: self.run,
            process_id: Some(self.process_id),
            thread_id: self.thread_id.into(),
            thread_name: text(self.thread_name),
            start_unix_ns,
            duration_ns,
            finished: self.finished,
            excused: self.excused,
            excused_ns: self.excused_ns,
            threshold_ns: self.threshold_ns,
            activity: self.activity,
            blocked_ns: estimate(self.blocked_ns),
            cpu_ns: estimate(self.cpu_ns),
            starved_ns: if is_starved { duration_ns.saturating_sub(own_ns) } else { 0 },
            task_id: (self.task_id != 0).then_some(self.task_id),
            label: text(self.label),
            spawned_at: text(self.spawned_at),
            ..Poll::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn v1_is_two_little_endian_counters() {
        let bytes = [2, 1, 0, 0, 0, 0, 0, 0, 4, 3, 0, 0, 0, 0, 0, 0];
        assert_eq!(PollV1 { before: 0x102, after: 0x304 }.encode(), bytes);
        assert_eq!(PollV1::decode(&bytes), Some(PollV1 { before: 0x102, after: 0x304 }));
        assert_eq!(PollV1::decode(&bytes[1..]), None);
    }
}
