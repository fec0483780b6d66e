//! Slurm, on the loopback interface of one test host.

use crate::support::*;

fn slurm() -> Hosts {
    let hosts = Hosts::bare(0);
    hosts.lan.start_slurm("login").unwrap();
    hosts
}

/// Runs a script in an allocation of two tasks on each of three nodes.
fn allocated(hosts: &Hosts, script: &str) -> Finished {
    hosts.write("login", "/root/job", script);
    hosts.sh("login", "salloc --quiet --nodes 3 --ntasks-per-node 2 sh -e job").finish()
}

#[test]
#[ignore = "needs root, Slurm, Open MPI and MPICH"]
fn a_job_fills_its_allocation_through_srun() {
    let hosts = slurm();
    let ran =
        allocated(&hosts, "forte run --debug-daemons sh -c 'forte gate wait g; echo $FORTE_NODE'");
    assert_eq!(
        ran.ok().says("using the slurm starter").sorted_lines(),
        ["n1", "n1", "n2", "n2", "n3", "n3"]
    );
    assert_eq!(
        allocated(&hosts, "forte run --host n2 sh -c 'echo $FORTE_NODE; exit 3'").exits(3).stdout,
        "n2\n"
    );
    for mpi in Mpi::DEBIAN {
        std::fs::copy(mpi.check(), hosts.lan.path("login", "/root/check")).unwrap();
        assert!(allocated(&hosts, "forte run ./check 6").ok().stdout.starts_with("ok size=6"));
    }
    let meant_for_srun = "SLURM_EXACT=1 SLURM_EXCLUSIVE=1 SLURM_GPUS_PER_TASK=1 SLURM_LABELIO=1";
    allocated(&hosts, &format!("{meant_for_srun} forte run true")).ok();
    let refused = allocated(&hosts, " SLURM_JOB_ID=999 forte run true");
    refused.exits(125).says("srun ended").says("999");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_cluster_lives_in_a_job_step_until_it_is_taken_down() {
    let script = "forte cluster up lab --allocation
        forte run --cluster lab -N 1 sh -c 'echo $FORTE_NODE'
        squeue --steps --noheader --format %j
        forte cluster down lab
        while squeue --steps | grep -q forte; do sleep 0.1; done";
    assert_eq!(allocated(&slurm(), script).ok().sorted_lines(), ["forte", "n1", "n2", "n3"]);
}
