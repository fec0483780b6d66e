//! GPUs and other countable devices: counting them, and telling a rank which are its own.

use std::{env, ffi::OsStr, fs};

use forte_statemachine::{
    CpuSet, JobSpec,
    placement::{GPU, NodeShare},
};

use super::variables::{self, Variables};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const LEVEL_ZERO: &str = "ZE_AFFINITY_MASK";

/// The GPUs that this process was itself limited to, as by a scheduler.
fn granted() -> Option<Vec<String>> {
    visible(|name| env::var(name).ok(), amd_gpus() > 0)
}

/// The GPUs that the user limited a job to on every node, if any.
pub fn users_gpus(spec: &JobSpec) -> Option<Vec<String>> {
    let own = spec.apps.first().and_then(|app| app.env.as_ref());
    let variable = |name: &str| {
        let shared = || {
            spec.env
                .as_ref()?
                .get(name)
                .filter(|_| variables::users(spec).contains(OsStr::new(name)))
        };
        own.and_then(|env| env.get(name)).or_else(shared).and_then(OsStr::to_str).map(String::from)
    };
    // Most jobs have no list, and need not look for a driver.
    [CUDA, ROCR, HIP, LEVEL_ZERO].into_iter().find_map(variable)?;
    visible(variable, amd_gpus() > 0)
}

/// The entries of a list of GPUs. To the drivers, an invalid entry such as -1 ends it.
pub(super) fn parse_list(text: &str) -> Vec<String> {
    let is_device = |id: &&str| !id.is_empty() && !id.starts_with('-') && *id != "NoDevFiles";
    text.split(',').map(str::trim).take_while(is_device).map(String::from).collect()
}

/// What a driver makes of its variables. NVIDIA's reads CUDA's alone. Under AMD's, ROCr filters
/// first, and HIP's list, or else CUDA's, gives positions in what is left.
fn visible(variable: impl Fn(&str) -> Option<String>, is_amd: bool) -> Option<Vec<String>> {
    let list = |text: String| parse_list(&text);
    if !is_amd {
        return [CUDA, ROCR, LEVEL_ZERO].into_iter().find_map(&variable).map(list);
    }
    let chosen = [HIP, CUDA].into_iter().find_map(&variable);
    match (variable(ROCR).map(list), chosen.map(list)) {
        // Slurm may put one list in all of them.
        (Some(left), Some(chosen)) if left != chosen => {
            let find = |id: &String| {
                id.parse().map_or(left.iter().find(|own| *own == id), |at: usize| left.get(at))
            };
            Some(chosen.iter().map_while(find).cloned().collect())
        }
        (left, chosen) => left.or(chosen),
    }
}

fn entries(directory: &str) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

fn amd_gpus() -> usize {
    // The driver lists processors too, with an id of 0.
    let is_gpu = |node: &fs::DirEntry| {
        fs::read_to_string(node.path().join("gpu_id")).is_ok_and(|id| id.trim() != "0")
    };
    entries("/sys/class/kfd/kfd/topology/nodes").filter(is_gpu).count()
}

pub(super) fn gpu_count() -> u32 {
    let installed = || entries("/proc/driver/nvidia/gpus").count().max(amd_gpus());
    granted().map_or_else(installed, |granted| granted.len()) as u32
}

/// The GPUs that ranks may be given, if a list limits them.
fn listed(sole_job: Option<&JobSpec>) -> Vec<String> {
    sole_job.and_then(users_gpus).or_else(granted).unwrap_or_default()
}

/// Says so if one of `local_ranks` would get a GPU beyond this node's list, or beyond the list in
/// its program's `variables`. Such a GPU may be another job's.
pub fn check_devices(
    share: &NodeShare,
    local_ranks: impl Iterator<Item = u32>,
    variables: &Variables,
    sole_job: Option<&JobSpec>,
) -> Result<(), String> {
    let devices = local_ranks.flat_map(|local_rank| share.devices(local_rank));
    let mut gpus = CpuSet::new();
    devices.filter(|(resource, _)| *resource == GPU).for_each(|(_, own)| gpus.extend_with(&own));
    let Some(last) = gpus.last() else { return Ok(()) };
    let listed = listed(sole_job);
    if (1..=last as usize).contains(&listed.len()) {
        return Err(format!(
            "more GPUs are declared for this node than it may use: its environment lists only \
             {}; lower gpus=N, or leave it out",
            listed.len()
        ));
    }
    let variable = |name: &str| Some(variables.get(OsStr::new(name))?.to_str()?.to_owned());
    let Some(allowed) = visible(variable, amd_gpus() > 0) else { return Ok(()) };
    match gpus.iter().map(|gpu| device_name(gpu, &listed)).find(|gpu| !allowed.contains(gpu)) {
        Some(gpu) => Err(format!(
            "--gpus-per-rank would hand out GPU {gpu}, but the job's {CUDA} or a variable like it \
             allows only \"{}\"; unset that, or leave out --gpus-per-rank",
            allowed.join(",")
        )),
        None => Ok(()),
    }
}

/// The variables that hand a rank its devices. It must be called on the rank's node.
///
/// `sole_job` is the rank's job if the node runs no other. Its user may then choose the GPUs.
pub fn device_environment(
    share: &NodeShare,
    local_rank: u32,
    sole_job: Option<&JobSpec>,
) -> Vec<(String, String)> {
    let variables = share.devices(local_rank).map(|(resource, devices)| match resource {
        GPU => gpu_variables(&devices, &listed(sole_job)),
        _ => {
            let name = resource.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            vec![(format!("FORTE_RESOURCE_{}", name.to_ascii_uppercase()), list(&devices, &[]))]
        }
    });
    variables.flatten().collect()
}

fn gpu_variables(devices: &CpuSet, granted: &[String]) -> Vec<(String, String)> {
    let own = [CUDA, ROCR, LEVEL_ZERO].map(|name| (name.into(), list(devices, granted)));
    // HIP and OpenCL choose among what ROCr lets through, so an inherited list would hide those.
    let within = [HIP, "GPU_DEVICE_ORDINAL"]
        .map(|name| (name.into(), list(&(0..devices.len()).into(), &[])));
    own.into_iter().chain(within).collect()
}

fn list(devices: &CpuSet, names: &[String]) -> String {
    devices.iter().map(|device| device_name(device, names)).collect::<Vec<_>>().join(",")
}

fn device_name(device: u32, names: &[String]) -> String {
    names.get(device as usize).cloned().unwrap_or(device.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_gets_only_gpus_that_the_node_was_granted() {
        let granted = ["4", "GPU-b", "7"].map(String::from);
        let values: Vec<_> =
            gpu_variables(&(1..3).into(), &granted).into_iter().map(|v| v.1).collect();
        assert_eq!(values, ["GPU-b,7", "GPU-b,7", "GPU-b,7", "0,1", "0,1"]);
    }

    #[test]
    fn each_driver_reads_the_variables_in_its_own_way() {
        for (set, nvidia, amd) in [
            (&[(CUDA, "5, 2,-1,3")][..], Some("5 2"), Some("5 2")),
            (&[(CUDA, "")], Some(""), Some("")),
            (&[(HIP, "2,3")], None, Some("2 3")),
            (&[(ROCR, "4,5,6"), (CUDA, "2,0,3,1")], Some("2 0 3 1"), Some("6 4")),
            (&[(ROCR, "4,GPU-b"), (CUDA, "0"), (HIP, "GPU-b")], Some("0"), Some("GPU-b")),
            (&[(ROCR, "2,3"), (CUDA, "2,3")], Some("2 3"), Some("2 3")),
        ] {
            let variable =
                |name: &str| set.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
            let seen =
                [false, true].map(|is_amd| visible(variable, is_amd).map(|ids| ids.join(" ")));
            assert_eq!(seen, [nvidia, amd].map(|ids| ids.map(String::from)), "{set:?}");
        }
    }
}
