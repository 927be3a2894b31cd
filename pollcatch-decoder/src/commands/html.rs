//! `report --html`. The page's script draws everything from one block of JSON, and sets names only as text.

use super::Polls;
use super::export::blamed_stacks;
use asprof_jfr::{Frame, Stack};
use foldhash::HashMap;
use pollcatch_report::Cause;
use pollcatch_report::symbols::{self, Owner};
use pollcatch_report::text::printable;
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::hash::Hash;
use std::io::{self, Write};
use std::sync::Arc;

/// Keeps the page small enough to open. The ranking counts every poll regardless.
const MAX_POLLS: usize = 50_000;

/// Numbers distinct things, and lists a value for each.
struct Table<K> {
    numbers: HashMap<K, usize>,
    values: Vec<Value>,
}

impl<K: Eq + Hash> Table<K> {
    fn new() -> Table<K> {
        Table { numbers: HashMap::default(), values: Vec::new() }
    }

    fn number(&mut self, key: K, value: impl FnOnce() -> Value) -> usize {
        *self.numbers.entry(key).or_insert_with(|| {
            self.values.push(value());
            self.values.len() - 1
        })
    }
}

fn make_printable(value: &mut Value) {
    match value {
        Value::String(text) => *text = printable(text).into_owned(),
        Value::Array(items) => items.iter_mut().for_each(make_printable),
        Value::Object(fields) => fields.values_mut().for_each(make_printable),
        _ => {}
    }
}

pub fn write(out: &mut dyn Write, polls: &Polls, causes: &[Cause], mut report: Value) -> io::Result<()> {
    let all = &polls.findings.polls;
    let mut shown: Vec<(usize, usize)> = causes
        .iter()
        .enumerate()
        .flat_map(|(number, cause)| cause.polls.iter().map(move |&index| (number, index)))
        .collect();
    shown.sort_by_key(|&(_, index)| Reverse(all[index].duration_ns));
    shown.truncate(MAX_POLLS);

    let (mut frames, mut stacks, mut threads) = (Table::<Arc<Frame>>::new(), Table::<Stack>::new(), Table::new());
    let origin = polls.findings.coverage.period.unwrap_or_default().0;
    let mut rows = Vec::new();
    for (cause, index) in shown {
        let poll = &all[index];
        let mut frame = |frame: &Arc<Frame>| {
            let kind = match symbols::owner(frame) {
                Owner::Runtime => "runtime",
                Owner::Library => "library",
                Owner::Crate(_) => "own",
            };
            frames.number(Arc::clone(frame), || json!({"name": symbols::function(frame.symbol()), "kind": kind}))
        };
        let mut stack = |(stack, nanos): (Stack, u64)| {
            json!([
                stacks.number(Arc::clone(&stack), || json!({
                "frames": stack.iter().map(&mut frame).collect::<Vec<_>>(),
                "culprit": symbols::culprit(&stack, &[]).map(|(place, _)| place),
                })),
                nanos
            ])
        };
        let thread_name = || format!("{} {}", poll.thread_name.as_deref().unwrap_or("thread"), poll.thread_id).into();
        rows.push(json!({
            "cause": cause,
            "ms": poll.start_unix_ns.saturating_sub(origin) as f64 / 1e6,
            "ns": poll.duration_ns,
            "thread": threads.number((poll.process_id, poll.thread_id), thread_name),
            "site": poll.label.as_deref().or(poll.spawned_at.as_deref()),
            "labelled": poll.label.is_some(),
            "state": if poll.finished { poll.activity.to_string() } else { format!("{}, unfinished", poll.activity) },
            "stacks": blamed_stacks(poll).into_iter().map(&mut stack).collect::<Vec<_>>(),
        }));
    }
    for (name, values) in
        [("polls", rows), ("frames", frames.values), ("stacks", stacks.values), ("threads", threads.values)]
    {
        report[name] = values.into();
    }

    make_printable(&mut report);
    // Inside a script element, only `<` can end the data early.
    let data = report.to_string().replace('<', "\\u003c");
    let (style, body, script) =
        (include_str!("page/style.css"), include_str!("page/body.html"), include_str!("page/script.js"));
    writeln!(out, "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">")?;
    writeln!(
        out,
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">"
    )?;
    writeln!(
        out,
        "<meta name=\"viewport\" content=\"width=device-width\">\n<title>Long polls</title>\n<style>\n{style}</style>\n{body}"
    )?;
    writeln!(out, "<script id=\"data\" type=\"application/json\">{data}</script>\n<script>\n{script}</script>\n</html>")
}
