//! Why the runtime could not do what was asked.

use forte_statemachine::{GateName, JobId, NodeName, Rejection, placement::PlacementError};

/// Why the runtime could not do what was asked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The log could not be written or read.
    #[error(transparent)]
    Registry(#[from] forte_registry::Error),
    /// The fold refused, or would refuse.
    #[error(transparent)]
    Rejected(#[from] Rejection),
    /// The job could not run even on an idle cluster.
    #[error(transparent)]
    Unplaceable(#[from] PlacementError),
    /// This server has no working link to the node's agent. Another may have.
    #[error("node {0} cannot be reached")]
    Unreachable(NodeName),
    /// The job's events are gone from history.
    #[error("job {0} ended too long ago; retention has discarded its history")]
    JobForgotten(JobId),
    /// A gate's round was over, and left behind by every rank, before its waiter looked.
    #[error("every rank has already gone past that round of gate {0}")]
    RoundForgotten(GateName),
    /// An event of the job could not be read back.
    #[error("the history of job {0} cannot be read: {1}")]
    History(JobId, serde_json::Error),
}
