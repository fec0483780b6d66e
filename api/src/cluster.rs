//! The cluster as a whole: its servers, leader and nodes, and one server's health.

use std::collections::BTreeMap;

use axum::extract::State;
use forte_registry::{ServerId, Version, net::Endpoint};
use forte_statemachine::JobState;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::{
    ApiError, Client, ClientError, NodeView,
    auth::Observer,
    client::Call,
    error::ErrorBody,
    extract::Json,
    server::{Api, Routes},
};

/// A cluster, as one of its servers sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Cluster)]
pub struct ClusterView {
    /// The leader. If there is none in reach, the nodes and jobs may be out of date.
    pub leader: Option<ServerId>,
    /// The number of the latest election.
    pub term: u64,
    /// The cluster version. It rises once every server supports a newer one.
    #[serde(default)]
    pub version: Option<Version>,
    /// The servers, by id. A standalone job has none.
    pub servers: Vec<ServerView>,
    /// The nodes, by name.
    pub nodes: Vec<NodeView>,
    /// How many jobs are in each state short of an end.
    pub jobs: BTreeMap<JobState, u64>,
}

/// A server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Server)]
pub struct ServerView {
    /// Its id.
    pub id: ServerId,
    /// Where it listens.
    pub endpoint: Endpoint,
    /// Its process id, if it is up.
    pub pid: Option<u32>,
    /// Whether it answered just now.
    pub up: bool,
    /// False while a new server catches up.
    pub voter: bool,
    /// How many log entries it is behind the foremost server, if it is up.
    pub lag: Option<u64>,
    /// Whether its log has run out of space.
    pub disk_full: bool,
    /// The newest cluster version that it supports, if it is up.
    #[serde(default)]
    pub newest_version: Option<Version>,
}

#[derive(Serialize, ToSchema)]
struct Health {
    /// Always `ok`.
    status: &'static str,
}

pub(crate) fn routes() -> Routes {
    Routes::new().routes(routes!(get_cluster)).routes(routes!(get_health))
}

impl Api {
    /// Asks every server how it is.
    pub(crate) async fn servers(&self) -> Vec<ServerView> {
        let Some(replica) = self.runtime.registry().replica() else { return Vec::new() };
        let survey = replica.survey().await;
        let applied = survey.iter().flat_map(|(_, health)| health).map(|health| health.applied);
        let foremost = applied.max().unwrap_or(0);
        let servers = survey.into_iter().map(|(member, health)| ServerView {
            id: member.id,
            endpoint: member.endpoint,
            pid: health.map(|health| health.pid),
            up: health.is_some(),
            voter: member.voter,
            lag: health.map(|health| foremost - health.applied),
            disk_full: health.is_some_and(|health| health.disk_full),
            newest_version: health.map(|health| health.newest_version),
        });
        servers.collect()
    }
}

/// How many jobs are in each state short of an end.
pub(crate) fn live_jobs(state: &forte_statemachine::State) -> BTreeMap<JobState, u64> {
    use JobState::{Launching, Pending, Restarting, Running, Suspended};
    let none = [Pending, Launching, Running, Suspended, Restarting].map(|state| (state, 0));
    let mut counts = BTreeMap::from(none);
    state.jobs(None).for_each(|job| *counts.entry(job.state()).or_default() += 1);
    counts
}

/// Get the cluster
///
/// Unlike other reads, this answers without a majority too, with a null `leader`.
#[utoipa::path(get, path = "/v1/cluster", tag = "cluster",
    responses((status = 200, description = "The cluster", body = ClusterView)))]
async fn get_cluster(State(api): State<Api>, _: Observer) -> Json<ClusterView> {
    let registry = api.runtime.registry();
    let is_current = api.long_wait(registry.barrier()).await.is_ok();
    let leadership = *registry.leadership().borrow();
    let servers = api.servers().await;
    let state = api.runtime.view(Clone::clone);
    Json(ClusterView {
        leader: leadership.leader.filter(|_| is_current),
        term: leadership.term,
        version: Some(registry.version()),
        servers,
        nodes: state.nodes().map(NodeView::row).collect(),
        jobs: live_jobs(&state),
    })
}

/// Check that this server can serve
///
/// It takes no token, and asks no other server.
#[utoipa::path(get, path = "/healthz", tag = "cluster", responses(
    (status = 200, description = "A majority is in reach", body = Health),
    (status = 503, description = "It is cut off", body = ErrorBody)))]
async fn get_health(State(api): State<Api>) -> Result<Json<Health>, ApiError> {
    match api.runtime.registry().leadership().borrow().in_touch {
        true => Ok(Json(Health { status: "ok" })),
        false => Err(forte_registry::Error::CutOff.into()),
    }
}

impl Client {
    /// The cluster's servers, leader and nodes.
    pub async fn cluster(&self) -> Result<ClusterView, ClientError> {
        self.call(Call::get("/v1/cluster")).await
    }
}
