//! The manual's list of system calls is whole, and says truly what happens when each is refused.

use std::{collections::BTreeSet, fs, path::Path, sync::LazyLock};

use libc::{ENOSYS, EPERM};
use syscalls::Sysno;

use super::{Confined, Outcome, assert_names};
use crate::support::*;

const MANUAL: &str = include_str!("../../../docs/system.md");

/// The names in the first column of the manual's tables, each with the text of the second.
fn listed() -> impl Iterator<Item = (&'static str, &'static str)> {
    let before_limits = MANUAL.lines().take_while(|line| *line != "## Limits");
    let rows = before_limits.filter_map(|line| line.strip_prefix("| ")?.split_once(" | "));
    rows.flat_map(|(names, rest)| {
        let second = rest.split(" |").next().unwrap();
        names.split('`').skip(1).step_by(2).map(move |name| (name, second))
    })
}

/// Each call that a filter can be tried on, with what needs it.
fn calls() -> impl Iterator<Item = (&'static str, &'static str)> {
    let needs = ["Every command", "Jobs", "Clients", "Clusters", "Nothing"];
    listed().filter(move |(_, need)| needs.contains(need))
}

/// The wrapper under which `call` fails with `errno`. It may be one form, as in `socket(AF_UNIX)`.
fn refusing(call: &str, errno: i32) -> String {
    static REFUSE: LazyLock<String> = LazyLock::new(|| {
        // Renamed into place, since another test process may be running the last build.
        let program = format!("{}/refuse", env!("CARGO_TARGET_TMPDIR"));
        let draft = format!("{program}.{}", std::process::id());
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/refuse.c");
        command("cc").args(["-Wall", "-Werror", source, "-o", &draft]).finish().ok();
        fs::rename(draft, &program).unwrap();
        program
    });
    let (name, form) = call.trim_end_matches(')').split_once('(').unwrap_or((call, ""));
    let (index, mask, value) = match form {
        "" => (0, 0, 0),
        "AF_INET" => (0, !0, libc::AF_INET),
        "AF_INET6" => (0, !0, libc::AF_INET6),
        "AF_NETLINK" => (0, !0, libc::AF_NETLINK),
        "AF_UNIX" => (0, !0, libc::AF_UNIX),
        "F_GETLK" => (1, !0, libc::F_GETLK),
        "F_SETLK" => (1, !0, libc::F_SETLK),
        "F_SETLKW" => (1, !0, libc::F_SETLKW),
        "TIOCGPTPEER" => (1, !0, libc::TIOCGPTPEER as i32),
        "NETLINK_SOCK_DIAG" => (2, !0, libc::NETLINK_SOCK_DIAG),
        "O_TMPFILE" => (2, libc::O_TMPFILE, libc::O_TMPFILE),
        "PR_SET_CHILD_SUBREAPER" => (0, !0, libc::PR_SET_CHILD_SUBREAPER),
        "PR_SET_NAME" => (0, !0, libc::PR_SET_NAME),
        "PR_SET_PDEATHSIG" => (0, !0, libc::PR_SET_PDEATHSIG),
        other => panic!("no filter is known for {other}"),
    };
    let number = name.parse::<Sysno>().unwrap().id();
    format!("{} {number} {errno} {index} {} {value}", *REFUSE, mask as u32)
}

fn refusing_all(calls: &str, errno: i32) -> Confined {
    let wrappers: Vec<_> = calls.split_whitespace().map(|call| refusing(call, errno)).collect();
    Confined::behind(&wrappers.join(" "))
}

/// Holds a job, a cluster and the doctor against what the manual says of `call`.
fn assert_as_listed(call: &str, need: &str, errno: i32) {
    eprintln!("refusing {call} with error {errno}");
    let confined = refusing_all(call, errno);
    // The one call for which the two errors differ.
    let need = if (call, errno) == ("clone3", EPERM) { "Every command" } else { need };
    let name = call.split('(').next().unwrap();
    let expect = |outcome: Outcome, works| {
        if works { outcome.unwrap() } else { assert_names(outcome, name) }
    };
    let jobs_work = !["Every command", "Jobs"].contains(&need);
    expect(confined.plain_job(), jobs_work);
    expect(confined.cluster_life(), need == "Nothing");

    let doctor = confined.forte("doctor").finish();
    let names_it = format!("{}{}", doctor.stdout, doctor.stderr).contains(name);
    assert!((doctor.status == 0) == jobs_work && (names_it || need == "Nothing"), "{doctor:#?}");
}

/// What is newer than Linux 4.18, and what Docker's filter, gVisor or a file system may lack.
const OFTEN_MISSING: &str = "close_range epoll_pwait2 faccessat2 fallocate getrandom ioctl(TIOCGPTPEER) \
    io_uring_setup membarrier memfd_create openat2 openat(O_TMPFILE) pidfd_open pidfd_send_signal \
    ptrace renameat2 rseq sched_setaffinity socket(AF_INET6) socket(AF_NETLINK) statx unshare";

#[test]
fn jobs_and_clusters_work_without_the_calls_that_are_often_missing() {
    for (more, errno) in [("clone3", ENOSYS), ("", EPERM)] {
        let confined = refusing_all(&format!("{OFTEN_MISSING} {more}"), errno);
        confined.plain_job().unwrap();
        confined.job(&mut confined.forte("run -n 1 --pty test -t 1"), "").unwrap();
        confined.cluster_life().unwrap();
        confined.forte("doctor").finish().ok();
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn mpi_works_without_the_calls_that_are_often_missing() {
    // Both libraries list the network's interfaces through netlink, so refuse only sock_diag.
    let calls = OFTEN_MISSING.replace("AF_NETLINK", "NETLINK_SOCK_DIAG");
    let confined = refusing_all(&format!("{calls} clone3"), ENOSYS);
    Mpi::DEBIAN.into_iter().for_each(|mpi| confined.mpi_job(mpi).unwrap());
}

#[test]
#[ignore = "needs root, to mount, and Open MPI"]
fn open_mpi_is_refused_where_nothing_tells_whose_a_connection_is() {
    let no_proc = super::procfs::with_proc("-t tmpfs none");
    let filter = refusing("socket(NETLINK_SOCK_DIAG)", EPERM);
    assert_names(
        Confined::behind(&format!("{no_proc} {filter}")).mpi_job(Mpi::OpenMpi),
        "sock_diag",
    );
}

#[test]
fn a_cluster_of_hosts_finds_its_address_without_netlink() {
    let confined = refusing_all("socket(AF_NETLINK)", EPERM);
    confined.forte("cluster up c --host localhost --interface lo --servers 1").finish().ok();
    confined.job(&mut confined.forte("cluster down c"), "").unwrap();
}

#[test]
fn a_refused_call_that_is_needed_is_named_at_once() {
    for (call, need) in calls().filter(|(_, need)| ["Every command", "Jobs"].contains(need)) {
        eprintln!("refusing {call}, which is for {need}");
        assert_names(refusing_all(call, EPERM).plain_job(), call.split('(').next().unwrap());
    }
    assert_as_listed("clone3", "Nothing", EPERM);
    assert_as_listed("setsid", "Jobs", EPERM);
}

#[test]
fn a_refused_call_that_one_feature_needs_is_named_by_it_and_by_the_doctor() {
    let features = [
        ("fchmod", "run -n 1 --preload-binary true"),
        ("ptrace", "run -n 1 --stop-at-start true"),
        ("sched_getaffinity", "run -n 1 --bind-to core true"),
        ("sched_setaffinity", "run -n 1 --bind-to core true"),
        ("symlink", "links bin"),
    ];
    for (call, arguments) in features {
        let confined = refusing_all(call, EPERM);
        assert_names(confined.step(&mut confined.forte(arguments), ""), call);
    }
    let calls = features.map(|(call, _)| call).join(" ") + " tee";
    let confined = refusing_all(&calls, EPERM);
    let report = confined.forte("doctor").finish().ok().stdout;
    assert!(calls.split(' ').all(|call| report.contains(&format!("needs {call}"))), "{report}");
}

#[test]
fn a_rank_that_cannot_be_bound_is_not_reported_as_bound() {
    let confined = refusing_all("sched_setaffinity", EPERM);
    confined.forte("mpirun -n 1 --report-bindings true").finish().ok().says("is not bound");
}

#[test]
fn without_file_locks_jobs_run_and_a_cluster_is_refused() {
    assert_names(refusing_all("flock", ENOSYS).cluster_life(), "Lustre");
    assert_as_listed("flock", "Clusters", ENOSYS);
    assert_as_listed("fcntl(F_SETLKW)", "Clusters", ENOSYS);
}

#[test]
fn a_cluster_whose_processes_cannot_be_found_or_signalled_is_not_reported_down() {
    let site = Site::cluster_with("--servers 1 --nodes 1");
    for (call, name) in [("fcntl(F_GETLK)", "fcntl"), ("kill", "kill")] {
        let down = site.shell(&format!("{} forte cluster down", refusing(call, EPERM))).finish();
        down.exits(125).says(name);
    }
}

#[test]
fn a_cluster_keeps_no_descriptor_of_whoever_started_it_without_close_range() {
    let confined = refusing_all("close_range", ENOSYS);
    // This ends only once nobody holds the pipe.
    confined.program("sh", "-c 'forte cluster up c --servers 1 7>&1 | cat'").finish().ok();
    confined.forte("cluster down c").finish().ok();
}

/// Adds what one traced thread or process used, and its descendants, while they were Forte.
fn note_uses(traces: &Path, pid: &str, mut is_forte: bool, used: &mut BTreeSet<String>) {
    for line in fs::read_to_string(traces.with_extension(pid)).unwrap_or_default().lines() {
        let Some((call, rest)) = line.split_once('(') else { continue };
        if !call.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            continue;
        }
        let result = rest.rsplit(" = ").next().unwrap();
        if is_forte {
            let family = rest.split(',').next().filter(|_| call.starts_with("socket"));
            used.insert(family.map_or(call.into(), |family| format!("{call}({family})")));
            let path = rest.split('"').nth(1).filter(|path| path.starts_with("/proc"));
            let without_numbers = |path: &str| {
                let parts =
                    path.split('/').map(|it| if it.parse::<u32>().is_ok() { "N" } else { it });
                parts.collect::<Vec<_>>().join("/")
            };
            used.extend(path.map(without_numbers));
        }
        match call {
            "execve" if result == "0" => {
                is_forte = [FORTE, "/proc/self/exe"].contains(&rest.split('"').nth(1).unwrap())
            }
            "clone" | "clone3" | "fork" | "vfork" => note_uses(traces, result, is_forte, used),
            _ => {}
        }
    }
}

#[test]
#[ignore = "needs strace, Open MPI and MPICH"]
fn the_manual_lists_every_call_socket_family_and_proc_file_that_is_used() {
    // The tracer goes on behind a command that leaves daemons, and must not hold its pipes.
    let confined = Confined::behind(
        "sh -c 'echo $$ >>roots; exec strace -D -ff -o trace \"$@\" 2>>errors' sh",
    );
    confined.plain_job().unwrap();
    Mpi::DEBIAN.into_iter().for_each(|mpi| confined.mpi_job(mpi).unwrap());
    let options = "--pty --memory-limit 1G --progress-timeout 60 --max-restarts 1 --grace 0.1";
    let script = "sh -c 'setsid sleep 600 & cat; exit 3'";
    confined.forte(&format!("run -n 1 {options} --output-filename o {script}")).feed("in").exits(3);
    confined.cluster_life().unwrap();
    let others = [
        "doctor",
        "links bin",
        "run -n 1 --preload-binary true",
        "torchrun --standalone --no-python true",
        "cluster up hosts --host localhost --interface lo --servers 1",
        "cluster backup --cluster hosts backup",
        "cluster down hosts",
    ];
    for arguments in others {
        let status = confined.forte(arguments).finish().status;
        assert_eq!(status, 0, "{arguments}: {}", confined.site.read("errors"));
    }
    confined.assert_nothing_is_left();

    let mut used = BTreeSet::new();
    for root in confined.site.read("roots").lines() {
        note_uses(&confined.site.path("trace"), root, false, &mut used);
    }
    let unlisted: Vec<_> =
        used.iter().filter(|it| !listed().any(|(name, _)| name == *it)).collect();
    assert!(unlisted.is_empty(), "docs/system.md does not list {unlisted:?}");
    let is_used =
        |call: &str| used.contains(call) || used.contains(call.split('(').next().unwrap());
    let unused: Vec<_> =
        calls().filter(|&(call, need)| need != "Nothing" && !is_used(call)).collect();
    assert!(unused.is_empty(), "docs/system.md asks for {unused:?}, which Forte does not use");
}

mod slow {
    use std::panic::catch_unwind;

    use super::*;

    /// Tries every call with both errors, and fails at the end with all that did not pass.
    ///
    /// `TEST_CALLS` may name some of them, with spaces between.
    fn for_each_refusal(check: fn(&str, &str, i32)) {
        let only = std::env::var("TEST_CALLS").ok();
        let wanted = |call| only.as_ref().is_none_or(|only| only.split(' ').any(|it| it == call));
        let cases = calls().filter(|&(call, _)| wanted(call));
        let cases = cases.flat_map(|(call, need)| [(call, need, ENOSYS), (call, need, EPERM)]);
        let fails = |&(call, need, errno): &_| catch_unwind(|| check(call, need, errno)).is_err();
        assert_eq!(cases.filter(fails).collect::<Vec<_>>(), []);
    }

    #[test]
    fn each_refused_call_has_the_effect_that_the_manual_states() {
        for_each_refusal(assert_as_listed);
    }

    #[test]
    #[ignore = "needs Open MPI and MPICH"]
    fn mpi_works_without_each_call_that_jobs_do_not_need_unless_the_library_needs_it() {
        for_each_refusal(|call, need, errno| {
            let confined = refusing_all(call, errno);
            for (mpi, launcher) in [
                (Mpi::OpenMpi, "mpirun.openmpi --allow-run-as-root"),
                (Mpi::Mpich, "mpiexec.hydra"),
            ] {
                let Err(failure) = confined.mpi_job(mpi) else { continue };
                if ["Every command", "Jobs"].contains(&need) || (call, errno) == ("clone3", EPERM) {
                    assert_names(Err(failure), call.split('(').next().unwrap());
                    continue;
                }
                eprintln!("{mpi:?} fails without {call}, so it must under its own launcher");
                let mut own = confined.site.command("timeout");
                own.args(["-sKILL", "10"]).args(&confined.wrapper).args(launcher.split(' '));
                own.args(["-n", "2"])
                    .arg(mpi.check())
                    .envs(ON_LOOPBACK)
                    .env("TMPDIR", confined.site.path(""));
                assert_ne!(own.finish().status, 0, "{failure:#?}");
            }
        });
    }
}
