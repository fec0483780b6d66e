//! Who leads.

use crate::net::ServerId;

/// What this server knows of the leader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    /// The leader, if one is known.
    pub leader: Option<ServerId>,
    /// The current term.
    pub term: u64,
    /// Whether this server is the leader.
    pub leading: bool,
    /// Whether this server has heard from a majority lately.
    pub in_touch: bool,
}
