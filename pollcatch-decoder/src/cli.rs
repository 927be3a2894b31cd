//! The command line.

use crate::commands::{awaits, check, diff, events, export, futures, longpolls, nativemem, report, tasks, top};
use crate::read::sources::Inputs;
use clap::{Parser, Subcommand};

const ABOUT: &str = "\
Names the lines at which Tokio tasks are slow or stuck.

Examples:
  pollcatch-decoder run -- ./server                         record a program as it is, and report
  pollcatch-decoder dump 4242                               why a running process is hung
  pollcatch-decoder top app.jfr                             watch a running service
  pollcatch-decoder report recordings/                      what to fix first
  pollcatch-decoder report app.jfr -o report.html           the same, as a page
  pollcatch-decoder report app.jfr --debug app.debug        the same, for a stripped program
  pollcatch-decoder awaits app.jfr                          where the waiting time went
  pollcatch-decoder tasks app.jfr                           where every task waits
  pollcatch-decoder longpolls app.jfr 50ms                  each poll of 50 ms or more
  pollcatch-decoder diff before.jfr after.jfr               whether a fix worked
  pollcatch-decoder check app.jfr --max 20ms                a gate for CI

Exit status: 0 done, 1 error, 2 usage, 3 a check that failed.";

#[derive(Debug, Parser)]
#[command(version, about = ABOUT)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Record a program that was built without pollcatch, and report when it ends
    #[cfg(target_os = "linux")]
    Run(crate::commands::run::Arguments),
    /// Say what every task of a running process or a core file waits for, and who has that
    #[cfg(target_os = "linux")]
    Dump(crate::commands::dump::Arguments),
    /// Follow a recording while it is written
    #[command(aliases = ["watch", "follow"])]
    Top(top::Arguments),
    /// Say what to fix first: long polls and waits, by the harm that each did
    Report(report::Arguments),
    /// Show where the time went that tasks and requests spent waiting, by line
    Awaits(awaits::Arguments),
    /// List where tasks were parked at the recording's end, or at --until
    Tasks(tasks::Arguments),
    /// List each long poll with its stack
    Longpolls(longpolls::Arguments),
    /// Say which causes are new, gone, worse or better
    Diff(diff::Arguments),
    /// Fail, with status 3, if a poll, a wait or a request was too long
    Check(check::Arguments),
    /// Write folded stacks, pprof or a Perfetto trace
    Export(export::Arguments),
    /// Tabulate profiled futures by label
    Futures(futures::Arguments),
    /// List custom events, and sum spans by name
    Events(events::Arguments),
    /// List native allocations or frees
    Nativemem(nativemem::Arguments),
    /// Print the seconds recorded
    Duration(Inputs),
}
