//! Leases. One that a rank takes ends with its attempt at the latest.

use std::time::Duration;

use axum::extract::State;
use forte_launcher::Principal;
use forte_registry::{Error, Lease, LeaseId, Rejection, Write, Written};
use forte_statemachine::Span;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{check_open, commit, own_segment, read};
use crate::{
    ApiError, Client, ClientError,
    auth::{Caller, Writer},
    client::Call,
    extract::{Json, Path},
    server::{Api, Routes},
};

/// A request for a lease.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct LeaseRequest {
    /// How long it lasts from each renewal.
    ttl: Span,
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(grant_lease))
        .routes(routes!(get_lease, revoke_lease))
        .routes(routes!(renew_lease))
}

/// A lease as this server has it now.
fn current(api: &Api, id: LeaseId) -> Result<Json<Lease>, ApiError> {
    let lease = api.runtime.registry().store(|store| store.leases().get(id).cloned());
    Ok(Json(lease.ok_or(Error::Rejected(Rejection::UnknownLease(id)))?))
}

/// Refuses another job's lease.
async fn check_lease(api: &Api, principal: &Principal, id: LeaseId) -> Result<(), ApiError> {
    let segment = read(api, |store| store.leases().get(id)?.segment.clone()).await?;
    segment.map_or(Ok(()), |segment| check_open(principal, &segment))
}

/// Take a lease
#[utoipa::path(post, path = "/v1/leases", tag = "keys", request_body = LeaseRequest,
    responses((status = 200, description = "The lease", body = Lease)))]
async fn grant_lease(
    State(api): State<Api>,
    writer: Writer,
    Json(LeaseRequest { ttl }): Json<LeaseRequest>,
) -> Result<Json<Lease>, ApiError> {
    let (ttl_ms, segment) = (ttl.as_millis(), own_segment(&writer.principal));
    let written = commit(&api, &writer, Write::GrantLease { ttl_ms, segment }).await?;
    current(&api, LeaseId(written.revision.0))
}

/// Read a lease
#[utoipa::path(get, path = "/v1/leases/{id}", tag = "keys", params(("id" = u64, Path)),
    responses((status = 200, description = "The lease", body = Lease)))]
async fn get_lease(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(id): Path<LeaseId>,
) -> Result<Json<Lease>, ApiError> {
    check_lease(&api, &principal, id).await?;
    current(&api, id)
}

/// Renew a lease
#[utoipa::path(post, path = "/v1/leases/{id}/renew", tag = "keys", params(("id" = u64, Path)),
    responses((status = 200, description = "The lease", body = Lease)))]
async fn renew_lease(
    State(api): State<Api>,
    writer: Writer,
    Path(id): Path<LeaseId>,
) -> Result<Json<Lease>, ApiError> {
    check_lease(&api, &writer.principal, id).await?;
    commit(&api, &writer, Write::RenewLease(id)).await?;
    current(&api, id)
}

/// End a lease, and delete its keys
#[utoipa::path(delete, path = "/v1/leases/{id}", tag = "keys", params(("id" = u64, Path)),
    responses((status = 200, description = "How many keys went with it", body = Written)))]
async fn revoke_lease(
    State(api): State<Api>,
    writer: Writer,
    Path(id): Path<LeaseId>,
) -> Result<Json<Written>, ApiError> {
    check_lease(&api, &writer.principal, id).await?;
    commit(&api, &writer, Write::RevokeLease(id)).await.map(Json)
}

impl Client {
    /// Takes a lease that lasts for `ttl` from each renewal.
    pub async fn grant_lease(&self, ttl: Duration) -> Result<Lease, ClientError> {
        self.call(Call::post("/v1/leases").json(&LeaseRequest { ttl: ttl.into() })?.dated()).await
    }

    /// Reads a lease.
    pub async fn lease(&self, id: LeaseId) -> Result<Lease, ClientError> {
        self.call(Call::get(format!("/v1/leases/{id}"))).await
    }

    /// Starts a lease's time afresh.
    pub async fn renew_lease(&self, id: LeaseId) -> Result<Lease, ClientError> {
        self.call(Call::post(format!("/v1/leases/{id}/renew")).dated()).await
    }

    /// Ends a lease, and deletes its keys.
    pub async fn revoke_lease(&self, id: LeaseId) -> Result<Written, ClientError> {
        self.call(Call::delete(format!("/v1/leases/{id}")).dated()).await
    }
}
