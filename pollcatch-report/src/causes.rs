//! Groups long polls by the function that they sat in.

use crate::symbols::{self, Culprit};
use crate::{Activity, Poll};
use asprof_jfr::Stack;
use foldhash::HashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A set of lengths, summed up. The percentiles are by nearest rank, so each is a length that occurred.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Percentiles {
    /// The sum.
    pub total: u64,
    /// The median.
    pub p50: u64,
    /// The 99th percentile.
    pub p99: u64,
    /// The largest.
    pub max: u64,
}

impl Percentiles {
    /// `None` if there are no values.
    pub fn of(mut values: Vec<u64>) -> Option<Percentiles> {
        values.sort_unstable();
        let max = *values.last()?;
        let rank = |percent: usize| values[(values.len() * percent).div_ceil(100) - 1];
        Some(Percentiles {
            total: values.iter().copied().fold(0, u64::saturating_add),
            p50: rank(50),
            p99: rank(99),
            max,
        })
    }
}

/// The long polls with one cause.
#[derive(Debug)]
pub struct Cause {
    /// `None` if the polls have no stack, or none with names.
    pub culprit: Option<Culprit>,
    /// Indexes of the polls, the longest first.
    pub polls: Vec<usize>,
    /// Of the polls' lengths, less any excused time.
    pub lengths: Percentiles,
    /// The time by what the polls did, the most first.
    pub activities: Vec<(Activity, u64)>,
    /// How many polls had each label, the most first.
    pub labels: Vec<(Arc<str>, u64)>,
    /// How many polls had each spawn location, the most first.
    pub spawned_at: Vec<(Arc<str>, u64)>,
    /// The culprit's sampled time by the function that it was calling, or `None` in its own code, the most first.
    pub calls: Vec<(Option<String>, u64)>,
    /// The stack with the most time, and the culprit's place in it.
    pub stack: Option<(Stack, Option<usize>)>,
}

/// A culprit, and the label or spawn location if that is needed to tell it apart.
type Group<'a> = (Option<&'a Culprit>, Option<&'a Arc<str>>);

/// Sums by key, and orders by the sums.
fn tally<K: Ord>(items: impl IntoIterator<Item = (K, u64)>) -> Vec<(K, u64)> {
    let mut sums: BTreeMap<K, u64> = BTreeMap::new();
    for (key, amount) in items {
        let sum = sums.entry(key).or_default();
        *sum = sum.saturating_add(amount);
    }
    let mut sums: Vec<(K, u64)> = sums.into_iter().collect();
    sums.sort_by_key(|&(_, sum)| Reverse(sum));
    sums
}

/// Groups the polls that are not excused, and ranks the groups by their time. `own` names more of the program's crates.
///
/// A poll counts wholly for the function that took most of it. If that is not one of the program's own, the poll's
/// label or spawn location tells groups apart.
pub fn rank(polls: &[Poll], own: &[String]) -> Vec<Cause> {
    // Distinct stacks are numbered, so that each is examined once.
    let mut numbers: HashMap<*const (), usize> = HashMap::default();
    let mut stacks: Vec<(&Stack, Option<(usize, Culprit)>)> = Vec::new();
    let timed_stacks: Vec<Vec<(usize, u64)>> = polls
        .iter()
        .map(|poll| {
            let number = |(stack, nanos)| {
                let stack: &Stack = stack;
                let number = *numbers.entry(Arc::as_ptr(stack).cast()).or_insert(stacks.len());
                if number == stacks.len() {
                    stacks.push((stack, symbols::culprit(stack, own)));
                }
                (number, nanos)
            };
            poll.stacks().into_iter().map(number).collect()
        })
        .collect();
    let culprit_of = |number: usize| stacks[number].1.as_ref().map(|(_, culprit)| culprit);

    let mut groups: BTreeMap<Group<'_>, Vec<usize>> = BTreeMap::new();
    for (index, poll) in polls.iter().enumerate().filter(|(_, poll)| !poll.excused) {
        let culprits =
            tally(timed_stacks[index].iter().filter_map(|&(number, nanos)| Some((culprit_of(number)?, nanos))));
        let culprit = culprits.first().map(|&(culprit, _)| culprit);
        let site =
            poll.label.as_ref().or(poll.spawned_at.as_ref()).filter(|_| culprit.is_none_or(|culprit| !culprit.is_own));
        groups.entry((culprit, site)).or_default().push(index);
    }

    let cause = |((culprit, _), mut indexes): (Group<'_>, Vec<usize>)| {
        indexes.sort_by_key(|&index| Reverse(polls[index].blamed_ns()));
        let members = || indexes.iter().map(|&index| &polls[index]);
        let its_stacks =
            indexes.iter().flat_map(|&index| &timed_stacks[index]).filter(|(number, _)| culprit_of(*number) == culprit);
        let its_stacks = tally(its_stacks.copied());
        let main_stack = its_stacks.first().map(|&(number, _)| &stacks[number]);
        let call = |&(number, nanos): &(usize, u64)| {
            let (stack, culprit) = &stacks[number];
            let called = culprit.as_ref()?.0.checked_sub(1);
            Some((called.map(|place| symbols::name(&stack[place])), nanos))
        };
        Cause {
            culprit: culprit.cloned(),
            lengths: Percentiles::of(members().map(Poll::blamed_ns).collect()).unwrap_or_default(),
            activities: tally(members().map(|poll| (poll.activity, poll.blamed_ns()))),
            labels: tally(members().filter_map(|poll| Some((poll.label.clone()?, 1)))),
            spawned_at: tally(members().filter_map(|poll| Some((poll.spawned_at.clone()?, 1)))),
            calls: tally(its_stacks.iter().filter_map(call)),
            stack: main_stack.map(|(stack, culprit)| (Arc::clone(stack), culprit.as_ref().map(|&(place, _)| place))),
            polls: indexes,
        }
    };
    let mut causes: Vec<Cause> = groups.into_iter().map(cause).collect();
    causes.sort_by_key(|cause| Reverse(cause.lengths.total));
    causes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PollSample;
    use asprof_jfr::Frame;

    fn poll(duration_ns: u64, samples: &[(i64, &str)]) -> Poll {
        let sample = |&(unix_ns, symbol): &(i64, &str)| PollSample {
            unix_ns,
            count: 1,
            state: None,
            stack: [Arc::new(Frame::new("app", symbol))].into(),
        };
        Poll { duration_ns, samples: samples.iter().map(sample).collect(), ..Poll::default() }
    }

    #[test]
    fn causes_rank_by_time_and_samples_weigh_by_time() {
        let polls = [
            poll(30, &[(5, "app::often")]),
            poll(20, &[(5, "app::often")]),
            poll(100, &[(5, "app::often"), (9, "app::often"), (15, "app::once")]),
            Poll { excused: true, ..poll(900, &[(5, "app::allowed")]) },
            poll(10, &[]),
        ];
        let summary = |cause: &Cause| {
            (cause.culprit.clone().map(|culprit| culprit.function), cause.polls.clone(), cause.lengths.total)
        };
        let ranked: Vec<_> = rank(&polls, &[]).iter().map(summary).collect();
        assert_eq!(
            ranked,
            [
                (Some("app::once".into()), vec![2], 100),
                (Some("app::often".into()), vec![0, 1], 50),
                (None, vec![4], 10)
            ]
        );
    }

    #[test]
    fn what_was_inlined_into_one_function_is_told_apart_by_its_calls() {
        let mut sleeps = poll(30, &[(5, "")]);
        sleeps.samples[0].stack =
            ["std::thread::sleep", "app::handle"].map(|name| Frame::new("app", name).into()).into();
        let causes = rank(&[sleeps, poll(50, &[(5, "app::handle")])], &[]);
        assert_eq!(causes[0].calls, [(None, 50), (Some("std::thread::sleep".into()), 30)]);
    }

    #[test]
    fn percentiles_are_by_nearest_rank() {
        assert_eq!(
            Percentiles::of((1..=200).rev().collect()),
            Some(Percentiles { total: 20_100, p50: 100, p99: 198, max: 200 })
        );
        assert_eq!(Percentiles::of(vec![]), None);
    }
}
