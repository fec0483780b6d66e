//! Output on a small disk: what goes first, and what a job without room comes to.

use std::time::Duration;

use super::{assert_counted, counting, wait_until_held_back};
use crate::support::*;

const MEGABYTE: u32 = 5000;

/// A node whose output has a disk of 64 MiB to itself, and so may take 32 MiB.
fn small_node(options: &str) -> (Site, Mount) {
    let site = Site::cluster_with(&format!("--nodes 1 --slots 2 {options}"));
    Site::kill(&site.agent("node1"));
    let disk = Mount::new(&site, "-t tmpfs -o size=64m tmpfs", "cluster/node1/state/output");
    site.revive();
    (site, disk)
}

fn print(site: &Site, megabytes: u32) -> u64 {
    let job = site.detach("-n 1", &counting(megabytes * MEGABYTE));
    site.forte(&format!("wait {job}")).finish().ok();
    job
}

fn assert_kept(site: &Site, job: u64, megabytes: u32) {
    let logs = site.forte(&format!("logs {job}")).finish().ok();
    assert_counted(logs.stdout.lines(), 1, megabytes * MEGABYTE);
    assert_eq!(site.json(&format!("status {job}")).get("missing_output"), None);
}

#[test]
#[ignore = "needs root, to mount"]
fn at_the_bound_the_largest_ended_job_goes_and_status_says_so() {
    let (site, disk) = small_node("");
    let [small, large, medium, newest] = [1, 16, 8, 12].map(|megabytes| print(&site, megabytes));
    for (job, megabytes) in [(small, 1), (medium, 8), (newest, 12)] {
        assert_kept(&site, job, megabytes);
    }
    assert!(disk.free() >= 32 << 20);
    site.forte(&format!("logs {large}")).finish().exits(125).says("dropped to make room");
    let status = site.forte(&format!("status {large}")).finish().ok().stdout;
    assert!(status.contains("succeeded") && status.contains("missing output"), "{status}");
}

#[test]
#[ignore = "needs root, to mount"]
fn the_share_can_be_set() {
    let (site, _disk) = small_node("--output-share 80%");
    let jobs = [20, 20].map(|megabytes| print(&site, megabytes));
    jobs.into_iter().for_each(|job| assert_kept(&site, job, 20));
    site.forte("cluster up cluster --output-share 0.5").finish().exits(2).says("such as 25%");
}

#[test]
#[ignore = "needs root, to mount"]
fn an_attached_reader_gets_more_than_the_disk_holds() {
    let (site, _disk) = small_node("");
    let ran = site.run("-n 1", &counting(80 * MEGABYTE)).finish().ok();
    assert_counted(ran.stdout.lines(), 1, 80 * MEGABYTE);
    let logs = site.forte("logs 1").finish().exits(125).says("output of job 1 on node1");
    assert!(ran.stdout.ends_with(&logs.stdout));
}

#[test]
#[ignore = "needs root, to mount"]
fn a_full_disk_costs_an_attached_reader_nothing() {
    let (site, disk) = small_node("");
    let _filler = disk.fill();
    let ran = site.run("-n 1", &counting(10 * MEGABYTE)).finish().ok();
    assert_counted(ran.stdout.lines(), 1, 10 * MEGABYTE);
}

#[test]
#[ignore = "needs root, to mount"]
fn a_job_does_not_succeed_until_there_is_room_for_its_last_line() {
    let (site, disk) = small_node("");
    let filler = disk.fill();
    let job = site.detach("-n 1", "echo $$ > pid; echo kept");
    let rank = wait_for("the rank", || site.read("pid").trim().parse().ok());
    wait_until("the rank to be reaped", || process_state(rank).is_none());
    site.run("-n 1", "true").finish().ok();
    assert_ne!(site.json(&format!("status {job}"))["state"], "succeeded");
    drop(filler);
    assert_eq!(site.forte(&format!("attach {job}")).finish().ok().stdout, "kept\n");
}

#[test]
#[ignore = "needs root, to mount"]
fn a_job_that_prints_for_ever_is_held_back_and_fails_and_hurts_no_other() {
    let mut site = Site::standalone();
    let _disk = Mount::new(&site, "-t tmpfs -o size=128m tmpfs", "cluster");
    site = site.with_cluster("--nodes 1 --slots 3");
    let flood = || {
        let job = site.detach("-n 1 --max-restarts 1", "echo $$ > pid$FORTE_JOB; exec yes");
        let pid = || site.read(&format!("pid{job}")).trim().parse().ok();
        wait_until_held_back(wait_for("the rank", pid));
        job
    };
    let cancelled = flood();
    let quiet = site.detach("-n 1", "echo quiet");
    assert_eq!(site.forte(&format!("attach {quiet}")).finish().ok().stdout, "quiet\n");
    site.forte(&format!("cancel {cancelled}")).finish().ok();
    site.wait_for_state(cancelled, "cancelled");

    let failed = flood();
    site.forte("kv put still/writable 1").finish().ok();
    let waiting = site.forte(&format!("wait {failed}")).start();
    waiting.finish_within(Duration::from_secs(180)).exits(125).says("--output-share");
}
