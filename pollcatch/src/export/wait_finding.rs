//! A finding among the waits, as a live report shows it.

use pollcatch_analysis::findings::words;
use pollcatch_analysis::text::printable;
use pollcatch_analysis::waits::WaitEvidence;
use std::fmt;
use std::time::Duration;

/// Tasks that are stuck, that queue, that wait for the blocking pool, or that leak. It displays as the report does.
#[derive(Clone, Debug)]
pub struct WaitFinding(pub(crate) WaitEvidence);

impl WaitFinding {
    /// `stuck`, `queue`, `pool` or `leak`.
    pub fn finding(&self) -> &'static str {
        self.0.trouble.key()
    }

    /// What the tasks wait for, such as `lock`, `permit`, `room` or `blocking`.
    pub fn kind(&self) -> &'static str {
        self.0.at.kind.key()
    }

    /// The innermost function of the program's own.
    pub fn function(&self) -> &str {
        &self.0.at.place.function
    }

    /// The source file of [`function`](Self::function).
    pub fn file(&self) -> Option<&str> {
        self.0.at.place.file.as_deref()
    }

    /// The line in [`file`](Self::file).
    pub fn line(&self) -> Option<u32> {
        self.0.at.place.line
    }

    /// How many tasks are stuck or have leaked, or how many waits there have been.
    pub fn count(&self) -> u64 {
        self.0.count
    }

    /// The longest wait.
    pub fn longest(&self) -> Duration {
        Duration::from_nanos(self.0.max_ns)
    }

    /// The `id` that it has in `pollcatch-decoder report --json`.
    pub fn id(&self) -> String {
        self.0.id()
    }
}

impl fmt::Display for WaitFinding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wording = words::of_waits(&self.0);
        f.write_str(&printable(&wording.headline))?;
        for detail in &wording.details {
            write!(f, "\n    {}", printable(detail))?;
        }
        wording.advice.map_or(Ok(()), |advice| write!(f, "\n    fix: {advice}"))
    }
}
