//! Stacks are taken without disturbing the thread, and where that cannot be done, the `Catcher` says so.

use crate::support::*;
use pollcatch::{Catcher, allow_blocking};
use pollcatch_analysis::{PollExt, Verdict, blame};
use pollcatch_format::Gap;
use std::hint::black_box;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// A socket whose other end does this on a thread of its own.
fn peer(act: impl FnOnce(UnixStream) + Send + 'static) -> UnixStream {
    let (ours, theirs) = UnixStream::pair().unwrap();
    std::thread::spawn(move || act(theirs));
    ours.set_read_timeout(Some(ms(60_000))).unwrap();
    ours.set_write_timeout(Some(ms(60_000))).unwrap();
    ours
}

/// Each makes one call that a signal would fail or cut short, for at least this long, and says whether it was whole.
const CALLS: [fn(Duration) -> bool; 6] = [
    |length| peer(move |mut socket| (std::thread::sleep(length), _ = socket.write(b"x")).0).read(&mut [0]).is_ok(),
    |length| {
        let time = libc::timespec { tv_sec: 0, tv_nsec: length.subsec_nanos().into() };
        // SAFETY: the time is valid, and the second pointer may be null.
        unsafe { libc::nanosleep(&time, std::ptr::null_mut()) == 0 }
    },
    |length| {
        let (mut time, none) =
            (libc::timeval { tv_sec: 0, tv_usec: length.subsec_micros().into() }, std::ptr::null_mut());
        // SAFETY: the sets may be null.
        unsafe { libc::select(0, none, none, none, &mut time) == 0 }
    },
    |length| {
        let socket =
            peer(move |mut socket| (0..4).for_each(|_| (std::thread::sleep(length / 4), _ = socket.write(b"x")).0));
        // SAFETY: the buffer has that length.
        unsafe { libc::recv(socket.as_raw_fd(), [0u8; 4].as_mut_ptr().cast(), 4, libc::MSG_WAITALL) == 4 }
    },
    |length| {
        let mut socket = peer(move |mut socket| {
            (std::thread::sleep(length), _ = std::io::copy(&mut socket, &mut std::io::sink())).0
        });
        socket.write(&vec![0; 1 << 20]).is_ok_and(|written| written == 1 << 20)
    },
    |length| {
        let (start, nap) = (Instant::now(), libc::timespec { tv_sec: 0, tv_nsec: 200_000 });
        std::iter::repeat_with(|| {
            planted_spin(Duration::from_micros(200));
            // SAFETY: as above.
            unsafe { libc::nanosleep(&nap, std::ptr::null_mut()) == 0 }
        })
        .take_while(|_| start.elapsed() < length)
        .all(|whole| whole)
    },
];

/// Makes this many long polls on each of 16 threads, while the file rotates, until three quarters as many have had their
/// stacks taken. Returns how many were disturbed.
fn disturbed_of(polls: usize) -> usize {
    let catcher = Catcher::builder("a.jfr").rotation(asprof::Rotation::new().every(ms(200))).start().unwrap();
    let work = |thread: usize| {
        let is_disturbed = |index: &usize| {
            let mut whole = false;
            hooked(|| whole = CALLS[(thread + index) % CALLS.len()](ms(12)));
            !whole
        };
        (0..polls).filter(is_disturbed).count()
    };
    let (mut disturbed, mut rounds) = (0, 0);
    // A busy machine leaves fewer polls with a stack, and so takes more rounds.
    let with_stack = |counters: pollcatch::Counters| counters.long_polls.saturating_sub(counters.without_stack);
    while with_stack(catcher.counters()) < 12 * polls as u64 {
        assert!(rounds < 10, "{:?}", catcher.counters());
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..16).map(|thread| scope.spawn(move || work(thread))).collect();
            disturbed += threads.into_iter().map(|thread| thread.join().unwrap()).sum::<usize>();
        });
        catcher.flush().unwrap();
        rounds += 1;
    }
    disturbed
}

#[test]
fn no_call_is_interrupted_or_cut_short() {
    isolated(|| assert_eq!(disturbed_of(40), 0));
}

#[test]
#[ignore = "takes a while"]
fn no_call_is_interrupted_in_ten_thousand_long_polls() {
    isolated(|| assert_eq!(disturbed_of(720), 0));
}

#[test]
fn a_timeout_is_never_restarted_inside_excuses_or_on_a_full_disk() {
    isolated(|| {
        let catcher = Catcher::builder("a.jfr").start().unwrap();
        limit_file_size(2000);
        let times_out = || {
            let (mut socket, _other_end) = UnixStream::pair().unwrap();
            socket.set_read_timeout(Some(ms(400))).unwrap();
            assert_eq!(socket.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
        };
        in_task(move || (times_out(), allow_blocking(times_out), tokio::task::block_in_place(times_out)));
        assert!(catcher.stop().is_err());
    });
}

/// A wait that no signal can end, as on a dead network mount: the parent's, for a child that shares nothing with it.
#[inline(never)]
fn planted_unkillable(millis: u32) {
    // SAFETY: the child has its own copy of memory, and makes only system calls.
    unsafe {
        let child = libc::syscall(libc::SYS_clone, libc::CLONE_VFORK | libc::SIGCHLD, 0usize, 0usize, 0usize, 0usize);
        if child == 0 {
            libc::usleep(1000 * millis);
            libc::_exit(0);
        }
    }
    black_box(4);
}

#[test]
fn time_goes_to_the_call_that_took_it_even_one_that_no_signal_ends() {
    isolated(|| {
        let findings = catch(|| hooked(|| (planted_spin(ms(7)), planted_unkillable(400)).1));
        assert_eq!(causes(&findings), ["it::capture::planted_unkillable"]);
        let poll = only_poll_in(&findings, "planted_unkillable");
        let rest = blame(poll, 100_000_000, &["planted_unkillable"]);
        assert!(rest.verdict == Verdict::Allowed && rest.own_ns < 40_000_000, "{rest:?}");
    });
}

#[inline(never)]
fn planted_long_write(file: &mut std::fs::File, bytes: &[u8]) {
    assert_eq!(file.write(bytes).unwrap(), bytes.len());
    black_box(5);
}

#[test]
fn a_long_call_that_runs_in_the_kernel_gets_its_time() {
    isolated(|| {
        let (mut file, bytes) = (tempfile::tempfile().unwrap(), vec![7; 400 << 20]);
        let findings = catch(|| hooked(|| (planted_spin(ms(7)), planted_long_write(&mut file, &bytes)).1));
        assert_eq!(causes(&findings)[0], "it::capture::planted_long_write");
    });
}

#[inline(never)]
fn planted_big_frame(work: fn()) {
    let big = [0u8; 300_000];
    work();
    black_box(&big);
}

#[test]
fn a_stack_is_whole_or_marked_as_cut() {
    isolated(|| {
        let findings = catch(|| {
            hooked(|| planted_big_frame(|| planted_sleep(LONG)));
            hooked(|| planted_big_frame(|| planted_spin(LONG)));
        });
        let [blocked, running] =
            ["planted_sleep", "planted_spin"].map(|function| only_poll_in(&findings, function).stack().unwrap());
        assert!(!blocked.is_cut() && blocked.iter().any(|frame| frame.symbol.ends_with("hooked")), "{blocked:?}");
        assert!(running.is_cut() && running[running.len() - 2].symbol.ends_with("planted_big_frame"), "{running:?}");
    });
}

#[test]
fn a_sample_takes_nothing_of_a_stack_that_is_nearly_full() {
    #[inline(never)]
    fn descend(low: usize) {
        let padding = [0u8; 256];
        if padding.as_ptr().addr() - low > 2500 {
            descend(low)
        } else {
            for round in 0..30_000_000 {
                let _ = black_box(round);
            }
        }
        black_box(&padding);
    }
    isolated(|| {
        let work = || {
            // SAFETY: the attributes are filled before they are read.
            let low = unsafe {
                let (mut attributes, mut low, mut len) = (std::mem::zeroed(), std::ptr::null_mut(), 0);
                libc::pthread_getattr_np(libc::pthread_self(), &mut attributes);
                libc::pthread_attr_getstack(&attributes, &mut low, &mut len);
                low.addr()
            };
            hooked(|| descend(low));
        };
        only_poll_in(
            &catch(|| std::thread::Builder::new().stack_size(64 << 10).spawn(work).unwrap().join().unwrap()),
            "descend",
        );
    });
}

#[test]
fn a_library_that_is_loaded_later_is_unwound_and_one_that_is_unloaded_is_forgotten() {
    isolated(|| {
        let findings = catch(|| {
            hooked(|| planted_nap(ms(30)));
            let path = std::ffi::CString::new(stand_in("LATE").to_str().unwrap()).unwrap();
            // SAFETY: the library's function has this type, and is not called after it is closed.
            unsafe {
                let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
                let wait: extern "C" fn(u32) = std::mem::transmute(libc::dlsym(library, c"late_entry".as_ptr()));
                hooked(|| wait(250));
                libc::dlclose(library);
            }
            hooked(|| planted_sleep(LONG));
        });
        let stack = only_poll_in(&findings, "late_wait").stack().unwrap();
        assert!(!stack.is_cut() && stack.iter().any(|frame| frame.symbol.ends_with("hooked")), "{stack:?}");
        only_poll_in(&findings, "planted_sleep");
    });
}

/// The ways in which the harmless capture can be closed.
fn close(how: &str) -> Duration {
    // SAFETY: these calls touch no memory.
    unsafe {
        match how {
            "Blocked" => {
                asprof::Profiler::load().unwrap();
                std::fs::set_permissions(".", std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
                assert!(libc::geteuid() != 0 || libc::setuid(65_534) == 0);
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
            }
            // UNAME26 has the kernel say that it is 2.6.
            "Running" => assert!(libc::personality(0x2_0000) >= 0),
            _ => return Duration::from_micros(500),
        }
    }
    ms(10)
}

#[test]
fn where_the_harmless_way_is_closed_polls_are_listed_and_a_switch_allows_a_signal() {
    for (gap, signal) in [Gap::Blocked, Gap::Running, Gap::Tick].into_iter().flat_map(|gap| [(gap, "off"), (gap, "on")])
    {
        let ended =
            isolated_with(&[("GAP", format!("{gap:?}").as_ref()), ("POLLCATCH_SIGNAL", signal.as_ref())], || {
                let catcher =
                    Catcher::builder("a.jfr").threshold(close(&std::env::var("GAP").unwrap())).start().unwrap();
                hooked(|| assert!(CALLS[1](LONG) || std::env::var("POLLCATCH_SIGNAL").unwrap() == "on"));
                hooked(|| planted_sleep(LONG));
                hooked(|| planted_spin(LONG));
                catcher.stop().unwrap();
            });
        let findings = analyse(&ended.dir);
        let has_stack: Vec<bool> = findings.polls.iter().rev().take(2).map(|poll| poll.stack().is_some()).collect();
        let is_on = signal == "on";
        assert_eq!(has_stack, [is_on || gap != Gap::Running, is_on || gap != Gap::Blocked], "{gap:?} {signal}");
        assert_eq!(findings.coverage.summary().contains(&gap.explain()), !is_on);
        assert_eq!(ended.stderr.matches("POLLCATCH_SIGNAL=on").count(), usize::from(!is_on), "{}", ended.stderr);
    }
}

#[test]
fn the_programs_own_handler_is_kept() {
    isolated(|| {
        let calls = handle_signal(libc::SIGURG);
        only_poll_in(&catch(|| in_task(|| planted_spin(LONG))), "planted_spin");
        raise(libc::SIGURG);
        assert_eq!(calls.load(SeqCst), 1);
    });
}

#[test]
fn a_handler_that_is_taken_away_ends_the_sampling_and_is_told_of() {
    let ended = isolated(|| {
        let findings = catch(|| {
            let calls = handle_signal(libc::SIGURG);
            hooked(|| planted_sleep(ms(1500)));
            let before = calls.load(SeqCst);
            hooked(|| planted_spin(LONG));
            assert_eq!(calls.load(SeqCst), before);
        });
        assert!(findings.polls.len() == 2 && findings.coverage.gaps.contains(&Gap::Handler));
    });
    assert_eq!(ended.stderr.matches("replaced the handler").count(), 1);
}

#[test]
fn lines_are_in_the_file_unless_they_are_switched_off() {
    for switch in ["on", "off"] {
        let ended =
            isolated_with(&[("POLLCATCH_LINES", switch.as_ref())], || drop(catch(|| hooked(|| planted_sleep(LONG)))));
        let stack = only_poll_in(&analyse(&ended.dir), "planted_sleep").stack().unwrap();
        let frame = stack.iter().find(|frame| frame.symbol.ends_with("planted_sleep")).unwrap();
        let line =
            include_str!("support.rs").lines().position(|line| line.starts_with("pub fn planted_sleep")).unwrap() + 2;
        assert_eq!(frame.place(), (switch == "on").then(|| format!("tests/it/support.rs:{line}")));
        assert!(
            frame
                .address
                .as_ref()
                .is_some_and(|address| address.module.is_program && address.module.build_id.len() >= 16)
        );
    }
}
