//! What a rank finds when it starts: variables, directory, arguments, limits and descriptors.

mod limits;

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, Permissions},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
};

use crate::support::*;

fn write_program(site: &Site, name: &str, text: &str) {
    fs::create_dir_all(site.path(name).parent().unwrap()).unwrap();
    // Written by a child: a descriptor open here would leak into other tests' forks, and the
    // kernel will not execute a file that is open for writing.
    site.shell(&format!("cat > {name}")).feed(text).ok();
    fs::set_permissions(site.path(name), Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn each_rank_is_told_its_place() {
    everywhere(|site| {
        let ran =
            site.forte("run -n 4 --oversubscribe --map-by node --output-ranks 3 env").finish().ok();
        let env: BTreeMap<_, _> = ran.stdout.lines().filter_map(|it| it.split_once('=')).collect();
        let (local_rank, local_size) = if site.is_cluster() { ("1", "2") } else { ("3", "4") };
        for (names, value) in [
            ("FORTE_RANK OMPI_COMM_WORLD_RANK PMI_RANK", "3"),
            ("FORTE_SIZE OMPI_COMM_WORLD_SIZE PMI_SIZE", "4"),
            ("FORTE_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID", local_rank),
            ("OMPI_COMM_WORLD_NODE_RANK", local_rank),
            ("FORTE_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS", local_size),
            ("FORTE_JOB", "1"),
            ("FORTE_ATTEMPT FORTE_RESTARTS", "0"),
            ("FORTE_SEGMENT", "job.1.0"),
        ] {
            names.split(' ').for_each(|name| assert_eq!(env[name], value, "{name}"));
        }
        assert!(env["FORTE_ENDPOINTS"].starts_with("http://127.0.0.1:"));
        assert!(!env["FORTE_TOKEN"].is_empty() && !env["FORTE_NODE"].is_empty());
    });
}

#[test]
fn variables_arguments_and_directory_are_the_submitters_byte_for_byte() {
    everywhere(|site| {
        let odd = OsStr::from_bytes(b"a \xff\"'=\xc3");
        let directory = site.path(odd);
        fs::create_dir(&directory).unwrap();
        let mut command =
            site.spread(2, "", r#"printf '%s|%s|%s|%s\n' "$ODD" "$0" "$1" "$(pwd -P)""#);
        let ran = command.env("ODD", odd).arg(odd).arg("").current_dir(&directory).finish().ok();
        let real = directory.canonicalize().unwrap();
        let line =
            [odd.as_bytes(), b"|", odd.as_bytes(), b"||", real.as_os_str().as_bytes(), b"\n"];
        assert_eq!(ran.bytes, line.concat().repeat(2));
    });
}

#[test]
fn a_job_inside_a_job_inherits_none_of_its_place() {
    let site = Site::standalone();
    let inner =
        "[ $FORTE_RANK = 0 ] || forte run -n 1 env | grep -E '^(FORTE_(RANK|PROGRESS)|PMI_SIZE)='";
    let ran = site.spread(2, "--progress-timeout 600", inner).finish().ok();
    assert_eq!(ran.sorted_lines(), ["FORTE_RANK=0", "PMI_SIZE=1"]);
}

#[test]
fn a_node_keeps_its_own_host_name() {
    let site = Site::cluster(1, 1);
    let ran =
        site.run("-n 1", "echo \"$SLURMD_NODENAME\"").env("SLURMD_NODENAME", "submitter").finish();
    assert_eq!(ran.ok().stdout.trim(), std::env::var("SLURMD_NODENAME").unwrap_or_default());
}

#[test]
fn each_program_has_its_own_variables_directory_and_prefix() {
    everywhere(|site| {
        write_program(
            site,
            "opt/bin/show",
            "#!/bin/sh\necho $FORTE_RANK $A $B ${PWD##*/} $LD_LIBRARY_PATH",
        );
        let opt = site.path("opt").display().to_string();
        let line = format!(
            "run --oversubscribe -genv A all -n 1 -env B first --wdir tmp {opt}/bin/show \
             : -n 1 --wdir opt --prefix {opt} show"
        );
        let ran = site.forte(&line).env_remove("LD_LIBRARY_PATH").finish().ok();
        assert_eq!(ran.sorted_lines(), ["0 all first tmp", &format!("1 all opt {opt}/lib")]);
    });
}

#[test]
fn programs_are_found_in_the_submitters_path_and_then_the_directory() {
    everywhere(|site| {
        write_program(site, "bin/tool", "#!/bin/sh\necho from path");
        write_program(site, "tool", "echo from here, with no interpreter line");
        let from_path = site.shell("PATH=$PWD/bin:$PATH forte run -n 1 tool").finish().ok();
        assert_eq!(from_path.stdout, "from path\n");
        assert!(site.forte("run -n 1 tool").finish().ok().stdout.starts_with("from here"));
    });
}

#[test]
fn a_program_that_cannot_start_is_explained() {
    everywhere(|site| {
        write_program(site, "dos", "#!/bin/sh\r\ntrue\r\n");
        write_program(site, "orphan", "#!/no/such/shell\n");
        write_program(site, "garbage", "\0\0\0");
        site.write("data", "");
        for (program, status, cause) in [
            ("no-such-program", 127, "not in PATH"),
            ("./dos", 127, "CR LF"),
            ("./orphan", 127, "/no/such/shell is missing"),
            ("./data", 126, "Permission denied"),
            ("./garbage", 126, "Exec format error"),
            ("./tmp", 126, "is a directory"),
            ("--wdir nowhere true", 2, "nowhere"),
        ] {
            let ran =
                site.forte(&format!("run -n 2 --oversubscribe {program}")).finish().exits(status);
            assert_eq!(ran.says(cause).stderr.matches(cause).count(), 1);
        }
    });
}

#[test]
fn a_rank_starts_with_default_signals_and_no_stray_descriptor() {
    everywhere(|site| {
        let line = "trap '' HUP USR1; exec 7</dev/null; forte run -n 1 grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -c 18-; \
                    forte run -n 1 sh -c 'ls /proc/$$/fd; :'";
        let ran = site.shell(line).finish().ok();
        // The C library keeps signals 32 and 33 to itself, so only the first 28 are compared.
        assert_eq!(ran.stdout, "0000000\n0000000\n0\n1\n2\n27\n");
    });
}

#[test]
fn a_bound_rank_is_bound_from_its_first_instruction() {
    let site = Site::standalone();
    let options = "-n 1 --bind-to hwthread";
    let planned = site.forte(&format!("run --dry-run --json {options} true")).finish().ok().json();
    let ran = site
        .forte(&format!("run {options} grep Cpus_allowed_list /proc/self/status"))
        .finish()
        .ok();
    let cpus = planned["ranks"][0]["cpus"].to_string();
    assert_eq!(ran.stdout.split_whitespace().last(), Some(cpus.trim_matches(['"', '[', ']'])));
}

#[test]
fn a_low_soft_descriptor_limit_is_raised_for_forte_alone() {
    let line = "ulimit -Sn 128; forte run -n 150 --oversubscribe sh -c 'ulimit -Sn'";
    assert_eq!(Site::standalone().shell(line).finish().ok().stdout, "128\n".repeat(150));
}

#[test]
fn a_low_hard_descriptor_limit_is_refused_before_any_rank_starts() {
    let site = Site::standalone();
    let run = |limit| {
        site.shell(&format!("ulimit -n {limit}; forte run -n 100 --oversubscribe echo")).finish()
    };
    assert_eq!(run(128).exits(2).says("ulimit -Hn 432").stdout, "");
    assert_eq!(run(432).ok().stdout.len(), 100);
}

#[test]
fn ranks_get_the_submitters_umask() {
    everywhere(|site| {
        let mut submit = site.command("sh");
        submit.args(["-c", "umask 026; forte run -n 1 sh -c umask"]);
        assert_eq!(submit.finish().ok().stdout, "0026\n");
    });
}
