//! `forte torchrun`, typed on every node.

use super::{PLACE, torchrun};
use crate::support::*;

const C10D: &str = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400 --rdzv-id job";

#[test]
fn each_node_runs_only_its_own_workers_and_needs_no_cluster() {
    let site = Site::standalone();
    let options = "--nnodes 3 --node_rank 1 --nproc_per_node 2 --master_addr 127.0.0.1";
    let done =
        torchrun(&site, options, &format!("{PLACE} $MASTER_ADDR:$MASTER_PORT")).finish().ok();
    assert_eq!(done.sorted_lines(), ["2/6 0/2 1/3 127.0.0.1:29500", "3/6 1/2 1/3 127.0.0.1:29500"]);
    let script = "[ $RANK = 2 ] || { echo from $RANK; exit 7; }";
    let failed = torchrun(&site, &format!("{options} --tag-output"), script).finish();
    assert_eq!(failed.exits(7).says("failed: rank 3 on").stdout, "[1,3]<stdout>: from 3\n");
}

#[test]
fn all_nodes_count_the_same_restarts_and_stop_at_the_limit() {
    let site = Site::cluster(1, 1);
    let script = "n=$TORCHELASTIC_RESTART_COUNT
        echo $RANK $n; echo $MASTER_PORT >> ports.$n
        until [ $(wc -l < ports.$n) = 3 ]; do sleep 0.02; done
        [ $RANK != $n ] || exit 7; exec sleep 600";
    let nodes = [2, 0, 1].map(|rank| {
        let options = format!("--nnodes 3 --node-rank {rank} --master-addr 127.0.0.1");
        (rank, torchrun(&site, &format!("{options} --max-restarts 2"), script).start())
    });
    for (rank, node) in nodes {
        let done =
            node.finish().exits(if rank == 2 { 7 } else { 1 }).says("no restart left: node 2");
        assert_eq!(done.stdout, format!("{rank} 0\n{rank} 1\n{rank} 2\n"));
    }
    let ports = site.read("ports.1");
    assert!(ports.lines().all(|port| Some(port) == ports.lines().next()), "{ports}");
    assert_eq!(site.json("kv list torchrun/")["entries"], serde_json::json!([]));
}

#[test]
fn the_survivors_form_again_whichever_node_is_killed() {
    let site = Site::cluster(1, 1);
    let script = "echo $RANK/$WORLD_SIZE $TORCHELASTIC_RESTART_COUNT $$
        [ $WORLD_SIZE = 2 ] || exec sleep 600";
    let jobs = [0, 1, 2].map(|victim| {
        let options = format!("{C10D}{victim} --nnodes 2:3 --max-restarts 1 --lease 5");
        (victim, [(); 3].map(|()| torchrun(&site, &options, script).start()))
    });
    let jobs = jobs.map(|(victim, nodes)| {
        let mut nodes = Vec::from(nodes);
        nodes.sort_by_cached_key(|node| node.wait_for_stdout("\n", 1));
        nodes.iter().for_each(|node| drop(node.wait_for_stdout("/3 0", 1)));
        let killed = nodes.remove(victim);
        let worker = killed.stdout().trim().rsplit(' ').next().unwrap().parse().unwrap();
        killed.signal(Signal::KILL);
        wait_until("the killed node's worker to go", || !is_alive(worker));
        (victim, nodes)
    });
    for (victim, survivors) in jobs {
        for (rank, node) in survivors.into_iter().enumerate() {
            let done = node.finish().ok().says(&format!("restarting the job: node {victim} ("));
            assert!(done.stdout.contains(&format!("\n{rank}/2 1 ")), "{}", done.stdout);
        }
    }
}

#[test]
fn rank_0_may_outlast_the_other_nodes_every_limit_and_the_leader() {
    let site = Site::cluster(1, 1);
    let options = format!("{C10D} --nnodes 2 --lease 5 --rdzv-conf join_timeout=5");
    let script = "echo started; [ $RANK != 0 ] || { sleep 6; echo saved; }";
    let nodes = [(); 2].map(|()| torchrun(&site, &options, script).start());
    nodes.iter().for_each(|node| drop(node.wait_for_stdout("started", 1)));
    site.kill_leader();
    let mut outputs = nodes.map(|node| node.finish().ok().stdout);
    outputs.sort();
    assert_eq!(outputs, ["started\n", "started\nsaved\n"]);
}

#[test]
fn a_node_that_is_stopped_lets_its_workers_save_and_ends_the_job() {
    let site = Site::cluster(1, 1);
    let script = &format!("trap 'echo saved; exit' TERM; echo started; {IDLE}");
    let nodes = [(); 2].map(|()| torchrun(&site, &format!("{C10D} --nnodes 2"), script).start());
    nodes.iter().for_each(|node| drop(node.wait_for_stdout("started", 1)));
    let [stopped, other] = nodes;
    stopped.signal(Signal::TERM);
    assert_eq!(stopped.finish().exits(143).stdout, "started\nsaved\n");
    assert_eq!(other.finish().exits(1).says("is gone").stdout, "started\nsaved\n");
}

#[test]
fn a_node_that_meets_nobody_or_has_other_terms_says_so() {
    let site = Site::cluster(1, 1);
    let node = |options| torchrun(&site, &format!("{C10D} {options}"), "echo ran");
    node("--nnodes 2 --rdzv-conf join_timeout=0").finish().exits(124).says("waiting for 2 nodes");

    let _first = node("--nnodes 2").start();
    wait_until("a node to join", || site.json("kv list torchrun/")["entries"][0].is_object());
    node("--nnodes 3").finish().exits(2).says("another --nnodes");
}

#[test]
fn a_daemon_lives_on_only_if_the_workers_of_every_node_succeed() {
    let site = Site::cluster(1, 1);
    for ending in ["success", "failure", "kill"] {
        let script = format!(
            "[ $RANK = 0 ] && {{ setsid sleep 601 </dev/null >/dev/null 2>&1 & echo $! $$; exit; }}
            until [ -e {ending} ]; do sleep 0.02; done; [ {ending} = success ]"
        );
        let [first, _second] = [0, 1].map(|rank| {
            let options = format!("--rdzv-id {ending} --rdzv-conf join_timeout=60 --nnodes 2");
            let place = format!("--node-rank {rank} --master-addr 127.0.0.1");
            torchrun(&site, &format!("{options} {place}"), &script).start()
        });
        let daemon = first.wait_for_pids(1)[0];
        wait_until("the first node to finish its part", || {
            site.forte("kv list torchrun/").finish().ok().stdout.contains(",true]")
        });
        assert!(is_alive(daemon));
        if ending == "kill" {
            first.signal(Signal::KILL);
            wait_until("the daemon to go", || !is_alive(daemon));
            continue;
        }
        site.write(ending, "");
        let done = first.finish().exits((ending == "failure").into());
        assert_eq!(is_alive(daemon), ending == "success");
        assert_eq!(done.stderr.contains("`sleep 601`"), ending == "failure", "{done:?}");
    }
}
