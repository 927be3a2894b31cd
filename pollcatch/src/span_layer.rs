//! The `tracing-subscriber` layer that gives each long poll its spans.

use crate::hot_path::slots;
use crate::hot_path::spans::{self, shard};
use crate::sync::lock;
use pollcatch_format::{Span, prefix};
use std::fmt::{self, Write};
use std::sync::atomic::Ordering::{Relaxed, Release};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::filter::{Filtered, LevelFilter};
use tracing_subscriber::layer::{Context, Filter, Layer};
use tracing_subscriber::registry::LookupSpan;

const MAX_FIELDS: usize = 8;
const MAX_VALUE_LEN: usize = 96;

/// Gives each long poll the `tracing` spans that it was in, and their parents, and so the id of its request. Needs the feature
/// `spans`.
///
/// ```
/// use tracing_subscriber::prelude::*;
///
/// tracing_subscriber::registry().with(pollcatch::SpanLayer::new(["request_id"])).init();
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
    ///
    /// It turns on no event, and no span below `INFO`. It sees those that another layer has turned on.
    pub fn new<S>(fields: impl IntoIterator<Item = impl AsRef<str>>) -> Filtered<SpanLayer, impl Filter<S>, S> {
        Filtered::new(
            SpanLayer { fields: fields.into_iter().map(|name| name.as_ref().trim().into()).collect() },
            Modest,
        )
    }

    /// This runs the user's `Debug` code, so no lock may be held.
    fn chosen(&self, record: impl FnOnce(&mut dyn Visit)) -> Vec<(std::sync::Arc<str>, std::sync::Arc<str>)> {
        let mut chosen = Chosen { layer: self, fields: Vec::new() };
        record(&mut chosen);
        chosen.fields
    }
}

/// A layer with no filter would turn on every callsite that the other layers' own filters leave off.
struct Modest;

impl<S> Filter<S> for Modest {
    fn enabled(&self, callsite: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        callsite.is_span()
    }

    fn callsite_enabled(&self, callsite: &'static Metadata<'static>) -> Interest {
        if callsite.is_span() && *callsite.level() <= Level::INFO { Interest::always() } else { Interest::never() }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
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

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for SpanLayer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let parent = context.span(id).and_then(|span| span.parent()).map(|parent| parent.id().into_u64());
        let span = Span {
            name: prefix(attributes.metadata().name(), MAX_VALUE_LEN).into(),
            fields: self.chosen(|visit| attributes.record(visit)),
        };
        lock(&shard(id.into_u64()).0).insert(id.into_u64(), (span, parent));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, _: Context<'_, S>) {
        let fields = self.chosen(|visit| values.record(visit));
        if let Some((span, _)) = lock(&shard(id.into_u64()).0).get_mut(&id.into_u64()) {
            span.fields.retain(|(old, _)| fields.iter().all(|(new, _)| new != old));
            span.fields.extend(fields);
            span.fields.truncate(MAX_FIELDS);
        }
    }

    #[inline]
    fn on_enter(&self, id: &Id, _: Context<'_, S>) {
        let Some(slot) = slots::own() else { return };
        let depth = slot.span_depth.load(Relaxed);
        if let Some(top) = slot.spans.get(depth) {
            top.store(id.into_u64(), Relaxed);
        }
        slot.span_depth.store(depth + 1, Release);
    }

    #[inline]
    fn on_exit(&self, id: &Id, _: Context<'_, S>) {
        let Some(slot) = slots::own() else { return };
        let depth = slot.span_depth.load(Relaxed);
        let open = &slot.spans[..depth.min(slot.spans.len())];
        // Guards may be dropped in any order, and a span may have been entered before the thread had a slot.
        match open.iter().rposition(|open| open.load(Relaxed) == id.into_u64()).filter(|_| depth <= slot.spans.len()) {
            Some(index) => {
                for pair in open[index..].windows(2) {
                    pair[0].store(pair[1].load(Relaxed), Relaxed);
                }
            }
            None if depth > slot.spans.len() => {}
            None => return,
        }
        slot.span_depth.store(depth - 1, Release);
    }

    fn on_close(&self, id: Id, _: Context<'_, S>) {
        let closed = lock(&shard(id.into_u64()).0).remove(&id.into_u64());
        if let Some(((span, _), slot)) = closed.zip(slots::own()) {
            spans::closed(slot, id.into_u64(), span);
        }
    }
}
