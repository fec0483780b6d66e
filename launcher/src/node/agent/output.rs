//! Keeps a node's output within its bound, and its shepherds told of that bound.

use std::time::{Duration, Instant};

use forte_statemachine::RunId;

use super::worker::{TICK, Worker, warn_unless_stored};
use crate::node::wire::ToShepherd;

/// How often the leader is asked how much history is kept, when there is nothing else to ask.
const HISTORY_CHECK: Duration = Duration::from_secs(5);

/// The least time between two questions to the leader, when room is short.
const URGENT_QUESTION: Duration = Duration::from_millis(100);

impl Worker {
    /// Lets go of readers that have left, and of output that may no longer be kept.
    pub(super) fn tend_output(&mut self, now: Instant) {
        if !self.spools.has_disk() {
            return self.spools.trim_memory();
        }
        for run in self.spools.holds.forget_silent(self.links.is_empty(), now) {
            self.flock.send(run, ToShepherd::Hold(self.spools.holds.oldest(run)));
        }
        self.spools.trim_memory();
        self.ask_leader(TICK / 2, now);
        let excess = self.spools.measure_room();
        self.make_room(excess);

        // Other programs move the bound all the time, mostly by little.
        let (room, told) = (self.spools.room(), self.told_room);
        if room.keep_free.abs_diff(told.keep_free) > told.keep_free / 128 {
            self.told_room = room;
            self.flock.send_to_all_busy(|| ToShepherd::Room(room));
        }
    }

    /// A shepherd lacks `bytes`, if `keep_free` must stay free.
    pub(super) fn find_room(&mut self, run: RunId, bytes: u64, keep_free: u64) {
        self.spools.measure_room();
        let room = self.spools.room();
        if room.keep_free != keep_free {
            self.flock.send(run, ToShepherd::Room(room));
        }
        // A job that has only just ended may be the one whose output should go first.
        if !self.ask_leader(URGENT_QUESTION, Instant::now()) {
            self.make_room(bytes.saturating_add(room.keep_free).saturating_sub(keep_free));
        }
    }

    /// Asks about jobs that may have ended, at most once in `period`. Says whether it did.
    fn ask_leader(&mut self, period: Duration, now: Instant) -> bool {
        let Some(jobs) = self.spools.question() else { return false };
        let period = if jobs.is_empty() { HISTORY_CHECK } else { period };
        if now - self.asked_leader < period {
            return false;
        }
        self.asked_leader = now;
        self.core.ask_which_ended(jobs);
        true
    }

    fn make_room(&mut self, bytes: u64) {
        if let Some(job) = self.spools.make_room(bytes).filter(|job| *job > self.ledger.expired) {
            self.ledger.expired = job;
            warn_unless_stored(self.ledger.store_header());
        }
    }
}
