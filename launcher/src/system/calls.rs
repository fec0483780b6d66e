//! Finding out at once that a seccomp filter refuses a system call which Forte cannot do without.
//!
//! Found later, deep in a library, a refusal would be a hang or a misleading message. Every call
//! here is older than Linux 4.18, so a process that has no filter is spared the check.
#![allow(unsafe_code)]

use std::{ffi::c_long, io};

use self::Role::{Any, Client, Cluster, Job};

/// What a process is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is not yet known: the process has just started, and has one thread.
    Any,
    /// Run ranks, with nothing on disk.
    Job,
    /// Talk to servers.
    Client,
    /// Start or be a server or an agent of a cluster. That needs every call.
    Cluster,
}

/// A system call has failed that works on any ordinary machine.
#[derive(Debug, thiserror::Error)]
#[error(
    "this machine refuses the system call {call}, which Forte needs: {cause}; \
     allow it in the container's or service's seccomp filter{}",
    other_advice(.call)
)]
pub struct Refused {
    call: &'static str,
    cause: io::Error,
}

/// Lustre gives the same error for a lock as a filter does.
fn other_advice(call: &str) -> &'static str {
    if call == "flock" { ", and on Lustre, use a local disk or mount with `-o flock`" } else { "" }
}

/// For `map_err`: names `call`, if the error says that it is forbidden or unknown.
pub fn refused<E: Into<io::Error>>(call: &'static str) -> impl Fn(E) -> io::Error {
    move |error| match error.into() {
        cause if is_refusal(&cause) => io::Error::other(Refused { call, cause }),
        other => other,
    }
}

/// Explains why `call` could not take a lock, for any reason other than its being held.
pub fn lock_refused(call: &str, cause: io::Error) -> io::Error {
    io::Error::other(format!(
        "{call} fails: {cause}; choose a directory whose file system has locks, as a local disk \
         does, and Lustre when it is mounted with `-o flock`"
    ))
}

fn is_refusal(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM | libc::EACCES))
}

/// A call's name and number, the roles besides [`Cluster`] that need it, and arguments with which
/// it does nothing. Arguments that are left out are zero.
struct Probe(&'static str, c_long, &'static [Role], &'static [i32]);

const ALL: &[Role] = &[Any, Job, Client];
/// No descriptor, or flags that do not exist.
const BAD: i32 = -1;
/// Higher than any process id.
const NOBODY: i32 = i32::MAX;

const PROBES: &[Probe] = &[
    Probe("accept4", libc::SYS_accept4, &[Job], &[BAD]),
    Probe("bind", libc::SYS_bind, &[Job], &[BAD]),
    Probe("chdir", libc::SYS_chdir, &[Job], &[]),
    Probe("clone", libc::SYS_clone, &[Job], &[libc::CLONE_SIGHAND, libc::CLONE_SIGHAND]),
    Probe("connect", libc::SYS_connect, &[Client], &[BAD]),
    Probe("dup3", libc::SYS_dup3, &[Job], &[BAD, BAD]),
    Probe("epoll_create1", libc::SYS_epoll_create1, ALL, &[BAD]),
    Probe("epoll_ctl", libc::SYS_epoll_ctl, ALL, &[BAD]),
    Probe("epoll_pwait", libc::SYS_epoll_pwait, &[Job], &[BAD]),
    Probe("eventfd2", libc::SYS_eventfd2, ALL, &[0, BAD]),
    Probe("fcntl", libc::SYS_fcntl, ALL, &[BAD, libc::F_GETFL]),
    Probe("fdatasync", libc::SYS_fdatasync, &[], &[BAD]),
    Probe("flock", libc::SYS_flock, &[], &[BAD, libc::LOCK_UN]),
    Probe("fstat", libc::SYS_fstat, &[Job], &[BAD]),
    Probe("fsync", libc::SYS_fsync, &[], &[BAD]),
    Probe("ftruncate", libc::SYS_ftruncate, &[], &[BAD]),
    Probe("futex", libc::SYS_futex, ALL, &[1, libc::FUTEX_WAKE]),
    Probe("getcwd", libc::SYS_getcwd, ALL, &[]),
    Probe("getdents64", libc::SYS_getdents64, &[Job], &[BAD]),
    Probe("geteuid", libc::SYS_geteuid, &[Job], &[]),
    Probe("getpeername", libc::SYS_getpeername, &[Client], &[BAD]),
    Probe("getpid", libc::SYS_getpid, ALL, &[]),
    Probe("getppid", libc::SYS_getppid, &[Job], &[]),
    Probe("getsockname", libc::SYS_getsockname, &[Job], &[BAD]),
    Probe("getsockopt", libc::SYS_getsockopt, &[Client], &[BAD]),
    Probe("ioctl", libc::SYS_ioctl, &[Job], &[BAD, libc::FIONBIO as i32]),
    Probe("kill", libc::SYS_kill, &[Job], &[NOBODY, 0]),
    Probe("listen", libc::SYS_listen, &[Job], &[BAD]),
    Probe("lseek", libc::SYS_lseek, &[], &[BAD]),
    Probe("pipe2", libc::SYS_pipe2, &[Job], &[0, BAD]),
    Probe("ppoll", libc::SYS_ppoll, &[Job], &[0, BAD]),
    Probe("prlimit64", libc::SYS_prlimit64, ALL, &[0, BAD]),
    Probe("pwrite64", libc::SYS_pwrite64, &[], &[BAD]),
    Probe("recvfrom", libc::SYS_recvfrom, ALL, &[BAD]),
    Probe("recvmsg", libc::SYS_recvmsg, &[Job], &[BAD]),
    Probe("rt_sigprocmask", libc::SYS_rt_sigprocmask, &[Job], &[]),
    Probe("sendmsg", libc::SYS_sendmsg, &[Job], &[BAD]),
    Probe("sendto", libc::SYS_sendto, ALL, &[BAD]),
    Probe("setpgid", libc::SYS_setpgid, &[Job], &[0, BAD]),
    Probe("setsockopt", libc::SYS_setsockopt, ALL, &[BAD]),
    Probe("shutdown", libc::SYS_shutdown, &[Job], &[BAD]),
    Probe("signalfd4", libc::SYS_signalfd4, &[Job], &[BAD]),
    Probe("socket(AF_INET)", libc::SYS_socket, ALL, &[libc::AF_INET, libc::SOCK_STREAM, BAD]),
    Probe("socket(AF_UNIX)", libc::SYS_socket, &[], &[libc::AF_UNIX, libc::SOCK_STREAM, BAD]),
    Probe("socketpair(AF_UNIX)", libc::SYS_socketpair, ALL, &[libc::AF_UNIX, BAD]),
    Probe("statfs", libc::SYS_statfs, &[], &[]),
    Probe("uname", libc::SYS_uname, ALL, &[]),
    Probe("unlinkat", libc::SYS_unlinkat, &[Job], &[BAD]),
    Probe("wait4", libc::SYS_wait4, &[Job], &[NOBODY, 0, libc::WNOHANG]),
    Probe("writev", libc::SYS_writev, ALL, &[BAD]),
];

/// The older forms, which only some architectures have, and which their libraries prefer.
#[cfg(target_arch = "x86_64")]
const OLDER_PROBES: &[Probe] = &[
    Probe("chmod", libc::SYS_chmod, &[], &[]),
    Probe("dup2", libc::SYS_dup2, &[Job], &[BAD, BAD]),
    Probe("epoll_wait", libc::SYS_epoll_wait, ALL, &[BAD]),
    Probe("mkdir", libc::SYS_mkdir, &[Job], &[]),
    Probe("rename", libc::SYS_rename, &[], &[]),
    Probe("renameat", libc::SYS_renameat, &[], &[BAD]),
    Probe("unlink", libc::SYS_unlink, &[Job], &[]),
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_PROBES: &[Probe] = &[];

const BINDING: Probe = Probe("sched_setaffinity", libc::SYS_sched_setaffinity, &[], &[NOBODY]);

#[cfg(target_arch = "x86_64")]
const LINKING: Probe = Probe("symlink", libc::SYS_symlink, &[], &[]);
#[cfg(not(target_arch = "x86_64"))]
const LINKING: Probe = Probe("symlinkat", libc::SYS_symlinkat, &[], &[]);

/// The calls that one feature needs, each with that feature.
const FEATURES: &[(Probe, &str)] = &[
    (Probe("fchmod", libc::SYS_fchmod, &[], &[BAD]), "--preload-*"),
    (
        Probe("ptrace", libc::SYS_ptrace, &[], &[libc::PTRACE_CONT as i32, NOBODY]),
        "--stop-at-start",
    ),
    (Probe("sched_getaffinity", libc::SYS_sched_getaffinity, &[], &[NOBODY]), "binding"),
    (BINDING, "binding"),
    (LINKING, "`forte links`"),
    (
        Probe("tee", libc::SYS_tee, &[], &[BAD, BAD, 1]),
        "piped input to a detached or restartable job",
    ),
];

impl Probe {
    fn is_refused(&self) -> bool {
        attempt(self.1, self.3).is_err_and(|error| is_refusal(&error))
    }
}

/// Each refused call that only one feature needs, with that feature.
pub fn missing_features() -> impl Iterator<Item = (&'static str, &'static str)> {
    FEATURES.iter().filter(|(probe, _)| probe.is_refused()).map(|(probe, name)| (probe.0, *name))
}

/// Whether no process can be bound to CPUs here.
pub fn refuses_binding() -> bool {
    BINDING.is_refused()
}

/// Fails with the first call that `role` needs and cannot have.
pub fn check_calls(role: Role) -> Result<(), Refused> {
    if attempt(libc::SYS_prctl, &[libc::PR_GET_SECCOMP]).is_ok_and(|mode| mode == 0) {
        return Ok(());
    }
    for &Probe(call, number, roles, arguments) in PROBES.iter().chain(OLDER_PROBES) {
        if (role == Cluster || roles.contains(&role))
            && let Some(cause) = attempt(number, arguments).err().filter(is_refusal)
        {
            return Err(Refused { call, cause });
        }
    }
    if role == Any {
        check_umask()?;
        check_threads()?;
    }
    Ok(())
}

/// No argument makes this call fail, so it is undone. That is safe before there are threads.
fn check_umask() -> Result<(), Refused> {
    let before = attempt(libc::SYS_umask, &[0o077]);
    let restored = before.and_then(|mask| attempt(libc::SYS_umask, &[mask as i32]));
    restored.map(drop).map_err(|cause| Refused { call: "umask", cause })
}

/// glibc starts a thread with `clone3` since 2.34, and tries `clone` only after ENOSYS.
fn check_threads() -> Result<(), Refused> {
    let forbidden =
        |error: &io::Error| is_refusal(error) && error.raw_os_error() != Some(libc::ENOSYS);
    if attempt(libc::SYS_clone3, &[]).is_err_and(|error| forbidden(&error)) {
        let thread = std::thread::Builder::new().spawn(|| {});
        let _ = thread.map_err(|cause| Refused { call: "clone3", cause })?.join();
    }
    Ok(())
}

fn attempt(number: c_long, arguments: &[i32]) -> io::Result<c_long> {
    let [a, b, c, d, e, f] =
        std::array::from_fn(|at| c_long::from(arguments.get(at).copied().unwrap_or(0)));
    // SAFETY: no argument is a usable address, so the kernel touches no memory of this process.
    // Each call only answers a question, sets the umask, or fails before it does anything.
    match unsafe { libc::syscall(number, a, b, c, d, e, f) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_probe_does_anything_or_looks_refused_on_an_ordinary_machine() {
        for &Probe(call, number, _, arguments) in PROBES.iter().chain(OLDER_PROBES) {
            match attempt(number, arguments) {
                Ok(_) => assert!(call.starts_with("get") && call.ends_with("id"), "{call}"),
                Err(error) => assert!(!is_refusal(&error), "{call}: {error}"),
            }
        }
    }
}
