//! Starts processes in parallel, from one thread, without copying the address space.
//!
//! A child shares this process's memory until it executes its program, as after `vfork`, but the
//! parent does not wait for it: each child has a stack of its own, and the kernel says through a
//! futex when it has let go. So the children's `execve` calls overlap on every core.
//!
//! One of many shares the table of descriptors too, and copies only the low end, where its own are.
//! Copying and closing all the other ranks' makes a launch quadratic, as it is before Linux 5.9.
#![allow(unsafe_code)]

mod child;
mod stack;

use std::{
    collections::VecDeque,
    ffi::{CString, c_void},
    io,
    os::fd::{OwnedFd, RawFd},
    ptr,
    rc::Rc,
    sync::atomic::Ordering,
};

use rustix::{
    fs::Mode,
    io::fcntl_dupfd_cloexec,
    process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, waitpid},
    thread::futex,
};

use self::{child::Child, stack::Stack};

/// Where a rank finds its PMI socket: clear of the numbers that shell scripts help themselves to.
pub(super) const PMI_FD: RawFd = 27;

/// How many children may be on their way to `execve` at once.
const IN_FLIGHT: usize = 4;

/// The low end of the table of descriptors. The kernel copies this many in any case.
const LOW_END: RawFd = 64;

/// The most descriptors that the caller keeps for one process.
const KEPT_EACH: usize = 6;

/// What all ranks of one program share.
#[derive(Debug)]
pub(super) struct Image {
    pub path: CString,
    pub arguments: Vec<CString>,
    pub environment: Vec<CString>,
    pub directory: CString,
    /// The limits that differ from this process's own.
    pub limits: Vec<(Resource, Rlimit)>,
    pub umask: Option<Mode>,
    /// Lead a session and not just a group, so that even orphans can be traced to this process.
    /// That costs far more, since the scheduler makes a group of its own for each session.
    pub own_session: bool,
    /// Let any process of this user attach, where Yama would allow only ancestors.
    pub debuggable: bool,
    pub stop_at_start: bool,
}

/// One process to start.
#[derive(Debug)]
pub(super) struct Command {
    pub image: Rc<Image>,
    /// Variables that the image does not have.
    pub environment: Vec<CString>,
    /// A mask of CPUs; empty to leave the process unbound.
    pub cpus: Vec<libc::c_ulong>,
    pub binding_required: bool,
}

/// The step at which a process failed to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Process,
    /// A system call that only a seccomp filter or a limit makes fail.
    Call(&'static str),
    Binding,
    Directory,
    Execute,
}

pub(super) type Outcome = Result<Pid, (Step, io::Error)>;

struct Flight<T> {
    tag: T,
    pid: Pid,
    child: Rc<Child>,
    stack: Stack,
}

/// Starts processes, and says how each went, under the caller's tag.
pub(super) struct Spawner<T> {
    flights: VecDeque<Flight<T>>,
    outcomes: Vec<(T, Outcome)>,
    /// There are too many processes for their descriptors to fit in the low end, and the kernel
    /// can copy that alone.
    crowded: bool,
}

impl<T> Spawner<T> {
    /// Gets ready to start `count` processes.
    pub fn new(count: usize) -> Self {
        let crowded = count * KEPT_EACH > LOW_END as usize / 2 && child::can_unshare_descriptors();
        if crowded {
            // Growing a table that is shared waits for every CPU, so grow it first.
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            let top = (LOW_END as u64 + (count * KEPT_EACH) as u64).min(limit.saturating_sub(1));
            let _ = fcntl_dupfd_cloexec(rustix::stdio::stdin(), top as RawFd);
        }
        Self { flights: VecDeque::new(), outcomes: Vec::new(), crowded }
    }

    /// Moves a descriptor that the caller keeps out of the low end, if there is need and room.
    pub fn set_aside(&self, kept: OwnedFd) -> OwnedFd {
        self.crowded.then(|| fcntl_dupfd_cloexec(&kept, LOW_END).ok()).flatten().unwrap_or(kept)
    }

    /// Starts a process in a group of its own. It gets `descriptors` under the given numbers, in
    /// order, and otherwise only this process's standard streams. It is killed if this one dies.
    pub fn start(&mut self, tag: T, command: Command, descriptors: Vec<(Rc<OwnedFd>, RawFd)>) {
        if self.flights.len() == IN_FLIGHT {
            self.land();
        }
        let child = Rc::new(Child::new(command, descriptors, self.crowded));
        match Stack::take().and_then(|stack| Ok((self.clone_process(&child, &stack)?, stack))) {
            Ok((pid, stack)) => self.flights.push_back(Flight { tag, pid, child, stack }),
            Err(error) => self.outcomes.push((tag, Err((Step::Process, error)))),
        }
    }

    fn clone_process(&self, child: &Rc<Child>, stack: &Stack) -> io::Result<Pid> {
        let descriptors = if self.crowded { libc::CLONE_FILES } else { 0 };
        let waiting = if child::AVOIDS_LIBC { 0 } else { libc::CLONE_VFORK };
        let flags =
            libc::CLONE_VM | libc::CLONE_CHILD_CLEARTID | libc::SIGCHLD | descriptors | waiting;
        let (shared, none) = (Rc::as_ptr(child).cast_mut().cast(), ptr::null_mut::<c_void>());
        // SAFETY: the stack and `child` are given up only after `sharing` is cleared, and the child
        // writes nothing else. No signal has a handler in a shepherd, so none runs in the child.
        let pid = unsafe {
            libc::clone(
                child::enter,
                stack.top(),
                flags,
                shared,
                none,
                none,
                child.sharing.as_ptr(),
            )
        };
        Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)
    }

    /// Waits until every process has executed its program or failed.
    pub fn finish(mut self) -> Vec<(T, Outcome)> {
        while self.land().is_some() {}
        std::mem::take(&mut self.outcomes)
    }

    /// Waits for the oldest child, if there is one.
    fn land(&mut self) -> Option<()> {
        let Flight { tag, pid, child, stack } = self.flights.pop_front()?;
        while child.sharing.load(Ordering::Acquire) != 0 {
            // The kernel's wake-up is not a private one.
            let _ = futex::wait(&child.sharing, futex::Flags::empty(), 1, None);
        }
        stack.put_back();
        let outcome = match child.failure() {
            Some(failure) => {
                let _ = waitpid(Some(pid), WaitOptions::empty());
                Err(failure)
            }
            None if child.command.image.stop_at_start => leave_stopped(pid),
            None => Ok(pid),
        };
        self.outcomes.push((tag, outcome));
        Some(())
    }
}

impl<T> Drop for Spawner<T> {
    fn drop(&mut self) {
        while self.land().is_some() {}
    }
}

/// A traced child traps as it executes its program. Detaching turns that into an ordinary stop.
fn leave_stopped(pid: Pid) -> Outcome {
    let trapped = waitpid(Some(pid), WaitOptions::empty()).map_err(io::Error::from);
    // SAFETY: this request reads and writes no memory.
    let detach = || unsafe {
        libc::ptrace(libc::PTRACE_DETACH, pid.as_raw_pid(), 0usize, libc::SIGSTOP as usize)
    };
    match trapped.map(|_| detach()) {
        Ok(0) => Ok(pid),
        Ok(_) => Err((Step::Process, io::Error::last_os_error())),
        Err(error) => Err((Step::Process, error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(path: &str, directory: &str) -> Command {
        let image = Image {
            path: CString::new(path).unwrap(),
            arguments: vec![c"program".into()],
            environment: Vec::new(),
            directory: CString::new(directory).unwrap(),
            limits: Vec::new(),
            umask: None,
            own_session: false,
            debuggable: false,
            stop_at_start: false,
        };
        let (environment, cpus) = Default::default();
        Command { image: image.into(), environment, cpus, binding_required: false }
    }

    #[test]
    fn children_that_fail_side_by_side_keep_their_errors_from_each_other_and_their_parent() {
        let cases = [
            ("/dev/null/program", "/", (Step::Execute, Some(libc::ENOTDIR))),
            ("/dev/null", "/", (Step::Execute, Some(libc::EACCES))),
            ("/bin/sh", "", (Step::Directory, Some(libc::ENOENT))),
        ];
        let mut spawner = Spawner::new(1);
        for &(path, directory, expected) in cases.iter().cycle().take(300) {
            spawner.start(expected, command(path, directory), Vec::new());
        }
        let outcomes = spawner.finish();
        let own = io::Error::last_os_error().raw_os_error();
        assert!(!cases.iter().any(|(_, _, (_, theirs))| own == *theirs) || !child::AVOIDS_LIBC);
        assert_eq!(outcomes.len(), 300);
        for (expected, outcome) in outcomes {
            assert_eq!(
                outcome.map_err(|(step, error)| (step, error.raw_os_error())),
                Err(expected)
            );
        }
    }
}
