//! The nodes that a job may use, and how many ranks each may get.
//!
//! A node is its position among the candidates. Nothing here builds state for a node
//! that the job does not name.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use super::{AppPlan, Candidate, Host, PlacementError, Plan};
use crate::NodeName;

pub(super) struct Pool<'a> {
    pub plan: &'a Plan,
    pub nodes: &'a [Candidate<'a>],
    /// The node, if any, behind each name in the plan.
    named: BTreeMap<Cow<'a, str>, Option<usize>>,
    excluded: Vec<usize>,
    quotas: BTreeMap<usize, Room>,
}

/// A number of ranks within a node's slots, and within its hard limit.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub slots: u32,
    pub max: u32,
}

fn folded(name: &NodeName) -> Cow<'_, str> {
    match name.as_str() {
        name if name.bytes().any(|byte| byte.is_ascii_uppercase()) => {
            name.to_ascii_lowercase().into()
        }
        name => name.into(),
    }
}

impl<'a> Pool<'a> {
    pub fn new(plan: &'a Plan, apps: &[&'a AppPlan], nodes: &'a [Candidate<'a>]) -> Self {
        let hosts = plan.hosts.iter().chain(apps.iter().flat_map(|app| &app.hosts));
        let mut named: BTreeMap<_, _> = (hosts.map(|host| &host.name))
            .chain(plan.exclude.iter().chain(&plan.sequence))
            .chain(plan.rankfile.iter().map(|entry| &entry.host))
            .chain(plan.fault_groups.iter().flatten())
            .map(|name| (folded(name), None))
            .collect();
        if !named.is_empty() {
            // A node's own name beats another's alias.
            let specs = || nodes.iter().map(|node| node.spec).enumerate();
            let aliases =
                specs().flat_map(|(at, spec)| spec.aliases.iter().map(move |to| (at, to)));
            for (node, name) in specs().map(|(at, spec)| (at, &spec.name)).chain(aliases) {
                if let Some(found) = named.get_mut(&*folded(name)) {
                    found.get_or_insert(node);
                }
            }
        }
        let mut pool = Self { plan, nodes, named, excluded: Vec::new(), quotas: BTreeMap::new() };
        pool.excluded = plan.exclude.iter().filter_map(|name| pool.find(name)).collect();
        pool.excluded.sort_unstable();
        pool.quotas = pool.add_up(apps.iter().flat_map(|app| &app.hosts));
        pool.quotas.extend(pool.add_up(plan.hosts.iter()));
        if plan.hosts.is_empty() && apps.iter().any(|app| app.hosts.is_empty()) {
            // A program that names no hosts may use what the others leave of theirs.
            pool.quotas.values_mut().for_each(|quota| quota.slots = u32::MAX);
        }
        pool
    }

    /// The slots and the limit that `hosts` give each of their nodes.
    pub fn add_up<'h>(&self, hosts: impl Iterator<Item = &'h Host>) -> BTreeMap<usize, Room> {
        let mut quotas = BTreeMap::new();
        for (node, host) in hosts.filter_map(|host| Some((self.find(&host.name)?, host))) {
            let quota = quotas.entry(node).or_insert(Room { slots: 0, max: u32::MAX });
            quota.slots = quota.slots.saturating_add(host.slots.unwrap_or(u32::MAX));
            quota.max = quota.max.min(host.max_slots.unwrap_or(u32::MAX));
        }
        quotas
    }

    /// The node behind a name in the plan.
    pub fn find(&self, name: &NodeName) -> Option<usize> {
        *self.named.get(&*folded(name))?
    }

    pub fn require(&self, name: &NodeName) -> Result<usize, PlacementError> {
        self.find(name).ok_or_else(|| PlacementError::UnknownHost(name.clone()))
    }

    pub fn name(&self, node: usize) -> &'a NodeName {
        &self.nodes[node].spec.name
    }

    pub fn is_excluded(&self, node: usize) -> bool {
        self.excluded.binary_search(&node).is_ok()
    }

    /// The nodes of `hosts`, once each and in order; every node if `hosts` is empty.
    pub fn listed(&self, hosts: &[Host]) -> Vec<usize> {
        let mut seen = BTreeSet::new();
        let mut nodes: Vec<usize> = match hosts {
            [] => (0..self.nodes.len()).collect(),
            _ => (hosts.iter().filter_map(|host| self.find(&host.name)))
                .filter(|&node| seen.insert(node))
                .collect(),
        };
        nodes.retain(|&node| !self.is_excluded(node));
        nodes
    }

    /// The same, from `bookmark` on. Every host must be a node, and one must be left.
    pub fn in_order(
        &self,
        hosts: &[Host],
        bookmark: Option<&NodeName>,
    ) -> Result<Vec<usize>, PlacementError> {
        hosts.iter().try_for_each(|host| self.require(&host.name).map(drop))?;
        let mut nodes = self.listed(hosts);
        let start = bookmark.and_then(|name| nodes.iter().position(|&at| self.name(at) == name));
        nodes.rotate_left(start.unwrap_or(0));
        if nodes.is_empty() { Err(PlacementError::NoHosts) } else { Ok(nodes) }
    }

    /// The slots of `node`, for all jobs together.
    pub fn slots(&self, node: usize) -> u32 {
        let spec = self.nodes[node].spec;
        spec.thread_slots.filter(|_| self.plan.hwthreads).unwrap_or(spec.slots)
    }

    /// How many ranks the job may put on `node` if other jobs have `busy` there.
    fn room_beside(&self, node: usize, busy: u32) -> Room {
        let Candidate { spec, usage } = self.nodes[node];
        let quota = self.quotas.get(&node).unwrap_or(&Room { slots: u32::MAX, max: u32::MAX });
        let usable = usage.is_available() && spec.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty());
        let max = if usable { spec.max_slots.unwrap_or(u32::MAX) } else { 0 };
        let max = max.saturating_sub(busy).min(quota.max);
        Room { slots: self.slots(node).saturating_sub(busy).min(quota.slots).min(max), max }
    }

    /// How many ranks the job may put on `node` now.
    pub fn room(&self, node: usize) -> Room {
        self.room_beside(node, self.nodes[node].usage.slots)
    }

    pub fn may_oversubscribe(&self, node: usize) -> bool {
        self.plan.oversubscribe.unwrap_or(self.nodes[node].spec.elastic)
    }

    /// The slots that `hosts` asks for on each of its nodes, were they idle.
    pub fn listed_slots(&self, hosts: &[Host], nodes: &[usize]) -> impl Iterator<Item = u32> {
        let asked = self.add_up(hosts.iter());
        nodes.iter().map(move |&node| {
            let asked = asked.get(&node).map_or(u32::MAX, |quota| quota.slots);
            self.room_beside(node, 0).slots.min(asked)
        })
    }
}
