//! The hangs that `run` has proved by dumping its program.
//!
//! The program writes blank pages in each file's first chunk, and `run` overwrites those in place.

use crate::wire::{MAX_PAYLOAD_LEN, Reader, Writer};

/// The most lines that are kept of one finding.
const MAX_LINES: usize = 12;

/// One finding of a dump.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Proven {
    /// The run whose file has the page. The page itself does not say.
    pub run: u64,
    /// When the dump was taken.
    pub unix_ns: i64,
    /// Whether it can never end, as a deadlock cannot. A lock that is only held may yet be released.
    pub is_final: bool,
    /// The place of the first task at fault. An empty file is not known.
    pub function: String,
    pub file: String,
    pub line: u32,
    /// A headline, then the details.
    pub text: Vec<String>,
}

#[derive(Debug)]
pub struct DumpV1;

impl DumpV1 {
    pub const NAME: &str = "pollcatch.DumpV1";
    /// Each page begins with this, and has room for one finding.
    pub const MAGIC: &[u8; 8] = b"PROVEN#1";
    pub const PAGES: usize = 4;
    pub const PAGE_LEN: usize = MAX_PAYLOAD_LEN;

    /// A page with this finding, or a blank one.
    pub fn encode(proven: Option<&Proven>) -> Vec<u8> {
        let mut out = Writer(Self::MAGIC.into());
        if let Some(proven) = proven {
            out = out.u8(1 + u8::from(proven.is_final)).u64s(&[proven.unix_ns as u64]);
            out = out.text(&proven.function).text(&proven.file).u32(proven.line);
            for line in proven.text.iter().take(MAX_LINES) {
                let more = Writer::default().text(line).0;
                if out.0.len() + more.len() <= Self::PAGE_LEN {
                    out.0.extend(more);
                }
            }
        }
        out.0.resize(Self::PAGE_LEN, 0);
        out.0
    }

    /// `None` if the bytes are malformed, and `Some(None)` for a blank page.
    pub fn decode(bytes: &[u8]) -> Option<Option<Proven>> {
        let mut input = Reader(bytes.strip_prefix(Self::MAGIC)?);
        let is_final = match input.u8()? {
            0 => return Some(None),
            state => state == 2,
        };
        let (unix_ns, function, file, line) =
            (input.u64()? as i64, input.text()?.into(), input.text()?.into(), input.u32()?);
        let text: Vec<String> =
            std::iter::from_fn(|| input.text().filter(|line| !line.is_empty())).map(Into::into).collect();
        (!text.is_empty()).then_some(Some(Proven { run: 0, unix_ns, is_final, function, file, line, text }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_has_one_length_and_keeps_as_many_lines_as_fit() {
        let proven = Proven {
            run: 0,
            unix_ns: 7,
            is_final: true,
            function: "f".into(),
            file: "a.rs".into(),
            line: 3,
            text: vec!["x".repeat(500); 9],
        };
        let page = DumpV1::encode(Some(&proven));
        assert_eq!((page.len(), DumpV1::decode(&DumpV1::encode(None))), (DumpV1::PAGE_LEN, Some(None)));
        assert_eq!(DumpV1::decode(&page), Some(Some(Proven { text: proven.text[..4].into(), ..proven })));
    }
}
