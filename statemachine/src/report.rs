//! What a node says about its share of a job.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Attempt, JobId, Rank, RankSet, Signal, spec::is_default};

/// One attempt of one job: the unit that a shepherd runs on each node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId {
    /// The job.
    pub job: JobId,
    /// Its attempt.
    pub attempt: Attempt,
}

impl RunId {
    /// Reads `JOB.ATTEMPT`, as a run is displayed.
    pub fn parse(text: &str) -> Option<Self> {
        let (job, attempt) = text.split_once('.')?;
        Some(Self { job: job.parse().ok()?, attempt: attempt.parse().ok()? })
    }

    /// The registry segment that belongs to this run alone.
    pub fn segment(self) -> String {
        format!("job.{self}")
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.attempt)
    }
}

/// Everything that has happened to a run on one node.
///
/// A report is cumulative, so only the newest matters and any may be repeated. It may leave out a
/// rank's earlier incarnations, and fences that are open.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Ranks that are or were executing.
    #[serde(skip_serializing_if = "is_default")]
    pub started: Vec<Started>,
    /// Ranks that have connected to PMI or PMIx.
    #[serde(skip_serializing_if = "is_default")]
    pub initialized: RankSet,
    /// Ranks that have entered each whole-job fence, numbered from 1, in order.
    #[serde(skip_serializing_if = "is_default")]
    pub fences: Vec<(u32, RankSet)>,
    /// Ranks that have finalized.
    #[serde(skip_serializing_if = "is_default")]
    pub finalized: RankSet,
    /// An `MPI_Abort`, reported at once because the rank waits to be killed.
    #[serde(skip_serializing_if = "is_default")]
    pub abort: Option<Abort>,
    /// Ranks that are gone, with their output drained, in the order of their exits.
    #[serde(skip_serializing_if = "is_default")]
    pub exited: Vec<Exited>,
    /// The port that it has reserved for rank 0 of a PyTorch job, if other nodes wait for it.
    #[serde(skip_serializing_if = "is_default")]
    pub master_port: Option<u16>,
    /// What the ranks have left running, if they have ever left anything.
    #[serde(skip_serializing_if = "is_default")]
    pub leftovers: Option<Leftovers>,
    /// The size of the output so far, framing included, while nothing runs that could add to it.
    #[serde(skip_serializing_if = "is_default")]
    pub output_bytes: Option<u64>,
    /// Why some of the ranks' output could be neither stored nor delivered.
    #[serde(skip_serializing_if = "is_default")]
    pub output_error: Option<String>,
    /// The shepherd is gone: every rank that is not listed as exited is lost.
    #[serde(skip_serializing_if = "is_default")]
    pub lost: bool,
}

/// The state of the processes that a node's ranks left running when the last of them exited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Leftovers {
    /// They may still write output, so the job must not end yet.
    Running,
    /// They have ended, have been removed, or may outlive the job.
    Settled,
    /// As `Settled`, but a filter was killed before it had passed on the ranks' output.
    OutputLost,
}

/// Ranks that began to execute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Started {
    /// The ranks.
    pub ranks: RankSet,
    /// Their process ids, in rank order.
    pub pids: Vec<u32>,
    /// How often each had restarted before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub incarnation: u32,
}

/// A rank's request to end the whole job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Abort {
    /// The rank that asked.
    pub rank: Rank,
    /// The code that it gave.
    pub code: i32,
    /// The message that it gave, or else its last lines of stderr.
    pub message: String,
}

/// Ranks that ended in the same way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exited {
    /// The ranks.
    pub ranks: RankSet,
    /// How often each had restarted before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub incarnation: u32,
    /// How they ended.
    pub exit: Exit,
    /// They had been told to stop, so this is no failure.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stopped: bool,
    /// After a failure, the first rank's last lines of stderr, or why it could not start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub detail: String,
}

impl Exited {
    /// First incarnations that ended by themselves, with nothing more to say.
    pub fn new(ranks: RankSet, exit: Exit) -> Self {
        Self { ranks, incarnation: 0, exit, stopped: false, detail: String::new() }
    }
}

/// How a rank ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    /// It exited by itself.
    Code(u8),
    /// A signal ended it.
    Signal(Signal),
    /// Its program was not found.
    NotFound,
    /// Its program could not be executed.
    NotExecutable,
    /// The job asks for what this node cannot give: a directory, a binding, descriptors.
    Refused,
    /// Forte failed to start it.
    StartFailed,
    /// The job was stopped before it started.
    NeverStarted,
    /// It showed no progress for too long.
    Stalled,
    /// It passed its memory limit.
    OverMemory,
    /// Its shepherd ended it, having had no word from the servers for a whole lease.
    LeaseExpired,
    /// Its node or its shepherd was lost.
    Lost,
}

impl Exit {
    /// A clean exit.
    pub const SUCCESS: Self = Self::Code(0);

    /// The status that a job gets from this.
    pub fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.exit_code(),
            Self::NotFound => 127,
            Self::NotExecutable => 126,
            Self::Refused => 2,
            Self::Stalled => 124,
            Self::OverMemory => Signal::KILL.exit_code(),
            Self::StartFailed | Self::NeverStarted | Self::LeaseExpired | Self::Lost => 125,
        }
    }

    /// Whether starting the same program again could end differently.
    pub(crate) fn is_worth_retrying(self) -> bool {
        !matches!(self, Self::NotFound | Self::NotExecutable | Self::Refused)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "died of {signal}"),
            Self::NotFound => f.write_str("could not start: program not found"),
            Self::NotExecutable => f.write_str("could not start: program not executable"),
            Self::Refused | Self::StartFailed => f.write_str("could not start"),
            Self::NeverStarted => f.write_str("never started"),
            Self::Stalled => f.write_str("stopped making progress"),
            Self::OverMemory => f.write_str("passed the memory limit"),
            Self::LeaseExpired => f.write_str("outlived the lease while out of touch"),
            Self::Lost => f.write_str("got lost"),
        }
    }
}
