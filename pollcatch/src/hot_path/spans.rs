//! Which `tracing` spans a thread is in. The thread publishes their ids, and the watchdog looks up the rest.

use super::slot::Slot;
use pollcatch_format::Span;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// The open spans by id, each with its parent's, in shards so that threads seldom meet.
#[repr(align(128))]
pub(crate) struct Shard(pub(crate) Mutex<BTreeMap<u64, (Span, Option<u64>)>>);

static SHARDS: [Shard; 64] = [const { Shard(Mutex::new(BTreeMap::new())) }; 64];

/// The most bytes of names and values that a poll keeps. The outermost spans, which name the request, come first.
const MAX_LEN: usize = 768;
const MAX_SPANS: usize = 16;

/// The most spans that are looked at, parents included.
const MAX_DEPTH: usize = 64;

pub(crate) fn shard(id: u64) -> &'static Shard {
    &SHARDS[(crate::hash::spread(id) >> 58) as usize]
}

thread_local!(static LAST_CLOSED: Cell<Option<(u64, Span)>> = const { Cell::new(None) });

/// Keeps a span that has closed, if it may be the one that names a request which is about to end on this thread.
#[cfg(feature = "spans")]
pub(crate) fn closed(slot: &Slot, id: u64, span: Span) {
    if slot.spans.iter().skip(slot.span_depth.load(Relaxed)).any(|left| left.load(Relaxed) == id) {
        let _ = LAST_CLOSED.try_with(|last| last.set(Some((id, span))));
    }
}

/// Called before a request's poll. Afterwards, the place past the open spans has the last span that the poll entered.
#[inline]
pub(super) fn forget_inner(slot: &Slot) {
    if let Some(inner) = slot.spans.get(slot.span_depth.load(Relaxed)) {
        inner.store(0, Relaxed);
    }
}

/// The calling thread's spans, and then the outermost span inside the request that it has just polled.
///
/// Without a `SpanLayer` there are none, and this neither locks nor allocates.
pub(super) fn with_inner(slot: &Slot) -> Vec<Span> {
    let depth = slot.span_depth.load(Relaxed);
    let inner = slot.spans.get(depth).map_or(0, |inner| inner.load(Relaxed));
    if inner == 0 {
        return within_limits(look_up(slot, depth));
    }
    let mut spans = look_up(slot, depth + 1);
    let closed = LAST_CLOSED.try_with(Cell::take).ok().flatten();
    spans.extend(closed.filter(|&(id, _)| id == inner && spans.iter().all(|known| known.0 != id)));
    within_limits(spans)
}

/// The spans of the slot's thread, the outermost first. It waits for no lock.
pub(crate) fn of(slot: &Slot) -> Vec<Span> {
    within_limits(look_up(slot, slot.span_depth.load(Acquire)))
}

fn within_limits(spans: Vec<(u64, Span)>) -> Vec<Span> {
    let (mut kept, mut room) = (Vec::new(), MAX_LEN);
    for (_, span) in spans {
        let len = span.fields.iter().fold(span.name.len() + 4, |len, (name, value)| len + name.len() + value.len() + 4);
        if len <= room && kept.len() < MAX_SPANS {
            room -= len;
            kept.push(span);
        }
    }
    kept
}

/// The slot's first `depth` spans and their parents, each with its id.
fn look_up(slot: &Slot, depth: usize) -> Vec<(u64, Span)> {
    let ids = slot.spans.iter().take(depth).map(|id| id.load(Relaxed));
    // A task that is given a child span enters only that, and the request's id is in a parent.
    let mut all: Vec<(u64, Span)> = Vec::new();
    for id in ids {
        let (mut next, place) = (Some(id), all.len());
        while let Some(id) = next.take().filter(|&id| all.len() < MAX_DEPTH && all.iter().all(|known| known.0 != id)) {
            let Some((span, parent)) = shard(id).0.try_lock().ok().and_then(|spans| spans.get(&id).cloned()) else {
                break;
            };
            all.insert(place, (id, span));
            next = parent;
        }
    }
    all
}
