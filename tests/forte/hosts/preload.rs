//! Preloading. `ssh` has the tests in which nodes really lack the files.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use super::Mock;
use crate::support::*;

#[test]
fn files_and_programs_arrive_before_the_job_starts() {
    everywhere(|site| {
        fs::create_dir_all(site.path("from/data")).unwrap();
        site.write("from/data/big", vec![b'x'; 700_000]);
        site.write("app", "#!/bin/sh\nwc -c <to/data/big; echo \"$0\"\n");
        fs::set_permissions(site.path("app"), fs::Permissions::from_mode(0o750)).unwrap();
        let options =
            "--preload-files data --preload-files-src-dir from --preload-files-dest-dir to";
        let ran = site.forte(&format!("run -n 1 {options} --preload-binary ./app")).finish().ok();
        assert_eq!(ran.stdout, format!("700000\n{}\n", site.path("to/app").display()));
        assert_eq!(fs::metadata(site.path("to/app")).unwrap().permissions().mode() & 0o777, 0o750);
    });
}

#[test]
fn a_job_whose_files_cannot_be_placed_never_starts() {
    everywhere(|site| {
        site.run("--preload-files absent", "touch ran").finish().exits(2).says("absent");
        site.write("file", "");
        let ran = site
            .run("-n 1 --preload-files file --preload-files-dest-dir file/to", "touch ran")
            .finish();
        ran.exits(125).says("cannot write").says("could not be preloaded");
        assert!(!site.path("ran").exists());
    });
}

#[test]
fn a_standalone_jobs_programs_are_removed_with_it() {
    let site = Mock::new(2, "");
    let ran = site.across("--preload-binary", "readlink /proc/$$/exe").finish().ok();
    let program = Path::new(ran.sorted_lines()[0]);
    assert!(program.starts_with("/tmp") && !program.parent().unwrap().exists(), "{program:?}");
}

#[test]
fn a_job_whose_client_is_killed_before_its_files_arrive_is_cancelled() {
    let site = Site::cluster(1, 1);
    let in_the_way = site.detach("-n 1", "until [ -e go ]; do sleep 0.05; done");
    site.write("file", "");
    let client = site.run("-n 1 --startup-timeout 1 --preload-files file", "touch ran").start();
    client.wait_for_stderr("is waiting");
    client.signal(Signal::KILL);
    client.finish();
    site.write("go", "");
    site.wait_for_state(in_the_way + 1, "cancelled");
    assert!(!site.path("ran").exists());
}

#[test]
fn a_node_gives_up_on_files_that_stop_coming() {
    let site = Site::standalone();
    let stalled = "mkfifo input; FORTE_PRELOAD_PATIENCE=100 forte unpack <>input";
    site.command("sh").args(["-c", stalled]).finish().exits(125).says("has stopped sending");
}
