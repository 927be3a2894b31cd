//! Without hooks, a wait that a signal interrupts is still one poll.

use crate::support::*;
use pollcatch::Catcher;
use pollcatch_report::{Findings, Source};
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;

#[inline(never)]
fn planted_read(mut socket: UnixStream) {
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}

#[inline(never)]
fn planted_receive(receiver: mpsc::Receiver<()>) {
    assert!(receiver.recv_timeout(ms(60_000)).is_err());
}

/// A sleep, a wait with no end, and one with a deadline.
const WAITS: [&str; 3] = ["planted_sleep", "planted_read", "planted_receive"];

/// Makes each wait in a poll of its own. In the middle of it, `interrupt` gets the worker's thread id.
fn interrupted_waits(catcher: Catcher, interrupt: fn(u64)) -> Findings {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    pollcatch::watch(runtime.handle());
    eventually("the worker is found", || pollcatch::counters().unwrap().workers_watched == 1);
    let run = |wait: Box<dyn FnOnce() + Send>, end: Box<dyn FnOnce()>| {
        let (tell, told) = mpsc::channel();
        let task = runtime.spawn(async move { (tell.send(thread_id()).unwrap(), wait()).1 });
        let worker = told.recv().unwrap();
        std::thread::sleep(LONG);
        interrupt(worker);
        std::thread::sleep(LONG);
        end();
        runtime.block_on(task).unwrap();
    };
    let ((socket, peer), (sender, receiver)) = (UnixStream::pair().unwrap(), mpsc::channel());
    run(Box::new(|| planted_sleep(LONG * 3)), Box::new(|| {}));
    run(Box::new(|| planted_read(socket)), Box::new(|| drop(peer)));
    run(Box::new(|| planted_receive(receiver)), Box::new(|| drop(sender)));
    drop(runtime);
    catcher.stop().unwrap();
    analyse(".")
}

#[track_caller]
fn assert_one_poll_each(findings: &Findings, functions: &[&str]) {
    for function in functions {
        let poll = only_poll_in(findings, function);
        assert!(poll.source == Source::Watched && poll.duration_ns > LONG.as_nanos() as u64, "{}", describe(poll));
    }
}

#[test]
fn by_the_programs_own_signal() {
    isolated(|| {
        let calls = handle_signal(libc::SIGUSR1);
        let findings = interrupted_waits(Catcher::builder("a.jfr").start().unwrap(), |worker| {
            // SAFETY: the signal has a handler.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), worker, libc::SIGUSR1) };
        });
        assert_eq!(calls.load(SeqCst), 3);
        assert_one_poll_each(&findings, &WAITS);
    });
}

#[test]
fn by_wall_samples_again_and_again() {
    isolated(|| {
        let sampling = asprof::Config::in_memory().wall(ms(20)).wall_batching(false);
        let findings = interrupted_waits(Catcher::builder("a.jfr").sampling(sampling).start().unwrap(), |_| {});
        assert_one_poll_each(&findings, &WAITS);
    });
}

#[test]
fn by_a_stop_of_the_process() {
    isolated(|| {
        let findings = interrupted_waits(Catcher::builder("a.jfr").start().unwrap(), |_| {
            let script = "kill -STOP $PPID; sleep 0.01; kill -CONT $PPID";
            assert!(std::process::Command::new("sh").args(["-c", script]).status().unwrap().success());
        });
        // So brief a stop leaves no trace in a wait that has no deadline.
        assert_one_poll_each(&findings, &["planted_sleep", "planted_receive"]);
    });
}
