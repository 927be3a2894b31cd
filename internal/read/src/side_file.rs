//! `performance.pr`, the side file of the original pollcatch.

use super::clock;
use asprof_jfr::Chunk;
use pollcatch_format::wire::Reader;

/// A poll in a side file.
#[derive(Clone, Copy, Debug, PartialEq)]
struct SidePoll {
    thread_id: u32,
    start_ticks: u64,
    end_ticks: u64,
    end_monotonic_ns: u64,
    /// The calibration in force, as `mul` and `shift`.
    scale: Option<(u64, u32)>,
}

/// The polls of a side file that no chunk has taken yet.
#[derive(Debug, Default)]
pub struct SideFile {
    polls: Vec<SidePoll>,
}

impl SideFile {
    /// Reads every whole record. If the rest is not one, also returns its offset.
    pub fn parse(bytes: &[u8]) -> (SideFile, Option<usize>) {
        let (mut polls, mut first_scale, mut scale) = (Vec::new(), None, None);
        let mut rest = bytes;
        let mut next_record = |rest: &mut &[u8]| -> Option<()> {
            let (record, after) = rest.split_at_checked(Reader(rest).u32()? as usize)?;
            let record = &mut Reader(record);
            match (record.u32()?, record.u32()?) {
                (_, 0) => {
                    let (start_ticks, end_ticks, end_monotonic_ns) = (record.u64()?, record.u64()?, record.u64()?);
                    polls.push(SidePoll { thread_id: record.u32()?, start_ticks, end_ticks, end_monotonic_ns, scale });
                }
                (_, 1) => {
                    let (_src, _reference) = (record.u64()?, record.u64()?);
                    scale = Some((record.u64()?, record.u32().filter(|&shift| shift < 128)?));
                    first_scale = first_scale.or(scale);
                }
                _ => {}
            }
            *rest = after;
            Some(())
        };
        while next_record(&mut rest).is_some() {}
        for poll in &mut polls {
            poll.scale = poll.scale.or(first_scale);
        }
        (SideFile { polls }, (!rest.is_empty()).then(|| bytes.len() - rest.len()))
    }

    /// How many polls it holds.
    pub fn count(&self) -> usize {
        self.polls.len()
    }

    /// Removes the polls that overlap the chunk, and returns the thread, start and length of each.
    pub(crate) fn take_overlapping(&mut self, chunk: &Chunk<'_>) -> Vec<(u64, i64, u64)> {
        let chunk_end = chunk.start_unix_ns().saturating_add_unsigned(chunk.duration().as_nanos() as u64);
        let place = |poll: &SidePoll| {
            let ticks = poll.end_ticks.checked_sub(poll.start_ticks)?;
            let (end, nanos) = match (clock::may_be_monotonic(chunk), poll.scale) {
                (true, Some((mul, shift))) => {
                    (poll.end_monotonic_ns, ((u128::from(ticks) * u128::from(mul)) >> shift) as u64)
                }
                _ => (poll.end_ticks, (ticks as f64 * 1e9 / chunk.ticks_per_second() as f64) as u64),
            };
            let end = chunk.unix_ns(end as i64);
            let start = end.saturating_sub_unsigned(nanos);
            (start <= chunk_end && end >= chunk.start_unix_ns()).then_some((poll.thread_id.into(), start, nanos))
        };
        let mut taken = Vec::new();
        self.polls.retain(|poll| place(poll).map(|placed| taken.push(placed)).is_none());
        taken
    }
}
