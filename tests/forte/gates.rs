//! Users' gates, and looking back at a job's history.

use std::thread;

use serde_json::{Value, json};

use crate::{
    http::{UNTIL_GO, ended, job, listed, submit, until, until_state},
    support::*,
};

/// A job whose ranks do nothing, so that a test can arrive in their names.
fn idle_job(site: &Site, procs: u32) -> String {
    let path = submit(&site.http(), &job(site, procs, UNTIL_GO));
    until_state(&site.http(), &path, "running");
    path
}

#[test]
fn no_rank_leaves_a_round_before_all_have_entered_it() {
    everywhere(|site| {
        let script =
            "for round in 1 2 3 4; do echo $round >> log; forte gate wait step || exit; done";
        site.run("-n 3 --oversubscribe", script).finish().ok();
        assert_eq!(site.read("log").replace('\n', ""), "111222333444");
    });
}

#[test]
fn each_rank_is_handed_that_rounds_data_from_everyone() {
    everywhere(|site| {
        let script = "forte gate wait swap --data \"host $FORTE_RANK\" && forte gate wait swap --data $FORTE_RANK";
        let run = site.run("-n 2 --oversubscribe", script).finish().ok();
        let (first, second) = (r#"{"0":"host 0","1":"host 1"}"#, r#"{"0":0,"1":1}"#);
        assert_eq!(run.sorted_lines(), [first, first, second, second]);
    });
}

#[test]
fn a_gate_fails_at_once_when_a_missing_rank_has_exited_and_names_it() {
    everywhere(|site| {
        let script = "[ $FORTE_RANK = 1 ] || forte gate wait all";
        site.run("-n 2 --oversubscribe", script)
            .finish()
            .exits(1)
            .says("gate all cannot open: missing rank 1 on ");
    });
}

#[test]
fn a_gate_fails_at_its_timeout_and_names_who_is_late() {
    everywhere(|site| {
        let script =
            format!("[ $FORTE_RANK = 0 ] && exec forte gate wait all --timeout 100ms; {UNTIL_GO}");
        let run = site.run("-n 3 --oversubscribe", &script).finish();
        run.exits(124).says("gate all timed out: missing ranks 1 and 2 on ");
    });
}

#[test]
fn status_says_who_is_missing_and_where() {
    let site = Site::cluster(2, 2);
    let id =
        site.detach("-n 4", &format!("[ $FORTE_RANK = 2 ] && {UNTIL_GO}; forte gate wait ready"));
    let sentence = "gate ready: 3 of 4; missing rank 2 on node2, for ";
    wait_until(sentence, || {
        site.forte(&format!("status {id}")).finish().ok().stdout.contains(sentence)
    });
    site.write("go", "");
    site.forte(&format!("wait {id}")).finish().ok();
}

#[test]
fn a_retried_arrival_counts_once_on_any_server_and_after_the_gate_has_opened() {
    let site = Site::cluster(1, 2);
    let path = idle_job(&site, 2);
    let gate = format!("{path}/gates/step%201%2F2/arrive");
    let servers: Vec<_> = site.endpoints().iter().map(|server| site.http_to(server)).collect();
    // Both ranks choose the same key, as copies of one script would.
    let arrive = |server: &Http, rank: u32| {
        server
            .with("Idempotency-Key", "first")
            .post(&gate, json!({"rank": rank, "data": rank}))
            .ok()
    };
    let opened = thread::scope(|scope| {
        let retries: Vec<_> =
            servers.iter().map(|server| scope.spawn(|| arrive(server, 0))).collect();
        until(&servers[0], &path, |job| job["waiting_at"] == "step 1/2");
        let opened = arrive(&servers[0], 1);
        retries.into_iter().for_each(|retry| assert_eq!(retry.join().unwrap(), opened));
        opened
    });
    assert_eq!(
        json!([opened["state"], opened["round"], opened["data"]]),
        json!(["open", 0, {"0": 0, "1": 1}])
    );
    assert_eq!(arrive(&servers[2], 0), opened);
    assert_eq!(servers[1].get(&format!("{path}/gates")).ok()["gates"][2]["round"], 0);
}

#[test]
fn an_arrival_that_makes_no_sense_is_refused() {
    let site = Site::cluster(1, 2);
    let (path, http) = (idle_job(&site, 2), site.http());
    let arrive = |gate, body: &str| http.post(&format!("{path}/gates/{gate}/arrive"), body);
    arrive("g", r#"{"rank":2}"#).refuses(400, "unknown-rank");
    arrive("g", "{}").refuses(400, "invalid-body");
    arrive("launched", r#"{"rank":0}"#).refuses(400, "built-in-gate");
    arrive("a%0Ab", r#"{"rank":0}"#).refuses(400, "invalid-path");
    http.post(&format!("{path}/gates/g/release"), "").refuses(409, "not-held");
    assert_eq!(http.get(&format!("{path}/gates")).ok()["gates"].as_array().unwrap().len(), 3);
}

#[test]
fn a_held_gate_stays_shut_until_it_is_released_from_outside() {
    let site = Site::cluster(1, 2);
    let http = site.http();
    let mut spec = job(&site, 2, "forte gate wait approved && touch passed");
    spec["hold"] = json!(["approved"]);
    let path = submit(&http, &spec);
    let sentence = "gate approved: 2 of 2; held until it is released";
    until(&http, &path, |job| job["explanation"].as_str().unwrap().starts_with(sentence));
    assert!(!site.path("passed").exists());

    site.forte("gate release approved --job 1").finish().ok();
    assert_eq!(ended(&http, &path)["state"], "succeeded");
    assert!(site.path("passed").exists());
}

#[test]
fn ranks_go_round_a_gate_while_leaders_are_killed() {
    let site = Site::cluster(2, 2);
    let script = "round=0; until [ $round = 12 ]; do
        forte gate wait step --data $round > /dev/null || exit; echo $round; round=$((round + 1))
        [ $round = 8 ] && until [ -e go ]; do sleep 0.02; done
    done; true";
    let run = site.run("-n 3", script).start();
    run.wait_for_stdout("1\n", 1);
    site.kill_leader();
    site.revive();
    site.write("go", "");
    site.kill_leader();
    let rounds: Vec<u32> =
        run.finish().ok().stdout.lines().map(|line| line.parse().unwrap()).collect();
    assert!((0..12).all(|round| rounds.iter().filter(|&&seen| seen == round).count() == 3));
    assert_eq!(site.json("gate list --job 1")["gates"][2]["round"], 11);
}

#[test]
fn elections_do_not_put_off_a_gates_deadline() {
    let site = Site::cluster(1, 2);
    let script = format!("[ $FORTE_RANK = 0 ] && exec forte gate wait all --timeout 3; {UNTIL_GO}");
    let path = format!("/v1/jobs/{}", site.detach("-n 2", &script));
    let gate = || site.http().get(&format!("{path}/gates")).ok()["gates"][2].clone();
    let waiting = wait_for("the arrival", || Some(gate()).filter(|gate| gate["name"] == "all"));
    let failed = wait_for("the deadline", || {
        site.kill_leader();
        site.revive();
        Some(gate()).filter(|gate| gate["state"] == "failed")
    });
    let time = |text: &Value| humantime::parse_rfc3339(text.as_str().unwrap()).unwrap();
    let late = time(&failed["settled"]).duration_since(time(&waiting["deadline"])).unwrap();
    // A new leader that started the clock again would be a whole timeout late.
    assert!(late.as_secs() < 3, "{late:?}");
    assert_eq!(failed["missing"], "1");
}

#[test]
fn a_job_can_be_seen_as_it_was_at_any_of_its_events() {
    let site = Site::cluster(2, 1);
    let http = site.http();
    let path = submit(
        &http,
        &job(&site, 2, &format!("[ $FORTE_RANK = 1 ] && {UNTIL_GO}; forte gate wait both")),
    );
    until(&http, &format!("{path}/gates"), |page| {
        listed(page, "gates", "state") == json!(["open", "open", "waiting", "waiting"])
    });
    let parts = ["/procs", "/gates", "/map", "/nodes"];
    let look = |query: &str| parts.map(|part| http.get(&format!("{path}{part}{query}")).ok());
    let then = look("");
    site.write("go", "");
    let events = http.subscribe("/v1/events?after=0&job=1").until("job.ended");

    let second =
        events.iter().find(|event| event["type"] == "gate.arrived" && event["ranks"] == "1");
    let before = second.unwrap()["seq"].as_u64().unwrap() - 1;
    assert_eq!(look(&format!("?at={before}")), then);
    let status = site.json(&format!("status 1 --at {before}"));
    assert_eq!(json!([status["state"], status["waiting_at"]]), json!(["running", "both"]));

    let at = |event: &Value| http.get(&format!("{path}?at={}", event["seq"])).ok();
    let mut states: Vec<_> = events.iter().map(|event| at(event)["state"].take()).collect();
    states.dedup();
    assert_eq!(states, ["pending", "launching", "running", "succeeded"]);
    assert_eq!(at(events.last().unwrap()), http.get(&path).ok());
    http.get(&format!("{path}?at=0")).refuses(404, "unknown-job");
}
