//! What Slurm granted a job, and how to ask for a step that has all of it.
//!
//! A step that names no resources repeats its job's request. With one task on each node, that is
//! too few GPUs under `--gpus-per-task`, and an uneven share or a refusal under `--gpus`.

use std::{
    env,
    process::{Command, Stdio},
    sync::LazyLock,
};

/// Since 23.11, a step with this option has all that its job has.
const EXTERNAL_LAUNCHER: &str = "--external-launcher";

/// Slurm counts no GPUs by socket in a step. Asked to, it gives every GPU that the job has on each
/// node, however unevenly they are spread. See `_step_get_gres_needed` in its source.
const ALL_GPUS: &str = "--gpus-per-socket=1";

/// Variables that show that a job has GPUs, for when its controller cannot be asked.
const SIGNS_OF_GPUS: [&str; 5] = [
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_TASK",
];

/// A job's generic resources.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Grant {
    has_gpus: bool,
    /// What else it asked for on each node, as `--gres` takes it.
    others: Vec<String>,
}

impl Grant {
    /// This job's, if its controller answers. It is asked once.
    pub fn current() -> Option<&'static Self> {
        static GRANT: LazyLock<Option<Grant>> = LazyLock::new(|| {
            let job = super::job_id()?;
            let mut scontrol = Command::new("scontrol");
            scontrol.args(["--details", "--oneliner", "show", "job", &job]).stdin(Stdio::null());
            Grant::parse(&job, &String::from_utf8_lossy(&scontrol.output().ok()?.stdout))
        });
        GRANT.as_ref()
    }

    /// The id of an array or of a heterogeneous job brings a line for each of its parts.
    fn parse(job: &str, shown: &str) -> Option<Self> {
        let line = shown.lines().find(|line| line.starts_with(&format!("JobId={job} ")))?;
        let entries = |key: &'static str| {
            let lists = line.split(' ').filter_map(move |field| field.strip_prefix(key));
            lists.flat_map(|list| list.split(','))
        };
        let is_gpu = |entry: &str| entry.split([':', '(', '=']).next() == Some("gpu");
        entries("JobState=").find(|state| *state == "RUNNING")?;
        // The prefix has changed from release to release.
        let asked = entries("TresPerNode=").map(|entry| {
            entry.strip_prefix("gres:").or(entry.strip_prefix("gres/")).unwrap_or(entry)
        });
        Some(Self {
            has_gpus: entries("GRES=").any(is_gpu),
            others: asked.filter(|entry| !is_gpu(entry)).map(String::from).collect(),
        })
    }

    fn options(&self, has_external_launcher: bool) -> Vec<String> {
        // Slurm drops `--no-kill` from an external launcher's step, so it is only for where it helps.
        if !self.has_gpus {
            Vec::new()
        } else if has_external_launcher {
            vec![EXTERNAL_LAUNCHER.into()]
        } else if self.others.is_empty() {
            vec![ALL_GPUS.into()]
        } else {
            vec![ALL_GPUS.into(), format!("--gres={}", self.others.join(","))]
        }
    }
}

/// Whether this Slurm has [`EXTERNAL_LAUNCHER`], which it then tells to Open MPI.
pub(super) fn has_external_launcher() -> bool {
    let hints = ["OMPI_MCA_plm_slurm_args", "PRTE_MCA_plm_slurm_args"].map(env::var);
    hints.iter().flatten().any(|hint| hint.split(' ').any(|word| word == EXTERNAL_LAUNCHER))
}

/// The options that give a step all of this job's GPUs.
pub(super) fn step_options() -> Vec<String> {
    let is_new = has_external_launcher();
    let has_gpus = is_new || SIGNS_OF_GPUS.iter().any(|name| env::var_os(name).is_some());
    Grant::current().unwrap_or(&Grant { has_gpus, others: Vec::new() }).options(is_new)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(fields: &str, has_external_launcher: bool) -> String {
        let shown =
            format!("JobId=71 JobState=RUNNING GRES=gpu:1\nJobId=7 JobState=RUNNING {fields}");
        Grant::parse("7", &shown).unwrap().options(has_external_launcher).join(" ")
    }

    #[test]
    fn a_step_asks_for_gpus_only_if_its_job_has_some() {
        assert_eq!(options("JOB_GRES=(null) GRES=", false), "");
        assert_eq!(options("GRES=gpumem:1 TresPerNode=gres:gpumem:1", true), "");
        assert_eq!(options("GRES=gpu(IDX:0,2) TresPerNode=gpu:2", false), ALL_GPUS);
        assert_eq!(options("GRES=gpu:a100:2(IDX:0-1)", true), EXTERNAL_LAUNCHER);
    }

    #[test]
    fn a_step_keeps_its_jobs_other_resources() {
        let fields = "GRES=disk(CNT:1),gpu:2(IDX:0-1) TresPerNode=gres:gpu:2,gres/disk:1,gres:nic";
        assert_eq!(options(fields, false), "--gpus-per-socket=1 --gres=disk:1,nic");
    }

    #[test]
    fn a_job_that_has_ended_has_no_grant() {
        assert_eq!(Grant::parse("7", "JobId=7 JobState=COMPLETED GRES=gpu:1"), None);
    }
}
