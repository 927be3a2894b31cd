//! One ELF file's symbols and debug information.

use super::dwarf::{self, Access, DebugUnit, Dwarf, Section};
use super::lines::{Lines, RawFunction};
use super::names::{function, future_of};
use super::owner::foreign_crate;
use crate::Function;
use gimli::Reader;
use memchr::memmem::Finder;
use memmap2::Mmap;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};
use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A file, mapped. Its symbols and its lines are each indexed at their first use.
pub struct Image {
    pub path: PathBuf,
    /// In hexadecimal, or empty.
    pub build_id: String,
    /// The name of the file that has its debug information.
    pub(super) debug_link: Option<PathBuf>,
    /// Whether it has debug information, and how many bytes of that would have to be unpacked.
    pub has_lines: bool,
    pub packed_len: u64,
    /// The files that may be its `.dwp`, and how they are reached.
    pub packages: (Vec<PathBuf>, Access),
    map: Arc<Mmap>,
    /// Each function's addresses, and where its name is in `map`.
    symbols: OnceCell<Vec<(Range<u64>, Range<usize>)>>,
    lines: OnceCell<Result<Lines, String>>,
    root: OnceCell<Arc<str>>,
    relocations: OnceCell<foldhash::HashMap<u64, u64>>,
}

impl std::fmt::Debug for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Image").field(&self.path).finish()
    }
}

/// Bytes in hexadecimal.
pub fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

/// Where Cargo puts the split debug information of the program at this path.
pub fn package_of(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".dwp");
    name.into()
}

impl Image {
    /// The error says what is wrong with the file.
    pub fn open(path: &Path, access: Access) -> Result<Image, String> {
        let map = dwarf::map(path, access)?;
        let elf =
            object::File::parse(&map[..]).map_err(|error| format!("it is damaged, or is not an ELF file ({error})"))?;
        let debug = || elf.sections().filter(|section| section.name().is_ok_and(|name| name.contains("debug_")));
        let packed = debug().filter_map(|section| section.compressed_file_range().ok());
        let packed = packed.filter(|range| range.format != object::CompressionFormat::None);
        Ok(Image {
            path: path.into(),
            build_id: hex(elf.build_id().ok().flatten().unwrap_or_default()),
            debug_link: elf
                .gnu_debuglink()
                .ok()
                .flatten()
                .map(|(name, _)| String::from_utf8_lossy(name).as_ref().into()),
            has_lines: elf.section_by_name(".debug_line").is_some(),
            packed_len: packed.map(|range| range.uncompressed_size).fold(0, u64::saturating_add),
            packages: (vec![package_of(path)], access),
            map,
            symbols: OnceCell::new(),
            lines: OnceCell::new(),
            root: OnceCell::new(),
            relocations: OnceCell::new(),
        })
    }

    fn symbol(&self, offset: u64) -> Option<Cow<'_, str>> {
        let symbols = self.symbols.get_or_init(|| {
            let Ok(elf) = object::File::parse(&self.map[..]) else { return Vec::new() };
            let functions =
                elf.symbols().chain(elf.dynamic_symbols()).filter(|symbol| symbol.kind() == SymbolKind::Text);
            let entry = |symbol: object::Symbol<'_, '_>| {
                let name = symbol.name_bytes().ok().filter(|name| !name.is_empty() && symbol.size() > 0)?;
                let at = name.as_ptr().addr() - self.map.as_ptr().addr();
                Some((symbol.address()..symbol.address().saturating_add(symbol.size()), at..at + name.len()))
            };
            let mut symbols: Vec<_> = functions.filter_map(entry).collect();
            // Of aliases such as `read` and `__read`, the shortest.
            symbols.sort_unstable_by_key(|(addresses, name)| (addresses.start, name.len()));
            symbols.dedup_by_key(|(addresses, _)| addresses.start);
            symbols.shrink_to_fit();
            symbols
        });
        let (addresses, name) =
            symbols[..symbols.partition_point(|(addresses, _)| addresses.start <= offset)].last()?;
        addresses.contains(&offset).then(|| String::from_utf8_lossy(&self.map[name.clone()]))
    }

    /// Whether it has kept the names of its private functions.
    pub fn has_symbols(&self) -> bool {
        object::File::parse(&self.map[..])
            .is_ok_and(|elf| elf.symbols().any(|symbol| symbol.is_local() && symbol.kind() == SymbolKind::Text))
    }

    /// The address of the variable with this path, if just one has it.
    pub fn only_object(&self, path: &[&str]) -> Option<u64> {
        // Either mangling spells a path as each name after its length.
        let mangled: String = path.iter().map(|name| format!("{}{name}", name.len())).collect();
        let elf = object::File::parse(&self.map[..]).ok()?;
        let mut found = elf.symbols().filter(|symbol| {
            symbol.kind() == SymbolKind::Data && symbol.name().is_ok_and(|name| name.contains(&mangled))
        });
        found.next().filter(|_| found.next().is_none()).map(|symbol| symbol.address())
    }

    /// The functions whose mangled symbol has one of these words, and to whose path `classify` gives a value.
    ///
    /// A function is left out if the linker has merged it with one that gets no value.
    pub fn find_functions<T>(&self, words: &[&str], classify: impl Fn(&str) -> Option<T>) -> Vec<(Range<u64>, T)> {
        let Ok(elf) = object::File::parse(&self.map[..]) else { return Vec::new() };
        let finders: Vec<Finder<'_>> = words.iter().map(Finder::new).collect();
        let (mut found, mut others) = (Vec::new(), Vec::new());
        for symbol in elf.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0) {
            let mangled = symbol.name_bytes().unwrap_or_default();
            let mut value = None;
            if finders.iter().any(|finder| finder.find(mangled).is_some()) {
                value = classify(&function(&addr2line::demangle_auto(String::from_utf8_lossy(mangled), None)));
            }
            match value {
                Some(value) => found.push((symbol.address()..symbol.address().saturating_add(symbol.size()), value)),
                None => others.push(symbol.address()),
            }
        }
        others.sort_unstable();
        found.retain(|(addresses, _)| others.binary_search(&addresses.start).is_err());
        found.sort_by_key(|(addresses, _)| addresses.start);
        found
    }

    /// The folder that the program's own crate was compiled in. Its code is linked first.
    pub fn root(&self) -> &Arc<str> {
        let find = |dwarf: &Dwarf| {
            let mut headers = dwarf.units();
            std::iter::from_fn(|| headers.next().ok()?)
                .take(64)
                .find_map(|header| {
                    let unit = dwarf.unit(header).ok()?;
                    let is_c =
                        unit.name.as_ref().is_some_and(|name| [b".c", b".S"].iter().any(|end| name.ends_with(*end)));
                    Some(text(&unit.comp_dir?)).filter(|folder| !is_c && !folder.starts_with("/rustc/"))
                })
                .map(Into::into)
        };
        let read = || find(&dwarf::load(&self.map).ok()?.borrow(Section::clone));
        self.root.get_or_init(|| read().unwrap_or_default())
    }

    /// The name of the function that starts at this address, with its generic arguments. Its symbol may lack those.
    fn full_name(&self, start: u64) -> Option<String> {
        let (dwarf, unit) = self.loader().as_ref().ok()?.unit(start)?;
        let mut entries = unit.entries();
        let entry = loop {
            let entry = entries.next_dfs().ok()??;
            let address = || dwarf.attr_address(&unit, entry.attr_value(gimli::DW_AT_low_pc)?).ok()?;
            if entry.tag() == gimli::DW_TAG_subprogram && address() == Some(start) {
                break entry;
            }
        };
        let name =
            entry.attr_value(gimli::DW_AT_name).or_else(|| match entry.attr_value(gimli::DW_AT_abstract_origin)? {
                gimli::AttributeValue::UnitRef(origin) => unit.entry(origin).ok()?.attr_value(gimli::DW_AT_name),
                _ => None,
            });
        Some(text(&dwarf.attr_string(&unit, name?).ok()?))
    }

    /// Why its debug information cannot be used, if it has some and that is so.
    pub fn damage(&self) -> Option<&str> {
        self.has_lines.then(|| self.loader().as_ref().err())?.map(String::as_str)
    }

    fn loader(&self) -> &Result<Lines, String> {
        self.lines.get_or_init(|| Lines::new(&self.map, &self.packages.0, self.packages.1))
    }

    /// Every unit of its debug information.
    pub fn units(&self) -> Vec<DebugUnit> {
        self.loader().as_ref().map(Lines::units).unwrap_or_default()
    }

    /// The address that the loader puts in the word at this address, as the file numbers both.
    pub fn pointer_at(&self, address: u64) -> Option<u64> {
        let elf = object::File::parse(&self.map[..]).ok()?;
        let relocations = self.relocations.get_or_init(|| {
            let all = elf.dynamic_relocations().into_iter().flatten().filter(|(_, it)| !it.has_implicit_addend());
            all.map(|(address, relocation)| (address, relocation.addend() as u64)).collect()
        });
        let in_place = || elf.segments().find_map(|segment| segment.data_range(address, 8).ok()??.try_into().ok());
        relocations.get(&address).copied().or_else(|| in_place().map(u64::from_le_bytes))
    }

    /// A section's addresses and bytes.
    pub fn section(&self, name: &str) -> Option<(Range<u64>, Vec<u8>)> {
        let elf = object::File::parse(&self.map[..]).ok()?;
        let section = elf.section_by_name(name)?;
        Some((section.address()..section.address().saturating_add(section.size()), section.data().ok()?.into()))
    }

    /// The file's length in bytes.
    pub fn size(&self) -> u64 {
        self.map.len() as u64
    }

    /// Gives back the file's pages that have been read, which count as the process's memory.
    pub fn drop_pages(&self) {
        // SAFETY: the mapping is never written, so the same bytes come back when they are next read.
        #[cfg(unix)]
        let _ = unsafe { self.map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }

    /// Frees the index of lines, which is built again if it is needed.
    pub fn forget_lines(&mut self) {
        self.lines.take();
    }

    /// The functions at an address, the innermost first. Without `lines`, just the one that has a symbol.
    pub fn functions(&self, offset: u64, lines: bool) -> Vec<Function> {
        let demangled = |name: Cow<'_, str>| -> Arc<str> { addr2line::demangle_auto(name, None).as_ref().into() };
        let symbol = self.symbol(offset).map(demangled);
        let loader = (lines && self.has_lines).then(|| self.loader().as_ref().ok()).flatten();
        let function = |(name, file, line): RawFunction| -> Function {
            let relative = |file| Path::new(file).strip_prefix(&**self.root()).ok()?.to_str();
            let file = file.as_deref().map(|file| relative(file).filter(|_| self.root().len() > 1).unwrap_or(file));
            (name.map(|name| demangled(name.into())).unwrap_or_default(), file.map(Into::into), line)
        };
        let found = loader.and_then(|loader| loader.functions(offset));
        let mut functions: Vec<Function> = found.into_iter().flatten().map(function).collect();
        match (functions.last_mut(), symbol) {
            (None, Some(symbol)) => functions.push((symbol, None, 0)),
            (Some((name, ..)), Some(symbol)) if !is_path(name) => *name = symbol,
            _ => {}
        }
        for item in functions.iter_mut() {
            qualify(item);
        }
        // The start of a task's `poll` stands for the task, whose future is that function's first generic argument.
        let is_poll = functions.last().is_some_and(|(name, ..)| name.starts_with(pollcatch_tokio_abi::names::RAW_POLL));
        if is_poll
            && self.symbols.get().is_some_and(|all| all.binary_search_by_key(&offset, |(range, _)| range.start).is_ok())
        {
            let symbol = functions.last().map(|(name, ..)| name.to_string()).filter(|name| name.contains('<'));
            let future =
                symbol.or_else(|| loader.and_then(|_| self.full_name(offset))).and_then(|name| future_of(&name));
            functions.splice(..0, future.map(|future| (future.into(), None, 0)));
        }
        functions
    }
}

fn text(bytes: &Section) -> String {
    bytes.to_string_lossy().unwrap_or_default().into()
}

fn is_path(name: &str) -> bool {
    name.starts_with('<') || name.split('<').next().is_some_and(|start| start.contains("::"))
}

/// With `debug = "line-tables-only"`, an inlined function has only its last name. A dependency's file gives the rest.
fn qualify((name, file, _): &mut Function) {
    let Some(file) = file.as_deref().filter(|file| !is_path(name) && file.ends_with(".rs")) else { return };
    if let Some((family, path)) = foreign_crate(file) {
        let path = path.trim_start_matches("src/").trim_end_matches(".rs");
        let modules = path.split('/').filter(|module| !["lib", "mod", "main"].contains(module));
        *name = [&*family].into_iter().chain(modules).chain([&**name]).collect::<Vec<_>>().join("::").into();
    }
}
