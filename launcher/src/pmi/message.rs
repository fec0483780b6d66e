//! What servers and the hub say to each other. Every message may safely be repeated.

use std::collections::BTreeMap;

use bytes::Bytes;
use forte_statemachine::{OsText, Rank, RankSet, RunId, Span};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::world::View;

/// A message from a shepherd's server to the leader's hub.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upstream(pub(super) ToHub);

/// A message from the leader's hub to a shepherd's server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Downstream(pub(super) FromHub);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum ToHub {
    /// Data from this node's ranks. The last piece of a batch says how complete it is.
    Share(Vec<(Key, Bytes)>, Option<Progress>),
    Fetch(Query),
    /// All of this node's members have come to this round of a meeting.
    Arrive {
        meeting: Meeting,
        round: u32,
        ranks: RankSet,
    },
    /// These ranks will come to no more meetings.
    Exited(RankSet),
    Call(Uuid, Call),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum FromHub {
    /// The answer to a query, with neighbouring keys that are likely to be wanted next. If the
    /// key itself is not among them, it is absent.
    Fetched(Query, Vec<(Key, Bytes)>),
    /// A round is over: everyone came, or someone never will.
    Adjourned {
        meeting: Uuid,
        round: u32,
        complete: bool,
    },
    Answer(Uuid, Result<Answer, Failure>),
}

/// Names a piece of a run's exchange data.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Key {
    /// Everything that a rank has committed through PMIx.
    Rank(Rank),
    /// A PMI-1 key.
    Named(Bytes),
}

impl Key {
    /// Roughly the memory that an entry takes apart from its value.
    pub fn weight(&self) -> usize {
        match self {
            Self::Rank(_) => 64,
            Self::Named(name) => 64 + name.len(),
        }
    }
}

/// How much of a run's data a node has accounted for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The node has shared all that its ranks wrote before this many whole-job fences.
    pub fences: u32,
    /// The number of nodes in the run.
    pub nodes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Query {
    pub run: RunId,
    pub key: Key,
    /// The answer must reflect all that was written before this many whole-job fences.
    pub fences: u32,
    /// Tells the asking server whether an answer predates its latest fence or meeting.
    pub epoch: u64,
}

/// A collective operation among any ranks of any jobs. The same one may be held many times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Meeting {
    /// A digest of the purpose and the members.
    pub id: Uuid,
    pub members: BTreeMap<RunId, RankSet>,
}

impl Meeting {
    pub fn new(purpose: &[u8], members: BTreeMap<RunId, RankSet>) -> Self {
        let of_members = Uuid::new_v5(&Uuid::nil(), format!("{members:?}").as_bytes());
        Self { id: Uuid::new_v5(&of_members, purpose), members }
    }
}

/// A request that needs the replicated state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Call {
    Describe(RunId),
    Spawn(Spawn),
    Publish {
        by: Publisher,
        names: Vec<(String, Published)>,
        /// Withdraw each name once it has been looked up.
        once: bool,
    },
    Lookup {
        names: Vec<String>,
        /// How long to wait for names that are not published yet.
        patience: Span,
    },
    Unpublish(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Answer {
    Done,
    /// The job that was described or spawned.
    Job(View),
    Found(Vec<Listing>),
}

/// Why a request was refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub(super) enum Failure {
    #[error("not found")]
    NotFound,
    #[error("already published")]
    Duplicate,
    #[error("timed out")]
    TimedOut,
    #[error("a participant has exited")]
    Abandoned,
    #[error("invalid request")]
    Invalid,
    #[error("not supported")]
    Unsupported,
    #[error("too much data")]
    TooLarge,
    #[error("the servers are unavailable")]
    Unavailable,
    #[error("the child job did not start: {0}")]
    NotStarted(String),
}

/// A value in the name service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Published {
    Text(String),
    Binary(Bytes),
}

/// A name that was looked up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Listing {
    pub name: String,
    pub value: Published,
    pub by: Publisher,
}

/// The rank that published a name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Publisher {
    pub namespace: String,
    pub rank: Rank,
}

impl View {
    pub fn publisher(&self, rank: Rank) -> Publisher {
        Publisher { namespace: self.world.namespace(), rank }
    }
}

/// A request for a child job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Spawn {
    /// The program of the rank that asks, whose variables and directory the child inherits.
    pub app: u32,
    pub programs: Vec<Program>,
    /// PMI-1 keys that the child finds already set.
    pub keys: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Program {
    pub argv: Vec<OsText>,
    pub procs: u32,
    /// Variables on top of the parent's.
    pub env: Vec<(OsText, OsText)>,
    /// MPI's info keys, such as `wdir` and `host`.
    pub info: BTreeMap<String, OsText>,
}
