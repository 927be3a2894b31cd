//! Gives a snapshot its functions and lines.

use super::reader::{Group, RawSnapshot};
use crate::clock::{self, Rate};
use crate::namer::Namer;
use crate::state::Run;
use crate::{labels, os};
use pollcatch_format::{Await, Joins, Parked, Snapshot};
use std::sync::Arc;

/// The parked tasks with their names, and nothing else of a snapshot.
pub(crate) fn named(raw: &RawSnapshot, run: &Run, namer: &mut Namer) -> Snapshot {
    let rate = Rate::get();
    let parked = raw.groups.iter().map(|group| named_group(group, rate, namer)).collect();
    Snapshot {
        run: run.id,
        unix_ns: os::unix_ns().saturating_sub_unsigned(rate.nanos(clock::now() - raw.at)),
        tasks: raw.tasks,
        sees_children: run.sees_children,
        sees_measured: run.sees_measured,
        has_profile: true,
        parked,
        ..Snapshot::default()
    }
}

/// The text of the request's label with this number.
pub(super) fn label(number: u16) -> Option<Arc<str>> {
    labels::of_request(number).map(Into::into)
}

fn named_group(group: &Group, rate: Rate, namer: &mut Namer) -> Parked {
    let mut awaits = Vec::new();
    for branch in &group.branches {
        let (stack, joins) = match group.function {
            Some(function) => (namer.function(function), Joins::Unseen),
            None if branch.is_queued => (namer.site(branch.site), Joins::QueuedJob),
            None => (namer.site(branch.site), branch.site.joins()),
        };
        awaits.push(Await {
            stack,
            joins,
            label: label(branch.site.label()),
            total_ns: rate.nanos(branch.total),
            is_certain: branch.is_certain,
            longest_ns: rate.nanos(branch.longest),
            overdue: branch.overdue,
            overdue_ns: rate.nanos(branch.overdue_time),
        });
    }
    Parked { count: group.count, woken: group.woken, active: group.active, awaits }
}
