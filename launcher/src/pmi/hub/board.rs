//! The hub's copy of every run's exchange data, and its meetings. It does no I/O.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
};

use bytes::Bytes;
use forte_statemachine::{NodeName, RankSet, RunId};
use uuid::Uuid;

use crate::pmi::message::{FromHub, Key, Meeting, Progress, Query, ToHub};

/// How much an answer carries beyond what was asked. Ranks mostly read keys in order.
const READ_AHEAD_BYTES: usize = 64 << 10;

/// One run's shepherd on one node.
pub(in crate::pmi) type Shepherd = (RunId, NodeName);

/// Messages to send.
pub(in crate::pmi) type Post = Vec<(Shepherd, FromHub)>;

#[derive(Default)]
pub(in crate::pmi) struct Board {
    runs: HashMap<RunId, Shares>,
    meetings: HashMap<Uuid, Round>,
}

/// What one run's nodes have shared.
#[derive(Default)]
struct Shares {
    entries: BTreeMap<Key, Bytes>,
    /// The number of fences that each node has accounted for.
    progress: HashMap<NodeName, u32>,
    /// How many nodes have accounted for each number.
    tally: BTreeMap<u32, u32>,
    /// The least of them, once every node has spoken.
    floor: Option<u32>,
    exited: RankSet,
    waiting: HashMap<Key, Vec<(Shepherd, Query)>>,
}

/// The latest round of a meeting.
#[derive(Default)]
struct Round {
    number: u32,
    missing: BTreeMap<RunId, RankSet>,
    waiting: Vec<Shepherd>,
    /// The first round that failed. Every later one lacks the same rank.
    failed_from: Option<u32>,
}

impl Shares {
    fn advance(&mut self, node: NodeName, progress: Progress) {
        *self.tally.entry(progress.fences).or_default() += 1;
        if let Some(before) = self.progress.insert(node, progress.fences) {
            self.tally.entry(before).and_modify(|nodes| *nodes -= 1);
            self.tally.retain(|_, nodes| *nodes > 0);
        }
        if self.progress.len() >= progress.nodes as usize {
            self.floor = self.tally.keys().next().copied();
        }
    }

    /// Whether an answer now would be the right one, even if it is "absent".
    fn can_answer(&self, query: &Query) -> bool {
        match (&query.key, query.fences) {
            (key, 0) if self.entries.contains_key(key) => true,
            // With no fence to wait for, a rank may commit for as long as it lives.
            (Key::Rank(rank), 0) => self.exited.contains(*rank),
            (_, fences) => self.floor >= Some(fences),
        }
    }

    fn answer_or_hold(&mut self, from: Shepherd, query: Query, post: &mut Post) {
        if !self.can_answer(&query) {
            return self.waiting.entry(query.key.clone()).or_default().push((from, query));
        }
        let mut sent = 0;
        let entries = self.entries.range(&query.key..).take_while(|(key, value)| {
            let fits = sent == 0 || sent + value.len() <= READ_AHEAD_BYTES;
            sent += key.weight() + value.len();
            fits
        });
        let entries = entries.map(|(key, value)| (key.clone(), value.clone())).collect();
        post.push((from, FromHub::Fetched(query, entries)));
    }

    fn reconsider(&mut self, keys: Vec<Key>, post: &mut Post) {
        for key in keys {
            for (from, query) in self.waiting.remove(&key).into_iter().flatten() {
                self.answer_or_hold(from, query, post);
            }
        }
    }
}

impl Round {
    fn adjourn(&mut self, meeting: Uuid, complete: bool, post: &mut Post) {
        if !complete {
            self.failed_from.get_or_insert(self.number);
        }
        let message = FromHub::Adjourned { meeting, round: self.number, complete };
        post.extend(mem::take(&mut self.waiting).into_iter().map(|to| (to, message.clone())));
    }

    fn is_complete(&self) -> bool {
        self.missing.values().all(RankSet::is_empty)
    }

    fn misses(&self, run: RunId, ranks: &RankSet) -> bool {
        self.missing.get(&run).is_some_and(|missing| !missing.is_disjoint(ranks))
    }
}

impl Board {
    pub fn receive(&mut self, from: Shepherd, message: ToHub) -> Post {
        match message {
            ToHub::Share(entries, progress) => self.share(from, entries, progress),
            ToHub::Fetch(query) => self.fetch(from, query),
            ToHub::Arrive { meeting, round, ranks } => self.arrive(from, meeting, round, &ranks),
            ToHub::Exited(ranks) => self.exited(from.0, &ranks),
            ToHub::Call(..) => Post::new(),
        }
    }

    fn share(
        &mut self,
        (run, node): Shepherd,
        entries: Vec<(Key, Bytes)>,
        progress: Option<Progress>,
    ) -> Post {
        let shares = self.runs.entry(run).or_default();
        let mut changed: Vec<_> = entries.iter().map(|(key, _)| key.clone()).collect();
        shares.entries.extend(entries);
        let floor = shares.floor;
        if let Some(progress) = progress {
            shares.advance(node, progress);
        }
        if shares.floor != floor {
            changed = shares.waiting.keys().cloned().collect();
        }
        let mut post = Post::new();
        shares.reconsider(changed, &mut post);
        post
    }

    fn fetch(&mut self, from: Shepherd, query: Query) -> Post {
        let mut post = Post::new();
        self.runs.entry(query.run).or_default().answer_or_hold(from, query, &mut post);
        post
    }

    fn arrive(&mut self, from: Shepherd, meeting: Meeting, number: u32, ranks: &RankSet) -> Post {
        let Meeting { id, members } = meeting;
        let mut post = Post::new();
        let round = self.meetings.entry(id).or_default();
        // A node goes on to a round only when the one before is over.
        if number < round.number {
            let complete = round.failed_from.is_none_or(|failed| number < failed);
            return vec![(from, FromHub::Adjourned { meeting: id, round: number, complete })];
        }
        if number > round.number {
            round.adjourn(id, true, &mut post);
            (round.number, round.missing) = (number, members.clone());
        }
        round.missing.entry(from.0).and_modify(|missing| missing.subtract(ranks));
        round.waiting.push(from);
        let deserted = |run| self.runs.get(run).is_some_and(|it| round.misses(*run, &it.exited));
        let complete = round.is_complete();
        if complete || members.keys().any(deserted) {
            round.adjourn(id, complete, &mut post);
        }
        post
    }

    fn exited(&mut self, run: RunId, ranks: &RankSet) -> Post {
        let mut post = Post::new();
        let shares = self.runs.entry(run).or_default();
        let news = ranks.difference(&shares.exited);
        shares.exited.extend_with(ranks);
        shares.reconsider(news.iter().map(Key::Rank).collect(), &mut post);
        for (&id, round) in &mut self.meetings {
            if round.misses(run, &news) {
                round.adjourn(id, false, &mut post);
            }
        }
        post
    }

    /// Drops what is kept for a run that has ended, and releases whatever waits for it.
    ///
    /// Its ranks count as present at meetings: they may have come under an earlier leader.
    pub fn forget(&mut self, run: RunId) -> Post {
        let mut post = Post::new();
        let waiting = self.runs.remove(&run).map(|shares| shares.waiting).unwrap_or_default();
        for (from, query) in waiting.into_values().flatten() {
            post.push((from, FromHub::Fetched(query, Vec::new())));
        }
        self.meetings.retain(|&id, round| {
            if round.missing.remove(&run).is_some() && round.is_complete() {
                round.adjourn(id, true, &mut post);
            }
            !round.missing.is_empty()
        });
        post
    }
}
