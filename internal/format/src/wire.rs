//! Little-endian fields, as every payload writes them.

use crate::poll::Activity;

/// The most bytes in an event.
pub const MAX_PAYLOAD_LEN: usize = 2048;
/// The most bytes kept of a label, a location or a name, so that any payload fits an event.
const MAX_TEXT_LEN: usize = 512;

pub(super) const ACTIVITIES: [Activity; 4] =
    [Activity::Unknown, Activity::Blocked, Activity::OnCpu, Activity::Descheduled];

/// The longest start of the text that has at most `len` bytes.
pub fn prefix(text: &str, len: usize) -> &str {
    (0..=len.min(text.len())).rev().find_map(|end| text.get(..end)).unwrap_or_default()
}

/// A value's place in a table, which is how a payload names it.
pub(super) fn code<T: PartialEq>(table: &[T], value: &T) -> u8 {
    table.iter().position(|candidate| candidate == value).unwrap_or(0) as u8
}

/// Puts entries into as few payloads as hold them, each starting with `head`.
pub(super) fn pack(head: &[u8], entries: impl IntoIterator<Item = Vec<u8>>) -> Vec<Vec<u8>> {
    let mut payloads: Vec<Vec<u8>> = Vec::new();
    for entry in entries {
        match payloads.last_mut().filter(|last| last.len() + entry.len() <= MAX_PAYLOAD_LEN) {
            Some(last) => last.extend(entry),
            None => payloads.push([head, &entry].concat()),
        }
    }
    payloads
}

#[derive(Debug, Default)]
pub struct Writer(pub(crate) Vec<u8>);

impl Writer {
    pub fn u8(mut self, value: u8) -> Writer {
        self.0.push(value);
        self
    }

    pub fn u32(mut self, value: u32) -> Writer {
        self.0.extend(value.to_le_bytes());
        self
    }

    pub fn u64s(mut self, values: &[u64]) -> Writer {
        self.0.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        self
    }

    /// Seven bits to a byte, the lowest first.
    pub fn ints(mut self, values: &[u64]) -> Writer {
        for &(mut value) in values {
            while value >= 0x80 {
                self.0.push(value as u8 | 0x80);
                value >>= 7;
            }
            self.0.push(value as u8);
        }
        self
    }

    pub fn text(mut self, text: &str) -> Writer {
        let text = prefix(text, MAX_TEXT_LEN);
        self.0.extend((text.len() as u16).to_le_bytes());
        self.0.extend(text.as_bytes());
        self
    }
}

/// Bytes left over at the end are ignored, so a version can gain fields there.
#[derive(Debug)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn int(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.u8()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    pub fn ints<const N: usize>(&mut self) -> Option<[u64; N]> {
        let mut values = [0; N];
        for value in values.iter_mut() {
            self.int().map(|read| *value = read)?;
        }
        Some(values)
    }

    /// A count, then that many items.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.int()?).map(|_| item(self)).collect()
    }

    pub fn text(&mut self) -> Option<&'a str> {
        let len = u16::from_le_bytes(self.array()?);
        str::from_utf8(self.0.split_off(..usize::from(len))?).ok()
    }
}
