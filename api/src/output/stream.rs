//! Output as a binary stream, for the typed client.
//!
//! What a server has sent may still be lost with it, so an attached reader confirms output only
//! through the cursor of its next request. A reply to one therefore ends before any node would
//! have to wait for that, and the client asks again.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use bytes::{BufMut, Bytes, BytesMut};
use forte_launcher::{
    Principal,
    output::{self, Batch, Cursor, HOLD_WINDOW_BYTES, RemoteReader},
};
use forte_statemachine::{JobId, RankSet};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::{
    codec::{Decoder, LengthDelimitedCodec},
    task::AbortOnDropHandle,
};
use utoipa::ToSchema;
use utoipa_axum::routes;
use uuid::Uuid;

use crate::{
    ApiError, Client, ClientError,
    auth::Writer,
    client::{Call, Download},
    extract::{Json, Path},
    server::{Api, Routes},
};

/// How often an attached client says that it is still there.
const HOLD_PERIOD: Duration = Duration::from_secs(5);

/// What to stream. It is a body because a cursor grows with the number of nodes.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct OutputStream {
    /// Where to start.
    #[schema(value_type = String)]
    cursor: Cursor,
    /// Only these ranks.
    ranks: Option<RankSet>,
    /// Start about this many bytes before the end of each node's output.
    tail: Option<u64>,
    /// Go on until the job has ended.
    follow: bool,
    /// Any UUID: attach under it, so that the nodes keep what is unread. What is read may then be
    /// dropped to make room, so a reader with `ranks` or `tail` is never attached.
    #[schema(value_type = Option<String>)]
    reader: Option<RemoteReader>,
}

/// `None` says that the output has ended, and not just the reply.
type Frame = Option<Batch>;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(stream_output)).routes(routes!(hold_output))
}

/// Stream a job's output
///
/// Each frame is a big-endian 32-bit length and a batch in MessagePack, or nil after the last. If
/// the reply ends without that, ask again from the cursor reached.
#[utoipa::path(post, path = "/v1/jobs/{id}/output/stream", tag = "output",
    params(("id" = JobId, Path)), request_body = OutputStream,
    responses((status = 200, description = "Frames", content_type = "application/octet-stream")))]
async fn stream_output(
    State(api): State<Api>,
    Writer { principal, .. }: Writer,
    Path(id): Path<JobId>,
    Json(OutputStream { cursor, ranks, tail, follow, reader }): Json<OutputStream>,
) -> Result<impl IntoResponse, ApiError> {
    api.authorize(&principal, id).await?;
    // A reader that leaves some output out has not received all that is before its cursor.
    let reader = reader.filter(|_| ranks.is_none() && tail.is_none());
    let query = output::Query { ranks, follow, attach: false, cursor: cursor.clone(), tail };
    let mut batches = output::relay(api.runtime.clone(), id, query, reader).boxed();
    // An error in mid-stream only ends the reply. If it lasts, the next reply starts with it.
    let first = api.long_wait(batches.try_next()).await?;
    let relay = Relay { api, principal, batches, confirmed: reader.map(|_| cursor), ended: false };
    let frames = stream::unfold((relay, Some(first)), async |(mut relay, first)| {
        let frame = match first {
            Some(frame) => frame,
            None => relay.next().await?,
        };
        Some((Ok::<_, Infallible>(relay.encode(&frame)?), (relay, None)))
    });
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(frames)))
}

struct Relay {
    api: Api,
    principal: Principal,
    batches: stream::BoxStream<'static, Result<Batch, forte_launcher::Error>>,
    /// What an attached reader is known to have.
    confirmed: Option<Cursor>,
    ended: bool,
}

impl Relay {
    async fn next(&mut self) -> Option<Frame> {
        (!self.ended).then_some(())?;
        let frame = self.api.long_wait(self.batches.try_next()).await.ok()?;
        self.api.check_still_valid(&self.principal).ok().map(|()| frame)
    }

    fn encode(&mut self, frame: &Frame) -> Option<Bytes> {
        self.ended = frame.as_ref().is_none_or(|batch| {
            let confirmed = self.confirmed.as_ref().and_then(|cursor| cursor.offset(&batch.origin));
            confirmed.is_some_and(|offset| batch.next.saturating_sub(offset) >= HOLD_WINDOW_BYTES)
        });
        let mut bytes =
            Vec::with_capacity(frame.iter().flat_map(|it| &it.entries).map(super::size).sum());
        bytes.put_u32(0);
        rmp_serde::encode::write_named(&mut bytes, frame).ok()?;
        let (length, body) = bytes.split_at_mut(size_of::<u32>());
        length.copy_from_slice(&(body.len() as u32).to_be_bytes());
        Some(bytes.into())
    }
}

/// Stay attached
///
/// An attached reader that is too slow to ask for more sends this every few seconds. After 30 s
/// of silence, the nodes no longer keep output for it.
#[utoipa::path(post, path = "/v1/jobs/{id}/output/hold", tag = "output",
    params(("id" = JobId, Path)), request_body = OutputStream,
    responses((status = 204, description = "The nodes have been told")))]
async fn hold_output(
    State(api): State<Api>,
    Writer { principal, .. }: Writer,
    Path(id): Path<JobId>,
    Json(OutputStream { cursor, reader, .. }): Json<OutputStream>,
) -> Result<StatusCode, ApiError> {
    api.authorize(&principal, id).await?;
    let reader = reader.ok_or_else(|| ApiError::invalid("invalid-body", "`reader` is missing"))?;
    output::keep_hold(&api.runtime, id, reader, &cursor).await;
    Ok(StatusCode::NO_CONTENT)
}

impl Client {
    /// A job's output, with nothing lost or repeated when servers fail. One that follows outlasts
    /// any outage.
    pub fn output(
        &self,
        job: JobId,
        output::Query { ranks, follow, attach, cursor, tail }: output::Query,
    ) -> impl Stream<Item = Result<Batch, ClientError>> + Send + use<> {
        let attach = attach && ranks.is_none() && tail.is_none();
        let reader = attach.then(Uuid::new_v4);
        let wanted = Arc::new(Mutex::new(OutputStream { cursor, ranks, tail, follow, reader }));
        let holding = attach.then(|| tokio::spawn(self.clone().keep_hold(job, wanted.clone())));
        let receiver = Receiver {
            client: self.clone(),
            job,
            wanted,
            download: None,
            buffer: BytesMut::new(),
            _holding: holding.map(AbortOnDropHandle::new),
        };
        stream::try_unfold(receiver, async |mut receiver| {
            Ok(receiver.next().await?.map(|batch| (batch, receiver)))
        })
    }

    async fn keep_hold(self, job: JobId, wanted: Arc<Mutex<OutputStream>>) {
        loop {
            tokio::time::sleep(HOLD_PERIOD).await;
            let call = Call::post(format!("/v1/jobs/{job}/output/hold")).json(&*wanted.lock());
            if let Ok(call) = call {
                // The stream itself reports whatever is wrong.
                let _ = self.fetch(call).await;
            }
        }
    }
}

struct Receiver {
    client: Client,
    job: JobId,
    wanted: Arc<Mutex<OutputStream>>,
    download: Option<Download>,
    buffer: BytesMut,
    _holding: Option<AbortOnDropHandle<()>>,
}

impl Receiver {
    async fn next(&mut self) -> Result<Frame, ClientError> {
        let mut codec = LengthDelimitedCodec::new();
        loop {
            if let Some(frame) = codec.decode(&mut self.buffer).map_err(serde_json::Error::io)? {
                let frame: Frame = rmp_serde::from_slice(&frame).map_err(unreadable)?;
                frame.iter().for_each(|batch| self.wanted.lock().cursor.advance(batch));
                return Ok(frame);
            }
            let mut download = match self.download.take() {
                Some(download) => download,
                None => self.open().await?,
            };
            match download.chunk().await {
                Ok(Some(bytes)) => {
                    self.buffer.extend_from_slice(&bytes);
                    self.download = Some(download);
                }
                Err(error) if !error.is_transient() => return Err(error),
                _ => (codec, self.buffer) = (LengthDelimitedCodec::new(), BytesMut::new()),
            }
        }
    }

    async fn open(&self) -> Result<Download, ClientError> {
        let wanted = self.wanted.lock().clone();
        let call = Call::post(format!("/v1/jobs/{}/output/stream", self.job)).json(&wanted)?;
        self.client.open(if wanted.follow { call.patient() } else { call }).await
    }
}

fn unreadable(error: rmp_serde::decode::Error) -> serde_json::Error {
    serde::de::Error::custom(error)
}
