//! Programs that end, or treat their process, in ways that must cost neither them nor the recording anything.

use super::{die, ms, variant};
use std::fs::{self, File};
use std::io::Write;
use std::thread::sleep;

fn upgrade_schema(millis: u64) {
    sleep(ms(millis)); // is the last poll
}

async fn block_once(millis: u64) {
    tokio::spawn(async move { upgrade_schema(millis) }).await.unwrap();
}

/// A thread that is woken then takes the core from its waker.
fn share_one_core() {
    // SAFETY: a zeroed set is valid, and each call gets its size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut set);
        for thread in fs::read_dir("/proc/self/task").unwrap() {
            let id = thread.unwrap().file_name().to_str().unwrap().parse().unwrap();
            libc::sched_setaffinity(id, size_of_val(&set), &set);
        }
    }
}

#[crate::entry(worker_threads = 2)]
pub async fn dies() {
    // Reading lines for the first time can take a busy machine longer than any one poll.
    if std::env::args().len() > 3 {
        block_once(300).await;
        while !fs::read("pollcatch.jfr").unwrap().windows(14).any(|name| name == b"upgrade_schema") {
            tokio::task::spawn_blocking(|| sleep(ms(100))).await.unwrap();
        }
    }
    tokio::time::sleep(ms(1200)).await;
    if variant() == "kill" {
        share_one_core();
    }
    // Too short to count as stuck.
    block_once(950).await;
    die();
}

/// For each line of its input, it blocks and answers. It exits with 7 at the input's end.
#[crate::entry(worker_threads = 2)]
pub async fn serves() {
    let name = std::ffi::CString::new("a\x1b[31mb").unwrap();
    // SAFETY: the name is a C string.
    tokio::spawn(async move { unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) } }).await.unwrap();
    println!("ready");
    // The pool reads the input, so that waiting for it is not a long poll too.
    while let Some(line) = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await.unwrap() {
        block_once(300).await;
        println!("done {}", line.unwrap());
    }
    std::process::exit(7);
}

/// It needs no driver, so it survives the closing of its own descriptors.
pub fn closes() {
    #[crate::entry(flavor = "current_thread")]
    async fn start(then: fn()) {
        block_once(300).await;
        std::thread::spawn(then).join().unwrap();
    }
    start(|| {
        for descriptor in 3..1024 {
            // SAFETY: the first runtime, whose descriptors these are, never runs again.
            let _ = unsafe { libc::close(descriptor) };
        }
        let mut files: Vec<File> = (0..250).map(|number| File::create(format!("{number}.txt")).unwrap()).collect();
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(block_once(300));
        sleep(ms(2500));
        assert!(files.iter_mut().all(|file| file.write_all(b"x").is_ok()));
        assert!((0..250).all(|number| fs::read(format!("{number}.txt")).unwrap() == b"x"));
        std::process::exit(0);
    });
}

/// Before its first long poll, its file is replaced or its descriptors are used up.
#[crate::entry(worker_threads = 2)]
pub async fn mistreated() {
    tokio::time::sleep(ms(20)).await;
    let hoard: Vec<File> = match variant().as_str() {
        "deployed" => (fs::write("next", "another build").and_then(|()| fs::rename("next", "app")).unwrap(), vec![]).1,
        _ => std::iter::from_fn(|| File::open("/").ok()).collect(),
    };
    block_once(300).await;
    drop(hoard);
}

/// Its working directory must be on a small file system. That fills just after a long poll, and stays full.
#[crate::entry(worker_threads = 2)]
pub async fn fills_the_disk() {
    block_once(300).await;
    let mut ballast = File::create("ballast").unwrap();
    while ballast.write_all(&[1; 4096]).is_ok() {}
    tokio::time::sleep(ms(4000)).await;
}

#[crate::entry(worker_threads = 2)]
async fn serve_briefly() {
    block_once(300).await;
}

pub fn daemon() {
    // SAFETY: the process has no other thread yet.
    assert_eq!(unsafe { libc::daemon(1, 0) }, 0);
    serve_briefly();
}
