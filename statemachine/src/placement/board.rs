//! A map in the making. Mappers only choose the order in which nodes and objects are
//! offered a rank; every limit is enforced here, so that none of them can pass one.

use std::{collections::BTreeMap, rc::Rc};

use super::{
    Candidate, Host, Level, MapBy, NodeShare, NodeSpec, PlacementError,
    binding::Cpus,
    layout::Layout,
    pool::Pool,
    rules::Rules,
    site::{Site, Spot},
};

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

/// How far a node may be filled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Limit {
    Slots,
    /// To its hard limit if it may be oversubscribed, and otherwise to its slots.
    Oversubscribed,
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
        self.sites.iter_mut().for_each(Site::begin_program);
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
        let left = self.site(node).and_then(|site| site.devices_left(resource));
        let free = left.unwrap_or_else(|| usage.free_devices(spec, resource).len());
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
            self.sites.push(Site::new(node, self.pool.room(node)));
            self.positions[node] = self.sites.len() as u32;
        }
        let position = self.positions[node] as usize - 1;
        let Candidate { spec, usage } = self.pool.nodes[node];
        if rules.needs_layout() && self.sites[position].cpus.is_none() {
            self.sites[position].cpus = self.layout(node).map(|all| Cpus::new(all, &usage.cpus));
        }
        self.sites[position].check_hardware(spec, rules)?;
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
        let site = &mut self.sites[position];
        if !site.seat(self.next_rank, spot, rules, self.pool.nodes[node])? {
            return Ok(false);
        }
        if site.seats.len() == 1 {
            self.used.push(position);
        }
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
