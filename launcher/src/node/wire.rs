//! What an agent and a shepherd say to each other, in the frames of a `net::Channel`.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use forte_statemachine::{Directive, Exit, Exited, RankSet, Report, RunId};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Input, room::Room, shared_buffer::SharedBuffer};
use crate::{pmi, protocol::Assignment};

/// Shepherds outlive their agent, so one of a later release may have to adopt them.
pub(super) const VERSION: u32 = 2;

/// Milliseconds since boot: a clock that agents and shepherds share, and that nobody can set.
pub(super) fn uptime() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// What an agent passes on to a run's shepherd.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The run's desired state.
    Direct(Directive),
    /// The ranks may run until the agent's clock reads this.
    Renew(u64),
    /// From the leader's hub.
    Exchange(pmi::Downstream),
    /// Exchange messages may have been lost, in either direction.
    Resend,
    /// Kill what is left, and finish the spool.
    Release,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToShepherd {
    /// Only for an idle shepherd.
    Start(Box<Start>),
    Order(Order),
    /// The oldest output that an attached reader still needs.
    Hold(Option<u64>),
    /// How much of the disk output may take now.
    Room(Room),
    Input(Input),
    /// The whole job has succeeded, so what the shepherd is keeping may outlive it.
    Spare,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Start {
    pub assignment: Assignment,
    pub directive: Directive,
    /// The ranks' `FORTE_ENDPOINTS`.
    pub endpoints: String,
    /// The ranks' `FORTE_CA`.
    pub ca: Option<PathBuf>,
    pub room: Room,
    /// Without a home, the shepherd keeps nothing on disk and ends the run when its agent goes.
    pub home: Option<Home>,
}

/// A shepherd's files in its agent's state directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Home {
    /// Where it listens for the agent's successor.
    pub socket: PathBuf,
    pub spool: SpoolPath,
}

/// Where a spool's files are: the first at this path, and the later ones in a directory beside it,
/// each named after the offset at which it starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SpoolPath(pub PathBuf);

impl SpoolPath {
    const LATER: &str = ".more";

    /// The run that an entry in the directory of spools belongs to.
    pub fn run_of(name: &str) -> Option<RunId> {
        RunId::parse(name.strip_suffix(Self::LATER).unwrap_or(name))
    }

    /// The directory of all spools.
    pub fn directory(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    pub fn later_files(&self) -> PathBuf {
        let mut path = self.0.clone().into_os_string();
        path.push(Self::LATER);
        path.into()
    }

    pub fn file(&self, offset: u64) -> PathBuf {
        if offset == 0 { self.0.clone() } else { self.later_files().join(offset.to_string()) }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum FromShepherd {
    /// The first message to an agent that adopts this shepherd.
    Hello {
        version: u32,
        run: Option<RunId>,
    },
    Report(Report),
    Exchange(pmi::Upstream),
    /// The spool reaches to `end`, and has new files that start at these offsets.
    Output {
        end: u64,
        new_files: Vec<u64>,
    },
    /// A page of the spool that is not on disk. The records follow the message in its frame.
    Records {
        offset: u64,
        #[serde(skip)]
        records: Bytes,
    },
    /// The same, but the records are in the buffer that shepherd and agent share.
    SharedRecords {
        offset: u64,
        length: usize,
    },
    /// Output waits for so many more free bytes, going by this [`Room::keep_free`].
    NeedsRoom {
        bytes: u64,
        keep_free: u64,
    },
    Fed(Fed),
    /// Nothing is left of a released run but its spool, and the shepherd can take another.
    Idle,
    /// As `Idle`, but it keeps these processes of a standalone run, and so takes no other. They
    /// are killed when the agent hangs up, unless [`ToShepherd::Spare`] came first.
    Keeping(String),
    /// As `Idle`, but a process could not be killed. The next run would be blamed for it, so this
    /// shepherd is to be dismissed.
    Unusable,
}

impl FromShepherd {
    /// What follows the message in its frame.
    pub fn records(&self) -> Option<&Bytes> {
        if let Self::Records { records, .. } = self { Some(records) } else { None }
    }

    /// The message with its records, from the `rest` of its frame or from the shared `buffer`.
    pub fn with_records(self, rest: Bytes, buffer: Option<&mut SharedBuffer>) -> Self {
        match (self, buffer) {
            (Self::Records { offset, .. }, _) => Self::Records { offset, records: rest },
            (Self::SharedRecords { offset, length }, Some(buffer)) => {
                Self::Records { offset, records: buffer.take(length) }
            }
            (other, _) => other,
        }
    }
}

/// How far standard input has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Fed {
    /// This writer's input is in the pipes, up to this [`Input::end`].
    Through(Uuid, u64),
    /// Nobody will read more.
    Closed,
}

impl Input {
    /// Where this piece ends. The end of the input counts as one more byte.
    pub(super) fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes.len() as u64 + u64::from(self.last))
    }
}

/// The report of a run that its node could not even set up.
pub(super) fn not_started(ranks: RankSet, error: &std::io::Error) -> Report {
    let detail = format!("cannot set up the job: {error}");
    let exited = Exited { ranks, incarnation: 0, exit: Exit::StartFailed, stopped: false, detail };
    Report { exited: vec![exited], output_bytes: Some(0), ..Report::default() }
}
