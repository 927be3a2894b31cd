//! Reads one type from its entry, and keeps it.

use super::index::{TypeIndex, without_arguments};
use super::model::{EntryId, Member, Shape, Type, Variant};
use foldhash::HashMap;
use gimli::{AttributeValue, DwAt, Reader as _, UnitOffset, constants as dw};
use pollcatch_stacks::symbols::{self, DebugUnit, Image, Section};
use pollcatch_tokio_abi::types as tokio;
use std::cell::{Cell, OnceCell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

/// The most links that are followed from an entry to the one that it is an instance of.
const MAX_ORIGINS: usize = 4;

pub(super) type DebugEntry = gimli::DebuggingInformationEntry<Section>;

pub(crate) struct Types {
    pub(super) units: Vec<DebugUnit>,
    pub(super) index: TypeIndex,
    /// What is added to the file's own addresses.
    pub(super) bias: u64,
    /// The folder that the program's own paths start from.
    root: Arc<str>,
    parsed: RefCell<HashMap<EntryId, Option<Rc<Type>>>>,
    by_vtable: RefCell<HashMap<u64, Option<Rc<Type>>>>,
}

fn number(entry: &DebugEntry, name: DwAt) -> Option<u64> {
    let value = entry.attr_value(name)?;
    value.udata_value().or(value.sdata_value().map(|value| value as u64))
}

impl Types {
    pub(crate) fn new(image: &Image, bias: u64) -> Types {
        let (units, root) = (image.units(), Arc::clone(image.root()));
        Types {
            index: TypeIndex::new(&units),
            units,
            bias,
            root,
            parsed: RefCell::default(),
            by_vtable: RefCell::default(),
        }
    }

    pub(super) fn entry(&self, id: EntryId) -> Option<DebugEntry> {
        self.units.get(id.unit as usize)?.unit.entry(UnitOffset(id.offset as usize)).ok()
    }

    pub(super) fn children(&self, id: EntryId) -> Vec<(EntryId, DebugEntry)> {
        let mut children = Vec::new();
        let Ok(mut cursor) = self.units[id.unit as usize].unit.entries_at_offset(UnitOffset(id.offset as usize)) else {
            return children;
        };
        if !cursor.next_dfs().ok().flatten().is_some_and(DebugEntry::has_children) || cursor.next_entry().is_err() {
            return children;
        }
        while let Some(entry) = cursor.current() {
            children.push((EntryId { offset: entry.offset().0 as u32, ..id }, entry.clone()));
            if !matches!(cursor.next_sibling(), Ok(Some(_))) {
                break;
            }
        }
        children
    }

    fn target(&self, from: EntryId, value: AttributeValue<Section>) -> Option<EntryId> {
        match value {
            AttributeValue::UnitRef(offset) => Some(EntryId { offset: offset.0 as u32, ..from }),
            // With LTO, units refer to each other. They must be in the same file.
            AttributeValue::DebugInfoRef(offset) => {
                let dwarf = &self.units[from.unit as usize].dwarf;
                let mut units = (0..).zip(&self.units).filter(|(_, unit)| Arc::ptr_eq(&unit.dwarf, dwarf));
                units.find_map(|(unit, it)| {
                    Some(EntryId { unit, offset: offset.to_unit_offset(&it.unit.header)?.0 as u32 })
                })
            }
            _ => None,
        }
    }

    /// An attribute of the entry, or of the one that it is an instance of. Then the entry that has it.
    fn attribute(&self, mut id: EntryId, name: DwAt) -> Option<(AttributeValue<Section>, EntryId)> {
        for _ in 0..MAX_ORIGINS {
            let entry = self.entry(id)?;
            if let Some(value) = entry.attr_value(name) {
                return Some((value, id));
            }
            id = self.target(
                id,
                entry.attr_value(dw::DW_AT_abstract_origin).or(entry.attr_value(dw::DW_AT_specification))?,
            )?;
        }
        None
    }

    pub(super) fn text(&self, id: EntryId, name: DwAt) -> Option<String> {
        let (value, id) = self.attribute(id, name)?;
        let DebugUnit { dwarf, unit, .. } = &self.units[id.unit as usize];
        Some(dwarf.attr_string(unit, value).ok()?.to_string_lossy().ok()?.into())
    }

    pub(super) fn link(&self, id: EntryId, name: DwAt) -> Option<EntryId> {
        let (value, id) = self.attribute(id, name)?;
        self.target(id, value)
    }

    fn file(&self, id: EntryId, entry: &DebugEntry) -> Option<Arc<str>> {
        let AttributeValue::FileIndex(index) = entry.attr_value(dw::DW_AT_decl_file)? else { return None };
        let its = &self.units[id.unit as usize];
        let (dwarf, unit) = its.lines.as_ref().map_or((&its.dwarf, &its.unit), |(dwarf, unit)| (dwarf, unit));
        let header = unit.line_program.as_ref()?.header();
        let file = header.file(index)?;
        let parts = [file.directory(header), Some(file.path_name())].map(|part| dwarf.attr_string(unit, part?).ok());
        let mut path = PathBuf::new();
        for part in unit.comp_dir.iter().chain(parts.iter().flatten()) {
            path.push(&*part.to_string_lossy().ok()?);
        }
        let relative = path.strip_prefix(&*self.root).ok().filter(|_| self.root.len() > 1);
        Some(relative.unwrap_or(&path).to_string_lossy().into())
    }

    fn member(&self, id: EntryId, entry: &DebugEntry) -> Member {
        Member {
            name: self.text(id, dw::DW_AT_name).unwrap_or_default().into(),
            offset: number(entry, dw::DW_AT_data_member_location).unwrap_or(0),
            id: self.link(id, dw::DW_AT_type),
            resolved: OnceCell::new(),
        }
    }

    fn variants(&self, part: EntryId) -> Shape {
        let (mut discriminant, mut variants) = (None, Vec::new());
        for (id, entry) in self.children(part) {
            if entry.tag() == dw::DW_TAG_member {
                discriminant = Some(self.member(id, &entry));
            }
            for (inner_id, inner) in self.children(id) {
                variants.push(Variant {
                    discriminant: number(&entry, dw::DW_AT_discr_value),
                    member: self.member(inner_id, &inner),
                    file: self.file(inner_id, &inner),
                    line: number(&inner, dw::DW_AT_decl_line).unwrap_or(0) as u32,
                });
            }
        }
        Shape::Enum { discriminant, variants }
    }

    /// The path of the function whose `async` body has the type with this name, if it is one.
    fn async_function(&self, id: EntryId, name: &str) -> Option<Arc<str>> {
        let name =
            Some(without_arguments(name)).filter(|name| name.starts_with("{async_") && name.contains("_env#"))?;
        let namespace = self.index.namespace_of(id);
        let body = self.index.async_body(namespace, &name.replace("_env#", "#"));
        Some(match body.and_then(|body| self.text(body, dw::DW_AT_linkage_name)) {
            Some(symbol) => symbols::function(&addr2line::demangle_auto(symbol.into(), None)).into(),
            None => symbols::function(self.index.path(namespace)).into(),
        })
    }

    fn parse(&self, id: EntryId) -> Option<Rc<Type>> {
        let (entry, name) = (self.entry(id)?, self.text(id, dw::DW_AT_name).unwrap_or_default());
        let namespace = self.index.namespace_of(id);
        if entry.attr_value(dw::DW_AT_declaration).is_some() {
            return self.get(self.index.definition(namespace, &name)?);
        }
        let children = self.children(id);
        let with_tag = |tag| children.iter().filter(move |(_, child)| child.tag() == tag);
        let members = |tag| with_tag(tag).map(|(id, child)| self.member(*id, child)).collect();
        let shape = match (entry.tag(), with_tag(dw::DW_TAG_variant_part).next()) {
            (dw::DW_TAG_pointer_type, _) => Shape::Pointer(self.member(id, &entry)),
            (dw::DW_TAG_structure_type, Some((part, _))) => self.variants(*part),
            (dw::DW_TAG_structure_type, None) => Shape::Struct(members(dw::DW_TAG_member)),
            (dw::DW_TAG_array_type, _) => {
                let len = children.first().and_then(|(_, range)| number(range, dw::DW_AT_count));
                Shape::Array { element: self.member(id, &entry), len: len.unwrap_or(0) }
            }
            _ => Shape::Opaque,
        };
        let size = match &shape {
            Shape::Pointer(_) => 8,
            Shape::Array { element, len } if element.id != Some(id) => self.of(element)?.size.saturating_mul(*len),
            _ => number(&entry, dw::DW_AT_byte_size).unwrap_or(0),
        };
        let is_named = entry.tag() == dw::DW_TAG_structure_type;
        let path = if is_named { self.index.qualified(namespace, without_arguments(&name)) } else { String::new() };
        Some(Rc::new(Type {
            role: tokio::role(&path),
            async_function: self.async_function(id, &name),
            arguments: members(dw::DW_TAG_template_type_parameter),
            matters: Cell::new(None),
            name,
            path,
            size,
            shape,
        }))
    }

    pub(super) fn get(&self, id: EntryId) -> Option<Rc<Type>> {
        if let Some(known) = self.parsed.borrow().get(&id) {
            return known.clone();
        }
        // In damaged information, a type can be made of itself.
        self.parsed.borrow_mut().insert(id, None);
        let parsed = self.parse(id);
        self.parsed.borrow_mut().insert(id, parsed.clone());
        parsed
    }

    pub(crate) fn of<'a>(&self, member: &'a Member) -> Option<&'a Rc<Type>> {
        if member.resolved.get().is_none() {
            let _ = member.resolved.set(member.id.and_then(|id| self.get(id)));
        }
        member.resolved.get()?.as_ref()
    }

    /// The type of the tasks whose vtable begins with the function at this address.
    pub(crate) fn of_task(&self, poll: u64) -> Option<Rc<Type>> {
        let name = self.text(self.index.function_at(poll.wrapping_sub(self.bias))?, dw::DW_AT_name)?;
        let cell = format!("{}{}", tokio::CELL.1, name.strip_prefix(tokio::POLL.1)?);
        self.get(self.index.definition(self.index.namespace_at(tokio::CELL.0)?, &cell)?)
    }

    /// The type behind a `dyn` pointer with this vtable.
    pub(crate) fn of_dyn(&self, vtable: u64) -> Option<Rc<Type>> {
        let variable = *self.index.vtables.get(&vtable.wrapping_sub(self.bias))?;
        let find = || self.get(self.link(self.link(variable, dw::DW_AT_type)?, dw::DW_AT_containing_type)?);
        self.by_vtable.borrow_mut().entry(vtable).or_insert_with(find).clone()
    }
}
