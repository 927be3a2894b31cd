//! Splits the input into chunks, and finds the next one after damage.

use crate::buffer::Buffer;
use crate::constants::Constants;
use crate::cursor::Cursor;
use crate::error::{Decoded, Fault};
use crate::header::{HEADER_LEN, Header};
use crate::metadata::{self, Metadata};
use crate::{Chunk, Error, ErrorKind};
use std::io::Read;
use std::sync::Arc;

/// The magic number, major version 2, and the high byte of the minor version.
const START: &[u8] = b"FLR\0\0\x02\0";
const MAX_CHUNK_LEN: usize = 1 << 30;
const MAX_SEARCH_LEN: usize = 64 << 20;
const MAX_ERRORS: u32 = 64;

/// Reads chunks from a file or a stream, holding one at a time.
pub struct Reader<R> {
    input: R,
    buffer: Buffer,
    /// Where the bytes that are held start in the input.
    offset: u64,
    /// The input has ended or failed. A failure is reported after the chunks that precede it.
    ended: Option<Result<(), std::io::Error>>,
    done: bool,
    /// The last call failed, so the next chunk must be searched for.
    lost: bool,
    errors: u32,
    previous: Option<Header>,
    constants: Constants,
    /// The bytes that `constants.metadata` came from. Successive chunks seldom differ in them.
    metadata_bytes: Vec<u8>,
}

impl<R> std::fmt::Debug for Reader<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reader").field("offset", &self.offset).finish_non_exhaustive()
    }
}

impl<R: Read> Reader<R> {
    /// Reads from `input`, which needs no buffering.
    pub fn new(input: R) -> Reader<R> {
        Reader {
            input,
            buffer: Buffer::default(),
            offset: 0,
            ended: None,
            done: false,
            lost: false,
            errors: 0,
            previous: None,
            constants: Constants::default(),
            metadata_bytes: Vec::new(),
        }
    }

    /// The next chunk, or `None` at the end.
    ///
    /// An error is about one stretch of the input. Call again to go on with whatever is whole after it; the calls
    /// always reach `None`.
    pub fn next_chunk(&mut self) -> Result<Option<Chunk<'_>>, Error> {
        if self.done {
            return Ok(None);
        }
        match self.advance() {
            Ok(Some(header)) => {
                let offset = self.offset;
                let nanos_per_tick = (1_000_000_000 << 32) / header.ticks_per_second.max(1);
                self.offset += header.len as u64;
                self.previous = header.finished.then_some(header);
                Ok(Some(Chunk {
                    bytes: self.buffer.pass(header.len),
                    offset,
                    header,
                    nanos_per_tick,
                    constants: &self.constants,
                }))
            }
            Ok(None) => {
                self.done = true;
                self.input_error().map_or(Ok(None), Err)
            }
            Err(error) => {
                (self.lost, self.previous) = (true, None);
                // Cut chunks are the ordinary remains of killed processes, and are cheap to pass.
                self.errors += u32::from(error.kind() != ErrorKind::Unfinished);
                Err(if self.done { self.input_error().unwrap_or(error) } else { error })
            }
        }
    }

    fn input_error(&mut self) -> Option<Error> {
        let error = self.ended.take()?.err()?;
        Some(Error::new(ErrorKind::Io, self.offset + self.held().len() as u64, format!("cannot read: {error}")))
    }

    fn give_up(&mut self, kind: ErrorKind, message: &'static str) -> Error {
        self.done = true;
        Error::new(kind, self.offset, message)
    }

    fn advance(&mut self) -> Result<Option<Header>, Error> {
        if self.errors >= MAX_ERRORS {
            return Err(self.give_up(ErrorKind::Limit, "the rest was not read, after 64 damaged stretches"));
        }
        if std::mem::take(&mut self.lost) {
            match self.find_next_start(self.held().len() + MAX_SEARCH_LEN) {
                Some(distance) => self.pass(distance),
                None => {
                    return Err(self.give_up(ErrorKind::Limit, "the rest was not read: 64 MiB from here hold no chunk"));
                }
            }
        }
        let bytes = self.fill(HEADER_LEN);
        match (
            bytes.first_chunk::<HEADER_LEN>().copied(),
            bytes.is_empty(),
            bytes.starts_with(START),
            bytes.starts_with(b"FLR\0"),
        ) {
            (Some(header), _, true, _) => self.read_chunk(Header::parse(&header, self.previous.as_ref())).map(Some),
            (None, _, true, _) => Err(self.unfinished()),
            (_, true, ..) if self.offset == 0 => Err(self.give_up(ErrorKind::NotJfr, "the input is empty")),
            (_, true, ..) => Ok(None),
            (.., true) if self.offset == 0 => Err(self.give_up(ErrorKind::NotJfr, "only version 2 of JFR can be read")),
            _ if self.offset == 0 => {
                Err(self.give_up(ErrorKind::NotJfr, "this is not a JFR recording, which starts with `FLR`"))
            }
            _ => Err(Error::new(ErrorKind::StrayBytes, self.offset, "bytes that are not a chunk were skipped")),
        }
    }

    fn read_chunk(&mut self, mut header: Header) -> Result<Header, Error> {
        let offset = self.offset;
        if header.finished {
            if header.len > MAX_CHUNK_LEN {
                return Err(Fault::Limit(&"it claims more than 1 GiB").at(offset, "the chunk"));
            }
            let in_chunk = |offset: usize| (HEADER_LEN..header.len).contains(&offset);
            if !in_chunk(header.pool_offset) || !in_chunk(header.metadata_offset) || header.ticks_per_second <= 0 {
                return Err(Fault::Damaged(&"its header is impossible").at(offset, "the chunk"));
            }
            if self.fill(header.len).len() >= header.len {
                match self.read_tables(&header) {
                    Ok(()) => return Ok(header),
                    // Unless another chunk starts inside this one, it was not merely cut short.
                    Err(fault) if self.find_next_start(header.len).is_none_or(|next| next >= header.len) => {
                        return Err(fault.at(offset, "the chunk"));
                    }
                    Err(_) => self.errors += 1,
                }
            }
        }
        if !header.continues {
            return Err(self.unfinished());
        }
        let len = self.find_next_start(MAX_CHUNK_LEN);
        header.len = len.ok_or_else(|| self.give_up(ErrorKind::Limit, "an unfinished chunk has more than 1 GiB"))?;
        header.finished = false;
        if header.len < HEADER_LEN { Err(self.unfinished()) } else { Ok(header) }
    }

    fn unfinished(&self) -> Error {
        let message = "a chunk is unfinished or cut short, so its events have no names or stacks; its process has \
                       yet to flush or stop the recording, or was killed before it did";
        Error::new(ErrorKind::Unfinished, self.offset, message)
    }

    fn read_tables(&mut self, header: &Header) -> Decoded<()> {
        let chunk = &self.buffer.held()[..header.len];
        let (0, mut record) = Cursor(&chunk[header.metadata_offset..]).record()? else {
            return Err(Fault::Damaged(&"there is no metadata where it should be"));
        };
        if record.0.len() > metadata::MAX_LEN {
            return Err(Fault::Limit(&"its metadata has more than 16 MiB"));
        }
        let (_start, _duration, _id) = (record.int()?, record.int()?, record.int()?);
        let unchanged = !record.0.is_empty() && record.0 == self.metadata_bytes;
        let metadata =
            if unchanged { Arc::clone(&self.constants.metadata) } else { Arc::new(Metadata::parse(record)?) };
        self.constants = Constants::parse(metadata, chunk, header.pool_offset)?;
        record.0.clone_into(&mut self.metadata_bytes);
        Ok(())
    }

    /// The distance to the start of the next chunk, or to the end of the input, if that is within about `limit`.
    fn find_next_start(&mut self, limit: usize) -> Option<usize> {
        let mut from = 1;
        loop {
            let wanted = from + (1 << 16);
            let bytes = self.fill(wanted);
            let window = bytes.get(from..wanted.min(bytes.len())).unwrap_or_default();
            match memchr::memmem::find(window, START) {
                Some(position) => return Some(from + position),
                None if bytes.len() < wanted => return Some(bytes.len()),
                None if wanted > limit => return None,
                None => from = wanted - START.len(),
            }
        }
    }

    fn held(&self) -> &[u8] {
        self.buffer.held()
    }

    fn pass(&mut self, len: usize) {
        self.buffer.pass(len);
        self.offset += len as u64;
    }

    /// Holds at least `len` bytes, unless the input ends first.
    fn fill(&mut self, len: usize) -> &[u8] {
        if self.ended.is_none() {
            match self.buffer.fill(&mut self.input, len) {
                Ok(true) => {}
                result => self.ended = Some(result.map(drop)),
            }
        }
        self.held()
    }
}
