//! Any bytes, as a core file.
#![no_main]

use pollcatch_inspect::{DumpSource, dump};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    if let Err(problem) = dump(&DumpSource::Core(file.path().into()), &[], &[]) {
        assert!(!problem.is_empty());
    }
});
