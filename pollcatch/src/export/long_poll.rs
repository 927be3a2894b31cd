//! A long poll, as a live report shows it.

use crate::clock::Ticks;
use pollcatch_analysis::causes::{CauseKey, Places};
use pollcatch_analysis::text::{Nanos, counted, printable};
use pollcatch_analysis::{Blame, PollExt, Tally, Verdict, frames};
use pollcatch_format::{Activity, Holder, Poll, Source, Wait};
use pollcatch_stacks::{Frame, Stack};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// A poll over the threshold. It displays as a headline and a short stack.
///
/// ```text
/// poll of 50.1 ms (blocked) on thread 4242 (tokio-rt-worker), labelled GET /item/{id}
///     shop::record_visit  src/visits.rs:27
///     from shop::item  src/main.rs:40
///     while in std::sync::Mutex::lock
///     waited for a lock
///     likely held by shop::rebuild_index  src/index.rs:58, on thread indexer
/// ```
#[derive(Clone, Debug)]
pub struct LongPoll {
    pub(crate) poll: Arc<Poll>,
    pub(crate) period: Range<Ticks>,
    pub(crate) verdict: Verdict,
    /// Its heaviest place, and there its heaviest stack with the culprit's index, and its longest wait.
    pub(crate) key: CauseKey,
    stack: Option<(Stack, Option<usize>)>,
    wait: Option<Wait>,
}

impl LongPoll {
    pub(super) fn new(poll: Poll, period: Range<Ticks>, places: &mut Places) -> LongPoll {
        let poll = Arc::new(poll);
        let unjudged = LongPoll {
            poll: Arc::clone(&poll),
            period,
            verdict: Verdict::Short,
            key: CauseKey::default(),
            stack: None,
            wait: None,
        };
        unjudged.judged(&poll.blame(), places)
    }

    /// The same poll, led by what this blame leaves of it.
    pub(crate) fn judged(&self, blame: &Blame<'_>, places: &mut Places) -> LongPoll {
        let part = places.split(&self.poll, &blame.shares, blame.own_ns, self.poll.threshold_ns).swap_remove(0);
        let stacks = part.shares.iter().filter(|(sample, _)| !sample.stack.is_empty());
        let stack = stacks.map(|&(sample, nanos)| (sample.stack.clone(), nanos)).collect::<Tally<_>>().heaviest();
        let waits = part.shares.iter().map(|&(sample, nanos)| (sample.wait.clone(), nanos)).collect::<Tally<_>>();
        let stack = stack.map(|stack| (stack.clone(), places.index(&stack)));
        LongPoll { verdict: blame.verdict, key: part.key, stack, wait: waits.heaviest().flatten(), ..self.clone() }
    }

    fn frame(&self) -> Option<&Frame> {
        self.stack.as_ref().and_then(|(stack, index)| Some(&*stack[(*index)?]))
    }

    /// Whether it is a poll that live reports, counters and metrics count.
    pub(crate) fn counts(&self) -> bool {
        self.poll.source != Source::Busy && !self.poll.excused
    }

    /// Its length, or its length so far if it is stuck.
    pub fn duration(&self) -> Duration {
        Duration::from_nanos(self.poll.duration_ns)
    }

    /// False if it was still running when it was reported.
    pub fn is_finished(&self) -> bool {
        self.poll.finished
    }

    /// When it began.
    pub fn started_at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.poll.start_unix_ns.try_into().unwrap_or(0))
    }

    /// The kernel's id for its thread.
    pub fn thread_id(&self) -> u64 {
        self.poll.thread_id
    }

    /// The kernel's name for its thread, which has at most 15 bytes.
    pub fn thread_name(&self) -> &str {
        self.poll.thread_name.as_deref().unwrap_or_default()
    }

    /// Tokio's id for the task, as `tokio::task::Id` displays it.
    pub fn task_id(&self) -> Option<u64> {
        self.poll.task_id
    }

    /// The label of the innermost wrapped future that took most of it.
    pub fn label(&self) -> Option<&str> {
        self.poll.label.as_deref()
    }

    /// Where the task was spawned, as `file:line:column`.
    pub fn spawned_at(&self) -> Option<&str> {
        self.poll.spawned_at.as_deref()
    }

    /// An estimate of what it mostly did.
    pub fn activity(&self) -> Activity {
        self.poll.activity
    }

    /// The stack in which it spent the most time, as `library.symbol` from the innermost frame out, with inlined
    /// functions. It is empty if none could be taken.
    pub fn stack(&self) -> Vec<String> {
        self.stack.iter().flat_map(|(stack, _)| stack.iter()).map(ToString::to_string).collect()
    }

    /// The `file:line` of each frame of [`stack`](Self::stack), where that is known.
    pub fn lines(&self) -> Vec<Option<String>> {
        self.stack.iter().flat_map(|(stack, _)| stack.iter()).map(|frame| frame.place()).collect()
    }

    /// The function to look at first: the innermost in [`stack`](Self::stack) that is the program's own.
    pub fn function(&self) -> Option<String> {
        self.key.culprit.as_ref().map(|culprit| culprit.function.clone())
    }

    /// The source file of [`function`](Self::function). It needs `debug = "limited"` in the build's profile.
    pub fn file(&self) -> Option<&str> {
        self.frame()?.file.as_deref()
    }

    /// The line in [`file`](Self::file) that made the call.
    pub fn line(&self) -> Option<u32> {
        self.frame().map(|frame| frame.line).filter(|&line| line > 0)
    }

    /// The `id` that its cause has in `pollcatch-decoder report --json`.
    pub fn cause_id(&self) -> String {
        self.key.id()
    }

    /// What it mostly waited on, if it mostly waited: a kind, such as `lock` or `file`, and any path or peer.
    pub fn waited_on(&self) -> Option<(&'static str, Option<&str>)> {
        self.wait.as_ref().map(|wait| (wait.kind.key(), wait.target.as_deref()))
    }

    /// Who held the lock that it waited for, the likeliest first. Each names a function, its line and its thread.
    pub fn holders(&self) -> Vec<String> {
        let describe = |holder: &Holder| {
            let frame = frames::culprit(&holder.stack, &[]).map(|(index, _)| frames::with_place(&holder.stack[index]));
            format!("{}, on thread {}", frame.as_deref().unwrap_or("unnamed code"), holder.thread_name)
        };
        self.poll.holders.iter().map(describe).collect()
    }

    /// The `tracing` spans that it was in, the outermost first, each as `name field=value ..`. It needs `SpanLayer`.
    pub fn spans(&self) -> Vec<String> {
        self.poll.spans.iter().map(ToString::to_string).collect()
    }

    /// The value of a field, such as `request_id`, in the innermost of its spans that has one.
    pub fn span_field(&self, name: &str) -> Option<&str> {
        let fields = self.poll.spans.iter().flat_map(|span| &span.fields);
        fields.filter(|(field, _)| **field == *name).map(|(_, value)| &**value).next_back()
    }

    /// How many tasks were ready to run during it, and waited a millisecond or more for a worker.
    pub fn delayed_tasks(&self) -> u64 {
        self.poll.victims.iter().map(|victim| victim.tasks).sum()
    }

    /// For how long no thread polled the runtime's sockets and timers during it, while the other workers slept.
    pub fn driver_unpolled(&self) -> Duration {
        Duration::from_nanos(self.poll.driver_unpolled_ns)
    }

    /// Its length, what it did, and on which thread.
    pub(crate) fn headline(&self) -> String {
        let (poll, thread) = (&self.poll, printable(self.thread_name()));
        let length = Nanos(poll.duration_ns);
        let length = if poll.finished { length.to_string() } else { format!("at least {length} so far") };
        format!("poll of {length} ({}) on thread {} ({thread})", self.activity(), self.thread_id())
    }
}

impl fmt::Display for LongPoll {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        for (what, text) in [("labelled", self.label()), ("spawned at", self.spawned_at())] {
            text.map_or(Ok(()), |text| write!(f, ", {what} {}", printable(text)))?;
        }
        let mut lines = match &self.stack {
            _ if self.verdict == Verdict::Starved => {
                vec![format!(
                    "no function is at fault: it spent {} {}",
                    Nanos(self.poll.starved_ns),
                    self.poll.shortage
                )]
            }
            Some((stack, index)) => frames::folded(stack, *index, &[]),
            None => vec!["no stack was had".into()],
        };
        lines.extend(self.wait.iter().map(|wait| format!("waited {wait}")));
        for (rank, (holder, text)) in self.poll.holders.iter().zip(self.holders()).enumerate() {
            lines.push(format!("{} {text}", Holder::introduction(holder.certain, holder.is_waiting_writer, rank)));
        }
        lines.extend(self.poll.unheld().map(|unheld| unheld.explain().into()));
        let longest = self.poll.victims.iter().map(|victim| victim.max_ns).max();
        lines.extend(
            longest
                .map(|nanos| format!("delayed {}, by up to {}", counted(self.delayed_tasks(), "task"), Nanos(nanos))),
        );
        lines.extend(pollcatch_analysis::text::explain_driver(self.poll.driver_unpolled_ns));
        lines.extend((!self.poll.spans.is_empty()).then(|| format!("during {}", self.spans().join(", in "))));
        for line in lines.iter() {
            write!(f, "\n    {}", printable(line))?;
        }
        Ok(())
    }
}
