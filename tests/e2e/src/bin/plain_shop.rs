//! The shop with nothing of pollcatch's, for `pollcatch-decoder run`.

#[path = "../shop/mod.rs"]
mod shop;

#[tokio::main]
async fn main() {
    shop::serve(shop::routes()).await;
}
