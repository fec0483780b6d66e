//! A job outlives its leader, its client and, for a while, every server.

use serde_json::Value;

use crate::support::*;

/// Four ranks over two nodes. Each notes its start, talks until the file `go` exists, and exits.
const RANKS: &str = "-n 4 --map-by node --keep-going";
const SCRIPT: &str = r#"
    echo $$ >> started.$FORTE_RANK
    n=0
    until [ -e go ]; do echo "$FORTE_RANK $n"; n=$((n + 1)); sleep 0.02; done
    echo "$FORTE_RANK $n end"
    [ $FORTE_RANK != 3 ] || exit 42"#;

/// A cluster, and a subscriber that follows it from the start.
struct Scene {
    subscriber: Running,
    site: Site,
}

impl Scene {
    fn new() -> Self {
        let site = Site::cluster(2, 2);
        // Only the leader goes first in its list, so that the subscriber must resume elsewhere.
        let leader = site.leader()["endpoint"].as_str().unwrap().to_owned();
        let mut endpoints = site.endpoints();
        endpoints.sort_by_key(|endpoint| *endpoint != leader);
        let mut events = site.forte("events --after 0 --json");
        events.env_remove("FORTE_CLUSTER").env("FORTE_ENDPOINTS", endpoints.join(","));
        let subscriber = events.env("FORTE_TOKEN", site.token()).start();
        subscriber.wait_for_stdout("\n", 1);
        Self { subscriber, site }
    }

    fn wait_until_ranks_run(&self) {
        let started = |rank| self.site.read(&format!("started.{rank}")).ends_with('\n');
        wait_until("the ranks to start", || (0..4).all(started));
    }

    fn let_ranks_exit(&self) {
        self.site.write("go", "");
    }

    /// Checks every promise, given what `run` or `attach` came to.
    #[track_caller]
    fn verify(self, client: Finished) {
        let client = client.exits(42);
        let procs = self.site.json("procs 1");
        for rank in 0..4 {
            let pid = &procs["procs"][rank]["pid"];
            let starts = self.site.read(&format!("started.{rank}"));
            assert_eq!(starts, format!("{pid}\n"), "rank {rank} ran once, under its recorded pid");

            let prefix = format!("{rank} ");
            let lines: Vec<_> =
                client.stdout.lines().filter_map(|line| line.strip_prefix(&prefix)).collect();
            let last = lines.len() - 1;
            let counted = (0..last).map(|n| n.to_string()).chain([format!("{last} end")]);
            assert_eq!(lines, counted.collect::<Vec<_>>(), "rank {rank}'s output is complete");
        }
        assert_eq!(self.site.json("jobs")["jobs"].as_array().unwrap().len(), 1);

        let resumed = until_the_job_ends(&self.subscriber);
        let seqs: Vec<_> = resumed.iter().map(|event| event["seq"].as_u64().unwrap()).collect();
        assert_eq!(seqs, (1..=seqs.len() as u64).collect::<Vec<_>>());
        let afresh = self.site.forte("events --after 0 --json").start();
        assert_eq!(resumed, until_the_job_ends(&afresh));
        let opened = resumed.iter().filter(|event| event["type"] == "gate.opened");
        let gates: Vec<_> = opened.map(|event| &event["gate"]).collect();
        assert_eq!(gates, ["mapped", "launched", "terminated"]);
    }
}

fn until_the_job_ends(subscriber: &Running) -> Vec<Value> {
    wait_for("the subscriber to see the end", || {
        let text = subscriber.stdout();
        let events = text.lines().map_while(|line| serde_json::from_str(line).ok());
        let mut events: Vec<Value> = events.collect();
        events.truncate(events.iter().position(|event| event["type"] == "job.ended")? + 1);
        Some(events)
    })
}

#[test]
fn an_acknowledged_job_runs_once_though_its_leader_dies_at_once() {
    let scene = Scene::new();
    let leader = scene.site.leader();
    assert_eq!(scene.site.detach(RANKS, SCRIPT), 1);
    Site::kill(&leader);
    let client = scene.site.forte("attach 1").start();
    scene.wait_until_ranks_run();
    scene.let_ranks_exit();
    scene.verify(client.finish());
}

#[test]
fn a_job_submitted_during_an_election_runs_once() {
    let scene = Scene::new();
    let leader = scene.site.leader();
    let client = scene.site.run(RANKS, SCRIPT).start();
    Site::kill(&leader);
    scene.wait_until_ranks_run();
    scene.let_ranks_exit();
    scene.verify(client.finish());
}

#[test]
fn a_running_job_outlives_one_leader_after_another() {
    let scene = Scene::new();
    let client = scene.site.run(RANKS, SCRIPT).start();
    scene.site.wait_for_state(1, "running");
    for _ in 0..2 {
        scene.site.kill_leader();
        assert_eq!(scene.site.json("status 1")["state"], "running");
        client.wait_for_stdout("\n", client.stdout().lines().count() + 20);
        scene.site.revive();
    }
    scene.let_ranks_exit();
    scene.verify(client.finish());
}

#[test]
fn the_result_arrives_though_the_leader_dies_as_the_ranks_exit() {
    let scene = Scene::new();
    let client = scene.site.run(RANKS, SCRIPT).start();
    scene.wait_until_ranks_run();
    // Frozen, the leader is sent the ranks' exits and takes them to its grave.
    let leader = scene.site.leader();
    signal(leader["pid"].as_u64().unwrap() as u32, Signal::STOP);
    scene.let_ranks_exit();
    let pid = scene.site.read("started.3").trim().parse().unwrap();
    wait_until("a rank to exit", || !is_alive(pid));
    Site::kill(&leader);
    scene.verify(client.finish());
}

#[test]
fn attach_replays_the_output_and_returns_the_status_after_client_and_leader_are_killed() {
    let scene = Scene::new();
    let client = scene.site.run(RANKS, SCRIPT).start();
    client.wait_for_stdout("\n", 20);
    client.signal_group(Signal::KILL);
    scene.site.kill_leader();
    client.finish().exits(-9);

    scene.site.wait_for_state(1, "running");
    let attached = scene.site.forte("attach 1").start();
    attached.wait_for_stdout("\n", 20);
    scene.let_ranks_exit();
    let live = attached.finish();
    let afterwards = scene.site.forte("attach 1").finish().exits(42);
    assert_eq!(afterwards.sorted_lines(), live.sorted_lines());
    scene.verify(live);
}

#[test]
fn a_job_that_ends_while_every_server_is_dead_still_gives_its_result() {
    let scene = Scene::new();
    let site = &scene.site;
    let client = site.run(RANKS, SCRIPT).start();
    scene.wait_until_ranks_run();
    site.forte("node drain node2").finish().ok();
    site.json("cluster status")["servers"].as_array().unwrap().iter().for_each(Site::kill);

    scene.let_ranks_exit();
    let pid = |rank| site.read(&format!("started.{rank}")).trim().parse().unwrap();
    wait_until("the ranks to exit", || !(0..4).map(pid).any(is_alive));
    site.revive();

    assert_ne!(site.json("nodes")["nodes"][1]["state"], "up", "the acknowledged drain is kept");
    scene.verify(client.finish());
}

#[test]
fn servers_and_agents_restart_in_turn_under_a_running_job() {
    let scene = Scene::new();
    let client = scene.site.run(RANKS, SCRIPT).start();
    scene.wait_until_ranks_run();
    let status = scene.site.json("cluster status");
    for member in ["servers", "nodes"].iter().flat_map(|kind| status[kind].as_array().unwrap()) {
        let pid = member["pid"].as_u64().unwrap() as u32;
        signal(pid, Signal::TERM);
        wait_until("a member to stop", || !is_alive(pid));
        scene.site.revive();
    }
    scene.let_ranks_exit();
    scene.verify(client.finish());
}

#[test]
fn a_handler_keeps_its_whole_grace_across_a_change_of_leader() {
    let site = Site::cluster(1, 1);
    let script =
        format!("trap 'echo saving; {AWAIT_GO}; echo saved; exit' TERM; echo ready; {IDLE}");
    let client = site.run("-n 1 --grace 600", &script).start();
    client.wait_for_stdout("ready", 1);
    client.signal(Signal::TERM);
    client.wait_for_stdout("saving", 1);
    site.kill_leader();
    site.leader();
    site.write("go", "");
    assert_eq!(client.finish().exits(143).stdout, "ready\nsaving\nsaved\n");
}
