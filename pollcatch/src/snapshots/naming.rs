//! Gives a snapshot its functions and lines.

use super::reader::{Group, RawSnapshot, ended_by_site};
use crate::clock::{self, Rate};
use crate::hot_path::sites::Site;
use crate::namer::Namer;
use crate::state::Run;
use crate::{labels, os};
use pollcatch_format::{Await, Joins, Parked, Snapshot};
use std::collections::HashMap;
use std::sync::Arc;

/// The parked tasks with their names, and nothing else of a snapshot.
pub(crate) fn named(raw: &RawSnapshot, run: &Run, namer: &mut Namer) -> Snapshot {
    let (rate, ended) = (Rate::get(), ended_by_site());
    let parked = raw.groups.iter().map(|group| named_group(group, &ended, rate, namer)).collect();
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

fn named_group(group: &Group, ended: &HashMap<Site, u32>, rate: Rate, namer: &mut Namer) -> Parked {
    let mut awaits = Vec::new();
    for branch in &group.branches {
        let (stack, joins) = match group.function {
            Some(function) if group.is_unreachable => (namer.function(function), Joins::Unwakeable),
            Some(function) => (namer.function(function), Joins::Unseen),
            None if branch.is_queued => (namer.site(branch.site), Joins::QueuedJob),
            None => (namer.site(branch.site), branch.site.joins()),
        };
        awaits.push(Await {
            stack,
            joins,
            label: label(branch.site.label()),
            total_ns: rate.nanos(branch.total),
            ended_since: ended.get(&branch.site).map_or(0, |now| now.wrapping_sub(branch.ended_before)).into(),
            is_certain: branch.is_certain,
            longest_ns: rate.nanos(branch.longest),
            overdue: branch.overdue,
            overdue_ns: rate.nanos(branch.overdue_time),
        });
    }
    Parked { count: group.count, woken: group.woken, active: group.active, awaits }
}
