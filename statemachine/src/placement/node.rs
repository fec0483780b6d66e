//! What a node offers, and how much of it running jobs hold.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{NodeShare, Topology};
use crate::{CpuSet, NodeName};

/// The resource that `--gpus-per-rank` hands out.
pub const GPU: &str = "gpu";

/// A node as placement sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct NodeSpec {
    /// Its name.
    pub name: NodeName,
    /// How many ranks it takes, over all jobs, before it is oversubscribed.
    pub slots: u32,
    /// Its slots for a job that counts hardware threads as CPUs, if that differs.
    #[serde(default)]
    pub thread_slots: Option<u32>,
    /// How many ranks it takes even when oversubscribed.
    #[serde(default)]
    pub max_slots: Option<u32>,
    /// Whether it takes ranks beyond its slots unless a job forbids that.
    #[serde(default)]
    pub elastic: bool,
    /// Other names for it.
    #[serde(default)]
    pub aliases: Vec<NodeName>,
    /// The account to log in as.
    #[serde(default)]
    pub user: Option<String>,
    /// The CPUs that ranks may use; all of them if absent.
    #[serde(default)]
    pub cpus: Option<CpuSet>,
    /// Its hardware. Without it, no rank is bound here.
    #[serde(default)]
    #[schema(value_type = Option<Topology>)]
    pub topology: Option<Arc<Topology>>,
    /// Whether its kernel refuses to bind processes to CPUs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cannot_bind: bool,
    /// How many it has of each countable resource, such as `gpu`.
    #[serde(default)]
    pub resources: BTreeMap<String, u32>,
}

impl NodeSpec {
    /// A node of unknown hardware.
    pub fn new(name: impl Into<NodeName>, slots: u32) -> Self {
        Self {
            name: name.into(),
            slots,
            thread_slots: None,
            max_slots: None,
            elastic: false,
            aliases: Vec::new(),
            user: None,
            cpus: None,
            topology: None,
            cannot_bind: false,
            resources: BTreeMap::new(),
        }
    }

    /// A node with a slot for each core of `topology` that has a CPU in `cpus`.
    pub fn with_hardware(name: NodeName, topology: Arc<Topology>, cpus: Option<CpuSet>) -> Self {
        let all = topology.cpus();
        let usable = cpus.as_ref().map_or_else(|| all.clone(), |cpus| cpus.intersection(&all));
        let cores = topology.cores.iter().filter(|core| !core.is_disjoint(&usable)).count();
        let thread_slots = Some(usable.len());
        Self { thread_slots, cpus, topology: Some(topology), ..Self::new(name, cores as u32) }
    }

    /// Its CPU set, if that leaves out some of the hardware that ranks would otherwise get.
    pub(super) fn confinement(&self) -> Option<CpuSet> {
        let all = |topology: &Arc<Topology>| {
            topology.cores.iter().map(|core| u64::from(core.len())).sum()
        };
        let all: u64 = self.topology.as_ref().map_or(u64::MAX, all);
        self.cpus.as_ref().filter(|cpus| u64::from(cpus.len()) < all).cloned()
    }
}

/// What running jobs hold on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Usage {
    /// How many ranks it runs.
    pub slots: u32,
    /// The CPUs that at least one rank is bound to.
    pub cpus: CpuSet,
    /// Those that at least two, three, ... ranks are bound to.
    overloaded: Vec<CpuSet>,
    /// The devices in use, by resource.
    pub devices: BTreeMap<String, CpuSet>,
    /// The node ranks in use.
    pub node_ranks: CpuSet,
    unavailable: bool,
}

impl Usage {
    /// Stands in for the usage of a node that takes no ranks now, so that jobs may still name it.
    pub fn unavailable() -> Self {
        Self { unavailable: true, ..Self::default() }
    }

    pub(super) fn is_available(&self) -> bool {
        !self.unavailable
    }

    /// Counts `share` as held.
    pub fn take(&mut self, share: &NodeShare) {
        self.slots = self.slots.saturating_add(share.ranks.len());
        self.node_ranks.extend_with(&share.node_ranks);
        for (resource, devices) in &share.devices {
            self.devices.entry(resource.clone()).or_default().extend_with(&devices.union());
        }
        // Counted rank by rank, since a share may be released in parts.
        for mut cpus in share.bindings.iter() {
            for layer in std::iter::once(&mut self.cpus).chain(&mut self.overloaded) {
                let again = cpus.intersection(layer);
                layer.extend_with(&cpus);
                cpus = again;
            }
            if !cpus.is_empty() {
                self.overloaded.push(cpus);
            }
        }
    }

    /// Frees `share`, which was taken whole or as part of a larger one.
    pub fn release(&mut self, share: &NodeShare) {
        self.slots = self.slots.saturating_sub(share.ranks.len());
        self.node_ranks.subtract(&share.node_ranks);
        for (resource, devices) in &share.devices {
            if let Some(held) = self.devices.get_mut(resource) {
                held.subtract(&devices.union());
            }
        }
        self.devices.retain(|_, held| !held.is_empty());
        for mut cpus in share.bindings.iter() {
            for layer in self.overloaded.iter_mut().rev().chain([&mut self.cpus]) {
                let rest = cpus.difference(layer);
                layer.subtract(&cpus);
                cpus = rest;
            }
        }
        self.overloaded.retain(|layer| !layer.is_empty());
    }

    /// The devices of `resource` on `node` that no job holds.
    pub(super) fn free_devices(&self, node: &NodeSpec, resource: &str) -> CpuSet {
        let all = CpuSet::from(0..node.resources.get(resource).copied().unwrap_or(0));
        self.devices.get(resource).map_or_else(|| all.clone(), |held| all.difference(held))
    }

    /// The `count` lowest node ranks that no job holds.
    pub(super) fn free_node_ranks(&self, count: u32) -> CpuSet {
        let enough = CpuSet::from(0..self.node_ranks.len().saturating_add(count));
        enough.difference(&self.node_ranks).iter().take(count as usize).collect()
    }
}
