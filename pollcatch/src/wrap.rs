//! Wrappers for futures, which work on any executor.

use crate::hot_path::PollKind;
use crate::hot_path::polls::Wrapped;
use crate::hot_path::requests::RequestTimer;
use crate::labels::{self, Label};
use crate::measure::{Measure, Profile};
use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll};

/// Adds pollcatch's wrappers to every future. None boxes it.
pub trait FutureExt: Future + Sized {
    /// Times this future's polls on any executor, and labels them.
    ///
    /// A labelled future is a *request*. Under a [`Catcher`](crate::Catcher), each is counted and timed, and the slowest
    /// are kept with the lines that they waited at.
    ///
    /// Inside a task's poll or another wrapped future's, only the outermost is recorded, with its whole length and the label of the innermost
    /// wrapped future that took most of it. For a label made at run time, see [`intern_label`](crate::intern_label).
    fn catch_polls(self, label: &'static str) -> CatchPolls<Self> {
        CatchPolls::new(self, PollKind::Wrapped, label, None)
    }

    /// Yields the output with [`Stats`](crate::measure::Stats) of where the time went. It needs no async-profiler.
    ///
    /// ```
    /// # async fn handle() {}
    /// # async fn example() {
    /// use pollcatch::FutureExt;
    ///
    /// let (response, stats) = handle().measure().await;
    /// println!("{:?} blocked, {:?} waiting for a worker", stats.blocked(), stats.scheduled());
    /// # }
    /// ```
    fn measure(self) -> Measure<Self> {
        Measure::new(self)
    }

    /// Keeps the output's type, and reports when the future ends, however it ends: to a callback, to `tracing`, and
    /// to the running recording, for `pollcatch-decoder futures`.
    fn profile(self, label: &'static str) -> Profile<Self> {
        Profile::new(self, label)
    }
}

impl<F: Future> FutureExt for F {}

pin_project_lite::pin_project! {
    /// The future of [`catch_polls`](FutureExt::catch_polls).
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct CatchPolls<F> {
        #[pin]
        future: F,
        kind: PollKind,
        label: Label,
        spawned_at: Option<&'static Location<'static>>,
        request: Option<RequestTimer>,
    }
}

impl<F> CatchPolls<F> {
    pub(crate) fn new(
        future: F,
        kind: PollKind,
        label: &'static str,
        spawned_at: Option<&'static Location<'static>>,
    ) -> CatchPolls<F> {
        let label = Label::new(label);
        let (number, mut request) = (labels::number(label.published), None);
        if kind == PollKind::Root {
            labels::set_root(number);
        } else if !label.text.is_empty() {
            request = Some(RequestTimer::new(number));
        }
        CatchPolls { future, kind, label, spawned_at, request }
    }
}

impl<F: Future> Future for CatchPolls<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let _poll = Wrapped::enter(*this.kind, *this.label, *this.spawned_at, crate::patch::current_id);
        match this.request {
            Some(request) => request.time(|| this.future.poll(context)),
            None => this.future.poll(context),
        }
    }
}
