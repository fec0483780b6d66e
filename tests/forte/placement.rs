//! Where ranks go: mapping and binding, the sources of hosts, and sharing a cluster.

mod command_lines;
mod hosts;
mod sharing;

use forte_statemachine::CpuSet;
use serde_json::Value;

use crate::support::*;

const TOPOLOGY: &str = "--topology 'package:2 core:4 pu:1'";

/// Each rank's node in a dry run, or the error's code.
fn nodes(dry_run: &Value) -> String {
    match dry_run["ranks"].as_array() {
        Some(ranks) => {
            Vec::from_iter(ranks.iter().map(|rank| rank["node"].as_str().unwrap())).join(" ")
        }
        None => dry_run["error"]["code"].as_str().unwrap().into(),
    }
}

fn dry_run(site: &Site, options: &str) -> std::process::Command {
    site.forte(&format!("mpirun --dry-run --json {TOPOLOGY} {options} app"))
}

fn cpus(rank: &Value) -> Option<CpuSet> {
    Some(rank["cpus"].as_array()?.iter().map(|cpu| cpu.as_u64().unwrap() as u32).collect())
}

/// Prints the rank's number and the CPUs that it may run on.
const AFFINITY: &str = "echo $FORTE_RANK $(sed -n 's/^Cpus_allowed_list://p' /proc/self/status)";

fn own_cpus() -> CpuSet {
    let script = command("sh").args(["-c", AFFINITY]).finish().ok();
    script.stdout.parse().unwrap()
}

#[test]
fn every_case_recorded_from_open_mpi_gives_the_same_map() {
    let cases = include_str!("../data/placement_cases.jsonl").lines();
    let cases: Vec<Value> = cases.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(cases.len(), 173);
    for case in cases {
        let (dir, id) = (tempfile::tempdir().unwrap(), &case["id"]);
        for (name, text) in case["files"].as_object().unwrap() {
            std::fs::write(dir.path().join(name), text.as_str().unwrap()).unwrap();
        }
        let mut mpirun = command(FORTE);
        mpirun.current_dir(&dir).args(["mpirun", "--dry-run", "--json", "--topology"]);
        let words = [&case["topology"]].into_iter().chain(case["args"].as_array().unwrap());
        let finished = mpirun.args(words.map(|word| word.as_str().unwrap())).finish();
        let got = finished.json();
        let Some(expected) = case["expect"]["ranks"].as_array() else {
            assert_eq!(got["error"]["code"], case["expect"]["error"], "{id}: {got}");
            finished.exits(2);
            continue;
        };
        assert_eq!(got["ranks"].as_array().map(Vec::len), Some(expected.len()), "{id}: {got}");
        for (rank, expected) in expected.iter().enumerate() {
            for (key, value) in expected.as_object().unwrap() {
                assert_eq!(got["ranks"][rank].get(key), Some(value), "{id}: {key} of rank {rank}");
            }
        }
    }
}

#[test]
fn what_only_open_mpi_4_runs_is_mapped_as_it_maps_it() {
    let site = Site::standalone();
    for (options, expected) in [
        ("--map-by socket --rank-by core --bind-to core -n 6", "0 1 2 4 5 6"),
        ("--map-by core --rank-by socket -n 6", "0 4 1 5 2 3"),
        ("--map-by core --bind-to socket -n 5", "0-3 0-3 0-3 0-3 4-7"),
        ("--map-by slot:PE=6 -n 1", "0-5"),
        ("--map-by slot:PE=2 --bind-to none -n 2", "any any"),
        ("--map-by slot:PE=2 --oversubscribe -n 5", "0-1 2-3 4-5 6-7 0-1"),
        ("--host a:9 -n 9", "any any any any any any any any any"),
    ] {
        let map = dry_run(&site, options).finish().ok().json();
        let bound = map["ranks"].as_array().unwrap().iter().map(cpus);
        let bound = bound.map(|cpus| cpus.map_or("any".into(), |cpus| cpus.to_string()));
        assert_eq!(Vec::from_iter(bound).join(" "), expected, "{options}");
    }
}

#[test]
fn ranks_on_one_of_a_cores_threads_are_numbered_as_open_mpi_4_numbers_them() {
    let site = Site::standalone();
    for (options, expected) in [
        ("--map-by socket", [0, 8, 1, 9]),
        ("--map-by socket --use-hwthread-cpus", [0, 1, 8, 9]),
        ("--map-by socket --rank-by fill", [0, 1, 8, 9]),
        ("--map-by socket:SPAN", [0, 1, 8, 9]),
        ("--map-by socket --topology 'package:2 core:4 pu:1'", [0, 1, 4, 5]),
    ] {
        let options =
            format!("--topology 'package:2 core:4 pu:2' --bind-to hwthread -n 4 {options}");
        let map = dry_run(&site, &options).finish().ok().json();
        let ranks = map["ranks"].as_array().unwrap().iter();
        let bound = ranks.flat_map(|rank| Vec::from_iter(cpus(rank).unwrap().iter()));
        assert_eq!(Vec::from_iter(bound), expected, "{options}");
    }
}

#[test]
fn a_count_for_each_node_holds_for_each_program() {
    let site = Site::standalone();
    let map = dry_run(&site, "--host a:4,b:4 --npernode 1 first :").finish().ok().json();
    assert_eq!(nodes(&map), "a b a b");
}

#[test]
#[ignore = "needs root, for namespaces"]
fn this_machine_has_no_more_slots_than_its_cgroups_cpu_quota() {
    // A private stand-in for either version of cgroups, with one and a half CPUs' worth of time.
    let script = "mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir cpu &&
        echo cpu > cgroup.controllers && echo 150000 100000 > cpu.max &&
        echo 150000 > cpu/cpu.cfs_quota_us && echo 100000 > cpu/cpu.cfs_period_us &&
        forte run --dry-run --json app && forte run --dry-run --json --use-hwthread-cpus app";
    let site = Site::standalone();
    let ran =
        site.command("unshare").args(["--mount", "--cgroup", "sh", "-c", script]).finish().ok();
    let maps = ran.stdout.lines().map(|map| nodes(&serde_json::from_str(map).unwrap()));
    assert_eq!(Vec::from_iter(maps), ["localhost"; 2]);
}

#[test]
fn ranks_start_on_the_cpus_that_the_dry_run_shows() {
    everywhere(|site| {
        for options in ["run --bind-to hwthread --use-hwthread-cpus", "run --map-by core", "mpirun"]
        {
            let map = site
                .forte(&format!("{options} -n 1 --dry-run --json app : -n 1 app"))
                .finish()
                .ok()
                .json();
            let ranks = map["ranks"].as_array().unwrap().iter();
            let expected = ranks
                .map(|rank| format!("{} {}", rank["rank"], cpus(rank).unwrap_or_else(own_cpus)));
            let ran = site.forte(&format!("{options} -n 2 sh -c")).arg(AFFINITY).finish().ok();
            assert_eq!(ran.sorted_lines(), Vec::from_iter(expected), "{options}");
        }
        let bound = site.run("-n 1 --bind-to hwthread --report-bindings", AFFINITY).finish().ok();
        let cpu = own_cpus().first().unwrap();
        assert_eq!(bound.says(&format!("is bound to CPU {cpu}")).stdout, format!("0 {cpu}\n"));
        assert_eq!(site.run("-n 1", AFFINITY).finish().ok().stdout, format!("0 {}\n", own_cpus()));
    });
}

#[test]
fn with_no_hosts_named_any_number_of_ranks_runs_here_unbound() {
    let count = own_cpus().len() + 1;
    let ran =
        Site::standalone().forte(&format!("mpirun -n {count} sh -c")).arg(AFFINITY).finish().ok();
    let masks: Vec<_> = ran.stdout.lines().map(|line| line.split_once(' ').unwrap().1).collect();
    assert_eq!(masks, vec![own_cpus().to_string(); count as usize]);
}

#[test]
#[ignore = "needs taskset"]
fn this_machine_is_what_the_affinity_mask_leaves_of_it() {
    let (site, cpu) = (Site::standalone(), own_cpus().last().unwrap().to_string());
    let mut masked = site.command("taskset");
    let ran = masked.args(["-c", &cpu, FORTE, "mpirun", "sh", "-c", AFFINITY]).finish().ok();
    assert_eq!(ran.stdout, format!("0 {cpu}\n"));
}

#[test]
fn even_unbound_ranks_keep_to_their_hosts_cpu_set() {
    let (site, cpu) = (Site::standalone(), own_cpus().last().unwrap());
    site.write("hosts", format!("localhost slots=2 cpuset={cpu}\n"));
    let ran = site.run("--hostfile hosts -n 2", AFFINITY).finish().ok();
    assert_eq!(ran.sorted_lines(), [format!("0 {cpu}"), format!("1 {cpu}")]);
}

#[test]
fn a_binding_that_cannot_be_had_is_an_error_unless_it_is_optional() {
    let site = Site::standalone();
    let count = own_cpus().len() + 1;
    let refused = site.run(&format!("-n {count} --bind-to core"), "touch ran").finish();
    refused.exits(2).says("not enough free CPUs");
    assert!(!site.path("ran").exists());
    site.run(&format!("-n {count} --bind-to core:if-supported"), "true").finish().ok();
}

#[test]
fn the_map_is_readable_and_stays_off_the_ranks_stdout() {
    let site = Site::standalone();
    let options =
        format!("--dry-run {TOPOLOGY} --host 'n[01-02]:2' --resource gpu=2 --gpus-per-rank 1");
    let shown = site.forte(&format!("mpirun {options} --map-by ppr:1:package -n 3 ./app")).finish();
    assert_eq!(
        shown.ok().stdout,
        "3 ranks on n[01-02], placed by per_resource\n\
         RANK  NODE  LOCAL  CPUS  DEVICES  PROGRAM\n\
         0     n01   0      0-3   gpu:0    ./app\n\
         1     n01   1      4-7   gpu:1    ./app\n\
         2     n02   0      0-3   gpu:0    ./app\n"
    );
    let ran = site.run("-n 1 --display-map", "echo out").finish().ok();
    assert_eq!(ran.says("1 rank on localhost, placed by round_robin").stdout, "out\n");
}
