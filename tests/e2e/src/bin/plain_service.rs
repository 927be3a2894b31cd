//! Servers that use nothing of pollcatch's, for `pollcatch-decoder run`. The argument is `axum` or `actix`.
//!
//! `.ci/installed` runs it with an installed decoder.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

async fn export() -> &'static str {
    std::thread::sleep(std::time::Duration::from_millis(300));
    "exported"
}

fn ask_and_exit(address: SocketAddr) -> std::io::Result<()> {
    let (mut server, mut answer) = (TcpStream::connect(address)?, String::new());
    server.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    server.read_to_string(&mut answer)?;
    std::process::exit(i32::from(!answer.ends_with("exported")))
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    std::thread::spawn(move || ask_and_exit(address));
    if std::env::args().any(|argument| argument == "actix") {
        let app = || actix_web::App::new().route("/", actix_web::web::get().to(export));
        return actix_web::HttpServer::new(app).listen(listener)?.run().await;
    }
    listener.set_nonblocking(true)?;
    axum::serve(
        tokio::net::TcpListener::from_std(listener)?,
        axum::Router::new().route("/", axum::routing::get(export)),
    )
    .await
}
