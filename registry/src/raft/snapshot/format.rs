//! The bytes of snapshots and backups: a magic number and version, then sections.
//!
//! A section is a run of chunks, each with its length and checksum, that ends with an empty one.
//! Nothing is handed to a reader before it is checked, and a file cut short is never taken as whole.

use std::{
    fs::File,
    io::{self, BufWriter, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use bytes::{Buf, Bytes};

use crate::{
    raft::stored,
    segment::{self, disk::At},
};

const MAGIC: &[u8; 8] = b"FORTESNP";
const VERSION: u32 = 1;
const CHUNK_BYTES: usize = 256 << 10;

pub fn write_preamble(to: &mut dyn Write) -> io::Result<()> {
    to.write_all(&[MAGIC, &VERSION.to_le_bytes()[..]].concat())
}

pub fn write_section(
    to: &mut dyn Write,
    contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffered = BufWriter::with_capacity(CHUNK_BYTES, Chunker(to));
    contents(&mut buffered)?;
    buffered.into_inner()?.chunk(&[])
}

struct Chunker<'a>(&'a mut dyn Write);

impl Chunker<'_> {
    fn chunk(&mut self, bytes: &[u8]) -> io::Result<()> {
        let length = (bytes.len() as u32).to_le_bytes();
        self.0.write_all([length, checksum(length, bytes)].as_flattened())?;
        self.0.write_all(bytes)
    }
}

impl Write for Chunker<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        bytes.chunks(CHUNK_BYTES).try_for_each(|chunk| self.chunk(chunk)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Covers the length too, so that zeros do not pass for the end of a section.
fn checksum(length: [u8; 4], bytes: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&length);
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

/// Reads a file's sections in order.
pub struct Sections<'a> {
    file: &'a File,
    path: PathBuf,
    offset: u64,
    chunk: Bytes,
    in_section: bool,
}

impl<'a> Sections<'a> {
    pub fn new(file: &'a File, path: &Path) -> Result<Self, segment::Error> {
        let path = path.to_owned();
        let mut sections = Self { file, path, offset: 0, chunk: Bytes::new(), in_section: false };
        let mut preamble = [[0; 4]; 3];
        sections.take_exact(preamble.as_flattened_mut())?;
        let [magic @ .., version] = preamble;
        if magic.as_flattened() != MAGIC {
            return Err(stored::damaged(&sections.path, 0, "it is not a Forte snapshot or backup"));
        }
        match u32::from_le_bytes(version) {
            VERSION => Ok(sections),
            version => Err(segment::Error::Version { path: sections.path, version }),
        }
    }

    /// Where the next section starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn has_more(&self) -> io::Result<bool> {
        Ok(self.offset < self.file.metadata().at(&self.path)?.len())
    }

    /// Hands the next section to `read`, and checks whatever that leaves of it.
    pub fn section<T>(
        &mut self,
        read: impl FnOnce(&mut dyn Read) -> io::Result<T>,
    ) -> io::Result<T> {
        self.in_section = true;
        let outcome = read(self);
        // A parser may wrap or swallow our error, which is the one that names the damage.
        io::copy(self, &mut io::sink())?;
        outcome
    }

    /// Checks the next section.
    pub fn skip(&mut self) -> io::Result<()> {
        self.section(|_| Ok(()))
    }

    fn take_exact(&mut self, bytes: &mut [u8]) -> Result<(), segment::Error> {
        match self.file.read_exact_at(bytes, self.offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(stored::damaged(&self.path, self.offset, "it is cut short"));
            }
            outcome => outcome.at(&self.path)?,
        }
        self.offset += bytes.len() as u64;
        Ok(())
    }

    fn take_chunk(&mut self) -> Result<Bytes, segment::Error> {
        let start = self.offset;
        let mut header = [[0; 4]; 2];
        self.take_exact(header.as_flattened_mut())?;
        let [length, expected] = header;
        let mut bytes = vec![0; CHUNK_BYTES.min(u32::from_le_bytes(length) as usize)];
        self.take_exact(&mut bytes)?;
        if checksum(length, &bytes) != expected {
            return Err(stored::damaged(&self.path, start, "a chunk fails its checksum"));
        }
        Ok(bytes.into())
    }
}

impl Read for Sections<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.chunk.is_empty() && self.in_section {
            let start = self.offset;
            // Staying put after an error makes every later read fail in the same way.
            self.chunk = self.take_chunk().inspect_err(|_| self.offset = start)?;
            self.in_section = !self.chunk.is_empty();
        }
        (&mut self.chunk).reader().read(into)
    }
}
