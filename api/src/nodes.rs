//! Nodes: what each offers, what runs there, and taking one out of service.

use std::collections::BTreeSet;

use axum::extract::State;
use forte_statemachine::{
    Attempt, JobId, Node, NodeCommand, NodeName, NodeState, Rejection, Time, placement::NodeSpec,
};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::{
    ApiError, Client, ClientError, MappedRank,
    auth::{Observer, Owner},
    client::{Call, segment},
    extract::{Json, Path, Query},
    page,
    server::{Api, Routes},
};

/// A node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Node)]
pub struct NodeView {
    /// Its name, slots and hardware. Lists leave out the topology.
    #[serde(flatten)]
    pub spec: NodeSpec,
    /// Its state.
    pub state: NodeState,
    /// When it last joined or was lost.
    pub since: Time,
    /// How many ranks jobs have there.
    pub used_slots: u32,
    /// The jobs that have a share of it.
    pub jobs: BTreeSet<JobId>,
    /// Its agent's process id.
    pub pid: u32,
    /// The address by which other nodes reach it.
    #[schema(value_type = String)]
    pub address: std::net::IpAddr,
}

impl NodeView {
    /// The node in full.
    pub(crate) fn of(node: &Node) -> Self {
        Self {
            spec: node.agent.spec.clone(),
            state: node.state(),
            since: node.since,
            used_slots: node.usage.slots,
            jobs: node.jobs.clone(),
            pid: node.agent.pid,
            address: node.agent.address,
        }
    }

    /// The node as a row in a list.
    pub(crate) fn row(node: &Node) -> Self {
        let mut view = Self::of(node);
        view.spec.topology = None;
        view
    }
}

/// Which nodes to list.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct NodeQuery {
    /// Nodes in this state.
    pub state: Option<NodeState>,
    /// The `next` of the page before.
    pub after: Option<NodeName>,
    /// Rows in a page: 1,000 by default, and 10,000 at most.
    pub limit: Option<u32>,
}

/// A page of nodes, by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NodePage {
    /// The nodes.
    pub nodes: Vec<NodeView>,
    /// The `after` of the next page, if there is one.
    pub next: Option<NodeName>,
}

/// What is placed on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NodeMap {
    /// Each job with a share of it.
    pub jobs: Vec<Tenant>,
}

/// One job's ranks on a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Tenant {
    /// The job.
    pub job: JobId,
    /// Its attempt.
    pub attempt: Attempt,
    /// Its ranks there.
    pub ranks: Vec<MappedRank>,
}

pub(crate) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_nodes))
        .routes(routes!(get_node, remove_node))
        .routes(routes!(get_node_map))
        .routes(routes!(drain_node))
        .routes(routes!(resume_node))
}

/// List nodes
#[utoipa::path(get, path = "/v1/nodes", tag = "nodes", params(NodeQuery),
    responses((status = 200, description = "A page of nodes", body = NodePage)))]
async fn list_nodes(
    State(api): State<Api>,
    _: Observer,
    Query(query): Query<NodeQuery>,
) -> Result<Json<NodePage>, ApiError> {
    let page = api.runtime.state(|state| {
        let wanted = (state.nodes())
            .skip_while(|node| Some(&node.agent.spec.name) <= query.after.as_ref())
            .filter(|node| query.state.is_none_or(|state| state == node.state()));
        page::first(wanted.map(NodeView::row), query.limit, |node| node.spec.name.clone())
    });
    let (nodes, next) = page.await?;
    Ok(Json(NodePage { nodes, next }))
}

async fn view(api: &Api, name: NodeName) -> Result<Json<NodeView>, ApiError> {
    let view = api.runtime.state(|state| state.node(name.as_str()).map(NodeView::of)).await?;
    Ok(Json(view.ok_or(Rejection::UnknownNode(name))?))
}

/// Get a node
#[utoipa::path(get, path = "/v1/nodes/{name}", tag = "nodes", params(("name" = String, Path)),
    responses((status = 200, description = "The node", body = NodeView)))]
async fn get_node(
    State(api): State<Api>,
    _: Observer,
    Path(name): Path<NodeName>,
) -> Result<Json<NodeView>, ApiError> {
    view(&api, name).await
}

/// Get a node's map
#[utoipa::path(get, path = "/v1/nodes/{name}/map", tag = "nodes", params(("name" = String, Path)),
    responses((status = 200, description = "The ranks of all jobs there", body = NodeMap)))]
async fn get_node_map(
    State(api): State<Api>,
    _: Observer,
    Path(name): Path<NodeName>,
) -> Result<Json<NodeMap>, ApiError> {
    let jobs = api.runtime.state(|state| {
        let jobs = state.node(name.as_str())?.jobs.iter().filter_map(|id| state.job(*id));
        let tenants = jobs.filter_map(|job| {
            let ranks = job.run.shares.get(&name)?.ranks.iter();
            let ranks = ranks.filter_map(|rank| MappedRank::of(job, rank, &name)).collect();
            Some(Tenant { job: job.id, attempt: job.attempt, ranks })
        });
        Some(tenants.collect())
    });
    Ok(Json(NodeMap { jobs: jobs.await?.ok_or(Rejection::UnknownNode(name))? }))
}

/// Place no new jobs on a node
#[utoipa::path(post, path = "/v1/nodes/{name}/drain", tag = "nodes", params(("name" = String, Path)),
    responses((status = 200, description = "The node", body = NodeView)))]
async fn drain_node(
    State(api): State<Api>,
    Owner { request }: Owner,
    Path(name): Path<NodeName>,
) -> Result<Json<NodeView>, ApiError> {
    api.runtime.node_command(request, name.clone(), NodeCommand::Drain).await?;
    view(&api, name).await
}

/// Let a drained node take jobs again
#[utoipa::path(post, path = "/v1/nodes/{name}/resume", tag = "nodes", params(("name" = String, Path)),
    responses((status = 200, description = "The node", body = NodeView)))]
async fn resume_node(
    State(api): State<Api>,
    Owner { request }: Owner,
    Path(name): Path<NodeName>,
) -> Result<Json<NodeView>, ApiError> {
    api.runtime.node_command(request, name.clone(), NodeCommand::Resume).await?;
    view(&api, name).await
}

/// Forget a lost node that holds no jobs
#[utoipa::path(delete, path = "/v1/nodes/{name}", tag = "nodes", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")))]
async fn remove_node(
    State(api): State<Api>,
    Owner { request }: Owner,
    Path(name): Path<NodeName>,
) -> Result<StatusCode, ApiError> {
    api.runtime.node_command(request, name, NodeCommand::Remove).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn path(name: &str, rest: &str) -> String {
    format!("/v1/nodes/{}{rest}", segment(name))
}

impl Client {
    /// One page of nodes.
    pub async fn nodes(&self, query: &NodeQuery) -> Result<NodePage, ClientError> {
        self.call(Call::get("/v1/nodes").query(query)?).await
    }

    /// One node, with its topology.
    pub async fn node(&self, name: &str) -> Result<NodeView, ClientError> {
        self.call(Call::get(path(name, ""))).await
    }

    /// The ranks of all jobs on a node.
    pub async fn node_map(&self, name: &str) -> Result<NodeMap, ClientError> {
        self.call(Call::get(path(name, "/map"))).await
    }

    /// Has a node take no new jobs.
    pub async fn drain_node(&self, name: &str) -> Result<NodeView, ClientError> {
        self.call(Call::post(path(name, "/drain")).dated()).await
    }

    /// Lets a drained node take jobs again.
    pub async fn resume_node(&self, name: &str) -> Result<NodeView, ClientError> {
        self.call(Call::post(path(name, "/resume")).dated()).await
    }

    /// Forgets a lost node that holds no jobs.
    pub async fn remove_node(&self, name: &str) -> Result<(), ClientError> {
        self.fetch(Call::delete(path(name, "")).dated()).await.map(drop)
    }
}
