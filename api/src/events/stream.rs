//! The server's side of a subscription.
//!
//! The next batch is read only when the socket has taken the last, so a slow subscriber costs a
//! cursor. Each batch is one write.

use std::{convert::Infallible, io::Write, time::Duration};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use forte_launcher::Principal;
use forte_registry::{Event, Header, Seq, Subscription};
use forte_statemachine::JobId;
use futures_util::{StreamExt, stream};
use http::header;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use super::ERROR;
use crate::{ApiError, auth, error::ErrorBody, server::Api};

/// Short enough for proxies, which commonly drop a connection after 30 s of silence.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// Room for the `id`, `event` and `data` labels of one message.
const FRAMING_BYTES: usize = 64;

/// Sends `prelude` and then what `principal` may see of `subscription`, until an error ends it.
pub(crate) fn stream(
    api: &Api,
    principal: Principal,
    prelude: Bytes,
    subscription: Subscription,
) -> Response {
    let mut keep_alive = interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
    keep_alive.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let told = subscription.cursor();
    let feed = Feed { api: api.clone(), principal, subscription, keep_alive, told };
    let frames = stream::unfold(Some(feed), |feed| async move {
        let mut feed = feed?;
        Some(match feed.next_frame().await {
            Ok(frame) => (frame, Some(feed)),
            Err(error) => (farewell(error), None),
        })
    });
    let body = stream::iter([prelude]).chain(frames.map(Bytes::from)).map(Ok::<_, Infallible>);
    let headers =
        [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-store")];
    (headers, Body::from_stream(body)).into_response()
}

struct Feed {
    api: Api,
    principal: Principal,
    subscription: Subscription,
    keep_alive: Interval,
    /// The last id that the subscriber has.
    told: Seq,
}

impl Feed {
    async fn next_frame(&mut self) -> Result<Vec<u8>, ApiError> {
        loop {
            let events = tokio::select! {
                biased;
                events = self.subscription.next() => Some(events?),
                () = self.api.stopping.cancelled() => return Err(ApiError::stopping()),
                _ = self.keep_alive.tick() => None,
            };
            self.api.check_still_valid(&self.principal)?;
            let Some(mut events) = events else { return Ok(self.sign_of_life()) };
            if matches!(self.principal, Principal::Rank(_)) {
                events.retain(|event| self.may_see(event));
            }
            if let Some(last) = events.last() {
                self.told = last.seq;
                return Ok(messages(&events));
            }
        }
    }

    /// Also moves a quiet subscriber on, so that retention does not overtake it.
    fn sign_of_life(&mut self) -> Vec<u8> {
        let cursor = self.subscription.cursor();
        let moved = std::mem::replace(&mut self.told, cursor) != cursor;
        if moved { format!("id: {cursor}\n\n").into() } else { b":\n\n".into() }
    }

    /// A rank sees its own job and its descendants, and the segments open to it.
    fn may_see(&self, event: &Event) -> bool {
        if let Some(job) = event.job {
            return self.api.runtime.may_touch(self.principal, JobId(job));
        }
        let Header { node, name, .. } = event.header();
        node.is_none() && name.is_some_and(|name| auth::may_name(&self.principal, name))
    }
}

fn messages(events: &[Event]) -> Vec<u8> {
    let size = events.iter().map(|event| event.json().len() + FRAMING_BYTES).sum();
    let mut frame = Vec::with_capacity(size);
    for event in events {
        // Writing to a vector cannot fail.
        let _ = write!(frame, "id: {}\nevent: {}\ndata: ", event.seq, event.header().kind);
        frame.extend_from_slice(event.json());
        frame.extend_from_slice(b"\n\n");
    }
    frame
}

fn farewell(error: ApiError) -> Vec<u8> {
    let status = error.status.as_u16();
    let mut body = serde_json::json!(ErrorBody { error });
    body["status"] = status.into();
    format!("event: {ERROR}\ndata: {body}\n\n").into()
}
