//! The thread that writes the log: everything queued, one sync, then the acknowledgements.
//!
//! A full disk is not a failure. The zeros ahead of the log give notice of it, while there is still
//! room for the writes under way and for elections; should that run out too, the thread waits for
//! space. Any other error ends the thread, and with it the replica.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use openraft::storage::IOFlushed;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::LogFiles;
use crate::{
    raft::{
        metrics::Metrics,
        stored::Record,
        types::{Entry, Types},
    },
    segment,
};

const QUEUED_JOBS: usize = 256;

/// How often a full disk is tried again.
const RETRY: Duration = Duration::from_millis(10);

type Change = Box<dyn FnOnce(&mut LogFiles) -> Result<(), segment::Error> + Send>;

pub enum Job {
    Append(Vec<Entry>, IOFlushed<Types>),
    Change(Change, oneshot::Sender<io::Result<()>>),
}

/// How much room the log has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Free,
    /// The disk is full, and the log lives on the zeros ahead of it.
    Reserve,
    /// Entries wait to be written.
    Exhausted,
}

/// The writing thread, seen from outside.
pub struct Writing {
    pub space: watch::Receiver<Space>,
    /// Ends any wait for space, so that the replica can stop.
    pub give_up: CancellationToken,
    /// Closes when the thread has let go of the files.
    pub ended: oneshot::Receiver<()>,
}

pub fn spawn(files: LogFiles, metrics: Metrics) -> io::Result<(mpsc::Sender<Job>, Writing)> {
    let (sender, jobs) = mpsc::channel(QUEUED_JOBS);
    let (running, ended) = oneshot::channel();
    let (report, space) = watch::channel(Space::Free);
    let give_up = CancellationToken::new();
    let writer = Writer { give_up: give_up.clone(), files, jobs, metrics, space: report };
    thread::Builder::new().name("raft-log".into()).spawn(move || {
        if let Err(error) = writer.run() {
            tracing::error!(%error, "cannot write the log");
        }
        drop(running);
    })?;
    Ok((sender, Writing { space, give_up, ended }))
}

struct Writer {
    files: LogFiles,
    jobs: mpsc::Receiver<Job>,
    metrics: Metrics,
    space: watch::Sender<Space>,
    give_up: CancellationToken,
}

impl Writer {
    fn run(mut self) -> Result<(), segment::Error> {
        let (mut jobs, mut records, mut waiting) = (Vec::new(), Vec::new(), Vec::new());
        loop {
            let reserved = self.files.segments.reserve();
            if !self.note_space(reserved, Space::Reserve)?
                && self.jobs.is_empty()
                && !self.jobs.is_closed()
            {
                thread::sleep(RETRY);
                continue;
            }
            if self.jobs.blocking_recv_many(&mut jobs, QUEUED_JOBS) == 0 {
                return Ok(());
            }
            for job in jobs.drain(..) {
                match job {
                    Job::Append(entries, flushed) => {
                        records.extend(entries.iter().map(Record::from));
                        waiting.push(flushed);
                    }
                    Job::Change(change, done) => {
                        self.commit(&mut records, &mut waiting)?;
                        let outcome = change(&mut self.files);
                        done.send(told(&outcome)).ok();
                        outcome?;
                    }
                }
            }
            self.commit(&mut records, &mut waiting)?;
        }
    }

    fn commit(
        &mut self,
        records: &mut Vec<Record>,
        waiting: &mut Vec<IOFlushed<Types>>,
    ) -> Result<(), segment::Error> {
        if waiting.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        let outcome = self.append(records).and_then(|()| self.files.sync());
        waiting.drain(..).for_each(|flushed| flushed.io_completed(told(&outcome)));
        self.metrics.sync_seconds.observe(started.elapsed().as_secs_f64());
        records.clear();
        outcome
    }

    fn append(&mut self, records: &[Record]) -> Result<(), segment::Error> {
        loop {
            let outcome = self.files.append(records);
            if outcome.is_ok() || self.give_up.is_cancelled() {
                return outcome;
            }
            self.note_space(outcome, Space::Exhausted)?;
            thread::sleep(RETRY);
        }
    }

    /// Whether `outcome` found space on the disk. Passes any other error on.
    fn note_space(
        &self,
        outcome: Result<(), segment::Error>,
        if_full: Space,
    ) -> Result<bool, segment::Error> {
        let space = match outcome {
            Ok(()) => Space::Free,
            Err(error) if error.is_disk_full() => if_full,
            Err(error) => return Err(error),
        };
        let has_space = space == Space::Free;
        if *self.space.borrow() != space
            && (self.space.send_replace(space) == Space::Free || has_space)
        {
            self.metrics.disk_full.set((!has_space).into());
            tracing::warn!(
                "the log's disk {}",
                if has_space { "has space again" } else { "is full" }
            );
        }
        Ok(has_space)
    }
}

/// A copy of `outcome` for one of those who wait for it.
fn told(outcome: &Result<(), segment::Error>) -> io::Result<()> {
    outcome.as_ref().copied().map_err(|error| io::Error::other(error.to_string()))
}
