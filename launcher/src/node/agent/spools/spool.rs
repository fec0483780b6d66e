//! One run's output on this node: files on disk, pages in memory, and perhaps holes between them.
//!
//! Offsets count every byte that the run has written, wherever it is and whether or not it is kept.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use bytes::{Bytes, BytesMut};

use crate::{
    node::wire::SpoolPath,
    output::{
        Gap, MEMORY_BYTES, Page,
        record::{PAGE_BYTES, whole_records},
        spool_file::Header,
    },
};

#[derive(Debug, Default)]
pub(super) struct Spool {
    /// A shepherd may still write to it.
    pub live: bool,
    /// Its shepherd finished it, and `end` is its size.
    pub complete: bool,
    /// How far its shepherd has said that it reaches.
    end: u64,
    files: VecDeque<StoredFile>,
    /// The disk space that those files take.
    disk_bytes: u64,
    /// Each page with its offset.
    pages: VecDeque<(u64, Bytes)>,
    memory_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
struct StoredFile {
    /// The offset in the spool at which it starts.
    start: u64,
    disk_bytes: u64,
}

impl Spool {
    pub fn live() -> Self {
        Self { live: true, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.end == 0 && self.files.is_empty()
    }

    pub fn disk_bytes(&self) -> u64 {
        self.disk_bytes
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    pub fn grow_to(&mut self, end: u64) {
        self.end = self.end.max(end);
    }

    /// Adds the file that starts at `start`, unless that is known.
    pub fn add_file(&mut self, path: &SpoolPath, start: u64) {
        if self.files.back().is_none_or(|newest| newest.start < start) {
            self.measure(path);
            self.files.push_back(StoredFile { start, disk_bytes: 0 });
        }
    }

    /// Adds the files that are on disk, for a spool whose shepherd cannot tell of them.
    pub fn find_files(&mut self, path: &SpoolPath) {
        let later = fs::read_dir(path.later_files()).into_iter().flatten().flatten();
        let later = later.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut starts: Vec<u64> = later.chain(path.file(0).exists().then_some(0)).collect();
        starts.sort_unstable();
        starts.into_iter().for_each(|start| self.add_file(path, start));
        self.measure(path);
    }

    /// Updates the size of the newest file, which is the only one that grows.
    pub fn measure(&mut self, path: &SpoolPath) {
        if let Some(newest) = self.files.back_mut() {
            let size = |stat: fs::Metadata| stat.len().max(stat.blocks() * 512);
            let disk_bytes = path.file(newest.start).metadata().map_or(0, size);
            self.disk_bytes = self.disk_bytes - newest.disk_bytes + disk_bytes;
            newest.disk_bytes = disk_bytes;
        }
    }

    /// Keeps a page in memory, and drops old ones that no reader needs from `held` on.
    pub fn add_page(&mut self, offset: u64, records: Bytes, held: Option<u64>) {
        self.grow_to(offset + records.len() as u64);
        self.memory_bytes += records.len() as u64;
        self.pages.push_back((offset, records));
        while self.memory_bytes > MEMORY_BYTES
            && let Some((start, oldest)) = self.pages.front()
            && held.is_none_or(|held| start + oldest.len() as u64 <= held)
        {
            self.memory_bytes -= oldest.len() as u64;
            self.pages.pop_front();
        }
    }

    pub fn drop_pages(&mut self) {
        self.pages = VecDeque::new();
        self.memory_bytes = 0;
    }

    /// Forgets the oldest file, if it ends before `offset`, and returns it with its size.
    pub fn take_file_before(&mut self, path: &SpoolPath, offset: u64) -> Option<(PathBuf, u64)> {
        self.files.get(1).filter(|next| next.start <= offset)?;
        let oldest = self.files.pop_front()?;
        self.disk_bytes -= oldest.disk_bytes;
        Some((path.file(oldest.start), oldest.disk_bytes))
    }

    /// Reads the records at `offset`, or the next that are kept if those are gone.
    pub fn read(&self, path: Option<&SpoolPath>, offset: u64) -> Result<Page, Gap> {
        let (end, complete) = self.extent(path);
        let page = |offset: u64, records: Bytes| {
            let remaining = end.saturating_sub(offset + records.len() as u64);
            Page { offset, records, remaining, last: complete && remaining == 0 }
        };
        let mut offset = offset;
        loop {
            if let Some(records) = self.read_memory(offset) {
                return Ok(page(offset, records));
            }
            if let Some((start, records)) = self.read_disk(path, offset)? {
                return Ok(page(start, records));
            }
            match self.next_kept(offset) {
                Some(next) => offset = next,
                None if offset > end && !self.live => return Err(Gap::Unreadable),
                None if offset < end || complete || self.live => {
                    return Ok(page(offset.max(end), Bytes::new()));
                }
                None => return Err(Gap::CutShort),
            }
        }
    }

    /// An empty page at the end, if all before it is kept. `bytes` is the size that the log has.
    pub fn check(&self, path: Option<&SpoolPath>, bytes: Option<u64>) -> Result<Page, Gap> {
        let mut kept = self.memory_bytes;
        for (file, path) in self.files.iter().zip(path.into_iter().cycle()) {
            let file = File::open(path.file(file.start)).map_err(gap_of)?;
            let header = Header::load(&file).map_err(gap_of)?;
            if file.metadata().map_err(gap_of)?.len() < header.file_bytes() {
                return Err(Gap::Unreadable);
            }
            kept = kept.saturating_add(header.end.saturating_sub(header.start));
        }
        let (end, _) = self.extent(path);
        if kept < end {
            return Err(Gap::Overwritten { bytes: end - kept });
        }
        if bytes.is_some_and(|bytes| end >= bytes) {
            return Ok(Page { offset: end, last: true, ..Page::default() });
        }
        self.read(path, end)
    }

    /// The offset of the last record that starts at least `bytes` before the end, or of the oldest.
    pub fn tail(&self, path: Option<&SpoolPath>, bytes: u64) -> u64 {
        let goal = self.extent(path).0.saturating_sub(bytes);
        // Records can be told apart only from the start of a file or a page.
        let starts = self.files.iter().map(|file| file.start);
        let starts = starts.chain(self.pages.iter().map(|(start, _)| *start));
        let mut offset = starts.filter(|start| *start <= goal).max().unwrap_or(0);
        while offset < goal
            && let Ok(page) = self.read(path, offset)
        {
            let before_goal = goal.saturating_sub(page.offset).min(page.records.len() as u64);
            let skipped = whole_records(&page.records[..before_goal as usize]);
            offset = page.offset + skipped as u64;
            if skipped == 0 || skipped < page.records.len() {
                break;
            }
        }
        offset
    }

    /// Where the spool ends, and whether that is for good.
    fn extent(&self, path: Option<&SpoolPath>) -> (u64, bool) {
        // A live spool's newest file may be ahead of what its shepherd has said, and an earlier
        // agent's spool has only its files to go by.
        let on_disk = self.files.back().zip(path).filter(|_| !self.complete);
        let on_disk = on_disk.and_then(|(newest, path)| {
            let header = Header::load(&File::open(path.file(newest.start)).ok()?).ok()?;
            Some((newest.start.saturating_add(header.end), header.complete))
        });
        on_disk.filter(|(end, _)| *end >= self.end).unwrap_or((self.end, self.complete))
    }

    fn read_memory(&self, offset: u64) -> Option<Bytes> {
        let index = self.pages.partition_point(|(start, _)| *start <= offset).checked_sub(1)?;
        let (start, first) = &self.pages[index];
        let skipped = usize::try_from(offset - start).ok().filter(|at| *at < first.len())?;
        let first = first.slice(skipped..);

        // Small pages are joined, since each costs its reader a round trip.
        let mut length = first.len();
        let joining = self.pages.range(index + 1..).take_while(|(start, next)| {
            let joins = *start == offset + length as u64 && length + next.len() <= PAGE_BYTES;
            length += if joins { next.len() } else { 0 };
            joins
        });
        let later = joining.count();
        if later == 0 || first.len() >= PAGE_BYTES / 4 {
            return Some(first);
        }
        let mut joined = BytesMut::with_capacity(length);
        joined.extend_from_slice(&first);
        for (_, next) in self.pages.range(index + 1..=index + later) {
            joined.extend_from_slice(next);
        }
        Some(joined.freeze())
    }

    /// The first records from `offset` on in the file that `offset` falls in, with their offset.
    fn read_disk(
        &self,
        path: Option<&SpoolPath>,
        offset: u64,
    ) -> Result<Option<(u64, Bytes)>, Gap> {
        let index = self.files.partition_point(|file| file.start <= offset).checked_sub(1);
        let Some((path, index)) = path.zip(index) else { return Ok(None) };
        let start = self.files[index].start;
        let read = || -> io::Result<_> {
            let file = File::open(path.file(start))?;
            let header = Header::load(&file)?;
            let within = (offset - start).max(header.start);
            let records = (within < header.end).then(|| header.read(&file, within)).transpose()?;
            Ok(records.map(|records| (start.saturating_add(within), records)))
        };
        read().map_err(gap_of)
    }

    /// The start of the first file or page after `offset`.
    fn next_kept(&self, offset: u64) -> Option<u64> {
        let file = self.files.get(self.files.partition_point(|file| file.start <= offset));
        let page = self.pages.get(self.pages.partition_point(|(start, _)| *start <= offset));
        file.map(|file| file.start).into_iter().chain(page.map(|(start, _)| *start)).min()
    }
}

fn gap_of(error: io::Error) -> Gap {
    if error.kind() == io::ErrorKind::NotFound { Gap::Expired } else { Gap::Unreadable }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::output::{record::sample, spool_file::Writer};

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Place {
        Disk,
        Memory,
        Dropped,
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_reader_gets_what_is_kept_and_skips_exactly_what_is_not(
            parts in prop::collection::vec(
                (prop::sample::select(&[Place::Disk, Place::Memory, Place::Dropped][..]), 0..99_000usize),
                1..20,
            ),
            tail_bytes in 0..500_000u64,
        ) {
            let directory = tempfile::tempdir().unwrap();
            let path = SpoolPath(directory.path().join("1.0"));
            fs::create_dir(path.later_files()).unwrap();
            let (mut spool, mut end) = (Spool::live(), 0);
            let (mut kept, mut starts) = (Vec::<u8>::new(), Vec::new());
            for (number, (place, length)) in parts.into_iter().enumerate() {
                let record = sample(number, length);
                match place {
                    Place::Disk => {
                        Writer::new(File::create(path.file(end)).unwrap()).append(&record).unwrap();
                        spool.add_file(&path, end);
                    }
                    Place::Memory => spool.add_page(end, record.clone().into(), Some(0)),
                    Place::Dropped => {}
                }
                kept.extend(record.iter().filter(|_| place != Place::Dropped));
                starts.push(end);
                end += record.len() as u64;
            }
            spool.grow_to(end);
            (spool.live, spool.complete) = (false, true);

            let (mut seen, mut offset, mut last) = (Vec::<u8>::new(), 0, false);
            while !last {
                let page = spool.read(Some(&path), offset).unwrap();
                (offset, last) = (page.offset + page.records.len() as u64, page.last);
                seen.extend(page.records);
            }
            prop_assert!(seen == kept && offset == end);
            let dropped = Gap::Overwritten { bytes: end - kept.len() as u64 };
            let expected = (kept.len() as u64 != end).then_some(dropped);
            prop_assert_eq!(spool.check(Some(&path), Some(end)).err(), expected);
            let tail = spool.tail(Some(&path), tail_bytes);
            prop_assert!(tail == end || starts.contains(&tail));
        }
    }

    #[test]
    fn a_spool_that_no_shepherd_finished_was_cut_short() {
        let mut spool = Spool::live();
        spool.add_page(0, sample(0, 3).into(), None);
        assert_eq!(spool.read(None, 20), Ok(Page { offset: 20, ..Page::default() }));
        spool.live = false;
        assert_eq!(spool.read(None, 20), Err(Gap::CutShort));
    }
}
