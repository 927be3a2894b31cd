//! `top`, in a real pseudo-terminal and on a pipe.

use crate::support::*;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

/// It is killed when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn serve(dir: &tempfile::TempDir) -> Running {
    let mut child =
        program().arg("serves").current_dir(dir).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
    Running(child)
}

fn local_modes(terminal: &File) -> libc::tcflag_t {
    // SAFETY: a zeroed `termios` is valid, and the call only fills it.
    unsafe {
        let mut modes: libc::termios = std::mem::zeroed();
        assert_eq!(libc::tcgetattr(terminal.as_raw_fd(), &mut modes), 0);
        modes.c_lflag
    }
}

#[test]
fn it_shows_a_new_poll_opens_its_stack_and_restores_the_terminal() {
    for signal in [None, Some(libc::SIGTERM)] {
        let (dir, [mut ours, mut its]) = (tempfile::tempdir().unwrap(), [0; 2]);
        let (mut service, size) = (serve(&dir), libc::winsize { ws_row: 40, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 });
        // SAFETY: the pointers are valid, and the two descriptors are new.
        let [mut keyboard, terminal] = unsafe {
            assert_eq!(libc::openpty(&mut ours, &mut its, null_mut(), null(), &size), 0);
            [ours, its].map(|descriptor| File::from_raw_fd(descriptor))
        };
        let (modes, mut command, copy) = (local_modes(&terminal), decoder(), || terminal.try_clone().unwrap());
        command.args(["top", "pollcatch.jfr"]).current_dir(&dir).stdin(copy()).stdout(copy()).stderr(copy());
        // SAFETY: both calls are safe after a fork. They make the terminal the child's own.
        unsafe { command.pre_exec(|| Ok(_ = (libc::setsid(), libc::ioctl(0, libc::TIOCSCTTY, 0)))) };
        let mut top = Running(command.spawn().unwrap());

        let (screen, mut display) =
            (Arc::new(Mutex::new(vt100::Parser::new(40, 200, 0))), keyboard.try_clone().unwrap());
        let (drawn, mut bytes) = (screen.clone(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(len @ 1..) = display.read(&mut bytes) {
                drawn.lock().unwrap().process(&bytes[..len]);
            }
        });
        let shows = |text: &str| eventually(|| screen.lock().unwrap().screen().contents().contains(text));
        shows(" s old");
        writeln!(service.0.stdin.as_mut().unwrap()).unwrap();
        shows("upgrade_schema");
        write!(keyboard, "\r").unwrap();
        shows("fix: ");
        match signal {
            // SAFETY: the call touches no memory, and the process is our child.
            Some(signal) => assert_eq!(unsafe { libc::kill(top.0.id() as i32, signal) }, 0),
            None => write!(keyboard, "q").unwrap(),
        }
        assert!(top.0.wait().unwrap().success());
        eventually(|| {
            !screen.lock().unwrap().screen().alternate_screen() && !screen.lock().unwrap().screen().hide_cursor()
        });
        assert_eq!(local_modes(&terminal), modes);
    }
}

#[test]
fn on_a_pipe_it_prints_each_finding_and_follows_the_path_to_a_new_file() {
    let dir = tempfile::tempdir().unwrap();
    let mut service = serve(&dir);
    let mut top =
        Running(decoder().args(["top", "pollcatch.jfr"]).current_dir(&dir).stdout(Stdio::piped()).spawn().unwrap());
    let (output, lines) = (BufReader::new(top.0.stdout.take().unwrap()), Arc::new(Mutex::new(Vec::new())));
    let printed = lines.clone();
    std::thread::spawn(move || {
        for line in output.lines().map_while(Result::ok) {
            printed.lock().unwrap().push(line);
        }
    });
    let count = |text: &str| lines.lock().unwrap().iter().filter(|line: &&String| line.contains(text)).count();
    writeln!(service.0.stdin.as_mut().unwrap()).unwrap();
    eventually(|| count("upgrade_schema") > 0);
    drop(service);
    assert!(program().arg("lock_queue").current_dir(&dir).status().unwrap().success());
    eventually(|| count("for a tokio Mutex") > 0);
    assert_eq!(count("upgrade_schema"), 1);
    decode(dir.path(), "top .").says(1, &["not a file"]);
}
