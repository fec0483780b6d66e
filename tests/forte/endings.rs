//! How a job ends: its status, and the one summary that explains it.

use std::time::{Duration, Instant};

use crate::support::*;

#[test]
fn a_successful_job_prints_only_what_its_ranks_wrote() {
    everywhere(|site| {
        let done = site.run("-n 4", "echo $FORTE_RANK/$FORTE_SIZE").finish().ok();
        assert_eq!(done.sorted_lines(), ["0/4", "1/4", "2/4", "3/4"]);
        assert_eq!(done.stderr, "");
    });
}

#[test]
fn the_first_failure_stops_the_job_and_is_named_with_its_last_words() {
    everywhere(|site| {
        let script = r#"[ $FORTE_RANK = 1 ] || exec sleep 600
            echo $FORTE_NODE; echo "out of cheese" >&2; exit 3"#;
        let done = site.run("-n 3", script).finish().exits(3);
        let summary = &done.stderr[done.stderr.find("forte: ").unwrap()..];
        let culprit = format!("rank 1 on {} exited with status 3", done.stdout.trim());
        assert!(summary.contains(&culprit) && summary.contains("out of cheese"), "{summary}");
        assert_eq!(done.stderr.matches("forte: ").count(), 1, "{summary}");
    });
}

#[test]
fn a_crash_gives_128_plus_its_signal_and_blames_the_right_rank_on_stderr() {
    everywhere(|site| {
        let script = "[ $FORTE_RANK = 2 ] && kill -SEGV $$; exec sleep 600";
        let done = site.run("-n 3", script).finish().exits(139).says("rank 2 on ").says("SIGSEGV");
        assert_eq!(done.stdout, "");
    });
}

#[test]
fn with_keep_going_the_others_finish_and_every_failure_is_listed() {
    everywhere(|site| {
        // Each rank goes on only once the runtime knows of the exit before its own.
        let script = r#"
            until forte status $FORTE_JOB | grep -q "^terminated .* $FORTE_RANK/3"; do
                [ $FORTE_RANK = 0 ] && break
                sleep 0.05
            done
            case $FORTE_RANK in 0) exit 1;; 1) exit 2;; *) echo finished;; esac"#;
        let done = site.run("-n 3 --keep-going", script).finish().exits(1);
        assert_eq!(done.stdout, "finished\n");
        done.says("exited with status 1").says("exited with status 2");
    });
}

#[test]
fn the_same_fault_on_many_ranks_is_said_once() {
    everywhere(|site| {
        let done = site.run("-n 64 --oversubscribe --keep-going", "exit 7").finish().exits(7);
        assert_eq!(done.says("ranks 0-63 on ").stderr.lines().count(), 1);
    });
}

#[test]
fn quiet_silences_the_summary_but_not_the_ranks() {
    everywhere(|site| {
        let done = site.run("-n 1 --quiet", "echo mine >&2; exit 4").finish().exits(4);
        assert_eq!(done.stderr, "mine\n");
    });
}

#[test]
fn a_program_that_cannot_start_gives_127_or_126_and_one_message() {
    everywhere(|site| {
        let missing = site.forte("run -n 4 no-such-program").finish().exits(127);
        assert_eq!(missing.stderr.matches("no-such-program").count(), 1, "{}", missing.stderr);
        site.write("notes.txt", "not a program");
        let refused = site.forte("run -n 4 ./notes.txt").finish().exits(126);
        assert_eq!(refused.stderr.matches("notes.txt").count(), 1, "{}", refused.stderr);
        site.forte("run -n 4 true").finish().ok();
    });
}

#[test]
fn a_rank_that_finishes_early_and_cleanly_disturbs_no_other() {
    everywhere(|site| {
        let script = r#"[ $FORTE_RANK = 0 ] && exit 0
            until forte status $FORTE_JOB | grep -q "^terminated .* 1/2"; do sleep 0.05; done
            sleep 0.3; echo outlasted"#;
        assert_eq!(site.run("-n 2 --grace 0", script).finish().ok().stdout, "outlasted\n");
    });
}

#[test]
fn a_failure_ends_a_job_whose_other_ranks_wait_at_a_gate() {
    everywhere(|site| {
        let script = r#"[ $FORTE_RANK = 1 ] || exec forte gate wait barrier
            until forte status $FORTE_JOB | grep -q "^barrier .* 2/3"; do sleep 0.05; done
            exit 3"#;
        site.run("-n 3", script).finish().exits(3);
    });
}

#[test]
fn a_timeout_gives_124_says_so_and_leaves_no_rank() {
    everywhere(|site| {
        let start = Instant::now();
        let done = site.run("-n 4 --map-by node --timeout 2", "echo $$; exec sleep 600").finish();
        let done = done.exits(124).says("timeout");
        assert!(start.elapsed() >= Duration::from_secs(2) && !done.stdout.is_empty());
        assert!(done.stdout.lines().all(|pid| !is_alive(pid.parse().unwrap())));
    });
}

#[test]
fn bad_usage_gives_2_and_nothing_on_stdout() {
    let site = Site::standalone();
    for line in
        ["run", "run --no-such-option true", "run -n many true", "run --detach true", "jobs"]
    {
        let done = site.forte(line).finish().exits(2).says("forte: ");
        assert_eq!(done.stdout, "", "{line}");
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn an_mpi_rank_that_exits_without_finalizing_is_a_failure() {
    everywhere(|site| {
        for mpi in Mpi::DEBIAN {
            let done = site.forte("run -n 2").arg(mpi.build("tests/data/unfinalized.c")).finish();
            assert_ne!(done.status, 0, "{mpi:?}");
            done.says("rank 1 on ").says("MPI_Finalize");
        }
    });
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn the_start_up_timeout_names_the_late_rank() {
    everywhere(|site| {
        for mpi in Mpi::DEBIAN {
            let script = r#"[ $FORTE_RANK = 1 ] && exec sleep 600; exec "$0""#;
            let mut run = site.run("-n 2 --startup-timeout 3", script);
            run.arg(mpi.check()).finish().exits(124).says("rank 1");
        }
    });
}
