//! A job in brief: its state, its status, and its row in a list.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Job;
use crate::{Attempt, GateName, GateState, JobId, Step, Time};

/// A job's state, in a word.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    /// It has not been launched.
    Pending,
    /// Some of its ranks are yet to start.
    Launching,
    /// Its ranks have started.
    Running,
    /// Its ranks are kept from executing.
    Suspended,
    /// An attempt has failed, and the next has not been launched.
    Restarting,
    /// It ended without a failure.
    Succeeded,
    /// It ended after a failure.
    Failed,
    /// A user ended it.
    Cancelled,
}

impl JobState {
    /// Whether the job is over.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A job's row in a list. Its last event holds one, so a list needs no other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Summary {
    /// Its id.
    pub id: JobId,
    /// Its state.
    pub state: JobState,
    /// Its current attempt.
    pub attempt: Attempt,
    /// Its exit status, once it has ended.
    pub exit_code: Option<u8>,
    /// Its name, or else its first program's.
    pub name: String,
    /// The number of ranks; 0 while that depends on a placement yet to come.
    pub size: u32,
    /// The job that it is a child of, or runs beside.
    pub parent: Option<JobId>,
    /// When it was submitted.
    pub submitted: Time,
    /// When it was first launched.
    pub started: Option<Time>,
    /// When it ended.
    pub ended: Option<Time>,
}

impl Job {
    /// Its state, in a word.
    pub fn state(&self) -> JobState {
        let launched = self.run.step >= Step::Launch;
        if self.ended.is_some() {
            self.verdict().0
        } else if self.will_restart() || !launched && self.attempt > Attempt(0) {
            JobState::Restarting
        } else if !launched {
            JobState::Pending
        } else if self.run.suspended && self.run.stop.is_none() {
            JobState::Suspended
        } else if self.run.gates.state(&GateName::Launched) == Some(GateState::Waiting) {
            JobState::Launching
        } else {
            JobState::Running
        }
    }

    /// Its exit status, once it has ended.
    pub fn exit_code(&self) -> Option<u8> {
        self.ended.map(|_| self.verdict().1)
    }

    /// The state and status that it would have if it ended now.
    pub(crate) fn verdict(&self) -> (JobState, u8) {
        match (self.cancelled, self.run.failures.first()) {
            (Some(signal), _) => (JobState::Cancelled, signal.exit_code()),
            (None, Some(first)) => (JobState::Failed, first.cause.exit_code()),
            (None, None) => (JobState::Succeeded, 0),
        }
    }

    /// Its row in a list.
    pub fn summary(&self) -> Summary {
        let first = self.spec.apps.first();
        let name = self.spec.name.clone().or_else(|| first?.name.clone()).or_else(|| {
            let program = std::path::Path::new(&**first?.argv.first()?).file_name()?;
            Some(program.to_string_lossy().into_owned())
        });
        let asked = self.spec.apps.iter().map(|app| app.procs).sum::<Option<u32>>();
        Summary {
            id: self.id,
            state: self.state(),
            attempt: self.attempt,
            exit_code: self.exit_code(),
            name: name.unwrap_or_default(),
            size: if self.size() > 0 { self.size() } else { asked.unwrap_or(0) },
            parent: self.spec.parent,
            submitted: self.submitted,
            started: self.started,
            ended: self.ended,
        }
    }
}
