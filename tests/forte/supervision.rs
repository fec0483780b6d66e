//! What a node does for recovery and for debuggers: adoption, leases, watchdogs and held ranks.

use std::{thread::sleep, time::Duration};

use crate::support::*;

#[test]
fn a_restarted_agent_adopts_its_ranks_with_their_output_and_exit_codes() {
    let site = Site::cluster(1, 2);
    let script = format!(
        "echo $$; echo start >> starts; {AWAIT_GO}; echo alone; [ $FORTE_RANK = 1 ] || exit 3; \
         until [ -e end ]; do sleep 0.02; done; echo adopted"
    );
    let running = site.run("-n 2 --keep-going", &script).start();
    let pids = running.wait_for_pids(2);
    Site::kill(&site.agent("node1"));
    site.write("go", "");
    wait_until("a rank to exit with no agent", || pids.iter().any(|&pid| !is_alive(pid)));
    site.revive();
    running.wait_for_stdout("alone", 2);
    site.write("end", "");
    assert!(running.finish().exits(3).stdout.ends_with("alone\nalone\nadopted\n"));
    assert_eq!(site.read("starts"), "start\nstart\n");
    site.run("-n 2", "true").finish().ok();
}

#[test]
fn a_run_whose_shepherd_died_with_the_agent_is_lost_and_not_started_again() {
    let site = Site::cluster(1, 1);
    let running = site.run("-n 1", "echo $$; exec sleep 600").start();
    let rank = running.wait_for_pids(1)[0];
    Site::kill(&site.agent("node1"));
    signal(process_status(rank, "PPid"), Signal::KILL);
    wait_until("the rank to go", || !is_alive(rank));
    site.revive();
    assert_eq!(running.finish().exits(125).says("lost").stdout, format!("{rank}\n"));
}

#[test]
fn a_shepherd_enforces_a_lease_by_itself_and_only_for_a_job_that_has_one() {
    let site = Site::cluster(1, 2);
    let script = "echo $$; [ $FORTE_ATTEMPT != 0 ] || exec sleep 600";
    let leased = site.run("-n 1 --max-restarts 1 --lease 2", script).start();
    let plain = site.run("-n 1", script).start();
    let [leased_rank, plain_rank] = [&leased, &plain].map(|job| job.wait_for_pids(1)[0]);
    sleep(Duration::from_secs(3));
    assert!(is_alive(leased_rank), "renewals keep it running");

    let agent = site.agent("node1")["pid"].as_u64().unwrap() as u32;
    signal(agent, Signal::STOP);
    wait_until("the lease to run out", || !is_alive(leased_rank));
    signal(agent, Signal::CONT);
    assert_eq!(leased.finish().ok().stdout.lines().count(), 2);
    assert!(is_alive(plain_rank));
}

#[test]
fn a_rank_restarts_in_place_without_its_old_children() {
    everywhere(|site| {
        let script = "echo $FORTE_RANK.$FORTE_RESTARTS; [ $FORTE_RANK = 0 ] && { until [ -e go ]; do sleep 0.02; done; exit; }; \
                      [ $FORTE_RESTARTS = 0 ] || while [ -e /proc/$(cat child) ]; do sleep 0.02; done; \
                      sleep 600 & echo $! > child; [ $FORTE_RESTARTS = 2 ] && touch go";
        let ran =
            site.spread(2, "--max-local-restarts 2 --restart-backoff 10ms", script).finish().ok();
        assert_eq!(ran.sorted_lines(), ["0.0", "1.0", "1.1", "1.2"]);
    });
}

#[test]
fn the_next_attempt_gets_the_checkpoint() {
    everywhere(|site| {
        let script = "echo ${FORTE_CHECKPOINT-none}; [ $FORTE_ATTEMPT = 1 ] || { forte checkpoint step-9; exit 1; }";
        assert_eq!(
            site.spread(1, "--max-restarts 1", script).finish().ok().stdout,
            "none\nstep-9\n"
        );
    });
}

#[test]
fn a_frozen_rank_is_named_and_a_working_one_is_not() {
    everywhere(|site| {
        let script =
            "[ $FORTE_RANK = 1 ] && kill -STOP $$; while :; do echo tick; sleep 0.05; done";
        let ran = site.spread(2, "--progress-timeout 2", script).finish().exits(124);
        assert!(!ran.says("rank 1").says("stopped making progress").stderr.contains("rank 0"));
    });
}

#[test]
fn computing_is_progress_until_a_rank_reports_its_own() {
    let site = Site::standalone();
    let script = "timeout --foreground 2 sh -c 'while :; do :; done'; echo computed; \
                  touch $FORTE_PROGRESS; while :; do :; done";
    assert_eq!(
        site.spread(1, "--progress-timeout 1", script).finish().exits(124).stdout,
        "computed\n"
    );
}

#[test]
fn a_rank_whose_children_pass_the_memory_limit_is_killed() {
    everywhere(|site| {
        let hog = "dd if=/dev/zero bs=64M count=1 | sleep 600";
        site.spread(1, "--memory-limit 32M", hog).finish().exits(137).says("the limit is 32 MiB");
        site.spread(1, "--memory-limit 32M", "sleep 0.4").finish().ok();
    });
}

#[test]
#[ignore = "needs Python"]
fn pages_that_forks_share_count_once_until_they_are_copied() {
    let site = Site::standalone();
    let program = "import os, sys, time
pages = bytearray(b'x') * (40 << 20)
for _ in range(8):
    if os.fork() == 0:
        time.sleep(1)
        if sys.argv[1] == 'write':
            for at in range(0, len(pages), 4096): pages[at] = 1
            time.sleep(600)
        os._exit(0)
for _ in range(8): os.wait()";
    site.write("forks.py", program);
    let forks = |verb| site.forte(&format!("run -n 1 --memory-limit 200M python3 forks.py {verb}"));
    forks("read").finish().ok();
    forks("write").finish().exits(137).says("the limit is 200 MiB");
}

#[test]
fn a_child_job_has_its_parents_memory_limit() {
    let site = Site::standalone();
    let hog = "dd if=/dev/zero bs=64M count=1 | sleep 600";
    let child = serde_json::json!({"parent": 1, "apps": [{"argv": ["sh", "-c", hog], "procs": 1}]});
    site.write("child", child.to_string());
    let submit = "curl -s --oauth2-bearer $FORTE_TOKEN --json @child $FORTE_ENDPOINTS/v1/jobs";
    site.spread(1, "--memory-limit 32M", submit).finish().exits(137).says("child job 2 failed");
}

#[test]
fn an_orphan_that_leads_its_own_group_or_session_counts_towards_its_ranks_memory() {
    everywhere(|site| {
        // The pause lets it be orphaned before it grows.
        let hog = "sleep 0.2; dd if=/dev/zero bs=64M count=1 | sleep 600";
        for leader in ["timeout 600", "setsid"] {
            let rank = format!("({leader} sh -c '{hog}' &); sleep 600");
            let done = site.spread(1, "--memory-limit 32M", &rank).finish();
            done.exits(137).says("the limit is 32 MiB");
        }
    });
}

#[test]
fn ranks_can_be_held_at_their_first_instruction() {
    let site = Site::cluster(1, 2);
    let running = site.run("-n 2 --stop-at-start", "touch ran").start();
    let is_held = |pid: &u32| process_state(*pid) == Some('T');
    let held = wait_for("both ranks to stop", || {
        Some(site.processes().into_iter().filter(is_held).collect::<Vec<_>>())
            .filter(|it| it.len() == 2)
    });
    assert_eq!(std::fs::read_to_string(format!("/proc/{}/comm", held[0])).unwrap(), "sh\n");
    assert!(!site.path("ran").exists());
    wait_until("the job to take a signal", || site.forte("signal 1 CONT").finish().status == 0);
    running.finish().ok();
    assert!(site.path("ran").exists());
}

#[test]
fn chosen_ranks_run_in_a_window() {
    everywhere(|site| {
        let xterm = "#!/bin/sh\necho \"$2\" $3; shift 4; exec \"$@\"";
        site.shell("mkdir bin; cat > bin/xterm; chmod +x bin/xterm").feed(xterm).ok();
        let line =
            "PATH=$PWD/bin:$PATH forte run -n 2 --oversubscribe --xterm '1!' printenv FORTE_RANK";
        let ran = site.shell(line).finish().ok();
        let [zero, one, title] = ran.sorted_lines()[..] else { panic!("{}", ran.stdout) };
        assert_eq!([zero, one], ["0", "1"]);
        assert!(title.starts_with("job 1 rank 1 on ") && title.ends_with(" -hold"), "{title}");
    });
}

#[test]
#[ignore = "needs xterm and Xvfb"]
fn a_rank_in_a_window_keeps_its_exit_status() {
    let site = Site::standalone();
    for (script, status) in [("test -t 1", 0), ("exit 3", 3), ("kill -TERM $$", 143)] {
        let mut run = site.command("xvfb-run");
        // With no file of its own for that, it races with the X server to remove a directory.
        run.arg("--auth-file").arg(site.path("authority"));
        run.args("--auto-servernum forte run -n 1 --xterm 0 sh -c".split(' ')).arg(script);
        run.finish().exits(status);
    }
}

#[test]
#[ignore = "needs gdb"]
fn a_timeout_can_collect_every_ranks_stack() {
    everywhere(|site| {
        let ran = site
            .spread(2, "--timeout 1 --get-stack-traces --tag-output", "exec sleep 600")
            .finish()
            .exits(124);
        for rank in 0..2 {
            let frames = format!("[1,{rank}]<stderr>: #");
            let asleep = |line: &str| line.starts_with(&frames) && line.contains("nanosleep");
            assert!(ran.stderr.lines().any(asleep), "{}", ran.stderr);
        }
    });
}

#[test]
fn without_gdb_a_timeout_says_so_and_still_stops_the_job() {
    let site = Site::standalone();
    let mut run = site.forte("run -n 1 --timeout 0.3 --get-stack-traces /bin/sleep 600");
    run.env("PATH", "/nowhere").finish().exits(124).says("cannot collect stacks: gdb");
}
