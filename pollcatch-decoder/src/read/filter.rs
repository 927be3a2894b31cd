//! Selects by time, thread and label.

use asprof_jfr::Chunk;
use clap::Args;
use jiff::Timestamp;
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use pollcatch_analysis::text::parse_duration;
use pollcatch_format::{Poll, Seen, Snapshot};
use std::collections::BTreeSet;

#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// Only from this time on, in UTC unless it has an offset or a zone: "2026-12-25 06:00", or 5m for five minutes ago
    #[arg(long, alias = "from", value_name = "TIME", value_parser = |text: &str| parse_time(text, Time::MIN))]
    since: Option<i64>,
    /// Only up to this time; a date alone includes that day
    #[arg(long, alias = "to", value_name = "TIME", value_parser = |text: &str| parse_time(text, Time::MAX))]
    until: Option<i64>,
    /// Only this thread, by id or name; may be repeated
    #[arg(long, value_name = "THREAD")]
    thread: Vec<String>,
    /// Only this label; may be repeated
    #[arg(long, value_name = "LABEL")]
    label: Vec<String>,
}

/// A date alone stands for `of_day` on that day.
fn parse_time(text: &str, of_day: Time) -> Result<i64, String> {
    let text = text.trim();
    let text = text.strip_suffix("UTC").or(text.strip_suffix("utc")).map_or(text, str::trim_end);
    let (moment, zone) = text.split_at(text.find('[').unwrap_or(text.len()));
    let zone = match zone.trim_matches(['[', '!', ']']) {
        "" => TimeZone::UTC,
        name => TimeZone::get(name)
            .map_err(|_| format!("this machine knows no time zone {name:?}; give an offset, such as +02:00"))?,
    };
    let ago = || Timestamp::now().checked_sub(parse_duration(moment.trim_end_matches("ago")).ok()?).ok();
    let civil = || {
        let time = moment.trim().parse::<DateTime>().ok()?;
        zone.to_timestamp(if moment.trim().contains(['T', 't', ' ']) { time } else { time.date().to_datetime(of_day) })
            .ok()
    };
    let time = moment.trim().parse::<Timestamp>().ok().or_else(civil).or_else(ago);
    time.and_then(|time| time.as_nanosecond().try_into().ok()).ok_or_else(|| {
        "write a date and time, such as 2026-12-25T06:00:00Z or \"2026-12-25 06:00\", or how long ago, such as 5m"
            .into()
    })
}

fn is_label(wanted: &str, label: Option<&str>) -> bool {
    label.map(str::trim) == Some(wanted.trim())
}

fn is_thread(wanted: &str, id: u64, name: Option<&str>) -> bool {
    let wanted = wanted.trim();
    // The kernel keeps 15 bytes of a thread's name.
    let is_named = name.is_some_and(|name| name.trim() == wanted || (name.len() == 15 && wanted.starts_with(name)));
    wanted.parse() == Ok(id) || is_named
}

impl Filter {
    /// What it keeps, in words.
    pub fn describe(&self) -> Vec<String> {
        let time = |word: &str, unix_ns: Option<i64>| {
            unix_ns.map(|unix_ns| format!("{word} {} UTC", crate::output::date(unix_ns)))
        };
        let list = |word: &str, names: &[String]| (!names.is_empty()).then(|| format!("{word} {}", names.join(" or ")));
        let parts = [
            time("from", self.since),
            time("up to", self.until),
            list("on thread", &self.thread),
            list("labelled", &self.label),
        ];
        parts.into_iter().flatten().collect()
    }

    /// The same, at any time.
    pub fn timeless(&self) -> Filter {
        Filter { since: None, until: None, thread: self.thread.clone(), label: self.label.clone() }
    }

    /// The part of a period that it keeps.
    pub fn clip(&self, (start, end): (i64, i64)) -> (i64, i64) {
        let start = self.since.map_or(start, |since| since.clamp(start, end.max(start)));
        (start, self.until.map_or(end, |until| until.min(end).max(start)))
    }

    /// What to say of a label or a thread that is none of these.
    pub fn unmatched(&self, seen: &BTreeSet<Seen>) -> Option<String> {
        let labels =
            || seen.iter().filter_map(|seen| if let Seen::Label(label) = seen { Some(label.clone()) } else { None });
        let threads =
            || seen.iter().filter_map(|seen| if let Seen::Thread(id, name) = seen { Some((*id, name)) } else { None });
        let label = self.label.iter().find(|wanted| !labels().any(|label| is_label(wanted, Some(&label))));
        let thread = self.thread.iter().find(|wanted| !threads().any(|(id, name)| is_thread(wanted, id, Some(name))));
        let (flag, wanted, known): (&str, &String, BTreeSet<String>) = match (label, thread) {
            (Some(label), _) => ("label", label, labels().collect()),
            (_, thread) => ("thread", thread?, threads().map(|(id, name)| format!("{name} ({id})")).collect()),
        };
        let mut listed: Vec<String> = known.iter().take(20).cloned().collect();
        listed.extend((known.len() > 20).then(|| format!("and {} more", known.len() - 20)));
        let listed = if listed.is_empty() { "none".into() } else { listed.join(", ") };
        Some(format!("--{flag} {wanted:?} matches nothing in the recording. Its {flag}s are: {listed}"))
    }

    pub fn is_set(&self) -> bool {
        self.since.is_some() || self.until.is_some() || !self.thread.is_empty() || !self.label.is_empty()
    }

    /// A wait has no thread.
    pub fn keeps_waits(&self) -> bool {
        self.thread.is_empty()
    }

    pub fn select_labels(&self, snapshot: &mut Snapshot) {
        if !self.label.is_empty() {
            snapshot.retain_labels(|label| self.label.iter().any(|wanted| is_label(wanted, label)));
        }
    }

    pub fn validate(&self) {
        if self.since.zip(self.until).is_some_and(|(since, until)| since > until) {
            crate::output::usage_error("--since is later than --until");
        }
    }

    /// Whether any of the time from `start` to `end` is selected.
    pub fn keeps_time(&self, (start, end): (i64, i64)) -> bool {
        self.since.is_none_or(|since| end >= since) && self.until.is_none_or(|until| start <= until)
    }

    pub fn keeps(&self, period: (i64, i64), thread_id: u64, thread_name: Option<&str>, label: Option<&str>) -> bool {
        self.keeps_time(period)
            && (self.thread.is_empty() || self.thread.iter().any(|wanted| is_thread(wanted, thread_id, thread_name)))
            && (self.label.is_empty() || self.label.iter().any(|wanted| is_label(wanted, label)))
    }

    /// For an event, which has no label.
    pub fn keeps_event(&self, chunk: &Chunk<'_>, ticks: i64, thread_id: u64) -> bool {
        let unix_ns = chunk.unix_ns(ticks);
        !self.is_set()
            || self.keeps((unix_ns, unix_ns), thread_id, chunk.thread_name(thread_id).map(|name| &**name), None)
    }

    pub fn keeps_poll(&self, poll: &Poll) -> bool {
        self.keeps(
            (poll.start_unix_ns, poll.end_unix_ns()),
            poll.thread_id,
            poll.thread_name.as_deref(),
            poll.label.as_deref(),
        )
    }
}
