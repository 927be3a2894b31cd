//! Any bytes, as a core file.
#![no_main]

use pollcatch_inspect::{Source, dump};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    if let Err(problem) = dump(&Source::Core(file.path().into()), &[], &[]) {
        assert!(!problem.is_empty());
    }
});
