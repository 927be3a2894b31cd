//! The hooks without a `Catcher`, and their cost with or without one.

use crate::support::*;
use asprof::{Clock, Config, Profiler};
use pollcatch::{FutureExt, after_poll_hook, before_poll_hook};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Instant;

fn sample_while(clock: Clock, work: impl FnOnce()) -> pollcatch_read::Findings {
    let recording = Profiler::load().unwrap().start(&Config::new("a.jfr").wall(ms(2)).clock(clock)).unwrap();
    work();
    recording.stop().unwrap();
    analyse(".")
}

#[test]
fn end_to_end_a_sampled_poll_has_its_true_length_on_either_clock() {
    isolated(|| {
        for clock in [Clock::Counter, Clock::Monotonic] {
            let mut outer = ms(0);
            let findings = sample_while(clock, || {
                let (runtime, start) = (runtime(2), Instant::now());
                // Without a `Catcher`, only hooks and wrappers see a poll.
                runtime.block_on(runtime.spawn(async { planted_sleep(LONG) }.catch_polls(""))).unwrap();
                outer = start.elapsed();
                for _ in 0..4 {
                    runtime.block_on(runtime.spawn(async { planted_spin(ms(100)) }.catch_polls(""))).unwrap();
                }
            });
            let length = only_poll_in(&findings, "planted_sleep").duration_ns as f64 / 1e9;
            assert!(length > LONG.as_secs_f64() * 0.9 && length < outer.as_secs_f64() * 1.1 + 0.2, "{length}");
            assert_eq!(findings.polls.iter().filter(|poll| sits_in(poll, "planted_spin")).count(), 4);
            assert!(payloads("a.jfr", "tokio.PollcatchV1").iter().all(|payload| payload.len() == 16));
        }
    });
}

#[test]
fn a_poll_that_straddles_chunks_is_one_entry() {
    isolated(|| {
        let recording =
            Profiler::load().unwrap().start(&Config::new("a.jfr").wall(ms(2)).wall_batching(false)).unwrap();
        hooked(|| {
            planted_sleep(LONG);
            for _ in 0..3 {
                recording.flush().unwrap();
            }
            planted_nap(LONG);
        });
        recording.stop().unwrap();
        assert!(sits_in(only_poll_in(&analyse("."), "planted_sleep"), "planted_nap"));
    });
}

#[test]
fn a_large_chunk_gives_each_long_poll_all_its_samples() {
    isolated(|| {
        let config = Config::new("a.jfr").wall(ms(100_000)).wall_signal(libc::SIGVTALRM).chunk_size(0);
        let recording = Profiler::load().unwrap().start(&config).unwrap();
        // SAFETY: the recording has installed the signal's handler.
        let sample = |count: u32| (0..count).for_each(|_| _ = unsafe { libc::raise(libc::SIGVTALRM) });
        for long_samples in [1, 700, 1500] {
            for _ in 0..20_000 {
                hooked(|| sample(1));
            }
            hooked(|| (sample(long_samples), planted_sleep(LONG)).1);
        }
        recording.stop().unwrap();

        // With no least length, every sample is in a poll that is kept, and none can be passed over.
        let (all, min_ns) = (analyse("."), LONG.as_nanos() as u64 * 9 / 10);
        let mut long = pollcatch_read::Analysis::new(pollcatch_read::Options { min_ns, ..Default::default() });
        chunks("a.jfr", |chunk| (assert!(chunk.size() > 2 << 20), long.add_chunk(chunk).unwrap()).1);
        let long = long.finish();
        let counts = |polls: &[pollcatch_format::Poll]| -> Vec<usize> {
            polls.iter().filter(|poll| poll.duration_ns >= min_ns).map(|poll| poll.samples.len()).collect()
        };
        assert_eq!((counts(&long.polls), long.coverage.samples), (counts(&all.polls), all.coverage.samples));
        assert!(counts(&long.polls).iter().any(|&count| count > 1000), "{:?}", counts(&long.polls));
    });
}

#[test]
fn nested_pairs_are_one_poll_and_a_stray_after_hook_is_nothing() {
    isolated(|| {
        let findings = sample_while(Clock::Counter, || {
            for _ in 0..3 {
                after_poll_hook();
            }
            hooked(|| {
                hooked(|| planted_sleep(LONG));
                runtime(1).block_on(async { planted_nap(LONG) }.catch_polls("inner"));
            });
            after_poll_hook();
        });
        assert_eq!(findings.polls.len(), 1);
        assert!(findings.polls[0].duration_ns > 450_000_000);
    });
}

#[test]
fn the_hooks_recover_from_a_stray_before_hook_and_say_so() {
    let ended = isolated(|| {
        let findings = sample_while(Clock::Counter, || {
            before_poll_hook();
            for _ in 0..1024 {
                before_poll_hook();
                after_poll_hook();
            }
            hooked(|| planted_sleep(LONG));
        });
        only_poll_in(&findings, "planted_sleep");
    });
    assert_eq!(ended.stderr.matches("never ended").count(), 1);
}

#[test]
fn a_wrapped_poll_that_panics_is_still_paired() {
    isolated(|| {
        let findings = sample_while(Clock::Counter, || {
            let quiet_panic = async { std::panic::resume_unwind(Box::new(())) };
            std::panic::catch_unwind(|| runtime(1).block_on(quiet_panic.catch_polls("panics"))).unwrap_err();
            hooked(|| planted_sleep(LONG));
        });
        only_poll_in(&findings, "planted_sleep");
    });
}

struct Counting;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises carry over.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises carry over.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Those of the calling thread so far.
pub fn allocations() -> u64 {
    ALLOCATIONS.get()
}

pub fn allocations_in(work: impl FnOnce()) -> u64 {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn no_poll_after_the_first_allocates() {
    isolated(|| {
        let polls = || {
            let mut future = std::pin::pin!(std::future::pending::<()>().catch_polls("inner").catch_polls("outer"));
            let mut poll =
                || hooked(|| _ = future.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop())));
            poll();
            assert_eq!(allocations_in(|| (0..10_000).for_each(|_| poll())), 0);
        };
        polls();
        let recording = Profiler::load().unwrap().start(&Config::new("a.jfr").cpu(ms(3_600_000))).unwrap();
        polls();
        recording.stop().unwrap();
        let _catcher = pollcatch::Catcher::builder("b.jfr").start().unwrap();
        polls();
        assert_eq!(allocations_in(|| hooked(|| planted_sleep(ms(20)))), 0);
    });
}
