//! The settings of a `Catcher`.

use super::running::Catcher;
use crate::export::sink::Sink;
use crate::export::sink::files::OnFile;
use crate::export::sink::live::{Callback, OnError, WaitCallback};
use crate::export::{LongPoll, WaitFinding};
use asprof::{Config, Error, Rotation};
use pollcatch_analysis::text::DEFAULT_THRESHOLD;
use std::fmt;
use std::path::{Path, PathBuf};
#[cfg(feature = "upload")]
use std::sync::Arc;
use std::time::Duration;

/// The settings of a [`Catcher`].
#[must_use]
pub struct CatcherBuilder {
    pub(super) path: PathBuf,
    pub(super) threshold: Duration,
    pub(super) sampling: Option<Config>,
    pub(super) rotation: Option<Rotation>,
    pub(super) reports_per_second: u32,
    pub(super) direct_signal: Option<bool>,
    pub(super) lines: Option<bool>,
    pub(super) targets: Option<bool>,
    pub(super) on_long_poll: Option<Box<dyn Sink>>,
    pub(super) on_wait: Option<Box<dyn Sink>>,
    pub(super) on_error: Option<OnError>,
    pub(super) on_file: Option<OnFile>,
    #[cfg(feature = "upload")]
    pub(super) upload: Option<(Arc<dyn object_store::ObjectStore>, String)>,
    /// More sinks, which get every poll.
    pub(crate) sinks: Vec<Box<dyn Sink>>,
    /// Without it, awaits are watched but not recorded.
    pub(crate) takes_snapshots: bool,
}

impl fmt::Debug for CatcherBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CatcherBuilder")
            .field("path", &self.path)
            .field("threshold", &self.threshold)
            .finish_non_exhaustive()
    }
}

impl Catcher {
    /// Settings for a `Catcher` whose live file is at `path`.
    ///
    /// Rotation, and a start that finds an old file there, move it to `STEM.UTC-TIME.jfr` beside it. If another process
    /// is recording there, this one uses such a name from the start.
    pub fn builder(path: impl AsRef<Path>) -> CatcherBuilder {
        CatcherBuilder {
            path: path.as_ref().into(),
            threshold: DEFAULT_THRESHOLD,
            sampling: None,
            rotation: None,
            reports_per_second: 10,
            direct_signal: None,
            lines: None,
            targets: None,
            on_long_poll: None,
            on_wait: None,
            on_error: None,
            on_file: None,
            #[cfg(feature = "upload")]
            upload: None,
            sinks: Vec::new(),
            takes_snapshots: true,
        }
    }
}

impl CatcherBuilder {
    /// The length from which a poll is recorded: 100 µs to 24 h, and 10 ms by default.
    ///
    /// While the service is at work, the watchdog wakes about once in this time, so it costs more at a short one.
    pub fn threshold(mut self, threshold: Duration) -> CatcherBuilder {
        self.threshold = threshold;
        self
    }

    /// Calls back with each long poll and its stack, on a thread of the `Catcher`'s. That is within 100 ms of its end,
    /// once its frames have been met before.
    ///
    /// A stuck poll is reported after 1 s, then each time its length doubles, and when it ends. Excused polls are not
    /// reported. A callback that is slow or panics delays or loses only reports, unless panics abort.
    pub fn on_long_poll(mut self, callback: impl FnMut(&LongPoll) + Send + 'static) -> CatcherBuilder {
        self.on_long_poll = Some(Box::new(Callback(callback)));
        self
    }

    /// Calls back when tasks are found stuck, queueing, waiting for the blocking pool or leaking, on the same thread as
    /// [`on_long_poll`](Self::on_long_poll). Each finding is told of once, and again only after it has gone away.
    pub fn on_wait(mut self, callback: impl FnMut(&WaitFinding) + Send + 'static) -> CatcherBuilder {
        self.on_wait = Some(Box::new(WaitCallback(callback)));
        self
    }

    /// Calls back when writing starts to fail, as on a full disk, on the same thread as
    /// [`on_long_poll`](Self::on_long_poll). There is a warning too. The `Catcher` tries a new file every second.
    pub fn on_error(mut self, callback: impl FnMut(&Error) + Send + 'static) -> CatcherBuilder {
        self.on_error = Some(Box::new(callback));
        self
    }

    /// Calls back with each finished file, on a thread of its own: at each rotation, at the stop, and for an old file
    /// that the start moved aside. The disk budget leaves the file alone until the call returns.
    ///
    /// Up to 16 files wait for a slow callback. More are counted in [`Counters::files_dropped`](crate::Counters).
    pub fn on_file(mut self, callback: impl FnMut(&Path) + Send + 'static) -> CatcherBuilder {
        self.on_file = Some(Box::new(callback));
        self
    }

    /// Uploads each finished file to `PREFIX/HOST/PROCESS-RUN/NAME` in a store that you have built. Needs the feature
    /// `upload`.
    ///
    /// If the store is slow or down, files wait on the disk and are tried again, by the next process too. One that the disk budget deletes first
    /// is counted in [`Counters::files_dropped`](crate::Counters).
    #[cfg(feature = "upload")]
    pub fn upload(mut self, store: Arc<dyn object_store::ObjectStore>, prefix: &str) -> CatcherBuilder {
        self.upload = Some((store, prefix.into()));
        self
    }

    /// The most live reports a second, 10 by default, in bursts of up to three times as many. Stuck polls have as many
    /// again to themselves. The file, the counters and the metrics get every poll regardless.
    pub fn reports_per_second(mut self, limit: u32) -> CatcherBuilder {
        self.reports_per_second = limit;
        self
    }

    /// When the file rotates, and the disk budget. By default daily or at 32 MiB, within 256 MiB.
    pub fn rotation(mut self, rotation: Rotation) -> CatcherBuilder {
        self.rotation = Some(rotation);
        self
    }

    /// Records periodic samples, or anything else that a `Config` selects, in the same file.
    ///
    /// Its path, its chunk limits and its callback are not used, so `Config::in_memory()` is a fine start. Wall samples
    /// are taken by signals that can make a timed wait fail with `EINTR`.
    pub fn sampling(mut self, config: Config) -> CatcherBuilder {
        self.sampling = Some(config);
        self
    }

    /// Whether to take a stack with a direct signal where the harmless way is closed. Off by default, unless
    /// `POLLCATCH_SIGNAL=on`.
    ///
    /// Such a signal can make a sleep or a timed wait in a long poll fail with `EINTR`, and can cut a write short.
    pub fn direct_signal(mut self, on: bool) -> CatcherBuilder {
        self.direct_signal = Some(on);
        self
    }

    /// Whether to look up lines and inlined functions as the program runs. On by default, unless `POLLCATCH_LINES=off`.
    ///
    /// Off saves the memory that that takes. `pollcatch-decoder --debug` can still add them afterwards.
    pub fn lines(mut self, on: bool) -> CatcherBuilder {
        self.lines = Some(on);
        self
    }

    /// Whether to record the path or the peer that a poll waited on. On by default, unless `POLLCATCH_TARGETS=off`.
    pub fn wait_targets(mut self, on: bool) -> CatcherBuilder {
        self.targets = Some(on);
        self
    }
}
