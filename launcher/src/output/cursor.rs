//! How far a reader has got in each of a job's spools.

use std::{collections::BTreeMap, fmt, str::FromStr};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use forte_statemachine::{Attempt, JobId, NodeName};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Batch, Origin};

/// A position in a job's output, which any server can go on from. The default is the start.
///
/// As text it is opaque, and safe in a URL.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor(BTreeMap<Origin, Option<u64>>);

/// Text that is no cursor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a cursor; pass on the one from the last reply unchanged")]
pub struct InvalidCursor;

const VERSION: u8 = 1;

type Written = (u8, Vec<(JobId, Attempt, NodeName, Option<u64>)>);

impl Cursor {
    /// Moves past `batch`.
    pub fn advance(&mut self, batch: &Batch) {
        self.0.insert(batch.origin.clone(), (!batch.last).then_some(batch.next));
    }

    /// The offset at which to go on in one spool, or `None` if that has been read to its end.
    pub fn offset(&self, origin: &Origin) -> Option<u64> {
        self.0.get(origin).copied().unwrap_or(Some(0))
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spools =
            self.0.iter().map(|(it, offset)| (it.job, it.attempt, it.node.clone(), *offset));
        let bytes =
            rmp_serde::to_vec::<Written>(&(VERSION, spools.collect())).map_err(|_| fmt::Error)?;
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Cursor {
    type Err = InvalidCursor;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| InvalidCursor)?;
        let Ok((VERSION, spools)) = rmp_serde::from_slice::<Written>(&bytes) else {
            return Err(InvalidCursor);
        };
        let spool = |(job, attempt, node, offset)| (Origin { job, attempt, node }, offset);
        Ok(Self(spools.into_iter().map(spool).collect()))
    }
}

impl Serialize for Cursor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Cursor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
