//! Where a run's records go: to the node's disk, or to the agent's memory.
//!
//! A cluster's node stores them. A standalone run has no disk, and sends them to its agent as fast
//! as its reader takes them. So does a run with an attached reader whose disk has no room at all.
//! Records that can go nowhere wait in the backlog, which holds the ranks back.

mod files;

use std::time::{Duration, Instant};

use bytes::Buf;

use self::files::{SpoolFiles, StoreError};
use crate::{
    node::{
        room::Room,
        wire::{FromShepherd, SpoolPath},
    },
    output::{
        MEMORY_BYTES,
        record::{PAGE_BYTES, Records, whole_records},
    },
};

/// How often a write that found no room is tried again.
const RETRY: Duration = Duration::from_millis(20);

/// How long the agent has to make room, before an attached reader is served from memory.
const MEMORY_AFTER: Duration = Duration::from_secs(1);

/// How long ranks are held back for lack of room, before the job fails.
const HELD_BACK_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Outlet {
    files: Option<SpoolFiles>,
    /// The oldest offset that an attached reader needs.
    hold: Option<u64>,
    /// Records that have gone nowhere yet.
    pub backlog: Records,
    /// The offset of the backlog's first record.
    offset: u64,
    /// Records and requests for the agent.
    outgoing: Vec<FromShepherd>,
    /// The agent has yet to hear of the spool's size.
    grown: bool,
    shortage: Option<Shortage>,
    /// Why records have been dropped.
    error: Option<String>,
}

/// A time in which the disk takes nothing.
#[derive(Debug)]
struct Shortage {
    since: Instant,
    next_try: Instant,
    /// Since when the ranks have waited, with no reader making progress.
    held_back_since: Option<Instant>,
    cause: StoreError,
}

impl Outlet {
    pub fn new(spool: Option<SpoolPath>, room: Room, attached: bool) -> Self {
        Self {
            hold: (attached || spool.is_none()).then_some(0),
            backlog: Records { with_checksums: spool.is_some(), ..Records::default() },
            files: spool.map(|path| SpoolFiles::new(path, room)),
            offset: 0,
            outgoing: Vec::new(),
            grown: false,
            shortage: None,
            error: None,
        }
    }

    /// The size of all records so far, wherever they are.
    pub fn size(&self) -> u64 {
        self.offset + self.backlog.bytes.len() as u64
    }

    /// Whether records wait for room on the disk.
    pub fn awaits_room(&self) -> bool {
        self.shortage.is_some() && !self.backlog.bytes.is_empty()
    }

    /// Why some records were neither stored nor passed on.
    pub fn error(&self) -> Option<&String> {
        self.error.as_ref()
    }

    /// When [`Self::flush`] next has work, if nothing happens before.
    pub fn due(&self) -> Option<Instant> {
        self.shortage.as_ref().filter(|_| self.awaits_room()).map(|shortage| shortage.next_try)
    }

    pub fn set_hold(&mut self, hold: Option<u64>) {
        if let Some(shortage) = self.shortage.as_mut().filter(|_| hold > self.hold) {
            shortage.held_back_since = None;
        }
        self.hold = hold;
    }

    pub fn set_room(&mut self, room: Room) {
        if let Some(files) = &mut self.files {
            files.room = room;
        }
    }

    /// Passes on as much of the backlog as can go anywhere.
    pub fn flush(&mut self, now: Instant) {
        if self.backlog.bytes.is_empty() {
            return;
        }
        if self.files.is_none() {
            return self.send_to_memory();
        }
        if self.shortage.as_ref().is_none_or(|shortage| shortage.next_try <= now) {
            self.store(now);
        }
        let Some(since) = self.shortage.as_ref().map(|shortage| shortage.since) else { return };
        if self.hold.is_some() && now - since >= MEMORY_AFTER {
            self.send_to_memory();
        }
        self.drop_if_overdue(now);
    }

    /// Marks the spool as whole. Call it once the backlog is empty for good.
    pub fn complete(&mut self) {
        if let Some(files) = &mut self.files {
            files.complete(self.offset);
        }
    }

    /// Has the spool's size told again, for an agent that has just adopted the run.
    pub fn repeat_news(&mut self) {
        self.grown = self.offset > 0;
    }

    /// What the agent has yet to be told, in order.
    pub fn take_news(&mut self) -> Vec<FromShepherd> {
        if std::mem::take(&mut self.grown) {
            let new_files = self.files.iter_mut().flat_map(|files| files.untold.drain(..));
            let new_files = new_files.collect();
            self.outgoing.push(FromShepherd::Output { end: self.offset, new_files });
        }
        std::mem::take(&mut self.outgoing)
    }

    fn store(&mut self, now: Instant) {
        let Some(files) = &mut self.files else { return };
        while !self.backlog.bytes.is_empty() {
            let unreceived = self.offset.saturating_sub(self.hold.unwrap_or(0));
            match files.append(self.offset, &self.backlog.bytes, unreceived) {
                Ok(length) => {
                    self.backlog.bytes.advance(length);
                    self.offset += length as u64;
                    self.grown = true;
                    self.shortage = None;
                }
                Err(cause) => return self.note_shortage(cause, now),
            }
        }
    }

    fn note_shortage(&mut self, cause: StoreError, now: Instant) {
        // With no agent to take them, requests would pile up.
        if let Some(bytes) = cause.missing_bytes().filter(|_| self.outgoing.is_empty()) {
            let keep_free = self.files.as_ref().map_or(0, |files| files.room.keep_free);
            self.outgoing.push(FromShepherd::NeedsRoom { bytes, keep_free });
        }
        let earlier = self.shortage.take();
        self.shortage = Some(Shortage {
            since: earlier.as_ref().map_or(now, |shortage| shortage.since),
            next_try: now + RETRY,
            held_back_since: earlier.and_then(|shortage| shortage.held_back_since),
            cause,
        });
    }

    fn send_to_memory(&mut self) {
        let limit = self.hold.map_or(u64::MAX, |hold| hold.saturating_add(MEMORY_BYTES));
        while !self.backlog.bytes.is_empty() && self.offset < limit {
            let length =
                whole_records(&self.backlog.bytes[..self.backlog.bytes.len().min(PAGE_BYTES)]);
            let records = self.backlog.bytes.split_to(length).freeze();
            self.outgoing.push(FromShepherd::Records { offset: self.offset, records });
            self.offset += length as u64;
        }
    }

    /// Gives up on a backlog that has waited too long. From then on nothing waits, so that the
    /// ranks of the failed job can end.
    fn drop_if_overdue(&mut self, now: Instant) {
        let Some(shortage) = &mut self.shortage else { return };
        if self.backlog.bytes.is_empty() {
            shortage.held_back_since = None;
            return;
        }
        let waited = now - *shortage.held_back_since.get_or_insert(now);
        if waited >= HELD_BACK_LIMIT || self.error.is_some() {
            self.error.get_or_insert_with(|| shortage.cause.to_string());
            self.offset = self.size();
            self.backlog.bytes.clear();
            self.grown = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::output::record::sample;

    /// An outlet on a disk that never has room.
    fn without_room(directory: &tempfile::TempDir, attached: bool) -> Outlet {
        let room = Room { keep_free: u64::MAX, ..Room::default() };
        Outlet::new(Some(SpoolPath(directory.path().join("1.0"))), room, attached)
    }

    fn sent_bytes(outlet: &mut Outlet) -> u64 {
        let length = |message: &FromShepherd| match message {
            FromShepherd::Records { records, .. } => records.len() as u64,
            _ => 0,
        };
        outlet.take_news().iter().map(length).sum()
    }

    #[test]
    fn without_room_the_ranks_wait_a_minute_and_then_the_job_fails() {
        let (directory, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let mut outlet = without_room(&directory, false);
        outlet.backlog.bytes.extend(sample(0, 100));
        outlet.flush(start);
        assert!(matches!(outlet.take_news()[..], [FromShepherd::NeedsRoom { .. }]));
        outlet.flush(start + HELD_BACK_LIMIT - RETRY);
        assert!(outlet.awaits_room() && outlet.error().is_none());
        outlet.flush(start + HELD_BACK_LIMIT);
        assert!(outlet.backlog.bytes.is_empty() && outlet.size() == 117);
        assert!(outlet.error().unwrap().contains("--output-share"));
    }

    #[test]
    fn a_slow_reader_is_served_from_memory_for_as_long_as_it_moves() {
        let (directory, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let mut outlet = without_room(&directory, true);
        (0..100).for_each(|number| outlet.backlog.bytes.extend(sample(number, 100_000)));
        outlet.flush(start);
        assert_eq!(sent_bytes(&mut outlet), 0);
        for turn in 1..10 {
            outlet.set_hold(Some(turn.into()));
            outlet.flush(start + HELD_BACK_LIMIT * turn);
        }
        let sent = sent_bytes(&mut outlet);
        assert!((MEMORY_BYTES..MEMORY_BYTES + PAGE_BYTES as u64).contains(&sent));
        assert_eq!(outlet.error(), None);
    }
}
