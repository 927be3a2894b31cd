//! Parses upstream's command strings against an allow-list. The library matches names by a loose hash, and reads a
//! malformed number as "off", so nothing reaches it as the user wrote it.

use crate::options::{Options, require_version};
use crate::{Clock, CpuEngine, Error, LogLevel, StackWalk, Version, file};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Start,
    Resume,
    Check,
    Stop,
    Dump,
    /// An action that only prints.
    Query(&'static str),
}

#[derive(Clone, PartialEq)]
pub(crate) enum Format {
    Jfr,
    /// The items that select it, such as `collapsed`.
    Text(String),
}

#[derive(Default)]
pub(crate) struct Command {
    pub(crate) action: Option<Action>,
    pub(crate) options: Options,
    pub(crate) format: Option<Format>,
    pub(crate) file: Option<PathBuf>,
    /// Checked items that shape text output.
    pub(crate) style: Vec<String>,
    pub(crate) log_level: Option<LogLevel>,
    pub(crate) quiet: bool,
    event: Option<String>,
    interval: Option<String>,
}

type Units = &'static [(&'static str, u64)];

const PLAIN: Units = &[];
const NANOS: Units =
    &[("ns", 1), ("us", 1_000), ("ms", 1_000_000), ("s", 1_000_000_000), ("n", 1), ("u", 1_000), ("m", 1_000_000)];
const BYTES: Units =
    &[("b", 1), ("k", 1 << 10), ("m", 1 << 20), ("g", 1 << 30), ("kb", 1 << 10), ("mb", 1 << 20), ("gb", 1 << 30)];
const SECONDS: Units = &[("s", 1), ("m", 60), ("h", 3_600), ("d", 86_400)];
const COUNT: Units = &[("k", 1_000), ("m", 1_000_000), ("g", 1_000_000_000)];

const DEFAULT_WALL: Duration = Duration::from_millis(50);
const DEFAULT_NATIVE_LOCK: Duration = Duration::from_micros(10);
const UNCHECKED: &str = "see `execute_unchecked`";

pub(crate) fn parse(text: &str, version: Version) -> Result<Command, Error> {
    if text.contains('\0') {
        return Err(Error::invalid("a command cannot hold a NUL byte"));
    }
    let mut command = Command::default();
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        require_version(item, version)?;
        match item.split_once('=') {
            Some((name, value)) => command.set(name.trim_end(), value.trim_start())?,
            None => command.flag(item)?,
        }
    }
    command.select_event()?;
    command.options.log_level = command.log_level.unwrap_or_default();
    if command.format.is_none() {
        command.format =
            command.file.as_ref().map(|file| match file.extension().and_then(|extension| extension.to_str()) {
                Some("jfr") => Format::Jfr,
                Some("html") => Format::Text("flamegraph".into()),
                Some("collapsed" | "folded") => Format::Text("collapsed".into()),
                _ => Format::Text("traces=100,flat=200".into()),
            });
    }
    Ok(command)
}

fn number<T: TryFrom<u64>>(name: &str, value: &str, units: Units) -> Result<T, Error> {
    let (digits, unit) = value.split_at(value.find(|c: char| !c.is_ascii_digit()).unwrap_or(value.len()));
    let scale = units.iter().chain(&[("", 1)]).find(|(symbol, _)| symbol.eq_ignore_ascii_case(unit.trim_start()));
    // Upstream would read a leading zero as octal.
    let count = digits.parse::<u64>().ok().filter(|_| digits == "0" || !digits.starts_with('0'));
    count.zip(scale).and_then(|(count, (_, scale))| count.checked_mul(*scale)?.try_into().ok()).ok_or_else(|| {
        let units: Vec<&str> = units.iter().take(4).map(|(symbol, _)| *symbol).collect();
        let units = if units.is_empty() { String::new() } else { format!(", then one of {}", units.join(", ")) };
        let value = value.escape_debug();
        Error::invalid(format!(
            "`{name}={value}` is not valid: write a whole number, in range and with no leading 0{units}"
        ))
    })
}

fn choice<T: Copy>(name: &str, value: &str, choices: &[(&str, T)]) -> Result<T, Error> {
    choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(value)).map(|&(_, choice)| choice).ok_or_else(|| {
        let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
        Error::invalid(format!("`{name}={}` is not valid: choose from {}", value.escape_debug(), words.join(", ")))
    })
}

/// The library pastes the title into HTML as it is, and a comma would end the item.
pub(crate) fn title_item(title: &str) -> String {
    let escape =
        |c: char| if c.is_ascii_alphanumeric() || c == ' ' { c.into() } else { format!("&#{};", u32::from(c)) };
    format!("title={}", title.chars().map(escape).collect::<String>())
}

impl Command {
    fn flag(&mut self, name: &str) -> Result<(), Error> {
        let options = &mut self.options;
        match name {
            "start" => self.act(Action::Start)?,
            "resume" => self.act(Action::Resume)?,
            "check" => self.act(Action::Check)?,
            "stop" => self.act(Action::Stop)?,
            "dump" => self.act(Action::Dump)?,
            "status" => self.act(Action::Query("status"))?,
            "version" => self.act(Action::Query("version"))?,
            "list" => self.act(Action::Query("list"))?,
            "metrics" => self.act(Action::Query("metrics"))?,
            "meminfo" => self.act(Action::Query("meminfo"))?,
            "jfr" => self.format = Some(Format::Jfr),
            "collapsed" | "flamegraph" | "tree" => self.format = Some(Format::Text(name.into())),
            "flat" | "traces" => self.summary(name.into()),
            "samples" | "total" | "simple" | "dot" | "norm" | "sig" | "ann" | "lib" | "reverse" | "inverted" => {
                self.style.push(name.into());
            }
            "quiet" => self.quiet = true,
            "cpu" => self.set("event", "cpu")?,
            "wall" => options.wall = Some(DEFAULT_WALL),
            "nativemem" => options.native_memory = Some(0),
            "nativelock" => options.native_locks = Some(DEFAULT_NATIVE_LOCK),
            "proc" => options.process_stats = Some(Duration::from_secs(30)),
            "filter" => options.filter = Some(Vec::new()),
            "nobatch" => options.no_batch = true,
            "nofree" => options.no_free = true,
            "alluser" => options.user_only = true,
            "record-cpu" => options.record_cpu = true,
            "threads" => options.threads = true,
            "sched" => options.sched = true,
            _ => self.set(name, "")?,
        }
        Ok(())
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let options = &mut self.options;
        let nanos = || number(name, value, NANOS).map(Duration::from_nanos);
        let seconds = || number(name, value, SECONDS).map(Duration::from_secs);
        match name {
            "event" | "interval" | "file" | "include" | "exclude" | "title" if value.is_empty() => {
                return Err(Error::invalid(format!("`{name}` needs a value: write `{name}=VALUE`")));
            }
            "event" if matches!(value, "nativemem" | "nativelock") => self.flag(value)?,
            "event" if self.event.is_some() => return Err(Error::invalid("`event` is given twice; give one")),
            "event" => self.event = Some(value.into()),
            "interval" => self.interval = Some(value.into()),
            "wall" => options.wall = Some(Some(nanos()?).filter(|wall| !wall.is_zero()).unwrap_or(DEFAULT_WALL)),
            "filter" => options.filter = Some(thread_ids(value)?),
            "ithread" => options.thread_names.push(("ithread", value.into())),
            "xthread" => options.thread_names.push(("xthread", value.into())),
            "nativemem" => options.native_memory = Some(number(name, value, BYTES)?),
            "nativelock" => options.native_locks = Some(nanos()?),
            "proc" => options.process_stats = Some(seconds()?),
            "target-cpu" => options.target_cpu = Some(number(name, value, PLAIN)?),
            "jstackdepth" => options.stack_depth = Some(number(name, value, PLAIN)?),
            "memlimit" => options.memory_limit = Some(number(name, value, BYTES)?),
            "chunksize" => options.chunk_size = Some(number(name, value, BYTES)?),
            "chunktime" => options.chunk_time = Some(seconds()?),
            "features" => options.pc_address = choice(name, value, &[("pcaddr", true)])?,
            "clock" => {
                options.clock = choice(name, value, &[("tsc", Clock::Counter), ("monotonic", Clock::Monotonic)])?
            }
            "cstack" => {
                use StackWalk::{Dwarf, FramePointers, Off, Vm};
                options.stack_walk =
                    Some(choice(name, value, &[("vm", Vm), ("dwarf", Dwarf), ("fp", FramePointers), ("no", Off)])?);
            }
            "jfropts" => (options.omitted, self.format) = (number(name, value, PLAIN)?, Some(Format::Jfr)),
            "signal" => {
                let (cpu, wall) = value.split_once('/').unwrap_or((value, value));
                options.cpu_signal = Some(number(name, cpu, PLAIN)?);
                options.wall_signal = Some(number(name, wall, PLAIN)?);
            }
            "file" => self.file = Some(expand_path(value)?),
            "flat" | "traces" => self.summary(format!("{name}={}", number::<i32>(name, value, PLAIN)?)),
            "include" | "exclude" => self.style.push(format!("{name}={value}")),
            "title" => self.style.push(title_item(value)),
            "minwidth" => match value.parse::<f64>() {
                Ok(percent @ 0.0..=100.0) => self.style.push(format!("minwidth={percent}")),
                _ => return Err(Error::invalid("`minwidth` must be a percentage from 0 to 100")),
            },
            "loglevel" => {
                use LogLevel::{Debug, Error, Info, Off, Trace, Warn};
                let levels = [
                    ("trace", Trace),
                    ("debug", Debug),
                    ("info", Info),
                    ("warn", Warn),
                    ("error", Error),
                    ("none", Off),
                ];
                self.log_level = Some(choice(name, value, &levels)?);
            }
            "log" if value == "stderr" => {}
            _ => return Err(refusal(name)),
        }
        Ok(())
    }

    fn act(&mut self, action: Action) -> Result<(), Error> {
        match self.action.replace(action) {
            Some(earlier) if earlier != action => Err(Error::invalid("the command has two actions; give one")),
            _ => Ok(()),
        }
    }

    /// `flat` and `traces` are two parts of one format.
    fn summary(&mut self, item: String) {
        self.format = Some(Format::Text(match self.format.take() {
            Some(Format::Text(other)) if other.starts_with("flat") || other.starts_with("traces") => {
                format!("{other},{item}")
            }
            _ => item,
        }));
    }

    /// `interval` has the unit of `event`, whichever comes first.
    fn select_event(&mut self) -> Result<(), Error> {
        let options = &mut self.options;
        let interval = self.interval.as_deref();
        let time = |default: Duration| {
            interval.map_or(Ok(default), |value| number("interval", value, NANOS).map(Duration::from_nanos))
        };
        options.cpu_engine = match self.event.as_deref() {
            None if !options.samples_cpu() => match interval {
                Some(_) => return Err(Error::invalid("`interval` needs an `event`, such as `event=cpu`")),
                None => return Ok(()),
            },
            None | Some("cpu") => CpuEngine::Auto,
            Some("ctimer") => CpuEngine::ThreadTimer,
            Some("itimer") => CpuEngine::ProcessTimer,
            Some("cpu-clock") => CpuEngine::PerfEvents,
            Some("wall") if options.wall.is_some() => {
                return Err(Error::invalid("give `event=wall` or `wall`, not both"));
            }
            Some("wall") => return time(DEFAULT_WALL).map(|interval| options.wall = Some(interval)),
            Some(name) => {
                options.perf_event =
                    Some((name.into(), interval.map(|value| number("interval", value, COUNT)).transpose()?));
                return Ok(());
            }
        };
        options.cpu = Some(time(Options::DEFAULT_CPU)?);
        Ok(())
    }
}

fn refusal(name: &str) -> Error {
    let reason = match name {
        "jfrsync" | "alloc" | "lock" | "live" | "trace" | "tlab" | "ttsp" | "all" | "mcache" | "safemode" => {
            "it is for a JVM"
        }
        "begin" | "end" | "nostop" => "it writes breakpoints into running code",
        "loop" | "timeout" => {
            "the library would stop or reopen the file unchecked; use `Config::rotate` or a `Recording`"
        }
        "log" => "every command would truncate the file, and stdout is the program's; use `log=stderr`",
        "server" | "fdtransfer" => "it opens a socket",
        "ratelimit" => "it drops samples without a trace in the file",
        "otlp" => "its output is not text",
        _ => "it is not an action or an option that this crate knows, or it takes no value",
    };
    Error::refused(name, format_args!("{reason}; {UNCHECKED}"))
}

/// Reads `7;12-15`.
fn thread_ids(value: &str) -> Result<Vec<u32>, Error> {
    let mut ids = Vec::new();
    for part in value.split(';').filter(|part| !part.is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let range = number::<u32>("filter", first, PLAIN)?..=number("filter", last, PLAIN)?;
        if range.is_empty() {
            return Err(Error::invalid(format!("`filter={part}` names no thread; write the lower id first")));
        }
        ids.extend(range.take(Options::MAX_FILTER + 1));
        if ids.len() > Options::MAX_FILTER {
            return Err(Error::refused("filter", format_args!("it names more than {} threads", Options::MAX_FILTER)));
        }
    }
    Ok(ids)
}

/// Expands `%p`, `%t`, `%n`, `%{VARIABLE}` and `%%`.
fn expand_path(pattern: &str) -> Result<PathBuf, Error> {
    let invalid = |problem: &str| Error::invalid(format!("`file={}` {problem}", pattern.escape_debug()));
    let mut path = OsString::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        path.push(before);
        let mut chars = after.chars();
        let code = chars.next();
        rest = chars.as_str();
        match code {
            Some('%') => path.push("%"),
            Some('p') => path.push(std::process::id().to_string()),
            Some('t') => path.push(file::utc_digits(SystemTime::now())[..15].replace('T', "-")),
            Some('n') => {
                // The number of the loop, which is always the first.
                path.push("0");
                rest = rest.strip_prefix('{').and_then(|limit| limit.split_once('}')).map_or(rest, |(_, after)| after);
            }
            Some('{') => {
                let (variable, after) = rest.split_once('}').ok_or_else(|| invalid("lacks a closing brace"))?;
                path.push(std::env::var_os(variable).ok_or_else(|| invalid("names a variable that is not set"))?);
                rest = after;
            }
            _ => return Err(invalid("has an unknown pattern; write `%%` for a percent sign")),
        }
    }
    path.push(rest);
    Ok(path.into())
}
