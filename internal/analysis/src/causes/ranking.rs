//! Sums polls into causes as they are read, so that memory does not grow with their number.

use super::cause::Cause;
use super::held::{Held, HeldStretch};
use super::places::{CauseKey, Part, Places};
use crate::blame::{self, Verdict};
use crate::occurrences::Occurrences;
use crate::tally::{Tally, sum};
use foldhash::HashMap;
use pollcatch_format::{Poll, PollSample, Shortage, Source};
use std::cmp::Reverse;
use std::sync::Arc;

const MAX_STUCK: usize = 256;

/// The time that polls lost to a lack of CPU.
#[derive(Clone, Debug, Default)]
pub struct Starvation {
    /// The polls that were long for no other reason, and the longest.
    pub polls: u64,
    pub max_ns: u64,
    pub total_ns: u64,
    pub kinds: Tally<Shortage>,
    /// The most workers of a runtime that it happened on, and that runtime's run.
    pub workers: u32,
    pub run: u64,
    pub seen: Occurrences,
}

/// All that the polls add up to. Each list of causes has the most harm first.
#[derive(Debug, Default)]
pub struct Summary {
    pub causes: Vec<Cause>,
    /// The polls with a cause.
    pub at_fault: u64,
    pub starvation: Starvation,
    /// The places of the time in `allow_blocking` and `block_in_place`, and how many polls that excused.
    pub excused: Vec<Cause>,
    pub excused_polls: u64,
    /// The places of the time in which workers had no rest, though no poll was long. Then its longest stretch.
    pub busy: Vec<Cause>,
    pub busy_longest_ns: u64,
    pub busy_seen: Occurrences,
    /// The polls that never ended, in order of process and start.
    pub stuck: Vec<Poll>,
    /// The allowed names that no poll passed through.
    pub unused_allow: Vec<String>,
}

#[derive(Debug, Default)]
struct CauseTable {
    numbers: HashMap<CauseKey, usize>,
    causes: Vec<Cause>,
}

impl CauseTable {
    fn add(&mut self, poll: &Poll, part: &Part<'_>, places: &mut Places) -> usize {
        let number = self.numbers.get(&part.key).copied().unwrap_or_else(|| {
            let mut cause = Cause::default();
            (cause.key, cause.number) = (part.key.clone(), self.causes.len());
            self.causes.push(cause);
            *self.numbers.entry(part.key.clone()).or_insert(self.causes.len() - 1)
        });
        self.causes[number].add(poll, part, places);
        number
    }

    fn finish(mut self, places: &mut Places) -> Vec<Cause> {
        for cause in &mut self.causes {
            cause.finish(places);
        }
        self.causes.sort_by(|a, b| (Reverse(a.harm_ns()), &a.key).cmp(&(Reverse(b.harm_ns()), &b.key)));
        self.causes
    }
}

/// The sums so far.
#[derive(Debug, Default)]
pub struct Ranking {
    pub places: Places,
    /// The length from which a poll counts. Without it, each poll's own threshold.
    pub limit_ns: Option<u64>,
    /// The functions whose time does not count.
    pub allow: Vec<String>,
    /// Whether a poll that reaches the limit only with its time without a CPU is cleared, however little that is.
    pub forgives_starvation: bool,
    used_allow: Vec<String>,
    summary: Summary,
    causes: CauseTable,
    excused: CauseTable,
    busy: CauseTable,
    held: Held,
    /// By label or spawn location, the cause of the last poll that had a stack.
    last_sampled: HashMap<Option<Arc<str>>, CauseKey>,
}

impl Ranking {
    pub fn new(own: &[String]) -> Ranking {
        Ranking { places: Places::new(own), ..Ranking::default() }
    }

    /// Returns the poll's verdict and, if it is at fault, the number of each of its causes with that cause's part.
    pub fn add<'a>(&mut self, poll: &'a Poll) -> (Verdict, Vec<(usize, Part<'a>)>) {
        if poll.source == Source::Busy {
            self.add_busy(poll);
            return (Verdict::Short, Vec::new());
        }
        let passes =
            |name: &String| poll.samples.iter().any(|sample| crate::frames::passes_through(&sample.stack, name));
        let used: Vec<String> =
            self.allow.iter().filter(|name| !self.used_allow.contains(name) && passes(name)).cloned().collect();
        self.used_allow.extend(used);
        let limit = self.limit_ns.unwrap_or(poll.threshold_ns.min(poll.duration_ns));
        let mut judged = blame::blame(poll, limit, &self.allow);
        if self.forgives_starvation && judged.verdict == Verdict::AtFault && judged.own_ns < limit {
            judged.verdict = Verdict::Starved;
        }
        let (summary, places) = (&mut self.summary, &mut self.places);
        if judged.verdict == Verdict::Excused || judged.excused_ns >= limit.max(1) {
            summary.excused_polls += u64::from(judged.verdict == Verdict::Excused);
            for part in places.split(poll, &judged.excused_shares, judged.excused_ns, limit) {
                self.excused.add(poll, &part, places);
            }
        }
        if !matches!(judged.verdict, Verdict::AtFault | Verdict::Starved) {
            return (judged.verdict, Vec::new());
        }
        if judged.verdict == Verdict::Starved || judged.starved_ns >= limit.max(1) {
            let starvation = &mut summary.starvation;
            starvation.polls += u64::from(judged.verdict == Verdict::Starved);
            starvation.max_ns = starvation.max_ns.max(judged.starved_ns);
            starvation.total_ns = sum([starvation.total_ns, judged.starved_ns]);
            starvation.seen.add(poll.run, poll.end_unix_ns(), poll.duration_ns);
            starvation.kinds.add(poll.shortage, judged.starved_ns);
            (starvation.workers, starvation.run) = (starvation.workers, starvation.run).max((poll.workers, poll.run));
        }
        if judged.verdict == Verdict::Starved {
            return (Verdict::Starved, Vec::new());
        }

        summary.at_fault += 1;
        if !poll.finished && summary.stuck.len() < MAX_STUCK {
            summary.stuck.push(poll.clone());
        }
        let mut parts = places.split(poll, &judged.shares, judged.own_ns, limit);
        let site = poll.label.clone().or(poll.spawned_at.clone());
        if parts[0].key.has_stack && self.last_sampled.len() < 4096 {
            self.last_sampled.insert(site, parts[0].key.clone());
        } else if let Some(key) = self.last_sampled.get(&site).filter(|_| poll.unsampled) {
            // In a storm, stacks are a sample. The last one from the same site is a fair draw.
            parts[0].key = key.clone();
        }
        let add = |(index, part): (usize, Part<'a>)| {
            let cause = self.causes.add(poll, &part, places);
            if index == 0 {
                self.causes.causes[cause].add_victims(poll, places);
            }
            if poll.workers > 0 {
                let stretch =
                    HeldStretch { start: poll.start_unix_ns, end: poll.end_unix_ns(), cause, takes_worker: index == 0 };
                self.held.add((poll.run, poll.runtime, poll.workers), stretch);
            }
            (cause, part)
        };
        (Verdict::AtFault, parts.into_iter().enumerate().map(add).collect())
    }

    fn add_busy(&mut self, stretches: &Poll) {
        self.summary.busy_longest_ns = self.summary.busy_longest_ns.max(stretches.least_ns.unwrap_or(0));
        self.summary.busy_seen.add(stretches.run, stretches.end_unix_ns(), stretches.duration_ns);
        let total = sum(stretches.samples.iter().map(|sample| sample.weight_ns));
        for sample in &stretches.samples {
            let shares: [(&PollSample, u64); 1] =
                [(sample, crate::tally::scale(stretches.duration_ns, sample.weight_ns, total))];
            for part in self.places.split(stretches, &shares, shares[0].1, 0) {
                self.busy.add(stretches, &part, &mut self.places);
            }
        }
    }

    pub fn finish(mut self) -> Summary {
        for (cause, nanos) in self.held.finish() {
            self.causes.causes[cause].all_held_ns = Some(nanos);
        }
        self.summary.stuck.sort_by_key(|poll| (poll.run, poll.start_unix_ns));
        let [mut causes, excused, busy] =
            [self.causes, self.excused, self.busy].map(|table| table.finish(&mut self.places));
        let holder = |waiter: &Cause| {
            waiter.holders.heaviest().map(|(function, line, ..)| ((function, line), waiter.key.title()))
        };
        let waiters: HashMap<_, String> = causes.iter().rev().filter_map(holder).collect();
        for cause in &mut causes {
            let place = (cause.key.culprit.as_ref().map(|culprit| culprit.function.clone()), cause.line());
            cause.keeps_waiting = waiters.get(&place).filter(|_| place.0.is_some()).cloned();
        }
        self.summary.unused_allow = self.allow.into_iter().filter(|name| !self.used_allow.contains(name)).collect();
        Summary { causes, excused, busy, ..self.summary }
    }
}

/// Sums up these polls. `own` names more of the program's crates.
pub fn rank<'a>(polls: impl IntoIterator<Item = &'a Poll>, own: &[String]) -> Summary {
    let mut ranking = Ranking::new(own);
    for poll in polls {
        let _ = ranking.add(poll);
    }
    ranking.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use pollcatch_stacks::Frame;

    /// Each sample is its weight, the program's function, and the line.
    fn poll(samples: &[(u64, &str, u32)]) -> Poll {
        let sample = |&(weight_ns, symbol, line): &(u64, &str, u32)| PollSample {
            weight_ns,
            count: 1,
            stack: [Frame { file: Some("src/main.rs".into()), line, ..Frame::new("app", symbol) }.into()]
                .into_iter()
                .collect(),
            ..PollSample::default()
        };
        let duration_ns = sum(samples.iter().map(|sample| sample.0)).max(10);
        let samples = samples.iter().map(sample).collect();
        Poll { source: Source::Catcher, threshold_ns: 10, finished: true, duration_ns, samples, ..Poll::default() }
    }

    fn ranked(polls: &[Poll]) -> Vec<(String, Option<u32>, u64, u64)> {
        let row = |cause: &Cause| {
            (cause.key.title(), cause.line().map(|(_, line)| line), cause.lengths.count, cause.lengths.total)
        };
        rank(polls, &[]).causes.iter().map(row).collect()
    }

    #[test]
    fn a_function_is_one_cause_and_a_poll_counts_for_each_place_that_took_real_time() {
        let polls = [
            poll(&[(20, "app::often", 5), (30, "app::often", 6)]),
            poll(&[(7, "app::brief", 1), (200, "app::once", 9), (40, "app::often", 6)]),
            Poll { excused: true, excused_ns: 900, ..poll(&[(900, "app::allowed", 2)]) },
            Poll { starved_ns: 895, ..poll(&[(900, "app::innocent", 3)]) },
            poll(&[]),
        ];
        let expected = [("app::once", Some(9), 1, 207), ("app::often", Some(6), 2, 90), ("(no stack)", None, 1, 10)];
        assert_eq!(ranked(&polls), expected.map(|(title, line, count, total)| (title.to_string(), line, count, total)));
        let summary = rank(&polls, &[]);
        assert_eq!((summary.excused[0].key.title(), summary.excused[0].lengths.total), ("app::allowed".into(), 900));
        assert_eq!((summary.starvation.polls, summary.starvation.total_ns), (1, 895));
    }

    #[test]
    fn an_id_outlasts_moved_lines_and_a_change_of_mangling() {
        let id = |symbol, line| rank(&[poll(&[(20, symbol, line)])], &[]).causes[0].key.id();
        assert_eq!(id("app::f::{{closure}}", 5), id("app::f::{closure#0}", 50));
        assert_ne!(id("app::f", 5), id("app::g", 5));
    }

    #[test]
    fn polls_passed_over_in_a_storm_count_for_a_sampled_one() {
        let polls = [poll(&[(20, "app::f", 5)]), Poll { unsampled: true, duration_ns: 30, ..poll(&[]) }];
        assert_eq!(ranked(&polls), [("app::f".to_string(), Some(5), 2, 50)]);
    }
}
