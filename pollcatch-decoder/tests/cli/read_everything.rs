//! Shared by the seeded test and the fuzzer.

use pollcatch_analysis::causes::rank;
use pollcatch_read::{Analysis, FutureTable};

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
                let polls = analysis.finish().polls;
                assert!(rank(&polls, &[]).at_fault <= polls.len() as u64);
                futures.finish(|_| {});
                return chunks;
            }
            Err(error) => assert!(error.offset() <= bytes.len() as u64),
        }
    }
    panic!("the reader made no progress");
}
