//! Every event that retention has kept.

mod carried;
mod tail;

use std::{
    cmp::Reverse,
    sync::atomic::{AtomicBool, AtomicUsize},
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use self::{carried::Carried, tail::Tail};
use crate::{Error, Event, Seq, event::Journal};

/// All the history that a registry without a disk keeps.
const MEMORY_ONLY_BYTES: u64 = 32 << 20;
/// How much one read looks at, which bounds both a subscriber's batch and its hold on the tail.
const READ_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct History {
    tail: RwLock<Tail>,
    carried: Mutex<Carried>,
    /// Holds the latest `seq`, and is signalled after every batch.
    pub changes: watch::Sender<Seq>,
    pub subscribers: AtomicUsize,
    pub cut_off: AtomicBool,
}

/// The events that passed a filter, out of all up to `through`.
pub(crate) struct Stretch {
    pub events: Vec<Event>,
    pub through: Seq,
}

impl History {
    /// Takes over the journal's pending events.
    pub fn publish(&self, journal: &mut Journal, discarded: Seq) {
        let mut tail = self.tail.write();
        tail.extend(journal.pending.drain(..), journal.position);
        tail.discarded = tail.discarded.max(discarded);
        while let Some(event) = tail.evict(MEMORY_ONLY_BYTES, Seq(u64::MAX)) {
            tail.discarded = event.seq;
            self.carried.lock().absorb(&event);
        }
    }

    pub fn seq(&self) -> Seq {
        self.tail.read().end.seq
    }

    /// Wakes whoever waits for a change.
    pub fn announce(&self) {
        self.changes.send_modify(|seq| *seq = self.seq());
    }

    /// Fails if any event after `seq` has been discarded.
    pub fn check_kept(&self, seq: Seq) -> Result<(), Error> {
        let through = self.tail.read().discarded;
        if seq < through { Err(Error::Compacted { through }) } else { Ok(()) }
    }

    /// Reads on from `after`, if that can be done from memory.
    pub fn read_recent(&self, after: Seq, keep: impl Fn(&Event) -> bool) -> Option<Stretch> {
        let tail = self.tail.read();
        let (mut stretch, mut bytes) = (Stretch { events: Vec::new(), through: after }, 0);
        for event in tail.after(after)? {
            stretch.events.extend(keep(event).then(|| event.clone()));
            stretch.through = event.seq;
            bytes += event.record().len();
            if bytes >= READ_BYTES {
                break;
            }
        }
        Some(stretch)
    }

    pub fn events_of(&self, job: u64) -> Result<Vec<Event>, Error> {
        let tail = self.tail.read();
        let later = tail.iter().filter(|event| event.job == Some(job)).cloned().collect();
        self.carried.lock().complete(job, later)
    }

    pub fn closed_jobs(&self, before: u64, limit: usize) -> Result<Vec<Event>, Error> {
        let tail = self.tail.read();
        let closes = |event: &&Event| event.closes && event.job.is_some_and(|job| job < before);
        let mut closings: Vec<_> = tail.iter().filter(closes).collect();
        closings.sort_unstable_by_key(|event| Reverse(event.job));
        Ok(closings.into_iter().take(limit).cloned().collect())
    }
}
