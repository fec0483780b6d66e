//! What ranks leave running is never killed in silence, and lives on where mpirun would let it.

use super::assert_nothing_is_left;
use crate::support::*;

/// Leaves a process that has let go of the output, and prints its id once that is so.
const LEAVE_DAEMON: &str = "d=$(setsid sleep 601 </dev/null >/dev/null 2>&1 & echo $!); \
    until grep -q ^sleep /proc/$d/comm; do sleep 0.01; done; echo $d";

/// A standalone job's options for two nodes, which are both this machine.
const TWO_NODES: &str = "--host localhost:1,127.0.0.1:1";

fn bash(site: &Site, options: &str, script: &str) -> Running {
    let options = format!("run --oversubscribe --map-by node {options} bash -c");
    site.forte(&options).arg(script).start()
}

fn pids(done: &Finished) -> Vec<u32> {
    done.stdout.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

#[test]
fn a_filter_that_finishes_after_its_rank_delivers_everything() {
    everywhere(|site| {
        let script = "exec > >(sleep 1; cat); echo result";
        for options in ["", "--max-local-restarts 1", "--max-restarts 1", "--pty"] {
            let done = bash(site, &format!("-n 2 --grace 60 {options}"), script).finish().ok();
            assert_eq!((&*done.stdout, &*done.stderr), ("result\nresult\n", ""), "{options}");
        }
    });
}

#[test]
fn a_filter_that_outlasts_the_grace_is_named_and_fails_the_job() {
    everywhere(|site| {
        let piped = "exec > >(sleep 602; cat); echo result";
        let named = "rm -f f; mkfifo f; (exec 5<f; sleep 602; cat <&5) & echo result > f";
        let moved = "exec > >(exec 5<&0 </dev/null; sleep 602; cat <&5); echo result";
        let closed = "exec > >(all=$(cat); exec <&-; sleep 602; echo $all); echo result";
        for script in [piped, named, moved, closed] {
            let done = bash(site, "-n 1 --grace 0.3 --max-restarts 1", script).finish().exits(125);
            let done = done.says("`sleep 602` (pid").says("output of rank 0 on");
            assert!(!done.stderr.contains("restarting"), "{}", done.stderr);
        }
    });
}

#[test]
#[ignore = "needs python3"]
fn a_filter_that_reads_a_socket_and_outlasts_the_grace_fails_the_job() {
    let script = "import socket, subprocess; ours, theirs = socket.socketpair(); \
                  subprocess.Popen('sleep 602; cat', shell=True, stdin=theirs); ours.send(b'x')";
    let site = Site::standalone();
    site.forte("run -n 1 --grace 0.3 python3 -c").arg(script).finish().exits(125).says("sleep 602");
}

#[test]
fn on_a_cluster_a_filter_that_writes_to_a_file_gets_the_whole_grace() {
    let site = Site::cluster(1, 1);
    let script = "exec > >(exec >file 2>&1; cat >all; sh -c 'sleep 3; cat all' </dev/null; :) 2>&1; echo result";
    assert_eq!(bash(&site, "-n 1 --grace 60", script).finish().ok().stderr, "");
    assert_eq!(site.read("file"), "result\n");
    bash(&site, "-n 1 --grace 0.3", &script.replace("sleep 3", "sleep 602")).finish().exits(125);
}

#[test]
fn a_restart_waits_for_a_filter_and_does_not_hide_that_one_was_killed() {
    let site = Site::standalone();
    let script = |seconds| {
        format!(
            "[ $FORTE_ATTEMPT$FORTE_RESTARTS = 00 ] || exec echo second; \
             exec > >(sleep {seconds}; cat); echo first; kill -KILL $$"
        )
    };
    for restarts in ["--max-restarts 1", "--max-local-restarts 1"] {
        let done = bash(&site, &format!("-n 1 --grace 600 {restarts}"), &script(3)).finish();
        assert_eq!(done.ok().stdout, "first\nsecond\n");
        let done = bash(&site, &format!("-n 1 --grace 0.3 {restarts}"), &script(602)).finish();
        assert!(done.exits(125).says("may be missing").stdout.ends_with("second\n"));
    }
}

#[test]
#[ignore = "needs python3"]
fn a_restart_does_not_wait_for_the_workers_of_a_pool() {
    let site = Site::standalone();
    let program = "import multiprocessing, os, time
if __name__ == '__main__' and os.environ['FORTE_ATTEMPT'] + os.environ['FORTE_RESTARTS'] == '00':
    pools = [multiprocessing.get_context(method).Pool(2) for method in ('fork', 'spawn')]
    for pool in pools:
        pool.apply(os.getpid)
        pool.map_async(time.sleep, [600] * 8, 1)
    os.kill(os.getpid(), 9)";
    site.write("pool.py", program);
    for restarts in ["--max-restarts 1", "--max-local-restarts 1"] {
        site.forte(&format!("run -n 1 --grace 600 {restarts} python3 pool.py")).finish().ok();
    }
}

#[test]
fn a_slow_reader_prolongs_the_grace_for_a_filter_but_not_for_an_endless_writer() {
    let site = Site::standalone();
    // It reads at most 3.3 MB a second, and prints how many pieces of 64 KiB it got.
    let reader = "n=0; while [ $(head -c 65536 | wc -c) = 65536 ]; do n=$((n + 1)); sleep 0.02; done; \
                  echo $n";
    let pieces = |options, script| {
        let line =
            format!("(forte run -n 1 {options} bash -c '{script}'; echo $? >status) | ({reader})");
        let done = site.shell(&line).finish().ok();
        assert_eq!(site.read("status"), "0\n", "{done:?}");
        done.stdout.trim().parse::<u32>().unwrap()
    };
    assert!(pieces("--grace 1", "yes $(seq 30) &") < 400);
    assert_eq!(pieces("--grace 1", "exec > >(cat; yes $(seq 30) | head -c 20M)"), 320);
}

#[test]
fn a_process_that_is_left_running_gets_all_of_the_input() {
    everywhere(|site| {
        let script = "[ $FORTE_RANK = 1 ] && exec sleep 0.5; exec 3<&0; (sleep 0.2; wc -c <&3) &";
        for ranks in [1, 2] {
            let done = site.spread(ranks, "--grace 60", script).feed(noise(1 << 20)).ok();
            assert_eq!(done.stdout, "1048576\n");
        }
    });
}

#[test]
fn a_process_that_is_left_running_cannot_keep_the_input_from_other_ranks() {
    let site = Site::standalone();
    let script = "[ $FORTE_RANK = 1 ] && exec wc -c; exec 3<&0; sleep 608 <&3 &";
    let done = site.spread(2, "--stdin all --grace 0.3", script).feed(noise(1 << 20)).ok();
    assert_eq!(done.says("ended the input of what rank 0 left running").stdout, "1048576\n");
}

#[test]
fn a_filter_that_only_a_background_process_keeps_open_loses_nothing() {
    everywhere(|site| {
        let script = "exec > >(sort) 2>&1; echo b; sleep 603 & echo a";
        let done = bash(site, "-n 1 --grace 1", script).finish().ok().says("`sleep 603` (pid");
        assert!(done.stdout == "a\nb\n" && !done.stderr.contains("sort"), "{done:?}");
    });
}

#[test]
fn a_process_that_holds_the_output_is_named_after_the_grace() {
    everywhere(|site| {
        // It shares the job's input, which does not make it a filter.
        let script = "(trap '' TERM; exec sleep 604) <&0 & echo $!; printf unfinished >&2";
        let done = site.spread(1, "--grace 0.3", script).feed("").ok().says("unfinished");
        let pids = pids(&done);
        let why = "sent SIGKILL to what still held the output after the --grace of 300ms";
        done.says(&format!("{why}: `sleep 604` (pid {})", pids[0]));
        assert_nothing_is_left(site, &pids);
    });
}

#[test]
fn the_grace_starts_when_the_last_rank_of_the_whole_job_has_exited() {
    let check = |site: &Site, hosts| {
        // Rank 0 needs the helper for much longer than the grace, and learns of rank 1's exit.
        let script = "if [ $FORTE_RANK = 1 ]; then (until [ -e go ]; do sleep 0.02; done; \
                      echo served; touch served) & exit; fi; forte gate wait never 2>/dev/null; \
                      sleep 1; touch go; until [ -e served ]; do sleep 0.02; done";
        let done = bash(site, &format!("-n 2 --grace 0.3 {hosts}"), script).finish().ok();
        assert_eq!(done.stdout, "served\n");
    };
    check(&Site::standalone(), TWO_NODES);
    check(&Site::cluster(2, 1), "");
}

#[test]
fn a_suspended_job_uses_up_no_grace_and_its_status_says_what_it_waits_for() {
    let site = Site::cluster(1, 1);
    let script = format!("({AWAIT_GO}; echo late) & echo $! > pid");
    let job = site.detach("-n 1 --grace 3", &script);
    wait_until("the rank to exit", || {
        let status = site.forte(&format!("status {job}")).finish().ok();
        status.stdout.contains("waiting for the processes left running on node1")
    });
    site.forte(&format!("suspend {job}")).finish().ok();
    let helper = site.read("pid").trim().parse().unwrap();
    wait_until("the helper to stop", || process_state(helper) == Some('T'));
    site.run("-n 1 --oversubscribe", "sleep 4").finish().ok();
    site.write("go", "");
    site.forte(&format!("resume {job}")).finish().ok();
    assert_eq!(site.forte(&format!("attach {job}")).finish().ok().stdout, "late\n");
}

#[test]
fn a_daemon_outlives_a_standalone_job_that_succeeds_and_costs_it_no_wait() {
    let site = Site::standalone();
    let script = format!("{LEAVE_DAEMON}; [ $FORTE_RANK = 0 ] || forte run -n 1 true");
    let mut daemons = Vec::new();
    for command in
        [&format!("run -n 2 --grace 600 {TWO_NODES}"), "torchrun --nproc-per-node 2 --no-python"]
    {
        let done = site.forte(&format!("{command} sh -c")).arg(&script).finish().ok();
        assert_eq!(done.stderr, "");
        daemons.extend(pids(&done));
    }
    let mut left = site.processes();
    left.sort_unstable();
    daemons.sort_unstable();
    assert!(left == daemons && daemons.len() == 4, "{left:?} and {daemons:?}");
}

#[test]
fn a_daemon_outlives_a_job_that_prints_nothing() {
    let site = Site::standalone();
    site.run("-n 1", &format!("{{ {LEAVE_DAEMON}; }} > pid")).finish().ok();
    assert!(is_alive(site.read("pid").trim().parse().unwrap()));
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn a_daemon_outlives_the_launchers_that_forte_stands_in_for() {
    let site = Site::standalone();
    // Hydra would wait for the descriptors that it leaves open in its ranks.
    let script = format!("for n in $(seq 3 63); do eval \"exec $n>&-\"; done; {LEAVE_DAEMON}");
    let launchers = [Mpi::OpenMpi.launcher(&site), Mpi::Mpich.launcher(&site)];
    for mut launcher in launchers.into_iter().chain([site.forte("mpirun")]) {
        let done = launcher.args(["-n", "1", "bash", "-c", &script]).finish().ok();
        assert!(is_alive(pids(&done)[0]), "{done:?}");
    }
}

#[test]
fn only_the_holder_is_killed_beside_a_daemon() {
    let site = Site::standalone();
    for options in ["", "--pty"] {
        let script = format!("{LEAVE_DAEMON}; sleep 605 & echo $!");
        let done = site.spread(1, &format!("--grace 0.3 {options}"), &script).finish().ok();
        assert_eq!(pids(&done).into_iter().map(is_alive).collect::<Vec<_>>(), [true, false]);
        assert!(!done.says("`sleep 605`").stderr.contains("601"));
    }
}

#[test]
fn a_cluster_removes_a_daemon_and_names_it_in_the_logs() {
    let site = Site::cluster(1, 1);
    let done = site.run("-n 1 --grace 600", LEAVE_DAEMON).finish().ok();
    let pids = pids(&done);
    let remark = format!(
        "forte: on node1, sent SIGTERM to what was left running, as nothing outlives a cluster's \
         job: `sleep 601` (pid {})\n",
        pids[0]
    );
    assert_eq!(done.stderr, remark);
    assert_eq!(site.forte("logs 1").finish().ok().stderr, remark);
    assert_nothing_is_left(&site, &pids);
}

#[test]
fn a_daemon_on_a_node_that_has_finished_goes_with_a_job_that_ends_badly() {
    let script = format!(
        "[ $FORTE_RANK = 1 ] && {{ {LEAVE_DAEMON}; exit; }}; forte gate wait never 2>/dev/null; \
         echo; {AWAIT_GO}; exit 3"
    );
    let endings = [
        ("", None, 3),
        ("--keep-going", None, 3),
        ("", Some(Signal::INT), 130),
        ("", Some(Signal::KILL), -9),
    ];
    for (options, signal, status) in endings {
        let site = Site::standalone();
        let running = site.run(&format!("-n 2 {TWO_NODES} {options}"), &script).start();
        let pids = running.wait_for_pids(2);
        assert!(is_alive(pids[0]));
        match signal {
            Some(signal) => running.signal(signal),
            None => site.write("go", ""),
        }
        let done = running.finish().exits(status);
        assert!(status == -9 || done.stderr.contains("`sleep 601`"), "{done:?}");
        wait_until("every process to go", || site.processes().is_empty());
    }
}

#[test]
fn a_daemon_of_a_child_job_is_no_later_childs_and_shares_the_whole_jobs_fate() {
    for status in [0, 3] {
        let site = Site::standalone();
        site.write("daemon", LEAVE_DAEMON);
        let child = |argv| {
            let spec = format!(
                r#"{{"parent":1,"beside":true,"cwd":"'$PWD'","apps":[{{"argv":{argv}}}]}}"#
            );
            format!(
                "curl -so /dev/null --oauth2-bearer $FORTE_TOKEN --json '{spec}' $FORTE_ENDPOINTS/v1/jobs"
            )
        };
        let (first, second) = (child(r#"["sh","daemon"]"#), child(r#"["false"]"#));
        let script = format!(
            "{first}; forte wait 2; {second}; forte wait -q 3; echo; {AWAIT_GO}; exit {status}"
        );
        let running = site.run("-n 1", &script).start();
        let daemon = running.wait_for_pids(2)[0];
        assert!(is_alive(daemon));
        site.write("go", "");
        let done = running.finish().exits(status);
        assert_eq!(is_alive(daemon), status == 0);
        assert_eq!(done.stderr.contains("`sleep 601`"), status != 0, "{done:?}");
    }
}

#[test]
fn a_dead_ranks_children_are_signalled_and_the_restart_follows_at_once() {
    everywhere(|site| {
        site.write("child", format!("trap 'echo saved; exit' TERM; touch ready; {IDLE}"));
        let script = "[ $FORTE_ATTEMPT = 1 ] && { echo again; exit; }; \
                      [ $FORTE_RANK = 0 ] && exec sleep 600; \
                      sh child & until [ -e ready ]; do sleep 0.02; done; kill -KILL $$";
        let done = site.spread(2, "--max-restarts 1 --grace 600", script).finish().ok();
        let done = done.says("sent SIGTERM to what failed rank 1 left running: `sh child` (pid");
        assert_eq!(done.stdout, "saved\nagain\nagain\n");
    });
}

#[test]
fn a_failed_ranks_last_words_come_through_its_filter() {
    everywhere(|site| {
        let script = "exec > >(sleep 0.3; cat); echo why; exit 3";
        assert_eq!(bash(site, "-n 1", script).finish().exits(3).stdout, "why\n");
        let restarted = bash(site, "-n 1 --max-local-restarts 1", script).finish().exits(3);
        assert_eq!(restarted.stdout, "why\nwhy\n");
    });
}

#[test]
fn a_rank_that_fails_alone_or_is_cancelled_takes_only_its_own_daemons_along() {
    let cancel = format!("forte cancel 1 --rank 1 >/dev/null; {IDLE}");
    let endings = [
        ("--keep-going", "exit 3", 3, "failed rank 1"),
        ("--keep-going --progress-timeout 1", "kill -STOP $$", 124, "failed rank 1"),
        ("--max-local-restarts 1", "exit 3", 0, "a restart must not meet"),
        ("", &cancel, 0, "cancelled rank 1"),
    ];
    for (options, ending, status, why) in endings {
        let site = Site::standalone();
        let script = format!(
            "[ $FORTE_RESTARTS = 0 ] || exit 0; {{ {LEAVE_DAEMON}; }} > $FORTE_RANK; \
             if [ $FORTE_RANK = 1 ]; then {ending}; fi; \
             until [ -s 1 ] && [ ! -e /proc/$(cat 1) ]; do sleep 0.02; done; kill -0 $(cat 0)"
        );
        let done = site.spread(2, options, &script).finish().exits(status).says(why);
        assert!(!done.stderr.contains("then rank 0"), "{done:?}");
        done.says(&format!("`sleep 601` (pid {})", site.read("1").trim()));
        assert_eq!(is_alive(site.read("0").trim().parse().unwrap()), status == 0);
    }
}

#[test]
fn a_job_that_succeeds_without_its_cancelled_ranks_names_them() {
    everywhere(|site| {
        let script = "[ $FORTE_RANK = 1 ] && exec sleep 600; forte cancel 1 --rank 1 >&2";
        site.spread(2, "", script).finish().ok().says("sent SIGTERM to cancelled rank 1\n");
    });
}

#[test]
fn a_timeout_names_a_crowd_in_one_short_line_of_plain_text() {
    let site = Site::standalone();
    let script = "for n in $(seq 200); do setsid sleep 606 & done; \
                  setsid sh -c 'sleep 607; :' $'\\e[2J\\nforte: fine' & exec sleep 600";
    let done = bash(&site, "-n 1 --timeout 5", script).finish().exits(124);
    let done = done.says("and 195 more)").says(r"\u{1b}[2J\nforte: fine");
    assert!(done.stderr.len() < 1000 && !done.stderr.contains('\x1b'), "{done:?}");
    assert_nothing_is_left(&site, &[]);
}

#[test]
#[ignore = "needs root, iproute2 and OpenSSH"]
fn over_ssh_a_daemon_outlives_only_a_job_that_succeeds_on_every_host() {
    let hosts = Hosts::new(2);
    for (status, left) in [(3, &[][..]), (0, &["sleep"])] {
        let script = format!(
            "[ $FORTE_RANK = 1 ] && {{ {LEAVE_DAEMON}; exit; }}; forte gate wait never; exit {status}"
        );
        let run = format!("run -n 2 --host host1,host2 --grace 600 sh -c '{script}'");
        let done = hosts.forte("login", &run).finish().exits(status);
        assert_eq!(done.stderr.contains("on host2, sent SIGTERM"), status != 0, "{done:?}");
        wait_until("Forte to leave the host", || hosts.processes("host2") == left);
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn under_slurm_the_job_step_lasts_as_long_as_a_daemon() {
    let hosts = Hosts::bare(0);
    hosts.lan.start_slurm("login").unwrap();
    hosts.write("login", "/root/daemon", LEAVE_DAEMON);
    let script = "daemon=$(forte run --host n2 sh daemon); forte run true; kill -0 $daemon
        ps -o args= -p $(ps -o ppid= -p $daemon) | grep -o outpost; kill $daemon
        while squeue --steps | grep -q forte; do sleep 0.1; done";
    hosts.write("login", "/root/job", script);
    let done = hosts.sh("login", "salloc --quiet --nodes 3 sh -e job").finish().ok();
    assert_eq!(done.stdout, "outpost\n");
}

#[test]
#[ignore = "needs root"]
fn a_process_of_another_user_is_named_once_and_blamed_on_no_later_job() {
    let site = Site::standalone();
    // The cluster's user is unprivileged, and `switch` makes a process another such user's.
    let script = "set -e; chmod 777 . tmp; cp $(command -v forte) .
        install -o 65533 -m 4755 $(command -v setpriv) switch
        forte() { setpriv --reuid 65534 --regid 65534 --clear-groups ./forte $@; }
        forte cluster up lab --servers 1 --nodes 1 --slots 1 >/dev/null 2>&1
        forte run --cluster lab --grace 0.1 sh leave; echo later >&2
        forte run --cluster lab --grace 0.1 true; forte cluster down lab 2>/dev/null";
    site.write("leave", LEAVE_DAEMON.replace("setsid", "./switch --reuid 65533"));
    let done = site.shell(script).finish().ok().says("`sleep 601`");
    assert!(done.stderr.ends_with("it runs on as another user\nlater\n"), "{done:?}");
}
