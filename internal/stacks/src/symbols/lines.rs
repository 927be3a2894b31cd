//! An index from addresses to functions and lines, built one object file at a time.
//!
//! addr2line parses the head of every unit in a program before it answers, and keeps all that it parses. That takes
//! 35 MB for a small service. So each object file that was linked gets an index of its own, which the next one replaces.
//! The units of one object file are known by the table of abbreviations that they share.

use super::dwarf::{Access, DebugUnit, Dwarf, Section, load, map, section};
use addr2line::{Context, LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{DebugAbbrevOffset, DwarfPackage, DwarfSections, Reader, SectionId, Unit, UnitHeader};
use memmap2::Mmap;
use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

/// An index that is built this often is kept, so that a large program's are not built again for every new stack.
const MAX_BUILDS: u32 = 16;

/// A function at an address: its name as the linker has it, its file and its line.
pub(super) type RawFunction = (Option<String>, Option<String>, u32);

/// An object file, as the offset of its abbreviations.
type ObjectFile = usize;

/// An object file's index, if it is still kept, and the number of times that it has been built.
type Index = (Option<Context<Section>>, u32);

pub(super) struct Lines {
    sections: DwarfSections<Section>,
    /// Where each run of one object file's code starts, in order.
    starts: Vec<(u64, ObjectFile)>,
    indexes: RefCell<BTreeMap<ObjectFile, Index>>,
    /// For units that refer to another object file's, as after GCC's LTO or `dwz`.
    whole: OnceCell<Option<Context<Section>>>,
    package: Option<DwarfPackage<Section>>,
    access: Access,
}

fn starts(dwarf: &Dwarf) -> Result<Vec<(u64, ObjectFile)>, gimli::Error> {
    let headers: BTreeMap<usize, UnitHeader<Section>> =
        dwarf.units().map(|header| header.map(|header| (header.offset().0, header))).collect::<Result<_, _>>()?;
    let (mut starts, mut listed) = (Vec::new(), BTreeSet::new());
    // A function that the linker has dropped is at 0.
    let mut add = |range: gimli::Range, file| {
        starts.extend((0 < range.begin && range.begin < range.end).then_some((range.begin, file)))
    };
    for list in dwarf.debug_aranges.headers() {
        let list = list?;
        let Some(header) = headers.get(&list.debug_info_offset().0) else { continue };
        listed.insert(header.debug_abbrev_offset().0);
        for entry in list.entries().flatten() {
            add(entry.range(), header.debug_abbrev_offset().0);
        }
    }
    // rustc writes those lists, and clang does not.
    let unlisted = headers.into_values().filter(|header| !listed.contains(&header.debug_abbrev_offset().0));
    for unit in unlisted.filter_map(|header| dwarf.unit(header).ok()) {
        let ranges = dwarf.unit_ranges(&unit).into_iter().flatten().map_while(Result::ok);
        for range in ranges {
            add(range, unit.header.debug_abbrev_offset().0);
        }
    }
    starts.sort_unstable();
    starts.dedup_by_key(|(_, file)| *file);
    starts.shrink_to_fit();
    Ok(starts)
}

impl Lines {
    /// `packages` are the files that may be its `.dwp`. The error says why its lines cannot be trusted.
    pub(super) fn new(file: &Arc<Mmap>, packages: &[PathBuf], access: Access) -> Result<Lines, String> {
        let damaged = |error: gimli::Error| format!("its debug information is damaged ({error})");
        let sections = load(file).map_err(damaged)?;
        let dwarf = Arc::new(sections.borrow(Section::clone));
        let starts = starts(&dwarf).map_err(damaged)?;
        let mut lines =
            Lines { sections, starts, indexes: RefCell::default(), whole: OnceCell::new(), package: None, access };
        // The program's own code is linked first, after the C runtime's.
        let mut headers = dwarf.units();
        let mut units = std::iter::from_fn(|| dwarf.unit(headers.next().ok()??).ok()).take(8);
        let Some((dwo_id, unit)) = units.find_map(|unit| Some((unit.dwo_id?, unit))) else { return Ok(lines) };
        let open = |path: &PathBuf| {
            let (file, empty) = (map(path, access).ok()?, section(file, None).ok()?);
            let package = DwarfPackage::load(|id: SectionId| section(&file, id.dwo_name()), empty).ok()?;
            package.cu_index.find(dwo_id.0).map(|_| package)
        };
        lines.package = packages.iter().find_map(open);
        let path = unit.dwo_name().ok().flatten().and_then(|name| dwarf.attr_string(&unit, name).ok());
        let first = SplitDwarfLoad { dwo_id, comp_dir: unit.comp_dir.clone(), path, parent: Arc::clone(&dwarf) };
        // Without its split part, a line of an inlined function would be given to the function around it.
        lines.split(&first).map(|_| lines).ok_or_else(|| {
            "it was built with `split-debuginfo`, and its .dwp file is missing; put that beside it, or give it to the \
             decoder with --debug"
                .into()
        })
    }

    /// Every unit that can be read, in the file's order.
    pub(super) fn units(&self) -> Vec<DebugUnit> {
        let mut dwarf = self.sections.borrow(Section::clone);
        dwarf.populate_abbreviations_cache(gimli::AbbreviationsCacheStrategy::Duplicates);
        let (dwarf, mut units) = (Arc::new(dwarf), Vec::new());
        let mut headers = dwarf.units();
        while let Ok(Some(header)) = headers.next() {
            let Ok(unit) = dwarf.unit(header) else { continue };
            let Some(dwo_id) = unit.dwo_id else {
                units.push(DebugUnit { dwarf: Arc::clone(&dwarf), unit, lines: None });
                continue;
            };
            let path = unit.dwo_name().ok().flatten().and_then(|name| dwarf.attr_string(&unit, name).ok());
            let wanted = SplitDwarfLoad { dwo_id, comp_dir: unit.comp_dir.clone(), path, parent: Arc::clone(&dwarf) };
            let Some(split) = self.split(&wanted) else { continue };
            let Some(mut inner) = split.units().next().ok().flatten().and_then(|header| split.unit(header).ok()) else {
                continue;
            };
            inner.copy_relocated_attributes(&unit);
            units.push(DebugUnit { dwarf: split, unit: inner, lines: Some((Arc::clone(&dwarf), unit)) });
        }
        units
    }

    fn split(&self, wanted: &SplitDwarfLoad<Section>) -> Option<Arc<Dwarf>> {
        if let Some(package) = &self.package {
            return package.find_cu(wanted.dwo_id, &wanted.parent).ok()?.map(Arc::new);
        }
        let parts = wanted.comp_dir.iter().chain(&wanted.path);
        let path: PathBuf = parts.filter_map(|part| Some(part.to_string_lossy().ok()?.into_owned())).collect();
        let file = map(&path, self.access).ok()?;
        let mut dwarf = Dwarf::load(|id: SectionId| section(&file, id.dwo_name())).ok()?;
        dwarf.make_dwo(&wanted.parent);
        (dwarf.unit(dwarf.units().next().ok()??).ok()?.dwo_id == Some(wanted.dwo_id)).then(|| dwarf.into())
    }

    fn object_file(&self, offset: u64) -> Option<ObjectFile> {
        Some(self.starts[..self.starts.partition_point(|&(start, _)| start <= offset)].last()?.1)
    }

    /// The debug information in which only this object file's units can be parsed.
    fn only(&self, file: ObjectFile) -> Option<Dwarf> {
        let (mut part, offset) = (self.sections.borrow(Section::clone), DebugAbbrevOffset(file));
        part.abbreviations_cache.set::<Section>(offset, part.debug_abbrev.abbreviations(offset).ok()?.into());
        part.debug_abbrev = gimli::Section::reader(&part.debug_abbrev).range(0..0).into();
        Some(part)
    }

    /// The unit whose code is at this address, and the debug information to read it with.
    pub(super) fn unit(&self, offset: u64) -> Option<(Dwarf, Unit<Section>)> {
        let dwarf = self.only(self.object_file(offset)?)?;
        let holds_it = |unit: &Unit<Section>| {
            let mut ranges = dwarf.unit_ranges(unit).into_iter().flatten().map_while(Result::ok);
            ranges.any(|range| (range.begin..range.end).contains(&offset))
        };
        let unit = dwarf.units().map_while(Result::ok).filter_map(|header| dwarf.unit(header).ok()).find(holds_it)?;
        Some((dwarf, unit))
    }

    /// The functions at an address, the innermost first. It is quickest to ask in order of address.
    pub(super) fn functions(&self, offset: u64) -> Option<Vec<RawFunction>> {
        let (file, mut indexes) = (self.object_file(offset)?, self.indexes.borrow_mut());
        if indexes.get(&file).is_none_or(|(index, _)| index.is_none()) {
            for (index, _) in indexes.values_mut().filter(|(_, builds)| *builds < MAX_BUILDS) {
                *index = None;
            }
            let (index, builds) = indexes.entry(file).or_default();
            (*index, *builds) = (Some(Context::from_dwarf(self.only(file)?).ok()?), *builds + 1);
        }
        match self.look_up(indexes.get(&file)?.0.as_ref()?, offset) {
            Err(gimli::Error::NoEntryAtGivenOffset(_)) => {
                let whole = self.whole.get_or_init(|| Context::from_dwarf(self.sections.borrow(Section::clone)).ok());
                self.look_up(whole.as_ref()?, offset).ok()
            }
            found => found.ok(),
        }
    }

    fn look_up(&self, index: &Context<Section>, offset: u64) -> Result<Vec<RawFunction>, gimli::Error> {
        let mut lookup = index.find_frames(offset);
        let mut frames = loop {
            match lookup {
                LookupResult::Output(frames) => break frames?,
                LookupResult::Load { load, continuation } => lookup = continuation.resume(self.split(&load)),
            }
        };
        let function = |frame: addr2line::Frame<'_, Section>| {
            let (file, line) = frame.location.map_or((None, None), |location| (location.file, location.line));
            let name = frame.function.and_then(|function| function.raw_name().ok().map(String::from));
            (name, file.map(String::from), line.unwrap_or(0))
        };
        Ok(std::iter::from_fn(|| frames.next().ok()?).map(function).collect())
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use object::{Object, ObjectSection};
    use std::path::Path;

    /// Compares a thousand addresses with an index of the whole file. Returns ours, and how many had an inlined function.
    fn compare(path: &Path) -> (Lines, usize) {
        let file = map(path, Access::InPlace).unwrap();
        let lines = Lines::new(&file, &[], Access::InPlace).unwrap();
        let whole = Context::from_dwarf(lines.sections.borrow(Section::clone)).unwrap();
        let elf = object::File::parse(&file[..]).unwrap();
        let text = elf.section_by_name(".text").unwrap();
        let (mut random, mut inlined) = (fastrand::Rng::with_seed(1), 0);
        for address in std::iter::repeat_with(|| text.address() + random.u64(..text.size())).take(1000) {
            let expected = lines.look_up(&whole, address).unwrap();
            assert_eq!(lines.functions(address).unwrap_or_default(), expected, "at {address:x}");
            inlined += usize::from(expected.len() > 1);
        }
        (lines, inlined)
    }

    #[test]
    fn a_rust_program_needs_no_index_of_the_whole() {
        let (lines, inlined) = compare(&std::env::current_exe().unwrap());
        let indexes = lines.indexes.borrow();
        assert!(inlined > 100 && indexes.len() > 10 && lines.whole.get().is_none(), "{inlined}");
        assert!(indexes.values().all(|(_, builds)| *builds <= MAX_BUILDS));
        assert!(indexes.values().filter(|(index, builds)| index.is_some() && *builds < MAX_BUILDS).count() <= 1);
        let file = lines.starts[lines.starts.len() / 2].1;
        let units = |dwarf: Dwarf| dwarf.units().filter(|header| dwarf.unit(header.clone().unwrap()).is_ok()).count();
        assert!((1..units(lines.sections.borrow(Section::clone)) / 2).contains(&units(lines.only(file).unwrap())));
    }

    #[test]
    fn c_has_its_lines_after_lto_and_without_lists_of_addresses() {
        let script = "echo 'int spin(volatile int *at) { while (*at) ++*at; return *at; }' >a.c
            echo 'int spin(int *); int main(void) { int n = 1; return spin(&n) + spin(&n); }' >b.c
            cc -g -O2 -flto a.c b.c -o lto && objcopy -R .debug_aranges lto unlisted";
        let dir = tempfile::tempdir().unwrap();
        assert!(std::process::Command::new("sh").args(["-c", script]).current_dir(&dir).status().unwrap().success());
        assert!(["lto", "unlisted"].iter().all(|name| compare(&dir.path().join(name)).1 > 0));
    }
}
