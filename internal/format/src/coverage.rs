//! What a `Catcher` says of itself: its process, what it saw, and what it could not see.

use super::wire::{Reader, Writer};
use crate::wire::prefix;

/// These keep a coverage event within an event's size.
const MAX_NAMES: usize = 8;
const MAX_NAME_LEN: usize = 64;
const MAX_REASON_LEN: usize = 256;

/// Outermost polls, counted by how they were seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PollCounts {
    /// Tokio's tasks.
    pub tasks: u64,
    /// Through the plain hook functions.
    pub hooks: u64,
    /// Wrapped futures.
    pub wrapped: u64,
    /// The root future of `#[pollcatch::main]` or `#[pollcatch::test]`.
    pub roots: u64,
}

impl PollCounts {
    fn to_array(self) -> [u64; 4] {
        [self.tasks, self.hooks, self.wrapped, self.roots]
    }

    /// All of them.
    pub fn total(self) -> u64 {
        self.to_array().into_iter().fold(0, u64::saturating_add)
    }

    /// Combines each count with the other's.
    pub fn zip(self, other: PollCounts, combine: fn(u64, u64) -> u64) -> PollCounts {
        PollCounts::from(std::array::from_fn(|kind| combine(self.to_array()[kind], other.to_array()[kind])))
    }
}

impl From<[u64; 4]> for PollCounts {
    fn from([tasks, hooks, wrapped, roots]: [u64; 4]) -> PollCounts {
        PollCounts { tasks, hooks, wrapped, roots }
    }
}

/// A reason why long polls may lack stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    /// A blocked thread cannot be read from outside.
    Blocked,
    /// The kernel's CPU timers can interrupt a system call, or none could be made.
    Running,
    /// The threshold is shorter than the kernel's tick.
    Tick,
    /// The program has taken the signal.
    Handler,
}

impl Gap {
    /// In the order of their bits.
    const ALL: [Gap; 4] = [Gap::Blocked, Gap::Running, Gap::Tick, Gap::Handler];

    /// What is missing, why, and what to do about it.
    pub fn explain(self) -> String {
        let missing = match self {
            Gap::Blocked => {
                "Polls that block have a length but no stack, because this process may not read its own threads from \
                 outside (/proc/self/task/*/syscall and process_vm_readv), as after setuid or in a sandbox"
            }
            Gap::Running => {
                "Polls that compute have a length but no stack, because this kernel has no CPU timer that leaves \
                 system calls alone (Linux 5.10 on x86-64, 5.18 on aarch64), or refused one"
            }
            Gap::Tick => "Polls that compute for less than the kernel's tick may have a length but no stack",
            Gap::Handler => {
                return "Polls that compute have a length but no stack, because the program replaced the handler of \
                        the sampling signal. Install yours before the Catcher starts, and another signal is chosen."
                    .into();
            }
        };
        format!(
            "{missing}. `CatcherBuilder::direct_signal` or POLLCATCH_SIGNAL=on takes those stacks with a signal, \
             which can make a timed wait fail with EINTR."
        )
    }
}

/// What a `Catcher` has seen since its previous event of this kind.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CoverageV3 {
    /// Random, and the same for all of one `Catcher`'s events.
    pub run: u64,
    pub threshold_ns: u64,
    /// The sequence number of the first poll record of the period.
    pub first_sequence: u64,
    /// The sequence number of the first one after it.
    pub next_sequence: u64,
    /// Long polls that were never written, because a queue was full.
    pub dropped: u64,
    /// The polls that started.
    pub polls: PollCounts,
    /// Whether tasks are timed, through their tables or Tokio's hooks.
    pub task_hooks: bool,
    /// The time in the dropped polls.
    pub dropped_ns: u64,
    /// The most workers that were seen at once.
    pub workers_watched: u64,
    pub gaps: Vec<Gap>,
    /// The names of threads that ran tasks unwatched. Only version 2 has any.
    pub uncovered: Vec<String>,
    /// Why the task tables are not stood in, and why awaits are not watched. Each is empty if they are.
    pub no_vtables: String,
    pub no_awaits: String,
    /// The copies of Tokio that were not reached.
    pub unreached: Vec<String>,
    /// The names of threads that ran tasks inside `block_on`, whose own future was not timed.
    pub untimed_roots: Vec<String>,
    /// The number of the flush that follows it, from 1, and whether that is the file's last.
    pub flush: u64,
    pub is_last: bool,
    /// For how long polls had been timed when the recording began. Only the first coverage under `run` has any.
    pub lead_ns: u64,
}

impl CoverageV3 {
    pub const NAME: &str = "pollcatch.CoverageV3";
    /// The events that have only the fields up to `uncovered`, and up to `task_hooks`.
    pub const NAME_V2: &str = "pollcatch.CoverageV2";
    pub const NAME_V1: &str = "pollcatch.CoverageV1";

    pub fn encode(&self) -> Vec<u8> {
        let head = [self.run, self.threshold_ns, self.first_sequence, self.next_sequence, self.dropped];
        let out = Writer::default().u64s(&head).u64s(&self.polls.to_array()).u8(self.task_hooks.into());
        let gaps = self.gaps.iter().fold(0, |bits, &gap| bits | 1 << gap as u8);
        let names = |out: Writer, names: &[String]| {
            let kept = &names[..names.len().min(MAX_NAMES)];
            kept.iter().fold(out.ints(&[kept.len() as u64]), |out, name| out.text(prefix(name, MAX_NAME_LEN)))
        };
        let out = names(out.ints(&[self.dropped_ns, self.workers_watched, gaps]), &[]);
        let out = out.text(prefix(&self.no_vtables, MAX_REASON_LEN)).text(prefix(&self.no_awaits, MAX_REASON_LEN));
        names(names(out, &self.unreached), &self.untimed_roots).ints(&[self.flush, self.is_last.into(), self.lead_ns]).0
    }

    /// Reads the event with this name. `None` if the bytes are malformed.
    pub fn decode(name: &str, bytes: &[u8]) -> Option<CoverageV3> {
        let input = &mut Reader(bytes);
        let names = |input: &mut Reader<'_>| input.list(|input| input.text().map(String::from));
        let mut coverage = CoverageV3::read_v1(input)?;
        if name != Self::NAME_V1 {
            let [dropped_ns, workers_watched, gaps] = input.ints()?;
            let gaps = Gap::ALL.into_iter().filter(|&gap| gaps & 1 << gap as u8 != 0).collect();
            coverage = CoverageV3 { dropped_ns, workers_watched, gaps, uncovered: names(input)?, ..coverage };
        }
        if name != Self::NAME {
            return Some(CoverageV3 { no_awaits: "the recording is older than that feature".into(), ..coverage });
        }
        let (no_vtables, no_awaits) = (input.text()?.into(), input.text()?.into());
        let (unreached, untimed_roots, [flush, last]) = (names(input)?, names(input)?, input.ints()?);
        // Older writers end before it.
        let lead_ns = input.int().unwrap_or(0);
        Some(CoverageV3 {
            lead_ns,
            no_vtables,
            no_awaits,
            unreached,
            untimed_roots,
            flush,
            is_last: last & 1 != 0,
            ..coverage
        })
    }

    fn read_v1(input: &mut Reader<'_>) -> Option<CoverageV3> {
        Some(CoverageV3 {
            run: input.u64()?,
            threshold_ns: input.u64()?,
            first_sequence: input.u64()?,
            next_sequence: input.u64()?,
            dropped: input.u64()?,
            polls: [input.u64()?, input.u64()?, input.u64()?, input.u64()?].into(),
            task_hooks: input.u8()? & 1 != 0,
            ..CoverageV3::default()
        })
    }
}

/// The process that a `Catcher` runs in. Each file has one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessV1 {
    pub run: u64,
    pub process_id: u32,
    /// The CPUs that it may run on.
    pub cores: u64,
    /// Its cgroup's CPU quota in thousandths of a core, or 0.
    pub quota_millicores: u64,
    pub host: String,
    pub program: String,
    /// In hexadecimal.
    pub build_id: String,
}

impl ProcessV1 {
    pub const NAME: &str = "pollcatch.ProcessV1";

    pub fn encode(&self) -> Vec<u8> {
        let out = Writer::default().u64s(&[self.run]).u32(self.process_id).ints(&[self.cores, self.quota_millicores]);
        out.text(&self.host).text(&self.program).text(&self.build_id).0
    }

    /// `None` if the bytes are malformed.
    pub fn decode(bytes: &[u8]) -> Option<ProcessV1> {
        let input = &mut Reader(bytes);
        Some(ProcessV1 {
            run: input.u64()?,
            process_id: input.u32()?,
            cores: input.int()?,
            quota_millicores: input.int()?,
            host: input.text()?.into(),
            program: input.text()?.into(),
            build_id: input.text()?.into(),
        })
    }
}

/// A label or a thread that a `Catcher` saw, in a long poll or not.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Seen {
    Label(String),
    Thread(u64, String),
    /// There were more than are kept.
    More,
}

impl Seen {
    pub const NAME: &str = "pollcatch.SeenV1";

    /// As many payloads as it takes.
    pub fn encode<'a>(all: impl IntoIterator<Item = &'a Seen>) -> Vec<Vec<u8>> {
        let entry = |seen: &Seen| match seen {
            Seen::Label(label) => Writer::default().u8(0).text(label).0,
            Seen::Thread(id, name) => Writer::default().u8(1).ints(&[*id]).text(name).0,
            Seen::More => vec![2],
        };
        super::wire::pack(&[], all.into_iter().map(entry))
    }

    /// `None` if the bytes are malformed.
    pub fn decode(bytes: &[u8]) -> Option<Vec<Seen>> {
        let (input, mut all) = (&mut Reader(bytes), Vec::new());
        while let Some(kind) = input.u8() {
            all.push(match kind {
                0 => Seen::Label(input.text()?.into()),
                1 => Seen::Thread(input.int()?, input.text()?.into()),
                2 => Seen::More,
                _ => return None,
            });
        }
        Some(all)
    }
}
