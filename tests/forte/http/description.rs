//! `/openapi.json` against the server that it describes.

use std::time::Duration;

use super::*;

/// Replies that never end cannot be checked, and membership changes would dial made-up addresses.
const LEFT_OUT: &str = "^/v1/(events|watch|cluster/.*|jobs/.*/(output/.*|stdin))$";

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,\
    response_headers_conformance,response_schema_conformance,ignored_auth,unsupported_method";

const SETTINGS: &str = r#"
[parameters]
"query.wait" = false

# Generated ids would nearly all give 404. Job 1 has ended, and job 2 waits.
[[operations]]
include-name-regex = "^GET /v1/jobs/"
parameters = { "path.id" = 1 }

[[operations]]
include-name-regex = "^POST /v1/jobs/"
parameters = { "path.id" = 2 }

[[operations]]
include-name-regex = "^(GET|POST) /v1/nodes/"
parameters = { "path.name" = "node1" }

[[operations]]
include-path = "/v1/kv/{key}"
parameters = { "path.key" = "app/key" }
"#;

fn fuzz(examples: u32, phases: &str) {
    let site = Site::cluster_with("--nodes 1 --slots 4 --node-timeout 2");
    let http = site.http();
    ended(&http, &submit(&http, &job(&site, 2, "forte gate wait met --data 1; exit 3")));
    // The node stays known, so jobs are accepted, but none that is generated can ever run.
    http.post("/v1/nodes/node1/drain", "").ok();
    Site::kill(&site.json("cluster status")["nodes"][0]);
    until(&http, "/v1/nodes/node1", |node| node["state"] == "lost");
    submit(&http, &job(&site, 1, "true"));

    site.write("schemathesis.toml", SETTINGS);
    let environments = std::env::var("TEST_ENVIRONMENTS").expect("scripts/test sets this");
    let mut run = site.command(format!("{environments}/python/bin/schemathesis"));
    run.args(["run", &format!("{}/openapi.json", site.endpoints()[0]), "--checks", CHECKS]);
    run.args(["--header", &format!("Authorization: Bearer {}", site.token())]);
    run.args(["--exclude-path-regex", LEFT_OUT, "--phases", phases, "--seed", "1"]);
    run.args(["--max-examples", &examples.to_string(), "--suppress-health-check", "all"]);
    run.env("NO_PROXY", "*").start().finish_within(Duration::from_secs(1800)).ok();
}

#[test]
#[ignore = "needs Schemathesis"]
fn generated_requests_meet_no_server_error_and_no_undescribed_reply() {
    fuzz(5, "fuzzing");
}

mod slow {
    #[test]
    #[ignore = "needs Schemathesis, and minutes"]
    fn nor_do_many_more_with_every_boundary_and_in_sequences() {
        super::fuzz(50, "coverage,fuzzing,stateful");
    }
}
