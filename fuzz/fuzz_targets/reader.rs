//! Any bytes, through the reader and everything that the decoder does with a chunk.
#![no_main]

#[path = "../../pollcatch-decoder/tests/cli/read_everything.rs"]
mod read_everything;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    read_everything::read_everything(bytes);
});
