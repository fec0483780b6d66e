//! Why a PyTorch job is refused, or its nodes do not meet.

use forte_statemachine::NodeName;

use crate::error::{OWN_FAILURE, TIMED_OUT, USAGE};

#[derive(Debug, thiserror::Error)]
pub enum TorchrunError {
    #[error("{option} cannot be honoured: {why}")]
    Refused { option: &'static str, why: &'static str },
    #[error(
        "--nnodes asks for {wanted} nodes, and Forte knows of {known}; give --hostfile, --host or \
         --cluster, or type the command on every node with --node-rank and --master-addr"
    )]
    TooFewHosts { wanted: u32, known: usize },
    #[error(
        "--nproc-per-node counted {here} {what} on this machine, but {node} has {there}; give a \
         number, or type the command on every node"
    )]
    UnlikeNode { node: NodeName, what: &'static str, there: u32, here: u32 },
    #[error(
        "--{option} is for a command that is typed once, and {sign} for one that is typed on \
         every node; leave out one of them"
    )]
    TypedOnEveryNode { option: &'static str, sign: &'static str },
    #[error(
        "{0} needs the nodes to agree, which they do through a cluster; set FORTE_CLUSTER on each \
         (`forte cluster up DIR` starts one), or type the command once, with --hostfile"
    )]
    NeedsCluster(&'static str),
    #[error(
        "{0} has joined this job with another --nnodes, --max-restarts or --rdzv-backend; give \
         every node the same, or give this job its own --rdzv-id"
    )]
    OtherTerms(String),
    #[error(
        "gave up waiting for {wanted} nodes, having met {met}; check that all have the same \
         --rdzv-id and endpoint and no two the same --node-rank, or raise --rdzv-conf join_timeout"
    )]
    NotMet { wanted: u32, met: String },
    #[error(
        "this node was out of touch with the cluster for a whole --lease, and has left the job"
    )]
    LeaseLost,
    #[error("cannot read the job's rendezvous ({0}); run the same version of Forte on every node")]
    Record(#[from] serde_json::Error),
    #[error("cannot name the job's rendezvous: {0}")]
    Key(#[from] forte_registry::Invalid),
}

impl TorchrunError {
    /// The code in the JSON error object, and the exit status.
    pub fn class(&self) -> (&'static str, u8) {
        match self {
            Self::NeedsCluster(_) => ("no-cluster", USAGE),
            Self::NotMet { .. } => ("rendezvous-timeout", TIMED_OUT),
            Self::LeaseLost => ("unavailable", OWN_FAILURE),
            Self::Record(_) | Self::Key(_) => ("internal", OWN_FAILURE),
            Self::Refused { .. }
            | Self::TooFewHosts { .. }
            | Self::UnlikeNode { .. }
            | Self::TypedOnEveryNode { .. }
            | Self::OtherTerms(_) => ("bad-usage", USAGE),
        }
    }
}
