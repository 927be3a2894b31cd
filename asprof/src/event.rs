//! Custom events.

use crate::ffi::{Library, MAX_EVENT_LEN, too_long};
use crate::{Error, ErrorKind, Payload};
use std::ffi::CString;
use std::fmt;
use std::io::{self, Write};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::Instant;

/// Ends the name of a span's event, whose payload starts with its length in nanoseconds, as a little-endian `u64`.
const SPAN_SUFFIX: &str = "/span.v1";

/// A registered event name, from [`Profiler::register_event`](crate::Profiler::register_event).
#[derive(Clone, Copy, Debug)]
pub struct EventKey {
    library: Library,
    key: i32,
}

impl EventKey {
    pub(crate) fn register(library: Library, name: &str, suffix: &str) -> Result<EventKey, Error> {
        let valid = (1..=1024).contains(&name.len()) && !name.ends_with(SPAN_SUFFIX);
        let Some(name) = CString::new([name, suffix].concat()).ok().filter(|_| valid) else {
            let message =
                format!("an event's name has 1 to 1024 bytes, holds no NUL, and does not end in {SPAN_SUFFIX}");
            return Err(Error::invalid(message));
        };
        Ok(EventKey { library, key: library.register(&name)? })
    }

    /// Records up to [`MAX_EVENT_LEN`] bytes, with this thread and the time.
    ///
    /// `Ok` does not mean that the event was kept. The library drops it silently when nothing is recording, during a
    /// flush or a rotation, and when many threads emit at once. Now and then the call blocks to write a buffer.
    ///
    /// # Errors
    ///
    /// If there are too many bytes, or in a forked child.
    #[inline]
    pub fn emit(&self, data: &[u8]) -> Result<(), Error> {
        self.library.emit(self.key, data)
    }
}

/// A kind of event that can sit in a `static`. It registers its name at first use, and never loads the library.
///
/// If the payload borrows, write its lifetime as `'static`. Each call may still borrow for any time.
///
/// ```
/// struct Query<'a> {
///     table: &'a str,
/// }
///
/// impl asprof::Payload for Query<'_> {
///     fn encode(&self, out: &mut impl std::io::Write) -> std::io::Result<()> {
///         self.table.encode(out)
///     }
/// }
///
/// static QUERY: asprof::Event<Query<'static>> = asprof::Event::new("app.QueryV1");
///
/// let table = String::from("users");
/// QUERY.record(&Query { table: &table });
/// let _timed = QUERY.span(Query { table: &table });
/// ```
pub struct Event<T: ?Sized = [u8]> {
    keys: Keys,
    /// Covariant, so that an event for `Query<'static>` is also one for `Query<'a>`.
    payload: PhantomData<fn() -> *const T>,
}

#[derive(Debug)]
struct Keys {
    name: &'static str,
    /// Of the plain event and of the span, or -1.
    cached: [AtomicI32; 2],
}

impl<T: ?Sized> fmt::Debug for Event<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Event").field(&self.keys.name).finish()
    }
}

impl<T: Payload + ?Sized> Event<T> {
    /// An event with this name, of 1 to 1,024 bytes.
    pub const fn new(name: &'static str) -> Event<T> {
        Event { keys: Keys { name, cached: [AtomicI32::new(-1), AtomicI32::new(-1)] }, payload: PhantomData }
    }

    /// Records the payload, as [`EventKey::emit`] does.
    ///
    /// ```
    /// static CACHE_MISS: asprof::Event<str> = asprof::Event::new("app.CacheMissV1");
    ///
    /// asprof::Profiler::load()?;
    /// CACHE_MISS.emit("user:42")?;
    /// # Ok::<(), asprof::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the library has not been loaded, the name is not valid, or the payload fails or is too long.
    pub fn emit(&self, payload: &T) -> Result<(), Error> {
        self.keys.write(None, payload)
    }

    /// Records the payload if a recording is running, and otherwise does nothing. This suits a library, which cannot
    /// know whether its program has a profiler. The first failure in a process goes to stderr.
    #[inline]
    pub fn record(&self, payload: &T) {
        if crate::is_recording() {
            report(self.emit(payload));
        }
    }
}

impl<T: Payload> Event<T> {
    /// Starts timing. The returned guard records the payload and the time taken when it ends.
    ///
    /// ```
    /// static ROWS: asprof::Event<u32> = asprof::Event::new("app.RowsV1");
    ///
    /// let mut rows = ROWS.span(0);
    /// *rows += 25;
    /// ```
    pub fn span(&self, payload: T) -> Span<'_, T> {
        self.keys.span(payload)
    }
}

impl Event<str> {
    /// Starts timing, with a `&str` or a `String` as the payload.
    pub fn span<P: Payload + AsRef<str>>(&self, text: P) -> Span<'_, P> {
        self.keys.span(text)
    }
}

impl Event<[u8]> {
    /// Starts timing, with a slice, an array or a vector of bytes as the payload.
    pub fn span<P: Payload + AsRef<[u8]>>(&self, bytes: P) -> Span<'_, P> {
        self.keys.span(bytes)
    }
}

impl Keys {
    fn span<P: Payload>(&self, payload: P) -> Span<'_, P> {
        Span { keys: Some(self), start: Instant::now(), payload }
    }

    fn write(&self, span_start: Option<Instant>, payload: &(impl Payload + ?Sized)) -> Result<(), Error> {
        let key = self.key(span_start.is_some())?;
        let mut buffer = [0; MAX_EVENT_LEN];
        let mut free = &mut buffer[..];
        let nanos = span_start.map(|start| (start.elapsed().as_nanos() as u64).to_le_bytes());
        let encoded =
            free.write_all(nanos.as_ref().map_or(&[], |nanos| nanos)).and_then(|()| payload.encode(&mut free));
        let len = MAX_EVENT_LEN - free.len();
        match encoded {
            Ok(()) => key.emit(&buffer[..len]),
            Err(error) if error.kind() == io::ErrorKind::WriteZero => Err(too_long()),
            Err(error) => {
                Err(Error::invalid(format!("cannot encode the event {:?}: {error}", self.name)).caused_by(error))
            }
        }
    }

    fn key(&self, span: bool) -> Result<EventKey, Error> {
        let Some(library) = Library::current() else {
            asprof_sys::closed().map_or(Ok(()), Err)?;
            return Err(Error::new(ErrorKind::NotLoaded, "async-profiler is not loaded; call `Profiler::load` first"));
        };
        let cached = &self.cached[usize::from(span)];
        match cached.load(Ordering::Relaxed) {
            -1 => EventKey::register(library, self.name, if span { SPAN_SUFFIX } else { "" })
                .inspect(|registered| cached.store(registered.key, Ordering::Relaxed)),
            key => Ok(EventKey { library, key }),
        }
    }
}

/// Times a stretch of work, and dereferences to its payload. See [`Event::span`].
///
/// It may move between threads, and is recorded on the one where it ends. On drop, a profiler that is not loaded is
/// no failure, and the first real one goes to stderr.
#[derive(Debug)]
#[must_use = "dropping a Span ends it"]
pub struct Span<'a, T: Payload> {
    keys: Option<&'a Keys>,
    start: Instant,
    payload: T,
}

impl<T: Payload> Span<'_, T> {
    /// Ends the span.
    ///
    /// # Errors
    ///
    /// As for [`Event::emit`].
    pub fn finish(mut self) -> Result<(), Error> {
        self.end()
    }

    fn end(&mut self) -> Result<(), Error> {
        self.keys.take().map_or(Ok(()), |keys| keys.write(Some(self.start), &self.payload))
    }
}

impl<T: Payload> Deref for Span<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.payload
    }
}

impl<T: Payload> DerefMut for Span<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.payload
    }
}

impl<T: Payload> Drop for Span<'_, T> {
    fn drop(&mut self) {
        report(self.end());
    }
}

/// Writes the first real failure that has no caller to go to.
fn report(result: Result<(), Error>) {
    static FAILED: AtomicBool = AtomicBool::new(false);
    if let Err(error) = result
        && !matches!(error.kind(), ErrorKind::NotLoaded | ErrorKind::Closed)
        && !FAILED.swap(true, Ordering::Relaxed)
    {
        crate::warn(format_args!("an event or a span was not recorded: {error}"));
    }
}
