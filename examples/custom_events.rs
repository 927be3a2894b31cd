//! Puts a service's own request events in a profile, and reads them back. It needs no Tokio.

use asprof::{Config, Event, Payload, Profiler};
use std::error::Error;
use std::io::{self, Write};
use std::time::Duration;

struct Request {
    status: u16,
    path: &'static str,
}

impl Payload for Request {
    fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&self.status.to_le_bytes())?;
        out.write_all(self.path.as_bytes())
    }
}

const NAME: &str = "shop.RequestV1";
static REQUEST: Event<Request> = Event::new(NAME);

fn handle(path: &'static str) {
    let mut request = REQUEST.span(Request { status: 500, path });
    std::thread::sleep(Duration::from_millis(path.len() as u64));
    request.status = if path == "/missing" { 404 } else { 200 };
}

fn main() -> Result<(), Box<dyn Error>> {
    let recording = Profiler::load()?.start(&Config::new("requests.jfr"))?;
    for item in ["/", "/checkout", "/missing"] {
        handle(item);
    }
    recording.stop()?;

    let mut reader = asprof_jfr::Reader::new(std::fs::File::open("requests.jfr")?);
    while let Some(chunk) = reader.next_chunk()? {
        for event in chunk.user_events() {
            let event = event?;
            if let (NAME, Some(took), Some((status, path))) = (event.name, event.span, event.data.split_first_chunk()) {
                let (status, path, ended) =
                    (u16::from_le_bytes(*status), str::from_utf8(path)?, chunk.unix_ns(event.ticks));
                println!("{status} {path} took {took:.1?} on thread {}, ending at {ended} ns", event.thread_id);
            }
        }
    }
    Ok(())
}
