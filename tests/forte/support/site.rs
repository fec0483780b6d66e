//! A place to run jobs: a temporary directory, with or without a cluster in it.

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{Drive, FORTE, PATIENCE, command, is_alive, poll, signal, wait_for, wait_until};

/// Marks every process that descends from a site's commands, so that none can outlive the test.
pub const MARK: &str = "STARTED_BY_FORTE_TEST";

/// Runs the same check standalone, then on a cluster of two nodes with four slots each.
pub fn everywhere(check: impl Fn(&Site)) {
    eprintln!("standalone:");
    check(&Site::standalone());
    eprintln!("on a cluster:");
    check(&Site::cluster(2, 4));
}

/// Ports that no other test takes while a server is down. They lie below those that a cluster or
/// the kernel would choose.
fn own_ports() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let turn = std::process::id().wrapping_mul(317) % 790 + TAKEN.fetch_add(1, Ordering::Relaxed);
    let first = 2100 + turn % 790 * 10;
    format!("{first}-{}", first + 9)
}

/// Its commands start in its directory, with `TMPDIR` set to `tmp` there and `forte` on `PATH`.
pub struct Site {
    dir: TempDir,
    cluster: bool,
}

impl Site {
    /// A site with no cluster.
    pub fn standalone() -> Self {
        let dir = tempfile::Builder::new().prefix("ft").tempdir().unwrap();
        fs::create_dir(dir.path().join("tmp")).unwrap();
        Self { dir, cluster: false }
    }

    /// Three servers, and the nodes `node1`, `node2` and so on.
    pub fn cluster(nodes: u32, slots: u32) -> Self {
        Self::cluster_with(&format!("--nodes {nodes} --slots {slots}"))
    }

    /// A cluster from these options of `forte cluster up`.
    pub fn cluster_with(options: &str) -> Self {
        Self::standalone().with_cluster(options)
    }

    /// Starts such a cluster in a site that has been prepared for it.
    pub fn with_cluster(mut self, options: &str) -> Self {
        self.cluster = true;
        let mut up = self.forte(&format!("cluster up cluster {options}"));
        if !options.contains("--ports") {
            up.args(["--ports", &own_ports()]);
        }
        up.finish().ok();
        self
    }

    /// Whether jobs here run on a cluster.
    pub fn is_cluster(&self) -> bool {
        self.cluster
    }

    /// A path in the site's directory. The cluster's directory is `cluster`.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Writes a file in the site's directory.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Reads a file in the site's directory; one that does not exist is empty.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Any program, set up to use this site.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut path = Path::new(FORTE).parent().unwrap().as_os_str().to_owned();
        path.extend([":".into(), std::env::var_os("PATH").unwrap_or_default()]);
        let mut command = command(program);
        command.current_dir(&self.dir).env(MARK, self.dir.path());
        command.env("TMPDIR", self.path("tmp")).env("PATH", path);
        if self.cluster {
            command.env("FORTE_CLUSTER", self.path("cluster"));
        }
        command
    }

    /// `forte` with these arguments, split as a shell would split them.
    pub fn forte(&self, arguments: &str) -> Command {
        let mut command = self.command(FORTE);
        command.args(shlex::split(arguments).expect("balanced quotes"));
        command
    }

    /// `forte run OPTIONS sh -c SCRIPT`.
    pub fn run(&self, options: &str, script: &str) -> Command {
        let mut command = self.forte(&format!("run {options} sh -c"));
        command.arg(script);
        command
    }

    /// `forte run --detach OPTIONS sh -c SCRIPT`, giving the job's id.
    #[track_caller]
    pub fn detach(&self, options: &str, script: &str) -> u64 {
        self.run(&format!("--detach {options}"), script).finish().ok().json().as_u64().unwrap()
    }

    /// What `forte ARGUMENTS --json` prints.
    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.forte(&format!("{arguments} --json")).finish().ok().json()
    }

    /// Waits until a job is in this state, and returns it.
    #[track_caller]
    pub fn wait_for_state(&self, job: u64, state: &str) -> Value {
        wait_for(&format!("job {job} to be {state}"), || {
            let status = self.forte(&format!("status {job} --json")).finish().json();
            (status["state"] == state).then_some(status)
        })
    }

    fn access(&self) -> Value {
        serde_json::from_str(&self.read("cluster/cluster.json")).unwrap()
    }

    /// The servers' URLs, in the order of their ids.
    pub fn endpoints(&self) -> Vec<String> {
        serde_json::from_value(self.access()["endpoints"].take()).unwrap()
    }

    /// The owner's token.
    pub fn token(&self) -> String {
        serde_json::from_value(self.access()["token"].take()).unwrap()
    }

    /// The leader's entry in `forte cluster status`, once there is a leader.
    pub fn leader(&self) -> Value {
        wait_for("a leader", || {
            let status = self.forte("cluster status --json").finish().json();
            let leads = |server: &&Value| server["id"] == status["leader"] && server["up"] == true;
            status["servers"].as_array()?.iter().find(leads).cloned()
        })
    }

    /// Kills the leader with SIGKILL, and returns the entry that it had.
    pub fn kill_leader(&self) -> Value {
        let leader = self.leader();
        Self::kill(&leader);
        leader
    }

    /// Kills a server or agent with SIGKILL, given its entry in `forte cluster status`.
    pub fn kill(entry: &Value) {
        let pid = entry["pid"].as_u64().unwrap() as u32;
        signal(pid, Signal::KILL);
        wait_until("a killed process to go", || !is_alive(pid));
    }

    /// Restarts whatever is down.
    pub fn revive(&self) {
        self.forte("cluster up cluster").finish().ok();
    }

    /// The live processes that descend from this site's commands.
    pub fn processes(&self) -> Vec<u32> {
        let mark = [MARK.as_bytes(), b"=", self.dir.path().as_os_str().as_bytes()].concat();
        let marked = |pid: &u32| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|variable| variable == mark)
        };
        let entries = fs::read_dir("/proc").unwrap().flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(marked)
            .collect()
    }

    /// Shows the end of each server's and agent's log.
    fn show_logs(&self) {
        for member in fs::read_dir(self.path("cluster")).into_iter().flatten().flatten() {
            for name in ["log", "stderr"] {
                let log = fs::read_to_string(member.path().join(name)).unwrap_or_default();
                let lines: Vec<_> = log.lines().collect();
                for line in &lines[lines.len().saturating_sub(12)..] {
                    eprintln!("{}: {line:.400}", member.file_name().display());
                }
            }
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.show_logs();
        }
        poll(PATIENCE, || {
            let left = self.processes();
            for pid in left.iter().filter_map(|&pid| Pid::from_raw(pid as i32)) {
                let _ = kill_process(pid, Signal::KILL);
            }
            left.is_empty().then_some(())
        });
    }
}
