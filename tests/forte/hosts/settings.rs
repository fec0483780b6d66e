//! What a rank on another host gets from its submitter, and what from that host.

use super::Mock;
use crate::support::*;

/// A hook after which a host has only these variables, as after a real login.
fn login(variables: &str) -> String {
    format!("exec env -i PATH=/usr/bin:/bin HOME=\"$PWD\" {variables} sh -c \"$remote\"")
}

#[test]
fn the_submitters_variables_lie_over_the_logins() {
    let site = Mock::new(1, &login("BOTH=login SITE=login KRB5CCNAME=login FORTE_CLUSTER=c"));
    let mut run =
        site.across("", "echo $BOTH $SITE $KRB5CCNAME $FORTE_CLUSTER$FORTE_SENT_VARIABLES");
    let ran = run.env("BOTH", "mine").env("KRB5CCNAME", "mine").finish().ok();
    assert_eq!(ran.stdout, "mine login login\n");
}

#[test]
fn a_permanent_clusters_agents_pass_on_only_what_describes_their_node() {
    let site = Mock::new(1, &login("SITE=login ROCR_VISIBLE_DEVICES=2,3"));
    let script = "echo $SITE $ROCR_VISIBLE_DEVICES";
    let for_one_job = site.across("--replicated once", script).finish().ok();
    assert_eq!(for_one_job.stdout, "login 2,3\n");

    site.forte(&format!("cluster up lab --servers 1 {}", site.options())).finish().ok();
    let nodes = site.run("--cluster lab", script).finish();
    let users = site.run("--cluster lab", script).env("ROCR_VISIBLE_DEVICES", "3").finish();
    site.forte("cluster down lab").finish().ok();
    assert_eq!([nodes.ok().stdout, users.ok().stdout], ["2,3\n", "3\n"]);
}

#[test]
fn a_batch_jobs_list_of_gpus_gives_way_to_a_hosts_own_unless_the_user_set_it() {
    let site = Mock::new(1, &login("CUDA_VISIBLE_DEVICES=6"));
    site.write("nodes", "localhost\nh1\n");
    let run =
        format!("forte run {} sh -c 'echo $FORTE_RANK:$CUDA_VISIBLE_DEVICES'", site.ssh_option());
    let batch = |script: String| {
        let mut job = site.shell(&format!("{script}; exit"));
        job.env("PBS_JOBID", "1").env("PBS_NODEFILE", "nodes").env("CUDA_VISIBLE_DEVICES", "4,5");
        job.finish().ok().sorted_lines().join(" ")
    };
    assert_eq!(batch(run.clone()), "0:4,5 1:6");
    // One program's own list of variables must not make the other's variables the user's.
    let beside = format!("{run} : -n 1 --oversubscribe -envnone /bin/sh -c 'echo 2:$PBS_JOBID'");
    assert_eq!(batch(beside.replace("forte run", "forte run -n 2")), "0:4,5 1:6 2:");
    assert_eq!(batch(format!("CUDA_VISIBLE_DEVICES=7 {run}")), "0:7 1:7");
}

#[test]
fn a_host_without_a_list_of_gpus_keeps_the_batch_jobs_numbers() {
    let site = Mock::new(1, &login(""));
    site.write("nodes", "h1\n");
    let run = format!("forte run {} sh -c 'echo $CUDA_VISIBLE_DEVICES'; exit", site.ssh_option());
    for (list, there) in [("2,3", "2,3\n"), ("GPU-8f2c", "\n")] {
        let mut job = site.shell(&run);
        job.env("PBS_JOBID", "1").env("PBS_NODEFILE", "nodes").env("CUDA_VISIBLE_DEVICES", list);
        assert_eq!(job.finish().ok().stdout, there);
    }
}

#[test]
fn a_cluster_hands_out_no_gpu_beyond_the_users_list() {
    let site = Mock::new(1, &login("CUDA_VISIBLE_DEVICES=0,1,2,3"));
    site.forte(&format!("cluster up lab --servers 1 {}", site.options())).finish().ok();
    let run = |options: &str, list: &str| {
        let options = format!("--cluster lab -n 1 --gpus-per-rank 2 {options}");
        site.run(&options, "echo $CUDA_VISIBLE_DEVICES").env("CUDA_VISIBLE_DEVICES", list).finish()
    };
    let within = run("", "0,1,2");
    let beyond = [run("", "2,3"), run("-x CUDA_VISIBLE_DEVICES=2,3", "0,1")];
    site.forte("cluster down lab").finish().ok();
    assert_eq!(within.ok().stdout, "0,1\n");
    for ran in beyond {
        ran.exits(2).says("allows only \"2,3\"");
    }
}

#[test]
fn ranks_share_out_the_gpus_that_the_user_listed() {
    let site = Mock::new(1, &login("CUDA_VISIBLE_DEVICES=0,1,2"));
    let mut run =
        site.across("-n 2 --oversubscribe --gpus-per-rank 1", "echo $CUDA_VISIBLE_DEVICES");
    assert_eq!(run.env("CUDA_VISIBLE_DEVICES", "1,2").finish().ok().sorted_lines(), ["1", "2"]);
}

#[test]
fn gpus_that_are_declared_beyond_a_hosts_list_go_to_no_rank() {
    let site = Mock::new(0, &login("CUDA_VISIBLE_DEVICES=1"));
    site.write("hosts", "h1 slots=2 gpus=2\n");
    site.across("-n 2 --gpus-per-rank 1", "true").finish().exits(2).says("lists only 1");
}

#[test]
fn a_job_that_too_few_gpus_make_smaller_says_so() {
    let site = Mock::new(0, &login("CUDA_VISIBLE_DEVICES=0"));
    site.write("hosts", "h1 slots=2\n");
    let ran = site.across("--gpus-per-rank 1", "echo $FORTE_SIZE").finish().ok();
    assert_eq!(ran.says("h1 has 2 slots, but gpu for only 1").stdout, "1\n");
    assert_eq!(site.across("-n 1 --gpus-per-rank 1", "true").finish().ok().stderr, "");
}

#[test]
fn a_job_that_its_allocation_makes_smaller_says_so() {
    let site = Site::standalone();
    site.write("nodes", "localhost\n");
    let ran =
        site.run("--host localhost:2", "echo $FORTE_SIZE").env("PBS_NODEFILE", "nodes").finish();
    assert_eq!(ran.ok().says("listed with 2 slots, but was granted 1").stdout, "1\n");
}

#[test]
fn a_limit_above_a_hosts_hard_one_is_cut_and_that_is_said() {
    let site = Mock::new(1, "ulimit -s 4096; ulimit -Ss 2048");
    let with_stack = |size| {
        let run = format!("forte run {} sh -c 'ulimit -s'", site.options());
        site.shell(&format!("ulimit -Ss {size}; {run}")).finish().ok()
    };
    let (within, above) = (with_stack(3072), with_stack(8192));
    assert_eq!([within.stdout, within.stderr], ["3072\n", ""]);
    assert_eq!(above.says("on h1, the hard limit on bytes of stack").stdout, "4096\n");
}

#[test]
fn a_host_that_lacks_the_current_directory_uses_its_home_unless_one_was_asked_for() {
    let site = Mock::new(1, "rmdir work");
    let from_work = |options: &str| {
        let run = format!("forte run --host h1 {} {options} pwd", site.ssh_option());
        site.shell(&format!("mkdir work; cd work; {run}")).finish()
    };
    let ran = from_work("").ok().says("on h1, ranks start in").says("cannot enter");
    assert!(ran.stdout.ends_with("/homes/h1\n"), "{}", ran.stdout);
    from_work("--output-filename logs").ok().says("output files go to");
    assert_eq!(site.read("homes/h1/logs/1/rank.0/stdout"), ran.stdout);
    assert!(!site.path("work").exists());
    from_work("--wdir .").exits(2).says("cannot enter");
}

#[test]
#[ignore = "needs root and OpenSSH"]
fn this_host_needs_no_ssh_under_any_of_its_names() {
    let hosts = Hosts::bare(1);
    let (own, other) = (hosts.lan.address("login"), hosts.lan.address("host1"));
    let names = format!("{own} login-ib\n{other} login.west\n127.0.0.1 login.east\n");
    hosts.write("login", "/etc/hosts", names);
    let run = |host: &str| {
        let run = format!("SLURMD_NODENAME=n7 forte run --ssh-command false --host {host} true");
        hosts.sh("login", &run).finish()
    };
    for name in ["login.east", "login-ib", "n7"] {
        run(name).ok();
    }
    run("login.west").exits(125).says("false ended");
}
