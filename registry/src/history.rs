//! Every event that retention has kept, by position and by job.

mod archive;
mod carried;
mod events;
mod index;
mod retention;

use std::{
    cmp::Reverse,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize},
    },
};

use parking_lot::Mutex;
use tokio::sync::watch;

use self::carried::Carried;
pub use self::retention::Retention;
pub(crate) use self::{
    archive::Archive,
    events::{Events, Stretch},
};
use crate::{Error, Event, Seq, event::Journal};

#[derive(Default)]
pub(crate) struct History {
    pub events: Events,
    archive: Option<Arc<Archive>>,
    /// Without an archive, the early events of open jobs.
    carried: Mutex<Carried>,
    /// Holds the latest `seq`, and is signalled after every batch.
    pub changes: watch::Sender<Seq>,
    pub subscribers: AtomicUsize,
    /// Whether this server has lost touch with the majority.
    pub cut_off: AtomicBool,
}

impl History {
    pub fn archived_in(archive: Arc<Archive>) -> Self {
        Self { events: archive.events().clone(), archive: Some(archive), ..Self::default() }
    }

    /// Takes over the journal's pending events.
    pub fn publish(&self, journal: &mut Journal, discarded: Seq) {
        self.events.publish(journal, |event| self.carried.lock().absorb(event));
        self.events.discard(discarded);
    }

    /// Wakes whoever waits for a change.
    pub fn announce(&self) {
        self.changes.send_modify(|seq| *seq = self.events.seq());
    }

    pub async fn events_of(&self, job: u64) -> Result<Vec<Event>, Error> {
        if let Some(archive) = self.archive.clone() {
            return blocking(move || archive.events_of(job)).await;
        }
        self.events.in_memory(|events| {
            let later = events.iter().filter(|event| event.job == Some(job));
            self.carried.lock().complete(job, later.cloned().collect())
        })
    }

    pub async fn closed_jobs(&self, before: u64, limit: usize) -> Result<Vec<Event>, Error> {
        if let Some(archive) = self.archive.clone() {
            return blocking(move || archive.closed_jobs(before, limit)).await;
        }
        self.events.in_memory(|events| {
            let closes = |event: &&Event| event.closes && event.job.is_some_and(|job| job < before);
            let mut closings: Vec<_> = events.iter().filter(closes).collect();
            closings.sort_unstable_by_key(|event| Reverse(event.job));
            Ok(closings.into_iter().take(limit).cloned().collect())
        })
    }
}

/// Runs work that waits for the disk.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::from)?
}
