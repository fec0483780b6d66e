//! What each token may do, and what no reply may show.

use super::*;

/// Starts a job that leaves its token in a file, and gives its path and a caller with that token.
fn as_rank(site: &Site, file: &str) -> (String, Http) {
    let http = site.http();
    let script = format!("echo \"$FORTE_TOKEN\" > {file}; {UNTIL_GO}");
    let path = submit(&http, &job(site, 1, &script));
    until_state(&http, &path, "running");
    let token = wait_for("a token", || site.read(file).strip_suffix('\n').map(String::from));
    (path, http.bearing(&token))
}

#[test]
fn a_rank_reaches_its_own_job_and_children_and_nothing_else() {
    let site = Site::cluster(1, 4);
    let (other, _) = as_rank(&site, "other");
    let (own, rank) = as_rank(&site, "own");
    let child = submit(&rank, &job(&site, 1, UNTIL_GO));
    assert_eq!(rank.get(&child).ok()["parent"], 2);
    assert_eq!(rank.get(&own).ok()["children"], json!([3]));
    assert_eq!(listed(&rank.get("/v1/jobs").ok(), "jobs", "id"), json!([3, 2]));
    assert_eq!(listed(&site.http().get("/v1/jobs?parent=2").ok(), "jobs", "id"), json!([3]));

    // Whatever the description lists, so that a route added later is covered too.
    let description = rank.get("/openapi.json").ok();
    for (template, item) in description["paths"].as_object().unwrap() {
        let closed =
            ["/v1/jobs/{", "/v1/nodes", "/v1/cluster", "/v1/tickets", "/v1/reader", "/metrics"];
        if !closed.iter().any(|prefix| template.starts_with(prefix)) {
            continue;
        }
        let parts = template.split('/').map(|part| if part.starts_with('{') { "1" } else { part });
        let path = parts.collect::<Vec<_>>().join("/");
        let body = match path.rsplit('/').next().unwrap() {
            "arrive" => r#"{"rank":0}"#,
            "signal" => r#"{"signal":"KILL"}"#,
            "stream" | "hold" => "{}",
            "checkpoint" => r#"{"reference":"x"}"#,
            _ => "",
        };
        for method in item.as_object().unwrap().keys() {
            let reply = rank.send(&method.to_uppercase(), &path, body);
            assert_eq!(reply.status, 403, "{method} {path}: {reply:?}");
        }
    }
    rank.get("/v1/jobs/99").refuses(403, "forbidden");
    rank.get("/v1/events?job=1").refuses(403, "forbidden");
    let mut adopted = job(&site, 1, "true");
    adopted["parent"] = 1.into();
    rank.post("/v1/jobs", adopted).refuses(403, "forbidden");
    assert_eq!(site.http().get(&other).ok()["state"], "running");

    rank.post(&format!("{child}/cancel"), "").ok();
    assert_eq!(ended(&rank, &child)["state"], "cancelled");
}

#[test]
fn a_rank_hears_only_of_what_it_may_read_and_its_token_ends_with_its_attempt() {
    let site = Site::cluster(1, 2);
    let owner = site.http();
    let (_, other) = as_rank(&site, "other");
    let (own, rank) = as_rank(&site, "own");
    let mut subscriber = rank.subscribe("/v1/events?after=0");
    other.send("PUT", "/v1/kv/job.1.0/private", "1").ok();
    rank.send("PUT", "/v1/kv/job.1.0/private", "2").refuses(403, "forbidden");
    rank.send("PUT", "/v1/kv/job.2.0/private", "3").ok();
    other.send("PUT", "/v1/kv/app/shared", "4").ok();

    let mut heard = subscriber.until("key.put");
    heard.extend(subscriber.until("key.put"));
    let (of_job, of_keys) = heard.split_at(heard.len() - 2);
    assert!(of_job.iter().all(|event| event["job"] == 2), "{of_job:?}");
    assert_eq!(column(of_keys, "key"), json!(["job.2.0/private", "app/shared"]));

    owner.post(&format!("{own}/cancel"), "").ok();
    ended(&owner, &own);
    assert_eq!(subscriber.last().unwrap()["error"]["code"], "unauthorized");
    rank.get(&own).refuses(401, "unauthorized");
}

#[test]
fn one_callers_idempotency_key_means_nothing_for_another() {
    let site = Site::cluster(1, 4);
    let (_, rank) = as_rank(&site, "token");
    let spec = job(&site, 1, "true");
    assert_eq!(submit(&site.http().with("Idempotency-Key", "k"), &spec), "/v1/jobs/2");
    assert_eq!(submit(&rank.with("Idempotency-Key", "k"), &spec), "/v1/jobs/3");
}

#[test]
fn a_dashboard_link_holds_no_token_and_signs_in_once_for_reading() {
    let site = Site::cluster(1, 1);
    let link = site.forte("dashboard").finish().ok().stdout;
    let (server, ticket) = link.trim().split_once("/#ticket=").unwrap();
    let browser = Http::to(server);
    browser.bearing(ticket).get("/v1/jobs").refuses(401, "unauthorized");

    let token = browser.bearing(ticket).post("/sign-in", "").ok()["token"].take();
    browser.bearing(ticket).post("/sign-in", "").refuses(401, "unauthorized");
    assert_eq!(site.json("dashboard --token")["token"], token);
    let reader = browser.bearing(token.as_str().unwrap());
    reader.get("/v1/cluster").ok();
    reader.post("/v1/jobs", job(&site, 1, "true")).refuses(403, "forbidden");
}

#[test]
fn an_environment_appears_in_no_reply_event_or_log() {
    const SECRET: &str = "correct-horse-battery";
    let site = Site::cluster(1, 1);
    let http = site.http();
    let mut spec = job(&site, 1, &format!("echo $OF_JOB $OF_APP > seen; {UNTIL_GO}; exit 3"));
    spec["env"]["OF_JOB"] = SECRET.into();
    spec["apps"][0]["env"] = json!({"OF_APP": SECRET});
    let mut shown = http.post("/v1/jobs", &spec).body;
    wait_until("the rank", || site.read("seen") == format!("{SECRET} {SECRET}\n"));

    let everything = || {
        let parts = ["", "/procs", "/gates", "/map", "/plan", "/nodes", "/timeline", "/trace"];
        let paths = parts.map(|part| format!("/v1/jobs/1{part}"));
        let others = ["/v1/jobs", "/v1/nodes", "/v1/nodes/node1/map", "/v1/cluster"];
        let all = paths.iter().map(String::as_str).chain(others);
        all.map(|path| http.get(path).ok().to_string()).collect::<String>()
    };
    shown += &everything();
    site.write("go", "");
    let events = http.subscribe("/v1/events?after=0").until("job.ended");
    shown += &(everything() + &json!(events).to_string());
    shown +=
        &http.get(&format!("/v1/jobs/1?at={}", events[events.len() - 2]["seq"])).ok().to_string();
    for wrong in [json!(format!("KEY={SECRET}")), json!({"KEY": [SECRET]}), json!({"K=Y": SECRET})]
    {
        spec["env"] = wrong;
        shown += &http.post("/v1/jobs", &spec).is(400).to_string();
    }
    let members = std::fs::read_dir(site.path("cluster")).unwrap().flatten();
    let logs: String = members
        .filter_map(|member| std::fs::read_to_string(member.path().join("log")).ok())
        .collect();
    assert!(!logs.is_empty() && !logs.contains(&site.token()));
    assert!(!(shown + &logs).contains(SECRET));
}
