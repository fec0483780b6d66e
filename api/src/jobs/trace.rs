//! A job's timeline in Chrome's trace event format, which Perfetto opens.

use std::{collections::BTreeMap, time::SystemTime};

use axum::extract::State;
use forte_statemachine::{JobId, Time};
use serde_json::{Value, json};
use utoipa_axum::routes;

use super::timeline::{Timeline, Track};
use crate::{
    ApiError, Client, ClientError,
    auth::Caller,
    client::Call,
    extract::{Json, Path},
    server::{Api, Routes},
};

/// The thread that shows waits, attempts and marks.
const JOB_LANE: usize = 1;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(get_trace))
}

/// The job is a process, with a thread for itself, for each gate and for each node.
fn trace(id: JobId, timeline: &Timeline, now: Time) -> Value {
    let origin = timeline.stretches.first().map_or(now, |first| first.start);
    let micros = |time: Time| time.since(origin).as_millis() * 1000;
    let label = |kind: &str, lane: usize, name: String| {
        let args = json!({"name": name});
        json!({"ph": "M", "name": kind, "pid": id, "tid": lane, "args": args})
    };
    let mut events = vec![
        label("process_name", JOB_LANE, format!("job {id}")),
        label("thread_name", JOB_LANE, "job".into()),
    ];
    // Slices of one thread must not overlap in part, and a gate's rounds can.
    let mut lanes: BTreeMap<(Track, &str), Vec<(usize, Time)>> = BTreeMap::new();
    let mut last_lane = JOB_LANE;
    for stretch in &timeline.stretches {
        let (start, end) = (stretch.start, stretch.end.unwrap_or(now));
        let mut lane = JOB_LANE;
        if matches!(stretch.track, Track::Gate | Track::Node) {
            let own = lanes.entry((stretch.track, &stretch.name)).or_default();
            lane = match own.iter().position(|(_, busy_until)| *busy_until <= start) {
                Some(free) => own.swap_remove(free).0,
                None => {
                    last_lane += 1;
                    let kind = if stretch.track == Track::Gate { "gate" } else { "node" };
                    events.push(label(
                        "thread_name",
                        last_lane,
                        format!("{kind} {}", stretch.name),
                    ));
                    last_lane
                }
            };
            own.push((lane, end));
        }
        events.push(json!({
            "ph": "X", "name": stretch.name, "cat": stretch.track, "pid": id, "tid": lane,
            "ts": micros(start), "dur": micros(end).saturating_sub(micros(start)),
            "args": {"attempt": stretch.attempt, "failed": stretch.failed},
        }));
    }
    events.extend(timeline.marks.iter().map(|mark| {
        json!({
            "ph": "i", "s": "p", "name": mark.text, "cat": mark.kind, "pid": id, "tid": JOB_LANE,
            "ts": micros(mark.time), "args": {"seq": mark.seq},
        })
    }));
    json!({"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"submitted": origin}})
}

/// Export a job's timeline for Perfetto
#[utoipa::path(get, path = "/v1/jobs/{id}/trace", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, description = "Chrome's trace event format", body = Object)))]
async fn get_trace(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(id): Path<JobId>,
) -> Result<Json<Value>, ApiError> {
    let events = api.history(&principal, id).await?;
    Json::in_background(move || trace(id, &Timeline::of(&events), SystemTime::now().into())).await
}

impl Client {
    /// A job's timeline in Chrome's trace event format.
    pub async fn trace(&self, id: JobId) -> Result<Value, ClientError> {
        self.call(Call::get(format!("/v1/jobs/{id}/trace"))).await
    }
}
