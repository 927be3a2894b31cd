//! The options of a start: the one place that checks them and writes them as a command.

use crate::{Clock, CpuEngine, Error, ErrorKind, LogLevel, StackWalk, Version};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

const DAY: Duration = Duration::from_secs(86_400);
/// Any shorter, and a thread would spend most of its time in the signal handler.
const INTERVALS: RangeInclusive<Duration> = Duration::from_micros(100)..=DAY;
const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);
const MAX_COUNT: u64 = 1 << 46;

/// Filled by `Config` and by the parser of command strings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) cpu: Option<Duration>,
    pub(crate) events_only: bool,
    pub(crate) cpu_engine: CpuEngine,
    /// The name, and the period unless it is the library's default.
    pub(crate) perf_event: Option<(String, Option<u64>)>,
    pub(crate) user_only: bool,
    pub(crate) target_cpu: Option<u32>,
    pub(crate) record_cpu: bool,
    pub(crate) wall: Option<Duration>,
    pub(crate) no_batch: bool,
    pub(crate) filter: Option<Vec<u32>>,
    /// `ithread` or `xthread`, each with a pattern.
    pub(crate) thread_names: Vec<(&'static str, String)>,
    pub(crate) native_memory: Option<u64>,
    pub(crate) no_free: bool,
    pub(crate) native_locks: Option<Duration>,
    pub(crate) process_stats: Option<Duration>,
    pub(crate) stack_walk: Option<StackWalk>,
    pub(crate) stack_depth: Option<u32>,
    pub(crate) pc_address: bool,
    pub(crate) sched: bool,
    pub(crate) threads: bool,
    pub(crate) memory_limit: Option<u64>,
    pub(crate) clock: Clock,
    pub(crate) chunk_size: Option<u64>,
    pub(crate) chunk_time: Option<Duration>,
    /// The `jfropts` mask.
    pub(crate) omitted: u64,
    pub(crate) cpu_signal: Option<i32>,
    pub(crate) wall_signal: Option<i32>,
    pub(crate) log_level: LogLevel,
}

/// Fails if the loaded version lacks an item of a command, such as `nativelock=5`.
pub(crate) fn require_version(item: &str, loaded: Version) -> Result<(), Error> {
    let name = if item == "cstack=vm" { item } else { item.split('=').next().unwrap_or(item) };
    let (added, removed) = match name {
        "nobatch" | "nativemem" | "nofree" | "jfropts" | "features" | "target-cpu" | "quiet" | "inverted" => (0, None),
        "cstack=vm" | "record-cpu" => (1, None),
        "proc" => (2, None),
        "nativelock" | "metrics" => (3, None),
        "memlimit" => (4, None),
        "ithread" | "xthread" => (6, None),
        "filter" if item.len() > "filter=".len() => (0, Some(6)),
        "meminfo" => (0, Some(3)),
        "check" => (0, Some(4)),
        _ => return Ok(()),
    };
    let detail = if name == "filter" { " by thread id, which `ithread` replaces," } else { "" };
    let release = |minor: u32| Version::new(4, minor, 0);
    match removed.map(release) {
        _ if loaded < release(added) => Err(Error::needs(name, release(added), loaded)),
        Some(removed) if loaded >= removed => Err(Error::new(
            ErrorKind::Unsupported,
            format!("`{name}`{detail} was removed in async-profiler {removed}, and {loaded} is loaded"),
        )),
        _ => Ok(()),
    }
}

/// The shortest period at which a thread still makes progress, for the perf events that have a known one.
pub(crate) fn least_period(event: &str) -> Option<u64> {
    let is_raw = |code: &str| (1..=16).contains(&code.len()) && code.bytes().all(|byte| byte.is_ascii_hexdigit());
    match event {
        "page-faults" => Some(1),
        // A sample can itself cause one switch.
        "context-switches" => Some(2),
        "cache-misses" | "branch-misses" | "LLC-load-misses" | "dTLB-load-misses" => Some(1_000),
        "L1-dcache-load-misses" | "cache-references" => Some(10_000),
        "cycles" | "instructions" | "branch-instructions" | "bus-cycles" | "ref-cycles" => Some(100_000),
        _ => event.strip_prefix('r').is_some_and(is_raw).then_some(100_000),
    }
}

fn within<T: PartialOrd + std::fmt::Debug>(name: &str, value: T, range: RangeInclusive<T>) -> Result<T, Error> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(Error::invalid(format!("`{name}` must be from {:?} to {:?}, not {value:?}", range.start(), range.end())))
}

fn seconds(name: &str, value: Duration, least: u64) -> Result<u64, Error> {
    if value.subsec_nanos() != 0 {
        return Err(Error::invalid(format!("`{name}` must be a whole number of seconds, not {value:?}")));
    }
    within(name, value, Duration::from_secs(least)..=DAY * 365).map(|value| value.as_secs())
}

#[derive(Default)]
struct Items(Vec<String>);

impl Items {
    fn value(&mut self, name: &str, value: impl Display) {
        self.0.push(format!("{name}={value}"));
    }

    fn flag(&mut self, name: &str, on: bool) {
        self.0.extend(on.then(|| name.into()));
    }
}

impl Options {
    pub(crate) const SYSTEM_INFO: u64 = 1;
    pub(crate) const LIBRARY_LIST: u64 = 4;
    pub(crate) const CPU_LOAD: u64 = 8;
    pub(crate) const MAX_FILTER: usize = 65_536;
    pub(crate) const DEFAULT_CPU: Duration = Duration::from_millis(10);

    pub(crate) fn omit(&mut self, part: u64, omitted: bool) {
        self.omitted = if omitted { self.omitted | part } else { self.omitted & !part };
    }

    /// Whether the CPU or a perf event is sampled, by choice or because nothing else is.
    pub(crate) fn samples_cpu(&self) -> bool {
        let others = self.wall.is_some() || self.native_memory.is_some() || self.native_locks.is_some();
        self.cpu.is_some() || self.perf_event.is_some() || !others
    }

    /// Whether nothing is to be sampled. The library needs an engine even so, and gets a timer that never fires.
    pub(crate) fn is_idle(&self) -> bool {
        self.events_only && self.samples_cpu() && self.cpu.is_none() && self.perf_event.is_none()
    }

    /// Checks every option, and writes them all but the file and the signals.
    pub(crate) fn render(&self, version: Version, kernel: &str, to_file: bool) -> Result<String, Error> {
        let mut items = Items::default();
        self.render_cpu(&mut items, version, kernel)?;
        self.render_other_events(&mut items)?;
        self.render_stacks(&mut items, version)?;
        if to_file {
            self.render_file(&mut items)?;
        }
        for item in &items.0 {
            require_version(item, version)?;
        }
        Ok(items.0.join(","))
    }

    fn render_cpu(&self, items: &mut Items, version: Version, kernel: &str) -> Result<(), Error> {
        let perf_hangs = version < Version::new(4, 2, 1)
            && matches!(kernel.split(['.', '-']).collect::<Vec<_>>()[..], ["6", "16" | "17", ..]);
        let (event, interval) = match (&self.perf_event, self.cpu_engine) {
            _ if !self.samples_cpu() => return Ok(()),
            _ if self.is_idle() => ("ctimer", Some(NEVER.as_nanos() as u64)),
            (Some(_), _) if self.cpu.is_some() => {
                return Err(Error::invalid("a recording samples either the CPU or a perf event; choose one"));
            }
            (Some((name, period)), _) => {
                let reason = "it is not a perf event whose rate is known to be safe; see `execute_unchecked`";
                let least = least_period(name).ok_or_else(|| Error::refused(name, reason))?;
                (name.as_str(), period.map(|period| within(name, period, least..=MAX_COUNT)).transpose()?)
            }
            (None, engine) => {
                let event = match engine {
                    CpuEngine::Auto if !perf_hangs => "cpu",
                    CpuEngine::ThreadTimer | CpuEngine::Auto => "ctimer",
                    CpuEngine::ProcessTimer => "itimer",
                    CpuEngine::PerfEvents => "cpu-clock",
                };
                (event, Some(within("cpu", self.cpu.unwrap_or(Self::DEFAULT_CPU), INTERVALS)?.as_nanos() as u64))
            }
        };
        if perf_hangs && !matches!(event, "ctimer" | "itimer") {
            let reason =
                format!("with async-profiler {version}, perf events can hang Linux {kernel}; use 4.2.1 or newer");
            return Err(Error::refused(event, reason));
        }
        items.value("event", event);
        // The library's default for a raw event is below our least.
        if let Some(interval) = interval.or_else(|| (event.starts_with('r')).then_some(1_000_000)) {
            items.value("interval", interval);
        }
        items.flag("alluser", self.user_only);
        items.flag("record-cpu", self.record_cpu);
        if let Some(cpu) = self.target_cpu {
            items.value("target-cpu", within("target-cpu", cpu, 0..=32_767)?);
        }
        Ok(())
    }

    fn render_other_events(&self, items: &mut Items) -> Result<(), Error> {
        if let Some(interval) = self.wall {
            items.value("wall", within("wall", interval, INTERVALS)?.as_nanos());
            items.flag("nobatch", self.no_batch);
        }
        if let Some(threads) = &self.filter {
            within("filter's number of threads", threads.len(), 0..=Self::MAX_FILTER)?;
            let ids = threads.iter().map(|&id| within("filter", id, 1..=1 << 22).map(|id| id.to_string()));
            items.value("filter", ids.collect::<Result<Vec<_>, _>>()?.join(";"));
        }
        for (name, pattern) in &self.thread_names {
            if pattern.is_empty() || pattern.contains(',') {
                return Err(Error::invalid(format!("`{name}` needs a thread's name, with `*` in place of any comma")));
            }
            items.value(name, pattern);
        }
        if let Some(bytes) = self.native_memory {
            items.value("nativemem", within("nativemem", bytes, 0..=MAX_COUNT)?);
            items.flag("nofree", self.no_free);
        }
        if let Some(interval) = self.native_locks {
            items.value("nativelock", within("nativelock", interval, Duration::ZERO..=DAY)?.as_nanos());
        }
        if let Some(interval) = self.process_stats {
            items.value("proc", seconds("proc", interval, 1)?);
        }
        Ok(())
    }

    fn render_stacks(&self, items: &mut Items, version: Version) -> Result<(), Error> {
        let is_vm_safe = crate::ffi::os::recovers_from_faults();
        let default = if version < Version::new(4, 1, 0) || !is_vm_safe { StackWalk::Dwarf } else { StackWalk::Vm };
        let walk = match self.stack_walk.unwrap_or(default) {
            StackWalk::Vm if !is_vm_safe => {
                let reason = "the library was loaded from memory or from a path with a `:`, where this walker can \
                              crash; use `dwarf`, or set TMPDIR or ASPROF_LIB";
                return Err(Error::refused("cstack=vm", reason));
            }
            StackWalk::Vm => "vm",
            StackWalk::Dwarf => "dwarf",
            StackWalk::FramePointers => "fp",
            StackWalk::Off => "no",
        };
        items.value("cstack", walk);
        if let Some(frames) = self.stack_depth {
            items.value("jstackdepth", within("jstackdepth", frames, 1..=16_384)?);
        }
        if let Some(bytes) = self.memory_limit {
            items.value("memlimit", within("memlimit", bytes, 10 << 20..=MAX_COUNT)?);
        }
        items.flag("features=pcaddr", self.pc_address);
        items.flag("sched", self.sched);
        items.flag("threads", self.threads);
        Ok(())
    }

    fn render_file(&self, items: &mut Items) -> Result<(), Error> {
        items.flag("jfr", true);
        items.value("clock", if self.clock == Clock::Monotonic { "monotonic" } else { "tsc" });
        match self.chunk_size {
            Some(0) => items.value("chunksize", 0),
            Some(bytes) => items.value("chunksize", within("chunksize", bytes, 256 << 10..=MAX_COUNT)?),
            None => {}
        }
        match self.chunk_time {
            Some(Duration::ZERO) => items.value("chunktime", 0),
            Some(age) => items.value("chunktime", seconds("chunktime", age, 5)?),
            None => {}
        }
        if self.omitted != 0 {
            items.value("jfropts", within("jfropts", self.omitted, 0..=31)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(engine: CpuEngine, version: Version, kernel: &str) -> Result<String, Error> {
        Options { cpu_engine: engine, ..Options::default() }.render(version, kernel, false)
    }

    #[test]
    fn perf_events_are_refused_where_they_hang_the_machine() {
        let (old, fixed) = (Version::new(4, 2, 0), Version::new(4, 2, 1));
        for kernel in ["6.16.3-arch1", "6.17.0", "6.17-rc1"] {
            let error = render(CpuEngine::PerfEvents, old, kernel).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Refused);
            assert!(error.to_string().contains("4.2.1"));
            assert!(render(CpuEngine::Auto, old, kernel).unwrap().starts_with("event=ctimer,"));
            assert!(render(CpuEngine::PerfEvents, fixed, kernel).unwrap().starts_with("event=cpu-clock,"));
            let faults = Options { perf_event: Some(("page-faults".into(), None)), ..Options::default() };
            assert!(faults.render(old, kernel, false).is_err());
        }
        for kernel in ["6.1.160", "6.15.9", "6.18.0", "5.16.1"] {
            assert!(render(CpuEngine::Auto, old, kernel).unwrap().starts_with("event=cpu,"));
        }
    }
}
