//! The subcommands.

pub mod awaits;
pub mod check;
pub mod diff;
#[cfg(target_os = "linux")]
pub mod dump;
pub mod events;
pub mod export;
mod follow;
pub mod futures;
pub mod longpolls;
pub mod nativemem;
pub mod report;
#[cfg(target_os = "linux")]
pub mod run;
pub mod tasks;
pub mod top;

use crate::output;
use crate::read::input;
use crate::read::sources::Inputs;
use anyhow::Result;
use std::time::Duration;

pub fn duration(inputs: &Inputs) -> Result<()> {
    let mut total = Duration::ZERO;
    input::read(inputs, |chunk| {
        total = total.saturating_add(chunk.duration());
        Ok(())
    })?;
    output::print(|out| writeln!(out, "{}", (total.as_nanos() as f64 / 1e3).round() / 1e6))
}
