//! What Raft keeps on disk, in types of our own, so that no upgrade of openraft changes a format.

use std::{collections::BTreeSet, io, path::Path};

use openraft::{EntryPayload, impls::leader_id_adv::LeaderId};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::types::{Commands, Endpoints, Entry, LogId, Membership, Vote};
use crate::{
    net::ServerId,
    segment::{self, disk::At},
};

const VERSION: u32 = 1;

/// A place in the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub term: u64,
    pub leader: ServerId,
    pub index: u64,
}

impl From<LogId> for Position {
    fn from(LogId { leader_id, index }: LogId) -> Self {
        Self { term: leader_id.term, leader: leader_id.node_id, index }
    }
}

impl From<Position> for LogId {
    fn from(Position { term, leader, index }: Position) -> Self {
        Self::new(LeaderId { term, node_id: leader }, index)
    }
}

/// Whom a server voted for, and whether it has seen that candidate win.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ballot {
    pub term: u64,
    pub candidate: ServerId,
    pub won: bool,
}

impl From<Vote> for Ballot {
    fn from(Vote { leader_id, committed }: Vote) -> Self {
        Self { term: leader_id.term, candidate: leader_id.node_id, won: committed }
    }
}

impl From<Ballot> for Vote {
    fn from(Ballot { term, candidate, won }: Ballot) -> Self {
        Self { leader_id: LeaderId { term, node_id: candidate }, committed: won }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Members {
    /// One set, or two while a change is under way.
    voters: Vec<BTreeSet<ServerId>>,
    /// Of voters, and of servers that are still catching up.
    pub endpoints: Endpoints,
}

impl Members {
    pub fn all_voting(endpoints: Endpoints) -> Self {
        Self { voters: vec![endpoints.keys().copied().collect()], endpoints }
    }
}

impl From<&Membership> for Members {
    fn from(membership: &Membership) -> Self {
        let endpoints = membership.nodes().map(|(id, endpoint)| (*id, endpoint.clone())).collect();
        Self { voters: membership.get_joint_config().clone(), endpoints }
    }
}

impl TryFrom<Members> for Membership {
    type Error = io::Error;

    fn try_from(members: Members) -> io::Result<Self> {
        Self::new(members.voters, members.endpoints).map_err(io::Error::other)
    }
}

/// A log entry, as one segment record.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub at: Position,
    pub content: Content,
}

#[derive(Serialize, Deserialize)]
pub enum Content {
    Blank,
    Commands(Commands),
    Members(Members),
}

impl From<&Entry> for Record {
    fn from(entry: &Entry) -> Self {
        let content = match &entry.payload {
            EntryPayload::Blank => Content::Blank,
            EntryPayload::Normal(commands) => Content::Commands(commands.clone()),
            EntryPayload::Membership(membership) => Content::Members(membership.into()),
        };
        Self { at: entry.log_id.into(), content }
    }
}

impl TryFrom<Record> for Entry {
    type Error = io::Error;

    fn try_from(record: Record) -> io::Result<Self> {
        let payload = match record.content {
            Content::Blank => EntryPayload::Blank,
            Content::Commands(commands) => EntryPayload::Normal(commands),
            Content::Members(members) => EntryPayload::Membership(members.try_into()?),
        };
        Ok(Self { log_id: record.at.into(), payload })
    }
}

pub fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    rmp_serde::to_vec_named(value).map_err(io::Error::other)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// The contents of a small file: a checksum of the rest, a version, and `value`, with zeros after
/// it up to `min_bytes`.
pub fn seal(value: &impl Serialize, min_bytes: usize) -> io::Result<Vec<u8>> {
    let mut bytes = [&[0; 4], &VERSION.to_le_bytes(), &encode(value)?[..]].concat();
    bytes.resize(bytes.len().max(min_bytes), 0);
    let checksum = crc32fast::hash(&bytes[4..]);
    bytes[..4].copy_from_slice(&checksum.to_le_bytes());
    Ok(bytes)
}

/// Reads a file that [`seal`] made.
pub fn unseal<T: DeserializeOwned>(path: &Path) -> Result<T, segment::Error> {
    require(path)?;
    let bytes = std::fs::read(path).at(path)?;
    let version = match bytes.as_chunks().0 {
        [checksum, version, ..] if *checksum == crc32fast::hash(&bytes[4..]).to_le_bytes() => {
            u32::from_le_bytes(*version)
        }
        _ => return Err(damaged(path, 0, "it fails its checksum")),
    };
    if version != VERSION {
        return Err(segment::Error::Version { path: path.to_owned(), version });
    }
    decode(&bytes[8..]).at(path)
}

/// Treats the absence of `path` as damage.
pub fn require(path: &Path) -> Result<(), segment::Error> {
    if path.try_exists().at(path)? { Ok(()) } else { Err(damaged(path, 0, "it is missing")) }
}

pub fn damaged(path: &Path, offset: u64, problem: &'static str) -> segment::Error {
    segment::Error::Damaged { path: path.to_owned(), offset, problem }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Renaming a field or variant would leave every existing log unreadable.
    #[test]
    fn records_keep_their_stored_form() {
        let at = b"\x82\xa2at\x83\xa4term\x02\xa6leader\x03\xa5index\x04\xa7content";
        let members =
            b"\x81\xa7Members\x82\xa6voters\x91\x91\x03\xa9endpoints\x81\x03\xaehttp://[::1]:1";
        for content in [&b"\xa5Blank"[..], b"\x81\xa8Commands\x91\xc4\x02hi", members] {
            let bytes = [at, content].concat();
            let entry = Entry::try_from(decode::<Record>(&bytes).unwrap()).unwrap();
            assert_eq!((entry.log_id.leader_id.term, entry.log_id.index), (2, 4));
            assert_eq!(encode(&Record::from(&entry)).unwrap(), bytes);
        }
    }
}
