//! Checks each variable that looks like a holder against its resource's own count.
//!
//! A variable that has been moved or dropped is still in its function's saved state, and nothing marks it. So a resource's
//! holders are certain only if they add up to what the resource says is out.

use crate::model::{Detail, Hold, TaskInfo};
use foldhash::{HashMap, HashSet};

#[derive(Clone, Copy, Default)]
struct Claims {
    /// By every variable that looks like a holder, and by those in functions where nothing has been moved on one path only.
    all: u64,
    unmoved: u64,
    /// The permits that have been given to futures in the queue.
    given: u64,
}

/// `None` if it is no holder, and otherwise whether it is certain.
fn judge(hold: &Hold, claims: Claims) -> Option<bool> {
    let Some(out) = hold.out.map(|out| out.saturating_sub(claims.given)) else { return Some(!hold.may_be_moved) };
    if out == 0 || (out == claims.unmoved && hold.may_be_moved) {
        return None;
    }
    Some(out == claims.all || out == claims.unmoved)
}

/// Drops the holds that are not real, and marks those that are certain.
pub(crate) fn check(tasks: &mut [TaskInfo]) {
    let (mut claims, mut seen) = (HashMap::<u64, Claims>::default(), HashSet::default());
    for task in &*tasks {
        // Every task that awaits a `Shared` future reaches the same guards.
        for hold in task.holds.iter().filter(|hold| seen.insert(hold.address)) {
            let claim = claims.entry(hold.resource).or_default();
            claim.all = claim.all.saturating_add(hold.amount);
            if !hold.may_be_moved {
                claim.unmoved = claim.unmoved.saturating_add(hold.amount);
            }
        }
    }
    for wait in tasks.iter().flat_map(|task| task.awaits.iter()) {
        if let (Detail::Permits { given, .. }, Some(claim)) = (wait.detail, claims.get_mut(&wait.resource)) {
            claim.given += u64::from(given);
        }
    }
    for task in tasks.iter_mut().filter(|task| !task.holds.is_empty()) {
        let judged = |hold: &Hold| {
            let mut claim = claims[&hold.resource];
            // A channel's permits are for its senders, and its receiver has none.
            claim.given = if hold.site.guard.is_some() { claim.given } else { 0 };
            Some(Hold { is_certain: judge(hold, claim)?, ..hold.clone() })
        };
        task.holds = task.holds.iter().filter_map(judged).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::HoldSite;
    use pollcatch_tokio_abi::types::Guard;

    /// Each task has a guard of one `Mutex`, which may have been moved. The result has each task's hold.
    fn checked(is_locked: bool, moved: &[bool]) -> Vec<Option<bool>> {
        let task = |(&may_be_moved, address): (&bool, u64)| {
            let site =
                HoldSite { kind: Guard::Mutex.kind(), what: "", variable: "guard".into(), guard: Some(Guard::Mutex) }
                    .into();
            let hold = Hold {
                site,
                resource: 1,
                is_certain: false,
                address,
                amount: 1,
                out: Some(is_locked.into()),
                may_be_moved,
            };
            TaskInfo { holds: [hold].into(), ..TaskInfo::default() }
        };
        let mut tasks: Vec<TaskInfo> = moved.iter().zip(1..).map(task).collect();
        check(&mut tasks);
        tasks.iter().map(|task| Some(task.holds.first()?.is_certain)).collect()
    }

    #[test]
    fn a_holder_is_certain_only_if_the_locks_count_agrees() {
        assert_eq!(checked(true, &[false]), [Some(true)]);
        assert_eq!(checked(false, &[false]), [None]);
        assert_eq!(checked(true, &[false, true]), [Some(true), None]);
        assert_eq!(checked(true, &[false, false]), [Some(false), Some(false)]);
    }
}
