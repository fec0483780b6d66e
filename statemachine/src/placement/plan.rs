//! What a job asks of placement. An option left out gets its default when the job is placed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{BindTo, MapBy, NodeSpec, RankBy, SlotList};
use crate::{CpuSet, NodeName, Rank, spec::is_default};

/// A job's hosts, and its mapping, ranking and binding options.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    /// The hosts to use, in order; every node if empty. The slots of repeats add up.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Vec<Host>,
    /// Nodes to leave out.
    #[serde(skip_serializing_if = "is_default")]
    pub exclude: Vec<NodeName>,
    /// How to place the programs that have no policy of their own.
    #[serde(skip_serializing_if = "is_default")]
    pub policy: Policy,
    /// Whether a node may get more ranks than it has slots. If absent, only an elastic one may.
    #[serde(skip_serializing_if = "is_default")]
    pub oversubscribe: Option<bool>,
    /// Whether to bind as Open MPI does when no option asks for binding.
    #[serde(skip_serializing_if = "is_default")]
    pub bind_by_default: bool,
    /// Whether a hardware thread, rather than a core, counts as one CPU.
    #[serde(skip_serializing_if = "is_default")]
    pub hwthreads: bool,
    /// The sequential mapper's host for each rank; one rank for each entry of `hosts` if empty.
    #[serde(skip_serializing_if = "is_default")]
    pub sequence: Vec<NodeName>,
    /// The rankfile mapper's host and CPUs for each rank.
    #[serde(skip_serializing_if = "is_default")]
    pub rankfile: Vec<RankEntry>,
    /// Groups of nodes that fail together, over which the resilient mapper spreads ranks.
    #[serde(skip_serializing_if = "is_default")]
    pub fault_groups: Vec<Vec<NodeName>>,
}

/// A program's own hosts and options.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AppPlan {
    /// The hosts to use in place of the job's.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Vec<Host>,
    /// The policy to use in place of the job's.
    #[serde(skip_serializing_if = "is_default")]
    pub policy: Option<Box<Policy>>,
}

impl Plan {
    /// The policy that holds for `app`.
    pub fn policy_of<'a>(&'a self, app: &'a AppPlan) -> &'a Policy {
        app.policy.as_deref().unwrap_or(&self.policy)
    }

    /// The hosts listed for `app`.
    pub fn hosts_of<'a>(&'a self, app: &'a AppPlan) -> &'a [Host] {
        if app.hosts.is_empty() { &self.hosts } else { &app.hosts }
    }

    /// Whether placing `app` looks at the nodes' topology.
    pub fn needs_topology(&self, app: &AppPlan) -> bool {
        let policy = self.policy_of(app);
        matches!(policy.map_by, Some(MapBy::Object(_)))
            || policy.cpus_per_rank.is_some()
            || policy.cpu_list.is_some()
            || !self.rankfile.is_empty()
            || policy.bind_to.map_or(self.bind_by_default, |to| to != BindTo::None)
    }
}

/// How a program's ranks are mapped, numbered and bound.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// The mapper to use; if absent, the first by priority that the other options call for.
    #[serde(skip_serializing_if = "is_default")]
    pub mapper: Option<Mapper>,
    /// What ranks are dealt to.
    #[serde(skip_serializing_if = "is_default")]
    pub map_by: Option<MapBy>,
    /// How many ranks each of those gets: the N of `ppr:N:package` or of `-ppn N`.
    #[serde(skip_serializing_if = "is_default")]
    pub per_resource: Option<u32>,
    /// Whether to cycle over the objects of all hosts, rather than fill one host first.
    #[serde(skip_serializing_if = "is_default")]
    pub span: bool,
    /// The order in which mapped ranks are numbered.
    #[serde(skip_serializing_if = "is_default")]
    pub rank_by: Option<RankBy>,
    /// What each rank is bound to.
    #[serde(skip_serializing_if = "is_default")]
    pub bind_to: Option<BindTo>,
    /// Whether more ranks may be bound to an object than it has CPUs.
    #[serde(skip_serializing_if = "is_default")]
    pub overload: bool,
    /// Whether ranks run unbound where they cannot be bound.
    #[serde(skip_serializing_if = "is_default")]
    pub if_supported: bool,
    /// How many CPUs each rank is bound to.
    #[serde(skip_serializing_if = "is_default")]
    pub cpus_per_rank: Option<u32>,
    /// The step between those CPUs.
    #[serde(skip_serializing_if = "is_default")]
    pub stride: Option<u32>,
    /// The cores that ranks are bound to.
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_list: Option<SlotList>,
    /// Whether each rank gets one entry of `cpu_list`, rather than all of them.
    #[serde(skip_serializing_if = "is_default")]
    pub ordered: bool,
    /// How many devices of each countable resource, such as `gpu`, each rank gets.
    #[serde(skip_serializing_if = "is_default")]
    pub resources: BTreeMap<String, u32>,
}

/// The ways to choose nodes for ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mapper {
    /// Deals ranks by slot, node or hardware object.
    #[default]
    RoundRobin,
    /// Gives each node or hardware object a fixed number of ranks.
    PerResource,
    /// Gives each node an equal block of ranks.
    Balanced,
    /// Gives successive ranks to successive host entries.
    Sequential,
    /// Follows a rankfile.
    Rankfile,
    /// Spreads ranks over fault groups.
    Resilient,
}

/// One entry of a host list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Host {
    /// A node's name or alias.
    pub name: NodeName,
    /// How many of its slots the job may use; all of them if absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub slots: Option<u32>,
    /// How many ranks the job may put there even when oversubscribing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_slots: Option<u32>,
}

impl Host {
    /// An entry for `slots` of a node's slots.
    pub fn new(name: impl Into<NodeName>, slots: Option<u32>) -> Self {
        Self { name: name.into(), slots, max_slots: None }
    }
}

/// What a hostfile or an allocation says of a node, before the node has described itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeclaredNode {
    /// Its name and slots.
    pub host: Host,
    /// Whether it takes ranks beyond its slots.
    pub elastic: bool,
    /// Other names for it.
    pub aliases: Vec<NodeName>,
    /// The account to log in as.
    pub user: Option<String>,
    /// The port of its ssh server.
    pub port: Option<u16>,
    /// The CPUs that ranks may use, by the kernel's numbers.
    pub cpus: Option<CpuSet>,
    /// Its countable resources.
    pub resources: BTreeMap<String, u32>,
}

impl From<Host> for DeclaredNode {
    fn from(host: Host) -> Self {
        Self {
            host,
            elastic: false,
            aliases: Vec::new(),
            user: None,
            port: None,
            cpus: None,
            resources: BTreeMap::new(),
        }
    }
}

impl DeclaredNode {
    /// The node that `found` describes, with everything declared here taking precedence.
    pub fn describe(&self, mut found: NodeSpec) -> NodeSpec {
        if let Some(declared) = &self.cpus {
            let cpus =
                found.cpus.map_or_else(|| declared.clone(), |own| own.intersection(declared));
            let (slots, threads) = match found.topology.clone() {
                Some(topology) => {
                    let name = found.name.clone();
                    (NodeSpec::with_hardware(name, topology, Some(cpus.clone())).slots, cpus.len())
                }
                None => (cpus.len(), cpus.len()),
            };
            found.slots = found.slots.min(slots);
            found.thread_slots = found.thread_slots.map(|own| own.min(threads));
            found.cpus = Some(cpus);
        }
        if let Some(slots) = self.host.slots {
            (found.slots, found.thread_slots) = (slots, None);
        }
        found.resources.extend(self.resources.clone());
        NodeSpec {
            name: self.host.name.clone(),
            max_slots: self.host.max_slots,
            elastic: self.elastic,
            aliases: self.aliases.clone(),
            user: self.user.clone(),
            ..found
        }
    }
}

/// One line of a rankfile.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RankEntry {
    /// The rank.
    pub rank: Rank,
    /// A node's name, or `+nK` for the program's host at position K.
    pub host: NodeName,
    /// The cores to bind it to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub slots: Option<SlotList>,
}

impl RankEntry {
    /// The position that a host of the form `+nK` stands for.
    pub fn relative_host(&self) -> Option<usize> {
        self.host.as_str().strip_prefix("+n")?.parse().ok()
    }
}
