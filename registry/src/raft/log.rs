//! The Raft log: recent entries in memory, all of them in segments, and one thread that writes.

mod files;
mod writer;

use std::{
    collections::VecDeque,
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
};

use openraft::{
    LogIdOptionExt, LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use self::writer::Job;
pub use self::{
    files::LogFiles,
    writer::{Space, Writing},
};
use super::{
    metrics::Metrics,
    stored::{self, Record},
    types::{Entry, LogId, Types, Vote, entry_bytes},
};
use crate::segment;

/// Entries that are already on disk stay in memory up to this size, for applying and replicating.
const CACHE_BYTES: usize = 2 << 20;

/// The size of one message to a follower, unless a single entry is larger.
const PAYLOAD_BYTES: usize = 1 << 20;

pub struct Log {
    reader: LogReader,
    jobs: mpsc::Sender<Job>,
}

#[derive(Clone)]
pub struct LogReader {
    recent: Arc<Mutex<Recent>>,
    segments: segment::Reader,
}

/// The log as openraft sees it, which runs ahead of the disk.
struct Recent {
    vote: Option<Vote>,
    purged: Option<LogId>,
    last: Option<LogId>,
    /// The newest entries, including every one that is not yet written.
    entries: VecDeque<Entry>,
    bytes: usize,
}

impl Recent {
    fn first_cached(&self) -> u64 {
        self.last.next_index() - self.entries.len() as u64
    }

    fn evict_while(&mut self, condition: impl Fn(&Entry, usize) -> bool) {
        while let Some(entry) = self.entries.pop_front_if(|entry| condition(entry, self.bytes)) {
            self.bytes -= entry_bytes(&entry);
        }
    }
}

impl Log {
    /// Starts the writing thread, which ends when the log is dropped.
    pub fn start(files: LogFiles, metrics: Metrics) -> io::Result<(Self, Writing)> {
        let segments = files.segments.reader();
        let (vote, purged) = (files.vote(), files.purged());
        let stored = segments.next().saturating_sub(1).max(segments.first());
        let last = read_stored(&segments, stored..stored + 1)?.pop().map(|entry| entry.log_id);
        let recent =
            Recent { vote, purged, last: last.max(purged), entries: VecDeque::new(), bytes: 0 };
        let (jobs, writing) = writer::spawn(files, metrics)?;
        let reader = LogReader { recent: Arc::new(Mutex::new(recent)), segments };
        Ok((Self { reader, jobs }, writing))
    }

    async fn submit(&self, job: Job) -> io::Result<()> {
        self.jobs.send(job).await.map_err(|_| writer_gone())
    }

    /// Has the writer make `change` after all that is queued, and waits for it.
    async fn change(
        &self,
        change: impl FnOnce(&mut LogFiles) -> Result<(), segment::Error> + Send + 'static,
    ) -> io::Result<()> {
        let (done, outcome) = oneshot::channel();
        self.submit(Job::Change(Box::new(change), done)).await?;
        outcome.await.map_err(|_| writer_gone())?
    }
}

fn writer_gone() -> io::Error {
    io::Error::other("the log stopped after an earlier error")
}

fn read_stored(segments: &segment::Reader, indexes: Range<u64>) -> io::Result<Vec<Entry>> {
    let records = segments.read(indexes, PAYLOAD_BYTES)?;
    records.iter().map(|record| stored::decode::<Record>(record)?.try_into()).collect()
}

impl RaftLogStorage<Types> for Log {
    type LogReader = LogReader;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let recent = self.reader.recent.lock();
        Ok(LogState { last_purged_log_id: recent.purged, last_log_id: recent.last })
    }

    async fn get_log_reader(&mut self) -> LogReader {
        self.reader.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let vote = *vote;
        self.change(move |files| files.save_vote(vote)).await?;
        self.reader.recent.lock().vote = Some(vote);
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let entries: Vec<_> = entries.into_iter().collect();
        {
            let written = self.reader.segments.next();
            let mut recent = self.reader.recent.lock();
            recent.evict_while(|entry, bytes| bytes > CACHE_BYTES && entry.log_id.index < written);
            for entry in &entries {
                recent.last = Some(entry.log_id);
                recent.bytes += entry_bytes(entry);
                recent.entries.push_back(entry.clone());
            }
        }
        self.submit(Job::Append(entries, flushed)).await
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.next_index();
        {
            let mut recent = self.reader.recent.lock();
            while let Some(entry) = recent.entries.pop_back_if(|entry| entry.log_id.index >= from) {
                recent.bytes -= entry_bytes(&entry);
            }
            if from < recent.last.next_index() {
                recent.last = last;
            }
        }
        self.change(move |files| files.segments.truncate(from)).await
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        let is_whole_log = {
            let mut recent = self.reader.recent.lock();
            recent.evict_while(|entry, _| entry.log_id.index <= through.index);
            recent.purged = Some(through);
            recent.last = recent.last.filter(|last| last.index > through.index).or(Some(through));
            recent.last == recent.purged
        };
        let purge = move |files: &mut LogFiles| files.purge(through);
        if is_whole_log {
            return self.change(purge).await;
        }
        // Deleting files is slow, and heartbeats wait while this call does.
        self.submit(Job::Change(Box::new(purge), oneshot::channel().0)).await
    }
}

impl LogReader {
    /// A leading part of the entries that exist within `indexes`.
    async fn some(&self, indexes: Range<u64>) -> io::Result<Vec<Entry>> {
        let uncached = {
            let recent = self.recent.lock();
            let cached = recent.first_cached();
            let start = indexes.start.max(recent.purged.next_index());
            let start = start.max(self.segments.first().min(cached));
            let end = indexes.end.min(recent.last.next_index());
            if start >= end {
                return Ok(Vec::new());
            }
            if start >= cached {
                let mut bytes = 0;
                let wanted =
                    recent.entries.range((start - cached) as usize..(end - cached) as usize);
                let fitting = wanted.take_while(|entry| {
                    let fits = bytes < PAYLOAD_BYTES;
                    bytes += entry_bytes(entry);
                    fits
                });
                return Ok(fitting.cloned().collect());
            }
            start..end.min(cached)
        };
        let segments = self.segments.clone();
        tokio::task::spawn_blocking(move || read_stored(&segments, uncached)).await?
    }
}

impl RaftLogReader<Types> for LogReader {
    async fn try_get_log_entries<R>(&mut self, indexes: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let start = match indexes.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match indexes.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        let mut entries = self.some(start..end).await?;
        while let Some(next) = entries.last().map(|last| last.log_id.index + 1)
            && next < end
        {
            let more = self.some(next..end).await?;
            if more.is_empty() {
                break;
            }
            entries.extend(more);
        }
        Ok(entries)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.some(start..end).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.recent.lock().vote)
    }
}
