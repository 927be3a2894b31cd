//! An actix-web service that prints its address.

use actix_web::{App, HttpResponse, HttpServer, web};
use std::time::Duration;

async fn invoice() -> &'static str {
    std::thread::sleep(Duration::from_millis(100)); // blocks the handler
    "an invoice"
}

async fn export() -> HttpResponse {
    HttpResponse::Ok().streaming(futures_util::stream::once(async {
        std::thread::sleep(Duration::from_millis(100)); // blocks the body
        Ok::<_, std::io::Error>(web::Bytes::from("a row"))
    }))
}

#[pollcatch::main]
async fn main() -> std::io::Result<()> {
    let server = HttpServer::new(|| {
        App::new().route("/invoice", web::get().to(invoice)).route("/export", web::get().to(export))
    });
    let server = server.workers(2).bind("127.0.0.1:0")?;
    println!("{}", server.addrs()[0]);
    server.run().await
}
