//! `/proc` may be missing, may hide processes, or may belong to another PID namespace.

use std::{ffi::OsStr, fs, io, os::unix::ffi::OsStrExt, path::PathBuf};

use uuid::Uuid;

/// This program, even if its file has been replaced since it started.
pub const OWN_PROGRAM: &str = "/proc/self/exe";

/// The parent of a process, both by their names in `/proc`.
pub fn parent_of(pid: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("PPid:")).map(|pid| pid.trim().to_owned())
}

/// How far `/proc` can be trusted to list this process's descendants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessTable {
    /// It lists them all.
    Whole,
    /// It is mounted with `hidepid`, which also hides a user's own `ssh-agent` and the like.
    Partial,
    /// It is missing, or its process ids are another namespace's and mean other processes here.
    Unusable,
}

impl ProcessTable {
    /// What the user loses with an [`Unusable`](Self::Unusable) one.
    pub const UNUSABLE: &str = "/proc is missing or is another PID namespace's, and \
        --memory-limit, --progress-timeout and --get-stack-traces need it; mount it";

    /// The state of this process's `/proc`.
    pub fn current() -> Self {
        if !Self::is_usable() {
            return Self::Unusable;
        }
        let mounts = fs::read("/proc/self/mounts").unwrap_or_default();
        let hides = memchr::memmem::find(&mounts, b"hidepid=").is_some();
        if hides { Self::Partial } else { Self::Whole }
    }

    /// Whether the process ids in `/proc` are the ones that this process knows.
    pub fn is_usable() -> bool {
        let status = fs::read("/proc/self/status").unwrap_or_default();
        has_only_id(&String::from_utf8_lossy(&status), std::process::id())
    }
}

/// `NSpid` has one id for each namespace from `/proc`'s down to the process's. gVisor has only `Pid`.
fn has_only_id(status: &str, pid: u32) -> bool {
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    field("NSpid:").or_else(|| field("Pid:")).is_some_and(|ids| ids.trim().parse() == Ok(pid))
}

/// What tells this boot of the machine from every other.
pub fn boot_id() -> Option<Uuid> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().parse().ok()
}

/// Where this program is installed.
pub fn own_program_path() -> io::Result<PathBuf> {
    // The kernel also records the name that it executed. Forte never changes its directory.
    let executed = || OsStr::from_bytes(rustix::param::linux_execfn().to_bytes());
    std::env::current_exe()
        .or_else(|_| fs::canonicalize(executed()))
        .or_else(|_| std::path::absolute(executed()))
}

/// The best name by which to read or execute this program: [`OWN_PROGRAM`], if there is a `/proc`.
pub fn own_program() -> PathBuf {
    let installed = || own_program_path().ok();
    let without_proc = fs::metadata(OWN_PROGRAM).is_err().then(installed).flatten();
    without_proc.unwrap_or_else(|| OWN_PROGRAM.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outer_namespace_is_recognized_even_if_the_ids_are_equal() {
        assert!(has_only_id("Name:\tforte\nPid:\t7\nNSpid:\t7\n", 7));
        assert!(has_only_id("Name:\tforte\nPid:\t7\nPPid:\t1\n", 7));
        assert!(!has_only_id("Name:\tforte\nPid:\t7\nNSpid:\t7\t7\n", 7));
        assert!(!has_only_id("Name:\tforte\nPid:\t900\n", 7));
        assert!(!has_only_id("", 7));
    }
}
