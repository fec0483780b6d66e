//! The records that a spool holds, and the entries that readers get.
//!
//! A record is a fixed head (length, rank, time, kind) and that many bytes. It holds whole lines
//! of one stream of one rank, or a piece of a line that is very long or was left unfinished. One
//! that is meant for a disk ends with a checksum, since a power cut can leave holes in a file.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use forte_statemachine::{Attempt, JobId, NodeName, Rank, RunId};
use serde::{Deserialize, Serialize};

/// The size of a record's head.
const HEAD_BYTES: usize = 17;

/// The bit in a record's kind that says that its last four bytes are a checksum of the rest.
const HAS_CHECKSUM: u8 = 0x10;

/// The most that one write stores and one read returns. Every record is smaller.
pub(crate) const PAGE_BYTES: usize = 512 << 10;

/// Whole records from a spool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// Where the records start: later than asked for, if some are gone.
    pub offset: u64,
    /// The records.
    pub records: Bytes,
    /// How much has been written after them.
    pub remaining: u64,
    /// They reach the end, and nothing more will be written.
    pub last: bool,
}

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
    /// Forte wrote this about the rank. It is shown whichever ranks a reader has chosen.
    #[serde(default)]
    pub is_remark: bool,
}

/// Output that a reader cannot have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "reason", rename_all = "kebab-case")]
pub enum Gap {
    /// The node had no room for these records.
    Overwritten {
        /// How much of the spool is gone.
        bytes: u64,
    },
    /// The spool was never finished: its shepherd was killed, or its node went down.
    CutShort,
    /// The node no longer has the spool.
    Expired,
    /// The spool is damaged, or the cursor does not belong to it.
    Unreadable,
    /// The node is out of reach. A later reader may have more luck.
    Unreachable,
    /// It went with a node whose loss the job survived.
    NodeLost,
}

impl Gap {
    /// Whether a command that met this gap must not exit with 0.
    pub fn is_failure(&self) -> bool {
        *self != Self::NodeLost
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overwritten { bytes } => {
                write!(f, "about {bytes} bytes were dropped for lack of room")
            }
            Self::CutShort => f.write_str("the node was interrupted, so the end may be missing"),
            Self::Expired => {
                f.write_str("it is gone from the node: dropped to make room, or deleted")
            }
            Self::Unreadable => f.write_str("the rest cannot be read from the node's spool"),
            Self::Unreachable => f.write_str("the node is out of reach, so some may be missing"),
            Self::NodeLost => f.write_str("some may have gone with the node, which was lost"),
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
    pub is_remark: bool,
}

impl Kind {
    pub const REMARK: Self = Self { stream: Stream::Stderr, continues: false, is_remark: true };
    const REMARK_CODE: u8 = 5;

    /// Never zero, so that zeroed blocks are not taken for records.
    fn code(self) -> u8 {
        if self.is_remark {
            return Self::REMARK_CODE;
        }
        1 + self.stream as u8 + 2 * u8::from(self.continues)
    }

    fn from_code(code: u8) -> Option<Self> {
        let stream = if code % 2 == 1 { Stream::Stdout } else { Stream::Stderr };
        match code {
            1..=4 => Some(Self { stream, continues: code > 2, is_remark: false }),
            Self::REMARK_CODE => Some(Self::REMARK),
            _ => None,
        }
    }
}

/// Records that are being written.
#[derive(Debug, Default)]
pub(crate) struct Records {
    pub bytes: BytesMut,
    pub with_checksums: bool,
}

impl Records {
    /// Adds one record, whose text is all of `parts`.
    pub fn push(&mut self, kind: Kind, rank: Rank, time: SystemTime, parts: &[&[u8]]) {
        let micros = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros();
        let (checksum_bytes, flag) = if self.with_checksums { (4, HAS_CHECKSUM) } else { (0, 0) };
        let length = parts.iter().map(|part| part.len()).sum::<usize>() + checksum_bytes;
        let start = self.bytes.len();
        self.bytes.reserve(HEAD_BYTES + length);
        self.bytes.put_u32_le(length as u32);
        self.bytes.put_u32_le(rank.0);
        self.bytes.put_u64_le(micros as u64);
        self.bytes.put_u8(kind.code() | flag);
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        if self.with_checksums {
            self.bytes.put_u32_le(crc32fast::hash(&self.bytes[start..]));
        }
    }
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
        let length = HEAD_BYTES + u32::from_le_bytes(*records.first_chunk()?) as usize;
        let mut bytes = (length <= records.len()).then(|| records.split_to(length))?;
        if bytes[HEAD_BYTES - 1] & HAS_CHECKSUM != 0 {
            let checksum = bytes.split_off(length - 4).get_u32_le();
            (bytes.len() >= HEAD_BYTES && checksum == crc32fast::hash(&bytes)).then_some(())?;
        }
        bytes.advance(4);
        let rank = Rank(bytes.get_u32_le());
        let time = SystemTime::UNIX_EPOCH + Duration::from_micros(bytes.get_u64_le());
        let Kind { stream, continues, is_remark } =
            Kind::from_code(bytes.get_u8() & !HAS_CHECKSUM)?;
        entries.push(Entry::Text(Text { rank, stream, time, bytes, continues, is_remark }));
    }
    Some(())
}

/// A record of `length` bytes that all hold `number`, for tests.
#[cfg(test)]
pub(crate) fn sample(number: usize, length: usize) -> Vec<u8> {
    let kind = Kind { stream: Stream::Stdout, continues: false, is_remark: false };
    let mut records = Records::default();
    records.push(kind, Rank(number as u32), SystemTime::UNIX_EPOCH, &[&vec![number as u8; length]]);
    records.bytes.into()
}
