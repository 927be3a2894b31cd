//! A long poll with its samples, as a `Catcher` writes it.

use super::interval::Interval;
use super::names::{Names, NamesWriter};
use super::wire::{ACTIVITIES, MAX_PAYLOAD_LEN, Reader, Writer, code};
use crate::poll::{Holder, Poll, PollSample, Shortage, Source, Span, Victim, Wait, WaitKind};
use asprof_jfr::ThreadState;

const SOURCES: [Source; 3] = [Source::Catcher, Source::Watched, Source::Busy];
const SHORTAGES: [Shortage; 3] = [Shortage::Cores, Shortage::Throttled, Shortage::Paused];
const FINISHED: u64 = 1;
const EXCUSED: u64 = 2;
const WAS_STUCK: u64 = 4;
const UNSAMPLED: u64 = 8;
const MEASURED: u64 = 16;
const SOUGHT_HOLDERS: u64 = 32;

/// A record that has been checked, but whose texts and stacks are still numbers.
#[derive(Clone, Debug, PartialEq)]
pub struct PollV4 {
    pub run: u64,
    pub thread_id: u64,
    pub interval: Interval,
    /// Counts the run's records from 0.
    pub sequence: u64,
    flags: u64,
    kinds: [u64; 3],
    ids: [u64; 4],
    times: [u64; 6],
    texts: [u64; 3],
    holders: Vec<[u64; 4]>,
    spans: Vec<Span>,
    samples: Vec<[u64; 6]>,
    driver_unpolled_ns: u64,
    victims: Vec<[u64; 5]>,
}

fn pick<T: Copy>(table: &[T], index: u64) -> Option<T> {
    table.get(usize::try_from(index).ok()?).copied()
}

impl PollV4 {
    pub const NAME: &str = "pollcatch.PollV4";
    /// The event that ends with the samples.
    pub const NAME_V3: &str = "pollcatch.PollV3";

    /// The poll's bytes. If they would not fit an event, the lightest samples and the spans are left out.
    pub fn encode(poll: &Poll, sequence: u64, interval: &Interval, names: &mut NamesWriter) -> Vec<u8> {
        let flags = [
            (poll.finished, FINISHED),
            (poll.excused, EXCUSED),
            (poll.was_stuck, WAS_STUCK),
            (poll.unsampled, UNSAMPLED),
            (poll.cpu_ns.is_some(), MEASURED),
            (poll.sought_holders, SOUGHT_HOLDERS),
        ];
        let flags = flags.iter().filter(|(is_set, _)| *is_set).map(|(_, bit)| bit).sum();
        let kinds = [code(&SOURCES, &poll.source), code(&ACTIVITIES, &poll.activity), code(&SHORTAGES, &poll.shortage)];
        let process = poll.process_id.unwrap_or(0).into();
        let [blocked, cpu, least] = [poll.blocked_ns, poll.cpu_ns, poll.least_ns].map(Option::unwrap_or_default);
        let mut out = interval
            .write(Writer::default().u64s(&[poll.run]))
            .ints(&[poll.thread_id, sequence, flags])
            .ints(&kinds.map(u64::from))
            .ints(&[process, poll.task_id.unwrap_or(0), poll.runtime.into(), poll.workers.into()])
            .ints(&[poll.threshold_ns, poll.excused_ns, blocked, cpu, poll.starved_ns, least])
            .ints(&[&poll.thread_name, &poll.label, &poll.spawned_at].map(|text| names.text(text.as_deref())))
            .ints(&[poll.holders.len().min(3) as u64]);
        for holder in poll.holders.iter().take(3) {
            let (name, stack) = (names.text(Some(&holder.thread_name)), names.stack(&holder.stack));
            out = out.ints(&[
                holder.thread_id,
                name,
                stack,
                u64::from(holder.certain) | u64::from(holder.is_waiting_writer) << 1,
            ]);
        }
        let spans = poll.spans.iter().fold(Writer::default().ints(&[poll.spans.len() as u64]), |out, span| {
            let out = out.text(&span.name).ints(&[span.fields.len() as u64]);
            span.fields.iter().fold(out, |out, (name, value)| out.text(name).text(value))
        });
        out.0.extend(if spans.0.len() <= MAX_PAYLOAD_LEN / 2 { spans.0 } else { vec![0] });

        let victims = &poll.victims[..poll.victims.len().min(Poll::MAX_VICTIMS)];
        let tail = victims.iter().fold(
            Writer::default().ints(&[poll.driver_unpolled_ns, victims.len() as u64]),
            |out, victim| {
                out.ints(&[
                    names.stack(&victim.stack),
                    names.text(victim.label.as_deref()),
                    victim.tasks,
                    victim.total_ns,
                    victim.max_ns,
                ])
            },
        );
        let mut sample = |sample: &PollSample| {
            let wait = sample.wait.as_ref();
            let state = wait.map_or(0, |wait| 1 + code(&WaitKind::ALL, &wait.kind)) << 1 | u8::from(sample.allowed);
            let at_us = sample.unix_ns.saturating_sub(poll.start_unix_ns).max(0) as u64 / 1000;
            let (stack, target) =
                (names.stack(&sample.stack), names.text(wait.and_then(|wait| wait.target.as_deref())));
            let ints = [stack, at_us, sample.weight_ns.div_ceil(1000), sample.count.into(), state.into(), target];
            (sample.weight_ns, Writer::default().ints(&ints).0)
        };
        let mut samples: Vec<(u64, Vec<u8>)> = poll.samples.iter().map(&mut sample).collect();
        samples.sort_by_key(|&(weight, _)| std::cmp::Reverse(weight));
        let mut len = out.0.len() + 2 + tail.0.len();
        samples.retain(|(_, bytes)| {
            len += bytes.len();
            len <= MAX_PAYLOAD_LEN
        });
        out = out.ints(&[samples.len() as u64]);
        out.0.extend(samples.into_iter().flat_map(|(_, bytes)| bytes).chain(tail.0));
        out.0
    }

    /// Reads the event with this name. `None` if the bytes are malformed.
    pub fn decode(name: &str, bytes: &[u8]) -> Option<PollV4> {
        let input = &mut Reader(bytes);
        let field = |input: &mut Reader<'_>| Some((input.text()?.into(), input.text()?.into()));
        Some(PollV4 {
            run: input.u64()?,
            interval: Interval::read(input)?,
            thread_id: input.int()?,
            sequence: input.int()?,
            flags: input.int()?,
            kinds: input.ints()?,
            ids: input.ints()?,
            times: input.ints()?,
            texts: input.ints()?,
            holders: input.list(Reader::ints)?,
            spans: input.list(|input| Some(Span { name: input.text()?.into(), fields: input.list(field)? }))?,
            samples: input.list(Reader::ints)?,
            driver_unpolled_ns: if name == Self::NAME { input.int()? } else { 0 },
            victims: if name == Self::NAME { input.list(Reader::ints)? } else { Vec::new() },
        })
    }

    /// The poll, without its texts and stacks.
    pub fn outline(&self, start_unix_ns: i64) -> Poll {
        let ([source, activity, shortage], [process, task, runtime, workers]) = (self.kinds, self.ids);
        let [threshold_ns, excused_ns, blocked, cpu, starved_ns, least] = self.times;
        let (has, source) = (|flag: u64| self.flags & flag != 0, pick(&SOURCES, source).unwrap_or(Source::Catcher));
        Poll {
            source,
            run: self.run,
            process_id: Some(process as u32),
            thread_id: self.thread_id,
            start_unix_ns,
            duration_ns: self.interval.nanos_to(self.interval.end),
            least_ns: (source != Source::Catcher).then_some(least),
            finished: has(FINISHED),
            was_stuck: has(WAS_STUCK),
            excused: has(EXCUSED),
            unsampled: has(UNSAMPLED),
            sought_holders: has(SOUGHT_HOLDERS),
            excused_ns,
            threshold_ns,
            activity: pick(&ACTIVITIES, activity).unwrap_or_default(),
            blocked_ns: has(MEASURED).then_some(blocked),
            cpu_ns: has(MEASURED).then_some(cpu),
            starved_ns,
            shortage: pick(&SHORTAGES, shortage).unwrap_or_default(),
            task_id: (task != 0).then_some(task),
            runtime: runtime as u32,
            workers: workers as u32,
            driver_unpolled_ns: self.driver_unpolled_ns,
            ..Poll::default()
        }
    }

    /// Adds the texts and stacks to its outline. Periodic samples that fell in it stay only if it has no stack.
    pub fn fill(self, poll: &mut Poll, names: &mut Names) {
        let run = self.run;
        [poll.thread_name, poll.label, poll.spawned_at] = self.texts.map(|text| names.text(run, text));
        poll.spans = self.spans;
        let holder = |[thread_id, name, stack, flags]: [u64; 4]| Holder {
            thread_id,
            thread_name: names.text(run, name).unwrap_or_default(),
            stack: names.stack(run, stack),
            certain: flags & 1 != 0,
            is_waiting_writer: flags & 2 != 0,
        };
        poll.holders = self.holders.into_iter().map(holder).collect();
        let victim = |[stack, label, tasks, total_ns, max_ns]: [u64; 5]| Victim {
            stack: names.stack(run, stack),
            label: names.text(run, label),
            tasks,
            total_ns,
            max_ns,
        };
        poll.victims = self.victims.into_iter().map(victim).collect();
        if !poll.samples.is_empty() && self.samples.iter().all(|&[stack, ..]| stack == 0) {
            return poll.weigh_by_time();
        }
        let sample = |[stack, at_us, weight_us, count, state, target]: [u64; 6]| {
            let kind = (state >> 1).checked_sub(1).map(|kind| pick(&WaitKind::ALL, kind).unwrap_or(WaitKind::Other));
            PollSample {
                unix_ns: poll.start_unix_ns.saturating_add_unsigned(at_us.saturating_mul(1000)),
                count: count as u32,
                state: Some(if kind.is_some() { ThreadState::Sleeping } else { ThreadState::Running }),
                stack: names.stack(run, stack),
                weight_ns: weight_us.saturating_mul(1000),
                wait: kind.map(|kind| Wait { kind, target: names.text(run, target) }),
                allowed: state & 1 != 0,
            }
        };
        poll.samples = self.samples.into_iter().map(sample).collect();
        poll.samples.sort_by_key(|sample| sample.unix_ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pollcatch_stacks::{Address, Frame, Module, Stack};
    use std::sync::Arc;

    const INTERVAL: Interval = Interval {
        monotonic: true,
        ticks_per_second: 1_000_000_000,
        start: 1,
        end: 9001,
        written: 9,
        written_monotonic_ns: 9,
    };

    fn stack(name: &str, offset: u64) -> Stack {
        let module = Module { path: "/srv/app".into(), build_id: "ab".into(), root: "/src".into(), is_program: true };
        let functions = vec![(name.into(), Some("src/a.rs".into()), 7), ("app::outer".into(), None, 0)];
        let mut frames = Frame::at(Some(Address { module: module.into(), offset }), functions);
        frames.push(Arc::new(Frame::cut()));
        frames.into_iter().collect()
    }

    fn poll(text: &str, samples: u64) -> Poll {
        let sample = |index: u64| PollSample {
            unix_ns: 1000 * index as i64,
            count: 2,
            state: Some(ThreadState::Sleeping),
            stack: stack(text, index),
            weight_ns: 1000 * (index + 1),
            wait: Some(Wait { kind: WaitKind::File, target: Some(text.into()) }),
            allowed: index == 1,
        };
        Poll {
            source: Source::Watched,
            run: 5,
            process_id: Some(6),
            duration_ns: 9000,
            least_ns: Some(8000),
            finished: true,
            label: Some(text.into()),
            shortage: Shortage::Paused,
            spans: vec![Span { name: "request".into(), fields: vec![("id".into(), text.into()); 3] }],
            holders: vec![Holder {
                thread_id: 3,
                thread_name: "t".into(),
                stack: stack("hold", 1),
                certain: true,
                is_waiting_writer: true,
            }],
            victims: vec![Victim {
                stack: stack("wait", 2),
                label: Some("get".into()),
                tasks: 3,
                total_ns: 9,
                max_ns: 4,
            }],
            driver_unpolled_ns: 77,
            samples: (0..samples).map(sample).collect(),
            ..Poll::default()
        }
    }

    fn read_back(poll: &Poll, keep_names: bool) -> (Poll, u64) {
        let (mut writer, mut names) = (NamesWriter::default(), Names::default());
        let bytes = PollV4::encode(poll, 0, &INTERVAL, &mut writer);
        assert!(
            bytes.len() <= MAX_PAYLOAD_LEN
                && (0..bytes.len()).all(|len| PollV4::decode(PollV4::NAME, &bytes[..len]).is_none())
        );
        for payload in writer.take(poll.run).iter().rev().filter(|_| keep_names) {
            assert!(payload.len() <= MAX_PAYLOAD_LEN && names.add(payload).is_some());
        }
        let record = PollV4::decode(PollV4::NAME, &bytes).unwrap();
        let mut read = record.outline(0);
        record.fill(&mut read, &mut names);
        (read, names.missing)
    }

    #[test]
    fn a_poll_comes_back_whole() {
        assert_eq!(read_back(&poll("größe", 3), true), (poll("größe", 3), 0));
    }

    #[test]
    fn any_poll_fits_an_event_and_keeps_its_heaviest_samples() {
        let (read, missing) = read_back(&poll(&"€".repeat(5000), 1000), true);
        assert_eq!((read.label.as_deref(), missing), (Some(&*"€".repeat(170)), 0));
        assert_eq!(read.samples.last().unwrap().weight_ns, 1_000_000);
    }

    #[test]
    fn lost_names_are_counted_and_the_stack_reads_as_cut() {
        let (read, missing) = read_back(&poll("f", 1), false);
        assert!(missing > 0 && read.samples[0].stack.is_cut());
    }
}
