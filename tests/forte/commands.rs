//! The commands that show and steer a cluster's jobs, nodes and events.

use serde_json::json;

use crate::support::*;

fn small_cluster() -> Site {
    Site::cluster_with("--servers 1 --nodes 2 --slots 2")
}

#[test]
fn status_says_who_a_gate_waits_for_and_watch_follows_it_to_the_end() {
    let site = small_cluster();
    let script =
        "until [ $FORTE_RANK != 3 ] || [ -e go ]; do sleep 0.02; done; forte gate wait meet";
    let job = site.detach("-n 4", script);
    let watch = site.forte(&format!("status {job} --watch")).start();
    watch.wait_for_stdout("gate meet: 3 of 4; missing rank 3 on node2, for ", 1);
    site.write("go", "");
    let shown = watch.finish().ok().stdout;
    assert!(shown.contains("succeeded, status 0") && !shown.contains('\x1b'), "{shown}");
}

#[test]
fn status_shows_a_job_as_it_was() {
    let site = small_cluster();
    site.run("-n 2", "exit 1").finish().exits(1);
    let submitted = site.json("events --job 1 --count 1");
    assert_eq!(site.json(&format!("status 1 --at {}", submitted["seq"]))["state"], "pending");
    assert_eq!(site.json("status 1")["state"], "failed");
    assert!(site.forte("status 1 --trace").finish().ok().json()["traceEvents"].is_array());
}

#[test]
fn a_jobs_events_stop_with_the_job_whichever_types_are_shown() {
    let site = small_cluster();
    site.forte("run -n 2 true").finish().ok();
    let shown = site.forte("events --job 1 --type gate.opened").finish().ok().stdout;
    let gates =
        shown.lines().map(|line| line.split(' ').find_map(|word| word.strip_prefix("gate=")));
    assert_eq!(gates.collect::<Vec<_>>(), ["mapped", "launched", "terminated"].map(Some));
    site.forte("events --job 2").finish().exits(2).says("2");
}

#[test]
fn run_writes_its_pid_the_map_and_an_xml_file_on_request() {
    everywhere(|site| {
        let run = site
            .forte("run -n 1 --report-pid pid --display-map --xml-file out.xml echo hi")
            .start();
        let pid = run.pid();
        let done = run.finish().ok().says("RANK");
        assert_eq!((done.stdout.as_str(), site.read("pid")), ("", format!("{pid}\n")));
        assert!(site.read("out.xml").ends_with(">hi&#010;</stdout>\n</mpirun>\n"));
    });
}

#[test]
fn jobs_are_filtered_and_their_text_cannot_reach_the_terminal() {
    let site = small_cluster();
    site.run("-n 1 --name good", "true").finish().ok();
    std::os::unix::fs::symlink("/bin/sh", site.path("\x1b[2Jsh")).unwrap();
    let mut bad = site.forte("run -n 1 --quiet");
    bad.args(["./\x1b[2Jsh", "-c", r"printf '\033]0;title\007' >&2; exit 1"]).finish().exits(1);

    let ids = |filter: &str| {
        let list = site.json(&format!("jobs {filter}"));
        json!(list["jobs"].as_array().unwrap().iter().map(|job| &job["id"]).collect::<Vec<_>>())
    };
    assert_eq!(ids("--state failed"), json!([2]));
    assert_eq!(ids("--name good"), json!([1]));
    assert_eq!(ids("--active"), json!([]));
    for command in ["jobs", "status 2", "procs 2", "wait 2", "events --job 2"] {
        let Finished { stdout, stderr, .. } = site.forte(command).finish();
        let shown = stdout + &stderr;
        assert!(shown.contains("1b") && !shown.contains(['\x1b', '\x07']), "{command}: {shown:?}");
    }
}

#[test]
fn the_process_table_has_each_ranks_node_and_pid() {
    everywhere(|site| {
        let script = "echo $FORTE_RANK $FORTE_NODE $$";
        let done = site.run("-n 2 --map-by node --output-proctable", script).finish().ok();
        let rows = done.stderr.lines().skip(1);
        let rows = rows.map(|row| row.split_whitespace().take(3).collect::<Vec<_>>().join(" "));
        assert_eq!(rows.collect::<Vec<_>>(), done.sorted_lines());
    });
}

#[test]
fn a_job_goes_step_by_step_and_a_held_gate_opens_on_release() {
    let site = small_cluster();
    site.detach("-n 2 --stop-after create --hold go", "forte gate wait go --data $FORTE_RANK");
    assert_eq!(site.json("procs 1")["procs"], json!([]));
    site.forte("advance 1 map").finish().ok();
    wait_until("the map", || site.json("procs 1")["procs"][1]["state"] == "mapped");
    site.forte("advance 1").finish().ok();
    wait_until("both to arrive", || site.forte("status 1").finish().stdout.contains("go: 2 of 2"));
    site.forte("gate release go --job 1").finish().ok();
    assert_eq!(site.forte("attach 1").finish().ok().stdout, "{\"0\":0,\"1\":1}\n".repeat(2));
}

#[test]
fn gate_wait_tells_a_timeout_from_a_deserter() {
    let script = r#"[ $FORTE_RANK = 1 ] && { until [ -e go ]; do sleep 0.02; done; exit 0; }
        forte gate wait late --timeout 0.1; echo $?; touch go; forte gate wait never; echo $?"#;
    assert_eq!(Site::standalone().run("-n 2", script).finish().ok().stdout, "124\n1\n");
}

#[test]
fn a_restart_is_announced_and_resumes_from_its_checkpoint() {
    everywhere(|site| {
        let script = r#"[ $FORTE_ATTEMPT = 1 ] && exec echo "from $FORTE_CHECKPOINT"
            forte checkpoint step-9; exit 3"#;
        let done = site.run("-n 1 --max-restarts 1", script).finish().ok();
        assert_eq!(done.stdout, "from step-9\n");
        assert_eq!(done.says("restarting job 1").stderr.matches("status 3").count(), 1);
    });
}

#[test]
fn a_drained_node_takes_no_job_until_it_is_resumed() {
    let site = small_cluster();
    site.forte("node drain node1").finish().ok();
    assert_eq!(site.json("nodes --state drained")["nodes"][0]["name"], "node1");
    assert_eq!(site.run("-n 1", "echo $FORTE_NODE").finish().ok().stdout, "node2\n");
    site.forte("node resume node1").finish().ok();
    site.forte("run -n 4 true").finish().ok();
    site.forte("node remove node1").finish().exits(2).says("node1");
}

#[test]
fn leaving_attach_does_not_harm_the_job() {
    let site = small_cluster();
    site.detach("-n 1", "echo ready; until [ -e go ]; do sleep 0.02; done");
    let attach = site.forte("attach 1").start();
    attach.wait_for_stdout("ready", 1);
    attach.signal(Signal::INT);
    attach.finish().exits(130);
    site.write("go", "");
    site.forte("wait 1").finish().ok();
}

#[test]
fn exec_gets_each_event_as_data_and_resumes_where_it_stopped() {
    let site = small_cluster();
    for _ in 0..3 {
        site.run("-n 1 --name '$(touch injected)'", "true").finish().ok();
    }
    let events = |options: &str, command: &str| {
        let line = format!("events --after 0 --type job.ended --cursor seen {options} --exec");
        site.forte(&line).arg(command).finish()
    };
    let first = events("--count 1", "cat").ok().json();
    assert_eq!(first["summary"]["name"], "$(touch injected)");
    assert_eq!(events("", "echo $FORTE_EVENT_JOB; false").exits(1).stdout, "2\n");
    assert_eq!(events("--count 2", "echo $FORTE_EVENT_JOB").ok().stdout, "2\n3\n");
    assert!(!site.path("injected").exists());
}

#[test]
fn in_a_rank_commands_reach_its_own_runtime_and_run_stays_standalone() {
    everywhere(|site| {
        site.forte("run -n 1 true").finish().ok();
        let script = r#"forte status $FORTE_JOB --json >/dev/null && forte run -n 1 sh -c 'echo $FORTE_JOB'"#;
        assert_eq!(site.run("-n 1", script).finish().ok().stdout, "1\n");
    });
}

#[test]
fn common_options_may_come_before_run() {
    let site = small_cluster();
    let mut run = site.forte("--cluster cluster run -n 1 printenv FORTE_NODE");
    assert_eq!(run.env_remove("FORTE_CLUSTER").finish().ok().stdout, "node1\n");
}

#[test]
fn doctor_finds_a_low_limit_an_unusable_directory_and_a_cluster_that_is_down() {
    let site = small_cluster();
    let state = |report: &Finished, name: &str| {
        let checks = report.json()["checks"].take();
        checks.as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()["state"]
            .clone()
    };
    let healthy = site.forte("doctor --json").finish().ok();
    assert_eq!(state(&healthy, "cluster"), "ok");

    site.forte("cluster down").finish().ok();
    let script = "ulimit -n 256; TMPDIR=missing forte doctor --json";
    let ill = site.command("sh").args(["-c", script]).finish().exits(1);
    assert_eq!(state(&ill, "open files"), "warning");
    assert_eq!(state(&ill, "temporary files"), "failed");
    assert_eq!(state(&ill, "cluster"), "failed");
}
