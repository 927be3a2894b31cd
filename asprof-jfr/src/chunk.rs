//! One chunk, and the walks over its events.

use crate::constants::{Constants, TextCache};
use crate::cursor::Cursor;
use crate::error::{Decoded, Fault};
use crate::header::{HEADER_LEN, Header};
use crate::metadata::{Field, Shape};
use crate::{Allocation, Error, Sample, StackId, Stacks, UserEvent};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// How `asprof` marks a span, whose payload starts with its nanoseconds as a little-endian `u64`.
const SPAN_SUFFIX: &str = "/span.v1";

/// A self-contained part of a recording. Its events are not in order of time.
///
/// Each walk over the events yields an error for a record that it cannot read, and ends if it cannot find the next.
pub struct Chunk<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) offset: u64,
    pub(crate) header: Header,
    /// With 32 bits after the point.
    pub(crate) nanos_per_tick: i64,
    pub(crate) constants: &'a Constants,
}

impl std::fmt::Debug for Chunk<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Chunk").field("offset", &self.offset).field("header", &self.header).finish_non_exhaustive()
    }
}

/// The wanted fields of an event.
struct Values<'a, const N: usize> {
    /// Which of the wanted types the event has.
    kind: usize,
    /// In the order asked for, and 0 where the type lacks one.
    ints: [u64; N],
    /// The wanted field that is a string, if there is one.
    bytes: &'a [u8],
}

/// How to read a wanted type.
#[derive(Clone)]
struct Layout<'a> {
    id: u64,
    kind: usize,
    steps: Vec<Step<'a>>,
    /// If the wanted fields come first and in order, as async-profiler has them: how many are integers, and whether a
    /// string follows.
    in_order: Option<(usize, bool)>,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    /// Into this place of `Values::ints`.
    Int(usize),
    Text,
    Skip(&'a Field),
}

impl<'a> Chunk<'a> {
    /// Where the chunk starts in the input.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Its bytes. Those of a finished chunk are a recording by themselves.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// False for the tail of a file that was cut short, is still being written, or whose process was killed.
    ///
    /// Such a chunk has lost some events. It borrows its names and stacks from the chunk before it.
    pub fn is_finished(&self) -> bool {
        self.header.finished
    }

    /// Whether the chunk carries on the recording of the one before it, with no gap.
    pub fn continues_previous(&self) -> bool {
        self.header.continues
    }

    /// The start, in nanoseconds since the Unix epoch.
    pub fn start_unix_ns(&self) -> i64 {
        self.header.start_ns
    }

    /// The start, in ticks.
    pub fn start_ticks(&self) -> i64 {
        self.header.start_ticks
    }

    /// The time that the chunk covers. It is zero if the chunk was never finished.
    pub fn duration(&self) -> Duration {
        Duration::from_nanos(self.header.duration_ns.unsigned_abs())
    }

    /// The rate of the clock. A chunk too short to have measured it takes the rate of the one that it continues.
    pub fn ticks_per_second(&self) -> u64 {
        self.header.ticks_per_second.unsigned_abs()
    }

    /// An event's time, in nanoseconds since the Unix epoch.
    #[inline]
    pub fn unix_ns(&self, ticks: i64) -> i64 {
        let elapsed = i128::from(ticks.wrapping_sub(self.header.start_ticks)) * i128::from(self.nanos_per_tick);
        self.header.start_ns.wrapping_add((elapsed >> 32) as i64)
    }

    /// The name of a thread that has an event here. One that exited before the chunk ended is `[tid=N]`.
    pub fn thread_name(&self, thread_id: u64) -> Option<&'a Arc<str>> {
        self.constants.thread_names.get(&thread_id)
    }

    /// A decoder for the stacks that events name.
    pub fn stacks(&self) -> Stacks<'a> {
        Stacks::new(self.constants, self.offset)
    }

    /// CPU and wall-clock samples.
    pub fn samples(&self) -> impl Iterator<Item = Result<Sample, Error>> + Clone {
        let fields = ["startTime", "sampledThread", "stackTrace", "state", "samples"];
        let (mut thread_id, mut state_of) = (self.thread_ids(), memo(|key| self.constants.states.get(&key).copied()));
        self.events(
            &["jdk.ExecutionSample", "profiler.WallClockSample"],
            fields,
            #[inline(always)]
            move |values| {
                let [ticks, thread, stack, state, count] = values.ints;
                Ok(Sample {
                    ticks: ticks as i64,
                    thread_id: thread_id(thread),
                    stack: StackId(stack),
                    state: state_of(state),
                    count: (count as u32).max(1),
                })
            },
        )
    }

    /// Custom events.
    pub fn user_events(&self) -> impl Iterator<Item = Result<UserEvent<'a>, Error>> {
        let (names, mut thread_id) = (&self.constants.event_names, self.thread_ids());
        let mut names_of = memo(move |key| {
            let name: &'a str = names.get(&key).map_or("", |name| name);
            (name, name.strip_suffix(SPAN_SUFFIX))
        });
        self.events(
            &["profiler.UserEvent"],
            ["startTime", "eventThread", "type", "data"],
            #[inline(always)]
            move |values| {
                let [ticks, thread, name, _] = values.ints;
                let data = values.bytes;
                let (name, span_name) = names_of(name);
                let (name, data, span) = match (span_name, data.split_first_chunk()) {
                    (Some(name), Some((nanos, data))) => {
                        (name, data, Some(Duration::from_nanos(u64::from_le_bytes(*nanos))))
                    }
                    _ => (name, data, None),
                };
                Ok(UserEvent { ticks: ticks as i64, thread_id: thread_id(thread), name, data, span })
            },
        )
    }

    /// Native allocations and frees.
    pub fn allocations(&self) -> impl Iterator<Item = Result<Allocation, Error>> {
        let fields = ["startTime", "eventThread", "stackTrace", "address", "size"];
        let mut thread_id = self.thread_ids();
        self.events(&["profiler.Malloc", "profiler.Free"], fields, move |values| {
            let [ticks, thread, stack, address, size] = values.ints;
            let size = (values.kind == 0).then_some(size);
            Ok(Allocation { ticks: ticks as i64, thread_id: thread_id(thread), stack: StackId(stack), address, size })
        })
    }

    /// The `jdk.ActiveSetting` events, by name. async-profiler writes them in a recording's first chunk only.
    pub fn settings(&self) -> Result<BTreeMap<Arc<str>, Arc<str>>, Error> {
        let metadata = &self.constants.metadata;
        let (mut settings, mut cache) = (BTreeMap::new(), TextCache::default());
        let Some(class) = metadata.find("jdk.ActiveSetting") else { return Ok(settings) };
        for record in self.records() {
            let (id, fields) = record?;
            if id == metadata.classes[class].id {
                let mut text = |name: &str| self.constants.field_text(class, fields, name, &mut cache, 0);
                settings.extend(text("name").zip(text("value")));
            }
        }
        Ok(settings)
    }

    /// How many events of each type there are, as the JDK's `jfr summary` counts them.
    pub fn event_counts(&self) -> Result<BTreeMap<&'a str, u64>, Error> {
        let metadata = &self.constants.metadata;
        let mut counts = vec![0; metadata.classes.len()];
        for record in self.records() {
            // Types 0 and 1 are the metadata and the pools.
            if let (id @ 2.., _) = record?
                && let Some(class) = metadata.index_of(id)
            {
                counts[class] += 1;
            }
        }
        let named = metadata.classes.iter().map(|class| &*class.name).zip(counts);
        Ok(named.filter(|&(_, count)| count > 0).collect())
    }

    /// async-profiler's keys are the ids themselves, which serves where the pool is missing.
    fn thread_ids(&self) -> impl FnMut(u64) -> u64 + Clone {
        memo(|key| self.constants.thread_ids.get(&key).copied().unwrap_or(key))
    }

    #[cold]
    fn error(&self, fault: Fault, remaining: &[u8]) -> Error {
        let position = (remaining.as_ptr() as usize).wrapping_sub(self.bytes.as_ptr() as usize);
        fault.at(self.offset.wrapping_add(position as u64), "an event")
    }

    fn records(&self) -> impl Iterator<Item = Result<(u64, Cursor<'a>), Error>> {
        let mut input = Cursor(&self.bytes[HEADER_LEN..]);
        std::iter::from_fn(move || self.next_record(&mut input))
    }

    #[inline(always)]
    fn next_record(&self, input: &mut Cursor<'a>) -> Option<Result<(u64, Cursor<'a>), Error>> {
        let start = Some(input.0).filter(|start| !start.is_empty())?;
        match input.record() {
            Ok(record) => Some(Ok(record)),
            Err(fault) => {
                *input = Cursor::default();
                // An unfinished chunk may well end inside a record.
                self.header.finished.then(|| Err(self.error(fault, start)))
            }
        }
    }

    fn events<T, const N: usize>(
        &self,
        types: &[&str],
        wanted: [&str; N],
        mut build: impl FnMut(&Values<'a, N>) -> Decoded<T> + Clone,
    ) -> impl Iterator<Item = Result<T, Error>> + Clone {
        let metadata = &self.constants.metadata;
        let layout = |(kind, name): (usize, &&str)| {
            let class = &metadata.classes[metadata.find(name)?];
            let positions = wanted.map(|field| class.position(field));
            let step = |(index, field): (usize, &'a Field)| match (
                positions.iter().position(|&position| position == Some(index)),
                field.shape,
                field.array,
            ) {
                (Some(slot), Shape::Int, false) => Step::Int(slot),
                (Some(_), Shape::Text, false) => Step::Text,
                _ => Step::Skip(field),
            };
            let last_wanted = positions.into_iter().flatten().max()?;
            let steps: Vec<Step<'a>> = class.fields[..=last_wanted].iter().enumerate().map(step).collect();
            let ints = (0..).zip(&steps).take_while(|(at, step)| matches!(step, Step::Int(slot) if slot == at)).count();
            let in_order = matches!(steps[ints..], [] | [Step::Text]).then_some((ints, ints < steps.len()));
            Some(Layout { id: class.id, kind, steps, in_order })
        };
        let layouts: Vec<Layout<'a>> = types.iter().enumerate().filter_map(layout).collect();
        let mut input = Cursor(&self.bytes[HEADER_LEN..]);
        std::iter::from_fn(
            #[inline(always)]
            move || loop {
                let (id, fields) = match self.next_record(&mut input)? {
                    Ok(record) => record,
                    Err(error) => return Some(Err(error)),
                };
                if let Some(layout) = layouts.iter().find(|layout| layout.id == id) {
                    let values = match self.decode_in_order(layout, fields, input) {
                        Some(values) => Ok(values),
                        None => self.decode(layout, fields),
                    };
                    let event = values.and_then(|values| build(&values));
                    return Some(event.map_err(|fault| self.error(fault, fields.0)));
                }
            },
        )
    }

    /// The quick way, in which values stay in registers. `rest` is what follows the record.
    #[inline(always)]
    fn decode_in_order<const N: usize>(
        &self,
        layout: &Layout<'a>,
        fields: Cursor<'a>,
        rest: Cursor<'a>,
    ) -> Option<Values<'a, N>> {
        let (count, has_text) = layout.in_order?;
        // An integer is read a word at a time, so the cursor goes on past the record.
        let mut input = Cursor(&self.bytes[self.bytes.len() - rest.0.len() - fields.0.len()..]);
        let mut ints = [0; N];
        for (slot, int) in ints.iter_mut().enumerate() {
            if slot < count {
                *int = input.int().ok()?;
            }
        }
        let bytes = if has_text { input.raw_text().ok()? } else { &[] };
        (input.0.len() >= rest.0.len()).then_some(Values { kind: layout.kind, ints, bytes })
    }

    #[inline(never)]
    fn decode<const N: usize>(&self, layout: &Layout<'a>, mut input: Cursor<'a>) -> Decoded<Values<'a, N>> {
        let mut values = Values { kind: layout.kind, ints: [0; N], bytes: &[] };
        for step in &layout.steps {
            match *step {
                Step::Int(slot) => values.ints[slot] = input.int()?,
                Step::Text => values.bytes = input.raw_text()?,
                Step::Skip(field) => self.constants.metadata.skip_field(field, &mut input, 0)?,
            }
        }
        Ok(values)
    }
}

/// Remembers the last answer, since neighbouring events mostly have the same thread, state and name.
#[inline(always)]
fn memo<T: Copy>(look_up: impl Fn(u64) -> T + Clone) -> impl FnMut(u64) -> T + Clone {
    let mut last = (0, look_up(0));
    move |key| {
        if key != last.0 {
            last = (key, look_up(key));
        }
        last.1
    }
}
