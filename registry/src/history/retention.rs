//! How much history is kept.

use std::time::Duration;

use super::Events;
use crate::{Error, Event, Seq};

/// The bounds on history. The leader's apply: it logs what to discard, and every server follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    /// Events older than this may go.
    pub age: Duration,
    /// The oldest events go when all together are larger than this.
    pub bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { age: Duration::from_hours(30 * 24), bytes: 1 << 30 }
    }
}

impl Retention {
    /// The last event to discard now, if any. May block.
    ///
    /// Each bound has a tenth of slack, so that discarding is rare and takes much at once.
    pub(crate) fn due(self, events: &Events, now: u64) -> Result<Option<Seq>, Error> {
        let (end, first) = (events.end(), events.discarded().next());
        let exceeds = |event: Event, age: Duration, bytes: u64| {
            Duration::from_millis(now.saturating_sub(event.time)) > age
                || end.offset - event.offset > bytes
        };
        let lax_age = self.age.saturating_add(self.age / 10);
        if first > end.seq || !exceeds(events.get(first)?, lax_age, self.bytes) {
            return Ok(None);
        }
        let (mut goes, mut stays) = (first.0, end.seq.next().0);
        while stays - goes > 1 {
            let middle = goes.midpoint(stays);
            match exceeds(events.get(Seq(middle))?, self.age, self.bytes - self.bytes / 10) {
                true => goes = middle,
                false => stays = middle,
            }
        }
        Ok(Some(Seq(goes)))
    }
}
