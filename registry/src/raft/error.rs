//! What can go wrong, by who can do something about it.

use std::{io, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};

use super::MAX_COMMAND_BYTES;
use crate::{
    net::{Endpoint, ServerId},
    segment,
};

/// Why a proposal or read did not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    /// No majority answered in time. A proposal may still be applied.
    #[error("no leader could be reached; a majority of the servers must be up and connected")]
    NoLeader,
    /// Too few servers have room for new writes. Reads go on.
    #[error("the servers' disks are full; writes resume once space is freed")]
    DiskFull,
    /// The command was not proposed.
    #[error("a write of {bytes} bytes is over the limit of {MAX_COMMAND_BYTES}")]
    TooLarge {
        /// The command's size.
        bytes: usize,
    },
    /// This replica has stopped. A proposal may still be applied by the others.
    #[error("this server is stopping; try another")]
    Stopped,
}

/// Why a change of members or leader was not made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum ChangeError {
    /// The change may have been made in part; repeating it is safe, and completes it.
    #[error(transparent)]
    Unavailable(#[from] Error),
    /// No member has this id.
    #[error("server {0} is not a member of this cluster")]
    NotAMember(ServerId),
    /// A server that once had this id may have cast votes that the new one knows nothing of.
    #[error("server id {id} has been used before; give the new server id {next}")]
    IdUsed {
        /// The id asked for.
        id: ServerId,
        /// The lowest id that is free.
        next: ServerId,
    },
    /// Another member listens there.
    #[error("{endpoint} belongs to server {by}; remove that server first")]
    EndpointUsed {
        /// The endpoint asked for.
        endpoint: Endpoint,
        /// The member that has it.
        by: ServerId,
    },
    /// The leader cannot talk to the server.
    #[error("server {id} does not answer the leader: {reason}")]
    Unreachable {
        /// The server.
        id: ServerId,
        /// What the leader saw.
        reason: String,
    },
    /// The server is down, catching up, or out of disk space.
    #[error("server {0} cannot lead: it is down, behind, or out of disk space")]
    CannotLead(ServerId),
    /// No other server is fit to lead.
    #[error("no other server is up and able to lead")]
    NoSuccessor,
    /// The cluster would stop.
    #[error("without server {0}, no majority would be up; add or restart a server first")]
    WouldLoseMajority(ServerId),
}

/// Why a replica did not start.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// Another process holds the lock.
    #[error("{} is in use by another server; stop it, or choose another directory", .0.display())]
    Locked(PathBuf),
    /// The directory was made for another id.
    #[error("{} belongs to server {found}, not {expected}", dir.display())]
    OtherServer {
        /// The data directory.
        dir: PathBuf,
        /// The id that it records.
        found: ServerId,
        /// The id in the configuration.
        expected: ServerId,
    },
    /// The founders of a cluster do not include this server.
    #[error("server {0} is not among the cluster's first members")]
    NotAFounder(ServerId),
    /// Starting anyway could undo acknowledged writes.
    #[error("{0}; rebuild this server from its peers with `forte cluster repair`")]
    Damaged(segment::Error),
    /// A file could not be read or written.
    #[error(transparent)]
    Storage(segment::Error),
    /// The machine refused its snapshot, or the stored log and snapshot contradict each other.
    #[error("cannot load this server's state: {0}")]
    Load(io::Error),
}

impl From<segment::Error> for OpenError {
    fn from(error: segment::Error) -> Self {
        match error {
            segment::Error::Damaged { .. } => Self::Damaged(error),
            _ => Self::Storage(error),
        }
    }
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        error.downcast::<segment::Error>().map_or_else(Self::Load, Self::from)
    }
}

/// Why a replica stopped.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Stop {
    /// By [`Replica::shutdown`](super::Replica::shutdown).
    #[error("the server was asked to stop")]
    Requested,
    /// It is no longer a member, and never will be again.
    #[error("this server has been removed from the cluster")]
    Removed,
    /// It has forgotten its votes and log, so it must not take part under its old id.
    #[error(
        "the other servers knew this one with other data, which is now lost; \
         rebuild it with `forte cluster repair`"
    )]
    Wiped,
    /// Its fold of the log gave other events than most servers' did.
    #[error(
        "this server's events differ from those of server {from}, though their log is the same; \
         rebuild it with `forte cluster repair`, and report this as a bug"
    )]
    Diverged {
        /// One of the servers that it differs from.
        from: ServerId,
    },
    /// It was started beside a member that speaks another protocol.
    #[error(
        "the server at {0} runs a release of Forte that cannot work beside this one; \
         stop all servers with `forte cluster down`, and start them with one release"
    )]
    Incompatible(Endpoint),
    /// Storage or the machine failed.
    #[error("the server cannot go on: {0}")]
    Failed(Arc<dyn std::error::Error + Send + Sync>),
}
