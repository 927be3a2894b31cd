//! What is added to a task's poll. Each contender has a process of its own, since the task tables are the process's.
//!
//! The processes take turns of a few milliseconds on one core, so that drift touches all alike.

use anyhow::{Context, Result};
use benchmarks::{median, this_program};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

const ROUNDS: usize = 501;
const CONTENDERS: &[&str] = &[
    "bare",
    "timing",
    "everything",
    "run",
    #[cfg(feature = "peers")]
    "agent",
];

fn contend(name: &str) -> Result<()> {
    let (dir, mut builder) = (tempfile::tempdir()?, tokio::runtime::Builder::new_current_thread());
    let start = || pollcatch::Catcher::builder(dir.path().join("polls.jfr")).start();
    let _catcher = ["timing", "everything"].contains(&name).then(start).transpose()?;
    #[cfg(feature = "peers")]
    let _recording = (name == "agent").then(|| benchmarks::start_agent(&mut builder, dir.path())).transpose()?;
    benchmarks::answer_rounds(&builder.build()?)
}

fn round((process, output): &mut (Child, BufReader<ChildStdout>)) -> Result<[f64; 2]> {
    let mut line = String::new();
    writeln!(process.stdin.as_mut().context("no input")?)?;
    output.read_line(&mut line)?;
    let (yielding, parking) = line.trim().split_once(' ').context("no answer")?;
    Ok([yielding.parse()?, parking.parse()?])
}

fn main() -> Result<()> {
    let decoder = std::env::args().nth(1).context("give the path of the decoder")?;
    if CONTENDERS.contains(&&*decoder) {
        return contend(&decoder);
    }
    let (library, mut children) = (tempfile::tempdir()?, Vec::new());
    for name in CONTENDERS {
        let mut command = this_program(library.path())?;
        command.arg(name).env("POLLCATCH_AWAITS", if *name == "timing" { "off" } else { "on" });
        if *name == "run" {
            command = Command::new(&decoder);
            command
                .args(["run", "-o"])
                .arg(library.path().join("run.jfr"))
                .arg(std::env::current_exe()?.with_file_name("plain_polls"));
            command.stderr(Stdio::null());
        }
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(process.stdout.take().context("no output")?);
        children.push((process, output));
    }
    let rounds = (0..ROUNDS).map(|_| children.iter_mut().map(round).collect());
    let rounds: Vec<Vec<[f64; 2]>> = rounds.collect::<Result<_>>()?;
    println!("{:12}{:>28}{:>28}", "", "a poll that yields", "a poll that parks");
    for (index, name) in CONTENDERS.iter().enumerate() {
        let [yielding, parking] = [0, 1].map(|kind| {
            let of = |figure: fn(f64, f64) -> f64| {
                median(rounds.iter().map(|round| figure(round[index][kind], round[0][kind])).collect())
            };
            format!(
                "{:.0} ns, {:+.1} ns, {:.2}x",
                of(|its, _| its),
                of(|its, bare| its - bare),
                of(|its, bare| its / bare)
            )
        });
        println!("{name:12}{yielding:>28}{parking:>28}");
    }
    children.into_iter().try_for_each(|(mut process, _)| Ok(process.wait().map(drop)?))
}
