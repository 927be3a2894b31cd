//! Draws the rows, and takes the keys.

use super::rows::{RowKind, TopRow};
use crate::model::Report;
use pollcatch_analysis::text::{Nanos, printable};
use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{List, ListState, Paragraph, Wrap};
use std::time::SystemTime;

#[derive(Default)]
pub(super) struct Screen {
    head: Vec<String>,
    end_unix_ns: i64,
    rows: Vec<TopRow>,
    selected: usize,
    /// The row whose stack is shown, and how far that is scrolled.
    opened: Option<(TopRow, u16)>,
}

fn plain(text: &str) -> Line<'static> {
    Line::from(printable(text).to_string())
}

impl Screen {
    pub(super) fn update(&mut self, report: &Report, rows: Vec<TopRow>) {
        let find = |wanted: &TopRow| rows.iter().position(|row| row.id == wanted.id);
        // The first row is always the worst, so a selection that has not been moved stays there.
        self.selected = self.rows.get(self.selected).filter(|_| self.selected > 0).and_then(find).unwrap_or(0);
        if let Some((row, _)) = &mut self.opened {
            *row = find(row).map_or(row.clone(), |index| rows[index].clone());
        }
        self.head = report.verdict.iter().chain(&report.alerts).cloned().collect();
        (self.end_unix_ns, self.rows) = (report.period.end_unix_ns, rows);
    }

    /// Returns whether to go on.
    pub(super) fn press(&mut self, key: KeyEvent) -> bool {
        match (key.code, &mut self.opened) {
            (KeyCode::Char('c'), _) if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            (KeyCode::Char('q'), _) | (KeyCode::Esc, None) => return false,
            (KeyCode::Enter | KeyCode::Esc | KeyCode::Left, Some(_)) => self.opened = None,
            (KeyCode::Enter | KeyCode::Right, None) => {
                self.opened = self.rows.get(self.selected).map(|row| (row.clone(), 0))
            }
            (KeyCode::Down | KeyCode::Char('j'), Some((_, scroll))) => *scroll = scroll.saturating_add(1),
            (KeyCode::Up | KeyCode::Char('k'), Some((_, scroll))) => *scroll = scroll.saturating_sub(1),
            (KeyCode::Down | KeyCode::Char('j'), None) => {
                self.selected = (self.selected + 1).min(self.rows.len().saturating_sub(1))
            }
            (KeyCode::Up | KeyCode::Char('k'), None) => self.selected = self.selected.saturating_sub(1),
            _ => {}
        }
        true
    }

    pub(super) fn draw(&self, frame: &mut Frame<'_>, name: &str) {
        let now_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64;
        let title = match now_ns.saturating_sub(self.end_unix_ns).max(0) as u64 {
            _ if self.end_unix_ns == 0 => format!("{name}: no data yet"),
            age @ ..100_000_000_000 => {
                format!("{name}: the last minute of its data, which is {} s old", age / 1_000_000_000)
            }
            age => format!("{name}: the last minute of its data, which is {} old", Nanos(age)),
        };
        let head: Vec<Line<'_>> =
            [plain(&title).bold()].into_iter().chain(self.head.iter().map(|text| plain(text))).collect();
        let height: usize = head.iter().map(|line| line.width() / usize::from(frame.area().width.max(1)) + 1).sum();
        let heights = [Constraint::Length(height.min(8) as u16 + 1), Constraint::Fill(1), Constraint::Length(1)];
        let [top, body, foot] = Layout::vertical(heights).areas(frame.area());
        frame.render_widget(Paragraph::new(head).wrap(Wrap { trim: false }), top);
        let keys = if self.opened.is_some() {
            "Enter: back   Up, Down: scroll   q: quit"
        } else {
            "Enter: open its stack   Up, Down: choose   q: quit"
        };
        frame.render_widget(plain(keys).dim(), foot);

        if let Some((row, scroll)) = &self.opened {
            let lines: Vec<Line<'_>> =
                [plain(&row.line).bold()].into_iter().chain(row.details.iter().map(|text| plain(text))).collect();
            return frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: false }).scroll((*scroll, 0)), body);
        }
        let line = |row: &TopRow| match row.kind {
            RowKind::Stuck => plain(&row.line).red().bold(),
            RowKind::Finding => plain(&row.line).yellow(),
            RowKind::Requests => plain(&row.line),
            RowKind::Await => plain(&format!("waited: {}", row.line)),
            RowKind::Parked => plain(&format!("parked: {}", row.line)),
        };
        let list = List::new(self.rows.iter().map(line)).highlight_style(Style::new().reversed());
        frame.render_stateful_widget(list, body, &mut ListState::default().with_selected(Some(self.selected)));
    }
}
