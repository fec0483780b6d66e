//! `forte cluster down`: jobs first, so that their clients get a result, then agents, then servers.

use std::time::Duration;

use forte_api::{Cancel, Client, JobQuery};
use forte_statemachine::Signal;
use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::timeout;

use super::{Cluster, roster::Member};
use crate::{context::all_pages, error::Result};

/// How long jobs get to end, once after their own signal and once after SIGKILL.
const JOB_GRACE: Duration = Duration::from_secs(2);
const CANCELS_AT_ONCE: usize = 32;

impl Cluster {
    /// Leaves nothing of the cluster running, in whatever state it is.
    pub async fn down(&self) -> Result<()> {
        let client = self.access().client()?.with_patience(Duration::ZERO);
        for signal in [None, Some(Signal::KILL)] {
            // If the servers cannot do it, the jobs end with their agents.
            if timeout(JOB_GRACE, cancel_all(&client, signal)).await.is_ok() {
                break;
            }
        }
        let agents = stop_all(self.agents()).await;
        stop_all(self.servers()).await.and(agents)
    }
}

async fn cancel_all(client: &Client, signal: Option<Signal>) -> Result<()> {
    let jobs = all_pages(async |after| {
        let query = JobQuery { active: Some(true), after, ..JobQuery::default() };
        client.jobs(&query).await.map(|page| (page.jobs, page.next))
    });
    let mut ids: Vec<_> = jobs.await?.iter().map(|job| job.id).collect();
    // The newest first, or a waiting job would start in the slots of each one that ends.
    ids.sort_unstable_by(|a, b| b.cmp(a));
    let cancel = Cancel { signal, ranks: None };
    stream::iter(&ids).map(|&id| client.cancel(id, &cancel)).buffered(CANCELS_AT_ONCE).count().await;
    for id in ids {
        client.wait(id).await?;
    }
    Ok(())
}

async fn stop_all(members: impl Iterator<Item = Member>) -> Result<()> {
    join_all(members.map(async |member| member.stop().await)).await.into_iter().collect()
}
