//! Child jobs, names, connections between jobs, and sessions.

use super::scenario;
use crate::support::*;

pub fn spawned_programs_form_a_child_job(mpi: Mpi) {
    everywhere(|site| {
        let done = scenario(site, mpi, "-n 2 --map-by node", "spawn").finish().ok();
        let lines = done.sorted_lines();
        let lines: Vec<_> = lines.iter().filter_map(|line| line.split(", on ").next()).collect();
        let expected = [
            "child 0 of 2, app 0, first word, among 4",
            "child 1 of 2, app 1, second, among 4",
            "parent among 4",
            "parent among 4",
        ];
        assert_eq!(lines, expected);
        if site.is_cluster() {
            assert_eq!(site.wait_for_state(2, "succeeded")["parent"], 1);
        }
    });
}

pub fn children_go_on_from_the_bookmark_unless_given_hosts(mpi: Mpi) {
    let site = Site::cluster(3, 4);
    let nodes = |info: &str| {
        let done =
            scenario(&site, mpi, "-n 2 --map-by node", &format!("spawn {info}")).finish().ok();
        let lines = done.sorted_lines();
        lines
            .iter()
            .filter_map(|line| Some(line.split_once(", on ")?.1))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(nodes(""), "node2 node2");
    assert_eq!(nodes("host node3"), "node3 node3");
}

pub fn a_spawn_that_cannot_start_is_an_error(mpi: Mpi) {
    let done = scenario(&Site::standalone(), mpi, "-n 1", "spawn-missing").finish();
    assert_eq!(done.ok().says("no-such-program").stdout, "spawn refused\n");
}

pub fn names_are_published_once_and_withdrawn(mpi: Mpi) {
    let done = scenario(&Site::standalone(), mpi, "-n 1", "names").finish().ok();
    assert_eq!(done.stdout, "refused ok refused pacific ok refused\n");
}

pub fn separate_jobs_connect_through_a_name_that_outlives_a_leader(mpi: Mpi) {
    let site = Site::cluster(2, 2);
    // With more transports, a UCX address does not fit in an MPICH port name. UCX also
    // warns on stdout about MPICH's own leftovers.
    let options = |ranks| format!("-n {ranks} -x UCX_TLS=tcp -x UCX_LOG_LEVEL=error");
    let server = scenario(&site, mpi, &options(1), "serve").start();
    server.wait_for_stdout("published", 1);
    site.kill_leader();
    let client = scenario(&site, mpi, &options(2), "join").finish().ok();
    assert_eq!(client.stdout, "client among 3\n".repeat(2));
    assert_eq!(server.finish().ok().stdout, "published\nserver among 3\n");
    site.forte("kv get mpi/service").finish().exits(2);
}

pub fn sessions_form_groups_without_a_world(mpi: Mpi) {
    everywhere(|site| {
        let options = if site.is_cluster() { "-n 3 --host node1:2,node2:1" } else { "-n 3" };
        let done = scenario(site, mpi, options, "sessions").finish().ok();
        assert_eq!(done.sorted_lines(), ["0: 2 of 3", "1: 1 of 3", "2: 2 of 3"]);
    });
}
