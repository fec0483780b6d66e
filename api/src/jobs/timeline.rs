//! A job's history as stretches of time and moments, for the dashboard and for traces.

use std::collections::BTreeMap;

use axum::extract::State;
use forte_launcher::Principal;
use forte_registry::{Event, Seq};
use forte_statemachine::{Attempt, Change, GateName, JobEvent, JobId, NodeName, Time};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::{
    ApiError,
    auth::Caller,
    extract::{Json, Path},
    server::{Api, Routes},
};

/// A timeline keeps the latest this many stretches and marks, and about as many stops.
const MOST_SHOWN: usize = 1000;

/// A job's history in outline.
#[derive(Debug, Default, Serialize, ToSchema)]
pub(super) struct Timeline {
    /// Its waits, attempts and gates, in the order of their starts.
    pub stretches: Vec<Stretch>,
    /// Failovers, failures and orders.
    pub marks: Vec<Mark>,
    /// Its events, or an even sample of them with the last: places to look with `?at=`.
    pub stops: Vec<Mark>,
}

/// Something that lasted.
#[derive(Debug, Serialize, ToSchema)]
pub(super) struct Stretch {
    pub track: Track,
    pub name: String,
    pub attempt: Attempt,
    pub start: Time,
    /// Null while it goes on.
    pub end: Option<Time>,
    pub failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Track {
    /// The job waits to be launched.
    Queue,
    /// An attempt runs.
    Attempt,
    /// A round of a gate, from its first arrival.
    Gate,
    /// A node, from its first rank's start to its last rank's exit. Only traces have these.
    Node,
}

/// Something that happened at one moment.
#[derive(Debug, Serialize, ToSchema)]
pub(super) struct Mark {
    pub seq: Seq,
    pub time: Time,
    /// The event's type.
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub text: String,
}

#[derive(Default)]
struct Builder {
    timeline: Timeline,
    /// Where this attempt's stretches are, by track, name and round.
    current: BTreeMap<(Track, String, u32), usize>,
    attempt: Attempt,
    now: Time,
}

impl Timeline {
    /// All of a job's history.
    pub fn of(events: &[Event]) -> Self {
        let mut builder = Builder::default();
        for event in events {
            // A later release's event adds nothing to the picture.
            let Ok(JobEvent { change, attempt, .. }) = serde_json::from_slice(event.json()) else {
                continue;
            };
            (builder.attempt, builder.now) = (attempt, Time(event.time));
            builder.stretch(&change);
            let mark =
                |text| Mark { seq: event.seq, time: Time(event.time), kind: change.kind(), text };
            let subject = change.gate().map(ToString::to_string);
            let subject = subject.or_else(|| change.node().map(ToString::to_string));
            builder.timeline.marks.extend(remark(&change).map(mark));
            builder.timeline.stops.push(mark(subject.unwrap_or_default()));
        }
        builder.timeline
    }

    fn outline(mut self) -> Self {
        self.stretches.retain(|stretch| stretch.track != Track::Node);
        let mut excess = self.stretches.len().saturating_sub(MOST_SHOWN);
        self.stretches.retain(|stretch| {
            let dropped = excess > 0 && stretch.track == Track::Gate && stretch.end.is_some();
            excess -= usize::from(dropped);
            !dropped
        });
        self.marks.drain(..self.marks.len().saturating_sub(MOST_SHOWN));
        let (last, step) = (self.stops.pop(), self.stops.len() / MOST_SHOWN + 1);
        self.stops = self.stops.into_iter().step_by(step).chain(last).collect();
        self
    }
}

impl Builder {
    fn stretch(&mut self, change: &Change) {
        match change {
            Change::Submitted { .. } => drop(self.begin(Track::Queue, "queued", 0)),
            Change::Mapped => drop(self.gate(&GateName::Mapped, 0)),
            Change::Launching => {
                self.begin(Track::Queue, "queued", 0).end = Some(self.now);
                self.running();
                self.gate(&GateName::Launched, 0);
            }
            Change::Started { node, .. } => drop(self.node(node)),
            Change::Exited { node, .. } => {
                self.node(node).end = Some(self.now);
                self.gate(&GateName::Terminated, 0);
            }
            Change::Arrived { gate, round, .. } => drop(self.gate(gate, *round)),
            Change::Opened { gate, round } => self.gate(gate, *round).end = Some(self.now),
            Change::GateFailed { gate, round, .. } => {
                let (now, gate) = (self.now, self.gate(gate, *round));
                (gate.end, gate.failed) = (Some(now), true);
            }
            Change::Faulted { .. } => self.running().failed = true,
            Change::Restarting { .. } => {
                self.end_all();
                self.attempt.0 = self.attempt.0.saturating_add(1);
                self.begin(Track::Queue, "queued", 0);
            }
            Change::Ended { .. } => self.end_all(),
            _ => {}
        }
    }

    fn running(&mut self) -> &mut Stretch {
        self.begin(Track::Attempt, &format!("attempt {}", self.attempt), 0)
    }

    fn gate(&mut self, gate: &GateName, round: u32) -> &mut Stretch {
        self.begin(Track::Gate, &gate.to_string(), round)
    }

    fn node(&mut self, node: &NodeName) -> &mut Stretch {
        self.begin(Track::Node, node.as_str(), 0)
    }

    /// A stretch of this attempt, which starts now if it has not yet.
    fn begin(&mut self, track: Track, name: &str, round: u32) -> &mut Stretch {
        let (stretches, attempt, start) = (&mut self.timeline.stretches, self.attempt, self.now);
        let index = *self.current.entry((track, name.to_owned(), round)).or_insert_with(|| {
            let name = name.to_owned();
            stretches.push(Stretch { track, name, attempt, start, end: None, failed: false });
            stretches.len() - 1
        });
        &mut stretches[index]
    }

    fn end_all(&mut self) {
        for index in std::mem::take(&mut self.current).into_values() {
            self.timeline.stretches[index].end.get_or_insert(self.now);
        }
    }
}

/// Words for an event that deserves a mark.
fn remark(change: &Change) -> Option<String> {
    Some(match change {
        Change::Failover { leader, .. } => format!("failover to server {leader}"),
        Change::Faulted { failure } => failure.to_string(),
        Change::RankRestarting { node, exited, .. } => {
            format!("rank {} on {node} {}, and restarts", exited.ranks, exited.exit)
        }
        Change::Relocated { rank, seat } => format!("rank {rank} moves to {}", seat.node),
        Change::Cancelled { signal } => format!("cancelled with {signal}"),
        Change::RanksCancelled { ranks } => format!("rank {ranks} cancelled"),
        Change::Signalled { signal, ranks } => format!("{signal} to rank {ranks}"),
        Change::Released { gate } => format!("gate {gate} released"),
        Change::Checkpointed { reference } => format!("checkpoint {reference}"),
        Change::Suspended => "suspended".into(),
        Change::Resumed => "resumed".into(),
        _ => return None,
    })
}

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(get_timeline))
}

impl Api {
    /// Every event of a job that `principal` may see.
    pub(super) async fn history(
        &self,
        principal: &Principal,
        id: JobId,
    ) -> Result<Vec<Event>, ApiError> {
        self.job(principal, id, None, |_| ()).await?;
        Ok(self.runtime.registry().events_of(id.0, None).await?)
    }
}

/// Get a job's timeline
#[utoipa::path(get, path = "/v1/jobs/{id}/timeline", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, description = "The timeline", body = Timeline)))]
async fn get_timeline(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(id): Path<JobId>,
) -> Result<Json<Timeline>, ApiError> {
    let events = api.history(&principal, id).await?;
    Json::in_background(move || Timeline::of(&events).outline()).await
}
