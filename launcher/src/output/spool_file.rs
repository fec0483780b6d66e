//! One file of a spool: a header and then records, with one writer and any number of readers.
//!
//! The writer moves the header's `end` after it has written, so readers need no lock. Offsets here
//! count from the file's first record.
//!
//! Forte 0.1 wrote the same format as a ring of a fixed `capacity`, and moved `start` as it
//! overwrote old records. Those files are read as they are.

use std::{fs::File, io, os::unix::fs::FileExt};

use bytes::{Buf, BufMut, Bytes};
use rustix::buffer::spare_capacity;

use super::record::{PAGE_BYTES, whole_records};

/// Where the records start in the file.
pub(crate) const RECORDS_AT: u64 = 64;

const MAGIC: [u8; 8] = *b"forteou1";
const HEADER_BYTES: usize = 37;

/// What a file holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    capacity: u64,
    /// The offset of the first record.
    pub start: u64,
    /// The offset after the last record.
    pub end: u64,
    /// The whole spool ends here. One that is never marked so was cut short.
    pub complete: bool,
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

    pub fn load(file: &File) -> io::Result<Self> {
        // Linux lets a read see half of a write, so a bad checksum is worth another look.
        for _ in 0..100 {
            let mut bytes = [0; HEADER_BYTES];
            file.read_exact_at(&mut bytes, 0)?;
            let (checked, mut checksum) = bytes.split_at(HEADER_BYTES - size_of::<u32>());
            if let Some(mut fields) = checked.strip_prefix(&MAGIC)
                && crc32fast::hash(checked) == checksum.get_u32_le()
            {
                let [capacity, start, end] = [(); 3].map(|()| fields.get_u64_le());
                let complete = fields.get_u8() != 0;
                return Ok(Self { capacity: capacity.max(1), start, end, complete });
            }
            std::thread::yield_now();
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    /// How long the file is, unless it has been cut.
    pub fn file_bytes(self) -> u64 {
        RECORDS_AT.saturating_add(self.end.min(self.capacity))
    }

    /// Reads a page of whole records at `offset`, which must be from `start` to before `end`.
    pub fn read(self, file: &File, offset: u64) -> io::Result<Bytes> {
        let length = self.end.saturating_sub(offset).min(PAGE_BYTES as u64) as usize;
        let in_ring = offset % self.capacity;
        let before_turn = (self.capacity - in_ring).min(length as u64) as usize;
        let position = RECORDS_AT.saturating_add(in_ring);

        // The first read nearly always gets everything, and needs no zeroed buffer.
        let mut records = Vec::with_capacity(before_turn.max(1));
        let got = rustix::io::pread(file, spare_capacity(&mut records), position)?.min(before_turn);
        records.resize(length, 0);
        file.read_exact_at(&mut records[got..before_turn], position + got as u64)?;
        file.read_exact_at(&mut records[before_turn..], RECORDS_AT)?;

        records.truncate(whole_records(&records));
        if records.is_empty() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(records.into())
    }
}

/// The writing end of a file.
#[derive(Debug)]
pub(crate) struct Writer {
    file: File,
    header: Header,
}

impl Writer {
    /// Starts in an empty file.
    pub fn new(file: File) -> Self {
        Self { file, header: Header { capacity: u64::MAX, start: 0, end: 0, complete: false } }
    }

    /// The offset of the next record.
    pub fn end(&self) -> u64 {
        self.header.end
    }

    /// Writes whole records. After an error, readers see none of them.
    pub fn append(&mut self, records: &[u8]) -> io::Result<()> {
        self.file.write_all_at(records, RECORDS_AT + self.header.end)?;
        self.publish(Header { end: self.header.end + records.len() as u64, ..self.header })
    }

    /// Says that nothing more will be written to the spool.
    pub fn complete(&mut self) -> io::Result<()> {
        self.publish(Header { complete: true, ..self.header })
    }

    fn publish(&mut self, header: Header) -> io::Result<()> {
        header.store(&self.file)?;
        self.header = header;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::output::record::{decode, sample};

    fn writer() -> Writer {
        Writer::new(tempfile::tempfile().unwrap())
    }

    #[test]
    fn a_ring_that_has_turned_is_read_across_the_turn() {
        let (file, record) = (tempfile::tempfile().unwrap(), sample(7, 43));
        let (before_turn, after_turn) = record.split_at(20);
        file.write_all_at(before_turn, RECORDS_AT + 80).unwrap();
        file.write_all_at(after_turn, RECORDS_AT).unwrap();
        Header { capacity: 100, start: 280, end: 340, complete: true }.store(&file).unwrap();
        assert_eq!(Header::load(&file).unwrap().read(&file, 280).unwrap(), record);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 16,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn pages_give_back_what_was_written(
            lengths in prop::collection::vec(0..130_000usize, 1..40),
        ) {
            let (mut writer, mut written, mut seen) = (writer(), Vec::new(), Vec::new());
            for (number, length) in lengths.into_iter().enumerate() {
                writer.append(&sample(number, length)).unwrap();
                written.extend(sample(number, length));
            }
            let header = Header::load(&writer.file).unwrap();
            while (seen.len() as u64) < header.end {
                seen.extend(header.read(&writer.file, seen.len() as u64).unwrap());
            }
            prop_assert!(seen == written);
        }

        #[test]
        fn no_offset_panics_a_reader(offset in 0..4000u64) {
            let mut writer = writer();
            writer.append(&[sample(1, 1000), sample(0, 2000)].concat()).unwrap();
            if let Ok(records) = writer.header.read(&writer.file, offset) {
                decode(records, &mut Vec::new());
            }
        }
    }
}
