//! Which programs get a terminal as their stdout.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::support::*;

const WHICH: &str = "if [ -t 1 ]; then echo terminal; else echo pipe; fi";

#[test]
fn stdout_is_a_terminal_on_request_and_changes_no_byte() {
    everywhere(|site| {
        assert_eq!(site.spread(2, "", WHICH).finish().ok().stdout, "pipe\npipe\n");
        assert_eq!(site.spread(2, "--pty", WHICH).finish().ok().stdout, "terminal\nterminal\n");
        site.write("bytes", noise(300_000));
        assert!(site.spread(1, "--pty", "cat bytes").finish().ok().bytes == noise(300_000));
    });
}

#[test]
fn mpirun_gives_a_terminal_unless_the_program_is_plain() {
    let site = Site::standalone();
    let shown = |command: &str, script: &str| {
        site.forte(&format!("{command} -n 1 sh -c")).arg(script).finish().ok().stdout
    };
    let hidden = format!("$HIDDEN; {WHICH}");
    assert_eq!(shown("mpirun", WHICH), "pipe\n");
    assert_eq!(shown("mpirun", &hidden), "terminal\n");
    assert_eq!(shown("mpirun --no-pty", &hidden), "pipe\n");
    assert_eq!(shown("run", &hidden), "pipe\n");
}

#[test]
#[ignore = "needs Open MPI"]
fn an_open_mpi_program_keeps_its_last_line_through_a_crash_as_under_its_own_launcher() {
    let crash = Mpi::OpenMpi.build("tests/data/crash.c");
    everywhere(|site| {
        fs::create_dir(site.path("build")).unwrap();
        fs::copy(&crash, site.path("build/crash")).unwrap();
        site.write("wrapper", "#!/bin/bash\nset -e\ncd build && ./crash \"$@\" 2>&1\n");
        fs::set_permissions(site.path("wrapper"), fs::Permissions::from_mode(0o700)).unwrap();
        let python = "/usr/bin/python3 -c 'from mpi4py import MPI; import os; \
                      print(\"last words\"); os.abort()'";
        site.write("build/beside", "HERE=$(dirname $0)\nexec \"$HERE/crash\">&1\n");
        for program in [
            "build/crash",
            "./wrapper",
            "sh build/beside",
            "nice env -u true timeout 60 build/crash",
            "bash -o pipefail -c 'shift; exec \"${@}\"' name cat build/crash",
            python,
        ] {
            let ran =
                site.run_mpi(&format!("-n 1 {program}")).env_remove("PYTHONUNBUFFERED").finish();
            assert!(ran.status != 0 && ran.stdout.contains("last words\n"), "{program}: {ran:?}");
        }
        let theirs = Mpi::OpenMpi.launcher(site).args(["-n", "1", "build/crash"]).finish();
        assert!(theirs.stdout.contains("last words"), "{theirs:?}");
        assert_eq!(site.run_mpi("--no-pty -n 1 build/crash").finish().exits(134).stdout, "");
    });
}
