//! A process for each test, since the library is global, and ways to plant long polls and read them back.

use pollcatch_analysis::PollExt;
use pollcatch_format::Poll;
use pollcatch_read::{Analysis, Findings};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The file of the library under test.
pub fn real_library() -> PathBuf {
    std::env::var_os("ASPROF_LIB").unwrap_or(env!("BUNDLED_LIBRARY").into()).into()
}

pub fn stand_in(fault: &str) -> PathBuf {
    Path::new(env!("STAND_INS")).join(format!("{fault}.so"))
}

pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    /// The child's working directory.
    pub dir: tempfile::TempDir,
}

/// Runs the calling test again in a new process, in an empty directory, as far as the end of `body`.
///
/// `TEST_RUNNER` names a program to run it under, such as qemu or valgrind.
pub fn child<F: FnOnce()>(env: &[(&str, &OsStr)], body: F) -> Ended {
    if std::env::var_os("TEST_CHILD").is_some() {
        fs::remove_file("not-started").unwrap();
        body();
        std::process::exit(0);
    }
    let path = std::any::type_name::<F>().strip_prefix("it::").unwrap();
    let runner = std::env::var("TEST_RUNNER").unwrap_or_default();
    let mut words = runner.split_whitespace().map(PathBuf::from).chain([std::env::current_exe().unwrap()]);
    let (dir, logs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let log = |name: &str| logs.path().join(name);
    fs::write(dir.path().join("not-started"), "").unwrap();
    let mut process = Command::new(words.next().unwrap())
        .args(words)
        .args([path.trim_end_matches("::{{closure}}"), "--exact", "--nocapture", "--include-ignored", "--quiet"])
        .env("TEST_CHILD", "1")
        // Cargo puts build folders there, which would hide a search that fails.
        .env_remove("LD_LIBRARY_PATH")
        .envs(env.iter().copied())
        .current_dir(&dir)
        .stdout(File::create(log("out")).unwrap())
        .stderr(File::create(log("err")).unwrap())
        .spawn()
        .unwrap();
    let deadline = Instant::now() + Duration::from_secs(300);
    let status = loop {
        match process.try_wait().unwrap() {
            Some(status) => break status,
            None if Instant::now() > deadline => process.kill().unwrap(),
            None => std::thread::sleep(ms(5)),
        }
    };
    let read = |name: &str| String::from_utf8_lossy(&fs::read(log(name)).unwrap()).into_owned();
    let is_harness = |line: &str| line.is_empty() || line == "running 1 test" || line.ends_with("over 60 seconds");
    let (stdout, stderr): (String, _) = (read("out").lines().filter(|line| !is_harness(line)).collect(), read("err"));
    assert!(!dir.path().join("not-started").exists(), "the child never reached {path}:\n{stdout}\n{stderr}");
    Ended { status, stdout, stderr, dir }
}

/// The same, for a child that must succeed and print nothing to stdout.
pub fn isolated_with(env: &[(&str, &OsStr)], body: impl FnOnce()) -> Ended {
    let ended = child(env, body);
    let end_of =
        |text: &str| text.lines().rev().take(60).collect::<Vec<_>>().into_iter().rev().collect::<Vec<_>>().join("\n");
    assert!(ended.status.success(), "{}:\n{}", ended.status, end_of(&ended.stderr));
    assert_eq!(ended.stdout, "");
    ended
}

pub fn isolated(body: impl FnOnce()) -> Ended {
    isolated_with(&[], body)
}

pub fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(ms(5));
    }
}

/// Visits every chunk, all of which must be whole, and returns how many there are.
pub fn chunks(path: impl AsRef<Path>, mut visit: impl FnMut(&asprof_jfr::Chunk<'_>)) -> usize {
    let mut reader = asprof_jfr::Reader::new(File::open(path).unwrap());
    let mut count = 0;
    while let Some(chunk) = reader.next_chunk().unwrap() {
        assert!(chunk.is_finished());
        chunk.event_counts().unwrap();
        visit(&chunk);
        count += 1;
    }
    count
}

pub fn event_count(path: impl AsRef<Path>, name: &str) -> u64 {
    let mut count = 0;
    chunks(path, |chunk| count += chunk.event_counts().unwrap().get(name).unwrap_or(&0));
    count
}

pub fn settings(path: impl AsRef<Path>) -> BTreeMap<String, String> {
    let mut all = BTreeMap::new();
    chunks(path, |chunk| {
        all.extend(chunk.settings().unwrap().iter().map(|(name, value)| (name.to_string(), value.to_string())))
    });
    all
}

pub fn payloads(path: impl AsRef<Path>, name: &str) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    chunks(path, |chunk| {
        all.extend(
            chunk.user_events().map(Result::unwrap).filter(|event| event.name == name).map(|event| event.data.to_vec()),
        )
    });
    all
}

pub fn jfr_files(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension() == Some("jfr".as_ref()));
    files.sort();
    files
}

/// Joins whatever is readable of the folder's recordings.
pub fn analyse(dir: impl AsRef<Path>) -> Findings {
    let mut analysis = Analysis::default();
    for file in jfr_files(dir) {
        let mut reader = asprof_jfr::Reader::new(File::open(file).unwrap());
        while let Ok(Some(chunk)) = reader.next_chunk() {
            analysis.add_chunk(&chunk).unwrap();
        }
    }
    analysis.finish()
}

pub fn sits_in(poll: &Poll, function: &str) -> bool {
    poll.samples.iter().any(|sample| sample.stack.iter().any(|frame| frame.symbol.contains(function)))
}

/// The poll in a line, for a failure's message.
pub fn describe(poll: &Poll) -> String {
    let sample = |sample: &pollcatch_format::PollSample| {
        let culprit = pollcatch_analysis::frames::culprit(&sample.stack, &[]).map(|(_, culprit)| culprit.function);
        (culprit, sample.wait.as_ref().map(|wait| wait.kind), sample.count, sample.weight_ns)
    };
    let Poll { source, duration_ns, cpu_ns, blocked_ns, starved_ns, task_id, .. } = poll;
    let samples: Vec<_> = poll.samples.iter().map(sample).collect();
    format!(
        "{source:?} {duration_ns} ns, cpu {cpu_ns:?}, blocked {blocked_ns:?}, starved {starved_ns}, task {task_id:?}: {samples:?}"
    )
}

pub fn at_fault(findings: &Findings) -> Vec<String> {
    let is_at_fault = |poll: &&Poll| poll.blame().verdict == pollcatch_analysis::Verdict::AtFault;
    findings.polls.iter().filter(is_at_fault).map(describe).collect()
}

static CHARGED_STALLS: AtomicU64 = AtomicU64::new(0);

/// Call it in every short poll. A virtual machine can stall, and have the kernel charge that to the thread as CPU time.
/// Such a poll is truly long, and this counts it by the thread's own clock.
pub fn note_short_poll() {
    thread_local!(static LAST: Cell<Option<Duration>> = const { Cell::new(None) });
    let now = thread_cpu();
    CHARGED_STALLS.fetch_add(LAST.replace(Some(now)).is_some_and(|last| now - last > ms(9)).into(), Relaxed);
}

#[track_caller]
pub fn assert_none_blamed(findings: &Findings) {
    let ranked = pollcatch_analysis::causes::rank(&findings.polls, &[]).causes;
    let blamed: u64 = ranked.iter().filter(|cause| cause.key.has_stack).map(|cause| cause.lengths.count).sum();
    assert!(blamed <= CHARGED_STALLS.load(Relaxed), "{:#?}", at_fault(findings));
}

/// The one poll with this function in its stack. A busy machine makes other polls long, so tests never count them all.
#[track_caller]
pub fn only_poll_in<'a>(findings: &'a Findings, function: &str) -> &'a Poll {
    let polls: Vec<&Poll> = findings.polls.iter().filter(|poll| sits_in(poll, function)).collect();
    assert_eq!(
        polls.len(),
        1,
        "polls in {function}, of {:#?}",
        findings.polls.iter().map(describe).collect::<Vec<_>>()
    );
    polls[0]
}

/// Long enough that no load keeps the watchdog from sampling it.
pub const LONG: Duration = Duration::from_millis(250);

/// Each planted function ends differently, or the compiler would merge them or drop their frames.
#[inline(never)]
pub fn planted_sleep(length: Duration) {
    std::thread::sleep(length);
    black_box(1);
}

#[inline(never)]
pub fn planted_nap(length: Duration) {
    std::thread::sleep(length);
    black_box(2);
}

pub fn thread_cpu() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Uses this much CPU time, however long that takes.
#[inline(never)]
pub fn planted_spin(cpu: Duration) {
    let start = thread_cpu();
    while let Some(left) = cpu.checked_sub(thread_cpu() - start) {
        // Reading the CPU clock lets a busy kernel switch threads between ticks, and CPU timers fire only at a tick.
        let deadline = Instant::now() + left;
        while Instant::now() < deadline {
            let mut round = 0;
            while black_box(round) < 20_000 {
                round += 1;
            }
        }
    }
}

pub fn hooked(poll: impl FnOnce()) {
    pollcatch::before_poll_hook();
    poll();
    pollcatch::after_poll_hook();
}

/// With no workers, it is a current-thread runtime.
pub fn runtime(workers: usize) -> tokio::runtime::Runtime {
    use tokio::runtime::Builder;
    let mut builder = if workers == 0 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    builder.worker_threads(workers.max(1)).thread_name("worker").enable_all().build().unwrap()
}

pub fn in_task<T: Send + 'static>(task: impl FnOnce() -> T + Send + 'static) -> T {
    let runtime = runtime(2);
    runtime.block_on(runtime.spawn(async { task() })).unwrap()
}

/// Runs `work` under a `Catcher` at its defaults.
pub fn catch(work: impl FnOnce()) -> Findings {
    let catcher = pollcatch::Catcher::builder("a.jfr").start().unwrap();
    work();
    catcher.stop().unwrap();
    analyse(".")
}

/// The function of each cause, the heaviest first.
pub fn causes(findings: &Findings) -> Vec<String> {
    pollcatch_analysis::causes::rank(&findings.polls, &[]).causes.iter().map(|cause| cause.key.title()).collect()
}

/// Whether Tokio's poll hooks and spawn locations are compiled in.
pub const HAS_HOOKS: bool = cfg!(tokio_unstable);

pub fn thread_id() -> u64 {
    // SAFETY: it has no preconditions.
    unsafe { libc::gettid() as u64 }
}

pub fn count_entries(dir: &str) -> usize {
    fs::read_dir(dir).unwrap().count()
}

/// Makes writes past this size fail, as on a full disk. SIGXFSZ is left to kill the process, as it does by default.
pub fn limit_file_size(bytes: u64) {
    // SAFETY: the limit is a valid value.
    unsafe {
        assert_eq!(
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY }),
            0
        );
    }
}

/// Installs a handler that counts the signal's deliveries.
pub fn handle_signal(signal: i32) -> &'static std::sync::atomic::AtomicU32 {
    static CALLS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    extern "C" fn count(_: i32) {
        CALLS.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
    }
    // SAFETY: the handler is async-signal-safe.
    unsafe { libc::signal(signal, count as extern "C" fn(i32) as usize) };
    &CALLS
}

pub fn raise(signal: i32) {
    // SAFETY: it has no preconditions.
    unsafe { libc::raise(signal) };
}

/// Runs `body` in a forked child, which then leaves through `exit`. Returns its exit status.
pub fn in_forked_child(body: impl FnOnce() -> i32) -> i32 {
    // SAFETY: the child uses the allocator, which glibc keeps usable across a fork, and our own API.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or(101));
        }
        let mut status = 0;
        eventually("the forked child's exit", || libc::waitpid(pid, &mut status, libc::WNOHANG) == pid);
        assert!(libc::WIFEXITED(status), "the forked child died of signal {}", libc::WTERMSIG(status));
        libc::WEXITSTATUS(status)
    }
}

pub fn pin_to_one_cpu() {
    // SAFETY: a zeroed set is valid, and the calls get its size.
    unsafe {
        let mut one_cpu: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut one_cpu);
        assert_eq!(
            [0, libc::getpid()].map(|thread| libc::sched_setaffinity(thread, size_of_val(&one_cpu), &one_cpu)),
            [0; 2]
        );
    }
}

/// One instruction of a seccomp filter. A jump skips `jt` instructions if its test holds, and `jf` if not.
pub fn filter_step(code: u32, k: u32, jt: u8, jf: u8) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, k, jt, jf }
}

/// Filters the system calls of this thread, and of the threads that it starts.
pub fn install_filter(filter: &mut [libc::sock_filter]) {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the filter, which has that length.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

/// Has these calls of this thread, and of the threads that it starts, end with that action.
pub fn filter_calls(calls: &[libc::c_long], action: u32) {
    let mut filter = vec![filter_step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0)];
    for &call in calls {
        filter.push(filter_step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 0, 1));
        filter.push(filter_step(libc::BPF_RET, action, 0, 0));
    }
    filter.push(filter_step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0));
    install_filter(&mut filter);
}
