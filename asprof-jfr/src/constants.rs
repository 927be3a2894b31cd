//! A chunk's constant pools: an index of where each value starts, decoded on demand.

use crate::ThreadState;
use crate::cursor::{Cursor, Text};
use crate::error::{Decoded, Fault};
use crate::header::HEADER_LEN;
use crate::metadata::{Field, MAX_DEPTH, Metadata, Shape};
use foldhash::HashMap;
use std::sync::Arc;

const POOL_RECORD: u64 = 1;
const MAX_CONSTANTS: usize = 1 << 23;

/// Owns a copy of the pools' bytes, so that an unfinished chunk can borrow its predecessor's names.
#[derive(Debug, Default)]
pub(crate) struct Constants {
    pub(crate) metadata: Arc<Metadata>,
    bytes: Vec<u8>,
    /// For each class, from key to offset in `bytes`.
    offsets: Vec<HashMap<u64, u32>>,
    string_class: Option<usize>,
    /// From key to the kernel's id.
    pub(crate) thread_ids: HashMap<u64, u64>,
    /// By the kernel's id.
    pub(crate) thread_names: HashMap<u64, Arc<str>>,
    pub(crate) states: HashMap<u64, ThreadState>,
    pub(crate) event_names: HashMap<u64, Arc<str>>,
}

/// Pooled strings that have been decoded, by class and key, so that each is decoded and stored once.
pub(crate) type TextCache = HashMap<(usize, u64), Option<Arc<str>>>;

impl Constants {
    /// Follows the chain of pools back from the last, at `offset`.
    pub(crate) fn parse(metadata: Arc<Metadata>, mut chunk: &[u8], mut offset: usize) -> Decoded<Constants> {
        const BROKEN_CHAIN: Fault = Fault::Damaged(&"there is no constant pool where one should be");
        let mut constants = Constants { string_class: metadata.find("java.lang.String"), ..Constants::default() };
        constants.offsets.resize_with(metadata.classes.len(), HashMap::default);
        constants.metadata = metadata;
        let mut room = MAX_CONSTANTS;
        loop {
            let (POOL_RECORD, mut pools) = Cursor(chunk.get(offset..).ok_or(BROKEN_CHAIN)?).record()? else {
                return Err(BROKEN_CHAIN);
            };
            let (_start, _duration, distance, _flags) =
                (pools.int()?, pools.int()?, pools.int()? as i64, pools.byte()?);
            constants.index(pools, &mut room)?;
            if distance == 0 {
                break;
            }
            // Each pool must end before the next starts, so no byte is read twice.
            chunk = &chunk[..offset];
            let previous = isize::try_from(distance).ok().and_then(|distance| offset.checked_add_signed(distance));
            offset = previous.filter(|&previous| previous >= HEADER_LEN).ok_or(BROKEN_CHAIN)?;
        }
        constants.decode_small_pools();
        Ok(constants)
    }

    fn index(&mut self, mut pools: Cursor<'_>, room: &mut usize) -> Decoded<()> {
        self.bytes.extend_from_slice(pools.0);
        for _ in 0..pools.count()? {
            let class = self.metadata.index_of(pools.int()?).ok_or(Fault::Damaged(&"a pool has an unknown type"))?;
            let count = pools.count()?;
            *room = room.checked_sub(count).ok_or(Fault::Limit(&"it has more than 8,388,608 constants"))?;
            for _ in 0..count {
                let key = pools.int()?;
                self.offsets[class].entry(key).or_insert((self.bytes.len() - pools.0.len()) as u32);
                self.metadata.skip_value(self.metadata.classes[class].shape, class, &mut pools, 0)?;
            }
        }
        if pools.0.is_empty() { Ok(()) } else { Err(Fault::Damaged(&"a pool ends before its record does")) }
    }

    fn decode_small_pools(&mut self) {
        let mut cache = TextCache::default();
        let (mut thread_ids, mut thread_names) = (HashMap::default(), HashMap::default());
        for (class, key, thread) in self.entries("java.lang.Thread") {
            let id =
                self.metadata.field(class, thread, "osThreadId").and_then(|(_, mut id)| id.int().ok()).unwrap_or(key);
            let mut name = |field: &str| self.field_text(class, thread, field, &mut cache, 0);
            thread_ids.insert(key, id);
            thread_names.extend(name("javaName").or_else(|| name("osName")).map(|name| (id, name)));
        }
        let mut names = |pool: &str| -> HashMap<u64, Arc<str>> {
            let named = |(class, key, _)| Some((key, self.pooled_text(class, key, &mut cache, 0)?));
            self.entries(pool).filter_map(named).collect()
        };
        let states =
            names("jdk.types.ThreadState").iter().map(|(&key, name)| (key, ThreadState::named(name))).collect();
        (self.event_names, self.states) = (names("profiler.types.UserEventType"), states);
        (self.thread_ids, self.thread_names) = (thread_ids, thread_names);
    }

    fn entries(&self, class_name: &str) -> impl Iterator<Item = (usize, u64, Cursor<'_>)> {
        let pool = move |class: usize| {
            self.offsets[class].keys().filter_map(move |&key| Some((class, key, self.get(class, key)?)))
        };
        self.metadata.find(class_name).into_iter().flat_map(pool)
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn get(&self, class: usize, key: u64) -> Option<Cursor<'_>> {
        Some(Cursor(self.bytes.get(*self.offsets.get(class)?.get(&key)? as usize..)?))
    }

    /// The text of an object's field. A class or a symbol stands for its name.
    pub(crate) fn field_text(
        &self,
        class: usize,
        object: Cursor<'_>,
        name: &str,
        cache: &mut TextCache,
        depth: u32,
    ) -> Option<Arc<str>> {
        let (field, value) = self.metadata.field(class, object, name)?;
        self.text(field, value, cache, depth)
    }

    fn text(&self, field: &Field, mut value: Cursor<'_>, cache: &mut TextCache, depth: u32) -> Option<Arc<str>> {
        match field {
            Field { array: true, .. } => None,
            Field { pooled: true, .. } => self.pooled_text(field.class, value.int().ok()?, cache, depth + 1),
            _ => self.value_text(field.class, value, cache, depth + 1),
        }
    }

    fn pooled_text(&self, class: usize, key: u64, cache: &mut TextCache, depth: u32) -> Option<Arc<str>> {
        if let Some(text) = cache.get(&(class, key)) {
            return text.clone();
        }
        let text = self.value_text(class, self.get(class, key)?, cache, depth);
        cache.insert((class, key), text.clone());
        text
    }

    fn value_text(&self, class: usize, mut value: Cursor<'_>, cache: &mut TextCache, depth: u32) -> Option<Arc<str>> {
        let described = &self.metadata.classes[class];
        match described.shape {
            _ if depth > MAX_DEPTH => None,
            Shape::Text => match value.text().ok()? {
                Text::Pooled(key) => self.pooled_text(self.string_class?, key, cache, depth + 1),
                text => text.decode(),
            },
            _ => {
                let name = if described.position("string").is_some() { "string" } else { "name" };
                self.field_text(class, value, name, cache, depth)
            }
        }
    }
}
