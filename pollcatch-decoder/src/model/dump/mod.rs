//! All that `dump` says.

mod json;
mod words;

pub use json::DumpJson;
pub use words::DumpText;
