//! Custom events.

use crate::ffi::Library;
use crate::{Error, ErrorKind};
use std::ffi::CString;
use std::fmt;
use std::io::{self, Write};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::Instant;

/// The most bytes in a custom event.
pub const MAX_EVENT_LEN: usize = asprof_sys::ASPROF_MAX_JFR_EVENT_LENGTH as usize;

/// Ends the name of a span's event, whose payload starts with its length in nanoseconds, as a little-endian `u64`.
const SPAN_SUFFIX: &str = "/span.v1";

#[cold]
pub(crate) fn too_long() -> Error {
    Error::invalid("an event holds at most 2048 bytes, of which a span takes 8; shorten or split the payload")
}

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
    #[inline]
    pub fn emit(&self, data: &[u8]) -> Result<(), Error> {
        self.library.emit(self.key, data)
    }
}

/// A value that an [`Event`] carries. Put a version in the event's name, so that old recordings stay readable.
pub trait Payload {
    /// Writes the value. Writing more than an event holds fails.
    fn encode(&self, out: &mut impl Write) -> io::Result<()>;
}

impl Payload for [u8] {
    fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(self)
    }
}

impl Payload for str {
    fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(self.as_bytes())
    }
}

impl Payload for String {
    fn encode(&self, out: &mut impl Write) -> io::Result<()> {
        self.as_str().encode(out)
    }
}

impl Payload for () {
    fn encode(&self, _: &mut impl Write) -> io::Result<()> {
        Ok(())
    }
}

/// A kind of event that can sit in a `static`. It registers its name at first use, and never loads the library.
///
/// ```no_run
/// static CACHE_MISS: asprof::Event<str> = asprof::Event::new("app.CacheMissV1");
///
/// asprof::Profiler::load()?;
/// CACHE_MISS.emit("user:42")?;
/// # Ok::<(), asprof::Error>(())
/// ```
pub struct Event<T: ?Sized = [u8]> {
    name: &'static str,
    /// The keys of the plain event and of the span, or -1.
    keys: [AtomicI32; 2],
    payload: PhantomData<fn(&T)>,
}

impl<T: ?Sized> fmt::Debug for Event<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Event").field(&self.name).finish()
    }
}

impl<T: Payload + ?Sized> Event<T> {
    /// An event with this name, of 1 to 1,024 bytes.
    pub const fn new(name: &'static str) -> Event<T> {
        Event { name, keys: [AtomicI32::new(-1), AtomicI32::new(-1)], payload: PhantomData }
    }

    /// Records the payload, as [`EventKey::emit`] does. It fails if the library has not been loaded.
    pub fn emit(&self, payload: &T) -> Result<(), Error> {
        self.write(None, payload)
    }

    /// Starts timing. The returned guard records the payload and the time taken when it ends.
    pub fn span(&self, payload: T) -> Span<'_, T>
    where
        T: Sized,
    {
        Span { event: Some(self), start: Instant::now(), payload }
    }

    fn write(&self, span_start: Option<Instant>, payload: &T) -> Result<(), Error> {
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
            Err(error) => Err(Error::invalid(format!("cannot encode the event {:?}: {error}", self.name))),
        }
    }

    fn key(&self, span: bool) -> Result<EventKey, Error> {
        let Some(library) = Library::current() else {
            asprof_sys::closed().map_or(Ok(()), Err)?;
            return Err(Error::new(ErrorKind::NotLoaded, "async-profiler is not loaded; call `Profiler::load` first"));
        };
        let cached = &self.keys[usize::from(span)];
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
    event: Option<&'a Event<T>>,
    start: Instant,
    payload: T,
}

impl<T: Payload> Span<'_, T> {
    /// Ends the span, and returns any failure to record it.
    pub fn finish(mut self) -> Result<(), Error> {
        self.end()
    }

    fn end(&mut self) -> Result<(), Error> {
        self.event.take().map_or(Ok(()), |event| event.write(Some(self.start), &self.payload))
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

static SPAN_FAILED: AtomicBool = AtomicBool::new(false);

impl<T: Payload> Drop for Span<'_, T> {
    fn drop(&mut self) {
        if let Err(error) = self.end()
            && !matches!(error.kind(), ErrorKind::NotLoaded | ErrorKind::Closed)
            && !SPAN_FAILED.swap(true, Ordering::Relaxed)
        {
            crate::warn(format_args!("a span was not recorded: {error}"));
        }
    }
}
