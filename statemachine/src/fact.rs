//! Facts: the entries of the log, and the fold's answers to them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Attempt, GateData, GateName, JobId, JobSpec, NodeName, Rank, RankSet, Registration, Report,
    RunId, Signal, Span, SpecError, Step, Time,
    placement::{NodeShare, Placement},
};

/// Something that a client, an agent or the head has to say.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Fact {
    /// A client asks for a job, which gets this random `uuid` beside its id.
    Submitted { spec: Arc<JobSpec>, uuid: Uuid },
    /// A client orders something of a job.
    Commanded(JobId, Command),
    /// A rank waits at a user's gate.
    Arrived(JobId, Arrival),
    /// One of the above, said by a rank. It counts only while that rank's attempt lasts.
    ByRank(RunId, Box<Fact>),
    /// The head has placed a job. `basis` is [`State::allocations`](crate::State::allocations) as
    /// it saw them, so that a deposed head cannot hand out the same slots again.
    Placed { run: RunId, basis: u64, placement: Arc<Placement> },
    /// The head has found a new place for an incarnation of one rank.
    Relocated { run: RunId, basis: u64, rank: Rank, incarnation: u32, seat: NodeShare },
    /// The head cannot place a job yet.
    Delayed { run: RunId, reason: String },
    /// The head can never place a job.
    Unplaceable { run: RunId, code: String, reason: String },
    /// A node says what has become of its share of a run.
    Reported { run: RunId, node: NodeName, report: Report },
    /// The head's clock has passed one of a job's deadlines.
    DeadlinePassed(JobId),
    /// A server has begun to lead.
    HeadChanged { leader: u64, term: u64 },
    /// An agent is in touch with the head.
    NodeJoined(Box<Registration>),
    /// A node that joined at `since` has been silent for too long.
    NodeLost { node: NodeName, since: Time },
    /// A node that was lost at `since` has surely let its lease on this run expire.
    LeaseRanOut { run: RunId, node: NodeName, since: Time },
    /// A client orders something of a node.
    NodeCommanded(NodeName, NodeCommand),
}

impl Fact {
    /// Rejects what the fold would reject in any state, so that it need never be logged.
    pub fn check(&self) -> Result<(), Rejection> {
        match self {
            Self::Submitted { spec, .. } => Ok(spec.check()?),
            Self::Arrived(_, arrival) => arrival.check(),
            Self::Commanded(_, Command::Checkpoint { reference }) => check_checkpoint(reference),
            Self::ByRank(_, fact) => fact.check(),
            _ => Ok(()),
        }
    }
}

pub(crate) fn check_checkpoint(reference: &str) -> Result<(), Rejection> {
    let fits = reference.len() <= Limit::CHECKPOINT_BYTES && !reference.contains('\0');
    Limit::Checkpoint.require(fits)
}

/// What a client can order of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Command {
    /// End the job, with its own stop signal unless one is given. SIGKILL cuts the grace short.
    Cancel { signal: Option<Signal> },
    /// End these ranks and let the others go on.
    CancelRanks(RankSet),
    /// Send a signal to these ranks, or to all.
    Signal { signal: Signal, ranks: Option<RankSet> },
    /// Stop the ranks from executing.
    Suspend,
    /// Let them go on.
    Resume,
    /// Let the job go as far as this step.
    Advance(Step),
    /// Let a held gate open.
    Release(GateName),
    /// Record where the next attempt should resume.
    Checkpoint { reference: String },
}

/// One rank's arrival at a user's gate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    /// The gate.
    pub gate: GateName,
    /// The rank.
    pub rank: Rank,
    /// Fail the round if it has not opened by then.
    pub timeout: Option<Span>,
    /// What to hand every rank when it opens.
    pub data: Option<GateData>,
    /// The same for every repeat of this arrival, if it may be repeated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Uuid>,
}

impl Arrival {
    pub(crate) fn check(&self) -> Result<(), Rejection> {
        if !matches!(self.gate, GateName::User(_)) {
            return Err(Rejection::BuiltInGate(self.gate.clone()));
        }
        Limit::GateData.require(self.data.as_ref().is_none_or(GateData::is_within_limits))
    }
}

/// What a client can order of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeCommand {
    /// Place no new jobs there.
    Drain,
    /// Undo that.
    Resume,
    /// Forget a lost node that holds no jobs.
    Remove,
}

/// The answer to a fact that was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Accepted {
    /// It is done.
    Done,
    /// This job was created.
    Job(JobId),
    /// The rank entered this round of this attempt.
    Round(Attempt, u32),
}

/// The answer to a fact that changed nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "each message says it")]
pub enum Rejection {
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error("there is no job {0}; `forte jobs` lists them")]
    UnknownJob(JobId),
    #[error("job {0} has already ended")]
    Ended(JobId),
    #[error("job {0} is not running")]
    NotRunning(JobId),
    #[error("attempt {stale} is over; the job is in attempt {current}")]
    StaleAttempt { stale: Attempt, current: Attempt },
    #[error("the job has {size} ranks, counted from 0, so \"{ranks}\" is not among them")]
    UnknownRanks { ranks: RankSet, size: u32 },
    #[error("Forte records arrivals at gate {0} itself; choose another name")]
    BuiltInGate(GateName),
    #[error("the job was not submitted with a hold on gate {0}")]
    NotHeld(GateName),
    #[error("there is no node {0}; `forte nodes` lists them")]
    UnknownNode(NodeName),
    #[error("node {0} is in use; drain it, let its jobs end and stop its agent first")]
    NodeInUse(NodeName),
    #[error("{0}")]
    Limit(Limit),
    #[error("the state has changed since this was decided")]
    Outdated,
}

/// A limit that a fact would pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "each message says it")]
pub enum Limit {
    #[error("{} jobs are already waiting or running; try again when some have ended", Self::JOBS)]
    Jobs,
    #[error("a job may have at most {} children", Self::CHILDREN)]
    Children,
    #[error("an attempt may have at most {} gates; reuse a name in a loop", Self::GATES)]
    Gates,
    #[error("a rank may be at most {} rounds ahead of the slowest at one gate", Self::ROUNDS)]
    Rounds,
    #[error(
        "a rank may bring {} bytes to a gate, nested {} deep; put more in a key or a file",
        Self::GATE_DATA_BYTES,
        Self::GATE_DATA_DEPTH
    )]
    GateData,
    #[error("a checkpoint reference may be {} bytes, without NUL", Self::CHECKPOINT_BYTES)]
    Checkpoint,
}

impl Limit {
    pub(crate) const JOBS: usize = 100_000;
    pub(crate) const CHILDREN: usize = 100_000;
    pub(crate) const GATES: usize = 100_000;
    pub(crate) const ROUNDS: usize = 1024;
    pub(crate) const GATE_DATA_BYTES: usize = 64 << 10;
    pub(crate) const GATE_DATA_DEPTH: usize = 32;
    pub(crate) const CHECKPOINT_BYTES: usize = 4096;

    /// Rejects with this limit unless the fact is `within` it.
    pub(crate) fn require(self, within: bool) -> Result<(), Rejection> {
        if within { Ok(()) } else { Err(Rejection::Limit(self)) }
    }
}
