//! What makes a job one of PyTorch's.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Gives the ranks torchrun's variables in place of MPI's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Torch {
    /// `ROLE_NAME`; without it, `default`.
    pub role: Option<String>,
    /// `TORCHELASTIC_RUN_ID`; without it, the job's UUID.
    pub run_id: Option<String>,
    /// `MASTER_ADDR`; without it, the address of rank 0's node.
    pub master_addr: Option<String>,
    /// `MASTER_PORT`; without it, a free port for each attempt.
    pub master_port: Option<u16>,
    /// Each rank sees one GPU, and has a `LOCAL_RANK` of 0.
    pub virtual_local_rank: bool,
    /// Where this job stands, if it is one node's part of a larger one.
    pub part: Option<TorchPart>,
}

/// One node's place in a PyTorch job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TorchPart {
    /// What to add to a rank to get its `RANK`.
    pub rank_offset: u32,
    /// `WORLD_SIZE`.
    pub world_size: u32,
    /// `GROUP_RANK`.
    pub node_rank: u32,
    /// `GROUP_WORLD_SIZE`.
    pub nodes: u32,
    /// `TORCHELASTIC_RESTART_COUNT`.
    pub restarts: u32,
    /// `TORCHELASTIC_MAX_RESTARTS`.
    pub max_restarts: u32,
}
