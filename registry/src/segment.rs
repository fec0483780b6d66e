//! Numbered records in checksummed files: the storage under the Raft log and the event history.
//!
//! Records are numbered without gaps. They are readable once appended and durable once synced.
//! Opening drops a torn tail, which was never synced, and refuses any other damage.
//!
//! Everything here blocks. A failed [`Segments::append`] changes nothing and may be retried; after
//! a failed [`Segments::sync`] the kernel may have dropped the data, so the owner must stop.

pub mod disk;
mod error;
mod file;
mod format;
#[cfg(test)]
mod tests;

use std::{
    fs, io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::RwLock;

pub use self::error::Error;
use self::{
    disk::At,
    file::SegmentFile,
    format::{HEADER_BYTES, Mark},
};

/// How [`Segments`] lays out its files.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// A file that has reached this size takes no further appends.
    pub file_bytes: u32,
    /// How far to fill with zeros ahead of the records; 0 for not at all. Overwriting zeros makes
    /// a sync cheaper, and leaves room to write on when the disk is full.
    pub zero_fill_bytes: u32,
}

/// The one writer of a directory of segment files.
#[derive(Debug)]
pub struct Segments {
    dir: PathBuf,
    options: Options,
    reader: Reader,
    /// The last file, and in it the ends of the synced records, all records, and the zeros.
    file: Arc<SegmentFile>,
    synced: u32,
    end: u32,
    filled: u32,
}

/// Reads records while they are being appended, without waiting for writes or syncs.
#[derive(Clone, Debug)]
pub struct Reader(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// Oldest first, and never empty.
    index: RwLock<Vec<Indexed>>,
    /// Held shared across a read, so that truncation does not pull records from under it.
    truncation: RwLock<()>,
}

#[derive(Debug)]
struct Indexed {
    file: Arc<SegmentFile>,
    /// Where each record starts, and then where the last one ends.
    offsets: Vec<u32>,
}

impl Indexed {
    fn empty(file: SegmentFile) -> Self {
        Self { file: Arc::new(file), offsets: vec![format::FILE_HEADER_BYTES] }
    }

    fn next(&self) -> u64 {
        self.file.first + self.offsets.len() as u64 - 1
    }

    fn end(&self) -> u32 {
        self.offsets[self.offsets.len() - 1]
    }
}

impl Segments {
    /// Opens `dir`, checking every record, or creates it with records numbered from 0.
    pub fn open(dir: &Path, options: Options) -> Result<Self, Error> {
        disk::create_dir(dir)?;
        let paths = file::list(dir)?;
        let mut index: Vec<Indexed> = Vec::new();
        for (position, path) in paths.iter().enumerate() {
            let (file, offsets) = SegmentFile::recover(path, position + 1 == paths.len())?;
            if let Some(before) = index.last()
                && before.next() != file.first
            {
                return Err(before.file.damaged(before.end(), "records are missing after this"));
            }
            index.push(Indexed { file: Arc::new(file), offsets });
        }
        if index.is_empty() {
            index.push(Indexed::empty(SegmentFile::stage(dir, 0, 0)?.publish()?));
        }
        let file = index[index.len() - 1].file.clone();
        let shared = Shared { index: RwLock::new(index), truncation: RwLock::new(()) };
        let reader = Reader(Arc::new(shared));
        let mut segments =
            Self { dir: dir.to_owned(), options, reader, file, synced: 0, end: 0, filled: 0 };
        segments.resume()?;
        Ok(segments)
    }

    /// A handle for reading from other threads.
    pub fn reader(&self) -> Reader {
        self.reader.clone()
    }

    /// The number of the oldest record.
    pub fn first(&self) -> u64 {
        self.reader.first()
    }

    /// The number that the next record gets.
    pub fn next(&self) -> u64 {
        self.reader.next()
    }

    /// Appends all of `records` with one write, or none of them.
    pub fn append(
        &mut self,
        records: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<(), Error> {
        // On a full disk, the zeros that are already there may still hold these records.
        self.reserve().or_else(|error| if error.is_disk_full() { Ok(()) } else { Err(error) })?;
        let (mut bytes, mut ends, mut end) = (Vec::new(), Vec::new(), self.end);
        for record in records {
            end = format::put_record(&mut bytes, self.file.salt, end, self.synced, record.as_ref())
                .ok_or_else(|| io::Error::from(io::ErrorKind::FileTooLarge))
                .at(&self.file.path)?;
            ends.push(end);
        }
        if let Err(error) = self.file.write(self.end, &bytes) {
            self.file.cut(self.end)?;
            self.resume()?;
            return Err(error);
        }
        self.end = end;
        self.filled = self.filled.max(end + HEADER_BYTES);
        if let Some(last) = self.reader.0.index.write().last_mut() {
            last.offsets.extend(ends);
        }
        Ok(())
    }

    /// Makes every appended record durable.
    pub fn sync(&mut self) -> Result<(), Error> {
        if self.synced < self.end {
            self.file.sync()?;
            self.synced = self.end;
            // The mark only sharpens a later diagnosis, so it may be lost to a full disk.
            self.file.mark(self.end, Mark::Synced).ok();
        }
        Ok(())
    }

    /// Prepares room for later appends: a new file, or more zeros. Appending does this too, but a
    /// caller that does it when idle keeps it out of its latency, and learns early of a full disk.
    pub fn reserve(&mut self) -> Result<(), Error> {
        let Options { file_bytes, zero_fill_bytes } = self.options;
        if self.end >= file_bytes.max(format::FILE_HEADER_BYTES + 1) {
            return self.start_next_file();
        }
        if self.filled - self.end < zero_fill_bytes / 2 {
            let target = self.end.saturating_add(zero_fill_bytes);
            self.file.zero(self.filled..target)?;
            self.filled = target;
        }
        Ok(())
    }

    /// Durably removes record `from` and all later ones.
    pub fn truncate(&mut self, from: u64) -> Result<(), Error> {
        if from >= self.next() {
            return Ok(());
        }
        if from < self.first() {
            return self.reset(from);
        }
        let shared = self.reader.0.clone();
        let _no_readers = shared.truncation.write();
        let mut index = shared.index.write();
        // From the back, so that a crash leaves no gap.
        while let [.., before, last] = index.as_slice()
            && last.file.first > from
        {
            before.file.cut(before.end())?;
            last.file.remove()?;
            index.pop();
        }
        if let Some(last) = index.last_mut() {
            last.offsets.truncate((from - last.file.first) as usize + 1);
            last.file.cut(last.end())?;
        }
        drop(index);
        self.resume()
    }

    /// Removes the files that hold only records older than `before`, except the last file.
    pub fn purge(&mut self, before: u64) -> Result<(), Error> {
        loop {
            let oldest = match self.reader.0.index.read().as_slice() {
                [oldest, _, ..] if oldest.next() <= before => oldest.file.clone(),
                _ => return Ok(()),
            };
            oldest.remove()?;
            self.reader.0.index.write().remove(0);
        }
    }

    /// Removes every record, and numbers the next one `next`. A crash midway leaves the newest of
    /// the old records, or none, numbered from 0.
    pub fn reset(&mut self, next: u64) -> Result<(), Error> {
        self.purge(u64::MAX)?;
        let staged = SegmentFile::stage(&self.dir, next, 0)?;
        self.file.remove()?;
        *self.reader.0.index.write() = vec![Indexed::empty(staged.publish()?)];
        self.resume()
    }

    fn start_next_file(&mut self) -> Result<(), Error> {
        self.sync()?;
        let file = SegmentFile::stage(&self.dir, self.next(), self.options.zero_fill_bytes)?;
        self.reader.0.index.write().push(Indexed::empty(file.publish()?));
        let (finished, end) = (self.file.clone(), self.end);
        self.resume()?;
        finished.mark(end, Mark::Continued).ok();
        finished.cut(end + HEADER_BYTES)
    }

    /// Takes up writing at the end of the last file, whose records it makes durable.
    fn resume(&mut self) -> Result<(), Error> {
        if let Some(last) = self.reader.0.index.read().last() {
            (self.file, self.end) = (last.file.clone(), last.end());
        }
        let length = fs::metadata(&self.file.path).at(&self.file.path)?.len();
        self.filled = u32::try_from(length).unwrap_or(u32::MAX).max(self.end + HEADER_BYTES);
        self.synced = 0;
        self.sync()
    }
}

impl Reader {
    /// The number of the oldest record.
    pub fn first(&self) -> u64 {
        self.0.index.read().first().map_or(0, |oldest| oldest.file.first)
    }

    /// The number that the next record gets.
    pub fn next(&self) -> u64 {
        self.0.index.read().last().map_or(0, Indexed::next)
    }

    /// Reads a leading part of `numbers` with one system call: at least one record if there is
    /// any, then as many as lie in the same file and fit in `max_bytes`.
    pub fn read(&self, numbers: Range<u64>, max_bytes: usize) -> Result<Vec<Bytes>, Error> {
        let _no_truncation = self.0.truncation.read();
        let index = self.0.index.read();
        let Some(indexed) = index.get(index.partition_point(|file| file.next() <= numbers.start))
        else {
            return Ok(Vec::new());
        };
        let first = indexed.file.first;
        let skipped = numbers.start.checked_sub(first).ok_or(Error::Purged { first })?;
        let offsets = &indexed.offsets[skipped as usize..];
        let fitting = offsets[1..].partition_point(|end| (end - offsets[0]) as usize <= max_bytes);
        let count = numbers.end.saturating_sub(numbers.start).min(fitting.max(1) as u64);
        let (file, span) = (indexed.file.clone(), offsets[0]..offsets[count as usize]);
        drop(index);
        file.read(span)
    }
}
