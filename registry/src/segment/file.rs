//! One segment file.

use std::{
    fs::{self, File},
    io::Read,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use uuid::Uuid;

use super::{
    Error,
    disk::{self, At, Staged},
    format::{self, BadFileHeader, FILE_HEADER_BYTES, HEADER_BYTES, Mark, Tail},
};

const EXTENSION: &str = "seg";
const BAD_RECORD: &str = "a record that had been synced fails its checksum";

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

#[derive(Debug)]
pub struct SegmentFile {
    pub path: PathBuf,
    pub first: u64,
    pub salt: u32,
    file: File,
}

/// A new segment file that does not have its name yet.
pub struct StagedSegment(Staged, SegmentFile);

/// The segment files in `dir`, oldest first.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    disk::remove_staged(dir)?;
    let mut paths = disk::list(dir, EXTENSION)?;
    paths.sort();
    Ok(paths)
}

impl SegmentFile {
    pub fn stage(dir: &Path, first: u64, zero_fill_bytes: u32) -> Result<StagedSegment, Error> {
        let staged = Staged::new(&dir.join(format!("{first:020}.{EXTENSION}")))?;
        let path = staged.destination().to_owned();
        let file = staged.file().try_clone().at(&path)?;
        let segment = Self { path, first, salt: Uuid::new_v4().as_fields().0, file };
        segment.write(0, &format::file_header(segment.salt, first))?;
        segment.zero(FILE_HEADER_BYTES..zero_fill_bytes)?;
        Ok(StagedSegment(staged, segment))
    }

    /// Opens a file and finds its records. If it is the last, cuts off a torn tail.
    pub fn recover(path: &Path, is_last: bool) -> Result<(Self, Vec<u32>), Error> {
        let mut file = File::options().read(true).write(true).open(path).at(path)?;
        if is_last {
            disk::drop_cache(&file).at(path)?;
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).at(path)?;
        let path = path.to_owned();
        let (salt, first) = match format::parse_file_header(&bytes) {
            Ok(header) => header,
            Err(BadFileHeader::Version(version)) => return Err(Error::Version { path, version }),
            Err(BadFileHeader::Damaged) => {
                return Err(Error::Damaged {
                    path,
                    offset: 0,
                    problem: "the file's header is bad",
                });
            }
        };
        let segment = Self { path, first, salt, file };
        let (offsets, tail) = format::scan(&bytes, salt);
        let end = offsets[offsets.len() - 1];
        match tail {
            Tail::Damaged => return Err(segment.damaged(end, BAD_RECORD)),
            Tail::Continued if is_last => {
                return Err(segment.damaged(end, "the file that followed this one is missing"));
            }
            Tail::Torn if is_last => {
                let file = segment.path.display();
                tracing::warn!(%file, offset = end, "dropping a torn tail");
                segment.cut(end)?;
            }
            _ => {}
        }
        Ok((segment, offsets))
    }

    /// The records that fill `span`.
    pub fn read(&self, span: Range<u32>) -> Result<Vec<Bytes>, Error> {
        let mut bytes = vec![0; span.len()];
        self.file.read_exact_at(&mut bytes, span.start.into()).at(&self.path)?;
        let (bytes, mut records, mut offset) = (Bytes::from(bytes), Vec::new(), span.start);
        while offset < span.end {
            let rest = &bytes[(offset - span.start) as usize..];
            let payload = format::parse_record(rest, self.salt, offset)
                .ok_or_else(|| self.damaged(offset, BAD_RECORD))?;
            offset += HEADER_BYTES + payload.len() as u32;
            records.push(bytes.slice_ref(payload));
        }
        Ok(records)
    }

    pub fn write(&self, offset: u32, bytes: &[u8]) -> Result<(), Error> {
        self.file.write_all_at(bytes, offset.into()).at(&self.path)
    }

    pub fn mark(&self, offset: u32, mark: Mark) -> Result<(), Error> {
        self.write(offset, &format::mark(self.salt, offset, mark))
    }

    pub fn zero(&self, span: Range<u32>) -> Result<(), Error> {
        span.clone().step_by(ZEROS.len()).try_for_each(|offset| {
            self.write(offset, &ZEROS[..ZEROS.len().min((span.end - offset) as usize)])
        })
    }

    pub fn sync(&self) -> Result<(), Error> {
        self.file.sync_data().at(&self.path)
    }

    /// Durably ends the file at `length`.
    pub fn cut(&self, length: u32) -> Result<(), Error> {
        self.file.set_len(length.into()).at(&self.path)?;
        self.sync()
    }

    /// Durable before it returns, so that a crash cannot reorder two removals and leave a gap.
    pub fn remove(&self) -> Result<(), Error> {
        fs::remove_file(&self.path).at(&self.path)?;
        disk::sync_parent(&self.path)
    }

    pub fn damaged(&self, offset: u32, problem: &'static str) -> Error {
        Error::Damaged { path: self.path.clone(), offset: offset.into(), problem }
    }
}

impl StagedSegment {
    pub fn publish(self) -> Result<SegmentFile, Error> {
        self.0.publish()?;
        Ok(self.1)
    }
}
