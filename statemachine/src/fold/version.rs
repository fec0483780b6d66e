//! The cluster version: which rules the fold follows.

/// A set of rules. A fact is folded by those that were in force when it was logged.
///
/// A change to what an existing fact does, or to the bytes of its events, needs a new version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u8);

impl Version {
    /// What followed Forte 0.1, whose version is 1.
    pub const V2: Self = Self(2);
    /// The newest that this release supports.
    pub const NEWEST: Self = Self::V2;
}

impl Default for Version {
    fn default() -> Self {
        Self::NEWEST
    }
}
