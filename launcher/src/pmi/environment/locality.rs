//! Where bound ranks sit, from which Open MPI works out what hardware they share.

use std::collections::HashMap;

use forte_statemachine::{
    CpuSet, Rank,
    placement::{Level, NodeShare, Topology},
};

use crate::resources;

const LEVELS: [(&str, Level); 6] = [
    ("SK", Level::Package),
    ("NM", Level::Numa),
    ("L3", Level::L3Cache),
    ("L2", Level::L2Cache),
    ("L1", Level::L1Cache),
    ("CR", Level::Core),
];

/// A bound rank's place.
#[derive(Clone)]
pub(in crate::pmi) struct Locality {
    pub cpus: CpuSet,
    /// The objects that hold them, such as `SK0:CR2-3:HT4-7`.
    pub objects: String,
}

/// Reads the hardware only if some rank is bound.
pub(in crate::pmi) fn localities(share: &NodeShare) -> HashMap<Rank, Locality> {
    let topology = std::cell::LazyCell::new(|| {
        resources::this_machine(share.node.clone(), true).topology.unwrap_or_default()
    });
    let locality = |(position, rank)| {
        let cpus = share.cpus(position)?;
        Some((rank, Locality { objects: objects(&topology, &cpus), cpus }))
    };
    (0..).zip(share.ranks.iter()).filter_map(locality).collect()
}

fn objects(topology: &Topology, cpus: &CpuSet) -> String {
    let holders = LEVELS.iter().filter_map(|&(tag, level)| {
        let numbered = (0..).zip(topology.objects(level));
        let held: CpuSet =
            numbered.filter(|(_, it)| !it.is_disjoint(cpus)).map(|(n, _)| n).collect();
        (!held.is_empty()).then(|| format!("{tag}{held}:"))
    });
    format!("{}HT{cpus}", holders.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_locality_names_every_object_that_holds_one_of_the_cpus() {
        let sets = |sets: &[&str]| sets.iter().map(|set| set.parse().unwrap()).collect();
        let (packages, cores) = (sets(&["0-3", "4-7"]), sets(&["0-1", "2-3", "4-5", "6-7"]));
        let topology = Topology { packages, cores, ..Topology::default() };
        assert_eq!(objects(&topology, &(5..7).into()), "SK1:CR2-3:HT5-6");
    }
}
