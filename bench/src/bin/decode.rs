//! `longpolls` beside `jfr summary`, on large recordings that the real library writes. Its argument is the decoder.

use anyhow::{Context, Result, ensure};
use benchmarks::{measure, ms, planted_sleep, race};
use std::path::Path;
use std::process::Command;

/// Records until the file has this size. Each short poll is sampled, so it is two events.
fn generate(path: &Path, bytes: u64) -> Result<()> {
    let profiler = asprof::Profiler::load()?;
    let config = asprof::Config::new(path).wall(ms(1000)).wall_signal(libc::SIGVTALRM).chunk_size(0);
    let recording = profiler.start(&config)?;
    // SAFETY: the recording has installed the signal's handler.
    let sample = || unsafe { libc::raise(libc::SIGVTALRM) };
    let mut flushed = 0;
    while path.metadata()?.len() < bytes {
        for poll in 0..20_000 {
            pollcatch::before_poll_hook();
            sample();
            if poll == 0 {
                planted_sleep(ms(6));
            }
            pollcatch::after_poll_hook();
        }
        if path.metadata()?.len() > flushed + 50_000_000 {
            recording.flush()?;
            flushed = path.metadata()?.len();
        }
    }
    Ok(recording.stop()?)
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let decoder = arguments.next().context("usage: decode PATH-OF-THE-DECODER")?;
    // In a process of its own, since a child's peak memory starts from its parent's.
    if let (Some(path), Some(bytes)) = (arguments.next(), arguments.next()) {
        let path = Path::new(&path);
        generate(path, bytes.parse()?)?;
        let (mut reader, mut events, mut starts) = (asprof_jfr::Reader::new(std::fs::File::open(path)?), 0, Vec::new());
        while let Some(chunk) = reader.next_chunk()? {
            events += chunk.event_counts()?.values().sum::<u64>();
            starts.push(chunk.offset());
        }
        starts.push(path.metadata()?.len());
        let largest = starts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        println!(
            "{} MB, {events} events, the largest chunk {} MB",
            path.metadata()?.len() / 1_000_000,
            largest / 1_000_000
        );
        return Ok(());
    }
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("large.jfr");
    for bytes in [15_500_000, 155_000_000] {
        ensure!(
            Command::new(std::env::current_exe()?).arg(&decoder).arg(&file).arg(bytes.to_string()).status()?.success()
        );
        let ours = || measure(Command::new(&decoder).arg("longpolls").arg(&file).arg("5ms"));
        let [seconds, summary] =
            race(7, [&mut || ours().0, &mut || measure(Command::new("jfr").arg("summary").arg(&file)).0]);
        println!(
            "  longpolls {seconds:.3} s in {:.0} MB; jfr summary {summary:.3} s; ratio {:.2}",
            ours().1,
            seconds / summary
        );
    }
    Ok(())
}
