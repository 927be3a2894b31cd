//! A snapshot as it is shown: one row for each stack at which tasks are parked.

use super::kind::{Awaited, Parent};
use super::live::{LiveAwait, live_awaits};
use super::place::Place;
use super::servers::is_served;
use crate::occurrences::Occurrences;
use crate::tally::sum;
use crate::text::{Nanos, counted, printable};
use foldhash::HashMap;
use pollcatch_format::{Await, Joins, Parked, STUCK_NS, Snapshot};
use pollcatch_stacks::Stack;
use pollcatch_stacks::symbols::{self, Owner};
use pollcatch_tokio_abi::names::AwaitKind;
use std::cmp::Reverse;
use std::fmt;

/// The most callers that are shown of an await.
const MAX_CALLERS: usize = 6;

/// The most stacks whose descriptions are remembered.
const MAX_DESCRIBED: usize = 4096;

/// How a row reads: by the program's own lines, or else by every name. A function that is compiled twice gives one row,
/// and so do two like branches of a `select!`.
type RowKey = (Joins, &'static str, bool, Result<(Place, Vec<Place>), Vec<(String, u32)>>);

#[derive(Clone, Debug, Default)]
pub struct ParkedAt {
    pub place: Place,
    pub stack: Stack,
    /// The program's own functions that led there, from the innermost out.
    pub callers: Vec<Place>,
    pub kind: AwaitKind,
    pub joins: Joins,
    /// The words after "for".
    pub what: &'static str,
    /// False if the wait may have ended.
    pub is_certain: bool,
    /// Whether it waits for futures whose own awaits were not seen.
    pub hides_awaits: bool,
    pub parent: Option<Parent>,
    /// These four are as in [`Awaited`].
    pub is_deadline: bool,
    pub is_untold: bool,
    pub is_for_work: bool,
    pub is_connect: bool,
    /// Whether it is the program's own code, under the dispatch of a server.
    pub is_served: bool,
    pub has_label: bool,
    pub count: u64,
    pub woken: u64,
    pub active: u64,
    pub longest_ns: u64,
    pub overdue: u64,
    pub overdue_ns: u64,
    pub seen: Occurrences,
}

/// Whether this snapshot lacks the awaits of such a parent's children.
pub(super) fn hides_awaits(parent: Option<Parent>, snapshot: &Snapshot) -> bool {
    match parent {
        Some(Parent::Opaque) => true,
        Some(Parent::Watchable) => !snapshot.sees_children,
        Some(Parent::Ours) => !snapshot.sees_measured,
        None => false,
    }
}

impl ParkedAt {
    pub(super) fn new(stack: &Stack, joins: Joins, own: &[String]) -> ParkedAt {
        let (place, index) = Place::of(stack, own);
        let Awaited { kind, words: what, parent, is_deadline, is_untold, is_for_work, is_connect, .. } =
            Awaited::of(stack, joins);
        let outer = stack.iter().skip(index.map_or(usize::MAX, |index| index + 1));
        let outer = outer.filter(|frame| matches!(symbols::owner(frame, own), Owner::Own | Owner::Unfamiliar(_)));
        let mut callers: Vec<Place> = outer.map(|frame| Place::of(&Stack::from_iter([frame.clone()]), own).0).collect();
        callers.dedup();
        callers.retain(|caller| *caller != place);
        ParkedAt {
            is_served: place.is_own && index.is_some_and(|index| is_served(&stack[index..], own)),
            is_deadline,
            is_untold,
            is_for_work,
            is_connect,
            place,
            stack: stack.clone(),
            callers,
            kind,
            joins,
            what,
            parent,
            is_certain: true,
            ..ParkedAt::default()
        }
    }

    fn key(&self) -> RowKey {
        let names = || self.stack.iter().map(|frame| (frame.symbol_or_address().into_owned(), frame.line)).collect();
        let lines = self.place.is_own.then(|| (self.place.clone(), self.callers.clone()));
        (self.joins, self.what, self.is_certain, lines.ok_or_else(names))
    }

    pub fn is_stuck(&self) -> bool {
        self.is_certain && self.kind.is_contended() && self.count > 0 && self.longest_ns >= STUCK_NS
    }

    /// Whether this is a worker's wait for the lock around a receiver, while another worker waits in that receiver.
    pub(super) fn shares_receiver_with(&self, other: &ParkedAt) -> bool {
        let is_later = other.place.function == self.place.function && other.place.line >= self.place.line;
        (self.kind == AwaitKind::Lock || self.is_untold)
            && other.is_for_work
            && other.kind == AwaitKind::Message
            && is_later
    }

    pub fn headline(&self) -> String {
        let (tasks, longest) = (counted(self.count, "task"), Nanos(self.longest_ns));
        let length = if self.count == 1 { format!("for {longest}") } else { format!("for up to {longest}") };
        match self.joins {
            Joins::Unseen => format!("{tasks} of {}, parked {length} with no await seen", self.place),
            Joins::Unwakeable => format!("{tasks} of {}, parked {length} with no waker left", self.place),
            _ if self.hides_awaits => {
                format!("{tasks} at {}, waiting {length} for {}, whose own awaits are not seen", self.place, self.what)
            }
            _ if !self.is_certain => format!(
                "{tasks} perhaps at {}, waiting {length} for {}, unless that wait has ended",
                self.place, self.what
            ),
            _ => format!("{tasks} at {}, waiting {length} for {}", self.place, self.what),
        }
    }

    pub fn call_chain(&self) -> Vec<String> {
        self.callers.iter().take(MAX_CALLERS).map(|caller| format!("from {caller}")).collect()
    }
}

/// Describes each stack once.
#[derive(Debug, Default)]
pub(super) struct Describer {
    own: Vec<String>,
    described: HashMap<(Stack, Joins), ParkedAt>,
}

impl Describer {
    pub(super) fn new(own: &[String]) -> Describer {
        Describer { own: own.into(), described: HashMap::default() }
    }

    pub(super) fn describe(&mut self, stack: &Stack, joins: Joins) -> &ParkedAt {
        if self.described.len() >= MAX_DESCRIBED {
            self.described.clear();
        }
        self.described.entry((stack.clone(), joins)).or_insert_with(|| ParkedAt::new(stack, joins, &self.own))
    }
}

/// The rows that one group of tasks is in.
fn rows_of(parked: &Parked, snapshot: &Snapshot, own: &[String]) -> Vec<ParkedAt> {
    let &Parked { count, woken, active, .. } = parked;
    let mut rows: Vec<ParkedAt> = Vec::new();
    for LiveAwait { at, is_certain } in live_awaits(parked) {
        let &Await { longest_ns, overdue, overdue_ns, .. } = at;
        let blank = ParkedAt::new(&at.stack, at.joins, own);
        let hides_awaits = hides_awaits(blank.parent, snapshot);
        if blank.parent == Some(Parent::Ours) && !hides_awaits {
            continue;
        }
        let mut row = ParkedAt {
            has_label: at.label.is_some(),
            is_certain,
            hides_awaits,
            count,
            woken,
            active,
            longest_ns,
            overdue,
            overdue_ns,
            ..blank
        };
        row.seen.add(snapshot.run, snapshot.unix_ns, longest_ns);
        match rows.iter_mut().find(|known| known.key() == row.key()) {
            Some(known) if known.longest_ns < row.longest_ns => *known = row,
            Some(_) => {}
            None => rows.push(row),
        }
    }
    rows
}

/// It displays as a count, then each row with its callers.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub tasks: u64,
    pub parked: u64,
    /// Those that are stuck first, then the most crowded. A task in a `select!` is in the row of each branch.
    pub rows: Vec<ParkedAt>,
    pub notes: Vec<String>,
}

impl Listing {
    pub fn new<'a>(snapshots: impl IntoIterator<Item = &'a Snapshot>, own: &[String]) -> Listing {
        let mut listing = Listing::default();
        let mut rows: HashMap<RowKey, ParkedAt> = HashMap::default();
        for snapshot in snapshots {
            listing.tasks = sum([listing.tasks, snapshot.tasks]);
            listing.notes.extend(snapshot.limits.iter().map(|limit| limit.explain().into()));
            for parked in &snapshot.parked {
                let its_rows = rows_of(parked, snapshot, own);
                if its_rows.is_empty() {
                    // The task only awaits a measured future, which is counted in its place.
                    listing.tasks = listing.tasks.saturating_sub(sum([parked.count, parked.woken]));
                    continue;
                }
                listing.parked = sum([listing.parked, parked.count]);
                for row in its_rows {
                    rows.entry(row.key()).and_modify(|known| known.absorb(&row)).or_insert(row);
                }
            }
        }
        listing.notes.sort();
        listing.notes.dedup();
        listing.rows = rows.into_values().collect();
        listing.rows.sort_by_cached_key(|row| {
            (
                !row.is_stuck(),
                !row.is_certain,
                Reverse(row.count),
                !row.place.is_own,
                row.place.clone(),
                row.callers.clone(),
                row.what,
            )
        });
        listing
    }

    pub fn headline(&self) -> String {
        format!("{} of {} parked.", self.parked, counted(self.tasks, "task"))
    }

    /// The rows that have a task that is parked, and not only woken.
    pub fn parked_rows(&self) -> impl Iterator<Item = &ParkedAt> {
        self.rows.iter().filter(|row| row.count > 0)
    }
}

impl ParkedAt {
    pub(super) fn absorb(&mut self, other: &ParkedAt) {
        let totals = [&mut self.count, &mut self.woken, &mut self.active, &mut self.overdue, &mut self.overdue_ns];
        let more = [other.count, other.woken, other.active, other.overdue, other.overdue_ns];
        for (total, more) in totals.into_iter().zip(more) {
            *total = total.saturating_add(more);
        }
        self.longest_ns = self.longest_ns.max(other.longest_ns);
        self.seen.absorb(&other.seen);
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        for note in &self.notes {
            write!(f, "\n{}", printable(note))?;
        }
        for row in self.parked_rows() {
            write!(f, "\n\n{}", printable(&row.headline()))?;
            for caller in row.call_chain() {
                write!(f, "\n    {}", printable(&caller))?;
            }
        }
        Ok(())
    }
}
