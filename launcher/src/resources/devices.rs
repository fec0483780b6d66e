//! GPUs and other countable devices: counting them, and telling a rank which are its own.

use std::{env, fs};

use forte_statemachine::{
    CpuSet,
    placement::{GPU, NodeShare},
};

const VISIBLE: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

/// The GPUs that this process was itself limited to, as by a scheduler.
fn granted() -> Option<Vec<String>> {
    let list = VISIBLE.iter().find_map(|name| env::var(name).ok())?;
    // To the drivers, an invalid entry such as -1 ends the list.
    let is_device = |id: &&str| !id.is_empty() && !id.starts_with('-') && *id != "NoDevFiles";
    Some(list.split(',').map(str::trim).take_while(is_device).map(String::from).collect())
}

pub(super) fn gpu_count() -> u32 {
    let entries = |directory| fs::read_dir(directory).into_iter().flatten().flatten();
    let installed = || {
        // The ROCm driver lists processors too, with an id of 0.
        let is_gpu = |node: &fs::DirEntry| {
            fs::read_to_string(node.path().join("gpu_id")).is_ok_and(|id| id.trim() != "0")
        };
        let amd = entries("/sys/class/kfd/kfd/topology/nodes").filter(is_gpu);
        entries("/proc/driver/nvidia/gpus").count().max(amd.count())
    };
    granted().map_or_else(installed, |granted| granted.len()) as u32
}

/// The variables that hand a rank its devices. It must be called on the rank's node.
pub fn device_environment(share: &NodeShare, local_rank: u32) -> Vec<(String, String)> {
    let variables = share.devices(local_rank).map(|(resource, devices)| match resource {
        GPU => gpu_variables(&devices, &granted().unwrap_or_default()),
        _ => {
            let name = resource.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            vec![(format!("FORTE_RESOURCE_{}", name.to_ascii_uppercase()), list(&devices, &[]))]
        }
    });
    variables.flatten().collect()
}

fn gpu_variables(devices: &CpuSet, granted: &[String]) -> Vec<(String, String)> {
    let mut variables = Vec::from(VISIBLE.map(|name| (name.into(), list(devices, granted))));
    // HIP chooses among what ROCr lets through, and would otherwise go by CUDA's variable.
    variables.push(("HIP_VISIBLE_DEVICES".into(), list(&(0..devices.len()).into(), &[])));
    variables
}

fn list(devices: &CpuSet, names: &[String]) -> String {
    let name = |device: u32| names.get(device as usize).cloned().unwrap_or(device.to_string());
    devices.iter().map(name).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_gets_only_gpus_that_the_node_was_granted() {
        let granted = ["4", "GPU-b", "7"].map(String::from);
        let values: Vec<_> =
            gpu_variables(&(1..3).into(), &granted).into_iter().map(|v| v.1).collect();
        assert_eq!(values, ["GPU-b,7", "GPU-b,7", "0,1"]);
    }
}
