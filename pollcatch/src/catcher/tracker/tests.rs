//! The tracker on a made-up clock, with one tick a microsecond, against a thread that follows a script.

use super::*;
use crate::capture::{Step, Trace};
use crate::slot::Facts;
use pollcatch_report::{Source, Wait, WaitKind};

const MS: u64 = 1000;
const START: u64 = 1000 * MS;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Does {
    /// In this task and at this place.
    Compute(u64, u32),
    Block(u64, u32),
    /// Interrupts a wait.
    Signal,
    Starve,
    Park,
}

/// What the thread does, for how long, and whether that ends a poll.
type Script = Vec<(Does, u64, bool)>;

#[derive(Clone, Copy, Default)]
struct Setting {
    hooks: bool,
    /// The polls between two publications of a worker that never parks.
    polls_a_stall: u64,
    /// The whole process stands still for this time.
    pause: Option<(u64, u64)>,
    /// The watchdog alone gets no CPU for this time, and the mailbox fills.
    absence: (u64, u64),
}

fn trace(task: u64, place: u32) -> Trace {
    let step = |function: u32, offset: u32| Step { module: 1, offset, function };
    Trace { steps: [step(900, 901), step(100 * task as u32, place), step(1, 2)].into(), whole: true }
}

/// Runs the script in steps of 50 µs, with a timer on the thread's CPU clock. Returns what is caught, and the rounds.
fn simulate(script: Script, setting: Setting) -> (Vec<Caught>, u64) {
    let mut tracker = Tracker::new();
    tracker.set_times(Ticks(10 * MS), Ticks(MS), Ticks(5 * MS));
    let (mut now, mut cpu, mut polls, mut poll_start, mut working_since) = (START, 0, 0, 0, START);
    let (mut progress, mut wake, mut rounds) = (Progress { parks: 1, busy: Ticks::ZERO }, Some(START), 0);
    let (mut pending, mut caught, mut interruption) = (Observation::default(), Vec::new(), None);
    for (does, length, ends_poll) in
        [(Does::Park, 30 * MS, false)].into_iter().chain(script).chain([(Does::Park, 2000 * MS, false)])
    {
        if (does == Does::Park) == progress.is_awake() {
            progress.busy += Ticks(if does == Does::Park { now - working_since } else { 0 });
            (progress.parks, working_since, wake) = (progress.parks + 1, now, wake.or(Some(now)));
        }
        if does != Does::Park && poll_start == 0 {
            (poll_start, polls) = (now, polls + 1);
        }
        interruption = if does == Does::Signal { Some(now) } else { interruption };
        let hooked = Ticks(if setting.hooks { poll_start } else { 0 });
        for _ in 0..length / 50 {
            now += 50;
            if let Some((from, length)) = setting.pause.filter(|&(from, _)| now == START + from) {
                now += length;
                pending.pause = Some(Ticks(START + from)..Ticks(now));
            }
            let sighting = Sighting { at: Ticks(now), cpu: Ticks(cpu), poll_start: hooked, ..Sighting::default() };
            if let Does::Compute(task, place) = does {
                cpu += 50;
                let seen = Seen::Sampled { trace: trace(task.min(1), place), gap: Ticks(5 * MS) };
                pending.sightings.extend((cpu % (5 * MS) == 0).then(|| Sighting {
                    task,
                    seen,
                    cpu: Ticks(cpu),
                    ..sighting.clone()
                }));
            }
            pending.sightings.truncate(4);
            let (from, length) = setting.absence;
            if wake.is_none_or(|wake| now < wake) || (from..from + length).contains(&(now - START)) {
                continue;
            }
            let worker = Some(Worker {
                runtime: 1,
                count: 1,
                is_multi_thread: true,
                is_sure: true,
                progress,
                ..Worker::default()
            });
            let polls = if setting.hooks { polls } else { 0 };
            pending.views = vec![View { poll_start: hooked, polls, cpu: Some(Ticks(cpu)), worker, ..View::default() }];
            let actions = tracker.step(Ticks(now), std::mem::take(&mut pending));
            let answer = |look: &Look| match does {
                Does::Block(..) if look.unmoved_at == Some(Ticks(cpu)) => Seen::Blocked(None),
                Does::Block(task, place) => {
                    Seen::Blocked(Some((trace(task, place), Wait { kind: WaitKind::Sleep, target: None })))
                }
                _ => Seen::Running,
            };
            let sightings = actions
                .looks
                .iter()
                .map(|look| Sighting { seen: answer(look), cpu: Ticks(cpu), interruption, ..sighting.clone() })
                .collect();
            caught.extend(actions.caught);
            caught.extend(tracker.step(Ticks(now), Observation { sightings, ..Observation::default() }).caught);
            (wake, rounds) = (actions.wake.map(|wake| wake.0), rounds + 1);
        }
        cpu += u64::from(matches!(does, Does::Block(..))) * 50;
        if ends_poll {
            let timed = Timed { start: hooked, end: Ticks(now), cpu: Ticks(cpu), ..Timed::default() };
            pending.timed.extend((setting.hooks && now - poll_start >= 10 * MS).then_some(timed));
            poll_start = 0;
            if polls % setting.polls_a_stall.max(1) == 0 && setting.polls_a_stall > 0 {
                (progress.busy, working_since) = (progress.busy + Ticks(now - working_since), now);
            }
        }
    }
    (caught, rounds)
}

fn polls(script: Script, setting: Setting) -> Vec<Caught> {
    simulate(script, setting).0.into_iter().filter(|caught| caught.source != Source::Busy).collect()
}

fn millis(ticks: Ticks) -> u64 {
    (ticks.0 + MS / 2) / MS
}

fn time_at(caught: &Caught, place: u32) -> u64 {
    let there = caught.entries.iter().filter(|entry| entry.trace.steps.get(1).is_some_and(|step| step.offset == place));
    millis(there.fold(Ticks::ZERO, |sum, entry| sum + entry.weight))
}

const HOOKED: Setting = Setting { hooks: true, polls_a_stall: 0, pause: None, absence: (0, 0) };
const BOTH: [Setting; 2] = [HOOKED, Setting { hooks: false, ..HOOKED }];

#[test]
fn time_goes_to_the_call_that_took_it_and_a_poll_is_listed_once() {
    for setting in BOTH {
        let found = polls(vec![(Does::Compute(1, 7), 7 * MS, false), (Does::Block(1, 8), 200 * MS, true)], setting);
        let [poll] = &found[..] else { panic!("{found:?}") };
        assert_eq!((millis(poll.end - poll.start), poll.source == Source::Catcher), (207, setting.hooks));
        assert!(time_at(poll, 7).abs_diff(7) <= 2 && time_at(poll, 8).abs_diff(200) <= 2, "{poll:?}");
    }
}

#[test]
fn a_short_call_after_a_long_one_gets_its_own_time() {
    for setting in BOTH {
        let found = polls(vec![(Does::Block(1, 7), 900 * MS, false), (Does::Block(1, 8), 60 * MS, true)], setting);
        assert!(time_at(&found[0], 8).abs_diff(60) <= 6, "{found:?}");
    }
}

#[test]
fn a_stuck_poll_is_reported_at_each_doubling_under_one_start() {
    for setting in BOTH {
        let found = polls(vec![(Does::Block(1, 7), 4500 * MS, true)], setting);
        let seen: Vec<(u64, bool)> =
            found.iter().map(|poll| (millis(poll.end - poll.start) / 100, poll.finished)).collect();
        assert_eq!(seen[..3], [(10, false), (20, false), (40, false)]);
        assert!(seen.len() == 4 && seen[3].1 && found.iter().all(|poll| poll.start == found[0].start), "{seen:?}");
    }
}

#[test]
fn time_without_a_cpu_is_no_stacks() {
    for setting in BOTH {
        let found = polls(
            vec![(Does::Compute(1, 7), MS, false), (Does::Starve, 60 * MS, false), (Does::Compute(1, 7), MS, true)],
            setting,
        );
        let division = found[0].division.unwrap();
        assert!(millis(division.starved) >= 58 && division.paused == Ticks::ZERO && found.len() == 1, "{found:?}");
    }
}

#[test]
fn a_pause_of_the_process_is_told_apart() {
    for setting in BOTH {
        let script = (0..400).map(|_| (Does::Compute(1, 7), 500, true)).collect();
        let found = polls(script, Setting { pause: Some((100_250, 400 * MS)), polls_a_stall: 8, ..setting });
        let division = found[0].division.unwrap();
        assert!(
            millis(division.paused) >= 390 && millis(division.cpu + division.blocked) < 10 && found.len() == 1,
            "{found:?}"
        );
    }
}

#[test]
fn many_short_polls_are_a_busy_worker_and_no_long_poll() {
    for (tasks, each, polls_a_stall) in [(1, 500, 31), (1, 2 * MS, 31), (3, 200, 61), (7, 200, 61), (61, MS, 61)] {
        for setting in BOTH {
            let script = (0..1_000_000 / each).map(|index| (Does::Compute(1 + index % tasks, 7), each, true)).collect();
            let (found, _) = simulate(script, Setting { polls_a_stall, ..setting });
            assert!(found.iter().all(|caught| caught.source == Source::Busy), "{tasks} of {each}: {found:?}");
            let busy: u64 = found.iter().map(|caught| millis(caught.end - caught.start)).sum();
            assert!(busy > 900 && found.len() <= 3, "{tasks} of {each}: {busy} in {}", found.len());
        }
    }
}

#[test]
fn short_polls_are_no_long_poll_when_the_watchdog_misses_their_samples() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let script = (0..2000).map(|_| (Does::Compute(random.u64(1..=5), 7), 200, true)).collect();
        let absence = (random.u64(150..250) * MS, random.u64(30..80) * MS);
        let found = polls(script, Setting { polls_a_stall: 61, absence, ..BOTH[1] });
        assert!(found.is_empty(), "{seed}: {found:?}");
    }
}

#[test]
fn samples_of_other_tasks_are_told_apart_even_before_a_stalls_guessed_start() {
    let mut tracker = Tracker::new();
    tracker.set_times(Ticks(10 * MS), Ticks(MS), Ticks(5 * MS));
    let mut caught = Vec::new();
    // The watchdog is late once, and the worker has unparked meanwhile.
    for (millis, parks, tasks) in [(0, 1, 0), (40, 2, 4), (46, 2, 0), (52, 3, 0), (500, 3, 0)] {
        let (now, busy) = (Ticks(START + millis * MS), Ticks(if parks == 3 { 45 * MS } else { 0 }));
        let progress = Progress { parks, busy };
        let worker = Worker { runtime: 1, count: 1, is_multi_thread: true, is_sure: true, progress, index: 0 };
        let views = vec![View { cpu: Some(Ticks(millis.min(45) * MS)), worker: Some(worker), ..View::default() }];
        let sample = |task: u64| {
            let seen = Seen::Sampled { trace: trace(1, 7), gap: Ticks(5 * MS) };
            Sighting { task, seen, cpu: Ticks(task * 5 * MS), ..asleep(0, START + (3 + task * 5) * MS) }
        };
        let sightings = (1..=tasks).map(sample).collect();
        caught.extend(tracker.step(now, Observation { views, sightings, ..Observation::default() }).caught);
    }
    assert!(caught.iter().all(|poll| poll.source == Source::Busy), "{caught:?}");
}

#[test]
fn a_long_poll_among_short_ones_is_found_without_hooks() {
    for long in [Does::Compute(9, 8), Does::Block(9, 8)] {
        let short = || (0..2000).map(|index| (Does::Compute(1 + index % 3, 7), 50, true));
        let found = polls(
            short().chain([(long, 25 * MS, true)]).chain(short()).collect(),
            Setting { polls_a_stall: 16, ..BOTH[1] },
        );
        assert!(
            found.len() == 1 && millis(found[0].end - found[0].start).abs_diff(25) <= 5 && time_at(&found[0], 8) > 15,
            "{found:?}"
        );
    }
}

#[test]
fn long_polls_back_to_back_are_told_apart_without_hooks() {
    for kind in [Does::Compute, Does::Block] {
        let found = polls((1..=4).map(|task| (kind(task + 1, 7), 40 * MS, true)).collect(), BOTH[1]);
        assert!(
            found.len() == 4 && found.iter().all(|poll| millis(poll.end - poll.start).abs_diff(40) <= 5),
            "{found:?}"
        );
    }
}

#[test]
fn a_wait_that_is_taken_up_again_after_a_signal_is_no_new_poll() {
    // A signal's traces outlast the wait that it interrupted.
    let (wait, signal) = ((Does::Block(1, 7), 40 * MS, false), (Does::Signal, 0, false));
    let last = (wait.0, wait.1, true);
    let found = polls(vec![wait, signal, wait, signal, last, last, wait, signal, last], BOTH[1]);
    let lengths: Vec<u64> = found.iter().map(|poll| (millis(poll.end - poll.start) + 5) / 10 * 10).collect();
    assert_eq!(lengths, [120, 40, 80]);
}

#[test]
fn a_wait_that_is_taken_up_again_after_a_pause_is_no_new_poll() {
    let script = vec![(Does::Block(1, 7), 40 * MS, false), (Does::Block(1, 7), 40 * MS, true)];
    let found = polls(script, Setting { pause: Some((70_050, 400 * MS)), ..BOTH[1] });
    assert!(found.len() == 1 && time_at(&found[0], 7).abs_diff(80) <= 5, "{found:?}");
}

/// A tracker that has looked at a hooked poll from `START`, and found it asleep.
fn following(allowed: bool) -> Tracker {
    let mut tracker = Tracker::new();
    tracker.set_times(Ticks(10 * MS), Ticks(MS), Ticks(5 * MS));
    tracker.step(Ticks(START + 6 * MS), viewing(START));
    let facts = Facts { allowed: Ticks(if allowed { 6 * MS } else { 0 }), ..Facts::default() };
    let sightings = vec![Sighting { allowed, facts: Some(facts), ..asleep(START, START + 6 * MS) }];
    tracker.step(Ticks(START + 6 * MS), Observation { sightings, ..Observation::default() });
    tracker
}

fn viewing(poll_start: u64) -> Observation {
    Observation { views: vec![View { poll_start: Ticks(poll_start), ..View::default() }], ..Observation::default() }
}

fn asleep(poll_start: u64, at: u64) -> Sighting {
    let seen = Seen::Blocked(Some((trace(1, 7), Wait { kind: WaitKind::Sleep, target: None })));
    Sighting { at: Ticks(at), poll_start: Ticks(poll_start), seen, ..Sighting::default() }
}

fn timed(end: u64) -> Vec<Timed> {
    vec![Timed { start: Ticks(START), end: Ticks(end), ..Timed::default() }]
}

#[test]
fn a_poll_keeps_its_stack_when_the_next_is_seen_before_its_end() {
    let (mut tracker, next) = (following(false), START + 20 * MS);
    tracker.step(Ticks(next - 1), viewing(START));
    tracker.step(Ticks(next + 1), Observation { sightings: vec![asleep(next, next + 1)], ..Observation::default() });
    let caught = tracker.step(Ticks(next + MS), Observation { timed: timed(next), ..viewing(next) }).caught;
    assert_eq!(caught.iter().map(|poll| time_at(poll, 7)).collect::<Vec<_>>(), [20]);
}

#[test]
fn a_poll_that_has_been_timed_is_over_though_its_slot_still_shows_it() {
    let (mut tracker, end) = (following(false), START + 2000 * MS);
    let mut caught = tracker.step(Ticks(end + 1), Observation { timed: timed(end), ..viewing(START) }).caught;
    (1..4).for_each(|round| caught.extend(tracker.step(Ticks(end + round * MS), viewing(0)).caught));
    assert_eq!(caught.iter().map(|poll| poll.finished).collect::<Vec<_>>(), [true]);
}

#[test]
fn an_excuse_lasts_until_a_look_finds_it_over() {
    let caught = following(true).step(Ticks(START + 1100 * MS), viewing(START)).caught;
    assert_eq!(caught.iter().map(|poll| millis(poll.excused)).collect::<Vec<_>>(), [1100]);
}

#[test]
fn a_poll_that_is_first_seen_late_is_given_no_more_cpu_time_than_it_had() {
    let mut tracker = Tracker::new();
    tracker.set_times(Ticks(10 * MS), Ticks(MS), Ticks(5 * MS));
    let sightings = vec![Sighting { seen: Seen::Running, cpu: Ticks(4 * MS), ..asleep(START, START + 70 * MS) }];
    let timed = vec![Timed { cpu: Ticks(5 * MS), ..timed(START + 100 * MS)[0] }];
    let caught = tracker.step(Ticks(START + 101 * MS), Observation { sightings, timed, ..viewing(0) }).caught;
    assert_eq!(caught[0].division.map(|division| [division.cpu, division.starved].map(millis)), Some([5, 95]));
}

#[test]
fn cpu_time_from_before_a_poll_is_not_the_polls() {
    let mut tracker = Tracker::new();
    tracker.set_times(Ticks(10 * MS), Ticks(MS), Ticks(5 * MS));
    let seen = Seen::Sampled { trace: trace(1, 7), gap: Ticks(5 * MS) };
    let sightings = vec![Sighting { seen, cpu: Ticks(500 * MS), ..asleep(START, START + 70 * MS) }];
    let timed = vec![Timed { cpu: Ticks(501 * MS), ..timed(START + 100 * MS)[0] }];
    let caught = tracker.step(Ticks(START + 101 * MS), Observation { sightings, timed, ..viewing(0) }).caught;
    assert!(caught[0].division.is_some_and(|division| millis(division.starved) > 85), "{caught:?}");
}

#[test]
fn sleeps_too_brief_to_be_seen_are_told_from_lack_of_cpu() {
    // It computes for 40% of the time. The rest is many sleeps, many waits for a core, or a hypervisor's pauses.
    for (turns_a_look, percent_runnable, expected) in [(50, 40, [60, 0]), (50, 100, [0, 60]), (1, 40, [0, 60])] {
        let mut tracker = Tracker::new();
        tracker.set_times(Ticks(10 * MS), Ticks(MS), Ticks(5 * MS));
        let seen_at = |step: u64| {
            let (age, is_sample) = (step * 2 * MS, step % 2 == 1);
            let scheduled = Scheduled { runnable: Ticks(age * percent_runnable / 100), turns: step / 2 * turns_a_look };
            let seen = if is_sample { Seen::Sampled { trace: trace(1, 7), gap: Ticks(MS) } } else { Seen::Running };
            let scheduled = (!is_sample).then_some(scheduled);
            Sighting { seen, scheduled, cpu: Ticks(age * 2 / 5), ..asleep(START, START + age) }
        };
        let (sightings, timed) =
            ((1..50).map(seen_at).collect(), vec![Timed { cpu: Ticks(40 * MS), ..timed(START + 100 * MS)[0] }]);
        let caught = tracker.step(Ticks(START + 101 * MS), Observation { sightings, timed, ..viewing(0) }).caught;
        assert_eq!(caught[0].division.map(|division| [division.blocked, division.starved].map(millis)), Some(expected));
        assert_eq!(time_at(&caught[0], 7), 40 + expected[0]);
    }
}

#[test]
fn an_idle_runtime_needs_no_rounds() {
    for setting in BOTH {
        let (found, rounds) =
            simulate(vec![(Does::Compute(1, 7), 100, true), (Does::Park, 60_000 * MS, false)], setting);
        assert!(found.is_empty() && rounds < 10, "{rounds}");
    }
}

#[test]
fn in_a_storm_looks_are_rationed_and_every_poll_is_kept() {
    let mut tracker = Tracker::new();
    tracker.set_times(Ticks(10 * MS), Ticks(MS), Ticks(5 * MS));
    let (mut looks, mut caught) = (0, Vec::new());
    for round in 0..100 {
        let start = Ticks(START + round * 12 * MS);
        let views = vec![View { poll_start: start, ..View::default() }; 512];
        looks += tracker.step(start + Ticks(6 * MS), Observation { views, ..Observation::default() }).looks.len();
        let timed =
            (0..512).map(|slot| Timed { slot, start, end: start + Ticks(12 * MS), ..Timed::default() }).collect();
        caught.extend(tracker.step(start + Ticks(12 * MS), Observation { timed, ..Observation::default() }).caught);
    }
    // No look was answered, so each poll is left to share the stacks of others.
    assert_eq!((caught.len(), caught.iter().filter(|poll| poll.unsampled).count()), (51_200, 51_200));
    assert!((2000..3000).contains(&looks), "{looks}");
}
