//! Which `tracing` spans a thread is in. The thread publishes their ids, and the watchdog looks up the rest.

use crate::hot_path::Slot;
use pollcatch_format::Span;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// The open spans by id, each with its parent's, in shards so that threads seldom meet.
#[repr(align(128))]
pub(crate) struct Shard(pub(crate) Mutex<BTreeMap<u64, (Span, Option<u64>)>>);

static SHARDS: [Shard; 64] = [const { Shard(Mutex::new(BTreeMap::new())) }; 64];

/// The most bytes of names and values that a poll keeps. The outermost spans, which name the request, come first.
const MAX_LEN: usize = 768;

/// The most spans that are looked at, parents included.
const MAX_DEPTH: usize = 64;

pub(crate) fn shard(id: u64) -> &'static Shard {
    &SHARDS[(crate::hash::spread(id) >> 58) as usize]
}

/// The spans of the slot's thread, the outermost first. It waits for no lock.
pub(crate) fn of(slot: &Slot) -> Vec<Span> {
    let ids = slot.spans.iter().take(slot.span_depth.load(Acquire)).map(|id| id.load(Relaxed));
    let mut room = MAX_LEN;
    let fits = |span: &Span| {
        let len = span.fields.iter().fold(span.name.len() + 4, |len, (name, value)| len + name.len() + value.len() + 4);
        room.checked_sub(len).map(|left| room = left).is_some()
    };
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
    all.into_iter().map(|(_, span)| span).filter(fits).take(slot.spans.len()).collect()
}
