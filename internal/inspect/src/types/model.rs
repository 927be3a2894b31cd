//! A type, as far as it is needed to follow a future.

use pollcatch_tokio_abi::types::Role;
use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;

/// An entry of debug information: the number of its unit, and its offset in that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct EntryId {
    pub(super) unit: u32,
    pub(super) offset: u32,
}

/// A field, a variant or a generic argument. Its type is read at its first use.
#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) name: Rc<str>,
    pub(crate) offset: u64,
    pub(super) id: Option<EntryId>,
    pub(super) resolved: OnceCell<Option<Rc<Type>>>,
}

#[derive(Debug)]
pub(crate) struct Variant {
    /// `None` for the one that has every other value.
    pub(crate) discriminant: Option<u64>,
    pub(crate) member: Member,
    /// In an `async` body, this is the await.
    pub(crate) file: Option<Arc<str>>,
    pub(crate) line: u32,
}

#[derive(Debug)]
pub(crate) enum Shape {
    /// A number, a union, or anything else that is not looked into.
    Opaque,
    Pointer(Member),
    Struct(Vec<Member>),
    Enum {
        discriminant: Option<Member>,
        variants: Vec<Variant>,
    },
    Array {
        element: Member,
        len: u64,
    },
}

#[derive(Debug)]
pub(crate) struct Type {
    /// Its name with its generic arguments, and its whole path without them.
    pub(crate) name: String,
    pub(crate) path: String,
    pub(crate) size: u64,
    pub(crate) shape: Shape,
    pub(crate) arguments: Vec<Member>,
    pub(crate) role: Option<Role>,
    /// For an `async` body, the path of its function.
    pub(crate) async_function: Option<Arc<str>>,
    /// Whether a value of it can await or hold anything, once that has been worked out.
    pub(crate) matters: Cell<Option<bool>>,
}

impl Type {
    pub(crate) fn members(&self) -> &[Member] {
        if let Shape::Struct(members) = &self.shape { members } else { &[] }
    }

    pub(crate) fn member(&self, name: &str) -> Option<&Member> {
        self.members().iter().find(|member| *member.name == *name)
    }
}
