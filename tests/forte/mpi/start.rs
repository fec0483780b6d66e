//! A world forms, and ends cleanly however its ranks do.

use std::{collections::BTreeSet, fs, path::PathBuf};

use rustix::process::Signal;

use super::scenario;
use crate::support::*;

fn check(site: &Site, mpi: Mpi, options: &str, size: u32, nodes: u32) {
    let mut run = site.run_mpi(&format!("-n {size} {options}"));
    let done = run.arg(mpi.check()).args([size, nodes].map(|it| it.to_string())).finish().ok();
    let sum = size * (size + 1) / 2;
    assert_eq!(done.stdout, format!("ok size={size} sum={sum} nodes={nodes}\n"));
    assert_eq!(done.stderr, "");
}

pub fn one_world_forms_standalone(mpi: Mpi) {
    let site = Site::standalone();
    for size in [1, 2, 8] {
        check(&site, mpi, "", size, 1);
    }
    assert_eq!(fs::read_dir(site.path("tmp")).unwrap().count(), 0);
}

pub fn one_world_forms_across_nodes(mpi: Mpi) {
    let site = Site::cluster(3, 4);
    for (size, nodes) in [(1, 1), (2, 2), (8, 3)] {
        check(&site, mpi, "--map-by node", size, nodes);
    }
    check(&site, mpi, "", 5, 2);
}

#[test]
#[ignore = "needs Open MPI"]
fn a_job_inside_a_rank_forms_its_own_world() {
    let site = Site::cluster(2, 1);
    let mut run = site.run_mpi("-n 2 forte run --oversubscribe -n 2");
    let done = run.arg(Mpi::OpenMpi.check()).finish().ok();
    assert_eq!(done.stdout, "ok size=2 sum=3 nodes=1\n".repeat(2));
    assert_eq!(done.stderr, "");
}

fn wait_for_fence(site: &Site, fence: &str, ranks: u32) {
    wait_until("every rank to reach the fence", || {
        let gates = site.forte("gate list --job 1 --json").finish();
        let held = |gate: &serde_json::Value| gate["name"] == fence && gate["arrived"] == ranks;
        gates.status == 0 && gates.json()["gates"].as_array().unwrap().iter().any(held)
    });
}

/// The leader dies while the ranks wait at their first fence, with their addresses in its memory.
pub fn start_up_survives_the_loss_of_the_leader(mpi: Mpi) {
    let site = Site::cluster(2, 2);
    let run = site.run_mpi("-n 4 --hold fence.1").arg(mpi.check()).args(["4", "2"]).start();
    wait_for_fence(&site, "fence.1", 4);
    site.kill_leader();
    site.forte("gate release fence.1 --job 1").finish().ok();
    assert_eq!(run.finish().ok().stdout, "ok size=4 sum=10 nodes=2\n");
}

pub fn ranks_know_their_program_and_the_universe(mpi: Mpi) {
    let site = Site::cluster(2, 3);
    let mut run = scenario(&site, mpi, "-n 2", "attributes : -n 1");
    let done = run.arg(mpi.build("tests/data/mpi_scenarios.c")).arg("attributes").finish().ok();
    let expected = ["0: app 0, universe 6", "1: app 0, universe 6", "2: app 1, universe 6"];
    assert_eq!(done.sorted_lines(), expected);
}

pub fn bound_ranks_know_what_hardware_they_share(mpi: Mpi) {
    let done = scenario(&Site::standalone(), mpi, "-n 2 --cpu-list 0", "socket").finish().ok();
    assert_eq!(done.stdout, "2 on this socket\n".repeat(2));
}

pub fn an_abort_ends_the_job_with_its_code(mpi: Mpi) {
    everywhere(|site| {
        let done = scenario(site, mpi, "-n 2 --map-by node", "abort").finish();
        done.exits(7).says("rank 1").says("called MPI_Abort with code 7");
    });
}

pub fn a_rank_that_exits_without_finalizing_fails_the_job(mpi: Mpi) {
    let done = scenario(&Site::standalone(), mpi, "-n 2", "desert").finish();
    done.exits(1).says("rank 1").says("exited without calling MPI_Finalize");
}

/// The files in `/dev/shm` that a site's processes have mapped, or have mapped and unlinked.
fn shared_memory(site: &Site) -> BTreeSet<PathBuf> {
    let maps = |pid| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps: String = site.processes().into_iter().map(maps).collect();
    let paths = maps.lines().filter_map(|line| line.split_whitespace().nth(5));
    paths.filter(|path| path.starts_with("/dev/shm/")).map(Into::into).collect()
}

fn wait_for_removal(files: &BTreeSet<PathBuf>) {
    assert!(!files.is_empty(), "the ranks share no memory");
    wait_until(&format!("{files:?} to be removed"), || files.iter().all(|file| !file.exists()));
}

pub fn no_shared_memory_file_outlives_a_killed_job(mpi: Mpi) {
    for (site, kill_forte) in
        [(Site::standalone(), false), (Site::standalone(), true), (Site::cluster(2, 2), false)]
    {
        let run = scenario(&site, mpi, "-n 3", "pause").start();
        let rank = run.wait_for_stdout("\n", 3).split_whitespace().nth(1).unwrap().parse().unwrap();
        let files = shared_memory(&site);
        signal(if kill_forte { run.pid() } else { rank }, Signal::KILL);
        assert_ne!(run.finish().status, 0);
        wait_for_removal(&files);
    }
}

#[test]
#[ignore = "needs MPICH"]
fn no_shared_memory_file_outlives_a_job_cancelled_during_start_up() {
    let site = Site::cluster(1, 2);
    let run = site.run_mpi("-n 2 --hold fence.2").arg(Mpi::Mpich.check()).start();
    wait_for_fence(&site, "fence.2", 2);
    let files = shared_memory(&site);
    assert!(files.iter().any(|file| file.exists()), "{files:?}");
    site.forte("cancel 1").finish().ok();
    assert_ne!(run.finish().status, 0);
    wait_for_removal(&files);
}

pub fn ranks_know_their_command_line(mpi: Mpi) {
    let python = mpi.prefix().join("bin/python3");
    let site = Site::standalone();
    site.write(
        "show.py",
        "from mpi4py.MPI import INFO_ENV as it\nprint(it['command'], it['argv'])",
    );
    let shown = site.run_mpi(&format!("-n 1 '{}' show.py a b", python.display())).finish().ok();
    assert_eq!(shown.stdout, "python3 show.py a b\n");
}
