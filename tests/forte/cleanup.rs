//! Nothing is left behind, however a job fails or any of Forte's own processes ends.

mod leftovers;

use std::{fs, time::Duration};

use crate::support::*;

/// Leaves a daemon in a session of its own, deaf to all but SIGKILL, and prints both process ids.
const DAEMONIZE: &str = "daemon=$(setsid sh -c 'trap \"\" TERM INT HUP; sleep 600 >&- 2>&- & echo $!'); echo $$ $daemon";

/// Makes the shepherd create a temporary directory.
const WITH_SCRATCH: &str = "--progress-timeout 600";

/// Starts two ranks that daemonize and wait, and returns the ranks and the daemons.
fn start_daemons(site: &Site, options: &str) -> (Running, Vec<u32>) {
    let script = format!("{DAEMONIZE}; {AWAIT_GO}");
    let running = site.spread(2, &format!("{WITH_SCRATCH} {options}"), &script).start();
    let pids = running.wait_for_pids(2);
    assert!(pids.len() == 4 && pids.iter().all(|&pid| is_alive(pid)) && !is_tidy(site));
    (running, pids)
}

fn is_tidy(site: &Site) -> bool {
    fs::read_dir(site.path("tmp")).unwrap().next().is_none()
}

#[track_caller]
fn assert_nothing_is_left(site: &Site, pids: &[u32]) {
    assert!(!pids.iter().any(|&pid| is_alive(pid)) && is_tidy(site));
    assert!(site.is_cluster() || site.processes().is_empty());
}

#[test]
fn a_daemon_that_ignores_signals_ends_with_its_job_on_a_cluster() {
    let site = Site::cluster(2, 1);
    let (running, pids) = start_daemons(&site, "");
    site.write("go", "");
    running.finish().ok().says("sent SIGKILL");
    assert_nothing_is_left(&site, &pids);
}

#[test]
fn a_daemon_ends_with_a_job_that_is_stopped() {
    everywhere(|site| {
        let (running, pids) = start_daemons(site, "--grace 0.2");
        running.signal(Signal::TERM);
        running.finish().exits(143);
        assert_nothing_is_left(site, &pids);
    });
}

#[test]
fn children_that_keep_forking_are_all_caught() {
    let site = Site::standalone();
    let script = "(for n in $(seq 300); do setsid sleep 600 & done) >&- 2>&- & sleep 0.05; false";
    site.spread(2, "--grace 0.1", script).finish().exits(1);
    assert_nothing_is_left(&site, &[]);
}

#[test]
fn a_program_under_a_wrapper_script_gets_the_whole_grace() {
    everywhere(|site| {
        site.write("program", format!("trap 'sleep 1; echo saved; exit' TERM; echo ready; {IDLE}"));
        let running = site.spread(1, "--grace 60", "sh program; echo unreached").start();
        running.wait_for_stdout("ready", 1);
        running.signal(Signal::TERM);
        assert_eq!(
            running.finish_within(Duration::from_secs(30)).exits(143).stdout,
            "ready\nsaved\n"
        );
    });
}

#[test]
fn a_background_child_that_ignores_an_interrupt_does_not_use_up_the_grace() {
    everywhere(|site| {
        let script = "sh -c 'echo $$; exec sleep 600' & wait";
        let running = site.spread(1, "--grace 600", script).start();
        let pids = running.wait_for_pids(1);
        running.signal(Signal::INT);
        running.finish().exits(130);
        assert_nothing_is_left(site, &pids);
    });
}

#[test]
fn killing_a_standalone_launchers_whole_group_leaves_nothing() {
    let site = Site::standalone();
    let (running, pids) = start_daemons(&site, "");
    running.signal_group(Signal::KILL);
    running.finish().exits(-9);
    wait_until("every process to go", || site.processes().is_empty());
    assert_nothing_is_left(&site, &pids);
}

#[test]
fn killing_a_shepherd_loses_its_ranks_and_leaves_nothing() {
    everywhere(|site| {
        let (running, pids) = start_daemons(site, "--grace 0.2");
        signal(process_status(pids[0], "PPid"), Signal::KILL);
        running.finish().exits(125).says("lost").says("the end may be missing");
        assert_nothing_is_left(site, &pids);
    });
}

#[test]
fn killing_the_nursery_disturbs_no_job_now_or_later() {
    let site = Site::cluster(1, 4);
    let (running, pids) = start_daemons(&site, "");
    let nursery = process_status(process_status(pids[0], "PPid"), "PPid");
    signal(nursery, Signal::KILL);
    wait_until("the nursery to go", || !is_alive(nursery));
    assert_eq!(site.run("-n 1", "echo later").finish().ok().stdout, "later\n");
    site.write("go", "");
    running.finish().ok();
    assert_nothing_is_left(&site, &pids);
}

#[test]
fn taking_a_cluster_down_ends_the_jobs_of_dead_agents_too() {
    let site = Site::cluster(2, 1);
    let (running, pids) = start_daemons(&site, "");
    drop(running);
    Site::kill(&site.agent("node2"));
    site.forte("cluster down").finish().ok();
    assert_nothing_is_left(&site, &pids);
    wait_until("every process to go", || site.processes().is_empty());
}

#[test]
fn a_job_that_nobody_can_adopt_any_more_ends() {
    let site = Site::cluster(1, 2);
    let (_running, pids) = start_daemons(&site, "");
    Site::kill(&site.agent("node1"));
    fs::remove_dir_all(site.path("cluster/node1")).unwrap();
    wait_until("the job to go", || !pids.iter().any(|&pid| is_alive(pid)) && is_tidy(&site));
}

#[test]
fn many_runs_at_once_never_collide() {
    let site = Site::standalone();
    let start = |n| site.spread(2, WITH_SCRATCH, &format!("echo {n}; {AWAIT_GO}")).start();
    let runs: Vec<_> = (0..12).map(start).collect();
    runs.iter().for_each(|running| drop(running.wait_for_pids(2)));
    site.write("go", "");
    for (n, running) in runs.into_iter().enumerate() {
        assert_eq!(running.finish().ok().stdout, format!("{n}\n{n}\n"));
    }
    assert_nothing_is_left(&site, &[]);
}
