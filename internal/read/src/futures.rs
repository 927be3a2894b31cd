//! Tabulates profiled futures by label.

use super::analysis::Analysis;
use super::clock;
use super::timeline::{StackSet, keep_newest};
use asprof_jfr::{Chunk, Error, Sample, StackId};
use foldhash::HashMap;
use pollcatch_analysis::{Lengths, Percentiles};
use pollcatch_format::{FuturePollV1, FutureV1, Outcome, Poll};
use pollcatch_stacks::Stack;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// How many of a thread's last samples are kept for a poll that ends in the next chunk.
const CARRIED: usize = 64;
/// How deep profiled futures are looked for around one sample.
const MAX_NESTING: usize = 256;
/// Half the least threshold. A `Catcher` samples no shorter poll.
const LEAST_CAUGHT_NS: u64 = 50_000;

/// The futures with one label. A time is `None` where no future measured it.
#[derive(Debug)]
pub struct FutureRow {
    /// The label.
    pub label: String,
    /// How many completed, were cancelled, and panicked.
    pub outcomes: [u64; 3],
    /// Each one's number of polls.
    pub polls: Option<Percentiles>,
    /// `total`, `busy`, `cpu`, `blocked`, `idle`, `scheduled` and `longest_poll`, by name.
    pub times: [(&'static str, Option<Percentiles>); 7],
    /// What probes counted, by name.
    pub values: Vec<(String, Percentiles)>,
    /// The stacks sampled inside their polls, with counts, the commonest first.
    pub stacks: Vec<(Stack, u64)>,
}

const TIMES: [&str; 7] = ["total", "busy", "cpu", "blocked", "idle", "scheduled", "longest_poll"];

#[derive(Debug, Default)]
struct LabelSums {
    outcomes: [u64; 3],
    polls: Lengths,
    times: [Lengths; 7],
    values: BTreeMap<String, Lengths>,
    stacks: HashMap<Stack, u64>,
}

/// A sampled poll, in a list ordered by start.
struct FuturePolls<'a> {
    start: i64,
    end: i64,
    label: &'a str,
    /// The nearest earlier one that contains its start.
    parent: Option<usize>,
}

/// The table, so far.
#[derive(Debug, Default)]
pub struct FutureTable {
    rows: BTreeMap<String, LabelSums>,
    stacks: StackSet,
    carried: Vec<(u64, i64, asprof_jfr::Stack, u32)>,
    /// A `Catcher`'s own samples are in its polls. They are matched at the end, with each thread's longer stretches.
    caught: Analysis,
    long_stretches: HashMap<u64, Vec<(i64, i64, String)>>,
    /// The lowest and highest sequence numbers of the current recording, and how many were read.
    sequence: Option<(u64, u64, u64)>,
    lost: u64,
}

impl FutureTable {
    /// Adds the chunk's futures and sampled polls for which `keep`, given the thread, time and label, is true.
    pub fn add_chunk(&mut self, chunk: &Chunk<'_>, keep: impl Fn(u64, i64, &str) -> bool) -> Result<(), Error> {
        if !chunk.continues_previous() {
            self.close_sequence();
            self.carried.clear();
        }
        let mut stretches: HashMap<u64, Vec<FuturePolls<'_>>> = HashMap::default();
        for event in chunk.user_events() {
            let event = event?;
            let wanted = |label: &str| keep(event.thread_id, chunk.unix_ns(event.ticks), label);
            match event.name {
                FutureV1::NAME => match FutureV1::decode(event.data) {
                    Some(future) => self.add_future(&future, wanted(future.label)),
                    None => self.lost = self.lost.saturating_add(1),
                },
                FuturePollV1::NAME => {
                    if let Some(FuturePollV1 { interval, label }) =
                        FuturePollV1::decode(event.data).filter(|poll| wanted(poll.label))
                    {
                        let start = clock::start_unix_ns(chunk, event.ticks, &interval);
                        let end = start.saturating_add_unsigned(interval.nanos_to(interval.end));
                        if end.abs_diff(start) >= LEAST_CAUGHT_NS {
                            self.long_stretches.entry(event.thread_id).or_default().push((start, end, label.into()));
                        }
                        stretches.entry(event.thread_id).or_default().push(FuturePolls {
                            start,
                            end,
                            label,
                            parent: None,
                        });
                    }
                }
                _ => {}
            }
        }
        for stretches in stretches.values_mut() {
            link(stretches);
        }
        self.caught.add_chunk(chunk)?;
        self.add_samples(chunk, &stretches)
    }

    fn add_future(&mut self, future: &FutureV1<'_>, wanted: bool) {
        let (low, high, read) = self.sequence.unwrap_or((future.sequence, future.sequence, 0));
        self.sequence = Some((low.min(future.sequence), high.max(future.sequence), read + 1));
        if !wanted {
            return;
        }
        let tally = self.rows.entry(future.label.into()).or_default();
        tally.outcomes
            [usize::from(future.outcome != Outcome::Completed) + usize::from(future.outcome == Outcome::Panicked)] += 1;
        tally.polls.add(future.polls);
        let &FutureV1 { busy_ns, idle_ns, longest_ns, cpu_ns, scheduled_ns, .. } = future;
        let total = busy_ns.saturating_add(idle_ns).saturating_add(scheduled_ns.unwrap_or(0));
        let blocked = cpu_ns.map(|cpu| busy_ns.saturating_sub(cpu));
        let times = [Some(total), Some(busy_ns), cpu_ns, blocked, Some(idle_ns), scheduled_ns, Some(longest_ns)];
        for (all, nanos) in tally.times.iter_mut().zip(times) {
            if let Some(nanos) = nanos {
                all.add(nanos);
            }
        }
        for &(name, value) in &future.values {
            tally.values.entry(name.into()).or_default().add(value);
        }
    }

    fn add_samples(&mut self, chunk: &Chunk<'_>, stretches: &HashMap<u64, Vec<FuturePolls<'_>>>) -> Result<(), Error> {
        let labels_at =
            |thread: u64, unix_ns: i64| stretches.get(&thread).map(|list| labels_at(list, unix_ns)).unwrap_or_default();
        let mut hits: Vec<(&str, asprof_jfr::Stack, u64)> = Vec::new();
        for (thread, unix_ns, stack, count) in std::mem::take(&mut self.carried) {
            hits.extend(labels_at(thread, unix_ns).into_iter().map(|label| (label, stack.clone(), count.into())));
        }
        let mut counts: HashMap<(&str, StackId), u64> = HashMap::default();
        let mut last: HashMap<u64, Vec<Sample>> = HashMap::default();
        for sample in chunk.samples() {
            let sample = sample?;
            for label in labels_at(sample.thread_id, chunk.unix_ns(sample.ticks)) {
                *counts.entry((label, sample.stack)).or_default() += u64::from(sample.count);
            }
            let last = last.entry(sample.thread_id).or_default();
            last.push(sample);
            if last.len() == 2 * CARRIED {
                keep_newest(last, CARRIED, |sample| sample.ticks);
            }
        }
        let mut decoder = chunk.stacks();
        for ((label, stack), count) in counts {
            hits.push((label, decoder.get(stack)?, count));
        }
        for sample in last.into_values().flatten() {
            self.carried.push((
                sample.thread_id,
                chunk.unix_ns(sample.ticks),
                decoder.get(sample.stack)?,
                sample.count,
            ));
        }
        for (label, stack, count) in hits.into_iter().filter(|(_, stack, _)| !stack.is_empty()) {
            *self.rows.entry(label.into()).or_default().stacks.entry(self.stacks.share(&stack)).or_default() += count;
        }
        Ok(())
    }

    fn close_sequence(&mut self) {
        if let Some((low, high, read)) = self.sequence.take() {
            self.lost = self.lost.saturating_add((high - low).saturating_sub(read - 1));
        }
    }

    /// The rows, the busiest first, and how many futures' events are missing.
    ///
    /// `name_frames` may add names and lines to a `Catcher`'s polls.
    pub fn finish(mut self, mut name_frames: impl FnMut(&mut Poll)) -> (Vec<FutureRow>, u64) {
        self.close_sequence();
        let mut stretches: HashMap<u64, Vec<FuturePolls<'_>>> = HashMap::default();
        for (&thread, list) in &self.long_stretches {
            let linked = stretches.entry(thread).or_default();
            linked.extend(list.iter().map(|(start, end, label)| FuturePolls {
                start: *start,
                end: *end,
                label,
                parent: None,
            }));
            link(linked);
        }
        for mut poll in self.caught.finish().polls {
            let Some(stretches) = stretches.get(&poll.thread_id) else { continue };
            name_frames(&mut poll);
            // Those without addresses are async-profiler's, and have been counted.
            for sample in poll.samples.iter().filter(|sample| sample.stack.iter().any(|frame| frame.address.is_some()))
            {
                for label in labels_at(stretches, sample.unix_ns) {
                    #[allow(
                        clippy::mutable_key_type,
                        reason = "what a stack remembers changes neither its hash nor its order"
                    )]
                    let stacks = &mut self.rows.entry(label.into()).or_default().stacks;
                    *stacks.entry(sample.stack.clone()).or_default() += u64::from(sample.count);
                }
            }
        }
        let row = |(label, tally): (String, LabelSums)| {
            let mut stacks: Vec<(Stack, u64)> = tally.stacks.into_iter().collect();
            stacks.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
            FutureRow {
                label,
                outcomes: tally.outcomes,
                polls: tally.polls.percentiles(),
                times: std::array::from_fn(|index| (TIMES[index], tally.times[index].percentiles())),
                values: tally
                    .values
                    .into_iter()
                    .filter_map(|(name, values)| Some((name, values.percentiles()?)))
                    .collect(),
                stacks,
            }
        };
        let mut rows: Vec<FutureRow> = self.rows.into_iter().map(row).collect();
        rows.sort_by_key(|row| Reverse(row.times[1].1.map(|busy| busy.total)));
        (rows, self.lost)
    }
}

fn link(stretches: &mut [FuturePolls<'_>]) {
    stretches.sort_unstable_by_key(|stretch| (stretch.start, Reverse(stretch.end)));
    let mut open: Vec<usize> = Vec::new();
    for index in 0..stretches.len() {
        while open.pop_if(|outer| stretches[*outer].end < stretches[index].start).is_some() {}
        stretches[index].parent = open.last().copied();
        open.push(index);
    }
}

/// The distinct labels of the polls under way at a moment.
fn labels_at<'a>(stretches: &[FuturePolls<'a>], unix_ns: i64) -> Vec<&'a str> {
    let innermost = stretches.partition_point(|stretch| stretch.start <= unix_ns).checked_sub(1);
    let around = std::iter::successors(innermost, |&index| stretches[index].parent)
        .take(MAX_NESTING)
        .map(|index| &stretches[index]);
    let mut labels: Vec<&str> = around.filter(|stretch| unix_ns <= stretch.end).map(|stretch| stretch.label).collect();
    labels.sort_unstable();
    labels.dedup();
    labels
}
