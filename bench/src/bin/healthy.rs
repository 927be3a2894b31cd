//! What a `Catcher` costs a service with no long polls: its threads' CPU time, and bytes on disk.

use anyhow::Result;
use benchmarks::ms;

const SECONDS: u64 = 40;
/// At 1 s, 2 s, 4 s and so on until they are an hour apart, and two more for the daily rotation.
const CHUNKS_A_DAY: u64 = 13 + 23 + 2;

fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("healthy.jfr");
    let catcher = pollcatch::Catcher::builder(&file).start()?;
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    pollcatch::instrument(builder.enable_time());
    let runtime = builder.build()?;
    for _ in 0..100 {
        runtime.spawn(async {
            loop {
                tokio::time::sleep(ms(1)).await;
            }
        });
    }
    std::thread::sleep(ms(SECONDS * 1000));
    for task in std::fs::read_dir("/proc/self/task")? {
        let task = task?.path();
        let (name, schedule) =
            (std::fs::read_to_string(task.join("comm"))?, std::fs::read_to_string(task.join("schedstat"))?);
        let nanos: f64 = schedule.split(' ').next().unwrap_or_default().parse()?;
        if name.starts_with("pollcatch") || name.starts_with("async-profiler") {
            println!("{:16} {:.2}% of a core", name.trim(), nanos / 1e7 / SECONDS as f64);
        }
    }
    let counters = catcher.counters();
    catcher.stop()?;

    let (mut reader, mut chunks) = (asprof_jfr::Reader::new(std::fs::File::open(&file)?), 0);
    while reader.next_chunk()?.is_some() {
        chunks += 1;
    }
    let bytes = file.metadata()?.len();
    println!(
        "{} polls, {} long; {bytes} bytes in {chunks} chunks, so {} bytes a day",
        counters.polls,
        counters.long_polls,
        bytes / chunks * CHUNKS_A_DAY
    );
    Ok(())
}
