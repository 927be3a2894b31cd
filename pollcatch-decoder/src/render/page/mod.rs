//! The HTML pages. Each is one file, whose script draws everything from one block of JSON and sets names only as text.

mod timeline;

pub use timeline::Timeline;

use crate::model::{Diff, Report};
use pollcatch_analysis::Coverage;
use pollcatch_analysis::causes::Summary;
use pollcatch_analysis::text::printable;
use serde::Serialize;
use serde_json::Value;
use std::io::{self, Write};

const REPORT_SCRIPTS: [&str; 10] = [
    include_str!("script/dom.js"),
    include_str!("script/state.js"),
    include_str!("script/findings.js"),
    include_str!("script/axis.js"),
    include_str!("script/timeline.js"),
    include_str!("script/causes.js"),
    include_str!("script/detail.js"),
    include_str!("script/flame.js"),
    include_str!("script/waiting.js"),
    include_str!("script/report.js"),
];
const DIFF_SCRIPTS: [&str; 2] = [include_str!("script/dom.js"), include_str!("script/diff.js")];

fn make_printable(value: &mut Value) {
    match value {
        // Our own notes have several lines.
        Value::String(text) => *text = text.split('\n').map(printable).collect::<Vec<_>>().join("\n"),
        Value::Array(items) => {
            for item in items.iter_mut() {
                make_printable(item);
            }
        }
        Value::Object(fields) => {
            for item in fields.values_mut() {
                make_printable(item);
            }
        }
        _ => {}
    }
}

fn write(out: &mut dyn Write, title: &str, body: &str, scripts: &[&str], data: &impl Serialize) -> io::Result<()> {
    let mut data = serde_json::to_value(data)?;
    make_printable(&mut data);
    // Inside a script element, only `<` can end the data early.
    let (data, style, script) = (data.to_string().replace('<', "\\u003c"), include_str!("style.css"), scripts.concat());
    let policy = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
    writeln!(out, "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">")?;
    writeln!(out, "<meta http-equiv=\"Content-Security-Policy\" content=\"{policy}\">")?;
    writeln!(
        out,
        "<meta name=\"viewport\" content=\"width=device-width\">\n<title>{title}</title>\n<style>\n{style}</style>\n{body}"
    )?;
    writeln!(
        out,
        "<script id=\"data\" type=\"application/json\">{data}</script>\n<script>\n\"use strict\";\n{script}</script>\n</html>"
    )
}

pub fn write_report(
    out: &mut dyn Write,
    report: &Report,
    summary: &Summary,
    coverage: &Coverage,
    timeline: Timeline,
    own: &[String],
) -> io::Result<()> {
    #[derive(Serialize)]
    struct Data<'a> {
        report: &'a Report,
        #[serde(flatten)]
        timeline: timeline::Drawn,
    }

    let timeline = timeline.draw(summary, coverage, report.period.start_unix_ns, own);
    write(out, "Slow and stuck tasks", include_str!("report.html"), &REPORT_SCRIPTS, &Data { report, timeline })
}

pub fn write_diff(out: &mut dyn Write, diff: &Diff) -> io::Result<()> {
    write(out, "What changed", include_str!("diff.html"), &DIFF_SCRIPTS, diff)
}
