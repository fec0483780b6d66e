//! The data that a node's ranks have written, and what it has fetched of everyone else's.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
};

use bytes::Bytes;
use forte_statemachine::{Rank, RankSet, RunId};

use super::{Outbox, Outcome};
use crate::pmi::{
    message::{Failure, Key, Progress, Query, ToHub},
    world::View,
};

/// The most that a node's ranks may write in all.
const MAX_SHARE_BYTES: usize = 256 << 20;
/// A message to the hub is cut once it passes this.
const BATCH_BYTES: usize = 1 << 20;

/// A value as ranks on this node see it, and as others do.
struct Written {
    near: Bytes,
    far: Bytes,
}

pub(super) struct Store<T> {
    view: View,
    own: HashMap<Key, Written>,
    own_bytes: usize,
    /// Whether the hub gets a copy. A job that keeps to itself on one node needs none.
    shared: bool,
    unsent: BTreeSet<Key>,
    /// Every local rank has entered this many fences.
    fences_entered: u32,
    progress_unsent: bool,
    fences_passed: u32,
    /// Others' values. They may be rewritten between collective operations, which empty it.
    cache: HashMap<(RunId, Key), Bytes>,
    epoch: u64,
    /// Those who wait for a local rank's first commit.
    awaiting_commit: HashMap<Rank, Vec<T>>,
    awaiting_hub: HashMap<Query, Vec<T>>,
}

impl<T> Store<T> {
    pub fn new(view: View) -> Self {
        Self {
            view,
            own: HashMap::new(),
            own_bytes: 0,
            shared: false,
            unsent: BTreeSet::new(),
            fences_entered: 0,
            progress_unsent: false,
            fences_passed: 0,
            cache: HashMap::new(),
            epoch: 0,
            awaiting_commit: HashMap::new(),
            awaiting_hub: HashMap::new(),
        }
    }

    pub fn put(
        &mut self,
        key: Key,
        near: Bytes,
        far: Bytes,
        out: &mut Outbox<T>,
    ) -> Result<(), Failure> {
        let weight = |value: &Written| key.weight() + value.near.len() + value.far.len();
        let value = Written { near, far };
        let total = self.own_bytes + weight(&value) - self.own.get(&key).map_or(0, weight);
        if total > MAX_SHARE_BYTES {
            return Err(Failure::TooLarge);
        }
        self.own_bytes = total;
        if let Key::Rank(rank) = key
            && let Some(waiting) = self.awaiting_commit.remove(&rank)
        {
            out.settle(waiting, &Ok(Outcome::Value(value.near.clone())));
        }
        if self.shared {
            self.unsent.insert(key.clone());
        }
        self.own.insert(key, value);
        Ok(())
    }

    pub fn get(
        &mut self,
        ticket: T,
        run: RunId,
        key: Key,
        patient: bool,
        exited: &RankSet,
        out: &mut Outbox<T>,
    ) {
        let ours = run == self.view.world.run;
        let written = self.own.get(&key).filter(|_| ours).map(|value| &value.near);
        if let Some(value) = written.or_else(|| self.cache.get(&(run, key.clone()))) {
            return out.settle([ticket], &Ok(Outcome::Value(value.clone())));
        }
        let fences = if ours { self.fences_passed } else { 0 };
        let elsewhere = !ours || self.view.world.layout.nodes > 1;
        if let Key::Rank(rank) = key
            && ours
            && self.view.local.contains(rank)
        {
            if patient && fences == 0 && !exited.contains(rank) {
                return self.awaiting_commit.entry(rank).or_default().push(ticket);
            }
        } else if elsewhere && (patient || self.epoch > 0) {
            // An impatient rank is owed only what a fence or meeting has promised.
            let query = Query { run, key, fences, epoch: self.epoch };
            let waiting = self.awaiting_hub.entry(query.clone()).or_default();
            if waiting.is_empty() {
                out.send(ToHub::Fetch(query));
            }
            return waiting.push(ticket);
        }
        out.settle([ticket], &Err(Failure::NotFound));
    }

    pub fn fetched(&mut self, query: &Query, entries: Vec<(Key, Bytes)>, out: &mut Outbox<T>) {
        let value = entries.iter().find(|(key, _)| *key == query.key);
        let result = value.map(|(_, value)| Outcome::Value(value.clone())).ok_or(Failure::NotFound);
        out.settle(self.awaiting_hub.remove(query).into_iter().flatten(), &result);
        if query.epoch == self.epoch {
            self.cache.extend(entries.into_iter().map(|(key, value)| ((query.run, key), value)));
        }
    }

    /// Answers those who wait for a rank that will commit nothing.
    pub fn give_up_on(&mut self, rank: Rank, out: &mut Outbox<T>) {
        let waiting = self.awaiting_commit.remove(&rank);
        out.settle(waiting.into_iter().flatten(), &Err(Failure::NotFound));
    }

    /// Notes that every local rank has entered this fence.
    pub fn complete_up_to(&mut self, fence: u32) {
        self.fences_entered = fence;
        self.progress_unsent = true;
    }

    pub fn pass_fences(&mut self, count: u32, out: &mut Outbox<T>) {
        self.fences_passed = count;
        self.expire_cache();
        let waiting = mem::take(&mut self.awaiting_commit).into_values();
        out.settle(waiting.flatten(), &Err(Failure::NotFound));
    }

    pub fn expire_cache(&mut self) {
        self.cache.clear();
        self.epoch += 1;
    }

    pub fn is_shared(&self) -> bool {
        self.shared
    }

    pub fn share_all(&mut self, out: &mut Outbox<T>) {
        self.shared = true;
        self.unsent = self.own.keys().cloned().collect();
        self.progress_unsent = true;
        self.flush(out);
    }

    /// Sends the hub what it has not had yet.
    pub fn flush(&mut self, out: &mut Outbox<T>) {
        if !self.shared || (self.unsent.is_empty() && !self.progress_unsent) {
            return;
        }
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        for key in mem::take(&mut self.unsent) {
            if batch_bytes > BATCH_BYTES {
                out.send(ToHub::Share(mem::take(&mut batch), None));
                batch_bytes = 0;
            }
            if let Some(value) = self.own.get(&key) {
                batch_bytes += key.weight() + value.far.len();
                batch.push((key, value.far.clone()));
            }
        }
        self.progress_unsent = false;
        let nodes = self.view.world.layout.nodes;
        out.send(ToHub::Share(batch, Some(Progress { fences: self.fences_entered, nodes })));
    }

    pub fn resend(&mut self, out: &mut Outbox<T>) {
        if self.shared {
            self.share_all(out);
        }
        for query in self.awaiting_hub.keys() {
            out.send(ToHub::Fetch(query.clone()));
        }
    }
}
