//! Operations on the servers themselves: membership, leadership and backups.
//!
//! Each request names the outcome that it wants, so repeating one is safe.

use axum::{
    body::Body,
    extract::State,
    response::{IntoResponse, Response},
};
use forte_registry::{
    ServerId,
    net::Endpoint,
    raft::{ChangeError, Replica},
};
use http::header;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::{
    ApiError, Client, ClientError, ServerView,
    auth::{Observer, Owner},
    client::{Call, Download},
    extract::{Json, Path},
    server::{Api, Routes},
};

/// A cluster's servers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Servers)]
pub struct ServersView {
    /// The leader.
    pub leader: Option<ServerId>,
    /// The servers, by id.
    pub servers: Vec<ServerView>,
    /// The id to give the next new server. Ids are never reused.
    pub next_id: ServerId,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewServer {
    /// Where it listens.
    endpoint: Endpoint,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewLeader {
    /// The server that is to lead.
    id: ServerId,
}

pub(crate) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(get_servers))
        .routes(routes!(add_server, remove_server))
        .routes(routes!(transfer_leadership))
        .routes(routes!(get_backup))
}

impl From<ChangeError> for ApiError {
    fn from(error: ChangeError) -> Self {
        let code = match error {
            ChangeError::Unavailable(cause) => return cause.into(),
            ChangeError::NotAMember(_) => return Self::not_found("unknown-server", error),
            ChangeError::IdUsed { .. } => "server-id-used",
            ChangeError::EndpointUsed { .. } => "endpoint-used",
            ChangeError::Unreachable { .. } => "server-unreachable",
            ChangeError::CannotLead(_) | ChangeError::NoSuccessor => "cannot-lead",
            ChangeError::WouldLoseMajority(_) => "would-lose-majority",
        };
        Self::conflict(code, error)
    }
}

impl Api {
    fn replica(&self) -> Result<&Replica, ApiError> {
        let standalone = || ApiError::conflict("standalone", "a standalone job has no servers");
        self.runtime.registry().replica().ok_or_else(standalone)
    }

    async fn servers_view(&self) -> Result<Json<ServersView>, ApiError> {
        let status = self.replica()?.status();
        let (leader, next_id) = (status.leadership.leader, status.next_id);
        Ok(Json(ServersView { leader, servers: self.servers().await, next_id }))
    }
}

/// List the servers
#[utoipa::path(get, path = "/v1/cluster/servers", tag = "cluster",
    responses((status = 200, description = "The servers", body = ServersView)))]
async fn get_servers(State(api): State<Api>, _: Observer) -> Result<Json<ServersView>, ApiError> {
    api.long_wait(api.runtime.registry().barrier()).await?;
    api.servers_view().await
}

/// Add a server
///
/// It must be running, with no data and no founders. The answer comes once it has caught up and
/// votes.
#[utoipa::path(put, path = "/v1/cluster/servers/{id}", tag = "cluster",
    params(("id" = u64, Path, description = "The `next_id` that the server was started with")),
    request_body = NewServer,
    responses((status = 200, description = "The servers now", body = ServersView)))]
async fn add_server(
    State(api): State<Api>,
    _: Owner,
    Path(id): Path<ServerId>,
    Json(NewServer { endpoint }): Json<NewServer>,
) -> Result<Json<ServersView>, ApiError> {
    api.long_wait(api.replica()?.add_server(id, endpoint)).await?;
    api.servers_view().await
}

/// Remove a server for good
///
/// If it leads, it hands over first. If it is running, it stops.
#[utoipa::path(delete, path = "/v1/cluster/servers/{id}", tag = "cluster",
    params(("id" = u64, Path, description = "The server")),
    responses((status = 200, description = "The servers now", body = ServersView)))]
async fn remove_server(
    State(api): State<Api>,
    _: Owner,
    Path(id): Path<ServerId>,
) -> Result<Json<ServersView>, ApiError> {
    api.long_wait(api.replica()?.remove_server(id)).await?;
    let Json(mut view) = api.servers_view().await?;
    // A server that is asked to remove itself never sees the end of that change.
    view.servers.retain(|server| server.id != id);
    Ok(Json(view))
}

/// Transfer leadership
#[utoipa::path(put, path = "/v1/cluster/leader", tag = "cluster", request_body = NewLeader,
    responses((status = 200, description = "The servers now", body = ServersView)))]
async fn transfer_leadership(
    State(api): State<Api>,
    _: Owner,
    Json(NewLeader { id }): Json<NewLeader>,
) -> Result<Json<ServersView>, ApiError> {
    api.long_wait(api.replica()?.transfer_leadership(id)).await?;
    api.servers_view().await
}

/// Download a backup
///
/// It holds every write acknowledged before the request, and the environments of unfinished jobs.
#[utoipa::path(get, path = "/v1/cluster/backup", tag = "cluster", responses(
    (status = 200, description = "The backup", content_type = "application/octet-stream")))]
async fn get_backup(State(api): State<Api>, _: Owner) -> Result<Response, ApiError> {
    let body = Body::from_stream(api.long_wait(api.replica()?.backup()).await?);
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], body).into_response())
}

impl Client {
    /// The servers, and the id for the next one. Unlike [`Client::cluster`], it needs a majority.
    pub async fn servers(&self) -> Result<ServersView, ClientError> {
        self.call(Call::get("/v1/cluster/servers")).await
    }

    /// Adds a running, empty server, and waits until it has caught up and votes.
    pub async fn add_server(
        &self,
        id: ServerId,
        endpoint: Endpoint,
    ) -> Result<ServersView, ClientError> {
        let call = Call::put(format!("/v1/cluster/servers/{id}"));
        self.call(call.json(&NewServer { endpoint })?).await
    }

    /// Removes a server for good.
    pub async fn remove_server(&self, id: ServerId) -> Result<ServersView, ClientError> {
        self.call(Call::delete(format!("/v1/cluster/servers/{id}"))).await
    }

    /// Has server `id` lead.
    pub async fn transfer_leadership(&self, id: ServerId) -> Result<ServersView, ClientError> {
        self.call(Call::put("/v1/cluster/leader").json(&NewLeader { id })?).await
    }

    /// Starts downloading a backup.
    pub async fn backup(&self) -> Result<Download, ClientError> {
        self.open(Call::get("/v1/cluster/backup")).await
    }
}
