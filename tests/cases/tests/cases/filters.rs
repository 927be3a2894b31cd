//! Programs under a seccomp filter.

use crate::support::*;
use std::path::{Path, PathBuf};
use std::process::Command;

/// What these scenes call without pollcatch, on x86-64.
#[cfg(target_arch = "x86_64")]
const PLAIN: &str = "access arch_prctl brk clock_nanosleep clone3 close epoll_create1 epoll_ctl epoll_wait eventfd2 execve \
    exit exit_group fcntl futex getrandom gettid madvise mmap mprotect munmap newfstatat openat poll prctl pread64 prlimit64 read \
    rseq rt_sigaction rt_sigprocmask sched_getaffinity sched_yield set_robust_list set_tid_address sigaltstack write";

/// Builds `filter.c`, which gives these calls one action and the rest another.
fn filter(dir: &tempfile::TempDir, calls: &str, listed: &str, others: &str) -> PathBuf {
    let calls: Vec<String> = calls.split_whitespace().map(|name| format!("SYS_{name}")).collect();
    compile(
        dir,
        "filter.c",
        &[format!("-DCALLS={}", calls.join(",")), format!("-DLISTED={listed}"), format!("-DOTHERS={others}")],
    )
}

fn under_run(filter: &Path, scene: &str) -> Scene {
    record_with(crate::run::command("").arg(filter).args([&plain(), scene]))
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs Debian's C library, as in a container"]
fn in_a_container_the_manual_lists_every_system_call() {
    let manual = include_str!("../../../../docs/limits.md").split("## System calls").nth(1).unwrap();
    let (dir, listed) =
        (tempfile::tempdir().unwrap(), manual.split("```").nth(1).unwrap().strip_prefix("text").unwrap());
    let strict = filter(&dir, &format!("{PLAIN} {listed}"), "ALLOW", "KILL");
    for scene in ["victims", "frozen", "lock_queue"] {
        let linked = record_with(Command::new(&strict).args([env!("CARGO_BIN_EXE_cases"), scene]));
        for recorded in [linked, under_run(&strict, scene)] {
            recorded.ran.says(0, &[]);
            assert!(recorded.report()["first"]["line"].is_u64(), "{scene}");
        }
    }
    let stricter = filter(&dir, PLAIN, "ALLOW", "KILL");
    record_with(Command::new(&stricter).args([&plain(), "frozen"])).ran.says(0, &[]);
    let killed = under_run(&stricter, "frozen").ran;
    assert!(killed.err.contains("died of SIGSYS") && !killed.err.contains("no Tokio"), "{killed:?}");
}

#[test]
fn with_process_vm_writev_refused_a_killed_process_keeps_its_last_poll() {
    let dir = tempfile::tempdir().unwrap();
    let filter = filter(&dir, "process_vm_writev", "REFUSE", "ALLOW");
    let scene = record_with(Command::new(filter).args([env!("CARGO_BIN_EXE_cases"), "dies", "kill"]));
    assert_eq!(scene.json("longpolls . 900ms").len(), 1);
}

#[test]
fn with_process_vm_readv_refused_block_in_place_is_still_excused() {
    let dir = tempfile::tempdir().unwrap();
    let filter = filter(&dir, "process_vm_readv", "REFUSE", "ALLOW");
    let linked = record_with(Command::new(&filter).args([env!("CARGO_BIN_EXE_cases"), "in_place"]));
    for scene in [linked, under_run(&filter, "in_place")] {
        assert_eq!(scene.json("longpolls . 390ms")[0]["excused"], true);
    }
}
