//! Finds the variables of `block_on` in a frame of a thread's stack. The future that it was given is one of them.

use super::model::{EntryId, Shape, Type};
use super::parse::{DebugEntry, Types};
use crate::inspected::ThreadRegisters;
use gimli::{AttributeValue, Expression, Operation, constants as dw};
use pollcatch_stacks::symbols::{DebugUnit, Section};
use std::rc::Rc;

/// Inlined functions are followed to this depth.
const MAX_DEPTH: usize = 64;

/// Where a variable is.
#[derive(Clone, Copy)]
enum Whereabouts {
    Address(u64),
    /// It is not in memory, and this is its value.
    Value(u64),
}

impl Types {
    fn covers(&self, id: EntryId, entry: &DebugEntry, pc: u64) -> bool {
        let DebugUnit { dwarf, unit, .. } = &self.units[id.unit as usize];
        let Ok(mut ranges) = dwarf.die_ranges(unit, entry) else { return false };
        std::iter::from_fn(|| ranges.next().ok()?).any(|range| (range.begin..range.end).contains(&pc))
    }

    fn location(&self, id: EntryId, value: AttributeValue<Section>, pc: u64) -> Option<Expression<Section>> {
        let DebugUnit { dwarf, unit, .. } = &self.units[id.unit as usize];
        if let Some(expression) = value.exprloc_value() {
            return Some(expression);
        }
        let mut list = dwarf.attr_locations(unit, value).ok()??;
        std::iter::from_fn(|| list.next().ok()?)
            .find(|it| (it.range.begin..it.range.end).contains(&pc))
            .map(|it| it.data)
    }

    /// `None` unless the expression is a register or the frame's base, plus an offset.
    fn evaluate(
        &self,
        id: EntryId,
        expression: Expression<Section>,
        frame: &ThreadRegisters,
        base: Option<u64>,
    ) -> Option<Whereabouts> {
        let register = |number: gimli::Register| *frame.all.get(usize::from(number.0))?;
        let mut operations = expression.operations(self.units[id.unit as usize].unit.encoding());
        let mut place = match operations.next().ok()?? {
            Operation::Register { register: number } => Whereabouts::Value(register(number)?),
            Operation::RegisterOffset { register: number, offset, .. } => {
                Whereabouts::Address(register(number)?.wrapping_add_signed(offset))
            }
            Operation::FrameOffset { offset } => Whereabouts::Address(base?.wrapping_add_signed(offset)),
            _ => return None,
        };
        while let Some(operation) = operations.next().ok()? {
            match (operation, place) {
                (Operation::StackValue, Whereabouts::Address(value)) => place = Whereabouts::Value(value),
                _ => return None,
            }
        }
        Some(place)
    }

    /// `F`, of `&mut F` or `Pin<&mut F>`.
    fn pinned_type(&self, of: &Type) -> Option<Rc<Type>> {
        let pointer = if let [only] = of.members() { self.of(only)? } else { of };
        if let Shape::Pointer(target) = &pointer.shape { self.of(target).cloned() } else { None }
    }

    /// The variables of each `block_on` in this frame, or what they point to, with any addresses. The innermost is first.
    pub(crate) fn block_on_variables(&self, frame: &ThreadRegisters) -> Vec<(Option<u64>, Rc<Type>)> {
        let (pc, mut found) = (frame.pc.wrapping_sub(self.bias), Vec::new());
        let Some(mut scope) = self.index.function_at(pc) else { return found };
        let base = self.entry(scope).and_then(|entry| entry.attr_value(dw::DW_AT_frame_base)?.exprloc_value());
        let base = base
            .and_then(|base| self.evaluate(scope, base, frame, None))
            .map(|(Whereabouts::Address(base) | Whereabouts::Value(base))| base);
        let mut is_block_on = false;
        for _ in 0..MAX_DEPTH {
            // A block has no name.
            if let Some(name) = self.text(scope, dw::DW_AT_name) {
                is_block_on = name.starts_with("block_on");
            }
            let children = self.children(scope);
            for (id, entry) in children.iter().filter(|_| is_block_on) {
                let location = entry.attr_value(dw::DW_AT_location).and_then(|value| self.location(*id, value, pc));
                let Some(of) = self.link(*id, dw::DW_AT_type).and_then(|id| self.get(id)) else { continue };
                match location.and_then(|location| self.evaluate(*id, location, frame, base)) {
                    Some(Whereabouts::Address(address)) => found.push((Some(address), of)),
                    Some(Whereabouts::Value(address)) => {
                        found.extend(self.pinned_type(&of).map(|of| (Some(address), of)))
                    }
                    None => found.push((None, self.pinned_type(&of).unwrap_or(of))),
                }
            }
            match children.iter().find(|(id, entry)| self.covers(*id, entry, pc)) {
                Some(&(inner, _)) => scope = inner,
                None => break,
            }
        }
        found.reverse();
        found
    }
}
