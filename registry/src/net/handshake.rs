//! The first exchange on a [`Channel`](super::Channel): a [`Hello`], answered by
//! `Result<(), Refusal>`. Later versions may add fields, but must keep these readable.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ClusterId, Token};

/// Raised whenever peers or agents of two releases could misunderstand each other.
///
/// Raising it rules out upgrading one server at a time. Prefer a field with a default, or a new
/// [`Version`](crate::Version).
pub const PROTOCOL_VERSION: u32 = 2;

/// The most that is read from a stranger.
pub(super) const MAX_HELLO_BYTES: usize = 4096;

/// The time allowed from the first packet to the end of the handshake.
pub(super) const DEADLINE: Duration = Duration::from_secs(10);

/// What a channel is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// One server speaks to another.
    Peer,
    /// An agent speaks to a server.
    Agent,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub version: u32,
    pub cluster: Option<ClusterId>,
    pub token: Token,
    pub purpose: Purpose,
}

/// Why a server turned a peer or agent away. Retrying does not help.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// The two ends are of incompatible releases.
    #[error(
        "the server speaks protocol version {server} and the caller version {caller}; \
         run the same release of Forte on both"
    )]
    Version {
        /// The server's version.
        server: u32,
        /// The caller's version.
        caller: u32,
    },
    /// The caller does not hold the owner's token.
    #[error("the token is wrong; use the one in this cluster's cluster.json")]
    Token,
    /// The caller expected another cluster at this endpoint.
    #[error("the server belongs to cluster {server}, not {caller}; check the endpoint")]
    Cluster {
        /// The server's cluster.
        server: ClusterId,
        /// The cluster that the caller wanted.
        caller: ClusterId,
    },
}

impl Hello {
    pub fn check(&self, cluster: ClusterId, token: &Token) -> Result<(), Refusal> {
        if self.version != PROTOCOL_VERSION {
            return Err(Refusal::Version { server: PROTOCOL_VERSION, caller: self.version });
        }
        if self.token != *token {
            return Err(Refusal::Token);
        }
        match self.cluster {
            Some(caller) if caller != cluster => Err(Refusal::Cluster { server: cluster, caller }),
            _ => Ok(()),
        }
    }
}
