//! The spool: a ring of records in one file, with one writer and any number of readers.
//!
//! Offsets count every byte ever written, so they stay valid as the ring turns. The header says
//! which offsets the file still holds. The writer moves `start` before it overwrites anything and
//! `end` after it has written, so a reader that finds its offset still held after reading has
//! read good data, with no lock. The file may be on disk or in memory.

use std::{collections::VecDeque, fs::File, io, os::unix::fs::FileExt};

use bytes::{Buf, BufMut, Bytes};
use rustix::buffer::spare_capacity;
use serde::{Deserialize, Serialize};

use super::record::whole_records;

/// The smallest ring.
pub const MIN_SPOOL_BYTES: u64 = 4 << 20;

/// The most that one append writes and one read returns. Every record is smaller.
const PAGE_BYTES: usize = 512 << 10;

/// How finely the writer remembers record boundaries, which is where `start` may move to.
const MARK_BYTES: u64 = 64 << 10;

/// How far a reader can always get past the offset that it holds.
pub const HOLD_WINDOW_BYTES: u64 = MIN_SPOOL_BYTES - MARK_BYTES - 2 * PAGE_BYTES as u64;

const MAGIC: [u8; 8] = *b"forteou1";
const HEADER_BYTES: usize = 37;
const RING_AT: u64 = 64;

/// Whole records from a spool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// Where the records start: later than asked for, if the ring has moved on.
    pub offset: u64,
    /// The records.
    pub records: Bytes,
    /// How much has been written after them.
    pub remaining: u64,
    /// They reach the end, and nothing more will be written.
    pub last: bool,
}

#[derive(Clone, Copy, Debug)]
struct Header {
    capacity: u64,
    start: u64,
    end: u64,
    complete: bool,
}

impl Header {
    fn store(self, file: &File) -> io::Result<()> {
        let mut bytes = Vec::with_capacity(HEADER_BYTES);
        bytes.put_slice(&MAGIC);
        for field in [self.capacity, self.start, self.end] {
            bytes.put_u64_le(field);
        }
        bytes.put_u8(self.complete.into());
        bytes.put_u32_le(crc32fast::hash(&bytes));
        file.write_all_at(&bytes, 0)
    }

    fn load(file: &File) -> io::Result<Self> {
        // Linux lets a read see half of a write, so a bad checksum is worth another look.
        for _ in 0..100 {
            let mut bytes = [0; HEADER_BYTES];
            file.read_exact_at(&mut bytes, 0)?;
            let (checked, mut checksum) = bytes.split_at(HEADER_BYTES - size_of::<u32>());
            if let Some(mut fields) = checked.strip_prefix(&MAGIC)
                && crc32fast::hash(checked) == checksum.get_u32_le()
            {
                let [capacity, start, end] = [(); 3].map(|()| fields.get_u64_le());
                return Ok(Self { capacity, start, end, complete: fields.get_u8() != 0 });
            }
            std::thread::yield_now();
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    /// Where `offset` is in the file, and how many of `length` bytes fit before the ring turns.
    fn locate(self, offset: u64, length: usize) -> (u64, usize) {
        let at = offset % self.capacity;
        (RING_AT + at, length.min((self.capacity - at) as usize))
    }
}

/// The writing end of a spool.
#[derive(Debug)]
pub(crate) struct Writer {
    file: File,
    header: Header,
    marks: VecDeque<u64>,
}

impl Writer {
    /// Starts a ring of `capacity` bytes in an empty file, at `offset`.
    pub fn new(file: File, capacity: u64, offset: u64) -> Self {
        let capacity = capacity.max(MIN_SPOOL_BYTES);
        let header = Header { capacity, start: offset, end: offset, complete: false };
        Self { file, header, marks: VecDeque::from([offset]) }
    }

    /// The file under the ring.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The offset of the next record.
    pub fn end(&self) -> u64 {
        self.header.end
    }

    /// Writes records from the front of `records`, and says how many bytes they took. It takes
    /// none rather than overwrite anything from `hold` on.
    pub fn append(&mut self, records: &[u8], hold: Option<u64>) -> io::Result<usize> {
        let Header { capacity, end, .. } = self.header;
        // `start` moves to a mark, which may be this much further than it needs to.
        let overshoot = MARK_BYTES + PAGE_BYTES as u64;
        let room = hold
            .map_or(u64::MAX, |hold| hold.saturating_add(capacity - overshoot).saturating_sub(end));
        let length = whole_records(&records[..records.len().min(PAGE_BYTES).min(room as usize)]);
        if length == 0 {
            return Ok(0);
        }

        if self.marks.back().is_none_or(|mark| end - mark >= MARK_BYTES) {
            self.marks.push_back(end);
        }
        let needed = (end + length as u64).saturating_sub(capacity);
        if self.header.start < needed {
            self.marks.drain(..self.marks.partition_point(|&mark| mark < needed));
            self.publish(Header { start: *self.marks.front().unwrap_or(&end), ..self.header })?;
        }
        let (at, fitting) = self.header.locate(end, length);
        self.file.write_all_at(&records[..fitting], at)?;
        self.file.write_all_at(&records[fitting..length], RING_AT)?;
        self.publish(Header { end: end + length as u64, ..self.header })?;
        Ok(length)
    }

    /// Says that nothing more will be written. A spool that is never completed was cut short.
    pub fn complete(&mut self) -> io::Result<()> {
        self.publish(Header { complete: true, ..self.header })
    }

    fn publish(&mut self, header: Header) -> io::Result<()> {
        header.store(&self.file)?;
        self.header = header;
        Ok(())
    }
}

/// Reads the records at `offset`, or the oldest that are left if those are gone.
pub(crate) fn read(file: &File, offset: u64) -> io::Result<Page> {
    let mut header = Header::load(file)?;
    loop {
        let offset = offset.max(header.start);
        let available = header.end.checked_sub(offset).ok_or(io::ErrorKind::InvalidInput)?;
        let length = PAGE_BYTES.min(available as usize);
        let (at, fitting) = header.locate(offset, length);
        // The first read nearly always gets everything, and needs no zeroed buffer.
        let mut records = Vec::with_capacity(fitting.max(1));
        let got = rustix::io::pread(file, spare_capacity(&mut records), at)?.min(fitting);
        records.resize(length, 0);
        file.read_exact_at(&mut records[got..fitting], at + got as u64)?;
        file.read_exact_at(&mut records[fitting..], RING_AT)?;

        let seen = std::mem::replace(&mut header, Header::load(file)?);
        if header.start <= offset {
            records.truncate(whole_records(&records));
            if records.is_empty() && available > 0 {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let remaining = available - records.len() as u64;
            let last = remaining == 0 && seen.complete;
            return Ok(Page { offset, records: records.into(), remaining, last });
        }
    }
}

/// The offset of the last record that starts at least `bytes` before the end, or of the oldest.
pub(crate) fn tail(file: &File, bytes: u64) -> io::Result<u64> {
    let header = Header::load(file)?;
    let (mut offset, goal) = (header.start, header.end.saturating_sub(bytes));
    // Records can be told apart only from the front.
    while offset < goal {
        let Page { offset: at, records, .. } = read(file, offset)?;
        let skipped =
            whole_records(&records[..records.len().min(goal.saturating_sub(at) as usize)]);
        offset = at + skipped as u64;
        if skipped < records.len() {
            break;
        }
    }
    Ok(offset)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use forte_statemachine::Rank;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::output::{
        Stream,
        record::{Kind, decode, head},
    };

    fn record(number: usize, length: usize) -> Vec<u8> {
        let kind = Kind { stream: Stream::Stdout, continues: false };
        let head = head(kind, Rank(number as u32), SystemTime::UNIX_EPOCH, length);
        [&head[..], &vec![number as u8; length]].concat()
    }

    fn writer() -> Writer {
        Writer::new(tempfile::tempfile().unwrap(), MIN_SPOOL_BYTES, 0)
    }

    #[test]
    fn a_full_ring_keeps_its_newest_records_and_its_size() {
        let mut writer = writer();
        for number in 0..200 {
            writer.append(&record(number, 50_000), None).unwrap();
        }
        assert!(writer.file().metadata().unwrap().len() <= RING_AT + MIN_SPOOL_BYTES);
        let page = read(writer.file(), 0).unwrap();
        assert!(writer.end() - page.offset > HOLD_WINDOW_BYTES);
        let oldest = record(page.offset as usize / record(0, 50_000).len(), 50_000);
        assert!(page.offset > 0 && page.records.starts_with(&oldest));
    }

    #[test]
    fn only_a_completed_spool_has_a_last_page() {
        let mut writer = writer();
        writer.append(&record(0, 10), None).unwrap();
        let page = read(writer.file(), 0).unwrap();
        assert!(page.remaining == 0 && !page.last);
        writer.complete().unwrap();
        assert!(read(writer.file(), 0).unwrap().last);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 16,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_reader_that_holds_loses_nothing(
            lengths in prop::collection::vec(0..130_000usize, 100..200),
        ) {
            let written = lengths.iter().enumerate().map(|(n, &length)| record(n, length));
            let written = written.collect::<Vec<_>>().concat();
            let (mut writer, mut seen) = (writer(), Vec::new());
            while seen.len() < written.len() {
                let hold = seen.len() as u64;
                while writer.append(&written[writer.end() as usize..], Some(hold)).unwrap() > 0 {}
                prop_assert!(writer.end() >= (hold + HOLD_WINDOW_BYTES).min(written.len() as u64));
                let page = read(writer.file(), hold).unwrap();
                prop_assert_eq!(page.offset, hold);
                seen.extend_from_slice(&page.records);
            }
            prop_assert!(seen == written);
        }

        #[test]
        fn no_offset_panics_a_reader(offset in 0..4000u64) {
            let mut writer = writer();
            writer.append(&[record(1, 1000), record(0, 2000)].concat(), None).unwrap();
            if let Ok(page) = read(writer.file(), offset) {
                prop_assert_eq!(page.offset, offset);
                decode(page.records, &mut Vec::new());
            }
        }
    }
}
