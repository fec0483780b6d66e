//! The event stream: server-sent events that resume on any server, with no gap and no repeat.

mod reader;
mod stream;

use axum::{extract::State, response::Response};
use forte_registry::{Filter, Seq};
use forte_statemachine::JobId;
use http::{HeaderMap, HeaderName};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;
use utoipa_axum::routes;

pub use self::reader::{Events, ReceivedEvent};
pub(crate) use self::stream::stream;
use crate::{
    ApiError, Client, ClientError,
    auth::Caller,
    client::Call,
    extract::Query,
    server::{Api, Routes},
};

/// Where a subscriber that reconnects has got to.
pub(crate) const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");

/// The type of the last message of a stream that the server ends. Its data is the error object.
const ERROR: &str = "error";

/// Which events to follow: those that pass every filter given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EventQuery {
    /// Start after this `seq`; 0 is from the start. Without it, start now.
    pub after: Option<Seq>,
    /// Events of this job.
    pub job: Option<JobId>,
    /// Types such as `gate.opened`, or families such as `gate`, with commas between them.
    #[serde(rename = "type")]
    pub kinds: Option<String>,
    /// Events about this node.
    pub node: Option<String>,
    /// Events about the gate, key or trigger of this name.
    pub name: Option<String>,
}

pub(crate) fn routes() -> Routes {
    Routes::new().routes(routes!(follow_events))
}

/// The `Last-Event-ID` of a request, which overrides any starting point in its query.
pub(crate) fn resumed_after(headers: &HeaderMap) -> Result<Option<Seq>, ApiError> {
    let Some(id) = headers.get(LAST_EVENT_ID).filter(|id| !id.is_empty()) else { return Ok(None) };
    id.to_str().ok().and_then(|id| id.parse().ok()).map(Some).ok_or_else(|| {
        ApiError::invalid("invalid-header", "Last-Event-ID must be the id of an event, a number")
    })
}

/// A place that the cluster has not reached is another cluster's, or from before a restore.
/// Waiting for it would skip the events up to there.
pub(crate) fn refuse_future(after: Option<Seq>, latest: Seq) -> Result<(), ApiError> {
    let Some(after) = after.filter(|after| *after > latest) else { return Ok(()) };
    Err(ApiError::conflict(
        "unknown-event",
        format!(
            "there is no event {after}: the latest is {latest}. The number may be from another \
             cluster, or from before a restore; read the current state and go on from there"
        ),
    ))
}

/// Follow events
///
/// Each message has `id: SEQ`, `event: TYPE` and one line of JSON. A message with an id alone
/// moves the place to resume from. A stream that the server ends closes with `event: error`.
#[utoipa::path(get, path = "/v1/events", tag = "events",
    params(EventQuery, ("Last-Event-ID" = Option<u64>, Header, nullable = false,
        description = "Resume after this event, whatever `after` says")),
    responses((status = 200, description = "Server-sent events", body = String,
        content_type = "text/event-stream")))]
async fn follow_events(
    State(api): State<Api>,
    Caller(principal): Caller,
    Query(query): Query<EventQuery>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let registry = api.runtime.registry();
    let asked = resumed_after(&headers)?.or(query.after);
    registry.barrier().await?;
    refuse_future(asked, registry.seq())?;
    if let Some(job) = query.job {
        api.authorize(&principal, job).await?;
    }
    let after = match (asked, query.job) {
        (Some(Seq(0)), Some(job)) => before_first_event(&api, job).await,
        _ => asked.unwrap_or_else(|| registry.seq()),
    };
    let kinds = query.kinds.iter().flat_map(|kinds| kinds.split(',')).map(str::trim);
    let filter = Filter {
        kinds: kinds.filter(|kind| !kind.is_empty()).map(String::from).collect(),
        job: query.job.map(u64::from),
        node: query.node,
        name: query.name,
        ..Filter::default()
    };
    let subscription = registry.subscribe(after, filter)?;
    // Whoever starts "now" must learn when that was, or could not resume without a gap.
    Ok(stream(&api, principal, format!("id: {after}\n\n").into(), subscription))
}

/// Skips the history before a job, which may be long, or discarded while the job's own is whole.
async fn before_first_event(api: &Api, job: JobId) -> Seq {
    let registry = api.runtime.registry();
    let now = registry.seq();
    match registry.events_of(job.0, Some(now)).await {
        Ok(events) => events.first().map_or(now, |first| Seq(first.seq.0.saturating_sub(1))),
        Err(_) => Seq(0),
    }
}

impl Client {
    /// Subscribes to events. Once this returns, none that follows is missed.
    pub async fn events(&self, query: &EventQuery) -> Result<Events, ClientError> {
        self.subscribe_to(Call::get("/v1/events").query(query)?).await
    }
}
