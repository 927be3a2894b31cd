//! A probe that counts a perf event.

use super::Probe;
use std::fmt;
use std::sync::Arc;

/// What a [`PerfProbe`] counts. All but context switches are counted in user space only, which needs no privileges
/// where `kernel.perf_event_paranoid` is 2 or less.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PerfEvent {
    /// Instructions retired. It needs a hardware counter, which most cloud machines lack.
    Instructions,
    /// CPU cycles, from hardware.
    Cycles,
    /// Last-level cache misses, from hardware.
    CacheMisses,
    /// Mispredicted branches, from hardware.
    BranchMisses,
    /// Page faults, from the kernel.
    PageFaults,
    /// Nanoseconds on a CPU, from the kernel.
    TaskClock,
    /// Context switches, from the kernel. It needs `kernel.perf_event_paranoid` at 1 or less, or `CAP_PERFMON`.
    ContextSwitches,
    /// An event of this CPU's, by its code.
    Raw(u64),
}

impl PerfEvent {
    fn name(self) -> &'static str {
        match self {
            PerfEvent::Instructions => "instructions",
            PerfEvent::Cycles => "cycles",
            PerfEvent::CacheMisses => "cache-misses",
            PerfEvent::BranchMisses => "branch-misses",
            PerfEvent::PageFaults => "page-faults",
            PerfEvent::TaskClock => "task-clock",
            PerfEvent::ContextSwitches => "context-switches",
            PerfEvent::Raw(_) => "raw",
        }
    }
}

/// Why a [`PerfProbe`] has no count.
#[derive(Clone, Debug)]
pub struct PerfUnavailable(Arc<str>);

impl fmt::Display for PerfUnavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for PerfUnavailable {}

/// The output of a [`PerfProbe`].
#[derive(Clone, Debug)]
pub struct PerfCount {
    event: PerfEvent,
    count: Result<u64, PerfUnavailable>,
}

impl PerfCount {
    /// The count, or why any of the polls could not be counted.
    pub fn get(&self) -> Result<u64, PerfUnavailable> {
        self.count.clone()
    }
}

/// Counts a perf event during a future's polls, for two system calls a poll.
///
/// Each thread opens one counter for each event, and keeps it running. So nested futures each get their own count,
/// and the outer includes the inner.
#[derive(Debug)]
pub struct PerfProbe {
    event: PerfEvent,
    at_start: u64,
    count: Result<u64, PerfUnavailable>,
}

impl PerfProbe {
    /// Counts this event.
    pub fn new(event: PerfEvent) -> PerfProbe {
        PerfProbe { event, at_start: 0, count: Ok(0) }
    }

    /// Counts instructions.
    pub fn instructions() -> PerfProbe {
        PerfProbe::new(PerfEvent::Instructions)
    }

    fn read(&mut self) -> Option<u64> {
        self.count.as_ref().ok()?;
        read_counter(self.event).map_err(|reason| self.count = Err(reason)).ok()
    }
}

impl Probe for PerfProbe {
    type Output = PerfCount;

    fn prepare(&mut self) {
        self.at_start = self.read().unwrap_or(0);
    }

    fn update(&mut self) {
        if let (Some(at_end), Ok(count)) = (self.read(), &mut self.count) {
            *count += at_end.saturating_sub(self.at_start);
        }
    }

    fn finish(self) -> PerfCount {
        PerfCount { event: self.event, count: self.count }
    }

    fn record(PerfCount { event, count }: &PerfCount, add: &mut dyn FnMut(&'static str, u64)) {
        for &count in count.iter() {
            add(event.name(), count);
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn read_counter(_: PerfEvent) -> Result<u64, PerfUnavailable> {
    Err(PerfUnavailable("perf events exist on Linux only".into()))
}

#[cfg(target_os = "linux")]
fn read_counter(event: PerfEvent) -> Result<u64, PerfUnavailable> {
    use perf_event::events::{Hardware, Raw, Software};
    use perf_event::{Builder, Counter};
    use std::cell::RefCell;
    use std::io::{Error, ErrorKind};

    thread_local! {
        /// A failure is kept too, so that it costs one system call a thread.
        static COUNTERS: RefCell<Vec<(PerfEvent, Result<Counter, PerfUnavailable>)>> = const { RefCell::new(Vec::new()) };
    }

    let unavailable = |error: Error| {
        let hint = match error.kind() {
            ErrorKind::NotFound | ErrorKind::Unsupported => "this machine has no such counter; try a software event",
            ErrorKind::PermissionDenied => {
                "lower kernel.perf_event_paranoid, or let the container call perf_event_open"
            }
            _ => "the CPU's counters or the process's descriptors may all be in use",
        };
        PerfUnavailable(format!("cannot count {}: {error}; {hint}", event.name()).into())
    };
    let open = || {
        let mut builder = match event {
            PerfEvent::Instructions => Builder::new(Hardware::INSTRUCTIONS),
            PerfEvent::Cycles => Builder::new(Hardware::CPU_CYCLES),
            PerfEvent::CacheMisses => Builder::new(Hardware::CACHE_MISSES),
            PerfEvent::BranchMisses => Builder::new(Hardware::BRANCH_MISSES),
            PerfEvent::PageFaults => Builder::new(Software::PAGE_FAULTS),
            PerfEvent::TaskClock => Builder::new(Software::TASK_CLOCK),
            PerfEvent::ContextSwitches => Builder::new(Software::CONTEXT_SWITCHES),
            PerfEvent::Raw(code) => Builder::new(Raw::new(code)),
        };
        // Pinned, so that a counter which loses its register fails to read rather than count too little.
        builder
            .exclude_kernel(event != PerfEvent::ContextSwitches)
            .pinned(true)
            .enabled(true)
            .build()
            .map_err(unavailable)
    };
    let read = COUNTERS.try_with(|counters| {
        let mut counters = counters.borrow_mut();
        let index = counters.iter().position(|(known, _)| *known == event).unwrap_or(counters.len());
        if index == counters.len() {
            counters.push((event, open()));
        }
        counters[index].1.as_mut().map_err(|reason| reason.clone())?.read().map_err(unavailable)
    });
    read.unwrap_or_else(|_| Err(PerfUnavailable("the thread is exiting".into())))
}
