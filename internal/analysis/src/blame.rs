//! The one place that says whether a poll is at fault, for how long, and in which stacks.

use crate::frames;
use crate::tally::{Tally, scale, sum};
use pollcatch_format::{Poll, PollSample, STUCK_NS, Source, Wait, WaitKind};
use pollcatch_stacks::Stack;
use pollcatch_tokio_abi::names;

/// Why a poll was long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It was under the limit.
    Short,
    /// Without its time in `allow_blocking` and `block_in_place`, it would have been under the limit.
    Excused,
    /// The same, for its time in the allowed functions.
    Allowed,
    /// The same, for the time in which it lacked a CPU.
    Starved,
    AtFault,
}

/// How a poll's time divides.
#[derive(Clone, Debug)]
pub struct Blame<'a> {
    pub verdict: Verdict,
    /// The time of its own doing.
    pub own_ns: u64,
    pub excused_ns: u64,
    pub starved_ns: u64,
    /// The samples that `own_ns` lies in, each with its share. A share with no stack is left out unless it is most.
    pub shares: Vec<(&'a PollSample, u64)>,
    /// The same for `excused_ns`.
    pub excused_shares: Vec<(&'a PollSample, u64)>,
}

/// Spreads `total` over the samples by their weights.
fn spread(mut samples: Vec<&PollSample>, total: u64) -> Vec<(&PollSample, u64)> {
    let weight = |samples: &[&PollSample]| sum(samples.iter().map(|sample| sample.weight_ns.max(1)));
    let with_stack: Vec<&PollSample> = samples.iter().copied().filter(|sample| !sample.stack.is_empty()).collect();
    if weight(&with_stack) > weight(&samples) / 4 {
        samples = with_stack;
    }
    let whole = weight(&samples);
    samples.into_iter().map(|sample| (sample, scale(total, sample.weight_ns.max(1), whole))).collect()
}

/// Judges a poll against `limit_ns`. Time inside the functions and modules that `allow` names does not count.
pub fn blame<'a>(poll: &'a Poll, limit_ns: u64, allow: &[impl AsRef<str>]) -> Blame<'a> {
    let (length, (mut excused, mut allowed, mut own)) = (poll.duration_ns, (Vec::new(), Vec::new(), Vec::new()));
    let mut untimed = 0u64;
    for sample in &poll.samples {
        let [allow_blocking, in_place] = frames::excuses(&sample.stack);
        if sample.allowed || allow_blocking || (in_place && !poll.is_hung) {
            // With hooks, `allow_blocking` is timed exactly, so its samples add nothing.
            let is_timed = (sample.allowed || allow_blocking) && poll.source == Source::Catcher;
            untimed = untimed.saturating_add(if is_timed { 0 } else { sample.weight_ns });
            excused.push(sample);
        } else if allow.iter().any(|name| frames::passes_through(&sample.stack, name.as_ref())) {
            allowed.push(sample);
        } else {
            own.push(sample);
        }
    }
    let weight = |samples: &[&PollSample]| sum(samples.iter().map(|sample| sample.weight_ns));
    let excused_ns =
        poll.excused_ns.max(scale(length, untimed, sum([&excused, &allowed, &own].map(|part| weight(part)))));
    let rest = length.saturating_sub(excused_ns);
    let starved_ns = scale(poll.starved_ns.min(length), rest, length);
    let shares = spread([&allowed[..], &own].concat(), rest - starved_ns);
    let is_allowed = |sample: &PollSample| allowed.iter().any(|allowed| std::ptr::eq(*allowed, sample));
    let allowed_ns = sum(shares.iter().filter(|(sample, _)| is_allowed(sample)).map(|&(_, share)| share));
    let own_ns = (rest - starved_ns).saturating_sub(allowed_ns);

    // A sampled poll has no threshold, so it is excused if next to nothing of it is left.
    let excuse_limit = if poll.is_caught() { poll.threshold_ns.max(limit_ns) } else { limit_ns.max(length / 10) };
    let verdict = if length < limit_ns {
        Verdict::Short
    } else if poll.excused || (excused_ns > 0 && rest < excuse_limit) {
        Verdict::Excused
    } else if own_ns >= limit_ns {
        Verdict::AtFault
    } else if allowed_ns > starved_ns || own_ns.saturating_add(starved_ns) < limit_ns {
        Verdict::Allowed
    } else if own_ns >= limit_ns / 10 * 9 && starved_ns < own_ns / 2 {
        // A short wait for a core, as after any sleep, does not clear a poll that was long enough nearly by itself.

        Verdict::AtFault
    } else {
        Verdict::Starved
    };
    if verdict == Verdict::Excused && excused.is_empty() {
        // The hand-off was seen, but `block_in_place` was inlined.
        excused.append(&mut own);
    }
    let (shares, excused_shares) = (spread(own, own_ns), spread(excused, excused_ns));
    Blame { verdict, own_ns, excused_ns, starved_ns, shares, excused_shares }
}

impl Blame<'_> {
    /// The distinct stacks with their time, the largest first. For an excused poll, those of its excused time.
    pub fn stacks(&self) -> Vec<(Stack, u64)> {
        let shares = if self.verdict == Verdict::Excused { &self.excused_shares } else { &self.shares };
        let stacks = shares.iter().filter(|(sample, _)| !sample.stack.is_empty());
        stacks.map(|&(sample, nanos)| (sample.stack.clone(), nanos)).collect::<Tally<_>>().ranked()
    }
}

/// Why a poll waits for a lock that no other thread seems to hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unheld {
    /// It wants to read, behind a writer that waits for an earlier reader.
    ReadTwice,
    /// It is a task of a multi-thread runtime, and no other such task can keep a guard while it is parked.
    Itself,
    AcrossAwait,
}

impl Unheld {
    pub fn explain(self) -> &'static str {
        match self {
            Unheld::ReadTwice => {
                "no other thread seems to hold the lock, so this thread may hold it itself: it reads it again, behind a \
                 writer that waits for its first guard"
            }
            Unheld::Itself => {
                "no other thread seems to hold the lock, so this thread may hold it itself, or `main` may"
            }
            Unheld::AcrossAwait => {
                "no other thread seems to hold the lock, so this thread may hold it itself, or its guard may be held \
                 across an `await`"
            }
        }
    }
}

/// What can be worked out of one poll.
pub trait PollExt {
    /// The poll, judged by the threshold that it was recorded with.
    fn blame(&self) -> Blame<'_>;

    /// The stack to show for it.
    fn stack(&self) -> Option<Stack>;

    /// What it mostly waited on, if it mostly waited.
    fn wait(&self) -> Option<Wait>;

    /// Why it still waits for a lock, if no other thread seems to hold that lock.
    fn unheld(&self) -> Option<Unheld>;

    /// Fills in what only the names of its frames can say: the kind of each futex, and whether it is excused.
    fn settle(&mut self);

    /// Takes the excuse from a `block_in_place` that has not returned, and waits for a lock or a future.
    fn note_if_hung(&mut self);
}

impl PollExt for Poll {
    fn blame(&self) -> Blame<'_> {
        blame(self, self.threshold_ns.min(self.duration_ns), &[""; 0])
    }

    fn stack(&self) -> Option<Stack> {
        frames::stack_to_show(&self.blame().stacks(), |stack| frames::culprit(stack, &[]).map(|(index, _)| index))
    }

    fn wait(&self) -> Option<Wait> {
        self.samples.iter().map(|sample| (sample.wait.clone(), sample.weight_ns)).collect::<Tally<_>>().heaviest()?
    }

    fn unheld(&self) -> Option<Unheld> {
        let has_holder = self.holders.iter().any(|holder| !holder.is_waiting_writer);
        if self.finished || !self.sought_holders || has_holder || self.wait()?.kind != WaitKind::Lock {
            return None;
        }
        let has_guard_that_can_be_sent = self.stack()?.iter().any(|frame| frame.symbol.contains("dashmap::"));
        Some(if !self.holders.is_empty() {
            Unheld::ReadTwice
        } else if self.task_id.is_some() && self.workers > 1 && !has_guard_that_can_be_sent {
            Unheld::Itself
        } else {
            Unheld::AcrossAwait
        })
    }

    fn note_if_hung(&mut self) {
        if self.finished || self.duration_ns < STUCK_NS {
            return;
        }
        let Some(sample) = self.samples.iter().max_by_key(|sample| sample.weight_ns) else { return };
        // To block for good on a socket, a pipe or a channel is what such a call is for.
        let is_in_runtime = frames::inside_poll(&sample.stack).iter().any(|frame| names::parks_block_on(&frame.symbol));
        let waits_for_lock = sample.wait.is_some() && frames::futex_kind(&sample.stack) == Some(WaitKind::Lock);
        if frames::excuses(&sample.stack) == [false, true] && !sample.allowed && (is_in_runtime || waits_for_lock) {
            (self.is_hung, self.excused, self.excused_ns) = (true, false, 0);
        }
    }

    fn settle(&mut self) {
        for sample in &mut self.samples {
            if let Some(wait) = &mut sample.wait
                && wait.kind == WaitKind::Lock
            {
                wait.kind = frames::futex_kind(&sample.stack).unwrap_or(WaitKind::Lock);
            }
        }
        self.excused = self.blame().verdict == Verdict::Excused;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pollcatch_stacks::{Address, Frame};

    fn poll(starved_ns: u64, samples: &[(&str, u64)]) -> Poll {
        let sample = |&(symbol, weight_ns): &(&str, u64)| PollSample {
            stack: [symbol, "app::handle"].into_iter().map(|name| Frame::new("app", name).into()).collect(),
            weight_ns,
            ..PollSample::default()
        };
        let duration_ns = starved_ns + sum(samples.iter().map(|&(_, weight)| weight));
        let samples = samples.iter().map(sample).collect();
        Poll { source: Source::Watched, threshold_ns: 100, duration_ns, starved_ns, samples, ..Poll::default() }
    }

    fn judge(poll: &Poll, allow: &[&str]) -> (Verdict, u64) {
        let blame = blame(poll, 100, allow);
        (blame.verdict, blame.own_ns)
    }

    #[test]
    fn each_kind_of_time_is_taken_out_once() {
        assert_eq!(judge(&poll(0, &[("app::a", 99)]), &[]), (Verdict::Short, 99));
        assert_eq!(judge(&poll(0, &[("app::a", 2000), ("app::b", 70)]), &["a"]), (Verdict::Allowed, 70));
        assert_eq!(judge(&poll(0, &[("app::a", 2000), ("app::b", 120)]), &["a"]), (Verdict::AtFault, 120));
        assert_eq!(judge(&poll(900, &[("app::a", 30)]), &[]), (Verdict::Starved, 30));
        assert_eq!(judge(&poll(900, &[("app::a", 300)]), &[]), (Verdict::AtFault, 300));
        assert_eq!(judge(&poll(5, &[("app::a", 97)]), &[]), (Verdict::AtFault, 97));
        let in_place = "tokio::task::blocking::block_in_place";
        assert_eq!(judge(&poll(0, &[(in_place, 900), ("app::b", 50)]), &[]), (Verdict::Excused, 50));
        let partly = poll(0, &[(in_place, 900), ("app::b", 150)]);
        assert_eq!(judge(&partly, &[]), (Verdict::AtFault, 150));
        assert_eq!(&*partly.stack().unwrap()[0].symbol, "app::b");
    }

    #[test]
    fn a_poll_is_shown_by_its_heaviest_function_though_another_has_the_heaviest_stack() {
        let mut spread = poll(0, &[("app::stray", 60), ("app::hash", 50), ("app::hash", 55), ("app::hash", 50)]);
        for (offset, sample) in (0..).zip(&mut spread.samples) {
            let address = Some(Address { module: Default::default(), offset });
            sample.stack = [Frame { address, ..Frame::clone(&sample.stack[0]) }.into()].into_iter().collect();
        }
        assert_eq!(spread.stack(), Some(spread.samples[2].stack.clone()));
    }
}
