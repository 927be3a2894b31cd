//! The `tracing-subscriber` layer that gives each long poll its spans.

use crate::spans::shard;
use crate::{lock, poll};
use pollcatch_report::Span;
use pollcatch_report::text::prefix;
use std::fmt::{self, Write};
use std::sync::atomic::Ordering::{Relaxed, Release};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing_subscriber::layer::{Context, Layer};

const MAX_FIELDS: usize = 8;
const MAX_VALUE_LEN: usize = 96;

/// Gives each long poll the `tracing` spans that it was in, and so the id of its request or trace. Needs the feature
/// `spans`.
///
/// ```
/// use tracing_subscriber::prelude::*;
///
/// tracing_subscriber::registry().with(pollcatch::SpanLayer::new(["request_id", "trace_id"])).init();
/// ```
///
/// Every span's name is kept, but only the fields that you name, since others may hold what should not be in a
/// recording. A value is cut at 96 bytes, a span keeps 8 fields, and a poll keeps its outermost 16 spans or 768 bytes.
#[derive(Clone, Debug)]
pub struct SpanLayer {
    fields: Vec<std::sync::Arc<str>>,
}

impl SpanLayer {
    /// A layer that keeps the fields with these names.
    pub fn new(fields: impl IntoIterator<Item = impl AsRef<str>>) -> SpanLayer {
        SpanLayer { fields: fields.into_iter().map(|name| name.as_ref().trim().into()).collect() }
    }

    /// This runs the user's `Debug` code, so no lock may be held.
    fn chosen(&self, record: impl FnOnce(&mut dyn Visit)) -> Vec<(std::sync::Arc<str>, std::sync::Arc<str>)> {
        let mut chosen = Chosen { layer: self, fields: Vec::new() };
        record(&mut chosen);
        chosen.fields
    }
}

struct Chosen<'a> {
    layer: &'a SpanLayer,
    fields: Vec<(std::sync::Arc<str>, std::sync::Arc<str>)>,
}

/// Text that takes no more once it is long enough. It does not fail, since some `Debug` code would panic on that.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += prefix(text, MAX_VALUE_LEN - self.0.len());
        Ok(())
    }
}

impl Visit for Chosen<'_> {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if let Some(name) =
            self.layer.fields.iter().find(|name| ***name == *field.name()).filter(|_| self.fields.len() < MAX_FIELDS)
        {
            let mut text = Bounded(String::new());
            let _ = write!(text, "{value:?}");
            self.fields.push((name.clone(), text.0.into()));
        }
    }
}

impl<S: tracing::Subscriber> Layer<S> for SpanLayer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, _: Context<'_, S>) {
        let span = Span {
            name: prefix(attributes.metadata().name(), MAX_VALUE_LEN).into(),
            fields: self.chosen(|visit| attributes.record(visit)),
        };
        lock(&shard(id.into_u64()).0).insert(id.into_u64(), span);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, _: Context<'_, S>) {
        let fields = self.chosen(|visit| values.record(visit));
        if let Some(span) = lock(&shard(id.into_u64()).0).get_mut(&id.into_u64()) {
            span.fields.retain(|(old, _)| fields.iter().all(|(new, _)| new != old));
            span.fields.extend(fields);
            span.fields.truncate(MAX_FIELDS);
        }
    }

    #[inline]
    fn on_enter(&self, id: &Id, _: Context<'_, S>) {
        let Some(slot) = poll::own_slot() else { return };
        let depth = slot.span_depth.load(Relaxed);
        slot.spans.get(depth).inspect(|top| top.store(id.into_u64(), Relaxed));
        slot.span_depth.store(depth + 1, Release);
    }

    #[inline]
    fn on_exit(&self, id: &Id, _: Context<'_, S>) {
        let Some(slot) = poll::own_slot() else { return };
        let depth = slot.span_depth.load(Relaxed);
        let open = &slot.spans[..depth.min(slot.spans.len())];
        // Guards may be dropped in any order, and a span may have been entered before the thread had a slot.
        match open.iter().rposition(|open| open.load(Relaxed) == id.into_u64()).filter(|_| depth <= slot.spans.len()) {
            Some(index) => open[index..].windows(2).for_each(|pair| pair[0].store(pair[1].load(Relaxed), Relaxed)),
            None if depth > slot.spans.len() => {}
            None => return,
        }
        slot.span_depth.store(depth - 1, Release);
    }

    fn on_close(&self, id: Id, _: Context<'_, S>) {
        lock(&shard(id.into_u64()).0).remove(&id.into_u64());
    }
}
