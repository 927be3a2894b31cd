//! A dump as JSON. Its tasks are turned into that one at a time, since there may be a million.

use crate::model::waits::PlaceJson;
use crate::output;
use pollcatch_inspect::words;
use pollcatch_inspect::{Detail, Dump, Hold, Link, OpenAwait, Proof};
use serde::{Serialize, Serializer};
use std::collections::BTreeSet;

/// Equal addresses are the same lock, channel, task or socket.
fn resource(address: u64) -> Option<String> {
    (address != 0).then(|| format!("{address:#x}"))
}

#[derive(Serialize)]
struct OpenAwaitJson<'a> {
    #[serde(flatten)]
    place: PlaceJson,
    kind: &'static str,
    resource: Option<String>,
    polled: bool,
    /// The variable that keeps a future which is not polled.
    variable: Option<&'a str>,
    /// For a timer. It is negative for one that is overdue.
    left_ns: Option<i64>,
    peer: Option<&'a str>,
    frames: Vec<String>,
    lines: Vec<Option<String>>,
}

impl<'a> OpenAwaitJson<'a> {
    fn new(wait: &'a OpenAwait, dump: &'a Dump) -> OpenAwaitJson<'a> {
        let deadline = if let Detail::Deadline { nanos } = wait.detail { Some(nanos) } else { None };
        OpenAwaitJson {
            place: (&wait.site.place).into(),
            kind: wait.site.kind.key(),
            resource: resource(wait.resource),
            polled: wait.is_polled(),
            variable: wait.site.unpolled_in.as_ref().map(|(variable, _)| &**variable),
            left_ns: deadline
                .zip(dump.now_ns)
                .map(|(deadline, now)| (deadline.min(i64::MAX as u64) as i64) - now as i64),
            peer: dump.peers.get(&wait.resource).map(String::as_str),
            frames: output::frames(&wait.site.stack),
            lines: output::lines(&wait.site.stack),
        }
    }
}

#[derive(Serialize)]
struct HoldJson<'a> {
    kind: &'static str,
    resource: Option<String>,
    variable: &'a str,
    certain: bool,
}

impl<'a> From<&'a Hold> for HoldJson<'a> {
    fn from(hold: &'a Hold) -> HoldJson<'a> {
        HoldJson {
            kind: hold.site.kind.key(),
            resource: resource(hold.resource),
            variable: &hold.site.variable,
            certain: hold.is_certain,
        }
    }
}

#[derive(Serialize)]
struct TaskJson<'a> {
    id: Option<u64>,
    state: &'static str,
    function: &'a str,
    blocking_job: bool,
    awaits: Vec<OpenAwaitJson<'a>>,
    holds: Vec<HoldJson<'a>>,
}

fn each_task<S: Serializer>(dump: &&Dump, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(dump.tasks.iter().map(|task| TaskJson {
        id: task.id,
        state: task.state.key(),
        function: &task.function,
        blocking_job: task.is_blocking_job,
        awaits: task.awaits.iter().map(|wait| OpenAwaitJson::new(wait, dump)).collect(),
        holds: task.holds.iter().map(HoldJson::from).collect(),
    }))
}

#[derive(Serialize)]
struct LinkJson {
    #[serde(flatten)]
    place: PlaceJson,
    task: Option<u64>,
}

#[derive(Serialize)]
struct ProofJson {
    finding: &'static str,
    places: Vec<LinkJson>,
    behind: Vec<LinkJson>,
    /// A headline, then the details.
    text: Vec<String>,
}

#[derive(Serialize)]
struct ThreadJson<'a> {
    thread_id: u32,
    thread_name: &'a str,
    frames: Vec<String>,
    lines: Vec<Option<String>>,
}

fn each_proof<S: Serializer>(dump: &&Dump, serializer: S) -> Result<S::Ok, S::Error> {
    let links = |links: &[Link]| {
        links
            .iter()
            .map(|link| LinkJson { place: (&link.place(&dump.tasks)).into(), task: dump.tasks[link.task].id })
            .collect()
    };
    let proof = |proof: &Proof| ProofJson {
        finding: proof.hang.key(),
        places: links(&proof.at_fault),
        behind: links(&proof.behind),
        text: words::of_proof(proof, dump),
    };
    serializer.collect_seq(dump.proofs.iter().map(proof))
}

#[derive(Serialize)]
pub struct DumpJson<'a> {
    program: &'a str,
    #[serde(serialize_with = "each_proof")]
    findings: &'a Dump,
    #[serde(serialize_with = "each_task")]
    tasks: &'a Dump,
    threads: Vec<ThreadJson<'a>>,
    notes: &'a BTreeSet<String>,
}

impl<'a> DumpJson<'a> {
    pub fn new(dump: &'a Dump) -> DumpJson<'a> {
        let threads = dump.threads.iter().map(|thread| ThreadJson {
            thread_id: thread.id,
            thread_name: &thread.name,
            frames: output::frames(&thread.stack),
            lines: output::lines(&thread.stack),
        });
        DumpJson { program: &dump.program, findings: dump, tasks: dump, threads: threads.collect(), notes: &dump.notes }
    }
}
