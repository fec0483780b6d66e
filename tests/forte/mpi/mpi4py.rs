//! mpi4py's own tests, from its source package: whatever passes under a library's own launcher
//! must pass under Forte, on one node and on two.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::Command,
    sync::{LazyLock, Mutex},
    time::Duration,
};

use crate::support::*;

const LIMIT: Duration = Duration::from_mins(15);

fn python(mpi: Mpi) -> PathBuf {
    mpi.prefix().join("bin/python3")
}

/// Unpacks the source of the version that is installed for this library into the site.
fn fetch_source(site: &Site, mpi: Mpi) -> PathBuf {
    static FETCHING: Mutex<()> = Mutex::new(());
    let _alone = FETCHING.lock();
    let mut ask = command(python(mpi));
    let version = ask.args(["-c", "import mpi4py; print(mpi4py.__version__)"]).finish().ok().stdout;
    let (version, cache) = (version.trim(), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let archive = cache.join(format!("mpi4py-{version}.tar.gz"));
    if !archive.exists() {
        let mut pip = command("/usr/bin/python3");
        pip.args(["-m", "pip", "download", "--no-deps", "--no-binary", "mpi4py", "--dest"])
            .arg(cache);
        pip.arg(format!("mpi4py=={version}")).start().finish_within(LIMIT).ok();
    }
    site.command("tar").arg("xf").arg(archive).finish().ok();
    site.path(format!("mpi4py-{version}"))
}

/// The tests that failed in a run that went to its end.
fn failures(run: &mut Command) -> BTreeSet<String> {
    let done = run.start().finish_within(LIMIT);
    let failed =
        done.stderr.lines().filter(|it| it.starts_with("FAIL: ") || it.starts_with("ERROR: "));
    let failed: BTreeSet<_> = failed.map(str::to_owned).collect();
    let done = if failed.is_empty() { done.ok() } else { done };
    assert!(!done.says("\nRan ").stderr.contains("\nRan 0 "));
    failed
}

fn passes_as_under_its_own_launcher(mpi: Mpi, ranks: u32, arguments: &str) {
    let home = Site::standalone();
    let source = fetch_source(&home, mpi);
    let with_job = |mut launcher: Command| {
        launcher.args(["-n", &ranks.to_string()]).arg(python(mpi)).args(arguments.split(' '));
        failures(launcher.current_dir(&source))
    };
    let expected = LazyLock::new(|| with_job(mpi.launcher(&home)));
    everywhere(|site| {
        let mut failed = with_job(site.run_mpi("--map-by node"));
        if mpi == Mpi::OpenMpi && site.is_cluster() {
            // Debian turns off the component for windows over TCP, so on two nodes these fail under
            // `mpirun` too. `expected` is of one node.
            let classes = [".TestWinAllocateWorld.", ".TestWinAllocateSharedWorld."];
            failed.retain(|test| !classes.iter().any(|class| test.contains(class)));
        }
        let ours: Vec<_> = failed.iter().filter(|test| !expected.contains(*test)).collect();
        assert!(ours.is_empty(), "{ours:#?}");
    });
}

fn test_suite(mpi: Mpi) {
    // On two nodes this one hangs under Hydra too.
    let skip = if mpi == Mpi::Mpich5 { " -x testDistgraphcomm" } else { "" };
    passes_as_under_its_own_launcher(mpi, 2, &format!("test/runtests.py --no-builddir{skip}"));
}

/// With workers that are spawned, and then with workers that are ranks of the job.
fn futures(mpi: Mpi) {
    passes_as_under_its_own_launcher(mpi, 1, "demo/futures/test_futures.py");
    passes_as_under_its_own_launcher(mpi, 2, "-m mpi4py.futures demo/futures/test_futures.py");
}

mod slow {
    macro_rules! suites {
        ($name:ident, $mpi:ident) => {
            mod $name {
                use crate::{mpi::mpi4py, support::Mpi};

                #[test]
                #[ignore = "needs mpi4py, and pip to fetch its source"]
                fn mpi4pys_test_suite_passes() {
                    mpi4py::test_suite(Mpi::$mpi);
                }

                #[test]
                #[ignore = "needs mpi4py, and pip to fetch its source"]
                fn mpi4pys_futures_pass() {
                    mpi4py::futures(Mpi::$mpi);
                }
            }
        };
    }

    suites!(open_mpi, OpenMpi);

    mod conda {
        suites!(open_mpi, OpenMpi5);
        suites!(mpich, Mpich5);
    }
}
