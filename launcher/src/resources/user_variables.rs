//! Inside a batch job or a rank: which variables the user set, and which were there from the start.
//!
//! A variable does not say who set it. But the kernel keeps the environment that each process
//! started with, so this compares ours with that of the job's first process.

use std::{
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
};

use super::variables::{Variables, is_gpu_list};
use crate::system::parent_of;

/// Together these say which job, step and rank a process belongs to.
const IDENTITY: [&str; 6] =
    ["SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID", "LSB_JOBID", "SGE_JOB_SPOOL_DIR", "FORTE_RANK"];

/// The names that the user set, changed or removed, given this process's variables. Outside any
/// job there is no such list, since every variable is the user's.
pub fn user_variables(own: &Variables) -> Option<Vec<OsString>> {
    let is_in_job = IDENTITY.iter().any(|name| get(own, name).is_some());
    let parents = std::iter::successors(parent_of("self"), |pid| parent_of(pid));
    is_in_job.then(|| changed(own, parents.map_while(|pid| first_environment(&pid))))
}

/// `ancestors` are the first environments of the parent, its parent and so on.
fn changed(own: &Variables, ancestors: impl Iterator<Item = Variables>) -> Vec<OsString> {
    // salloc runs its command where it was typed, and sets only Slurm's own variables.
    let is_under_salloc = get(own, "SLURM_JOB_ID").is_some()
        && ["SLURMD_NODENAME", "FORTE_RANK"].iter().all(|name| get(own, name).is_none());
    let is_in_rank = get(own, "FORTE_RANK").is_some();
    let mut first = None;
    for ancestor in ancestors {
        let is_inside = IDENTITY.iter().all(|name| get(&ancestor, name) == get(own, name));
        if is_inside || is_under_salloc {
            first = Some(ancestor);
        }
        if !is_inside {
            break;
        }
    }
    let is_users = |name: &OsString| {
        let value = own.get(name);
        let is_changed = first.as_ref().is_some_and(|first| first.get(name) != value);
        match value.filter(|_| is_gpu_list(name)) {
            Some(list) if is_under_salloc => is_changed || count(list) > 0,
            // After an `exec`, the script's first environment is gone, and `first` is a later one
            // or none. Inside a rank, a shorter list than Slurm's may be the rank's share.
            Some(list) if first.is_none() || !is_in_rank => match granted_gpus(own) {
                Some(granted) => is_changed || granted != count(list),
                None => is_changed || is_in_rank,
            },
            _ => is_changed && !(is_under_salloc && name.as_bytes().starts_with(b"SLURM_")),
        }
    };
    let removed = first.iter().flat_map(Variables::keys).filter(|name| !own.contains_key(*name));
    own.keys().chain(removed).filter(|name| is_users(name)).cloned().collect()
}

/// How many GPUs Slurm gave this process.
fn granted_gpus(own: &Variables) -> Option<usize> {
    get(own, "SLURM_STEP_GPUS").or(get(own, "SLURM_JOB_GPUS")).map(count)
}

fn count(gpus: &OsStr) -> usize {
    super::devices::parse_list(&gpus.to_string_lossy()).len()
}

fn get<'a>(variables: &'a Variables, name: &str) -> Option<&'a OsStr> {
    variables.get(OsStr::new(name)).map(OsString::as_os_str)
}

fn first_environment(pid: &str) -> Option<Variables> {
    let bytes = fs::read(format!("/proc/{pid}/environ")).ok()?;
    let variable = |entry: &[u8]| {
        let equals = memchr::memchr(b'=', entry)?;
        let (name, value) = (&entry[..equals], &entry[equals + 1..]);
        Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(value).into()))
    };
    Some(bytes.split(|&byte| byte == 0).filter_map(variable).collect())
}

#[cfg(test)]
mod tests {
    use super::{super::variables::tests::variables, *};

    fn users(own: &str, ancestors: &[&str]) -> Vec<OsString> {
        changed(&variables(own), ancestors.iter().map(|text| variables(text)))
    }

    #[test]
    fn what_a_batch_script_changed_is_the_users() {
        let job = "SLURM_JOB_ID=5 SLURMD_NODENAME=n1 CUDA_VISIBLE_DEVICES=0,1";
        let (own, script) = (format!("{job} A=2 B=1"), format!("{job} A=1 C=1"));
        assert_eq!(users(&own, &[&own, &script, "OF_SLURMD=1"]), ["A", "B", "C"]);
    }

    #[test]
    fn after_exec_only_a_list_of_another_length_than_slurms_is_the_users() {
        let own = "SLURM_JOB_ID=5 SLURMD_NODENAME=n1 SLURM_JOB_GPUS=2,3 A=1 \
            CUDA_VISIBLE_DEVICES=1 ROCR_VISIBLE_DEVICES=0,1";
        assert_eq!(users(own, &["OF_SLURMD=1"]), ["CUDA_VISIBLE_DEVICES"]);
        let wrapper_shell = own;
        assert_eq!(users(own, &[wrapper_shell, "OF_SLURMD=1"]), ["CUDA_VISIBLE_DEVICES"]);
    }

    #[test]
    fn under_salloc_a_list_is_the_users_unless_it_only_says_that_the_login_node_has_no_gpu() {
        let login = "CUDA_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES=1 A=1";
        let own = format!("{login} SLURM_JOB_ID=5 B=1");
        assert_eq!(users(&own, &[login, "A=0"]), ["B", "HIP_VISIBLE_DEVICES"]);
    }
}
