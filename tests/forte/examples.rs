//! The examples do what they say.

use std::path::{Path, PathBuf};

use crate::support::*;

fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name)
}

#[test]
fn the_failover_example_loses_its_leader_and_not_a_line() {
    let site = Site::standalone();
    let done = site.command(example("failover.sh")).finish().ok();
    assert_eq!(done.stdout.matches(": step ").count(), 12, "{}", done.stdout);
    let (_, afterwards) = done.stdout.split_once("under another leader").unwrap();
    assert!(["succeeded", "leader", "down"].iter().all(|word| afterwards.contains(word)));
    wait_until("the last helper process to go", || site.processes().is_empty());
}

#[test]
fn a_shell_script_adds_up_keys_behind_a_gate() {
    everywhere(|site| {
        let done = site.forte("run -n 4").arg(example("gates-and-keys.sh")).finish().ok();
        assert_eq!(done.stdout, "the squares of 4 ranks add up to 14\n");
    });
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn the_mpi_example_finds_pi() {
    for mpi in Mpi::DEBIAN {
        let done = Site::standalone().forte("run -n 4").arg(mpi.build("examples/pi.c")).finish();
        assert_eq!(done.ok().stdout, "pi is about 3.14159265, say 4 ranks\n");
    }
}
