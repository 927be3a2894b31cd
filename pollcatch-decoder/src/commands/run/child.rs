//! Runs the program as if we were not there: it gets our signals, and we end as it did.

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};

const PASSED_ON: [i32; 8] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH];
/// Processes that the program leaves behind get this long to end.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Ended {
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

pub(super) fn run(command: &mut Command) -> Result<Ended> {
    // A signal that we were told to ignore, as by `nohup`, must stay ignored in the program.
    let ignored = own_status("SigIgn:").and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0);
    let caught = PASSED_ON.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0).chain([SIGCHLD]);
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(caught.clone())?;
    // A daemon's orphans come to us, so that we know of them.
    let _ = process::set_child_subreaper(Some(process::getpid()));
    let child = command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let (child, mut status) = (Pid::from_child(&child), None);
    // We may have been started with SIGCHLD blocked.
    let handle = signals.handle();
    std::thread::spawn(move || {
        let wait = || process::waitid(WaitId::Pid(child), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        (_ = rustix::io::retry_on_intr(wait), handle.close())
    });
    // In a container the session's leader can be outside, and reads as 0. rustix's `getsid` takes that for impossible.
    let leads_session = own_status("NSsid:") == Some(std::process::id().to_string());
    // Returns whether any process is left.
    let reap = |status: &mut Option<WaitStatus>| loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, ended))) => *status = status.or((pid == child).then_some(ended)),
            rest => return rest.is_ok(),
        }
    };
    let status = loop {
        reap(&mut status);
        if let Some(status) = status {
            break status;
        }
        // The kernel sends a terminal's signals to the program as well, but a hangup only to the session's leader.
        let sent = signals.wait().filter(|signal| match signal.si_signo {
            SIGCHLD => false,
            SIGHUP if leads_session => true,
            _ => signal.si_code <= 0,
        });
        sent.filter_map(|signal| Signal::from_named_raw(signal.si_signo))
            .for_each(|signal| _ = process::kill_process(child, signal));
    };
    let ended = Instant::now();
    while reap(&mut None) && ended.elapsed() < GRACE {
        std::thread::sleep(Duration::from_millis(10));
    }
    // From here on a signal is meant for us, and may stop a slow report.
    for signal in caught.filter(|signal| [SIGHUP, SIGINT, SIGQUIT, SIGTERM].contains(signal)) {
        match can_die_of_a_signal() {
            true => signal_hook::flag::register_conditional_default(signal, Arc::new(true.into()))?,
            false => signal_hook::flag::register_conditional_shutdown(signal, 128 + signal, Arc::new(true.into()))?,
        };
    }
    Ok(Ended { status, has_survivors: reap(&mut None) })
}

impl Ended {
    pub(super) fn is_success(&self) -> bool {
        self.status.exit_status() == Some(0)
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
