//! Shared by the seeded test and the fuzzer.

use pollcatch_analysis::causes::rank;
use pollcatch_analysis::findings::words::{self, Setting};
use pollcatch_analysis::findings::{self, Observed};
use pollcatch_analysis::waits::Waits;
use pollcatch_read::{Analysis, FutureTable};

fn analyse(analysis: Analysis) {
    let (read, mut waits) = (analysis.finish(), Waits::default());
    for snapshot in read.snapshots {
        waits.add(snapshot);
    }
    let polls = rank(read.polls.iter().chain(&read.busy), &[]);
    assert!(polls.at_fault <= read.polls.len() as u64);
    let (threshold_ns, period_ns) = (read.coverage.threshold_ns.unwrap_or(0), read.coverage.recorded_ns);
    let observed = Observed::new(polls, &waits, threshold_ns, period_ns);
    let setting = Setting { own: &[], coverage: &read.coverage, long_poll_ns: observed.long_poll_ns(), period_ns };
    for finding in findings::rank(&observed, &read.coverage) {
        assert!(!finding.wording(&setting).headline.is_empty());
    }
    for total in &observed.awaits {
        assert!(!words::of_await(total, None).headline.is_empty());
    }
    assert!(waits.listing().to_string().contains("parked"));
}

/// Reads the bytes as every command would. Returns how many chunks were read.
pub fn read_everything(bytes: &[u8]) -> usize {
    let (mut reader, mut analysis, mut futures) =
        (asprof_jfr::Reader::new(bytes), Analysis::default(), FutureTable::default());
    let mut chunks = 0;
    for _ in 0..bytes.len() + 2 {
        match reader.next_chunk() {
            Ok(Some(chunk)) => {
                chunks += 1;
                let _ = (analysis.add_chunk(&chunk), futures.add_chunk(&chunk, |_, _, _| true));
                let _ = (chunk.settings(), chunk.event_counts(), chunk.allocations().count());
            }
            Ok(None) => {
                analyse(analysis);
                futures.finish(|_| {});
                return chunks;
            }
            Err(error) => assert!(error.offset() <= bytes.len() as u64),
        }
    }
    panic!("the reader made no progress");
}
