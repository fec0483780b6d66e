//! `--output-filename`.

use std::fs;

use crate::support::*;

#[test]
fn each_rank_can_have_its_own_files() {
    everywhere(|site| {
        let script = "echo out$FORTE_RANK; echo err$FORTE_RANK >&2";
        let ran = site.spread(2, "--output-filename logs", script).finish().ok();
        assert_eq!(ran.sorted_lines(), ["out0", "out1"]);
        assert_eq!(site.read("logs/1/rank.0/stdout"), "out0\n");
        assert_eq!(site.read("logs/1/rank.1/stderr"), "err1\n");
        site.write("file", "");
        site.spread(1, "--output-filename file", "true")
            .finish()
            .exits(2)
            .says("cannot create output files");
    });
}

#[test]
fn an_earlier_runs_files_are_moved_aside_and_an_earlier_attempts_are_kept() {
    let site = Site::standalone();
    site.spread(3, "--output-filename logs", "echo first").finish().ok();
    let restarting = "echo second $FORTE_ATTEMPT; [ $FORTE_ATTEMPT = 1 ]";
    site.spread(1, "--output-filename logs --max-restarts 1", restarting).finish().ok();
    assert_eq!(site.read("logs/1/rank.0/stdout"), "second 0\nsecond 1\n");
    assert!(!site.path("logs/1/rank.2").exists());

    let entries = fs::read_dir(site.path("logs")).unwrap().map(|entry| entry.unwrap().path());
    let earlier = Vec::from_iter(entries.filter(|path| !path.ends_with("1")));
    assert_eq!(earlier.len(), 1);
    for rank in ["rank.0", "rank.2"] {
        assert_eq!(fs::read_to_string(earlier[0].join(rank).join("stdout")).unwrap(), "first\n");
    }
}

#[test]
#[ignore = "needs root, to mount"]
fn a_file_that_cannot_be_written_fails_the_job() {
    everywhere(|site| {
        let _disk = Mount::new(site, "-t tmpfs -o size=1m tmpfs", "logs");
        for script in ["exec yes", "seq 170000"] {
            let mut run = site.run("-n 1 --output-filename logs --max-restarts 2", script);
            run.finish().exits(125).says("rank.0/stdout").says("No space left");
        }
    });
}

#[test]
fn a_limit_on_the_size_of_files_fails_only_the_files() {
    let site = Site::standalone();
    let run = "forte run -n 1 $OPTIONS head -c 9000000 /dev/zero";
    for limit in [0, 1000] {
        let ran = site.shell(&format!("ulimit -f {limit}; {run}")).finish().ok();
        assert_eq!(ran.bytes.len(), 9_000_000);
    }
    let mut to_files = site.shell(&format!("ulimit -f 1000; {run}"));
    to_files.env("OPTIONS", "--output-filename logs").finish().exits(125).says("File too large");
}
