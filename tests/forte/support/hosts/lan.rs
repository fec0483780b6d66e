//! Hosts on one switch, all made of namespaces. The benchmarks use this file too.
//!
//! The switch has a network namespace of its own, so no packet can leave, and any number of these
//! networks can use the same names and addresses at once. Each namespace is held by a process that
//! reads a pipe from this one, so everything goes away even if this process is killed.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

const PATH: &str = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const SSHD_CONFIG: &str = "HostKey /root/.ssh/id_ed25519\nPidFile /run/sshd.pid\n\
    StrictModes no\nMaxStartups 100\n";

/// The hosts `login`, `host1`, `host2` and so on, where root can ssh from any to any.
///
/// Each has its own host name, processes, `/tmp`, `/root`, `/run`, `/dev/shm`, `/usr/local/bin` and
/// `/etc/hosts`, and the interface `eth0`. They share `/mnt`. No name is looked up in DNS.
pub struct Lan {
    names: Vec<String>,
    running: BTreeMap<String, Holder>,
    switch: Holder,
    dir: TempDir,
}

/// A process that keeps namespaces alive.
struct Holder(Child);

impl Holder {
    fn start(unshare: &mut Command) -> io::Result<Self> {
        unshare.env_clear().env("PATH", PATH).process_group(0);
        let mut holder = Self(unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        match holder.0.stdout.take().and_then(|said| BufReader::new(said).lines().next()) {
            Some(_) => Ok(holder),
            None => Err(io::Error::other("cannot make a test host; it takes root and sshd")),
        }
    }

    fn namespace(&self, kind: &str) -> String {
        format!("/proc/{}/ns/{kind}", self.0.id())
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.0.wait();
    }
}

fn succeed(command: &mut Command) -> io::Result<()> {
    let output = command.output()?;
    let complaint = || format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    if output.status.success() { Ok(()) } else { Err(io::Error::other(complaint())) }
}

impl Lan {
    /// Boots `login` and `count` other hosts. `/mnt/hosts` lists those others.
    pub fn new(count: usize) -> io::Result<Self> {
        let others = (1..=count).map(|number| format!("host{number}"));
        let mut lan = Self {
            names: ["login".to_owned()].into_iter().chain(others).collect(),
            running: BTreeMap::new(),
            switch: Holder::start(Command::new("unshare").args(["-n", "sh", "-c", "echo; cat"]))?,
            dir: tempfile::Builder::new().prefix("lan").tempdir()?,
        };
        lan.configure()?;
        lan.on_switch("ip link add switch up type bridge")?;
        for name in lan.names.clone() {
            lan.boot(&name)?;
        }
        Ok(lan)
    }

    fn configure(&self) -> io::Result<()> {
        let path = |name| self.dir.path().join(name);
        fs::create_dir(path("ssh"))?;
        fs::create_dir(path("shared"))?;
        let mut keygen = Command::new("ssh-keygen");
        succeed(keygen.args(["-q", "-N", "", "-t", "ed25519", "-f"]).arg(path("ssh/id_ed25519")))?;
        let key = fs::read_to_string(path("ssh/id_ed25519.pub"))?;
        let entries = self.names.iter().map(|name| format!("{} {name}\n", self.address(name)));
        [
            ("ssh/known_hosts", format!("* {key}")),
            ("ssh/authorized_keys", key),
            ("sshd_config", SSHD_CONFIG.into()),
            ("hosts", format!("127.0.0.1 localhost\n{}", entries.collect::<String>())),
            ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".into()),
            ("shared/hosts", self.names[1..].join("\n") + "\n"),
        ]
        .into_iter()
        .try_for_each(|(name, text)| fs::write(path(name), text))
    }

    /// Every host's name, `login` first.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    fn number(&self, host: &str) -> usize {
        self.names.iter().take_while(|name| *name != host).count()
    }

    /// A host's address: `10.77.0.100` for `login`, `10.77.0.101` for `host1`.
    pub fn address(&self, host: &str) -> String {
        format!("10.77.0.{}", 100 + self.number(host))
    }

    /// Starts a host that is not running, with the files that it had.
    pub fn boot(&mut self, host: &str) -> io::Result<()> {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "sh", "-c"]);
        let holder = Holder::start(
            unshare.args([include_str!("boot.sh"), "init", host]).arg(self.dir.path()),
        )?;
        // A fixed hardware address keeps the neighbours' caches right across a reboot.
        let (pid, number) = (holder.0.id(), self.number(host));
        self.on_switch(&format!(
            "ip link add {host} up master switch type veth \
             peer name eth0 address 02:00:00:00:00:{number:02x} netns {pid}"
        ))?;
        self.running.insert(host.to_owned(), holder);
        let address = self.address(host);
        self.on(host, &format!("ip address add {address}/24 dev eth0 && ip link set eth0 up"))
    }

    /// Takes a host's link away and then kills all its processes, so that nobody is told.
    pub fn crash(&mut self, host: &str) -> io::Result<()> {
        self.on_switch(&format!("ip link delete {host}"))?;
        self.running.remove(host);
        Ok(())
    }

    /// Runs a shell command on the switch, whose ports are named after their hosts.
    pub fn on_switch(&self, script: &str) -> io::Result<()> {
        let mut nsenter = Command::new("nsenter");
        nsenter.env("PATH", PATH).arg(format!("--net={}", self.switch.namespace("net")));
        succeed(nsenter.args(["sh", "-c", script]))
    }

    /// Runs a shell command on a host.
    pub fn on(&self, host: &str, script: &str) -> io::Result<()> {
        succeed(self.enter(host, &mut Command::new("nsenter")).args(["sh", "-c", script]))
    }

    /// Has `nsenter` run the arguments that follow on a running host, as root in root's home.
    pub fn enter<'a>(&self, host: &str, nsenter: &'a mut Command) -> &'a mut Command {
        let holder = &self.running[host];
        nsenter.env_clear().envs([("PATH", PATH), ("HOME", "/root"), ("USER", "root")]);
        nsenter.env("SLURM_CONF", "/run/slurm/slurm.conf");
        nsenter.args(["--net", "--uts", "--ipc", "--mount", "--target"]);
        nsenter.arg(holder.0.id().to_string());
        nsenter.arg(format!("--pid={}", holder.namespace("pid_for_children")));
        nsenter.arg(format!("--wd={}", self.path(host, "/root").display()))
    }

    /// Starts Slurm on a host. The nodes `n1` to `n3` are `host1` to `host3`, or else that host.
    pub fn start_slurm(&self, host: &str) -> io::Result<()> {
        let mut nsenter = Command::new("nsenter");
        succeed(self.enter(host, &mut nsenter).args([
            "timeout",
            "60",
            "sh",
            "-c",
            include_str!("slurm.sh"),
        ]))
    }

    /// The file that stands for a running host's network namespace.
    pub fn network(&self, host: &str) -> PathBuf {
        self.running[host].namespace("net").into()
    }

    /// Where this process finds a running host's file.
    pub fn path(&self, host: &str, absolute: &str) -> PathBuf {
        format!("/proc/{}/root{absolute}", self.running[host].0.id()).into()
    }

    /// Puts a program on a host's `PATH`, and keeps it there across a reboot.
    pub fn install(&self, host: &str, program: &Path) -> io::Result<()> {
        let name = program.file_name().unwrap_or_default();
        let original = self.dir.path().join(name);
        if !original.exists() {
            // Copied by another process, lest a fork of this one hold the file open for writing.
            succeed(Command::new("cp").arg(program).arg(&original))?;
        }
        fs::hard_link(original, self.dir.path().join(host).join("bin").join(name))
    }
}
