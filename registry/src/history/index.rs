//! The read model: which events belong to which job.
//!
//! Closed jobs are in sled, which keeps memory flat however many there are. sled's flush is not
//! durable and a damaged database can panic it, so one is never reopened: each run of the server
//! builds its own from history.

use std::{collections::HashMap, fs, io, path::Path};

use crate::{Event, Seq, segment::disk};

const CACHE_BYTES: u64 = 8 << 20;
/// Nothing depends on sled's syncs, but the thread that makes them also frees its space.
const FLUSH_EVERY_MS: u64 = 30_000;

pub(super) struct Index {
    /// The last event taken into account.
    pub through: Seq,
    open: HashMap<u64, Vec<Seq>>,
    /// From a job to its events' numbers, all big-endian so that jobs sort by id.
    closed: sled::Db,
}

impl Index {
    /// An empty index in `dir`, in place of whatever was there.
    pub fn create(dir: &Path, through: Seq) -> io::Result<Self> {
        if dir.exists() {
            fs::remove_dir_all(dir)?;
        }
        disk::create_dir(dir)?;
        let config = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES);
        let closed = config.flush_every_ms(Some(FLUSH_EVERY_MS)).open()?;
        Ok(Self { through, open: HashMap::new(), closed })
    }

    pub fn add(&mut self, event: &Event) -> io::Result<()> {
        let Some(job) = event.job else { return Ok(()) };
        self.open.entry(job).or_default().push(event.seq);
        if event.closes {
            let seqs = self.open.remove(&job).into_iter().flatten();
            let value: Vec<u8> = seqs.flat_map(|seq| seq.0.to_be_bytes()).collect();
            self.closed.insert(job.to_be_bytes(), value)?;
        }
        Ok(())
    }

    /// Forgets the events up to `through`, among which these jobs closed.
    pub fn discard(&mut self, through: Seq, closed: impl Iterator<Item = u64>) -> io::Result<()> {
        self.through = self.through.max(through);
        self.open.retain(|_, seqs| {
            seqs.drain(..seqs.partition_point(|seq| *seq <= through));
            !seqs.is_empty()
        });
        for job in closed {
            self.closed.remove(job.to_be_bytes())?;
        }
        Ok(())
    }

    /// A job's events. For a closed job, some may since have been discarded.
    pub fn events_of(&self, job: u64) -> io::Result<Vec<Seq>> {
        let closed = self.closed.get(job.to_be_bytes())?;
        let open = self.open.get(&job).into_iter().flatten().copied();
        Ok(seqs(closed.as_deref().unwrap_or_default()).chain(open).collect())
    }

    /// The closing events of the highest jobs below `before`.
    pub fn closings(&self, before: u64, limit: usize) -> io::Result<Vec<Seq>> {
        let values = self.closed.range(..before.to_be_bytes()).values().rev().take(limit);
        values.map(|value| Ok(seqs(&value?).next_back().unwrap_or_default())).collect()
    }
}

fn seqs(value: &[u8]) -> impl DoubleEndedIterator<Item = Seq> {
    value.as_chunks().0.iter().map(|bytes| Seq(u64::from_be_bytes(*bytes)))
}
