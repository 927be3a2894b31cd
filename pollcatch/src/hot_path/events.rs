//! The waits and the delays that have ended, on their way from a polling thread to the watchdog.

use super::limits::reached;
use super::records::TaskKey;
use super::settings::SETTINGS;
use super::sites::Site;
use crate::clock::Ticks;
use crossbeam_queue::ArrayQueue;
use pollcatch_format::Limit;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// The tasks that a long poll has held up all run in the next few milliseconds, so this many may come at once.
const QUEUE_LEN: usize = 2048;
/// A queue is resident from the start, and most threads never see a burst. So each begins with one of this length.
const FIRST_QUEUE_LEN: usize = 256;
/// How many delays one event stands for, in each quarter of the queue.
const STRIDES: [u32; 4] = [1, 1, 16, 256];

/// A task's time from its wake to its poll.
#[derive(Clone, Debug)]
pub(crate) struct Delay {
    pub(crate) period: Range<Ticks>,
    /// The await that it was woken from.
    pub(crate) site: Site,
    pub(crate) runtime: u32,
    /// How many tasks it stands for.
    pub(crate) tasks: u32,
}

/// A wait that has ended, with who ended it. Of those that are idle, only a sample come this way.
#[derive(Clone, Debug, Default)]
pub(crate) struct EndedWait {
    pub(crate) period: Range<Ticks>,
    pub(crate) site: Site,
    pub(crate) is_for_pool: bool,
    /// False if the wait that ended may have been another of the same task's.
    pub(crate) is_certain: bool,
    /// The code that woke it, and the await that that task had come from.
    pub(crate) releaser: Site,
    pub(crate) held_over: Site,
    /// Whether that task spent most of the wait in one poll.
    pub(crate) was_running: bool,
    /// The task, if it was woken and not cancelled.
    pub(crate) taker: Option<TaskKey>,
}

#[derive(Clone, Debug)]
pub(crate) enum Event {
    Delay(Delay),
    Wait(EndedWait),
}

/// A queue that is made at its first use, and grows once.
#[derive(Default)]
pub(crate) struct EventQueue {
    first: OnceLock<ArrayQueue<Event>>,
    grown: OnceLock<ArrayQueue<Event>>,
    /// The delays that the next one will stand for too.
    skipped: AtomicU32,
}

/// For a thread that is in no poll, such as one of the blocking pool's. Those are too many to have a queue each.
pub(crate) static SHARED_EVENTS: EventQueue =
    EventQueue { first: OnceLock::new(), grown: OnceLock::new(), skipped: AtomicU32::new(0) };

impl EventQueue {
    /// Makes the queue, so that only the thread's first burst allocates.
    pub(crate) fn prepare(&self) -> &ArrayQueue<Event> {
        self.grown.get().unwrap_or_else(|| self.first.get_or_init(|| ArrayQueue::new(FIRST_QUEUE_LEN)))
    }

    #[cold]
    pub(super) fn push(&self, event: Event) {
        let queue = self.prepare();
        if let Err(event) = queue.push(event)
            && self.grown.get_or_init(|| ArrayQueue::new(QUEUE_LEN)).push(event).is_err()
        {
            reached(Limit::Events);
        } else if queue.len() == QUEUE_LEN / 4 {
            SETTINGS.wake();
        }
    }

    /// For an event that is only a sample, and must crowd out no other.
    pub(super) fn push_if_roomy(&self, event: Event) {
        if self.prepare().len() < FIRST_QUEUE_LEN / 2 {
            self.push(event);
        }
    }

    /// The fuller the queue, the more delays each event stands for. Those of a burst are much alike.
    #[cold]
    pub(super) fn push_delay(&self, delay: Delay) {
        let stride = STRIDES[self.prepare().len() * STRIDES.len() / (QUEUE_LEN + 1)];
        let tasks = self.skipped.load(Relaxed) + 1;
        if tasks < stride {
            self.skipped.store(tasks, Relaxed);
        } else {
            self.skipped.store(0, Relaxed);
            self.push(Event::Delay(Delay { tasks, ..delay }));
        }
    }

    pub(crate) fn drain(&self) -> impl Iterator<Item = Event> {
        let queues = [&self.first, &self.grown].into_iter().filter_map(OnceLock::get);
        queues.flat_map(|queue| std::iter::from_fn(|| queue.pop()).take(QUEUE_LEN))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_grows_only_for_a_burst_and_keeps_all_of_that_in_order() {
        let events = EventQueue::default();
        for (burst, grows) in [(FIRST_QUEUE_LEN, false), (FIRST_QUEUE_LEN, false), (QUEUE_LEN, true), (3, true)] {
            for number in 0..burst as u16 {
                events.push(Event::Wait(EndedWait { site: Site(number), ..EndedWait::default() }));
            }
            let is_next = |(place, event)| matches!(event, Event::Wait(wait) if usize::from(wait.site.0) == place);
            assert_eq!(events.drain().enumerate().map(is_next).collect::<Vec<_>>(), vec![true; burst]);
            assert_eq!(events.grown.get().is_some(), grows);
        }
    }
}
