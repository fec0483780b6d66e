//! What a node should be doing with its share of a job.

use serde::{Deserialize, Serialize};

use crate::{Rank, RankSet, Signal, Span, placement::NodeShare};

/// The desired state of a run on one node. Acting on the same directive twice changes nothing.
///
/// The ranks of the node's first share start, as incarnation 0, unless this says otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Directive {
    /// End every rank, and start no more.
    pub stop: Option<Stop>,
    /// End these ranks with the job's stop signal and grace.
    pub cancelled: RankSet,
    /// Keep the ranks stopped.
    pub suspended: bool,
    /// The latest signals. Send each serial at most once.
    pub signals: Vec<Signalled>,
    /// Fences up to this number are open.
    pub fences_open: u32,
    /// The later incarnations that belong on this node.
    pub restarts: Vec<Incarnation>,
    /// A PyTorch job's `MASTER_PORT`, once rank 0's node has reported it.
    pub master_port: Option<u16>,
    /// Every rank of the job has exited, so the grace starts for what they left running here.
    pub ranks_ended: bool,
    /// With `ranks_ended`: the attempt has failed, though it may have kept going.
    pub failed: bool,
}

/// An order to end a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    /// Send this, then SIGKILL after the job's grace. A later order may raise it to SIGKILL.
    pub signal: Signal,
    /// A deadline passed, so stacks are worth collecting.
    pub timed_out: bool,
}

/// A signal for some of a job's ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signalled {
    /// Counts up from 1 within a run.
    pub serial: u32,
    /// The signal.
    pub signal: Signal,
    /// The ranks, across all nodes.
    pub ranks: RankSet,
}

/// One more start of a rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incarnation {
    /// The rank.
    pub rank: Rank,
    /// Counts up from 1. Each starts at most once.
    pub incarnation: u32,
    /// How long to wait first.
    pub delay: Span,
    /// Its CPUs and devices if it has moved here; otherwise it keeps its first place.
    pub seat: Option<NodeShare>,
}
