//! Which ranks share a node, in the compact form that both protocols use.

use forte_statemachine::{Rank, RankSet};
use serde::{Deserialize, Serialize};

/// Which node each rank is on. Nodes are numbered in the order of their first ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::pmi) struct Layout {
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
mod tests {
    use std::collections::BTreeMap;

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
