//! A snapshot of where tasks wait, as a `Catcher` writes it: in as many events as it takes.

use super::names::{Names, NamesWriter};
use super::wire::{Reader, Writer, code, pack};
use crate::{Await, Joins, Limit, Parked, Snapshot, Taken, Waited};

const JOINS: [Joins; 5] = [Joins::Nothing, Joins::Task, Joins::Job, Joins::QueuedJob, Joins::Unseen];
const NOTHING: u8 = 0;
const PARKED: u8 = 1;
const WAITED: u8 = 2;
const TAKEN: u8 = 3;
const JOB: u8 = 4;
/// The most kinds of length in one entry, so that it fits an event.
const MAX_LENGTHS: usize = 96;

#[derive(Debug)]
pub struct AwaitsV2;

impl AwaitsV2 {
    pub const NAME: &str = "pollcatch.AwaitsV2";
    /// The event that has no flags. All its awaits count as certain, and it saw no children.
    pub const NAME_V1: &str = "pollcatch.AwaitsV1";

    pub fn encode(snapshot: &Snapshot, names: &mut NamesWriter) -> Vec<Vec<u8>> {
        let limits = snapshot.limits.iter().fold(0, |bits, &limit| bits | 1 << limit as u8);
        let head = Writer::default().u64s(&[snapshot.run, snapshot.unix_ns as u64]).ints(&[snapshot.tasks, limits]);
        let head = head.u8(snapshot.sees_children.into()).u8(snapshot.sees_measured.into());
        let entry = |kind: u8, ints: &[u64]| Writer::default().u8(kind).ints(ints);
        let mut entries = vec![entry(NOTHING, &[])];
        for parked in &snapshot.parked {
            let out = entry(PARKED, &[parked.count, parked.woken, parked.active, parked.awaits.len() as u64]);
            entries.push(parked.awaits.iter().fold(out, |out, at| {
                let joins = code(&JOINS, &at.joins).into();
                out.ints(&[names.stack(&at.stack), joins, at.longest_ns / 1000, at.overdue, at.overdue_ns / 1000])
                    .u8(at.is_certain.into())
            }));
        }
        for waited in &snapshot.waited {
            let stacks = [&waited.stack, &waited.releaser, &waited.held_over].map(|stack| names.stack(stack));
            for lengths in waited.lengths.chunks(MAX_LENGTHS) {
                let out = entry(WAITED, &stacks).ints(&[
                    waited.is_for_pool.into(),
                    waited.max_ns / 1000,
                    waited.max_ago_ns / 1000,
                ]);
                let out = out.u8(waited.is_certain.into()).ints(&[lengths.len() as u64]);
                entries.push(lengths.iter().fold(out, |out, &(length, count)| out.ints(&[length / 1000, count])));
            }
        }
        for taken in &snapshot.taken {
            let stacks = [&taken.stack, &taken.releaser, &taken.taker].map(|stack| names.stack(stack));
            entries.push(entry(TAKEN, &stacks).ints(&[taken.ago_ns / 1000]));
        }
        entries.extend(snapshot.jobs.iter().map(|(stack, count)| entry(JOB, &[names.stack(stack), *count])));
        pack(&head.0, entries.into_iter().map(|entry| entry.0))
    }

    /// Adds a payload to the snapshot that it is a part of, or as a new one. `None` if the bytes are malformed.
    pub fn decode(name: &str, bytes: &[u8], names: &mut Names, snapshots: &mut Vec<Snapshot>) -> Option<()> {
        let input = &mut Reader(bytes);
        let (run, unix_ns, [tasks, limits]) = (input.u64()?, input.u64()? as i64, input.ints()?);
        let flag = |input: &mut Reader<'_>, in_v1: bool| {
            Some(if name == Self::NAME_V1 { in_v1 } else { input.u8()? & 1 != 0 })
        };
        let (sees_children, sees_measured) = (flag(input, false)?, flag(input, false)?);
        if snapshots.last().is_none_or(|last| (last.run, last.unix_ns) != (run, unix_ns)) {
            let limits = Limit::ALL.into_iter().filter(|&limit| limits & 1 << limit as u8 != 0).collect();
            snapshots.push(Snapshot {
                run,
                unix_ns,
                tasks,
                sees_children,
                sees_measured,
                limits,
                ..Snapshot::default()
            });
        }
        let (snapshot, nanos) = (snapshots.last_mut()?, |micros: u64| micros.saturating_mul(1000));
        let mut stack = |number: u64| names.stack(run, number);
        while let Some(kind) = input.u8() {
            match kind {
                NOTHING => {}
                PARKED => {
                    let [count, woken, active] = input.ints()?;
                    let awaits = input.list(|input| {
                        let [at, joins, longest, overdue, overdue_us] = input.ints()?;
                        let joins = *JOINS.get(usize::try_from(joins).ok()?)?;
                        Some(Await {
                            stack: stack(at),
                            joins,
                            is_certain: flag(input, true)?,
                            longest_ns: nanos(longest),
                            overdue,
                            overdue_ns: nanos(overdue_us),
                        })
                    })?;
                    snapshot.parked.push(Parked { count, woken, active, awaits });
                }
                WAITED => {
                    let ([at, releaser, held_over], [pool, max, ago]) = (input.ints()?.map(&mut stack), input.ints()?);
                    let is_certain = flag(input, true)?;
                    let lengths = input.list(|input| input.ints().map(|[length, count]| (nanos(length), count)))?;
                    let (is_for_pool, max_ns, max_ago_ns) = (pool != 0, nanos(max), nanos(ago));
                    snapshot.waited.push(Waited {
                        stack: at,
                        is_for_pool,
                        is_certain,
                        releaser,
                        held_over,
                        lengths,
                        max_ns,
                        max_ago_ns,
                    });
                }
                TAKEN => {
                    let [at, releaser, taker] = input.ints()?.map(&mut stack);
                    snapshot.taken.push(Taken { stack: at, releaser, taker, ago_ns: nanos(input.int()?) });
                }
                JOB => snapshot.jobs.push((stack(input.int()?), input.int()?)),
                _ => return None,
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pollcatch_stacks::{Frame, Stack};

    #[test]
    fn a_snapshot_of_any_size_comes_back_whole() {
        let stack = |number: u64| Stack::from_iter([Frame::new("", &format!("app::f{number}")).into()]);
        let at = |number| Await {
            stack: stack(number),
            joins: Joins::Job,
            is_certain: number % 2 == 0,
            longest_ns: 5000,
            overdue: 1,
            overdue_ns: 7000,
        };
        let waited =
            Waited { stack: stack(1), releaser: stack(2), lengths: vec![(1000, 3)], max_ns: 2000, ..Waited::default() };
        let snapshot = |groups: u64| Snapshot {
            run: 7,
            unix_ns: 9,
            tasks: 11,
            sees_children: true,
            sees_measured: false,
            limits: vec![Limit::Branches],
            parked: (0..groups)
                .map(|count| Parked { count, woken: 1, active: 2, awaits: vec![at(count), at(0)] })
                .collect(),
            waited: vec![waited.clone(); groups as usize],
            taken: vec![Taken { stack: stack(3), ago_ns: 4000, ..Taken::default() }; groups as usize],
            jobs: vec![(stack(4), 5); groups as usize],
        };
        for snapshot in [snapshot(0), snapshot(1000)] {
            let (mut writer, mut names, mut read) = (NamesWriter::default(), Names::default(), Vec::new());
            let payloads = AwaitsV2::encode(&snapshot, &mut writer);
            writer.take(7).iter().for_each(|payload| names.add(payload).unwrap());
            payloads
                .iter()
                .for_each(|payload| AwaitsV2::decode(AwaitsV2::NAME, payload, &mut names, &mut read).unwrap());
            assert!(read == [snapshot] && payloads.iter().all(|payload| payload.len() <= 2048));
        }
    }
}
