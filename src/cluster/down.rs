//! `forte cluster down`: jobs first, so that their clients get a result, then agents, then servers.

use std::{collections::BTreeSet, path::Path, time::Duration};

use forte_api::{Cancel, Client, JobQuery};
use forte_registry::ServerId;
use forte_statemachine::{Signal, placement::hostlist};
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::{
    Cluster, Crew,
    crew::BRIEFLY,
    steward::{Duty, Which, delete_own_files},
};
use crate::{
    error::{Result, say},
    hosts::StartOptions,
    jobs::all_jobs,
};

/// The file that tells a client which was too slow for its result that no server is coming back.
pub const DOWN_MARK: &str = ".taken-down";

/// How long jobs get to end, once after their own signal and once after SIGKILL.
const JOB_GRACE: Duration = Duration::from_secs(2);
const CANCELS_AT_ONCE: usize = 32;

impl Cluster {
    /// Leaves nothing of the cluster running, in whatever state it is, on the hosts that answer.
    pub async fn down(&self, show: &StartOptions, delete: bool) -> Result<()> {
        let (crew, leader) =
            tokio::join!(Crew::gather(self, show, BRIEFLY, |_| true), self.end_jobs());
        let mut crew = crew?;
        // The leader goes last, or it would wait for a successor that is stopping too.
        let followers = leader.map(Which::ServersBut);
        let mut stopped = Ok(());
        for which in [Some(Which::Agents), followers, Some(Which::Servers)].into_iter().flatten() {
            stopped = crew.ask(self, Duty::Stop(which)).await.and(stopped);
        }
        stopped?;
        // The roster stays for as long as there may be something left to stop.
        crew.require(|_| true)?;
        if delete {
            crew.ask(self, Duty::Delete(Which::All)).await?;
            delete_own_files(&self.home);
        } else {
            self.home.create_file(DOWN_MARK)?;
        }
        Ok(())
    }

    /// Has the servers end every job, and says which of them leads. If they cannot, the jobs end
    /// with their agents.
    async fn end_jobs(&self) -> Option<ServerId> {
        let client = Some(self.access()).filter(|access| !access.is_down())?.client().ok()?;
        for signal in [None, Some(Signal::KILL)] {
            if timeout(JOB_GRACE, cancel_all(&client, signal)).await.is_ok() {
                break;
            }
        }
        timeout(JOB_GRACE, client.cluster()).await.ok()?.ok()?.leader
    }

    /// Takes down the cluster of one job. A failure to do so is not the job's, and is only told.
    pub async fn dismantle(&self, delete: bool) {
        if let Err(error) = self.down(&StartOptions::default(), delete).await {
            let dir = self.home.path().display();
            say(format!("{error}\nto finish taking the cluster down: forte cluster down {dir}"));
        }
    }

    /// The servers' hosts, which can manage the cluster, and its directory as their shells read it.
    pub fn whereabouts(&self) -> (String, String) {
        let hosts = BTreeSet::from_iter(self.roster.servers.iter().flat_map(|seat| &seat.host));
        let dir = self.roster.hosts.as_ref().map_or(self.home.path(), |hosts| &hosts.dir);
        let (home, dir) = (if dir.is_relative() { "~/" } else { "" }, dir.to_string_lossy());
        (hostlist::compress(hosts), format!("{home}{}", shlex::try_quote(&dir).unwrap_or_default()))
    }
}

/// A job's result has been shown. If the cluster in `dir` was for that job, it is taken down, and
/// if its output has been shown too, deleted.
pub async fn collected(dir: Option<&Path>, with_output: bool) {
    let Some(dir) = dir else { return };
    let Some(cluster) = Cluster::read(dir).ok().filter(|it| it.roster.for_one_job) else { return };
    let Ok(client) = cluster.access().client() else { return };
    let live = client.jobs(&JobQuery { active: Some(true), ..JobQuery::default() }).await;
    if live.is_ok_and(|page| page.jobs.is_empty())
        && let Ok(cluster) = Cluster::open(dir)
    {
        cluster.dismantle(with_output).await;
    }
}

async fn cancel_all(client: &Client, signal: Option<Signal>) -> Result<()> {
    let jobs = all_jobs(client, &JobQuery { active: Some(true), ..JobQuery::default() }).await?;
    let mut ids: Vec<_> = jobs.iter().map(|job| job.id).collect();
    // The newest first, or a waiting job would start in the slots of each one that ends.
    ids.sort_unstable_by(|a, b| b.cmp(a));
    let cancel = Cancel { signal, ranks: None };
    stream::iter(&ids)
        .map(|&id| client.cancel(id, &cancel))
        .buffered(CANCELS_AT_ONCE)
        .count()
        .await;
    for id in ids {
        client.wait(id).await?;
    }
    Ok(())
}
