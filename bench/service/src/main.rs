//! Serves the shop on a loopback port, which it prints, until it gets SIGTERM.

use tokio::signal::unix::{SignalKind, signal};

#[pollcatch::main]
async fn main() -> std::io::Result<()> {
    let router = pollcatch::allow_blocking(shop::router)?;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let mut terminate = signal(SignalKind::terminate())?;
    println!("http://{}", listener.local_addr()?);
    axum::serve(listener, shop::labelled(router))
        .with_graceful_shutdown(async move { _ = terminate.recv().await })
        .await
}
