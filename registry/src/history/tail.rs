//! The latest events, in memory.

use std::collections::VecDeque;

use crate::{Event, Seq, event::Position};

#[derive(Default)]
pub(super) struct Tail {
    /// Consecutive events that end at `end`.
    events: VecDeque<Event>,
    pub end: Position,
    /// The last event that is no longer served.
    pub discarded: Seq,
}

impl Tail {
    pub fn extend(&mut self, events: impl Iterator<Item = Event>, end: Position) {
        self.events.extend(events);
        self.end = end;
    }

    /// The events after `seq`, unless some of them have left.
    pub fn after(&self, seq: Seq) -> Option<impl DoubleEndedIterator<Item = &Event>> {
        let wanted = usize::try_from(self.end.seq.0.saturating_sub(seq.0)).ok()?;
        Some(self.events.range(self.events.len().checked_sub(wanted)?..))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Event> {
        self.events.iter()
    }

    /// Takes the oldest event, if more than `capacity` bytes are held and it is not after `limit`.
    pub fn evict(&mut self, capacity: u64, limit: Seq) -> Option<Event> {
        let end = self.end.offset;
        self.events.pop_front_if(|oldest| end - oldest.offset > capacity && oldest.seq <= limit)
    }
}
