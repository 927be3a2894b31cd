//! An axum service with request ids, route labels and `/metrics`. It prints its address, and logs to stderr.

use axum::extract::{MatchedPath, Path, Request};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::{Router, routing::get};
use metrics_exporter_prometheus::PrometheusBuilder;
use pollcatch::tower::CatchPollsLayer;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Instrument;
use tracing_subscriber::prelude::*;

async fn invoice() -> &'static str {
    std::thread::sleep(Duration::from_millis(15)); // blocks
    "an invoice"
}

async fn price(Path(millis): Path<u64>) {
    tokio::time::sleep(Duration::from_millis(millis)).instrument(tracing::info_span!("look_up")).await;
}

async fn with_request_id(request: Request, next: Next) -> Response {
    let request_id = request.headers().get("x-request-id").and_then(|id| id.to_str().ok());
    let span = tracing::info_span!("request", request_id, password = "never recorded");
    next.run(request).instrument(span).await
}

#[pollcatch::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    tracing_subscriber::registry().with(log).with(pollcatch::SpanLayer::new(["request_id"])).init();
    let exporter = PrometheusBuilder::new().set_buckets(&[0.02, 0.05, 0.1, 0.5, 1.0])?;
    let metrics = pollcatch::allow_blocking(|| exporter.install_recorder())?;

    let route = |request: &Request| {
        let nested = request.uri().path().split('/').nth(1).unwrap_or_default();
        pollcatch::intern_label(request.extensions().get().map_or(nested, MatchedPath::as_str))
    };
    let app = Router::new()
        .route("/invoice/{id}", get(invoice))
        .route("/price/{millis}", get(price))
        .nest_service("/archive", get(invoice))
        .route_layer(CatchPollsLayer::new(route))
        .route("/metrics", get(async move || metrics.render()))
        .layer(from_fn(with_request_id));

    let (listener, mut terminate) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await?, signal(SignalKind::terminate())?);
    println!("{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).with_graceful_shutdown(async move { _ = terminate.recv().await }).await?)
}
