//! What a replica reports to Prometheus.

use prometheus_client::{
    metrics::{
        counter::Counter,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};

/// Clones share their values.
#[derive(Clone)]
pub struct Metrics {
    pub sync_seconds: Histogram,
    pub commit_seconds: Histogram,
    pub elections: Counter,
    pub snapshots: Counter,
    pub term: Gauge,
    pub leading: Gauge,
    pub in_touch: Gauge,
    pub disk_full: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let from_50_microseconds = || Histogram::new(exponential_buckets(50e-6, 2.0, 18));
        Self {
            sync_seconds: from_50_microseconds(),
            commit_seconds: from_50_microseconds(),
            elections: Counter::default(),
            snapshots: Counter::default(),
            term: Gauge::default(),
            leading: Gauge::default(),
            in_touch: Gauge::default(),
            disk_full: Gauge::default(),
        }
    }

    pub fn register(self, registry: &mut Registry) {
        let raft = registry.sub_registry_with_prefix("raft");
        let sync = "Time to write and sync a group of log entries";
        raft.register_with_unit("sync", sync, Unit::Seconds, self.sync_seconds);
        let commit = "Time from proposing a batch of writes to applying it here";
        raft.register_with_unit("commit", commit, Unit::Seconds, self.commit_seconds);
        raft.register("elections", "Leaders that this server has seen take office", self.elections);
        raft.register("snapshots", "Snapshots that this server has written", self.snapshots);
        raft.register("term", "The latest term that this server knows", self.term);
        raft.register("leading", "1 on the leader", self.leading);
        raft.register("in_touch", "1 while a majority is in reach", self.in_touch);
        raft.register("disk_full", "1 while the log's disk is full", self.disk_full);
    }
}
