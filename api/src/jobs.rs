//! Jobs: submitting, listing, looking and waiting.

mod commands;
mod explanation;
mod list;
mod ranks;
mod timeline;
mod trace;

use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

use axum::extract::State;
use forte_launcher::{
    Principal, Request,
    output::{self, MissingOutput},
};
use forte_registry::Seq;
use forte_statemachine::{
    Exit, Failure, GateName, Job, JobId, JobSpec, RankSet, Signal, Step, Summary, Time,
    placement::{AppPlan, Mapper, Plan},
};
use http::{HeaderName, StatusCode, header};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

pub(crate) use self::explanation::{blocking_gate, missing_ranks};
pub use self::{
    commands::Cancel,
    list::{JobPage, JobQuery},
    ranks::{JobNode, JobNodes, MapPage, MappedRank, ProcPage, RankQuery},
};
use crate::{
    ApiError, Client, ClientError,
    auth::{Caller, Writer},
    client::Call,
    extract::{Json, Path, Query},
    server::{Api, Routes},
};

/// A job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Job)]
pub struct JobView {
    /// Its row in a list.
    #[serde(flatten)]
    pub summary: Summary,
    /// What it waits for, or how it ended, in a sentence. It may quote the job's own text.
    pub explanation: String,
    /// Why it has not been placed, once that has been tried.
    pub waiting: Option<String>,
    /// The gate that has kept its ranks waiting the longest.
    pub waiting_at: Option<GateName>,
    /// The signal with which a user ended it, unless a failure came first.
    pub cancelled: Option<Signal>,
    /// The ranks that were killed because they outlasted the grace.
    pub killed: RankSet,
    /// The last step that this attempt has taken.
    pub step: Step,
    /// The last step that it may take until it is advanced.
    pub stop_after: Step,
    /// How many nodes this attempt has used.
    pub node_count: usize,
    /// What has gone wrong in this attempt. The first decides the exit status.
    pub failures: Vec<Failure>,
    /// Why each earlier attempt ended.
    pub earlier_failures: Vec<Option<Failure>>,
    /// The gates that stay shut until they are released.
    pub held: BTreeSet<GateName>,
    /// Where the next attempt should resume.
    pub checkpoint: Option<String>,
    /// Every child job that it has had.
    pub children: Vec<JobId>,
    /// What is missing from an ended job's output: each has `job`, `attempt`, `node` and a `gap`.
    /// It is left out if nothing is. The nodes are asked only when the job is fetched without `at`
    /// or `wait`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<Object>)]
    pub missing_output: Vec<MissingOutput>,
    /// What was submitted, less the environment.
    #[schema(value_type = JobSpec)]
    pub spec: Arc<JobSpec>,
}

impl JobView {
    /// The job as it stands now.
    pub fn of(job: &Job) -> Self {
        Self::at(job, SystemTime::now().into())
    }

    fn at(job: &Job, now: Time) -> Self {
        Self {
            summary: job.summary(),
            explanation: explanation::of(job, now),
            waiting: job.run.waiting.clone(),
            waiting_at: blocking_gate(job).map(|(name, _)| name.clone()),
            cancelled: job.cancelled,
            killed: killed_after_grace(job),
            step: job.run.step,
            stop_after: job.limit,
            node_count: job.run.shares.len(),
            failures: job.run.failures.clone(),
            earlier_failures: job.earlier.iter().map(|run| run.failure.clone()).collect(),
            held: job.held.clone(),
            checkpoint: job.checkpoint.clone(),
            children: job.children.clone(),
            missing_output: Vec::new(),
            spec: job.spec.clone(),
        }
    }
}

fn killed_after_grace(job: &Job) -> RankSet {
    let had_grace = job.run.stop.is_none_or(|stop| stop.signal != Signal::KILL);
    let exits = job.run.shares.values().flat_map(|share| &share.exits);
    exits
        .filter(|exited| had_grace && exited.stopped && exited.exit == Exit::Signal(Signal::KILL))
        .flat_map(|exited| exited.ranks.iter())
        .collect()
}

/// How a job asked to be mapped, and what mapped it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StoredPlan {
    /// The job's hosts and options.
    pub plan: Plan,
    /// Each program's own.
    pub apps: Vec<AppPlan>,
    /// The mapper that placed this attempt, once one has.
    pub mapper: Option<Mapper>,
}

/// A moment in a job's history.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct Moment {
    /// Show the job as it was just after the event with this `seq`.
    pub at: Option<Seq>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Lookup {
    /// Show the job as it was just after the event with this `seq`.
    at: Option<Seq>,
    /// Answer only once the job has ended.
    wait: Option<bool>,
}

pub(crate) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(submit_job))
        .routes(routes!(get_job))
        .routes(routes!(get_plan))
        .merge(list::routes())
        .merge(ranks::routes())
        .merge(commands::routes())
        .merge(timeline::routes())
        .merge(trace::routes())
}

impl Api {
    /// Reads a job that `principal` may see, as it is or as it was.
    pub(crate) async fn job<R>(
        &self,
        principal: &Principal,
        id: JobId,
        at: Option<Seq>,
        mut read: impl FnMut(&Job) -> R,
    ) -> Result<R, ApiError> {
        self.authorize(principal, id).await?;
        Ok(match at {
            Some(seq) => read(&self.runtime.job_at(id, seq).await?),
            None => self.runtime.job(id, read).await?,
        })
    }
}

/// Submit a job
///
/// A job that a rank submits is a child of the rank's own job, unless it names a descendant.
#[utoipa::path(post, path = "/v1/jobs", tag = "jobs", request_body = JobSpec,
    responses((status = 201, description = "The job, durably accepted", body = JobView)))]
async fn submit_job(
    State(api): State<Api>,
    Writer { principal, request }: Writer,
    Json(mut spec): Json<JobSpec>,
) -> Result<(StatusCode, [(HeaderName, String); 1], Json<JobView>), ApiError> {
    if let Principal::Rank(run) = &principal {
        api.authorize(&principal, *spec.parent.get_or_insert(run.job)).await?;
    }
    let job = api.runtime.submit(Request { id: request, principal }, spec).await?;
    let location = [(header::LOCATION, format!("/v1/jobs/{}", job.id))];
    Ok((StatusCode::CREATED, location, Json(JobView::of(&job))))
}

/// Get a job
#[utoipa::path(get, path = "/v1/jobs/{id}", tag = "jobs", params(("id" = JobId, Path), Lookup),
    responses((status = 200, description = "The job", body = JobView)))]
async fn get_job(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(id): Path<JobId>,
    Query(Lookup { at, wait }): Query<Lookup>,
) -> Result<Json<JobView>, ApiError> {
    let view = match (at, wait.unwrap_or(false)) {
        (Some(_), true) => {
            return Err(ApiError::invalid("invalid-query", "give `at` or `wait`, not both"));
        }
        (Some(seq), false) => {
            let job = api.job(&principal, id, at, Job::clone).await?;
            let events = api.runtime.registry().events_of(id.0, Some(seq)).await?;
            JobView::at(&job, events.last().map_or(job.submitted, |event| Time(event.time)))
        }
        (None, true) => {
            api.authorize(&principal, id).await?;
            let ended = |job: &Job| job.ended.map(|_| JobView::of(job));
            api.long_wait(api.runtime.until(id, ended)).await?
        }
        (None, false) => {
            let look = |job: &Job| (JobView::of(job), output::missing(api.runtime.clone(), job));
            let (view, missing) = api.job(&principal, id, None, look).await?;
            JobView { missing_output: missing.await, ..view }
        }
    };
    Ok(Json(view))
}

/// Get a job's mapping plan
#[utoipa::path(get, path = "/v1/jobs/{id}/plan", tag = "jobs", params(("id" = JobId, Path), Moment),
    responses((status = 200, description = "The plan", body = StoredPlan)))]
async fn get_plan(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(id): Path<JobId>,
    Query(Moment { at }): Query<Moment>,
) -> Result<Json<StoredPlan>, ApiError> {
    let plan = |job: &Job| StoredPlan {
        plan: job.spec.plan.clone(),
        apps: job.spec.apps.iter().map(|app| app.plan.clone()).collect(),
        mapper: job.run.placement.as_ref().map(|placement| placement.mapper),
    };
    api.job(&principal, id, at, plan).await.map(Json)
}

impl Client {
    /// Submits a job. It runs once, whatever fails over meanwhile.
    pub async fn submit(&self, spec: &JobSpec) -> Result<JobView, ClientError> {
        self.call(Call::post("/v1/jobs").json(spec)?.dated()).await
    }

    /// A job as it is now.
    pub async fn job(&self, id: JobId) -> Result<JobView, ClientError> {
        self.call(Call::get(format!("/v1/jobs/{id}"))).await
    }

    /// A job as it was just after the event `seq`.
    pub async fn job_at(&self, id: JobId, seq: Seq) -> Result<JobView, ClientError> {
        self.call(Call::get(format!("/v1/jobs/{id}?at={seq}"))).await
    }

    /// Waits until a job has ended, through any outage of the servers.
    pub async fn wait(&self, id: JobId) -> Result<JobView, ClientError> {
        self.call(Call::get(format!("/v1/jobs/{id}?wait=true")).patient()).await
    }

    /// How a job asked to be mapped.
    pub async fn plan(&self, id: JobId) -> Result<StoredPlan, ClientError> {
        self.call(Call::get(format!("/v1/jobs/{id}/plan"))).await
    }
}
