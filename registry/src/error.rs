//! Why a write was rejected, and why a request could not be served.

use std::{io, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Key, LeaseId, Seq, limits, raft};

/// Why a request to the registry failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The request is malformed or past a limit. It never reached the log.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// The write was logged, and changed nothing.
    #[error(transparent)]
    Rejected(#[from] Rejection),
    /// Retention has discarded the events asked for.
    #[error(
        "history up to seq {through} has been discarded; read the current state and go on from there"
    )]
    Compacted {
        /// The last event that is gone.
        through: Seq,
    },
    /// This server has lost touch with the majority, so its events may be stale.
    #[error("this server is cut off from the majority; resume on another")]
    CutOff,
    /// The write was applied so long ago that its reply is no longer remembered.
    #[error("the write took effect, but its reply is no longer remembered")]
    ReplyForgotten,
    /// So many requests have come since this one began that an earlier try may be forgotten.
    #[error(
        "the request is too old to be repeated safely, and may or may not have taken effect; \
         check before you make it again"
    )]
    TooOld,
    /// There is no room to remember another keyed request.
    #[error(
        "too many idempotency keys were used in the last {} minutes; try again later",
        limits::KEYS_KEPT.as_secs() / 60
    )]
    TooManyKeys,
    /// This server's history could not be read or written.
    #[error("event history: {0}")]
    History(Arc<io::Error>),
    /// A fact could not be encoded for the log.
    #[error("cannot encode the write: {0}")]
    Encode(Arc<io::Error>),
    /// The log could not take the write, or vouch for the read.
    #[error(transparent)]
    Raft(#[from] raft::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::History(Arc::new(error))
    }
}

/// Bad input, refused before it reaches the log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    /// A key, token, trigger name or filter is not well formed.
    #[error("{text:?} is not a valid {what}: {advice}")]
    Malformed {
        /// What the text was meant to be.
        what: &'static str,
        /// The text.
        text: String,
        /// How to write it.
        advice: &'static str,
    },
    /// A fact does not survive being encoded for the log and decoded again.
    #[error("the request cannot be stored, since it could not be read back: {0}")]
    Unreadable(String),
    /// One of the [`limits`](crate::limits) was passed.
    #[error("too many {what}: {found}, and the limit is {limit}")]
    TooLarge {
        /// What was counted.
        what: &'static str,
        /// How many there would be.
        found: usize,
        /// How many there may be.
        limit: usize,
    },
}

impl Invalid {
    pub(crate) fn malformed(what: &'static str, text: &str, advice: &'static str) -> Self {
        Self::Malformed { what, text: text.into(), advice }
    }

    pub(crate) fn at_most(limit: usize, what: &'static str, found: usize) -> Result<(), Self> {
        if found > limit { Err(Self::TooLarge { what, found, limit }) } else { Ok(()) }
    }
}

/// Why the fold refused a write. Nothing was changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Rejection {
    /// A transaction's condition does not hold.
    #[error("the condition on {key} does not hold: its revision is {revision} (0 means absent)")]
    ConditionFailed {
        /// The key of the first condition that failed.
        key: Key,
        /// That key's revision.
        revision: Seq,
    },
    /// Only whole numbers can be incremented.
    #[error("{0} does not hold a whole number of 64 bits, so it cannot be used as a counter")]
    NotACounter(Key),
    /// The sum does not fit.
    #[error("the counter {0} would leave the range of a signed 64-bit number")]
    Overflow(Key),
    /// The lease has ended, or never was.
    #[error("there is no lease {0}; it may have expired")]
    UnknownLease(LeaseId),
    /// No trigger has this name.
    #[error("there is no trigger named {0:?}")]
    UnknownTrigger(String),
    /// The first definition of a name wins.
    #[error("the trigger {0:?} exists with another definition; delete it or choose another name")]
    TriggerExists(String),
    /// The projection vetoed the caller.
    #[error("attempt {attempt} of job {job} is not running, so writes in its name are refused")]
    StaleCaller {
        /// The caller's job.
        job: u64,
        /// The caller's attempt.
        attempt: u32,
    },
    /// One request id was given to two different writes.
    #[error("this idempotency key was already used for a different request; use a fresh one")]
    RequestReused,
}
