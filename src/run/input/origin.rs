//! Who is at the other end of the pipe or socket that is this process's standard input.
//!
//! An empty one may have a slow writer, or none that will ever write. Only its origin tells which.

use std::{
    fs::{self, Metadata},
    os::unix::fs::{FileTypeExt, MetadataExt},
};

use forte_launcher::system::parent_of;

/// The most ancestors that are looked at.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// An earlier command of a shell's pipeline, even through scripts and wrappers.
    Pipeline,
    /// The program that started this one, such as sshd, which may have nothing to send.
    Caller,
    /// A session that this command is only one of many in, such as a CI job.
    Session,
}

impl Origin {
    pub fn of_stdin() -> Self {
        let Some(own) = stdin_of("self") else { return Self::Caller };
        let is_same = |other: &Metadata| (other.dev(), other.ino()) == (own.dev(), own.ino());
        let ancestors = std::iter::successors(parent_of("self"), |pid| parent_of(pid));
        // The first ancestor with another input is the one that made this.
        let mut ancestors = ancestors.take(MAX_DEPTH).enumerate();
        match ancestors.find(|(_, pid)| !stdin_of(pid).is_some_and(|it| is_same(&it))) {
            Some((_, pid))
                if own.file_type().is_fifo() && writes_to(&pid, is_same) == Some(false) =>
            {
                Self::Pipeline
            }
            Some((0, _)) => Self::Caller,
            _ => Self::Session,
        }
    }
}

fn stdin_of(pid: &str) -> Option<Metadata> {
    fs::metadata(format!("/proc/{pid}/fd/0")).ok()
}

/// Whether a process has the writing end of a pipe, if that can be seen.
fn writes_to(pid: &str, is_pipe: impl Fn(&Metadata) -> bool) -> Option<bool> {
    for descriptor in fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten() {
        // The link's own mode says how the descriptor was opened.
        let is_writer = descriptor.metadata().is_ok_and(|link| link.mode() & 0o200 != 0);
        if is_writer && fs::metadata(descriptor.path()).is_ok_and(|it| is_pipe(&it)) {
            return Some(true);
        }
    }
    Some(false)
}
