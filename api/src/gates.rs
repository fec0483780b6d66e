//! Gates: where each stands, arriving at a user's gate, and releasing a held one.

use std::collections::BTreeMap;

use axum::{
    extract::State,
    response::{IntoResponse, Response},
};
use forte_launcher::Request;
use forte_registry::{self as registry, Seq};
use forte_statemachine::{
    Arrival, Command, GateName, GateState, Job, JobId, Rank, RankSet, Round, Span, Time,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use uuid::Uuid;

use crate::{
    ApiError, Client, ClientError, JobView,
    auth::{Caller, Writer},
    client::{Call, segment},
    extract::{Json, Path, Query},
    jobs::missing_ranks,
    page,
    server::{Api, Routes},
};

/// One round of a gate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Gate)]
pub struct GateView {
    /// The gate.
    pub name: GateName,
    /// Where the round stands.
    pub state: GateState,
    /// How many ranks have arrived.
    pub arrived: u32,
    /// How many it takes.
    pub expected: u32,
    /// The ranks that it waits for, or failed without.
    pub missing: RankSet,
    /// The round's number, from 0.
    pub round: u32,
    /// It stays shut until it is released.
    pub held: bool,
    /// When the round began.
    pub since: Time,
    /// When it opened or failed.
    pub settled: Option<Time>,
    /// When it fails if it has not opened.
    pub deadline: Option<Time>,
}

impl GateView {
    fn of(name: &GateName, round: &Round, size: u32, held: bool) -> Self {
        let missing = round.missing(size);
        Self {
            name: name.clone(),
            state: round.state,
            arrived: size.saturating_sub(missing.len()),
            expected: size,
            missing,
            round: round.number,
            held,
            since: round.since,
            settled: round.settled,
            deadline: round.deadline,
        }
    }
}

/// Which of a job's gates to list.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct GateQuery {
    /// Show them as they were just after the event with this `seq`.
    pub at: Option<Seq>,
    /// Gates in this state.
    pub state: Option<GateState>,
    /// The `next` of the page before.
    pub after: Option<GateName>,
    /// Rows in a page: 1,000 by default, and 10,000 at most.
    pub limit: Option<u32>,
}

/// A page of the gates of a job's current attempt, in the order in which a job meets them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GatePage {
    /// Each gate's oldest round that waits, or else its newest.
    pub gates: Vec<GateView>,
    /// The `after` of the next page, if there is one.
    pub next: Option<GateName>,
}

impl GatePage {
    /// The page of `job`'s gates that `query` asks for.
    pub(crate) fn of(job: &Job, query: &GateQuery) -> Self {
        let wanted = (job.run.gates.iter())
            .skip_while(|(name, _)| Some(*name) <= query.after.as_ref())
            .filter_map(|(name, gate)| Some((name, gate.current()?)))
            .filter(|(_, round)| query.state.is_none_or(|state| state == round.state))
            .map(|(name, round)| GateView::of(name, round, job.size(), job.held.contains(name)));
        let (gates, next) = page::first(wanted, query.limit, |gate| gate.name.clone());
        Self { gates, next }
    }
}

/// One rank's arrival at a user's gate.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Arrive {
    /// The rank.
    pub rank: Rank,
    /// Fail the round, for every rank, if it has not opened within this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// What to hand every rank when it opens. `null` is a value like any other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "registry::Json::deserialize_some")]
    pub data: Option<registry::Json>,
}

/// A round that has opened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Passage {
    /// The round.
    #[serde(flatten)]
    pub gate: GateView,
    /// What the ranks brought, by rank. A rank that brought nothing is left out.
    #[schema(value_type = Object)]
    pub data: BTreeMap<Rank, registry::Json>,
}

/// A round that has failed: the error object, with the round's fields beside it.
#[derive(Serialize)]
struct Shut {
    error: ApiError,
    #[serde(flatten)]
    gate: GateView,
}

pub(crate) fn routes() -> Routes {
    Routes::new().routes(routes!(list_gates)).routes(routes!(arrive)).routes(routes!(release_gate))
}

/// List a job's gates
#[utoipa::path(get, path = "/v1/jobs/{id}/gates", tag = "gates",
    params(("id" = JobId, Path), GateQuery),
    responses((status = 200, description = "A page of gates", body = GatePage)))]
async fn list_gates(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(id): Path<JobId>,
    Query(query): Query<GateQuery>,
) -> Result<Json<GatePage>, ApiError> {
    api.job(&principal, id, query.at, |job| GatePage::of(job, &query)).await.map(Json)
}

/// Wait at a gate
///
/// The rank enters its next round; only a request with the same `Idempotency-Key` is a repeat.
/// A round that fails gives 409, `gate-failed` or `gate-timeout`, and names the missing ranks.
#[utoipa::path(post, path = "/v1/jobs/{id}/gates/{name}/arrive", tag = "gates",
    params(("id" = JobId, Path), ("name" = GateName, Path)), request_body = Arrive,
    responses((status = 200, description = "The gate has opened", body = Passage)))]
async fn arrive(
    State(api): State<Api>,
    writer: Writer,
    Path((id, gate)): Path<(JobId, GateName)>,
    Json(Arrive { rank, timeout, data }): Json<Arrive>,
) -> Result<Response, ApiError> {
    api.authorize(&writer.principal, id).await?;
    // A job's ranks share one token, and may well choose the same key.
    let request = Request {
        id: writer.request.part(Uuid::new_v5(&writer.request.uuid, &rank.0.to_be_bytes())),
        principal: writer.principal,
    };
    let data = data.map(|data| data.as_str().parse()).transpose().map_err(ApiError::internal)?;
    let arrival = Arrival { gate: gate.clone(), rank, timeout, data, request: None };
    let forte_launcher::Passage { size, round, .. } =
        api.long_wait(api.runtime.arrive(request, id, arrival)).await?;
    let was_held = round.failure.as_ref().is_some_and(|failure| failure.missing.is_empty());
    let view = GateView::of(&gate, &round, size, was_held);
    let Some(failure) = round.failure else {
        let data = round.data.iter().map(|(rank, data)| Ok((*rank, data.as_str().parse()?)));
        let data = data.collect::<serde_json::Result<_>>().map_err(ApiError::internal)?;
        return Ok(Json(Passage { gate: view, data }).into_response());
    };
    let (code, what) = if failure.timed_out {
        ("gate-timeout", "timed out")
    } else {
        ("gate-failed", "cannot open")
    };
    let obstacle = match was_held {
        true => "it was not released".into(),
        false => api.runtime.job(id, |job| missing_ranks(job, &failure.missing)).await?,
    };
    let error = ApiError::conflict(code, format!("gate {gate} {what}: {obstacle}"));
    Ok((error.status, Json(Shut { error, gate: view })).into_response())
}

/// Let a held gate open
#[utoipa::path(post, path = "/v1/jobs/{id}/gates/{name}/release", tag = "gates",
    params(("id" = JobId, Path), ("name" = GateName, Path)),
    responses((status = 200, description = "The job", body = JobView)))]
async fn release_gate(
    State(api): State<Api>,
    writer: Writer,
    Path((id, gate)): Path<(JobId, GateName)>,
) -> Result<Json<JobView>, ApiError> {
    api.command(writer, id, Command::Release(gate)).await
}

fn order(id: JobId, gate: &GateName, verb: &str) -> Call {
    Call::post(format!("/v1/jobs/{id}/gates/{}/{verb}", segment(&gate.to_string()))).dated()
}

impl Client {
    /// One page of a job's gates.
    pub async fn gates(&self, id: JobId, query: &GateQuery) -> Result<GatePage, ClientError> {
        self.call(Call::get(format!("/v1/jobs/{id}/gates")).query(query)?).await
    }

    /// Waits at a gate until it opens, through any outage of the servers. The rank arrives once.
    ///
    /// If the round fails, the error's code is `gate-failed` or `gate-timeout`.
    pub async fn arrive(
        &self,
        id: JobId,
        gate: &GateName,
        arrive: &Arrive,
    ) -> Result<Passage, ClientError> {
        self.call(order(id, gate, "arrive").json(arrive)?.patient()).await
    }

    /// Lets a gate that the job was submitted to hold open.
    pub async fn release(&self, id: JobId, gate: &GateName) -> Result<JobView, ClientError> {
        self.call(order(id, gate, "release")).await
    }
}
