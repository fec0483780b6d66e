//! Finding and removing every descendant of this process.
//!
//! The caller is a subreaper, so a process that daemonizes stays among its descendants. Reading
//! `/proc` is slow, and is needed only when something outlives its rank or a watchdog is set.
//! Where it is missing, another namespace's or hides processes, the kernel still tells of children.

mod children;

use std::{collections::BTreeMap, fs, path::PathBuf, sync::LazyLock, time::Duration};

use rustix::{
    io::Errno,
    process::{
        Pid, Signal, WaitOptions, WaitStatus, getpgid, getpid, getsid, kill_process, wait, waitpid,
    },
};

use super::nursery::ChildSignals;
use crate::system::ProcessTable;

/// How long a killed process may take to go, as when it is stuck on a dead file server.
const PATIENCE: Duration = Duration::from_secs(10);

/// Whether `/proc` has the process ids that this process knows.
pub(super) static HAS_PROC: LazyLock<bool> = LazyLock::new(ProcessTable::is_usable);

/// A process's file in `/proc`, unless that would be some other process's.
pub(super) fn file_of(pid: Pid, name: &str) -> Option<PathBuf> {
    HAS_PROC.then(|| format!("/proc/{pid}/{name}").into())
}

/// One line of the process table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Process {
    pub pid: Pid,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// CPU time, its own and that of the children that it has waited for.
    pub ticks: u64,
    pub resident_pages: u64,
    /// Page faults so far.
    pub faults: u64,
    /// It is running or waiting for a CPU, not sleeping.
    pub is_runnable: bool,
    ignored_signals: u64,
}

impl Process {
    /// Reads `/proc/PID/stat`. The name in parentheses may hold anything, so count from its end.
    fn parse(pid: Pid, stat: &[u8]) -> Option<Self> {
        let after_name = str::from_utf8(&stat[memchr::memrchr(b')', stat)? + 1..]).ok()?;
        let fields: Vec<_> = after_name.split_ascii_whitespace().collect();
        // Numbered as in proc(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid,
            parent: field(4)? as i32,
            group: field(5)? as i32,
            session: field(6)? as i32,
            ticks: (14..=17).filter_map(field).sum(),
            resident_pages: field(24)?,
            is_runnable: fields.first() == Some(&"R"),
            faults: [10, 12].into_iter().filter_map(field).sum(),
            ignored_signals: field(33)?,
        })
    }

    /// What the kernel tells of a child that `/proc` does not show.
    fn unlisted(pid: Pid) -> Self {
        Self {
            pid,
            parent: getpid().as_raw_pid(),
            group: Pid::as_raw(getpgid(Some(pid)).ok()),
            session: Pid::as_raw(getsid(Some(pid)).ok()),
            ticks: 0,
            // None would mean that it has exited.
            resident_pages: 1,
            faults: 0,
            is_runnable: false,
            ignored_signals: 0,
        }
    }

    pub fn ignores(&self, signal: i32) -> bool {
        self.ignored_signals >> (signal - 1) & 1 == 1
    }
}

/// This process's children, each followed by its own descendants.
pub(super) fn families() -> Vec<Vec<Process>> {
    let mut children = BTreeMap::<i32, Vec<Process>>::new();
    let table = HAS_PROC.then(|| fs::read_dir("/proc").ok()).flatten();
    for entry in table.into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        let read = |pid| Process::parse(pid, &fs::read(entry.path().join("stat")).ok()?);
        if let Some(process) = pid.and_then(read) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let unlisted = || children::likely().into_iter().map(Process::unlisted).collect();
    let heads = children.remove(&getpid().as_raw_pid()).unwrap_or_else(unlisted);
    let family = |head| {
        let (mut family, mut visited) = (vec![head], 0);
        while let Some(Process { pid, .. }) = family.get(visited) {
            family.extend(children.remove(&pid.as_raw_pid()).unwrap_or_default());
            visited += 1;
        }
        family
    };
    heads.into_iter().map(family).collect()
}

/// Every descendant of this process.
pub(super) fn descendants() -> impl Iterator<Item = Process> {
    families().into_iter().flatten()
}

/// Sends any signal, real-time ones too, to the process group that `leader` leads.
#[allow(unsafe_code)]
pub(super) fn signal_group(leader: Pid, signal: i32) {
    // SAFETY: this touches no memory.
    unsafe { libc::killpg(leader.as_raw_pid(), signal) };
}

/// Sends any signal to one process.
#[allow(unsafe_code)]
pub(super) fn signal_process(pid: Pid, signal: i32) {
    // SAFETY: this touches no memory.
    unsafe { libc::kill(pid.as_raw_pid(), signal) };
}

/// Kills and reaps every descendant, except the children that `spared` names and theirs.
pub(super) fn sweep(spared: impl Fn(Pid) -> bool) {
    let deadline = std::time::Instant::now() + PATIENCE;
    // Each round may find processes that were forked during the one before.
    while std::time::Instant::now() < deadline {
        let doomed = families().into_iter().filter(|family| !spared(family[0].pid)).flatten();
        // One that has changed its user, as under sudo, is beyond reach.
        let kill = |pid: &Pid| kill_process(*pid, Signal::KILL).is_ok();
        let mut killed: Vec<_> = doomed.map(|process| process.pid).filter(kill).collect();
        if killed.is_empty() && ProcessTable::current() != ProcessTable::Whole {
            killed.extend(children::all().into_iter().filter(|&pid| !spared(pid)).filter(kill));
        }
        if killed.is_empty() {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
        for pid in killed {
            let _ = waitpid(Some(pid), WaitOptions::NOHANG);
        }
    }
}

/// Reaps the children that have ended, and says whether any are left.
pub(super) fn reap(signals: &ChildSignals, mut ended: impl FnMut(Pid, WaitStatus)) -> bool {
    // `wait` goes by age, but the first to fail is the one that brought the others down.
    if let Some(Ok(Some((pid, status)))) =
        signals.take().map(|first| waitpid(Some(first), WaitOptions::NOHANG))
    {
        ended(pid, status);
    }
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => ended(pid, status),
            Err(Errno::CHILD) => return false,
            _ => return true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_name_cannot_confuse_the_table() {
        let stat = b"9 (a) R 1 (\xff) S 2 3 4 0 -1 0 0 0 0 0 10 20 30 40 20 0 1 0 5 6 77 \
                     0 0 0 0 0 0 0 0 2 0";
        let process = Process::parse(Pid::from_raw(9).unwrap(), stat).unwrap();
        assert_eq!((process.parent, process.group, process.session), (2, 3, 4));
        assert_eq!((process.ticks, process.resident_pages), (100, 77));
        assert!(process.ignores(libc::SIGINT) && !process.ignores(libc::SIGTERM));
    }
}
