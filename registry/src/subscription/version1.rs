//! Watching the events of version 1, whose puts do not name the put that they replace.
//!
//! To say when a key stops matching, the watch reads those events from the start of history, and
//! remembers which keys match.

use std::collections::HashMap;

use super::{Subscription, UNMATCHED, Verdict};
use crate::{Error, Event, Seq, history::Stretch};

/// Past this many keys, any further key may have matched.
const KEYS_REMEMBERED: usize = 1 << 14;

pub(super) struct OldPuts {
    /// The last event of version 1.
    pub last: Seq,
    /// The last event that has been noted.
    noted: Seq,
    matches: HashMap<String, bool>,
    /// Whether a key that is not in `matches` surely does not match.
    is_complete: bool,
}

impl OldPuts {
    pub fn new(last: Seq) -> Self {
        Self { last, noted: Seq(0), matches: HashMap::new(), is_complete: true }
    }

    /// Notes an event about a key, and says whether the key may have matched before it.
    fn note(&mut self, event: &Event, passes: bool) -> bool {
        let header = event.header();
        let key = header.name.unwrap_or_default();
        let may_have_matched = self.matches.remove(key).unwrap_or(!self.is_complete);
        let matches = passes && header.kind == "key.put";
        if self.matches.len() == KEYS_REMEMBERED {
            self.is_complete &= !matches;
        } else if matches || !self.is_complete {
            self.matches.insert(key.into(), matches);
        }
        may_have_matched
    }

    /// Passes over events that have left history.
    fn skip(&mut self, through: Seq) {
        *self = Self { noted: through, is_complete: false, ..Self::new(self.last) };
    }
}

impl Subscription {
    /// Notes the events from before the place where the watch starts. Safe to cancel.
    pub(super) async fn recall_old_puts(&mut self) -> Result<(), Error> {
        let cursor = self.cursor;
        while let Some(old) = self.old_puts.as_mut().filter(|old| old.noted < cursor) {
            let (noted, discarded) = (old.noted, self.history.events.discarded());
            if noted < discarded {
                old.skip(discarded);
                continue;
            }
            let Stretch { mut events, through } = match self.scan(noted).await {
                Err(Error::Compacted { through }) if through > noted => continue,
                stretch => stretch?,
            };
            events.retain(|event| event.seq <= cursor);
            self.filter_old_events(events, through.min(cursor));
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Notes the events of version 1 in a stretch, and gives what the subscriber is to be told.
    pub(super) fn filter_old_events(&mut self, events: Vec<Event>, through: Seq) -> Vec<Event> {
        let Some(old) = &mut self.old_puts else { return Vec::new() };
        let mut told = Vec::new();
        for event in events {
            let passes = self.filter.judge_body(&event) == Verdict::Passes;
            let may_have_matched = old.note(&event, passes);
            if passes {
                told.push(event);
            } else if may_have_matched && event.header().kind == "key.put" {
                told.push(event.with_kind(UNMATCHED));
            }
        }
        old.noted = through;
        self.old_puts.take_if(|old| through >= old.last);
        told
    }
}
