//! Gathers a node's ranks for collective operations other than whole-job fences.

use std::{collections::HashMap, mem};

use forte_statemachine::{Rank, RankSet};
use uuid::Uuid;

use super::{Outbox, Outcome};
use crate::pmi::{
    message::{Failure, Meeting, ToHub},
    world::View,
};

/// The most distinct meetings, each of which is remembered for good.
const MAX_MEETINGS: usize = 1 << 20;

pub(super) struct Meetings<T> {
    view: View,
    /// Finished meetings stay, since a new hub may have to learn that this node came.
    known: HashMap<Uuid, Series<T>>,
}

/// The rounds of one meeting.
struct Series<T> {
    meeting: Meeting,
    /// The members on this node.
    local: RankSet,
    /// Whether there are any others.
    remote: bool,
    /// The current round, from 1.
    round: u32,
    /// The last round to which all local members came.
    attended: u32,
    present: RankSet,
    tickets: Vec<T>,
}

impl<T> Series<T> {
    fn arrival(&self) -> ToHub {
        let (meeting, ranks) = (self.meeting.clone(), self.local.clone());
        ToHub::Arrive { meeting, round: self.attended, ranks }
    }

    fn is_abandoned(&self, exited: &RankSet) -> bool {
        !self.local.difference(&self.present).is_disjoint(exited)
    }

    fn end_round(&mut self, complete: bool, out: &mut Outbox<T>) {
        self.round += 1;
        self.present = RankSet::new();
        let result = if complete { Ok(Outcome::Met) } else { Err(Failure::Abandoned) };
        out.settle(mem::take(&mut self.tickets), &result);
    }
}

impl<T> Meetings<T> {
    pub fn new(view: View) -> Self {
        Self { view, known: HashMap::new() }
    }

    pub fn next_round(&self, meeting: &Meeting) -> u32 {
        self.known.get(&meeting.id).map_or(1, |series| series.round)
    }

    pub fn join(
        &mut self,
        ticket: T,
        rank: Rank,
        meeting: Meeting,
        exited: &RankSet,
        out: &mut Outbox<T>,
    ) {
        let ours = meeting.members.get(&self.view.world.run);
        let Some(ours) = ours.filter(|ours| ours.contains(rank)).cloned() else {
            return out.settle([ticket], &Err(Failure::Invalid));
        };
        if self.known.len() >= MAX_MEETINGS && !self.known.contains_key(&meeting.id) {
            return out.settle([ticket], &Err(Failure::TooLarge));
        }
        let series = self.known.entry(meeting.id).or_insert_with(|| Series {
            local: ours.intersection(&self.view.local),
            remote: meeting.members.len() > 1 || !ours.is_subset(&self.view.local),
            meeting,
            round: 1,
            attended: 0,
            present: RankSet::new(),
            tickets: Vec::new(),
        });
        // PMIx forbids a rank to be in the same collective operation twice at once.
        if !series.present.insert(rank) {
            return out.settle([ticket], &Err(Failure::Invalid));
        }
        series.tickets.push(ticket);
        if series.present != series.local {
            if series.is_abandoned(exited) {
                series.end_round(false, out);
            }
        } else if series.remote {
            series.attended = series.round;
            out.send(series.arrival());
        } else {
            series.end_round(true, out);
        }
    }

    pub fn adjourn(&mut self, meeting: Uuid, round: u32, complete: bool, out: &mut Outbox<T>) {
        if let Some(series) = self.known.get_mut(&meeting).filter(|series| series.round == round) {
            series.end_round(complete, out);
        }
    }

    /// Fails the rounds that wait for a local rank that has exited.
    pub fn review(&mut self, exited: &RankSet, out: &mut Outbox<T>) {
        for series in self.known.values_mut() {
            if !series.tickets.is_empty() && series.is_abandoned(exited) {
                series.end_round(false, out);
            }
        }
    }

    /// Repeats even finished rounds: the old hub may not have released every other node.
    pub fn resend(&self, out: &mut Outbox<T>) {
        for series in self.known.values().filter(|series| series.attended > 0) {
            out.send(series.arrival());
        }
    }
}
