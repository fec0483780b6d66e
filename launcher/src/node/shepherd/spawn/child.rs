//! What a child does between `clone` and `execve`.
//!
//! It runs in its parent's memory, beside the parent and other children. So it allocates nothing,
//! takes no lock, cannot panic, and calls nothing in the C library, whose `errno` they all share.

use std::{
    convert::Infallible,
    ffi::{CString, c_char, c_int, c_long, c_void},
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    ptr,
    rc::Rc,
    sync::{OnceLock, atomic::AtomicU32},
};

use rustix::process::Rlimit;

use super::{Command, PMI_FD, Step};

/// Whether system calls can be made without the C library. If not, the parent has to sleep for as
/// long as a child may use `errno`.
pub(super) const AVOIDS_LIBC: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// A step, and the number of its error.
type Failure = (Step, c_int);

/// All that a child reads and writes. It stays where it is until the child has let go.
pub(super) struct Child {
    pub command: Command,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    descriptors: Vec<(Rc<OwnedFd>, RawFd)>,
    /// It starts with its parent's table of descriptors, and not with a copy.
    shares_descriptors: bool,
    parent: usize,
    /// The kernel clears this when the child executes its program or exits.
    pub sharing: AtomicU32,
    /// Only the child sets this, so it never waits to.
    failure: OnceLock<Failure>,
}

pub(super) extern "C" fn enter(child: *mut c_void) -> c_int {
    // SAFETY: `Spawner::start` passes a `Child` that outlives this process's use of it.
    let child = unsafe { &*child.cast::<Child>() };
    let Err(failure) = child.execute();
    let _ = child.failure.set(failure);
    127
}

impl Child {
    pub fn new(
        command: Command,
        descriptors: Vec<(Rc<OwnedFd>, RawFd)>,
        shares_descriptors: bool,
    ) -> Self {
        let image = &command.image;
        Self {
            arguments: pointers(&image.arguments),
            environment: pointers(image.environment.iter().chain(&command.environment)),
            descriptors,
            shares_descriptors,
            command,
            parent: std::process::id() as usize,
            sharing: AtomicU32::new(1),
            failure: OnceLock::new(),
        }
    }

    /// Why it did not execute its program, once it has let go.
    pub fn failure(&self) -> Option<(Step, io::Error)> {
        self.failure.get().map(|&(step, errno)| (step, io::Error::from_raw_os_error(errno)))
    }

    fn execute(&self) -> Result<Infallible, Failure> {
        let image = &self.command.image;
        self.leave_parent()?;
        self.take_descriptors()?;
        self.take_settings()?;
        let no_signals = 0u64;
        let mask = [libc::SIG_SETMASK as usize, address(&no_signals), 0, size_of::<u64>()];
        let (arguments, environment) = (self.arguments.as_ptr(), self.environment.as_ptr());
        // SAFETY: the set is as long as the call is told. Both lists end with a null pointer, and
        // point into strings that `self` owns.
        unsafe {
            if image.debuggable {
                // This fails where there is no Yama, and is not needed there.
                let anyone = [libc::PR_SET_PTRACER as usize, libc::PR_SET_PTRACER_ANY as usize];
                let _ = call(libc::SYS_prctl, anyone);
            }
            if image.stop_at_start {
                call(libc::SYS_ptrace, [libc::PTRACE_TRACEME as usize]).map_err(named("ptrace"))?;
            }
            call(libc::SYS_rt_sigprocmask, mask).map_err(named("rt_sigprocmask"))?;
            let program = [address(image.path.as_ptr()), address(arguments), address(environment)];
            Err((Step::Execute, call(libc::SYS_execve, program).err().unwrap_or(libc::EINVAL)))
        }
    }

    fn leave_parent(&self) -> Result<(), Failure> {
        // SAFETY: these calls touch no memory.
        unsafe {
            // Where this is refused, the nursery still removes the ranks of a dead shepherd.
            let _ =
                call(libc::SYS_prctl, [libc::PR_SET_PDEATHSIG as usize, libc::SIGKILL as usize]);
            if call(libc::SYS_getppid, []).map_err(named("getppid"))? != self.parent {
                return Err((Step::Process, libc::ESRCH));
            }
            match self.command.image.own_session {
                true => call(libc::SYS_setsid, []).map_err(named("setsid"))?,
                false => call(libc::SYS_setpgid, [0, 0]).map_err(named("setpgid"))?,
            };
        }
        Ok(())
    }

    fn take_descriptors(&self) -> Result<(), Failure> {
        let descriptors = self.descriptors.iter().map(|(from, to)| (from.as_raw_fd(), *to));
        let highest = descriptors.clone().fold(PMI_FD, |highest, (from, _)| highest.max(from));
        // SAFETY: the child has a table of its own before it changes any descriptor, and only
        // `execve` uses that table next.
        unsafe {
            if self.shares_descriptors {
                let unshare = libc::CLOSE_RANGE_UNSHARE as usize;
                call(libc::SYS_close_range, [highest as usize + 1, u32::MAX as usize, unshare])
                    .map_err(named("close_range"))?;
            }
            for (from, to) in descriptors.map(|(from, to)| (from as usize, to as usize)) {
                match from == to {
                    true => call(libc::SYS_fcntl, [to, libc::F_SETFD as usize])
                        .map_err(named("fcntl"))?,
                    false => call(libc::SYS_dup3, [from, to]).map_err(named("dup3"))?,
                };
            }
        }
        Ok(())
    }

    fn take_settings(&self) -> Result<(), Failure> {
        let Command { image, cpus, binding_required, .. } = &self.command;
        // SAFETY: the kernel only reads these limits, this mask and this path, which are as long
        // as it expects.
        unsafe {
            for &(resource, Rlimit { current, maximum }) in &image.limits {
                let limit = [current.unwrap_or(u64::MAX), maximum.unwrap_or(u64::MAX)];
                call(libc::SYS_prlimit64, [0, resource as usize, address(&limit)])
                    .map_err(named("prlimit64"))?;
            }
            if let Some(mask) = image.umask {
                call(libc::SYS_umask, [mask.bits() as usize]).map_err(named("umask"))?;
            }
            if !cpus.is_empty() {
                let mask = [0, size_of_val(&cpus[..]), address(cpus.as_ptr())];
                match call(libc::SYS_sched_setaffinity, mask) {
                    Err(errno) if *binding_required => return Err((Step::Binding, errno)),
                    _ => {}
                }
            }
            call(libc::SYS_chdir, [address(image.directory.as_ptr())])
                .map_err(|errno| (Step::Directory, errno))?;
        }
        Ok(())
    }
}

/// Whether `close_range` can give a child its own table of descriptors. Linux has it since 5.9.
pub(super) fn can_unshare_descriptors() -> bool {
    let nothing = [u32::MAX as usize, u32::MAX as usize, libc::CLOSE_RANGE_UNSHARE as usize];
    // SAFETY: no descriptor has this number, and a shepherd has no other thread to part from.
    unsafe { call(libc::SYS_close_range, nothing).is_ok() }
}

fn pointers<'a>(strings: impl IntoIterator<Item = &'a CString>) -> Vec<*const c_char> {
    strings.into_iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

fn address<T>(pointer: *const T) -> usize {
    pointer.expose_provenance()
}

fn named(call: &'static str) -> impl Fn(c_int) -> Failure {
    move |errno| (Step::Call(call), errno)
}

/// Makes a system call, and gives its result or the number of its error. Further arguments are zero.
///
/// # Safety
///
/// The call must be safe with these arguments.
unsafe fn call<const N: usize>(number: c_long, arguments: [usize; N]) -> Result<usize, c_int> {
    let [a, b, c, d, e] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: the caller's promise.
    let result = unsafe { syscalls::raw::syscall5(number as usize, a, b, c, d, e) };
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    return syscalls::Errno::from_ret(result).map_err(syscalls::Errno::into_raw);

    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    // SAFETY: the caller's promise.
    usize::try_from(unsafe { libc::syscall(number, a, b, c, d, e) })
        .map_err(|_| io::Error::last_os_error().raw_os_error().unwrap_or(libc::EINVAL))
}
