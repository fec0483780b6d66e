//! What any server may ask of an agent, leader or not. Every call is safe to repeat.

use std::time::Duration;

use bytes::Bytes;
use forte_statemachine::RunId;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::output::{Gap, Page};

/// An agent answers every call within this time.
pub const CALL_WAIT: Duration = Duration::from_secs(5);

/// A request about one run on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// The run.
    pub run: RunId,
    /// The caller knows that the run has ended, so an agent that has not heard of it never will.
    pub over: bool,
    /// What is wanted.
    pub request: Request,
}

/// The kinds of [`Call`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Read the spool.
    Read {
        /// Where to start.
        offset: u64,
        /// Skip all but about this many bytes.
        tail: Option<u64>,
        /// Wait for output if there is none yet.
        wait: bool,
        /// What must stay in the spool for this reader.
        hold: Option<Hold>,
    },
    /// Say what is missing from the spool or, with an empty page, where it ends.
    Check {
        /// Its final size, if the log knows that.
        bytes: Option<u64>,
    },
    /// Say that a reader is still there, however slow.
    Hold(Hold),
    /// Write to the ranks' standard input.
    Write(Input),
}

/// An attached reader's claim: output from `offset` on must be kept, and what is before it may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// The reader.
    pub reader: Uuid,
    /// It has everything before this.
    pub offset: u64,
}

/// A piece of standard input. A writer sends the next only once this one is [`Answer::Written`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Input {
    /// The writer.
    pub writer: Uuid,
    /// How many bytes that writer sent before these, which is how a repeat is recognized.
    pub offset: u64,
    /// The bytes.
    pub bytes: Bytes,
    /// The input ends after them.
    pub last: bool,
}

/// The reply to a [`Call`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// Output, perhaps none.
    Page(Page),
    /// The rest of the spool cannot be had.
    Gap(Gap),
    /// The input is in the ranks' pipes.
    Written,
    /// No rank here will read any more input.
    Closed,
    /// Nothing to say yet: ask again.
    Pending,
}
