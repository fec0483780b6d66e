//! Links, completions, man pages and packages.

use std::{path::Path, time::Duration};

use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Runs an MPI job on a cluster, and kills its leader first, all with the binary at `forte`.
fn does_the_main_job(site: &Site, forte: &Path) {
    let run = |line: &str| site.command(forte).args(line.split(' ')).finish().ok();
    run("cluster up demo --nodes 2 --slots 2");
    let status = run("cluster status demo --json").json();
    Site::kill(&status["servers"][status["leader"].as_u64().unwrap() as usize - 1]);
    std::fs::copy(Mpi::OpenMpi.check(), site.path("check")).unwrap();
    assert_eq!(run("run --cluster demo -n 4 ./check 4 2").stdout, "ok size=4 sum=10 nodes=2\n");
    run("cluster down demo");
}

#[test]
fn links_stand_in_for_other_launchers_and_replace_nothing() {
    let site = Site::standalone();
    site.forte("links bin").finish().ok();
    site.forte("links bin").finish().ok();
    for name in ["bin/mpirun", "bin/mpiexec"] {
        let done = site.command(site.path(name)).args(["-np", "1", "echo", "hi"]).finish();
        assert_eq!(done.ok().stdout, "hi\n");
    }
    site.write("mpiexec", "another launcher");
    site.forte("links .").finish().exits(2).says("mpiexec");
    assert_eq!(site.read("mpiexec"), "another launcher");
    assert!(!site.path("mpirun").exists());
}

#[test]
fn help_completions_and_man_pages_cover_run_and_the_other_commands() {
    let site = Site::standalone();
    assert!(site.forte("--help").finish().ok().stdout.contains("Examples:"));
    assert!(site.forte("help run").finish().ok().stdout.contains("--grace"));
    let script = site.forte("completions bash").finish().ok().stdout;
    assert!(script.contains("--watch") && script.contains("--grace"));
    site.forte("man pages").finish().ok();
    assert!(site.read("pages/forte-cluster-up.1").contains("slots"));
    assert!(site.read("pages/forte-run.1").contains("grace"));
}

#[test]
#[ignore = "needs dpkg-deb, binutils and Open MPI"]
fn the_deb_and_the_tarball_each_do_the_main_job_and_bring_no_links() {
    let build = Site::standalone();
    let mut package = build.command(Path::new(ROOT).join("scripts/package"));
    let built = package.arg(build.path("out")).arg(FORTE).finish().ok().stdout;
    let (tarball, deb) = built.trim().split_once('\n').unwrap();
    for (unpack, bin) in [
        (["tar", "--strip-components=1", "-xf", tarball], "bin"),
        (["dpkg-deb", "-x", deb, "root"], "root/usr/bin"),
    ] {
        let site = Site::standalone();
        site.command(unpack[0]).args(&unpack[1..]).finish().ok();
        assert_eq!(std::fs::read_dir(site.path(bin)).unwrap().count(), 1);
        does_the_main_job(&site, &site.path(bin).join("forte"));
    }
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs git and Open MPI, and builds everything afresh"]
    fn cargo_installs_the_last_commit_from_a_git_url() {
        let site = Site::standalone();
        let mut install = site.command(env!("CARGO"));
        install.args(["install", "--locked", "--root", ".", "forte", "--git"]);
        install.arg(format!("file://{ROOT}")).start().finish_within(Duration::from_secs(1800)).ok();
        does_the_main_job(&site, &site.path("bin/forte"));
    }
}
