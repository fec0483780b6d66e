//! Start-up remedies apply by default, and yield to the user and the site.

use std::{fs, process::Command};

use crate::support::*;

/// Ranks of a machine with fabric hardware keep every transport.
const FABRIC: fn() -> bool = forte_launcher::pmi::has_fabric;

fn verbose(site: &Site, mpi: Mpi, options: &str) -> Command {
    let mut run = site.run_mpi(&format!("-n 1 --verbose {options}"));
    run.arg(mpi.check()).env("HOME", site.path(""));
    run
}

fn sets(run: &mut Command, setting: &str) -> bool {
    run.finish().ok().stderr.contains(setting)
}

#[test]
#[ignore = "needs Open MPI"]
fn remedies_are_listed_and_one_switch_turns_them_off() {
    let site = Site::standalone();
    // Debian's own file excludes `ofi`.
    let merged = "OMPI_MCA_mtl=^ofi,psm,psm2";
    assert_eq!(sets(&mut verbose(&site, Mpi::OpenMpi, ""), merged), !FABRIC());
    assert!(!sets(&mut verbose(&site, Mpi::OpenMpi, "--no-mpi-tuning"), "="));
}

#[test]
#[ignore = "needs Open MPI"]
fn a_users_choice_is_kept() {
    let site = Site::standalone();
    assert!(!sets(&mut verbose(&site, Mpi::OpenMpi, "--mca mtl ^ofi"), "OMPI_MCA_mtl"));
    assert!(!sets(verbose(&site, Mpi::OpenMpi, "").env("HWLOC_COMPONENTS", "-x86"), "HWLOC"));
    fs::create_dir(site.path(".openmpi")).unwrap();
    site.write(".openmpi/mca-params.conf", "mtl = ^ofi # on purpose\r\n");
    assert!(!sets(&mut verbose(&site, Mpi::OpenMpi, ""), "OMPI_MCA_mtl"));
}

#[test]
#[ignore = "needs Open MPI and mpi4py"]
fn an_interpreter_gets_only_the_remedy_that_is_safe_for_it() {
    let run = Site::standalone().run_mpi("-n 1 --verbose /usr/bin/python3 -c pass").finish().ok();
    assert_eq!(run.stderr.contains("OMPI_MCA_mtl"), !FABRIC());
    assert!(!run.stderr.contains("HWLOC") && !run.stderr.contains("UCX"), "{}", run.stderr);
}

#[test]
#[ignore = "needs MPICH"]
fn an_older_ucx_is_not_given_a_setting_that_it_lacks() {
    assert!(!sets(&mut verbose(&Site::standalone(), Mpi::Mpich, ""), "UCX"));
}

mod conda {
    use super::*;

    #[test]
    #[ignore = "needs conda-forge's MPICH"]
    fn ucx_that_loads_before_main_does_not_wait_for_threads() {
        let (site, setting) = (Site::standalone(), "UCX_MEM_BISTRO_GRACE_DURATION");
        assert!(sets(&mut verbose(&site, Mpi::Mpich5, ""), setting));
        assert!(!sets(verbose(&site, Mpi::Mpich5, "").env(setting, "1ms"), setting));
    }
}
