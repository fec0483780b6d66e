//! Finding out what there is to run on: this machine, a scheduler's allocation, hostfiles.
//!
//! Nothing here contacts another host.

mod allocation;
mod devices;
mod files;
mod limits;
mod names;
mod sysfs;
mod user_variables;
pub(crate) mod variables;

use std::{path::Path, sync::Arc};

use forte_statemachine::{
    CpuSet, NodeName,
    placement::{GPU, NodeSpec},
};

pub use self::{
    allocation::Allocation,
    devices::{check_devices, device_environment, users_gpus},
    files::{
        ResourceError, default_hostfile, read_fault_groups, read_hostfile, read_rankfile, read_text,
    },
    limits::{RankLimits, lift_limits, pass_on_limits, soft_limits},
    names::{host_name, interfaces, is_this_host},
    user_variables::user_variables,
    variables::SENT_VARIABLES,
};

/// This machine, within this process's affinity mask and cgroup limits, with a slot per core.
///
/// Reading sysfs takes time that most small jobs need not spend. Without `with_hardware` the
/// node has no topology and no devices, and a slot for each hardware thread.
pub fn this_machine(name: NodeName, with_hardware: bool) -> NodeSpec {
    // The standard library counts both the mask and the cgroup's CPU quota.
    let limit = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
    if !with_hardware {
        return NodeSpec::new(name, limit);
    }
    let hardware = affinity().and_then(|cpus| {
        let topology = sysfs::topology(Path::new("/sys/devices/system"), &cpus)?;
        Some(NodeSpec::with_hardware(name.clone(), Arc::new(topology), Some(cpus)))
    });
    let mut node = hardware.unwrap_or_else(|| NodeSpec::new(name, limit));
    node.slots = node.slots.min(limit);
    node.thread_slots = Some(limit);
    node.cannot_bind = crate::system::refuses_binding();
    node.resources.extend(Some((GPU.into(), devices::gpu_count())).filter(|&(_, count)| count > 0));
    node
}

/// The CPUs that this process may run on. The kernel keeps them within the cgroup's set.
fn affinity() -> Option<CpuSet> {
    let mask = rustix::thread::sched_getaffinity(None).ok()?;
    let cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu));
    Some(cpus.map(|cpu| cpu as u32).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_machine_has_a_slot_for_each_usable_core() {
        let node = this_machine("here".into(), true);
        let topology = node.topology.unwrap();
        assert_eq!(Some(topology.cpus()), node.cpus);
        assert!((1..=topology.cores.len() as u32).contains(&node.slots));
    }
}
