//! A typed place in memory. Every step can fail, since the memory may be torn or may be garbage.

use crate::inspected::Memory;
use crate::types::{Member, Shape, Type, Types, Variant};
use std::rc::Rc;

/// How deep wrappers such as `UnsafeCell` and `CachePadded` are looked into.
const MAX_WRAPPERS: usize = 12;

#[derive(Clone)]
pub(crate) struct Value<'a> {
    pub(crate) memory: &'a Memory,
    pub(crate) types: &'a Types,
    pub(crate) address: u64,
    pub(crate) of: Rc<Type>,
}

impl<'a> Value<'a> {
    pub(crate) fn at(&self, address: u64, of: &Rc<Type>) -> Value<'a> {
        Value { memory: self.memory, types: self.types, address, of: Rc::clone(of) }
    }

    pub(crate) fn member(&self, member: &Member) -> Option<Value<'a>> {
        Some(self.at(self.address.checked_add(member.offset)?, self.types.of(member)?))
    }

    pub(crate) fn field(&self, name: &str) -> Option<Value<'a>> {
        self.member(self.of.member(name)?)
    }

    /// The variant that an enum has now, and its fields.
    pub(crate) fn variant(&self) -> Option<(&Variant, Value<'a>)> {
        let Shape::Enum { discriminant, variants } = &self.of.shape else { return None };
        let mut found = variants.first();
        if let Some(discriminant) = discriminant {
            let tag = self.member(discriminant)?;
            let (number, mask) = (tag.number()?, u64::MAX >> (64 - 8 * tag.of.size.clamp(1, 8)));
            let exact =
                variants.iter().find(|variant| variant.discriminant.is_some_and(|value| value & mask == number));
            found = exact.or(variants.iter().find(|variant| variant.discriminant.is_none()));
        }
        Some((found?, self.member(&found?.member)?))
    }

    /// What is directly inside it: a struct's fields, or those of an enum's variant.
    fn parts(&self) -> Vec<Value<'a>> {
        let fields = self.variant().map_or_else(|| self.clone(), |(_, fields)| fields);
        fields.of.members().iter().filter_map(|member| fields.member(member)).filter(|part| part.of.size > 0).collect()
    }

    fn find_within(&self, depth: usize, is_it: &impl Fn(&Value<'a>) -> bool) -> Option<Value<'a>> {
        if is_it(self) {
            return Some(self.clone());
        }
        let depth = depth.checked_sub(1)?;
        self.parts().iter().find_map(|part| part.find_within(depth, is_it))
    }

    /// The first value inside it, or itself, that passes the test. No pointer is followed.
    pub(crate) fn find(&self, is_it: impl Fn(&Value<'a>) -> bool) -> Option<Value<'a>> {
        self.find_within(MAX_WRAPPERS, &is_it)
    }

    /// The first field with this name, at any depth.
    pub(crate) fn find_field(&self, name: &str) -> Option<Value<'a>> {
        self.find(|value| value.of.member(name).is_some())?.field(name)
    }

    /// A number, or a wrapper of one.
    pub(crate) fn number(&self) -> Option<u64> {
        self.memory.number(self.address, self.of.size)
    }

    /// What the first pointer inside it leads to. For an `Arc`, that is the shared value.
    pub(crate) fn pointee(&self) -> Option<Value<'a>> {
        let pointer = self.find(|value| matches!(value.of.shape, Shape::Pointer(_)))?;
        let Shape::Pointer(target) = &pointer.of.shape else { return None };
        let value = self.at(pointer.number().filter(|&address| address != 0)?, self.types.of(target)?);
        if value.of.path == "alloc::sync::ArcInner" { value.field("data") } else { Some(value) }
    }

    /// Whether a waker is stored inside it.
    pub(crate) fn has_waker(&self) -> bool {
        let Some(waker) = self.find(|value| value.of.path == "core::task::wake::Waker") else { return false };
        let Some(vtable) = waker.find_field("vtable").and_then(|vtable| vtable.number()) else { return false };
        // In garbage, the vtable would not be four functions.
        let word = |place: u64| self.memory.word(vtable.checked_add(8 * place)?);
        (0..4).all(|place| word(place).is_some_and(|function| self.memory.is_code(function)))
    }
}
