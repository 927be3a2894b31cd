//! Tasks that meet the limits of real crates. The argument says which.

use axum::extract::Request;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

async fn tax_rate(pool: &sqlx::PgPool) {
    sqlx::query("SELECT 7").execute(pool).await.unwrap(); // takes again from sqlx
}

async fn checkout(pool: sqlx::PgPool) {
    let _transaction = pool.begin().await.unwrap();
    sleep(Duration::from_millis(500)).await;
    tax_rate(&pool).await;
}

async fn sqlx() {
    let options = sqlx::postgres::PgPoolOptions::new().max_connections(2);
    let pool = options.connect(&std::env::var("DATABASE_URL").unwrap()).await.unwrap();
    for _ in 0..10 {
        tokio::spawn(checkout(pool.clone()));
    }
}

async fn upload(mut body: h2::SendStream<bytes::Bytes>) {
    loop {
        body.reserve_capacity(1 << 14);
        let room = std::future::poll_fn(|context| body.poll_capacity(context)).await; // waits for the window
        let Some(Ok(room)) = room else { return };
        body.send_data(vec![0; room].into(), false).unwrap();
    }
}

/// The server keeps each request, and never reads its body.
async fn h2() {
    let (client, server) = tokio::io::duplex(1 << 20);
    tokio::spawn(async move {
        let (mut connection, mut requests) = (h2::server::handshake(server).await.unwrap(), Vec::new());
        while let Some(request) = connection.accept().await {
            requests.push(request);
        }
    });
    let (mut sender, connection) = h2::client::handshake(client).await.unwrap();
    tokio::spawn(connection);
    let (response, body) = sender.send_request(Request::post("http://shop/").body(()).unwrap(), false).unwrap();
    tokio::spawn(response);
    tokio::spawn(upload(body));
}

/// A healthy handler that has other work to await before it reads a large body.
async fn late_reader() {
    let handler = async |request: Request| {
        sleep(Duration::from_secs(10)).await;
        axum::body::to_bytes(request.into_body(), usize::MAX).await.unwrap().len().to_string()
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
    tokio::spawn(async move {
        client.write_all(b"POST / HTTP/1.1\r\nHost: shop\r\nContent-Length: 50000000\r\n\r\n").await.unwrap();
        client.write_all(&vec![0; 50_000_000]).await
    });
}

#[pollcatch::main]
async fn main() {
    match std::env::args().nth(1).unwrap().as_str() {
        "sqlx" => sqlx().await,
        "h2" => h2().await,
        _ => late_reader().await,
    }
    sleep(Duration::from_secs(4)).await;
}
