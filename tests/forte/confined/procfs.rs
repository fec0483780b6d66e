//! Without a whole `/proc` of its own, Forte runs jobs, removes all of them, and nothing else.

use super::{Confined, assert_names};
use crate::support::*;

pub fn with_proc(mount: &str) -> String {
    format!("unshare --mount sh -c 'mount {mount} /proc && exec \"$@\"' sh")
}

/// A failed job leaves nothing, not even a daemon's child, or a process that `hidepid` hides.
fn assert_jobs_are_removed(confined: &Confined) {
    confined.site.write("hide.py", "import ctypes, os, time\nctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\nopen('hidden', 'w').close()\ntime.sleep(600)");
    let daemon = "rm -f hidden; setsid sh -c 'setsid /usr/bin/python3 hide.py & sleep 600' >&- 2>&- & \
                  until [ -e hidden ]; do sleep 0.02; done";
    // The second kills its shepherd, which leaves the work to the nursery.
    for (ending, status) in [("exit 3", 3), ("kill -KILL $PPID; sleep 600", 125)] {
        let mut run = confined.forte("run -n 1 --grace 0.1 sh -c");
        run.arg(format!("{daemon}; {ending}")).finish().exits(status);
        confined.assert_nothing_is_left();
    }
}

fn assert_all_works(confined: &Confined) {
    confined.plain_job().unwrap();
    assert_jobs_are_removed(confined);
    confined.cluster_life().unwrap();
}

#[test]
#[ignore = "needs root, to mount"]
fn jobs_and_clusters_work_without_proc() {
    let confined = Confined::behind(&with_proc("-t tmpfs none"));
    assert_all_works(&confined);
    confined.job(&mut confined.forte("run -n 1 --preload-binary echo hi"), "hi\n").unwrap();
    assert_names(confined.job(&mut confined.forte("run -n 1 --memory-limit 1G true"), ""), "/proc");
    assert!(confined.forte("doctor").finish().ok().stdout.contains("--memory-limit"));
}

#[test]
#[ignore = "needs root, to mount"]
fn jobs_and_clusters_work_where_proc_hides_processes() {
    let confined = Confined::as_user(0, &with_proc("-t proc -o hidepid=2 proc"), "");
    assert_all_works(&confined);
}

#[test]
#[ignore = "needs root, for a PID namespace"]
fn jobs_and_clusters_work_with_the_proc_of_another_namespace() {
    let keeper = Site::standalone();
    let init = "read -r pid rest </proc/self/stat; echo $pid; while :; do sleep 600 & wait; done";
    let mut namespace = keeper.command("unshare");
    let namespace = namespace.args(["--pid", "--kill-child", "sh", "-c", init]).start();
    let inside = namespace.wait_for_pids(1)[0];
    assert_all_works(&Confined::behind(&format!("nsenter --pid --target {inside}")));
}

#[test]
#[ignore = "needs root, for a PID namespace"]
fn a_cluster_is_not_reported_down_from_a_namespace_that_cannot_see_it() {
    let site = Site::cluster_with("--servers 1 --nodes 1");
    let down = site.shell("unshare --pid --fork --mount-proc forte cluster down").finish();
    down.exits(2).says("another PID namespace");
}

#[test]
#[ignore = "needs root, for a PID namespace"]
fn the_proc_of_another_namespace_never_gets_a_bystander_killed() {
    let site = Site::standalone();
    // In the outer namespace each of the first ids is the parent of the next, so by its /proc the
    // shepherd is an ancestor of whatever starts after it in the inner one.
    site.write(
        "outer",
        "if [ $$ -lt 60 ]; then sh outer; else unshare --pid --fork sh inner; fi; exit",
    );
    site.write(
        "inner",
        "forte run -n 1 --grace 0.1 sh -c 'setsid sleep 600 & echo >started; read x <go; exit 3' &
         job=$!; read x <started; sleep 600 & bystander=$!
         echo >go; wait $job; echo $?; kill -USR1 $bystander; wait $bystander; kill -l $?",
    );
    let line = "mkfifo started go; unshare --pid --kill-child --mount-proc sh outer";
    assert_eq!(site.shell(line).finish().ok().stdout, "3\nUSR1\n");
}
