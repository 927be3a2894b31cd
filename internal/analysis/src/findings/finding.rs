//! A finding and its evidence.

use crate::causes::{Cause, Starvation};
use crate::occurrences::Occurrences;
use crate::tally::sum;
use crate::text::stable_id;
use crate::waits::{AwaitTotal, LabelTotal, Place, RequestPart, Trouble, Unpolled, WaitEvidence};
use pollcatch_format::Proven;

/// A busy runtime has a line to change only if one of the program's took this share of its time.
const MIN_BUSY_SHARE: f64 = 0.25;

#[derive(Clone, Debug)]
pub enum Finding<'a> {
    /// A dump of the process proved it.
    Proven(&'a Proven),
    LongPolls(&'a Cause),
    Waits(&'a WaitEvidence),
    SlowAwait(SlowAwait<'a>),
    Unpolled(&'a Unpolled),
    /// A task connects at this await again and again, with no pause.
    Redial(&'a AwaitTotal),
    Busy(BusyRuntime<'a>),
    LackOfCpu(LackOfCpu<'a>),
}

/// An await at which requests lose time.
#[derive(Clone, Debug)]
pub struct SlowAwait<'a> {
    pub total: &'a AwaitTotal,
    pub slowness: Slowness<'a>,
    pub lost_ns: u64,
    /// The time that requests waited at all their awaits.
    pub all_waiting_ns: u64,
    /// Whether other callers wait at this line too, so that the line alone does not say which call is slow.
    pub is_shared: bool,
    /// Whether long polls may explain its waits. Blocked workers make every await look slow.
    pub may_be_a_victim: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Slowness<'a> {
    /// This many waits took the threshold or more.
    LongWaits { count: u64, threshold_ns: u64 },
    /// The slowest request with this label spent most of its time in many short waits there.
    Loop { label: &'a LabelTotal, part: &'a RequestPart },
    /// Its p99 was this much shorter in a baseline.
    Slower { old_p99_ns: u64 },
}

/// Workers ran short polls with no rest.
#[derive(Clone, Debug)]
pub struct BusyRuntime<'a> {
    pub places: &'a [Cause],
    pub longest_ns: u64,
    /// The program's await that tasks came round to most often, if that was very often.
    pub hot_loop: Option<&'a AwaitTotal>,
    pub seen: &'a Occurrences,
}

impl<'a> BusyRuntime<'a> {
    pub fn total_ns(&self) -> u64 {
        sum(self.places.iter().map(|place| place.lengths.total))
    }

    /// The program's own place that took most of the time, if that is much of it.
    pub fn culprit(&self) -> Option<&'a Cause> {
        let least = self.total_ns() as f64 * MIN_BUSY_SHARE;
        self.places.iter().find(|place| place.key.is_own() && place.lengths.total as f64 >= least)
    }
}

#[derive(Clone, Debug)]
pub struct LackOfCpu<'a> {
    pub starvation: &'a Starvation,
    pub cores: Option<u64>,
    pub quota_cores: Option<f64>,
}

impl Cause {
    pub fn place(&self) -> Place {
        let function = self.key.culprit.as_ref().map_or_else(|| self.key.title(), |culprit| culprit.function.clone());
        let (file, line) = self.line().unzip();
        Place { function, file, line, is_own: self.key.is_own() }
    }
}

impl Finding<'_> {
    /// Its kind in JSON.
    pub fn key(&self) -> &'static str {
        match self {
            Finding::Proven(_) => "proof",
            Finding::LongPolls(_) => "cause",
            Finding::Waits(_) => "wait",
            Finding::SlowAwait(_) => "await",
            Finding::Unpolled(_) => "unpolled",
            Finding::Redial(_) => "redial",
            Finding::Busy(_) => "busy",
            Finding::LackOfCpu(_) => "lack_of_cpu",
        }
    }

    /// The same in another run of the program.
    pub fn id(&self) -> String {
        match self {
            Finding::Proven(proven) => stable_id([self.key(), &proven.function].join("\0").bytes()),
            Finding::LongPolls(cause) => cause.key.id(),
            Finding::Waits(evidence) => evidence.id(),
            Finding::SlowAwait(slow) => slow.total.id(),
            Finding::Redial(total) => total.id(),
            Finding::Unpolled(Unpolled { child, task, .. }) => {
                stable_id([self.key(), &child.place.function, &task.place.function].join("\0").bytes())
            }
            Finding::Busy(_) | Finding::LackOfCpu(_) => self.key().into(),
        }
    }

    /// False for what is only a fact about where the time went.
    pub fn is_alarm(&self) -> bool {
        match self {
            Finding::Proven(_) | Finding::LongPolls(_) | Finding::Busy(_) | Finding::LackOfCpu(_) => true,
            Finding::Waits(evidence) => evidence.is_alarm,
            Finding::SlowAwait(_) | Finding::Unpolled(_) | Finding::Redial(_) => false,
        }
    }

    pub fn trouble(&self) -> Option<Trouble> {
        if let Finding::Waits(evidence) = self { Some(evidence.trouble) } else { None }
    }

    /// In which processes it was seen, and when.
    pub fn seen(&self) -> Occurrences {
        match self {
            Finding::Proven(proven) => {
                let mut seen = Occurrences::default();
                seen.add(proven.run, proven.unix_ns, 0);
                seen
            }
            Finding::LongPolls(cause) => cause.seen.clone(),
            Finding::Waits(evidence) => evidence.at.seen.clone(),
            Finding::SlowAwait(slow) => slow.total.at.seen.clone(),
            Finding::Unpolled(unpolled) => unpolled.child.seen.clone(),
            Finding::Redial(total) => total.at.seen.clone(),
            Finding::Busy(busy) => busy.seen.clone(),
            Finding::LackOfCpu(lack) => lack.starvation.seen.clone(),
        }
    }

    /// The line to change, if there is one.
    pub fn place(&self) -> Option<Place> {
        match self {
            Finding::Proven(Proven { function, file, line, .. }) => {
                let (file, line) = (!file.is_empty()).then(|| (file.as_str().into(), *line)).unzip();
                Some(Place { function: function.clone(), file, line, is_own: true })
            }
            Finding::LongPolls(cause) => cause.key.has_stack.then(|| cause.place()),
            Finding::Waits(evidence) => evidence.is_alarm.then(|| evidence.at.place.clone()),
            Finding::SlowAwait(slow) => Some(slow.total.at.place.clone()),
            Finding::Unpolled(unpolled) => Some(unpolled.task.place.clone()),
            Finding::Redial(total) => Some(total.at.place.clone()),
            Finding::Busy(busy) => busy.culprit().map(Cause::place),
            Finding::LackOfCpu(_) => None,
        }
    }
}
