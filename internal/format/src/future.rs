//! The events of profiled futures.

use super::interval::Interval;
use super::wire::{Reader, Writer, code};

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
        values.iter().fold(out, |out, &(name, value)| out.text(crate::wire::prefix(name, 64)).u64s(&[value])).0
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

    #[test]
    fn any_payload_fits_an_event() {
        let long = "€".repeat(5000);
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
