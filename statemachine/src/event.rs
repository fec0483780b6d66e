//! Events: what the fold decided. A job's events alone rebuild it, at any point.

mod json;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Attempt, Exited, Failure, GateData, GateFailure, GateName, JobId, JobSpec, JobState, NodeName,
    Rank, RankSet, Signal, Started, Step, Stop, Summary, Time,
    placement::{NodeShare, Placement},
    spec::is_default,
};

/// Declares an enum of events whose `type` is written once, for serde and for `kind`.
macro_rules! events {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$about:meta])* $kind:literal => $variant:ident $({ $($fields:tt)* })?,)*
    }) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        $(#[$doc])*
        #[serde(tag = "type")]
        #[allow(missing_docs, reason = "the variants describe their fields")]
        pub enum $name {
            $($(#[$about])* #[serde(rename = $kind)] $variant $({ $($fields)* })?,)*
        }

        impl $name {
            /// The event's `type`.
            pub fn kind(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $kind,)*
                }
            }
        }
    };
}

/// Something that happened to a job.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct JobEvent {
    /// What happened.
    #[serde(flatten)]
    pub change: Change,
    /// The job.
    pub job: JobId,
    /// Its attempt when this happened.
    pub attempt: Attempt,
}

events! {
    /// A change to a job.
    #[serde(remote = "Self")]
    Change {
        /// It was created from this spec, less its environment.
        "job.submitted" => Submitted { spec: Arc<JobSpec>, uuid: Uuid },
        /// It cannot be placed yet.
        "job.waiting" => Waiting { reason: String },
        /// It may now go as far as this step.
        "job.advanced" => Advanced { to: Step },
        /// Resources are reserved for this placement.
        "job.allocated" => Allocated { placement: Arc<Placement> },
        /// Every rank has its place, and arrives at `mapped`.
        "job.mapped" => Mapped,
        /// Its nodes are to start the ranks.
        "job.launching" => Launching,
        /// Rank 0's node holds this `MASTER_PORT`, so a PyTorch job's other nodes may start.
        "job.port_reserved" => PortReserved { port: u16 },
        /// Ranks are executing, and arrive at `launched`.
        "rank.started" => Started { node: NodeName, #[serde(flatten)] started: Started },
        /// Ranks are gone for good, and arrive at `terminated`. If nothing else runs on their
        /// node, `output_bytes` is the size of the attempt's output there.
        "rank.exited" => Exited {
            node: NodeName,
            #[serde(flatten)] exited: Exited,
            #[serde(default, skip_serializing_if = "is_default")] output_bytes: Option<u64>,
        },
        /// Ranks are gone, and will start again as their next incarnation.
        "rank.restarting" => RankRestarting {
            node: NodeName,
            #[serde(flatten)] exited: Exited,
            elsewhere: bool,
            counted: bool,
            #[serde(default, skip_serializing_if = "is_default")] output_bytes: Option<u64>,
        },
        /// A rank that was to restart elsewhere has its new place.
        "rank.relocated" => Relocated { rank: Rank, seat: NodeShare },
        /// Ranks were told to end, which is no failure.
        "rank.cancelled" => RanksCancelled { ranks: RankSet },
        /// A node's last rank has exited, and has left processes running there.
        "job.leftovers_running" => LeftoversRunning { node: NodeName },
        /// Every rank has exited, and the job waits for what they left running.
        "job.ranks_ended" => RanksEnded,
        /// The job no longer waits for what was left running on this node.
        "job.leftovers_settled" => LeftoversSettled {
            node: NodeName,
            #[serde(default, skip_serializing_if = "is_default")] lost_output: bool,
            #[serde(default, skip_serializing_if = "is_default")] output_bytes: Option<u64>,
        },
        /// Ranks arrived at an MPI gate, or one rank at a user's gate.
        "gate.arrived" => Arrived {
            gate: GateName,
            round: u32,
            ranks: RankSet,
            #[serde(default, skip_serializing_if = "is_default")] deadline: Option<Time>,
            #[serde(default, skip_serializing_if = "is_default")] data: Option<GateData>,
            #[serde(default, skip_serializing_if = "is_default")] request: Option<Uuid>,
        },
        /// Every rank has arrived.
        "gate.opened" => Opened { gate: GateName, round: u32 },
        /// A round can no longer open.
        "gate.failed" => GateFailed {
            gate: GateName,
            round: u32,
            #[serde(flatten)] failure: GateFailure,
        },
        /// A held gate is free to open.
        "gate.released" => Released { gate: GateName },
        /// Ranks are to get a signal.
        "job.signalled" => Signalled { signal: Signal, ranks: RankSet },
        /// The ranks are to stop executing.
        "job.suspended" => Suspended,
        /// They are to go on.
        "job.resumed" => Resumed,
        /// A rank recorded where the next attempt should resume.
        "job.checkpointed" => Checkpointed { reference: String },
        /// Something went wrong.
        "job.faulted" => Faulted { failure: Failure },
        /// A user ended the job with this signal.
        "job.cancelled" => Cancelled { signal: Signal },
        /// Every rank is to end.
        "job.stopping" => Stopping { #[serde(flatten)] stop: Stop },
        /// Nothing more is expected from this node in this attempt.
        "job.node_abandoned" => Abandoned { node: NodeName },
        /// Another head took over while it ran. Nothing about the job changes.
        "job.failover" => Failover { leader: u64, term: u64 },
        /// It has a new child.
        "job.child_added" => ChildAdded { child: JobId },
        /// A child was mapped, and the next goes on from this node.
        "job.bookmarked" => Bookmarked { node: NodeName },
        /// A child has ended.
        "job.child_ended" => ChildEnded { child: JobId },
        /// Its children have outlived it for too long.
        "job.children_expired" => ChildrenExpired,
        /// This attempt is over, and the next may be placed at `after`.
        "job.restarting" => Restarting { after: Time, counted: bool },
        /// Its resources are returned. This is its last event.
        "job.ended" => Ended { state: JobState, exit_code: u8, summary: Box<Summary> },
    }
}

impl Change {
    /// The node that this is about, if it is about one.
    pub fn node(&self) -> Option<&NodeName> {
        match self {
            Self::Started { node, .. }
            | Self::Exited { node, .. }
            | Self::RankRestarting { node, .. }
            | Self::LeftoversRunning { node }
            | Self::LeftoversSettled { node, .. }
            | Self::Abandoned { node } => Some(node),
            Self::Relocated { seat, .. } => Some(&seat.node),
            _ => None,
        }
    }

    /// The gate that this is about, if it is about one.
    pub fn gate(&self) -> Option<&GateName> {
        match self {
            Self::Arrived { gate, .. }
            | Self::Opened { gate, .. }
            | Self::GateFailed { gate, .. }
            | Self::Released { gate } => Some(gate),
            _ => None,
        }
    }

    /// Whether this changes which resources the job holds.
    pub(crate) fn moves_resources(&self) -> bool {
        matches!(
            self,
            Self::Allocated { .. }
                | Self::Relocated { .. }
                | Self::Restarting { .. }
                | Self::Ended { .. }
        )
    }

    /// Whether this changes what all of the job's nodes should be doing.
    pub(crate) fn redirects_all_nodes(&self) -> bool {
        matches!(
            self,
            Self::Launching
                | Self::PortReserved { .. }
                | Self::Opened { gate: GateName::Fence(_) | GateName::Terminated, .. }
                | Self::RanksCancelled { .. }
                | Self::RanksEnded
                | Self::Signalled { .. }
                | Self::Suspended
                | Self::Resumed
                | Self::Stopping { .. }
        )
    }
}

/// Something that happened to a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeEvent {
    /// What happened.
    #[serde(flatten)]
    pub change: NodeChange,
    /// The node.
    pub node: NodeName,
}

events! {
    /// A change to a node.
    NodeChange {
        /// Its agent is in touch, for the first time or again.
        "node.joined" => Joined { slots: u32 },
        /// It has been silent for too long.
        "node.lost" => Lost,
        /// It takes no new jobs.
        "node.drained" => Drained,
        /// It takes jobs again.
        "node.resumed" => Resumed,
        /// It is no longer part of the cluster.
        "node.removed" => Removed,
    }
}
