//! Backups: one archive holds the state and history, and founds a new cluster.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::Stream;
use tokio::sync::mpsc;

use super::{
    OpenError, config,
    identity::Identity,
    log::LogFiles,
    machine::Applier,
    snapshot::{self, Header, format},
    stored::{Ballot, Members},
    types::Endpoints,
};
use crate::{
    net::ServerId,
    segment::disk::{At, Staged},
};

/// The bytes of a backup, made as they are read. It is whole only if it ends without an error, and
/// it holds secrets.
#[derive(Debug)]
pub struct Backup(mpsc::Receiver<io::Result<Bytes>>);

impl Backup {
    /// Streams from memory rather than the `snapshot` file, so it is current and needs no space.
    pub(super) fn of(applier: Applier) -> Self {
        Self(snapshot::stream(move |to| {
            applier.write_snapshot(to)?;
            applier.write_history(to)
        }))
    }

    /// Checks that `file`, named `path`, is a whole, undamaged backup. Blocks.
    pub fn verify(file: &File, path: &Path) -> io::Result<()> {
        snapshot::verify_archive(file, path).map(drop)
    }
}

impl Stream for Backup {
    type Item = io::Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_recv(cx)
    }
}

/// Why a backup was not restored.
#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    /// A restore never overwrites.
    #[error("{} already holds a server's data; restore into a new directory", .0.display())]
    NotEmpty(PathBuf),
    /// The directory could not be locked.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// The backup is damaged, or a file could not be read or written.
    #[error("cannot restore: {0}")]
    Io(#[from] io::Error),
}

/// Prepares the new data directory `dir` so that server `id` starts from `backup`. Blocks.
///
/// Restore the same backup for each of the `founders`. They form a new cluster, which
/// needs a new cluster id, so that it can never hear from the old one.
pub fn restore(
    backup: &Path,
    dir: &Path,
    id: ServerId,
    founders: &Endpoints,
) -> Result<(), RestoreError> {
    if !founders.contains_key(&id) {
        return Err(OpenError::NotAFounder(id).into());
    }
    let _lock = config::lock(dir)?;
    let raft_dir = config::raft_dir(dir);
    if raft_dir.read_dir()?.next().is_some() {
        return Err(RestoreError::NotEmpty(dir.to_owned()));
    }
    Ok(found_from(backup, &raft_dir, id, founders)?)
}

fn found_from(backup: &Path, dir: &Path, id: ServerId, founders: &Endpoints) -> io::Result<()> {
    let source = File::open(backup).at(backup)?;
    let (mut header, mut sections) = Header::read(&source, backup)?;
    let last = header.last.ok_or(io::ErrorKind::InvalidData)?;
    header.highest_id = Default::default();
    header.set_members(Members::all_voting(founders.clone()), Some(last));

    let staged = Staged::new(&snapshot::path(dir))?;
    let mut to = staged.file();
    header.write(&mut to)?;
    for _state_then_history in 0..2 {
        sections
            .section(|from| format::write_section(&mut to, |to| io::copy(from, to).map(drop)))?;
    }
    staged.publish()?;

    let mut log = LogFiles::create(dir)?;
    log.save_vote(Ballot { term: last.term, candidate: last.leader, won: false }.into())?;
    log.purge(last.into())?;
    Ok(Identity::new(id).save(dir)?)
}
