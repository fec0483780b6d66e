//! Resource limits: ranks get their submitter's, and Forte's own processes are not held to them.

use serde_json::json;

use crate::support::*;

/// Lowers each soft limit that is not 0 already, to a value that no machine has by default.
const LOWER: &str = "prlimit --as=900000001024: --cpu=9001: --data=800000001024: --fsize=7000001024: \
    --locks=99: --memlock=20480: --msgqueue=9002: --nofile=777: --nproc=3001: --rss=6000001024: \
    --rttime=9003: --sigpending=904: --stack=3072000:";

#[test]
fn every_soft_limit_reaches_the_ranks_of_every_attempt() {
    everywhere(|site| {
        let direct = site.shell(&format!("{LOWER} cat /proc/self/limits")).finish().ok().stdout;
        let rank = "[ $FORTE_ATTEMPT = 1 ] && cat /proc/self/limits";
        let run = format!("{LOWER} forte run -n 1 --max-restarts 1 sh -c '{rank}'");
        // A node that may lock any amount of memory keeps that.
        let compared = |text: &str| {
            Vec::from_iter(
                text.lines().filter(|it| !it.contains("locked memory")).map(String::from),
            )
        };
        assert_eq!(compared(&site.shell(&run).finish().ok().stdout), compared(&direct));
    });
}

#[test]
fn fortes_own_processes_are_not_held_to_the_submitters_soft_limits() {
    let rank =
        "ulimit -t; for pid in $PPID $LAUNCHER; do grep \"cpu time\" /proc/$pid/limits; done";
    let line =
        format!("ulimit -t 9000; ulimit -St 50; LAUNCHER=$$ exec forte run -n 1 sh -c '{rank}'");
    let ran = Site::standalone().shell(&line).finish().ok();
    let numbers = ran.stdout.split_whitespace().filter(|word| word.parse::<u32>().is_ok());
    assert_eq!(Vec::from_iter(numbers), ["50", "9000", "9000", "9000", "9000"]);
}

#[test]
fn a_job_over_http_may_state_limits_and_its_child_inherits_them() {
    let site = Site::cluster(1, 2);
    let submit = |script: String, mut spec: serde_json::Value| {
        spec["apps"] = json!([{"argv": ["sh", "-c", script], "procs": 1}]);
        spec["cwd"] = json!(site.path(""));
        site.http().post("/v1/jobs", spec).is(201)["id"].as_u64().unwrap()
    };
    let parent = submit(AWAIT_GO.into(), json!({"limits": {"nofile": 555, "cpu": 44}}));
    site.wait_for_state(parent, "running");
    let script = "echo $(ulimit -n) $(ulimit -t) >limits".into();
    let child = submit(script, json!({"parent": parent, "limits": {"cpu": 33}}));
    site.wait_for_state(child, "succeeded");
    site.write("go", "");
    assert_eq!(site.read("limits"), "555 33\n");
    let unknown = json!({"apps": [{"argv": ["true"]}], "limits": {"files": 1}});
    assert!(site.http().post("/v1/jobs", unknown).is(400).to_string().contains("nofile"));
}

#[test]
#[ignore = "needs curl"]
fn a_job_that_states_no_limits_has_those_with_which_the_cluster_was_started() {
    for nodes in ["--nodes 1", "--host localhost --interface lo"] {
        let site = Site::standalone();
        let up = format!("ulimit -St 500; forte cluster up cluster --servers 1 {nodes}");
        site.shell(&up).finish().ok();
        let app = json!({"argv": ["sh", "-c", "ulimit -t"], "procs": 1});
        let url = format!("{}/v1/jobs", site.endpoints()[0]);
        let mut post = site.command("curl");
        post.args(["-fsS", "--noproxy", "*", &url]);
        if url.starts_with("https") {
            post.args(["--cacert", "cluster/ca.pem"]);
        }
        post.args(["--oauth2-bearer", &site.token()]);
        post.args(["--json", &json!({"apps": [app]}).to_string()]).finish().ok();
        let ran = site.forte("attach 1 --cluster cluster").finish();
        site.forte("cluster down cluster").finish().ok();
        assert_eq!(ran.ok().stdout, "500\n", "{nodes}");
    }
}
