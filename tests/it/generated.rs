//! Thousands of generated commands and configurations, which must not crash, hang or damage a recording.

use crate::commands::DANGEROUS;
use crate::support::*;
use asprof::{Clock, Config, CpuEngine, ErrorKind, Profiler, Recording, Rotation, StackWalk, Status};
use fastrand::Rng;
use std::time::Duration;

const ACTIONS: &str =
    "start start start start resume resume stop stop stop dump dump dump status list version metrics meminfo check";
const GOOD: &str = "jfr collapsed flamegraph tree flat traces flat=3 total samples simple dot norm sig ann lib reverse inverted quiet \
    threads sched nobatch nofree alluser record-cpu filter cpu wall nativemem nativelock proc event=ctimer event=itimer event=wall \
    event=cpu-clock event=page-faults event=context-switches event=cycles event=r1 interval=100us interval=5ms interval=1000 wall=100us \
    wall=0 nativemem=1k nativelock=0 proc=1 cstack=fp cstack=no cstack=dwarf cstack=vm jstackdepth=1 jstackdepth=16384 \
    memlimit=10m ithread=* xthread=a* clock=monotonic clock=tsc chunksize=256k chunktime=5 jfropts=31 jfropts=16 features=pcaddr signal=34 signal=64/35 \
    signal=27/26 signal=26/27 signal=10 filter=1;5-9 target-cpu=0 include=* exclude=*a* title=t minwidth=1 loglevel=error";
const FILES: &str =
    "a.jfr b.jfr a.jfr b.jfr ./a.jfr out.html out.txt out.collapsed missing/a.jfr /dev/null . %p.jfr %n{3}.txt";
const NAMES: &str = "event interval wall filter signal cstack jstackdepth nativemem nativelock clock chunksize chunktime timeout loop \
    jfropts features memlimit target-cpu proc include exclude title minwidth flat traces log loglevel begin end jfrsync alloc lock \
    trace all otlp mcache ratelimit startt Start";
const VALUES: &str = "= 0 1 -1 9 32 65 010 0x10 1.5ms 1h 1ns 4294967296 9223372036854775807 99999999999999999999g 1/ /1 27/9 1-2147483647 \
    nan %s%n * ** é a.b a:b vmx";

fn pick<'a>(random: &mut Rng, words: &'a str) -> &'a str {
    random.choice(words.split_whitespace().collect::<Vec<_>>()).unwrap()
}

fn command(random: &mut Rng) -> String {
    let mut items = vec![pick(random, ACTIONS).to_string()];
    items.extend((0..random.usize(..5)).map(|_| pick(random, GOOD).to_string()));
    items.extend(random.bool().then(|| format!("file={}", pick(random, FILES))));
    if random.u8(..4) == 0 {
        let name = pick(random, NAMES);
        items.push(if random.u8(..4) == 0 { name.into() } else { format!("{name}={}", pick(random, VALUES)) });
    }
    random.shuffle(&mut items);
    items.join(",")
}

fn config(random: &mut Rng) -> Config {
    let mut config =
        if random.u8(..5) == 0 { Config::in_memory() } else { Config::new(pick(random, "a.jfr b.jfr missing/a.jfr")) };
    for _ in 0..random.usize(..5) {
        let time = random
            .choice([
                Duration::ZERO,
                Duration::from_nanos(1),
                Duration::from_micros(100),
                ms(1),
                ms(7),
                ms(5000),
                ms(86_400_000),
                Duration::MAX,
            ])
            .unwrap();
        let number = random.choice([0, 1, 2, 9, 34, 4096, 1 << 20, 1 << 31, 1 << 46, u64::MAX]).unwrap();
        let on = random.bool();
        config = match random.u8(..20) {
            0 | 1 => config.cpu(time),
            2 | 3 => config.wall(time),
            4 => config
                .cpu_engine(random.choice([CpuEngine::Auto, CpuEngine::ProcessTimer, CpuEngine::PerfEvents]).unwrap()),
            5 => config
                .perf_event(pick(random, "page-faults context-switches cycles malloc a,stop r"), number)
                .perf_user_only(on),
            6 => config.native_memory(number).native_frees(on),
            7 => config.native_locks(time),
            8 => config.stack_walk(
                random.choice([StackWalk::Vm, StackWalk::Dwarf, StackWalk::FramePointers, StackWalk::Off]).unwrap(),
            ),
            9 => config.stack_depth(number as u32),
            10 => config.memory_limit(number),
            11 => config.clock(Clock::Monotonic).instruction_address(on),
            12 => config.chunk_size(number).chunk_time(time),
            13 => config.cpu_signal(number as i32),
            14 => config.wall_signal(number as i32).wall_batching(on),
            15 => config.wall_threads(1..number as u32),
            16 => config.rotate(Rotation::new().every(time).budget(number)),
            17 => config.process_stats(time),
            18 => config.perf_target_cpu(number as u32).perf_record_cpu(on),
            _ => config.by_thread(on).scheduling_policy(random.bool()),
        };
    }
    config
}

/// With room on the disk, no write may be found to have failed.
fn accepted<T>(result: Result<T, asprof::Error>) -> Option<T> {
    result
        .inspect_err(|error| assert!(error.kind() != ErrorKind::Io || !error.to_string().contains("disk"), "{error}"))
        .ok()
}

/// Each JFR file is whole. Text may since have been written over one, when nothing was recording to it.
fn assert_files_whole() {
    for file in jfr_files(".").into_iter().filter(|file| std::fs::read(file).unwrap().starts_with(b"FLR")) {
        chunks(file, |chunk| {
            for sample in chunk.samples() {
                drop(chunk.stacks().get(sample.unwrap().stack).unwrap());
            }
        });
    }
}

#[test]
fn no_input_to_the_safe_api_does_harm() {
    let first: u64 = std::env::var("TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    for seed in first..first + 8 {
        isolated_with(&[("TEST_SEED", seed.to_string().as_ref())], || {
            let mut random = Rng::with_seed(first);
            let profiler = Profiler::load().unwrap();
            let key = profiler.register_event("generated").unwrap();
            let (mut guard, mut done): (Option<Recording>, u32) = (None, 0);
            for step in 0..500 {
                let input = match random.u8(..10) {
                    _ if step % 10 == 0 => Ok(DANGEROUS[step / 10 % DANGEROUS.len()].0.into()),
                    0..7 => Ok(command(&mut random)),
                    _ => Err(config(&mut random)),
                };
                eprintln!("seed {first}: {:.600}", format!("{input:?}"));
                done += u32::from(match input {
                    Ok(command) => accepted(profiler.execute(&command)).is_some(),
                    Err(config) => {
                        guard.take().map(|recording| accepted(recording.flush().and_then(|()| recording.stop())));
                        guard = accepted(profiler.start(&config));
                        guard.is_some()
                    }
                });
                key.emit(&vec![1; random.usize(..2049)]).unwrap();
                if step % 5 == 0 {
                    std::thread::spawn(|| hooked(|| planted_spin(Duration::from_micros(500)))).join().unwrap();
                }
                if step % 25 == 0 {
                    accepted(profiler.execute("stop"));
                    assert_eq!(profiler.status().unwrap(), Status::Idle);
                    assert_files_whole();
                }
            }
            assert!(done > 50, "only {done} inputs got past the checks");
        });
    }
}
