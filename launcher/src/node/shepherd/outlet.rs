//! Where a run's records go: a spool on disk, or in memory where there is no disk to use.
//!
//! The spool is created with the first record, so a silent job costs no file. If the disk fails or
//! fills, the spool goes on in memory from the same offset, and an attached reader loses nothing.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::PathBuf,
};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::output::{MIN_SPOOL_BYTES, spool::Writer};

#[derive(Debug)]
pub(super) struct Outlet {
    /// Where the spool is or will be, for as long as that is on disk.
    path: Option<PathBuf>,
    capacity: u64,
    writer: Option<Writer>,
    /// The oldest offset that an attached reader needs.
    pub hold: Option<u64>,
    /// Records that are not in the spool yet.
    pub backlog: Vec<u8>,
    /// The spool has changed since the agent was last told.
    pub grown: bool,
    /// Not even memory would take a record, so the spool is never marked complete.
    broken: bool,
}

impl Outlet {
    pub fn new(path: Option<PathBuf>, capacity: u64, attached: bool) -> Self {
        let hold = attached.then_some(0);
        Self {
            path,
            capacity,
            writer: None,
            hold,
            backlog: Vec::new(),
            grown: false,
            broken: false,
        }
    }

    pub fn exists(&self) -> bool {
        self.writer.is_some()
    }

    /// A path by which the agent can open the spool, if it is in memory.
    pub fn memory(&self) -> Option<PathBuf> {
        let file = self.writer.as_ref().filter(|_| self.path.is_none())?.file();
        Some(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into())
    }

    /// Moves the backlog to the spool, as far as attached readers allow.
    pub fn flush(&mut self) {
        let mut written = 0;
        while written < self.backlog.len() {
            match self.append(written) {
                Ok(0) => break,
                Ok(length) => written += length,
                Err(_) if self.path.take().is_some() => {
                    let end = self.writer.take().map_or(0, |writer| writer.end());
                    self.writer = in_memory(end).ok();
                }
                Err(_) => (self.broken, written) = (true, self.backlog.len()),
            }
        }
        self.grown |= written > 0;
        self.backlog.drain(..written);
    }

    pub fn complete(&mut self) {
        if let Some(writer) = self.writer.as_mut().filter(|_| !self.broken) {
            let _ = writer.complete();
        }
    }

    fn append(&mut self, from: usize) -> io::Result<usize> {
        let writer = match (&mut self.writer, &self.path) {
            (Some(writer), _) => writer,
            (unopened, None) => unopened.insert(in_memory(0)?),
            (unopened, Some(path)) => {
                let file = File::options()
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .mode(0o600)
                    .open(path)?;
                unopened.insert(Writer::new(file, self.capacity, 0))
            }
        };
        writer.append(&self.backlog[from..], self.hold)
    }
}

fn in_memory(offset: u64) -> io::Result<Writer> {
    let file = memfd_create(c"forte-output", MemfdFlags::CLOEXEC)?;
    Ok(Writer::new(file.into(), MIN_SPOOL_BYTES, offset))
}
