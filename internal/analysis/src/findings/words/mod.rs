//! Says each finding in English. No other code words one, and no code reads these words back.

mod advice;
mod awaits;
mod long_polls;
mod runtime;
mod waits;
mod wording;

pub use advice::DEBUG_SETTING;
pub use awaits::{of_await, of_label, of_slowest};
pub use long_polls::{HolderPlace, figures, heading, holders, of_cause, of_parts, of_spans, state};
pub use waits::of_waits;
pub use wording::{Setting, Wording};

use super::finding::Finding;

impl Finding<'_> {
    /// Where the change is to be made, if there is such a place.
    pub fn location(&self) -> Option<String> {
        let place = self.place()?;
        Some(match self {
            Finding::LongPolls(cause) => heading(cause),
            Finding::SlowAwait(slow) if slow.is_shared => awaits::located(&slow.total.at),
            _ => place.to_string(),
        })
    }

    pub fn wording(&self, setting: &Setting<'_>) -> Wording {
        let mut wording = match self {
            Finding::Proven(proven) => {
                let (headline, details) = (proven.text[0].clone(), proven.text[1..].into());
                Wording { headline, details, cost: proven.text.clone(), ..Wording::default() }
            }
            Finding::LongPolls(cause) => return of_cause(cause, setting),
            Finding::Waits(evidence) => of_waits(evidence),
            Finding::SlowAwait(slow) => awaits::of_slow_await(slow),
            Finding::Unpolled(unpolled) => awaits::of_unpolled(unpolled),
            Finding::Redial(total) => awaits::of_redial(total, setting),
            Finding::Busy(busy) => runtime::of_busy(busy, setting),
            Finding::LackOfCpu(lack) => runtime::of_lack_of_cpu(lack),
        };
        wording.details.extend(setting.coverage.seen_in(&self.seen().runs));
        wording
    }
}
