//! Writes a run's spool to disk, as a series of files, within the node's bound for output.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::PathBuf,
};

use rustix::process::{Resource, getrlimit};

use crate::{
    node::{
        room::{Disk, OutputShare, Room, WORTHWHILE_BYTES},
        wire::SpoolPath,
    },
    output::{
        record::{PAGE_BYTES, whole_records},
        spool_file::{RECORDS_AT, Writer},
    },
};

/// The most that is written between two looks at the disk.
const UNCHECKED_BYTES: u64 = 4 << 20;

/// Why records cannot be stored now.
#[derive(Debug, thiserror::Error)]
pub(super) enum StoreError {
    #[error(
        "output has filled its {share} of the free space under {}; free some, or raise \
         --output-share",
        directory.display()
    )]
    AtBound { directory: PathBuf, share: OutputShare, missing: u64 },
    #[error("cannot write under {}: {cause}", directory.display())]
    Io { directory: PathBuf, cause: io::Error },
}

impl StoreError {
    /// How much deleting other output would have to free, if that can help.
    pub fn missing_bytes(&self) -> Option<u64> {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match self {
            Self::AtBound { missing, .. } => Some(*missing),
            Self::Io { cause, .. } => {
                matches!(cause.kind(), StorageFull | QuotaExceeded).then_some(UNCHECKED_BYTES)
            }
        }
    }
}

#[derive(Debug)]
pub(super) struct SpoolFiles {
    path: SpoolPath,
    pub room: Room,
    /// The newest file, and the offset in the spool at which it starts.
    newest: Option<(u64, Writer)>,
    /// How much may be written before the next look at the disk.
    allowance: u64,
    /// The first offsets of the files that the agent has not been told of.
    pub untold: Vec<u64>,
}

impl SpoolFiles {
    /// The first file is created with the first record, so a silent job costs none.
    pub fn new(path: SpoolPath, room: Room) -> Self {
        Self { path, room, newest: None, allowance: 0, untold: Vec::new() }
    }

    /// Stores whole records from the front of `records` at `offset`, and says how many bytes they
    /// took. `kept` is how much of the spool cannot be deleted.
    pub fn append(&mut self, offset: u64, records: &[u8], kept: u64) -> Result<usize, StoreError> {
        let page = &records[..records.len().min(PAGE_BYTES)];
        if self.allowance < page.len() as u64 {
            self.allowance = self.measure_allowance(page.len() as u64, kept)?;
        }
        let length = self.write(offset, page).map_err(|cause| self.io_error(cause))?;
        self.allowance -= length as u64;
        Ok(length)
    }

    /// Marks the spool as whole, if its files reach to `end`.
    pub fn complete(&mut self, end: u64) {
        if let Some(writer) = self.writer_at(end) {
            // The log has the spool's size too, and readers go by either.
            let _ = writer.complete();
        }
    }

    fn measure_allowance(&self, needed: u64, kept: u64) -> Result<u64, StoreError> {
        let directory = self.path.directory();
        // Someone may have cleared the disk by deleting the directory.
        let disk = Disk::of(directory)
            .or_else(|_| DirBuilder::new().mode(0o700).create(directory).and(Disk::of(directory)))
            .map_err(|cause| self.io_error(cause))?;
        let needed_free = self.room.keep_free_for(kept).saturating_add(needed);
        match disk.free.checked_sub(needed_free) {
            // Other shepherds take from the same room.
            Some(spare) => Ok(needed + (spare / 16).min(UNCHECKED_BYTES)),
            None => Err(StoreError::AtBound {
                directory: directory.into(),
                share: self.room.share,
                missing: (needed_free - disk.free).max(kept.min(WORTHWHILE_BYTES)),
            }),
        }
    }

    fn write(&mut self, offset: u64, page: &[u8]) -> io::Result<usize> {
        // `ulimit -f` limits each file, and so only makes more of them.
        let size_limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let file_bytes = self.room.file_bytes.min(size_limit.saturating_sub(RECORDS_AT));
        let length = whole_records(&page[..page.len().min(file_bytes as usize)]);
        if length == 0 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        match self.writer_at(offset).filter(|writer| writer.end() + length as u64 <= file_bytes) {
            Some(writer) => writer.append(&page[..length])?,
            None => self.start_file(offset, &page[..length])?,
        }
        Ok(length)
    }

    fn writer_at(&mut self, offset: u64) -> Option<&mut Writer> {
        let (start, writer) = self.newest.as_mut()?;
        (*start + writer.end() == offset).then_some(writer)
    }

    fn start_file(&mut self, offset: u64, records: &[u8]) -> io::Result<()> {
        if offset > 0 {
            DirBuilder::new().recursive(true).mode(0o700).create(self.path.later_files())?;
        }
        let path = self.path.file(offset);
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        let mut writer = Writer::new(file?);
        writer.append(records).inspect_err(|_| _ = fs::remove_file(&path))?;
        self.newest = Some((offset, writer));
        self.untold.push(offset);
        Ok(())
    }

    fn io_error(&self, cause: io::Error) -> StoreError {
        StoreError::Io { directory: self.path.directory().into(), cause }
    }
}
