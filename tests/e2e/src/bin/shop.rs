//! The shop under the attribute. With `LAYER` set, its requests are labelled.

use pollcatch::tower::CatchPollsLayer;

#[path = "../shop/mod.rs"]
mod shop;

#[pollcatch::main]
async fn main() {
    let mut routes = shop::routes();
    if std::env::var_os("LAYER").is_some() {
        routes = routes.layer(CatchPollsLayer::new(|request: &axum::extract::Request| {
            pollcatch::intern_label(request.uri().path())
        }));
    }
    shop::serve(routes).await;
}
