//! Any bytes, through each parser of payloads, side files, durations and symbols.
#![no_main]

use asprof_jfr::Frame;
use pollcatch_report::payload::{CoverageV1, FuturePollV1, FutureV1, PollV1, PollV2};
use pollcatch_report::{Poll, SideFile, symbols, text};
use std::sync::Arc;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    PollV1::decode(bytes).inspect(|poll| assert_eq!(poll.encode(), bytes));
    CoverageV1::decode(bytes).inspect(|coverage| assert_eq!(CoverageV1::decode(&coverage.encode()), Some(*coverage)));
    FutureV1::decode(bytes).inspect(|future| assert!(future.encode().len() <= 2048));
    FuturePollV1::decode(bytes).inspect(|poll| assert!(poll.encode().len() <= 2048));
    if let Some(record) = PollV2::decode(bytes) {
        assert!(record.encode().len() <= 2048);
        let poll = Poll::from_record(&record, record.run as i64);
        assert!(poll.end_unix_ns() >= poll.start_unix_ns && poll.blamed_ns() <= poll.duration_ns);
    }
    assert!(SideFile::parse(bytes).1.is_none_or(|offset| offset < bytes.len()));

    let typed = String::from_utf8_lossy(bytes);
    let _ = text::parse_duration(&typed);
    assert!(!text::printable(&typed).contains(text::is_active));
    let stack: Vec<Arc<Frame>> = typed
        .split('\n')
        .map(|line| line.split_once('\t').unwrap_or(("app", line)))
        .map(|(library, symbol)| Arc::new(Frame::new(library, symbol)))
        .collect();
    let place = symbols::culprit(&stack, &[]).map(|(place, _)| place);
    let _ = (
        symbols::folded(&stack, place),
        symbols::excuse(&stack),
        symbols::is_stripped(&stack),
        symbols::passes_through(&stack, stack[0].symbol()),
    );
});
