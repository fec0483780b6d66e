//! Under the user's limits, Forte works, or fails at once and names the limit.

use super::{Confined, Outcome, assert_names};
use crate::support::*;

fn with_limit(limit: &str) -> String {
    format!("bash -c 'ulimit {limit}; exec \"$@\"' bash")
}

/// Gives whether it worked.
#[track_caller]
fn works_or_names(outcome: Outcome, flag: &str) -> bool {
    let Err(failure) = outcome else { return true };
    let said = failure.stderr.replace("ulimit -H", "ulimit -");
    assert!(said.contains(&format!("ulimit {flag}")) && !said.contains("panicked"), "{failure:#?}");
    false
}

/// Tries a job and the doctor under each value, from one that is too low to one that is enough.
fn climb(flag: &str, values: &[u32], confine: impl Fn(&str) -> Confined) {
    let works = |value: &u32| {
        eprintln!("ulimit {flag} {value}");
        let confined = confine(&with_limit(&format!("{flag} {value}")));
        works_or_names(confined.job(&mut confined.forte("run -n 1 echo hi"), "hi\n"), flag)
    };
    let worked: Vec<_> = values.iter().map(works).collect();
    assert!(!worked[0] && worked[worked.len() - 1], "{worked:?}");
}

#[test]
fn a_limit_on_file_size_stops_no_job_and_is_named_by_a_cluster() {
    let confined = Confined::behind(&with_limit("-f 0"));
    confined.plain_job().unwrap();
    confined.forte("run -n 1 --progress-timeout 60 true").finish().ok();
    confined.forte("doctor").finish().ok();
    assert_names(confined.cluster_life(), "ulimit -f");
}

#[test]
fn low_soft_limits_and_a_small_stack_stop_nothing() {
    let confined = Confined::behind(&with_limit("-Sf 0 -Sn 8; ulimit -s 64"));
    confined.plain_job().unwrap();
    confined.cluster_life().unwrap();
}

#[test]
fn too_few_open_files_are_named() {
    climb("-n", &[4, 8, 12, 16, 20, 24, 28, 32, 36, 64], Confined::behind);
    assert_names(Confined::behind(&with_limit("-n 40")).cluster_life(), "ulimit -n");
    Confined::behind(&with_limit("-n 64")).cluster_life().unwrap();
}

#[test]
fn too_little_address_space_is_named() {
    // From the least with which the C library can load the program.
    let loads = |kib: &u32| {
        let confined = Confined::behind(&with_limit(&format!("-v {kib}")));
        confined.forte("run --version").finish().status == 0
    };
    let least = (1..).map(|mib| mib << 11).find(loads).unwrap();
    let values = [0, 512, 1024, 2048, 4096, 8192, 1 << 18, 1 << 20].map(|more| least + more);
    for value in values {
        let confined = Confined::behind(&with_limit(&format!("-v {value}")));
        let works = works_or_names(confined.plain_job(), "-v");
        assert!(works || value < 1 << 18);
        assert_eq!(works_or_names(confined.cluster_life(), "-v"), value > 1 << 18);
    }
}

#[test]
#[ignore = "needs root, to be another user"]
fn too_few_processes_are_named() {
    climb("-u", &[1, 2, 3, 4, 5, 16], |limit| Confined::as_user(1, "", limit));
    assert_names(Confined::as_user(2, "", &with_limit("-u 9")).cluster_life(), "ulimit -u");
    Confined::as_user(3, "", &with_limit("-u 32")).cluster_life().unwrap();
}
