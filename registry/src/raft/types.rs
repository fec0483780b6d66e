//! openraft's type parameters.

use std::{collections::BTreeMap, fmt, sync::Arc};

use bytes::Bytes;
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};

use super::{machine::Applier, snapshot::Body};
use crate::net::{Endpoint, ServerId};

openraft::declare_raft_types!(
    pub Types: D = Commands, R = (), NodeId = ServerId, Node = Endpoint
);

type Leader = openraft::impls::leader_id_adv::LeaderId<u64, ServerId>;

pub type Raft = openraft::Raft<Types, Applier>;
pub type Entry = openraft::Entry<Leader, openraft::EntryPayload<Commands, Membership>>;
pub type LogId = openraft::LogId<Leader>;
pub type Vote = openraft::Vote<Leader>;
pub type Membership = openraft::Membership<ServerId, Endpoint>;
pub type StoredMembership = alias::StoredMembershipOf<Types>;
pub type Snapshot = alias::SnapshotOf<Types, Body>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;

pub type Endpoints = BTreeMap<ServerId, Endpoint>;

/// The commands of one log entry. They may hold secrets, so they print as a count.
#[derive(Clone, Serialize, Deserialize)]
pub struct Commands(pub Arc<[Bytes]>);

/// Roughly what a command or an entry costs beyond its payload, in memory and on disk.
pub const OVERHEAD_BYTES: usize = 64;

impl Commands {
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|command| command.len() + OVERHEAD_BYTES).sum()
    }
}

pub fn entry_bytes(entry: &Entry) -> usize {
    match &entry.payload {
        openraft::EntryPayload::Normal(commands) => OVERHEAD_BYTES + commands.bytes(),
        _ => OVERHEAD_BYTES,
    }
}

impl fmt::Display for Commands {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} commands", self.0.len())
    }
}

impl fmt::Debug for Commands {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
