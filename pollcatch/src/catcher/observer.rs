//! Estimates how a poll's time divides, from a few looks at its thread.

use crate::Activity;
use crate::os::Usage;

/// The stretches between looks, summed.
#[derive(Debug, Default)]
pub(super) struct Observer {
    last: Option<(u64, Usage)>,
    cpu_ns: u64,
    blocked_ns: u64,
    descheduled_ns: u64,
}

/// Scaled to the whole poll.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Estimate {
    pub(super) activity: Activity,
    pub(super) blocked_ns: u64,
    pub(super) cpu_ns: u64,
}

impl Observer {
    /// Adds a look, `at_ns` into the poll. It is `late` if the watchdog itself was held up, as when the whole process
    /// is stopped or throttled, which the kernel can count as a sleep.
    pub(super) fn look(&mut self, at_ns: u64, usage: Usage, late: bool) {
        let Some((earlier_ns, earlier)) = self.last.replace((at_ns, usage)) else { return };
        let span = at_ns.saturating_sub(earlier_ns);
        let cpu = usage.cpu_ns.saturating_sub(earlier.cpu_ns).min(span);
        let Some(was_asleep) = earlier.asleep else { return };
        let slept = was_asleep
            || usage.asleep == Some(true)
            || (!late && usage.sleeps > earlier.sleeps && earlier.sleeps.is_some());
        self.cpu_ns += cpu;
        *(if slept { &mut self.blocked_ns } else { &mut self.descheduled_ns }) += span - cpu;
    }

    pub(super) fn estimate(&self, duration_ns: u64, threshold_ns: u64) -> Estimate {
        let observed = self.cpu_ns + self.blocked_ns + self.descheduled_ns;
        if observed <= duration_ns / 10 {
            return Estimate::default();
        }
        let scale = |nanos: u64| (nanos as f64 * duration_ns as f64 / observed as f64) as u64;
        let (blocked_ns, cpu_ns) = (scale(self.blocked_ns), scale(self.cpu_ns));
        let activity = if self.descheduled_ns > observed / 2 && blocked_ns + cpu_ns < threshold_ns {
            Activity::Descheduled
        } else if blocked_ns > cpu_ns {
            Activity::Blocked
        } else {
            Activity::OnCpu
        };
        Estimate { activity, blocked_ns, cpu_ns }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look is the time, the CPU time, the sleeps and whether asleep. The threshold is 10.
    fn activity(looks: &[(u64, u64, u64, bool)], late: bool) -> Activity {
        let mut observer = Observer::default();
        for &(at_ns, cpu_ns, sleeps, asleep) in looks {
            observer.look(at_ns, Usage { cpu_ns, sleeps: Some(sleeps), asleep: Some(asleep) }, late);
        }
        observer.estimate(looks.last().unwrap().0, 10).activity
    }

    #[test]
    fn each_activity_is_told_apart() {
        assert_eq!(activity(&[(5, 0, 1, true), (30, 1, 2, false)], false), Activity::Blocked);
        assert_eq!(activity(&[(5, 5, 0, false), (30, 29, 0, false)], false), Activity::OnCpu);
        assert_eq!(activity(&[(5, 1, 0, false), (30, 2, 0, false)], false), Activity::Descheduled);
        // Mostly descheduled, but over the threshold on its own work.
        assert_eq!(activity(&[(5, 1, 0, false), (100, 30, 0, false)], false), Activity::OnCpu);
        // Stopped, with the watchdog.
        assert_eq!(activity(&[(5, 5, 0, false), (900, 6, 1, false)], true), Activity::Descheduled);
        assert_eq!(activity(&[(29, 0, 1, true), (30, 0, 1, false)], false), Activity::Unknown);
        assert_eq!(activity(&[(30, 0, 1, false)], false), Activity::Unknown);
    }
}
