//! Output that is gone is named, and told from output that never was.

use std::fs;

use crate::support::*;

/// Job 1 has printed on both nodes, and job 2 on neither.
fn with_ended_jobs() -> Site {
    let site = Site::cluster_with("--nodes 2 --slots 1 --node-timeout 2");
    site.run("-n 2", "echo $FORTE_NODE").finish().ok();
    site.run("-n 2", "true").finish().ok();
    site
}

fn assert_only_node2_is_missing(site: &Site, reason: &str) {
    for command in ["logs 1", "attach 1"] {
        let shown = site.forte(command).finish().exits(125).says("output of job 1 on node2");
        assert_eq!(shown.stdout, "node1\n");
    }
    assert_eq!(site.forte("logs 1 --rank 0").finish().ok().stderr, "");
    assert_eq!(site.forte("logs 2").finish().ok().stderr, "");

    let missing = &site.json("status 1")["missing_output"][0];
    assert_eq!((&missing["node"], &missing["gap"]["reason"]), (&"node2".into(), &reason.into()));
    let page = site.http().get("/v1/jobs/1/output").ok();
    assert!(page["entries"].as_array().unwrap().contains(missing), "{page}");
    assert_eq!(site.json("status 2").get("missing_output"), None);
}

#[test]
fn deleted_spools_are_missed() {
    let site = with_ended_jobs();
    fs::remove_dir_all(site.path("cluster/node2/state/output")).unwrap();
    assert_only_node2_is_missing(&site, "expired");
    site.run("-n 2", "echo again").finish().ok();
    assert_eq!(site.forte("logs 3").finish().ok().stdout, "again\nagain\n");
}

#[test]
fn a_damaged_spool_is_missed() {
    let site = with_ended_jobs();
    let path = site.path("cluster/node2/state/output/1.0");
    let mut stored = fs::read(&path).unwrap();
    let text = stored.windows(5).position(|bytes| bytes == b"node2").unwrap();
    stored[text] = 0;
    fs::write(&path, &stored).unwrap();
    assert_eq!(site.forte("logs 1").finish().exits(125).stdout, "node1\n");
    fs::write(&path, &stored[..text]).unwrap();
    assert_only_node2_is_missing(&site, "unreadable");
}

#[test]
fn a_node_that_is_lost_and_then_comes_back_empty_is_missed() {
    let site = with_ended_jobs();
    Site::kill(&site.agent("node2"));
    wait_until("node2 to be lost", || site.agent("node2")["state"] == "lost");
    assert_only_node2_is_missing(&site, "unreachable");
    site.forte("node remove node2").finish().ok();
    let _ = fs::remove_dir_all(site.path("cluster/node2"));
    site.forte("cluster up cluster --nodes 2").finish().ok();
    assert_only_node2_is_missing(&site, "expired");
}

#[test]
fn a_restored_cluster_misses_the_output_that_a_backup_lacks() {
    let site = with_ended_jobs();
    site.run("-n 1", "echo failing; exit 3").finish().exits(3);
    site.forte("cluster backup saved").finish().ok();
    site.forte("cluster down").finish().ok();
    site.forte("cluster restore saved restored --nodes 2 --ports 2070-2079").finish().ok();
    site.forte("logs 1 --cluster restored").finish().exits(125).says("gone from the node");
    site.forte("attach 3 --cluster restored").finish().exits(3).says("gone from the node");
    assert_eq!(site.forte("logs 2 --cluster restored").finish().ok().stderr, "");
}

#[test]
fn output_that_went_with_a_node_that_the_job_survived_is_named_and_fails_nothing() {
    let site = Site::cluster_with("--nodes 2 --slots 1 --node-timeout 2");
    let script = "echo $FORTE_ATTEMPT; [ $FORTE_ATTEMPT = 1 ] || exec sleep 600";
    let running = site.run("-n 1 --max-restarts 1 --lease 2", script).start();
    running.wait_for_stdout("0", 1);
    Site::kill(&site.agent("node1"));
    assert_eq!(running.finish().ok().says("gone with the node").stdout, "0\n1\n");
    assert_eq!(site.forte("logs 1").finish().ok().says("gone with the node").stdout, "1\n");
}
