//! The result of placing a job: one share for each node that it uses.

use std::{borrow::Borrow, collections::BTreeMap};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Mapper;
use crate::{CpuSet, NodeName, Rank, RankSet, spec::is_default};

/// Where each rank of a job runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Placement {
    /// The mapper that placed the first program.
    pub mapper: Mapper,
    /// How many ranks each program has. Their ranks follow one another from 0.
    pub app_sizes: Vec<u32>,
    /// One share for each node used, in the order of their first use.
    pub shares: Vec<NodeShare>,
    /// The node where mapping stopped, from which child jobs go on.
    pub bookmark: Option<NodeName>,
}

impl Placement {
    /// How many ranks the job has.
    pub fn size(&self) -> u32 {
        self.app_sizes.iter().fold(0, |total, &size| total.saturating_add(size))
    }

    /// The position of the program that `rank` runs.
    pub fn app_of(&self, rank: Rank) -> Option<usize> {
        let mut end = 0_u32;
        self.app_sizes.iter().position(|&size| {
            end = end.saturating_add(size);
            rank.0 < end
        })
    }
}

/// What one job has on one node. A rank's local rank is its position in `ranks`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct NodeShare {
    /// The node.
    pub node: NodeName,
    /// The ranks that run there.
    pub ranks: RankSet,
    /// Whether the node then had more ranks than slots, so that ranks should yield when idle.
    #[serde(default)]
    pub oversubscribed: bool,
    /// Whether a binding that cannot be applied is an error.
    #[serde(default)]
    pub binding_required: bool,
    /// Each rank's CPUs; empty when no rank is bound.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) bindings: PerRank,
    /// The CPUs that unbound ranks must keep to. They are not held against other jobs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) confined_to: Option<CpuSet>,
    /// Each rank's devices, by resource.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) devices: BTreeMap<String, PerRank>,
    /// The ranks' numbers among those of all jobs on the node, in order.
    #[serde(default)]
    pub(super) node_ranks: CpuSet,
}

impl NodeShare {
    /// Unbound ranks on a node that runs nothing else.
    pub fn new(node: impl Into<NodeName>, ranks: RankSet) -> Self {
        Self {
            node: node.into(),
            node_ranks: (0..ranks.len()).into(),
            ranks,
            oversubscribed: false,
            binding_required: false,
            bindings: PerRank::default(),
            confined_to: None,
            devices: BTreeMap::new(),
        }
    }

    /// The CPUs that a rank may run on, unless it is free to use any.
    pub fn cpus(&self, local_rank: u32) -> Option<CpuSet> {
        self.bindings.get(local_rank).or_else(|| self.confined_to.clone())
    }

    /// A rank's devices, numbered from 0 on the node, for each resource that it has.
    pub fn devices(&self, local_rank: u32) -> impl Iterator<Item = (&str, CpuSet)> {
        self.devices
            .iter()
            .filter_map(move |(name, devices)| Some((name.as_str(), devices.get(local_rank)?)))
    }

    /// A rank's number among the ranks of all jobs on the node.
    pub fn node_rank(&self, local_rank: u32) -> u32 {
        self.node_ranks.nth(local_rank).unwrap_or(local_rank)
    }

    /// The part of this share that belongs to `ranks`.
    pub fn only(&self, ranks: &RankSet) -> Self {
        let kept = || self.ranks.iter().map(|rank| ranks.contains(rank));
        let part = |all: &PerRank| PerRank::of(pick(all.iter(), kept()));
        Self {
            node: self.node.clone(),
            ranks: self.ranks.intersection(ranks),
            bindings: part(&self.bindings),
            confined_to: self.confined_to.clone(),
            devices: self.devices.iter().map(|(name, all)| (name.clone(), part(all))).collect(),
            node_ranks: pick(self.node_ranks.iter(), kept()).collect(),
            ..*self
        }
    }
}

fn pick<T>(
    items: impl Iterator<Item = T>,
    kept: impl Iterator<Item = bool>,
) -> impl Iterator<Item = T> {
    items.zip(kept).filter_map(|(item, kept)| kept.then_some(item))
}

/// A set for each local rank. Neighbours' sets mostly differ by a fixed step, so a node
/// with a rank on each core needs one run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
pub(super) struct PerRank(Vec<SetRun>);

/// The sets of `count` ranks in a row: `first`, then each `step` above the one before.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
struct SetRun {
    first: CpuSet,
    step: u32,
    count: u32,
}

impl SetRun {
    fn nth(&self, index: u32) -> CpuSet {
        let shift = |number: u32| number.saturating_add(self.step.saturating_mul(index));
        let mut set = CpuSet::new();
        self.first.ranges().for_each(|run| set.insert_range(shift(run.start)..shift(run.end)));
        set
    }

    /// The step with which `next` would continue this run.
    fn step_to(&self, next: &CpuSet) -> Option<u32> {
        let offset = next.first().unwrap_or(0).checked_sub(self.first.first().unwrap_or(0))?;
        let step = if self.count == 1 { offset } else { self.step };
        let shifted = self.first.ranges().map(|run| run.start + offset..run.end + offset);
        (step.checked_mul(self.count) == Some(offset) && shifted.eq(next.ranges())).then_some(step)
    }
}

impl PerRank {
    pub fn of(sets: impl Iterator<Item = impl Borrow<CpuSet>>) -> Self {
        let mut runs: Vec<SetRun> = Vec::new();
        for set in sets {
            match runs.last_mut().and_then(|run| Some((run.step_to(set.borrow())?, run))) {
                Some((step, run)) => (run.step, run.count) = (step, run.count + 1),
                None => runs.push(SetRun { first: set.borrow().clone(), step: 0, count: 1 }),
            }
        }
        if runs.iter().all(|run| run.first.is_empty()) {
            runs.clear();
        }
        Self(runs)
    }

    /// Hands out `free` in order, as many to each rank as `counts` says.
    pub fn deal(free: &CpuSet, counts: impl Iterator<Item = u32>) -> Self {
        let mut free = free.iter();
        Self::of(counts.map(|count| free.by_ref().take(count as usize).collect::<CpuSet>()))
    }

    fn get(&self, mut index: u32) -> Option<CpuSet> {
        for run in &self.0 {
            if index < run.count {
                return Some(run.nth(index)).filter(|set| !set.is_empty());
            }
            index -= run.count;
        }
        None
    }

    pub fn iter(&self) -> impl Iterator<Item = CpuSet> {
        self.0.iter().flat_map(|run| (0..run.count).map(|index| run.nth(index)))
    }

    pub fn union(&self) -> CpuSet {
        let mut all = CpuSet::new();
        self.iter().for_each(|set| all.extend_with(&set));
        all
    }
}
