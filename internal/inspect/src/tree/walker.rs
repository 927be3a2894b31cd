//! The walk through one future.

use super::primitives::{self, AwaitedPrimitive, Waiting};
use super::sites::{Keeper, Sites, StackId};
use crate::model::{Detail, Hold, HoldSite, OpenAwait};
use crate::types::{Member, Shape, Type, Types};
use crate::value::Value;
use foldhash::{HashMap, HashSet};
use pollcatch_analysis::waits::AwaitKind;
use pollcatch_stacks::Frame;
use pollcatch_tokio_abi::types::Role;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

/// The limits of one task's walk: how deep values nest, and how many are visited.
const MAX_DEPTH: u32 = 400;
const MAX_VALUES: u32 = 4_000_000;

/// How much of a function's saved state is searched for a guard that the debug info leaves out.
const MAX_SEARCHED_LEN: u64 = 64 << 10;

const AWAITEE: &str = "__awaitee";
const BOX: &str = "alloc::boxed::Box";
const VEC: &str = "alloc::vec::Vec";
const UNORDERED: &str = "futures_util::stream::futures_unordered::FuturesUnordered";
const SHARED: &str = "futures_util::future::future::shared::Shared";

/// What one future awaits and holds.
#[derive(Default)]
pub(crate) struct Tree {
    pub(crate) awaits: Vec<OpenAwait>,
    pub(crate) holds: Vec<Hold>,
    /// Whether it polls several futures, of which some may be of a kind that we do not know.
    pub(crate) has_branches: bool,
    /// Whether some `async` body in it is suspended at an await.
    pub(crate) has_begun: bool,
    /// Whether it is polling a primitive that we know, which garbage is most unlikely to pass for.
    pub(crate) is_waiting: bool,
}

/// Where in a future a value is.
#[derive(Clone, Default)]
struct Position {
    stack: StackId,
    /// `None` for what is being polled.
    keeper: Option<Keeper>,
    /// The last variable of the program's own that led here, and whether it may have been moved.
    variable: Option<(Rc<str>, bool)>,
    depth: u32,
}

#[derive(Default)]
pub(crate) struct TreeWalker {
    sites: Sites,
    tree: Tree,
    /// What has been reached through a pointer, by its address and its size.
    reached: HashSet<(u64, u64)>,
    /// The variables of the program's own that are in scope, each with its addresses.
    variables: Vec<(Range<u64>, Rc<str>, bool)>,
    values_left: u32,
    library: String,
    /// The descriptor of each socket, by its resource.
    pub(crate) descriptors: HashMap<u64, i32>,
    /// The types whose fields were not as we know them.
    pub(crate) unknown_layouts: BTreeSet<String>,
    pub(crate) has_reached_limit: bool,
}

/// Whether a value of this type can await or hold anything. A type that is still being worked out is taken to.
fn matters(of: &Type, types: &Types, depth: u32) -> bool {
    if let Some(known) = of.matters.get() {
        return known;
    }
    of.matters.set(Some(true));
    let inner =
        |member: &Member| depth >= MAX_DEPTH || types.of(member).is_some_and(|of| matters(of, types, depth + 1));
    let is_special = of.role.is_some() || of.async_function.is_some() || [UNORDERED, SHARED].contains(&&*of.path);
    let answer = match &of.shape {
        _ if is_special || primitives::blocking_lock(&of.path).is_some() || of.member("vtable").is_some() => true,
        _ if of.member("data_ptr").is_some() => is_followed(&of.name, true),
        _ if of.path == VEC || of.path == BOX => of.arguments.first().is_some_and(inner),
        Shape::Opaque => false,
        Shape::Pointer(target) => is_followed(&of.name, true) && inner(target),
        Shape::Struct(members) => members.iter().any(inner),
        Shape::Enum { variants, .. } => variants.iter().any(|variant| inner(&variant.member)),
        Shape::Array { element, .. } => inner(element),
    };
    of.matters.set(Some(answer));
    answer
}

/// A box is owned. A `&mut` is followed only to what is polled, since any other may be left from a borrow that has ended.
fn is_followed(pointer: &str, is_polled: bool) -> bool {
    pointer.starts_with(BOX)
        || pointer.starts_with("Box<")
        || (is_polled && (pointer.starts_with("&mut ") || pointer.starts_with("&tokio::net::")))
}

impl TreeWalker {
    pub(crate) fn new(own: &[String]) -> TreeWalker {
        let mut walker = TreeWalker::default();
        walker.sites.own = own.into();
        walker
    }

    /// `library` is the name of the file that the future's code is in.
    pub(crate) fn walk(&mut self, future: &Value<'_>, library: &str) -> Tree {
        self.reached.clear();
        self.values_left = MAX_VALUES;
        library.clone_into(&mut self.library);
        self.visit(future, &Position::default());
        std::mem::take(&mut self.tree)
    }

    fn visit(&mut self, value: &Value<'_>, at: &Position) {
        if !matters(&value.of, value.types, 0) || self.reached.contains(&(value.address, value.of.size)) {
            return;
        }
        self.visit_new(value, at);
    }

    /// Visits what a pointer leads to. Many may lead to one value, and in garbage they may loop.
    fn follow(&mut self, value: &Value<'_>, at: &Position) {
        if value.address != 0 && !self.reached.contains(&(value.address, value.of.size)) {
            self.visit(value, at);
            self.reached.insert((value.address, value.of.size));
        }
    }

    fn visit_new(&mut self, value: &Value<'_>, at: &Position) {
        if at.depth >= MAX_DEPTH || self.values_left == 0 {
            self.has_reached_limit = true;
            self.tree.has_branches = true;
            return;
        }
        self.values_left -= 1;
        let (of, at) = (&*value.of, &Position { depth: at.depth + 1, ..at.clone() });
        if let Some(role) = of.role {
            return self.add_primitive(value, primitives::read(value, role), at);
        } else if let Some(what) = primitives::blocking_lock(&of.path) {
            return self.add_primitive(value, primitives::blocking_guard(value, what), at);
        }
        // A list that ends early has only been changed meanwhile.
        let _ = match &of.shape {
            Shape::Enum { .. } if of.async_function.is_some() => self.visit_async_body(value, at),
            Shape::Enum { .. } => value.variant().map(|(_, fields)| self.visit_fields(&fields, at)),
            Shape::Array { element, len } => {
                value.types.of(element).map(|of| self.visit_elements(&value.at(value.address, of), *len, at))
            }
            Shape::Pointer(_) => self.visit_pointer(value, at),
            Shape::Struct(_) if of.path == BOX || of.member("vtable").or(of.member("data_ptr")).is_some() => {
                self.visit_pointer(value, at)
            }
            Shape::Struct(_) if of.path == VEC => self.visit_vec(value, at),
            Shape::Struct(_) if of.path == UNORDERED => self.visit_unordered(value, at),
            Shape::Struct(_) if of.path == SHARED => self.visit_shared(value, at),
            Shape::Struct(_) => {
                self.visit_fields(value, at);
                Some(())
            }
            Shape::Opaque => Some(()),
        };
    }

    fn visit_fields(&mut self, value: &Value<'_>, at: &Position) {
        // A wrapper such as `Pin` or `Fuse` polls one future.
        self.tree.has_branches |= at.keeper.is_none() && value.of.members().len() > 1;
        for field in value.of.members().iter().filter_map(|member| value.member(member)) {
            self.visit(&field, at);
        }
    }

    fn visit_elements(&mut self, first: &Value<'_>, len: u64, at: &Position) {
        self.tree.has_branches |= at.keeper.is_none();
        if first.of.size == 0 || !matters(&first.of, first.types, 0) {
            return;
        }
        for index in 0..len {
            let Some(address) = index.checked_mul(first.of.size).and_then(|offset| first.address.checked_add(offset))
            else {
                return;
            };
            if self.values_left == 0 || first.memory.number(address, 1).is_none() {
                return;
            }
            self.visit(&first.at(address, &first.of), at);
        }
    }

    fn visit_pointer(&mut self, value: &Value<'_>, at: &Position) -> Option<()> {
        if !is_followed(&value.of.name, at.keeper.is_none()) {
            return None;
        }
        if let Some(vtable) = value.find_field("vtable") {
            let of = value.types.of_dyn(vtable.number()?);
            self.tree.has_branches |= at.keeper.is_none() && of.is_none();
            self.follow(&value.at(value.memory.word(value.address)?, &of?), at);
        } else if let Some(len) = value.find_field("length") {
            self.visit_elements(&value.pointee()?, len.number()?, at);
        } else {
            self.follow(&value.pointee()?, at);
        }
        Some(())
    }

    fn visit_vec(&mut self, value: &Value<'_>, at: &Position) -> Option<()> {
        let first = value.at(value.field("buf")?.pointee()?.address, value.types.of(value.of.arguments.first()?)?);
        self.visit_elements(&first, value.field("len")?.number()?, at);
        Some(())
    }

    fn visit_unordered(&mut self, value: &Value<'_>, at: &Position) -> Option<()> {
        let (mut child, mut seen) = (value.field("head_all")?.pointee()?, HashSet::default());
        while self.values_left > 0 && seen.insert(child.address) {
            self.values_left -= 1;
            self.visit(&child.field("future")?, at);
            child = child.field("next_all")?.pointee()?;
        }
        Some(())
    }

    fn visit_shared(&mut self, value: &Value<'_>, at: &Position) -> Option<()> {
        // Any of its clones can poll it, so it is not known to be unpolled.
        if at.keeper.is_none() {
            self.follow(&value.field("inner")?.pointee()?.field("future_or_output")?, at);
        }
        Some(())
    }

    fn visit_async_body(&mut self, value: &Value<'_>, at: &Position) -> Option<()> {
        let Shape::Enum { variants, .. } = &value.of.shape else { return None };
        let ((variant, fields), unresumed) = (value.variant()?, variants.first()?);
        let function = value.of.async_function.clone()?;
        // An await in a macro can have the macro's line, and the function's own is of more use.
        let source = if variant.file == unresumed.file { variant } else { unresumed };
        let frame = || Frame { file: source.file.clone(), line: source.line, ..Frame::new(&self.library, &function) };
        let stack = self.sites.push(at.stack, variant, frame);
        let is_suspended = fields.of.name.starts_with("Suspend");
        if !is_suspended && !std::ptr::eq(variant, unresumed) {
            return None;
        }
        self.tree.has_begun |= is_suspended;

        // The first poll of an `async fn` moves its arguments into local variables, and leaves copies behind.
        let arguments =
            value.types.of(&unresumed.member).filter(|_| is_suspended && value.of.name.starts_with("{async_fn"));
        let is_left = |member: &Member| {
            arguments.is_some_and(|all| {
                all.members().iter().any(|it| (&it.name, it.offset) == (&member.name, member.offset))
            })
        };
        let members = || {
            fields
                .of
                .members()
                .iter()
                .filter(|member| !is_left(member))
                .filter_map(|member| Some((member, fields.member(member)?)))
        };
        // A variable that is moved on some paths has a flag with no name, which is cleared by the move.
        let may_be_moved = members()
            .any(|(member, flag)| member.name.starts_with("__") && flag.of.name == "bool" && flag.number() == Some(0));

        let (is_own, outer_variables) = (self.sites.is_own(stack), self.variables.len());
        for (member, local) in members().filter(|(member, _)| is_own && *member.name != *AWAITEE) {
            self.variables.push((
                local.address..local.address.saturating_add(local.of.size),
                Rc::clone(&member.name),
                may_be_moved,
            ));
        }
        for (_, awaitee) in members().filter(|(member, _)| *member.name == *AWAITEE) {
            let (here, before) = (Position { stack, ..at.clone() }, self.tree.awaits.len());
            self.visit(&awaitee, &here);
            if self.tree.awaits.len() == before && at.keeper.is_none() {
                let unknown = Waiting { wanted: Some((AwaitKind::Other, "a wake")), resource: 0, detail: Detail::None };
                self.add_await(&awaitee, unknown, &here);
            }
        }
        for (member, local) in members().filter(|(member, _)| *member.name != *AWAITEE) {
            let variable = if is_own || at.variable.is_none() {
                Some((Rc::clone(&member.name), may_be_moved))
            } else {
                at.variable.clone()
            };
            let keeper = at.keeper.clone().or(Some((Rc::clone(&member.name), stack)));
            self.visit(&local, &Position { stack, keeper, variable, depth: at.depth });
        }
        self.variables.truncate(outer_variables);
        if let Some(arguments) = arguments.filter(|_| is_own) {
            self.add_shadowing_guards(&fields, arguments.members(), at);
        }
        Some(())
    }

    /// After `let state = state.lock().await`, the debug info lists the first `state` again in place of the guard. The
    /// guard is then a word that no variable covers.
    fn add_shadowing_guards(&mut self, fields: &Value<'_>, arguments: &[Member], at: &Position) {
        let members = fields.of.members();
        let covers = |member: &Member, offset: u64| {
            fields.types.of(member).is_some_and(|of| offset.checked_sub(member.offset).is_some_and(|by| by < of.size))
        };
        for (index, member) in members.iter().enumerate() {
            let is_namesake = |other: &&Member| other.name == member.name;
            // An argument is listed twice as it is.
            let listings =
                members.iter().filter(is_namesake).count() - arguments.iter().filter(is_namesake).count().min(1);
            let is_first = !members[..index].iter().any(|other| is_namesake(&other));
            let Some(variable) = fields.member(member).filter(|_| listings > 1 && is_first) else { continue };
            for offset in (0..fields.of.size.min(MAX_SEARCHED_LEN)).step_by(8) {
                let address = fields.address.wrapping_add(offset);
                if !members.iter().chain(arguments).any(|member| covers(member, offset))
                    && let Some(guard) = primitives::guard_of(&variable, address)
                {
                    // The word may only be left from an earlier await, so the lock's own count has to confirm it.
                    let here = Position { variable: Some((Rc::clone(&member.name), true)), ..at.clone() };
                    self.add_primitive(&variable.at(address, &variable.of), Some(guard), &here);
                    break;
                }
            }
        }
    }

    fn add_await(&mut self, future: &Value<'_>, Waiting { wanted, resource, detail }: Waiting, at: &Position) {
        let frame = || Frame::new(&self.library, &format!("<{} as core::future::Future>::poll", future.of.path));
        let stack = if future.of.path.is_empty() { at.stack } else { self.sites.push(at.stack, &*future.of, frame) };
        self.tree.awaits.push(OpenAwait {
            site: self.sites.await_site(stack, at.keeper.clone(), wanted),
            resource,
            detail,
        });
    }

    fn add_primitive(&mut self, value: &Value<'_>, primitive: Option<AwaitedPrimitive>, at: &Position) {
        let Some(AwaitedPrimitive { waits, holds, descriptor }) = primitive else {
            if value.memory.number(value.address, 1).is_some() {
                self.unknown_layouts.insert(value.of.path.clone());
            }
            self.tree.has_branches = true;
            return;
        };
        self.descriptors.extend(descriptor);
        // A waker that is left in a channel or a socket is no await. A place in a lock's queue is one, polled or not.
        if let Some(waiting) = waits.filter(|_| at.keeper.is_none() || value.of.role == Some(Role::Acquire)) {
            self.tree.is_waiting |= at.keeper.is_none();
            self.add_await(value, waiting, at);
        }
        let Some(holding) = holds else { return };
        let around = self.variables.iter().rfind(|(addresses, ..)| addresses.contains(&value.address));
        let named = around.map(|(_, name, may_be_moved)| (Rc::clone(name), *may_be_moved)).or(at.variable.clone());
        let (variable, may_be_moved) = named.unwrap_or_default();
        let site =
            self.sites.hold_site(HoldSite { kind: holding.kind, what: holding.what, variable, guard: holding.guard });
        let (resource, amount, out) = (holding.resource, holding.amount, holding.out);
        self.tree.holds.push(Hold {
            site,
            resource,
            is_certain: false,
            address: value.address,
            amount,
            out,
            may_be_moved,
        });
    }
}
