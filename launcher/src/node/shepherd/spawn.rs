//! Starts processes in parallel, from one thread, without copying the address space.
//!
//! A child shares this process's memory until it executes its program, as after `vfork`, but the
//! parent does not wait for it: each child has a stack of its own, and the kernel says through a
//! futex when it has let go. So the children's `execve` calls overlap on every core.
//!
//! It shares the table of descriptors too, and copies only the low end, where its own are. Copying
//! and closing all the other ranks' would make a launch quadratic.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    ffi::{CString, c_char, c_int, c_void},
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    ptr,
    rc::Rc,
    sync::atomic::{AtomicI32, AtomicU32, Ordering},
};

use rustix::{
    fs::Mode,
    io::{Errno, fcntl_dupfd_cloexec},
    process::{
        PTracer, Pid, Resource, Rlimit, Signal, WaitOptions, chdir, getpid, getppid, getrlimit,
        set_parent_process_death_signal, set_ptracer, setpgid, setrlimit, setsid, umask, waitpid,
    },
    thread::futex,
};

/// Where a rank finds its PMI socket: clear of the numbers that shell scripts help themselves to.
pub(super) const PMI_FD: RawFd = 27;

/// How many children may be on their way to `execve` at once.
const IN_FLIGHT: usize = 4;

/// The low end of the table of descriptors. The kernel copies this many in any case.
const LOW_END: RawFd = 64;

/// The most descriptors that the caller keeps for one process.
const KEPT_EACH: usize = 6;

const STACK_BYTES: usize = 32 << 10;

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
    Process = 1,
    Binding,
    Directory,
    Execute,
}

pub(super) type Outcome = Result<Pid, (Step, io::Error)>;

/// All that a child reads and writes. It stays where it is until the child has let go.
struct Child {
    command: Command,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    descriptors: Vec<(Rc<OwnedFd>, RawFd)>,
    parent: Pid,
    /// The kernel clears this when the child executes its program or exits.
    sharing: AtomicU32,
    failed_step: AtomicU32,
    errno: AtomicI32,
}

struct Flight<T> {
    tag: T,
    pid: Pid,
    child: Rc<Child>,
    stack: Vec<MaybeUninit<u128>>,
}

/// Starts processes, and says how each went, under the caller's tag.
pub(super) struct Spawner<T> {
    flights: VecDeque<Flight<T>>,
    outcomes: Vec<(T, Outcome)>,
    /// There are too many processes for their descriptors to fit in the low end.
    crowded: bool,
}

impl<T> Spawner<T> {
    /// Gets ready to start `count` processes.
    pub fn new(count: usize) -> Self {
        let crowded = count * KEPT_EACH > LOW_END as usize / 2;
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
        // Children share `errno` with each other, so those in flight must fail alike if they fail.
        while self
            .flights
            .back()
            .is_some_and(|it| !Rc::ptr_eq(&it.child.command.image, &command.image))
        {
            self.land();
        }
        let reused = (self.flights.len() == IN_FLIGHT).then(|| self.land()).flatten();
        let mut stack =
            reused.unwrap_or_else(|| Vec::with_capacity(STACK_BYTES / size_of::<u128>()));

        let image = &command.image;
        let child = Rc::new(Child {
            arguments: pointers(&image.arguments),
            environment: pointers(image.environment.iter().chain(&command.environment)),
            descriptors,
            command,
            parent: getpid(),
            sharing: AtomicU32::new(1),
            failed_step: AtomicU32::new(0),
            errno: AtomicI32::new(0),
        });
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_CHILD_CLEARTID | libc::SIGCHLD;
        let (shared, none) = (Rc::as_ptr(&child).cast_mut().cast(), ptr::null_mut::<c_void>());
        // SAFETY: the stack and `child` are freed only after `sharing` is cleared, and all that
        // the child writes in `child` is atomic. It allocates nothing, takes no lock and cannot
        // panic. No signal has a handler in a shepherd, so none runs in the child either.
        let pid = unsafe {
            libc::clone(enter, top.cast(), flags, shared, none, none, child.sharing.as_ptr())
        };
        match Pid::from_raw(pid.max(0)) {
            Some(pid) => self.flights.push_back(Flight { tag, pid, child, stack }),
            None => self.outcomes.push((tag, Err((Step::Process, io::Error::last_os_error())))),
        }
    }

    /// Waits until every process has executed its program or failed.
    pub fn finish(mut self) -> Vec<(T, Outcome)> {
        while self.land().is_some() {}
        std::mem::take(&mut self.outcomes)
    }

    /// Waits for the oldest child, and returns its stack.
    fn land(&mut self) -> Option<Vec<MaybeUninit<u128>>> {
        let Flight { tag, pid, child, stack } = self.flights.pop_front()?;
        while child.sharing.load(Ordering::Acquire) != 0 {
            // The kernel's wake-up is not a private one.
            let _ = futex::wait(&child.sharing, futex::Flags::empty(), 1, None);
        }
        let failed = child.failed_step.load(Ordering::Relaxed);
        let steps = [Step::Process, Step::Binding, Step::Directory, Step::Execute];
        let outcome = match steps.into_iter().find(|&step| step as u32 == failed) {
            Some(step) => {
                let _ = waitpid(Some(pid), WaitOptions::empty());
                Err((step, io::Error::from_raw_os_error(child.errno.load(Ordering::Relaxed))))
            }
            None if child.command.image.stop_at_start => leave_stopped(pid),
            None => Ok(pid),
        };
        self.outcomes.push((tag, outcome));
        Some(stack)
    }
}

impl<T> Drop for Spawner<T> {
    fn drop(&mut self) {
        while self.land().is_some() {}
    }
}

fn pointers<'a>(strings: impl IntoIterator<Item = &'a CString>) -> Vec<*const c_char> {
    strings.into_iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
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

extern "C" fn enter(child: *mut c_void) -> c_int {
    // SAFETY: `Spawner::start` passes a `Child` that outlives this process's use of it.
    let child = unsafe { &*child.cast::<Child>() };
    let Err((step, errno)) = child.execute();
    child.errno.store(errno.raw_os_error(), Ordering::Relaxed);
    child.failed_step.store(step as u32, Ordering::Relaxed);
    127
}

impl Child {
    fn execute(&self) -> Result<std::convert::Infallible, (Step, Errno)> {
        let Command { image, cpus, binding_required, .. } = &self.command;
        let process = |errno| (Step::Process, errno);
        set_parent_process_death_signal(Some(Signal::KILL)).map_err(process)?;
        if getppid() != Some(self.parent) {
            return Err(process(Errno::SRCH));
        }
        let led = if image.own_session { setsid().map(drop) } else { setpgid(None, None) };
        led.map_err(process)?;
        let descriptors = self.descriptors.iter().map(|(from, to)| (from.as_raw_fd(), *to));
        let needed = descriptors.clone().fold(PMI_FD, |highest, (from, _)| highest.max(from));
        // SAFETY: the child takes a table of its own, and closes descriptors only in that.
        let unshared = unsafe {
            let (first, flags) = (needed + 1, libc::CLOSE_RANGE_UNSHARE);
            // Linux has `close_range` since 5.9.
            libc::syscall(libc::SYS_close_range, first, u32::MAX, flags) == 0
                || libc::unshare(libc::CLONE_FILES) == 0
        };
        if !unshared {
            return Err(process(last_errno()));
        }
        for (from, to) in descriptors {
            // SAFETY: the child has its own table of descriptors, and only `execve` uses it next.
            checked(unsafe {
                if from == to { libc::fcntl(to, libc::F_SETFD, 0) } else { libc::dup2(from, to) }
            })
            .map_err(process)?;
        }
        for &(resource, limit) in &image.limits {
            setrlimit(resource, limit).map_err(process)?;
        }
        image.umask.map(umask);
        if !cpus.is_empty() {
            // SAFETY: the mask is as long as the call is told.
            let bound =
                unsafe { libc::sched_setaffinity(0, size_of_val(&cpus[..]), cpus.as_ptr().cast()) };
            if *binding_required {
                checked(bound).map_err(|errno| (Step::Binding, errno))?;
            }
        }
        chdir(&*image.directory).map_err(|errno| (Step::Directory, errno))?;
        if image.debuggable {
            // This fails where there is no Yama, and is not needed there.
            let _ = set_ptracer(PTracer::Any);
        }
        let mut none = MaybeUninit::uninit();
        // SAFETY: the set is filled before it is read, and both lists end with a null pointer and
        // point into strings that `self` owns.
        unsafe {
            if image.stop_at_start {
                checked(libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize) as c_int)
                    .map_err(process)?;
            }
            libc::sigemptyset(none.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
            libc::execve(image.path.as_ptr(), self.arguments.as_ptr(), self.environment.as_ptr());
        }
        Err((Step::Execute, last_errno()))
    }
}

fn checked(result: c_int) -> Result<(), Errno> {
    if result < 0 { Err(last_errno()) } else { Ok(()) }
}

fn last_errno() -> Errno {
    // SAFETY: the C library's `errno` is an aligned integer that lives as long as the parent.
    let errno = unsafe { AtomicI32::from_ptr(libc::__errno_location()) };
    Errno::from_raw_os_error(errno.load(Ordering::Relaxed).max(1))
}
