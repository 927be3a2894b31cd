//! Which census stands for a runtime that has shut down.
//!
//! The end of `main` wakes the tasks that it had left behind, and the runtime then drops the rest. A census that happens to
//! be taken meanwhile shows neither a leak nor a hang.

use crate::awaits::Census;
use crate::clock::{Rate, Ticks};
use std::time::Duration;

/// Tasks that go this soon before the `Catcher` stops went with the program. Ending thousands takes tens of milliseconds.
const ENDING: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct LastCensus {
    census: Census,
    /// When most of the parked tasks were seen to have gone, and the census before that.
    before_fall: Option<(Ticks, Census)>,
}

fn is_recent(at: Ticks, now: Ticks) -> bool {
    now - at < Rate::get().ticks(ENDING)
}

impl LastCensus {
    pub(super) fn at(&self) -> Ticks {
        self.census.at
    }

    /// One that the program has asked for was not taken during its end.
    pub(super) fn set(&mut self, census: Census, is_asked: bool) {
        let (now, has_fallen) = (census.at, census.parked() * 2 < self.census.parked());
        let before = std::mem::replace(&mut self.census, census);
        let earlier_fall = self.before_fall.take().filter(|&(at, _)| is_recent(at, now));
        self.before_fall = earlier_fall.or(has_fallen.then_some((now, before))).filter(|_| !is_asked);
    }

    pub(super) fn before_the_end(&self, now: Ticks) -> &Census {
        self.before_fall.as_ref().filter(|&&(at, _)| is_recent(at, now)).map_or(&self.census, |(_, before)| before)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::awaits::Group;

    /// Each census is its time in milliseconds, its parked tasks, and whether it was asked for.
    fn standing(all: &[(u64, u64, bool)], end: u64) -> u64 {
        let (mut last, at) = (LastCensus::default(), |ms| Rate::get().ticks(Duration::from_millis(ms)));
        for &(ms, count, is_asked) in all {
            last.set(Census { at: at(ms), tasks: count, groups: vec![Group { count, ..Group::default() }] }, is_asked);
        }
        last.before_the_end(at(end)).parked()
    }

    #[test]
    fn a_census_taken_while_the_program_ends_does_not_stand() {
        assert_eq!(standing(&[(2750, 5500, false), (3000, 282, false)], 3020), 5500);
        assert_eq!(standing(&[(900, 5500, false), (1000, 282, false), (1100, 0, false)], 1120), 5500);
    }

    #[test]
    fn tasks_that_went_earlier_or_before_a_sync_stay_gone() {
        assert_eq!(standing(&[(2750, 5500, false), (3000, 282, false)], 3500), 282);
        assert_eq!(standing(&[(2750, 5500, false), (3000, 282, false), (3010, 0, true)], 3020), 0);
        assert_eq!(standing(&[(2750, 5500, false), (3000, 5000, false)], 3020), 5000);
    }
}
