//! Takes snapshots as often as that is cheap, and says which are worth writing.
//!
//! The others become drafts. Each draft replaces the last in the journal, so it takes no room and still outlasts a kill.

use super::jobs::Jobs;
use super::naming::{label, named};
use super::profile::{ProfileReader, open_requests};
use super::program_end::{EndOfMain, Ending};
use super::reader::{Branch, Group, RawSnapshot, last_await};
use super::suspicion::{Cancellations, outlasts_history};
use super::totals::{WaitKey, WaitTotal, WaitTotals};
use crate::clock::{self, Rate, Ticks};
use crate::hot_path::sites::Site;
use crate::hot_path::{records, slots, take_limits};
use crate::namer::Namer;
use crate::os;
use crate::state::Run;
use crate::sync::lock;
use pollcatch_analysis::frames;
use pollcatch_format::{Snapshot, Taken, Waited};
use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// After a snapshot comes a rest this many times as long. So snapshots take 1% of a core, however many tasks there are.
const REST_RATIO: u64 = 100;
/// A short run or a burst needs several all the same, so they may first take this much time with no rest. So may drafts.
const HEAD_START: Duration = Duration::from_millis(200);
/// A snapshot is written once this share of the run's age has passed since the last: if it has changed, if tasks are
/// stuck, and otherwise.
const CHANGED_SHARE: f64 = 1.0 / 16.0;
const STUCK_SHARE: f64 = 0.25;
const UNCHANGED_SHARE: f64 = 0.5;
/// In the first two cases, one is written at least this often.
const LONGEST_GAP: Duration = Duration::from_secs(15);
/// The profile is the bulk of a busy service's snapshot. So it is added once this share of the run's age has passed since it
/// last was, within these bounds.
const PROFILE_SHARE: f64 = 0.25;
const SHORTEST_PROFILE_GAP: Duration = Duration::from_millis(500);
const LONGEST_PROFILE_GAP: Duration = Duration::from_secs(10);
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

/// What a review gives the sinks, in this order.
#[derive(Default)]
pub(crate) struct Review {
    pub(crate) due: Option<(Snapshot, Urgency)>,
    pub(crate) draft: Option<Snapshot>,
}

/// A group's sites and its count, which is what must change for a snapshot to be news.
type Outline = (Option<u64>, Vec<Site>, u64);

fn outline(group: &Group) -> Outline {
    (group.function, group.branches.iter().map(|branch| branch.site).collect(), group.count + group.woken)
}

/// The rest that one kind of work has called for.
#[derive(Default)]
struct Rest {
    ends_at: Ticks,
}

impl Rest {
    /// The latest end that still lets work go ahead at this moment.
    fn allowed_end(now: Ticks) -> Ticks {
        now + Rate::get().ticks(HEAD_START) * REST_RATIO
    }

    fn is_due(&self, now: Ticks) -> bool {
        self.ends_at > Rest::allowed_end(now)
    }

    /// Adds the rest for the work that this thread began then, when its CPU time was `cpu_ns`.
    fn add(&mut self, began: Ticks, cpu_ns: u64) {
        let work = Rate::get().ticks(Duration::from_nanos(os::thread_cpu_ns() - cpu_ns));
        self.ends_at = self.ends_at.max(began) + work * REST_RATIO;
    }

    /// Shortens it just enough for work to go ahead now.
    fn cut_short(&mut self, now: Ticks) {
        self.ends_at = self.ends_at.min(Rest::allowed_end(now));
    }
}

/// What is remembered of the last snapshot that was written.
#[derive(Default)]
struct Written {
    at: Ticks,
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
    snapshot_rest: Rest,
    written: Written,
    /// Every site that has been written, and how many sites have been named.
    seen: HashSet<Site>,
    sites_named: usize,
    jobs: Jobs,
    cancellations: Cancellations,
    profile: ProfileReader,
    /// When the profile was last written, and the polls that there had been by then.
    profiled: (Ticks, u64),
    /// The polls that there had been by the last draft.
    drafted_polls: u64,
    draft_rest: Rest,
    /// The recording sets this.
    is_draft_too_large: Arc<AtomicBool>,
    /// The time of day of the last snapshot or draft.
    last_unix_ns: i64,
}

impl SnapshotScheduler {
    pub(crate) fn new(
        run: Arc<Run>,
        totals: Arc<Mutex<WaitTotals>>,
        end_of_main: EndOfMain,
        profile: ProfileReader,
        is_draft_too_large: Arc<AtomicBool>,
    ) -> SnapshotScheduler {
        SnapshotScheduler {
            written: Written { at: run.started, ..Written::default() },
            profiled: (run.started, 0),
            drafted_polls: 0,
            draft_rest: Rest::default(),
            is_draft_too_large,
            last_unix_ns: 0,
            profile,
            run,
            totals,
            end_of_main,
            ending: Ending::default(),
            polls: 0,
            snapshot_rest: Rest::default(),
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

    /// Takes a snapshot unless it is time to rest. `is_asked` forces one to be written.
    pub(crate) fn review(&mut self, namer: &mut Namer, is_asked: bool) -> Review {
        records::trim();
        let began = clock::now();
        let is_resting = self.snapshot_rest.is_due(began);
        if self.end_of_main.has_come() || (is_resting && !is_asked) {
            return Review::default();
        }
        self.polls = slots::poll_counts().total();
        let cpu_ns = os::thread_cpu_ns();
        let raw = RawSnapshot::take(self.run.started, |_| true);
        self.snapshot_rest.add(began, cpu_ns);
        let is_forced = self.is_draft_too_large.swap(false, Relaxed) || is_asked;
        let due = self.write_if_due(&raw, namer, is_forced);
        let draft = self.draft_if_due(&raw, namer);
        self.ending.see(raw, is_asked);
        Review { due, draft }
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
        let is_forced = is_forced || suspect_gap.is_some_and(|gap| raw.at - self.written.at >= gap);
        if !is_forced && urgency == Urgency::Routine && rate.duration(raw.at - self.written.at) < gap {
            return None;
        }
        self.seen.extend(raw.branches().map(|branch| branch.site));
        let totals = std::mem::take(&mut lock(&self.totals).totals);
        let mut snapshot = self.complete(raw, totals, namer);
        snapshot.limits = take_limits(true);
        self.jobs.forget_news();
        let has_open_requests = !snapshot.requests.is_empty();
        if is_profile_due || is_forced || urgency == Urgency::Stuck {
            self.profile.add_news(&mut snapshot, raw.at, namer);
            self.profile.forget_news();
            self.profiled = (raw.at, self.polls);
        }
        self.written = Written { at: raw.at, outlines, stuck, has_open_requests };
        // It makes the last draft void, so a new one is due if it lacks the profile.
        self.drafted_polls = self.profiled.1;
        self.draft_rest.cut_short(raw.at);
        Some((snapshot, urgency))
    }

    /// All that has not been written, if any task has run since the last draft.
    fn draft_if_due(&mut self, raw: &RawSnapshot, namer: &mut Namer) -> Option<Snapshot> {
        if self.polls == self.drafted_polls || self.draft_rest.is_due(raw.at) {
            return None;
        }
        let (cpu_ns, totals) = (os::thread_cpu_ns(), lock(&self.totals).totals.clone());
        let mut draft = self.complete(raw, totals, namer);
        draft.limits = take_limits(false);
        self.profile.add_news(&mut draft, raw.at, namer);
        self.drafted_polls = self.polls;
        self.draft_rest.add(raw.at, cpu_ns);
        Some(draft)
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

    /// Names the snapshot, and adds these totals, the open requests and the blocking pool.
    fn complete(&mut self, raw: &RawSnapshot, totals: HashMap<WaitKey, WaitTotal>, namer: &mut Namer) -> Snapshot {
        let (rate, last_released) = (Rate::get(), lock(&self.totals).last_released.clone());
        let mut snapshot = named(raw, &self.run, namer);
        // Readers order snapshots by their time of day, which is less exact than a tick.
        snapshot.unix_ns = snapshot.unix_ns.max(self.last_unix_ns + 1);
        self.last_unix_ns = snapshot.unix_ns;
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
        snapshot
    }
}
