//! Many keys at once: listing them, and following them.
//!
//! A scan works on a cheap copy of the keys and on a thread of its own, so it delays no write.

use std::sync::Arc;

use axum::{extract::State, response::Response};
use forte_launcher::Principal;
use forte_registry::{Entry, Error, Filter, Key, Keys, Selector, Seq, TokenMode, ValueFilter};
use http::HeaderMap;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{NamePaging, check_open, keys::split_tokens, read, take_page};
use crate::{
    ApiError, Client, ClientError, Events,
    auth::{Caller, may_name},
    client::Call,
    events::{refuse_future, resumed_after, stream},
    extract::{Json, Query},
    server::{Api, Routes},
};

/// The most that the current matches of a watch may hold, since they travel as one message.
const CURRENT_BYTES: usize = 64 << 20;

/// Which keys: those that pass every test given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct KeyQuery {
    /// What the key starts with.
    #[serde(default)]
    pub prefix: String,
    /// Tokens to compare with the key's own, with commas between them.
    pub tokens: Option<String>,
    /// How to compare them: `all` (the default), `any`, `exactly` or `only`.
    #[serde(default, rename = "match")]
    #[param(inline)]
    pub mode: TokenMode,
    /// Take the keys whose tokens do not match instead.
    #[serde(default)]
    pub not: bool,
    /// A test of the value, such as `>=3` or `/state=ready`.
    #[serde(rename = "where")]
    #[param(value_type = Option<String>)]
    pub value: Option<ValueFilter>,
}

/// Where a watch starts.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WatchStart {
    /// Start after this `seq`; 0 is from the start. Without it, start now.
    pub after: Option<Seq>,
    /// Start now, with the keys that match now in one `key.current` message.
    #[serde(default)]
    pub current: bool,
}

/// Some keys in order, all as they were at one revision.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct KeyPage {
    /// The keys.
    #[schema(value_type = Vec<Entry>)]
    pub entries: Vec<Arc<Entry>>,
    /// The latest `seq` when they were read.
    pub revision: Seq,
    /// What to pass as `after` for more, if there are more.
    pub next: Option<Key>,
}

/// The body of a `key.current` message.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename = "key.current")]
pub struct CurrentKeys {
    /// The latest `seq` when they were read. The stream goes on from there.
    pub seq: Seq,
    /// Every key that matched.
    pub entries: Vec<Arc<Entry>>,
}

/// Some of the segments that hold keys.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SegmentPage {
    /// Their names.
    pub segments: Vec<String>,
    /// What to pass as `after` for more, if there are more.
    pub next: Option<String>,
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_keys))
        .routes(routes!(list_segments))
        .routes(routes!(watch_keys))
}

impl From<KeyQuery> for Selector {
    fn from(KeyQuery { prefix, tokens, mode, not, value }: KeyQuery) -> Self {
        Self { prefix, tokens: split_tokens(tokens.as_deref()), mode, not, value }
    }
}

fn selector(principal: &Principal, query: KeyQuery) -> Result<Selector, ApiError> {
    let selector = Selector::from(query);
    selector.check().map_err(Error::Invalid)?;
    if selector.prefix.contains('/') {
        check_open(principal, &selector.prefix)?;
    }
    Ok(selector)
}

/// These routes take their query as two structs, so neither can refuse a misspelt filter, which
/// would otherwise select too much in silence.
fn check_known(pairs: &[(String, String)], others: [&str; 2]) -> Result<(), ApiError> {
    let known = [&["prefix", "tokens", "match", "not", "where"][..], &others].concat();
    pairs.iter().find(|(name, _)| !known.contains(&name.as_str())).map_or(Ok(()), |(name, _)| {
        let message = format!("unknown parameter {name:?}; expected {}", known.join(", "));
        Err(ApiError::invalid("invalid-query", message))
    })
}

/// A linearizable look at all keys, which may take long.
async fn scan<R: Send + 'static>(
    api: &Api,
    look: impl FnOnce(&Keys, Seq) -> R + Send + 'static,
) -> Result<R, ApiError> {
    let (keys, seq) = read(api, |store| (store.keys().clone(), store.seq())).await?;
    tokio::task::spawn_blocking(move || look(&keys, seq)).await.map_err(ApiError::internal)
}

/// List keys
#[utoipa::path(get, path = "/v1/kv", tag = "keys", params(KeyQuery, NamePaging),
    responses((status = 200, description = "A page of keys", body = KeyPage)))]
async fn list_keys(
    State(api): State<Api>,
    Caller(principal): Caller,
    Query(query): Query<KeyQuery>,
    Query(paging): Query<NamePaging>,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Json<KeyPage>, ApiError> {
    check_known(&pairs, ["after", "limit"])?;
    let selector = selector(&principal, query)?;
    let page = scan(&api, move |keys, revision| {
        let selected = keys.select(&selector, paging.after.as_deref());
        let open = selected.filter(|entry| may_name(&principal, entry.key.as_str())).cloned();
        let (entries, next) =
            take_page(open, paging.limit, |entry| entry.bytes(), |entry| entry.key.clone());
        KeyPage { entries, revision, next }
    });
    page.await.map(Json)
}

/// List segments
#[utoipa::path(get, path = "/v1/segments", tag = "keys", params(NamePaging),
    responses((status = 200, description = "A page of segments", body = SegmentPage)))]
async fn list_segments(
    State(api): State<Api>,
    Caller(principal): Caller,
    Query(paging): Query<NamePaging>,
) -> Result<Json<SegmentPage>, ApiError> {
    let page = scan(&api, move |keys, _| {
        let open = keys.segments(paging.after.as_deref()).filter(|name| may_name(&principal, name));
        let (segments, next) =
            take_page(open.map(String::from), paging.limit, String::len, String::clone);
        SegmentPage { segments, next }
    });
    page.await.map(Json)
}

/// Follow keys
///
/// Server-sent `key.put` and `key.deleted` events, as on `/v1/events`. A deletion passes any test
/// of the value. A put after which a key no longer matches comes as `key.unmatched`.
#[utoipa::path(get, path = "/v1/watch", tag = "keys", params(KeyQuery, WatchStart),
    responses((status = 200, description = "Server-sent events", body = String,
        content_type = "text/event-stream")))]
async fn watch_keys(
    State(api): State<Api>,
    Caller(principal): Caller,
    Query(query): Query<KeyQuery>,
    Query(start): Query<WatchStart>,
    Query(pairs): Query<Vec<(String, String)>>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    check_known(&pairs, ["after", "current"])?;
    if start.current && start.after.is_some() {
        return Err(ApiError::invalid("invalid-query", "give `current` or `after`, not both"));
    }
    let selector = selector(&principal, query)?;
    let (after, prelude) = match resumed_after(&headers)?.or(start.after) {
        None if start.current => {
            let selector = selector.clone();
            scan(&api, move |keys, seq| current_keys(keys, seq, &selector, &principal)).await??
        }
        asked => {
            let now = read(&api, |store| store.seq()).await?;
            refuse_future(asked, now)?;
            let after = asked.unwrap_or(now);
            (after, format!("id: {after}\n\n"))
        }
    };
    let filter = Filter { keys: Some(selector), ..Filter::default() };
    let subscription = api.runtime.registry().subscribe(after, filter)?;
    Ok(stream(&api, principal, prelude.into(), subscription))
}

/// One message, so that a subscriber whose server dies has all of the matches or none.
fn current_keys(
    keys: &Keys,
    seq: Seq,
    selector: &Selector,
    principal: &Principal,
) -> Result<(Seq, String), ApiError> {
    let open = keys.select(selector, None).filter(|entry| may_name(principal, entry.key.as_str()));
    let entries: Vec<_> = open.cloned().collect();
    if entries.iter().map(|entry| entry.bytes()).sum::<usize>() > CURRENT_BYTES {
        return Err(ApiError::too_large(format!(
            "the current matches pass {} MiB; list them in pages, and watch after the first \
             page's revision",
            CURRENT_BYTES >> 20
        )));
    }
    let data = serde_json::to_string(&CurrentKeys { seq, entries }).map_err(ApiError::internal)?;
    Ok((seq, format!("id: {seq}\nevent: key.current\ndata: {data}\n\n")))
}

impl Client {
    /// One page of keys.
    pub async fn keys(
        &self,
        query: &KeyQuery,
        paging: &NamePaging,
    ) -> Result<KeyPage, ClientError> {
        self.call(Call::get("/v1/kv").query(query)?.query(paging)?).await
    }

    /// One page of the segments that hold keys.
    pub async fn segments(&self, paging: &NamePaging) -> Result<SegmentPage, ClientError> {
        self.call(Call::get("/v1/segments").query(paging)?).await
    }

    /// Subscribes to keys. A `key.put` or `key.unmatched` parses as an [`Entry`], and
    /// `key.current` as
    /// [`CurrentKeys`]. Once this returns, no change that follows is missed.
    pub async fn watch(&self, query: &KeyQuery, start: WatchStart) -> Result<Events, ClientError> {
        self.subscribe_to(Call::get("/v1/watch").query(query)?.query(&start)?).await
    }
}
