//! The tracker on a made-up clock, with one tick a microsecond, against a thread that follows a script.

use super::*;
use crate::capture::{Step, Trace};
use crate::hot_path::Facts;
use crate::workers::Others;
use pollcatch_format::{Source, Wait, WaitKind};

const MS: u64 = 1000;
const START: u64 = 1000 * MS;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Does {
    /// At this place.
    Compute(u32),
    Block(u32),
    Starve,
    Park,
}

/// What the thread does, for how long, and whether that ends a poll.
type Script = Vec<(Does, u64, bool)>;

#[derive(Clone, Copy, Default)]
struct TrackerRig {
    /// The whole process stands still for this time.
    pause: Option<(u64, u64)>,
    /// The watchdog alone gets no CPU for this time, and the buffer fills.
    absence: (u64, u64),
}

fn trace(place: u32) -> Trace {
    let step = |function: u32, offset: u32| Step { module: 1, offset, function };
    Trace { steps: [step(900, 901), step(100, place), step(1, 2)].into(), whole: true }
}

fn tracker() -> Tracker {
    let mut tracker = Tracker::default();
    tracker.set_times(Ticks(10 * MS), Ticks(MS), Ticks(5 * MS));
    tracker
}

fn reading(at: u64, cpu: u64) -> CpuReading {
    CpuReading { at: Ticks(at), cpu: Ticks(cpu) }
}

fn sleeping(place: u32) -> ThreadSeen {
    ThreadSeen::Blocked(Some((trace(place), Wait { kind: WaitKind::Sleep, target: None })))
}

/// Runs the script in steps of 50 µs, with a timer on the thread's CPU clock. Returns what is caught, and the rounds.
fn simulate(script: Script, setting: TrackerRig) -> (Vec<Caught>, u64) {
    let (mut tracker, mut pending, mut caught) = (tracker(), Observation::default(), Vec::new());
    let (mut now, mut cpu, mut wake, mut rounds) = (START, 0, Some(START), 0);
    let (mut view, mut slept, mut has_parked) = (View::default(), false, true);
    for (does, length, ends_poll) in script.into_iter().chain([(Does::Park, 2000 * MS, false)]) {
        if does != Does::Park && view.poll.is_none() {
            let rested = if std::mem::take(&mut has_parked) { Ticks(now) } else { view.restless.start };
            (view.poll, view.polls, view.restless) = (Some(reading(now, cpu)), view.polls + 1, rested..Ticks(now));
            (wake, slept) = (wake.or(Some(now)), false);
        }
        (has_parked, slept) = (has_parked || does == Does::Park, slept || matches!(does, Does::Block(_)));
        let poll = view.poll.unwrap_or_default();
        for _ in 0..length / 50 {
            now += 50;
            if let Some((from, length)) = setting.pause.filter(|&(from, _)| now == START + from) {
                now += length;
                pending.pause = Some(Ticks(START + from)..Ticks(now));
            }
            if let Does::Compute(place) = does {
                cpu += 50;
                let seen = ThreadSeen::Sampled { trace: trace(place), gap: Ticks(5 * MS) };
                let sample = Sample { poll, now: reading(now, cpu), seen, ..Sample::default() };
                pending.samples.extend((cpu % (5 * MS) == 0).then_some(sample));
            }
            pending.samples.truncate(4);
            let (from, length) = setting.absence;
            if wake.is_none_or(|wake| now < wake) || (from..from + length).contains(&(now - START)) {
                continue;
            }
            pending.views = vec![View { at: Ticks(now), ..view.clone() }];
            let actions = tracker.step(Ticks(now), std::mem::take(&mut pending));
            let answer = |request: &SampleRequest| {
                let seen = match does {
                    Does::Block(_) if request.unmoved_at == Some(Ticks(cpu)) => ThreadSeen::Blocked(None),
                    Does::Block(place) => sleeping(place),
                    _ => ThreadSeen::Running,
                };
                Sample { poll, now: reading(now, cpu), seen, facts: Some(Facts::default()), ..Sample::default() }
            };
            let samples = actions.requests.iter().map(answer).collect();
            caught.extend(actions.caught);
            caught.extend(tracker.step(Ticks(now), Observation { samples, ..Observation::default() }).caught);
            (wake, rounds) = (actions.wake.map(|wake| wake.0), rounds + 1);
        }
        cpu += u64::from(matches!(does, Does::Block(..))) * 50;
        if ends_poll && view.poll.take().is_some() && now - poll.at.0 >= 10 * MS {
            pending.timed.push(Timed { start: poll, end: reading(now, cpu), slept, ..Timed::default() });
        }
    }
    (caught, rounds)
}

fn polls(script: Script, setting: TrackerRig) -> Vec<Caught> {
    simulate(script, setting).0.into_iter().filter(|caught| caught.source != Source::Busy).collect()
}

fn millis(ticks: Ticks) -> u64 {
    (ticks.0 + MS / 2) / MS
}

fn time_at(caught: &Caught, place: u32) -> u64 {
    let there = caught.entries.iter().filter(|entry| entry.trace.steps.get(1).is_some_and(|step| step.offset == place));
    millis(there.fold(Ticks::ZERO, |sum, entry| sum + entry.weight))
}

#[test]
fn time_goes_to_the_call_that_took_it_and_a_poll_is_listed_once() {
    let found = polls(vec![(Does::Compute(7), 7 * MS, false), (Does::Block(8), 200 * MS, true)], TrackerRig::default());
    let [poll] = &found[..] else { panic!("{found:?}") };
    assert_eq!(millis(poll.end - poll.start), 207);
    assert!(time_at(poll, 7).abs_diff(7) <= 2 && time_at(poll, 8).abs_diff(200) <= 2, "{poll:?}");
}

#[test]
fn a_short_call_after_a_long_one_gets_its_own_time() {
    let found = polls(vec![(Does::Block(7), 900 * MS, false), (Does::Block(8), 60 * MS, true)], TrackerRig::default());
    assert!(time_at(&found[0], 8).abs_diff(60) <= 6, "{found:?}");
}

#[test]
fn a_stuck_poll_is_reported_at_each_doubling_under_one_start() {
    let found = polls(vec![(Does::Block(7), 4500 * MS, true)], TrackerRig::default());
    let seen: Vec<(u64, bool)> =
        found.iter().map(|poll| (millis(poll.end - poll.start) / 100, poll.finished)).collect();
    assert_eq!(seen, [(10, false), (20, false), (40, false), (45, true)]);
    assert!(found.iter().all(|poll| poll.start == found[0].start));
}

#[test]
fn time_without_a_cpu_is_no_stacks_even_if_the_watchdog_had_none_either() {
    for absence in [(0, 0), (0, 100 * MS)] {
        let script = vec![(Does::Compute(7), MS, false), (Does::Starve, 60 * MS, false), (Does::Compute(7), MS, true)];
        let found = polls(script, TrackerRig { absence, ..TrackerRig::default() });
        let division = found[0].division.unwrap();
        assert!(millis(division.starved) == 60 && division.paused == Ticks::ZERO && found.len() == 1, "{found:?}");
    }
}

#[test]
fn a_sleep_that_the_watchdog_missed_is_still_a_sleep() {
    let found =
        polls(vec![(Does::Block(7), 60 * MS, true)], TrackerRig { absence: (0, 100 * MS), ..TrackerRig::default() });
    assert_eq!(found[0].division.map(|division| millis(division.blocked)), Some(60));
}

#[test]
fn a_pause_of_the_process_is_told_apart() {
    let script = (0..400).map(|_| (Does::Compute(7), 500, true)).collect();
    let found = polls(script, TrackerRig { pause: Some((100_250, 400 * MS)), ..TrackerRig::default() });
    let division = found[0].division.unwrap();
    assert!(
        millis(division.paused) >= 390 && millis(division.cpu + division.blocked) < 10 && found.len() == 1,
        "{found:?}"
    );
}

#[test]
fn many_short_polls_are_a_busy_worker_and_no_long_poll() {
    for (does, each) in [(Does::Compute(7), 200), (Does::Compute(7), 2 * MS), (Does::Block(7), 3 * MS)] {
        let (found, _) = simulate((0..1_000_000 / each).map(|_| (does, each, true)).collect(), TrackerRig::default());
        assert!(found.iter().all(|caught| caught.source == Source::Busy && time_at(caught, 7) > 0), "{found:?}");
        let busy: u64 = found.iter().map(|caught| millis(caught.end - caught.start)).sum();
        assert!((950..=1000).contains(&busy) && found.len() <= 3, "{does:?} of {each}: {busy} in {}", found.len());
    }
}

#[test]
fn neither_long_polls_nor_a_worker_that_rests_are_busy() {
    let resting = (0..500).flat_map(|_| [(Does::Compute(7), 2 * MS, true), (Does::Park, 500, false)]).collect();
    let long = (0..50).map(|_| (Does::Compute(7), 15 * MS, true)).collect();
    for script in [resting, long] {
        assert!(simulate(script, TrackerRig::default()).0.iter().all(|caught| caught.source != Source::Busy));
    }
}

#[test]
fn each_long_poll_among_short_ones_has_its_stack_wherever_it_falls() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let kind = if random.bool() { Does::Compute } else { Does::Block };
        let mut script = Script::new();
        for _ in 0..10 {
            script.extend((0..random.u32(..100)).map(|_| (Does::Compute(7), 50, true)));
            script.push((kind(8), 11 * MS, true));
        }
        let found = polls(script, TrackerRig::default());
        assert_eq!(found.iter().map(|poll| time_at(poll, 8)).collect::<Vec<_>>(), [11; 10], "{seed}");
    }
}

/// A tracker that has looked at a poll from `START`, and found it asleep.
fn following(allowed: bool, others: Others) -> Tracker {
    let mut tracker = tracker();
    tracker.step(Ticks(START + 6 * MS), viewing(START, START + 6 * MS));
    let facts = Facts { allowed: Ticks(if allowed { 6 * MS } else { 0 }), ..Facts::default() };
    let samples = vec![Sample { allowed, facts: Some(facts), others, ..asleep(START, START + 6 * MS) }];
    tracker.step(Ticks(START + 6 * MS), Observation { samples, ..Observation::default() });
    tracker
}

fn viewing(poll_start: u64, at: u64) -> Observation {
    let view = View { at: Ticks(at), poll: (poll_start > 0).then(|| reading(poll_start, 0)), ..View::default() };
    Observation { views: vec![view], ..Observation::default() }
}

fn asleep(poll_start: u64, at: u64) -> Sample {
    Sample { now: reading(at, 0), poll: reading(poll_start, 0), seen: sleeping(7), ..Sample::default() }
}

fn timed(end: u64, cpu: u64) -> Vec<Timed> {
    vec![Timed { start: reading(START, 0), end: reading(end, cpu), ..Timed::default() }]
}

#[test]
fn a_poll_keeps_its_stack_when_the_next_is_seen_before_its_end() {
    let (mut tracker, next) = (following(false, Others::default()), START + 20 * MS);
    tracker.step(Ticks(next - 1), viewing(START, next - 1));
    tracker.step(Ticks(next + 1), Observation { samples: vec![asleep(next, next + 1)], ..Observation::default() });
    let caught =
        tracker.step(Ticks(next + MS), Observation { timed: timed(next, 0), ..viewing(next, next + MS) }).caught;
    assert_eq!(caught.iter().map(|poll| time_at(poll, 7)).collect::<Vec<_>>(), [20]);
}

#[test]
fn a_poll_that_has_been_timed_is_over_though_its_slot_still_shows_it() {
    let (mut tracker, end) = (following(false, Others::default()), START + 2000 * MS);
    let mut caught = tracker.step(Ticks(end + 1), Observation { timed: timed(end, 0), ..viewing(START, end) }).caught;
    for round in 1..4 {
        caught.extend(tracker.step(Ticks(end + round * MS), viewing(0, end + round * MS)).caught);
    }
    assert_eq!(caught.iter().map(|poll| poll.finished).collect::<Vec<_>>(), [true]);
}

#[test]
fn an_excuse_lasts_until_a_look_finds_it_over_and_a_hand_off_to_the_end() {
    let handed_off = Others { took_over: Some(Ticks(START + 4 * MS)), ..Others::default() };
    for mut tracker in [following(true, Others::default()), following(false, handed_off)] {
        let caught = tracker.step(Ticks(START + 1100 * MS), viewing(START, START + 1100 * MS)).caught;
        assert_eq!(caught.iter().map(|poll| millis(poll.excused)).collect::<Vec<_>>(), [1100]);
    }
}

#[test]
fn a_late_hand_off_excuses_the_wait_that_was_under_way_and_no_earlier_one() {
    // One wait is seen from 6 ms on, and another from 30 ms to 50 ms.
    for (took_over_ms, excused_ms) in [(45, 370), (20, 380), (55, 345)] {
        let others = Others { took_over: Some(Ticks(START + took_over_ms * MS)), ..Others::default() };
        let second = Sample { now: reading(START + 30 * MS, MS), seen: sleeping(8), ..asleep(START, 0) };
        let (now, seen) = (reading(START + 50 * MS, MS), ThreadSeen::Blocked(None));
        let samples = vec![second, Sample { now, seen, others, facts: Some(Facts::default()), ..asleep(START, 0) }];
        let (timed, now) = (timed(START + 400 * MS, MS), START + 401 * MS);
        let observation = Observation { samples, timed, ..viewing(0, now) };
        let caught = following(false, Others::default()).step(Ticks(now), observation).caught;
        assert_eq!(caught.iter().map(|poll| millis(poll.excused)).collect::<Vec<_>>(), [excused_ms]);
    }
}

#[test]
fn sleeps_too_brief_to_be_seen_are_told_from_lack_of_cpu() {
    // It computes for 40% of the time. The rest is many sleeps, many waits for a core, or a hypervisor's pauses.
    for (turns_a_look, faults_a_look, percent_runnable, expected, kind) in [
        (50, 0, 40, [60, 0], Some(WaitKind::Other)),
        (50, 48, 40, [60, 0], Some(WaitKind::PageFault)),
        (50, 0, 100, [0, 60], None),
        (1, 0, 40, [0, 60], None),
    ] {
        let seen_at = |step: u64| {
            let (age, is_sample) = (step * 2 * MS, step % 2 == 1);
            let scheduled = Scheduled {
                runnable: Ticks(age * percent_runnable / 100),
                turns: step / 2 * turns_a_look,
                major_faults: step / 2 * faults_a_look,
            };
            let seen =
                if is_sample { ThreadSeen::Sampled { trace: trace(7), gap: Ticks(MS) } } else { ThreadSeen::Running };
            let scheduled = (!is_sample).then_some(scheduled);
            Sample { seen, scheduled, now: reading(START + age, age * 2 / 5), ..asleep(START, 0) }
        };
        let (samples, timed, now) =
            ((1..50).map(seen_at).collect(), timed(START + 100 * MS, 40 * MS), START + 101 * MS);
        let caught = tracker().step(Ticks(now), Observation { samples, timed, ..viewing(0, now) }).caught;
        assert_eq!(caught[0].division.map(|division| [division.blocked, division.starved].map(millis)), Some(expected));
        assert_eq!(time_at(&caught[0], 7), 40 + expected[0]);
        assert_eq!(caught[0].entries.iter().find_map(|entry| Some(entry.wait.as_ref()?.kind)), kind);
    }
}

#[test]
fn an_idle_runtime_needs_no_rounds_and_a_healthy_one_a_round_a_period() {
    let (found, rounds) =
        simulate(vec![(Does::Compute(7), 100, true), (Does::Park, 60_000 * MS, false)], TrackerRig::default());
    assert!(found.is_empty() && rounds < 4, "{rounds}");
    let healthy = (0..1000).flat_map(|_| [(Does::Compute(7), 100, true), (Does::Park, 900, false)]).collect();
    assert!((120..130).contains(&simulate(healthy, TrackerRig::default()).1));
}

#[test]
fn in_a_storm_looks_are_rationed_and_every_poll_is_kept() {
    let (mut tracker, mut requests, mut caught) = (tracker(), 0, Vec::new());
    for round in 0..100 {
        let (start, end) = (START + round * 12 * MS, START + (round + 1) * 12 * MS);
        let views = vec![viewing(start, start + 6 * MS).views.remove(0); 512];
        requests += tracker.step(Ticks(start + 6 * MS), Observation { views, ..Observation::default() }).requests.len();
        let timed =
            (0..512).map(|slot| Timed { slot, start: reading(start, 0), end: reading(end, 0), ..Timed::default() });
        caught
            .extend(tracker.step(Ticks(end), Observation { timed: timed.collect(), ..Observation::default() }).caught);
    }
    // No look was answered, so each poll is left to share the stacks of others.
    assert_eq!((caught.len(), caught.iter().filter(|poll| poll.unsampled).count()), (51_200, 51_200));
    assert!((2000..3000).contains(&requests), "{requests}");
}
