//! What `#[pollcatch::main]` and `#[pollcatch::test]` run.

mod deadline;
mod main;
mod root;
mod test;

pub use main::run_main;
pub use test::run_test;
