//! One file for each output format. Each shows the model, and decides nothing.

pub mod destination;
pub mod page;
pub mod perfetto;
pub mod pprof;
pub mod terminal;
