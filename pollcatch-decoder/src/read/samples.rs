//! Amounts by stack: the time in long polls, or the count of periodic samples.

use crate::read::filter::Filter;
use anyhow::Result;
use asprof_jfr::{Chunk, StackId};
use foldhash::{HashMap, HashSet};
use pollcatch_stacks::{Frame, Stack, symbols};
use serde::Serialize;
use std::sync::Arc;

type LabelledStack = (Stack, Option<Arc<str>>);

/// Amounts by stack and label, in a stable order.
pub struct StackProfile {
    /// Whether the amounts are counts of samples, and not nanoseconds.
    pub counts: bool,
    pub period: (i64, i64),
    pub amounts: Vec<(LabelledStack, u64)>,
}

#[derive(Default)]
pub struct Amounts(HashMap<LabelledStack, u64>);

impl Amounts {
    pub fn add(&mut self, stack: Stack, label: Option<Arc<str>>, amount: u64) {
        let stack = if stack.is_empty() { Stack::from_iter([Arc::new(Frame::new("", "(no stack)"))]) } else { stack };
        let sum = self.0.entry((stack, label)).or_default();
        *sum = sum.saturating_add(amount);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_profile(self, counts: bool, period: (i64, i64)) -> StackProfile {
        let mut amounts: Vec<(LabelledStack, u64)> = self.0.into_iter().collect();
        amounts.sort_unstable();
        StackProfile { counts, period, amounts }
    }
}

/// A function in a profile that has no polls.
#[derive(Clone, Debug, Serialize)]
pub struct Hot {
    pub function: String,
    /// The samples in its own code, and those anywhere below it.
    pub self_samples: u64,
    pub total_samples: u64,
    pub share: f64,
}

/// The CPU and wall samples that async-profiler took.
#[derive(Default)]
pub struct Samples {
    pub amounts: Amounts,
    /// If there are any, only the samples inside spans with these names count.
    pub spans: Vec<String>,
    /// By thread, each such span's start and end.
    inside: HashMap<u64, Vec<(i64, i64)>>,
    /// A span is recorded when it ends, so until the input does, each sample waits with its thread and time.
    waiting: Vec<(u64, i64, Stack, u64)>,
    pub other_spans: std::collections::BTreeSet<String>,
}

impl Samples {
    pub fn add_chunk(&mut self, chunk: &Chunk<'_>, filter: &Filter) -> Result<()> {
        for event in chunk.user_events().take_while(|_| !self.spans.is_empty()).flatten() {
            let (Some(length), end) = (event.span, chunk.unix_ns(event.ticks)) else { continue };
            if self.spans.iter().any(|name| name == event.name) {
                self.inside
                    .entry(event.thread_id)
                    .or_default()
                    .push((end.saturating_sub_unsigned(crate::read::input::nanos(length)), end));
            } else if self.other_spans.len() < 20 {
                self.other_spans.insert(event.name.into());
            }
        }
        let (mut decoder, mut stacks) = (chunk.stacks(), HashMap::<StackId, Stack>::default());
        for sample in chunk.samples() {
            let sample = sample?;
            if !filter.keeps_event(chunk, sample.ticks, sample.thread_id) {
                continue;
            }
            let stack = match stacks.get(&sample.stack) {
                Some(stack) => stack.clone(),
                None => stacks.entry(sample.stack).or_insert(Stack::from(&decoder.get(sample.stack)?)).clone(),
            };
            self.add(sample.thread_id, chunk.unix_ns(sample.ticks), stack, sample.count.into());
        }
        Ok(())
    }

    pub fn add(&mut self, thread: u64, unix_ns: i64, stack: Stack, count: u64) {
        if self.spans.is_empty() {
            self.amounts.add(stack, None, count)
        } else {
            self.waiting.push((thread, unix_ns, stack, count))
        }
    }

    /// Counts the samples that lie inside a span on their own thread. Returns whether there was any such span.
    pub fn join_spans(&mut self) -> bool {
        for spans in self.inside.values_mut() {
            spans.sort_unstable();
            // Spans may nest, so each end becomes the latest so far.
            for index in 1..spans.len() {
                spans[index].1 = spans[index].1.max(spans[index - 1].1);
            }
        }
        for (thread, unix_ns, stack, count) in self.waiting.drain(..) {
            let spans = self.inside.get(&thread).map_or(&[][..], |spans| spans);
            if spans[..spans.partition_point(|&(start, _)| start <= unix_ns)]
                .last()
                .is_some_and(|&(_, end)| unix_ns <= end)
            {
                self.amounts.add(stack, None, count);
            }
        }
        !self.inside.is_empty()
    }

    /// The functions with the most samples in their own code.
    pub fn hottest(&self) -> Vec<Hot> {
        let (mut functions, mut all) = (HashMap::<String, (u64, u64)>::default(), 0u64);
        for ((stack, _), &count) in &self.amounts.0 {
            let names: Vec<String> = stack.iter().map(|frame| symbols::name(frame)).collect();
            all = all.saturating_add(count);
            for name in names.iter().collect::<HashSet<_>>() {
                let (own, total) = functions.entry(name.clone()).or_default();
                (*own, *total) =
                    (own.saturating_add(if *name == names[0] { count } else { 0 }), total.saturating_add(count));
            }
        }
        let hot = |(function, (self_samples, total_samples)): (String, (u64, u64))| {
            (self_samples > 0).then(|| Hot {
                function,
                self_samples,
                total_samples,
                share: self_samples as f64 * 100.0 / all as f64,
            })
        };
        let mut hottest: Vec<Hot> = functions.into_iter().filter_map(hot).collect();
        hottest.sort_by(|a, b| (b.self_samples, &a.function).cmp(&(a.self_samples, &b.function)));
        hottest.truncate(100);
        hottest
    }
}
