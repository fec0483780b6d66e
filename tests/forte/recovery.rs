//! Jobs that restart, whole or rank by rank, and nodes that go away and come back.

use crate::support::*;

const WHERE: &str = "echo $FORTE_ATTEMPT $FORTE_RANK $FORTE_NODE";

/// Nodes of one slot, which are lost after 3 s of silence.
fn cluster(nodes: u32) -> Site {
    Site::cluster_with(&format!("--nodes {nodes} --slots 1 --node-timeout 3"))
}

/// Silences a node, as a cut cable would, and returns its agent's process id.
fn silence(site: &Site, node: &str) -> u32 {
    let agent = site.agent(node)["pid"].as_u64().unwrap() as u32;
    signal(agent, Signal::STOP);
    agent
}

fn wait_for_node(site: &Site, node: &str, state: &str) {
    wait_until(&format!("{node} to be {state}"), || site.agent(node)["state"] == state);
}

#[test]
fn every_rank_sees_the_same_count_and_node_and_the_limit_holds() {
    let script = format!(
        "{WHERE}; forte gate wait up; [ $FORTE_RANK = $FORTE_ATTEMPT ] && exit 7; \
         exec sleep 600"
    );
    let finished = cluster(3).run("-n 3 --max-restarts 2", &script).finish().exits(7);
    let rank = |attempt, rank| format!("{attempt} {rank} node{}", rank + 1);
    let expected: Vec<_> =
        (0..3).flat_map(|attempt| [0, 1, 2].map(|it| rank(attempt, it))).collect();
    assert_eq!(finished.sorted_lines(), expected);
}

#[test]
fn a_new_attempt_sees_nothing_of_the_last_and_the_last_can_write_no_more() {
    everywhere(|site| {
        let script = r#"
            if [ $FORTE_ATTEMPT = 0 ]; then
                forte kv put $FORTE_SEGMENT/address old >/dev/null
                echo $FORTE_TOKEN > token; echo $FORTE_SEGMENT > segment
                forte gate wait up; exit 1
            fi
            forte kv get $FORTE_SEGMENT/address || forte kv get $(cat segment)/address || echo no key
            forte status $FORTE_JOB --json | grep -q '"up"' || echo no gate
            FORTE_CLUSTER= FORTE_TOKEN=$(cat token) forte kv put shared/late 1 || echo refused"#;
        let finished = site.run("-n 1 --max-restarts 1", script).finish().ok();
        assert_eq!(finished.stdout, "no key\nno gate\nrefused\n");
    });
}

#[test]
fn a_restart_goes_on_under_the_next_leader() {
    let site = cluster(2);
    let script = format!(
        "[ $FORTE_ATTEMPT = 1 ] && exec {WHERE}
         trap 'echo stopping; {AWAIT_GO}; exit' TERM
         forte gate wait up; [ $FORTE_RANK = 0 ] && exit 1; {IDLE}"
    );
    let running = site.run("-n 2 --max-restarts 1 --grace 60", &script).start();
    running.wait_for_stdout("stopping", 1);
    site.kill_leader();
    site.write("go", "");
    assert_eq!(running.finish().ok().sorted_lines(), ["1 0 node1", "1 1 node2", "stopping"]);
}

#[test]
fn a_spare_takes_over_from_a_lost_node_once_its_rank_is_surely_dead() {
    let site = cluster(3);
    let script = format!(
        "flock -n rank$FORTE_RANK sh -c '{WHERE}; [ $FORTE_ATTEMPT = 1 ] || exec sleep 600'"
    );
    let running = site.run("-n 2 --max-restarts 1 --lease 4", &script).start();
    running.wait_for_stdout("node", 2);
    let agent = silence(&site, "node1");
    running.wait_for_stdout("node", 4);
    signal(agent, Signal::CONT);
    let lines = ["0 0 node1", "0 1 node2", "1 0 node3", "1 1 node2"];
    assert_eq!(running.finish().ok().sorted_lines(), lines);
}

#[test]
fn a_job_without_a_size_says_so_when_it_restarts_on_fewer_nodes() {
    let site = cluster(2);
    let running = site.run("--max-restarts 1 --lease 3", &format!("echo up; {AWAIT_GO}")).start();
    running.wait_for_stdout("up", 2);
    let agent = silence(&site, "node2");
    running.wait_for_stderr("changes its size from 2 to 1");
    signal(agent, Signal::CONT);
    site.write("go", "");
    running.finish().ok();
}

#[test]
fn a_shepherd_that_is_stuck_on_a_file_does_not_let_its_rank_outlast_the_lease() {
    let site = cluster(1);
    // Nobody reads this, so a write to it hangs as one to a dead file server would.
    let file = site.path("unread");
    rustix::fs::mkfifoat(rustix::fs::CWD, &file, 0o600.into()).unwrap();
    let _unread = std::fs::File::options().read(true).write(true).open(file).unwrap();

    // The first attempt makes it the output file of the second.
    let script = "[ $FORTE_ATTEMPT = 0 ] && { ln -f unread out/1/rank.0/stdout; exit 1; }; \
                  echo $$ >>pid; exec yes";
    site.detach("-n 1 --max-restarts 2 --lease 3 --output-filename out", script);
    let rank = wait_for("the rank", || site.read("pid").lines().next()?.parse().ok());
    wait_until("the lease to end the rank", || !is_alive(rank));
}

#[test]
fn without_recovery_a_lost_node_fails_the_job_and_is_cleared_when_it_returns() {
    let site = cluster(2);
    let running = site.run("-n 2", "echo $$; exec sleep 600").start();
    let ranks = running.wait_for_pids(2);
    let agent = silence(&site, "node2");
    running.finish().exits(125).says("rank 1 on node2");
    assert!(ranks.iter().any(|rank| is_alive(*rank)), "a cut-off node keeps its ranks");

    let waiting = site.run("-n 2", "true").start();
    waiting.wait_for_stderr("node2 (lost)");
    signal(agent, Signal::CONT);
    waiting.finish().ok();
    wait_until("the stale rank to go", || !ranks.iter().any(|rank| is_alive(*rank)));
}

#[test]
fn a_rank_restarts_in_place_and_then_moves_while_its_peer_runs_on() {
    let script = format!(
        "echo $FORTE_RANK $FORTE_RESTARTS $FORTE_NODE
         if [ $FORTE_RANK = 1 ]; then {AWAIT_GO}; else [ $FORTE_RESTARTS = 2 ] && touch go; fi"
    );
    let options = "-n 2 --max-local-restarts 1 --max-global-restarts 1";
    let finished = cluster(3).run(options, &script).finish().ok();
    assert_eq!(finished.sorted_lines(), ["0 0 node1", "0 1 node1", "0 2 node3", "1 0 node2"]);
}

#[test]
fn a_moved_rank_keeps_to_its_hosts_when_constrained_and_leaves_its_fault_group() {
    let site = cluster(4);
    site.write("groups", "node1,node2\nnode3\n");
    for (options, nodes) in [
        ("--host node1,node4 --constrain", "node1\nnode4\n"),
        ("--fault-groups groups", "node1\nnode3\n"),
    ] {
        let options = format!("-n 1 --max-global-restarts 1 {options}");
        let finished = site.run(&options, "echo $FORTE_NODE; [ $FORTE_RESTARTS = 1 ]").finish();
        assert_eq!(finished.ok().sorted_lines(), nodes.lines().collect::<Vec<_>>());
    }
}

#[test]
fn the_rank_of_a_lost_node_moves_until_there_is_nowhere_left() {
    let site = cluster(2);
    let options = "-n 1 --max-global-restarts 1 --lease 3";
    let running =
        site.run(options, "flock -n rank sh -c 'echo $FORTE_NODE; exec sleep 600'").start();
    running.wait_for_stdout("node1", 1);
    let first = silence(&site, "node1");
    running.wait_for_stdout("node2", 1);
    signal(first, Signal::CONT);
    wait_for_node(&site, "node1", "up");
    silence(&site, "node2");
    running.finish().exits(125).says("no healthy node has room for the ranks that ran on node2");
}

#[test]
fn a_continuous_rank_restarts_after_clean_exits_until_it_fails() {
    everywhere(|site| {
        let script = "echo $FORTE_RESTARTS; [ $FORTE_RESTARTS != 2 ] || exit 5";
        assert_eq!(site.run("-n 1 --continuous", script).finish().exits(5).stdout, "0\n1\n2\n");
    });
}

#[test]
fn an_outage_longer_than_the_lease_stops_the_job_and_costs_it_no_restart() {
    let site = cluster(1);
    let script = "echo $$; case $FORTE_ATTEMPT in 0) exec sleep 600;; 1) exit 1;; esac";
    let running = site.run("-n 1 --max-restarts 1 --lease 3", script).start();
    let rank = running.wait_for_pids(1)[0];
    site.json("cluster status")["servers"].as_array().unwrap().iter().for_each(Site::kill);
    wait_until("the lease to end the rank", || !is_alive(rank));
    site.revive();
    assert_eq!(running.finish().ok().sorted_lines().len(), 3);
}

#[test]
fn jobs_keep_off_a_node_whose_agent_has_gone_and_wait_if_they_need_it() {
    let site = Site::cluster_with("--nodes 2 --slots 1 --node-timeout 10m");
    Site::kill(&site.agent("node1"));
    // The leader may place a job before it has read the end of the link.
    wait_until("a job to avoid node1", || {
        let job = site.detach("-n 1 --stop-after map", "true");
        let node = wait_for("a map", || {
            site.json(&format!("procs {job}"))["procs"][0]["node"].as_str().map(String::from)
        });
        site.forte(&format!("cancel {job}")).finish().ok();
        node == "node2"
    });
    let running = site.run("-n 2", "echo $FORTE_NODE").start();
    running.wait_for_stderr("waiting for nodes: node1 (not connected)");
    site.revive();
    assert_eq!(running.finish().ok().sorted_lines(), ["node1", "node2"]);
}

#[test]
fn a_job_waits_for_a_node_that_is_late_and_names_it() {
    let site = cluster(1);
    site.run("--host nod2 --startup-timeout 0.2", "true")
        .finish()
        .exits(2)
        .says("no node named nod2");
    let running = site.run("--host node1,node2", "echo $FORTE_NODE").start();
    running.wait_for_stderr("waiting for node node2");
    site.forte("cluster up cluster --nodes 2 --slots 1").finish().ok();
    assert_eq!(running.finish().ok().sorted_lines(), ["node1", "node2"]);
}

#[test]
#[ignore = "needs Debian's MPICH and Open MPI"]
fn an_mpi_job_is_told_to_restart_whole() {
    for mpi in Mpi::DEBIAN {
        let site = Site::standalone();
        let mut command = site.forte("run -n 2 --max-local-restarts 1");
        command.arg(mpi.check()).finish().exits(2).says("use --max-restarts");
    }
}

mod slow {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    #[ignore = "needs ten minutes of every core"]
    fn busy_cores_cost_no_node_its_jobs() {
        let spinners = 6 * std::thread::available_parallelism().unwrap().get();
        let site = Site::cluster(3, spinners as u32);
        let options = format!("-n {spinners} --map-by node --max-restarts 1");
        let busy = site.run(&options, "echo $FORTE_ATTEMPT; until [ -e go ]; do :; done").start();
        let (begun, mut jobs) = (Instant::now(), 0);
        while begun.elapsed() < Duration::from_mins(10) {
            site.run("-n 3 --map-by node", "forte gate wait met; sleep 0.5").finish().ok();
            jobs += 1;
        }
        site.write("go", "");
        assert_eq!(busy.finish().ok().stdout, "0\n".repeat(spinners));
        eprintln!("{jobs} jobs ran beside {spinners} ranks that spun");
    }
}
