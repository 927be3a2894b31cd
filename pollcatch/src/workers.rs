//! Which threads run a runtime's workers, as far as their slots show it.

use crate::capture::{self, State, ThreadReader};
use crate::clock::{self, Ticks};
use crate::hot_path::{Facts, Job, Runtime, SETTINGS, Slot};
use crate::patch::is_worker_of;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

/// What the runtime's other workers were doing during a poll.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Others {
    /// When one took this thread's worker over, as happens in `block_in_place`.
    pub(crate) took_over: Option<Ticks>,
    /// Whether they all slept, and none was polling for sockets and timers. Only a sample can tell.
    pub(crate) is_driver_unpolled: bool,
}

/// Remembers what it has read of each slot's job, since that takes a system call.
#[derive(Default)]
pub(crate) struct Workers {
    /// By slot: a job, a scheduler, and whether the one is a worker's loop of the other.
    known: Vec<(Job, u64, bool)>,
    last_driver: u32,
    /// Whether the process has an I/O driver at all.
    has_driver: Option<bool>,
}

impl Workers {
    fn runs_loop(&mut self, index: usize, job: Job, scheduler: u64) -> bool {
        self.known.resize(self.known.len().max(index + 1), Default::default());
        let known = &mut self.known[index];
        if (known.0, known.1) != (job, scheduler) {
            *known = (job, scheduler, is_worker_of(job.key, scheduler));
        }
        known.2
    }

    /// By worker, the slot of the thread that runs it now. `job` is the loop of one of them.
    ///
    /// A worker that began before the `Catcher` is missing.
    fn loops(&mut self, slots: &[&'static Slot], job: Job, scheduler: u64) -> BTreeMap<u64, &'static Slot> {
        let mut alike: Vec<(Job, &'static Slot)> = slots.iter().map(|&slot| (slot.job(), slot)).collect();
        alike.retain(|&(other, slot)| other.size == job.size && self.runs_loop(slot.index, other, scheduler));
        alike.sort_by_key(|(job, _)| job.start);
        alike.into_iter().map(|(job, slot)| (job.key, slot)).collect()
    }

    /// Fills in the count of workers, if the thread could not ask its runtime.
    pub(crate) fn counted(&mut self, slots: &[&'static Slot], job: Job, runtime: Runtime) -> Runtime {
        match runtime {
            Runtime { workers: 0, scheduler: 1.., .. } => {
                Runtime { workers: self.loops(slots, job, runtime.scheduler).len() as u32, ..runtime }
            }
            _ => runtime,
        }
    }

    /// The workers of the runtimes that have polled a task, and still have a thread.
    pub(crate) fn count(&mut self, slots: &[&'static Slot]) -> u64 {
        let mut by_runtime = BTreeMap::new();
        for slot in slots.iter().filter(|slot| slot.runtime().number != 0) {
            let runtime = slot.runtime();
            by_runtime.entry(runtime.number).or_insert_with(|| self.counted(slots, slot.job(), runtime).workers);
        }
        by_runtime.into_values().map(u64::from).sum()
    }

    /// What became of the other workers, for a poll with these facts in this slot.
    pub(crate) fn others(&mut self, slots: &[&'static Slot], index: usize, facts: &Facts) -> Others {
        let Facts { job, runtime: Runtime { scheduler, .. }, .. } = *facts;
        if scheduler == 0 || !self.runs_loop(index, job, scheduler) {
            return Others::default();
        }
        // `block_in_place` hands the worker to a new job, whose closure holds the same pointer as this thread's.
        let later = slots.iter().map(|slot| slot.job()).filter(|other| other.key == job.key && other.start > job.start);
        Others { took_over: later.map(|other| other.start).min(), is_driver_unpolled: false }
    }

    /// Whether every other worker is asleep, and none of them in the I/O driver. Nothing can then wake the runtime.
    pub(crate) fn is_driver_unpolled(
        &mut self,
        slots: &[&'static Slot],
        index: usize,
        facts: &Facts,
        reader: &mut ThreadReader,
    ) -> bool {
        let Facts { job, runtime: Runtime { scheduler, workers, .. }, .. } = *facts;
        if scheduler == 0 || workers <= 1 {
            return false;
        }
        let loops = self.loops(slots, job, scheduler);
        // A worker that is in a long poll too does not poll the driver either, but is no sleeper.
        let (polling, idle): (Vec<&Slot>, Vec<&Slot>) =
            loops.values().partition(|slot| slot.start.get() != Ticks::ZERO);
        let is_long = |slot: &&Slot| {
            clock::now() - slot.start.get() >= SETTINGS.threshold.get() / 4 && slot.start.get() != Ticks::ZERO
        };
        if loops.len() != workers as usize
            || idle.is_empty()
            || !polling.iter().all(is_long)
            || !polling.iter().any(|slot| slot.index == index)
        {
            return false;
        }
        // The one that had the driver last time most likely still has.
        let mut threads: Vec<u32> = idle.iter().map(|slot| slot.thread_id.load(Relaxed)).collect();
        threads.sort_by_key(|&thread| thread != self.last_driver);
        let is_asleep = |state| matches!(state, Some(State::Blocked(Some(call))) if call.is_endless_wait());
        match threads.into_iter().find(|&thread| !is_asleep(reader.state(thread))) {
            Some(thread) => {
                self.last_driver = thread;
                false
            }
            None => *self.has_driver.get_or_insert_with(capture::has_epoll),
        }
    }
}
