//! Any bytes, through each parser of payloads, side files, durations and symbols.
#![no_main]

use pollcatch_analysis::findings::Observed;
use pollcatch_analysis::waits::Waits;
use pollcatch_analysis::{PollExt, frames, text};
use pollcatch_format::{
    AwaitsV2, CoverageV3, DumpV1, EndedPoll, FuturePollV1, FutureV1, JournalV2, Logged, Names, PollV1, PollV2, PollV4,
    ProcessV1, Seen, SnapshotDraft,
};
use pollcatch_read::SideFile;
use pollcatch_stacks::{Frame, Stack};
use std::sync::Arc;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    PollV1::decode(bytes).inspect(|poll| assert_eq!(poll.encode(), bytes));
    let _ = [CoverageV3::NAME, CoverageV3::NAME_V2, CoverageV3::NAME_V1].map(|name| CoverageV3::decode(name, bytes));
    let _ = (ProcessV1::decode(bytes), Seen::decode(bytes), DumpV1::decode(bytes));
    let _ = (JournalV2::decode(bytes), EndedPoll::decode_ring(bytes), Logged::decode_log(bytes));
    let _ = SnapshotDraft::decode(bytes);
    FutureV1::decode(bytes).inspect(|future| assert!(future.encode().len() <= 2048));
    FuturePollV1::decode(bytes).inspect(|poll| assert!(poll.encode().len() <= 2048));
    let mut names = Names::default();
    names.add(bytes);
    let (mut snapshots, mut waits) = (Vec::new(), Waits::default());
    for name in [AwaitsV2::NAME, AwaitsV2::NAME_V1] {
        AwaitsV2::decode(name, bytes, &mut names, &mut snapshots);
    }
    for snapshot in snapshots {
        waits.add(snapshot);
    }
    let _ = Observed::new(Default::default(), &waits, 1, 1);
    let current = PollV4::decode(PollV4::NAME, bytes).map(|record| {
        let mut poll = record.outline(bytes.len() as i64);
        record.fill(&mut poll, &mut names);
        poll
    });
    for poll in current.into_iter().chain(PollV2::decode(bytes).map(|record| record.to_poll(record.run as i64))) {
        assert!(poll.end_unix_ns() >= poll.start_unix_ns && poll.blame().own_ns <= poll.duration_ns);
    }
    assert!(SideFile::parse(bytes).1.is_none_or(|offset| offset < bytes.len()));

    let typed = String::from_utf8_lossy(bytes);
    let _ = text::parse_duration(&typed);
    assert!(!text::printable(&typed).contains(text::is_active));
    let stack: Stack = typed
        .split('\n')
        .map(|line| line.split_once('\t').unwrap_or(("app", line)))
        .map(|(library, symbol)| Arc::new(Frame::new(library, symbol)))
        .collect();
    let place = frames::culprit(&stack, &[]).map(|(place, _)| place);
    let _ = (
        frames::folded(&stack, place, &[]),
        frames::excuses(&stack),
        frames::is_stripped(&stack),
        frames::passes_through(&stack, &stack[0].symbol),
    );
});
