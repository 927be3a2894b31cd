//! Reads the polls that a command is about, one at a time, and keeps all that is known of what they leave out.

use crate::output;
use crate::read::filter::Filter;
use crate::read::input::{self, InputGaps};
use crate::read::sources::Inputs;
use anyhow::{Result, bail};
use asprof_jfr::Chunk;
use pollcatch_analysis::causes::Summary;
use pollcatch_analysis::findings::Observed;
use pollcatch_analysis::text::Nanos;
use pollcatch_analysis::waits::Waits;
use pollcatch_analysis::{Coverage, PollExt, frames};
use pollcatch_format::{Poll, Seen, Snapshot, Source};
use pollcatch_read::{Analysis, Options};
use pollcatch_stacks::Stack;
use pollcatch_stacks::symbols::{self, DebugFiles};
use std::cell::RefCell;
use std::collections::BTreeSet;

const STRIPPED: &str = "function names are missing, because the program's binary was stripped. If Cargo did that, set \
                        `strip = false` in [profile.release] and record again. If it was done after the build, give the \
                        unstripped file, or its debug file, with --debug PATH";
const STRIPPED_FOR_GOOD: &str = "function names are missing, because the program's binary was stripped or could not be \
                                 read; build it with `strip = \"debuginfo\"` or `strip = false`";

pub const OPEN_END: &str = "the recording was not stopped, and its last moments may be missing";

/// Finds out which of the crates that `--own` names are in no stack.
struct OwnCrates {
    unseen: Vec<String>,
    searched: foldhash::HashSet<Stack>,
}

impl OwnCrates {
    fn new(own: &[String]) -> OwnCrates {
        OwnCrates { unseen: own.into(), searched: Default::default() }
    }

    fn see(&mut self, stack: &Stack) {
        if !self.unseen.is_empty() && self.searched.insert(stack.clone()) {
            self.unseen.retain(|name| !stack.iter().any(|frame| symbols::is_in_crate(frame, name)));
        }
    }
}

#[derive(Default)]
pub struct Reading {
    pub coverage: Coverage,
    pub gaps: InputGaps,
    pub waits: Waits,
    /// The time that was recorded and selected.
    period_ns: u64,
    pub loose_samples: Vec<Poll>,
    /// How many polls the filters kept, and how many they dropped.
    pub kept: u64,
    pub left_out: u64,
    /// What the filters and the least length keep, in words, and the period that they leave.
    pub filter: Option<String>,
    pub period: Option<(i64, i64)>,
    /// What to say of a label or a thread that no poll had, in a recording that may have had it in short ones.
    pub unmatched: Option<String>,
    min_ns: u64,
    is_filtered: bool,
    keeps_waits: bool,
    /// Whether an await has no names, so that its kind is not known.
    has_unnamed_awaits: bool,
}

impl Reading {
    /// Gives `visit` each poll and each sum of busy stretches, in no order, and warns of anything that is missing.
    pub fn of(
        inputs: &Inputs,
        filter: &Filter,
        options: Options,
        also: impl FnMut((&Chunk<'_>, &Coverage)) -> Result<()>,
        visit: impl FnMut(Poll),
    ) -> Result<Reading> {
        Reading::with_own(inputs, filter, options, &[], also, visit)
    }

    /// The same, where `own` names more crates whose awaits count as the program's.
    pub fn with_own(
        inputs: &Inputs,
        filter: &Filter,
        options: Options,
        own: &[String],
        mut also: impl FnMut((&Chunk<'_>, &Coverage)) -> Result<()>,
        mut visit: impl FnMut(Poll),
    ) -> Result<Reading> {
        filter.validate();
        let (min_ns, mut analysis, mut debug) =
            (options.min_ns, Analysis::new(options), DebugFiles::new(&inputs.debug));
        let (mut kept, mut left_out, mut stripped, mut met) = (0, 0, None, BTreeSet::new());
        let (mut waits, mut has_unnamed_awaits) = (Waits::new(own), false);
        let own_crates = RefCell::new(OwnCrates::new(own));
        let mut select = |mut poll: Poll, debug: &mut DebugFiles| {
            let is_poll = u64::from(poll.source != Source::Busy);
            if filter.is_set() && met.len() < 1 << 16 {
                met.extend(poll.label.iter().map(|label| Seen::Label(label.to_string())));
                met.insert(Seen::Thread(poll.thread_id, poll.thread_name.as_deref().unwrap_or_default().into()));
            }
            if !filter.keeps_poll(&poll) {
                left_out += is_poll;
                return;
            }
            debug.name_stacks(poll.stacks_mut());
            poll.note_if_hung();
            poll.settle();
            for sample in &poll.samples {
                own_crates.borrow_mut().see(&sample.stack);
            }
            // Looking at every stack would be slow, and a program that is stripped is so in all of them.
            let first = poll.samples.first().filter(|_| stripped.is_none() && (kept < 1000 || kept % 1000 == 0));
            if let Some(sample) = first.filter(|sample| frames::is_stripped(&sample.stack)) {
                stripped = Some(if sample.stack[0].address.is_some() { STRIPPED } else { STRIPPED_FOR_GOOD });
            }
            kept += is_poll;
            visit(poll);
        };
        let mut add_snapshots = |snapshots: Vec<Snapshot>, debug: &mut DebugFiles| {
            let is_kept =
                |snapshot: &Snapshot| filter.keeps_waits() && filter.keeps_time((snapshot.unix_ns, snapshot.unix_ns));
            for mut snapshot in snapshots.into_iter().filter(is_kept) {
                filter.select_labels(&mut snapshot);
                debug.name_stacks(snapshot.stacks_mut());
                has_unnamed_awaits =
                    has_unnamed_awaits || snapshot.stacks_mut().any(|stack| frames::is_stripped(stack));
                for stack in snapshot.stacks_mut() {
                    own_crates.borrow_mut().see(stack);
                }
                waits.add(snapshot);
            }
        };
        let mut gaps = input::read(inputs, |chunk| {
            let added = analysis.add_chunk(chunk);
            add_snapshots(analysis.take_snapshots(), &mut debug);
            analysis.take_settled(|poll| select(poll, &mut debug));
            also((chunk, analysis.coverage()))?;
            Ok(added?)
        })?;
        let mut findings = analysis.finish();
        add_snapshots(findings.snapshots, &mut debug);
        for poll in findings.polls.into_iter().chain(findings.busy) {
            select(poll, &mut debug);
        }
        findings.loose_samples.retain(|sample| filter.keeps_poll(sample));

        let mut coverage = findings.coverage;
        coverage.proven.retain(|proven| filter.keeps((proven.unix_ns, i64::MAX), 0, None, None));
        let knows_all = !coverage.seen.is_empty() && !coverage.seen.contains(&Seen::More) && coverage.uncaught_ns == 0;
        met.extend(coverage.seen.iter().cloned());
        let unmatched = filter.unmatched(&met);
        if let Some(problem) = unmatched.as_ref().filter(|_| knows_all) {
            bail!("{problem}");
        }
        if let Some((start, end)) = coverage.period.filter(|&period| !filter.keeps_time(period)) {
            bail!(
                "none of the recording lies between --since and --until: it runs from {} to {} UTC",
                output::date(start),
                output::date(end)
            );
        }
        let stripped = stripped.or(has_unnamed_awaits.then_some(STRIPPED));
        let mut warnings = [coverage.losses(), debug.problems()].concat();
        warnings.extend(
            own_crates.into_inner().unseen.iter().map(|name| format!("--own {name} matches no crate in any stack")),
        );
        warnings.extend((coverage.open_ends > 0).then(|| OPEN_END.into()));
        warnings.extend(stripped.map(String::from).into_iter().chain(unmatched.clone()));
        for warning in warnings.iter() {
            output::say("warning", warning);
        }
        gaps.warnings.append(&mut warnings);

        let least = (min_ns > coverage.threshold_ns.unwrap_or(0)).then(|| format!("of {} or more", Nanos(min_ns)));
        let parts: Vec<String> = least.into_iter().chain(filter.describe()).collect();
        let period = coverage.period.map(|period| filter.clip(period));
        let period_ns = period.map_or(0, |(start, end)| end.abs_diff(start)).min(coverage.recorded_ns);
        Ok(Reading {
            period_ns,
            waits,
            has_unnamed_awaits,
            keeps_waits: filter.keeps_waits(),
            filter: (!parts.is_empty()).then(|| format!("Only polls {}.", parts.join(", "))),
            period,
            loose_samples: findings.loose_samples,
            is_filtered: filter.is_set(),
            coverage,
            gaps,
            kept,
            left_out,
            unmatched,
            min_ns,
        })
    }

    /// Of a live file, whose `kept` polls and whose waits in this period the caller has read.
    pub fn of_period(coverage: Coverage, waits: Waits, kept: u64, (start, end): (i64, i64)) -> Reading {
        let period_ns = end.abs_diff(start).min(coverage.recorded_ns);
        Reading {
            coverage,
            waits,
            period_ns,
            kept,
            period: Some((start, end)),
            keeps_waits: true,
            ..Reading::default()
        }
    }

    /// All that it shows, with these sums of its polls.
    pub fn observe(&self, polls: Summary) -> Observed {
        let observed = Observed::new(polls, &self.waits, self.coverage.threshold_ns.unwrap_or(0), self.period_ns);
        Observed { proven: self.coverage.proven.clone(), ..observed }
    }

    /// What to say if the waits were not all counted.
    pub fn no_profile(&self) -> Option<String> {
        let too_old = || "The recording has no profile of waiting, because an older pollcatch made it.".into();
        self.no_awaits().or_else(|| (!self.waits.has_profile()).then(too_old))
    }

    /// What to say if a wait that is a finding could have gone unseen.
    pub fn no_awaits(&self) -> Option<String> {
        let reason = match &self.coverage.no_awaits {
            Some(reason) => reason,
            None if !self.keeps_waits => "--thread selects polls only",
            None if self.has_unnamed_awaits => "their stacks have no names: give the program's debug file with --debug",
            None if self.waits.latest_unix_ns().is_none() => "the recording has no snapshot of the tasks in this time",
            None => return None,
        };
        Some(format!("Awaits were not watched, because {reason}."))
    }

    /// What to say if any awaits went unseen: all of them, or those inside some futures.
    pub fn unseen_awaits(&self) -> Option<String> {
        self.no_awaits().or_else(|| self.waits.explain_hidden())
    }

    /// What to say if there are none. It never claims that none were long unless polls were seen.
    pub fn none_found(&self) -> Option<String> {
        let coverage = &self.coverage;
        let least = Nanos(self.min_ns.max(coverage.threshold_ns.unwrap_or(0)));
        let kind = if coverage.caught_any() { "poll" } else { "recorded poll" };
        let scope = if self.is_filtered { " that the filters select" } else { "" };
        coverage.saw_polls().then(|| match coverage.blind_spots().is_empty() {
            true => format!("No {kind}{scope} took {least} or more."),
            false => {
                format!("Part of the program was not watched. In the rest, no {kind}{scope} took {least} or more.")
            }
        })
    }

    /// For a command whose output cannot say why it is empty.
    pub fn explain_emptiness(&self) {
        let level =
            if self.coverage.saw_polls() && self.coverage.blind_spots().is_empty() { "note" } else { "warning" };
        for line in self.none_found().into_iter().chain(self.coverage.summary()) {
            output::say(level, &line);
        }
    }
}
