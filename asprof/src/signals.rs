//! Chooses the sampling signals. The library checks no number, and overwrites any handler.

use crate::ffi::{Library, os};
use crate::options::Options;
use crate::{CpuEngine, Error};

/// Fixes in `options` the signals that it will use, and returns the command's `signal` item, if it needs one.
pub(crate) fn pin(library: Library, options: &mut Options) -> Result<Option<String>, Error> {
    let cpu = if options.samples_cpu() {
        let mut wanted = options.cpu_signal;
        if options.cpu_engine == CpuEngine::ProcessTimer && options.perf_event.is_none() {
            if wanted.is_some_and(|signal| signal != os::SIGPROF) {
                return Err(Error::invalid("`itimer` can use SIGPROF only; choose another engine or drop the signal"));
            }
            wanted = Some(os::SIGPROF);
        }
        // A timer that never fires leaves the usual signal to other profilers.
        let spared = options.is_idle().then_some(os::SIGPROF);
        Some(choose(library, wanted, &[options.wall_signal, Some(os::SIGVTALRM), spared])?)
    } else {
        None
    };
    let wall = match options.wall {
        Some(_) if cpu.is_some() && cpu == options.wall_signal => {
            return Err(Error::invalid("CPU and wall samples need different signals; write `signal=CPU/WALL`"));
        }
        Some(_) => Some(choose(library, options.wall_signal, &[cpu, Some(os::SIGPROF)])?),
        None => None,
    };
    (options.cpu_signal, options.wall_signal) = (cpu, wall);
    Ok(match (cpu, wall) {
        (Some(cpu), Some(wall)) => Some(format!("signal={cpu}/{wall}")),
        _ => cpu.or(wall).map(|signal| format!("signal={signal}")),
    })
}

fn choose(library: Library, wanted: Option<i32>, avoid: &[Option<i32>]) -> Result<i32, Error> {
    let usable = os::usable_signals();
    let Some(signal) = wanted else {
        let free = usable.into_iter().find(|&signal| !avoid.contains(&Some(signal)) && library.may_take(signal));
        return free
            .ok_or_else(|| Error::refused("signal", "the program handles every signal that sampling could use"));
    };
    let reason = if !usable.contains(&signal) {
        "sampling can use SIGPROF, SIGVTALRM, SIGSTKFLT, SIGPWR, SIGUSR1, SIGUSR2 and the real-time signals only"
    } else if !library.may_take(signal) {
        "the program has its own handler for it; choose another, or none to have a free one picked"
    } else {
        return Ok(signal);
    };
    Err(Error::refused(&format!("signal={signal}"), reason))
}
