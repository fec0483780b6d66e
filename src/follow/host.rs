//! The seam between a command and whatever runs its job: this process, or a cluster.

use std::time::Duration;

use forte_api::{Cancel, Client, JobView};
use forte_launcher::{
    node::Input,
    output::{Batch, Query},
};
use forte_statemachine::{Command, JobId, JobSpec, RunId};
use futures_util::{Stream, TryStreamExt};

use crate::error::Result;

/// Long enough that most short jobs are over before anyone asks after them.
const QUIET_START: Duration = Duration::from_millis(300);

pub trait Host {
    /// Whether a job goes on when this process ends.
    const OUTLIVES_CLIENT: bool;

    async fn submit(&self, spec: JobSpec) -> Result<JobId>;

    /// Returns once the order no longer depends on this process.
    async fn command(&self, job: JobId, command: Command) -> Result<()>;

    /// The job, once it has ended, however long any outage lasts.
    async fn wait(&self, job: JobId) -> Result<JobView>;

    fn output(&self, job: JobId, query: Query) -> impl Stream<Item = Result<Batch>>;

    /// Waits for the ranks to take a piece of input, and says whether any will read more.
    async fn write_input(&self, run: RunId, piece: Input) -> Result<bool>;

    /// For whatever is off the quick path.
    fn client(&self) -> &Client;

    /// Whether the job may wait or restart. The answer comes when it is time to look.
    async fn worth_narrating(&self) -> bool;
}

impl Host for Client {
    const OUTLIVES_CLIENT: bool = true;

    async fn submit(&self, spec: JobSpec) -> Result<JobId> {
        Ok(self.submit(&spec).await?.summary.id)
    }

    async fn command(&self, job: JobId, command: Command) -> Result<()> {
        match command {
            Command::Cancel { signal } => self.cancel(job, &Cancel { signal, ranks: None }).await,
            Command::CancelRanks(ranks) => {
                self.cancel(job, &Cancel { signal: None, ranks: Some(ranks) }).await
            }
            Command::Signal { signal, ranks } => self.signal(job, signal, ranks).await,
            Command::Suspend => self.suspend(job).await,
            Command::Resume => self.resume(job).await,
            Command::Advance(to) => self.advance(job, to).await,
            Command::Release(gate) => self.release(job, &gate).await,
            Command::Checkpoint { reference, .. } => self.checkpoint(job, &reference).await,
        }?;
        Ok(())
    }

    async fn wait(&self, job: JobId) -> Result<JobView> {
        Ok(self.wait(job).await?)
    }

    fn output(&self, job: JobId, query: Query) -> impl Stream<Item = Result<Batch>> {
        self.output(job, query).err_into()
    }

    async fn write_input(&self, run: RunId, piece: Input) -> Result<bool> {
        Ok(self.write_attempt_input(run, piece).await?)
    }

    fn client(&self) -> &Client {
        self
    }

    async fn worth_narrating(&self) -> bool {
        tokio::time::sleep(QUIET_START).await;
        true
    }
}
