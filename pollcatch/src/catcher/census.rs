//! Takes snapshots of where the tasks wait, gives them names, and says which are worth writing.

use super::last_census::LastCensus;
use super::ledger::Ledger;
use super::namer::Namer;
use super::shared::Shared;
use crate::awaits::sites::Site;
use crate::awaits::{self, Census, Group};
use crate::capture::{Reader, State};
use crate::clock::{self, Rate, Ticks};
use crate::poll::slots;
use crate::{lock, os, tasks};
use pollcatch_report::waits::{Await, AwaitKind, Joins, Parked, STUCK_NS, Snapshot, Taken, Waited};
use pollcatch_report::{Stack, Tally, symbols};
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

/// Snapshots take at most one part in this of a core however many tasks there are, beyond a start that a short run needs.
const TIME_SHARE: u64 = 100;
const HEAD_START: Duration = Duration::from_millis(200);
/// One that has changed is written once one part in this of the run's age has passed, and at least this often.
const AGE_PARTS: u64 = 16;
const LONGEST_GAP: Duration = Duration::from_secs(15);
/// The most threads of a full pool whose stacks one snapshot reads.
const MAX_JOB_STACKS: usize = 32;

/// How soon a snapshot should reach the disk.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Urgency {
    Routine,
    /// Tasks wait at a stack that no snapshot has had.
    New,
    /// What is stuck has changed, so the process may soon be killed.
    Stuck,
}

pub(super) fn take(shared: &Shared, wanted: impl Fn(u64) -> bool) -> Census {
    Census::take(shared.started, Rate::get().ticks(Duration::from_nanos(STUCK_NS)), tasks::states, wanted)
}

/// A census with its names, and nothing else of a snapshot.
pub(super) fn named(census: &Census, shared: &Shared, namer: &mut Namer) -> Snapshot {
    let rate = Rate::get();
    let mut parked = |group: &Group| {
        let awaits = group.branches.iter().map(|branch| {
            let (stack, joins) = match group.function {
                Some(function) => (namer.function(function), Joins::Unseen),
                None => {
                    (namer.site(branch.site), if branch.is_queued { Joins::QueuedJob } else { branch.site.joins() })
                }
            };
            Await {
                stack,
                joins,
                longest_ns: rate.nanos(branch.longest),
                overdue: branch.overdue.0,
                overdue_ns: rate.nanos(branch.overdue.1),
            }
        });
        Parked { count: group.count, woken: group.woken, active: group.active, awaits: awaits.collect() }
    };
    let parked = census.groups.iter().map(&mut parked).collect();
    let since_epoch =
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(rate.duration(clock::now() - census.at));
    Snapshot {
        run: shared.run,
        unix_ns: since_epoch.as_nanos() as i64,
        tasks: census.tasks,
        parked,
        ..Snapshot::default()
    }
}

/// A group's sites and its count, which is what must change for a snapshot to be news.
fn outline(group: &Group) -> (Option<u64>, Vec<Site>, u64) {
    (group.function, group.branches.iter().map(|branch| branch.site).collect(), group.count + group.woken)
}

#[derive(Default)]
pub(super) struct Censor {
    /// The last census, and the polls that there had been by then.
    last: LastCensus,
    polls: u64,
    /// When the time that they have taken will have come down to their share.
    paid_by: Ticks,
    /// The last that was written: when, its outline, and its sites that were stuck.
    written_at: Ticks,
    written_unix_ns: i64,
    written: Vec<(Option<u64>, Vec<Site>, u64)>,
    stuck: Vec<Site>,
    /// Every site that has been written, and how many have been named.
    seen: HashSet<Site>,
    sites_named: usize,
    jobs: Tally<Stack>,
}

impl Censor {
    /// Whether anything is likely to change, so that the next call should come soon.
    pub(super) fn is_lively(&self) -> bool {
        self.polls != slots::poll_counts().total()
    }

    /// Names the new sites, so that the hot path can stop timing those that are idle.
    fn classify(&mut self, namer: &mut Namer) {
        for site in Site::all(self.sites_named) {
            let stack = namer.site(site);
            // A stripped program's waits are all counted, and the decoder tells them apart.
            if !symbols::is_stripped(&stack) && !AwaitKind::of(&stack, Joins::Nothing).0.is_contended() {
                site.set_idle();
            }
            self.sites_named += 1;
        }
    }

    /// The snapshot to write, if one is due. `is_asked` forces one.
    pub(super) fn review(&mut self, shared: &Shared, namer: &mut Namer, is_asked: bool) -> Option<(Snapshot, Urgency)> {
        let (rate, began, parting) = (Rate::get(), clock::now(), lock(&shared.parting).clone());
        (is_asked || (began + rate.ticks(HEAD_START) * TIME_SHARE >= self.paid_by && parting.is_none()))
            .then_some(())?;
        self.polls = slots::poll_counts().total();
        let (cpu_ns, has_parted) = (os::thread_cpu_ns(), parting.is_some());
        let mut census = parting.unwrap_or_else(|| take(shared, |_| true));
        self.paid_by =
            self.paid_by.max(began) + rate.ticks(Duration::from_nanos(os::thread_cpu_ns() - cpu_ns)) * TIME_SHARE;
        let has_shut_down =
            census.at == Ticks::ZERO || (census.tasks == 0 && !has_parted && shared.stopping.load(Relaxed));
        if has_shut_down {
            // The last census from before the end stands, but for the waits that are known to have ended.
            census = self.last.before_the_end(began).clone();
            let (ledger, at) = (lock(&shared.ledger), std::mem::replace(&mut census.at, self.last.at() + Ticks(1)));
            let has_ended = |site: Site| ledger.taken.get(&site).is_some_and(|wait| wait.period.end > at);
            for group in census.groups.iter_mut().filter(|group| group.branches.iter().any(|at| has_ended(at.site))) {
                group.woken += std::mem::take(&mut group.count);
                group.branches.iter_mut().for_each(|branch| (branch.longest, branch.overdue) = Default::default());
            }
        }
        let branches = || census.groups.iter().flat_map(|group| &group.branches);
        if branches().any(|branch| branch.is_queued) {
            self.sample_jobs(namer);
        }
        self.classify(namer);
        let mut may_be_stuck = |site: Site| !site.is_idle() && !symbols::is_stripped(&namer.site(site));
        let stuck = branches().filter(|branch| branch.overdue.0 > 0 && (branch.is_queued || may_be_stuck(branch.site)));
        let (stuck, outlines): (Vec<Site>, Vec<_>) =
            (stuck.map(|branch| branch.site).collect(), census.groups.iter().map(outline).collect());
        let (age, since_written) = (census.at - shared.started, census.at - self.written_at.max(shared.started));
        let has_changed = outlines != self.written || !lock(&shared.ledger).totals.is_empty();
        let gap = if has_changed {
            (age / AGE_PARTS).min(rate.ticks(LONGEST_GAP))
        } else {
            age / if stuck.is_empty() { 2 } else { 4 }
        };
        let urgency = match () {
            () if stuck != self.stuck => Urgency::Stuck,
            () if branches().any(|branch| !self.seen.contains(&branch.site)) => Urgency::New,
            () => Urgency::Routine,
        };
        let is_due = is_asked || urgency > Urgency::Routine || since_written >= gap;
        let snapshot = is_due.then(|| {
            self.seen.extend(branches().map(|branch| branch.site));
            (self.written_at, self.written, self.stuck) = (census.at, outlines, stuck);
            let mut snapshot = self.complete(&census, shared, namer);
            if has_shut_down {
                // Readers order snapshots by their time of day, which is less exact than a tick.
                snapshot.unix_ns = snapshot.unix_ns.max(self.written_unix_ns + 1);
            }
            self.written_unix_ns = snapshot.unix_ns;
            (snapshot, urgency)
        });
        self.last.set(census, is_asked);
        snapshot
    }

    /// Reads, from outside, where some of the pool's threads are blocked.
    fn sample_jobs(&mut self, namer: &mut Namer) {
        let slots = slots::all();
        let jobs: Vec<_> =
            slots.iter().filter(|slot| slot.job().start != Ticks::ZERO && slot.runtime().number == 0).collect();
        let mut reader = Reader::new(0);
        for slot in jobs.iter().step_by(jobs.len().div_ceil(MAX_JOB_STACKS).max(1)) {
            let thread = slot.thread_id.load(Relaxed);
            let Some(State::Blocked(Some(call))) = reader.state(thread) else { continue };
            let stack = reader.stack(thread, &call, None, false).map(|(trace, _)| namer.stack(&trace));
            // A worker that has polled nothing yet looks like a job.
            stack
                .filter(|stack| !stack.is_empty() && !symbols::is_parked(stack))
                .into_iter()
                .for_each(|stack| self.jobs.add(stack, 1));
        }
    }

    fn complete(&mut self, census: &Census, shared: &Shared, namer: &mut Namer) -> Snapshot {
        let (rate, mut ledger) = (Rate::get(), lock(&shared.ledger));
        let Ledger { totals, taken } =
            Ledger { totals: std::mem::take(&mut ledger.totals), taken: ledger.taken.clone() };
        drop(ledger);
        let mut snapshot = named(census, shared, namer);
        for ((is_for_pool, sites), totals) in
            totals.into_iter().filter(|((is_for_pool, sites), _)| *is_for_pool || !sites[0].is_idle())
        {
            let [stack, releaser, held_over] = sites.map(|site| namer.site(site));
            let lengths = totals.lengths.into_values().map(|(sum, count)| (rate.nanos(sum / count), count)).collect();
            let (max_ns, max_ago_ns) = (rate.nanos(totals.longest.0), rate.nanos(census.at - totals.longest.1));
            snapshot.waited.push(Waited { stack, is_for_pool, releaser, held_over, lengths, max_ns, max_ago_ns });
        }
        let is_overdue = census
            .groups
            .iter()
            .flat_map(|group| &group.branches)
            .any(|branch| branch.overdue.0 > 0 && !branch.site.is_idle());
        for (site, wait) in taken.into_iter().filter(|(site, _)| is_overdue && !site.is_idle()) {
            let [stack, releaser, taker] =
                [site, wait.releaser, awaits::awaits_of(wait.taker).unwrap_or_default()].map(|site| namer.site(site));
            snapshot.taken.push(Taken { stack, releaser, taker, ago_ns: rate.nanos(census.at - wait.period.end) });
        }
        Snapshot { jobs: std::mem::take(&mut self.jobs).ranked(), limits: awaits::take_limits(true), ..snapshot }
    }
}
