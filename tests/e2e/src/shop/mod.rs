//! A shop with a database and a downstream service. The environment gives their addresses, and says what is slow.

use axum::extract::State;
use axum::routing::get;
use deadpool_postgres::{Manager, Pool};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};

/// Whether this is the one call in twenty that is slow, if `SLOW` names this part.
fn is_slow(part: &str, calls: &AtomicU32) -> bool {
    calls.fetch_add(1, Relaxed) % 20 == 19 && std::env::var("SLOW").is_ok_and(|slow| slow == part)
}

async fn price(pool: &Pool) -> i32 {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let usual =
        if std::env::var("SLOW").is_ok_and(|slow| slow == "table") { "SELECT price FROM prices" } else { "SELECT 7" };
    let query = if is_slow("query", &CALLS) { "SELECT 7 FROM pg_sleep(0.4)" } else { usual };
    let client = pool.get().await.unwrap();
    client.query_one(query, &[]).await.unwrap().get(0) // queries
}

async fn stock() -> u8 {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let mut warehouse = TcpStream::connect(std::env::var("DOWNSTREAM").unwrap()).await.unwrap();
    warehouse.write_u8(is_slow("downstream", &CALLS).into()).await.unwrap();
    warehouse.read_u8().await.unwrap() // asks downstream
}

async fn quote(State(pool): State<Pool>) -> String {
    format!("{} for each of {}", price(&pool).await, stock().await)
}

async fn cart(State(pool): State<Pool>) -> String {
    let mut total = 0;
    for _item in 0..1000 {
        total += price(&pool).await; // loops
    }
    total.to_string()
}

pub fn routes() -> axum::Router {
    let database = Manager::new(std::env::var("DATABASE").unwrap().parse().unwrap(), tokio_postgres::NoTls);
    let pool = Pool::builder(database).max_size(8).build().unwrap();
    axum::Router::new().route("/quote", get(quote)).route("/cart", get(cart)).with_state(pool)
}

/// Serves with the server that `SERVER` names, until it is terminated. It prints its address.
pub async fn serve(routes: axum::Router) {
    let (listener, mut terminate) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), signal(SignalKind::terminate()).unwrap());
    println!("{}", listener.local_addr().unwrap());
    let end = async move { _ = terminate.recv().await };
    match std::env::var("SERVER").unwrap().as_str() {
        "tonic" => {
            let server = tonic::transport::Server::builder().add_routes(routes.into());
            server
                .serve_with_incoming_shutdown(tonic::transport::server::TcpIncoming::from(listener), end)
                .await
                .unwrap();
        }
        "actix" => {
            let app =
                || actix_web::App::new().route("/quote", actix_web::web::get().to(async || stock().await.to_string()));
            actix_web::HttpServer::new(app)
                .workers(1)
                .listen(listener.into_std().unwrap())
                .unwrap()
                .run()
                .await
                .unwrap();
        }
        _ => axum::serve(listener, routes).with_graceful_shutdown(end).await.unwrap(),
    }
}
