//! Snapshots: the `snapshot` file, and the archives that carry one elsewhere.
//!
//! A snapshot has two sections, a [`Header`] and the machine's state. An archive, sent to a new
//! server or kept as a backup, adds the machine's history as a third. An archive is installed by
//! becoming the `snapshot` file; loading that file imports the history and then cuts it off, so a
//! crash at any point leaves something that loads.

pub mod format;

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use self::format::Sections;
use super::{
    stored::{self, Members, Position},
    types::{Membership, SnapshotMeta, StoredMembership},
};
use crate::{net::ServerId, segment::disk::Staged};

/// The size of the pieces in which an archive travels.
const PIECE_BYTES: usize = 1 << 20;

pub fn path(raft_dir: &Path) -> PathBuf {
    raft_dir.join("snapshot")
}

/// Raft's own share of the applied state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Header {
    pub last: Option<Position>,
    pub members: Members,
    pub members_since: Option<Position>,
    /// The highest id that any member has ever had.
    pub highest_id: ServerId,
}

impl Header {
    pub fn set_members(&mut self, members: Members, since: Option<Position>) {
        self.highest_id = members.endpoints.keys().copied().fold(self.highest_id, Ord::max);
        (self.members, self.members_since) = (members, since);
    }

    pub fn meta(&self) -> io::Result<SnapshotMeta> {
        let last_membership = match self.members_since {
            Some(since) => StoredMembership::new(
                Some(since.into()),
                Membership::try_from(self.members.clone())?,
            ),
            None => StoredMembership::default(),
        };
        Ok(SnapshotMeta { last_log_id: self.last.map(Into::into), last_membership })
    }

    /// Starts a snapshot or archive.
    pub fn write(&self, to: &mut dyn Write) -> io::Result<()> {
        format::write_preamble(to)?;
        format::write_section(to, |to| to.write_all(&stored::encode(self)?))
    }

    /// Reads the start of a snapshot or archive, and returns the sections that follow.
    pub fn read<'a>(file: &'a File, path: &Path) -> io::Result<(Self, Sections<'a>)> {
        let mut sections = Sections::new(file, path)?;
        let mut bytes = Vec::new();
        sections.section(|from| from.read_to_end(&mut bytes))?;
        Ok((stored::decode(&bytes)?, sections))
    }
}

/// Checks every byte of an archive. Blocks.
pub fn verify_archive(file: &File, path: &Path) -> io::Result<Header> {
    let (header, mut sections) = Header::read(file, path)?;
    sections.skip()?;
    sections.skip()?;
    Ok(header)
}

/// A snapshot's bytes, as openraft passes them around.
pub enum Body {
    /// The `snapshot` file, which stays readable if a newer one replaces it.
    Stored(File),
    /// A checked archive from the leader.
    Received(Staged),
    /// From a builder, whose caller wants only the metadata.
    Omitted,
}

/// Runs `write` on a blocking thread and yields what it writes, then its error if it has one.
pub fn stream(
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> mpsc::Receiver<io::Result<Bytes>> {
    let (sender, pieces) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let mut pipe = BufWriter::with_capacity(PIECE_BYTES, Pipe(&sender));
        if let Err(error) = write(&mut pipe).and_then(|()| pipe.flush()) {
            sender.blocking_send(Err(error)).ok();
        }
    });
    pieces
}

struct Pipe<'a>(&'a mpsc::Sender<io::Result<Bytes>>);

impl Write for Pipe<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = Bytes::copy_from_slice(bytes);
        self.0.blocking_send(Ok(piece)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
