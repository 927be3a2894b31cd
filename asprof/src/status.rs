//! The typed answers to `status` and `metrics`.

use crate::{Error, ErrorKind};
use std::collections::BTreeMap;
use std::time::Duration;

/// Whether the profiler is recording, whoever started it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Nothing is being recorded.
    Idle,
    /// A recording is running.
    #[non_exhaustive]
    Running {
        /// The time since its start or its last rotation, in whole seconds.
        uptime: Duration,
    },
}

impl Status {
    pub(crate) fn parse(text: &str) -> Result<Status, Error> {
        if let Some(rest) = text.strip_prefix("Profiling is running for ") {
            // It is negative if the wall clock has been set back.
            let seconds = rest.split(' ').next().and_then(|number| number.parse().ok()).unwrap_or(0);
            Ok(Status::Running { uptime: Duration::from_secs(seconds) })
        } else if text.starts_with("Profiler is not active") {
            Ok(Status::Idle)
        } else {
            Err(Error::new(ErrorKind::Library, format!("async-profiler gave an unknown status: {text:?}")))
        }
    }
}

/// The library's counters about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metrics(BTreeMap<String, u64>);

impl Metrics {
    pub(crate) fn parse(text: &str) -> Metrics {
        let entry =
            |line: &str| line.split_once(' ').and_then(|(name, value)| Some((name.into(), value.parse().ok()?)));
        Metrics(text.lines().filter_map(entry).collect())
    }

    /// The samples attempted since the last start.
    pub fn samples(&self) -> Option<u64> {
        self.get("samples_total")
    }

    /// The samples dropped because the library was busy.
    pub fn samples_skipped(&self) -> Option<u64> {
        self.get("samples_skipped_total")
    }

    /// A counter by upstream's name, such as `mem_calltracestorage_kb`.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.get(name).copied()
    }

    /// Every counter, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, &value)| (name.as_str(), value))
    }
}
