//! A [tower](https://docs.rs/tower) layer that wraps each request in [`catch_polls`](crate::FutureExt::catch_polls).
//!
//! ```
//! use pollcatch::tower::CatchPollsLayer;
//! # struct Request { route: String }
//!
//! let one_label = CatchPollsLayer::new("api");
//! let by_route = CatchPollsLayer::new(|request: &Request| pollcatch::intern_label(&request.route));
//! ```

use crate::hot_path::PollKind;
use crate::hot_path::polls::Wrapped;
use crate::labels::Label;
use crate::{CatchPolls, FutureExt};
use std::task::{Context, Poll};

/// Gives a request its label: a `&'static str`, or a function of the request.
pub trait RequestLabel<Request> {
    /// The label.
    fn label(&self, request: &Request) -> &'static str;
}

impl<Request> RequestLabel<Request> for &'static str {
    fn label(&self, _: &Request) -> &'static str {
        self
    }
}

impl<Request, F: Fn(&Request) -> &'static str> RequestLabel<Request> for F {
    fn label(&self, request: &Request) -> &'static str {
        self(request)
    }
}

/// The layer.
#[derive(Clone, Copy, Debug)]
pub struct CatchPollsLayer<L = &'static str>(L);

impl<L> CatchPollsLayer<L> {
    /// A layer that labels requests so.
    pub fn new(label: L) -> CatchPollsLayer<L> {
        CatchPollsLayer(label)
    }
}

impl<S, L: Clone> tower_layer::Layer<S> for CatchPollsLayer<L> {
    type Service = CatchPollsService<S, L>;

    fn layer(&self, inner: S) -> Self::Service {
        CatchPollsService { inner, label: self.0.clone() }
    }
}

/// The service that [`CatchPollsLayer`] makes.
#[derive(Clone, Debug)]
pub struct CatchPollsService<S, L = &'static str> {
    inner: S,
    label: L,
}

impl<Request, S: tower_service::Service<Request>, L: RequestLabel<Request>> tower_service::Service<Request>
    for CatchPollsService<S, L>
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = CatchPolls<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let label = self.label.label(&request);
        // A service can block before it returns its future, too.
        let _call = Wrapped::enter(PollKind::Wrapped, Label::new(label), None, crate::patch::current_id);
        self.inner.call(request).catch_polls(label)
    }
}
