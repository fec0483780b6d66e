//! Attached readers' claims on output that they have yet to receive.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use forte_statemachine::RunId;
use uuid::Uuid;

use crate::node::Hold;

/// How long a silent reader keeps its claim. Time without any server does not count.
const READER_TIMEOUT: Duration = Duration::from_secs(30);

/// Stands for the reader that a job was submitted with, until that reader's first call.
const EXPECTED_READER: Uuid = Uuid::nil();

/// For each reader of each run: its offset, and when it was last heard.
#[derive(Debug, Default)]
pub(in crate::node::agent) struct Holds(BTreeMap<RunId, BTreeMap<Uuid, (u64, Instant)>>);

impl Holds {
    /// Keeps all of a run's output for a reader that is yet to call.
    pub fn expect_reader(&mut self, run: RunId, now: Instant) {
        self.0.entry(run).or_insert_with(|| [(EXPECTED_READER, (0, now))].into());
    }

    /// Notes a reader's claim, which only ever moves forwards.
    pub fn claim(&mut self, run: RunId, Hold { reader, offset }: Hold, now: Instant) {
        let readers = self.0.entry(run).or_default();
        readers.remove(&EXPECTED_READER);
        let earlier = readers.get(&reader).map_or(0, |(offset, _)| *offset);
        readers.insert(reader, (offset.max(earlier), now));
    }

    /// The oldest offset that any reader needs.
    pub fn oldest(&self, run: RunId) -> Option<u64> {
        self.0.get(&run)?.values().map(|(offset, _)| *offset).min()
    }

    /// A reader has been given the end of the spool.
    pub fn release(&mut self, run: RunId, reader: Uuid) {
        if let Some(readers) = self.0.get_mut(&run) {
            readers.remove(&reader);
            if readers.is_empty() {
                self.0.remove(&run);
            }
        }
    }

    pub fn release_all(&mut self, run: RunId) {
        self.0.remove(&run);
    }

    /// Forgets readers that have been silent for too long, and returns the runs that they held.
    /// While `cut_off` from every server, no reader can speak, so their time starts afresh.
    pub fn forget_silent(&mut self, cut_off: bool, now: Instant) -> Vec<RunId> {
        let mut changed = Vec::new();
        self.0.retain(|run, readers| {
            if cut_off {
                readers.values_mut().for_each(|(_, heard)| *heard = now);
            }
            let before = readers.len();
            readers.retain(|_, (_, heard)| now - *heard <= READER_TIMEOUT);
            if readers.len() < before {
                changed.push(*run);
            }
            !readers.is_empty()
        });
        changed
    }
}

#[cfg(test)]
mod tests {
    use forte_statemachine::{Attempt, JobId};

    use super::*;

    #[test]
    fn a_silent_reader_loses_its_claim_but_not_while_the_servers_are_away() {
        let (mut holds, start) = (Holds::default(), Instant::now());
        let run = RunId { job: JobId(1), attempt: Attempt(0) };
        holds.expect_reader(run, start);
        holds.claim(run, Hold { reader: Uuid::max(), offset: 9 }, start);
        assert_eq!(holds.forget_silent(true, start + 2 * READER_TIMEOUT), []);
        assert_eq!(holds.forget_silent(false, start + 3 * READER_TIMEOUT), []);
        assert_eq!(holds.oldest(run), Some(9));
        assert_eq!(holds.forget_silent(false, start + 4 * READER_TIMEOUT), [run]);
        assert_eq!(holds.oldest(run), None);
    }
}
