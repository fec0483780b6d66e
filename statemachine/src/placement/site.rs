//! One node's part of a map in the making: its ranks, with their CPUs and devices.

use std::{collections::BTreeMap, rc::Rc};

use super::{
    Candidate, Level, MapBy, NodeShare, NodeSpec, PlacementError,
    binding::{Claim, Cpus, Listed},
    pool::{Pool, Room},
    rules::Rules,
    share::PerRank,
};
use crate::{CpuSet, Rank};

/// The job's part of one node.
pub(super) struct Site<'a> {
    node: usize,
    pub room: Room,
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

impl<'a> Site<'a> {
    pub fn new(node: usize, room: Room) -> Self {
        let (seats, cpus, listed, devices) = Default::default();
        Self { node, room, seats, cpus, listed, devices, binding_required: false, unbound: false }
    }

    pub fn begin_program(&mut self) {
        self.listed = None;
    }

    /// How many devices of `resource` are free, once the job has taken any.
    pub fn devices_left(&self, resource: &str) -> Option<u32> {
        self.devices.get(resource).map(|&(free, _)| free)
    }

    /// Fails, or gives up optional binding, if the node lacks the objects that `rules` name.
    pub fn check_hardware(&mut self, spec: &NodeSpec, rules: &Rules) -> Result<(), PlacementError> {
        let Some(binding) = rules.binding else { return Ok(()) };
        let lacks = |level: &Level| {
            let is_cache = (Level::L3Cache..=Level::L1Cache).contains(level);
            spec.topology.as_ref().is_none_or(|all| is_cache && all.objects(*level).is_empty())
        };
        if let Some(level) = [binding.level, rules.level()].into_iter().find(lacks) {
            if binding.required || (spec.topology.is_some() && !rules.policy.if_supported) {
                return Err(PlacementError::NoSuchObject { level, node: spec.name.clone() });
            }
            self.unbound = true;
        }
        Ok(())
    }

    /// Seats `rank` if it can have its CPUs, and says whether it did. The board has made sure of
    /// its slot and devices.
    pub fn seat(
        &mut self,
        rank: u32,
        spot: Spot,
        rules: &Rules<'a>,
        Candidate { spec, usage }: Candidate,
    ) -> Result<bool, PlacementError> {
        let Some(seat) = self.choose_cpus(rank, spot, rules, spec)? else { return Ok(false) };
        for (resource, &count) in rules.policy.resources.iter().filter(|(_, count)| **count > 0) {
            let (free, wanted) = (self.devices.entry(resource))
                .or_insert_with(|| (usage.free_devices(spec, resource).len(), BTreeMap::new()));
            *free -= count;
            wanted.insert(self.seats.len(), count);
        }
        self.seats.push(seat);
        Ok(true)
    }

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

    pub fn take_share(&mut self, pool: &Pool) -> NodeShare {
        let Candidate { spec, usage } = pool.nodes[self.node];
        let seats = std::mem::take(&mut self.seats);
        let mut by_rank: Vec<usize> = (0..seats.len()).collect();
        by_rank.sort_by_key(|&seat| seats[seat].rank);
        let none = CpuSet::new();
        let bound = self.binding_required || !(self.unbound || spec.cannot_bind);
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
