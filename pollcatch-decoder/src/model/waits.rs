//! Where tasks wait, and the findings among those waits.

use crate::output;
use pollcatch_analysis::Coverage;
use pollcatch_analysis::findings::words;
use pollcatch_analysis::waits::{AwaitKind, Listing, ParkedAt, Place, WaitEvidence};
use pollcatch_format::STUCK_NS;
use serde::Serialize;
use std::sync::Arc;

#[derive(Clone, Debug, Serialize)]
pub struct PlaceJson {
    pub function: String,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

impl From<&Place> for PlaceJson {
    fn from(place: &Place) -> PlaceJson {
        PlaceJson { function: place.function.clone(), file: place.file.clone(), line: place.line }
    }
}

impl std::fmt::Display for PlaceJson {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Place { function: self.function.clone(), file: self.file.clone(), line: self.line, is_own: false }.fmt(f)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct ParkedJson {
    #[serde(flatten)]
    pub place: PlaceJson,
    kind: &'static str,
    count: u64,
    longest_ns: u64,
    /// False if the wait may have ended.
    certain: bool,
    /// Whether it is a long wait of the program's for something that a task may have.
    #[serde(skip)]
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub is_suspect: bool,
    /// A headline, then its callers.
    pub text: Vec<String>,
    pub frames: Vec<String>,
    pub lines: Vec<Option<String>>,
}

fn headline(row: &ParkedAt, coverage: &Coverage) -> String {
    match coverage.seen_in(&row.seen.runs) {
        Some(processes) => format!("{}; {processes}", row.headline()),
        None => row.headline(),
    }
}

impl ParkedJson {
    pub fn all(listing: &Listing, coverage: &Coverage) -> impl Iterator<Item = ParkedJson> {
        listing.parked_rows().map(|row: &ParkedAt| ParkedJson {
            place: (&row.place).into(),
            kind: row.kind.key(),
            count: row.count,
            longest_ns: row.longest_ns,
            certain: row.is_certain,
            is_suspect: (row.place.is_own || row.kind.is_contended())
                && row.longest_ns >= STUCK_NS
                && !row.is_for_work
                && !matches!(row.kind, AwaitKind::Timer | AwaitKind::Io),
            text: [headline(row, coverage)].into_iter().chain(row.call_chain()).collect(),
            frames: output::frames(&row.stack),
            lines: output::lines(&row.stack),
        })
    }
}

#[derive(Clone, Debug, Serialize)]
struct OtherJson {
    role: &'static str,
    #[serde(flatten)]
    place: PlaceJson,
}

#[derive(Clone, Debug, Serialize)]
pub struct WaitJson {
    id: String,
    #[serde(flatten)]
    place: PlaceJson,
    finding: &'static str,
    kind: &'static str,
    count: u64,
    total_ns: u64,
    max_ns: u64,
    p50_ns: Option<u64>,
    p99_ns: Option<u64>,
    others: Vec<OtherJson>,
    /// False for a producer that is simply ahead of its reader.
    alarm: bool,
    headline: String,
    details: Vec<String>,
    advice: Option<&'static str>,
    frames: Vec<String>,
    lines: Vec<Option<String>>,
}

impl From<&WaitEvidence> for WaitJson {
    fn from(found: &WaitEvidence) -> WaitJson {
        let wording = words::of_waits(found);
        let percentiles = found.lengths.percentiles();
        WaitJson {
            id: found.id(),
            place: (&found.at.place).into(),
            finding: found.trouble.key(),
            kind: found.at.kind.key(),
            count: found.count,
            total_ns: found.total_ns,
            max_ns: found.max_ns,
            p50_ns: percentiles.map(|all| all.p50),
            p99_ns: percentiles.map(|all| all.p99),
            others: found
                .involved
                .iter()
                .map(|other| OtherJson { role: other.relation.role(), place: (&other.place).into() })
                .collect(),
            alarm: found.is_alarm,
            headline: wording.headline,
            details: wording.details,
            advice: wording.advice,
            frames: output::frames(&found.at.stack),
            lines: output::lines(&found.at.stack),
        }
    }
}
