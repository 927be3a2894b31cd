//! Sums up a large chunk's samples on a second thread, so that the join can pass over those that are in no poll.

use asprof_jfr::{Chunk, Error, Sample};
use std::ops::RangeInclusive;

/// A smaller chunk is not worth a thread.
const LEAST_CHUNK_SIZE: usize = 2 << 20;
const BATCH_LEN: usize = 512;

/// Consecutive samples of one thread.
pub(super) struct Batch<I> {
    /// How many samples come before it in the chunk.
    first: usize,
    pub(super) thread_id: u64,
    pub(super) unix_ns: RangeInclusive<i64>,
    /// The sum of its samples' counts.
    pub(super) count: u64,
    /// The samples that follow it.
    rest: I,
}

/// A chunk's samples, of which whole batches can be passed over.
pub(super) struct SampleBatch<I> {
    rest: I,
    position: usize,
    /// The next is last.
    batches: Vec<Batch<I>>,
}

impl<I: Iterator<Item = Result<Sample, Error>> + Clone + Send> SampleBatch<I> {
    /// Finds the batches among `samples` while this thread does `work`.
    pub(super) fn beside<T>(chunk: &Chunk<'_>, samples: I, work: impl FnOnce() -> T) -> (SampleBatch<I>, T) {
        std::thread::scope(|scope| {
            let copy = samples.clone();
            let start = || std::thread::Builder::new().spawn_scoped(scope, || batches(chunk, copy)).ok();
            let (helper, result) = ((chunk.size() >= LEAST_CHUNK_SIZE).then(start).flatten(), work());
            let batches = helper.and_then(|helper| helper.join().ok()).unwrap_or_default();
            (SampleBatch { rest: samples, position: 0, batches }, result)
        })
    }

    /// The next sample that is in no batch that `passes_over` takes.
    #[inline(always)]
    pub(super) fn next(&mut self, mut passes_over: impl FnMut(&Batch<I>) -> bool) -> Option<Result<Sample, Error>> {
        while let Some(batch) = self.batches.pop_if(|batch| batch.first == self.position) {
            if passes_over(&batch) {
                (self.rest, self.position) = (batch.rest, self.position + BATCH_LEN);
            }
        }
        self.position += 1;
        self.rest.next()
    }
}

fn batches<I: Iterator<Item = Result<Sample, Error>> + Clone>(chunk: &Chunk<'_>, mut samples: I) -> Vec<Batch<I>> {
    let (mut batches, mut position, mut first) = (Vec::new(), 0, 0);
    let (mut thread_id, mut earliest, mut latest, mut count) = (0, 0, 0, 0);
    while let Some(sample) = samples.next() {
        position += 1;
        let Ok(sample) = sample else {
            first = position;
            continue;
        };
        let unix_ns = chunk.unix_ns(sample.ticks);
        if first + 1 == position || sample.thread_id != thread_id {
            (first, thread_id, earliest, latest, count) = (position - 1, sample.thread_id, unix_ns, unix_ns, 0);
        }
        (earliest, latest, count) = (earliest.min(unix_ns), latest.max(unix_ns), count + u64::from(sample.count));
        if position - first == BATCH_LEN {
            batches.push(Batch { first, thread_id, unix_ns: earliest..=latest, count, rest: samples.clone() });
            first = position;
        }
    }
    batches.reverse();
    batches
}
