//! What a system call waits on. It reads a descriptor's name and peer, never its contents.

use crate::capture::Call;
use crate::os::{read, read_array};
use pollcatch_format::{Wait, WaitKind};
use std::net::{IpAddr, SocketAddr};

/// How a call names what it waits on.
enum CallSubject {
    Known(WaitKind),
    /// The first argument is a descriptor, or points to a list or a set of them.
    Descriptor,
    PollList,
    SelectSets,
    /// The argument that is a path.
    Path(usize),
    /// The second argument is the peer's address.
    Connect,
}

/// The `libc` crate lacks these two on aarch64.
const SENDFILE: i64 = if cfg!(target_arch = "x86_64") { 40 } else { 71 };
const RENAMEAT: i64 = if cfg!(target_arch = "x86_64") { 264 } else { 38 };

fn subject(number: i64) -> CallSubject {
    use CallSubject::{Connect, Descriptor, Known, Path, PollList, SelectSets};
    use libc::*;
    #[allow(non_upper_case_globals)]
    match number {
        -1 => Known(WaitKind::PageFault),
        SYS_nanosleep | SYS_clock_nanosleep | SYS_restart_syscall | SYS_rt_sigsuspend | SYS_rt_sigtimedwait => {
            Known(WaitKind::Sleep)
        }
        SYS_futex | SYS_futex_waitv | SYS_semop | SYS_semtimedop => Known(WaitKind::Lock),
        SYS_wait4 | SYS_waitid | SYS_clone | SYS_clone3 => Known(WaitKind::Child),
        SYS_socket | SYS_socketpair => Known(WaitKind::Socket),
        SYS_sync | SYS_msync | SYS_io_uring_enter | SYS_io_getevents => Known(WaitKind::File),
        SYS_connect => Connect,
        SYS_read | SYS_write | SYS_readv | SYS_writev | SYS_pread64 | SYS_pwrite64 | SYS_preadv | SYS_pwritev
        | SYS_preadv2 | SYS_pwritev2 | SYS_recvfrom | SYS_sendto | SYS_recvmsg | SYS_sendmsg | SYS_recvmmsg
        | SYS_sendmmsg | SYS_accept | SYS_accept4 | SYS_shutdown | SYS_fsync | SYS_fdatasync | SYS_syncfs
        | SYS_fallocate | SYS_ftruncate | SYS_flock | SYS_fcntl | SYS_ioctl | SYS_getdents64 | SYS_fstat
        | SYS_splice | SYS_copy_file_range | SYS_fchmod | SYS_fchown | SYS_fstatfs | SYS_lseek | SENDFILE => Descriptor,
        // Its descriptor is gone by the time that it waits.
        SYS_close => Known(WaitKind::File),
        SYS_ppoll => PollList,
        SYS_pselect6 => SelectSets,
        SYS_openat | SYS_openat2 | SYS_statx | SYS_newfstatat | SYS_unlinkat | SYS_mkdirat | SYS_renameat2
        | SYS_readlinkat | SYS_faccessat | SYS_faccessat2 | SYS_linkat | SYS_fchmodat | SYS_fchownat
        | SYS_utimensat | RENAMEAT => Path(1),
        SYS_statfs | SYS_truncate | SYS_chdir | SYS_getxattr | SYS_symlinkat => Path(0),
        #[cfg(target_arch = "x86_64")]
        SYS_open | SYS_stat | SYS_lstat | SYS_unlink | SYS_mkdir | SYS_rmdir | SYS_rename | SYS_access
        | SYS_readlink | SYS_link | SYS_symlink | SYS_chmod | SYS_chown => Path(0),
        #[cfg(target_arch = "x86_64")]
        SYS_vfork | SYS_fork => Known(WaitKind::Child),
        #[cfg(target_arch = "x86_64")]
        SYS_poll => PollList,
        #[cfg(target_arch = "x86_64")]
        SYS_select => SelectSets,
        _ => Known(WaitKind::Other),
    }
}

fn c_string(bytes: &[u8]) -> Option<String> {
    let text = bytes.split(|&byte| byte == 0).next().filter(|text| !text.is_empty())?;
    Some(String::from_utf8_lossy(text).into())
}

/// A `sockaddr` as text.
fn peer(address: &[u8]) -> Option<String> {
    let (&family, rest) = address.split_first_chunk()?;
    let ip = match i32::from(u16::from_ne_bytes(family)) {
        libc::AF_INET => IpAddr::from(*rest.get(2..)?.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(6..)?.first_chunk::<16>()?),
        libc::AF_UNIX => return c_string(rest),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(*rest.first_chunk()?)).to_string())
}

fn describe(fd: i32) -> (WaitKind, Option<String>) {
    let stream = match fd {
        libc::STDOUT_FILENO => Some("stdout".to_string()),
        libc::STDERR_FILENO => Some("stderr".to_string()),
        _ => None,
    };
    let name = std::fs::read_link(format!("/proc/thread-self/fd/{fd}")).unwrap_or_default();
    let name = name.to_string_lossy();
    // SAFETY: the call only asks, and fails on anything but a pipe or a FIFO.
    if unsafe { libc::fcntl(fd, libc::F_GETPIPE_SZ) } > 0 && name.starts_with('/') && stream.is_none() {
        (WaitKind::Pipe, Some(name.into()))
    } else if name.starts_with("pipe:")
        || (stream.is_some() && (name.starts_with("socket:") || name.starts_with("/dev/")))
    {
        (WaitKind::Pipe, stream)
    } else if name.starts_with("socket:") {
        let (mut address, mut len) = ([0u8; 128], 128);
        // SAFETY: the call writes at most `len` bytes, and changes nothing about the socket.
        let is_connected = unsafe { libc::getpeername(fd, address.as_mut_ptr().cast(), &mut len) } == 0;
        (WaitKind::Socket, is_connected.then(|| peer(&address)).flatten())
    } else if name.starts_with('/') {
        (WaitKind::File, Some(name.into()))
    } else {
        (WaitKind::Other, None)
    }
}

/// It asks where the kernel sleeps, since asking about the path could block us as it has that thread.
fn is_opening_fifo(thread: u32) -> bool {
    let place = std::fs::read_to_string(format!("/proc/self/task/{thread}/wchan")).unwrap_or_default();
    ["wait_for_partner", "fifo_open", "pipe_wait"].contains(&&*place)
}

/// Whether the process has an epoll instance. A runtime makes its own early, so only the first descriptors are tried.
pub(crate) fn has_epoll() -> bool {
    const TRIED: i32 = 128;
    (0..TRIED).any(|fd| {
        std::fs::read_link(format!("/proc/thread-self/fd/{fd}"))
            .is_ok_and(|name| name.as_os_str() == "anon_inode:[eventpoll]")
    })
}

impl Call {
    pub(super) fn wait(&self, thread: u32, targets: bool) -> Wait {
        let [first, second, third, ..] = self.arguments;
        let bytes_at = |address: u64, len: u64| {
            let mut bytes = vec![0; len as usize];
            let copied = read(address, &mut bytes);
            bytes.truncate(copied);
            bytes
        };
        let lowest_bit = |set: u64| {
            let bits = bytes_at(set, first.min(1024).div_ceil(8));
            bits.iter().position(|&byte| byte != 0).map(|index| 8 * index as i32 + bits[index].trailing_zeros() as i32)
        };
        let on_descriptor = |fd: Option<i32>| fd.map_or((WaitKind::Sleep, None), describe);
        let (kind, target) = match subject(self.number) {
            CallSubject::Known(kind) => (kind, None),
            CallSubject::Descriptor => describe(first as i32),
            CallSubject::PollList => on_descriptor(read_array(first).filter(|_| second > 0).map(i32::from_ne_bytes)),
            CallSubject::SelectSets => on_descriptor(lowest_bit(second).or_else(|| lowest_bit(third))),
            CallSubject::Path(index) => {
                let kind = if is_opening_fifo(thread) { WaitKind::Pipe } else { WaitKind::File };
                (kind, targets.then(|| c_string(&bytes_at(self.arguments[index], 512))).flatten())
            }
            CallSubject::Connect => (WaitKind::Socket, peer(&bytes_at(second, third.min(128)))),
        };
        // `stdout` and `stderr` are not the host's data.
        Wait {
            kind,
            target: target.filter(|name| targets || (kind == WaitKind::Pipe && !name.starts_with('/'))).map(Into::into),
        }
    }

    /// What it waits on, as far as the call's number says.
    pub(crate) fn kind(&self) -> WaitKind {
        match subject(self.number) {
            CallSubject::Known(kind) => kind,
            _ => WaitKind::Other,
        }
    }

    /// The address of the lock that it waits for.
    pub(crate) fn futex(&self) -> Option<u64> {
        (self.number == libc::SYS_futex).then_some(self.arguments[0])
    }

    /// Whether it waits on a futex with no timeout, as a parked worker does unless it has the driver.
    pub(crate) fn is_endless_wait(&self) -> bool {
        self.futex().is_some() && self.arguments[3] == 0
    }

    pub(crate) fn is_epoll(&self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.number == libc::SYS_epoll_wait {
            return true;
        }
        [libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2].contains(&self.number)
    }

    /// The owner that glibc records, if this is a wait for a pthread mutex.
    ///
    /// Such a wait is a plain FUTEX_WAIT for the value 2. Rust's locks wait with another operation.
    pub(crate) fn mutex_owner(&self) -> Option<u32> {
        let is_mutex =
            self.arguments[1] as i32 & !libc::FUTEX_PRIVATE_FLAG == libc::FUTEX_WAIT && self.arguments[2] == 2;
        let fields: [u8; 16] = read_array(self.futex().filter(|_| is_mutex)?)?;
        let [_, _, owner, users] = std::array::from_fn(|index| u32::from_ne_bytes(fields.as_chunks().0[index]));
        (owner != 0 && (1..65_536).contains(&users)).then_some(owner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsRawFd;

    #[test]
    fn calls_on_files_name_their_file() {
        let (path, file) = (c"/etc/shop.toml".as_ptr() as u64, tempfile::NamedTempFile::new().unwrap());
        let calls = [
            (RENAMEAT, [0, path], Some("/etc/shop.toml")),
            (libc::SYS_faccessat2, [0, path], Some("/etc/shop.toml")),
            #[cfg(target_arch = "x86_64")]
            (libc::SYS_readlink, [path, 0], Some("/etc/shop.toml")),
            (SENDFILE, [file.as_raw_fd() as u64, 0], file.path().to_str()),
            (libc::SYS_io_uring_enter, [0, 0], None),
        ];
        for (number, [first, second], target) in calls {
            let wait = Call { number, arguments: [first, second, 0, 0, 0, 0], sp: 0, pc: 0 }.wait(0, true);
            assert_eq!((wait.kind, wait.target.as_deref()), (WaitKind::File, target), "call {number}");
        }
    }
}
