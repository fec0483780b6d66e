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
    assert!(!sets(&mut verbose(&Site::standalone(), Mpi::Mpich, ""), "UCX_MEM"));
}

#[test]
#[ignore = "needs MPICH"]
fn ucx_goes_without_tcp_only_in_a_job_that_can_never_leave_its_node() {
    let spares = |run: &mut Command| sets(run.env_remove("UCX_NET_DEVICES"), "UCX_TLS=^tcp");
    let site = Site::standalone();
    assert_eq!(spares(&mut verbose(&site, Mpi::Mpich, "")), !FABRIC());
    assert!(!sets(&mut verbose(&site, Mpi::Mpich, ""), "UCX_TLS"), "it was given a device");
    // This program has a call of `MPI_Comm_spawn`.
    let mut run = super::scenario(&site, Mpi::Mpich, "-n 1 --verbose", "abort");
    let said = run.env_remove("UCX_NET_DEVICES").finish().says("MPI_Abort").stderr;
    assert!(!said.contains("UCX_TLS"), "{said}");
    site.write("ucx.conf", "UCX_TLS=self,sm\n");
    assert!(!spares(&mut verbose(&site, Mpi::Mpich, "")));
}

#[test]
#[ignore = "needs Open MPI"]
fn a_program_behind_a_plain_wrapper_gets_its_remedies() {
    let site = Site::standalone();
    let wrapped = |script: &str| {
        site.write("wrap", format!("{script}\nexec \"$@\"\n"));
        sets(&mut verbose(&site, Mpi::OpenMpi, "nice sh wrap"), "OMPI_MCA_mtl")
    };
    assert_eq!(wrapped("export MY_GPU=$OMPI_COMM_WORLD_LOCAL_RANK"), !FABRIC());
    assert!(!wrapped("export LD_LIBRARY_PATH=/usr/lib"));
}

mod conda {
    use super::*;

    #[test]
    #[ignore = "needs conda-forge's MPICH"]
    fn many_ranks_on_a_node_are_handed_its_topology() {
        let site = Site::standalone();
        let mut run = site.run_mpi("-n 8 --verbose");
        // hwloc then names each source that it uses.
        run.arg(Mpi::Mpich5.check()).arg("8").env("HWLOC_COMPONENTS_VERBOSE", "1");
        let said = run.finish().ok().stderr;
        let ranks = said.matches("Final list of enabled discovery components: xml").count();
        // A machine with a GPU gets neither remedy.
        assert!(said.contains("PMI_hwloc_xmlfile") || !said.contains("HWLOC_PLUGINS"), "{said}");
        assert_eq!(ranks, if said.contains("PMI_hwloc_xmlfile") { 8 } else { 0 }, "{said}");
    }

    #[test]
    #[ignore = "needs conda-forge's MPICH"]
    fn ucx_that_loads_before_main_does_not_wait_for_threads() {
        let (site, setting) = (Site::standalone(), "UCX_MEM_BISTRO_GRACE_DURATION");
        assert!(sets(&mut verbose(&site, Mpi::Mpich5, ""), setting));
        assert!(!sets(verbose(&site, Mpi::Mpich5, "").env(setting, "1ms"), setting));
        site.write("ucx.conf", format!("{setting}=1ms\n"));
        assert!(!sets(&mut verbose(&site, Mpi::Mpich5, ""), setting));
    }
}
