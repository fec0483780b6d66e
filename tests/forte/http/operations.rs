//! Metrics, health and traces.

use super::*;

#[test]
fn metrics_count_jobs_gates_subscribers_and_the_logs_work() {
    let site = Site::cluster(1, 2);
    let http = site.http_to(site.leader()["endpoint"].as_str().unwrap());
    ended(&http, &submit(&http, &job(&site, 2, "forte gate wait once")));
    let stuck = submit(
        &http,
        &job(&site, 2, &format!("[ $FORTE_RANK = 0 ] && forte gate wait never; {UNTIL_GO}")),
    );
    until(&http, &stuck, |job| job["waiting_at"] == "never");
    submit(&http, &job(&site, 1, "true"));
    let _subscriber = http.subscribe("/v1/events");

    // The second reading shows that nothing is counted twice.
    for metrics in [http.get("/metrics"), http.get("/metrics")] {
        let value = |name: &str| -> f64 {
            let mut samples = metrics.body.lines().filter_map(|line| line.rsplit_once(' '));
            samples.find(|(known, _)| *known == name).expect(name).1.parse().unwrap()
        };
        for name in [
            r#"forte_jobs{state="running"}"#,
            r#"forte_jobs{state="pending"}"#,
            r#"forte_jobs_ended_total{state="succeeded"}"#,
            r#"forte_nodes{state="up"}"#,
            r#"forte_server_up{server="3"}"#,
            "forte_jobs_at_gates",
            "forte_gate_wait_seconds_count",
            "forte_subscribers",
        ] {
            assert_eq!(value(name), 1.0, "{name}");
        }
        assert_eq!(value(r#"forte_slots{state="used"}"#), 2.0);
        assert!(value("forte_raft_sync_seconds_count") > 0.0);
        assert!(value("forte_raft_commit_seconds_count") > 0.0);
        assert!(value("forte_raft_elections_total") >= 1.0);
        assert!(value(r#"forte_server_lag_entries{server="1"}"#) < 100.0);
    }
    let stranger = Http::to(&site.endpoints()[0]);
    stranger.get("/metrics").refuses(401, "unauthorized");
    assert_eq!(stranger.get("/healthz").ok()["status"], "ok");
}

#[test]
fn a_trace_shows_attempts_gates_nodes_and_failovers() {
    let site = Site::cluster(2, 1);
    let script = format!("forte gate wait ready; {UNTIL_GO}; [ $FORTE_ATTEMPT = 1 ]");
    let mut spec = job(&site, 2, &script);
    spec["recovery"] = json!({"max_restarts": 1});
    let path = submit(&site.http(), &spec);
    site.http().subscribe("/v1/events?after=0&name=ready").until("gate.opened");
    site.kill_leader();
    let http = site.http_to(site.leader()["endpoint"].as_str().unwrap());
    http.subscribe("/v1/events?after=0").until("job.failover");
    site.write("go", "");
    assert_eq!(ended(&http, &path)["attempt"], 1);

    let trace = http.get(&format!("{path}/trace")).ok();
    let events = trace["traceEvents"].as_array().unwrap();
    let of = |field: &'static str, value: &'static str| {
        events.iter().filter(move |event| event[field] == value)
    };
    let attempts = json!([{"attempt": 0, "failed": true}, {"attempt": 1, "failed": false}]);
    assert_eq!(column(of("cat", "attempt"), "args"), attempts);
    assert_eq!((of("name", "ready").count(), of("cat", "node").count()), (2, 4));
    let (first, failover) =
        (of("cat", "attempt").next().unwrap(), of("cat", "job.failover").next().unwrap());
    let micros = |event: &Value, field| event[field].as_u64().unwrap();
    let during = micros(first, "ts")..=micros(first, "ts") + micros(first, "dur");
    assert!(during.contains(&micros(failover, "ts")));
}
