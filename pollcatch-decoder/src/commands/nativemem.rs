//! `nativemem`: sampled calls of `malloc` and `free`.

use crate::filter::Filter;
use crate::sources::Inputs;
use crate::{input, output};
use anyhow::Result;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Call {
    Malloc,
    Free,
}

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Which calls to list
    #[arg(long = "type", value_name = "TYPE", default_value = "malloc", ignore_case = true)]
    call: Call,
    /// How many frames to show
    #[arg(long, default_value_t = 5, value_name = "N")]
    stack_depth: usize,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(Arguments { call, stack_depth, inputs, filter }: Arguments) -> Result<()> {
    filter.validate();
    let mut listed = 0;
    input::read_printing(&inputs, |chunk| {
        let (mut stacks, mut calls) = (chunk.stacks(), Vec::new());
        let read = chunk.allocations().try_for_each(|event| {
            let event = event?;
            if event.size.is_some() == (call == Call::Malloc) && filter.keeps_event(chunk, event.ticks, event.thread_id)
            {
                calls.push((event, pollcatch_stacks::Stack::from(&stacks.get(event.stack)?)));
            }
            Ok::<(), asprof_jfr::Error>(())
        });
        calls.sort_by_key(|(event, _)| event.ticks);
        listed += calls.len();
        output::print(|out| {
            calls.iter().try_for_each(|(event, stack)| {
                write!(
                    out,
                    "[{:.6}] thread {} - ",
                    event.ticks as f64 / chunk.ticks_per_second() as f64,
                    event.thread_id
                )?;
                match event.size {
                    Some(size) => writeln!(out, "malloc at {:#x} ({size} bytes)", event.address)?,
                    None => writeln!(out, "free at {:#x}", event.address)?,
                }
                output::entry_stack(out, Some(stack), stack_depth)
            })
        })?;
        Ok(read?)
    })?;
    if listed == 0 {
        output::say(
            "note",
            "No such calls were recorded. They need `Config::native_memory`, or `nativemem` in the command.",
        );
    }
    Ok(())
}
