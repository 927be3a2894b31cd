//! One cause.

use super::waits::PlaceJson;
use crate::output;
use pollcatch_analysis::causes::{Cause, Delays, Places, advice};
use pollcatch_analysis::text::{Nanos, counted, short_path};
use pollcatch_analysis::{Tally, frames, scale, sum, waits};
use pollcatch_format::{Holder, ProcessV1, Span, prefix};
use pollcatch_stacks::symbols;
use serde::Serialize;
use std::collections::BTreeMap;
use std::hash::Hash;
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

    pub fn describe(spans: &[Span]) -> String {
        spans.iter().map(ToString::to_string).collect::<Vec<_>>().join(", in ")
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
        let frame = places.frame(&holder.stack);
        HolderJson {
            function: frame.as_deref().map(symbols::name),
            file: frame.as_ref().and_then(|frame| frame.file.clone()),
            line: frame.map(|frame| frame.line).filter(|&line| line > 0),
            thread_name: Arc::clone(&holder.thread_name),
            certain: holder.certain,
            waiting_to_write: holder.is_waiting_writer,
        }
    }

    /// `rank` is 0 for the likeliest.
    pub fn describe(&self, rank: usize) -> String {
        let how = Holder::introduction(self.certain, self.waiting_to_write, rank);
        let place = self.file.as_ref().zip(self.line).map(|(file, line)| format!("  {}:{line}", short_path(file)));
        let function = self.function.as_deref().unwrap_or("unnamed code");
        format!("{how} {function}{}, on thread {}", place.unwrap_or_default(), self.thread_name)
    }
}

#[derive(Clone, Debug, Serialize)]
struct Site {
    name: Arc<str>,
    count: u64,
}

#[derive(Clone, Debug, Serialize)]
struct Call {
    function: Option<Arc<str>>,
    ns: u64,
}

#[derive(Clone, Debug, Serialize)]
struct Place {
    file: Arc<str>,
    line: u32,
    ns: u64,
}

#[derive(Clone, Debug, Serialize)]
struct Waited {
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

    fn describe(&self) -> Vec<String> {
        let (tasks, total, max) = (counted(self.tasks, "task"), Nanos(self.total_ns), Nanos(self.max_ns));
        let notable = self.places.iter().take(3).filter(|place| percent(place.total_ns, self.total_ns) >= 10.0);
        let places = notable.map(|VictimPlace { place, label, tasks, .. }| {
            let label = label.as_ref().map(|label| format!(", in {label}"));
            format!("  {tasks} woken at {place}{}", label.unwrap_or_default())
        });
        (self.tasks > 0)
            .then(|| format!("delayed {tasks}, by up to {max} and by {total} in all"))
            .into_iter()
            .chain(places)
            .collect()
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
    labels: Vec<Site>,
    spawned_at: Vec<Site>,
    calls: Vec<Call>,
    places: Vec<Place>,
    waited_on: Vec<Waited>,
    holders: Vec<HolderJson>,
    spans: Vec<SpanJson>,
    /// What it did, in words.
    pub state: String,
    /// Its time, its polls, its state and their lengths, in words.
    pub figures: String,
    /// The rest, in words.
    pub details: Vec<String>,
    pub advice: &'static str,
    pub folded_stack: Vec<String>,
    frames: Vec<String>,
    lines: Vec<Option<String>>,
}

fn percent(part: u64, whole: u64) -> f64 {
    (part as f64 * 100.0 / whole.max(1) as f64).round()
}

/// The items that each took a tenth or more, with their shares.
fn shares<K: Ord + Hash + Clone>(tally: &Tally<K>, name: impl Fn(&K) -> String) -> Vec<String> {
    let ranked = tally.ranked();
    let whole = sum(ranked.iter().map(|&(_, nanos)| nanos));
    let large = ranked.iter().filter(|&&(_, nanos)| percent(nanos, whole) >= 10.0);
    large.map(|(key, nanos)| format!("{:.0}% {}", percent(*nanos, whole), name(key))).collect()
}

/// The line of source, unless the file has changed since the recording began.
fn source_line(cause: &Cause, recorded_unix_ns: i64) -> Option<String> {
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
    /// `processes` are all that the recordings are of.
    pub fn new(
        cause: &Cause,
        own: &[String],
        processes: &BTreeMap<u64, ProcessV1>,
        recorded_unix_ns: i64,
    ) -> CauseJson {
        let (lengths, activities) = (cause.lengths.percentiles().unwrap_or_default(), cause.activities.ranked());
        let sites =
            |sites: &Tally<Arc<str>>| sites.ranked().into_iter().map(|(name, count)| Site { name, count }).collect();
        let (holders, stack) = (cause.holders.ranked(), cause.stack.as_ref().map(|(stack, _)| stack));
        // A bystander is named in a wait or two by chance, and a holder in most.
        let holders = holders.iter().take(3).filter(|&&(_, weight)| weight >= holders[0].1 / 8).cloned();
        let holder = |((function, place, thread_name, certain), _): ((_, Option<_>, _, _), u64)| {
            let (file, line) = place.unzip();
            HolderJson { function, file, line, thread_name, certain, waiting_to_write: false }
        };
        let (file, line) = cause.line().unzip();
        let mut json = CauseJson {
            id: cause.key.id(),
            title: cause.key.title(),
            function: cause.key.culprit.as_ref().map(|culprit| culprit.function.clone()),
            place: cause.line().map(|(file, line)| format!("{}:{line}", short_path(&file))),
            file,
            line,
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
            processes: cause.runs.len(),
            all_workers_held_ns: cause.all_held_ns.map(|nanos| nanos.min(lengths.total)),
            activity: activities.first().map(|(activity, _)| activity.key()),
            activity_ns: activities.iter().map(|&(activity, nanos)| (activity.key(), nanos)).collect(),
            labels: sites(&cause.labels),
            spawned_at: sites(&cause.spawned_at),
            calls: cause.calls.ranked().into_iter().map(|(function, ns)| Call { function, ns }).collect(),
            places: cause.lines.ranked().into_iter().map(|((file, line), ns)| Place { file, line, ns }).collect(),
            waited_on: (cause.waits.ranked().into_iter())
                .map(|(wait, total_ns)| Waited { kind: wait.kind.key(), target: wait.target, total_ns })
                .collect(),
            holders: holders.map(holder).collect(),
            spans: cause.spans.iter().map(SpanJson::new).collect(),
            state: match &activities[..] {
                [(activity, nanos), ..] if percent(*nanos, lengths.total) >= 95.0 => activity.to_string(),
                _ => shares(&cause.activities, ToString::to_string).join(", "),
            },
            figures: String::new(),
            details: Vec::new(),
            advice: advice(cause),
            folded_stack: cause.stack.iter().flat_map(|(stack, index)| frames::folded(stack, *index, own)).collect(),
            frames: stack.map(output::frames).unwrap_or_default(),
            lines: stack.map(output::lines).unwrap_or_default(),
        };
        json.figures = json.figures();
        json.details = json.describe(cause, own, processes);
        json
    }

    pub fn heading(&self) -> String {
        self.place.as_ref().map_or(self.title.clone(), |place| format!("{}  {place}", self.title))
    }

    fn figures(&self) -> String {
        let [time, p50, p99, max, longest_poll] =
            [self.total_ns, self.p50_ns, self.p99_ns, self.max_ns, self.longest_poll_ns]
                .map(|nanos| Nanos(nanos).to_string());
        let sum = format!("{time} in {}, {}", counted(self.count, "poll"), self.state);
        match () {
            () if self.unfinished > 0 => format!("at least {sum}; longest poll at least {longest_poll}"),
            () if longest_poll == max => format!("{sum}; p50 {p50}, p99 {p99}, longest {max}"),
            // A poll also holds time that is not this cause's: another's, an excuse, or a lack of CPU.
            () => format!("{sum}; its share of a poll: p50 {p50}, p99 {p99}, most {max}; longest poll {longest_poll}"),
        }
    }

    pub fn to_place(&self) -> PlaceJson {
        PlaceJson {
            function: self.function.clone().unwrap_or(self.title.clone()),
            file: self.file.clone(),
            line: self.line,
        }
    }

    fn describe(&self, cause: &Cause, own: &[String], processes: &BTreeMap<u64, ProcessV1>) -> Vec<String> {
        let mut lines = Vec::new();
        if self.unfinished > 0 {
            lines.push(format!(
                "{} unfinished: still running when the recording ended",
                counted(self.unfinished, "poll")
            ));
        }
        // In a storm only some of its polls have samples.
        let (waits, sampled) = (cause.waits.ranked(), cause.sampled_ns);
        let waits: Vec<_> = waits.iter().filter(|&&(_, nanos)| percent(nanos, sampled) >= 10.0).take(3).collect();
        lines.extend(waits.iter().map(|(wait, nanos)| match waits.len() {
            1 => format!("waited {wait}"),
            _ => format!("waited {} {wait}", Nanos(scale(self.total_ns, *nanos, sampled))),
        }));
        // Many paths or peers, none of which took much by itself.
        if let Some((wait, _)) =
            cause.waits.ranked().first().filter(|_| waits.is_empty() && self.activity == Some("blocked"))
        {
            lines.push(format!("waited {wait}, among others"));
        }
        lines.extend(self.holders.iter().enumerate().map(|(rank, holder)| holder.describe(rank)));
        lines.extend(
            cause.keeps_waiting.iter().map(|waiter| format!("holds a lock meanwhile, for which {waiter} waits")),
        );
        let places = shares(&cause.lines, |(file, line)| format!("at {}:{line}", short_path(file)));
        let calls = shares(&cause.calls, |called| format!("in {}", called.as_deref().unwrap_or("its own code")));
        lines.extend([places, calls].into_iter().find(|shares| shares.len() > 1).map(|shares| shares.join(", ")));
        // A helper that computes is seldom slow by itself: what must move is the call that runs it so often.
        let caller = cause.stack.as_ref().and_then(|(stack, _)| frames::async_caller(stack, own));
        let caller = caller.filter(|caller| self.activity == Some("on_cpu") && Some(*caller) != cause.frame());
        lines.extend(caller.map(|caller| format!("the call to move is in {}", frames::with_place(caller))));
        lines.extend((!cause.spans.is_empty()).then(|| format!("during {}", SpanJson::describe(&cause.spans))));
        for (heading, sites) in [("labelled", &self.labels), ("spawned at", &self.spawned_at)] {
            let mut listed: Vec<String> =
                sites.iter().take(3).map(|site| format!("{} ({})", short_path(&site.name), site.count)).collect();
            listed.extend((sites.len() > 3).then(|| format!("and {} more", sites.len() - 3)));
            lines.extend((!listed.is_empty()).then(|| format!("{heading} {}", listed.join(", "))));
        }
        lines.extend(self.victims.describe());
        lines.extend(pollcatch_analysis::text::explain_driver(self.driver_unpolled_ns));
        lines.extend(self.all_workers_held_ns.and_then(|nanos| {
            match nanos {
                0 => (self.driver_unpolled_ns == 0 && self.victims.tasks == 0)
                    .then(|| "other workers were free meanwhile".into()),
                _ => Some(format!("every worker of its runtime was held for {}", Nanos(nanos))),
            }
        }));
        if processes.len() > 1 {
            let name = |process: &ProcessV1| format!("{} {} on {}", process.program, process.process_id, process.host);
            let mut names: Vec<String> =
                cause.runs.iter().filter_map(|run| processes.get(run)).take(3).map(name).collect();
            names.extend((self.processes > 3).then(|| "and more".into()));
            lines.push(format!("seen in {} of {} processes: {}", self.processes, processes.len(), names.join(", ")));
        }
        let estimated = if cause.watched > 0 { "; lengths are estimates, from watching the workers" } else { "" };
        lines.extend((self.samples > 0).then(|| format!("rests on {}{estimated}", counted(self.samples, "sample"))));
        lines
    }
}
