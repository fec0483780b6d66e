//! The sequence of events, read by position: the latest from memory, and the rest from disk.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::RwLock;

use crate::{
    Error, Event, Seq,
    event::{Journal, Position},
    segment::{self, Reader},
};

/// How much one read looks at, which bounds both a subscriber's batch and its hold on the lock.
const READ_BYTES: usize = 256 << 10;
/// What stays in memory once it is on disk, for subscribers that are a little behind.
const CACHED_BYTES: u64 = 4 << 20;
/// All that a registry without a disk keeps.
const MEMORY_ONLY_BYTES: u64 = 32 << 20;

/// The room that the journal keeps between batches.
const PENDING_EVENTS: usize = 4096;

/// Cheap to clone.
#[derive(Clone, Default)]
pub(crate) struct Events {
    tail: Arc<RwLock<Tail>>,
    disk: Option<Reader>,
}

#[derive(Default)]
struct Tail {
    /// Consecutive events that stop at `end`.
    events: VecDeque<Event>,
    end: Position,
    /// The last event that is no longer served to subscribers.
    discarded: Seq,
}

impl Tail {
    /// The events after `seq`, unless some of them have left.
    fn after(&self, seq: Seq) -> Option<impl Iterator<Item = &Event>> {
        let wanted = usize::try_from(self.end.seq.0.saturating_sub(seq.0)).ok()?;
        Some(self.events.range(self.events.len().checked_sub(wanted)?..))
    }
}

/// The events that passed a filter, out of all up to `through`.
pub(crate) struct Stretch {
    pub events: Vec<Event>,
    pub through: Seq,
}

impl Stretch {
    /// Filters as much of `events`, which follow `after`, as one read may look at.
    fn of<'a>(
        after: Seq,
        events: impl Iterator<Item = &'a Event>,
        keep: impl Fn(&Event) -> bool,
    ) -> Self {
        let (mut stretch, mut bytes) = (Self { events: Vec::new(), through: after }, 0);
        for event in events {
            stretch.events.extend(keep(event).then(|| event.clone()));
            stretch.through = event.seq;
            bytes += event.record().len();
            if bytes >= READ_BYTES {
                break;
            }
        }
        stretch
    }
}

impl Events {
    pub fn on_disk(reader: Reader, discarded: Seq) -> Self {
        let tail = Tail { discarded, ..Tail::default() };
        Self { tail: Arc::new(RwLock::new(tail)), disk: Some(reader) }
    }

    /// Takes over the journal's pending events. Without a disk, the oldest are handed to `evicted`.
    pub fn publish(&self, journal: &mut Journal, mut evicted: impl FnMut(&Event)) {
        let (capacity, evictable) = match self.disk {
            Some(_) => (CACHED_BYTES, self.archived()),
            None => (MEMORY_ONLY_BYTES, journal.position.seq),
        };
        let mut tail = self.tail.write();
        let end = journal.position;
        if tail.end.seq.0 + journal.pending.len() as u64 != end.seq.0 {
            // A snapshot has carried the state past what is held.
            tail.events.clear();
        }
        tail.events.extend(journal.pending.drain(..));
        journal.pending.shrink_to(PENDING_EVENTS);
        tail.end = end;
        let is_surplus =
            |old: &mut Event| end.offset - old.offset > capacity && old.seq <= evictable;
        while let Some(event) = tail.events.pop_front_if(is_surplus) {
            if self.disk.is_none() {
                tail.discarded = event.seq;
                evicted(&event);
            }
        }
    }

    pub fn end(&self) -> Position {
        self.tail.read().end
    }

    pub fn seq(&self) -> Seq {
        self.end().seq
    }

    /// The last event that is on disk.
    pub fn archived(&self) -> Seq {
        Seq(self.disk.as_ref().map_or(0, |disk| disk.next().saturating_sub(1)))
    }

    /// The size of the events that are not yet on disk.
    pub fn backlog_bytes(&self) -> u64 {
        let (archived, tail) = (self.archived(), self.tail.read());
        let oldest = tail.after(archived).and_then(|mut events| events.next());
        oldest.map_or(0, |oldest| tail.end.offset - oldest.offset)
    }

    pub fn discarded(&self) -> Seq {
        self.tail.read().discarded
    }

    pub fn discard(&self, through: Seq) {
        let mut tail = self.tail.write();
        tail.discarded = tail.discarded.max(through);
    }

    /// Looks at all that is in memory, while nothing is published or evicted.
    pub fn in_memory<R>(&self, read: impl FnOnce(&VecDeque<Event>) -> R) -> R {
        read(&self.tail.read().events)
    }

    /// Filters the next events after `after`, if that needs no disk.
    pub fn scan_recent(&self, after: Seq, keep: impl Fn(&Event) -> bool) -> Option<Stretch> {
        Some(Stretch::of(after, self.tail.read().after(after)?, keep))
    }

    /// Filters the next events after `after`. May block.
    pub fn scan(&self, after: Seq, keep: impl Fn(&Event) -> bool) -> Result<Stretch, Error> {
        match self.scan_recent(after, &keep) {
            Some(stretch) => Ok(stretch),
            None => Ok(Stretch::of(after, self.read(after, self.seq())?.iter(), keep)),
        }
    }

    /// At least one of the events after `after`, and none beyond `last`. May block.
    pub fn read(&self, after: Seq, last: Seq) -> Result<Vec<Event>, Error> {
        let wanted = |event: &&Event| event.seq <= last;
        let recent =
            |events| Stretch::of(after, Iterator::take_while(events, wanted), |_| true).events;
        let mut events = self.tail.read().after(after).map(recent).unwrap_or_default();
        if let Some(disk) = self.disk.as_ref().filter(|_| events.is_empty()) {
            let records = match disk.read(after.next().0..last.next().0, READ_BYTES) {
                Err(segment::Error::Purged { .. }) => Vec::new(),
                records => records.map_err(std::io::Error::from)?,
            };
            let numbered = records.into_iter().zip(after.next().0..);
            events = numbered
                .map(|(record, seq)| Event::from_record(Seq(seq), record))
                .collect::<Result<_, _>>()?;
        }
        if events.is_empty() {
            Err(Error::Compacted { through: self.discarded() })
        } else {
            Ok(events)
        }
    }

    /// Whether reading this event would block.
    pub fn is_only_on_disk(&self, seq: Seq) -> bool {
        self.disk.is_some() && self.tail.read().events.front().is_none_or(|first| seq < first.seq)
    }

    /// One event. May block.
    pub fn get(&self, seq: Seq) -> Result<Event, Error> {
        Ok(self.read(Seq(seq.0.saturating_sub(1)), seq)?.swap_remove(0))
    }
}
