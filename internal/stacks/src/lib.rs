//! Stacks, and the functions and lines that ELF and DWARF give their addresses.
//!
//! This crate is a part of pollcatch, and has no stable API.

#![deny(unsafe_code)]
#![doc(hidden)]

mod stack;
pub mod symbols;

pub use stack::{Address, Frame, Function, Memo, Module, Stack};
