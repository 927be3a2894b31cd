//! An object's types, from its debug information. `index` reads all of that once, and `parse` reads one type when needed.

mod index;
mod model;
mod parse;
mod variables;

pub(crate) use model::{Member, Shape, Type, Variant};
pub(crate) use parse::Types;
