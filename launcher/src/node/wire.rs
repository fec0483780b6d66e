//! What an agent and a shepherd say to each other, in the frames of a `net::Channel`.

use std::path::PathBuf;

use forte_statemachine::{Directive, Exit, Exited, RankSet, Report, RunId};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Input;
use crate::{pmi, protocol::Assignment};

/// Shepherds outlive their agent, so one of a later release may have to adopt them.
pub(super) const VERSION: u32 = 1;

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
    pub spool_bytes: u64,
    /// Without a home, the shepherd keeps nothing on disk and ends the run when its agent goes.
    pub home: Option<Home>,
}

/// A shepherd's files in its agent's state directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Home {
    /// Where it listens for the agent's successor.
    pub socket: PathBuf,
    pub spool: PathBuf,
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
    /// The spool has grown. `memory` names the part of it that is not on disk.
    Output {
        memory: Option<PathBuf>,
    },
    Fed(Fed),
    /// Nothing is left of a released run but its spool, and the shepherd can take another.
    Idle,
    /// As `Idle`, but it keeps these processes of a standalone run, and so takes no other. They
    /// are killed when the agent hangs up, unless [`ToShepherd::Spare`] came first.
    Keeping(String),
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
    Report { exited: vec![exited], ..Report::default() }
}
