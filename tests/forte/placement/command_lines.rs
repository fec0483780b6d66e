//! Command lines written for other launchers.

use std::os::unix::fs::symlink;

use crate::support::*;

#[test]
fn open_mpis_and_hydras_lines_run_unchanged_through_a_link() {
    let site = Site::standalone();
    symlink(FORTE, site.path("mpiexec")).unwrap();
    for line in [
        "--allow-run-as-root -np 2 -H localhost:2 -bind-to none -x A=1 -mca btl self -wd /usr",
        "--n=2 --map-by :OVERSUBSCRIBE -x A=1 --mca btl self --wdir /usr --",
        "-hosts localhost -ppn 2 -genv A 1 -env OMPI_MCA_btl self -wdir /usr",
    ] {
        let mut mpiexec = site.command(site.path("mpiexec"));
        let ran = mpiexec.args(line.split(' ')).args(["sh", "-c", "echo $A $OMPI_MCA_btl $(pwd)"]);
        assert_eq!(ran.finish().ok().stdout, "1 self /usr\n".repeat(2), "{line}");
    }
}

#[test]
fn an_app_file_names_a_program_on_each_line() {
    everywhere(|site| {
        let say = r#"sh -c 'echo $FORTE_RANK $A $B "$0"'"#;
        site.write(
            "apps",
            format!("\u{feff}# two\r\n-np 1 -x A=0 {say} 'a b'\r\n\r\n-n 2 -x B=2 {say} c # x"),
        );
        let ran = site.forte("run -x A=1 --app apps").finish().ok();
        assert_eq!(ran.sorted_lines(), ["0 0 a b", "1 1 2 c", "2 1 2 c"]);
        site.write("apps", "-n 1 true\n--nq 1 true\n");
        site.forte("run --app apps").finish().exits(2).says("apps:2: the option --nq");
    });
}

#[test]
fn an_unsupported_option_is_refused_by_name_and_nothing_runs() {
    let site = Site::standalone();
    let refused = site.run("--oversubscribed", "touch ran").finish().exits(2);
    refused.says("--oversubscribed is not supported; the nearest is --oversubscribe");
    site.run("-n 1 true : --with-ft ulfm", "touch ran").finish().exits(2).says("--with-ft");
    assert!(!site.path("ran").exists());
}

#[test]
fn a_programs_own_arguments_are_not_forte_s() {
    let ran = Site::standalone().forte(r"run -n 1 echo --help --json -n 2 '\:'").finish().ok();
    assert_eq!(ran.stdout, "--help --json -n 2 :\n");
}

#[test]
#[ignore = "needs CMake, make and MPI"]
fn a_cmake_project_passes_ctest_with_the_link_as_its_mpiexec() {
    let project = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/cmake");
    for compiler in ["mpicc.openmpi", "mpicc.mpich"] {
        let site = Site::standalone();
        symlink(FORTE, site.path("mpiexec")).unwrap();
        let mut configure = site.command("cmake");
        configure.arg(format!("-DMPIEXEC_EXECUTABLE={}", site.path("mpiexec").display()));
        configure.arg(format!("-DMPI_C_COMPILER={compiler}")).arg(project).finish().ok();
        site.command("cmake").args(["--build", "."]).finish().ok();
        let tested = site.command("ctest").envs(ON_LOOPBACK).arg("--verbose").finish().ok().stdout;
        assert!(
            tested.contains("ok size=3") && tested.contains("0 tests failed out of 2"),
            "{tested}"
        );
    }
}

#[test]
fn typeset_characters_are_named_with_their_file_and_line() {
    let site = Site::standalone();
    for (line, cause) in [
        ("-n 1 echo “two words”", "a curly quote"),
        ("-n 1 echo \"two words”", "a curly quote"),
        ("-n 1 -x A=‘b c’ true", "a curly quote"),
        ("-n 1 echo a\u{a0}b", "a no-break space"),
        ("-n\u{202f}1 true", "a no-break space"),
        ("–n 1 true", "an en dash"),
        ("-n 1 ls —all", "an em dash"),
        ("-n 1 echo −1", "a typographic dash"),
        ("-n 1 true\u{200b}", "an invisible character"),
        ("-n 1 echo \\", "a backslash"),
    ] {
        site.write("apps", format!("-n 1 true\n{line}\n"));
        site.forte("run --app apps").finish().exits(2).says("apps:2: ").says(cause);
    }
    site.write("hosts", "localhost\u{a0}slots=2\nlocalhost–2\n");
    site.forte("run --dry-run --hostfile hosts true")
        .finish()
        .exits(2)
        .says("hosts:2: this has an en");
    site.write("hosts", b"localhost\xa0slots=2\n");
    site.forte("run --dry-run --hostfile hosts true")
        .finish()
        .exits(2)
        .says("hosts:1: this is not");
    site.write("ranks", "rank 0=localhost slot=0–1\n");
    site.forte("run --dry-run --rankfile ranks true")
        .finish()
        .exits(2)
        .says("ranks:1: this has an en");
    site.forte("run –n 1 true").finish().exits(2).says("an en dash");

    site.write("apps", "\u{a0}-n 1 echo '“a” –' \\– d’Arc # “why” – not\u{a0}\n");
    assert_eq!(site.forte("run --app apps").finish().ok().stdout, "“a” – – d’Arc\n");
}
