//! The host behaves as it does without the library.

use crate::support::*;
use asprof::{Config, Profiler};
use pollcatch::Catcher;
use pollcatch_analysis::PollExt;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

#[test]
fn end_to_end_the_hosts_strtok_and_the_librarys_leave_each_other_alone() {
    isolated(|| {
        let (profiler, done) = (Profiler::load().unwrap(), AtomicBool::new(false));
        let recording = profiler.start(&Config::new("a.jfr")).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| (0..).take_while(|_| !done.load(SeqCst)).for_each(|_: u64| _ = profiler.status().unwrap()));
            let tokens_in_a_line = || {
                let mut line = *b"stop,b,c,d,e,f\0";
                let next = |text: *mut libc::c_char| {
                    // SAFETY: the line is a C string, and only this thread of ours calls `strtok`.
                    Some(unsafe { libc::strtok(text, c",".as_ptr()) }).filter(|token| !token.is_null())
                };
                std::iter::successors(next(line.as_mut_ptr().cast()), |_| {
                    (std::thread::sleep(ms(1)), next(std::ptr::null_mut())).1
                })
                .count()
            };
            let counts: Vec<usize> = (0..50).map(|_| tokens_in_a_line()).collect();
            done.store(true, SeqCst);
            assert_eq!(counts, [6; 50]);
        });
        recording.stop().unwrap();
    });
}

#[test]
fn end_to_end_a_trap_kills_the_process_as_it_would_without_us() {
    let ended = child(&[], || {
        let _catcher = Catcher::builder("a.jfr").start().unwrap();
        // SAFETY: the instruction only raises SIGTRAP, and the limit only spares the disk a core file.
        unsafe {
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("int3");
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("brk #1");
        }
    });
    assert_eq!(ended.status.signal(), Some(libc::SIGTRAP));
}

// A loop with no unwind table that keeps data in the frame pointer, as generated code does.
#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .text.untabled,\"ax\"",
    ".globl untabled_loop",
    "untabled_loop:",
    "xchg rbp, rdi",
    "2: sub rsi, 1",
    "jne 2b",
    "xchg rbp, rdi",
    "ret",
    ".popsection"
);

#[test]
#[cfg(target_arch = "x86_64")]
fn a_bad_frame_pointer_crashes_no_stack_walker_and_an_overflow_is_still_reported() {
    unsafe extern "C" {
        safe fn untabled_loop(frame_pointer: usize, rounds: u64);
    }
    fn overflow(depth: u64) -> u64 {
        if std::hint::black_box(true) { overflow(depth + 1) + 1 } else { depth }
    }
    // On the main thread, the library's walker follows a frame pointer past the top of the stack.
    let ended = child(&[("RUST_TEST_THREADS", "1".as_ref())], || {
        let catcher = Catcher::builder("a.jfr").sampling(Config::in_memory().cpu(ms(2))).start().unwrap();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let top = maps.lines().find(|line| line.ends_with("[stack]")).unwrap().split([' ', '-']).nth(1).unwrap();
        hooked(|| untabled_loop(usize::from_str_radix(top, 16).unwrap() + 4096, 1_000_000_000));
        // SAFETY: the limit only spares the disk a core file.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
        catcher.flush().unwrap();
        eprintln!("survived");
        hooked(|| _ = overflow(0));
    });
    assert!(
        ended.stderr.contains("survived") && ended.stderr.contains("has overflowed its stack"),
        "{}: {}",
        ended.status,
        ended.stderr
    );
    assert!(analyse(&ended.dir).polls[0].stack().is_some());
}

fn field_of(status: &str, name: &str) -> u64 {
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim(), 16).unwrap()
}

#[test]
fn our_threads_take_none_of_the_hosts_signals_and_we_handle_only_those_that_we_name() {
    isolated(|| {
        let threads =
            || std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path()).collect::<Vec<_>>();
        let status = |task: &std::path::Path| std::fs::read_to_string(task.join("status"));
        let handled = || field_of(&status("/proc/self".as_ref()).unwrap(), "SigCgt:") & !(3 << 31);
        let (theirs, before, bit) = (threads(), handled(), |signal: i32| 1u64 << (signal - 1));
        let builder =
            Catcher::builder("a.jfr").sampling(Config::in_memory().wall(ms(50))).on_long_poll(|_| {}).on_file(|_| {});
        let _catcher = builder.rotation(asprof::Rotation::new().every(ms(100))).start().unwrap();
        eventually("a rotation", || jfr_files(".").len() > 2);
        let wanted = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGUSR1, libc::SIGCHLD, libc::SIGALRM]
            .map(bit)
            .iter()
            .sum::<u64>();
        let ours: Vec<String> =
            threads().iter().filter(|task| !theirs.contains(task)).filter_map(|task| status(task).ok()).collect();
        let is_exiting = |status: &&String| field_of(status, "SigCgt:") == 0;
        assert!(
            ours.len() >= 5
                && ours.iter().all(|status| is_exiting(&status) || field_of(status, "SigBlk:") & wanted == wanted),
            "{ours:?}"
        );
        assert_eq!(handled() & !before, bit(libc::SIGURG) | bit(libc::SIGIO) | bit(libc::SIGVTALRM));
    });
}

/// The calls of systemd's `@resources` and `@privileged` that a profiler might be tempted by.
const DENIED: [libc::c_long; 11] = [
    libc::SYS_sched_setattr,
    libc::SYS_sched_setscheduler,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setaffinity,
    libc::SYS_setpriority,
    libc::SYS_ioprio_set,
    libc::SYS_mbind,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_ptrace,
    libc::SYS_pidfd_getfd,
];

#[test]
fn a_system_call_filter_neither_kills_us_nor_stops_the_recording() {
    isolated(|| {
        filter_calls(&DENIED, libc::SECCOMP_RET_KILL_PROCESS);
        let findings = catch(|| (in_task(|| planted_sleep(LONG)), in_task(|| planted_spin(LONG))).1);
        assert_eq!(causes(&findings).iter().filter(|cause| cause.contains("planted")).count(), 2);
    });
}

#[test]
fn a_file_size_limit_is_an_error_and_leaves_no_temporary_folder() {
    let temporary = tempfile::tempdir().unwrap();
    isolated_with(&[("TMPDIR", temporary.path().as_ref()), ("ASPROF_LIB", "".as_ref())], || {
        limit_file_size(100_000);
        assert!(Profiler::load().unwrap_err().to_string().contains("File too large"));
        limit_file_size(libc::RLIM_INFINITY);
        let (profiler, payload) = (Profiler::load().unwrap(), [0; 2000]);
        limit_file_size(100_000);
        let (recording, key) =
            (profiler.start(&Config::new("a.jfr")).unwrap(), profiler.register_event("filler").unwrap());
        for _ in 0..1000 {
            key.emit(&payload).unwrap();
        }
        assert!(recording.stop().unwrap_err().to_string().contains("limit on the size of files"));
    });
    let mut left = std::fs::read_dir(&temporary).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(!left.any(|name| name.to_string_lossy().starts_with("asprof-")));
}

#[test]
fn a_program_that_daemonises_is_told_but_one_that_runs_another_is_not() {
    for how in ["daemon", "two forks", "one fork", "command"] {
        let ended = isolated_with(&[("HOW", how.as_ref())], || {
            let _catcher = Catcher::builder("a.jfr").start().unwrap();
            match &*std::env::var("HOW").unwrap() {
                // SAFETY: neither process does anything afterwards but exit.
                "daemon" => unsafe { libc::_exit(libc::daemon(1, 0)) },
                "two forks" => assert_eq!(in_forked_child(|| in_forked_child(|| 0)), 0),
                "one fork" => assert_eq!(in_forked_child(|| (hooked(|| {}), 0).1), 0),
                _ => {
                    let mut command = std::process::Command::new("true");
                    assert!(
                        // SAFETY: the closure does nothing. It only makes the command fork.
                        unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, || Ok(())) }
                            .status()
                            .unwrap()
                            .success()
                    );
                }
            }
        });
        assert_eq!(
            ended.stderr.matches("nothing is").count(),
            usize::from(how != "command"),
            "{how}: {}",
            ended.stderr
        );
    }
}

#[test]
fn dlopen_still_searches_the_programs_runpath() {
    isolated(|| {
        Profiler::load().unwrap();
        // SAFETY: the library has no constructors. The build script puts its folder in this program's RUNPATH.
        assert!(!unsafe { libc::dlopen(c"LATE.so".as_ptr(), libc::RTLD_NOW) }.is_null());
    });
}

/// The library's own hook reads the process's maps and the new file's symbols, after each load.
#[test]
fn dlopen_reads_no_more_than_it_does_without_a_catcher() {
    let reads_in_a_loop = || {
        let reads = || {
            let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
            counts.lines().find_map(|line| line.strip_prefix("syscr: ")).unwrap().parse::<u64>().unwrap()
        };
        let before = reads();
        for _ in 0..100 {
            // SAFETY: the library has no constructors, and nothing of it is used.
            assert_eq!(unsafe { libc::dlclose(libc::dlopen(c"LATE.so".as_ptr(), libc::RTLD_NOW)) }, 0);
        }
        (reads() - before) / 100
    };
    isolated(|| {
        let alone = reads_in_a_loop();
        let _catcher = Catcher::builder("a.jfr").start().unwrap();
        assert_eq!((reads_in_a_loop(), alone.min(1)), (alone, 1));
    });
}

/// The writable bytes of each file that is mapped.
fn writable() -> std::collections::BTreeMap<String, u64> {
    let mut bytes = std::collections::BTreeMap::new();
    for line in std::fs::read_to_string("/proc/self/maps").unwrap().lines().filter(|line| line.contains(" rw")) {
        let address = |place| u64::from_str_radix(line.split(['-', ' ']).nth(place).unwrap(), 16).unwrap();
        if let Some(path) = line.find('/').filter(|_| !line.contains("asyncProfiler") && !line.contains(".jfr")) {
            *bytes.entry(line[path..].to_string()).or_default() += address(1) - address(0);
        }
    }
    bytes
}

fn load_late() {
    // SAFETY: the library has no constructors.
    assert!(!unsafe { libc::dlopen(c"LATE.so".as_ptr(), libc::RTLD_NOW) }.is_null());
}

#[test]
fn the_same_pages_are_writable_with_us_as_without() {
    isolated_with(&[("ASPROF_LIB", real_library().as_os_str())], || {
        let save_alone = || {
            load_late();
            std::fs::write("alone", format!("{:#?}", writable())).map_or(1, |()| 0)
        };
        assert_eq!(in_forked_child(save_alone), 0);
        let (before, alone) = (writable(), std::fs::read_to_string("alone").unwrap());
        assert!(alone.contains("LATE.so") && alone.contains("libc.so"), "{alone}");
        // The library may bring libraries of its own.
        let now = |known: &str| {
            let mut now = writable();
            now.retain(|path, _| known.contains(path));
            format!("{now:#?}")
        };
        let before = format!("{before:#?}");
        let catcher = Catcher::builder("a.jfr").start().unwrap();
        in_task(|| planted_sleep(ms(30)));
        assert_eq!(now(&before), before);
        catcher.stop().unwrap();
        // With samples, the library hooks each new object too.
        let _recording = Profiler::load().unwrap().start(&Config::new("b.jfr").cpu(ms(10))).unwrap();
        load_late();
        assert_eq!(now(&alone), alone);
    });
}

/// async-profiler-agent calls the library itself, and so can start a tracer that writes to the pages which we closed.
#[test]
fn another_caller_can_still_trace_allocations() {
    isolated(|| {
        let library = asprof_sys::load().unwrap();
        for command in [c"start,nativemem,jfr,file=a.jfr", c"stop"] {
            // SAFETY: no other thread runs a command, this one is a C string, and the writer may be null.
            assert!(unsafe { (library.execute)(command.as_ptr(), None) }.is_null());
            drop(std::hint::black_box(vec![1u8; 1 << 20]));
        }
        assert!(event_count("a.jfr", "profiler.Malloc") > 0);
    });
}
