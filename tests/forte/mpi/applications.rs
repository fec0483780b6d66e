//! Programs and test suites that others wrote.

use std::{fs, time::Duration};

use crate::support::*;

/// Standalone, and then across the nodes of a cluster.
fn on_one_node_and_on_three(check: impl Fn(&Site)) {
    check(&Site::standalone());
    check(&Site::cluster(3, 4));
}

#[test]
#[ignore = "needs hpcc"]
fn hpcc_passes_its_own_checks() {
    let example = fs::read_to_string("/usr/share/doc/hpcc/examples/_hpccinf.txt").unwrap();
    on_one_node_and_on_three(|site| {
        site.write("hpccinf.txt", example.replace("1000         Ns", "200          Ns"));
        let hpcc = site.run_mpi("-n 4 --map-by node hpcc").start();
        hpcc.finish_within(Duration::from_mins(5)).ok();
        assert!(site.read("hpccoutf.txt").contains("\nSuccess=1\n"));
    });
}

/// The tables of every `run` in LAMMPS's output.
fn thermodynamics(output: Finished) -> Vec<String> {
    let tables = output.stdout.split("Step ").skip(1);
    let rows = tables.flat_map(|table| table.lines().take_while(|line| !line.starts_with("Loop")));
    rows.map(str::to_owned).collect()
}

#[test]
#[ignore = "needs LAMMPS"]
fn lammps_computes_what_it_does_under_mpirun() {
    const MELT: &str = "lmp -log none -in /usr/share/lammps/examples/melt/in.melt";
    let site = Site::standalone();
    let mut mpirun = Mpi::OpenMpi.launcher(&site);
    let expected = thermodynamics(mpirun.args(["-n", "3"]).args(MELT.split(' ')).finish().ok());
    assert_eq!(expected.len(), 7);
    on_one_node_and_on_three(|site| {
        let done = site.run_mpi(&format!("-n 3 --map-by node {MELT}")).finish().ok();
        assert!(done.stdout.contains("on 3 procs"));
        assert_eq!(thermodynamics(done), expected);
    });
}

#[test]
#[ignore = "needs LAMMPS"]
fn lammps_computes_the_same_when_the_leader_dies_halfway() {
    const MELT: &str = "lmp -log none -in in.melt";
    let prepare = |site: &Site| {
        let melt = fs::read_to_string("/usr/share/lammps/examples/melt/in.melt").unwrap();
        site.write("in.melt", format!("{melt}\nshell sh pause\nrun 250\n"));
        site.write("pause", format!("touch halfway; {AWAIT_GO}"));
    };
    let site = Site::standalone();
    prepare(&site);
    site.write("go", "");
    let mut mpirun = Mpi::OpenMpi.launcher(&site);
    let expected = thermodynamics(mpirun.args(["-n", "3"]).args(MELT.split(' ')).finish().ok());
    assert_eq!(expected.len(), 14);

    let site = Site::cluster(3, 1);
    prepare(&site);
    let running = site.run_mpi(&format!("-n 3 --map-by node {MELT}")).start();
    wait_until("the first half", || site.path("halfway").exists());
    site.kill_leader();
    site.write("go", "");
    assert_eq!(thermodynamics(running.finish().ok()), expected);
    assert!(site.forte("events --job 1").finish().ok().stdout.contains("job.failover"));
}

#[test]
#[ignore = "needs mpi4py"]
fn mpi4py_greets_from_every_rank() {
    on_one_node_and_on_three(|site| {
        let hello = "-n 3 --map-by node /usr/bin/python3 -m mpi4py.bench helloworld";
        let done = site.run_mpi(hello).finish().ok();
        let greeters: Vec<_> = done.sorted_lines().iter().map(|line| &line[19..33]).collect();
        assert_eq!(greeters, ["process 0 of 3", "process 1 of 3", "process 2 of 3"]);
    });
}
