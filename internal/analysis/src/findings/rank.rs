//! Says which of the things that were observed are findings, and orders them by the harm that each did to tasks.

use super::finding::{BusyRuntime, Finding, LackOfCpu, SlowAwait, Slowness};
use crate::causes::Summary;
use crate::coverage::Coverage;
use crate::tally::sum;
use crate::waits::{AwaitKind, AwaitTotal, LabelTotal, Trouble, Unpolled, WaitEvidence, Waits};
use pollcatch_format::Proven;
use std::cmp::Reverse;

/// Long waits are a finding once they add up to this many thresholds, and to this share of all that requests waited.
const MIN_THRESHOLDS: u64 = 10;
const MIN_SHARE_OF_WAITING: f64 = 0.1;
/// A request is in a loop if it waits this often at one line, for half of its time.
const MIN_LOOP_WAITS: u64 = 5;
/// Tasks go round a loop if they wait at one line this often in a second, and this often in a row.
const MIN_LOOP_RATE: f64 = 1000.0;
const MIN_LOOP_RUN: u64 = 100;
/// One task redials if it connects this often in a second. A pause of 50 ms between tries stays below that.
const MIN_REDIAL_RATE: f64 = 25.0;
/// A lack of CPU that made no poll long counts once it is this share of the long polls' time.
const MIN_STARVED_SHARE: f64 = 0.1;

/// All that one set of recordings shows.
#[derive(Debug, Default)]
pub struct Observed {
    pub polls: Summary,
    pub proven: Vec<Proven>,
    pub waits: Vec<WaitEvidence>,
    pub awaits: Vec<AwaitTotal>,
    pub requests: Vec<LabelTotal>,
    pub unpolled: Vec<Unpolled>,
    /// The time that was recorded and selected.
    pub period_ns: u64,
    pub threshold_ns: u64,
}

impl Observed {
    pub fn new(polls: Summary, waits: &Waits, threshold_ns: u64, period_ns: u64) -> Observed {
        Observed {
            polls,
            proven: Vec::new(),
            waits: waits.evidence(threshold_ns, period_ns),
            awaits: waits.awaits(),
            requests: waits.requests(),
            unpolled: waits.profile.unpolled().cloned().collect(),
            period_ns,
            threshold_ns,
        }
    }

    /// Whether tasks come round to this await very often, with no other work to wait for.
    pub fn is_hot_loop(&self, total: &AwaitTotal) -> bool {
        total.is_own_work() && total.rate(self.period_ns) >= MIN_LOOP_RATE && total.run_length() >= MIN_LOOP_RUN
    }

    /// Whether each task that comes to this await opens connection after connection there.
    fn is_redial(&self, total: &AwaitTotal) -> bool {
        let run = total.run_length();
        let rate_of_one_task = run as f64 * 1e9 / self.period_ns.max(1) as f64;
        total.at.is_connect && total.is_own_work() && run >= MIN_LOOP_RUN && rate_of_one_task >= MIN_REDIAL_RATE
    }

    /// The time that requests waited at all their awaits.
    pub fn request_waiting_ns(&self) -> u64 {
        sum(self
            .awaits
            .iter()
            .filter(|total| total.is_in_request && !self.is_idle(total))
            .map(|total| total.lengths.total))
    }

    fn least_lost_ns(&self) -> u64 {
        self.threshold_ns.saturating_mul(MIN_THRESHOLDS).max(1)
    }

    /// The loop that this await is in, if the slowest request of some label shows one.
    fn request_loop(&self, total: &AwaitTotal) -> Option<(Slowness<'_>, u64)> {
        for (name, lost_ns) in total.labels.ranked() {
            let Some(label) = self.requests.iter().find(|label| label.label == name) else { continue };
            let Some((slowest, part)) = label.slowest.first().and_then(|it| Some((it, it.parts.first()?))) else {
                continue;
            };
            let is_here = (&part.at.place, &part.at.callers) == (&total.at.place, &total.at.callers);
            let is_most = part.total_ns >= self.threshold_ns.max(slowest.request.waiting_ns() / 2);
            if is_here && is_most && part.count >= MIN_LOOP_WAITS {
                // Only the requests that were slow lost time.
                return Some((
                    Slowness::Loop { label, part },
                    lost_ns.min(label.lengths.total_from(self.threshold_ns)),
                ));
            }
        }
        None
    }

    /// Whether an await in a request only waits for work. An accept loop, a ticker or a worker can have a label too.
    pub fn is_idle(&self, total: &AwaitTotal) -> bool {
        let (at, name) = (&total.at, total.labels.heaviest());
        let label = self.requests.iter().find(|label| Some(&label.label) == name.as_ref());
        let never_ends = label.is_some_and(|label| label.unfinished == label.lengths.count);
        let is_lifelong = never_ends || label.is_some_and(|label| label.lengths.max >= self.period_ns / 2);
        let is_in_body = at.stack.iter().any(|frame| frame.symbol.ends_with("::poll_frame"));
        if at.is_for_work {
            at.kind != AwaitKind::Message || is_lifelong || is_in_body
        } else {
            at.kind == AwaitKind::Timer && total.repeats > 0 && (never_ends || is_in_body)
        }
    }

    /// The finding of an await at which requests lost `lost_ns`, of the `all_waiting_ns` that they waited anywhere.
    pub fn slow_await<'a>(
        &self,
        total: &'a AwaitTotal,
        slowness: Slowness<'a>,
        lost_ns: u64,
        all_waiting_ns: u64,
    ) -> SlowAwait<'a> {
        let is_shared =
            self.awaits.iter().any(|other| other.at.place == total.at.place && other.at.callers != total.at.callers);
        let causes = &self.polls.causes;
        let was_frozen = causes.iter().any(|cause| cause.driver_unpolled_ns > 0 || cause.all_held_ns > Some(0));
        let long_wait_ns = lost_ns / total.lengths.count_from(self.threshold_ns).max(1);
        let longest_poll_ns = causes.iter().map(|cause| cause.longest_poll_ns).max().unwrap_or(0);
        let may_be_a_victim = matches!(slowness, Slowness::LongWaits { .. })
            && was_frozen
            && long_wait_ns <= longest_poll_ns.saturating_mul(2);
        SlowAwait { total, slowness, lost_ns, all_waiting_ns, is_shared, may_be_a_victim }
    }

    fn slow_awaits(&self) -> Vec<SlowAwait<'_>> {
        let (all_waiting_ns, threshold_ns) = (self.request_waiting_ns(), self.threshold_ns);
        let least = self.least_lost_ns().max((all_waiting_ns as f64 * MIN_SHARE_OF_WAITING) as u64);
        let mut all = Vec::new();
        for total in
            self.awaits.iter().filter(|total| total.is_in_request && total.at.place.is_own && !self.is_idle(total))
        {
            if self.waits.iter().any(|known| known.is_alarm && known.explains(&total.at.place)) {
                continue;
            }
            let long_waits = Slowness::LongWaits { count: total.lengths.count_from(threshold_ns), threshold_ns };
            let (slowness, lost_ns) =
                self.request_loop(total).unwrap_or((long_waits, total.lengths.total_from(threshold_ns)));
            if lost_ns >= least {
                all.push(self.slow_await(total, slowness, lost_ns, all_waiting_ns));
            }
        }
        all
    }

    pub fn busy(&self) -> Option<BusyRuntime<'_>> {
        let is_loop = |total: &&AwaitTotal| self.is_hot_loop(total) || self.request_loop(total).is_some();
        let hot_loop = self.awaits.iter().filter(is_loop).max_by_key(|total| total.count());
        let mut busy = BusyRuntime { places: &self.polls.busy, longest_ns: 0, hot_loop, seen: &self.polls.busy_seen };
        busy.longest_ns = self.polls.busy_longest_ns.min(busy.total_ns());
        (!busy.places.is_empty()).then_some(busy)
    }

    /// The time of all the long polls that have a cause.
    pub fn long_poll_ns(&self) -> u64 {
        sum(self.polls.causes.iter().map(|cause| cause.lengths.total))
    }

    fn lack_of_cpu(&self, coverage: &Coverage) -> Option<LackOfCpu<'_>> {
        let starvation = &self.polls.starvation;
        if starvation.polls == 0 && starvation.total_ns as f64 <= self.long_poll_ns() as f64 * MIN_STARVED_SHARE {
            return None;
        }
        let process = coverage.processes.get(&starvation.run);
        let quota_cores = process.map(|process| process.quota_millicores as f64 / 1000.0).filter(|&quota| quota > 0.0);
        Some(LackOfCpu { starvation, cores: process.map(|process| process.cores), quota_cores })
    }
}

/// Harm is compared only within one of these.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Proven,
    /// It has not ended, so its harm has no bound.
    StuckPoll,
    /// A holder whose answer does not come. Those that wait for what it holds are its victims.
    StuckHolder,
    /// Tasks that are stuck behind a holder that is known, and then any others.
    HeldUp,
    StuckTask,
    Timed,
    /// It costs memory, or throughput that no one line explains.
    Untimed,
    /// Nothing of the program's is known to explain it.
    LackOfCpu,
    NoStack,
    Harmless,
}

fn harm_of_waits(found: &WaitEvidence, observed: &Observed) -> (Tier, u64) {
    match found.trouble {
        _ if !found.is_alarm => (Tier::Harmless, found.total_ns),
        Trouble::Stuck
            if found.usual_ns.is_some() && observed.waits.iter().any(|other| other.is_held_at(&found.at.place)) =>
        {
            (Tier::StuckHolder, found.total_ns)
        }
        // In a deadlock, the lock is where the cycle is best broken.
        Trouble::Stuck if found.has_holder() => (Tier::HeldUp, found.total_ns),
        Trouble::Stuck => (Tier::StuckTask, found.total_ns),
        Trouble::Queue | Trouble::Pool => (Tier::Timed, found.total_ns),
        // Leaked tasks that are still woken take the workers for the whole time, and make the polls that wake them long.
        Trouble::Leak if found.at.active.saturating_mul(2) > found.count => {
            let victims = observed.polls.causes.iter().flat_map(|cause| &cause.victims);
            let delays = victims.filter(|((place, _), _)| *place == found.at.place).map(|(_, delays)| delays.total_ns);
            let busy = observed.polls.busy.iter().map(|place| place.lengths.total);
            (Tier::Timed, sum(delays.chain(busy).chain([observed.period_ns])))
        }
        Trouble::Leak => (Tier::Untimed, found.count),
    }
}

fn harm(finding: &Finding<'_>, observed: &Observed) -> (Tier, u64) {
    match finding {
        Finding::Proven(proven) => (Tier::Proven, proven.is_final.into()),
        Finding::LongPolls(cause) if !cause.key.has_stack => (Tier::NoStack, cause.harm_ns()),
        Finding::LongPolls(cause) if cause.unfinished > 0 => (Tier::StuckPoll, cause.harm_ns()),
        Finding::LongPolls(cause) => (Tier::Timed, cause.harm_ns()),
        Finding::Waits(found) => harm_of_waits(found, observed),
        Finding::SlowAwait(slow) if slow.may_be_a_victim => (Tier::Untimed, slow.lost_ns),
        Finding::SlowAwait(slow) => (Tier::Timed, slow.lost_ns),
        Finding::Unpolled(unpolled) => (Tier::Timed, unpolled.lengths.total_from(observed.threshold_ns)),
        // If the runtime was busy, this loop is why.
        Finding::Redial(_) => (Tier::Timed, observed.busy().map_or(0, |busy| busy.total_ns())),
        Finding::Busy(busy) => busy.culprit().map_or((Tier::Untimed, 0), |cause| (Tier::Timed, cause.lengths.total)),
        Finding::LackOfCpu(lack) => (Tier::LackOfCpu, lack.starvation.total_ns),
    }
}

/// The findings, the worst first.
pub fn rank<'a>(observed: &'a Observed, coverage: &Coverage) -> Vec<Finding<'a>> {
    let is_long = |unpolled: &&Unpolled| unpolled.lengths.total_from(observed.threshold_ns) >= observed.least_lost_ns();
    let mut all: Vec<Finding<'a>> = observed.polls.causes.iter().map(Finding::LongPolls).collect();
    // A lock that was only held when it was dumped may have been released since.
    let is_stuck =
        !observed.polls.stuck.is_empty() || observed.waits.iter().any(|found| found.trouble == Trouble::Stuck);
    all.extend(observed.proven.iter().filter(|proven| proven.is_final || is_stuck).map(Finding::Proven));
    all.extend(observed.waits.iter().map(Finding::Waits));
    all.extend(observed.slow_awaits().into_iter().map(Finding::SlowAwait));
    all.extend(observed.unpolled.iter().filter(is_long).map(Finding::Unpolled));
    all.extend(observed.awaits.iter().filter(|total| observed.is_redial(total)).map(Finding::Redial));
    all.extend(observed.busy().map(Finding::Busy));
    all.extend(observed.lack_of_cpu(coverage).map(Finding::LackOfCpu));
    all.sort_by_cached_key(|finding| {
        let (tier, harm) = harm(finding, observed);
        (tier, Reverse(harm))
    });
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::causes;
    use crate::waits::{ParkedAt, Place};
    use pollcatch_format::{Poll, PollSample, Source};
    use pollcatch_stacks::Frame;

    const MS: u64 = 1_000_000;

    fn awaits(function: &str, is_in_request: bool, count: u64, length_ms: u64) -> AwaitTotal {
        let place = Place { function: function.into(), is_own: true, ..Place::default() };
        let mut total =
            AwaitTotal { at: ParkedAt { place, ..ParkedAt::default() }, is_in_request, ..AwaitTotal::default() };
        total.lengths.add_many(length_ms * MS, count);
        total
    }

    fn ranked(blocked_ms: u64, is_finished: bool, awaits: Vec<AwaitTotal>) -> Vec<String> {
        let stack = [Frame { file: Some("src/main.rs".into()), line: 1, ..Frame::new("app", "app::blocks") }.into()];
        let samples =
            vec![PollSample { weight_ns: 1, count: 1, stack: stack.into_iter().collect(), ..PollSample::default() }];
        let (source, threshold_ns) = (Source::Catcher, 10 * MS);
        let poll = Poll {
            source,
            threshold_ns,
            finished: is_finished,
            duration_ns: blocked_ms * MS,
            samples,
            ..Poll::default()
        };
        let observed = Observed { polls: causes::rank([&poll], &[]), awaits, threshold_ns, ..Observed::default() };
        rank(&observed, &Coverage::default()).iter().map(|finding| finding.place().unwrap().function).collect()
    }

    #[test]
    fn the_most_harm_leads_and_a_poll_that_has_not_ended_outranks_any() {
        let query = || vec![awaits("app::query", true, 10, 400)];
        assert_eq!(ranked(50, true, query()), ["app::query", "app::blocks"]);
        assert_eq!(ranked(5000, true, query()), ["app::blocks", "app::query"]);
        assert_eq!(ranked(50, false, query()), ["app::blocks", "app::query"]);
    }

    #[test]
    fn short_waits_and_waits_outside_requests_are_no_finding() {
        let all = vec![awaits("app::quick", true, 10_000, 2), awaits("app::accept", false, 10, 900)];
        assert_eq!(ranked(50, true, all), ["app::blocks"]);
    }

    #[test]
    fn a_line_that_several_callers_share_is_located_by_the_slow_caller() {
        let called_by = |caller: &str, length_ms| {
            let mut total = awaits("app::query", true, 10, length_ms);
            total.at.callers = vec![Place { function: caller.into(), ..Place::default() }];
            total
        };
        let location = |awaits| {
            let observed = Observed { awaits, threshold_ns: 10 * MS, ..Observed::default() };
            rank(&observed, &Coverage::default())[0].location().unwrap()
        };
        assert_eq!(location(vec![called_by("app::discount", 400)]), "app::query");
        assert_eq!(
            location(vec![called_by("app::tax", 2), called_by("app::discount", 400)]),
            "app::query, from app::discount"
        );
    }

    #[test]
    fn only_a_task_that_connects_with_no_pause_redials() {
        let redials = |is_connect: bool, tasks: u64, dials: u64| {
            let mut total = awaits("app::dial", false, tasks * dials, 1);
            (total.at.is_connect, total.repeats) = (is_connect, tasks * (dials - 1));
            let observed = Observed { awaits: vec![total], period_ns: 60_000 * MS, ..Observed::default() };
            matches!(rank(&observed, &Coverage::default())[..], [Finding::Redial(_)])
        };
        assert!(redials(true, 1, 6000) && redials(true, 50, 6000));
        assert!(!redials(false, 1, 6000), "a loop of reads");
        assert!(!redials(true, 500, 600), "many tasks that each pause for 100 ms");
        assert!(!redials(true, 100_000, 1), "a task for each connection");
    }

    #[test]
    fn an_accept_loop_with_a_label_is_no_finding() {
        let mut accept = awaits("app::accept", true, 10, 900);
        (accept.at.is_for_work, accept.at.kind) = (true, AwaitKind::Io);
        assert_eq!(ranked(50, true, vec![accept]), ["app::blocks"]);
    }
}
