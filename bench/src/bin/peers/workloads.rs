//! What each tool adds to tasks that do nothing but await. The tools take short turns, so that drift touches all alike.

use crate::Tools;
use anyhow::{Context, Result};
use benchmarks::{cpu_time, median, parks, yields};
use futures_util::future::{BoxFuture, FutureExt, join_all};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::Arc;
use tokio::runtime::Runtime;
use tokio::sync::{Mutex, mpsc};

const ROUNDS: usize = 101;
/// About this many waits make a turn of a few milliseconds.
const WAITS: u32 = 20_000;
const TASKS: u32 = 8;

type Workload = (&'static str, fn() -> BoxFuture<'static, ()>);

pub const ONE_WORKER: [Workload; 2] =
    [("yields", || yields(WAITS).map(drop).boxed()), ("parks", || parks(WAITS).map(drop).boxed())];
pub const TWO_WORKERS: [Workload; 4] = [
    ("channels", || crowd(channels).boxed()),
    ("a Mutex", || mutex().boxed()),
    ("select!", || crowd(select).boxed()),
    ("join_all", || crowd(joins).boxed()),
];

async fn crowd<F: Future<Output = ()> + Send + 'static>(task: impl Fn() -> F) {
    for task in (0..TASKS).map(|_| tokio::spawn(task())).collect::<Vec<_>>() {
        task.await.expect("no task panics");
    }
}

/// The two ends of a task that answers each message.
fn echo() -> (mpsc::Sender<u32>, mpsc::Receiver<u32>) {
    let ((ask, mut questions), (answer, answers)) = (mpsc::channel(1), mpsc::channel(1));
    tokio::spawn(async move {
        while let Some(question) = questions.recv().await {
            let _ = answer.send(question).await;
        }
    });
    (ask, answers)
}

async fn channels() {
    let (ask, mut answers) = echo();
    for number in 0..WAITS / TASKS / 2 {
        let _ = ask.send(number).await;
        answers.recv().await;
    }
}

async fn mutex() {
    let shared = Arc::new(Mutex::new(0));
    let add = |shared: Arc<Mutex<u32>>| async move {
        for _ in 0..WAITS / TASKS / 2 {
            let mut count = shared.lock().await;
            tokio::task::yield_now().await;
            *count += 1;
        }
    };
    crowd(move || add(Arc::clone(&shared))).await;
}

async fn select() {
    let ((ask, mut answers), (_idle, mut silence)) = (echo(), echo());
    for number in 0..WAITS / TASKS / 2 {
        let _ = ask.send(number).await;
        tokio::select! { _ = answers.recv() => {}, _ = silence.recv() => {} }
    }
}

async fn joins() {
    let mut peers: Vec<_> = (0..10).map(|_| echo()).collect();
    for number in 0..WAITS / TASKS / 20 {
        let calls = peers.iter_mut().map(|(ask, answers)| async move {
            let _ = ask.send(number).await;
            answers.recv().await
        });
        join_all(calls).await;
    }
}

/// Answers each line of standard input with the CPU time of the whole process for each workload.
pub fn answer(runtime: &Runtime, workloads: &[Workload]) -> Result<()> {
    for _ in std::io::stdin().lines() {
        for (_, workload) in workloads {
            let before = cpu_time(std::process::id());
            runtime.block_on(runtime.spawn(workload()))?;
            print!("{} ", (cpu_time(std::process::id()) - before).as_nanos());
        }
        println!();
    }
    Ok(())
}

pub fn compare(tools: &Tools, job: &str, workloads: &[Workload]) -> Result<()> {
    let mut children = Vec::new();
    for tool in &tools.names {
        let mut process = tools.command(tool, job)?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(process.stdout.take().context("no output")?).lines();
        children.push((process, lines, Vec::<Vec<f64>>::new()));
    }
    for _ in 0..ROUNDS {
        for (process, lines, rounds) in &mut children {
            writeln!(process.stdin.as_mut().context("no input")?)?;
            let line = lines.next().context("no answer")??;
            rounds.push(line.split_whitespace().map(str::parse).collect::<Result<_, _>>()?);
        }
    }
    for (column, (name, _)) in workloads.iter().enumerate() {
        let bare = &children[0].2;
        print!("{name:10}{:5.0} ns", median(bare.iter().map(|round| round[column]).collect()) / f64::from(WAITS));
        for (tool, (_, _, rounds)) in tools.names.iter().zip(&children).skip(1) {
            print!(
                "  {tool} {:.2}x",
                median(rounds.iter().zip(bare).map(|(its, bare)| its[column] / bare[column]).collect())
            );
        }
        println!();
    }
    for (mut process, ..) in children {
        process.wait()?;
    }
    Ok(())
}
