//! The cluster version: which rules the fold follows.
//!
//! Every command is logged under a version. The cluster's version is the highest in its log so
//! far, and each command is folded by the rules of that version. A server logs a higher one only
//! in an empty log, or as the leader once every member has said that it supports it.

use std::{fmt, io};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A set of rules for the fold, with the fields and events that they bring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
pub struct Version(pub u8);

impl Version {
    /// Forte 0.1. Its logs are read, but its servers are refused, so nothing new is logged under it.
    pub const V1: Self = Self(1);
    /// Exact comparisons, dated request ids, and a checksum of the events.
    pub const V2: Self = Self(2);
    /// The newest that this release supports.
    pub const NEWEST: Self = Self::V2;

    /// Fails unless a server that supports up to `newest` can read what has this version.
    pub(crate) fn require_within(self, newest: Self) -> io::Result<()> {
        if (Self::V1..=newest).contains(&self) {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "the cluster's data is at version {self}, and this Forte supports up to version \
             {newest}; start this server with a newer Forte"
        )))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
