//! Jobs that have left the state, and jobs as they were: both are read back from events.

use forte_registry::{Event, Seq};
use forte_statemachine::{Change, Job, JobId, Rejection, Summary, Time};

use super::Runtime;
use crate::Error;

impl Runtime {
    /// A job as it was once the event `at` had happened.
    pub async fn job_at(&self, id: JobId, at: Seq) -> Result<Job, Error> {
        self.registry().barrier().await?;
        self.replay(id, Some(at)).await
    }

    /// Up to `limit` jobs with ids below `before`, live or ended, newest first.
    pub async fn jobs(&self, before: Option<JobId>, limit: usize) -> Result<Vec<Summary>, Error> {
        // Live ones first: a job that ends between the two reads is then in both, not in neither.
        let live: Vec<_> = self
            .state(|state| state.jobs(before).rev().take(limit).map(Job::summary).collect())
            .await?;
        let mut jobs = Vec::new();
        for event in self.registry().closed_jobs(before.map(u64::from), limit).await? {
            if let Change::Ended { summary, .. } = change_of(&event)? {
                jobs.push(*summary);
            }
        }
        jobs.extend(live);
        jobs.sort_by_key(|job| std::cmp::Reverse(job.id));
        jobs.dedup_by_key(|job| job.id);
        jobs.truncate(limit);
        Ok(jobs)
    }

    pub(super) async fn replay(&self, id: JobId, up_to: Option<Seq>) -> Result<Job, Error> {
        let events = self.registry().events_of(id.0, up_to).await?;
        let changes = events.iter().map(|event| Ok((Time(event.time), change_of(event)?)));
        Job::replay(id, changes.collect::<Result<Vec<_>, Error>>()?).ok_or(match up_to {
            Some(_) => Rejection::UnknownJob(id).into(),
            None => Error::JobForgotten(id),
        })
    }
}

fn change_of(event: &Event) -> Result<Change, Error> {
    let job = JobId(event.job.unwrap_or_default());
    serde_json::from_slice(event.json()).map_err(|error| Error::History(job, error))
}
