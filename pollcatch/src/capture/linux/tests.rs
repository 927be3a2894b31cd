//! Stacks read from outside, against those that the thread's own registers give.

use super::arch;
use super::memory::{Copied, Registers};
use super::reader::ThreadReader;
use super::unwind::Unwinder;
use crate::capture::{State, Trace};
use std::hint::black_box;
use std::io::{Read, Write};
use std::sync::{Arc, Barrier, Condvar, Mutex, RwLock, mpsc};
use std::time::{Duration, Instant};

const FOR_EVER: Duration = Duration::from_secs(3600);

/// The registers and the stack that the last SIGUSR2 found.
static SAVED: Mutex<Option<(Registers, Vec<u8>)>> = Mutex::new(None);

/// Signals the thread until it is found inside a system call, as it would be from outside.
fn true_context(thread: u32, top: u64) -> (Registers, Vec<u8>) {
    static TOP: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    extern "C" fn save(_: i32, _: *mut libc::siginfo_t, context: *mut libc::c_void) {
        // SAFETY: the kernel's context is valid, and the thread's stack is mapped up to TOP. The thread is in a system
        // call, so it holds no lock of the allocator's.
        unsafe {
            let registers = arch::registers(&*context.cast());
            let mut stack = vec![0; (TOP.load(std::sync::atomic::Ordering::SeqCst) - registers.sp) as usize];
            black_box(libc::memcpy as unsafe extern "C" fn(_, _, _) -> _)(
                stack.as_mut_ptr().cast(),
                registers.sp as *const _,
                stack.len(),
            );
            *SAVED.lock().unwrap() = Some((registers, stack));
        }
        // The thread stays here, so that its wait is never cut short.
        loop {
            std::thread::sleep(FOR_EVER);
        }
    }

    let _turn = ONE_AT_A_TIME.lock().unwrap();
    TOP.store(top, std::sync::atomic::Ordering::SeqCst);
    // SAFETY: the handler has the type that SA_SIGINFO calls for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (save as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGUSR2, &action, std::ptr::null_mut());
        libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR2);
    }
    loop {
        if let Some(saved) = SAVED.lock().unwrap().take() {
            return saved;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Fills the stack below the caller with frame records, of the very functions that a wait will use.
#[inline(never)]
fn litter(depth: u32) {
    let padding = [0u8; 24];
    if depth > 0 {
        litter(black_box(depth - 1));
    }
    std::thread::sleep(Duration::from_nanos(1));
    let _ = mpsc::channel::<()>().1.recv_timeout(Duration::ZERO);
    let _ = Condvar::new().wait_timeout(Mutex::new(()).lock().unwrap(), Duration::from_nanos(1));
    let _ = std::fs::read("/proc/self/comm");
    black_box(&padding);
}

fn forever<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

fn socket_pair() -> (std::net::TcpStream, &'static std::net::TcpListener) {
    let listener = forever(std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    (std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener)
}

#[inline(never)]
fn in_big_frame() {
    let big = std::mem::MaybeUninit::<[u8; 300_000]>::uninit();
    std::thread::sleep(FOR_EVER);
    black_box(&big);
}

const WAITS: [(&str, fn()); 16] = [
    ("sleep", || std::thread::sleep(FOR_EVER)),
    ("big frame", in_big_frame),
    ("mutex", || {
        let mutex = Mutex::new(());
        drop(black_box((mutex.lock(), mutex.lock())));
    }),
    ("read-write lock", || {
        let lock = RwLock::new(());
        drop(black_box((lock.read(), lock.write())));
    }),
    ("channel", || {
        let (_sender, receiver) = mpsc::channel::<()>();
        black_box(receiver.recv().is_ok());
    }),
    ("condition variable", || drop(Condvar::new().wait_while(Mutex::new(()).lock().unwrap(), |()| true))),
    ("timed condition variable", || drop(Condvar::new().wait_timeout(Mutex::new(()).lock().unwrap(), FOR_EVER))),
    ("barrier", || _ = black_box(Arc::new(Barrier::new(2)).wait())),
    ("park", || {
        loop {
            std::thread::park();
        }
    }),
    ("join", || std::thread::spawn(|| std::thread::sleep(FOR_EVER)).join().unwrap()),
    ("socket read", || socket_pair().0.read_exact(&mut [0]).unwrap()),
    ("socket write", || socket_pair().0.write_all(&vec![0; 64 << 20]).unwrap()),
    ("accept", || drop(std::net::TcpListener::bind("127.0.0.1:0").unwrap().accept())),
    ("pipe", || {
        let (mut reader, _writer) = std::io::pipe().unwrap();
        black_box(reader.read_to_end(&mut Vec::new()).is_ok());
    }),
    ("child", || {
        let (input, _held_until_exit) = std::io::pipe().unwrap();
        black_box(std::process::Command::new("cat").stdin(input).status().is_ok());
    }),
    // SAFETY: an empty list is valid.
    ("poll", || _ = black_box(unsafe { libc::poll(std::ptr::null_mut(), 0, -1) })),
];

/// qemu has no `process_vm_readv`.
#[cfg(target_arch = "aarch64")]
pub(super) fn read_under_qemu(address: u64, into: &mut [u8]) -> usize {
    std::os::unix::fs::FileExt::read_at(&std::fs::File::open("/proc/self/mem").unwrap(), into, address).unwrap_or(0)
}

/// Starts a thread that waits for ever, and returns its id and the top of its stack once it has stayed asleep.
fn waiting(wait: fn()) -> (u32, u64) {
    let (send, ready) = mpsc::channel();
    std::thread::spawn(move || {
        let buffer = forever(super::SampleBuffer::default());
        super::SampleBuffer::prepare();
        drop(buffer.attach(|| [0; 4]));
        litter(40);
        send.send((crate::os::Thread::current().id, buffer.stack_top().unwrap())).unwrap();
        wait();
    });
    let (thread, top) = ready.recv().unwrap();
    let (mut reader, mut cpu, mut since) = (ThreadReader::new(1), None, Instant::now());
    while since.elapsed() < Duration::from_millis(200) {
        std::thread::sleep(Duration::from_millis(5));
        let last = std::mem::replace(&mut cpu, super::cpu_time(thread));
        if last != cpu || reader.state(thread) == Some(State::Running) {
            since = Instant::now();
        }
    }
    (thread, top)
}

/// The callers. A signal can move the program counter back to the system call's instruction.
fn callers(trace: &Trace) -> Vec<(u32, u32)> {
    // Where the link register is lost, the first caller's line may be too.
    let exact_from = if cfg!(target_arch = "aarch64") { 2 } else { 1 };
    let place = |(index, step): (usize, &crate::capture::Step)| {
        (step.module, if index < exact_from { step.function } else { step.offset })
    };
    trace.steps.iter().enumerate().map(place).collect()
}

#[test]
fn a_saved_context_with_only_its_stack_pointer_and_program_counter_gives_the_true_stack() {
    let mut cut = Vec::new();
    for (name, wait) in WAITS {
        let (thread, top) = waiting(wait);
        let (registers, bytes) = true_context(thread, top);
        let (mut unwinder, stack) = (Unwinder::default(), Copied { base: registers.sp, bytes: &bytes });
        let truth = unwinder.unwind(registers, stack, false);
        let found = unwinder.unwind(Registers { fp: None, lr: None, ..registers }, stack, false);
        assert!(truth.whole && truth.steps.len() > 4, "{name}: {truth:x?}");
        assert!(callers(&truth).starts_with(&callers(&found)), "{name}: {found:x?}, not {truth:x?}");
        cut.extend((!found.whole).then_some(name));
    }
    assert_eq!(cut, [""; 0]);
}

#[test]
fn a_stack_read_from_outside_is_the_true_one() {
    for (name, wait) in WAITS {
        let ((thread, top), mut reader) = (waiting(wait), ThreadReader::new(1));
        let Some(State::Blocked(Some(call))) = reader.state(thread) else { panic!("{name} is not blocked") };
        let (found, _) = reader.stack(thread, &call, Some(top), true).unwrap();
        let (registers, bytes) = true_context(thread, top);
        let truth = Unwinder::default().unwind(registers, Copied { base: registers.sp, bytes: &bytes }, false);
        assert_eq!((callers(&found), found.whole), (callers(&truth), true), "{name}");
    }
}

extern "C" fn asleep() {
    std::thread::sleep(FOR_EVER);
}

/// What an optimiser makes of a function that only calls another.
#[unsafe(naked)]
extern "C" fn ends_in_a_jump() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(".cfi_startproc", "jmp {}", ".cfi_endproc", sym asleep);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(".cfi_startproc", "b {}", ".cfi_endproc", sym asleep);
}

#[test]
fn a_saved_context_has_the_function_that_ended_in_a_jump() {
    let (thread, top) = waiting(|| (ends_in_a_jump(), _ = black_box(0)).1);
    let (registers, bytes) = true_context(thread, top);
    let trace = Unwinder::default().unwind(registers, Copied { base: registers.sp, bytes: &bytes }, false);
    let [inner, outer] = [asleep, ends_in_a_jump].map(|function| {
        let address = function as *const () as u64;
        (address - super::modules::load(address).unwrap().bias) as u32
    });
    assert!(trace.steps.windows(2).any(|pair| (pair[0].function, pair[1].offset) == (inner, outer)), "{trace:x?}");
}

#[test]
fn random_stacks_and_registers_never_crash_or_hang_the_unwinder() {
    let (thread, top) = waiting(WAITS[4].1);
    let (real, real_bytes) = true_context(thread, top);
    let real_words: Vec<u64> = real_bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
    let (mut random, mut unwinder, mut longest) = (fastrand::Rng::with_seed(10), Unwinder::default(), 0);
    for round in 0..3000 {
        let base = *random.choice(&[real.sp, real.sp, real.sp, 0, 8, u64::MAX - 2000]).unwrap();
        // Real words and addresses near them, so that walks get somewhere.
        let word = |random: &mut fastrand::Rng| match random.u8(..8) {
            0 => random.u64(..),
            1 => *random.choice(&[0, 1, u64::MAX, u64::MAX - 8]).unwrap(),
            2 => base.wrapping_add(random.u64(..256) * 8),
            3 => real.pc.wrapping_add(random.u64(..1 << 16)),
            _ => real_words[random.usize(..real_words.len())].wrapping_add(random.u64(..2) * random.u64(..512)),
        };
        let mut words = real_words.clone();
        for kept in words.iter_mut() {
            *kept = if random.u32(..100) < round % 101 { word(&mut random) } else { *kept };
        }
        let bytes: Vec<u8> =
            words.iter().flat_map(|word| word.to_ne_bytes()).take(random.usize(..2 * real_bytes.len())).collect();
        let pc = if random.bool() { real.pc } else { word(&mut random) };
        let sp = if random.bool() { base } else { word(&mut random) };
        let registers =
            Registers { pc, sp, fp: random.bool().then(|| word(&mut random)), lr: real.lr.filter(|_| random.bool()) };
        let trace = unwinder.unwind(registers, Copied { base, bytes: &bytes }, random.bool());
        assert!((1..=4096).contains(&trace.steps.len()));
        longest = longest.max(trace.steps.len());
    }
    assert!(longest > 4, "no walk got anywhere");
}
