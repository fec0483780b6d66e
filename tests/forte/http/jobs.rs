//! Submitting, listing, looking at and ordering jobs.

use super::*;

#[test]
#[ignore = "needs curl"]
fn curl_against_any_server_shows_a_jobs_state_ranks_and_gates() {
    let site = Site::cluster(2, 2);
    let curl = |url: String, options: &[&str]| {
        let mut curl = site.command("curl");
        curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "--oauth2-bearer", &site.token()]);
        curl.args(options).arg(url);
        curl
    };
    let servers = site.endpoints();
    let body = job(&site, 4, UNTIL_GO).to_string();
    let id =
        curl(format!("{}/v1/jobs", servers[0]), &["-d", &body]).finish().ok().json()["id"].take();
    let stream = format!("{}/v1/events?after=0&job={id}&type=gate.opened", servers[1]);
    let subscriber = curl(stream, &["-N"]).start();
    subscriber.wait_for_stdout("launched", 1);

    for server in &servers {
        let get = |rest| curl(format!("{server}/v1/jobs/{id}{rest}"), &[]).finish().ok().json();
        let (job, procs, gates) = (get(""), get("/procs"), get("/gates"));
        assert_eq!(
            json!([job["state"], job["attempt"], job["exit_code"]]),
            json!(["running", 0, null])
        );
        assert_eq!(listed(&procs, "procs", "node"), json!(["node1", "node1", "node2", "node2"]));
        let mut ranks = procs["procs"].as_array().unwrap().iter();
        assert!(ranks.all(|rank| is_alive(rank["pid"].as_u64().unwrap() as u32)));
        assert_eq!(listed(&gates, "gates", "name"), json!(["mapped", "launched", "terminated"]));
        assert_eq!(listed(&gates, "gates", "state"), json!(["open", "open", "waiting"]));
        assert_eq!(listed(&gates, "gates", "missing"), json!(["", "", "0-3"]));
    }

    site.write("go", "");
    let text = subscriber.wait_for_stdout("terminated", 1);
    let data = text.lines().filter_map(|line| line.strip_prefix("data: "));
    let opened: Vec<Value> = data.map(|data| serde_json::from_str(data).unwrap()).collect();
    assert_eq!(column(&opened, "gate"), json!(["mapped", "launched", "terminated"]));
}

#[test]
fn a_bare_job_gets_only_the_nodes_basic_variables_and_starts_at_home() {
    let site = Site::cluster(1, 1);
    let script = format!("{{ pwd -P; env; }} > {}", site.path("seen").display());
    let http = site.http();
    let reply =
        http.post("/v1/jobs", json!({"apps": [{"argv": ["sh", "-c", script], "procs": 1}]}));
    assert!(reply.head.contains("location: /v1/jobs/1"), "{reply:?}");
    assert_eq!(ended(&http, "/v1/jobs/1")["exit_code"], 0);
    let seen = site.read("seen");
    let home = seen.lines().find_map(|line| line.strip_prefix("HOME=")).unwrap();
    assert_eq!(seen.lines().next(), std::fs::canonicalize(home).unwrap().to_str());
    assert!(seen.contains("\nPATH=") && !seen.contains("FORTE_CLUSTER"), "{seen}");
}

#[test]
fn one_idempotency_key_makes_one_job_whichever_server_is_asked() {
    let site = Site::cluster(1, 1);
    let keyed = |server: &String, key| {
        submit(&site.http_to(server).with("Idempotency-Key", key), &job(&site, 1, "echo >> runs"))
    };
    let servers = site.endpoints();
    assert!(servers.iter().all(|server| keyed(server, "nightly run #1") == "/v1/jobs/1"));
    assert_eq!(keyed(&servers[0], "nightly run #2"), "/v1/jobs/2");
    ended(&site.http(), "/v1/jobs/2");
    assert_eq!(site.read("runs"), "\n\n");
}

#[test]
fn pages_hold_every_row_once_and_filters_narrow_them() {
    let site = Site::cluster(3, 2);
    let http = site.http();
    for script in ["true", "false", "true", "false"] {
        ended(&http, &submit(&http, &job(&site, 1, script)));
    }
    let running = submit(&http, &job(&site, 5, UNTIL_GO));
    until_state(&http, &running, "running");

    let all = |target: &str, list: &str, field: &str| {
        let (mut rows, mut after) = (Vec::new(), String::new());
        loop {
            let page = http.get(&format!("{target}limit=2{after}")).ok();
            assert!(page[list].as_array().unwrap().len() <= 2);
            rows.extend(page[list].as_array().unwrap().clone());
            match &page["next"] {
                Value::Null => return column(&rows, field),
                next => after = format!("&after={}", next.to_string().trim_matches('"')),
            }
        }
    };
    assert_eq!(all("/v1/jobs?", "jobs", "id"), json!([5, 4, 3, 2, 1]));
    assert_eq!(all("/v1/jobs?state=failed&", "jobs", "id"), json!([4, 2]));
    assert_eq!(all("/v1/jobs?active=true&", "jobs", "id"), json!([5]));
    assert_eq!(all("/v1/jobs/5/procs?", "procs", "rank"), json!([0, 1, 2, 3, 4]));
    assert_eq!(all("/v1/jobs/5/map?node=node2&", "ranks", "rank"), json!([2, 3]));
    assert_eq!(
        all("/v1/jobs/5/gates?", "gates", "name"),
        json!(["mapped", "launched", "terminated"])
    );
    assert_eq!(all("/v1/nodes?", "nodes", "used_slots"), json!([2, 2, 1]));
}

#[test]
fn a_job_can_be_taken_one_step_at_a_time_and_its_map_read_before_it_runs() {
    let site = Site::cluster(2, 2);
    let http = site.http();
    let mut spec = job(&site, 3, "touch ran");
    spec["stop_after"] = "create".into();
    let path = submit(&http, &spec);
    let advance = |step: &str| {
        http.post(&format!("{path}/advance"), json!({"to": step})).ok();
        until(&http, &path, |job| job["step"] == step)
    };
    assert_eq!(http.get(&format!("{path}/plan")).ok()["mapper"], Value::Null);

    advance("allocate");
    assert_eq!(listed(&http.get("/v1/nodes").ok(), "nodes", "used_slots"), json!([2, 1]));
    assert_eq!(advance("map")["explanation"], "stopped after the step map, until it is advanced");
    let map = http.get(&format!("{path}/map")).ok();
    assert_eq!(listed(&map, "ranks", "local_rank"), json!([0, 1, 0]));
    assert_eq!(http.get("/v1/nodes/node2/map").ok()["jobs"][0]["ranks"], json!([map["ranks"][2]]));
    assert!(http.get(&format!("{path}/plan")).ok()["mapper"].is_string());
    assert!(!site.path("ran").exists());

    advance("terminate");
    assert!(site.path("ran").exists());
    assert_eq!(http.get("/v1/nodes/node1").ok()["used_slots"], 2);
    http.post(&format!("{path}/advance"), "").ok();
    assert_eq!(ended(&http, &path)["state"], "succeeded");
    assert_eq!(http.get("/v1/nodes/node1/map").ok()["jobs"], json!([]));
}

#[test]
fn a_job_takes_orders_until_it_has_ended() {
    let site = Site::cluster(1, 2);
    let http = site.http();
    let script = format!("trap 'touch got$FORTE_RANK' USR1; touch up$FORTE_RANK; {UNTIL_GO}");
    let path = submit(&http, &job(&site, 2, &script));
    let order = |verb, body: &str| http.post(&format!("{path}/{verb}"), body);
    until_state(&http, &path, "running");
    wait_until("the traps", || site.path("up0").exists() && site.path("up1").exists());

    order("signal", r#"{"signal":"USR1","ranks":"1"}"#).ok();
    wait_until("the signal", || site.path("got1").exists());
    assert!(!site.path("got0").exists());
    assert_eq!(order("suspend", "").ok()["state"], "suspended");
    assert_eq!(order("resume", "").ok()["state"], "running");
    assert_eq!(order("checkpoint", r#"{"reference":"step-9"}"#).ok()["checkpoint"], "step-9");

    order("cancel", r#"{"ranks":"0"}"#).ok();
    let groups = json!([{"node": "node1", "ranks": {"killed": "0", "running": "1"}}]);
    until(&http, &format!("{path}/nodes"), |job| job["nodes"] == groups);
    let explanation = "1 of 2 ranks have exited; waiting for rank 1 on node1";
    assert_eq!(http.get(&path).ok()["explanation"], explanation);

    order("cancel", "").ok();
    assert_eq!(ended(&http, &path)["state"], "cancelled");
    order("cancel", "").refuses(409, "job-ended");
}

#[test]
fn a_drained_node_takes_no_job_and_the_job_says_why_it_waits() {
    let site = Site::cluster(1, 1);
    let http = site.http();
    assert_eq!(http.post("/v1/nodes/node1/drain", "").ok()["state"], "drained");
    let path = submit(&http, &job(&site, 1, "true"));
    let queued = until(&http, &path, |job| job["waiting"].is_string());
    let explanation = queued["explanation"].as_str().unwrap();
    assert!(explanation.starts_with("queued for "), "{explanation}");
    assert!(explanation.ends_with(queued["waiting"].as_str().unwrap()), "{explanation}");

    http.send("DELETE", "/v1/nodes/node1", "").refuses(409, "node-in-use");
    assert_eq!(http.post("/v1/nodes/node1/resume", "").ok()["state"], "up");
    assert_eq!(ended(&http, &path)["state"], "succeeded");
}
