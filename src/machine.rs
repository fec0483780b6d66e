//! Starting on a machine that confines this process: go on, or fail at once and name the cause.

use std::{io, panic, process::ExitCode, thread};

use forte_launcher::{
    resources::lift_limits,
    system::{self, Role, limit_hint, limit_text},
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::error::{Error, OWN_FAILURE, Result, say};

/// With less stack than this, the command runs on a thread that has this much.
const STACK_BYTES: u64 = 2 << 20;

/// A file of the log has 16 MiB, and its last entry may be as large again.
const CLUSTER_FILE_BYTES: u64 = 32 << 20;

/// With less, a server might start and then die at its first job, while its clients wait for it.
const CLUSTER_MEMORY_BYTES: u64 = 256 << 20;
const CLUSTER_THREADS: u64 = 32;

/// A limit or a filter leaves Forte no way to work.
#[derive(Debug, thiserror::Error)]
pub enum MachineError {
    #[error(transparent)]
    Refused(#[from] system::Refused),
    #[error("{limit}, but Forte needs at least {needed} for this; raise the hard limit")]
    Limit { limit: String, needed: u64 },
}

/// Checks that this process can play `role`, and lifts the soft limits that are in its way.
pub fn require(role: Role) -> Result<()> {
    system::check_calls(role).map_err(MachineError::from)?;
    // First, since it records the limits that ranks get.
    lift_limits();
    let descriptors = if role == Role::Cluster { 64 } else { 32 };
    raise(Resource::Nofile, descriptors, 1)?;
    if matches!(role, Role::Job | Role::Cluster) {
        // Starting a process opens it too, but that error would name no path.
        std::fs::File::open("/dev/null").map_err(Error::io("open /dev/null"))?;
    }
    if role == Role::Cluster {
        raise(Resource::Fsize, CLUSTER_FILE_BYTES, 1024)?;
        raise(Resource::As, CLUSTER_MEMORY_BYTES, 1024)?;
        raise(Resource::Nproc, CLUSTER_THREADS, 1)?;
    }
    Ok(())
}

fn raise(resource: Resource, needed: u64, unit: u64) -> Result<(), MachineError> {
    let is_low = || getrlimit(resource).current.is_some_and(|soft| soft < needed);
    if is_low() {
        let hard = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: hard, maximum: hard });
        if is_low() {
            let limit = limit_text(resource).unwrap_or_default();
            return Err(MachineError::Limit { limit, needed: needed / unit });
        }
    }
    Ok(())
}

/// Runs the whole program, so that no limit of the user's ends it without a word.
pub fn run_within_limits(program: fn() -> ExitCode) -> ExitCode {
    survive_large_files();
    if let Err(error) = require(Role::Any) {
        return error.report(false);
    }
    explain_missing_threads();
    let has_stack = getrlimit(Resource::Stack).current.is_none_or(|bytes| bytes >= STACK_BYTES);
    // The first thread's stack grows on demand, and `ulimit -v` can refuse that with SIGSEGV.
    let is_tight =
        getrlimit(Resource::As).current.is_some_and(|bytes| bytes < CLUSTER_MEMORY_BYTES);
    if has_stack && !is_tight {
        return program();
    }
    match thread::Builder::new().stack_size(STACK_BYTES as usize).spawn(program) {
        Ok(thread) => thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)),
        Err(error) => Error::io("start a thread")(error).report(false),
    }
}

/// Makes a write past `ulimit -f` an error. Unlike ignoring the signal, this is not inherited.
#[allow(unsafe_code, reason = "no safe call sets a signal's handler")]
fn survive_large_files() {
    extern "C" fn carry_on(_: libc::c_int) {}
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGXFSZ, carry_on as *const () as libc::sighandler_t) };
}

/// tokio and sled panic when they cannot start a thread, and offer no other way to hear of it.
fn explain_missing_threads() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let text = panic.payload_as_str().unwrap_or_default();
        if !(text.contains("spawn") && text.contains("thread")) {
            return usual(panic);
        }
        let error = io::Error::from_raw_os_error(libc::EAGAIN);
        say(format!("cannot start a thread: {error}{}", limit_hint(&error)));
        std::process::exit(OWN_FAILURE.into());
    }));
}
