//! Older and confined machines: Forte works there, or fails at once and names what it lacks.

#[cfg(target_arch = "x86_64")]
mod calls;
mod limits;
mod procfs;

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    process::Command,
};

use rustix::fs::{CWD, mkfifoat};

use crate::support::*;

/// A command that failed, or nothing if all did what they should.
type Outcome = Result<(), Finished>;

/// A site at which every `forte` command runs behind a wrapper.
struct Confined {
    site: Site,
    wrapper: Vec<String>,
    forte: String,
}

impl Confined {
    fn behind(wrapper: &str) -> Self {
        let wrapper = shlex::split(wrapper).unwrap();
        Self { site: Site::standalone(), wrapper, forte: FORTE.into() }
    }

    /// The same as a user who is not root, and has no other process. `ulimit -u` and `hidepid`
    /// mean nothing to root. `before` runs as root, and `after` as the user.
    fn as_user(user: u32, before: &str, after: &str) -> Self {
        let user = 2_000_000 + std::process::id() % 10_000 * 100 + user;
        let become_user = format!("setpriv --reuid {user} --regid {user} --clear-groups");
        let mut confined = Self::behind(&format!("{before} {become_user} {after}"));
        let site = &confined.site;
        for directory in ["", "tmp"] {
            fs::set_permissions(site.path(directory), Permissions::from_mode(0o777)).unwrap();
        }
        // The build's directory may be closed to that user.
        site.command("cp").args([FORTE, "forte"]).finish().ok();
        confined.forte = site.path("forte").display().to_string();
        confined
    }

    fn program(&self, program: &str, arguments: &str) -> Command {
        let mut command = self.site.command(&self.wrapper[0]);
        command.args(&self.wrapper[1..]).arg(program).args(shlex::split(arguments).unwrap());
        command
    }

    fn forte(&self, arguments: &str) -> Command {
        self.program(&self.forte, arguments)
    }

    /// Runs a command. If that succeeds, its output must hold `expected`.
    fn step(&self, command: &mut Command, expected: &str) -> Outcome {
        let finished = command.finish();
        if finished.status != 0 {
            return Err(finished);
        }
        assert!(finished.stdout.contains(expected), "no {expected:?} from {finished:#?}");
        Ok(())
    }

    /// A standalone job, which leaves nothing whether it works or not.
    fn job(&self, command: &mut Command, expected: &str) -> Outcome {
        let outcome = self.step(command, expected);
        self.assert_nothing_is_left();
        outcome
    }

    fn plain_job(&self) -> Outcome {
        self.job(&mut self.forte("mpirun -n 8 --oversubscribe echo hi"), &"hi\n".repeat(8))
    }

    fn mpi_job(&self, mpi: Mpi) -> Outcome {
        let mut command = self.forte("mpirun -n 2 --oversubscribe --timeout 30");
        self.job(command.arg(mpi.check()).envs(ON_LOOPBACK), "ok size=2")
    }

    /// Up, a job, another that outlives its agent, their logs, and down with a third running.
    fn cluster_life(&self) -> Outcome {
        let ask = |arguments, expected| {
            self.step(self.forte(arguments).env("FORTE_CLUSTER", self.site.path("c")), expected)
        };
        let fifo = self.site.path("fifo");
        mkfifoat(CWD, &fifo, 0o666.into()).unwrap();
        let writer = || {
            let open = || File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&fifo);
            wait_for("a rank to open the pipe", || open().ok())
        };
        self.site.write("first", "before\n");

        ask("cluster up c --servers 1 --nodes 1 --slots 2", "")?;
        ask("run -n 2 echo hi", "hi\nhi\n")?;
        ask("run --detach -n 1 cat first fifo", "2")?;
        let mut rank = writer();
        self.kill_agent();
        ask("cluster up c", "")?;
        rank.write_all(b"after\n").unwrap();
        drop(rank);
        ask("attach 2", "before\nafter\n")?;
        ask("logs 1", "hi\nhi\n")?;
        ask("jobs", "succeeded")?;
        ask("run --detach -n 1 cat fifo", "3")?;
        let _rank = writer();
        ask("cluster down", "")?;
        self.assert_nothing_is_left();
        Ok(())
    }

    /// Finds it by its lock, since the id that the cluster shows may be another namespace's.
    fn kill_agent(&self) {
        let lock = File::open(self.site.path("c/node1/forte.lock")).unwrap();
        let wanted = rustix::process::FlockType::WriteLock.into();
        let holder = rustix::process::fcntl_getlk(&lock, &wanted).unwrap().unwrap();
        let agent = holder.pid.unwrap().as_raw_pid() as u32;
        signal(agent, Signal::KILL);
        wait_until("the agent to go", || !is_alive(agent));
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        wait_until("every process to go", || self.site.processes().is_empty());
        assert_eq!(
            fs::read_dir(self.site.path("tmp")).unwrap().flatten().map(|it| it.path()).next(),
            None
        );
    }
}

/// Requires that a command failed, and said `text`.
#[track_caller]
fn assert_names(outcome: Outcome, text: &str) {
    let Err(failure) = outcome else { panic!("it worked, and was to fail with {text:?}") };
    assert!(!failure.says(text).stderr.contains("panicked"));
}

#[test]
#[ignore = "needs root, to mount"]
fn a_missing_null_device_is_named() {
    let confined =
        Confined::behind("unshare --mount sh -c 'mount -t tmpfs none /dev && exec \"$@\"' sh");
    assert_names(confined.plain_job(), "/dev/null");
    assert_names(confined.cluster_life(), "/dev/null");
    assert!(confined.forte("doctor").finish().exits(1).stdout.contains("/dev/null"));
}
