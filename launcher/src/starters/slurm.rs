//! Outposts inside a Slurm allocation: one job step, with one task on each node.

mod grant;

use std::{collections::BTreeSet, env, ffi::OsString, sync::Arc};

use forte_statemachine::placement::{DeclaredNode, hostlist};
use futures_util::{
    FutureExt, StreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use tokio::process::Command;

use self::grant::Grant;
use super::{
    Cause, Failure, Launch, Options, Outcome, Outpost, PATIENCE, Starter,
    bootstrap::{SHELL, Shells, within},
    outpost::{Caller, Ticket},
    process::{Process, find_program},
};
use crate::resources::variables::{self, SENT_VARIABLES, Variables};

const SRUN: &str = "srun";
const STEP_OPTIONS: [&str; 11] = [
    "--job-name=forte",
    "--ntasks-per-node=1",
    // Forte binds its own ranks, within all that the job has on the node, beside any other step.
    "--whole",
    "--cpu-bind=none",
    "--overlap",
    "--mpi=none",
    // The loss of one node is for the job's own recovery to judge.
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--input=all",
    "--export=ALL",
];
/// Settings for the user's own steps. See "INPUT ENVIRONMENT VARIABLES" in srun(1).
const NOT_INHERITED: [&str; 28] = [
    // These would hide what the tasks report.
    "SLURM_LABELIO",
    "SLURM_STDERRMODE",
    "SLURM_STDOUTMODE",
    "SLURM_UNBUFFEREDIO",
    "SRUN_ERROR",
    "SRUN_OUTPUT",
    // These would give a node's one task only one rank's share of it.
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_GRES",
    "SLURM_MEM_BIND",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    // These contradict our options.
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_HINT",
    "SLURM_HOSTFILE",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_STDINMODE",
    "SRUN_INPUT",
];

pub(super) struct Slurm;

fn first_of(names: [&str; 2]) -> Option<String> {
    names.into_iter().find_map(|name| env::var(name).ok())
}

fn job_id() -> Option<String> {
    first_of(["SLURM_JOB_ID", "SLURM_JOBID"])
}

/// The allocation's nodes, as Slurm writes them.
fn allocation() -> Option<String> {
    job_id().and(first_of(["SLURM_JOB_NODELIST", "SLURM_NODELIST"]))
}

/// Whether this host, which is one of `hosts`, is better off in the step than outside it.
pub(super) fn wants_this_host(hosts: &[&DeclaredNode]) -> bool {
    let is_alone = hosts.len() == 1;
    // A batch script or a step has its GPUs already. Only a network needs one step for all nodes.
    if is_alone && env::var_os("SLURMD_NODENAME").is_some() {
        return false;
    }
    // Unless Slurm says what the job has, a step might have less of it than this process has.
    Grant::current().is_some() || !is_alone && grant::has_external_launcher()
}

impl Starter for Slurm {
    fn name(&self) -> &'static str {
        "slurm"
    }

    fn priority(&self) -> u8 {
        50
    }

    fn usable(&self, hosts: &[&DeclaredNode], _: &Options) -> Result<(), String> {
        let list = allocation().ok_or("this is not inside an allocation")?;
        let granted = BTreeSet::from_iter(hostlist::expand(&list).unwrap_or_default());
        match hosts.iter().find(|node| !granted.contains(&node.host.name)) {
            Some(node) => Err(format!("{} is not in the allocation", node.host.name)),
            None => find_program(SRUN),
        }
    }

    fn start<'a>(
        &self,
        hosts: &'a [&'a DeclaredNode],
        launch: &'a Launch,
    ) -> BoxStream<'a, Outcome> {
        let outcomes = step(hosts, launch).map(move |started| match started.map_err(Arc::new) {
            Ok(outcomes) => stream::iter(outcomes),
            Err(cause) => {
                let failed = hosts.iter().map(|node| node.host.name.clone());
                let failed = failed.map(|host| Err(Failure { host, cause: cause.clone() }));
                stream::iter(Vec::from_iter(failed))
            }
        });
        outcomes.flatten_stream().boxed()
    }
}

async fn step(hosts: &[&DeclaredNode], launch: &Launch) -> Result<Vec<Outcome>, Cause> {
    let (switchboard, observer) = (launch.switchboard().await?, &launch.observer);
    let calls: Vec<_> = hosts.iter().map(|node| switchboard.expect(&node.host.name)).collect();
    let (command, count) = srun(hosts, allocation().unwrap_or_default());
    let (mut process, pipes) = Process::spawn(command, SRUN, observer)?;
    let mut shells = Shells { pipes, count, host: SRUN, observer, patience: PATIENCE };
    let call = (switchboard.number(), Caller::SlurmTask);
    let calling = async {
        shells.bootstrap().await?;
        shells.have_call_back(&Ticket::new(&launch.options.network, Some(call))).await?;
        within(PATIENCE, try_join_all(calls).map(|calls| calls.map_err(|_| Cause::HungUp))).await
    };
    let channels = match calling.await {
        Ok(channels) => channels,
        Err(cause) => return Err(process.explain(cause).await),
    };
    process.release(true);
    let mut outcomes = Vec::new();
    for (node, channel) in hosts.iter().zip(channels) {
        let met = Outpost::meet(channel, None, &node.host.name, launch);
        outcomes.push(async { met.await?.hand_over().await }.await);
    }
    Ok(outcomes)
}

/// The command, and how many tasks it starts.
fn srun(hosts: &[&DeclaredNode], allocation: String) -> (Command, usize) {
    // Slurm minds the case of its names, and Forte has folded them. Unwanted tasks just end.
    let list = match allocation.contains(char::is_uppercase) {
        true => allocation,
        false => hostlist::compress(hosts.iter().map(|node| &node.host.name)),
    };
    let count = hostlist::expand(&list).map_or(0, |names| names.len());
    let mut command = Command::new(SRUN);
    command.args(STEP_OPTIONS).args(grant::step_options()).arg(format!("--nodelist={list}"));
    command.args([format!("--nodes={count}"), format!("--ntasks={count}")]).args(SHELL);
    let is_sent = |name: &OsString| {
        !variables::tells_place(name) && !NOT_INHERITED.iter().any(|other| name == other)
    };
    let sent: Variables = env::vars_os().filter(|(name, _)| is_sent(name)).collect();
    command.env_clear().envs(&sent).env(SENT_VARIABLES, variables::checksums(&sent));
    (command, count)
}
