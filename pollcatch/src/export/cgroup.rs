//! The CPU quota of this process's cgroup, and how long that has held the process back.

use std::collections::VecDeque;
use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The cgroup with the tightest quota, of the process's and those above it.
pub(crate) struct Quota {
    pub(crate) millicores: u64,
    stat: PathBuf,
    /// The time throttled, as read at recent moments.
    readings: VecDeque<(Instant, Duration)>,
}

/// From `cpu.max` of version 2, or from the quota and the period of version 1.
fn millicores(limit: &str) -> Option<u64> {
    let mut words = limit.split_whitespace().map(|word| word.parse::<u64>().ok());
    (words.next()?? * 1000).checked_div(words.next()??)
}

/// From `cpu.stat` of either version.
fn time_throttled(stat: &str) -> Option<Duration> {
    stat.lines().find_map(|line| match line.split_once(' ')? {
        ("throttled_usec", micros) => micros.parse().ok().map(Duration::from_micros),
        ("throttled_time", nanos) => nanos.parse().ok().map(Duration::from_nanos),
        _ => None,
    })
}

impl Quota {
    pub(crate) fn find() -> Option<Quota> {
        let groups = read_to_string("/proc/self/cgroup").ok()?;
        let folders = groups.lines().filter_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let is_cpu = controllers.is_empty() || controllers.split(',').any(|controller| controller == "cpu");
            is_cpu.then(|| Path::new("/sys/fs/cgroup").join(controllers).join(path.trim_start_matches('/')))
        });
        let quota = |folder: &Path| {
            let read = |name: &str| read_to_string(folder.join(name)).ok();
            let limit = read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?))?;
            Some((millicores(&limit)?, folder.join("cpu.stat")))
        };
        // In a container, the path may name folders that are not mounted. Then the mount's root is the cgroup.
        let (millicores, stat) = folders.filter_map(|folder| folder.ancestors().filter_map(quota).min()).min()?;
        let mut quota = Quota { millicores, stat, readings: VecDeque::new() };
        quota.refresh();
        Some(quota)
    }

    pub(crate) fn refresh(&mut self) {
        if self.readings.back().is_none_or(|(at, _)| at.elapsed() >= Duration::from_millis(10)) {
            let throttled = read_to_string(&self.stat).ok().and_then(|stat| time_throttled(&stat));
            self.readings.extend(throttled.map(|throttled| (Instant::now(), throttled)));
            self.readings.drain(..self.readings.len().saturating_sub(256));
        }
    }

    /// The time throttled since a moment at least this long ago.
    pub(crate) fn throttled_within(&mut self, age: Duration) -> Duration {
        self.refresh();
        let before = self.readings.iter().rev().find(|(at, _)| at.elapsed() >= age).or(self.readings.front());
        self.readings.back().zip(before).map_or(Duration::ZERO, |((_, now), (_, before))| now.saturating_sub(*before))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_of_the_files_are_read() {
        assert_eq!(
            ["50000 100000\n", "max 100000\n", "-1\n100000\n", "250000\n100000\n"].map(millicores),
            [Some(500), None, None, Some(2500)]
        );
        let v1 = "nr_periods 41\nnr_throttled 38\nthrottled_time 2900000000\nnr_bursts 0\n";
        let v2 = "usage_usec 9100\nnr_periods 41\nnr_throttled 38\nthrottled_usec 2900000\n";
        assert_eq!([v1, v2].map(time_throttled), [Some(Duration::from_millis(2900)); 2]);
    }
}
