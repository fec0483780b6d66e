//! A node's hardware: which CPUs make up each package, NUMA domain, cache and core.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::PolicyError;
use crate::{CpuSet, spec::is_default};

/// CPU numbers stay below this, as they do in Linux.
pub(super) const MAX_CPUS: u32 = 8192;

/// A kind of hardware object, from the widest to the narrowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// The whole machine.
    Board,
    /// A processor socket.
    Package,
    /// The CPUs next to one bank of memory.
    Numa,
    /// The CPUs that share a level 3 cache.
    L3Cache,
    /// The CPUs that share a level 2 cache.
    L2Cache,
    /// The CPUs that share a level 1 cache.
    L1Cache,
    /// A core.
    Core,
    /// A hardware thread: what the kernel calls a CPU.
    Hwthread,
}

impl Level {
    /// Each level with its spellings, the usual one first.
    const NAMES: [(Self, &[&str]); 8] = [
        (Self::Board, &["board", "machine"]),
        (Self::Package, &["package", "socket", "pack", "skt"]),
        (Self::Numa, &["numa", "numanode"]),
        (Self::L3Cache, &["l3cache", "l3"]),
        (Self::L2Cache, &["l2cache", "l2"]),
        (Self::L1Cache, &["l1cache", "l1", "l1d", "l1dcache"]),
        (Self::Core, &["core"]),
        (Self::Hwthread, &["hwthread", "pu", "thread", "hwt"]),
    ];

    pub(super) const COUNT: usize = Self::NAMES.len();

    pub(super) fn all() -> [Self; Self::COUNT] {
        Self::NAMES.map(|(level, _)| level)
    }

    /// The level that `name` spells, in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        let spells = |names: &[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
        Self::NAMES.iter().find(|(_, names)| spells(names)).map(|&(level, _)| level)
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].1[0])
    }
}

/// The CPUs of each hardware object of a node, by the kernel's numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Topology {
    /// Processor sockets. With none listed, the machine is one package.
    #[serde(skip_serializing_if = "is_default")]
    pub packages: Vec<CpuSet>,
    /// NUMA domains. With none listed, the machine is one domain.
    #[serde(skip_serializing_if = "is_default")]
    pub numa: Vec<CpuSet>,
    /// Level 3 caches.
    #[serde(skip_serializing_if = "is_default")]
    pub l3caches: Vec<CpuSet>,
    /// Level 2 caches.
    #[serde(skip_serializing_if = "is_default")]
    pub l2caches: Vec<CpuSet>,
    /// Level 1 data caches.
    #[serde(skip_serializing_if = "is_default")]
    pub l1caches: Vec<CpuSet>,
    /// Cores. Every CPU is in exactly one.
    #[serde(skip_serializing_if = "is_default")]
    pub cores: Vec<CpuSet>,
}

impl Topology {
    /// The objects listed at `level`. The board and the hardware threads are implied.
    pub fn objects(&self, level: Level) -> &[CpuSet] {
        match level {
            Level::Package => &self.packages,
            Level::Numa => &self.numa,
            Level::L3Cache => &self.l3caches,
            Level::L2Cache => &self.l2caches,
            Level::L1Cache => &self.l1caches,
            Level::Core => &self.cores,
            Level::Board | Level::Hwthread => &[],
        }
    }

    /// Every CPU.
    pub fn cpus(&self) -> CpuSet {
        let mut cpus = CpuSet::new();
        self.cores.iter().for_each(|core| cpus.extend_with(core));
        cpus
    }
}

/// Reads hwloc's synthetic notation, such as `package:2 core:4 pu:2`.
impl FromStr for Topology {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bad = || PolicyError::Topology(text.into());
        let mut totals = [None; Level::COUNT];
        let mut total = 1_u32;
        for word in text.to_ascii_lowercase().split_whitespace() {
            let (name, count) = match word {
                "[numa]" | "[numanode]" => ("numa", "1"),
                _ => word.split_once(':').ok_or_else(bad)?,
            };
            let product = count.parse().ok().and_then(|count| total.checked_mul(count));
            total = product.filter(|total| (1..=MAX_CPUS).contains(total)).ok_or_else(bad)?;
            let level = match name {
                "group" | "die" => continue,
                "node" => Level::Numa,
                _ => Level::named(name).ok_or_else(bad)?,
            };
            if totals[Level::Hwthread as usize].is_some()
                || totals[level as usize].replace(total).is_some()
            {
                return Err(bad());
            }
        }
        if totals[Level::Core as usize..].iter().all(Option::is_none) {
            return Err(bad());
        }
        totals[Level::Core as usize].get_or_insert(total);
        let objects = |level: Level| {
            let count = totals[level as usize].unwrap_or(0);
            (0..count).map(|at| (at * total / count..(at + 1) * total / count).into()).collect()
        };
        Ok(Self {
            packages: objects(Level::Package),
            numa: objects(Level::Numa),
            l3caches: objects(Level::L3Cache),
            l2caches: objects(Level::L2Cache),
            l1caches: objects(Level::L1Cache),
            cores: objects(Level::Core),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn synthetic_notation_numbers_cpus_in_order() {
        let topology: Topology = "Pack:2 [numa] l3:2 core:2 pu:2".parse().unwrap();
        assert_eq!(format!("{:?}", topology.numa), "[{0-7}, {8-15}]");
        assert_eq!(topology.l3caches[1].to_string(), "4-7");
        assert_eq!((topology.cores.len(), topology.cpus().len()), (8, 16));
    }

    #[test]
    fn impossible_hardware_is_refused() {
        for text in ["", "package:2", "core:0", "pu:2 core:2", "core:2 core:2", "core:9999 pu:9"] {
            assert!(text.parse::<Topology>().is_err(), "{text}");
        }
    }
}
