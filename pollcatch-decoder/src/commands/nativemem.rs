//! `nativemem`: sampled calls of `malloc` and `free`.

use crate::output;
use crate::read::filter::Filter;
use crate::read::input;
use crate::read::sources::Inputs;
use anyhow::Result;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum AllocationCall {
    Malloc,
    Free,
}

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Which calls to list
    #[arg(long = "type", value_name = "TYPE", default_value = "malloc", ignore_case = true)]
    call: AllocationCall,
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
            if event.size.is_some() == (call == AllocationCall::Malloc)
                && filter.keeps_event(chunk, event.ticks, event.thread_id)
            {
                calls.push((event, pollcatch_stacks::Stack::from(&stacks.get(event.stack)?)));
            }
            Ok::<(), asprof_jfr::Error>(())
        });
        calls.sort_by_key(|(event, _)| event.ticks);
        listed += calls.len();
        output::print(|out| {
            for (event, stack) in calls.iter() {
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
                output::entry_stack(out, Some(stack), stack_depth)?;
            }
            Ok(())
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
