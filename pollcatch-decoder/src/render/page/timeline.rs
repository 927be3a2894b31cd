//! The polls that the page draws, with their stacks.

use foldhash::HashMap;
use pollcatch_analysis::causes::{Part, Places, Summary};
use pollcatch_analysis::findings::words::{self, HolderPlace};
use pollcatch_analysis::text::{Nanos, short_path};
use pollcatch_analysis::{Coverage, PollExt, Tally, Verdict, scale, sum};
use pollcatch_format::{Holder, Poll};
use pollcatch_stacks::symbols::{self, Owner};
use pollcatch_stacks::{Frame, Stack};
use serde::Serialize;
use std::cmp::Reverse;
use std::hash::Hash;
use std::sync::Arc;

/// Keeps the page small enough to open. The ranking counts every poll regardless.
const MAX_POLLS: usize = 50_000;
/// The most stacks that a poll keeps for each of its causes.
const MAX_STACKS: usize = 8;

/// A cause's number, its time, and its stacks with theirs.
type Share<S = Stack> = (usize, u64, Vec<(S, u64)>);

struct KeptPoll {
    start_unix_ns: i64,
    ns: u64,
    thread: (u64, u64, Option<Arc<str>>),
    finished: bool,
    facts: String,
    holders: Vec<Holder>,
    /// Empty if it was long only for lack of a CPU.
    shares: Vec<Share>,
}

#[derive(Default)]
pub struct Timeline {
    kept: Vec<KeptPoll>,
    all: u64,
}

#[derive(Serialize)]
struct ThreadJson {
    name: String,
    /// `None` if all the recordings are of one process.
    process: Option<String>,
}

#[derive(Serialize)]
struct FrameJson {
    name: String,
    place: Option<String>,
    kind: &'static str,
}

#[derive(Serialize)]
struct StackJson {
    frames: Vec<usize>,
    culprit: Option<usize>,
}

/// The start in milliseconds, the length, the thread, the facts, whether it ended, and each cause's rank, time and stacks.
#[derive(Serialize)]
struct PollRow(f64, u64, usize, usize, bool, Vec<Share<usize>>);

#[derive(Serialize)]
pub(super) struct Drawn {
    polls: Vec<PollRow>,
    /// How many there were before the cut.
    all_polls: u64,
    threads: Vec<ThreadJson>,
    /// By rank, each cause's harm for each nanosecond of its own time.
    harm_rates: Vec<f64>,
    facts: Vec<String>,
    frames: Vec<FrameJson>,
    stacks: Vec<StackJson>,
}

/// Numbers distinct things, and lists a value for each.
struct Numbering<K, V>(HashMap<K, usize>, Vec<V>);

impl<K: Eq + Hash, V> Numbering<K, V> {
    fn new() -> Numbering<K, V> {
        Numbering(HashMap::default(), Vec::new())
    }

    fn number(&mut self, key: K, value: impl FnOnce() -> V) -> usize {
        *self.0.entry(key).or_insert_with(|| {
            self.1.push(value());
            self.1.len() - 1
        })
    }
}

fn facts(poll: &Poll, verdict: Verdict) -> String {
    let activity = if verdict == Verdict::Starved { poll.shortage.to_string() } else { poll.activity.to_string() };
    let facts = [
        Some(words::of_parts(poll).unwrap_or(activity)),
        (poll.excused_ns > 0).then(|| format!("{} of it is excused", Nanos(poll.excused_ns))),
        poll.wait().filter(|_| verdict != Verdict::Starved).map(|wait| format!("waited {wait}")),
        poll.least_ns.map(|least| format!("the length is an estimate, and at least {}", Nanos(least))),
        poll.label.as_ref().map(|label| format!("labelled {label}")),
        poll.spawned_at.as_ref().map(|location| format!("spawned at {}", short_path(location))),
        (!poll.spans.is_empty()).then(|| format!("during {}", words::of_spans(&poll.spans))),
    ];
    facts.into_iter().flatten().map(|fact| fact.replace('\n', "\\n")).collect::<Vec<_>>().join("\n")
}

impl Timeline {
    pub fn add(&mut self, poll: &Poll, verdict: Verdict, parts: &[(usize, Part<'_>)]) {
        if !matches!(verdict, Verdict::AtFault | Verdict::Starved) {
            return;
        }
        let share = |(cause, part): &(usize, Part<'_>)| {
            let stacks = part.shares.iter().filter(|(sample, _)| !sample.stack.is_empty());
            let mut stacks =
                stacks.map(|&(sample, nanos)| (sample.stack.clone(), nanos)).collect::<Tally<_>>().ranked();
            stacks.truncate(MAX_STACKS);
            let whole = sum(stacks.iter().map(|&(_, nanos)| nanos));
            for (_, nanos) in stacks.iter_mut() {
                *nanos = scale(part.nanos, *nanos, whole);
            }
            (*cause, part.nanos, stacks)
        };
        self.kept.push(KeptPoll {
            start_unix_ns: poll.start_unix_ns,
            ns: poll.duration_ns,
            thread: (poll.run, poll.thread_id, poll.thread_name.clone()),
            finished: poll.finished,
            facts: facts(poll, verdict),
            holders: poll.holders.clone(),
            shares: parts.iter().map(share).collect(),
        });
        self.all += 1;
        if self.kept.len() >= 2 * MAX_POLLS {
            self.cut();
        }
    }

    fn cut(&mut self) {
        self.kept.sort_by_key(|poll| Reverse(poll.ns));
        self.kept.truncate(MAX_POLLS);
    }

    pub(super) fn draw(mut self, summary: &Summary, coverage: &Coverage, origin_unix_ns: i64, own: &[String]) -> Drawn {
        self.cut();
        self.kept.sort_by(|a, b| (&a.thread, a.start_unix_ns).cmp(&(&b.thread, b.start_unix_ns)));
        let ranks: HashMap<usize, usize> =
            summary.causes.iter().enumerate().map(|(rank, cause)| (cause.number, rank)).collect();
        let (mut threads, mut facts, mut frames, mut stacks) =
            (Numbering::new(), Numbering::new(), Numbering::new(), Numbering::new());
        let (mut places, mut polls) = (Places::new(own), Vec::new());
        for poll in self.kept {
            let mut frame = |frame: &Arc<Frame>| {
                let kind = match symbols::owner(frame, own) {
                    Owner::Runtime => "runtime",
                    Owner::Library | Owner::Unnamed => "library",
                    Owner::Own | Owner::Derived | Owner::Unfamiliar(_) => "own",
                };
                let (name, place) = (symbols::name(frame), frame.place().map(|place| short_path(&place).to_string()));
                frames.number((name.clone(), place.clone()), || FrameJson { name, place, kind })
            };
            let mut stack = |(stack, nanos): (Stack, u64)| {
                let json =
                    || StackJson { frames: stack.iter().map(&mut frame).collect(), culprit: places.index(&stack) };
                (stacks.number(stack.clone(), json), nanos)
            };
            let shares = poll
                .shares
                .into_iter()
                .map(|(cause, nanos, all)| (ranks[&cause], nanos, all.into_iter().map(&mut stack).collect()))
                .collect();
            let holders = poll
                .holders
                .iter()
                .enumerate()
                .map(|(rank, holder)| HolderPlace::of(holder, &mut places).describe(rank));
            let text = holders.fold(poll.facts, |facts, holder| facts + "\n" + &holder);
            let name = format!("{} {}", poll.thread.2.as_deref().unwrap_or("thread"), poll.thread.1);
            let (thread, start_ms) = (
                threads.number((poll.thread.0, poll.thread.1), || ThreadJson {
                    name,
                    process: coverage.process_name(poll.thread.0),
                }),
                poll.start_unix_ns.saturating_sub(origin_unix_ns) as f64 / 1e6,
            );
            polls.push(PollRow(start_ms, poll.ns, thread, facts.number(text.clone(), || text), poll.finished, shares));
        }
        let harm_rates =
            summary.causes.iter().map(|cause| cause.harm_ns() as f64 / cause.lengths.total.max(1) as f64).collect();
        Drawn {
            polls,
            harm_rates,
            all_polls: self.all,
            threads: threads.1,
            facts: facts.1,
            frames: frames.1,
            stacks: stacks.1,
        }
    }
}
