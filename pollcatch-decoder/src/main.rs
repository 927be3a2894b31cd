//! Names the lines that block a Tokio runtime, from JFR recordings.

#![deny(unsafe_code)]

mod cli;
mod commands;
mod model;
mod output;
mod read;
mod render;

use clap::Parser;
use cli::{Cli, Command};
use std::process::ExitCode;

fn main() -> ExitCode {
    let done = |result: anyhow::Result<()>| result.map(|()| ExitCode::SUCCESS);
    let result = match Cli::parse().command {
        #[cfg(target_os = "linux")]
        Command::Run(arguments) => commands::run::run(arguments),
        #[cfg(target_os = "linux")]
        Command::Dump(arguments) => done(commands::dump::run(arguments)),
        Command::Top(arguments) => done(commands::top::run(arguments)),
        Command::Report(arguments) => done(commands::report::run(arguments)),
        Command::Awaits(arguments) => done(commands::awaits::run(arguments)),
        Command::Tasks(arguments) => done(commands::tasks::run(arguments)),
        Command::Longpolls(arguments) => done(commands::longpolls::run(arguments)),
        Command::Diff(arguments) => done(commands::diff::run(arguments)),
        Command::Check(arguments) => commands::check::run(arguments),
        Command::Export(arguments) => done(commands::export::run(arguments)),
        Command::Futures(arguments) => done(commands::futures::run(arguments)),
        Command::Events(arguments) => done(commands::events::run(arguments)),
        Command::Nativemem(arguments) => done(commands::nativemem::run(arguments)),
        Command::Duration(inputs) => done(commands::duration(&inputs)),
    };
    result.unwrap_or_else(|error| {
        if output::is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        output::say("error", &format!("{error:#}"));
        ExitCode::FAILURE
    })
}
