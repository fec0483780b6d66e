//! The machine that ranks run on, as far as MPI cares.

use std::{fs, path::Path};

use forte_statemachine::placement::NodeShare;

use crate::{
    pmi::World,
    resources::{host_name, is_this_host},
};

/// Whether this machine may have InfiniBand, RoCE, Omni-Path, EFA, Slingshot or a like fabric.
pub fn has_fabric() -> bool {
    // Every machine has a loopback device, so without one we cannot see its hardware at all.
    !Path::new("/sys/class/net/lo").exists()
        || ["infiniband", "cxi", "gni", "bxi"].into_iter().any(has_devices)
}

pub(super) fn has_accelerator() -> bool {
    ["accel", "kfd"].into_iter().any(has_devices)
        || ["/dev/nvidiactl", "/dev/dri/renderD128"].iter().any(|it| Path::new(it).exists())
}

fn has_devices(class: &str) -> bool {
    fs::read_dir(Path::new("/sys/class").join(class)).is_ok_and(|mut it| it.next().is_some())
}

/// What MPI is told about the machine that it runs on.
#[derive(Clone)]
pub(in crate::pmi) struct Machine {
    /// Never the node's name, which MPI might look up although no resolver knows it.
    pub hostname: String,
    /// Whether ranks should yield when they have nothing to do.
    pub crowded: bool,
}

impl Machine {
    pub fn holding(share: &NodeShare, world: &World) -> Self {
        let cpus = rustix::thread::sched_getaffinity(None).map_or(u32::MAX, |cpus| cpus.count());
        // Tunnels, too, give many nodes one address, but those are named after their machines.
        let cohabiting =
            || world.one_address && world.size() > cpus && !is_this_host(share.node.as_str());
        Self {
            hostname: host_name(),
            crowded: share.oversubscribed || share.ranks.len() > cpus || cohabiting(),
        }
    }
}
