//! `forte torchrun`, typed once. Its workers here are shell scripts.

mod every_node;
mod slow;

use std::{collections::BTreeSet, fs, process::Command};

use crate::support::*;

const PLACE: &str =
    "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE";

fn torchrun(site: &Site, options: &str, script: &str) -> Command {
    let cluster = if site.is_cluster() { "--cluster cluster" } else { "" };
    let mut command = site.forte(&format!("torchrun {cluster} {options} --no-python sh -c"));
    command.arg(script).env_remove("OMP_NUM_THREADS");
    command
}

#[test]
fn workers_get_torchruns_variables_and_not_mpis() {
    everywhere(|site| {
        let script = format!(
            "{PLACE} $MASTER_ADDR $ROLE_NAME $ROLE_RANK $TORCHELASTIC_RUN_ID $OMP_NUM_THREADS \
             $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS $PMI_SIZE $OMPI_COMM_WORLD_RANK"
        );
        let done = torchrun(site, "--nproc-per-node 2 --rdzv-id x", &script).finish().ok();
        let lines =
            ["0/2 0/2 0/1 127.0.0.1 default 0 x 1 0/0", "1/2 1/2 0/1 127.0.0.1 default 1 x 1 0/0"];
        assert_eq!(done.sorted_lines(), lines);
    });
}

#[test]
fn an_option_has_dashes_or_underscores_or_comes_from_a_variable() {
    let (site, script) = (Site::standalone(), "echo $WORLD_SIZE $MASTER_PORT $OMP_NUM_THREADS");
    for (options, variable) in [
        ("--nproc-per-node 3 --master-port 1234", None),
        ("--nproc_per_node=3 --master_port=1234 --standalone --monitor_interval 1", None),
        ("--nproc 1 --nproc 3 --master_port 1234 --nnodes 1:1 --node_rank 0", None),
        ("--master-port 1234", Some(("PET_NPROC_PER_NODE", "3"))),
        ("--nproc-per-node 3 --master-port 1234", Some(("PET_STANDALONE", "1"))),
    ] {
        let mut command = torchrun(&site, options, script);
        let done = command.envs(variable).env("OMP_NUM_THREADS", "7").finish().ok();
        assert_eq!(done.stdout, "3 1234 7\n".repeat(3), "{options}");
    }
}

#[test]
fn the_script_goes_to_python_with_its_arguments_as_typed() {
    let site = Site::standalone();
    site.forte("links bin").finish().ok();
    let mut command = site.command(site.path("bin/torchrun"));
    command.args(["-m", "train", "--nnodes", "9", ":", "--", "--help"]).env("PYTHON_EXEC", "echo");
    assert_eq!(command.finish().ok().stdout, "-u -m train --nnodes 9 : -- --help\n");
}

#[test]
#[ignore = "needs python3"]
fn run_path_runs_the_script_as_main_with_its_own_arguments() {
    let site = Site::standalone();
    site.write("train.py", "import sys; print(__name__, *sys.argv); sys.exit(3)");
    // As under torchrun, it overrides --no-python.
    let done = site.forte("torchrun --run-path --no-python train.py -c x").finish().exits(3);
    assert_eq!(done.stdout, "__main__ train.py -c x\n");
}

#[test]
fn a_virtual_local_rank_is_0_and_sees_one_of_the_visible_gpus() {
    let site = Site::standalone();
    let script = "echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES";
    let mut command = torchrun(&site, "--nproc-per-node 2 --virtual-local-rank", script);
    command.env_remove("CUDA_VISIBLE_DEVICES");
    assert_eq!(command.finish().ok().sorted_lines(), ["0 0 0", "1 0 1"]);
    command.env("CUDA_VISIBLE_DEVICES", "5, 2,7");
    assert_eq!(command.finish().ok().sorted_lines(), ["0 0 5", "1 0 2"]);
    command.env("CUDA_VISIBLE_DEVICES", "5").finish().exits(2).says("fewer GPUs");
}

#[test]
fn auto_counts_the_gpus_or_without_any_the_cpus() {
    let (site, cpus) = (Site::standalone(), std::thread::available_parallelism().unwrap().get());
    let run = |word, gpus| {
        let mut command = torchrun(&site, &format!("--nproc-per-node {word}"), "echo");
        command.env("CUDA_VISIBLE_DEVICES", gpus).finish()
    };
    for (word, gpus, workers) in
        [("auto", "4,5,6", 3), ("gpu", "4", 1), ("auto", "", cpus), ("cpu", "4,5,6", cpus)]
    {
        assert_eq!(run(word, gpus).ok().stdout.lines().count(), workers, "{word} {gpus}");
    }
    run("gpu", "").exits(2).says("no GPU");
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let site = Site::standalone();
    for (options, says) in [
        ("--numa_binding node", "--numa-binding"),
        ("--tee 0:1", "--tee"),
        ("--nproc-per-node 0", "--nproc-per-node"),
        ("--signals-to-handle SIGTERM,SIGALRM", "SIGALRM"),
        ("--module", "--module cannot be honoured"),
        ("--nnodes 1:2", "--nnodes cannot be honoured"),
        ("--nnodes 2", "give --hostfile"),
        ("--nnodes 2 --node-rank 2", "--node-rank cannot be honoured"),
        ("--nnodes 2 --node-rank 0 --host localhost", "--host is for a command that is typed once"),
        ("--nnodes 2 --node-rank 0 --max-restarts 1", "--max-restarts needs the nodes to agree"),
        ("--nnodes 2 --rdzv-backend c10d", "set FORTE_CLUSTER"),
    ] {
        assert_eq!(torchrun(&site, options, "echo ran").finish().exits(2).says(says).stdout, "");
    }
}

#[test]
fn output_can_be_filtered_tagged_and_kept_in_files() {
    everywhere(|site| {
        let options = "--nproc-per-node 2 --tee 3 --local-ranks-filter 1 --log-dir shown";
        let done = torchrun(site, options, "echo from $RANK").finish().ok();
        assert_eq!(done.stdout, "[1,1]<stdout>: from 1\n");

        assert_eq!(torchrun(site, "-r 3 --log_dir kept", "echo quiet").finish().ok().stdout, "");
        let only = |dir| fs::read_dir(dir).unwrap().next().unwrap().unwrap().path();
        let file = only(only(site.path("kept"))).join("rank.0/stdout");
        assert_eq!(fs::read_to_string(file).unwrap(), "quiet\n");
    });
}

#[test]
fn nodes_share_a_port_and_a_restart_count_and_keep_their_ranks() {
    let site = Site::cluster(3, 2);
    // In each attempt another node fails, once every worker has spoken.
    let script = format!(
        "n=$TORCHELASTIC_RESTART_COUNT
         {PLACE} $FORTE_NODE $n; echo $MASTER_ADDR:$MASTER_PORT >> master.$n
         until [ $(wc -l < master.$n) = 6 ]; do sleep 0.02; done
         [ $RANK != $((2 * n)) ] || exit 7; exec sleep 600"
    );
    let done = torchrun(&site, "--nnodes 3 --nproc-per-node 2 --max-restarts 2", &script).finish();
    let done = done.exits(7).says("rank 4 on node3");
    let line = |rank: u32, attempt| {
        format!("{rank}/6 {}/2 {}/3 node{} {attempt}", rank % 2, rank / 2, rank / 2 + 1)
    };
    let expected: Vec<_> = (0..6).flat_map(|rank| (0..3).map(move |n| line(rank, n))).collect();
    assert_eq!(done.sorted_lines(), expected);
    for attempt in 0..3 {
        let masters = site.read(&format!("master.{attempt}"));
        assert_eq!(BTreeSet::from_iter(masters.lines()).len(), 1, "{masters}");
    }
}

#[test]
fn on_one_node_it_runs_where_it_was_typed_whatever_the_environment_names() {
    let site = Site::cluster(1, 1);
    site.write("hosts", "127.0.0.2\n");
    let node = |options: &str, variable: Option<(&str, &str)>| {
        let line =
            format!("torchrun {options} --ssh-command false --no-python printenv FORTE_NODE");
        let mut command = site.forte(&line);
        if let Some((name, value)) = variable {
            command.env_remove("FORTE_CLUSTER").env(name, value);
        }
        command.finish().ok().stdout
    };
    let here = site.command("uname").arg("-n").finish().ok().stdout;
    assert_eq!(node("--nnodes 1", None), here);
    assert_eq!(node("--standalone", Some(("HYDRA_HOST_FILE", "hosts"))), here);
    assert_eq!(node("", Some(("FORTE_HOSTFILE", "missing"))), here);
    assert_eq!(node("", Some(("SLURM_JOB_NODELIST", "n[1-2]"))), here);
    assert_eq!(node("--cluster cluster", None), "node1\n");
    assert_eq!(node("--detach", None), "2\n");
}

#[test]
fn a_nodes_workers_are_never_split_over_smaller_nodes() {
    let site = Site::cluster(2, 1);
    torchrun(&site, "--nproc-per-node 2", "true").finish().exits(2).says("--oversubscribe");
    let done = torchrun(&site, "--nproc-per-node 2 --oversubscribe", PLACE).finish().ok();
    assert_eq!(done.sorted_lines(), ["0/2 0/2 0/1", "1/2 1/2 0/1"]);
}

#[test]
fn the_shutdown_timeout_is_the_grace_and_is_30_s_unless_given() {
    let site = Site::cluster(1, 2);
    for (job, options, grace) in [(1, "", 30.0), (2, "--shutdown-timeout 45", 45.0)] {
        torchrun(&site, &format!("--detach {options}"), "true").finish().ok();
        assert_eq!(site.json(&format!("status {job}"))["spec"]["ending"]["grace"], grace);
    }
}

#[test]
#[ignore = "needs root, for hosts with sshd"]
fn typed_once_it_uses_every_listed_host_and_finds_rank_0s_address() {
    let hosts = Hosts::new(2);
    let script = "echo $GROUP_RANK/$WORLD_SIZE $(ip -o address | grep -c \" $MASTER_ADDR/\")";
    let line =
        format!("torchrun --host host1,host2 --nproc-per-node 2 --no-python sh -c '{script}'");
    let done = hosts.forte("login", &line).finish().ok();
    assert_eq!(done.sorted_lines(), ["0/4 1", "0/4 1", "1/4 0", "1/4 0"]);
}

#[test]
fn the_variables_of_mpi_launchers_do_not_steer_the_job() {
    let site = Site::standalone();
    let script = "grep Cpus_allowed_list /proc/self/status";
    let mut run = torchrun(&site, "--standalone", script);
    run.env("OMPI_MCA_hwloc_base_cpu_list", "0").env("OMPI_MCA_orte_rankfile", "missing");
    run.env("OMPI_MCA_rmaps_base_mapping_policy", "core").env("MPIEXEC_TIMEOUT", "never");
    assert_eq!(run.finish().ok().stdout, site.shell(script).finish().ok().stdout);
}
