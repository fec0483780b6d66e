//! Signals to the launcher, and signals that users aim at ranks.

use std::{
    io::{BufRead, BufReader},
    time::{Duration, Instant},
};

use crate::support::*;

/// Starts two ranks with these traps, on different nodes if there are two, and gives their pids.
fn start_idle(site: &Site, options: &str, traps: &str) -> (Running, Vec<u32>) {
    let script = format!("{traps}\necho ready $$; {IDLE}");
    let run = site.run(&format!("-n 2 --map-by node {options}"), &script).start();
    let ready = run.wait_for_stdout("\n", 2);
    (run, ready.split_whitespace().filter_map(|word| word.parse().ok()).collect())
}

#[test]
fn int_and_term_reach_the_ranks_as_themselves() {
    everywhere(|site| {
        for (which, name, status) in [(Signal::INT, "INT", 130), (Signal::TERM, "TERM", 143)] {
            let traps = "for s in INT TERM; do trap \"echo got $s; exit 0\" $s; done";
            let (run, _) = start_idle(site, "", traps);
            run.signal_group(which);
            let done = run.finish().exits(status);
            assert_eq!(done.stdout.matches(&format!("got {name}\n")).count(), 2, "{done:?}");
        }
    });
}

#[test]
fn a_slow_handler_finishes_and_the_launcher_returns_at_once_with_its_output() {
    everywhere(|site| {
        let (run, _) = start_idle(site, "--grace 600", "trap 'sleep 1; echo saved; exit' TERM");
        run.signal(Signal::TERM);
        assert_eq!(run.finish().exits(143).stdout.matches("saved").count(), 2);
    });
}

#[test]
fn ranks_that_ignore_the_signal_are_killed_after_the_grace_and_that_is_said() {
    everywhere(|site| {
        let (run, pids) = start_idle(site, "--grace 0.5", "trap '' TERM");
        let start = Instant::now();
        run.signal(Signal::TERM);
        run.finish().exits(143).says("SIGKILL");
        assert!(start.elapsed() >= Duration::from_millis(500));
        assert!(!pids.into_iter().any(is_alive));
    });
}

#[test]
fn a_second_ctrl_c_kills_at_once() {
    everywhere(|site| {
        let (run, pids) = start_idle(site, "--grace 600", "trap 'echo not yet' INT");
        run.signal(Signal::INT);
        run.wait_for_stdout("not yet", 2);
        run.wait_for_stderr("again");
        // No finger is quicker.
        std::thread::sleep(Duration::from_millis(100));
        run.signal(Signal::INT);
        run.finish().exits(130);
        assert!(!pids.into_iter().any(is_alive));
    });
}

#[test]
fn the_terminating_signal_is_selectable() {
    everywhere(|site| {
        let script = r#"trap 'echo got USR2; exit' USR2
            forte gate wait armed
            [ $FORTE_RANK = 0 ] && exit 5
            while :; do sleep 0.05; done"#;
        let done = site.run("-n 2 --stop-signal USR2", script).finish().exits(5);
        assert_eq!(done.stdout, "got USR2\n");
    });
}

#[test]
fn a_hang_up_ends_a_standalone_job() {
    let site = Site::standalone();
    let (run, _) = start_idle(&site, "", "trap 'echo got HUP; exit' HUP");
    run.signal(Signal::HUP);
    assert_eq!(run.finish().exits(129).stdout.matches("got HUP").count(), 2);
}

#[test]
fn a_hang_up_only_detaches_from_a_cluster_job() {
    let site = Site::cluster(2, 4);
    let (run, pids) = start_idle(&site, "", "trap 'exit 6' USR1");
    run.signal(Signal::HUP);
    run.finish().exits(129).says("forte attach 1");
    assert!(pids.into_iter().all(is_alive));
    site.forte("signal 1 USR1").finish().ok();
    site.forte("wait 1").finish().exits(6);
}

#[test]
fn under_nohup_a_hang_up_changes_nothing() {
    everywhere(|site| {
        let script = "trap 'exit 0' USR1; echo ready; while :; do sleep 0.05; done";
        let run = site.command("nohup").args([FORTE, "run", "-n", "1", "sh", "-c", script]).start();
        run.wait_for_stdout("ready", 1);
        run.signal(Signal::HUP);
        run.signal(Signal::USR1);
        run.finish().ok();
    });
}

#[test]
fn usr1_and_usr2_are_forwarded_and_the_job_goes_on() {
    everywhere(|site| {
        let (run, _) = start_idle(site, "", "trap 'echo one' USR1; trap 'echo two; exit 0' USR2");
        run.signal(Signal::USR1);
        run.wait_for_stdout("one", 2);
        run.signal(Signal::USR2);
        assert_eq!(run.finish().ok().stdout.matches("two").count(), 2);
    });
}

#[test]
fn ctrl_z_stops_ranks_and_launcher_and_fg_resumes_both() {
    everywhere(|site| {
        let (run, mut pids) = start_idle(site, "", "trap 'exit 0' USR1");
        pids.push(run.pid());
        let stopped = || pids.iter().filter(|&&pid| process_state(pid) == Some('T')).count();
        for _ in 0..2 {
            run.signal_group(Signal::TSTP);
            wait_until("all to stop", || stopped() == 3);
            if site.is_cluster() {
                site.wait_for_state(1, "suspended");
            }
            run.signal_group(Signal::CONT);
            wait_until("all to go on", || stopped() == 0);
        }
        run.signal(Signal::USR1);
        run.finish().ok();
    });
}

#[test]
fn a_closed_pipe_stops_the_job_with_a_quiet_141() {
    everywhere(|site| {
        let (reader, writer) = std::io::pipe().unwrap();
        let run = site.run("-n 1", "echo $$; exec yes").stdout(writer).start();
        let pid = BufReader::new(reader).lines().next().unwrap().unwrap();
        assert_eq!(run.finish().exits(141).stderr, "");
        assert!(!is_alive(pid.parse().unwrap()));
    });
}

#[test]
fn ctrl_c_works_while_the_reader_of_the_output_is_stuck() {
    everywhere(|site| {
        let (reader, writer) = std::io::pipe().unwrap();
        let run = site.run("-n 1 --grace 0.2", "echo $$; exec yes").stdout(writer).start();
        let mut lines = BufReader::new(reader).lines();
        let pid = lines.next().unwrap().unwrap().parse().unwrap();
        run.signal(Signal::INT);
        run.finish().exits(130);
        assert!(!is_alive(pid));
    });
}

#[test]
fn signal_and_cancel_aim_at_chosen_ranks() {
    let site = Site::cluster(2, 4);
    let traps = "trap 'echo $FORTE_RANK got USR1' USR1";
    let (run, _) = start_idle(&site, "--keep-going", traps);
    site.forte("signal 1 SIGUSR1 --rank 1").finish().ok();
    run.wait_for_stdout("1 got USR1", 1);

    site.forte("cancel 1 --rank 0").finish().ok();
    let states = || {
        let procs = site.json("procs 1");
        [0, 1].map(|rank| procs["procs"][rank]["state"] == "running")
    };
    wait_until("rank 0 alone to end", || states() == [false, true]);

    site.forte("cancel 1").finish().ok();
    let done = run.finish().exits(143);
    assert!(!done.stdout.contains("0 got USR1"), "{done:?}");
}

#[test]
fn ctrl_c_withdraws_a_waiting_job_which_has_said_why_it_waits() {
    let site = Site::cluster(1, 2);
    site.detach("-n 2", "exec sleep 600");
    let run = site.run("-n 2", "touch ran").start();
    run.wait_for_stderr("slots");
    run.signal(Signal::INT);
    run.finish().exits(130);
    assert_eq!(site.json("status 2")["state"], "cancelled");
    assert!(!site.path("ran").exists());
}
