//! `export`: stacks and timelines for other tools.

use crate::output::{self, WriteError, usage_error};
use crate::read::input;
use crate::read::reading::Reading;
use crate::read::samples::{Amounts, Samples, StackProfile};
use crate::read::sources::{Inputs, Selection};
use crate::render::{perfetto, pprof};
use anyhow::{Context, Result, ensure};
use pollcatch_analysis::text::printable;
use pollcatch_analysis::{PollExt, Verdict, sum};
use pollcatch_format::{Poll, Source};
use pollcatch_read::Options;
use pollcatch_stacks::Stack;
use std::io::{self, IsTerminal, Seek, Write};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Format {
    /// Lines of `outer;inner MICROSECONDS`, for flame graph tools
    #[value(alias = "collapsed")]
    Folded,
    /// A gzipped profile.proto
    Pprof,
    /// A timeline of long polls, spans and custom events, for Perfetto
    Perfetto,
    /// The finished chunks as they are, for the JDK's tools, which refuse a live or a killed file
    Jfr,
}

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The format; by default pprof for a file named *.pprof or *.pb.gz, perfetto for *.pftrace, jfr for *.jfr, and otherwise folded
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Export the count of every CPU and wall sample, in a poll or not
    #[arg(long)]
    all_samples: bool,
    /// Export the count of the samples inside the spans of this custom event; may be repeated
    #[arg(long, value_name = "NAME")]
    span: Vec<String>,
    /// Export the time spent waiting at each await
    #[arg(long, conflicts_with_all = ["all_samples", "span"])]
    awaits: bool,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    let name = arguments.output.as_ref().map(|path| path.to_string_lossy()).unwrap_or_default();
    let is_named = |endings: &[&str]| endings.iter().any(|end| name.ends_with(end));
    let format = match arguments.format {
        Some(format) => format,
        None if is_named(&[".svg", ".html"]) => {
            usage_error("export writes folded stacks, pprof or Perfetto; for a flame graph, use `report --html`")
        }
        None if is_named(&[".pprof", ".pb.gz", ".pb"]) => Format::Pprof,
        None if is_named(&[".pftrace", ".perfetto-trace"]) => Format::Perfetto,
        None if is_named(&[".jfr"]) => Format::Jfr,
        None => Format::Folded,
    };
    let (file, of_samples) = (arguments.output.as_deref(), arguments.all_samples || !arguments.span.is_empty());
    if format != Format::Folded && file.is_none() && io::stdout().is_terminal() {
        usage_error("this format is binary; name a file with -o, or pipe it");
    }
    if format == Format::Perfetto && of_samples {
        usage_error(
            "a Perfetto trace has polls and events, not samples; use folded or pprof with --all-samples or --span",
        );
    }
    if format == Format::Perfetto && arguments.awaits {
        usage_error("a Perfetto trace has no totals; use folded or pprof with --awaits");
    }
    let Selection { inputs, filter } = &mut arguments.selection;
    let options = Options { min_ns: input::nanos(inputs.take_min()), ..Options::default() };
    if format == Format::Jfr {
        if of_samples || arguments.awaits || filter.is_set() || options.min_ns > 0 {
            usage_error("chunks are copied whole, so nothing can be selected from them; give only the files");
        }
        return copy_finished_chunks(inputs, file);
    }
    if format == Format::Perfetto {
        let trace = perfetto::read(inputs, filter, options)?;
        return output::save(file, |out| out.write_all(&trace));
    }
    let profile = if arguments.awaits {
        read_awaits(&arguments.selection)?
    } else if of_samples {
        read_samples(&arguments.selection, arguments.span)?
    } else {
        read_polls(&arguments.selection, options)?
    };
    output::save(
        file,
        |out| if format == Format::Pprof { pprof::write(out, &profile) } else { write_folded(out, &profile) },
    )
}

/// The output is touched only once the input has been read.
fn copy_finished_chunks(inputs: &Inputs, file: Option<&Path>) -> Result<()> {
    let mut chunks = tempfile::tempfile().context("cannot make a temporary file; set TMPDIR")?;
    input::read(inputs, |chunk| {
        if chunk.is_finished() {
            chunks.write_all(chunk.bytes()).map_err(WriteError)?;
        }
        Ok(())
    })?;
    ensure!(chunks.stream_position()? > 0, "the input has no finished chunk");
    chunks.rewind()?;
    output::save(file, |out| io::copy(&mut chunks, out).map(drop))
}

fn read_awaits(Selection { inputs, filter }: &Selection) -> Result<StackProfile> {
    let (reading, mut amounts) = (super::awaits::read(inputs, filter, &[])?, Amounts::default());
    for total in reading.waits.awaits() {
        let mut unlabelled_ns = total.lengths.total;
        for (label, nanos) in total.labels.ranked() {
            unlabelled_ns = unlabelled_ns.saturating_sub(nanos);
            amounts.add(total.at.stack.clone(), Some(label), nanos);
        }
        if unlabelled_ns > 0 {
            amounts.add(total.at.stack, None, unlabelled_ns);
        }
    }
    if amounts.is_empty() {
        output::say("note", "The export is empty: no task waited.");
    }
    Ok(amounts.into_profile(false, reading.period.unwrap_or_default()))
}

fn read_polls(Selection { inputs, filter }: &Selection, options: Options) -> Result<StackProfile> {
    let mut amounts = Amounts::default();
    let add = |poll: Poll| {
        let blame = poll.blame();
        if blame.verdict == Verdict::AtFault && poll.source != Source::Busy {
            let stacks = Some(blame.stacks())
                .filter(|stacks| !stacks.is_empty())
                .unwrap_or(vec![(Stack::default(), blame.own_ns)]);
            for (stack, nanos) in stacks {
                amounts.add(stack, poll.label.clone(), nanos);
            }
        }
    };
    let reading = Reading::of(inputs, filter, options, |_| Ok(()), add)?;
    if amounts.is_empty() {
        reading.explain_emptiness();
        output::say("note", "The export is empty. --all-samples exports the samples outside polls too.");
    }
    Ok(amounts.into_profile(false, reading.period.unwrap_or_default()))
}

fn read_samples(Selection { inputs, filter }: &Selection, spans: Vec<String>) -> Result<StackProfile> {
    let (mut samples, mut caught) = (Samples::default(), Vec::new());
    samples.spans = spans;
    // A `Catcher`'s own samples are in its polls. They have addresses, which async-profiler's lack.
    let keep = |poll: Poll| {
        let own = poll.samples.into_iter().filter(|sample| sample.stack.iter().any(|frame| frame.address.is_some()));
        caught.extend(own.map(|sample| (poll.thread_id, sample)));
    };
    let reading = Reading::of(inputs, filter, Options::default(), |(chunk, _)| samples.add_chunk(chunk, filter), keep)?;
    for (thread, sample) in caught {
        samples.add(thread, sample.unix_ns, sample.stack, sample.count.into());
    }
    let others = Some(Vec::from_iter(samples.other_spans.clone()).join(", ")).filter(|others| !others.is_empty());
    ensure!(
        samples.spans.is_empty() || samples.join_spans(),
        "--span matches nothing in the recording. Its spans are: {}",
        others.as_deref().unwrap_or("none")
    );
    if samples.amounts.is_empty() {
        output::say("note", "The export is empty: the recording holds no samples that the filters select.");
    }
    Ok(samples.amounts.into_profile(true, reading.period.unwrap_or_default()))
}

fn write_folded(out: &mut dyn Write, profile: &StackProfile) -> io::Result<()> {
    // The format has no labels, no lines, and no escape for its separator.
    let mut lines = std::collections::BTreeMap::<String, u64>::new();
    for ((stack, _), amount) in &profile.amounts {
        let names: Vec<String> =
            stack.iter().rev().map(|frame| printable(&frame.symbol_or_address()).replace(';', ",")).collect();
        let total = lines.entry(names.join(";")).or_default();
        *total = sum([*total, *amount]);
    }
    for (names, &amount) in lines.iter() {
        writeln!(out, "{names} {}", if profile.counts { amount } else { amount.div_ceil(1000) })?;
    }
    Ok(())
}
