//! A request that is sent again takes effect once, however late it comes.

use super::*;
use crate::http::{job, submit, until_state};

const INCREMENT: &str = r#"{"increment":1}"#;

/// A date that the log refuses, as it does one that it has left far behind.
const UNKNOWN_DATE: &str = "999999999.999999999";

#[test]
fn a_key_that_was_used_for_one_job_is_refused_for_another() {
    let site = Site::cluster(1, 2);
    let keyed = site.http().with("Idempotency-Key", "mine");
    let first = job(&site, 1, "sleep 600");
    let path = submit(&keyed, &first);

    assert_eq!(submit(&keyed, &first), path);
    for other in [job(&site, 1, "true"), job(&site, 1000, "true")] {
        keyed.post("/v1/jobs", other).refuses(409, "idempotency-key-reused");
    }
    until_state(&keyed, &path, "running");
    keyed.post(&format!("{path}/signal"), json!({"signal": "CONT"})).ok();
    let other_signal = keyed.post(&format!("{path}/signal"), json!({"signal": "KILL"}));
    other_signal.refuses(409, "idempotency-key-reused");
    assert_eq!(site.json("jobs")["jobs"].as_array().unwrap().len(), 1);
}

#[test]
fn a_repeat_gets_its_job_even_though_the_job_would_now_be_refused() {
    let site = Site::cluster(1, 2);
    let (http, keyed) = (site.http(), site.http().with("Idempotency-Key", "mine"));
    let parent = submit(&http, &job(&site, 1, "sleep 600"));
    until_state(&http, &parent, "running");
    let mut child = job(&site, 1, "true");
    child["parent"] = 1.into();
    let path = submit(&keyed, &child);
    http.post(&format!("{parent}/cancel"), "").ok();
    until_state(&http, &parent, "cancelled");

    http.post("/v1/jobs", &child).refuses(409, "job-ended");
    assert_eq!(submit(&keyed, &child), path);
}

#[test]
fn a_wait_at_a_gate_stays_in_its_round_once_its_request_is_too_old() {
    let site = Site::cluster(1, 1);
    let http = site.http();
    let path = submit(&http, &job(&site, 1, "sleep 600"));
    until_state(&http, &path, "running");
    let arrive = |key| {
        let old = http.with("Idempotency-Key", key).with("Forte-Position", UNKNOWN_DATE);
        old.post(&format!("{path}/gates/g/arrive"), json!({"rank": 0}))
    };

    // The first try to get through is not refused for its age.
    assert_eq!(arrive("first").ok()["round"], 0);
    site.kill_leader();
    site.revive();
    assert_eq!(arrive("first").ok()["round"], 0);
    assert_eq!(arrive("second").ok()["round"], 1);
    arrive("first").refuses(410, "compacted");
    assert_eq!(arrive("third").ok()["round"], 2);
}

#[test]
fn a_dated_write_counts_once_on_any_server_and_one_with_an_unknown_date_never() {
    let site = servers_only();
    let date = site.http().get("/v1/position").ok()["position"].take();
    for endpoint in site.endpoints() {
        let keyed = site.http_to(&endpoint).with("Idempotency-Key", "mine");
        let dated = keyed.with("Forte-Position", date.as_str().unwrap());
        assert_eq!(dated.post("/v1/kv/a/n", INCREMENT).ok()["value"], 1);
        let undatable = keyed.with("Forte-Position", UNKNOWN_DATE);
        undatable.post("/v1/kv/a/other", INCREMENT).refuses(409, "request-too-old");
        keyed
            .with("Forte-Position", "x")
            .post("/v1/kv/a/n", INCREMENT)
            .refuses(400, "invalid-header");
    }
    let keyless = site.http().with("Forte-Position", date.as_str().unwrap());
    keyless.post("/v1/kv/a/other", INCREMENT).refuses(400, "invalid-header");
    assert_eq!(listed(&site, ""), "a/n");
}

#[test]
fn a_retry_counts_once_whichever_try_has_a_position() {
    let site = Site::cluster(1, 2);
    let date = site.http().get("/v1/position").ok()["position"].take();
    for (name, first) in [("keyed", 0), ("dated", 1)] {
        let keyed = site.http().with("Idempotency-Key", name);
        let dated = keyed.with("Forte-Position", date.as_str().unwrap());
        let (tries, counter) = ([keyed, dated], format!("/v1/kv/a/{name}"));
        for http in [&tries[first], &tries[1 - first]] {
            assert_eq!(http.post(&counter, INCREMENT).ok()["value"], 1);
            http.post(&counter, r#"{"increment":2}"#).refuses(409, "idempotency-key-reused");
            assert_eq!(submit(http, &job(&site, 1, "true")), format!("/v1/jobs/{}", first + 1));
        }
    }
    let empty = site.http().with("Idempotency-Key", "");
    empty.post("/v1/kv/a/empty", INCREMENT).refuses(400, "invalid-header");
}

#[test]
fn a_key_names_a_whole_list_of_transactions() {
    let site = servers_only();
    let date = site.http().get("/v1/position").ok()["position"].take();
    let add = |key| json!({"operations": [{"increment": {"key": key, "by": 1}}]});
    let (a, b, forbidden) = (add("a/a"), add("a/b"), add("job.x/k"));
    let keyed = site.http().with("Idempotency-Key", "keyed");
    let dated = site.http().with("Idempotency-Key", "dated");
    let dated = dated.with("Forte-Position", date.as_str().unwrap());

    for (http, list) in [(keyed, json!([a])), (dated, json!([forbidden, a]))] {
        let first = http.post("/v1/txns", &list).ok();
        for other in [json!([b]), json!([b, a]), json!([a, b]), json!([forbidden, a, b])] {
            http.post("/v1/txns", other).refuses(409, "idempotency-key-reused");
        }
        assert_eq!(http.post("/v1/txns", &list).ok(), first);
    }
    assert_eq!(listed(&site, ""), "a/a");
    assert_eq!(site.json("kv get a/a")["value"], 2);
}

mod slow {
    use super::*;

    #[tokio::test]
    #[ignore = "needs a minute"]
    async fn after_a_flood_of_writes_no_repeat_counts_twice_and_no_new_write_is_refused() {
        let site = servers_only();
        let (http, client) = (site.http(), client(&site));
        let date = http.get("/v1/position").ok()["position"].take();
        let keyed = http.with("Idempotency-Key", "mine");
        let dated = keyed.with("Forte-Position", date.as_str().unwrap());
        keyed.post("/v1/kv/a/keyed", INCREMENT).ok();
        dated.post("/v1/kv/a/dated", INCREMENT).ok();
        client.increment(&key("a/client"), 1).await.unwrap();
        let leader = site.leader();
        let servers = site.json("cluster status")["servers"].take();
        let away = servers.as_array().unwrap().iter().find(|it| it["id"] != leader["id"]).unwrap();
        Site::kill(away);

        let flood = json!(vec![json!({"operations": []}); 256]);
        for _ in 0..1030 {
            site.http_to(leader["endpoint"].as_str().unwrap()).post("/v1/txns", &flood).ok();
        }
        site.revive();

        // A server that is far behind must not give a new write an old date.
        let behind = site.http_to(away["endpoint"].as_str().unwrap());
        let answer = || Some(behind.post("/v1/kv/a/new", INCREMENT)).filter(|it| it.status != 503);
        wait_for("the server to catch up", answer).ok();
        assert_eq!(client.increment(&key("a/client"), 1).await.unwrap().value, 2);
        assert_eq!(keyed.post("/v1/kv/a/keyed", INCREMENT).ok()["value"], 1);
        dated.post("/v1/kv/a/dated", INCREMENT).refuses(409, "request-too-old");
        assert_eq!(http.get("/v1/kv/a/dated").ok()["value"], 1);
    }
}
