//! A snapshot of where tasks wait, as a `Catcher` writes it: in as many events as it takes.

use super::names::{Names, NamesWriter};
use super::wire::{Reader, Writer, code, pack};
use crate::poll::Span;
use crate::snapshot::{
    Await, EndedAwaits, Histogram, Joins, Limit, Parked, RequestAwait, RequestCounts, RequestState, SlowRequest,
    Snapshot, Taken, WaitEnd, Waited,
};
use pollcatch_stacks::Stack;
use std::sync::Arc;

const JOINS: [Joins; 6] = [Joins::Nothing, Joins::Task, Joins::Job, Joins::QueuedJob, Joins::Unseen, Joins::Unwakeable];
const STATES: [RequestState; 3] = [RequestState::Ended, RequestState::Abandoned, RequestState::Open];
/// The first byte of each kind of entry.
const NOTHING: u8 = 0;
const PARKED: u8 = 1;
const WAITED: u8 = 2;
const TAKEN: u8 = 3;
const JOB: u8 = 4;
const ENDED: u8 = 5;
const REQUESTS: u8 = 6;
const SLOW_REQUEST: u8 = 7;
/// The most buckets in one entry, so that it fits an event.
const MAX_BUCKETS: usize = 96;

#[derive(Debug)]
pub struct AwaitsV2;

fn entry(kind: u8, ints: &[u64]) -> Writer {
    Writer::default().u8(kind).ints(ints)
}

fn micros(nanos: u64) -> u64 {
    nanos / 1000
}

fn nanos(micros: u64) -> u64 {
    micros.saturating_mul(1000)
}

fn write_buckets(mut out: Writer, buckets: &[(u64, u64)]) -> Writer {
    out = out.ints(&[buckets.len() as u64]);
    for &(length, count) in buckets {
        out = out.ints(&[micros(length), count]);
    }
    out
}

/// Splits a histogram that is too large for one entry. The parts add up to the whole.
fn parts(lengths: &Histogram) -> Vec<Histogram> {
    let (mut parts, mut left) = (Vec::new(), lengths.total_ns);
    let mut chunks = lengths.buckets.chunks(MAX_BUCKETS).peekable();
    while let Some(buckets) = chunks.next() {
        let mut part = Histogram { buckets: buckets.into(), total_ns: left, max_ns: lengths.max_ns };
        if chunks.peek().is_some() {
            part.total_ns = buckets.iter().map(|&(length, count)| length * count).sum::<u64>().min(left);
            part.max_ns = buckets[buckets.len() - 1].0;
        }
        left -= part.total_ns;
        parts.push(part);
    }
    parts
}

fn write_histogram(out: Writer, lengths: &Histogram) -> Writer {
    write_buckets(out.ints(&[lengths.total_ns, lengths.max_ns]), &lengths.buckets)
}

fn write_parked(parked: &Parked, names: &mut NamesWriter) -> Writer {
    let mut out = entry(PARKED, &[parked.count, parked.woken, parked.active, parked.awaits.len() as u64]);
    for at in &parked.awaits {
        let joins = code(&JOINS, &at.joins).into();
        out = out.ints(&[names.stack(&at.stack), joins, micros(at.longest_ns), at.overdue, micros(at.overdue_ns)]);
        out = out.ints(&[at.is_certain.into(), names.text(at.label.as_deref()), micros(at.total_ns), at.ended_since]);
    }
    out
}

fn write_slow_request(request: &SlowRequest, names: &mut NamesWriter) -> Writer {
    let mut out = entry(SLOW_REQUEST, &[names.text(Some(&request.label))]).u64s(&[request.start_unix_ns as u64]);
    out = out.ints(&[request.running_ns, request.queued_ns, request.awaits.len() as u64]);
    for at in &request.awaits {
        out = out.ints(&[names.stack(&at.stack), code(&JOINS, &at.joins).into(), at.count, at.total_ns]);
    }
    out = out.ints(&[request.spans.len() as u64]);
    for span in &request.spans {
        out = out.text(&span.name).ints(&[span.fields.len() as u64]);
        for (name, value) in &span.fields {
            out = out.text(name).text(value);
        }
    }
    out
}

/// Reads the entries of one payload.
struct EntryReader<'a, 'b> {
    input: Reader<'a>,
    names: &'b mut Names,
    run: u64,
    is_v1: bool,
}

impl EntryReader<'_, '_> {
    fn stack(&mut self) -> Option<Stack> {
        Some(self.names.stack(self.run, self.input.int()?))
    }

    fn choice<T: Copy>(&mut self, table: &[T]) -> Option<T> {
        table.get(usize::try_from(self.input.int()?).ok()?).copied()
    }

    /// A number that the first version lacks.
    fn added(&mut self, in_v1: u64) -> Option<u64> {
        if self.is_v1 { Some(in_v1) } else { self.input.int() }
    }

    fn label(&mut self) -> Option<Option<Arc<str>>> {
        let number = self.added(0)?;
        Some(self.names.text(self.run, number))
    }

    fn list<T>(&mut self, item: fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.input.int()?).map(|_| item(self)).collect()
    }

    fn buckets(&mut self) -> Option<Vec<(u64, u64)>> {
        self.input.list(|input| input.ints().map(|[length, count]| (nanos(length), count)))
    }

    fn histogram(&mut self) -> Option<Histogram> {
        Some(Histogram { total_ns: self.input.int()?, max_ns: self.input.int()?, buckets: self.buckets()? })
    }

    fn open_await(&mut self) -> Option<Await> {
        Some(Await {
            stack: self.stack()?,
            joins: self.choice(&JOINS)?,
            longest_ns: nanos(self.input.int()?),
            overdue: self.input.int()?,
            overdue_ns: nanos(self.input.int()?),
            is_certain: self.added(1)? != 0,
            label: self.label()?,
            total_ns: nanos(self.added(0)?),
            ended_since: self.added(0)?,
        })
    }

    fn parked(&mut self) -> Option<Parked> {
        let [count, woken, active] = self.input.ints()?;
        Some(Parked { count, woken, active, awaits: self.list(Self::open_await)? })
    }

    fn waited(&mut self) -> Option<Waited> {
        Some(Waited {
            stack: self.stack()?,
            releaser: self.stack()?,
            held_over: self.stack()?,
            is_for_pool: self.input.int()? != 0,
            max_ns: nanos(self.input.int()?),
            max_ago_ns: nanos(self.input.int()?),
            is_certain: self.added(1)? != 0,
            was_running: self.added(0)? != 0,
            label: self.label()?,
            joins: if self.is_v1 { Joins::Nothing } else { self.choice(&JOINS)? },
            lengths: self.buckets()?,
        })
    }

    fn taken(&mut self) -> Option<Taken> {
        Some(Taken {
            stack: self.stack()?,
            releaser: self.stack()?,
            taker: self.stack()?,
            ago_ns: nanos(self.input.int()?),
        })
    }

    fn ended(&mut self) -> Option<EndedAwaits> {
        Some(EndedAwaits {
            stack: self.stack()?,
            other: self.stack()?,
            joins: self.choice(&JOINS)?,
            other_joins: self.choice(&JOINS)?,
            end: self.choice(&WaitEnd::ALL)?,
            label: self.label()?,
            repeats: self.input.int()?,
            max_ago_ns: nanos(self.input.int()?),
            lengths: self.histogram()?,
        })
    }

    fn requests(&mut self) -> Option<RequestCounts> {
        let label = self.label()?.unwrap_or_default();
        Some(RequestCounts { label, state: self.choice(&STATES)?, lengths: self.histogram()? })
    }

    fn request_await(&mut self) -> Option<RequestAwait> {
        let (stack, joins, [count, total_ns]) = (self.stack()?, self.choice(&JOINS)?, self.input.ints()?);
        Some(RequestAwait { stack, joins, count, total_ns })
    }

    fn span(&mut self) -> Option<Span> {
        let name = self.input.text()?.into();
        Some(Span { name, fields: self.input.list(|input| Some((input.text()?.into(), input.text()?.into())))? })
    }

    fn slow_request(&mut self) -> Option<SlowRequest> {
        Some(SlowRequest {
            label: self.label()?.unwrap_or_default(),
            start_unix_ns: self.input.u64()? as i64,
            running_ns: self.input.int()?,
            queued_ns: self.input.int()?,
            awaits: self.list(Self::request_await)?,
            spans: self.list(Self::span)?,
        })
    }
}

impl AwaitsV2 {
    pub const NAME: &str = "pollcatch.AwaitsV2";
    /// The event that has no labels and no profile. All its awaits count as certain, and it saw no children.
    pub const NAME_V1: &str = "pollcatch.AwaitsV1";

    pub fn encode(snapshot: &Snapshot, names: &mut NamesWriter) -> Vec<Vec<u8>> {
        let limits = snapshot.limits.iter().fold(0, |bits, &limit| bits | 1 << limit as u8);
        let head = Writer::default().u64s(&[snapshot.run, snapshot.unix_ns as u64]);
        let head = head.ints(&[snapshot.tasks, limits, snapshot.sees_children.into(), snapshot.sees_measured.into()]);
        let mut entries = vec![entry(NOTHING, &[])];
        for parked in &snapshot.parked {
            entries.push(write_parked(parked, names));
        }
        for waited in &snapshot.waited {
            let stacks = [&waited.stack, &waited.releaser, &waited.held_over].map(|stack| names.stack(stack));
            let times = [waited.is_for_pool.into(), micros(waited.max_ns), micros(waited.max_ago_ns)];
            let added = [
                waited.is_certain.into(),
                waited.was_running.into(),
                names.text(waited.label.as_deref()),
                code(&JOINS, &waited.joins).into(),
            ];
            for buckets in waited.lengths.chunks(MAX_BUCKETS) {
                entries.push(write_buckets(entry(WAITED, &stacks).ints(&times).ints(&added), buckets));
            }
        }
        for taken in &snapshot.taken {
            let stacks = [&taken.stack, &taken.releaser, &taken.taker].map(|stack| names.stack(stack));
            entries.push(entry(TAKEN, &stacks).ints(&[micros(taken.ago_ns)]));
        }
        for (stack, count) in &snapshot.jobs {
            entries.push(entry(JOB, &[names.stack(stack), *count]));
        }
        for ended in &snapshot.ended {
            let stacks = [&ended.stack, &ended.other].map(|stack| names.stack(stack));
            let codes = [code(&JOINS, &ended.joins), code(&JOINS, &ended.other_joins), code(&WaitEnd::ALL, &ended.end)]
                .map(u64::from);
            let mut repeats = ended.repeats;
            for part in parts(&ended.lengths) {
                let rest = [names.text(ended.label.as_deref()), std::mem::take(&mut repeats), micros(ended.max_ago_ns)];
                entries.push(write_histogram(entry(ENDED, &stacks).ints(&codes).ints(&rest), &part));
            }
        }
        for requests in &snapshot.requests {
            let fields = [names.text(Some(&requests.label)), code(&STATES, &requests.state).into()];
            for part in parts(&requests.lengths) {
                entries.push(write_histogram(entry(REQUESTS, &fields), &part));
            }
        }
        for request in &snapshot.slowest {
            entries.push(write_slow_request(request, names));
        }
        pack(&head.0, entries.into_iter().map(|entry| entry.0))
    }

    /// Adds a payload to the snapshot that it is a part of, or as a new one. `None` if the bytes are malformed.
    pub fn decode(name: &str, bytes: &[u8], names: &mut Names, snapshots: &mut Vec<Snapshot>) -> Option<()> {
        let mut input = Reader(bytes);
        let (run, unix_ns, [tasks, limits]) = (input.u64()?, input.u64()? as i64, input.ints()?);
        let mut entries = EntryReader { input, names, run, is_v1: name == Self::NAME_V1 };
        let (sees_children, sees_measured) = (entries.added(0)? != 0, entries.added(0)? != 0);
        if snapshots.last().is_none_or(|last| (last.run, last.unix_ns) != (run, unix_ns)) {
            let limits = Limit::ALL.into_iter().filter(|&limit| limits & 1 << limit as u8 != 0).collect();
            let has_profile = !entries.is_v1;
            snapshots.push(Snapshot {
                run,
                unix_ns,
                tasks,
                sees_children,
                sees_measured,
                has_profile,
                limits,
                ..Snapshot::default()
            });
        }
        let snapshot = snapshots.last_mut()?;
        while let Some(kind) = entries.input.u8() {
            match kind {
                NOTHING => {}
                PARKED => snapshot.parked.push(entries.parked()?),
                WAITED => snapshot.waited.push(entries.waited()?),
                TAKEN => snapshot.taken.push(entries.taken()?),
                JOB => snapshot.jobs.push((entries.stack()?, entries.input.int()?)),
                ENDED => snapshot.ended.push(entries.ended()?),
                REQUESTS => snapshot.requests.push(entries.requests()?),
                SLOW_REQUEST => snapshot.slowest.push(entries.slow_request()?),
                _ => return None,
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pollcatch_stacks::Frame;

    #[test]
    fn a_snapshot_of_any_size_comes_back_whole() {
        let stack = |number: u64| Stack::from_iter([Frame::new("", &format!("app::f{number}")).into()]);
        let at = |number| Await {
            stack: stack(number),
            joins: Joins::Job,
            label: Some("GET /".into()),
            total_ns: 9000,
            ended_since: 3,
            is_certain: number % 2 == 0,
            longest_ns: 5000,
            overdue: 1,
            overdue_ns: 7000,
        };
        let waited =
            Waited { stack: stack(1), releaser: stack(2), lengths: vec![(1000, 3)], max_ns: 2000, ..Waited::default() };
        let lengths = Histogram { buckets: vec![(1000, 2), (9000, 1)], total_ns: 11_111, max_ns: 9001 };
        let ended = EndedAwaits {
            stack: stack(5),
            end: WaitEnd::Either,
            lengths: lengths.clone(),
            repeats: 2,
            ..EndedAwaits::default()
        };
        let slow = SlowRequest {
            label: "GET /".into(),
            start_unix_ns: 1,
            running_ns: 2,
            queued_ns: 3,
            awaits: vec![RequestAwait { stack: stack(6), joins: Joins::Task, count: 4, total_ns: 5 }],
            spans: vec![Span { name: "request".into(), fields: vec![("id".into(), "7".into())] }],
        };
        let snapshot = |groups: u64| Snapshot {
            run: 7,
            unix_ns: 9,
            tasks: 11,
            sees_children: true,
            sees_measured: false,
            has_profile: true,
            ended: vec![ended.clone(); groups as usize],
            requests: vec![RequestCounts { label: "a".into(), state: RequestState::Open, lengths: lengths.clone() }],
            slowest: vec![slow.clone(); groups as usize],
            limits: vec![Limit::Branches],
            parked: (0..groups)
                .map(|count| Parked { count, woken: 1, active: 2, awaits: vec![at(count), at(0)] })
                .collect(),
            waited: vec![waited.clone(); groups as usize],
            taken: vec![Taken { stack: stack(3), ago_ns: 4000, ..Taken::default() }; groups as usize],
            jobs: vec![(stack(4), 5); groups as usize],
        };
        for snapshot in [snapshot(0), snapshot(1000)] {
            let (mut writer, mut names, mut read) = (NamesWriter::default(), Names::default(), Vec::new());
            let payloads = AwaitsV2::encode(&snapshot, &mut writer);
            for payload in writer.take(7).iter() {
                names.add(payload).unwrap();
            }
            for payload in payloads.iter() {
                AwaitsV2::decode(AwaitsV2::NAME, payload, &mut names, &mut read).unwrap();
            }
            assert!(read == [snapshot] && payloads.iter().all(|payload| payload.len() <= 2048));
        }
    }

    #[test]
    fn the_parts_of_a_wide_histogram_add_up() {
        let whole = Histogram { buckets: (1..=240).map(|length| (length, 1)).collect(), total_ns: 29_000, max_ns: 241 };
        let parts = parts(&whole);
        assert_eq!(parts.iter().map(|part| part.max_ns).collect::<Vec<_>>(), [96, 192, 241]);
        assert_eq!(parts.iter().map(|part| part.total_ns).sum::<u64>(), whole.total_ns);
    }
}
