//! Finding this process's children without `/proc`, by asking the kernel about one id after another.

use std::{ops::RangeInclusive, thread};

use rustix::{
    process::{Pid, WaitId, WaitIdOptions, getpid, waitid},
    thread::gettid,
};

/// Linux gives no higher process id. Asking about all of them takes most of a second.
const HIGHEST_ID: i32 = 1 << 22;

/// Whether `which` includes a child, alive or not. Nothing is reaped.
fn exists(which: WaitId<'_>) -> bool {
    waitid(which, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).is_ok()
}

fn among(ids: RangeInclusive<i32>) -> Vec<Pid> {
    ids.filter_map(Pid::from_raw).filter(|&pid| exists(WaitId::Pid(pid))).collect()
}

/// Every child.
pub(super) fn all() -> Vec<Pid> {
    if exists(WaitId::All) { among(1..=HIGHEST_ID) } else { Vec::new() }
}

/// At least one child if there is any, and all of them unless the ids have started again from 1.
pub(super) fn likely() -> Vec<Pid> {
    if !exists(WaitId::All) {
        return Vec::new();
    }
    // Ids are given in order, so every child's lies between this process's and a new thread's.
    let newest = thread::Builder::new().spawn(gettid).ok().and_then(|thread| thread.join().ok());
    let found = among(getpid().as_raw_pid()..=Pid::as_raw(newest));
    if found.is_empty() { all() } else { found }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_is_found_and_is_left_for_its_owner_to_reap() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        let pid = Pid::from_child(&child);
        assert_eq!(among(pid.as_raw_pid()..=pid.as_raw_pid()), [pid]);
        assert!(child.wait().unwrap().success());
        assert!(among(1..=1).is_empty() && !exists(WaitId::Pid(pid)));
    }
}
