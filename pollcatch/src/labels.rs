//! Every label in use, so that a thread can publish its current one with a single store, and a recording can list them.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{OnceLock, PoisonError, RwLock};

pub(crate) const OTHER: &str = "(other)";
/// Twice as many as `intern_label` makes, so that a search is short.
pub(crate) const MAX_LABELS: usize = 8192;

/// By the text's address. An entry is written once, so a label that is already here costs only reads.
static TABLE: [OnceLock<&'static str>; MAX_LABELS] = [const { OnceLock::new() }; MAX_LABELS];
/// By number, whether a label is that of a root future, and so names no request.
static IS_ROOT: [AtomicBool; MAX_LABELS + 1] = [const { AtomicBool::new(false) }; MAX_LABELS + 1];
static OVERFLOWED: AtomicBool = AtomicBool::new(false);

/// A label's text, and the same in one word. The empty text is no label.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Label {
    pub(crate) text: &'static str,
    pub(crate) published: &'static &'static str,
}

impl Label {
    #[inline]
    pub(crate) fn new(text: &'static str) -> Label {
        let first = crate::hash::spread(text.as_ptr().addr() as u64) >> 51;
        let mut entries = (first as usize..).take(32).map(|index| TABLE[index % TABLE.len()].get_or_init(|| text));
        let published = if text.is_empty() { Some(&"") } else { entries.find(|entry| std::ptr::eq(**entry, text)) };
        if published.is_none() && !OVERFLOWED.load(Relaxed) {
            OVERFLOWED.store(true, Relaxed);
        }
        Label { text, published: published.unwrap_or(&OTHER) }
    }
}

/// A published label in 16 bits. 0 is none.
#[inline(always)]
pub(crate) fn number(published: &'static &'static str) -> u16 {
    let index = std::ptr::from_ref(published).addr().wrapping_sub(TABLE.as_ptr().addr()) / size_of_val(&TABLE[0]);
    if index < TABLE.len() { index as u16 + 1 } else { 0 }
}

pub(crate) fn by_number(number: u16) -> Option<&'static str> {
    TABLE.get(usize::from(number).checked_sub(1)?)?.get().copied()
}

pub(crate) fn set_root(number: u16) {
    IS_ROOT[usize::from(number)].store(true, Relaxed);
}

/// The label with this number, if it is a request's.
pub(crate) fn of_request(number: u16) -> Option<&'static str> {
    by_number(number).filter(|_| !IS_ROOT[usize::from(number)].load(Relaxed))
}

/// The labels used so far, and whether there were more.
pub(crate) fn all() -> (impl Iterator<Item = &'static str>, bool) {
    (TABLE.iter().filter_map(|entry| entry.get().copied()), OVERFLOWED.load(Relaxed))
}

/// Makes a label from text that is known only at run time, such as a route.
///
/// Each distinct text is kept for good. So that unbounded text cannot use up memory, one beyond the first 4,096, or
/// longer than 512 bytes, becomes `"(other)"`.
pub fn intern_label(text: &str) -> &'static str {
    static LABELS: RwLock<BTreeSet<&'static str>> = RwLock::new(BTreeSet::new());
    let find = |labels: &BTreeSet<&'static str>| {
        labels.get(text).copied().or((labels.len() >= 4096 || text.len() > 512).then_some(OTHER))
    };
    if let Some(label) = find(&LABELS.read().unwrap_or_else(PoisonError::into_inner)) {
        return label;
    }
    let mut labels = LABELS.write().unwrap_or_else(PoisonError::into_inner);
    find(&labels).unwrap_or_else(|| {
        let label: &'static str = String::from(text).leak();
        labels.insert(label);
        label
    })
}
