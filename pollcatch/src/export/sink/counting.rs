//! The sink that keeps the counters.

use super::Sink;
use crate::export::long_poll::LongPoll;
use crate::state::SharedCounters;
use pollcatch_analysis::Verdict;
use std::collections::HashSet;

pub(crate) struct Counting {
    counters: SharedCounters,
    /// By thread and start.
    stuck: HashSet<(u64, i64)>,
}

impl Counting {
    pub(crate) fn new(counters: SharedCounters) -> Counting {
        Counting { counters, stuck: HashSet::new() }
    }
}

impl Sink for Counting {
    fn poll(&mut self, long: &LongPoll) {
        let (poll, mut counters) = (&long.poll, self.counters.lock());
        let key = (poll.thread_id, poll.start_unix_ns);
        if !poll.finished && long.counts() {
            self.stuck.insert(key);
        } else {
            self.stuck.remove(&key);
        }
        counters.stuck = self.stuck.len() as u64;
        if poll.finished && long.counts() {
            counters.long_polls += 1;
            counters.long_poll_time += long.duration();
            counters.without_stack += u64::from(poll.samples.iter().all(|sample| sample.stack.is_empty()));
            counters.starved += u64::from(long.verdict == Verdict::Starved);
        }
        counters.excused += u64::from(poll.finished && poll.excused);
    }
}
