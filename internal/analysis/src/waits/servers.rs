//! Which awaits are in a request, by the server that polls them.

use pollcatch_stacks::Frame;
use pollcatch_stacks::symbols::{self, Owner};
use std::sync::Arc;

/// A handler is polled from inside one of these. Several are listed for each server, because any can be inlined.
const SERVERS: [&str; 10] = [
    "hyper::proto::h1::dispatch::",
    "hyper::proto::h2::server::H2Stream",
    "hyper::server::conn::",
    "hyper_util::server::conn::",
    "hyper_util::service::",
    "axum::routing::",
    "axum::handler::",
    "tonic::server::",
    "actix_http::h1::dispatcher::",
    "actix_http::h2::dispatcher::",
];
/// Code that a server calls through one of these is its transport, or belongs to a client.
const TRANSPORTS: [&str; 8] = [
    "hyper::proto::h1::io::",
    "hyper::proto::h1::conn::",
    "hyper::client::",
    "hyper_util::rt::",
    "hyper_util::common::rewind",
    "h2::",
    "::poll_read",
    "::poll_write",
];

/// Whether these frames, from the program's innermost outwards, lead to a server's dispatch of a request.
pub(super) fn is_served(frames: &[Arc<Frame>], own: &[String]) -> bool {
    let mut is_served = false;
    for frame in frames {
        let path = symbols::function(&frame.symbol);
        let path = path.trim_start_matches(['<', '&']);
        let is_transport =
            |part: &&str| if part.starts_with("::") { path.ends_with(part) } else { path.starts_with(part) };
        if path.starts_with("hyper::client::") || (!is_served && TRANSPORTS.iter().any(is_transport)) {
            return false;
        }
        is_served |= symbols::owner(frame, own) != Owner::Own && SERVERS.iter().any(|server| path.starts_with(server));
    }
    is_served
}

#[cfg(test)]
mod tests {
    use super::*;

    fn served(symbols: &[&str]) -> bool {
        is_served(&symbols.iter().map(|symbol| Frame::new("app", symbol).into()).collect::<Vec<_>>(), &[])
    }

    #[test]
    fn a_handler_is_in_a_request_and_a_transport_or_a_clients_body_is_not() {
        let dispatch = "hyper::proto::h1::dispatch::Dispatcher<D,Bs,I,T>::poll_catch";
        assert!(served(&["app::price::{{closure}}", dispatch, "app::serve::{{closure}}"]));
        assert!(!served(&["app::accept::{{closure}}"]));
        assert!(!served(&["<app::Tls as tokio::io::async_read::AsyncRead>::poll_read", dispatch]));
        assert!(!served(&[
            "app::body::{{closure}}",
            dispatch,
            "<hyper::client::conn::http1::Connection<T,B> as Future>::poll"
        ]));
    }
}
