//! `run`: records a program that was built without us, and reports on it when it ends.

mod child;
mod dumper;
mod library;
mod program;

use super::{check, report};
use crate::output;
use anyhow::{Context, Result, bail, ensure};
use asprof_jfr::Reader;
use pollcatch_analysis::text::{DEFAULT_THRESHOLD, check_threshold, parse_duration};
use pollcatch_format::ProcessV1;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, SystemTime};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Record to this file; further processes record beside it
    #[arg(short, long, value_name = "FILE", env = "POLLCATCH_FILE", default_value = "pollcatch.jfr")]
    output: PathBuf,
    /// Record the polls of this length or more [default: 10ms, or --max if that is less]
    #[arg(long, value_name = "DURATION", env = "POLLCATCH_THRESHOLD", value_parser = parse_duration)]
    threshold: Option<Duration>,
    /// Check the recording in place of the report, and fail on a poll of this length or more
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max: Option<Duration>,
    /// The same, for a wait for a lock, a permit, room in a channel or the blocking pool
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_wait: Option<Duration>,
    /// With --max, do not count time in which a poll lacked a CPU
    #[arg(long, requires = "max")]
    allow_descheduled: bool,
    /// Name a stripped program's frames from this binary, debug file or folder of them; may be repeated
    #[arg(long, value_name = "PATH")]
    debug: Vec<PathBuf>,
    /// Record a program even if neither its Tokio's version nor its symbols vouch for the layout of its tasks
    #[arg(long)]
    any_tokio: bool,
    /// Run nothing: write the library to this folder, and print the environment that systemd or a container should set
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["command", "max", "max_wait"])]
    setup: Option<PathBuf>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required_unless_present = "setup", trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// What the library said of one process that has a Tokio.
struct Enrolled {
    process_id: u32,
    program: String,
    /// `recorded`, `linked`, or why it is neither.
    what: String,
}

fn read_roster(path: &Path) -> Vec<Enrolled> {
    let enrolled = |line: &str| {
        let mut fields = line.splitn(3, '\t');
        Some(Enrolled {
            process_id: fields.next()?.parse().ok()?,
            program: fields.next()?.into(),
            what: fields.next()?.into(),
        })
    };
    std::fs::read_to_string(path).unwrap_or_default().lines().filter_map(enrolled).collect()
}

/// The files at `live` and beside it that were begun since `start`, each with its process.
fn recordings(live: &Path, start: SystemTime) -> Vec<(PathBuf, u32)> {
    let stem = format!("{}.", live.file_stem().unwrap_or_default().display());
    let process = |path: &Path| {
        if !(path.metadata().ok()?.is_file()
            && (path == live || path.file_name()?.to_string_lossy().starts_with(&stem)))
        {
            return None;
        }
        let mut reader = Reader::new(File::open(path).ok()?);
        let chunk = reader.next_chunk().ok()??;
        // The library's clock counts whole microseconds.
        let begun = SystemTime::UNIX_EPOCH
            + Duration::from_nanos(chunk.start_unix_ns().try_into().ok()?)
            + Duration::from_millis(1);
        let event = chunk.user_events().flatten().find(|event| begun >= start && event.name == ProcessV1::NAME)?;
        Some(ProcessV1::decode(event.data)?.process_id)
    };
    let paths = std::fs::read_dir(live.with_file_name(".")).into_iter().flatten().flatten();
    let paths = paths.map(|entry| live.with_file_name(entry.file_name())).collect::<BTreeSet<_>>();
    paths.into_iter().filter_map(|path| process(&path).map(|process_id| (path, process_id))).collect()
}

/// The file that each process is writing, of those that our library records and that are still running.
fn live_files(roster: &Path, live: &Path, start: SystemTime) -> BTreeMap<u32, PathBuf> {
    let is_running = |process: &Enrolled| {
        process.what == "recorded" && Path::new(&format!("/proc/{}/exe", process.process_id)).exists()
    };
    let running: Vec<u32> =
        read_roster(roster).into_iter().filter(is_running).map(|process| process.process_id).collect();
    if running.is_empty() {
        return BTreeMap::new();
    }
    let mut files = recordings(live, start);
    files.sort_by_cached_key(|(path, _)| path.metadata().and_then(|file| file.modified()).ok());
    files
        .into_iter()
        .filter(|(_, process_id)| running.contains(process_id))
        .map(|(path, process_id)| (process_id, path))
        .collect()
}

/// The arguments of another command, as if they had been typed.
fn typed<T: clap::Args>(words: Vec<OsString>) -> Result<T> {
    let command = T::augment_args(clap::Command::new("run").no_binary_name(true));
    Ok(T::from_arg_matches(&command.try_get_matches_from(words)?)?)
}

impl Arguments {
    fn is_gate(&self) -> bool {
        self.max.or(self.max_wait).is_some()
    }

    fn environment(&self, library: &Path, file: &Path) -> Result<Vec<(&'static str, OsString)>> {
        let threshold = self.threshold.or(self.max.filter(|&max| max < DEFAULT_THRESHOLD));
        let threshold = threshold.map(check_threshold).transpose().map_err(anyhow::Error::msg)?;
        let threshold = threshold.map(|length| ("POLLCATCH_THRESHOLD", format!("{}ns", length.as_nanos()).into()));
        let any_tokio = self.any_tokio.then(|| ("POLLCATCH_ANY_TOKIO", "on".into()));
        let mut debug = None;
        if !self.debug.is_empty() {
            let paths: Vec<PathBuf> = self.debug.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
            let joined =
                std::env::join_paths(paths).context("--debug cannot take a path with a colon here; rename it")?;
            debug = Some(("POLLCATCH_DEBUG", joined));
        }
        Ok([("LD_PRELOAD", library.into()), ("POLLCATCH_FILE", file.into())]
            .into_iter()
            .chain(threshold)
            .chain(any_tokio)
            .chain(debug)
            .collect())
    }

    /// Reports on the recordings, or checks them.
    fn judge(&self, files: Vec<PathBuf>) -> Result<ExitCode> {
        let limits = [("--max", self.max), ("--max-wait", self.max_wait)].into_iter();
        let limits = limits.filter_map(|(option, limit)| Some(format!("{option}={}ns", limit?.as_nanos()).into()));
        let debug = self.debug.iter().flat_map(|path| ["--debug".into(), path.into()]);
        let words = limits.chain(self.allow_descheduled.then(|| "--allow-descheduled".into())).chain(debug);
        let words = words.chain(files.into_iter().map(Into::into)).collect();
        if self.is_gate() { check::run(typed(words)?) } else { report::run(typed(words)?).map(|()| ExitCode::SUCCESS) }
    }
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let live = std::path::absolute(&arguments.output).context("name the file to record to, with -o")?;
    if let Some(folder) = &arguments.setup {
        let environment = arguments.environment(&library::write(folder, "libpollcatch.so")?, &live)?;
        let is_plain = |c: char| c.is_alphanumeric() || "/._-+@".contains(c);
        let line = |(name, value): &(&str, OsString)| match value.to_string_lossy() {
            value if value.chars().all(is_plain) => format!("{name}={value}\n"),
            value => format!("{name}='{}'\n", value.replace('\'', "'\\''")),
        };
        output::print(|out| out.write_all(environment.iter().map(line).collect::<String>().as_bytes()))?;
        return Ok(ExitCode::SUCCESS);
    }
    output::leave_stdout_alone();
    program::check(&arguments.command[0], arguments.any_tokio)?;
    ensure!(!live.is_dir(), "{} is a folder; name a file in it, with -o", live.display());
    tempfile::tempfile_in(live.with_file_name("."))
        .with_context(|| format!("cannot record to {}; choose another file with -o", live.display()))?;
    let scratch = tempfile::tempdir().context("cannot make a temporary folder; set TMPDIR")?;
    let (library, roster) = (library::unpack(scratch.path())?, scratch.path().join("roster"));
    File::create(&roster)?;

    let mut command = Command::new(&arguments.command[0]);
    command
        .args(&arguments.command[1..])
        .envs(arguments.environment(&library, &live)?)
        .env("POLLCATCH_ROSTER", &roster);
    let is_ours =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("libpollcatch"));
    let others = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()).into_iter();
    let others =
        others.flat_map(|others| std::env::split_paths(&others).collect::<Vec<_>>()).filter(|path| !is_ours(path));
    command.env("LD_PRELOAD", std::env::join_paths(others.chain([library]))?);
    let start = SystemTime::now();
    let (its_roster, its_live, debug) = (roster.clone(), live.clone(), arguments.debug.clone());
    std::thread::spawn(move || dumper::watch(|| live_files(&its_roster, &its_live, start), &debug));
    let before_interrupt = || {
        for (process_id, file) in live_files(&roster, &live, start) {
            dumper::dump_into(&file, process_id, &arguments.debug);
        }
    };
    let ended = child::run(&mut command, before_interrupt)?;

    let enrolled = read_roster(&roster);
    drop(scratch);
    let verdict = conclude(&arguments, &enrolled, recordings(&live, start), &ended).unwrap_or_else(|error| {
        output::say("error", &format!("{error:#}"));
        ExitCode::FAILURE
    });
    Ok(if arguments.is_gate() && ended.is_success() { verdict } else { ended.imitate() })
}

fn conclude(
    arguments: &Arguments,
    enrolled: &[Enrolled],
    files: Vec<(PathBuf, u32)>,
    ended: &child::ChildEnd,
) -> Result<ExitCode> {
    // Another `run` may be using the same folder.
    let is_ours = |process_id: u32| enrolled.iter().any(|process| process.process_id == process_id);
    let (files, recorded): (Vec<PathBuf>, Vec<u32>) =
        files.into_iter().filter(|&(_, process_id)| is_ours(process_id)).unzip();
    let problem = |Enrolled { program, what, .. }: &Enrolled| match what.as_str() {
        "linked" => {
            format!("{program} has pollcatch itself, and recorded elsewhere or not at all; give `report` its own file")
        }
        "recorded" => format!("the recording of {program} is gone"),
        reason => format!("{program} was not recorded, because {reason}"),
    };
    let missed =
        enrolled.iter().filter(|process| !recorded.contains(&process.process_id) && process.program != "rustup");
    let problems: BTreeSet<String> = missed.map(problem).collect();
    for problem in problems.iter() {
        output::say("warning", problem);
    }
    if ended.has_survivors {
        let message = format!(
            "the program has left processes running. Each is recorded to {}, or beside it, unless it was forked after its \
             parent's first task: keep such a daemon in the foreground",
            arguments.output.display()
        );
        output::say("note", &message);
    }
    if ended.was_killed_by_seccomp() {
        let message = "the program died of SIGSYS, so a seccomp filter refused a system call. That may have been one of \
                       pollcatch's: allow those under \"System calls\" in docs/limits.md";
        ensure!(!files.is_empty(), message);
        output::say("warning", message);
    }
    if files.is_empty() {
        ensure!(
            !ended.was_killed(),
            "a signal ended the program before a recording had started. That takes a moment after its first Tokio task, so \
             let it run for longer, and check that it spawns one"
        );
        bail!(
            "no Tokio task was seen, so nothing was recorded. The program may have no Tokio, or spawn nothing; or it was \
             started as a static or setuid program, or without LD_PRELOAD in its environment"
        );
    }
    let shown = if files.len() == 1 { files[0].display().to_string() } else { format!("{} files", files.len()) };
    output::say("note", &format!("recorded to {shown}"));
    let verdict = arguments.judge(files)?;
    if arguments.is_gate() && enrolled.iter().any(|process| process.what == "recorded") {
        output::say(
            "note",
            "only spawned tasks were checked. The bodies of tests and of `main` were not: use `#[pollcatch::test]` or `#[pollcatch::main]`",
        );
    }
    ensure!(
        verdict != ExitCode::SUCCESS || problems.is_empty() || !arguments.is_gate(),
        "some processes were not recorded"
    );
    Ok(verdict)
}
