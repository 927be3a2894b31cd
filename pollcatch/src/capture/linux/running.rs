//! Samples a running thread. Its signal handler only copies registers and stack bytes into a buffer.

use super::memory::{Copied, Registers};
use super::{arch, sampling};
use crate::capture::Hit;
use crate::{clock, os};
use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_void};
use std::mem::zeroed;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

const BUFFERED_SAMPLES: usize = 4;
/// The most of a stack that a sample keeps. Only the pages that are used take memory.
const COPY_LEN: usize = 128 << 10;
const MAX_STACK_LEN: u64 = 64 << 20;
const SIGNAL_STACK_LEN: usize = 64 << 10;
/// At least a page, on any kernel.
const GUARD_LEN: usize = 64 << 10;
/// A timer's value, which says that the thread is a guest.
const GUEST: usize = 0x6775_6573;

const EMPTY: u8 = 0;
const IN_USE: u8 = 1;
const FULL: u8 = 2;

#[derive(Clone, Copy, Default)]
struct SampleHeader {
    hit: Hit,
    registers: Registers,
    base: u64,
    len: usize,
}

/// One sample. Whoever has moved `state` to `IN_USE` owns the header, and the entry's part of the buffer's pages.
#[derive(Default)]
struct BufferedSample {
    state: AtomicU8,
    header: UnsafeCell<SampleHeader>,
}

// SAFETY: `state` gives the header to one thread at a time.
unsafe impl Sync for BufferedSample {}

impl BufferedSample {
    fn claim(&self, state: u8) -> bool {
        self.state.load(Relaxed) == state && self.state.compare_exchange(state, IN_USE, Acquire, Relaxed).is_ok()
    }
}

/// Where one thread's samples wait to be collected. When it is full, new ones are dropped.
#[derive(Default)]
pub(crate) struct SampleBuffer {
    entries: [BufferedSample; BUFFERED_SAMPLES],
    /// A guard, a signal stack, and each entry's copy. It is never unmapped.
    pages: OnceLock<Option<usize>>,
    thread: AtomicU32,
    /// The top of the thread's stack, or 0.
    stack_top: AtomicU64,
    signalled_asleep: AtomicBool,
    /// The thread's CPU time at its last sample: exactly, and as the kernel's ticks count it.
    sampled_ns: [AtomicU64; 2],
}

/// What the handler needs of a thread that has a buffer: that, its stack's bounds, and what to tag samples with.
type Resident = (&'static SampleBuffer, u64, u64, fn() -> [u64; 4]);

thread_local!(static RESIDENT: Cell<Option<Resident>> = const { Cell::new(None) });

/// The bounds of the calling thread's stack, if it has a buffer.
#[inline(always)]
pub(super) fn own_stack() -> Option<std::ops::Range<u64>> {
    RESIDENT.try_with(Cell::get).ok()?.map(|(_, low, top, _)| low..top)
}

/// Lent to threads that have none of their own. One is free while its `thread` is 0.
static GUESTS: OnceLock<[SampleBuffer; 4]> = OnceLock::new();

impl SampleBuffer {
    /// Installs the handler. No thread is sampled before this.
    pub(crate) fn prepare() {
        sampling::install(on_signal);
    }

    fn map_pages(&self) -> Option<usize> {
        *self.pages.get_or_init(|| {
            let (len, flags) =
                (GUARD_LEN + SIGNAL_STACK_LEN + BUFFERED_SAMPLES * COPY_LEN, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            // SAFETY: the mapping is new, and only its own first pages are closed. Huge pages would make all of it resident.
            unsafe {
                let pages = libc::mmap(
                    ptr::null_mut(),
                    len,
                    libc::PROT_READ | libc::PROT_WRITE,
                    flags | libc::MAP_STACK,
                    -1,
                    0,
                );
                (pages != libc::MAP_FAILED && libc::mprotect(pages, GUARD_LEN, libc::PROT_NONE) == 0)
                    .then_some(pages as usize)
            }
        })
    }

    fn copy_of(&self, entry: usize) -> Option<*mut u8> {
        Some(((*self.pages.get()?)? + GUARD_LEN + SIGNAL_STACK_LEN + entry * COPY_LEN) as *mut u8)
    }

    /// Makes this the calling thread's, unless it is another's, and returns a timer for the thread that is not yet set.
    ///
    /// `tag` runs in the signal handler. The thread gets a signal stack, so that a sample takes nothing of its own.
    pub(crate) fn attach(&'static self, tag: fn() -> [u64; 4]) -> Option<Timer> {
        let (thread, signal, pages) = (os::Thread::current().id, sampling::signal()?, self.map_pages()?);
        self.thread.compare_exchange(0, thread, Acquire, Relaxed).ok()?;
        // SAFETY: each structure is valid when zeroed, or is filled before it is read. The signal stack is this
        // buffer's, which no other thread has until `detach` has taken it away again.
        let (low, len) = unsafe {
            let (mut attributes, mut low, mut len) = (zeroed(), ptr::null_mut(), 0);
            if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
                libc::pthread_attr_getstack(&attributes, &mut low, &mut len);
                libc::pthread_attr_destroy(&mut attributes);
            }
            let (mut old, mut only): (libc::stack_t, _) = (zeroed(), zeroed());
            libc::sigaltstack(ptr::null(), &mut old);
            if old.ss_flags & libc::SS_DISABLE != 0 || old.ss_size < SIGNAL_STACK_LEN {
                let ours =
                    libc::stack_t { ss_sp: (pages + GUARD_LEN) as *mut c_void, ss_flags: 0, ss_size: SIGNAL_STACK_LEN };
                libc::sigaltstack(&ours, ptr::null_mut());
            }
            libc::sigaddset(&mut only, signal);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
            (low as u64, len as u64)
        };
        // So that the thread-locals which it reads exist before a handler does so.
        tag();
        self.stack_top.store(low + len, Relaxed);
        self.cpu_since_last(os::thread_cpu_ns());
        // Without a limit on its stack, the main thread's is said to reach down to the heap.
        RESIDENT.set(Some((self, low + len.saturating_sub(MAX_STACK_LEN), low + len, tag)));
        Timer::new(thread, 0)
    }

    /// Gives it up, if it is the calling thread's.
    pub(crate) fn detach(&self) {
        let Some(_) = RESIDENT.get().filter(|(buffer, ..)| ptr::eq(*buffer, self)) else { return };
        RESIDENT.set(None);
        // SAFETY: a zeroed `stack_t` is valid, and only a stack that is ours is taken away.
        let is_free = unsafe {
            let mut current: libc::stack_t = zeroed();
            libc::sigaltstack(ptr::null(), &mut current);
            let is_ours = self.map_pages().is_some_and(|pages| current.ss_sp as usize == pages + GUARD_LEN);
            !is_ours
                || libc::sigaltstack(&libc::stack_t { ss_flags: libc::SS_DISABLE, ..current }, ptr::null_mut()) == 0
        };
        if is_free {
            self.thread.store(0, Release);
        }
    }

    pub(crate) fn stack_top(&self) -> Option<u64> {
        Some(self.stack_top.load(Relaxed)).filter(|&top| top != 0)
    }

    /// Samples its thread now. Unlike the timer, this can cut a system call short.
    pub(crate) fn signal(&self, thread: u32, is_asleep: bool) {
        if let Some(signal) = sampling::signal().filter(|_| sampling::is_intact()) {
            self.signalled_asleep.store(is_asleep, Relaxed);
            // SAFETY: the signal has our handler, and can reach only a thread of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, signal) };
        }
    }

    /// Hands over each sample, in no order.
    pub(super) fn empty(&self, mut visit: impl FnMut(Hit, Registers, Copied<'_>)) {
        for (index, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.claim(FULL)) {
            if let Some(copy) = self.copy_of(index) {
                // SAFETY: the entry is claimed, and the handler filled that much of its copy.
                let (header, bytes) = unsafe {
                    let header = *entry.header.get();
                    (header, std::slice::from_raw_parts(copy, header.len))
                };
                visit(header.hit, header.registers, Copied { base: header.base, bytes });
            }
            entry.state.store(EMPTY, Release);
        }
    }

    /// The calling thread's CPU time since the last call, by whichever clock gives less.
    fn cpu_since_last(&self, cpu_ns: u64) -> Duration {
        let [exact, ticked] = [(0, cpu_ns), (1, os::read_clock(OWN_TICKED_CLOCK).unwrap_or(cpu_ns))]
            .map(|(clock, now)| now.saturating_sub(self.sampled_ns[clock].swap(now, Relaxed)));
        Duration::from_nanos(exact.min(ticked))
    }

    /// Runs in the handler, on the sampled thread. `stack` has the bounds of that thread's stack, or is empty.
    fn post(&self, mut hit: Hit, registers: Registers, stack: std::ops::Range<u64>) {
        hit.gap = self.cpu_since_last(hit.cpu.as_nanos() as u64);
        let Some(index) = self.entries.iter().position(|entry| entry.claim(EMPTY)) else { return };
        let (mut base, mut len) = (registers.sp.saturating_sub(arch::RED_ZONE), 0);
        if let Some(copy) = self.copy_of(index) {
            // SAFETY: the entry is claimed, and its copy has COPY_LEN bytes. The calling thread's own stack is mapped
            // from its stack pointer up. Any other stack, such as a coroutine's, is left to the kernel to read.
            unsafe {
                if stack.contains(&registers.sp) {
                    base = base.max(stack.start);
                    len = COPY_LEN.min((stack.end - base) as usize);
                    // Through a pointer that the compiler cannot follow, since some of the bytes were never written.
                    std::hint::black_box(libc::memcpy as unsafe extern "C" fn(_, _, _) -> _)(
                        copy.cast(),
                        base as *const c_void,
                        len,
                    );
                } else {
                    len = os::read(base, std::slice::from_raw_parts_mut(copy, COPY_LEN / 2));
                }
            }
        }
        // SAFETY: the entry is claimed.
        unsafe { *self.entries[index].header.get() = SampleHeader { hit, registers, base, len } };
        self.entries[index].state.store(FULL, Release);
    }
}

unsafe extern "C" fn on_signal(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid description and context, and `errno` is this thread's.
    let (errno, code, value, registers) = unsafe {
        let code = (*info).si_code;
        let value = if code == libc::SI_TIMER { (*info).si_value().sival_ptr as usize } else { 0 };
        (*libc::__errno_location(), code, value, arch::registers(&*context.cast()))
    };
    let hit = |thread: u32| Hit {
        thread,
        at: clock::now(),
        cpu: Duration::from_nanos(os::thread_cpu_ns()),
        ..Hit::default()
    };
    if value == GUEST {
        // SAFETY: it has no preconditions.
        let thread = unsafe { libc::syscall(libc::SYS_gettid) } as u32;
        if let Some(buffer) = GUESTS.get().into_iter().flatten().find(|buffer| buffer.thread.load(Acquire) == thread) {
            buffer.post(hit(thread), registers, 0..0);
        }
    } else if let Some((buffer, low, top, tag)) =
        [libc::SI_TIMER, libc::SI_TKILL].contains(&code).then(|| RESIDENT.get()).flatten()
    {
        let was_blocked = code == libc::SI_TKILL && buffer.signalled_asleep.load(Relaxed);
        buffer.post(Hit { tag: tag(), was_blocked, ..hit(buffer.thread.load(Relaxed)) }, registers, low..top);
    }
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
}

/// The calling thread's user and system time, which grow only at a tick that finds it running.
const OWN_TICKED_CLOCK: libc::clockid_t = (!0 << 3) | 4;

/// The clock of a thread's CPU time, as the kernel numbers it.
pub(super) fn cpu_clock(thread: u32) -> libc::clockid_t {
    (!(thread as libc::clockid_t) << 3) | 6
}

/// Signals one thread each time that it has used some CPU.
pub(crate) struct Timer(c_int);

impl Timer {
    fn new(thread: u32, value: usize) -> Option<Timer> {
        let (signal, mut id) = (sampling::signal()?, 0);
        // SAFETY: a zeroed `sigevent` is valid. The kernel refuses a thread that is not of this process.
        let created = unsafe {
            let mut event: libc::sigevent = zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, signal);
            (event.sigev_notify_thread_id, event.sigev_value.sival_ptr) = (thread as c_int, value as *mut c_void);
            libc::syscall(libc::SYS_timer_create, cpu_clock(thread), &event, &raw mut id)
        };
        // No `Timer` may be made of a failure, since dropping it would delete another's.
        if created == 0 { Some(Timer(id)) } else { None }
    }

    /// Zero stops it.
    pub(crate) fn set(&self, interval: Duration) {
        let every = libc::timespec { tv_sec: interval.as_secs() as _, tv_nsec: interval.subsec_nanos().into() };
        let setting = libc::itimerspec { it_interval: every, it_value: every };
        // SAFETY: the timer is ours, and the call reads only `setting`.
        unsafe { libc::syscall(libc::SYS_timer_settime, self.0, 0, &setting, 0usize) };
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the timer is ours.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}

/// Samples any thread of the process at each tick for which it runs, until this is dropped.
pub(crate) struct Guest {
    buffer: &'static SampleBuffer,
    timer: Option<Timer>,
}

impl Guest {
    /// `None` if too many are being sampled, or it cannot be done harmlessly.
    pub(crate) fn invite(thread: u32) -> Option<Guest> {
        if !sampling::is_intact() || !sampling::has_harmless_timers() {
            return None;
        }
        // A signal that the thread blocks would stay pending, and interrupt a later `ppoll` or `sigwait`.
        let status = std::fs::read_to_string(format!("/proc/self/task/{thread}/status")).ok()?;
        let blocked =
            u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigBlk:"))?.trim(), 16).ok()?;
        if (blocked >> (sampling::signal()? - 1)) & 1 != 0 {
            return None;
        }
        let is_free = |buffer: &&SampleBuffer| {
            buffer.map_pages().is_some() && buffer.thread.compare_exchange(0, thread, Release, Relaxed).is_ok()
        };
        let guest = Guest {
            buffer: GUESTS.get_or_init(Default::default).iter().find(is_free)?,
            timer: Timer::new(thread, GUEST),
        };
        guest.timer.as_ref()?.set(Duration::from_millis(1));
        Some(guest)
    }

    pub(crate) fn buffer(&self) -> &'static SampleBuffer {
        self.buffer
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.timer = None;
        self.buffer.thread.store(0, Release);
        self.buffer.empty(|_, _, _| {});
    }
}
