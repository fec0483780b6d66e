//! What makes the repeats of a write take effect once.

use std::{fmt, num::ParseIntError, str::FromStr};

use serde::Serialize;
use uuid::Uuid;

use crate::{Error, encoding};

/// How far the log had come, counted in requests. It dates a request without any clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogPosition {
    pub(crate) facts: u64,
    pub(crate) writes: u64,
}

/// Names one write or fact, through all of its repeats.
#[derive(Clone, Copy, Debug)]
pub struct RequestId {
    /// The same for every repeat.
    pub uuid: Uuid,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    /// Only the registry itself repeats it, and dates it for that.
    Once,
    Dated(LogPosition),
    /// With the checksum of what is asked, once that is known.
    Keyed(Option<u32>),
}

impl RequestId {
    /// For a request that its caller will not repeat.
    pub fn once() -> Self {
        Self { uuid: Uuid::new_v4(), kind: Kind::Once }
    }

    /// For a request that was first sent after the log had reached `began`. A repeat takes effect
    /// once, or is refused with [`Error::TooOld`].
    pub fn dated(uuid: Uuid, began: LogPosition) -> Self {
        Self { uuid, kind: Kind::Dated(began) }
    }

    /// For a request of unknown age. It is remembered for [`KEYS_KEPT`](crate::limits::KEYS_KEPT)
    /// at least, and meanwhile a different request with the same id is refused.
    pub fn keyed(uuid: Uuid) -> Self {
        Self { uuid, kind: Kind::Keyed(None) }
    }

    /// The id of one part of this request.
    #[must_use]
    pub fn part(self, uuid: Uuid) -> Self {
        Self { uuid, ..self }
    }

    /// Whether its caller may send it again.
    pub fn may_be_repeated(self) -> bool {
        !matches!(self.kind, Kind::Once)
    }

    /// Says what is asked, so that a repeat can be told from another request with the same key.
    /// Only the first call counts. Use it where the fact itself differs between repeats.
    pub fn asking(self, content: &impl Serialize) -> Result<Self, Error> {
        if !matches!(self.kind, Kind::Keyed(None)) {
            return Ok(self);
        }
        let encoded = encoding::to_vec(content).map_err(|error| Error::Encode(error.into()))?;
        Ok(Self { kind: Kind::Keyed(Some(crc32fast::hash(&encoded))), ..self })
    }
}

impl fmt::Display for LogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.facts, self.writes)
    }
}

impl FromStr for LogPosition {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (facts, writes) = text.split_once('.').unwrap_or_default();
        Ok(Self { facts: facts.parse()?, writes: writes.parse()? })
    }
}
