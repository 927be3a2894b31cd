//! The bytes that a reader holds.
//!
//! A `Vec` would be zeroed before each read, and faulted in a small page at a time. That takes longer than the read.

use memmap2::MmapMut;
use std::io::{self, Read};
use std::ops::Range;

/// Room costs nothing until it is filled, and this is enough for most chunks.
const LEAST_ROOM: usize = 64 << 20;
/// A huge page is zeroed whole, which a shorter read does not repay.
#[cfg(target_os = "linux")]
const LONG_READ: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Buffer {
    room: Option<MmapMut>,
    held: Range<usize>,
}

impl Buffer {
    fn room(&self) -> &[u8] {
        self.room.as_deref().unwrap_or_default()
    }

    pub(crate) fn held(&self) -> &[u8] {
        &self.room()[self.held.clone()]
    }

    /// Stops holding the first `len` bytes, and returns them.
    pub(crate) fn pass(&mut self, len: usize) -> &[u8] {
        self.held.start += len;
        &self.room()[self.held.start - len..self.held.start]
    }

    /// Reads until it holds `len` bytes. Returns false if the input ends first. It grows only as bytes arrive.
    pub(crate) fn fill(&mut self, input: &mut impl Read, len: usize) -> io::Result<bool> {
        while self.held.len() < len {
            let room = match &mut self.room {
                Some(room) if self.held.len() < room.len() => room,
                old => {
                    let mut room = MmapMut::map_anon(LEAST_ROOM.max(self.held.len().saturating_mul(2)))?;
                    for old in old.iter() {
                        room[..old.len()].copy_from_slice(old);
                    }
                    old.insert(room)
                }
            };
            if self.held.start > 0 {
                room.copy_within(self.held.clone(), 0);
                self.held = 0..self.held.len();
            }
            #[cfg(target_os = "linux")]
            if len - self.held.end >= LONG_READ {
                let _ = room.advise(memmap2::Advice::HugePage);
            }
            let end = len.min(room.len());
            match input.read(&mut room[self.held.end..end]) {
                Ok(0) => return Ok(false),
                Ok(read) => self.held.end = end.min(self.held.end.saturating_add(read)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_held_outlasts_growth_and_the_end_of_the_input() {
        let (mut buffer, mut input) = (Buffer::default(), b"abc".chain(io::repeat(7).take(LEAST_ROOM as u64)));
        assert!(buffer.fill(&mut input, 2).unwrap());
        assert_eq!(buffer.pass(1), b"a");
        assert!(!buffer.fill(&mut input, usize::MAX).unwrap());
        let held = buffer.held();
        assert_eq!((held.len(), &held[..3], &held[LEAST_ROOM - 1..]), (LEAST_ROOM + 2, &b"bc\x07"[..], &[7; 3][..]));
    }
}
