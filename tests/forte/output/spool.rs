//! A cluster job's output stays on its nodes, whole, for any server to read.

use std::io::{BufRead, BufReader};

use forte_api::{Client, client::Call};
use forte_registry::net::Dialer;
use serde_json::Value;

use super::{assert_counted, counting};
use crate::support::*;

fn get(site: &Site, path: &str) -> Value {
    let endpoints = site.endpoints().into_iter().map(|url| url.parse().unwrap());
    let client = Client::new(endpoints, Dialer::new(site.token().into()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(client.call(Call::get(path))).unwrap()
}

#[test]
fn logs_replay_filter_and_follow() {
    let site = Site::cluster(2, 2);
    let job = site.detach("-n 4", &format!("echo a$FORTE_RANK; {AWAIT_GO}; echo b$FORTE_RANK"));
    let following = site.forte(&format!("logs {job} --follow --rank 1,3")).start();
    let logs = || site.forte(&format!("logs {job}")).finish().ok();
    wait_until("every first line", || logs().sorted_lines() == ["a0", "a1", "a2", "a3"]);
    site.write("go", "");
    assert_eq!(following.finish().ok().sorted_lines(), ["a1", "a3", "b1", "b3"]);
    assert_eq!(logs().stdout.lines().count(), 8);
}

#[test]
fn http_pages_go_on_from_their_cursor() {
    let site = Site::cluster(2, 1);
    let job = site.detach("-n 2", &counting(10_000));
    let (mut text, mut cursor, mut pages) = (String::new(), String::new(), 0);
    loop {
        let page = get(&site, &format!("/v1/jobs/{job}/output?wait=true{cursor}"));
        text.extend(
            page["entries"].as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap()),
        );
        (cursor, pages) = (format!("&cursor={}", page["cursor"].as_str().unwrap()), pages + 1);
        if page["ended"] == true {
            break;
        }
    }
    assert!(pages > 2);
    assert_counted(text.lines(), 2, 10_000);

    let tail = get(&site, &format!("/v1/jobs/{job}/output?rank=1&tail=1000"));
    let tail: String =
        tail["entries"].as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap()).collect();
    assert!(tail.len() < 200_000 && tail.starts_with("1 ") && tail.ends_with("10000\n"));
}

#[test]
fn an_attached_reader_that_is_far_behind_loses_nothing_with_its_server() {
    let site = Site::cluster(1, 1);
    let (reader, writer) = std::io::pipe().unwrap();
    let running = site.run("-n 1", &counting(450_000)).stdout(writer).start();
    site.wait_for_state(1, "succeeded");
    // Whichever server is passing the output on dies with some of it in its buffers.
    for server in site.json("cluster status")["servers"].as_array().unwrap() {
        Site::kill(server);
        site.revive();
    }
    assert_counted(BufReader::new(reader).lines().map(Result::unwrap).take(450_000), 1, 450_000);
    assert_eq!(running.finish().ok().stderr, "");
}

#[test]
fn a_noisy_rank_pushes_out_nothing_whatever_becomes_of_the_agent() {
    let site = Site::cluster(1, 2);
    let script = format!(
        "if [ $FORTE_RANK = 1 ]; then echo only line; touch said; else {AWAIT_GO}; {}; touch done; fi",
        counting(750_000)
    );
    let job = site.detach("-n 2", &script);
    wait_until("the quiet rank", || site.path("said").exists());
    Site::kill(&site.agent("node1"));
    site.write("go", "");
    wait_until("the noisy rank", || site.path("done").exists());
    site.revive();
    site.wait_for_state(job, "succeeded");
    Site::kill(&site.agent("node1"));
    site.revive();

    let logs = site.forte(&format!("logs {job}")).finish().ok();
    let noisy = logs.stdout.strip_prefix("only line\n").unwrap();
    assert_counted(noisy.lines(), 1, 750_000);
}

#[test]
fn a_run_that_is_stopped_for_longer_than_its_claim_lasts_loses_nothing() {
    let site = Site::cluster(1, 1);
    let script = format!("echo 0 1; {AWAIT_GO}; {} | tail -n +2", counting(400_000));
    let running = site.run("-n 1", &script).start();
    running.wait_for_stdout("0 1", 1);
    running.signal(Signal::STOP);
    site.write("go", "");
    site.wait_for_state(1, "succeeded");
    // A new agent knows of no reader, as if this one had been silent for long.
    Site::kill(&site.agent("node1"));
    site.revive();
    running.signal(Signal::CONT);
    assert_counted(running.finish().ok().stdout.lines(), 1, 400_000);
}

#[test]
fn an_agents_limit_on_the_size_of_files_costs_no_output() {
    let site = Site::cluster(1, 1);
    Site::kill(&site.agent("node1"));
    site.shell("ulimit -f 70000; forte cluster up cluster").finish().ok();
    let job = site.detach("-n 1", &counting(200_000));
    assert_counted(site.forte(&format!("attach {job}")).finish().ok().stdout.lines(), 1, 200_000);
}

#[test]
fn output_is_deleted_with_its_jobs_history() {
    let site = Site::cluster_with("--nodes 1 --retain-age 2s");
    site.run("-n 1", "echo old").finish().ok();
    let spool = site.path("cluster/node1/state/output/1.0");
    wait_until("the spool to go", || !spool.exists());
    assert_eq!(site.json("jobs")["jobs"], serde_json::json!([]));
}

#[test]
fn output_of_every_attempt_comes_in_order() {
    everywhere(|site| {
        let script = "echo $FORTE_ATTEMPT; [ $FORTE_ATTEMPT = 2 ]";
        let ran = site.spread(1, "--max-restarts 2 --restart-backoff 0", script).finish().ok();
        assert_eq!(ran.stdout, "0\n1\n2\n");
    });
}
