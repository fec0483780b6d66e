//! What agents and servers say to each other.
//!
//! An agent holds a [`Link`] to every server. Any server may make calls, but orders count only
//! from the one that sent [`ToAgent::Lead`] with the highest term. Every order and report states a
//! whole desired or observed state, so after a failover both sides simply say everything again.

mod link;

use std::sync::Arc;

use forte_registry::{
    Seq,
    net::{Endpoint, Token},
};
use forte_statemachine::{
    Directive, JobId, JobSpec, NodeName, Registration, Report, RunId, Span, placement::NodeShare,
};
use serde::{Deserialize, Serialize};

pub use self::link::Link;
use crate::{node, pmi, torch};

/// A message from an agent to a server.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromAgent {
    /// The first message on every link.
    Hello(Box<Registration>),
    /// A sign of life for the leader, every [`Lead::heartbeat`], and at once on a `Lead` or a
    /// leased assignment. It is what joins the node.
    ///
    /// The number is the agent's own monotonic clock, and comes back in a renewal.
    Heartbeat(u64),
    /// A run's cumulative report: sent when it changes, and to each new leader, until released.
    Report(RunId, Report),
    /// From a shepherd's PMI server to the leader's hub.
    Exchange {
        /// The sender's run.
        run: RunId,
        /// Opaque to agent and head.
        message: pmi::Upstream,
    },
    /// The answer to the call with this number.
    Answer(u64, node::Answer),
    /// Asks the leader which of these jobs have ended, so that their output may be deleted.
    WhichEnded(Vec<JobId>),
    /// In standalone, a last word for the user from an agent that has stopped.
    Remark(String),
}

/// A message from a server to an agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// This server leads. An [`Assign`](Self::Assign) follows for each of the runs.
    Lead(Lead),
    /// Start this run, unless it is already known; either way, follow the directive.
    Assign(Box<Assignment>, Directive),
    /// A run's new desired state.
    Direct(RunId, Directive),
    /// The log holds all that matters of this run. Kill what is left and keep only its output.
    Release(RunId),
    /// These leased runs may go on for one lease from the heartbeat with this number.
    Renew(u64, Vec<RunId>),
    /// From the leader's hub to a shepherd's PMI server.
    Exchange {
        /// The receiver's run.
        run: RunId,
        /// Opaque to agent and head.
        message: pmi::Downstream,
    },
    /// A request that wants an answer with the same number. Any server may send one.
    Call(u64, node::Call),
    /// The answer to [`FromAgent::WhichEnded`].
    Ended(EndedJobs),
    /// Another live agent has this node's name. The agent should say so and exit.
    NameTaken(NodeName),
    /// In standalone, the last message after a job that succeeded. Without it, the end of the link
    /// kills what the job left running.
    Succeeded,
}

/// Jobs that have ended, and how much history is kept.
#[derive(Debug, Serialize, Deserialize)]
pub struct EndedJobs {
    /// The jobs.
    pub jobs: Vec<JobId>,
    /// None of them has an event after this one.
    pub seq: Seq,
    /// The last event that retention has discarded.
    pub discarded: Seq,
}

/// A leader's claim on an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lead {
    /// Its Raft term. It may repeat the claim, as when membership changes.
    pub term: u64,
    /// Every run that belongs on the node. Any other is released.
    pub runs: Vec<RunId>,
    /// Every server, for the agent to dial and for ranks' `FORTE_ENDPOINTS`. Empty in standalone.
    pub endpoints: Vec<Endpoint>,
    /// How often to send a heartbeat; with leased runs, also every quarter of the shortest lease.
    pub heartbeat: Span,
}

/// All that a shepherd needs to start its share of a run.
///
/// A run with a lease (`spec.lease()`) starts no rank before its first renewal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    /// The run.
    pub run: RunId,
    /// The node, as the job knows it.
    pub node: NodeName,
    /// The job as submitted, with its environment.
    pub spec: Arc<JobSpec>,
    /// The number of ranks in each program.
    pub app_sizes: Vec<u32>,
    /// The ranks that start here. It has none on a node that only takes in moved ranks.
    pub share: NodeShare,
    /// The whole job, as MPI needs to see it.
    pub world: Arc<pmi::World>,
    /// The ranks' `FORTE_TOKEN`.
    pub token: Token,
    /// The ranks' `FORTE_CHECKPOINT`.
    pub checkpoint: Option<String>,
    /// The node's place in a PyTorch job.
    pub torch: Option<torch::Briefing>,
}
