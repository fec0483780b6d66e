//! What servers say to each other: a [`Greeting`] each way, then requests and their responses.

use bytes::Bytes;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    net::ServerId,
    raft::{
        ChangeError, Error, Health,
        membership::Change,
        types::{Commands, LogId, Types, Vote},
    },
};

#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub from: ServerId,
    pub to: ServerId,
    /// The mark of the sender's data directory.
    pub mark: Uuid,
    /// The mark that the sender remembers for the receiver.
    pub your_mark: Option<Uuid>,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Append {
        request: AppendEntriesRequest<Types>,
        /// Whether the sender is in touch with a majority.
        in_touch: bool,
    },
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    TransferLeader(TransferLeaderRequest<Types>),
    /// The next piece of an archive, on a connection that carries nothing else meanwhile.
    ArchivePiece(Bytes),
    /// Those pieces are all of it.
    InstallArchive(Vote),
    Ping,
    ForLeader(Errand),
}

/// What only the leader can do. Each is safe to repeat.
#[derive(Clone, Serialize, Deserialize)]
pub enum Errand {
    Propose(Commands),
    ReadIndex,
    Change(Change),
}

#[derive(Serialize, Deserialize)]
pub enum Response {
    Appended {
        verdict: Verdict,
        disk_full: bool,
    },
    Voted(VoteResponse<Types>),
    Transferred(TransferLeaderResponse<Types>),
    PieceStored,
    Installed(SnapshotResponse<Types>),
    Pong(Health),
    /// To a ping from a former member.
    Removed,
    /// The log index that the caller must apply before it goes on.
    Index(Result<u64, Error>),
    Changed(Result<u64, ChangeError>),
}

/// openraft's [`AppendResult`], which has no serialized form of its own.
#[derive(Serialize, Deserialize)]
pub enum Verdict {
    Matched(Option<LogId>),
    Conflict { at: LogId, hint: Option<Vec<LogId>> },
    HigherVote(Vote),
}

impl From<AppendResult<Types>> for Verdict {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(matched) => Self::Matched(matched),
            Err(AppendError::Conflict { log_id, hint }) => {
                Self::Conflict { at: log_id, hint: hint.map(|hint| hint.log_ids) }
            }
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}

impl From<Verdict> for AppendResult<Types> {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Matched(matched) => Ok(matched),
            Verdict::Conflict { at, hint } => {
                Err(AppendError::Conflict { log_id: at, hint: hint.map(ConflictHint::new) })
            }
            Verdict::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        }
    }
}
