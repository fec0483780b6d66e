//! A map in the making. Mappers only choose the order in which nodes and objects are
//! offered a rank; every limit is enforced here, so that none of them can pass one.

use std::{collections::BTreeMap, rc::Rc};

use super::{
    Candidate, Host, Level, MapBy, NodeShare, NodeSpec, PlacementError,
    binding::{Claim, Cpus, Listed},
    layout::Layout,
    pool::{Pool, Room},
    rules::Rules,
    share::PerRank,
};
use crate::{CpuSet, Rank};

/// Clusters have few kinds of hardware; with more than this, layouts are built anew.
const REMEMBERED_LAYOUTS: usize = 16;

pub(super) struct Board<'a> {
    pub pool: &'a Pool<'a>,
    /// By node: its position in `sites`, plus one.
    positions: Vec<u32>,
    sites: Vec<Site<'a>>,
    /// The positions of the sites that have ranks, in the order of their first.
    used: Vec<usize>,
    layouts: Vec<(&'a NodeSpec, Rc<Layout>)>,
    /// By node: how many ranks the programs so far have listed slots for.
    listed: BTreeMap<usize, u32>,
    /// By node: how many ranks the job may have there once this program is mapped.
    ceilings: BTreeMap<usize, u32>,
    /// The number that the next rank gets.
    pub next_rank: u32,
    pub last_node: Option<usize>,
}

/// The job's part of one node.
pub(super) struct Site<'a> {
    node: usize,
    room: Room,
    pub seats: Vec<Seat>,
    pub cpus: Option<Cpus>,
    /// The current program's CPU list.
    listed: Option<Listed>,
    /// By resource: how many devices are free, and which rank wants how many.
    devices: BTreeMap<&'a str, (u32, BTreeMap<usize, u32>)>,
    binding_required: bool,
    /// Set once optional binding has run out of CPUs here.
    unbound: bool,
}

pub(super) struct Seat {
    pub rank: u32,
    /// A hardware thread of the object that the rank was mapped to.
    pub thread: u32,
    cpus: Option<Rc<CpuSet>>,
}

/// How far a node may be filled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Limit {
    Slots,
    /// To its hard limit if it may be oversubscribed, and otherwise to its slots.
    Oversubscribed,
}

/// Where on a node a rank goes.
#[derive(Clone, Copy)]
pub(super) enum Spot<'s> {
    /// The object at this position of the mapped level, if it has a free CPU.
    Free(usize),
    /// That object, overloaded if it must be and the job allows it.
    Any(usize),
    /// Exactly these threads.
    Threads(&'s [u32]),
}

impl<'a> Board<'a> {
    pub fn new(pool: &'a Pool<'a>) -> Self {
        Self {
            pool,
            positions: vec![0; pool.nodes.len()],
            sites: Vec::new(),
            used: Vec::new(),
            layouts: Vec::new(),
            listed: BTreeMap::new(),
            ceilings: BTreeMap::new(),
            next_rank: 0,
            last_node: None,
        }
    }

    /// Starts on a program. One with hosts of its own gets the slots that it lists and, as under
    /// Open MPI 5 unless mapped by slot, those that earlier programs listed but left empty.
    pub fn begin(&mut self, own_hosts: &[Host], rules: &Rules) {
        self.sites.iter_mut().for_each(|site| site.listed = None);
        self.ceilings.clear();
        for (node, own) in self.pool.add_up(own_hosts.iter()) {
            let ranks = self.ranks_on(node);
            let listed = self.listed.entry(node).or_default();
            let base = if rules.map_by == MapBy::Slot { ranks } else { ranks.max(*listed) };
            self.ceilings.insert(node, base.saturating_add(own.slots));
            *listed = listed.saturating_add(own.slots);
        }
    }

    fn site(&self, node: usize) -> Option<&Site<'a>> {
        self.sites.get((self.positions[node] as usize).checked_sub(1)?)
    }

    /// How many of the job's ranks `node` has.
    pub fn ranks_on(&self, node: usize) -> u32 {
        self.site(node).map_or(0, |site| site.seats.len() as u32)
    }

    /// How many more ranks the slots of `node` allow.
    pub fn room(&self, node: usize, limit: Limit) -> u32 {
        let room = self.site(node).map_or_else(|| self.pool.room(node), |site| site.room);
        let beyond = limit == Limit::Oversubscribed && self.pool.may_oversubscribe(node);
        let slots = room.slots.min(self.ceilings.get(&node).copied().unwrap_or(u32::MAX));
        (if beyond { room.max } else { slots }).saturating_sub(self.ranks_on(node))
    }

    /// How many more ranks can get `count` devices of `resource` on `node`.
    pub fn device_room(&self, node: usize, resource: &str, count: u32) -> u32 {
        let Candidate { spec, usage } = self.pool.nodes[node];
        let free = match self.site(node).and_then(|site| site.devices.get(resource)) {
            Some(&(free, _)) => free,
            None => usage.free_devices(spec, resource).len(),
        };
        free.checked_div(count).unwrap_or(u32::MAX)
    }

    /// How many more ranks of a program the slots and devices of `node` allow.
    pub fn capacity(&self, node: usize, limit: Limit, rules: &Rules) -> u32 {
        let wanted = rules.policy.resources.iter();
        let rooms = wanted.map(|(resource, &count)| self.device_room(node, resource, count));
        rooms.fold(self.room(node, limit), u32::min)
    }

    /// The usable hardware of `node`, if it is known.
    pub fn layout(&mut self, node: usize) -> Option<Rc<Layout>> {
        if let Some(cpus) = self.site(node).and_then(|site| site.cpus.as_ref()) {
            return Some(Rc::clone(&cpus.layout));
        }
        let spec = self.pool.nodes[node].spec;
        let topology = spec.topology.as_ref()?;
        let alike = |other: &NodeSpec| other.cpus == spec.cpus && other.topology == spec.topology;
        let layout = match self.layouts.iter().find(|(other, _)| alike(other)) {
            Some((_, layout)) => Rc::clone(layout),
            None => {
                let layout = Rc::new(Layout::new(topology, spec.cpus.as_ref()));
                self.layouts.truncate(REMEMBERED_LAYOUTS - 1);
                self.layouts.insert(0, (spec, Rc::clone(&layout)));
                layout
            }
        };
        Some(layout).filter(|layout| !layout.objects(Level::Board).is_empty())
    }

    /// How many objects of the mapped level `node` has. Unknown hardware is one object.
    pub fn objects(&mut self, node: usize, rules: &Rules) -> usize {
        let layout = rules.needs_layout().then(|| self.layout(node)).flatten();
        layout.map_or(1, |layout| layout.objects(rules.level()).len())
    }

    fn open(&mut self, node: usize, rules: &Rules) -> Result<usize, PlacementError> {
        if self.positions[node] == 0 {
            self.sites.push(Site {
                node,
                room: self.pool.room(node),
                seats: Vec::new(),
                cpus: None,
                listed: None,
                devices: BTreeMap::new(),
                binding_required: false,
                unbound: false,
            });
            self.positions[node] = self.sites.len() as u32;
        }
        let position = self.positions[node] as usize - 1;
        let Candidate { spec, usage } = self.pool.nodes[node];
        if rules.needs_layout() && self.sites[position].cpus.is_none() {
            self.sites[position].cpus = self.layout(node).map(|all| Cpus::new(all, &usage.cpus));
        }
        if let Some(binding) = rules.binding {
            let lacks = |level: &Level| {
                let is_cache = (Level::L3Cache..=Level::L1Cache).contains(level);
                spec.topology.as_ref().is_none_or(|all| is_cache && all.objects(*level).is_empty())
            };
            match [binding.level, rules.level()].into_iter().find(lacks) {
                Some(level)
                    if binding.required
                        || (spec.topology.is_some() && !rules.policy.if_supported) =>
                {
                    return Err(PlacementError::NoSuchObject { level, node: spec.name.clone() });
                }
                Some(_) => self.sites[position].unbound = true,
                None => {}
            }
        }
        Ok(position)
    }

    /// Puts the next rank on `node` if it fits there, and says whether it did.
    pub fn seat(
        &mut self,
        node: usize,
        spot: Spot,
        limit: Limit,
        rules: &Rules<'a>,
    ) -> Result<bool, PlacementError> {
        if self.capacity(node, limit, rules) == 0 {
            return Ok(false);
        }
        let position = self.open(node, rules)?;
        let Candidate { spec, usage } = self.pool.nodes[node];
        let site = &mut self.sites[position];
        let Some(seat) = site.choose_cpus(self.next_rank, spot, rules, spec)? else {
            return Ok(false);
        };
        for (resource, &count) in rules.policy.resources.iter().filter(|(_, count)| **count > 0) {
            let (free, wanted) = (site.devices.entry(resource))
                .or_insert_with(|| (usage.free_devices(spec, resource).len(), BTreeMap::new()));
            *free -= count;
            wanted.insert(site.seats.len(), count);
        }
        if site.seats.is_empty() {
            self.used.push(position);
        }
        site.seats.push(seat);
        self.next_rank += 1;
        self.last_node = Some(node);
        Ok(true)
    }

    /// Visits the sites that have ranks, in the order of their first.
    pub fn for_each_site(&mut self, mut visit: impl FnMut(&mut Site)) {
        self.used.iter().for_each(|&position| visit(&mut self.sites[position]));
    }

    pub fn into_shares(mut self) -> Vec<NodeShare> {
        let mut shares = Vec::with_capacity(self.used.len());
        let pool = self.pool;
        self.for_each_site(|site| shares.push(site.take_share(pool)));
        shares
    }
}

impl Site<'_> {
    fn choose_cpus(
        &mut self,
        rank: u32,
        spot: Spot,
        rules: &Rules,
        spec: &NodeSpec,
    ) -> Result<Option<Seat>, PlacementError> {
        let unbound = |thread| Some(Seat { rank, thread, cpus: None });
        let Some(cpus) = &mut self.cpus else {
            return Ok(unbound(0).filter(|_| rules.binding.is_none_or(|binding| !binding.required)));
        };
        let layout = Rc::clone(&cpus.layout);
        let overload = rules.overload && !matches!(spot, Spot::Free(_));
        let mut claim_or_overload =
            |threads: &[u32], claim: &dyn Fn(&mut Cpus) -> Option<Claim>| {
                claim(cpus)
                    .or_else(|| overload.then(|| cpus.reopen(threads)).and_then(|()| claim(cpus)))
            };
        // Cycling over objects ends when they are full; other mappings go by slots alone.
        let cycling =
            matches!(rules.map_by, MapBy::Object(_)) && rules.policy.per_resource.is_none();
        let (claim, required) = match spot {
            Spot::Threads(threads) => {
                let claim = claim_or_overload(threads, &|cpus| cpus.claim_exactly(threads));
                (claim, !rules.policy.if_supported)
            }
            Spot::Free(object) | Spot::Any(object) => {
                let object = &layout.objects(rules.level())[object];
                let Some(binding) = rules.binding else { return Ok(unbound(object.threads[0])) };
                let claim = match &rules.policy.cpu_list {
                    Some(list) => {
                        if self.listed.is_none() {
                            self.listed = Listed::new(list, &layout, rules.unit);
                        }
                        let listed =
                            self.listed.as_ref().ok_or_else(|| PlacementError::NoSuchCpu {
                                list: list.to_string(),
                                node: spec.name.clone(),
                            })?;
                        claim_or_overload(&listed.threads, &|cpus| cpus.claim_listed(listed, rules))
                    }
                    None => {
                        let scope = if cycling { &layout.objects(Level::Board)[0] } else { object };
                        claim_or_overload(&scope.threads, &|cpus| {
                            cpus.claim(object, binding.level, rules)
                        })
                    }
                };
                (claim, binding.required)
            }
        };

        Ok(match claim {
            Some(Claim { thread, cpus }) => {
                self.binding_required |= required;
                Some(Seat { rank, thread, cpus: Some(cpus) })
            }
            None if required || cycling => None,
            None => {
                self.unbound = true;
                unbound(0)
            }
        })
    }

    fn take_share(&mut self, pool: &Pool) -> NodeShare {
        let Candidate { spec, usage } = pool.nodes[self.node];
        let seats = std::mem::take(&mut self.seats);
        let mut by_rank: Vec<usize> = (0..seats.len()).collect();
        by_rank.sort_by_key(|&seat| seats[seat].rank);
        let none = CpuSet::new();
        let bound = self.binding_required || !self.unbound;
        let bindings = by_rank.iter().filter(|_| bound);
        let devices = self.devices.iter().map(|(&resource, (_, wanted))| {
            let counts = by_rank.iter().map(|seat| wanted.get(seat).copied().unwrap_or(0));
            (resource.to_owned(), PerRank::deal(&usage.free_devices(spec, resource), counts))
        });
        let count = seats.len() as u32;
        NodeShare {
            node: spec.name.clone(),
            ranks: by_rank.iter().map(|&seat| Rank(seats[seat].rank)).collect(),
            oversubscribed: usage.slots.saturating_add(count) > pool.slots(self.node),
            binding_required: self.binding_required,
            bindings: PerRank::of(
                bindings.map(|&seat| seats[seat].cpus.as_deref().unwrap_or(&none)),
            ),
            confined_to: spec.confinement(),
            devices: devices.collect(),
            node_ranks: usage.free_node_ranks(count),
        }
    }
}
