//! The program, with no pollcatch in it.

use tokio::main as entry;

mod program;

fn main() {
    program::run();
}
