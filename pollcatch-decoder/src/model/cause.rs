//! One cause.

use super::waits::PlaceJson;
use crate::output;
use pollcatch_analysis::causes::{Cause, Delays, Places};
use pollcatch_analysis::findings::words::{self, HolderPlace, Setting};
use pollcatch_analysis::{Tally, waits};
use pollcatch_format::{Holder, Span, prefix};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

#[derive(Clone, Debug, Serialize)]
pub struct SpanJson {
    name: Arc<str>,
    fields: BTreeMap<Arc<str>, Arc<str>>,
}

impl SpanJson {
    pub fn new(span: &Span) -> SpanJson {
        SpanJson { name: Arc::clone(&span.name), fields: span.fields.iter().cloned().collect() }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct HolderJson {
    function: Option<String>,
    file: Option<Arc<str>>,
    line: Option<u32>,
    thread_name: Arc<str>,
    certain: bool,
    waiting_to_write: bool,
}

impl HolderJson {
    pub fn of(holder: &Holder, places: &mut Places) -> HolderJson {
        HolderPlace::of(holder, places).into()
    }
}

impl From<HolderPlace> for HolderJson {
    fn from(HolderPlace { function, line, thread_name, is_certain, is_waiting_writer }: HolderPlace) -> HolderJson {
        let (file, line) = line.unzip();
        HolderJson { function, file, line, thread_name, certain: is_certain, waiting_to_write: is_waiting_writer }
    }
}

#[derive(Clone, Debug, Serialize)]
struct NameCount {
    name: Arc<str>,
    count: u64,
}

#[derive(Clone, Debug, Serialize)]
struct CallTime {
    function: Option<Arc<str>>,
    ns: u64,
}

#[derive(Clone, Debug, Serialize)]
struct LineTime {
    file: Arc<str>,
    line: u32,
    ns: u64,
}

#[derive(Clone, Debug, Serialize)]
struct WaitedOn {
    kind: &'static str,
    target: Option<Arc<str>>,
    total_ns: u64,
}

#[derive(Clone, Debug, Serialize)]
struct VictimPlace {
    #[serde(flatten)]
    place: PlaceJson,
    label: Option<Arc<str>>,
    tasks: u64,
    total_ns: u64,
    max_ns: u64,
}

/// The tasks that a cause delayed.
#[derive(Clone, Debug, Serialize)]
pub struct Victims {
    pub tasks: u64,
    total_ns: u64,
    max_ns: u64,
    places: Vec<VictimPlace>,
}

impl Victims {
    fn of(cause: &Cause) -> Victims {
        let place =
            |((place, label), &Delays { tasks, total_ns, max_ns }): (&(waits::Place, Option<Arc<str>>), &Delays)| {
                VictimPlace { place: place.into(), label: label.clone(), tasks, total_ns, max_ns }
            };
        let (Delays { tasks, total_ns, max_ns }, mut places) =
            (cause.delays(), cause.victims.iter().map(place).collect::<Vec<_>>());
        places.sort_by_key(|place| std::cmp::Reverse(place.total_ns));
        Victims { tasks, total_ns, max_ns, places }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct CauseJson {
    pub id: String,
    pub title: String,
    pub function: Option<String>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    /// `file:line`, as an editor opens it.
    pub place: Option<String>,
    /// The text of that line, if the file is at hand.
    pub source: Option<String>,
    pub count: u64,
    pub unfinished: u64,
    pub total_ns: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    /// The three above are of its own share of each poll. This is a whole poll.
    pub longest_poll_ns: u64,
    pub victims: Victims,
    driver_unpolled_ns: u64,
    pub samples: u64,
    processes: usize,
    all_workers_held_ns: Option<u64>,
    activity: Option<&'static str>,
    activity_ns: BTreeMap<&'static str, u64>,
    labels: Vec<NameCount>,
    spawned_at: Vec<NameCount>,
    calls: Vec<CallTime>,
    places: Vec<LineTime>,
    waited_on: Vec<WaitedOn>,
    holders: Vec<HolderJson>,
    spans: Vec<SpanJson>,
    /// What it did, in words.
    pub state: String,
    /// Its time, its polls, its state and their lengths, in words.
    pub figures: String,
    /// The rest, in words.
    pub details: Vec<String>,
    advice: Option<&'static str>,
    /// Its function and its line.
    #[serde(skip)]
    pub heading: String,
    pub folded_stack: Vec<String>,
    frames: Vec<String>,
    lines: Vec<Option<String>>,
}

/// The line of source, unless the file has changed since the recording began.
pub(super) fn source_line(cause: &Cause, recorded_unix_ns: i64) -> Option<String> {
    let ((file, line), frame) = (cause.line()?, cause.frame()?);
    let recorded = SystemTime::UNIX_EPOCH + Duration::from_nanos(recorded_unix_ns.try_into().ok()?);
    let is_at_hand = |path: &std::path::PathBuf| {
        path.metadata().is_ok_and(|file| {
            file.is_file() && file.len() < 8 << 20 && file.modified().is_ok_and(|time| time <= recorded)
        })
    };
    let path = Some(Path::new(&*frame.address.as_ref()?.module.root).join(&*file))
        .filter(|_| file.ends_with(".rs"))
        .filter(is_at_hand)?;
    let text = std::fs::read_to_string(path).ok()?;
    Some(prefix(text.lines().nth(line as usize - 1)?.trim(), 160).into())
}

impl CauseJson {
    pub fn new(cause: &Cause, setting: &Setting<'_>, recorded_unix_ns: i64) -> CauseJson {
        let (lengths, activities) = (cause.lengths.percentiles().unwrap_or_default(), cause.activities.ranked());
        let named = |names: &Tally<Arc<str>>| {
            names.ranked().into_iter().map(|(name, count)| NameCount { name, count }).collect()
        };
        let (stack, place, wording) =
            (cause.stack.as_ref().map(|(stack, _)| stack), cause.place(), words::of_cause(cause, setting));
        CauseJson {
            id: cause.key.id(),
            title: cause.key.title(),
            function: cause.key.culprit.as_ref().map(|culprit| culprit.function.clone()),
            place: place.location(),
            file: place.file,
            line: place.line,
            source: source_line(cause, recorded_unix_ns),
            count: cause.lengths.count,
            unfinished: cause.unfinished,
            total_ns: lengths.total,
            p50_ns: lengths.p50,
            p99_ns: lengths.p99,
            max_ns: lengths.max,
            longest_poll_ns: cause.longest_poll_ns,
            victims: Victims::of(cause),
            driver_unpolled_ns: cause.driver_unpolled_ns,
            samples: cause.samples,
            processes: cause.seen.runs.len(),
            all_workers_held_ns: cause.all_held_ns.map(|nanos| nanos.min(lengths.total)),
            activity: activities.first().map(|(activity, _)| activity.key()),
            activity_ns: activities.iter().map(|&(activity, nanos)| (activity.key(), nanos)).collect(),
            labels: named(&cause.labels),
            spawned_at: named(&cause.spawned_at),
            calls: cause.calls.ranked().into_iter().map(|(function, ns)| CallTime { function, ns }).collect(),
            places: cause.lines.ranked().into_iter().map(|((file, line), ns)| LineTime { file, line, ns }).collect(),
            waited_on: (cause.waits.ranked().into_iter())
                .map(|(wait, total_ns)| WaitedOn { kind: wait.kind.key(), target: wait.target, total_ns })
                .collect(),
            holders: words::holders(cause).into_iter().map(HolderJson::from).collect(),
            spans: cause.spans.iter().map(SpanJson::new).collect(),
            state: words::state(cause),
            figures: words::figures(cause, None),
            details: wording.details,
            advice: wording.advice,
            heading: wording.headline,
            folded_stack: wording.stack.into_iter().map(|line| line.text).collect(),
            frames: stack.map(output::frames).unwrap_or_default(),
            lines: stack.map(output::lines).unwrap_or_default(),
        }
    }
}
