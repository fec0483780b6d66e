//! Arriving at gates, and opening or failing them.

use super::Fold;
use crate::{
    Accepted, Arrival, Cause, Change, GateFailure, GateName, Limit, RankSet, Rejection, Round, Step,
};

impl Fold<'_> {
    /// One rank enters its next round of a user's gate.
    pub fn arrive(&mut self, arrival: Arrival) -> Result<Accepted, Rejection> {
        arrival.check()?;
        let Arrival { gate, rank, timeout, data, request } = arrival;
        let entered = |request| self.job.run.gates.get(&gate)?.round_entered_by(request);
        if let Some(round) = request.and_then(entered) {
            return Ok(Accepted::Round(self.job.attempt, round.number));
        }
        self.require_running()?;
        let ranks = RankSet::from(rank.0..rank.0.saturating_add(1));
        self.require_ranks(&ranks)?;

        let gates = &self.job.run.gates;
        let known = gates.get(&gate);
        Limit::Gates.require(known.is_some() || gates.len() < Limit::GATES)?;
        let round = known.map_or(0, |known| known.next_round_of(rank));
        Limit::Rounds.require(known.is_none_or(|known| {
            known.round(round).is_some() || known.rounds().len() < Limit::ROUNDS
        }))?;

        let deadline = timeout.map(|timeout| self.now + timeout);
        self.emit(Change::Arrived { gate, round, ranks, deadline, data, request });
        Ok(Accepted::Round(self.job.attempt, round))
    }

    /// Ranks reach one of MPI's gates, which have one round. Returns those that are new to it.
    pub(super) fn reach(&mut self, gate: GateName, ranks: &RankSet) -> RankSet {
        let ranks = self.job.run.gates.yet_to_arrive(&gate, ranks);
        if !ranks.is_empty() {
            let (deadline, data, request) = (None, None, None);
            self.emit(Change::Arrived {
                gate,
                round: 0,
                ranks: ranks.clone(),
                deadline,
                data,
                request,
            });
        }
        ranks
    }

    /// Opens the rounds that are complete, and fails those that miss a rank that is gone.
    pub(super) fn settle_gates(&mut self) {
        let (size, gates) = (self.job.size(), &self.job.run.gates);
        let gone = gates.arrived(&GateName::Terminated);
        let mut settled = Vec::new();
        for (gate, round) in gates.waiting().filter(|(gate, _)| **gate != GateName::Terminated) {
            // An older round has been checked against all that went before.
            let suspects = if round.since < self.now { Some(&self.exited) } else { gone };
            if round.arrived.len() == size && !self.job.held.contains(gate) {
                settled.push((gate.clone(), round.number, None));
            } else if let Some(gone) = suspects.filter(|gone| !gone.is_subset(&round.arrived)) {
                let failure = GateFailure { missing: round.missing(size), timed_out: false };
                settled.push((
                    gate.clone(),
                    round.number,
                    Some((failure, gone.difference(&round.arrived))),
                ));
            }
        }
        for (gate, round, failed) in settled {
            let Some((failure, deserters)) = failed else {
                self.emit(Change::Opened { gate, round });
                continue;
            };
            self.emit(Change::GateFailed { gate: gate.clone(), round, failure });
            // The ranks inside an MPI fence would wait for ever, even in a job that keeps going.
            let run = &self.job.run;
            if matches!(gate, GateName::Fence(_)) && run.step == Step::Launch && run.stop.is_none()
            {
                self.fail(Cause::Deserted { gate }, deserters, "");
            }
        }
    }

    /// Fails the waiting rounds that are `doomed`. `terminated` never fails.
    pub(super) fn fail_rounds(&mut self, timed_out: bool, doomed: impl Fn(&Round) -> bool) {
        let size = self.job.size();
        let failed: Vec<_> = (self.job.run.gates.waiting())
            .filter(|(gate, round)| **gate != GateName::Terminated && doomed(round))
            .map(|(gate, round)| Change::GateFailed {
                gate: gate.clone(),
                round: round.number,
                failure: GateFailure { missing: round.missing(size), timed_out },
            })
            .collect();
        failed.into_iter().for_each(|change| self.emit(change));
    }
}
