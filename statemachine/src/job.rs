//! A job: the sum of its events.
//!
//! Nothing here decides anything. [`evolve`] applies an event, and is the only code that changes a
//! job, so replaying history gives exactly what the live fold had.

mod evolve;
mod output;
mod procs;
mod summary;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::{
    output::NodeOutput,
    procs::{Proc, ProcState},
    summary::{JobState, Summary},
};
use crate::{
    Attempt, Cause, Directive, Exit, Exited, Failure, GateName, GateState, Gates, Incarnation,
    JobId, JobSpec, NodeName, Rank, RankRecovery, RankSet, Rejection, RunId, Signal, Signalled,
    Span, Step, Stop, Time,
    placement::{NodeShare, Placement},
    spec::is_default,
};

/// A job, live or ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// Its id.
    pub id: JobId,
    /// Tells it from the job with the same id in another cluster or standalone run.
    pub uuid: Uuid,
    /// What was asked for, without the environment.
    pub spec: Arc<JobSpec>,
    /// The current attempt's number.
    pub attempt: Attempt,
    /// The current attempt.
    pub run: Run,
    /// The last step that it may take.
    pub limit: Step,
    /// When it was submitted.
    pub submitted: Time,
    /// When it was first launched.
    pub started: Option<Time>,
    /// When it ended.
    pub ended: Option<Time>,
    /// The signal with which a user ended it, unless a failure came first.
    pub cancelled: Option<Signal>,
    /// The gates that are still held.
    pub held: BTreeSet<GateName>,
    /// How many restarts have counted against its limit.
    pub restarts: u32,
    /// Where the next attempt should resume.
    pub checkpoint: Option<String>,
    /// The attempts before this one.
    pub earlier: Vec<EarlierRun>,
    /// The last placement of an earlier attempt, which the next should keep if it can.
    pub previous: Option<Arc<Placement>>,
    /// The node from which the mapping of its next child goes on.
    pub bookmark: Option<NodeName>,
    /// Every child that it has had.
    pub children: Vec<JobId>,
    /// Those that have not ended.
    pub live_children: BTreeSet<JobId>,
    /// The first node on which a filter was killed, in any attempt, and the ranks that were there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) lost_output: Option<(NodeName, RankSet)>,
}

/// One attempt of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The last step that it has taken.
    pub step: Step,
    /// It is not to be placed before this.
    pub not_before: Time,
    /// Why it has not been placed, once the head has tried.
    pub waiting: Option<String>,
    /// Where its ranks were first placed.
    pub placement: Option<Arc<Placement>>,
    /// Each node that has, or had, any of its ranks.
    pub shares: BTreeMap<NodeName, Share>,
    /// Its gates.
    pub gates: Gates,
    /// What has gone wrong. The first decides the exit status.
    pub failures: Vec<Failure>,
    /// The order to end every rank.
    pub stop: Option<Stop>,
    /// Whether the ranks are kept from executing.
    pub suspended: bool,
    /// The ranks that were told to end.
    pub cancelled: RankSet,
    /// The ranks that have restarted.
    pub restarted: BTreeMap<Rank, Restarted>,
    /// The ranks that wait for a new node.
    pub homeless: RankSet,
    /// The port that rank 0's node has reserved, in a PyTorch job of several nodes.
    pub master_port: Option<u16>,
    /// The nodes on which it waits for processes that its ranks left running.
    #[serde(default, skip_serializing_if = "is_default")]
    pub leftovers: BTreeSet<NodeName>,
    /// Every rank has exited, and only those processes have kept it from ending.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ranks_ended: bool,
    /// Each rank's process id, or 0 until its incarnation has started.
    pids: Vec<u32>,
    signals: Vec<Signalled>,
    pub(crate) children_expired: bool,
    child_ended: Time,
}

/// A run's part of one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// Its index in the placement, unless all of its ranks moved here later.
    index: Option<usize>,
    /// The ranks that are here now, or ended here.
    pub ranks: RankSet,
    /// Those that have not ended.
    pub live: RankSet,
    /// How the others ended.
    pub exits: Vec<Exited>,
    /// Nothing more is expected from the node.
    pub abandoned: bool,
    /// The size of its output when last nothing ran here.
    #[serde(default)]
    output_bytes: Option<u64>,
}

/// A rank past its first incarnation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restarted {
    /// Its incarnation.
    pub incarnation: u32,
    /// The node that it is on or, while it is homeless, that it left.
    pub node: NodeName,
    /// The node that it was on before that.
    pub left: Option<NodeName>,
    /// Its place on `node`, if it has ever moved.
    pub seat: Option<NodeShare>,
    /// Restarts on this node that counted against its limit.
    pub local: u32,
    /// Moves that counted against its limit.
    pub global: u32,
    delay: Span,
}

/// What is kept of an attempt that is over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EarlierRun {
    /// The nodes that hold its output.
    pub nodes: Vec<NodeName>,
    /// What is known of each one's output.
    #[serde(default)]
    output: BTreeMap<NodeName, NodeOutput>,
    /// Why it failed.
    pub failure: Option<Failure>,
}

impl Job {
    /// The id of the current attempt.
    pub fn run_id(&self) -> RunId {
        RunId { job: self.id, attempt: self.attempt }
    }

    pub(crate) fn require_attempt(&self, attempt: Attempt) -> Result<(), Rejection> {
        let stale = Rejection::StaleAttempt { stale: attempt, current: self.attempt };
        if attempt == self.attempt { Ok(()) } else { Err(stale) }
    }

    /// The number of ranks; 0 until it is placed.
    pub fn size(&self) -> u32 {
        self.run.pids.len() as u32
    }

    /// The index of the program that a rank runs.
    pub fn app_of(&self, rank: Rank) -> usize {
        self.run.placement.as_ref().and_then(|placement| placement.app_of(rank)).unwrap_or(0)
    }

    /// How often a rank has restarted in this attempt.
    pub fn incarnation(&self, rank: Rank) -> u32 {
        self.run.restarted.get(&rank).map_or(0, |restarted| restarted.incarnation)
    }

    /// The process id of a rank's current incarnation, once it has started.
    pub fn pid(&self, rank: Rank) -> Option<u32> {
        self.run.pids.get(rank.0 as usize).copied().filter(|pid| *pid != 0)
    }

    /// What a node was first given of this attempt.
    pub fn first_share(&self, node: &NodeName) -> Option<&NodeShare> {
        self.run.placement.as_ref()?.shares.get(self.run.shares.get(node)?.index?)
    }

    /// The slots, CPUs and devices that it holds now.
    pub fn holdings(&self) -> Vec<NodeShare> {
        let holds = self.ended.is_none() && !self.spec.beside;
        let Some(placement) = self.run.placement.as_ref().filter(|_| holds) else {
            return Vec::new();
        };
        let seats = || self.run.restarted.values().flat_map(|restarted| &restarted.seat);
        let moved: RankSet = seats().flat_map(|seat| seat.ranks.iter()).collect();
        let stayed = placement.shares.iter().map(|share| match share.ranks.is_disjoint(&moved) {
            true => share.clone(),
            false => share.only(&share.ranks.difference(&moved)),
        });
        stayed.chain(seats().cloned()).collect()
    }

    /// Whether a node should be holding a share of the current attempt.
    pub fn runs_on(&self, node: &NodeName) -> bool {
        self.run.step == Step::Launch && self.run.shares.get(node).is_some_and(|s| !s.abandoned)
    }

    /// What a node should be doing with its share.
    pub fn directive(&self, node: &NodeName) -> Directive {
        let run = &self.run;
        let live = run.shares.get(node).map(|share| &share.live);
        let restarts = run
            .restarted
            .iter()
            .filter(|(rank, _)| live.is_some_and(|live| live.contains(**rank)))
            .map(|(&rank, restarted)| Incarnation {
                rank,
                incarnation: restarted.incarnation,
                delay: restarted.delay,
                seat: restarted.seat.clone(),
            });
        Directive {
            stop: run.stop,
            cancelled: run.cancelled.clone(),
            suspended: run.suspended && run.stop.is_none(),
            signals: run.signals.clone(),
            fences_open: run.gates.fences_open(),
            restarts: restarts.collect(),
            master_port: run.master_port,
            ranks_ended: run.ranks_ended,
            failed: run.ranks_ended && !run.failures.is_empty(),
        }
    }

    /// Whether it waits for the head to place it.
    pub fn is_queued(&self) -> bool {
        self.run.step == Step::Create && self.limit > Step::Create
    }

    /// Whether it has something to place ahead of the queue, because running ranks wait for it.
    pub fn is_urgent(&self) -> bool {
        !self.run.homeless.is_empty() || self.is_queued() && self.spec.parent.is_some()
    }

    /// Whether another attempt follows when this one is over.
    pub fn will_restart(&self) -> bool {
        let (failures, limit) = (&self.run.failures, self.spec.recovery.max_restarts);
        self.cancelled.is_none()
            && !failures.is_empty()
            && failures.iter().all(|failure| failure.cause.is_worth_retrying())
            && (self.restarts < limit || limit > 0 && self.suffered_an_outage())
    }

    /// An outage of the servers is not the job's fault, so it costs the job no restart.
    pub(crate) fn suffered_an_outage(&self) -> bool {
        let expired = Cause::Exit { exit: Exit::LeaseExpired };
        self.run.failures.iter().any(|failure| failure.cause == expired)
    }

    pub(crate) fn rank_recovery(&self, rank: Rank) -> RankRecovery {
        self.spec.apps.get(self.app_of(rank)).map(|app| app.restart).unwrap_or_default()
    }

    /// The next time at which the job changes by itself.
    pub fn deadline(&self) -> Option<Time> {
        let gates = self.run.gates.waiting().map(|(_, round)| round.deadline);
        let own = [
            self.time_limit(),
            self.startup_limit().map(|(at, _)| at),
            self.hold_limit(),
            self.child_limit(self.spec.ending.child_timeout),
        ];
        gates.chain(own).flatten().min()
    }

    pub(crate) fn time_limit(&self) -> Option<Time> {
        // Once every rank has exited, it is the grace that limits what they left running.
        let has_ranks = self.run.step < Step::Terminate && !self.run.ranks_ended;
        let goes_on = self.run.stop.is_none() && has_ranks;
        let limit = self.started? + self.spec.ending.timeout?;
        (goes_on || self.will_restart()).then_some(limit)
    }

    /// When start-up is too late, and the gate that it is stuck at.
    pub(crate) fn startup_limit(&self) -> Option<(Time, GateName)> {
        let timeout = self.spec.ending.startup_timeout.filter(|_| self.run.stop.is_none())?;
        let launched = self.run.gates.get(&GateName::Launched)?.current()?.since;
        let late = [GateName::Launched, GateName::Initialized, GateName::Fence(1)]
            .into_iter()
            .filter(|gate| !self.held.contains(gate))
            .find(|gate| self.run.gates.state(gate) == Some(GateState::Waiting))?;
        Some((launched + timeout, late))
    }

    pub(crate) fn hold_limit(&self) -> Option<Time> {
        let timeout = self.spec.ending.hold_timeout.filter(|_| self.run.stop.is_none())?;
        let mapped = self.run.gates.get(&GateName::Mapped)?.current()?.since;
        let idle = self.held.contains(&GateName::Mapped) && self.live_children.is_empty();
        idle.then(|| mapped.max(self.run.child_ended) + timeout)
    }

    pub(crate) fn child_limit(&self, timeout: Option<Span>) -> Option<Time> {
        let timeout = timeout?;
        let terminated = self.run.gates.get(&GateName::Terminated)?.current()?.settled?;
        let waits = !self.live_children.is_empty() && !self.run.children_expired;
        waits.then(|| terminated + timeout)
    }
}
