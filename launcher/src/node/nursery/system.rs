//! The system calls that turn a fork into a process of its own.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    fs::File,
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use rustix::process::{Pid, getpid, set_child_subreaper, setsid};

use crate::system::{open_descriptors, refused};

/// Runs `child` in a copy of this process, with every signal blocked. The copy exits when `child`
/// returns, without running destructors or exit handlers.
pub(super) fn fork(child: impl FnOnce() -> io::Result<()>) -> io::Result<Pid> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. Should other threads exist, the C library
    // keeps its allocator usable in the copy, and the copy takes no other lock: it neither logs
    // nor prints, and nothing in Forte changes the environment.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let forked = match libc::fork() {
            0 => libc::_exit(!matches!(catch_unwind(AssertUnwindSafe(child)), Ok(Ok(()))) as i32),
            pid => Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error),
        };
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        forked
    }
}

/// Leaves the terminal and the process group, so that neither's signals arrive here, and lets go
/// of everything inherited but `kept`, so that nobody waits on a pipe that this process holds.
pub(super) fn detach(name: &CStr, kept: [BorrowedFd<'_>; 2]) -> io::Result<()> {
    // First, so that the agent is seen to go even if a later step fails.
    close_all_but(&kept);
    setsid().map_err(refused("setsid"))?;
    let _ = rustix::thread::set_name(name);
    // Ranks inherit ignored signals, and could run an inherited handler just before their exec.
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs no code of ours. Signals that cannot be set are refused.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    let null = File::options().read(true).write(true).open("/dev/null");
    let null = null.map_err(|error| io::Error::other(format!("cannot open /dev/null: {error}")))?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    adopt_orphans()
}

/// Finishes a fork of the nursery.
pub(super) fn become_shepherd(connection: BorrowedFd<'_>) -> io::Result<()> {
    let _ = rustix::thread::set_name(c"forte-shepherd");
    close_all_but(&[connection]);
    adopt_orphans()
}

fn adopt_orphans() -> io::Result<()> {
    set_child_subreaper(Some(getpid())).map_err(refused("prctl(PR_SET_CHILD_SUBREAPER)"))
}

/// Closes every other descriptor but the standard streams.
fn close_all_but(kept: &[BorrowedFd<'_>]) {
    let mut kept: Vec<_> = kept.iter().map(AsRawFd::as_raw_fd).collect();
    kept.sort_unstable();
    let firsts = [3].into_iter().chain(kept.iter().map(|fd| fd + 1));
    let lasts = kept.iter().map(|fd| fd - 1).chain([i32::MAX]);
    let mut gaps = firsts.zip(lasts).filter(|(first, last)| first <= last);
    // SAFETY: this is a fork that ends in `_exit`, so the descriptors' owners never run again.
    unsafe {
        // Linux has `close_range` since 5.9.
        if !gaps.all(|(first, last)| libc::syscall(libc::SYS_close_range, first, last, 0) == 0) {
            for fd in open_descriptors().into_iter().filter(|fd| !kept.contains(fd)) {
                libc::close(fd);
            }
        }
    }
}

/// Becomes readable when a child ends. SIGCHLD must be blocked, as it is after [`fork`].
#[derive(Debug)]
pub struct ChildSignals(OwnedFd);

impl ChildSignals {
    pub fn new() -> io::Result<Self> {
        let mut set = MaybeUninit::uninit();
        // SAFETY: the set is filled before it is read, and the new descriptor has no other owner.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            libc::sigaddset(set.as_mut_ptr(), libc::SIGCHLD);
            match libc::signalfd(-1, set.as_ptr(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Self(OwnedFd::from_raw_fd(fd))),
            }
        }
    }

    /// The first child to have ended since the last call. Call this before reaping, so that no
    /// exit goes unnoticed.
    pub fn take(&self) -> Option<Pid> {
        let mut signal = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut signal).ok()?;
        let pid = signal[std::mem::offset_of!(libc::signalfd_siginfo, ssi_pid)..].first_chunk()?;
        Pid::from_raw(i32::from_ne_bytes(*pid).max(0))
    }
}

impl AsFd for ChildSignals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
