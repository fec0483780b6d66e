//! Jobs side by side on a cluster, and the steps of one job.

use forte_statemachine::CpuSet;
use serde_json::{Value, json};

use super::{AFFINITY, own_cpus};
use crate::support::*;

/// Runs until its job is cancelled.
const STAY: &str = "sleep 600";

fn waiting(site: &Site, job: u64) -> String {
    wait_for("the job to say why it waits", || {
        site.json(&format!("status {job}"))["waiting"].as_str().map(String::from)
    })
}

fn cancel(site: &Site, job: u64) {
    site.forte(&format!("cancel {job}")).finish().ok();
    site.wait_for_state(job, "cancelled");
}

#[test]
fn a_job_that_does_not_fit_yet_waits_in_order_and_says_why() {
    let site = Site::cluster(2, 2);
    let first = site.detach("-n 3", STAY);
    let large = site.detach("-n 4", "echo large >> order");
    let small = site.detach("-n 1", "echo small >> order");
    assert!(waiting(&site, large).contains("waiting for other jobs"));
    site.wait_for_state(first, "running");
    assert_eq!(site.json(&format!("status {small}"))["state"], "pending");

    cancel(&site, first);
    site.wait_for_state(small, "succeeded");
    assert_eq!(site.read("order"), "large\n".repeat(4) + "small\n");
}

#[test]
fn a_job_that_can_never_fit_is_refused_at_once_even_on_a_busy_cluster() {
    let site = Site::cluster(2, 2);
    site.detach("-n 4", STAY);
    for (options, says) in [
        ("-n 5", "5 needed, 4 free"),
        ("--host node1:2 -n 3", "3 needed, 2 free"),
        ("-n 1 --gpus-per-rank 1", "not enough free gpu"),
        ("-n 1 --cpus-per-rank 9999", "not enough free CPUs"),
    ] {
        site.run(options, "true").finish().exits(2).says(says);
    }
    let refusal = site.run("--json -n 5", "true").finish().exits(2).json();
    assert_eq!(refusal["error"]["code"], "not-enough-slots");
    assert_eq!(site.run("-n 5 --oversubscribe", "echo").finish().ok().stdout, "\n".repeat(5));
}

#[test]
fn jobs_share_a_node_but_not_its_bound_cpus_or_node_ranks() {
    let count = own_cpus().len().min(4);
    let site = Site::cluster(1, count + 2);
    let bound =
        format!("-n 1 --use-hwthread-cpus --cpu-set 0-{} --bind-to core:ordered", count - 1);
    let script = format!("echo $({AFFINITY}) $OMPI_COMM_WORLD_NODE_RANK >> seen; {STAY}");
    let jobs: Vec<u64> = (0..count).map(|_| site.detach(&bound, &script)).collect();
    wait_until("every job to start", || site.read("seen").lines().count() == jobs.len());
    let seen = site.read("seen");
    for column in [1, 2] {
        let values =
            seen.lines().map(|line| line.split(' ').nth(column).unwrap().parse::<u32>().unwrap());
        assert_eq!(values.collect::<CpuSet>().len(), count, "{seen}");
    }

    site.run("-n 1", "true").finish().ok();
    let late = site.detach(&bound, "true");
    assert!(waiting(&site, late).contains("cores"));
    cancel(&site, jobs[0]);
    site.wait_for_state(late, "succeeded");
}

#[test]
fn each_rank_gets_gpus_that_no_other_has() {
    let site = Site::cluster_with("--nodes 2 --slots 8 --resource gpu=3");
    let holder = site.detach("-n 1 --gpus-per-rank 1", STAY);
    site.wait_for_state(holder, "running");
    let script = "echo $FORTE_NODE $CUDA_VISIBLE_DEVICES $ROCR_VISIBLE_DEVICES";
    let ran =
        site.run("-n 2 --gpus-per-rank 2", script).env("CUDA_VISIBLE_DEVICES", "0,1,2").finish();
    assert_eq!(ran.ok().sorted_lines(), ["node1 1,2 1,2", "node2 0,1 0,1"]);

    let all = site.detach("-n 6 --gpus-per-rank 1", "true");
    assert!(waiting(&site, all).contains("devices"));
    cancel(&site, holder);
    site.wait_for_state(all, "succeeded");
}

#[test]
fn standalone_ranks_share_out_the_gpus_that_the_launcher_was_given() {
    let site = Site::standalone();
    let mut run = site.run("-n 2 --gpus-per-rank 1", "echo $FORTE_RANK $CUDA_VISIBLE_DEVICES");
    assert_eq!(run.env("CUDA_VISIBLE_DEVICES", "5,2").finish().ok().sorted_lines(), ["0 5", "1 2"]);
    let mut run =
        site.run("-n 2 --resource fpga=4 --resource-per-rank fpga=2", "echo $FORTE_RESOURCE_FPGA");
    assert_eq!(run.finish().ok().sorted_lines(), ["0,1", "2,3"]);
}

#[test]
fn a_drained_node_keeps_its_jobs_and_gets_no_more_until_it_is_resumed() {
    let site = Site::cluster(2, 2);
    let running = site.detach("-n 1", STAY);
    site.wait_for_state(running, "running");
    site.forte("node drain node1").finish().ok();
    assert_eq!(site.run("-n 1", "echo $FORTE_NODE").finish().ok().stdout, "node2\n");
    let wide = site.detach("-n 3", "true");
    assert!(waiting(&site, wide).contains("node1 (drained)"));
    site.forte("node resume node1").finish().ok();
    site.wait_for_state(wide, "succeeded");
    assert_eq!(site.json(&format!("status {running}"))["state"], "running");
}

#[test]
fn a_job_without_a_size_waits_for_every_host_that_it_names() {
    let site = Site::cluster(2, 1);
    site.forte("node drain node1").finish().ok();
    let job = site.detach("--host node1,node2", "test $FORTE_SIZE = 2");
    assert!(waiting(&site, job).contains("node1 (drained)"));
    site.forte("node resume node1").finish().ok();
    site.wait_for_state(job, "succeeded");
}

#[test]
#[ignore = "needs curl"]
fn the_api_stops_a_job_after_each_step_and_shows_its_plan_and_maps() {
    let site = Site::cluster(2, 2);
    let call = |path: &str, body: Option<Value>| {
        let mut curl = site.command("curl");
        curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "--oauth2-bearer", &site.token()]);
        curl.args(body.iter().flat_map(|body| ["--json".into(), body.to_string()]));
        curl.arg(format!("{}/v1/{path}", site.endpoints()[0])).finish().ok().json()
    };
    let plan =
        json!({"hosts": [{"name": "node2"}, {"name": "node1"}], "policy": {"mapper": "balanced"}});
    let apps = json!([{"argv": ["touch", site.path("ran")], "procs": 3}]);
    let id = call("jobs", Some(json!({"apps": apps, "plan": plan, "stop_after": "create"})))["id"]
        .take();
    let used = || call("nodes/node2/map", None)["jobs"].as_array().unwrap().len();
    let advance = |step: &str| {
        call(&format!("jobs/{id}/advance"), Some(json!({"to": step})));
        wait_until(step, || call(&format!("jobs/{id}"), None)["step"] == step);
    };

    assert_eq!(used(), 0);
    advance("allocate");
    let blocked = site.detach("-n 2", "true");
    waiting(&site, blocked);
    advance("map");
    assert_eq!(super::nodes(&call(&format!("jobs/{id}/map"), None)), "node2 node2 node1");
    let stored = call(&format!("jobs/{id}/plan"), None);
    assert_eq!((&stored["plan"], &stored["mapper"]), (&plan, &json!("balanced")));
    assert!(used() == 1 && !site.path("ran").exists());
    advance("terminate");
    assert!(site.path("ran").exists());
    assert_eq!(site.json(&format!("status {blocked}"))["state"], "pending");
    advance("deallocate");
    site.wait_for_state(blocked, "succeeded");
    assert_eq!(used(), 0);
}
