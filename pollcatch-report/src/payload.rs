//! The payloads of pollcatch's user events. `docs/formats.md` gives their layouts, which never change.

use crate::Activity;
use crate::wire::{Reader, Writer};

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

/// A stretch of time, with what a reader needs to place it on the file's clock, whichever that is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    /// Whether the ticks are monotonic nanoseconds, and not the timestamp counter's.
    pub monotonic: bool,
    /// The rate of the ticks. Never 0.
    pub ticks_per_second: u64,
    /// The start, in ticks.
    pub start: u64,
    /// The end, in ticks.
    pub end: u64,
    /// When the payload was written, in ticks.
    pub written: u64,
    /// The same moment, in monotonic nanoseconds.
    pub written_monotonic_ns: u64,
}

impl Interval {
    /// From the start to `ticks`, in nanoseconds.
    pub fn nanos_to(&self, ticks: u64) -> u64 {
        (ticks.saturating_sub(self.start) as f64 * 1e9 / self.ticks_per_second as f64) as u64
    }

    fn write(&self, out: Writer) -> Writer {
        out.u8(self.monotonic.into()).u64s(&[
            self.ticks_per_second,
            self.start,
            self.end,
            self.written,
            self.written_monotonic_ns,
        ])
    }

    fn read(input: &mut Reader<'_>) -> Option<Interval> {
        Some(Interval {
            monotonic: input.u8()? == 1,
            ticks_per_second: input.u64().filter(|&rate| rate > 0)?,
            start: input.u64()?,
            end: input.u64()?,
            written: input.u64()?,
            written_monotonic_ns: input.u64()?,
        })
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

const ACTIVITIES: [Activity; 4] = [Activity::Unknown, Activity::Blocked, Activity::OnCpu, Activity::Descheduled];

fn code<T: PartialEq>(table: &[T], value: &T) -> u8 {
    table.iter().position(|candidate| candidate == value).unwrap_or(0) as u8
}

impl<'a> PollV2<'a> {
    /// The event's name.
    pub const NAME: &'static str = "pollcatch.PollV2";

    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        let out = Writer::default().u64s(&[self.run, self.sequence]).u32(self.process_id).u32(self.thread_id);
        let out = self.interval.write(out).u8(u8::from(self.finished) | u8::from(self.excused) << 1);
        let out = out.u8(code(&ACTIVITIES, &self.activity));
        let out = out.u64s(&[self.threshold_ns, self.excused_ns, self.blocked_ns, self.cpu_ns, self.task_id]);
        out.text(self.thread_name).text(self.label).text(self.spawned_at).0
    }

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
}

/// Outermost polls, counted by how they were seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PollCounts {
    /// Tokio's tasks, through `instrument`.
    pub tasks: u64,
    /// Through the plain hook functions.
    pub hooks: u64,
    /// Wrapped futures.
    pub wrapped: u64,
    /// The root future of `#[pollcatch::main]` or `#[pollcatch::test]`.
    pub roots: u64,
}

impl PollCounts {
    fn to_array(self) -> [u64; 4] {
        [self.tasks, self.hooks, self.wrapped, self.roots]
    }

    /// All of them.
    pub fn total(self) -> u64 {
        self.to_array().into_iter().fold(0, u64::saturating_add)
    }

    /// Combines each count with the other's.
    pub fn zip(self, other: PollCounts, combine: fn(u64, u64) -> u64) -> PollCounts {
        PollCounts::from(std::array::from_fn(|kind| combine(self.to_array()[kind], other.to_array()[kind])))
    }
}

impl From<[u64; 4]> for PollCounts {
    fn from([tasks, hooks, wrapped, roots]: [u64; 4]) -> PollCounts {
        PollCounts { tasks, hooks, wrapped, roots }
    }
}

/// What a `Catcher` has seen since its previous event of this kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CoverageV1 {
    /// As in [`PollV2`].
    pub run: u64,
    /// The threshold in force.
    pub threshold_ns: u64,
    /// The sequence number of the first [`PollV2`] of the period.
    pub first_sequence: u64,
    /// The sequence number of the first one after it.
    pub next_sequence: u64,
    /// Long polls that were never written, because a queue was full.
    pub dropped: u64,
    /// The polls that started.
    pub polls: PollCounts,
    /// Whether `instrument` has put hooks on a runtime.
    pub task_hooks: bool,
}

impl CoverageV1 {
    /// The event's name.
    pub const NAME: &str = "pollcatch.CoverageV1";

    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        let out = Writer::default().u64s(&[
            self.run,
            self.threshold_ns,
            self.first_sequence,
            self.next_sequence,
            self.dropped,
        ]);
        out.u64s(&self.polls.to_array()).u8(self.task_hooks.into()).0
    }

    /// `None` if the bytes are malformed.
    pub fn decode(bytes: &[u8]) -> Option<CoverageV1> {
        let input = &mut Reader(bytes);
        Some(CoverageV1 {
            run: input.u64()?,
            threshold_ns: input.u64()?,
            first_sequence: input.u64()?,
            next_sequence: input.u64()?,
            dropped: input.u64()?,
            polls: [input.u64()?, input.u64()?, input.u64()?, input.u64()?].into(),
            task_hooks: input.u8()? & 1 != 0,
        })
    }
}

/// How a profiled future ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// It returned its output.
    Completed,
    /// It was dropped first.
    Cancelled,
    /// One of its polls panicked.
    Panicked,
}

const OUTCOMES: [Outcome; 3] = [Outcome::Completed, Outcome::Cancelled, Outcome::Panicked];
const UNMEASURED: u64 = u64::MAX;

/// The end of a profiled future.
#[derive(Clone, Debug, PartialEq)]
pub struct FutureV1<'a> {
    /// Counts the process's events of this kind.
    pub sequence: u64,
    /// How it ended.
    pub outcome: Outcome,
    /// How often it was polled.
    pub polls: u64,
    /// The time inside polls.
    pub busy_ns: u64,
    /// The time between polls, less `scheduled_ns`.
    pub idle_ns: u64,
    /// The longest poll.
    pub longest_ns: u64,
    /// The CPU time inside polls, if it was measured.
    pub cpu_ns: Option<u64>,
    /// The time from wakes to their polls, if it was measured.
    pub scheduled_ns: Option<u64>,
    /// Its label.
    pub label: &'a str,
    /// What its probes counted. The first 16 are kept, with 64 bytes of each name.
    pub values: Vec<(&'a str, u64)>,
}

impl<'a> FutureV1<'a> {
    /// The event's name.
    pub const NAME: &'static str = "pollcatch.FutureV1";

    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        let out = Writer(Vec::with_capacity(128)).u64s(&[self.sequence]).u8(code(&OUTCOMES, &self.outcome));
        let out = out.u64s(&[self.polls, self.busy_ns, self.idle_ns, self.longest_ns]);
        let out = out.u64s(&[self.cpu_ns, self.scheduled_ns].map(|nanos| nanos.unwrap_or(UNMEASURED)));
        let values = &self.values[..self.values.len().min(16)];
        let out = out.text(self.label).u8(values.len() as u8);
        values.iter().fold(out, |out, &(name, value)| out.text(crate::text::prefix(name, 64)).u64s(&[value])).0
    }

    /// `None` if the bytes are malformed.
    pub fn decode(bytes: &'a [u8]) -> Option<FutureV1<'a>> {
        let input = &mut Reader(bytes);
        let measured = |nanos: u64| (nanos != UNMEASURED).then_some(nanos);
        Some(FutureV1 {
            sequence: input.u64()?,
            outcome: *OUTCOMES.get(usize::from(input.u8()?))?,
            polls: input.u64()?,
            busy_ns: input.u64()?,
            idle_ns: input.u64()?,
            longest_ns: input.u64()?,
            cpu_ns: measured(input.u64()?),
            scheduled_ns: measured(input.u64()?),
            label: input.text()?,
            values: (0..input.u8()?).map(|_| Some((input.text()?, input.u64()?))).collect::<Option<_>>()?,
        })
    }
}

/// A poll of a profiled future that a sample hit. It is emitted on the polled thread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FuturePollV1<'a> {
    /// The poll.
    pub interval: Interval,
    /// The future's label.
    pub label: &'a str,
}

impl<'a> FuturePollV1<'a> {
    /// The event's name.
    pub const NAME: &'static str = "pollcatch.FuturePollV1";

    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        self.interval.write(Writer::default()).text(self.label).0
    }

    /// `None` if the bytes are malformed.
    pub fn decode(bytes: &'a [u8]) -> Option<FuturePollV1<'a>> {
        let input = &mut Reader(bytes);
        Some(FuturePollV1 { interval: Interval::read(input)?, label: input.text()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Interval = Interval {
        monotonic: false,
        ticks_per_second: 2_000_000_000,
        start: 10,
        end: 30,
        written: 50,
        written_monotonic_ns: 7,
    };

    fn poll(label: &str) -> PollV2<'_> {
        PollV2 {
            run: 1,
            sequence: 2,
            process_id: 3,
            thread_id: 4,
            interval: INTERVAL,
            finished: true,
            excused: false,
            activity: Activity::Descheduled,
            threshold_ns: 5,
            excused_ns: 6,
            blocked_ns: 7,
            cpu_ns: 8,
            task_id: 9,
            thread_name: label,
            label,
            spawned_at: label,
        }
    }

    #[test]
    fn v1_is_two_little_endian_counters() {
        let bytes = [2, 1, 0, 0, 0, 0, 0, 0, 4, 3, 0, 0, 0, 0, 0, 0];
        assert_eq!(PollV1 { before: 0x102, after: 0x304 }.encode(), bytes);
        assert_eq!(PollV1::decode(&bytes), Some(PollV1 { before: 0x102, after: 0x304 }));
        assert_eq!(PollV1::decode(&bytes[1..]), None);
    }

    #[test]
    fn v2_round_trips_and_every_cut_is_refused() {
        let bytes = poll("größe").encode();
        assert_eq!(PollV2::decode(&bytes), Some(poll("größe")));
        assert!((0..bytes.len()).all(|len| PollV2::decode(&bytes[..len]).is_none()));
    }

    #[test]
    fn any_payload_fits_an_event() {
        let long = "€".repeat(5000);
        let bytes = poll(&long).encode();
        assert!(bytes.len() <= 2048);
        assert_eq!(PollV2::decode(&bytes).unwrap().label, "€".repeat(170));

        let future = FutureV1 {
            sequence: 0,
            outcome: Outcome::Panicked,
            polls: 1,
            busy_ns: 2,
            idle_ns: 3,
            longest_ns: 4,
            cpu_ns: None,
            scheduled_ns: Some(0),
            label: &long,
            values: vec![(&long, 1); 300],
        };
        let bytes = future.encode();
        assert!(bytes.len() <= 2048);
        let read = FutureV1::decode(&bytes).unwrap();
        assert_eq!(
            (read.outcome, read.cpu_ns, read.scheduled_ns, read.values.len()),
            (Outcome::Panicked, None, Some(0), 16)
        );
    }
}
