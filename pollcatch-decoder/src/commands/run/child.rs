//! Runs the program as if we were not there: it gets our signals, and we end as it did.

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};
use signal_hook::consts::{
    SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSYS, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH,
};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};

const PASSED_ON: [i32; 10] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGCONT];
/// Processes that the program leaves behind get this long to end.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct ChildEnd {
    status: WaitStatus,
    /// Whether it has left processes running.
    pub(super) has_survivors: bool,
}

/// The last word of a line in this process's status.
fn own_status(name: &str) -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().last()?.into())
}

/// The kernel keeps a signal's default action from the first process of a container.
fn can_die_of_a_signal() -> bool {
    !process::getpid().is_init()
}

/// Nothing can pass on a SIGKILL, so the kernel is asked to.
#[allow(unsafe_code)]
fn die_with_us(command: &mut Command) {
    let parent = process::getpid();
    let ask = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // We may have died before that call.
        if process::getppid() == Some(parent) { Ok(()) } else { Err(std::io::ErrorKind::NotFound.into()) }
    };
    // SAFETY: it makes two system calls and allocates nothing, so it is safe after a fork.
    unsafe { command.pre_exec(ask) };
}

/// Collects the processes that have ended, and gives the program's status if it is one. Returns whether any is left.
fn reap(program: Pid, status: &mut Option<WaitStatus>) -> bool {
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, ended))) if pid == program => *status = Some(ended),
            Ok(Some(_)) => {}
            rest => return rest.is_ok(),
        }
    }
}

fn is_stopped(program: Pid) -> bool {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    process::waitid(WaitId::Pid(program), options).is_ok_and(|status| status.is_some())
}

/// `before_interrupt` is called before a SIGINT is passed on.
pub(super) fn run(command: &mut Command, before_interrupt: impl Fn()) -> Result<ChildEnd> {
    // A signal that we were told to ignore, as by `nohup`, must stay ignored in the program.
    let ignored = own_status("SigIgn:").and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0);
    let caught = PASSED_ON.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0).chain([SIGCHLD]);
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(caught.clone())?;
    // A daemon's orphans come to us, so that we know of them.
    let _ = process::set_child_subreaper(Some(process::getpid()));
    die_with_us(command);
    let child = command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let (child, mut status) = (Pid::from_child(&child), None);
    // We may have been started with SIGCHLD blocked.
    let handle = signals.handle();
    std::thread::spawn(move || {
        let wait = || process::waitid(WaitId::Pid(child), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let _ = rustix::io::retry_on_intr(wait);
        handle.close();
    });
    // In a container the session's leader can be outside, and reads as 0. rustix's `getsid` takes that for impossible.
    let leads_session = own_status("NSsid:") == Some(std::process::id().to_string());
    let mut is_asked_to_stop = false;
    let status = loop {
        reap(child, &mut status);
        if let Some(status) = status {
            break status;
        }
        // A shell gives its prompt back only once we have stopped too. A program may handle the signal and go on.
        if is_asked_to_stop && is_stopped(child) {
            is_asked_to_stop = false;
            let _ = process::kill_process(process::getpid(), Signal::STOP);
        }
        for signal in signals.wait().filter(|signal| signal.si_signo != SIGCHLD) {
            is_asked_to_stop = signal.si_signo == SIGTSTP || (is_asked_to_stop && signal.si_signo != SIGCONT);
            // The kernel sends a terminal's signals to the program as well, but a hangup only to the session's leader.
            let is_only_ours = signal.si_code <= 0 || (signal.si_signo == SIGHUP && leads_session);
            if is_only_ours && let Some(signal) = Signal::from_named_raw(signal.si_signo) {
                if signal == Signal::INT {
                    before_interrupt();
                }
                let _ = process::kill_process(child, signal);
            }
        }
    };
    let ended = Instant::now();
    while reap(child, &mut None) && ended.elapsed() < GRACE {
        std::thread::sleep(Duration::from_millis(10));
    }
    // From here on a signal is meant for us, and may stop a slow report.
    for signal in caught.filter(|signal| [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP].contains(signal)) {
        match can_die_of_a_signal() {
            true => signal_hook::flag::register_conditional_default(signal, Arc::new(true.into()))?,
            false => signal_hook::flag::register_conditional_shutdown(signal, 128 + signal, Arc::new(true.into()))?,
        };
    }
    Ok(ChildEnd { status, has_survivors: reap(child, &mut None) })
}

impl ChildEnd {
    pub(super) fn is_success(&self) -> bool {
        self.status.exit_status() == Some(0)
    }

    pub(super) fn was_killed(&self) -> bool {
        self.status.signaled()
    }

    pub(super) fn was_killed_by_seccomp(&self) -> bool {
        self.status.terminating_signal() == Some(SIGSYS)
    }

    /// The program's exit status. If a signal ended it, the same signal ends us.
    pub(super) fn imitate(&self) -> ExitCode {
        let Some(signal) = self.status.terminating_signal() else {
            return ExitCode::from(self.status.exit_status().unwrap_or(1) as u8);
        };
        // Our core file would replace the program's.
        let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        if can_die_of_a_signal() {
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
        ExitCode::from(128 + signal as u8)
    }
}
