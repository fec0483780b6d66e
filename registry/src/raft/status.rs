//! What a replica knows of itself and its peers.

use serde::{Deserialize, Serialize};

use crate::{
    Version,
    net::{Endpoint, ServerId},
};

/// Who leads, as far as this server knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    /// `None` during an election, and on a leader that has lost its majority.
    pub leader: Option<ServerId>,
    /// The latest term seen.
    pub term: u64,
    /// Whether this server is that leader.
    pub leading: bool,
    /// Whether a majority was in reach within the last two seconds, directly or through the
    /// leader. If not, this server's state may be stale. An ordinary election does not clear it.
    pub in_touch: bool,
}

/// One server's view of the cluster.
#[derive(Clone, Debug)]
pub struct Status {
    /// This server.
    pub id: ServerId,
    /// Who leads.
    pub leadership: Leadership,
    /// In order of id. Empty on a server that has not been added yet.
    pub members: Vec<Member>,
    /// The id to give the next new server.
    pub next_id: ServerId,
}

/// A server of the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Its id.
    pub id: ServerId,
    /// Where it listens.
    pub endpoint: Endpoint,
    /// False while it catches up.
    pub voter: bool,
}

/// A running server's answer to [`Replica::survey`](super::Replica::survey).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    /// Its process, on its own host.
    pub pid: u32,
    /// The last log entry that it has applied. The difference from the leader's is its lag.
    pub applied: u64,
    /// Whether its log has run out of space.
    pub disk_full: bool,
    /// The checksum of its events as of the entry `applied`, if it has one.
    pub checksum: Option<u32>,
    /// The newest cluster version that it supports.
    pub newest_version: Version,
}
