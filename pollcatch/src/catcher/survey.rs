//! Finds the threads that run a Tokio scheduler which nothing watches.

use super::namer::Namer;
use super::shared::Shared;
use crate::capture::{self, Reader, State};
use crate::{lock, os, slot, workers};
use pollcatch_report::symbols;
use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

/// The most stacks that one survey reads.
const MAX_LOOKS: usize = 64;
/// A runtime is often watched a moment after it starts.
const GRACE: Duration = Duration::from_millis(100);

/// What is known of a thread that is not watched.
struct Stranger {
    /// Its CPU time when its stack was last read. Until that changes, so does the answer.
    cpu: Option<Duration>,
    next_look: Instant,
    looks: u32,
    /// Its name and when it was first found to run a scheduler, if it was.
    runs_tasks: Option<(String, Instant)>,
}

pub(super) struct Survey {
    reader: Reader,
    strangers: HashMap<u32, Stranger>,
}

impl Survey {
    pub(super) fn new() -> Survey {
        Survey { reader: Reader::new(0), strangers: HashMap::new() }
    }

    /// `None` if it could not be read just now.
    fn runs_tasks(&mut self, thread: u32, namer: &mut Namer) -> Option<bool> {
        let State::Blocked(call) = self.reader.state(thread)? else { return None };
        // Without its stack, only its name can tell.
        let Some(call) = call else { return Some(os::thread_name(thread).starts_with("actix-rt")) };
        let frames = namer.outline(&self.reader.stack(thread, &call, None, false)?.0);
        Some(symbols::runs_scheduler(&frames) || (call.is_epoll() && symbols::is_stripped(&frames)))
    }

    /// The names of the threads that are not covered, and whether another survey should follow soon.
    pub(super) fn take(&mut self, shared: &Shared, namer: &mut Namer, is_last: bool) -> (BTreeSet<String>, bool) {
        let (now, mut covered) = (Instant::now(), BTreeSet::from_iter(lock(&shared.own_threads).iter().copied()));
        for runtime in workers::all().iter().filter(|runtime| runtime.progress.is_some()) {
            let seating = lock(&runtime.seating);
            covered.extend(seating.seats.iter().flatten().chain(&seating.standing).map(|seat| seat.thread));
        }
        // A worker with poll hooks, or that `block_in_place` has sent away. Its idle siblings have the same name.
        let (mut slots, mut hooked_names) = (Vec::new(), BTreeSet::new());
        slot::refresh(&mut slots);
        for slot in slots {
            let (counts, thread) = (slot.counts(), lock(&slot.owner).thread);
            if counts.tasks + counts.hooks > 0 || slot.runtime.load(std::sync::atomic::Ordering::Relaxed) != 0 {
                covered.insert(thread.id);
                hooked_names.extend((counts.hooks > 0).then(|| thread.name()));
            }
        }
        let threads: BTreeSet<u32> =
            capture::threads().into_iter().filter(|thread| !covered.contains(thread)).collect();
        self.strangers.retain(|thread, _| threads.contains(thread));

        let mut looks = 0;
        for thread in threads {
            let mut stranger = self.strangers.remove(&thread).unwrap_or(Stranger {
                cpu: None,
                next_look: now,
                looks: 0,
                runs_tasks: None,
            });
            let is_due = stranger.runs_tasks.is_none() && looks < MAX_LOOKS && (now >= stranger.next_look || is_last);
            if let Some(cpu) = is_due.then(|| capture::cpu_time(thread)).filter(|cpu| *cpu != stranger.cpu) {
                looks += 1;
                if let Some(runs_tasks) = self.runs_tasks(thread, namer) {
                    (stranger.cpu, stranger.looks) = (cpu, stranger.looks + 1);
                    stranger.next_look = now + GRACE * (1 << stranger.looks.min(9)) / 4;
                    stranger.runs_tasks = runs_tasks.then(|| (os::thread_name(thread), now));
                }
            }
            self.strangers.insert(thread, stranger);
        }
        let found = self.strangers.values().filter_map(|stranger| stranger.runs_tasks.as_ref());
        let (sure, fresh): (Vec<_>, Vec<_>) = found
            .filter(|(name, _)| !hooked_names.contains(name))
            .partition(|(_, since)| is_last || now - *since >= GRACE);
        (sure.into_iter().map(|(name, _)| name.clone()).collect(), !fresh.is_empty() || looks == MAX_LOOKS)
    }
}
