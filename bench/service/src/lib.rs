//! An axum service with five mistakes. Nothing here is arranged to help the profiler, except the layer that labels
//! requests by route.

use axum::extract::{DefaultBodyLimit, MatchedPath, Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use pollcatch::tower::CatchPollsLayer;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tempfile::NamedTempFile;

struct Shop {
    catalog: NamedTempFile,
    sales: Mutex<Vec<u64>>,
    carrier: SocketAddr,
}

#[derive(serde::Deserialize)]
struct Product {
    name: String,
    tags: Vec<String>,
    price: f64,
}

type Reply = Result<String, StatusCode>;

fn failed<E>(_: E) -> StatusCode {
    StatusCode::INTERNAL_SERVER_ERROR
}

/// A synchronous file read.
async fn catalog(State(shop): State<Arc<Shop>>) -> Reply {
    Ok(std::fs::read(shop.catalog.path()).map_err(failed)?.len().to_string())
}

/// A password hash.
async fn login() -> Reply {
    let mut hash = [0; 32];
    argon2::Argon2::default().hash_password_into(b"correct horse", b"battery staple", &mut hash).map_err(failed)?;
    Ok(format!("{hash:02x?}"))
}

/// A `std` mutex that `rebuild_sales` holds over slow work.
async fn best_seller(State(shop): State<Arc<Shop>>) -> Reply {
    Ok(format!("{:?}", shop.sales.lock().map_err(failed)?.last()))
}

fn rebuild_sales(shop: &Shop) {
    while let Ok(mut sales) = shop.sales.lock() {
        std::thread::sleep(Duration::from_millis(80));
        sales.sort_unstable();
        drop(sales);
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A blocking client call.
async fn shipping_quote(State(shop): State<Arc<Shop>>) -> Reply {
    let client = ureq::Agent::new_with_config(
        ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(5))).build(),
    );
    client
        .get(format!("http://{}/quote", shop.carrier))
        .call()
        .map_err(failed)?
        .body_mut()
        .read_to_string()
        .map_err(failed)
}

/// A large JSON body, which the extractor parses before the handler runs.
async fn import(Json(products): Json<Vec<Product>>) -> String {
    products
        .iter()
        .filter(|product| product.price > 0.0)
        .map(|product| product.name.len() + product.tags.len())
        .sum::<usize>()
        .to_string()
}

/// Another service, on loopback, that takes 60 ms to answer.
fn start_carrier() -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            std::thread::spawn(move || {
                BufReader::new(&client)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .for_each(drop);
                std::thread::sleep(Duration::from_millis(60));
                client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\nConnection: close\r\n\r\n4.99")
            });
        }
    });
    Ok(address)
}

/// The routes. `/health` makes no mistake.
pub fn router() -> io::Result<Router> {
    let shop =
        Arc::new(Shop { catalog: NamedTempFile::new()?, sales: Mutex::new(vec![3, 1, 2]), carrier: start_carrier()? });
    std::fs::write(shop.catalog.path(), vec![b'x'; 40 << 20])?;
    let rebuilt = Arc::clone(&shop);
    std::thread::spawn(move || rebuild_sales(&rebuilt));
    Ok(Router::new()
        .route("/health", get(async || "ok"))
        .route("/catalog", get(catalog))
        .route("/login", get(login))
        .route("/best-seller", get(best_seller))
        .route("/shipping", get(shipping_quote))
        .route("/import", post(import).layer(DefaultBodyLimit::disable()))
        .with_state(shop))
}

/// Labels each request with its route.
pub fn labelled(router: Router) -> Router {
    let route = |request: &Request| pollcatch::intern_label(request.extensions().get().map_or("", MatchedPath::as_str));
    router.route_layer(CatchPollsLayer::new(route))
}
