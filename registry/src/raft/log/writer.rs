//! The thread that writes the log: everything queued, one sync, then the acknowledgements.
//!
//! A full disk is not a failure. The zeros ahead of the log give notice of it, while there is still
//! room for the writes under way and for elections; should that run out too, the thread waits for
//! space. Any other error ends the thread, and with it the replica.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use openraft::storage::IOFlushed;
use tokio::sync::{mpsc, oneshot};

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

/// The writing thread, seen from outside.
pub struct Writing {
    pub disk_full: Arc<AtomicBool>,
    /// Closes when the thread has let go of the files.
    pub ended: oneshot::Receiver<()>,
}

pub fn spawn(files: LogFiles, metrics: Metrics) -> io::Result<(mpsc::Sender<Job>, Writing)> {
    let (sender, jobs) = mpsc::channel(QUEUED_JOBS);
    let (running, ended) = oneshot::channel();
    let disk_full = Arc::new(AtomicBool::new(false));
    let writer = Writer { files, jobs, metrics, disk_full: disk_full.clone() };
    thread::Builder::new().name("raft-log".into()).spawn(move || {
        if let Err(error) = writer.run() {
            tracing::error!(%error, "cannot write the log");
        }
        drop(running);
    })?;
    Ok((sender, Writing { disk_full, ended }))
}

struct Writer {
    files: LogFiles,
    jobs: mpsc::Receiver<Job>,
    metrics: Metrics,
    disk_full: Arc<AtomicBool>,
}

impl Writer {
    fn run(mut self) -> Result<(), segment::Error> {
        let (mut jobs, mut records, mut waiting) = (Vec::new(), Vec::new(), Vec::new());
        loop {
            let reserved = self.files.segments.reserve();
            if !self.note_space(reserved)? && self.jobs.is_empty() && !self.jobs.is_closed() {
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
            if outcome.is_ok() || self.jobs.is_closed() {
                return outcome;
            }
            self.note_space(outcome)?;
            thread::sleep(RETRY);
        }
    }

    /// Whether `outcome` found space on the disk. Passes any other error on.
    fn note_space(&self, outcome: Result<(), segment::Error>) -> Result<bool, segment::Error> {
        let full = match outcome {
            Err(error) if !error.is_disk_full() => return Err(error),
            outcome => outcome.is_err(),
        };
        if self.disk_full.swap(full, Ordering::Relaxed) != full {
            self.metrics.disk_full.set(full.into());
            tracing::warn!("the log's disk {}", if full { "is full" } else { "has space again" });
        }
        Ok(!full)
    }
}

/// A copy of `outcome` for one of those who wait for it.
fn told(outcome: &Result<(), segment::Error>) -> io::Result<()> {
    outcome.as_ref().copied().map_err(|error| io::Error::other(error.to_string()))
}
