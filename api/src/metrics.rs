//! Metrics for Prometheus.
//!
//! All but Raft's own are worked out when they are asked for, from the state and from the events
//! since the last time, so they cost writes nothing.

use std::{
    collections::BTreeMap,
    sync::atomic::AtomicU64,
    time::{Duration, SystemTime},
};

use axum::{extract::State, response::IntoResponse};
use forte_registry::{Event, Filter, Seq};
use forte_statemachine::{Attempt, Change, GateName, JobEvent, JobId, JobState, NodeState, Time};
use http::header;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};
use utoipa_axum::routes;

use crate::{
    ApiError,
    auth::Observer,
    cluster::live_jobs,
    server::{Api, Routes},
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Label = [(&'static str, String); 1];

/// What has been counted from events.
pub(crate) struct Tally {
    through: Seq,
    jobs_ended: Family<Label, Counter>,
    gate_seconds: Histogram,
    /// When each round that has not settled saw its first arrival.
    rounds: BTreeMap<(JobId, Attempt, GateName, u32), Time>,
}

impl Tally {
    /// Counts the events after `through`.
    pub fn new(through: Seq) -> Self {
        let jobs_ended = Family::<Label, Counter>::default();
        for state in [JobState::Succeeded, JobState::Failed, JobState::Cancelled] {
            drop(jobs_ended.get_or_create(&[("state", state.to_string())]));
        }
        let gate_seconds = Histogram::new(exponential_buckets(0.001, 4.0, 12));
        Self { through, jobs_ended, gate_seconds, rounds: BTreeMap::new() }
    }

    async fn catch_up(&mut self, api: &Api) {
        let registry = api.runtime.registry();
        let now = registry.seq();
        // With no filter, every read up to `now` is sure to find something.
        if let Ok(mut subscription) = registry.subscribe(self.through, Filter::default()) {
            while self.through < now
                && let Ok(events) = subscription.next().await
            {
                events
                    .iter()
                    .filter(|event| event.job.is_some())
                    .for_each(|event| self.count(event));
                self.through = subscription.cursor();
                tokio::task::yield_now().await;
            }
        }
        if self.through < now {
            // The rest cannot be read, so the rounds that are known may never be seen to settle.
            self.through = now;
            self.rounds.clear();
        }
    }

    fn count(&mut self, event: &Event) {
        let now = Time(event.time);
        if !matches!(
            event.header().kind,
            "gate.arrived" | "gate.opened" | "gate.failed" | "job.ended"
        ) {
            return;
        }
        let Ok(JobEvent { change, job, attempt }) = serde_json::from_slice(event.json()) else {
            return;
        };
        match change {
            Change::Arrived { gate, round, .. } => {
                self.rounds.entry((job, attempt, gate, round)).or_insert(now);
            }
            Change::Opened { gate, round } | Change::GateFailed { gate, round, .. } => {
                if let Some(since) = self.rounds.remove(&(job, attempt, gate, round)) {
                    self.gate_seconds.observe(seconds_between(since, now));
                }
            }
            Change::Ended { state, .. } => {
                self.jobs_ended.get_or_create(&[("state", state.to_string())]).inc();
            }
            _ => {}
        }
    }

    fn register(&self, metrics: &mut Registry) {
        metrics.register("jobs_ended", "Jobs that have ended", self.jobs_ended.clone());
        let help = "Time from the first arrival at an MPI or user gate until it opened or failed";
        metrics.register_with_unit("gate_wait", help, Unit::Seconds, self.gate_seconds.clone());
    }
}

fn seconds_between(earlier: Time, later: Time) -> f64 {
    Duration::from(later.since(earlier)).as_secs_f64()
}

fn gauges(
    label: &'static str,
    values: impl IntoIterator<Item = (impl ToString, u64)>,
) -> Family<Label, Gauge<u64, AtomicU64>> {
    let family = Family::<Label, Gauge<u64, AtomicU64>>::default();
    for (name, value) in values {
        family.get_or_create(&[(label, name.to_string())]).inc_by(value);
    }
    family
}

fn register_state(state: &forte_statemachine::State, metrics: &mut Registry) {
    metrics.register("jobs", "Jobs that have not ended", gauges("state", live_jobs(state)));

    let states =
        [("up", NodeState::Up), ("drained", NodeState::Drained), ("lost", NodeState::Lost)];
    let count = |wanted| state.nodes().filter(|node| node.state() == wanted).count() as u64;
    let nodes = states.map(|(name, state)| (name, count(state)));
    metrics.register("nodes", "Nodes", gauges("state", nodes));

    let slots = state.nodes().filter(|node| !node.lost).flat_map(|node| {
        let used = node.usage.slots;
        [("used", used.into()), ("free", node.agent.spec.slots.saturating_sub(used).into())]
    });
    metrics.register("slots", "Slots on the nodes that are in touch", gauges("state", slots));

    let blocking = || state.jobs(None).filter_map(crate::jobs::blocking_gate);
    let help = "Jobs whose ranks wait at a gate";
    metrics.register("jobs_at_gates", help, ConstGauge::new(blocking().count() as u64));
    let now = SystemTime::now().into();
    let since = blocking().map(|(_, round)| round.since).min().unwrap_or(now);
    let longest = ConstGauge::new(seconds_between(since, now));
    metrics.register_with_unit("gate_longest_wait", "The oldest such wait", Unit::Seconds, longest);
}

pub(crate) fn routes() -> Routes {
    Routes::new().routes(routes!(get_metrics))
}

/// Get this server's metrics
#[utoipa::path(get, path = "/metrics", tag = "cluster", responses((status = 200,
    description = "OpenMetrics text", body = String, content_type = "application/openmetrics-text")))]
async fn get_metrics(State(api): State<Api>, _: Observer) -> Result<impl IntoResponse, ApiError> {
    let registry = api.runtime.registry();
    let mut metrics = Registry::with_prefix("forte");
    register_state(&api.runtime.view(Clone::clone), &mut metrics);
    metrics.register("seq", "The latest event here", ConstGauge::new(registry.seq().0));
    let subscribers = ConstGauge::new(registry.subscribers() as u64);
    metrics.register("subscribers", "Subscriptions that this server feeds", subscribers);

    let servers = api.servers().await;
    let up = servers.iter().map(|server| (server.id, server.up.into()));
    metrics.register("server_up", "1 if the server answers this one", gauges("server", up));
    let lags = servers.iter().filter_map(|server| Some((server.id, server.lag?)));
    let help = "Log entries that the server is behind the foremost";
    metrics.register("server_lag_entries", help, gauges("server", lags));
    if let Some(replica) = registry.replica() {
        replica.register_metrics(&mut metrics);
    }

    let mut tally = api.tally.lock().await;
    tally.catch_up(&api).await;
    tally.register(&mut metrics);
    let mut text = String::new();
    encode(&mut text, &metrics).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text))
}
