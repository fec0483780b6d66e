//! Clusters on hosts that are reached through the mock.

use std::{fs, os::unix::fs::PermissionsExt};

use super::Mock;
use crate::support::*;

fn cluster(hosts: usize) -> Mock {
    let site =
        Mock::new(hosts, "[ ! -e $host.down ] || { echo 'No route to host' >&2; exit 255; }");
    site.forte(&format!("cluster up cluster {} --node-timeout 3", site.options())).finish().ok();
    site
}

fn nodes_of_a_job(site: &Site, cluster: &str) -> String {
    let ran =
        site.run(&format!("--cluster {cluster}"), "forte gate wait all; echo $FORTE_NODE").finish();
    ran.ok().sorted_lines().join(" ")
}

/// A directory with what a client needs, and nothing else.
fn copy_access(site: &Site, to: &str) {
    fs::create_dir(site.path(to)).unwrap();
    for name in ["cluster.json", "ca.pem"] {
        fs::copy(site.path("cluster").join(name), site.path(to).join(name)).unwrap();
    }
}

#[test]
fn two_files_are_enough_to_use_a_cluster_or_to_join_it() {
    let site = cluster(3);
    assert!(site.endpoints().iter().all(|endpoint| endpoint.starts_with("https://")));
    for file in ["ca.pem", "roster.json", "server1/server.json", "agent-h1/agent.json"] {
        assert_eq!(
            fs::metadata(site.path("cluster").join(file)).unwrap().permissions().mode() & 0o777,
            0o600
        );
    }
    for pid in site.processes() {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        assert!(!line.contains(&site.token()));
    }
    copy_access(&site, "copy");
    assert_eq!(nodes_of_a_job(&site, "copy"), "h1 h2 h3");

    let waiting = site
        .run("--cluster copy --host late.lab --startup-timeout 10m", "echo $FORTE_NODE")
        .start();
    waiting.wait_for_stderr("waiting for node late.lab");
    let agent = site.forte("agent copy --name late.lab --slots 1").start();
    assert_eq!(waiting.finish().ok().stdout, "late.lab\n");
    agent.signal(Signal::TERM);
    agent.finish().ok();
    site.forte("cluster down cluster").finish().ok();
    site.is_left_clean();
}

#[test]
fn wrong_tokens_and_certificates_are_refused_and_a_reader_only_reads() {
    let site = cluster(1);
    copy_access(&site, "copy");
    let with_token = |token: &str| {
        site.write(
            "copy/cluster.json",
            site.read("cluster/cluster.json").replace(&site.token(), token),
        );
    };
    with_token(site.forte("--cluster cluster dashboard --token").finish().ok().stdout.trim());
    site.forte("--cluster copy nodes").finish().ok();
    site.run("--cluster copy", "true").finish().exits(2).says("read");
    with_token("0123");
    site.forte("--cluster copy nodes").finish().exits(2).says("token");
    site.forte("agent copy").finish().exits(125).says("the token is wrong");

    with_token(&site.token());
    site.write("copy/ca.pem", forte_registry::net::Authority::generate().unwrap().certificate);
    site.forte("--cluster copy nodes").finish().exits(125).says("not from this cluster's CA");
}

#[test]
fn a_users_files_are_never_replaced_on_any_host() {
    let site = Mock::new(1, "");
    for (file, status) in
        [("lab/ca.pem", 2), ("homes/h1/lab/ca.pem", 125), ("homes/h1/lab/roster.json", 125)]
    {
        fs::create_dir_all(site.path(file).parent().unwrap()).unwrap();
        site.write(file, "mine");
        let ran = site.across("--replicated lab", "true").env("HOME", site.path("")).finish();
        ran.exits(status).says(&format!("{file} is in the way"));
        assert_eq!(site.read(file), "mine");
        fs::remove_file(site.path(file)).unwrap();
    }
}

#[test]
fn hosts_and_servers_come_and_go() {
    let site = cluster(3);
    let admin =
        |arguments: &str| site.forte(&format!("--cluster cluster cluster {arguments}")).finish();
    site.write("h5.down", "");
    admin("up cluster --host h4:1,h5:1").exits(125).says("host h5").says("No route to host");
    admin("up cluster --host h4:1").ok();
    admin("add-server").ok();
    admin("remove-server 1").ok();
    let endpoint = site.endpoints().pop().unwrap();
    wait_until("an agent to learn of the new server", || {
        site.read("cluster/agent-h2/agent.json").contains(&endpoint)
    });
    admin("remove-node h4").exits(2).says("h4 runs a server");
    admin("remove-node h1").ok();
    assert_eq!(nodes_of_a_job(&site, "cluster"), "h2 h3 h4");

    site.write("h3.down", "");
    admin("down").exits(125).says("host h3");
    admin("up cluster").exits(125).says("host h3");
    assert_eq!(nodes_of_a_job(&site, "cluster"), "h2 h3 h4");
    fs::remove_file(site.path("h3.down")).unwrap();
    admin("backup saved").ok();
    admin("down").ok();
    site.is_left_clean();

    admin(&format!("restore saved restored {}", site.options())).ok();
    assert_eq!(site.json("--cluster restored status 1")["state"], "succeeded");
}

#[test]
fn a_replicated_job_outlives_its_client_and_its_cluster_goes_with_its_result() {
    let site = Mock::new(3, "");
    let ran = site.across("--replicated once", "echo $FORTE_NODE; exit 0").finish().ok();
    assert_eq!(ran.sorted_lines(), ["h1", "h2", "h3"]);
    assert!(!site.path("once").exists());

    let script = "echo up; until [ -e go ]; do sleep 0.05; done; echo done; exit 3";
    let running = site.across("--replicated once -n 1", script).start();
    running.wait_for_stdout("up", 1);
    running.wait_for_stderr("run on h[1-3]:\n  forte attach 1 --cluster ");
    running.signal(Signal::KILL);
    site.write("go", "");
    assert_eq!(site.forte("attach 1 --cluster once").finish().exits(3).stdout, "up\ndone\n");
    assert!(!site.path("once").exists());
    site.is_left_clean();
}
