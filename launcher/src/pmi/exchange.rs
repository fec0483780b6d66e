//! One node's part in a job's start-up, whichever protocol its ranks speak. It does no I/O.
//!
//! An operation that may have to wait carries a ticket of the caller's choosing, which comes back
//! exactly once with the operation's outcome.

mod meetings;
mod store;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    mem,
};

use bytes::Bytes;
use forte_statemachine::{Rank, RankSet, RunId};
use uuid::Uuid;

use self::{meetings::Meetings, store::Store};
use super::{
    Notice, Upstream,
    message::{Answer, Call, Failure, FromHub, Key, Meeting, ToHub},
    world::View,
};

/// Something that a rank waits for.
#[derive(Debug, PartialEq)]
pub(super) enum Operation {
    /// The next whole-job fence.
    Fence,
    Meet(Meeting),
    Get {
        run: RunId,
        key: Key,
        /// Wait for the value even if no fence has promised it.
        patient: bool,
    },
    Call(Call),
}

/// The result of a successful [`Operation`].
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Outcome {
    /// The fence or meeting is over.
    Met,
    Value(Bytes),
    Answer(Answer),
}

/// What the exchange has produced and its owner has yet to take.
pub(super) struct Outbox<T> {
    pub notices: Vec<Notice>,
    pub outcomes: Vec<(T, Result<Outcome, Failure>)>,
}

impl<T> Default for Outbox<T> {
    fn default() -> Self {
        Self { notices: Vec::new(), outcomes: Vec::new() }
    }
}

impl<T> Outbox<T> {
    fn send(&mut self, message: ToHub) {
        self.notices.push(Notice::Hub(Upstream(message)));
    }

    fn settle(&mut self, tickets: impl IntoIterator<Item = T>, result: &Result<Outcome, Failure>) {
        self.outcomes.extend(tickets.into_iter().map(|ticket| (ticket, result.clone())));
    }
}

pub(super) struct Exchange<T> {
    view: View,
    /// Other jobs that this one has dealt with.
    others: HashMap<RunId, View>,
    store: Store<T>,
    meetings: Meetings<T>,
    /// How many whole-job fences each rank has entered.
    entered: HashMap<Rank, u32>,
    /// Those who wait at each fence that is still shut.
    fences: BTreeMap<u32, Vec<T>>,
    fences_open: u32,
    calls: HashMap<Uuid, (Call, Rank, T)>,
    calls_made: u64,
    exited: RankSet,
    exits_unsent: bool,
    out: Outbox<T>,
}

impl<T> Exchange<T> {
    pub fn new(view: View) -> Self {
        Self {
            store: Store::new(view.clone()),
            meetings: Meetings::new(view.clone()),
            view,
            others: HashMap::new(),
            entered: HashMap::new(),
            fences: BTreeMap::new(),
            fences_open: 0,
            calls: HashMap::new(),
            calls_made: 0,
            exited: RankSet::new(),
            exits_unsent: false,
            out: Outbox::default(),
        }
    }

    /// This job.
    pub fn view(&self) -> &View {
        &self.view
    }

    /// This job, or another that a call has described.
    pub fn view_of(&self, run: RunId) -> Option<&View> {
        if run == self.view.world.run { Some(&self.view) } else { self.others.get(&run) }
    }

    pub fn notify(&mut self, notice: Notice) {
        self.out.notices.push(notice);
    }

    pub fn abort(&mut self, rank: Rank, code: i32, message: &[u8]) {
        // Open MPI 4 and MPICH 5 put these in place of a message, having printed their own.
        let message = if matches!(message, b"N/A" | b"abort") { &[] } else { message };
        self.notify(Notice::Abort { rank, code, message: String::from_utf8_lossy(message).into() });
    }

    pub fn initialize(&mut self, rank: Rank) {
        self.exited.remove(rank);
        if self.view.world.layout.nodes > 1 {
            self.start_sharing();
        }
        self.notify(Notice::Initialized(rank));
    }

    /// Stores a value, as ranks on this node and on others will see it.
    pub fn put(&mut self, key: Key, near: Bytes, far: Bytes) -> Result<(), Failure> {
        self.store.put(key, near, far, &mut self.out)
    }

    /// The number of the round that `rank` would join if it came to a meeting now.
    pub fn next_round(&self, meeting: &Meeting) -> u32 {
        self.meetings.next_round(meeting)
    }

    pub fn start(&mut self, ticket: T, rank: Rank, operation: Operation) {
        match operation {
            Operation::Fence => self.fence(ticket, rank),
            Operation::Meet(meeting) => self.meet(ticket, rank, meeting),
            Operation::Get { run, key, patient } => {
                self.store.get(ticket, run, key, patient, &self.exited, &mut self.out);
            }
            Operation::Call(call) => {
                self.calls_made += 1;
                let name = format!("{} {rank} {}", self.view.world.namespace(), self.calls_made);
                let id = Uuid::new_v5(&Uuid::nil(), name.as_bytes());
                self.out.send(ToHub::Call(id, call.clone()));
                self.calls.insert(id, (call, rank, ticket));
            }
        }
    }

    fn fence(&mut self, ticket: T, rank: Rank) {
        let entered = self.entered.entry(rank).or_default();
        *entered += 1;
        let number = *entered;
        self.notify(Notice::Fence { number, rank });
        if number <= self.fences_open {
            self.out.settle([ticket], &Ok(Outcome::Met));
            return;
        }
        let waiting = self.fences.entry(number).or_default();
        waiting.push(ticket);
        if waiting.len() == self.view.local.len() as usize {
            self.store.complete_up_to(number);
        }
    }

    fn meet(&mut self, ticket: T, rank: Rank, meeting: Meeting) {
        if meeting.members.len() > 1 {
            self.start_sharing();
        }
        // What the members wrote must reach the hub before the meeting can end.
        self.store.flush(&mut self.out);
        self.meetings.join(ticket, rank, meeting, &self.exited, &mut self.out);
    }

    fn start_sharing(&mut self) {
        if !self.store.is_shared() {
            self.store.share_all(&mut self.out);
        }
    }

    /// Releases the ranks at fences up to `count`.
    pub fn open_fences(&mut self, count: u32) {
        if count > self.fences_open {
            self.fences_open = count;
            self.store.pass_fences(count, &mut self.out);
            while let Some(fence) = self.fences.first_entry().filter(|it| *it.key() <= count) {
                self.out.settle(fence.remove(), &Ok(Outcome::Met));
            }
        }
    }

    /// Fails whatever waits for `rank`.
    pub fn rank_exited(&mut self, rank: Rank) {
        self.exited.insert(rank);
        self.store.give_up_on(rank, &mut self.out);
        self.meetings.review(&self.exited, &mut self.out);
        self.exits_unsent = !self.exited.is_empty();
    }

    pub fn have_all_exited(&self) -> bool {
        self.view.local.is_subset(&self.exited)
    }

    pub fn deliver(&mut self, message: FromHub) {
        match message {
            FromHub::Fetched(query, entries) => self.store.fetched(&query, entries, &mut self.out),
            FromHub::Adjourned { meeting, round, complete } => {
                self.store.expire_cache();
                self.meetings.adjourn(meeting, round, complete, &mut self.out);
            }
            FromHub::Answer(id, answer) => {
                if let Ok(Answer::Job(view)) = &answer {
                    self.others.insert(view.world.run, view.clone());
                }
                let Some((_, rank, ticket)) = self.calls.remove(&id) else { return };
                if let Err(failure @ Failure::NotStarted(_)) = &answer {
                    self.notify(Notice::Remark(rank, failure.to_string()));
                }
                self.out.settle([ticket], &answer.map(Outcome::Answer));
            }
        }
    }

    /// Tells the hub everything again.
    pub fn resend(&mut self) {
        self.store.resend(&mut self.out);
        self.meetings.resend(&mut self.out);
        self.exits_unsent = !self.exited.is_empty();
        for (&id, (call, ..)) in &self.calls {
            self.out.send(ToHub::Call(id, call.clone()));
        }
    }

    pub fn take_outcomes(&mut self) -> Vec<(T, Result<Outcome, Failure>)> {
        mem::take(&mut self.out.outcomes)
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.store.flush(&mut self.out);
        if self.store.is_shared() && mem::take(&mut self.exits_unsent) {
            self.out.send(ToHub::Exited(self.exited.clone()));
        }
        mem::take(&mut self.out.notices)
    }
}
