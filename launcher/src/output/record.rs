//! The records that a spool holds, and the entries that readers get.
//!
//! A record is a fixed head (length, rank, time, kind) and that many bytes. It holds whole lines
//! of one stream of one rank, or a piece of a line that is very long or was left unfinished.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use bytes::{Buf, BufMut, Bytes};
use forte_statemachine::{Attempt, JobId, NodeName, Rank, RunId};
use serde::{Deserialize, Serialize};

/// The size of a record's head.
pub(crate) const HEAD_BYTES: usize = 17;

/// One of a rank's two output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        })
    }
}

/// One spool: what one attempt of a job wrote on one node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    /// The job, which may be a child of the one that was asked for.
    pub job: JobId,
    /// Its attempt.
    pub attempt: Attempt,
    /// Where the ranks ran.
    pub node: NodeName,
}

impl Origin {
    /// The run that wrote it.
    pub fn run(&self) -> RunId {
        RunId { job: self.job, attempt: self.attempt }
    }
}

/// Something that a rank wrote.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Text {
    /// Who wrote it.
    pub rank: Rank,
    /// Where to.
    pub stream: Stream,
    /// When its node read it.
    pub time: SystemTime,
    /// The bytes, exactly as written.
    pub bytes: Bytes,
    /// These bytes are a piece of a long line whose next piece is on its way.
    pub continues: bool,
}

/// Output that a reader cannot have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "reason", rename_all = "kebab-case")]
pub enum Gap {
    /// The spool was full, so its oldest records made room.
    Overwritten {
        /// How much of the spool is gone.
        bytes: u64,
    },
    /// The spool was never finished: its shepherd was killed, or its disk was full.
    CutShort,
    /// The node has deleted the spools of jobs this old.
    Expired,
    /// The spool is damaged, or the cursor does not belong to it.
    Unreadable,
    /// The node is out of reach. A later reader may have more luck.
    Unreachable,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overwritten { bytes } => {
                write!(f, "{bytes} bytes were dropped to make room for later output")
            }
            Self::CutShort => f.write_str("the node was interrupted, so the end may be missing"),
            Self::Expired => f.write_str("the node has dropped the output of jobs this old"),
            Self::Unreadable => f.write_str("the rest cannot be read from the node's spool"),
            Self::Unreachable => f.write_str("the node is out of reach, so some may be missing"),
        }
    }
}

/// One step in a spool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    /// Output.
    Text(Text),
    /// A hole in the output.
    Gap(Gap),
}

/// Consecutive entries of one spool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    /// The spool.
    pub origin: Origin,
    /// What it held. May be empty, where a rank filter took everything.
    pub entries: Vec<Entry>,
    /// The offset in the spool at which to go on.
    pub next: u64,
    /// The spool has nothing more, and never will.
    pub last: bool,
}

/// What a record holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kind {
    pub stream: Stream,
    pub continues: bool,
}

impl Kind {
    /// Never zero, so that zeroed blocks are not taken for records.
    fn code(self) -> u8 {
        1 + self.stream as u8 + 2 * u8::from(self.continues)
    }

    fn from_code(code: u8) -> Option<Self> {
        let stream = if code % 2 == 1 { Stream::Stdout } else { Stream::Stderr };
        (1..=4).contains(&code).then_some(Self { stream, continues: code > 2 })
    }
}

/// The head of a record whose body is `length` bytes.
pub(crate) fn head(kind: Kind, rank: Rank, time: SystemTime, length: usize) -> [u8; HEAD_BYTES] {
    let micros = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros();
    let mut head = [0; HEAD_BYTES];
    let mut fields = &mut head[..];
    fields.put_u32_le(length as u32);
    fields.put_u32_le(rank.0);
    fields.put_u64_le(micros as u64);
    fields.put_u8(kind.code());
    head
}

/// The length of the longest run of whole records at the front of `bytes`.
pub(crate) fn whole_records(bytes: &[u8]) -> usize {
    let mut end = 0;
    while let Some(length) = bytes[end..].first_chunk().map(|head| u32::from_le_bytes(*head))
        && HEAD_BYTES + length as usize <= bytes.len() - end
    {
        end += HEAD_BYTES + length as usize;
    }
    end
}

/// Appends the entries in `records`. Anything but whole, valid records ends with `None`.
pub(crate) fn decode(mut records: Bytes, entries: &mut Vec<Entry>) -> Option<()> {
    while !records.is_empty() {
        let length = records.try_get_u32_le().ok()? as usize;
        let rank = Rank(records.try_get_u32_le().ok()?);
        let time = SystemTime::UNIX_EPOCH + Duration::from_micros(records.try_get_u64_le().ok()?);
        let Kind { stream, continues } = Kind::from_code(records.try_get_u8().ok()?)?;
        let bytes = (length <= records.len()).then(|| records.split_to(length))?;
        entries.push(Entry::Text(Text { rank, stream, time, bytes, continues }));
    }
    Some(())
}
