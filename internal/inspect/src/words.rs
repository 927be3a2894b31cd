//! A dump in English, with equal tasks grouped and counted.

use crate::dump::{Dump, ThreadStack};
use crate::model::{Detail, Hold, OpenAwait, TaskInfo, TaskPhase};
use crate::proofs::{Hang, Link, Proof};
use foldhash::HashMap;
use pollcatch_analysis::frames;
use pollcatch_analysis::text::{Nanos, counted};
use pollcatch_analysis::waits::AwaitKind;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

/// The most that the text names in one list. The JSON has them all.
const MAX_NAMED: usize = 8;
const MAX_GROUPS: usize = 200;

/// Each block is a headline, then the lines under it.
#[derive(Debug)]
pub struct DumpText {
    pub notes: Vec<String>,
    pub findings: Vec<Vec<String>>,
    pub summary: String,
    pub groups: Vec<Vec<String>>,
}

fn name(task: &TaskInfo) -> String {
    task.id.map_or("the future in block_on".into(), |id| format!("task {id}"))
}

fn located(wait: &OpenAwait) -> String {
    match wait.site.callers.first() {
        Some(caller) => format!("{}, from {caller}", wait.site.place),
        None => wait.site.place.to_string(),
    }
}

/// The words after "for".
fn wanted(wait: &OpenAwait, dump: &Dump) -> String {
    match (wait.detail, dump.now_ns, dump.peers.get(&wait.resource)) {
        (Detail::Deadline { nanos }, Some(now), _) if nanos >= now => {
            format!("a timer with {} left", Nanos(nanos - now))
        }
        (Detail::Deadline { nanos }, Some(now), _) => format!("a timer that was due {} ago", Nanos(now - nanos)),
        (_, _, Some(peer)) => peer.clone(),
        _ => wait.site.what.into(),
    }
}

fn held(hold: &Hold) -> String {
    let verb = if hold.is_certain { "holds" } else { "may hold" };
    match &*hold.site.variable {
        "" => format!("{verb} {}", hold.site.what),
        variable => format!("{verb} {} in the variable `{variable}`", hold.site.what),
    }
}

fn of_unpolled(task: &TaskInfo, future: &OpenAwait, dump: &Dump) -> Vec<String> {
    let Some((variable, keeper)) = &future.site.unpolled_in else { return Vec::new() };
    let state = if future.is_granted() { "has been given" } else { "is queued for" };
    let mut lines = vec![format!(
        "{} keeps a future in `{variable}`, which {state} {} at {}",
        name(task),
        future.site.what,
        future.site.place
    )];
    match task.awaits.iter().find(|wait| wait.is_polled()) {
        Some(wait) if wait.resource == future.resource => {
            lines.push(format!("the task waits at {keeper} for the same one, so it will never poll that future"))
        }
        Some(wait) => lines.push(format!("the task waits at {keeper} for {}", wanted(wait, dump))),
        None => {}
    }
    lines
}

fn of_link(link: &Link, dump: &Dump) -> String {
    let task = &dump.tasks[link.task];
    let Some(wait) = link.wait.map(|wait| &task.awaits[wait]) else {
        return format!("{} runs {}", name(task), task.function);
    };
    let hold = link.hold.map(|hold| &task.holds[hold]);
    let holds = hold.map(|hold| format!(" {}, and", held(hold))).unwrap_or_default();
    let wanted = match link.next {
        Some(next) if wait.site.kind == AwaitKind::Task => name(&dump.tasks[next]),
        Some(next) if next == link.task => format!("{}, which only it can release", wait.site.what),
        Some(next) if wait.site.kind == AwaitKind::Message => {
            format!("{}, which {} must send", wait.site.what, name(&dump.tasks[next]))
        }
        Some(next) if wait.site.kind == AwaitKind::Room => {
            format!("room in a channel that {} reads", name(&dump.tasks[next]))
        }
        Some(next) if hold.is_some_and(|hold| hold.site.what == wait.site.what) => {
            format!("the one that {} holds", name(&dump.tasks[next]))
        }
        Some(next) => format!("{} that {} holds", wait.site.what, name(&dump.tasks[next])),
        None => wanted(wait, dump),
    };
    format!("{}{holds} waits at {} for {wanted}", name(task), located(wait))
}

fn way_out(link: &Link, dump: &Dump) -> Option<String> {
    let task = &dump.tasks[link.task];
    let in_cycle = task.awaits[link.wait?].resource;
    match task.awaits.iter().find(|wait| wait.is_polled() && wait.resource != in_cycle) {
        Some(wait) => Some(format!(
            "{} has a way out: it also waits at {} for {}",
            name(task),
            wait.site.place,
            wanted(wait, dump)
        )),
        None => task
            .has_unknown_branch
            .then(|| format!("{} may have a way out, through a future that is not known", name(task))),
    }
}

fn headline(proof: &Proof) -> String {
    let count = proof.at_fault.len() as u64;
    match (proof.hang, count) {
        (Hang::Deadlock, 1) => "Deadlock: 1 task waits for itself.".into(),
        (Hang::Deadlock, _) => format!("Deadlock: {count} tasks wait for each other."),
        (Hang::Cycle, 1) => {
            "Held: 1 task waits for itself. It is deadlocked unless it gives up, as at a timeout.".into()
        }
        (Hang::Cycle, _) => format!(
            "Held: {count} tasks wait for each other. They are deadlocked unless one gives up, as at a timeout or when its client leaves."
        ),
        (Hang::Unpolled, _) => format!(
            "Unpolled: in {}, a future has its place in a lock's queue and is no longer polled.",
            counted(count, "task")
        ),
        (Hang::Held, 1) => "Held: others wait for what 1 task has, while it waits for something else.".into(),
        (Hang::Held, _) => {
            format!("Held: others wait for what {count} tasks have, while those wait for something else.")
        }
        (Hang::Unwakeable, _) => format!(
            "Unwakeable: no waker is left for {}, so nothing can ever poll it again.",
            counted(count, "parked task")
        ),
    }
}

fn advice(hang: Hang) -> &'static str {
    match hang {
        Hang::Deadlock | Hang::Cycle => "Take locks in one order, or let go of what a task holds before that await.",
        Hang::Unpolled => "Drop that future before the next await, or spawn it.",
        Hang::Held => "Let go of it before that await, or give the await a timeout.",
        Hang::Unwakeable => "Make the future keep its waker, or end the task.",
    }
}

/// A headline, then the lines under it.
pub fn of_proof(proof: &Proof, dump: &Dump) -> Vec<String> {
    let mut lines = vec![headline(proof)];
    for link in proof.at_fault.iter().take(MAX_NAMED) {
        let task = &dump.tasks[link.task];
        match link.wait.filter(|_| proof.hang == Hang::Unpolled) {
            Some(wait) => lines.extend(of_unpolled(task, &task.awaits[wait], dump)),
            None => lines.push(of_link(link, dump)),
        }
    }
    if proof.at_fault.len() > MAX_NAMED {
        lines.push(format!("and {} more", proof.at_fault.len() - MAX_NAMED));
    }
    if proof.hang == Hang::Cycle {
        lines.extend(proof.at_fault.iter().filter_map(|link| way_out(link, dump)).take(MAX_NAMED));
    }
    let mut behind = BTreeMap::new();
    for link in &proof.behind {
        *behind.entry(link.wait.map(|wait| &dump.tasks[link.task].awaits[wait].site.place)).or_insert(0) += 1;
    }
    let mut behind: Vec<_> = behind.into_iter().filter_map(|(place, count)| Some((place?, count))).collect();
    behind.sort_by_key(|&(_, count)| Reverse(count));
    let pronoun = if proof.at_fault.len() == 1 { "it" } else { "them" };
    for (place, count) in behind.into_iter().take(MAX_NAMED) {
        lines.push(format!("Behind {pronoun}: {} at {place}", counted(count, "task")));
    }
    for thread in proof.threads.iter().take(MAX_NAMED) {
        lines.push(format!("Behind {pronoun}: thread {thread}, which is blocked on that lock"));
    }
    lines.push(format!("fix: {}", advice(proof.hang)));
    lines
}

/// The first of some tasks that are alike, and their count.
fn of_group(task: &TaskInfo, count: u64, dump: &Dump) -> Vec<String> {
    let who = match (count, task.is_blocking_job) {
        (1, false) => name(task),
        (_, false) => format!("{count} tasks, such as {}", name(task)),
        (_, true) => counted(count, "blocking job"),
    };
    let state = match task.state {
        TaskPhase::Parked => "",
        TaskPhase::Queued => ", waiting for a thread",
        TaskPhase::Running => ", running",
    };
    let mut lines = vec![format!("{who}: {}{state}", task.function)];
    // The children of one parent are often alike.
    let (mut awaits, mut numbers): (Vec<(&OpenAwait, u64)>, _) = (Vec::new(), HashMap::default());
    for wait in task.awaits.iter() {
        let number = *numbers.entry(Rc::as_ptr(&wait.site)).or_insert(awaits.len());
        match awaits.get_mut(number) {
            Some((_, count)) => *count += 1,
            None => awaits.push((wait, 1)),
        }
    }
    awaits.sort_by_key(|(wait, _)| !wait.site.place.is_own);
    for (wait, times) in awaits.into_iter().take(MAX_NAMED) {
        let verb = if wait.is_polled() { "waits" } else { "no longer polls a future that waits" };
        let times = if times > 1 { format!(", in {times} futures") } else { String::new() };
        lines.push(format!("{verb} at {} for {}{times}", wait.site.place, wanted(wait, dump)));
        lines.extend(wait.site.callers.iter().take(MAX_NAMED).map(|caller| format!("    from {caller}")));
    }
    let mut holds: Vec<String> = task.holds.iter().filter(|hold| is_lock(hold)).map(held).collect();
    holds.dedup();
    lines.extend(holds.into_iter().take(MAX_NAMED));
    lines
}

/// Nearly every task has the end of some channel, which is news only in a finding.
fn is_lock(hold: &Hold) -> bool {
    matches!(hold.site.kind, AwaitKind::Lock | AwaitKind::Permit)
}

fn task_groups(dump: &Dump) -> Vec<Vec<String>> {
    let mut groups: HashMap<_, (&TaskInfo, u64)> = HashMap::default();
    for task in &dump.tasks {
        let awaits: Vec<_> = task.awaits.iter().map(|wait| Rc::as_ptr(&wait.site)).collect();
        let holds: Vec<_> = task
            .holds
            .iter()
            .filter(|hold| is_lock(hold))
            .map(|hold| (Rc::as_ptr(&hold.site), hold.is_certain))
            .collect();
        groups.entry((&task.function, task.state, task.id.is_none(), awaits, holds)).or_insert((task, 0)).1 += 1;
    }
    let mut groups: Vec<(&TaskInfo, u64)> = groups.into_values().collect();
    groups.sort_by_key(|&(task, count)| {
        (!task.awaits.iter().any(|wait| wait.site.place.is_own), Reverse(count), task.id)
    });
    let mut blocks: Vec<Vec<String>> =
        groups.iter().take(MAX_GROUPS).map(|&(task, count)| of_group(task, count, dump)).collect();
    if groups.len() > MAX_GROUPS {
        blocks.push(vec![format!(
            "{} not shown; --json has every task.",
            counted((groups.len() - MAX_GROUPS) as u64, "other group")
        )]);
    }
    blocks
}

/// Only the threads that are doing something.
fn thread_groups(dump: &Dump, own: &[String]) -> Vec<Vec<String>> {
    let mut groups: BTreeMap<Vec<String>, (&ThreadStack, u64)> = BTreeMap::new();
    for thread in &dump.threads {
        let culprit = frames::culprit(&thread.stack, own);
        let lines = if thread.stack.is_empty() {
            vec!["it is on a CPU, so only a core file from `gcore` can show its stack".into()]
        } else if thread.is_idle {
            continue;
        } else {
            frames::folded(&thread.stack, culprit.map(|(index, _)| index), own)
        };
        groups.entry(lines).or_insert((thread, 0)).1 += 1;
    }
    let block = |(lines, (thread, count)): (Vec<String>, (&ThreadStack, u64))| {
        let name = if thread.name.is_empty() { String::new() } else { format!(" ({})", thread.name) };
        let crowd = if count > 1 { format!("{count} threads, such as ") } else { String::new() };
        [format!("{crowd}thread {}{name}:", thread.id)].into_iter().chain(lines).collect()
    };
    groups.into_iter().map(block).collect()
}

impl DumpText {
    pub fn new(dump: &Dump, own: &[String]) -> DumpText {
        let (tasks, threads) = (counted(dump.tasks.len() as u64, "task"), counted(dump.threads.len() as u64, "thread"));
        let verdict = if dump.tasks.is_empty() {
            " No Tokio task was found in its memory."
        } else if !dump.proofs.is_empty() {
            ""
        } else if dump.notes.is_empty() {
            " No hang is proven."
        } else {
            " No hang is proven in the part that could be read."
        };
        DumpText {
            notes: dump.notes.iter().cloned().collect(),
            findings: dump.proofs.iter().take(MAX_GROUPS).map(|proof| of_proof(proof, dump)).collect(),
            summary: format!("{} has {tasks} and {threads}.{verdict}", dump.program),
            groups: thread_groups(dump, own).into_iter().chain(task_groups(dump)).collect(),
        }
    }
}
