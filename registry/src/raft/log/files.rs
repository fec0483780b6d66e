//! The log on disk: the `log/` segments and the `vote` file. Everything here blocks.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    raft::{
        stored::{self, Ballot, Position, Record},
        types::{LogId, Vote},
    },
    segment::{
        Error, Options, Segments,
        disk::{self, At},
    },
};

const LAYOUT: Options = Options { file_bytes: 16 << 20, zero_fill_bytes: 1 << 20 };

/// The `vote` file is one sector, overwritten in place. A disk writes a sector whole, and needs no
/// free space for it, so elections go on when the disk is full.
const SECTOR_BYTES: usize = 512;

#[derive(Default, Serialize, Deserialize)]
struct VoteFile {
    vote: Option<Ballot>,
    purged: Option<Position>,
}

pub struct LogFiles {
    pub(super) segments: Segments,
    dir: PathBuf,
    vote_path: PathBuf,
    vote_file: File,
    state: VoteFile,
}

impl LogFiles {
    /// Makes an empty log in `dir`, unless there is one, and opens it.
    pub fn create(dir: &Path) -> Result<Self, Error> {
        Segments::open(&dir.join("log"), LAYOUT)?;
        let path = dir.join("vote");
        if !path.try_exists().at(&path)? {
            disk::replace(&path, &stored::seal(&VoteFile::default(), SECTOR_BYTES).at(&path)?)?;
        }
        Self::open(dir)
    }

    pub fn open(dir: &Path) -> Result<Self, Error> {
        let (vote_path, dir) = (dir.join("vote"), dir.join("log"));
        stored::require(&dir)?;
        if fs::read_dir(&dir).at(&dir)?.next().is_none() {
            return Err(stored::damaged(&dir, 0, "its files are missing"));
        }
        stored::require(&vote_path)?;
        let vote_file = File::options().write(true).open(&vote_path).at(&vote_path)?;
        disk::drop_cache(&vote_file).at(&vote_path)?;
        let state: VoteFile = stored::unseal(&vote_path)?;
        let mut segments = Segments::open(&dir, LAYOUT)?;
        let first_needed = state.purged.map_or(0, |purged| purged.index + 1);
        if segments.first() > first_needed {
            return Err(stored::damaged(&dir, 0, "its oldest file is missing"));
        }
        if segments.next() < first_needed {
            segments.reset(first_needed)?;
        }
        // A server that was killed may have left a vote that is readable but not yet durable.
        vote_file.sync_data().at(&vote_path)?;
        Ok(Self { segments, dir, vote_path, vote_file, state })
    }

    pub fn is_empty(&self) -> bool {
        self.segments.next() == 0
    }

    pub fn vote(&self) -> Option<Vote> {
        self.state.vote.map(Into::into)
    }

    pub fn purged(&self) -> Option<LogId> {
        self.state.purged.map(Into::into)
    }

    /// Appends all of these consecutive records, or none.
    pub fn append(&mut self, records: &[Record]) -> Result<(), Error> {
        if let Some(first) = records.first()
            && first.at.index != self.segments.next()
        {
            // Only an empty log may begin anywhere.
            if self.segments.first() != self.segments.next() {
                return Err(stored::damaged(&self.dir, 0, "an entry would leave a gap"));
            }
            self.segments.reset(first.at.index)?;
        }
        let encoded: Result<Vec<_>, _> = records.iter().map(stored::encode).collect();
        self.segments.append(encoded.at(&self.dir)?)
    }

    pub fn sync(&mut self) -> Result<(), Error> {
        self.segments.sync()
    }

    pub fn save_vote(&mut self, vote: Vote) -> Result<(), Error> {
        self.state.vote = Some(vote.into());
        self.save_state()
    }

    pub fn purge(&mut self, through: LogId) -> Result<(), Error> {
        self.state.purged = Some(through.into());
        self.save_state()?;
        if through.index >= self.segments.next() {
            return self.segments.reset(through.index + 1);
        }
        self.segments.purge(through.index + 1)
    }

    fn save_state(&self) -> Result<(), Error> {
        stored::seal(&self.state, SECTOR_BYTES)
            .and_then(|sector| self.vote_file.write_all_at(&sector, 0))
            .and_then(|()| self.vote_file.sync_data())
            .at(&self.vote_path)
    }
}
