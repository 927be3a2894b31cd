//! The time for which a child has been woken and is not polled, because its task awaits something else.
//!
//! A child's polls are not seen. But its parent clones the task's waker whenever it is polled after a wake, just before it
//! polls the children that are ready.

use crate::clock::{self, Ticks};
use crate::hot_path::profile::{ProfileTable, Subject};
use crate::hot_path::records::{self, Mark, MarkCell, MarkState, Record, Spares};
use crate::hot_path::sites::Site;
use pollcatch_format::WaitEnd;

fn mark_of(record: &'static Record, parent: Site) -> Option<&'static MarkCell> {
    record.cells().find(|cell| cell.get().state == MarkState::Unpolled && cell.get().ends == parent.0)
}

/// Called as a task's poll begins, if a child's wake led to that poll.
#[inline(never)]
pub(super) fn begin(record: &'static Record, child: Site, woken_at: Ticks, spares: &Spares) {
    let is_parent = |mark: &Mark| mark.state.is_untagged() && mark.site.is_parent();
    let Some(parent) = record.cells().map(MarkCell::get).find(is_parent) else { return };
    let Some(cell) = mark_of(record, parent.site).or_else(|| Some(records::empty_mark(record, spares)?.cell)) else {
        return;
    };
    cell.since.set(woken_at);
    cell.set(Mark { state: MarkState::Unpolled, site: child, ends: parent.site.0, sequence: 0 });
}

/// Called when a parent clones the waker, in a poll that `woken_by` led to.
#[inline(never)]
pub(super) fn end(record: &'static Record, parent: Site, woken_by: Site, profile: &ProfileTable) {
    let Some(cell) = mark_of(record, parent) else { return };
    let child = cell.get().site;
    if woken_by != child && woken_by != Site::NONE {
        let subject = Subject::Waits { site: child, end: WaitEnd::Unpolled, other: woken_by };
        profile.add(subject, cell.since.get()..clock::now(), false);
    }
    cell.clear();
}
