//! JFR's integers, strings and records.

use crate::error::{Decoded, Fault};
use std::sync::Arc;

const CUT_SHORT: Fault = Fault::Damaged(&"a value runs past its record");
const MAX_NAME_LEN: usize = 16 << 10;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor<'a>(pub(crate) &'a [u8]);

#[derive(Clone, Copy)]
pub(crate) enum Text<'a> {
    Null,
    Pooled(u64),
    Utf8(&'a [u8]),
    /// One integer for each unit.
    Utf16(&'a [u8]),
    Latin1(&'a [u8]),
}

impl<'a> Cursor<'a> {
    #[inline]
    pub(crate) fn bytes(&mut self, len: usize) -> Decoded<&'a [u8]> {
        self.0.split_off(..len).ok_or(CUT_SHORT)
    }

    #[inline]
    pub(crate) fn byte(&mut self) -> Decoded<u8> {
        self.0.split_off_first().copied().ok_or(CUT_SHORT)
    }

    #[inline(always)]
    pub(crate) fn int(&mut self) -> Decoded<u64> {
        if let [byte @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok((*byte).into());
        }
        let word = self.0.first_chunk().map_or(u64::MAX, |word| u64::from_le_bytes(*word));
        let last_bytes = !word & 0x8080_8080_8080_8080;
        if last_bytes == 0 {
            // Through a copy, so that the cursor can stay in registers.
            let mut copy = *self;
            return copy.int_by_bytes().inspect(|_| *self = copy);
        }
        // Keeps the bytes up to the first last one, then closes the gaps between their 7-bit groups.
        self.0 = &self.0[last_bytes.trailing_zeros() as usize / 8 + 1..];
        let word = word & (last_bytes ^ (last_bytes - 1));
        let word = (word & 0x007f_007f_007f_007f) | (word & 0x7f00_7f00_7f00_7f00) >> 1;
        let word = (word & 0x0000_3fff_0000_3fff) | (word & 0x3fff_0000_3fff_0000) >> 2;
        Ok((word & 0x0000_0000_0fff_ffff) | (word & 0x0fff_ffff_0000_0000) >> 4)
    }

    #[inline]
    fn int_by_bytes(&mut self) -> Decoded<u64> {
        let mut value = 0;
        for shift in (0..56).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Ok(value | u64::from(self.byte()?) << 56)
    }

    /// A count of things that take a byte or more each, so that a loop over it is as bounded as the input.
    #[inline(always)]
    pub(crate) fn count(&mut self) -> Decoded<usize> {
        let count = self.int()?;
        usize::try_from(count).ok().filter(|&count| count <= self.0.len()).ok_or(CUT_SHORT)
    }

    #[inline]
    pub(crate) fn text(&mut self) -> Decoded<Text<'a>> {
        let counted = |cursor: &mut Cursor<'a>| cursor.count().and_then(|len| cursor.bytes(len));
        Ok(match self.byte()? {
            0 => Text::Null,
            1 => Text::Utf8(&[]),
            2 => Text::Pooled(self.int()?),
            3 => Text::Utf8(counted(self)?),
            4 => {
                let units = self.count()?;
                let start = self.0;
                for _ in 0..units {
                    self.int().map(drop)?;
                }
                Text::Utf16(&start[..start.len() - self.0.len()])
            }
            5 => Text::Latin1(counted(self)?),
            _ => return Err(Fault::Damaged(&"a string has an unknown encoding")),
        })
    }

    /// A string that is stored as bytes, whatever they encode.
    #[inline(always)]
    pub(crate) fn raw_text(&mut self) -> Decoded<&'a [u8]> {
        match self.byte()? {
            0 | 1 => Ok(&[]),
            3 | 5 => self.count().and_then(|len| self.bytes(len)),
            _ => Err(Fault::Damaged(&"its payload is not bytes")),
        }
    }

    /// The next record's type, and its fields.
    #[inline(always)]
    pub(crate) fn record(&mut self) -> Decoded<(u64, Cursor<'a>)> {
        let before = self.0.len();
        let len = usize::try_from(self.int()?).ok().and_then(|len| len.checked_sub(before - self.0.len()));
        let body = len.and_then(|len| self.0.split_off(..len));
        let mut fields = Cursor(body.ok_or(Fault::Damaged(&"a record's size is impossible"))?);
        Ok((fields.int()?, fields))
    }
}

impl Text<'_> {
    /// `None` for a null or a pooled string.
    pub(crate) fn decode(self) -> Option<Arc<str>> {
        let cut = |bytes: &[u8]| bytes.len().min(MAX_NAME_LEN);
        Some(match self {
            Text::Null | Text::Pooled(_) => return None,
            Text::Utf8(bytes) => String::from_utf8_lossy(&bytes[..cut(bytes)]).into(),
            Text::Latin1(bytes) => bytes[..cut(bytes)].iter().map(|&byte| char::from(byte)).collect::<String>().into(),
            Text::Utf16(bytes) => {
                let mut units = Cursor(&bytes[..cut(bytes)]);
                let units: Vec<u16> = std::iter::from_fn(|| units.int().ok().map(|unit| unit as u16)).collect();
                String::from_utf16_lossy(&units).into()
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_may_be_padded_and_the_ninth_byte_is_whole() {
        assert_eq!(Cursor(&[0x85, 0x80, 0x80, 0x80, 0x00]).int().unwrap(), 5);
        assert_eq!(Cursor(&[0xff; 9]).int().unwrap(), u64::MAX);
        assert!(Cursor(&[0x80]).int().is_err());
    }

    #[test]
    fn the_fast_path_agrees_with_the_plain_one() {
        for len in 1..=9 {
            for fill in [0x80, 0xd5, 0xaa, 0xff] {
                let bytes: Vec<u8> =
                    (1..=12).map(|place| if place == len { fill & 0x7f } else { fill ^ place }).collect();
                let (mut fast, mut plain) = (Cursor(&bytes), Cursor(&bytes));
                assert_eq!((fast.int().unwrap(), fast.0), (plain.int_by_bytes().unwrap(), plain.0));
            }
        }
    }

    #[test]
    fn every_string_encoding_decodes() {
        let decode = |bytes: &[u8]| Cursor(bytes).text().unwrap().decode();
        assert_eq!(decode(&[0]), None);
        assert_eq!(decode(&[1]).as_deref(), Some(""));
        for bytes in [&[3, 2, 0xc3, 0xa9][..], &[4, 1, 0xe9, 0x01], &[5, 1, 0xe9]] {
            assert_eq!(decode(bytes).as_deref(), Some("é"));
        }
        assert!(Cursor(&[3, 0xff, 0xff, 0x7f]).text().is_err());
    }
}
