//! Standard input.

use axum::extract::State;
use forte_launcher::{
    node::Input,
    output::{self, INPUT_PIECE_BYTES},
};
use forte_statemachine::{Attempt, JobId, RunId};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use uuid::Uuid;

use crate::{
    ApiError, Client, ClientError,
    auth::Writer,
    client::Call,
    extract::{Body, Json, Path, Query},
    server::{Api, Routes},
};

/// Where a piece of input belongs.
#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Piece {
    /// Any UUID, the same for all pieces of one input. Without it, each piece stands alone.
    #[param(value_type = Option<String>)]
    writer: Option<Uuid>,
    /// How many bytes that writer has sent before. A repeated piece is written once.
    #[serde(default)]
    offset: u64,
    /// The input ends after this piece.
    #[serde(default)]
    last: bool,
    /// The attempt that it is for. Those after the first read input only under `io.attached`.
    #[serde(default)]
    attempt: Attempt,
}

/// A piece of input that has been written.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
struct InputWritten {
    /// Some rank may read more.
    open: bool,
}

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(write_input))
}

/// Write to a job's standard input
///
/// The body, of at most 256 KiB, goes to the ranks that the job's `io.stdin` names. The reply
/// comes once their pipes have taken it; send the next piece only then.
#[utoipa::path(post, path = "/v1/jobs/{id}/stdin", tag = "output",
    params(("id" = JobId, Path), Piece),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "The piece is written", body = InputWritten)))]
async fn write_input(
    State(api): State<Api>,
    caller: Writer,
    Path(id): Path<JobId>,
    Query(Piece { writer, offset, last, attempt }): Query<Piece>,
    Body(bytes): Body,
) -> Result<Json<InputWritten>, ApiError> {
    api.authorize(&caller.principal, id).await?;
    if bytes.len() > INPUT_PIECE_BYTES {
        return Err(ApiError::too_large(format!(
            "send input in pieces of at most {INPUT_PIECE_BYTES} bytes"
        )));
    }
    let input = Input { writer: writer.unwrap_or(caller.request.uuid), offset, bytes, last };
    let open =
        api.long_wait(output::write_input(&api.runtime, RunId { job: id, attempt }, input)).await?;
    Ok(Json(InputWritten { open }))
}

impl Client {
    /// Writes one piece to a job's standard input, and says whether any rank will read more.
    pub async fn write_input(&self, job: JobId, input: Input) -> Result<bool, ClientError> {
        self.write_attempt_input(RunId { job, attempt: Attempt(0) }, input).await
    }

    /// The same for any attempt. It waits until that has started, or the job has ended.
    pub async fn write_attempt_input(&self, run: RunId, input: Input) -> Result<bool, ClientError> {
        let RunId { job, attempt } = run;
        let Input { writer, offset, bytes, last } = input;
        let piece = Piece { writer: Some(writer), offset, last, attempt };
        let call = Call::post(format!("/v1/jobs/{job}/stdin")).query(&piece)?;
        Ok(self.call::<InputWritten>(call.bytes(bytes).patient()).await?.open)
    }
}
