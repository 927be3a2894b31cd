//! Runs the scene that the first argument names, with no pollcatch in the program.

use tokio::main as entry;

mod scenes;

fn main() {
    scenes::run();
}
