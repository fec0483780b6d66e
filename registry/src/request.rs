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
    /// Of what is asked, once that is known.
    pub(crate) checksum: Option<u32>,
    /// The id and the checksum of the list of writes that it came in.
    pub(crate) list: Option<(Uuid, u32)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    /// Only the registry itself repeats it, and dates it for that.
    Once,
    Dated(LogPosition),
    Keyed,
}

impl RequestId {
    fn new(uuid: Uuid, kind: Kind) -> Self {
        Self { uuid, kind, checksum: None, list: None }
    }

    /// For a request that its caller will not repeat.
    pub fn once() -> Self {
        Self::new(Uuid::new_v4(), Kind::Once)
    }

    /// For a request that was first sent after the log had reached `began`. A repeat takes effect
    /// once, or is refused with [`Error::TooOld`].
    pub fn dated(uuid: Uuid, began: LogPosition) -> Self {
        Self::new(uuid, Kind::Dated(began))
    }

    /// For a request of unknown age. It is remembered for [`KEYS_KEPT`](crate::limits::KEYS_KEPT)
    /// at least, and meanwhile a different request with the same id is refused.
    pub fn keyed(uuid: Uuid) -> Self {
        Self::new(uuid, Kind::Keyed)
    }

    /// The id of one part of this request.
    #[must_use]
    pub fn part(self, uuid: Uuid) -> Self {
        Self { uuid, ..self }
    }

    /// An id for each write in `list`. Under this id, no write of a different list takes effect.
    pub fn for_each_in(self, list: &[impl Serialize]) -> Result<Vec<Self>, Error> {
        let id_at = |offset| Uuid::from_u128(self.uuid.as_u128().wrapping_add_signed(offset));
        let whole = self.asking(&list)?.checksum.map(|checksum| (id_at(-1), checksum));
        let part = |index| Self { list: whole, ..Self::new(id_at(index), self.kind) };
        Ok((0..).take(list.len()).map(part).collect())
    }

    /// Whether its caller may send it again.
    pub fn may_be_repeated(self) -> bool {
        !matches!(self.kind, Kind::Once)
    }

    /// Says what is asked, so that a repeat can be told from another request with the same key.
    /// Only the first call counts. Use it where the fact itself differs between repeats.
    pub fn asking(self, content: &impl Serialize) -> Result<Self, Error> {
        if self.checksum.is_some() || !self.may_be_repeated() {
            return Ok(self);
        }
        let encoded = encoding::to_vec(content).map_err(|error| Error::Encode(error.into()))?;
        Ok(Self { checksum: Some(crc32fast::hash(&encoded)), ..self })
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
