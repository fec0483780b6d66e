//! The list of jobs, newest first.

use axum::extract::State;
use forte_launcher::Principal;
use forte_statemachine::{Job, JobId, JobState, Summary};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::{
    ApiError, Client, ClientError,
    auth::Caller,
    client::Call,
    extract::{Json, Query},
    page,
    server::{Api, Routes},
};

/// How many rows to read at a time while filtering.
const BATCH: usize = 512;

/// Which jobs to list: those that pass every filter given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct JobQuery {
    /// Jobs in this state.
    pub state: Option<JobState>,
    /// Jobs that have not ended, or that have.
    pub active: Option<bool>,
    /// The children of this job.
    pub parent: Option<JobId>,
    /// Jobs of this name.
    pub name: Option<String>,
    /// The `next` of the page before.
    pub after: Option<JobId>,
    /// Rows in a page: 1,000 by default, and 10,000 at most.
    pub limit: Option<u32>,
}

impl JobQuery {
    fn admits(&self, job: &Summary) -> bool {
        self.state.is_none_or(|state| state == job.state)
            && self.active.is_none_or(|active| active != job.state.has_ended())
            && self.parent.is_none_or(|parent| Some(parent) == job.parent)
            && self.name.as_ref().is_none_or(|name| *name == job.name)
    }

    fn needs_no_history(&self) -> bool {
        self.active == Some(true) || self.state.is_some_and(|state| !state.has_ended())
    }
}

/// A page of jobs, newest first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobPage {
    /// The jobs.
    pub jobs: Vec<Summary>,
    /// The `after` of the next page, if there is one.
    pub next: Option<JobId>,
}

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(list_jobs))
}

/// List jobs
#[utoipa::path(get, path = "/v1/jobs", tag = "jobs", params(JobQuery),
    responses((status = 200, description = "A page of jobs", body = JobPage)))]
async fn list_jobs(
    State(api): State<Api>,
    Caller(principal): Caller,
    Query(query): Query<JobQuery>,
) -> Result<Json<JobPage>, ApiError> {
    // A child's id is above its parent's, so nothing below this can pass.
    let oldest = match &principal {
        Principal::Rank(run) => query.parent.max(Some(run.job)),
        Principal::Owner | Principal::Reader => query.parent,
    };
    let wanted = page::rows(query.limit) + 1;
    let (mut found, mut before) = (Vec::new(), query.after);
    let mut size = wanted.min(BATCH);
    while found.len() < wanted {
        let batch = read(&api, &query, before, size).await?;
        before = batch.last().map(|job| job.id);
        let is_last = batch.len() < size || before <= oldest;
        let visible = |job: &Summary| api.runtime.may_touch(principal, job.id);
        found.extend(batch.into_iter().filter(|job| query.admits(job) && visible(job)));
        if is_last {
            break;
        }
        size = BATCH;
        tokio::task::yield_now().await;
    }
    let (jobs, next) = page::first(found, query.limit, |job| job.id);
    Ok(Json(JobPage { jobs, next }))
}

async fn read(
    api: &Api,
    query: &JobQuery,
    before: Option<JobId>,
    size: usize,
) -> Result<Vec<Summary>, ApiError> {
    if !query.needs_no_history() {
        return Ok(api.runtime.jobs(before, size).await?);
    }
    let live =
        api.runtime.state(|state| state.jobs(before).rev().take(size).map(Job::summary).collect());
    Ok(live.await?)
}

impl Client {
    /// One page of jobs, newest first.
    pub async fn jobs(&self, query: &JobQuery) -> Result<JobPage, ClientError> {
        self.call(Call::get("/v1/jobs").query(query)?).await
    }
}
