//! Deciding what a fact means for one job.
//!
//! A decision reads the job and emits events; [`Job::evolve`] applies each at once, so the next
//! line sees it. A fact is checked before anything is emitted, so a rejection changes nothing.
//! Whatever the fact, [`Fold::progress`] then takes every step that has become possible.

mod commands;
mod gates;
mod reports;
#[cfg(test)]
mod tests;
mod version;

use std::{collections::BTreeSet, sync::Arc};

pub(crate) use self::version::Version;
use crate::{
    Cause, Change, Exit, Exited, Failure, GateName, GateState, Job, JobEvent, JobState, NodeName,
    Rank, RankSet, Rejection, Signal, Span, Step, Stop, Summary, Time,
    placement::{MAX_RANKS, NodeShare, Placement},
};

/// One job, while one fact is applied to it.
pub(crate) struct Fold<'a> {
    job: &'a mut Job,
    now: Time,
    /// The rules to follow.
    #[allow(dead_code, reason = "no rule differs between the versions yet")]
    version: Version,
    events: Vec<JobEvent>,
    /// What the job held before, noted only if that changes.
    footprint: Option<Footprint>,
    /// The ranks that this fact has ended.
    exited: RankSet,
}

/// A job's claims on nodes.
pub(crate) struct Footprint {
    pub holdings: Vec<NodeShare>,
    pub nodes: BTreeSet<NodeName>,
}

impl Footprint {
    pub fn of(job: &Job) -> Self {
        let nodes = job.run.shares.keys().filter(|_| job.ended.is_none());
        Self { holdings: job.holdings(), nodes: nodes.cloned().collect() }
    }
}

impl<'a> Fold<'a> {
    pub fn new(job: &'a mut Job, now: Time, version: Version) -> Self {
        Self { job, now, version, events: Vec::new(), footprint: None, exited: RankSet::default() }
    }

    /// The events, and the job's earlier footprint if it has changed.
    pub fn finish(self) -> (Vec<JobEvent>, Option<Footprint>) {
        (self.events, self.footprint)
    }

    pub fn emit(&mut self, change: Change) {
        if change.moves_resources() {
            self.footprint.get_or_insert_with(|| Footprint::of(self.job));
        }
        if let Change::Exited { exited, .. } = &change {
            self.exited.extend_with(&exited.ranks);
        }
        let (job, attempt) = (self.job.id, self.job.attempt);
        self.job.evolve(self.now, &change);
        self.events.push(JobEvent { change, job, attempt });
    }

    pub fn allocate(&mut self, placement: Arc<Placement>) -> Result<(), Rejection> {
        if !self.job.is_queued() || !places_each_rank_once(&placement) {
            return Err(Rejection::Outdated);
        }
        self.emit(Change::Allocated { placement });
        Ok(())
    }

    pub fn relocate(
        &mut self,
        rank: Rank,
        incarnation: u32,
        seat: NodeShare,
    ) -> Result<(), Rejection> {
        let run = &self.job.run;
        let awaited = run.homeless.contains(rank) && self.job.incarnation(rank) == incarnation;
        let usable = run.shares.get(&seat.node).is_none_or(|share| !share.abandoned);
        if !awaited || !usable || !seat.ranks.iter().eq([rank]) {
            return Err(Rejection::Outdated);
        }
        self.emit(Change::Relocated { rank, seat });
        Ok(())
    }

    pub fn delay(&mut self, reason: String) {
        if self.job.is_queued() && self.job.run.waiting.as_ref() != Some(&reason) {
            self.emit(Change::Waiting { reason });
        }
    }

    pub fn refuse(&mut self, code: String, reason: String) {
        if self.job.is_queued() || !self.job.run.homeless.is_empty() {
            self.fail(Cause::Unplaceable { code }, RankSet::default(), reason);
        }
    }

    pub fn child_ended(&mut self, child: &Job) {
        self.emit(Change::ChildEnded { child: child.id });
        let counts = !child.spec.beside && !self.job.spec.ending.children_separately;
        // A child that never got going failed its spawn call, which the parent may handle.
        let got_going = child.run.gates.state(&GateName::Launched) == Some(GateState::Open);
        if let (JobState::Failed, code) = child.verdict()
            && counts
            && got_going
        {
            self.fail(Cause::ChildFailed { child: child.id, code }, RankSet::default(), "");
        }
    }

    /// Acts on every deadline that has passed.
    pub fn expire(&mut self) {
        let now = self.now;
        let passed = move |deadline: Option<Time>| deadline.is_some_and(|at| at <= now);
        if passed(self.job.time_limit()) {
            self.fail(Cause::Timeout, RankSet::default(), "");
        }
        if let Some((_, gate)) = self.job.startup_limit().filter(|(at, _)| *at <= now) {
            let late = self.job.run.gates.yet_to_arrive(&gate, &(0..self.job.size()).into());
            self.fail(Cause::StartupTimeout { gate }, late, "");
        }
        if passed(self.job.hold_limit()) {
            self.cancel(None);
        }
        self.expire_children();
        self.fail_rounds(true, |round| passed(round.deadline));
    }

    /// Cancels the children that have outlived the job's ranks for too long.
    fn expire_children(&mut self) {
        // Version 1 always had a limit, and passing it was no failure.
        let is_version_1 = self.version < Version::V2;
        let ending = &self.job.spec.ending;
        let timeout = ending.child_timeout.or(is_version_1.then_some(Span::from_secs(60)));
        let fails = !is_version_1 && !ending.children_separately;
        if self.job.child_limit(timeout).is_some_and(|at| at <= self.now) {
            self.emit(Change::ChildrenExpired);
            if fails {
                self.fail(Cause::ChildTimeout, RankSet::default(), "");
            }
        }
    }

    /// Records a failure of ranks anywhere.
    fn fail(&mut self, cause: Cause, ranks: RankSet, detail: impl Into<String>) {
        let nodes = self.job.nodes_of(&ranks).map(|(node, _)| node.clone()).collect();
        self.record(Failure { cause, ranks, nodes, detail: detail.into() });
    }

    /// Records a failure, and stops the job unless it may keep going.
    fn record(&mut self, failure: Failure) {
        let keeps_going = self.job.spec.ending.keep_going && failure.cause.spares_others();
        let timed_out = matches!(failure.cause, Cause::Timeout | Cause::StartupTimeout { .. });
        self.emit(Change::Faulted { failure });
        if !keeps_going || self.job.run.step != Step::Launch {
            self.stop(Stop { signal: self.job.spec.ending.signal, timed_out });
        }
    }

    /// Orders every rank to end. Only SIGKILL overrides an earlier order.
    fn stop(&mut self, stop: Stop) {
        let escalates =
            |earlier: Stop| stop.signal == Signal::KILL && earlier.signal != Signal::KILL;
        if self.job.run.stop.is_none_or(escalates) {
            self.emit(Change::Stopping { stop });
        }
    }

    /// Takes every step that the job can now take.
    pub fn progress(&mut self) {
        if self.may_leave(Step::Allocate) {
            self.emit(Change::Mapped);
        }
        self.settle_gates();
        let mapped = self.job.run.gates.state(&GateName::Mapped) == Some(GateState::Open);
        if mapped && self.may_leave(Step::Map) {
            self.emit(Change::Launching);
        }
        self.write_off_unstarted();

        let run = &self.job.run;
        let gone = run.gates.arrived(&GateName::Terminated).map_or(0, RankSet::len);
        let is_over = run.step == Step::Launch || run.stop.is_some();
        if run.step < Step::Terminate && is_over && gone == self.job.size() {
            self.fail_rounds(false, |_| true);
            if self.job.run.leftovers.is_empty() {
                self.fail_if_output_was_lost();
                self.emit(Change::Opened { gate: GateName::Terminated, round: 0 });
            } else if !self.job.run.ranks_ended {
                self.emit(Change::RanksEnded);
            }
        }
        if self.job.run.step == Step::Terminate && self.job.live_children.is_empty() {
            self.conclude();
        }
    }

    fn may_leave(&self, step: Step) -> bool {
        self.job.run.step == step && self.job.limit > step && self.job.run.stop.is_none()
    }

    /// Ends the ranks that are to stop, but that no shepherd has been given.
    fn write_off_unstarted(&mut self) {
        let run = &self.job.run;
        let doomed = match run.stop {
            Some(_) => run.homeless.clone(),
            None => run.homeless.intersection(&run.cancelled),
        };
        let mut unstarted: Vec<(NodeName, RankSet)> = doomed
            .iter()
            .filter_map(|rank| {
                Some((run.restarted.get(&rank)?.node.clone(), [rank].into_iter().collect()))
            })
            .collect();
        if run.stop.is_some() && run.step < Step::Launch {
            let shares = run.shares.iter().filter(|(_, share)| !share.live.is_empty());
            unstarted.extend(shares.map(|(node, share)| (node.clone(), share.live.clone())));
        }
        if unstarted.is_empty() {
            return;
        }
        for (node, ranks) in unstarted {
            let exited = Exited { stopped: true, ..Exited::new(ranks, Exit::NeverStarted) };
            self.emit(Change::Exited { node, exited, output_bytes: None });
        }
        self.settle_gates();
    }

    /// With ranks and children gone, restarts the job or ends it.
    fn conclude(&mut self) {
        if self.job.will_restart() {
            let after = self.now + self.job.spec.recovery.delay(self.job.restarts);
            self.emit(Change::Restarting { after, counted: !self.job.suffered_an_outage() });
        } else if self.job.limit == Step::Deallocate || self.job.started.is_none() {
            let (state, exit_code) = self.job.verdict();
            let ended = Some(self.now);
            let summary =
                Summary { state, exit_code: Some(exit_code), ended, ..self.job.summary() };
            self.emit(Change::Ended { state, exit_code, summary: summary.into() });
        }
    }
}

/// The rest of the fold relies on this, so it is checked rather than trusted.
fn places_each_rank_once(placement: &Placement) -> bool {
    let size: u64 = placement.app_sizes.iter().copied().map(u64::from).sum();
    let mut ranges: Vec<_> = placement.shares.iter().flat_map(|s| s.ranks.ranges()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    let end = ranges.iter().try_fold(0, |next, range| (range.start == next).then_some(range.end));
    let nodes: BTreeSet<_> = placement.shares.iter().map(|s| &s.node).collect();
    (1..=MAX_RANKS.into()).contains(&size)
        && end.map(u64::from) == Some(size)
        && nodes.len() == placement.shares.len()
}
