//! Reads a blocked thread from outside, and turns the samples of running ones into traces.

use super::memory::{Copied, Registers};
use super::running::{SampleBuffer, cpu_clock};
use super::unwind::Unwinder;
use super::{arch, modules};
use crate::capture::{Call, Hit, State, Trace};
use crate::os;
use asprof_sys::descriptors::Kept;
use pollcatch_format::Wait;
use pollcatch_stacks::Module;
use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

/// The most that is copied of a stack whose top is known, and of one whose top is not.
const MAX_COPY: u64 = 1 << 20;
const BLIND_COPY: u64 = 64 << 10;

/// The CPU time of a thread of this process. `None` once it has exited.
pub(crate) fn cpu_time(thread: u32) -> Option<Duration> {
    os::read_clock(cpu_clock(thread)).map(Duration::from_nanos)
}

/// The process's threads.
pub(crate) fn threads() -> Vec<u32> {
    let entries = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub(crate) struct ThreadReader {
    unwinder: Unwinder,
    /// The `syscall` files last read, the oldest first. One is closed before another is opened, so that opening works
    /// when the process has no descriptor to spare, and does not wait while the kernel grows its table.
    files: VecDeque<(u32, Kept)>,
    capacity: usize,
    /// The last stack read, from its stack pointer up.
    stack: Vec<u8>,
}

impl ThreadReader {
    /// It holds this many descriptors.
    pub(crate) fn new(descriptors: usize) -> ThreadReader {
        let mut reader = ThreadReader {
            unwinder: Unwinder::default(),
            files: VecDeque::new(),
            capacity: descriptors,
            stack: Vec::new(),
        };
        reader.reserve_descriptors();
        reader
    }

    fn reserve_descriptors(&mut self) {
        for _ in self.files.len()..self.capacity {
            if let Ok(file) = File::open("/proc/self/stat") {
                self.files.push_front((0, Kept::new(file)));
            }
        }
    }

    pub(crate) fn program(&mut self) -> Option<Arc<Module>> {
        crate::capture::module(modules::program()?)
    }

    /// Whether this process may read its own blocked threads. That ends with a `setuid`.
    pub(crate) fn can_see_blocked(&mut self) -> bool {
        let probe = 7u8;
        File::open("/proc/thread-self/syscall").is_ok()
            && os::read_array((&raw const probe).expose_provenance() as u64) == Some([7])
    }

    fn syscall_line<'a>(&mut self, thread: u32, line: &'a mut [u8]) -> Option<&'a str> {
        // A file that is kept may be of an earlier thread with the same id.
        let kept = self.files.iter().position(|(kept, _)| *kept == thread).and_then(|index| self.files.remove(index));
        let read = |file: Kept, line: &mut [u8]| Some((file.read_at(line, 0).ok()?, file));
        let opened = kept.filter(|(_, file)| file.is_ours()).and_then(|(_, file)| read(file, line)).or_else(|| {
            self.files.drain(..(self.files.len() + 1).saturating_sub(self.capacity).min(self.files.len()));
            read(Kept::new(File::open(format!("/proc/self/task/{thread}/syscall")).ok()?), line)
        });
        let Some((len, file)) = opened else {
            self.reserve_descriptors();
            return None;
        };
        self.files.extend((self.capacity > 0).then_some((thread, file)));
        str::from_utf8(&line[..len]).ok()
    }

    /// `None` if the thread has exited.
    pub(crate) fn state(&mut self, thread: u32) -> Option<State> {
        let mut line = [0; 256];
        let Some(line) = self.syscall_line(thread, &mut line) else {
            // Anyone may read this file, but it does not say where the thread is.
            let stat = std::fs::read(format!("/proc/self/task/{thread}/stat")).ok()?;
            let state = stat.get(stat.iter().rposition(|&byte| byte == b')')? + 2)?;
            return Some(if b"SD".contains(state) { State::Blocked(None) } else { State::Running });
        };
        let mut words = line.split_whitespace();
        let Ok(number) = words.next()?.parse() else { return Some(State::Running) };
        let values: Vec<u64> = words.map_while(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
        let (arguments, &[sp, pc]) = values.split_last_chunk()?;
        Some(State::Blocked(Some(Call { number, arguments: arguments.try_into().unwrap_or_default(), sp, pc })))
    }

    /// The stack of a thread that is blocked in this call, and what it waits on. `None` if it has moved meanwhile.
    ///
    /// `top` is the top of its stack, if that is known. Without `targets`, no path or peer is looked up.
    pub(crate) fn stack(&mut self, thread: u32, call: &Call, top: Option<u64>, targets: bool) -> Option<(Trace, Wait)> {
        let cpu = cpu_time(thread)?;
        let len = top.and_then(|top| top.checked_sub(call.sp)).map_or(BLIND_COPY, |len| len.min(MAX_COPY));
        let base = call.sp.saturating_sub(if call.number < 0 { arch::RED_ZONE } else { 0 });
        self.stack.resize((len + call.sp - base) as usize, 0);
        let copied = os::read(base, &mut self.stack);
        self.stack.truncate(copied);
        let wait = call.wait(thread, targets);
        if self.state(thread)? != State::Blocked(Some(*call)) || cpu_time(thread)? != cpu {
            return None;
        }
        let registers = Registers { pc: call.pc, sp: call.sp, fp: None, lr: None };
        let trace = (copied > 0)
            .then(|| self.unwinder.unwind(registers, Copied { base, bytes: &self.stack }, call.number >= 0));
        Some((trace.unwrap_or_default(), wait))
    }

    /// Empties a buffer, in no order. A sample that is not `wanted` is not unwound, and has an empty trace.
    pub(crate) fn collect(
        &mut self,
        buffer: &SampleBuffer,
        mut wanted: impl FnMut(&Hit) -> bool,
        mut visit: impl FnMut(Hit, Trace, &ThreadReader),
    ) {
        buffer.empty(|mut hit, registers, stack| {
            if !wanted(&hit) {
                return visit(hit, Trace::default(), self);
            }
            let before = registers.pc.wrapping_sub(arch::SYSTEM_CALL.len() as u64);
            hit.follows_call =
                hit.gap > super::sampling::tick() * 3 / 2 && os::read_array(before) == Some(arch::SYSTEM_CALL);
            let trace = self.unwinder.unwind(registers, stack, false);
            self.stack.clear();
            self.stack.extend_from_slice(
                stack.bytes.get(registers.sp.saturating_sub(stack.base) as usize..).unwrap_or_default(),
            );
            visit(hit, trace, self);
        });
    }

    /// Places addresses in their modules.
    pub(crate) fn trace(&mut self, addresses: impl Iterator<Item = u64>, whole: bool) -> Trace {
        Trace { steps: addresses.map(|address| self.unwinder.step_at(address)).collect(), whole }
    }

    /// Whether the last stack that was read holds any of these words.
    pub(crate) fn last_stack_has(&self, words: &[u64]) -> bool {
        self.stack.as_chunks().0.iter().any(|&word| words.contains(&u64::from_ne_bytes(word)))
    }
}
