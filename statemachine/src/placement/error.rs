//! Why a job cannot be placed.

use super::{Level, MAX_RANKS, Mapper};
use crate::{NodeName, Rank};

/// Why a job does not fit the nodes offered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum PlacementError {
    #[error("no node is left to run on; name more with --host or --hostfile")]
    NoHosts,
    #[error(
        "there is no node named {0}; `forte nodes` lists a cluster's nodes, and with \
         --startup-timeout a job waits that long for one to join"
    )]
    UnknownHost(NodeName),
    #[error("a program needs at least 1 rank, and a job may have at most {MAX_RANKS}, not {0}")]
    BadRankCount(u64),
    #[error(
        "not enough slots: {needed} needed, {free} free; ask for fewer ranks, give the hosts \
         more slots (NAME:SLOTS), or pass --oversubscribe"
    )]
    NotEnoughSlots { needed: u32, free: u32 },
    #[error("{0} has no slot left for its next rank; give it more, or pass --oversubscribe")]
    NodeFull(NodeName),
    #[error(
        "{needed} ranks would pass max_slots, which leaves room for {room}; ask for fewer ranks \
         or add hosts"
    )]
    MaxSlotsExceeded { needed: u32, room: u32 },
    #[error(
        "not enough free CPUs to bind {needed} ranks, only {bound}; ask for fewer ranks, or use \
         --bind-to none or --bind-to core:overload-allowed"
    )]
    NotEnoughCpus { needed: u32, bound: u32 },
    #[error("not enough free {resource} devices for {needed} ranks, only for {room}")]
    NotEnoughResources { resource: String, needed: u32, room: u32 },
    #[error(
        "at {count} per resource only {room} of {needed} ranks fit the hosts' free slots and \
         CPUs; change -n or the count, or add hosts"
    )]
    PprExceeded { count: u32, needed: u32, room: u32 },
    #[error("one {level} cannot give a rank {cpus} CPUs; use --map-by slot:PE={cpus}")]
    PeExceedsObject { level: Level, cpus: u32 },
    #[error("the sequence names a host for only {entries} ranks, not {needed}")]
    NotEnoughSeqEntries { needed: u32, entries: u32 },
    #[error("the rankfile has two lines for rank {0}")]
    RankfileDuplicateRank(Rank),
    #[error("the rankfile has no line for rank {0}; add one, or give --slot-list for the rest")]
    RankfileMissingRank(Rank),
    #[error("the rankfile puts rank {rank} on {host}, which is not one of the job's hosts")]
    RankfileUnknownHost { rank: Rank, host: NodeName },
    #[error("the rankfile binds rank {rank} to cores {list}, which {node} does not have")]
    RankfileNoSuchCpu { rank: Rank, list: String, node: NodeName },
    #[error("{node} does not have cores {list}; cores count from 0 among those it may use")]
    NoSuchCpu { list: String, node: NodeName },
    #[error(
        "{node} reports no {level}; choose another object, or add :if-supported to --bind-to. \
         A node without /sys or sched_getaffinity reports none at all"
    )]
    NoSuchObject { level: Level, node: NodeName },
    #[error("the {mapper} mapper needs {needs}")]
    MapperLacksInput { mapper: Mapper, needs: &'static str },
    #[error("{0} must be at least 1")]
    Zero(&'static str),
    #[error("a rank with several CPUs is bound to those; --bind-to {0} contradicts that")]
    ConflictingBinding(Level),
    #[error("no healthy node has room for the ranks that ran on {0}")]
    NoSpareNode(NodeName),
}

impl PlacementError {
    /// A stable name for programs to match on.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NoHosts => "no-hosts",
            Self::UnknownHost(_) => "unknown-host",
            Self::BadRankCount(_) => "bad-rank-count",
            Self::NotEnoughSlots { .. } | Self::NodeFull(_) => "not-enough-slots",
            Self::MaxSlotsExceeded { .. } => "max-slots-exceeded",
            Self::NotEnoughCpus { .. } => "not-enough-cpus",
            Self::NotEnoughResources { .. } => "not-enough-resources",
            Self::PprExceeded { .. } => "ppr-exceeded",
            Self::PeExceedsObject { .. } => "pe-exceeds-object",
            Self::NotEnoughSeqEntries { .. } => "not-enough-seq-entries",
            Self::RankfileDuplicateRank(_) => "rankfile-duplicate-rank",
            Self::RankfileMissingRank(_) => "rankfile-missing-rank",
            Self::RankfileUnknownHost { .. } => "rankfile-unknown-host",
            Self::RankfileNoSuchCpu { .. } => "rankfile-no-such-cpu",
            Self::NoSuchCpu { .. } => "no-such-cpu",
            Self::NoSuchObject { .. } => "no-such-object",
            Self::MapperLacksInput { .. } | Self::Zero(_) | Self::ConflictingBinding(_) => {
                "bad-policy"
            }
            Self::NoSpareNode(_) => "no-spare-node",
        }
    }
}
