//! Which of a rank's variables are the submitter's, and which are the node's.
//!
//! The submitter's lie over those of the node's login. But what describes the node or its job step
//! is the node's, unless the user set it. That is a list of known names, and whatever else a step
//! turns out to have set, as a site's TaskProlog and plugins do.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fmt::Write,
    os::unix::ffi::OsStrExt,
};

use forte_statemachine::{App, JobSpec};

/// Variables by name.
pub type Variables = BTreeMap<OsString, OsString>;

/// In an agent's environment, this tells what the node set from what came with the agent. It is
/// empty after a login, to which nothing is sent. In a job step it has checksums of all that was.
/// An agent without it passes on only the known names.
pub const SENT_VARIABLES: &str = "FORTE_SENT_VARIABLES";

/// All that a job without an environment gets, besides what describes its node.
const BASICS: &[&str] = &["PATH", "HOME", "USER", "LANG"];

// In these lists, a final `*` stands for any ending.

/// The node's value replaces the submitter's, and without one the variable goes.
const OF_HOST: &[&str] =
    &["HOST", "HOSTNAME", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "XDG_SESSION_ID"];

/// These lead to a login's own credentials, so they replace the submitter's if the login has them.
const OF_LOGIN: &[&str] = &["KRB5CCNAME", "SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION"];

/// The devices that a process may use.
#[rustfmt::skip]
const GPU_LISTS: &[&str] = &[
    "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK", "HABANA_VISIBLE_MODULES", "HABANA_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES", "NEURON_RT_VISIBLE_CORES",
    "TPU_VISIBLE_CHIPS",
];

/// What else a scheduler grants on a node.
const GRANTS: &[&str] = &["SLINGSHOT_*", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"];

/// Where in a Slurm job a process is.
#[rustfmt::skip]
const OF_SLURM_TASK: &[&str] = &[
    "SLURMD_NODENAME", "SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS",
    "SLURM_TASK_PID", "SLURM_TOPOLOGY_ADDR*", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE",
    "SLURM_SHARDS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_JOB_NICS", "SLURM_STEPID", "SLURM_STEP_*",
    "SLURM_SRUN_COMM_*", "SLURM_LAUNCH_NODE_IPADDR",
];

/// These would tell of Forte's step, with its one task on each node, in place of the user's job.
#[rustfmt::skip]
const OF_OUR_STEP: &[&str] = &[
    "SLURM_NTASKS*", "SLURM_NPROCS", "SLURM_NNODES", "SLURM_NODELIST", "SLURM_JOB_NUM_NODES",
    "SLURM_JOB_NAME", "SLURM_TASKS_PER_NODE", "SLURM_DISTRIBUTION", "SLURM_CPU_BIND*",
    "SLURM_MEM_*", "SLURM_CPUS_PER_*", "SLURM_GPUS_PER_*", "SLURM_TRES_*", "SLURM_EXPORT_ENV",
    "SLURM_UMASK", "SLURM_EXTERNAL_LAUNCHER", "SLURM_RLIMIT_*", "SRUN_*",
];

/// A shell sets these for itself, and Forte's own are for the agent.
#[rustfmt::skip]
const NEVER_THE_NODES: &[&str] = &[
    "_", "PWD", "OLDPWD", "SHLVL", "IFS", "OPTIND", "PPID", "PS1", "PS2", "PS4", "SHELLOPTS",
    "BASHOPTS", "FORTE_*",
];

fn is_in(list: &[&str], name: &OsStr) -> bool {
    list.iter().any(|entry| match entry.as_bytes() {
        [start @ .., b'*'] => name.as_bytes().starts_with(start),
        whole => name.as_bytes() == whole,
    })
}

/// Whether the variable lists the GPUs that a process may use.
pub(super) fn is_gpu_list(name: &OsStr) -> bool {
    is_in(GPU_LISTS, name)
}

/// Whether the variable says where this process is, and so would be wrong on any other node.
pub(crate) fn tells_place(name: &OsStr) -> bool {
    is_in(OF_HOST, name) || is_in(OF_SLURM_TASK, name)
}

/// Whether the list has only numbers. An id such as `GPU-8f2c...` means nothing on another node.
fn is_numbered(list: &OsStr) -> bool {
    list.to_string_lossy().split(',').all(|entry| entry.trim().parse::<u32>().is_ok())
}

fn describes_node(name: &OsStr) -> bool {
    is_gpu_list(name) || is_in(GRANTS, name) || is_in(OF_SLURM_TASK, name)
}

/// The variables whose value, or whose absence, the user chose.
pub(super) fn users(spec: &JobSpec) -> BTreeSet<&OsStr> {
    match &spec.user_variables {
        Some(names) => names.iter().map(|name| &**name).collect(),
        None => {
            let submitted = spec.env.iter().flat_map(|env| env.iter()).map(|(name, _)| name);
            submitted.filter(|name| !is_in(OF_SLURM_TASK, name)).collect()
        }
    }
}

/// The value of [`SENT_VARIABLES`] for a step that is started with these variables.
pub(crate) fn checksums(sent: &Variables) -> String {
    let mut text = String::from(",");
    for (name, value) in sent {
        // Writing to a string cannot fail.
        let _ = write!(text, "{:x}={:x},", checksum(name), checksum(value));
    }
    text
}

fn checksum(text: &OsStr) -> u32 {
    crc32fast::hash(text.as_bytes())
}

/// How a job step's environment differs from the one that it was started with.
struct Step<'a> {
    /// The checksum of each value, by that of its name.
    sent: BTreeMap<u32, u32>,
    node: &'a Variables,
}

impl<'a> Step<'a> {
    fn new(checksums: &OsStr, node: &'a Variables) -> Self {
        let number = |text| u32::from_str_radix(text, 16).ok();
        let entries = checksums.to_str().unwrap_or_default().split(',');
        let pairs = entries.filter_map(|entry| entry.split_once('='));
        let sent = pairs.filter_map(|(name, value)| number(name).zip(number(value))).collect();
        Self { sent, node }
    }

    /// Whether the step set, changed or removed this variable.
    fn decides(&self, name: &OsStr) -> bool {
        // The shell that starts an agent drops or rewrites other names, such as bash's functions.
        let is_plain = name.as_bytes().iter().all(|it| it.is_ascii_alphanumeric() || *it == b'_');
        let now = self.node.get(name).map(|value| checksum(value));
        let is_of_job = now.is_some() && is_in(&["SLURM_JOB*"], name);
        let differs = now != self.sent.get(&checksum(name)).copied();
        (differs || is_of_job)
            && is_plain
            && !is_in(NEVER_THE_NODES, name)
            && !is_in(OF_OUR_STEP, name)
    }
}

/// The variables that one of a job's programs starts from, on a node whose agent has those of `node`.
pub(crate) fn for_app(spec: &JobSpec, app: &App, node: &Variables) -> Variables {
    let mut all: Variables = match &spec.env {
        Some(env) => env.iter().map(|(name, value)| (name.into(), value.into())).collect(),
        None => node.clone().into_iter().filter(|(name, _)| is_in(BASICS, name)).collect(),
    };
    if let Some(only) = &app.env_only {
        all = only.iter().filter_map(|name| all.remove_entry(&**name)).collect();
    }
    let sent = node.get(OsStr::new(SENT_VARIABLES));
    let is_login = sent.is_some_and(|sent| sent.is_empty()) && spec.env.is_some();
    let step = sent.filter(|sent| !sent.is_empty()).map(|sent| Step::new(sent, node));
    let users = LazyCell::new(|| users(spec));
    let is_nodes = |name: &OsStr| {
        let is_steps = || step.as_ref().is_some_and(|step| step.decides(name));
        (describes_node(name) || is_steps()) && !users.contains(name)
    };
    // No scheduler has spoken for such a node, and ranks without a list would see every GPU.
    let keeps_gpu_lists = is_login && !node.keys().any(|name| is_gpu_list(name));

    all.retain(|name, value| {
        if keeps_gpu_lists && is_gpu_list(name) && is_numbered(value) {
            return true;
        } else if !is_in(OF_HOST, name) {
            return !is_nodes(name);
        } else if spec.user_variables.is_some() && users.contains(&**name) {
            return true;
        }
        let host = is_in(&["HOST", "HOSTNAME"], name).then(|| super::host_name().into());
        node.get(name).cloned().or(host).map(|own| *value = own).is_some()
    });
    for (name, value) in node {
        let is_logins = || {
            let is_free = !all.contains_key(name) && !is_in(NEVER_THE_NODES, name);
            is_in(OF_LOGIN, name) || is_free && !users.contains(&**name)
        };
        if is_nodes(name) || is_login && is_logins() {
            all.insert(name.clone(), value.clone());
        }
    }
    // Forte's step has all of the job's GPUs, but Slurm gives them this name only in a batch script.
    if let Some(gpus) = step.and(node.get(OsStr::new("SLURM_STEP_GPUS"))) {
        all.entry("SLURM_JOB_GPUS".into()).or_insert(gpus.clone());
    }
    all
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn variables(text: &str) -> Variables {
        let pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    fn job(env: &str, users: Option<&str>) -> JobSpec {
        JobSpec {
            env: Some(variables(env).into_iter().collect()),
            user_variables: users.map(|names| names.split_whitespace().map(Into::into).collect()),
            ..JobSpec::default()
        }
    }

    fn for_job(spec: &JobSpec, node: &Variables) -> Variables {
        for_app(spec, &App::default(), node)
    }

    fn step(sent: &str, found: &str) -> Variables {
        let mut node = variables(found);
        node.insert(SENT_VARIABLES.into(), checksums(&variables(sent)).into());
        node
    }

    #[test]
    fn the_submitters_variables_lie_over_those_of_a_login() {
        let login = "FORTE_SENT_VARIABLES= A=node B=node KRB5CCNAME=node FORTE_CLUSTER=c SHLVL=2";
        let ranks =
            for_job(&job("A=mine KRB5CCNAME=mine XDG_SESSION_ID=1", None), &variables(login));
        assert_eq!(ranks, variables("A=mine B=node KRB5CCNAME=node"));
    }

    #[test]
    fn a_permanent_agent_passes_on_only_what_describes_its_node() {
        let agent = variables("PATH=/bin SECRET=1 KRB5CCNAME=k HOSTNAME=n ZE_AFFINITY_MASK=2");
        assert_eq!(for_job(&job("A=1", None), &agent), variables("A=1 ZE_AFFINITY_MASK=2"));
        let chosen = "ZE_AFFINITY_MASK=0";
        assert_eq!(for_job(&job(chosen, None), &agent), variables(chosen));
        assert_eq!(for_job(&JobSpec::default(), &agent), variables("PATH=/bin ZE_AFFINITY_MASK=2"));
    }

    #[test]
    fn what_a_step_sets_or_removes_is_the_nodes_unless_the_user_chose() {
        let batch = "KEPT=1 SCRATCH=n1 THREADS=8 GONE=1 SLURM_NTASKS=8 HIP_VISIBLE_DEVICES=0 f%%=1";
        let found = "KEPT=1 SCRATCH=n2 THREADS=1 NEW=1 UNSET=1 SLURM_NTASKS=2 SLURM_PROCID=1";
        assert_eq!(
            for_job(&job(batch, Some("THREADS UNSET")), &step(batch, found)),
            variables("KEPT=1 SCRATCH=n2 THREADS=8 NEW=1 SLURM_NTASKS=8 SLURM_PROCID=1 f%%=1")
        );
    }

    #[test]
    fn what_only_came_with_a_steps_agent_reaches_no_other_job() {
        let node = step("SECRET=1 SLURM_JOB_ID=5", "SECRET=1 SLURM_JOB_ID=5 SCRATCH=n2");
        assert_eq!(for_job(&job("A=1", None), &node), variables("A=1 SLURM_JOB_ID=5 SCRATCH=n2"));
    }
}
