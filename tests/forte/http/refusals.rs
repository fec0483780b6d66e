//! Bad requests get a clear error, and harm nothing.

use super::*;

#[test]
fn bad_requests_get_clear_errors_and_a_running_job_does_not_notice() {
    let site = Site::cluster(1, 2);
    let http = site.http();
    let bystander = submit(&http, &job(&site, 1, UNTIL_GO));

    let stranger = Http::to(&site.endpoints()[0]);
    let reply = stranger.post("/v1/jobs", job(&site, 1, "touch intruded"));
    assert!(reply.refuses(401, "unauthorized").contains("Authorization: Bearer"));
    assert!(reply.head.contains("www-authenticate: bearer"));
    stranger.bearing("").get("/v1/jobs").refuses(401, "unauthorized");

    assert!(
        http.post("/v1/jobs", r#"{"apps":["#).refuses(400, "malformed-json").contains("line 1")
    );
    let typo = json!({"apps": [{"argv": ["true"], "prcos": 1}]});
    assert!(http.post("/v1/jobs", typo).refuses(400, "invalid-body").contains("prcos"));
    http.post("/v1/jobs", json!({"apps": []})).refuses(400, "invalid-job");
    http.post("/v1/jobs", job(&site, 3, "true")).refuses(400, "not-enough-slots");
    for rest in ["", "?wait=true", "?at=1", "/procs", "/gates", "/map", "/timeline", "/trace"] {
        http.get(&format!("/v1/jobs/99{rest}")).refuses(404, "unknown-job");
    }
    http.post("/v1/jobs/99/cancel", "").refuses(404, "unknown-job");
    http.get("/v1/nodes/node9").refuses(404, "unknown-node");
    let reply = http.send("DELETE", "/v1/jobs", "");
    reply.refuses(405, "method-not-allowed");
    assert!(reply.head.contains("allow: "));

    let missing = json!({"apps": [{"argv": ["no-such-program"], "procs": 1}]});
    let missing = ended(&http, &submit(&http, &missing));
    assert_eq!(json!([missing["state"], missing["exit_code"]]), json!(["failed", 127]));
    assert!(missing["explanation"].as_str().unwrap().contains("program not found"));

    site.write("go", "");
    assert_eq!(ended(&http, &bystander)["state"], "succeeded");
    assert_eq!(listed(&http.get("/v1/jobs").ok(), "jobs", "id"), json!([2, 1]));
}

#[test]
fn a_request_past_a_limit_is_refused_at_once() {
    let site = Site::cluster(1, 1);
    let http = site.http();
    // The body is never sent, so an answer shows that the server did not wait for it.
    let announced = http.with("Content-Length", &(forte_api::MAX_BODY_BYTES + 1).to_string());
    assert!(announced.post("/v1/jobs", "").refuses(413, "too-large").contains("16 MiB"));
    http.post("/v1/jobs", job(&site, 1, &"x".repeat(9 << 20))).refuses(413, "too-large");
    http.post("/v1/jobs", job(&site, 4_000_000_000, "true")).refuses(400, "invalid-job");

    let path = submit(&http, &job(&site, 1, UNTIL_GO));
    until_state(&http, &path, "running");
    let arrive = |data: String| {
        http.post(&format!("{path}/gates/g/arrive"), format!(r#"{{"rank":0,"data":{data}}}"#))
    };
    arrive(json!("x".repeat(70_000)).to_string()).refuses(413, "too-large");
    arrive("[".repeat(10_000) + &"]".repeat(10_000)).refuses(413, "too-large");
    assert_eq!(arrive("[[1]]".into()).ok()["round"], 0);
}

#[test]
fn a_server_without_a_majority_says_so_and_never_that_a_job_is_unknown() {
    let site = Site::cluster(1, 1);
    let path = submit(&site.http(), &job(&site, 1, UNTIL_GO));
    let servers = site.json("cluster status")["servers"].take();
    let http = site.http_to(servers[0]["endpoint"].as_str().unwrap());
    let mut subscriber = http.subscribe("/v1/events?type=none");
    let waiter = std::thread::spawn({
        let (http, path) = (http.clone(), path.clone());
        move || http.get(&format!("{path}?wait=true"))
    });
    [1, 2].into_iter().for_each(|other| Site::kill(&servers[other]));

    assert_eq!(subscriber.next().unwrap()["error"]["code"], "no-leader");
    assert_eq!(subscriber.next(), None);
    waiter.join().unwrap().refuses(503, "no-leader");
    std::thread::scope(|scope| {
        for target in [&path, "/v1/jobs", "/v1/jobs/99", "/v1/nodes", "/v1/events", "/healthz"] {
            let http = &http;
            scope.spawn(move || {
                let reply = http.get(target);
                reply.refuses(503, "no-leader");
                assert!(reply.head.contains("retry-after: 1"));
            });
        }
    });
    let cluster = http.get("/v1/cluster").ok();
    assert_eq!(cluster["leader"], Value::Null);
    assert_eq!(listed(&cluster, "servers", "up"), json!([true, false, false]));
}
