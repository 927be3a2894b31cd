//! Sums snapshots by the line that waited, in memory that does not grow with their number.

use super::growth::History;
use super::kind::Parent;
use super::listing::{Describer, Listing, ParkedAt, hides_awaits};
use super::live::live_awaits;
use super::place::Place;
use super::profile::{AwaitProfile, AwaitTotal};
use super::requests::{LabelTotal, Requests};
use crate::tally::{Lengths, Tally, sum};
use crate::text::counted;
use foldhash::HashMap;
use pollcatch_format::{Joins, Limit, Snapshot, Waited};
use pollcatch_stacks::Stack;
use pollcatch_tokio_abi::names::AwaitKind;
use std::collections::{BTreeMap, BTreeSet};

/// The most lines that are summed, and followed in each process for growth.
const MAX_PLACES: usize = 4096;
/// The most waits that are kept for a timeline.
const MAX_EPISODES: usize = 20_000;

/// The waits that have ended at one line.
#[derive(Clone, Debug, Default)]
pub struct Queue {
    pub at: ParkedAt,
    pub lengths: Lengths,
    /// The longest that was seen, whether it has ended or not.
    pub longest_ns: u64,
    /// The time by who ended the wait, and by what that task had awaited before.
    pub(super) releasers: Tally<Place>,
    pub(super) held_over: Tally<Place>,
}

/// The longest wait at a line between two snapshots.
#[derive(Clone, Debug)]
pub struct Episode {
    pub run: u64,
    pub place: Place,
    pub what: &'static str,
    pub end_unix_ns: i64,
    pub length_ns: u64,
}

#[derive(Debug, Default)]
pub(super) struct Process {
    pub(super) latest: Snapshot,
    pub(super) histories: HashMap<Place, History>,
}

#[derive(Debug, Default)]
pub struct Waits {
    /// More crates that count as the program's own.
    pub own: Vec<String>,
    /// By run.
    pub(super) processes: BTreeMap<u64, Process>,
    pub(super) queues: BTreeMap<(Place, AwaitKind), Queue>,
    /// The lines at which workers take turns with one receiver. To wait there is to be idle.
    shared_receivers: BTreeSet<Place>,
    /// The pool's threads by where they were, and the tasks that awaited a job which had one.
    pub(super) jobs: Tally<Place>,
    pub(super) job_awaits: Tally<Place>,
    pub limits: BTreeSet<Limit>,
    /// The lines that awaited futures whose own awaits were not seen.
    hidden: BTreeSet<Place>,
    /// The longest wait for a lock, a permit or room of which it is not known when it ended.
    pub longest_uncertain: Option<(u64, Place)>,
    episodes: Vec<Episode>,
    describer: Describer,
    pub profile: AwaitProfile,
    requests: Requests,
}

impl Waits {
    pub fn new(own: &[String]) -> Waits {
        Waits { own: own.into(), describer: Describer::new(own), ..Waits::default() }
    }

    /// `None` for an idle wait.
    fn queue(&mut self, stack: &Stack, joins: Joins) -> Option<&mut Queue> {
        let at = Some(self.describer.describe(stack, joins))
            .filter(|at| at.kind.is_contended() || joins == Joins::QueuedJob)?
            .clone();
        let key = (at.place.clone(), at.kind);
        if self.queues.len() >= MAX_PLACES && !self.queues.contains_key(&key) {
            return None;
        }
        Some(self.queues.entry(key).or_insert_with(|| Queue { at, ..Queue::default() }))
    }

    fn add_uncertain(&mut self, stack: &Stack, length_ns: u64) {
        let at = self.describer.describe(stack, Joins::Nothing);
        if at.kind.is_contended() {
            let this = Some((length_ns, at.place.clone()));
            self.longest_uncertain = self.longest_uncertain.take().max(this);
        }
    }

    fn add_waited(&mut self, waited: &Waited, run: u64, unix_ns: i64) {
        if !waited.is_certain {
            return self.add_uncertain(&waited.stack, waited.max_ns);
        }
        let before = self.describer.describe(&waited.held_over, Joins::Nothing).clone();
        let at = self.describer.describe(&waited.stack, Joins::Nothing);
        if at.shares_receiver_with(&before) {
            if self.shared_receivers.len() < MAX_PLACES {
                self.shared_receivers.insert(at.place.clone());
            }
            return;
        }
        let [releaser, held_over] = [&waited.releaser, &waited.held_over]
            .map(|stack| (!stack.is_empty()).then(|| self.describer.describe(stack, Joins::Nothing).place.clone()));
        let Some(queue) = self.queue(&waited.stack, if waited.is_for_pool { Joins::QueuedJob } else { Joins::Nothing })
        else {
            return;
        };
        let total = sum(waited.lengths.iter().map(|&(length, count)| length.saturating_mul(count)));
        for &(length, count) in &waited.lengths {
            queue.lengths.add_many(length, count);
        }
        queue.lengths.max = queue.lengths.max.max(waited.max_ns);
        queue.longest_ns = queue.longest_ns.max(waited.max_ns);
        if let Some(place) = releaser {
            queue.releasers.add(place, total);
        }
        // A holder that came straight from the queue awaited nothing while it held.
        if let Some(place) = held_over.filter(|place| *place != queue.at.place) {
            queue.held_over.add(place, total);
        }
        let end_unix_ns = unix_ns.saturating_sub_unsigned(waited.max_ago_ns);
        queue.at.seen.add(run, end_unix_ns, waited.max_ns);
        let episode =
            Episode { run, place: queue.at.place.clone(), what: queue.at.what, end_unix_ns, length_ns: waited.max_ns };
        if self.episodes.len() < MAX_EPISODES {
            self.episodes.push(episode);
        }
    }

    /// Snapshots may come in any order.
    pub fn add(&mut self, mut snapshot: Snapshot) {
        self.limits.extend(&snapshot.limits);
        self.profile.add(&snapshot, &mut self.describer);
        self.requests.add(&snapshot, &mut self.describer);
        for waited in std::mem::take(&mut snapshot.waited) {
            self.add_waited(&waited, snapshot.run, snapshot.unix_ns);
        }
        for (stack, count) in &snapshot.jobs {
            let place = self.describer.describe(stack, Joins::Nothing).place.clone();
            self.jobs.add(place, *count);
        }
        let is_pool_full =
            snapshot.parked.iter().flat_map(|parked| &parked.awaits).any(|at| at.joins == Joins::QueuedJob);
        let all = snapshot.parked.iter().flat_map(|parked| &parked.awaits);
        let mut for_work: Vec<ParkedAt> = all.map(|at| self.describer.describe(&at.stack, at.joins).clone()).collect();
        for_work.retain(|at| at.is_for_work);
        let mut counts: HashMap<Place, u64> = HashMap::default();
        for parked in &snapshot.parked {
            let mut places = BTreeSet::new();
            let live = live_awaits(parked);
            // Such tasks are parked somewhere, so they still count towards a leak.
            let has_no_certain = live.iter().all(|live| !live.is_certain);
            for live in live {
                let at = live.at;
                let described = self.describer.describe(&at.stack, at.joins);
                let is_idle = for_work.iter().any(|other| described.shares_receiver_with(other));
                let (place, parent) = (described.place.clone(), described.parent);
                if hides_awaits(parent, &snapshot) && self.hidden.len() < MAX_PLACES {
                    self.hidden.insert(place.clone());
                }
                if is_pool_full && at.joins == Joins::Job {
                    self.job_awaits.add(place.clone(), parked.count);
                }
                if is_idle {
                    // It is a wait for work, and no queue.
                } else if !live.is_certain && at.joins != Joins::QueuedJob {
                    self.add_uncertain(&at.stack, at.longest_ns);
                } else if let Some(queue) = self.queue(&at.stack, at.joins)
                    && at.longest_ns > queue.longest_ns
                {
                    queue.longest_ns = at.longest_ns;
                    queue.at.seen.add(snapshot.run, snapshot.unix_ns, at.longest_ns);
                }
                if (live.is_certain || has_no_certain) && parent != Some(Parent::Ours) {
                    places.insert(place);
                }
            }
            for place in places {
                let count = counts.entry(place).or_default();
                *count = sum([*count, parked.count, parked.woken]);
            }
        }
        let process = self.processes.entry(snapshot.run).or_default();
        for place in process.histories.keys() {
            counts.entry(place.clone()).or_default();
        }
        for (place, count) in counts {
            if process.histories.len() < MAX_PLACES || process.histories.contains_key(&place) {
                process.histories.entry(place).or_default().add(snapshot.unix_ns, count);
            }
        }
        if snapshot.unix_ns >= process.latest.unix_ns {
            snapshot.forget_the_past();
            process.latest = snapshot;
        }
    }

    /// The lines at which tasks have queued for a lock, a permit, room or a thread of the pool.
    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.values().filter(|queue| !self.shared_receivers.contains(&queue.at.place))
    }

    /// Where tasks were parked in each process's last snapshot.
    pub fn listing(&self) -> Listing {
        Listing::new(self.latest(), &self.own)
    }

    fn latest(&self) -> impl Iterator<Item = &Snapshot> {
        self.processes.values().map(|process| &process.latest)
    }

    /// Starts afresh, but for what each line's waits have been like.
    pub fn with_history(&self) -> Waits {
        Waits { profile: self.profile.clone(), ..Waits::new(&self.own) }
    }

    /// Whether every wait was counted, which older releases did not do.
    pub fn has_profile(&self) -> bool {
        self.latest().any(|snapshot| snapshot.has_profile)
    }

    /// Every await with its totals, the most notable first.
    pub fn awaits(&self) -> Vec<AwaitTotal> {
        self.profile.totals(self.latest(), &self.own)
    }

    /// Every label with its requests. The one that took the most time is first.
    pub fn requests(&self) -> Vec<LabelTotal> {
        self.requests.totals(self.latest())
    }

    /// For a timeline: the longest wait at each line between two snapshots, and those that were stuck in the end.
    pub fn episodes(&self) -> Vec<Episode> {
        let stuck = self.processes.iter().flat_map(|(&run, Process { latest, .. })| {
            let rows = Listing::new([latest], &self.own).rows.into_iter().filter(ParkedAt::is_stuck);
            rows.map(move |row| Episode {
                run,
                place: row.place,
                what: row.what,
                end_unix_ns: latest.unix_ns,
                length_ns: row.longest_ns,
            })
        });
        self.episodes.iter().cloned().chain(stuck).collect()
    }

    /// What to say if some futures' awaits were not seen.
    pub fn explain_hidden(&self) -> Option<String> {
        let first = self.hidden.first()?;
        let others = match self.hidden.len() as u64 - 1 {
            0 => String::new(),
            count => format!(", and at {}", counted(count, "other line")),
        };
        Some(format!(
            "The awaits inside the futures that are awaited at {first}{others} were not seen. Those of a \
             FuturesUnordered or a Shared are seen unless the program is stripped. Spawn any others as tasks."
        ))
    }

    /// When the last snapshot was taken.
    pub fn latest_unix_ns(&self) -> Option<i64> {
        self.processes.values().map(|process| process.latest.unix_ns).max()
    }
}
