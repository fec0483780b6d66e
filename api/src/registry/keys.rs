//! Single keys, and transactions.

use std::sync::Arc;

use axum::extract::State;
use forte_registry::{
    self as registry, Condition, Entry, Key, LeaseId, Operation, Seq, Tokens, Txn, Write, Written,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{check_open, commit, read};
use crate::{
    ApiError, Client, ClientError,
    auth::{Caller, Writer},
    client::{Call, segment},
    extract::{Json, Path, Query},
    server::{Api, Routes},
};

/// What a put may say beside its value.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PutOptions {
    /// Write only if the key has this revision; 0 for only if it is absent.
    pub if_revision: Option<Seq>,
    /// The key's tokens, with commas between them.
    pub tokens: Option<String>,
    /// The lease with which the key ends.
    pub lease: Option<LeaseId>,
}

impl PutOptions {
    fn put(&self, key: &Key, value: registry::Json) -> Txn {
        let (tokens, lease) = (split_tokens(self.tokens.as_deref()), self.lease);
        guarded(key, self.if_revision, Operation::Put { key: key.clone(), value, tokens, lease })
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct DeleteOptions {
    /// Delete only if the key has this revision.
    if_revision: Option<Seq>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Increment {
    /// What to add; negative to decrement.
    increment: i64,
}

/// A counter, just after an increment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Counter {
    /// Its path.
    pub key: Key,
    /// Its value.
    pub value: i64,
    /// The `seq` of the increment.
    pub revision: Seq,
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(get_key, put_key, increment_key, delete_key))
        .routes(routes!(transact))
}

/// Tokens as a query string holds them.
pub(super) fn split_tokens(list: Option<&str>) -> Tokens {
    let tokens = list.into_iter().flat_map(|list| list.split(',')).map(str::trim);
    tokens.filter(|token| !token.is_empty()).map(String::from).collect()
}

fn parse(path: &str) -> Result<Key, ApiError> {
    Ok(path.parse().map_err(registry::Error::Invalid)?)
}

fn unknown(key: &Key) -> ApiError {
    ApiError::not_found("unknown-key", format!("there is no key {key}"))
}

fn guarded(key: &Key, revision: Option<Seq>, operation: Operation) -> Txn {
    let condition = revision.map(|_| Condition { key: key.clone(), revision, value: None });
    Txn { conditions: condition.into_iter().collect(), operations: vec![operation] }
}

/// Read a key
#[utoipa::path(get, path = "/v1/kv/{*key}", tag = "keys",
    params(("key" = String, Path, description = "SEGMENT/KEY")),
    responses((status = 200, description = "The key", body = Entry)))]
async fn get_key(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(key): Path<String>,
) -> Result<Json<Arc<Entry>>, ApiError> {
    let key = parse(&key)?;
    check_open(&principal, key.as_str())?;
    let entry = read(&api, |store| store.keys().get(key.as_str()).cloned()).await?;
    entry.map(Json).ok_or_else(|| unknown(&key))
}

/// Write a key
#[utoipa::path(put, path = "/v1/kv/{*key}", tag = "keys",
    params(("key" = String, Path, description = "SEGMENT/KEY"), PutOptions),
    request_body(content = serde_json::Value, description = "Any JSON value"),
    responses((status = 200, description = "Its new revision", body = Written)))]
async fn put_key(
    State(api): State<Api>,
    writer: Writer,
    Path(key): Path<String>,
    Query(options): Query<PutOptions>,
    Json(value): Json<registry::Json>,
) -> Result<Json<Written>, ApiError> {
    commit(&api, &writer, Write::Txn(options.put(&parse(&key)?, value))).await.map(Json)
}

/// Add to a counter
///
/// A counter that does not exist starts from 0.
#[utoipa::path(post, path = "/v1/kv/{*key}", tag = "keys",
    params(("key" = String, Path, description = "SEGMENT/KEY")), request_body = Increment,
    responses((status = 200, description = "The counter", body = Counter)))]
async fn increment_key(
    State(api): State<Api>,
    writer: Writer,
    Path(key): Path<String>,
    Json(Increment { increment }): Json<Increment>,
) -> Result<Json<Counter>, ApiError> {
    let key = parse(&key)?;
    let add = Operation::Increment { key: key.clone(), by: increment };
    let Written { revision, counters, .. } = commit(&api, &writer, Write::Txn(add.into())).await?;
    let value = *counters.first().ok_or(registry::Error::ReplyForgotten)?;
    Ok(Json(Counter { key, value, revision }))
}

/// Delete a key
#[utoipa::path(delete, path = "/v1/kv/{*key}", tag = "keys",
    params(("key" = String, Path, description = "SEGMENT/KEY"), DeleteOptions),
    responses((status = 200, description = "What it held, with the revision of its deletion",
        body = Entry)))]
async fn delete_key(
    State(api): State<Api>,
    writer: Writer,
    Path(key): Path<String>,
    Query(DeleteOptions { if_revision }): Query<DeleteOptions>,
) -> Result<Json<Entry>, ApiError> {
    let key = parse(&key)?;
    let delete = Write::Txn(guarded(&key, if_revision, Operation::Delete { key: key.clone() }));
    let Written { revision, deleted, removed, .. } = commit(&api, &writer, delete).await?;
    if deleted == 0 {
        return Err(unknown(&key));
    }
    let entry = removed.ok_or(registry::Error::ReplyForgotten)?;
    Ok(Json(Entry { revision, ..Arc::unwrap_or_clone(entry) }))
}

/// Run a transaction
///
/// If every condition holds, the operations take effect in order and as one. Otherwise nothing
/// changes, and the reply is 409.
#[utoipa::path(post, path = "/v1/txn", tag = "keys", request_body = Txn,
    responses((status = 200, description = "What it did", body = Written)))]
async fn transact(
    State(api): State<Api>,
    writer: Writer,
    Json(txn): Json<Txn>,
) -> Result<Json<Written>, ApiError> {
    commit(&api, &writer, Write::Txn(txn)).await.map(Json)
}

fn path(key: &Key) -> String {
    format!("/v1/kv/{}", segment(key.as_str()))
}

impl Client {
    /// Reads a key. One that does not exist is an error with the code `unknown-key`.
    pub async fn get(&self, key: &Key) -> Result<Entry, ClientError> {
        self.call(Call::get(path(key))).await
    }

    /// Writes a key, and returns its new revision.
    pub async fn put(&self, key: &Key, value: &registry::Json) -> Result<Seq, ClientError> {
        Ok(self.put_with(key, value, &PutOptions::default()).await?.revision)
    }

    /// Writes a key with tokens, a lease or a condition.
    pub async fn put_with(
        &self,
        key: &Key,
        value: &registry::Json,
        options: &PutOptions,
    ) -> Result<Written, ClientError> {
        self.transact(&options.put(key, value.clone())).await
    }

    /// Adds to a counter, which starts from 0.
    pub async fn increment(&self, key: &Key, by: i64) -> Result<Counter, ClientError> {
        self.call(Call::post(path(key)).json(&Increment { increment: by })?.dated()).await
    }

    /// Deletes a key, and returns what it held.
    pub async fn delete(&self, key: &Key, if_revision: Option<Seq>) -> Result<Entry, ClientError> {
        self.call(Call::delete(path(key)).query(&DeleteOptions { if_revision })?.dated()).await
    }
}
