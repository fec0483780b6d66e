//! `forte cluster up`, `status` and `down` on loopback.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use serde_json::Value;

use crate::support::*;

fn pids(status: &Value) -> Vec<u64> {
    let members = ["servers", "nodes"].iter().flat_map(|kind| status[kind].as_array().unwrap());
    members.map(|member| member["pid"].as_u64().unwrap()).collect()
}

#[test]
fn a_new_cluster_is_ready_when_up_returns() {
    let site = Site::cluster(3, 4);
    let status = site.json("cluster status");
    assert!(status["leader"].is_u64(), "{status}");
    for (index, endpoint) in site.endpoints().iter().enumerate() {
        assert!(endpoint.starts_with("http://127.0.0.1:"));
        assert_eq!(status["servers"][index]["id"], index + 1);
        assert_eq!(status["servers"][index]["endpoint"], *endpoint);
        assert_eq!(status["servers"][index]["up"], true);
        assert_eq!(status["nodes"][index]["name"], format!("node{}", index + 1));
        assert_eq!(status["nodes"][index]["state"], "up");
        assert_eq!(status["nodes"][index]["slots"], 4);
    }
    assert_eq!(pids(&status).len(), 6);
    let done = site.run("-n 3 --map-by node", "echo $FORTE_NODE").finish().ok();
    assert_eq!(done.sorted_lines(), ["node1", "node2", "node3"]);
}

#[test]
fn only_the_owner_can_read_a_cluster_and_no_command_line_shows_its_token() {
    fn check(path: &Path) {
        let Ok(metadata) = fs::symlink_metadata(path) else { return };
        if metadata.is_dir() || metadata.is_file() {
            assert_eq!(metadata.permissions().mode() & 0o077, 0, "{}", path.display());
        }
        fs::read_dir(path).into_iter().flatten().flatten().for_each(|entry| check(&entry.path()));
    }
    let site = Site::cluster(1, 1);
    site.run("-n 1", "echo spooled").finish().ok();
    assert!(site.path("cluster/cluster.json").exists());
    check(&site.path("cluster"));
    for pid in pids(&site.json("cluster status")) {
        assert!(
            !fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains(&site.token())
        );
    }
}

#[test]
fn up_restarts_only_what_is_down() {
    let site = Site::cluster(2, 1);
    let before = site.json("cluster status");
    Site::kill(&before["servers"][1]);
    Site::kill(&before["nodes"][0]);
    wait_until("the server to show as down", || {
        site.forte("cluster status --json").finish().json()["servers"][1]["up"] == false
    });
    site.revive();
    let after = site.json("cluster status");
    let kept: Vec<_> =
        pids(&before).iter().zip(pids(&after)).map(|(old, new)| *old == new).collect();
    assert_eq!(kept, [true, false, true, false, true]);
    site.forte("run -n 2 true").finish().ok();
}

#[test]
fn down_leaves_nothing_running_and_up_brings_back_the_history() {
    let site = Site::cluster(2, 2);
    let client = site.run("-n 4", "trap '' TERM; echo ready; exec sleep 600").start();
    client.wait_for_stdout("ready", 4);
    site.forte("cluster down").finish().ok();
    assert_ne!(client.finish().status, 0);
    wait_until("the last helper process to go", || site.processes().is_empty());
    site.forte("cluster down").finish().ok();
    site.run("-n 1", "true").finish().exits(125).says("has been taken down; `forte cluster up");
    let status = site.forte("cluster status --json").finish().exits(125).json();
    assert_eq!((&status["leader"], &status["servers"][0]["up"]), (&Value::Null, &false.into()));

    site.revive();
    assert_eq!(site.json("status 1")["state"], "cancelled");
    assert_eq!(site.detach("-n 4", "true"), 2);
}

#[test]
fn a_client_that_misses_its_result_is_told_that_the_cluster_was_taken_down() {
    let site = Site::cluster(1, 1);
    let client = site.run("-n 1", "echo ready; exec sleep 600").start();
    client.wait_for_stdout("ready", 1);
    site.json("cluster status")["servers"].as_array().unwrap().iter().for_each(Site::kill);
    site.forte("cluster down").finish().ok();
    client.finish().exits(125).says("the cluster was taken down");
}

#[test]
fn down_ends_the_jobs_of_a_cluster_that_has_lost_its_servers_and_agents() {
    let site = Site::cluster(1, 2);
    site.wait_for_state(site.detach("-n 2", "exec sleep 600"), "running");
    let status = site.json("cluster status");
    status["servers"].as_array().unwrap().iter().chain([&status["nodes"][0]]).for_each(Site::kill);
    site.forte("cluster down").finish().ok();
    wait_until("nothing to be left", || site.processes().is_empty());
}

#[test]
fn up_adds_nodes_but_overwrites_no_file_and_keeps_the_number_of_servers() {
    let site = Site::cluster_with("--servers 1 --nodes 1 --slots 1");
    site.write("cluster.json", "mine");
    site.forte("cluster up .").finish().exits(2).says("in the way");
    assert_eq!(site.read("cluster.json"), "mine");
    site.forte("cluster up cluster --servers 3").finish().exits(2).says("1 server");
    site.forte("cluster up cluster --servers 1 --nodes 2").finish().ok();
    site.forte("run -n 2 true").finish().ok();
}

#[test]
fn a_server_that_cannot_start_is_quoted() {
    let site = Site::cluster_with("--servers 1 --nodes 1 --slots 1");
    site.forte("cluster down").finish().ok();
    let _squatter = std::net::TcpListener::bind(&site.endpoints()[0]["http://".len()..]).unwrap();
    site.forte("cluster up cluster").finish().exits(125).says("server1").says("in use");
}

#[test]
fn a_wrong_token_or_an_unknown_job_gives_a_clear_error_and_harms_nothing() {
    let site = Site::cluster(1, 1);
    for command in ["status", "wait", "attach", "logs", "cancel", "procs"] {
        site.forte(&format!("{command} 99")).finish().exits(2).says("99");
    }
    let error = site.forte("status 99 --json").finish().exits(2).json();
    assert!(error["error"]["code"].is_string() && error["error"]["message"].is_string());

    fs::create_dir(site.path("copy")).unwrap();
    site.write("copy/cluster.json", site.read("cluster/cluster.json").replace(&site.token(), "x"));
    site.forte("run --cluster copy -n 1 true").finish().exits(2).says("token");
    site.forte("jobs --cluster nowhere").finish().exits(2).says("forte cluster up nowhere");
    assert_eq!(site.detach("-n 1", "true"), 1);
}
