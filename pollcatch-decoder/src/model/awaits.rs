//! The profile of waiting, and the requests.

use super::cause::SpanJson;
use super::waits::PlaceJson;
use crate::output;
use pollcatch_analysis::findings::Observed;
use pollcatch_analysis::findings::words::{self, Wording};
use pollcatch_analysis::waits::{AwaitTotal, Interlude, LabelTotal, RequestPart, SlowestRequest, Unpolled};
use serde::Serialize;
use std::sync::Arc;

/// A headline, then the lines under it.
fn lines(wording: Wording) -> Vec<String> {
    [wording.headline].into_iter().chain(wording.figures).chain(wording.details).collect()
}

#[derive(Debug, Serialize)]
struct InterludeJson {
    end_unix_ns: i64,
    count: u64,
    total_ns: u64,
    max_ns: u64,
    max_unix_ns: i64,
}

/// The task that ended most of the waits.
#[derive(Debug, Serialize)]
struct WakerJson {
    #[serde(flatten)]
    place: PlaceJson,
    /// The await that it had come from and that await's callers, or nothing if it had been running.
    awaited_at: Vec<PlaceJson>,
}

#[derive(Debug, Serialize)]
pub struct AwaitJson {
    pub id: String,
    #[serde(flatten)]
    pub place: PlaceJson,
    kind: &'static str,
    count: u64,
    pub total_ns: u64,
    p50_ns: u64,
    p99_ns: u64,
    max_ns: u64,
    cancelled: u64,
    unfinished: u64,
    in_request: bool,
    resting: bool,
    /// Whether the line is the program's own.
    pub own: bool,
    callers: Vec<PlaceJson>,
    labels: Vec<Arc<str>>,
    woken_by: Option<WakerJson>,
    over_time: Vec<InterludeJson>,
    /// A headline, then the details.
    pub text: Vec<String>,
    pub frames: Vec<String>,
    lines: Vec<Option<String>>,
}

impl AwaitJson {
    fn new(total: &AwaitTotal, observed: &Observed) -> AwaitJson {
        let (at, lengths) = (&total.at, total.lengths.percentiles().unwrap_or_default());
        let interlude = |&Interlude { end_unix_ns, count, total_ns, max_ns, max_unix_ns, .. }| InterludeJson {
            end_unix_ns,
            count,
            total_ns,
            max_ns,
            max_unix_ns,
        };
        let woken_by = total.meanwhile.heaviest().map(|waker| WakerJson {
            place: (&waker.woke_at).into(),
            awaited_at: waker.awaited_at.iter().map(PlaceJson::from).collect(),
        });
        AwaitJson {
            id: total.id(),
            place: (&at.place).into(),
            kind: at.kind.key(),
            count: total.count(),
            total_ns: lengths.total,
            p50_ns: lengths.p50,
            p99_ns: lengths.p99,
            max_ns: lengths.max,
            cancelled: total.cancelled,
            unfinished: total.unfinished,
            in_request: total.is_in_request,
            resting: total.is_resting(),
            own: at.place.is_own,
            callers: at.callers.iter().map(PlaceJson::from).collect(),
            labels: total.labels.ranked().into_iter().map(|(label, _)| label).collect(),
            woken_by,
            over_time: total.interludes.iter().map(interlude).collect(),
            text: lines(words::of_await(total, observed.is_hot_loop(total).then(|| total.rate(observed.period_ns)))),
            frames: output::frames(&at.stack),
            lines: output::lines(&at.stack),
        }
    }
}

#[derive(Debug, Serialize)]
struct PartJson {
    #[serde(flatten)]
    place: PlaceJson,
    kind: &'static str,
    count: u64,
    total_ns: u64,
    callers: Vec<PlaceJson>,
}

impl From<&RequestPart> for PartJson {
    fn from(RequestPart { at, count, total_ns }: &RequestPart) -> PartJson {
        let callers = at.callers.iter().map(PlaceJson::from).collect();
        PartJson { place: (&at.place).into(), kind: at.kind.key(), count: *count, total_ns: *total_ns, callers }
    }
}

#[derive(Debug, Serialize)]
pub struct SlowestJson {
    start_unix_ns: i64,
    spans: Vec<SpanJson>,
    duration_ns: u64,
    running_ns: u64,
    queued_ns: u64,
    waiting_ns: u64,
    awaits: Vec<PartJson>,
    /// A headline, then its awaits.
    pub text: Vec<String>,
}

impl SlowestJson {
    fn new((rank, slowest): (usize, &SlowestRequest)) -> SlowestJson {
        let request = &slowest.request;
        SlowestJson {
            start_unix_ns: request.start_unix_ns,
            spans: request.spans.iter().map(SpanJson::new).collect(),
            duration_ns: request.duration_ns(),
            running_ns: request.running_ns,
            queued_ns: request.queued_ns,
            waiting_ns: request.waiting_ns(),
            awaits: slowest.parts.iter().map(PartJson::from).collect(),
            text: lines(words::of_slowest(slowest, if rank == 0 { "the slowest" } else { "another" })),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct LabelJson {
    pub label: Arc<str>,
    count: u64,
    unfinished: u64,
    total_ns: u64,
    p50_ns: u64,
    p99_ns: u64,
    max_ns: u64,
    pub headline: String,
    pub slowest: Vec<SlowestJson>,
}

impl From<&LabelTotal> for LabelJson {
    fn from(total: &LabelTotal) -> LabelJson {
        let lengths = total.lengths.percentiles().unwrap_or_default();
        LabelJson {
            label: Arc::clone(&total.label),
            count: total.lengths.count,
            unfinished: total.unfinished,
            total_ns: lengths.total,
            p50_ns: lengths.p50,
            p99_ns: lengths.p99,
            max_ns: lengths.max,
            headline: words::of_label(total),
            slowest: total.slowest.iter().enumerate().map(SlowestJson::new).collect(),
        }
    }
}

#[derive(Debug, Serialize)]
struct UnpolledJson {
    /// Where the futures were woken.
    #[serde(flatten)]
    place: PlaceJson,
    task_awaited_at: PlaceJson,
    count: u64,
    total_ns: u64,
    max_ns: u64,
}

impl From<&Unpolled> for UnpolledJson {
    fn from(Unpolled { child, task, lengths }: &Unpolled) -> UnpolledJson {
        let (place, task_awaited_at) = ((&child.place).into(), (&task.place).into());
        UnpolledJson { place, task_awaited_at, count: lengths.count, total_ns: lengths.total, max_ns: lengths.max }
    }
}

/// Where the waiting time went.
#[derive(Debug, Serialize)]
pub struct ProfileJson {
    /// The most notable first.
    pub awaits: Vec<AwaitJson>,
    pub requests: Vec<LabelJson>,
    unpolled: Vec<UnpolledJson>,
}

impl From<&Observed> for ProfileJson {
    fn from(observed: &Observed) -> ProfileJson {
        ProfileJson {
            awaits: observed.awaits.iter().map(|total| AwaitJson::new(total, observed)).collect(),
            requests: observed.requests.iter().map(LabelJson::from).collect(),
            unpolled: observed.unpolled.iter().map(UnpolledJson::from).collect(),
        }
    }
}
