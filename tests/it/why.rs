//! What a poll waited on, who held its lock, and when the fault is no function's.

use crate::support::*;
use pollcatch::Catcher;
use pollcatch_analysis::PollExt;
use pollcatch_analysis::causes::rank;
use pollcatch_format::{Poll, Shortage, WaitKind};
use pollcatch_read::Findings;
use std::hint::black_box;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Barrier, Mutex, RwLock};
use std::time::Duration;

fn wait_of(poll: &Poll) -> (WaitKind, Option<String>) {
    poll.wait().map(|wait| (wait.kind, wait.target.as_deref().map(Into::into))).unwrap()
}

fn later(act: impl FnOnce() + Send + 'static) {
    std::thread::spawn(move || (std::thread::sleep(LONG), act()));
}

#[test]
fn each_wait_has_its_kind_and_target_unless_targets_are_switched_off() {
    for switch in ["on", "off"] {
        isolated_with(&[("POLLCATCH_TARGETS", switch.as_ref())], || {
            let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
            let (address, path) =
                (listener.local_addr().unwrap(), std::env::current_dir().unwrap().join("lock\x1b file"));
            let (mut socket, mut server) =
                (std::net::TcpStream::connect(address).unwrap(), listener.accept().unwrap().0);
            let [holder, waiter] = [(); 2].map(|()| std::fs::File::create(&path).unwrap());
            // SAFETY: `flock` touches no memory.
            let lock = |file: &std::fs::File| assert_eq!(unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX) }, 0);
            let ((mut pipe, mut pipe_end), (sender, receiver)) = (std::io::pipe().unwrap(), std::sync::mpsc::channel());
            lock(&holder);
            let findings = catch(|| {
                hooked(|| planted_sleep(LONG));
                hooked(|| (later(move || sender.send(()).unwrap()), receiver.recv().unwrap()).1);
                hooked(|| {
                    (later(move || server.write_all(b"secret").unwrap()), socket.read_exact(&mut [0; 6]).unwrap()).1
                });
                hooked(|| (later(move || drop(holder)), lock(&waiter)).1);
                hooked(|| (later(move || pipe_end.write_all(b"x").unwrap()), pipe.read_exact(&mut [0]).unwrap()).1);
                hooked(|| assert!(std::process::Command::new("sleep").arg("0.25").status().unwrap().success()));
            });
            let shown = |target: String| (std::env::var("POLLCATCH_TARGETS").unwrap() == "on").then_some(target);
            let (peer, file) = (shown(address.to_string()), shown(path.to_str().unwrap().into()));
            use WaitKind::*;
            let expected = [(Sleep, None), (Channel, None), (Socket, peer), (File, file), (Pipe, None), (Child, None)];
            assert_eq!(findings.polls.iter().map(wait_of).collect::<Vec<_>>(), expected);
            assert!(findings.polls[1].holders.is_empty(), "a channel has no holder");
        });
    }
}

#[test]
fn a_fifo_is_no_file_and_sendfile_waits_on_its_target() {
    isolated(|| {
        assert!(std::process::Command::new("mkfifo").arg("fifo").status().unwrap().success());
        let ((mut pipe, mut pipe_end), source) =
            (std::io::pipe().unwrap(), std::fs::File::open("/proc/self/exe").unwrap());
        pipe_end.write_all(&[0; 1 << 16]).unwrap();
        let findings = catch(|| {
            hooked(|| (later(|| std::fs::write("fifo", "").unwrap()), std::fs::read("fifo").unwrap()).0);
            hooked(|| {
                later(move || _ = std::io::copy(&mut pipe, &mut std::io::sink()));
                // SAFETY: both descriptors are open, and the offset may be null.
                unsafe { libc::sendfile(pipe_end.as_raw_fd(), source.as_raw_fd(), std::ptr::null_mut(), 4096) };
            });
        });
        assert_eq!(findings.polls.iter().map(|poll| wait_of(poll).0).collect::<Vec<_>>(), [WaitKind::Pipe; 2]);
    });
}

#[test]
fn a_full_stdout_is_named() {
    isolated(|| {
        let (mut pipe, pipe_end) = std::io::pipe().unwrap();
        // SAFETY: both descriptors are open, and nothing else of this process writes to stdout.
        unsafe { libc::dup2(pipe_end.as_raw_fd(), 1) };
        let findings = catch(|| {
            hooked(|| {
                later(move || _ = std::io::copy(&mut pipe, &mut std::io::sink()));
                std::io::stdout().write_all(&vec![b'\n'; 1 << 20]).unwrap();
            });
        });
        assert_eq!(wait_of(&findings.polls[0]), (WaitKind::Pipe, Some("stdout".into())));
    });
}

#[inline(never)]
fn planted_faults(pages: &[u8]) {
    for page in 0..pages.len() / 4096 {
        let _ = black_box(pages[page * 7919 * 4096 % pages.len()]);
    }
}

#[test]
#[ignore = "needs a temporary folder on a disk"]
fn major_page_faults_are_named() {
    isolated(|| {
        const LEN: usize = 64 << 20;
        std::fs::write("mapped", vec![7; LEN]).unwrap();
        let file = std::fs::File::open("mapped").unwrap();
        file.sync_all().unwrap();
        // SAFETY: the mapping is of a whole file that nothing changes.
        let pages = unsafe {
            libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED);
            let pages = libc::mmap(std::ptr::null_mut(), LEN, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
            libc::madvise(pages, LEN, libc::MADV_RANDOM);
            std::slice::from_raw_parts(pages.cast::<u8>(), LEN)
        };
        let queued_ns = || {
            let counts = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
            counts.split(' ').nth(1).unwrap().parse::<u64>().unwrap()
        };
        let before = queued_ns();
        let findings = catch(|| hooked(|| planted_faults(pages)));
        let (poll, queued) = (only_poll_in(&findings, "planted_faults"), queued_ns() - before);
        // On a fast disk most of the time is the kernel's computing, and each wait is only microseconds.
        let mut kinds = poll.samples.iter().filter_map(|sample| Some(sample.wait.as_ref()?.kind));
        assert!(kinds.any(|kind| kind == WaitKind::PageFault), "{}", describe(poll));
        assert!(poll.starved_ns < queued + poll.duration_ns / 4, "{}", describe(poll));
    });
}

/// Runs its argument while it holds a lock.
type Locker = Arc<dyn Fn(&dyn Fn()) + Send + Sync>;

fn lockers() -> Vec<(&'static str, Locker)> {
    static STD: Mutex<()> = Mutex::new(());
    static PARKING_LOT: parking_lot::RwLock<()> = parking_lot::RwLock::new(());
    let (std_rw, parking_lot) = (Arc::new(RwLock::new(())), Arc::new(parking_lot::Mutex::new(())));
    let pthread = Box::leak(Box::new(libc::PTHREAD_MUTEX_INITIALIZER)) as *mut libc::pthread_mutex_t as usize;
    vec![
        ("static std mutex", Arc::new(|work| (STD.lock(), work()).1)),
        ("std read-write lock", Arc::new(move |work| (std_rw.write(), work()).1)),
        ("parking_lot mutex", Arc::new(move |work| (parking_lot.lock(), work()).1)),
        ("static parking_lot read-write lock", Arc::new(|work| (PARKING_LOT.write(), work()).1)),
        (
            "pthread",
            // SAFETY: the mutex is initialised and never freed, and each thread unlocks what it locked.
            Arc::new(move |work| unsafe {
                (libc::pthread_mutex_lock(pthread as _), work(), libc::pthread_mutex_unlock(pthread as _)).1
            }),
        ),
    ]
}

#[test]
fn the_holder_of_each_kind_of_lock_is_named_and_no_bystander() {
    isolated(|| {
        for _ in 0..8 {
            drop(std::thread::spawn(|| planted_sleep(ms(1_000_000))));
        }
        let catcher = Catcher::builder("a.jfr").start().unwrap();
        let holds: [(&str, fn()); 2] = [("planted_nap", || planted_nap(LONG)), ("planted_spin", || planted_spin(LONG))];
        let mut expected = Vec::new();
        for ((name, locker), (function, hold)) in
            lockers().into_iter().flat_map(|locker| holds.map(|hold| (locker.clone(), hold)))
        {
            let (held, its) = (Arc::new(Barrier::new(2)), Arc::clone(&locker));
            let has_it = Arc::clone(&held);
            let holder = move || (its(&|| (has_it.wait(), hold()).1), planted_sleep(ms(1_000_000)));
            std::thread::Builder::new().name("holder".into()).spawn(holder).unwrap();
            held.wait();
            hooked(|| locker(&|| {}));
            std::thread::sleep(ms(50));
            expected.push((name, function));
        }
        catcher.stop().unwrap();
        let polls = analyse(".").polls;
        assert_eq!(polls.len(), expected.len());
        for (poll, (name, function)) in polls.iter().zip(expected) {
            let [holder] = &poll.holders[..] else { panic!("{name}, {function}: {:?}", poll.holders) };
            assert!(holder.stack.iter().any(|frame| frame.symbol.ends_with(function)), "{name}: {holder:?}");
            assert_eq!((&*holder.thread_name, holder.certain), ("holder", name == "pthread"));
        }
    });
}

#[test]
fn a_hang_shows_every_stuck_thread_and_a_guard_that_no_thread_holds() {
    isolated(|| {
        let (a, b, both) = (Arc::new(Mutex::new(())), Arc::new(Mutex::new(())), Arc::new(Barrier::new(2)));
        // Made first, so that it cannot get the address of something that another thread has freed.
        let abandoned = Arc::new(Mutex::new(()));
        let findings = catch(|| {
            for (first, second) in [(a.clone(), b.clone()), (b, a)] {
                let both = Arc::clone(&both);
                std::thread::spawn(move || hooked(|| drop((first.lock(), both.wait(), second.lock()))));
            }
            std::thread::sleep(ms(100));
            std::thread::scope(|scope| _ = scope.spawn(|| std::mem::forget(abandoned.lock())));
            std::thread::spawn(move || hooked(|| drop(abandoned.lock())));
            eventually("three stuck polls", || pollcatch::counters().unwrap().stuck == 3);
        });
        let [one, other, alone] = &rank(&findings.polls, &[]).stuck[..] else { panic!("{findings:?}") };
        let holders = |poll: &Poll| poll.holders.iter().map(|holder| holder.thread_id).collect::<Vec<_>>();
        assert_eq!([one, other, alone].map(holders), [vec![other.thread_id], vec![one.thread_id], vec![]]);
        assert!(alone.sought_holders);
    });
}

/// Runs polls of half a millisecond on each worker, until they have had this much CPU each.
fn short_polls(workers: usize, cpu: Duration) {
    let runtime = runtime(workers);
    let work = move || async move {
        for _ in 0..cpu.as_micros() / 500 {
            planted_spin(Duration::from_micros(500));
            tokio::task::yield_now().await;
        }
    };
    for task in (0..2 * workers).map(|_| runtime.spawn(work())).collect::<Vec<_>>() {
        runtime.block_on(task).unwrap();
    }
}

#[track_caller]
fn assert_only_starved(findings: &Findings, kind: Shortage, least_ns: u64) {
    let summary = rank(&findings.polls, &[]);
    let time = summary.starvation.kinds.ranked().into_iter().find(|&(found, _)| found == kind);
    assert!(time.is_some_and(|(_, nanos)| nanos >= least_ns), "{:?}", summary.starvation);
    assert!(summary.causes.iter().all(|cause| cause.lengths.max < 100_000_000), "{:?}", summary.causes);
}

#[test]
fn a_stopped_process_blames_no_function() {
    isolated(|| {
        let script = "for i in 1 2 3; do sleep 0.2; kill -STOP $PPID; sleep 0.4; kill -CONT $PPID; done";
        let findings = catch(|| {
            let mut stopper = std::process::Command::new("sh").args(["-c", script]).spawn().unwrap();
            while stopper.try_wait().unwrap().is_none() {
                short_polls(1, ms(500));
            }
        });
        assert_only_starved(&findings, Shortage::Paused, 300_000_000);
    });
}

#[test]
fn with_too_few_cores_a_real_fault_still_ranks_first() {
    isolated(|| {
        pin_to_one_cpu();
        let findings = catch(|| {
            std::thread::scope(|scope| {
                let crowd = scope.spawn(|| short_polls(8, ms(100)));
                while !crowd.is_finished() {
                    in_task(|| (0..5).for_each(|_| planted_sleep(ms(100))));
                }
            });
        });
        assert_eq!(causes(&findings)[0], "it::support::planted_sleep", "{:#?}", at_fault(&findings));
        let summary = rank(&findings.polls, &[]);
        assert_eq!((summary.starvation.kinds.heaviest(), summary.starvation.workers), (Some(Shortage::Cores), 8));
        assert_eq!(findings.coverage.processes.values().next().unwrap().cores, 1);
    });
}

#[test]
#[ignore = "needs root, and a cgroup file system that it may write"]
fn throttling_is_told_apart_on_a_real_cgroup() {
    let v1 = std::path::Path::new("/sys/fs/cgroup/cpu");
    let group = if v1.exists() { v1 } else { std::path::Path::new("/sys/fs/cgroup") }.join("pollcatch-test");
    isolated(|| {
        std::fs::create_dir_all(&group).unwrap();
        std::fs::write(group.join(if v1.exists() { "cpu.cfs_quota_us" } else { "cpu.max" }), "25000").unwrap();
        std::fs::write(group.join("cgroup.procs"), std::process::id().to_string()).unwrap();
        let findings = catch(|| short_polls(2, ms(200)));
        assert_only_starved(&findings, Shortage::Throttled, 500_000_000);
        assert_eq!(findings.coverage.processes.values().next().unwrap().quota_millicores, 250);
    });
    std::fs::remove_dir(group).unwrap();
}

#[test]
fn a_cause_says_for_how_long_it_held_every_worker() {
    isolated(|| {
        let findings = catch(|| {
            let (runtime, both) = (runtime(2), Arc::new(Barrier::new(2)));
            std::thread::sleep(ms(50));
            runtime.block_on(runtime.spawn(async { planted_nap(LONG) })).unwrap();
            std::thread::sleep(ms(50));
            let tasks =
                [both.clone(), both].map(|both| runtime.spawn(async move { (both.wait(), planted_sleep(LONG)).1 }));
            for task in tasks {
                runtime.block_on(task).unwrap();
            }
        });
        let causes = rank(&findings.polls, &[]).causes;
        let held = |function: &str| {
            causes.iter().find(|cause| cause.key.title().ends_with(function)).unwrap().all_held_ns.unwrap()
        };
        assert!(
            held("planted_nap") < 100_000_000
                && (150_000_000..causes[0].lengths.max * 11 / 10).contains(&held("planted_sleep"))
        );
    });
}
