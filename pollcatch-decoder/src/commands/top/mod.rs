//! `top`: follows a recording in the terminal.

mod rows;
mod screen;

use super::follow::Follower;
use crate::output;
use anyhow::{Context, Result};
use pollcatch_analysis::text::printable;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event;
use rows::RowKind;
use screen::Screen;
use std::collections::HashSet;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A refresh is followed by a rest this many times as long, within these bounds, which keeps `top` to 2% of a core.
const REST_RATIO: u32 = 60;
const SHORTEST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_millis(1500);

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The live file
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// Name a stripped program's frames from this binary, debug file or folder of them; may be repeated
    #[arg(long, value_name = "PATH")]
    debug: Vec<PathBuf>,
    /// Count this crate as the program's own; may be repeated
    #[arg(long, value_name = "CRATE")]
    own: Vec<String>,
}

fn rest_after(began: Instant) -> Duration {
    (began.elapsed() * REST_RATIO).clamp(SHORTEST_REST, LONGEST_REST)
}

pub fn run(Arguments { file, debug, own }: Arguments) -> Result<()> {
    let mut follower = Follower::open(&file, &debug, &own)?;
    if !std::io::stdout().is_terminal() {
        return print_news(&mut follower);
    }
    let is_ended = Arc::new(AtomicBool::new(false));
    #[cfg(unix)]
    for &signal in signal_hook::consts::TERM_SIGNALS.iter().chain(&[signal_hook::consts::SIGHUP]) {
        signal_hook::flag::register(signal, Arc::clone(&is_ended))?;
    }
    // This also has a panic restore the terminal.
    let shown = ratatui::try_init().context("cannot use the terminal; pipe the output to get lines");
    let shown =
        shown.and_then(|mut terminal| show(&mut terminal, &mut follower, &file.display().to_string(), &is_ended));
    let _ = ratatui::try_restore();
    shown
}

fn show(terminal: &mut DefaultTerminal, follower: &mut Follower, name: &str, is_ended: &AtomicBool) -> Result<()> {
    let (mut screen, mut due) = (Screen::default(), Instant::now());
    while !is_ended.load(Relaxed) {
        if Instant::now() >= due {
            let (began, report) = (Instant::now(), follower.refresh());
            screen.update(&report, rows::of(&report));
            due = Instant::now() + rest_after(began);
        }
        terminal.draw(|frame| screen.draw(frame, name))?;
        let wait = due.saturating_duration_since(Instant::now()).min(SHORTEST_REST);
        if event::poll(wait)? && event::read()?.as_key_press_event().is_some_and(|key| !screen.press(key)) {
            break;
        }
    }
    Ok(())
}

/// A finding is new again once it has been gone for a minute.
fn print_news(follower: &mut Follower) -> Result<()> {
    let mut known: HashSet<String> = HashSet::new();
    loop {
        let (began, report) = (Instant::now(), follower.refresh());
        let findings = rows::of(&report)
            .into_iter()
            .filter(|row| matches!(row.kind, RowKind::Stuck | RowKind::Finding))
            .map(|row| (row.id, row.line));
        let blind_spots = report.blind_spots.iter().map(|alert| (alert.clone(), alert.clone()));
        let (findings, time) =
            (blind_spots.chain(findings).collect::<Vec<_>>(), output::utc(report.period.end_unix_ns, 0));
        let mut news = findings.iter().filter(|(id, _)| !known.contains(id));
        output::print(|out| news.try_for_each(|(_, line)| writeln!(out, "{time} {}", printable(line))))?;
        known = findings.into_iter().map(|(id, _)| id).collect();
        std::thread::sleep(rest_after(began));
    }
}
