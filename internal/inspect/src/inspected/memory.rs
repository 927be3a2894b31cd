//! Reads memory through a file, and keeps the pages that were read last.

use std::cell::{OnceCell, RefCell};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const PAGE_LEN: usize = 4096;
/// Four megabytes, which holds all that one task points to.
const CACHED_PAGES: usize = 1024;

/// A page's address, and its bytes.
type Page = (u64, Box<[u8; PAGE_LEN]>);

#[derive(Debug)]
pub(crate) struct Memory {
    file: File,
    /// Each run of addresses that can be read, with its offset in the file. They are in order.
    segments: Vec<(Range<u64>, u64)>,
    cache: RefCell<Vec<Option<Page>>>,
    /// The machine code of each loaded object, in order. It is set once those have been found.
    pub(crate) code: OnceCell<Vec<Range<u64>>>,
}

impl Memory {
    pub(super) fn new(file: File, mut segments: Vec<(Range<u64>, u64)>) -> Memory {
        segments.sort_by_key(|(addresses, _)| addresses.start);
        Memory { file, segments, cache: RefCell::new(vec![None; CACHED_PAGES]), code: OnceCell::new() }
    }

    /// Reads as much as it can from one segment, past the cache. Returns how much that was.
    pub(crate) fn read_uncached(&self, address: u64, bytes: &mut [u8]) -> usize {
        let before = &self.segments[..self.segments.partition_point(|(addresses, _)| addresses.start <= address)];
        let Some((addresses, offset)) = before.last().filter(|(addresses, _)| addresses.contains(&address)) else {
            return 0;
        };
        let len = (bytes.len() as u64).min(addresses.end - address) as usize;
        self.file.read_at(&mut bytes[..len], offset.saturating_add(address - addresses.start)).unwrap_or(0)
    }

    pub(crate) fn read(&self, mut address: u64, mut bytes: &mut [u8]) -> Option<()> {
        let mut cache = self.cache.borrow_mut();
        while !bytes.is_empty() {
            let (start, offset) = (address / PAGE_LEN as u64 * PAGE_LEN as u64, address as usize % PAGE_LEN);
            let entry = &mut cache[(start / PAGE_LEN as u64) as usize % CACHED_PAGES];
            if entry.as_ref().is_none_or(|(known, _)| *known != start) {
                let mut page = entry.take().map_or_else(|| Box::new([0; PAGE_LEN]), |(_, page)| page);
                if self.read_uncached(start, &mut page[..]) < PAGE_LEN {
                    return None;
                }
                *entry = Some((start, page));
            }
            let part = bytes.split_off_mut(..bytes.len().min(PAGE_LEN - offset))?;
            part.copy_from_slice(&entry.as_ref()?.1[offset..offset + part.len()]);
            address = address.checked_add(part.len() as u64)?;
        }
        Some(())
    }

    /// A little-endian number of up to eight bytes.
    pub(crate) fn number(&self, address: u64, len: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(address, bytes.get_mut(..usize::try_from(len).ok()?)?)?;
        Some(u64::from_le_bytes(bytes))
    }

    pub(crate) fn word(&self, address: u64) -> Option<u64> {
        self.number(address, 8)
    }

    pub(crate) fn is_code(&self, address: u64) -> bool {
        let code = self.code.get().map_or(&[][..], Vec::as_slice);
        code[..code.partition_point(|code| code.start <= address)].last().is_some_and(|code| code.contains(&address))
    }

    /// Makes the next reads see what a process has changed since.
    pub(crate) fn refresh(&self) {
        self.cache.borrow_mut().fill(None);
    }
}
