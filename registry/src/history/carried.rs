//! The early events of jobs that outlast retention.
//!
//! Every discarded event passes through here. Those of a job stay until its closing event is
//! discarded too, so a long job can be replayed for as long after its end as a short one.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Event, Seq};

/// Past this, the job with the most bytes loses its events. Its closing event still answers.
const CAPACITY_BYTES: usize = 64 << 20;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Carried {
    /// The last event that has passed through.
    pub through: Seq,
    jobs: BTreeMap<u64, Job>,
    bytes: usize,
    /// The highest job whose closing event has been discarded.
    forgotten: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
struct Job {
    records: Vec<(Seq, Bytes)>,
    bytes: usize,
    overflowed: bool,
}

impl Carried {
    pub fn absorb(&mut self, event: &Event) {
        self.through = event.seq;
        let Some(id) = event.job else { return };
        if event.closes {
            self.bytes -= self.jobs.remove(&id).map_or(0, |job| job.bytes);
            self.forgotten = self.forgotten.max(Some(id));
            return;
        }
        let job = self.jobs.entry(id).or_default();
        if !job.overflowed {
            // A copy, since the record may be a slice of a large read.
            job.records.push((event.seq, Bytes::copy_from_slice(event.record())));
            job.bytes += event.record().len();
            self.bytes += event.record().len();
        }
        if self.bytes > CAPACITY_BYTES
            && let Some(largest) = self.jobs.values_mut().max_by_key(|job| job.bytes)
        {
            self.bytes -= largest.bytes;
            *largest = Job { overflowed: true, ..Job::default() };
        }
    }

    /// All of a job's events, given those that come after `through`.
    pub fn complete(&self, id: u64, later: Vec<Event>) -> Result<Vec<Event>, Error> {
        let compacted = Error::Compacted { through: self.through };
        match self.jobs.get(&id) {
            Some(job) if job.overflowed => Err(compacted),
            Some(job) => {
                let early = job.records.iter().cloned();
                let early = early.map(|(seq, record)| Ok(Event::from_record(seq, record)?));
                early.chain(later.into_iter().map(Ok)).collect()
            }
            None if later.is_empty() && Some(id) <= self.forgotten => Err(compacted),
            None => Ok(later),
        }
    }
}
