//! A whole job, as MPI needs to see it.

use std::{collections::BTreeMap, sync::Arc};

use forte_statemachine::{Job, Node, Rank, RankSet, RunId, State, placement::Host};
use serde::{Deserialize, Serialize};

/// What every node knows of the whole job. Its size follows the irregularity of the placement,
/// not the number of ranks or nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct World {
    pub(super) run: RunId,
    /// Tells the job from one with the same id in another cluster on the same machine.
    pub(super) salt: u32,
    pub(super) app_sizes: Vec<u32>,
    pub(super) layout: Layout,
    pub(super) universe: u32,
    /// Whether every node has the same address, as in a loopback cluster or standalone.
    pub(super) one_address: bool,
    /// Whether start-up remedies are wanted.
    pub(super) tune: bool,
    /// Whether any of the job's nodes may have fabric hardware.
    pub(super) fabric: bool,
    /// The PMI-1 keys that the job's parent left for it, if a rank spawned it.
    pub(super) inherited: BTreeMap<String, String>,
}

impl World {
    /// The current attempt of a job that has been placed.
    pub fn of(job: &Job, state: &State) -> Self {
        let placement = job.run.placement.clone().unwrap_or_default();
        let slots = |node: &Node| if node.lost { 0 } else { node.agent.spec.slots };
        let listed = |host: &Host| host.slots.or(state.node(host.name.as_str()).map(slots));
        let universe = match job.spec.plan.hosts.as_slice() {
            [] => state.nodes().map(slots).fold(0, u32::saturating_add),
            hosts => hosts.iter().filter_map(listed).fold(0, u32::saturating_add),
        };
        let mut own_nodes = placement.shares.iter().map(|share| state.node(share.node.as_str()));
        let mut addresses = state.nodes().map(|node| node.agent.address);
        let first = addresses.next();
        Self {
            run: job.run_id(),
            salt: job.uuid.as_fields().0,
            app_sizes: placement.app_sizes.clone(),
            layout: Layout::new(placement.shares.iter().map(|share| &share.ranks)),
            universe: universe.max(placement.size()),
            tune: !job.spec.no_mpi_tuning,
            one_address: addresses.all(|address| Some(address) == first),
            fabric: own_nodes.any(|node| node.is_none_or(|node| node.agent.fabric)),
            inherited: job.spec.mpi_keys.clone(),
        }
    }

    pub(super) fn size(&self) -> u32 {
        self.app_sizes.iter().sum()
    }

    pub(super) fn ranks(&self) -> RankSet {
        (0..self.size()).into()
    }

    /// The index of the program that `rank` runs.
    pub(super) fn app_of(&self, rank: Rank) -> u32 {
        let mut end = 0;
        let earlier = self.app_sizes.iter().take_while(|&size| {
            end += size;
            end <= rank.0
        });
        earlier.count() as u32
    }

    /// The run's name in both protocols.
    ///
    /// Open MPI names shared-memory files by 16 bits of a hash of what precedes the `@` and 15 of
    /// what follows, so the salt goes into both.
    pub(super) fn namespace(&self) -> String {
        let (salt, RunId { job, attempt }) = (self.salt, self.run);
        format!("forte-{job}-{attempt}-{salt:08x}@{}", salt % 0x7fff + 1)
    }
}

/// The run that a namespace would name if it were of this cluster.
pub(super) fn run_named(namespace: &[u8]) -> Option<RunId> {
    let mut numbers = str::from_utf8(namespace).ok()?.strip_prefix("forte-")?.split('-');
    Some(RunId { job: numbers.next()?.parse().ok()?, attempt: numbers.next()?.parse().ok()? })
}

/// A job as one node sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct View {
    pub world: Arc<World>,
    /// The job's ranks on that node.
    pub local: RankSet,
}

/// Which node each rank is on. Nodes are numbered in the order of their first ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Layout {
    pub nodes: u32,
    /// Repeats until it has covered every rank.
    blocks: Vec<Block>,
}

/// Consecutive ranks, dealt `each` at a time to consecutive nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Block {
    first: u32,
    nodes: u32,
    each: u32,
}

impl Block {
    fn ranks(self) -> u32 {
        self.nodes * self.each
    }
}

impl Layout {
    /// Takes each node's ranks, which together must be `0..size`.
    pub fn new<'a>(nodes: impl Iterator<Item = &'a RankSet>) -> Self {
        let mut nodes: Vec<_> = nodes.filter(|ranks| !ranks.is_empty()).collect();
        nodes.sort_by_key(|ranks| ranks.first());
        let mut runs = Vec::new();
        for (node, ranks) in (0..).zip(&nodes) {
            runs.extend(ranks.ranges().map(|run| (run.start, node, run.end - run.start)));
        }
        runs.sort_unstable();

        let mut blocks = Vec::<Block>::new();
        for (_, node, each) in runs {
            match blocks.last_mut() {
                Some(last) if last.each == each && last.first + last.nodes == node => {
                    last.nodes += 1;
                }
                _ => blocks.push(Block { first: node, nodes: 1, each }),
            }
        }
        if let [round, between @ .., last] = blocks.as_slice()
            && between.iter().all(|block| block == round)
            && (last.first, last.each) == (round.first, round.each)
            && last.nodes <= round.nodes
        {
            blocks.truncate(1);
        }
        Self { nodes: nodes.len() as u32, blocks }
    }

    pub fn node_of(&self, rank: Rank) -> u32 {
        let period = self.blocks.iter().map(|block| block.ranks()).sum();
        let mut offset = rank.0.checked_rem(period).unwrap_or(0);
        for block in &self.blocks {
            if offset < block.ranks() {
                return block.first + offset / block.each;
            }
            offset -= block.ranks();
        }
        0
    }

    /// The value of MPICH's `PMI_process_mapping`.
    pub fn process_mapping(&self) -> String {
        let block = |block: &Block| format!(",({},{},{})", block.first, block.nodes, block.each);
        format!("(vector{})", self.blocks.iter().map(block).collect::<String>())
    }
}

#[cfg(test)]
impl World {
    /// Job 1, with one program and these ranks on each node.
    pub(super) fn on(nodes: &[RankSet]) -> Self {
        let size = nodes.iter().map(RankSet::len).sum();
        Self {
            run: RunId { job: 1.into(), attempt: 0.into() },
            salt: 7,
            app_sizes: vec![size],
            layout: Layout::new(nodes.iter()),
            universe: size,
            one_address: false,
            tune: true,
            fabric: false,
            inherited: BTreeMap::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::pmi::seeded;

    fn layout(node_of_each_rank: impl IntoIterator<Item = u32>) -> Layout {
        let mut nodes = BTreeMap::<u32, RankSet>::new();
        for (rank, node) in (0..).zip(node_of_each_rank) {
            nodes.entry(node).or_default().insert(Rank(rank));
        }
        Layout::new(nodes.values())
    }

    #[test]
    fn regular_placements_take_one_block_at_any_scale() {
        let by_slot = layout((0..40_000).map(|rank| rank / 4));
        assert_eq!(by_slot.process_mapping(), "(vector,(0,10000,4))");
        let by_node = layout((0..39_000).map(|rank| rank % 10_000));
        assert_eq!(by_node.process_mapping(), "(vector,(0,10000,1))");
    }

    #[test]
    fn ranks_are_numbered_through_the_programs() {
        let world = World { app_sizes: vec![2, 1, 2], ..World::on(&[(0..5).into()]) };
        let apps: Vec<_> = world.ranks().iter().map(|rank| world.app_of(rank)).collect();
        assert_eq!(apps, [0, 0, 1, 2, 2]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn ranks_share_a_node_exactly_as_placed(placed in prop::collection::vec(0..4_u32, 1..20)) {
            let layout = layout(placed.clone());
            for (a, node_a) in (0..).zip(&placed) {
                for (b, node_b) in (0..).zip(&placed) {
                    let together = layout.node_of(Rank(a)) == layout.node_of(Rank(b));
                    prop_assert_eq!(together, node_a == node_b);
                }
            }
        }
    }
}
