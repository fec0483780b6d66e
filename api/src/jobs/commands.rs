//! Orders to a job. Each answers with the job as it stands afterwards.

use axum::extract::State;
use forte_launcher::Request;
use forte_statemachine::{Command, JobId, RankSet, Signal, Step};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::JobView;
use crate::{
    ApiError, Client, ClientError,
    auth::Writer,
    client::Call,
    extract::{Json, JsonOrDefault, Path},
    server::{Api, Routes},
};

/// What to end, and how. The default ends the whole job with its own stop signal.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Cancel {
    /// End only these ranks, with the job's stop signal, and let the others go on.
    pub ranks: Option<RankSet>,
    /// End the job with this signal. `KILL` cuts the grace short.
    pub signal: Option<Signal>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SendSignal {
    signal: Signal,
    /// Without it, every rank.
    ranks: Option<RankSet>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Advance {
    /// The last step to take. Without it, the job runs to its end.
    to: Option<Step>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Checkpoint {
    /// What the next attempt gets in `FORTE_CHECKPOINT`.
    reference: String,
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(cancel_job))
        .routes(routes!(signal_job))
        .routes(routes!(suspend_job))
        .routes(routes!(resume_job))
        .routes(routes!(advance_job))
        .routes(routes!(record_checkpoint))
}

impl Api {
    pub(crate) async fn command(
        &self,
        Writer { principal, request }: Writer,
        id: JobId,
        command: Command,
    ) -> Result<Json<JobView>, ApiError> {
        self.authorize(&principal, id).await?;
        self.runtime.command(Request { id: request, principal }, id, command).await?;
        Ok(Json(self.runtime.job(id, JobView::of).await?))
    }
}

/// Cancel a job, or some of its ranks
#[utoipa::path(post, path = "/v1/jobs/{id}/cancel", tag = "jobs", params(("id" = JobId, Path)),
    request_body = Option<Cancel>,
    responses((status = 200, description = "The job, which may still be stopping", body = JobView)))]
async fn cancel_job(
    State(api): State<Api>,
    writer: Writer,
    Path(id): Path<JobId>,
    JsonOrDefault(Cancel { ranks, signal }): JsonOrDefault<Cancel>,
) -> Result<Json<JobView>, ApiError> {
    let command = match (ranks, signal) {
        (None, signal) => Command::Cancel { signal },
        (Some(ranks), None) => Command::CancelRanks(ranks),
        (Some(_), Some(_)) => {
            let advice = "cancelled ranks get the job's own stop signal; to choose one, use signal";
            return Err(ApiError::invalid("invalid-body", advice));
        }
    };
    api.command(writer, id, command).await
}

/// Send a signal to a job's ranks
#[utoipa::path(post, path = "/v1/jobs/{id}/signal", tag = "jobs", params(("id" = JobId, Path)),
    request_body = SendSignal, responses((status = 200, description = "The job", body = JobView)))]
async fn signal_job(
    State(api): State<Api>,
    writer: Writer,
    Path(id): Path<JobId>,
    Json(SendSignal { signal, ranks }): Json<SendSignal>,
) -> Result<Json<JobView>, ApiError> {
    api.command(writer, id, Command::Signal { signal, ranks }).await
}

/// Stop a job's ranks from executing
#[utoipa::path(post, path = "/v1/jobs/{id}/suspend", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, description = "The job", body = JobView)))]
async fn suspend_job(
    State(api): State<Api>,
    writer: Writer,
    Path(id): Path<JobId>,
) -> Result<Json<JobView>, ApiError> {
    api.command(writer, id, Command::Suspend).await
}

/// Let a suspended job go on
#[utoipa::path(post, path = "/v1/jobs/{id}/resume", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, description = "The job", body = JobView)))]
async fn resume_job(
    State(api): State<Api>,
    writer: Writer,
    Path(id): Path<JobId>,
) -> Result<Json<JobView>, ApiError> {
    api.command(writer, id, Command::Resume).await
}

/// Let a job that was submitted with `stop_after` take more steps
#[utoipa::path(post, path = "/v1/jobs/{id}/advance", tag = "jobs", params(("id" = JobId, Path)),
    request_body = Option<Advance>,
    responses((status = 200, description = "The job, which may not be there yet", body = JobView)))]
async fn advance_job(
    State(api): State<Api>,
    writer: Writer,
    Path(id): Path<JobId>,
    JsonOrDefault(Advance { to }): JsonOrDefault<Advance>,
) -> Result<Json<JobView>, ApiError> {
    api.command(writer, id, Command::Advance(to.unwrap_or(Step::Deallocate))).await
}

/// Record where a job's next attempt should resume
#[utoipa::path(post, path = "/v1/jobs/{id}/checkpoint", tag = "jobs", params(("id" = JobId, Path)),
    request_body = Checkpoint, responses((status = 200, description = "The job", body = JobView)))]
async fn record_checkpoint(
    State(api): State<Api>,
    writer: Writer,
    Path(id): Path<JobId>,
    Json(Checkpoint { reference }): Json<Checkpoint>,
) -> Result<Json<JobView>, ApiError> {
    api.command(writer, id, Command::Checkpoint { reference }).await
}

fn order(id: JobId, verb: &str) -> Call {
    Call::post(format!("/v1/jobs/{id}/{verb}")).dated()
}

impl Client {
    /// Ends a job, or some of its ranks. Returns before they are gone.
    pub async fn cancel(&self, id: JobId, cancel: &Cancel) -> Result<JobView, ClientError> {
        self.call(order(id, "cancel").json(cancel)?).await
    }

    /// Sends a signal to these ranks, or to all.
    pub async fn signal(
        &self,
        id: JobId,
        signal: Signal,
        ranks: Option<RankSet>,
    ) -> Result<JobView, ClientError> {
        self.call(order(id, "signal").json(&SendSignal { signal, ranks })?).await
    }

    /// Stops a job's ranks from executing.
    pub async fn suspend(&self, id: JobId) -> Result<JobView, ClientError> {
        self.call(order(id, "suspend")).await
    }

    /// Lets a suspended job go on.
    pub async fn resume(&self, id: JobId) -> Result<JobView, ClientError> {
        self.call(order(id, "resume")).await
    }

    /// Lets a job go as far as this step.
    pub async fn advance(&self, id: JobId, to: Step) -> Result<JobView, ClientError> {
        self.call(order(id, "advance").json(&Advance { to: Some(to) })?).await
    }

    /// Records what the job's next attempt gets in `FORTE_CHECKPOINT`.
    pub async fn checkpoint(&self, id: JobId, reference: &str) -> Result<JobView, ClientError> {
        let checkpoint = Checkpoint { reference: reference.to_owned() };
        self.call(order(id, "checkpoint").json(&checkpoint)?).await
    }
}
