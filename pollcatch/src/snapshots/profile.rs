//! Reads every thread's table of the profile, and gives what is new since the last reading.

use super::naming::label;
use crate::clock::{self, Rate, Ticks};
use crate::hot_path::awaits::Stopwatch;
use crate::hot_path::profile::{BUCKETS, Row, Subject, middle_of_bucket};
use crate::hot_path::sites::Site;
use crate::hot_path::{records, requests, slots};
use crate::namer::Namer;
use crate::{labels, os};
use pollcatch_analysis::Lengths;
use pollcatch_format::{
    EndedAwaits, Histogram, RequestAwait, RequestCounts, RequestState, SlowRequest, Snapshot, Span, WaitEnd,
};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The ages of open requests are alike if they share this many leading bits, as in a row.
const ALIKE_BITS: u32 = 4;
/// Each write has this many of the slowest requests with each label.
const SLOWEST_KEPT: usize = 3;

/// The rows of one subject, added up over the threads. The counts wrap.
#[derive(Clone, Default)]
struct Sums {
    total_ns: u64,
    repeats: u32,
    /// Only the buckets that are not empty.
    buckets: BTreeMap<u8, u32>,
    /// The longest since the last reading, and when it ended.
    longest: (u64, Ticks),
}

const _: () = assert!(BUCKETS <= 256);

impl Sums {
    fn add(&mut self, row: &Row) {
        for (bucket, count) in (0..=u8::MAX).zip(&row.buckets).filter(|(_, count)| count.load(Relaxed) != 0) {
            let sum = self.buckets.entry(bucket).or_default();
            *sum = sum.wrapping_add(count.load(Relaxed));
        }
        self.total_ns = self.total_ns.wrapping_add(row.total_ns.load(Relaxed));
        self.repeats = self.repeats.wrapping_add(row.repeats.load(Relaxed));
        if row.max_ns.load(Relaxed) != 0 {
            self.longest = self.longest.max((row.max_ns.swap(0, Relaxed), row.max_at.get()));
        }
    }

    /// `None` if nothing has been added since.
    fn since(&self, before: &Sums) -> Option<Histogram> {
        let mut buckets = Vec::new();
        for (&bucket, count) in &self.buckets {
            let added = count.wrapping_sub(before.buckets.get(&bucket).copied().unwrap_or(0));
            if added > 0 {
                buckets.push((middle_of_bucket(bucket.into()), added.into()));
            }
        }
        let &(highest, _) = buckets.last()?;
        // A wait that ended during the last reading may have had its maximum taken then.
        let max_ns = if self.longest.0 >= highest / 2 { self.longest.0 } else { highest };
        Some(Histogram { buckets, total_ns: self.total_ns.wrapping_sub(before.total_ns), max_ns })
    }
}

fn read_all() -> HashMap<Subject, Sums> {
    let mut all: HashMap<Subject, Sums> = HashMap::new();
    for table in slots::profiles() {
        for (subject, row) in table.rows() {
            all.entry(subject).or_default().add(row);
        }
    }
    all
}

fn request_label(number: u16) -> Arc<str> {
    label(number).unwrap_or(labels::OTHER.into())
}

/// A future's awaits with their names, the longest first.
pub(crate) fn named_awaits(stopwatch: &Stopwatch, namer: &mut Namer) -> Vec<RequestAwait> {
    let mut awaits = Vec::new();
    for at in stopwatch.awaits() {
        let (count, total_ns) = (at.count.into(), Rate::get().nanos(at.time));
        awaits.push(RequestAwait { stack: namer.site(at.site), joins: at.site.joins(), count, total_ns });
    }
    awaits.sort_by_key(|at| Reverse(at.total_ns));
    awaits
}

/// The requests that began from `since` on, and are still under way.
pub(super) fn open_requests(since: Ticks) -> Vec<RequestCounts> {
    let (now, rate, mut ages) = (clock::now(), Rate::get(), BTreeMap::<u16, Lengths>::new());
    if (1..=labels::MAX_LABELS as u16).all(|number| labels::of_request(number).is_none()) {
        return Vec::new();
    }
    for record in records::all() {
        let start = record.polled_at.get();
        if let Some(label) = record.key().and_then(|key| key.request_label()).filter(|_| start >= since) {
            ages.entry(label).or_insert_with(|| Lengths::with_precision(ALIKE_BITS)).add(rate.nanos(now - start));
        }
    }
    let counts = |(label, ages): (u16, Lengths)| RequestCounts {
        label: request_label(label),
        state: RequestState::Open,
        lengths: Histogram { buckets: ages.buckets().collect(), total_ns: ages.total, max_ns: ages.max },
    };
    ages.into_iter().map(counts).collect()
}

pub(crate) struct ProfileReader {
    /// The sums as far as they have been written, and those that have grown since.
    written: HashMap<Subject, Sums>,
    news: HashMap<Subject, Sums>,
    /// By label, the slowest requests that have not been written.
    slowest: BTreeMap<u16, Vec<(Stopwatch, Vec<Span>)>>,
    /// The longest wait that has been read at each site.
    longest_ns: HashMap<Site, u64>,
}

impl ProfileReader {
    /// It leaves out whatever an earlier `Catcher` counted, so it must be made before awaits are watched.
    pub(crate) fn new() -> ProfileReader {
        requests::take_slowest();
        ProfileReader {
            written: read_all(),
            news: HashMap::new(),
            slowest: BTreeMap::new(),
            longest_ns: HashMap::new(),
        }
    }

    pub(super) fn longest_ns(&self, site: Site) -> u64 {
        self.longest_ns.get(&site).copied().unwrap_or(0)
    }

    /// Reads the rows and the slowest requests. Both hand over a maximum only once, so it is kept here.
    fn read(&mut self) {
        for (subject, mut sums) in read_all() {
            if let Some(known) = self.news.get(&subject) {
                sums.longest = sums.longest.max(known.longest);
            }
            if sums.buckets != self.written.entry(subject).or_default().buckets {
                self.news.insert(subject, sums);
            }
        }
        for (label, stopwatch, spans) in requests::take_slowest() {
            let kept = self.slowest.entry(label).or_default();
            kept.push((stopwatch, spans));
            kept.sort_by_key(|(stopwatch, _)| Reverse(stopwatch.counted_to - stopwatch.start));
            kept.truncate(SLOWEST_KEPT);
        }
    }

    /// Called once what `add_news` last gave has been written.
    pub(super) fn forget_news(&mut self) {
        self.written.extend(std::mem::take(&mut self.news));
        self.slowest.clear();
    }

    /// Adds the waits and the requests that have ended since `forget_news`. The snapshot was taken at `taken_at`.
    pub(super) fn add_news(&mut self, snapshot: &mut Snapshot, taken_at: Ticks, namer: &mut Namer) {
        self.read();
        let rate = Rate::get();
        for (&subject, sums) in &self.news {
            let before = self.written.entry(subject).or_default();
            let Some(lengths) = sums.since(before) else { continue };
            let (repeats, max_ago_ns) =
                (sums.repeats.wrapping_sub(before.repeats).into(), rate.nanos(taken_at - sums.longest.1));
            let (site, end, other, number) = match subject {
                Subject::Waits { site, end, other } => (site, end, other, site.label()),
                Subject::Profiled { site, label } => (site, WaitEnd::Profiled, Site::NONE, label),
                Subject::Requests { label, is_abandoned } => {
                    let state = if is_abandoned { RequestState::Abandoned } else { RequestState::Ended };
                    snapshot.requests.push(RequestCounts { label: request_label(label), state, lengths });
                    continue;
                }
            };
            let longest_ns = self.longest_ns.entry(site).or_default();
            *longest_ns = lengths.max_ns.max(*longest_ns);
            let (joins, other_joins) = (site.joins(), other.joins());
            let (stack, other, label) = (namer.site(site), namer.site(other), label(number));
            snapshot.ended.push(EndedAwaits {
                stack,
                joins,
                label,
                end,
                other,
                other_joins,
                lengths,
                repeats,
                max_ago_ns,
            });
        }
        for (&label, kept) in &self.slowest {
            for (stopwatch, spans) in kept {
                snapshot.slowest.push(SlowRequest {
                    label: request_label(label),
                    start_unix_ns: os::unix_ns().saturating_sub_unsigned(rate.nanos(clock::now() - stopwatch.start)),
                    running_ns: rate.nanos(stopwatch.running),
                    queued_ns: rate.nanos(stopwatch.queued),
                    awaits: named_awaits(stopwatch, namer),
                    spans: spans.clone(),
                });
            }
        }
    }
}
