//! Splits one poll's time among the places in the program that took it.

use crate::frames::{self, Culprit};
use crate::tally::sum;
use crate::text::{short_path, stable_id};
use crate::waits::Place;
use foldhash::HashMap;
use pollcatch_format::{Poll, PollSample};
use pollcatch_stacks::{Frame, Stack};
use std::cmp::Reverse;
use std::sync::Arc;

const MAX_CACHED: usize = 1024;
const MAX_LINES: usize = 1 << 16;

/// What tells one cause from another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CauseKey {
    /// `None` if the polls have no stack, or none with names.
    pub culprit: Option<Arc<Culprit>>,
    /// The label or spawn location, which is the best lead if the culprit is not the program's own.
    pub site: Option<Arc<str>>,
    pub has_stack: bool,
}

impl CauseKey {
    pub fn is_own(&self) -> bool {
        self.culprit.as_ref().is_some_and(|culprit| culprit.is_own)
    }

    pub fn title(&self) -> String {
        let function = match self.culprit.as_deref() {
            Some(Culprit { function, callee: Some(callee), .. }) => format!("{function}, calling {callee}"),
            Some(culprit) => culprit.function.clone(),
            None if self.has_stack => "(no function names)".into(),
            None => "(no stack)".into(),
        };
        self.site.iter().fold(function, |title, site| format!("{title}, in {}", short_path(site)))
    }

    /// The same in another run, and in another build in which only line numbers moved.
    pub fn id(&self) -> String {
        // A spawn location counts without its line and column, and a dependency's without its version.
        let site = self.site.as_deref().map(|site| match site.split_once(".rs:") {
            Some((file, _)) => file.rsplit("/src/").next().unwrap_or(file),
            None => site,
        });
        let culprit = self.culprit.as_deref().map(|culprit| (&culprit.function, &culprit.callee, &culprit.variant));
        let parts = culprit
            .map_or(["", "", ""], |(function, callee, variant)| [function, callee.as_deref().unwrap_or(""), variant]);
        stable_id(parts.into_iter().chain(site).flat_map(|part| part.bytes().chain([0])).chain([self.has_stack.into()]))
    }
}

/// What a stack says of its culprit.
#[derive(Debug)]
pub(super) struct FoundCulprit {
    pub(super) index: usize,
    pub(super) culprit: Arc<Culprit>,
    /// The function that the culprit was calling.
    pub(super) called: Option<Arc<str>>,
}

/// One place's part of a poll.
#[derive(Debug)]
pub struct Part<'a> {
    pub key: CauseKey,
    /// The time counted for it. The heaviest place also has that of the places too light to count by themselves.
    pub nanos: u64,
    /// The samples that were in it, the heaviest first.
    pub shares: Vec<(&'a PollSample, u64)>,
}

/// Finds culprits, each stack's once.
#[derive(Debug, Default)]
pub struct Places {
    /// More crates that count as the program's own.
    pub own: Vec<String>,
    found: HashMap<Stack, Option<Arc<FoundCulprit>>>,
    /// One line is one cause, whatever it calls.
    lines: HashMap<(String, Arc<str>, u32), Arc<Culprit>>,
    awaits: HashMap<Stack, Place>,
}

impl Places {
    pub fn new(own: &[String]) -> Places {
        Places { own: own.into(), ..Places::default() }
    }

    pub(super) fn find(&mut self, stack: &Stack) -> Option<Arc<FoundCulprit>> {
        if let Some(found) = self.found.get(stack) {
            return found.clone();
        }
        if self.found.len() >= MAX_CACHED {
            self.found.clear();
        }
        let found = frames::culprit(stack, &self.own).map(|(index, culprit)| {
            let called = frames::calls(&stack[..index]).into_iter().next().map(Into::into);
            let frame = &stack[index];
            let line = frame.file.clone().filter(|_| frame.line > 0 && self.lines.len() < MAX_LINES);
            let culprit = match line {
                Some(file) => {
                    Arc::clone(self.lines.entry((culprit.function.clone(), file, frame.line)).or_insert(culprit.into()))
                }
                None => culprit.into(),
            };
            Arc::new(FoundCulprit { index, culprit, called })
        });
        self.found.entry(stack.clone()).or_insert(found).clone()
    }

    /// The line of an await.
    pub fn of_await(&mut self, stack: &Stack) -> Place {
        if self.awaits.len() >= MAX_CACHED {
            self.awaits.clear();
        }
        self.awaits.entry(stack.clone()).or_insert_with(|| Place::of(stack, &self.own).0).clone()
    }

    /// The culprit's place in the stack.
    pub fn index(&mut self, stack: &Stack) -> Option<usize> {
        self.find(stack).map(|found| found.index)
    }

    /// The culprit's frame.
    pub fn frame(&mut self, stack: &Stack) -> Option<Arc<Frame>> {
        self.index(stack).map(|index| Arc::clone(&stack[index]))
    }

    /// Divides `total`, the sum of the shares, among places, the heaviest first. There is always one.
    ///
    /// A place counts by itself if it took `least_ns`, and a tenth of the whole. If it is not the program's own, it must
    /// take a third, since a few samples always fall in the code around the program's.
    pub fn split<'a>(
        &mut self,
        poll: &Poll,
        shares: &[(&'a PollSample, u64)],
        total: u64,
        least_ns: u64,
    ) -> Vec<Part<'a>> {
        let site = poll.label.as_ref().or(poll.spawned_at.as_ref());
        let mut parts: Vec<Part<'a>> = Vec::new();
        for &(sample, nanos) in shares {
            let culprit = self.find(&sample.stack).map(|found| Arc::clone(&found.culprit));
            let mut key = CauseKey { culprit, site: None, has_stack: !sample.stack.is_empty() };
            key.site = site.filter(|_| !key.is_own()).cloned();
            let index = parts.iter().position(|part| part.key == key).unwrap_or_else(|| {
                parts.push(Part { key, nanos: 0, shares: Vec::new() });
                parts.len() - 1
            });
            parts[index].nanos = parts[index].nanos.saturating_add(nanos);
            parts[index].shares.push((sample, nanos));
        }
        let stands_alone = |part: &Part<'_>| part.nanos >= least_ns.max(total / if part.key.is_own() { 10 } else { 3 });
        parts.sort_by_key(|part| {
            Reverse((stands_alone(part), part.key.is_own() && part.nanos >= total / 4, part.nanos))
        });
        parts.truncate(parts.iter().filter(|part| stands_alone(part)).count().max(1));
        if parts.is_empty() {
            parts.push(Part {
                key: CauseKey { site: site.cloned(), ..CauseKey::default() },
                nanos: 0,
                shares: Vec::new(),
            });
        }
        parts[0].nanos = total.saturating_sub(sum(parts[1..].iter().map(|part| part.nanos)));
        for part in parts.iter_mut() {
            part.shares.sort_by_key(|&(_, nanos)| Reverse(nanos));
        }
        parts
    }
}
