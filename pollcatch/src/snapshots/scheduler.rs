//! Takes snapshots as often as that is cheap, and says which are worth writing.

use super::jobs::Jobs;
use super::naming::{label, named};
use super::profile::{ProfileReader, open_requests};
use super::program_end::{EndOfMain, Ending};
use super::reader::{Branch, Group, RawSnapshot, last_await};
use super::suspicion::{Cancellations, outlasts_history};
use super::totals::WaitTotals;
use crate::bucket::Bucket;
use crate::clock::{self, Rate, Ticks};
use crate::hot_path::sites::Site;
use crate::hot_path::{records, slots, take_limits};
use crate::namer::Namer;
use crate::os;
use crate::state::Run;
use crate::sync::lock;
use pollcatch_analysis::frames;
use pollcatch_format::{Snapshot, Taken, Waited};
use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// After a snapshot comes a rest this many times as long. So snapshots take 1% of a core, however many tasks there are.
const REST_RATIO: u64 = 100;
/// A short run needs several all the same, so they may first take this much time with no rest.
const HEAD_START: Duration = Duration::from_millis(200);
/// A snapshot is written once this share of the run's age has passed since the last: if it has changed, if tasks are
/// stuck, and otherwise.
const CHANGED_SHARE: f64 = 1.0 / 16.0;
const STUCK_SHARE: f64 = 0.25;
const UNCHANGED_SHARE: f64 = 0.5;
/// In the first two cases, one is written at least this often.
const LONGEST_GAP: Duration = Duration::from_secs(15);
/// The profile is the bulk of a busy service's snapshot. So it is added once this share of the run's age has passed since it
/// last was, within these bounds. Big news waits only for the shortest.
const PROFILE_SHARE: f64 = 0.25;
const SHORTEST_PROFILE_GAP: Duration = Duration::from_millis(500);
const LONGEST_PROFILE_GAP: Duration = Duration::from_secs(10);
/// Big news may bring this many early writes in a row, which covers two starts of a load. After those it at most doubles
/// what a service with many awaits writes.
const NEWS_BURST: u64 = 30;
/// While something looks like a hang, a snapshot with the profile comes once this share of that thing's age has passed.
const SUSPECT_SHARE: f64 = 0.25;

/// How soon a snapshot should reach the disk.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Urgency {
    Routine,
    /// Tasks wait at a stack that no snapshot has had.
    New,
    /// What is stuck has changed, so the process may soon be killed.
    Stuck,
}

/// A group's sites and its count, which is what must change for a snapshot to be news.
type Outline = (Option<u64>, Vec<Site>, u64);

fn outline(group: &Group) -> Outline {
    (group.function, group.branches.iter().map(|branch| branch.site).collect(), group.count + group.woken)
}

/// What is remembered of the last snapshot that was written.
#[derive(Default)]
struct Written {
    at: Ticks,
    unix_ns: i64,
    outlines: Vec<Outline>,
    stuck: Vec<Site>,
    has_open_requests: bool,
}

pub(crate) struct SnapshotScheduler {
    run: Arc<Run>,
    totals: Arc<Mutex<WaitTotals>>,
    end_of_main: EndOfMain,
    ending: Ending,
    /// The polls that there had been by the last snapshot.
    polls: u64,
    /// When the rests that the snapshots so far call for will be over.
    rested_by: Ticks,
    written: Written,
    /// Every site that has been written, and how many sites have been named.
    seen: HashSet<Site>,
    sites_named: usize,
    jobs: Jobs,
    cancellations: Cancellations,
    profile: ProfileReader,
    /// When the profile was last written, and the polls that there had been by then.
    profiled: (Ticks, u64),
    news_budget: Bucket,
}

impl SnapshotScheduler {
    pub(crate) fn new(
        run: Arc<Run>,
        totals: Arc<Mutex<WaitTotals>>,
        end_of_main: EndOfMain,
        profile: ProfileReader,
    ) -> SnapshotScheduler {
        SnapshotScheduler {
            written: Written { at: run.started, ..Written::default() },
            profiled: (run.started, 0),
            news_budget: Bucket::default(),
            profile,
            run,
            totals,
            end_of_main,
            ending: Ending::default(),
            polls: 0,
            rested_by: Ticks::ZERO,
            seen: HashSet::new(),
            sites_named: 0,
            jobs: Jobs::default(),
            cancellations: Cancellations::default(),
        }
    }

    /// Whether anything is likely to change, so that the next call should come soon.
    pub(crate) fn is_lively(&self) -> bool {
        self.polls != slots::poll_counts().total()
    }

    /// The snapshot to write, if one is due. `is_asked` forces one.
    pub(crate) fn review(&mut self, namer: &mut Namer, is_asked: bool) -> Option<(Snapshot, Urgency)> {
        records::trim();
        let (rate, began) = (Rate::get(), clock::now());
        let is_resting = began + rate.ticks(HEAD_START) * REST_RATIO < self.rested_by;
        if self.end_of_main.has_come() || (is_resting && !is_asked) {
            return None;
        }
        self.polls = slots::poll_counts().total();
        let cpu_ns = os::thread_cpu_ns();
        let raw = RawSnapshot::take(self.run.started, |_| true);
        let cost = rate.ticks(Duration::from_nanos(os::thread_cpu_ns() - cpu_ns));
        self.rested_by = self.rested_by.max(began) + cost * REST_RATIO;
        let snapshot = self.write_if_due(&raw, namer, is_asked);
        self.ending.see(raw, is_asked);
        snapshot
    }

    /// The snapshot that stands for the program's end.
    pub(crate) fn last(&mut self, namer: &mut Namer) -> Option<(Snapshot, Urgency)> {
        let at_stop = RawSnapshot::take(self.run.started, |_| true);
        let raw = self.ending.last_word(at_stop, self.end_of_main.get(), &lock(&self.totals));
        self.write_if_due(&raw, namer, true)
    }

    fn write_if_due(&mut self, raw: &RawSnapshot, namer: &mut Namer, is_forced: bool) -> Option<(Snapshot, Urgency)> {
        if raw.branches().any(|branch| branch.is_queued) {
            self.jobs.sample_full_pool(namer);
        }
        self.jobs.review(raw.at, namer);
        self.classify_sites(namer);
        let mut stuck = Vec::new();
        for branch in raw.branches().filter(|branch| branch.may_be_stuck()) {
            if branch.is_queued || !frames::is_stripped(&namer.site(branch.site)) {
                stuck.push(branch.site);
            }
        }
        let urgency = if stuck != self.written.stuck {
            Urgency::Stuck
        } else if raw.branches().any(|branch| !self.seen.contains(&branch.site)) {
            Urgency::New
        } else {
            Urgency::Routine
        };
        let outlines: Vec<Outline> = raw.groups.iter().map(outline).collect();
        let rate = Rate::get();
        let age = rate.duration(raw.at - self.run.started);
        let profile_gap = age.mul_f64(PROFILE_SHARE).clamp(SHORTEST_PROFILE_GAP, LONGEST_PROFILE_GAP);
        let is_profile_due = rate.duration(raw.at - self.profiled.0) >= profile_gap && self.polls != self.profiled.1;
        let has_changed = outlines != self.written.outlines
            || is_profile_due
            || self.written.has_open_requests
            || !lock(&self.totals).totals.is_empty();
        let gap = if has_changed {
            age.mul_f64(CHANGED_SHARE).min(LONGEST_GAP)
        } else if !stuck.is_empty() {
            age.mul_f64(STUCK_SHARE).min(LONGEST_GAP)
        } else {
            age.mul_f64(UNCHANGED_SHARE)
        };
        let suspect_gap = self.suspicion(raw, &stuck).map(|age| age.times(SUSPECT_SHARE));
        let has_big_news = rate.duration(raw.at - self.profiled.0) >= SHORTEST_PROFILE_GAP
            && self.profile.has_big_news(self.run.threshold().as_nanos() as u64)
            && self.news_budget.take(raw.at, rate.ticks(LONGEST_PROFILE_GAP), NEWS_BURST);
        let is_forced = is_forced || has_big_news || suspect_gap.is_some_and(|gap| raw.at - self.written.at >= gap);
        if !is_forced && urgency == Urgency::Routine && rate.duration(raw.at - self.written.at) < gap {
            return None;
        }
        self.seen.extend(raw.branches().map(|branch| branch.site));
        let mut snapshot = self.complete(raw, namer);
        let has_open_requests = !snapshot.requests.is_empty();
        if is_profile_due || is_forced || urgency == Urgency::Stuck {
            self.profile.add_news(&mut snapshot, raw.at, namer);
            self.profiled = (raw.at, self.polls);
        }
        // Readers order snapshots by their time of day, which is less exact than a tick.
        snapshot.unix_ns = snapshot.unix_ns.max(self.written.unix_ns + 1);
        self.written = Written { at: raw.at, unix_ns: snapshot.unix_ns, outlines, stuck, has_open_requests };
        Some((snapshot, urgency))
    }

    /// Names the new sites, so that the hot path can do less for those that are idle.
    fn classify_sites(&mut self, namer: &mut Namer) {
        for site in Site::all(self.sites_named) {
            let stack = namer.site(site);
            // A stripped program's waits are all counted, and the decoder tells them apart.
            if !frames::is_stripped(&stack) {
                site.classify(&stack);
            }
            self.sites_named += 1;
        }
    }

    /// For how long the newest thing that looks like a hang has looked so. `stuck` has the sites of overdue locks.
    fn suspicion(&mut self, raw: &RawSnapshot, stuck: &[Site]) -> Option<Ticks> {
        let is_suspect = |branch: &&Branch| {
            (branch.overdue > 0 && stuck.contains(&branch.site))
                || outlasts_history(branch, self.profile.longest_ns(branch.site))
        };
        let waits = raw.branches().filter(is_suspect).map(|branch| branch.longest);
        let jobs = self.jobs.at_locks().map(|(_, waited)| waited);
        waits.chain(jobs).chain(self.cancellations.review(raw.at)).min()
    }

    /// Names the snapshot, and adds all that has been gathered since the last.
    fn complete(&mut self, raw: &RawSnapshot, namer: &mut Namer) -> Snapshot {
        let rate = Rate::get();
        let (totals, last_released) = {
            let mut shared = lock(&self.totals);
            (std::mem::take(&mut shared.totals), shared.last_released.clone())
        };
        let mut snapshot = named(raw, &self.run, namer);
        for (key, total) in
            totals.into_iter().filter(|(key, _)| key.is_for_pool || !key.site.is_idle() || key.releaser != Site::NONE)
        {
            snapshot.waited.push(Waited {
                stack: namer.site(key.site),
                label: label(key.site.label()),
                joins: key.site.joins(),
                was_running: key.was_running,
                is_for_pool: key.is_for_pool,
                is_certain: key.is_certain,
                releaser: namer.site(key.releaser),
                held_over: namer.site(key.held_over),
                lengths: total.lengths.buckets().collect(),
                max_ns: total.lengths.max,
                max_ago_ns: rate.nanos(raw.at - total.longest_ended_at),
            });
        }
        if raw.branches().any(|branch| branch.may_be_stuck()) {
            for (site, wait) in last_released.into_iter().filter(|(site, _)| !site.is_idle()) {
                snapshot.taken.push(Taken {
                    stack: namer.site(site),
                    releaser: namer.site(wait.releaser),
                    taker: namer.site(wait.taker.and_then(last_await).unwrap_or_default()),
                    ago_ns: rate.nanos(raw.at - wait.period.end),
                });
            }
        }
        snapshot.requests = open_requests(self.run.started);
        self.jobs.add_news(&mut snapshot, raw.at);
        snapshot.limits = take_limits(true);
        snapshot
    }
}
