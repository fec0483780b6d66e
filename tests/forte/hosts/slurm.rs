//! Slurm, with four fake GPUs on each node.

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

/// Runs a batch script on two nodes, and gives its sorted lines of output.
fn batch(hosts: &Hosts, options: &str, script: &str) -> String {
    hosts.write("login", "/mnt/job", format!("#!/bin/sh -e\n{script}\n"));
    // `sbatch --wait` would look only every two seconds.
    let submit = format!(
        "cd /mnt; id=$(sbatch --parsable --nodes 2 --output out --error errors {options} job)
        while squeue --noheader --jobs $id | grep -q .; do sleep 0.05; done
        cat out; cat errors >&2; scontrol show job $id | grep -q JobState=COMPLETED"
    );
    hosts.sh("login", &submit).finish().ok().sorted_lines().join(" ")
}

const SHOW_GPUS: &str = "sh -c 'echo $SLURMD_NODENAME=$CUDA_VISIBLE_DEVICES'";

#[test]
#[ignore = "needs root, Slurm and Open MPI"]
fn each_node_has_all_of_its_own_gpus_however_they_were_asked_for() {
    let hosts = slurm();
    // Another job holds the first two on n1, so that the nodes' lists differ.
    hosts.sh("login", "salloc --no-shell --nodelist n1 --gres gpu:2").finish().ok();
    hosts.sh("login", "scontrol update nodename=n3 state=drain reason=unused").finish().ok();
    let forte = format!("forte mpirun -N 1 {SHOW_GPUS}");
    for (options, expected) in [
        ("--gres gpu:2,disk:1", "n1=2,3 n2=0,1"),
        ("--gpus-per-node 2", "n1=2,3 n2=0,1"),
        ("--gpus 6", "n1=2,3 n2=0,1,2,3"),
        ("--ntasks-per-node 2 --gpus-per-task 1", "n1=2,3 n2=0,1"),
    ] {
        assert_eq!(batch(&hosts, options, &forte), expected, "sbatch {options}");
        let salloc = format!("salloc --quiet --nodes 2 {options} {forte}");
        let ran = hosts.sh("login", &salloc).finish().ok();
        assert_eq!(ran.sorted_lines().join(" "), expected, "salloc {options}");
    }
    let open_mpi = format!("mpirun.openmpi --allow-run-as-root -N 1 --bind-to none {SHOW_GPUS}");
    assert_eq!(batch(&hosts, "--gres gpu:2", &open_mpi), "n1=2,3 n2=0,1");

    let one_each = format!("forte run --gpus-per-rank 1 {SHOW_GPUS}");
    let tasks = "--ntasks-per-node 2 --gpus-per-task 1";
    assert_eq!(batch(&hosts, tasks, &one_each), "n1=2 n1=3 n2=0 n2=1");
    let chosen = format!("export CUDA_VISIBLE_DEVICES=3; {forte}");
    assert_eq!(batch(&hosts, "--gres gpu:2", &chosen), "n1=3 n2=3");
    let wrapped = format!(
        "export CUDA_VISIBLE_DEVICES=3; exec bash -c {}",
        shlex::try_quote(&format!("{forte}; true")).unwrap()
    );
    assert_eq!(batch(&hosts, "--gres gpu:2", &wrapped), "n1=3 n2=3");
    let uneven = "! forte torchrun --nnodes 2 --nproc-per-node gpu --no-python true 2>&1";
    assert!(batch(&hosts, "--gpus 6", uneven).contains("2 GPUs on this machine, but n2 has 4"));
}

#[test]
#[ignore = "needs root and Slurm"]
fn what_a_step_sets_reaches_the_ranks_on_every_node_unless_the_user_set_it() {
    let hosts = slurm();
    let show = "sh -c 'echo $SLURM_NODEID,$SCRATCH,$SLINGSHOT_VNIS,$SLURM_NTASKS$ONLY_FOR_LOGINS'";
    let run = |script: String| batch(&hosts, "--ntasks-per-node 2 --exclude n3", &script);
    let nodes_own = "0,/scratch/n1,vni0,4 1,/scratch/n2,vni0,4";
    assert_eq!(run(format!("forte run -N 1 {show}")), nodes_own);
    assert_eq!(run(format!("forte run -N 1 --replicated lab {show}")), nodes_own);
    assert_eq!(run(format!("SCRATCH=mine forte run -N 1 {show}")), "0,mine,vni0,4 1,mine,vni0,4");
    assert_eq!(run(format!("unset SCRATCH; forte run -N 1 {show}")), "0,,vni0,4 1,,vni0,4");

    let from_login = format!("salloc -Q -N 2 -x n3 --ntasks-per-node 2 forte run -N 1 {show}");
    let mut from_login = hosts.sh("login", &from_login);
    let ran = from_login.env("SCRATCH", "/login").env("ONLY_FOR_LOGINS", "!").finish().ok();
    assert_eq!(ran.sorted_lines().join(" "), nodes_own);
}

#[test]
#[ignore = "needs root and Slurm"]
fn runs_side_by_side_or_inside_a_step_stay_where_they_belong() {
    let hosts = slurm();
    let run = |script: &str| batch(&hosts, "--gres gpu:2 --ntasks-per-node 2 --exclude n3", script);
    let meet = "forte run -N 1 sh -c 'touch $0; until [ -e $1 ]; do sleep 0.05; done; echo $0'";
    assert_eq!(run(&format!("{meet} a b & {meet} b a; wait")), "a a b b");

    let on_n2 = "srun --nodes 1 --ntasks 1 --nodelist n2 --gres gpu:1";
    let torchrun = format!("{on_n2} forte torchrun --standalone --no-python {SHOW_GPUS}");
    assert_eq!(run(&format!("{on_n2} forte run {SHOW_GPUS}; {torchrun}")), "n2=0 n2=0");

    let alone = "--host n1 sh -c 'echo $SLURM_STEP_ID:$CUDA_VISIBLE_DEVICES'";
    assert_eq!(run(&format!("forte run {alone}; forte run --starter slurm {alone}")), "0:0,1 :0,1");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_warning_from_slurm_reaches_the_ranks_and_does_not_end_their_agents() {
    let rank =
        "trap \"echo warned; exit 0\" USR1; touch ready$FORTE_RANK; while :; do sleep 0.1; done";
    let script = format!(
        "forte run -N 1 sh -c '{rank}' & run=$!
        until [ -e ready0 ] && [ -e ready1 ]; do sleep 0.05; done
        scancel --signal USR1 $SLURM_JOB_ID
        wait $run"
    );
    assert_eq!(batch(&slurm(), "", &script), "warned warned");
}

#[test]
#[ignore = "needs root, Slurm, OpenSSH and Open MPI"]
fn ranks_on_the_batch_host_and_on_another_reach_each_other() {
    let hosts = Hosts::new(2);
    hosts.lan.start_slurm("login").unwrap();
    hosts.install(&Mpi::OpenMpi.check());
    let script = "forte run mpi_check 4 2 | cut -c 1-9
        forte torchrun --nnodes 2 --no-python sh -c 'echo $(uname -n):$MASTER_ADDR'";
    let master = hosts.lan.address("host1");
    assert_eq!(
        batch(&hosts, "--nodelist n1,n2 --ntasks-per-node 2", script),
        format!("host1:{master} host2:{master} ok size=4")
    );
}
