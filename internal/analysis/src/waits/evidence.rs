//! The evidence for four kinds of trouble: tasks that are stuck, a queue, a full blocking pool, and a leak.

use super::growth::Growth;
use super::listing::ParkedAt;
use super::place::Place;
use super::totals::Queue;
use crate::tally::{Lengths, Tally};
use crate::text::stable_id;
use pollcatch_format::STUCK_NS;
use pollcatch_tokio_abi::names::AwaitKind;

/// Waits are a queue once those that are as long as a long poll add up to this many thresholds, and to this share of the time.
const QUEUE_THRESHOLDS: u64 = 10;
const MIN_SHARE_OF_TIME: f64 = 0.01;
/// Fewer than this are no queue, unless one is as long as a stuck task's.
const QUEUE_WAITS: u64 = 5;
/// The most other places that are named in each relation.
pub(super) const MAX_INVOLVED: usize = 5;
/// A place with less than this share of the heaviest's weight is there by chance.
const MIN_SHARE: f64 = 0.125;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Trouble {
    Stuck,
    Queue,
    Pool,
    Leak,
}

impl Trouble {
    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        ["stuck", "queue", "pool", "leak"][self as usize]
    }
}

/// What another place has to do with the waits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Relation {
    /// A task that probably holds what they wait for is parked there.
    LikelyHolder,
    /// The waiting task itself was given the lock, for an await there.
    SameTask,
    /// The same tasks have taken from the same pool there, and wait here for more.
    TookBefore,
    /// These tasks wait there for one of the stuck tasks.
    Behind {
        tasks: u64,
    },
    /// The holder awaited there while they waited.
    HeldOver,
    Releaser,
    LastReleaser {
        ago_ns: u64,
    },
    AlsoStuck {
        what: &'static str,
    },
    /// The blocking pool's threads were there.
    PoolThreads,
    /// Jobs that had a thread were awaited there.
    JobAwaited,
    /// Jobs that had no thread were awaited there.
    JobQueued {
        longest_ns: u64,
    },
}

impl Relation {
    pub fn is_holder(self) -> bool {
        use Relation::*;
        matches!(self, LikelyHolder | SameTask | TookBefore | HeldOver | PoolThreads | JobAwaited)
    }

    /// Its role in JSON.
    pub fn role(self) -> &'static str {
        match self {
            Relation::Releaser | Relation::LastReleaser { .. } => "releaser",
            Relation::AlsoStuck { .. } | Relation::Behind { .. } | Relation::JobQueued { .. } => "waiter",
            _ => "holder",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Involved {
    pub relation: Relation,
    pub place: Place,
}

#[derive(Clone, Debug)]
pub struct WaitEvidence {
    pub trouble: Trouble,
    /// The line, its callers and the kind of wait. For the pool, the line is that of the jobs which filled it, if known.
    pub at: ParkedAt,
    /// Of tasks for stuck and leak, and otherwise of waits.
    pub count: u64,
    pub total_ns: u64,
    pub max_ns: u64,
    /// Of the waits that have ended.
    pub lengths: Lengths,
    pub involved: Vec<Involved>,
    pub growth: Option<Growth>,
    /// For a hang that is at no lock, permit or channel: the longest of the waits there that have ended.
    pub usual_ns: Option<u64>,
    /// Whether the waits are stuck in that each is cancelled, and none is ever woken.
    pub only_cancelled: bool,
    /// Whether the pool's jobs are known.
    pub knows_jobs: bool,
    /// False for a producer that is simply ahead of its reader.
    pub is_alarm: bool,
    /// Whether it counts only because its longest wait is over a limit that the user set.
    pub is_over_limit: bool,
}

impl WaitEvidence {
    pub(super) fn new(trouble: Trouble, at: &ParkedAt) -> WaitEvidence {
        WaitEvidence {
            trouble,
            at: at.clone(),
            count: 0,
            total_ns: 0,
            max_ns: 0,
            lengths: Lengths::default(),
            involved: Vec::new(),
            growth: None,
            usual_ns: None,
            only_cancelled: false,
            knows_jobs: false,
            is_alarm: true,
            is_over_limit: false,
        }
    }

    /// The same in another run, and in another build in which only line numbers moved.
    pub fn id(&self) -> String {
        // A process has few pools, and which job is seen most in one can change.
        let function = if self.trouble == Trouble::Pool { "" } else { &self.at.place.function };
        stable_id([self.trouble.key(), function, self.at.kind.key()].iter().flat_map(|part| part.bytes().chain([0])))
    }

    /// Whether the tasks at this place are these, or wait behind them.
    pub fn explains(&self, place: &Place) -> bool {
        let is_behind = |other: &Involved| matches!(other.relation, Relation::Behind { .. }) && other.place == *place;
        self.at.place == *place || self.involved.iter().any(is_behind)
    }

    /// Whether a task that is parked at this place probably holds what these wait for.
    pub fn is_held_at(&self, place: &Place) -> bool {
        self.involved.iter().any(|other| other.relation == Relation::LikelyHolder && other.place == *place)
    }

    pub fn has_holder(&self) -> bool {
        self.involved.iter().any(|other| other.relation.is_holder())
    }

    pub(super) fn involve(&mut self, relation: Relation, places: impl IntoIterator<Item = Place>) {
        for place in places {
            let other = Involved { relation, place };
            if !self.involved.contains(&other) {
                self.involved.push(other);
            }
        }
    }
}

pub(super) fn notable(tally: &Tally<Place>) -> Vec<Place> {
    let ranked = tally.ranked();
    let is_notable = |&&(_, weight): &&(Place, u64)| weight as f64 >= ranked[0].1 as f64 * MIN_SHARE;
    ranked.iter().take(MAX_INVOLVED).filter(is_notable).map(|(place, _)| place.clone()).collect()
}

impl Queue {
    pub(super) fn is_long(&self, threshold_ns: u64, period_ns: u64) -> bool {
        let least =
            threshold_ns.saturating_mul(QUEUE_THRESHOLDS).max((period_ns as f64 * MIN_SHARE_OF_TIME) as u64).max(1);
        (self.lengths.count >= QUEUE_WAITS && self.lengths.total_from(threshold_ns) >= least)
            || self.lengths.max >= STUCK_NS
    }

    /// Its evidence, whether or not that is enough for a finding.
    pub fn evidence(&self) -> WaitEvidence {
        let trouble = if self.at.kind == AwaitKind::Blocking { Trouble::Pool } else { Trouble::Queue };
        let mut evidence = WaitEvidence {
            count: self.lengths.count,
            total_ns: self.lengths.total,
            max_ns: self.longest_ns,
            lengths: self.lengths.clone(),
            is_alarm: self.at.kind != AwaitKind::Room,
            ..WaitEvidence::new(trouble, &self.at)
        };
        evidence.involve(Relation::Releaser, notable(&self.releasers));
        evidence.involve(Relation::HeldOver, notable(&self.held_over));
        evidence
    }
}
