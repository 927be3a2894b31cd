//! One pass over all the debug information, which notes where to find what is looked up by name or by address.

use super::model::EntryId;
use foldhash::HashMap;
use gimli::{AttributeValue, Reader as _, constants as dw};
use pollcatch_stacks::symbols::{DebugUnit, Section};
use std::hash::BuildHasher;
use std::ops::Range;

/// The number of a namespace. 0 is the top.
pub(super) type Namespace = u32;

#[derive(Default)]
pub(super) struct TypeIndex {
    hasher: foldhash::quality::RandomState,
    /// Each namespace's path, and its number by its parent and the hash of its name.
    paths: Vec<String>,
    numbers: HashMap<(Namespace, u64), Namespace>,
    /// Each entry from which on the namespace is another, in order.
    changes: Vec<(EntryId, Namespace)>,
    /// By the namespace and the hash of the name. A unit may have only a declaration of a type that another defines.
    definitions: HashMap<(Namespace, u64), EntryId>,
    /// The functions of the `async` bodies in `impl` blocks, whose namespaces do not name the type.
    async_bodies: HashMap<(Namespace, u64), EntryId>,
    /// Every function's code, in order.
    functions: Vec<(Range<u64>, EntryId)>,
    /// The variables that are `dyn` vtables, by address.
    pub(super) vtables: HashMap<u64, EntryId>,
}

/// The attributes of one entry that the index needs.
#[derive(Default)]
struct Wanted {
    name: Option<AttributeValue<Section>>,
    low_pc: Option<AttributeValue<Section>>,
    len: u64,
    location: Option<gimli::Expression<Section>>,
    is_declaration: bool,
}

pub(super) fn without_arguments(name: &str) -> &str {
    name.split('<').next().unwrap_or_default()
}

fn static_address(unit: &DebugUnit, location: gimli::Expression<Section>) -> Option<u64> {
    match location.operations(unit.unit.encoding()).next().ok()?? {
        gimli::Operation::Address { address } => Some(address),
        gimli::Operation::AddressIndex { index } => unit.dwarf.address(&unit.unit, index).ok(),
        _ => None,
    }
}

impl TypeIndex {
    pub(super) fn new(units: &[DebugUnit]) -> TypeIndex {
        let mut index = TypeIndex { paths: vec![String::new()], ..TypeIndex::default() };
        for (number, unit) in (0..).zip(units) {
            // What comes after damage in a unit is left out, and the tasks that need it are said to have no types.
            let _ = index.add_unit(number, unit);
        }
        index.functions.sort_unstable_by_key(|(code, _)| code.start);
        index
    }

    fn hash(&self, name: &[u8]) -> u64 {
        self.hasher.hash_one(name)
    }

    fn add_unit(&mut self, number: u32, unit: &DebugUnit) -> gimli::Result<()> {
        let mut entries = unit.unit.entries_raw(None)?;
        // The open namespaces, each with its depth.
        let mut open: Vec<(isize, Namespace)> = Vec::new();
        while !entries.is_empty() {
            let (depth, id) = (entries.next_depth(), EntryId { unit: number, offset: entries.next_offset().0 as u32 });
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            while open.pop_if(|(its_depth, _)| *its_depth >= depth).is_some() {}
            let (outer_depth, namespace) = open.last().copied().unwrap_or((0, 0));
            let tag = abbreviation.tag();
            // Variants and local variables are found from their parents.
            let is_wanted = [dw::DW_TAG_namespace, dw::DW_TAG_structure_type, dw::DW_TAG_variable].contains(&tag)
                && depth == outer_depth + 1;
            if !is_wanted && tag != dw::DW_TAG_subprogram {
                entries.skip_attributes(abbreviation.attributes())?;
                continue;
            }
            let mut wanted = Wanted::default();
            for &specification in abbreviation.attributes() {
                match specification.name() {
                    dw::DW_AT_name => wanted.name = Some(entries.read_attribute(specification)?.value()),
                    dw::DW_AT_low_pc => wanted.low_pc = Some(entries.read_attribute(specification)?.value()),
                    dw::DW_AT_high_pc => wanted.len = entries.read_attribute(specification)?.udata_value().unwrap_or(0),
                    dw::DW_AT_location => wanted.location = entries.read_attribute(specification)?.exprloc_value(),
                    name => {
                        wanted.is_declaration |= name == dw::DW_AT_declaration;
                        entries.skip_attributes(&[specification])?;
                    }
                }
            }
            if self.changes.last().is_none_or(|&(_, last)| last != namespace) {
                self.changes.push((id, namespace));
            }
            if let Some(inner) = self.add_entry(unit, id, tag, namespace, wanted)? {
                open.push((depth, inner));
            }
        }
        Ok(())
    }

    /// Returns the namespace that the entry opens, if it is one.
    fn add_entry(
        &mut self,
        unit: &DebugUnit,
        id: EntryId,
        tag: gimli::DwTag,
        namespace: Namespace,
        wanted: Wanted,
    ) -> gimli::Result<Option<Namespace>> {
        if let Some(low_pc) = wanted.low_pc
            && let Some(start) = unit.dwarf.attr_address(&unit.unit, low_pc)?.filter(|&start| start != 0)
        {
            self.functions.push((start..start.saturating_add(wanted.len), id));
        }
        let needs_name = tag != dw::DW_TAG_subprogram || self.paths[namespace as usize].contains("{impl#");
        let Some(name) = wanted.name.filter(|_| needs_name) else { return Ok(None) };
        let name = unit.dwarf.attr_string(&unit.unit, name)?;
        let name = name.to_slice()?;
        match tag {
            dw::DW_TAG_namespace => {
                let (key, count) = ((namespace, self.hash(&name)), self.paths.len() as Namespace);
                let inner = *self.numbers.entry(key).or_insert(count);
                if inner == count {
                    self.paths.push(self.qualified(namespace, &String::from_utf8_lossy(&name)));
                }
                return Ok(Some(inner));
            }
            dw::DW_TAG_structure_type if !wanted.is_declaration => {
                self.definitions.entry((namespace, self.hash(&name))).or_insert(id);
            }
            dw::DW_TAG_subprogram if name.starts_with(b"{async_") => {
                let plain = name.split(|&byte| byte == b'<').next().unwrap_or_default();
                self.async_bodies.entry((namespace, self.hash(plain))).or_insert(id);
            }
            dw::DW_TAG_variable if name.ends_with(b"{vtable}") => {
                self.vtables.extend(wanted.location.and_then(|location| Some((static_address(unit, location)?, id))));
            }
            _ => {}
        }
        Ok(None)
    }

    pub(super) fn qualified(&self, namespace: Namespace, name: &str) -> String {
        if namespace == 0 { name.into() } else { format!("{}::{name}", self.paths[namespace as usize]) }
    }

    pub(super) fn path(&self, namespace: Namespace) -> &str {
        &self.paths[namespace as usize]
    }

    pub(super) fn namespace_of(&self, id: EntryId) -> Namespace {
        self.changes[..self.changes.partition_point(|&(from, _)| from <= id)]
            .last()
            .map_or(0, |&(_, namespace)| namespace)
    }

    pub(super) fn namespace_at(&self, path: &str) -> Option<Namespace> {
        path.split("::").try_fold(0, |outer, name| self.numbers.get(&(outer, self.hash(name.as_bytes()))).copied())
    }

    pub(super) fn definition(&self, namespace: Namespace, name: &str) -> Option<EntryId> {
        self.definitions.get(&(namespace, self.hash(name.as_bytes()))).copied()
    }

    pub(super) fn async_body(&self, namespace: Namespace, name: &str) -> Option<EntryId> {
        self.async_bodies.get(&(namespace, self.hash(name.as_bytes()))).copied()
    }

    pub(super) fn function_at(&self, address: u64) -> Option<EntryId> {
        let before = &self.functions[..self.functions.partition_point(|(code, _)| code.start <= address)];
        before.last().filter(|(code, _)| code.contains(&address)).map(|&(_, id)| id)
    }
}
