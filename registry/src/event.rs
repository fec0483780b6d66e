//! Events: what the fold tells the world, numbered without gaps and the same on every server.
//!
//! An event is rendered once, into one shared buffer that serves subscribers and history alike:
//! a format version, a compact [`Stamp`] for filters and indexes, and then its JSON.

use std::{
    fmt,
    io::{self, Write as _},
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Version, number::number};

const FORMAT: u8 = 1;
/// The last millisecond that RFC 3339 can write.
const END_OF_YEAR_9999: u64 = 253_402_300_799_999;

number! {
    /// An event's place in the one sequence of all events, from 1. Zero is before the first.
    Seq
}

impl Seq {
    /// The position after this one.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

/// The generic fields of an event, on which subscriptions, triggers and indexes match.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header<'a> {
    /// The event's type, such as `gate.opened`.
    pub kind: &'a str,
    /// The job whose history this event is part of.
    pub job: Option<u64>,
    /// The node concerned.
    pub node: Option<&'a str>,
    /// The key, gate or trigger concerned.
    pub name: Option<&'a str>,
    /// Whether this is the job's last event.
    pub closes: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Stamp<'a> {
    time: u64,
    offset: u64,
    #[serde(borrow)]
    header: Header<'a>,
}

/// Something that happened. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// Its place in the sequence.
    pub seq: Seq,
    /// Milliseconds since the epoch.
    pub time: u64,
    /// As in [`Header::job`].
    pub job: Option<u64>,
    /// As in [`Header::closes`].
    pub closes: bool,
    /// Bytes in all events before this one, so that retention can measure any stretch at once.
    pub(crate) offset: u64,
    record: Bytes,
    json_at: usize,
}

impl Event {
    /// The generic fields.
    pub fn header(&self) -> Header<'_> {
        postcard::from_bytes::<Stamp<'_>>(&self.record[1..]).unwrap_or_default().header
    }

    /// One line of JSON: `seq`, `time`, and then the fields of the body.
    pub fn json(&self) -> &[u8] {
        &self.record[self.json_at..]
    }

    /// A copy of one of the registry's own events under another type. It is never stored.
    pub(crate) fn with_kind(&self, kind: &str) -> Self {
        let header = self.header();
        let mut record = vec![FORMAT];
        let stamp =
            Stamp { time: self.time, offset: self.offset, header: Header { kind, ..header } };
        // Writing to a vector cannot fail.
        let _ = postcard::to_io(&stamp, &mut record);
        let json_at = record.len();
        // The type comes before any text of the user's.
        record.extend(String::from_utf8_lossy(self.json()).replacen(header.kind, kind, 1).bytes());
        Self { record: record.into(), json_at, ..*self }
    }

    /// The stored form.
    pub(crate) fn record(&self) -> &Bytes {
        &self.record
    }

    pub(crate) fn from_record(seq: Seq, record: Bytes) -> io::Result<Self> {
        let [FORMAT, rest @ ..] = &record[..] else {
            return Err(io::Error::other(format!("event {seq} was stored by a newer release")));
        };
        let (Stamp { time, offset, header }, json) =
            postcard::take_from_bytes(rest).map_err(io::Error::other)?;
        let (job, closes, json_at) = (header.job, header.closes, record.len() - json.len());
        Ok(Self { seq, time, job, closes, offset, record, json_at })
    }
}

/// How far the fold has come.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    pub seq: Seq,
    pub time: u64,
    /// Bytes in all events so far.
    pub offset: u64,
    /// A CRC-32 of all events since version 1 ended. Replicas compare it.
    #[serde(default)]
    pub checksum: u32,
}

/// Numbers and renders events, and holds them until they are published.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Journal {
    pub position: Position,
    /// The highest version that any command has had. `None` before the first command.
    #[serde(default = "version_of_old_snapshots")]
    pub version: Option<Version>,
    /// Where version 1 ended, once it has.
    #[serde(default)]
    end_of_version_1: Seq,
    #[serde(skip)]
    pub pending: Vec<Event>,
    #[serde(skip)]
    scratch: Vec<u8>,
}

fn version_of_old_snapshots() -> Option<Version> {
    Some(Version::V1)
}

impl Journal {
    /// Takes note of a command's version. The cluster's version never falls.
    pub fn raise_version(&mut self, version: Version) {
        if self.version == Some(Version::V1) {
            // Snapshots of version 1 hold no checksum, so replicas can only agree from here on.
            self.position.checksum = 0;
            self.end_of_version_1 = self.position.seq;
        }
        self.version = self.version.max(Some(version));
    }

    /// The last event that was made under version 1, or zero.
    pub fn last_of_version_1(&self) -> Seq {
        if self.version == Some(Version::V1) { self.position.seq } else { self.end_of_version_1 }
    }

    /// The checksum of the events so far, once it is the same on every replica.
    pub fn checksum(&self) -> Option<u32> {
        (self.version >= Some(Version::V2)).then_some(self.position.checksum)
    }

    pub fn emit(&mut self, header: Header<'_>, body: &impl Serialize) -> Seq {
        let Position { seq, time, offset, checksum } = self.position;
        let seq = seq.next();
        let json_at = self.open(seq, &Stamp { time, offset, header });
        let body_at = self.scratch.len();
        let rendered = serde_json::to_writer(&mut self.scratch, body);
        if rendered.is_ok() && self.scratch[body_at..].starts_with(b"{\"") {
            self.scratch[body_at] = b',';
        } else {
            // The fold cannot fail, and the sequence can have no gap.
            tracing::error!(%seq, header.kind, ?rendered, "an event's body is not a JSON object");
            self.scratch.truncate(body_at);
            self.scratch.push(b'}');
        }
        let record = Bytes::copy_from_slice(&self.scratch);
        let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
        hasher.update(&record);
        let checksum = hasher.finalize();
        self.position = Position { seq, time, offset: offset + record.len() as u64, checksum };
        let Header { job, closes, .. } = header;
        self.pending.push(Event { seq, time, job, closes, offset, record, json_at });
        seq
    }

    /// Writes all that comes before the body, and returns where the JSON starts.
    fn open(&mut self, seq: Seq, stamp: &Stamp<'_>) -> usize {
        self.scratch.clear();
        self.scratch.push(FORMAT);
        // Writing to a vector cannot fail.
        let _ = postcard::to_io(stamp, &mut self.scratch);
        let json_at = self.scratch.len();
        let _ = write!(self.scratch, r#"{{"seq":{seq},"time":"{}""#, rfc3339(stamp.time));
        json_at
    }

    /// Takes back every event emitted since `position`.
    pub fn rewind(&mut self, position: Position) {
        self.pending.retain(|event| event.seq <= position.seq);
        self.position = position;
    }
}

fn rfc3339(time: u64) -> impl fmt::Display {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(time.min(END_OF_YEAR_9999)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_event_is_seq_and_time_and_then_its_body_and_survives_storage() {
        let mut journal = Journal::default();
        journal.position.time = 1_798_884_000_123;
        let header =
            Header { kind: "gate.opened", job: Some(7), name: Some("x"), ..Header::default() };
        journal.emit(header, &json!({"type": "gate.opened"}));

        let event = &journal.pending[0];
        let json = br#"{"seq":1,"time":"2027-01-02T10:00:00.123Z","type":"gate.opened"}"#;
        assert_eq!((event.json(), event.header()), (&json[..], header));
        assert_eq!(&Event::from_record(Seq(1), event.record().clone()).unwrap(), event);
    }
}
