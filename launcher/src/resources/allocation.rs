//! The nodes that a batch scheduler granted to the job that this process is in.

use std::{collections::BTreeSet, path::Path};

use forte_statemachine::placement::{
    DeclaredNode, Host, InputError, hostfile,
    hostlist::{self, MAX_HOSTS},
};

use super::{ResourceError, read_hostfile, read_text};

/// From here up, Slurm's step ids mean a batch script, an interactive shell and the like.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// A grant from Slurm, PBS, LSF or Grid Engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// Its nodes, each once, in the scheduler's order. Inside a Slurm step they are the step's.
    pub nodes: Vec<DeclaredNode>,
    /// The job's other nodes. They have no slots, and are used only if they are named.
    pub outside_step: Vec<DeclaredNode>,
    /// Whether it is only the first part of a heterogeneous Slurm job.
    pub is_partial: bool,
}

/// A variable's name and value.
type Variable = (&'static str, String);

impl Allocation {
    /// The allocation that this process's environment describes, if any.
    pub fn current() -> Result<Option<Self>, ResourceError> {
        Self::described_by(|name| std::env::var(name).ok())
    }

    fn described_by(get: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, ResourceError> {
        let first = |names: &[&'static str]| -> Option<Variable> {
            names.iter().find_map(|&name| Some((name, get(name).filter(|set| !set.is_empty())?)))
        };
        let (mut outside_step, mut is_partial) = (Vec::new(), false);
        let entries = if let Some(list) = first(&["SLURM_JOB_NODELIST", "SLURM_NODELIST"]) {
            let counts = first(&["SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"]);
            // In a step the counts are the step's, unless srun was told to preserve the job's.
            let of_step = first(&["SLURM_STEP_TASKS_PER_NODE"]).map(|(_, counts)| counts);
            let counts_step = of_step.is_none() || of_step == get("SLURM_TASKS_PER_NODE");
            let is_numbered = |id: String| id.parse().is_ok_and(|id: u32| id < FIRST_SPECIAL_STEP);
            let is_in_step = counts_step && get("SLURM_STEP_ID").is_some_and(is_numbered);
            match first(&["SLURM_STEP_NODELIST"]).filter(|_| is_in_step) {
                Some(step) => {
                    let nodes = slurm(step, first(&["SLURM_TASKS_PER_NODE"]))?;
                    let inside = BTreeSet::from_iter(nodes.iter().map(|node| &node.host.name));
                    let all = hostlist::expand(&list.1).map_err(blame(list.0))?.into_iter();
                    let others = all.filter(|name| !inside.contains(name));
                    outside_step.extend(others.map(|name| Host::new(name, Some(0)).into()));
                    nodes
                }
                None => {
                    is_partial = get("SLURM_HET_SIZE").is_some_and(|size| size != "1");
                    slurm(list, counts)?
                }
            }
        } else if let Some((_, path)) = first(&["PBS_NODEFILE"]) {
            line_per_slot(&path)?
        } else if let Some((variable, pairs)) = first(&["LSB_MCPU_HOSTS"]) {
            let words: Vec<_> = pairs.split_whitespace().collect();
            counted(variable, words.chunks(2).map(|pair| pair.iter().copied()))?
        } else if let Some((_, path)) = first(&["LSB_DJOB_HOSTFILE"]) {
            line_per_slot(&path)?
        } else if let Some((variable, names)) = first(&["LSB_HOSTS"]) {
            hostlist::entries(&names, Some(1)).map_err(blame(variable))?
        } else if let Some((variable, path)) = first(&["PE_HOSTFILE"]) {
            let text = read_text("hostfile", Path::new(&path))?;
            counted(variable, text.lines().map(str::split_whitespace))?
        } else {
            return Ok(None);
        };
        Ok(Some(Self { nodes: hostfile::merge(entries), outside_step, is_partial }))
    }
}

fn blame(variable: &'static str) -> impl Fn(InputError) -> ResourceError {
    move |cause| ResourceError::Allocation { variable, cause: cause.into() }
}

fn bad_slots(value: &str, takes: &'static str) -> InputError {
    InputError::Value { key: "slots".into(), value: value.into(), takes }
}

/// Pairs each host with its count from a list such as `4(x2),1`.
fn slurm(list: Variable, counts: Option<Variable>) -> Result<Vec<DeclaredNode>, ResourceError> {
    let names = hostlist::expand(&list.1).map_err(blame(list.0))?;
    let Some((variable, counts)) = counts else {
        return Ok(names.into_iter().map(|name| Host::new(name, None).into()).collect());
    };
    let bad = || blame(variable)(bad_slots(&counts, "a count for each node, as in 4(x2),1"));
    let mut slots = Vec::new();
    for run in counts.split(',') {
        let (count, times) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        let (count, times) =
            count.parse::<u32>().ok().zip(times.parse::<usize>().ok()).ok_or_else(bad)?;
        slots.extend(std::iter::repeat_n(count, times.min(MAX_HOSTS - slots.len())));
    }
    if slots.len() > names.len() {
        return Err(bad());
    }
    // With fewer tasks than nodes, Slurm lists only the nodes that have any.
    let slots = slots.into_iter().chain(std::iter::repeat(0));
    Ok(names
        .into_iter()
        .zip(slots)
        .map(|(name, slots)| Host::new(name, Some(slots)).into())
        .collect())
}

fn line_per_slot(path: &str) -> Result<Vec<DeclaredNode>, ResourceError> {
    let mut entries = read_hostfile(Path::new(path))?;
    entries.iter_mut().for_each(|entry| entry.host.slots = entry.host.slots.or(Some(1)));
    Ok(entries)
}

/// Reads records that start with a host and its slots.
fn counted<'a>(
    variable: &'static str,
    records: impl Iterator<Item = impl Iterator<Item = &'a str>>,
) -> Result<Vec<DeclaredNode>, ResourceError> {
    let entry = |(name, slots): (&str, &str)| {
        let slots =
            slots.parse().map_err(|_| bad_slots(slots, "a whole number after each host"))?;
        Ok(Host::new(hostlist::host_name(name)?, Some(slots)).into())
    };
    let pairs = records.filter_map(|mut words| Some((words.next()?, words.next().unwrap_or(""))));
    pairs.map(entry).collect::<Result<_, _>>().map_err(blame(variable))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn granted(variables: &[(&str, &str)]) -> Result<String, ResourceError> {
        let get = |name: &str| variables.iter().find(|set| set.0 == name).map(|set| set.1.into());
        let Allocation { nodes, .. } = Allocation::described_by(get)?.unwrap();
        let hosts =
            nodes.iter().map(|node| format!("{}:{}", node.host.name, node.host.slots.unwrap()));
        Ok(hosts.collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn each_scheduler_grants_hosts_with_slots() {
        let dir = tempfile::tempdir().unwrap();
        let file = |name: &str, text: &str| {
            std::fs::write(dir.path().join(name), text).unwrap();
            dir.path().join(name).display().to_string()
        };
        let slurm = [("SLURM_JOB_NODELIST", "n[08-09],b"), ("SLURM_TASKS_PER_NODE", "4(x2),1")];
        assert_eq!(granted(&slurm).unwrap(), "n08:4 n09:4 b:1");
        assert_eq!(granted(&[("PBS_NODEFILE", &file("pbs", "a\nb\na\n"))]).unwrap(), "a:2 b:1");
        assert_eq!(granted(&[("LSB_MCPU_HOSTS", "a 2 b 1 ")]).unwrap(), "a:2 b:1");
        assert_eq!(granted(&[("LSB_HOSTS", "a a b")]).unwrap(), "a:2 b:1");
        let sge = file("sge", "a 2 all.q@a UNDEFINED\nb 1 all.q@b 0,0\na 1 long.q@a UNDEFINED\n");
        assert_eq!(granted(&[("PE_HOSTFILE", &sge)]).unwrap(), "a:3 b:1");
    }

    #[test]
    fn inside_a_slurm_step_the_counts_are_those_of_the_steps_nodes() {
        let in_step = |id, counts| {
            let job = [("SLURM_JOB_NODELIST", "n[1-2]"), ("SLURM_TASKS_PER_NODE", counts)];
            let step = [("SLURM_STEP_NODELIST", "n2"), ("SLURM_STEP_TASKS_PER_NODE", "3")];
            granted(&[&job[..], &step, &[("SLURM_STEP_ID", id)]].concat()).unwrap()
        };
        assert_eq!(in_step("0", "3"), "n2:3");
        assert_eq!(in_step("0", "4(x2)"), "n1:4 n2:4");
        assert_eq!(in_step("4294967290", "3"), "n1:3 n2:0");
    }

    #[test]
    fn a_malformed_grant_names_its_variable() {
        for counts in ["2(x9999999999)", "two", "1,1,1"] {
            let slurm = [("SLURM_NODELIST", "a,b"), ("SLURM_TASKS_PER_NODE", counts)];
            assert!(granted(&slurm).unwrap_err().to_string().contains("$SLURM_TASKS_PER_NODE"));
        }
        assert!(granted(&[("LSB_MCPU_HOSTS", "a 2 b")]).is_err());
    }
}
