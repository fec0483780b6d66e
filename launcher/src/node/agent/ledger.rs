//! An agent's state directory, and its record of the runs that it has started.
//!
//! ```text
//! ledger          a header, then one fixed-size slot for each shepherd: the run that it has
//! shepherds/SLOT  each shepherd's socket
//! output/RUN      spools
//! ```
//!
//! A job costs two small writes and no sync. The record needs to outlast only the agent, not the
//! machine: after a reboot no rank is left, and the agent has a new epoch.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Read},
    os::unix::{
        fs::{DirBuilderExt, FileExt, OpenOptionsExt},
        net::UnixStream,
    },
    path::{Path, PathBuf},
};

use bytes::{Buf, BufMut};
use forte_statemachine::{Attempt, JobId, RunId};
use uuid::Uuid;

use crate::{
    node::{
        Error, socket,
        wire::{Home, SpoolPath},
    },
    system,
};

const MAGIC: [u8; 8] = *b"forteag1";
const HEADER_BYTES: usize = 56;
const SLOT_BYTES: usize = 12;

#[derive(Debug)]
pub(super) struct Ledger {
    /// The directory and the locked ledger in it. A standalone agent has neither.
    disk: Option<(PathBuf, File)>,
    boot: Uuid,
    pub epoch: Uuid,
    pub term: u64,
    /// Up to this job, a spool that is not here may have been deleted. That matters for jobs
    /// whose output has no size in the log. A new directory can vouch for none.
    pub expired: JobId,
    pub slots: Vec<Option<RunId>>,
}

impl Ledger {
    pub fn in_memory() -> Self {
        let (boot, epoch) = (Uuid::nil(), Uuid::new_v4());
        Self { disk: None, boot, epoch, term: 0, expired: JobId(u64::MAX), slots: Vec::new() }
    }

    pub fn open(directory: &Path) -> Result<Self, Error> {
        let failed = |cause| Error::State { directory: directory.to_owned(), cause };
        let directory = std::path::absolute(directory).map_err(failed)?;
        for inner in [sockets(&directory), directory.join("output")] {
            DirBuilder::new().recursive(true).mode(0o700).create(inner).map_err(failed)?;
        }
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.open(directory.join("ledger")).map_err(failed)?;
        match file.try_lock() {
            Ok(()) => Self::load(directory, file).map_err(failed),
            Err(TryLockError::WouldBlock) => Err(Error::StateInUse(directory)),
            Err(TryLockError::Error(cause)) => Err(failed(system::lock_refused("flock", cause))),
        }
    }

    fn load(directory: PathBuf, mut file: File) -> io::Result<Self> {
        let boot = system::boot_id();
        let mut ledger = Self { boot: boot.unwrap_or_default(), ..Self::in_memory() };
        let mut stored = Vec::new();
        file.read_to_end(&mut stored)?;
        if let Some((header, slots)) = stored.split_at_checked(HEADER_BYTES)
            && let Some(mut header) = header.strip_prefix(&MAGIC)
        {
            ledger.expired = JobId(header.get_u64_le());
            // Where the boot has no id, only a live shepherd proves that it is the same one.
            if boot == Some(Uuid::from_u128(header.get_u128())) || has_live_shepherd(&directory) {
                ledger.epoch = Uuid::from_u128(header.get_u128());
                ledger.term = header.get_u64_le();
                let run = |mut slot: &[u8]| RunId {
                    job: JobId(slot.get_u64_le()),
                    attempt: Attempt(slot.get_u32_le()),
                };
                let runs = slots.chunks_exact(SLOT_BYTES).map(run);
                ledger.slots = runs.map(|run| (run.job != JobId(0)).then_some(run)).collect();
            }
        }
        file.set_len((HEADER_BYTES + ledger.slots.len() * SLOT_BYTES) as u64)?;
        ledger.disk = Some((directory, file));
        ledger.store_header()?;
        Ok(ledger)
    }

    /// Call this after changing the term or `expired`.
    pub fn store_header(&self) -> io::Result<()> {
        let mut header = MAGIC.to_vec();
        header.put_u64_le(self.expired.0);
        header.put_u128(self.boot.as_u128());
        header.put_u128(self.epoch.as_u128());
        header.put_u64_le(self.term);
        self.write(&header, 0)
    }

    pub fn record(&mut self, slot: usize, run: Option<RunId>) -> io::Result<()> {
        let mut bytes = Vec::with_capacity(SLOT_BYTES);
        bytes.put_u64_le(run.map_or(0, |run| run.job.0));
        bytes.put_u32_le(run.map_or(0, |run| run.attempt.0));
        self.write(&bytes, HEADER_BYTES + slot * SLOT_BYTES)?;
        self.slots.resize(self.slots.len().max(slot + 1), None);
        self.slots[slot] = run;
        Ok(())
    }

    fn write(&self, bytes: &[u8], at: usize) -> io::Result<()> {
        self.disk.as_ref().map_or(Ok(()), |(_, file)| file.write_all_at(bytes, at as u64))
    }

    pub fn spools(&self) -> Option<PathBuf> {
        self.disk.as_ref().map(|(directory, _)| directory.join("output"))
    }

    pub fn home(&self, slot: usize, run: RunId) -> Option<Home> {
        let socket = sockets(&self.disk.as_ref()?.0).join(slot.to_string());
        Some(Home { socket, spool: SpoolPath(self.spools()?.join(run.to_string())) })
    }
}

/// Where the shepherds of a state directory listen.
pub(super) fn sockets(directory: &Path) -> PathBuf {
    directory.join("shepherds")
}

fn has_live_shepherd(directory: &Path) -> bool {
    let mut sockets = fs::read_dir(sockets(directory)).into_iter().flatten().flatten();
    sockets.any(|entry| socket::at(&entry.path(), UnixStream::connect).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUN: RunId = RunId { job: JobId(7), attempt: Attempt(1) };

    #[test]
    fn a_restart_keeps_the_epoch_and_the_runs_and_a_reboot_neither() {
        let directory = tempfile::tempdir().unwrap();
        let mut first = Ledger::open(directory.path()).unwrap();
        first.record(2, Some(RUN)).unwrap();
        assert!(matches!(Ledger::open(directory.path()), Err(Error::StateInUse(_))));
        let epoch = first.epoch;
        first.disk.take().unwrap().1.unlock().unwrap();

        let mut second = Ledger::open(directory.path()).unwrap();
        assert_eq!((second.epoch, &second.slots[..]), (epoch, &[None, None, Some(RUN)][..]));
        second.boot = Uuid::nil();
        second.store_header().unwrap();
        second.disk.take().unwrap().1.unlock().unwrap();

        let third = Ledger::open(directory.path()).unwrap();
        assert!(third.epoch != epoch && third.slots.is_empty());
    }
}
