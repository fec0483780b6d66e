//! A job's output and input.
//!
//! Servers keep nothing about a reader: each request carries its cursor, so any server can go on
//! where another left off.

mod input;
mod stream;

use axum::{extract::State, response::IntoResponse};
use forte_launcher::output::{self, Batch, Cursor, Entry, JsonText, MissingOutput};
use forte_statemachine::{JobId, RankSet};
use futures_util::{FutureExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::{
    ApiError,
    auth::Caller,
    extract::{Json, Path, Query},
    server::{Api, Routes},
};

/// A page ends once it holds this much output.
const PAGE_BYTES: usize = 1 << 20;

/// Which output to read.
#[derive(Debug, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct PageQuery {
    /// The `cursor` of the page before.
    #[param(value_type = Option<String>)]
    #[serde(default)]
    cursor: Cursor,
    /// Only these ranks, such as `0,4-7`, and nothing from child jobs.
    rank: Option<RankSet>,
    /// Start about this many bytes before the end of each node's output.
    tail: Option<u64>,
    /// Answer only once there is new output, or the job has ended.
    #[serde(default)]
    wait: bool,
}

/// Some of a job's output.
#[derive(Debug, Serialize, ToSchema)]
struct OutputPage<'a> {
    /// Each has `job`, `attempt` and `node`, and either `rank`, `stream`, `time` and `text` (or
    /// `base64`, if it is not UTF-8), or a `gap` that says what is missing.
    #[schema(value_type = Vec<Object>)]
    entries: Vec<JsonEntry<'a>>,
    /// Where to go on: an offset into each node's output.
    #[schema(value_type = String)]
    cursor: Cursor,
    /// The job has ended, and this page reaches the end of its output.
    ended: bool,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
enum JsonEntry<'a> {
    Text(JsonText<'a>),
    Gap(MissingOutput),
}

pub(crate) fn routes() -> Routes {
    Routes::new().routes(routes!(read_output)).merge(stream::routes()).merge(input::routes())
}

/// Read a job's output
///
/// A page holds about 1 MiB at most, from every node, attempt and child job.
#[utoipa::path(get, path = "/v1/jobs/{id}/output", tag = "output",
    params(("id" = JobId, Path), PageQuery),
    responses((status = 200, description = "A page of output", body = OutputPage)))]
async fn read_output(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(id): Path<JobId>,
    Query(PageQuery { mut cursor, rank, tail, wait }): Query<PageQuery>,
) -> Result<axum::response::Response, ApiError> {
    let had_ended = api.job(&principal, id, None, |job| job.ended.is_some()).await?;
    let query =
        output::Query { ranks: rank, follow: wait, attach: false, cursor: cursor.clone(), tail };
    let mut source = std::pin::pin!(output::read(api.runtime.clone(), id, query));
    let (mut batches, mut bytes, mut ended) = (Vec::<Batch>::new(), 0, false);
    while bytes < PAGE_BYTES {
        let next = match wait && !batches.is_empty() {
            true => source.try_next().now_or_never().transpose()?,
            false => Some(api.long_wait(source.try_next()).await?),
        };
        let Some(Some(batch)) = next else {
            ended = next.is_some() && (wait || had_ended);
            break;
        };
        cursor.advance(&batch);
        if !batch.entries.is_empty() {
            bytes += batch.entries.iter().map(size).sum::<usize>();
            batches.push(batch);
        }
    }
    let entries = batches.iter().flat_map(|Batch { origin, entries, .. }| {
        entries.iter().map(move |entry| match entry {
            Entry::Text(text) => JsonEntry::Text(JsonText::new(origin, text, &text.bytes)),
            Entry::Gap(gap) => {
                JsonEntry::Gap(MissingOutput { origin: origin.clone(), gap: gap.clone() })
            }
        })
    });
    Ok(Json(OutputPage { entries: entries.collect(), cursor, ended }).into_response())
}

/// About what an entry adds to a page.
fn size(entry: &Entry) -> usize {
    const FIELDS: usize = 100;
    FIELDS + if let Entry::Text(text) = entry { text.bytes.len() } else { 0 }
}
