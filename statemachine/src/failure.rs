//! Why a job failed, and the exit status that follows.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Exit, GateName, JobId, NodeName, RankSet};

/// One cause, with every rank and node that met it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    /// What went wrong.
    pub cause: Cause,
    /// The ranks at fault, if any are.
    pub ranks: RankSet,
    /// Their nodes.
    pub nodes: BTreeSet<NodeName>,
    /// The first rank's last lines of stderr, or Forte's explanation. It is the job's own text.
    pub detail: String,
}

/// What went wrong.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Cause {
    /// Ranks ended badly.
    Exit { exit: Exit },
    /// Ranks initialized MPI and exited without finalizing.
    Unfinalized,
    /// A rank called `MPI_Abort`.
    Aborted { code: i32 },
    /// The job's time limit passed.
    Timeout,
    /// The start-up limit passed with ranks still missing from this gate.
    StartupTimeout { gate: GateName },
    /// Ranks exited while the others waited for them in this MPI fence.
    Deserted { gate: GateName },
    /// The ranks' node went silent.
    NodeLost,
    /// The job cannot be placed; `code` is the mapper's error code.
    Unplaceable { code: String },
    /// A child job failed with this status.
    ChildFailed { child: JobId, code: u8 },
    /// Child jobs outlived the job's ranks for longer than its limit, and were cancelled.
    ChildTimeout,
    /// Ranks that may restart one by one turned out to use MPI.
    MpiRankRestart,
    /// A process that the ranks wrote their output through had not finished after the grace.
    FilterKilled,
    /// A node could not store what its ranks wrote.
    OutputNotStored,
}

impl Cause {
    /// The status of a job whose first failure this is.
    pub fn exit_code(&self) -> u8 {
        match *self {
            Self::Exit { exit } => exit.code(),
            // A status keeps only the low byte, which must not turn a failure into success.
            Self::Aborted { code } => (code as u8).max((code != 0).into()),
            Self::Unfinalized | Self::Deserted { .. } => 1,
            Self::Timeout | Self::StartupTimeout { .. } | Self::ChildTimeout => 124,
            Self::NodeLost | Self::FilterKilled | Self::OutputNotStored => 125,
            Self::Unplaceable { ref code } if code == "no-spare-node" => 125,
            Self::Unplaceable { .. } | Self::MpiRankRestart => 2,
            Self::ChildFailed { code, .. } => code,
        }
    }

    /// Whether a new attempt could end differently.
    pub(crate) fn is_worth_retrying(&self) -> bool {
        match self {
            Self::Exit { exit } => exit.is_worth_retrying(),
            Self::Timeout
            | Self::ChildTimeout
            | Self::Unplaceable { .. }
            | Self::MpiRankRestart
            | Self::FilterKilled => false,
            // A later success would hide the loss.
            Self::OutputNotStored => false,
            _ => true,
        }
    }

    /// Whether the other ranks can go on, if the job asks for that.
    pub(crate) fn spares_others(&self) -> bool {
        matches!(
            self,
            Self::Exit { .. } | Self::Unfinalized | Self::NodeLost | Self::ChildFailed { .. }
        )
    }
}

/// One sentence, without the detail: "ranks 2,5-7 on node3 exited with status 1".
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = fmt::from_fn(|f| self.write_ranks(f));
        match &self.cause {
            Cause::Exit { exit } => write!(f, "{who} {exit}"),
            Cause::Unfinalized => write!(f, "{who} exited without calling MPI_Finalize"),
            Cause::Aborted { code } => write!(f, "{who} called MPI_Abort with code {code}"),
            Cause::Timeout => f.write_str("the job reached its timeout"),
            Cause::StartupTimeout { gate } => {
                write!(f, "start-up timeout: {who} had not reached gate {gate}")
            }
            Cause::Deserted { gate } => {
                write!(f, "{who} exited while the others waited at MPI's gate {gate}")
            }
            Cause::NodeLost => write!(f, "{who} went down with the lost node"),
            Cause::Unplaceable { .. } => f.write_str("the job cannot be placed"),
            Cause::ChildFailed { child, code } => {
                write!(f, "child job {child} failed with status {code}")
            }
            Cause::FilterKilled => write!(
                f,
                "output of {who} may be missing: a filter that it went through had not finished \
                 after the grace; raise --grace, or have the rank wait for the filter"
            ),
            Cause::OutputNotStored => write!(f, "the output of {who} could not be stored"),
            Cause::ChildTimeout => f.write_str(
                "child jobs were still running at the --child-timeout, and were cancelled",
            ),
            Cause::MpiRankRestart => write!(
                f,
                "{who} called MPI_Init, and MPI cannot survive the restart of a single rank; \
                 use --max-restarts to restart the whole job"
            ),
        }
    }
}

impl Failure {
    fn write_ranks(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NODES_NAMED: usize = 4;
        write!(f, "rank{} {}", if self.ranks.len() == 1 { "" } else { "s" }, self.ranks)?;
        for (index, node) in self.nodes.iter().take(NODES_NAMED).enumerate() {
            write!(f, "{}{node}", if index == 0 { " on " } else { ", " })?;
        }
        match self.nodes.len().saturating_sub(NODES_NAMED) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}
