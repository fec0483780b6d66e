//! Test hosts that share nothing but a network and ssh, with links to cut. They need root.

pub mod lan;

use std::{
    fs::{self, File},
    os::fd::AsFd,
    path::Path,
    process::Command,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use self::lan::Lan;
use super::{Drive, FORTE, command};

/// The hosts `login`, `host1`, `host2` and so on. The hostfile `/mnt/hosts` lists all but `login`.
pub struct Hosts {
    /// The network underneath, for addresses, paths and the switch.
    pub lan: Lan,
}

impl Hosts {
    /// `login` and `count` other hosts, all with Forte installed.
    pub fn new(count: usize) -> Self {
        let hosts = Self::bare(count);
        for name in &hosts.lan.names()[1..] {
            hosts.lan.install(name, FORTE.as_ref()).unwrap();
        }
        hosts
    }

    /// The same, with Forte on `login` alone.
    pub fn bare(count: usize) -> Self {
        let lan = Lan::new(count).unwrap();
        lan.install("login", FORTE.as_ref()).unwrap();
        Self { lan }
    }

    /// Puts a program on every host's `PATH`.
    pub fn install(&self, program: &Path) {
        self.lan.names().iter().for_each(|name| self.lan.install(name, program).unwrap());
    }

    /// A command line for a host's shell, which starts in `/root`. Signal it by its group.
    pub fn sh(&self, host: &str, script: &str) -> Command {
        let mut nsenter = command("nsenter");
        self.lan.enter(host, &mut nsenter).args(["sh", "-c", script]);
        nsenter
    }

    /// `forte` on a host, with these arguments as its shell reads them.
    pub fn forte(&self, host: &str, arguments: &str) -> Command {
        self.sh(host, &format!("exec forte {arguments}"))
    }

    /// Writes a file on a host.
    pub fn write(&self, host: &str, path: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.lan.path(host, path), contents).unwrap();
    }

    /// Reads a file on a host; one that does not exist is empty.
    pub fn read(&self, host: &str, path: &str) -> String {
        fs::read_to_string(self.lan.path(host, path)).unwrap_or_default()
    }

    /// The names of a host's processes, apart from those that it boots with.
    pub fn processes(&self, host: &str) -> Vec<String> {
        let entries = fs::read_dir(self.lan.path(host, "/proc")).unwrap().flatten();
        let names = entries.filter_map(|entry| fs::read_to_string(entry.path().join("comm")).ok());
        let mut names: Vec<_> = names.map(|name| name.trim_end().to_owned()).collect();
        for own in ["sh", "sshd", "cat"] {
            names.iter().position(|name| name == own).map(|at| names.remove(at));
        }
        names
    }

    /// Runs `work` on a thread whose sockets, and those of its children, are on a host's network.
    pub fn on_network_of<T: Send>(&self, host: &str, work: impl FnOnce() -> T + Send) -> T {
        let network = File::open(self.lan.network(host)).unwrap();
        let enter = || move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network));
        std::thread::scope(|scope| scope.spawn(|| enter().map(|()| work()).unwrap()).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Silently drops every packet to and from a host.
    pub fn cut(&self, host: &str) {
        self.lan.on_switch(&format!("ip link set {host} nomaster")).unwrap();
    }

    /// Undoes [`cut`](Self::cut).
    pub fn restore(&self, host: &str) {
        self.lan.on_switch(&format!("ip link set {host} master switch")).unwrap();
    }

    /// Silently drops the packets from one host to another, but not those the other way.
    pub fn cut_one_way(&self, from: &str, to: &str) {
        let to = self.lan.address(to);
        let astray = format!("ip neighbour replace {to} dev eth0 lladdr 02:00:00:00:ff:ff");
        self.sh(from, &astray).finish().ok();
    }

    /// Undoes [`cut_one_way`](Self::cut_one_way).
    pub fn restore_one_way(&self, from: &str, to: &str) {
        let to = self.lan.address(to);
        self.sh(from, &format!("ip neighbour delete {to} dev eth0")).finish().ok();
    }

    /// Makes a host vanish: its link goes down, and then every process on it is killed.
    pub fn crash(&mut self, host: &str) {
        self.lan.crash(host).unwrap();
    }

    /// Starts a crashed host again, with the files that it had.
    pub fn boot(&mut self, host: &str) {
        self.lan.boot(host).unwrap();
    }
}

#[test]
#[ignore = "needs root, iproute2 and OpenSSH"]
fn test_hosts_are_separate_and_their_links_can_be_cut() {
    let mut hosts = Hosts::bare(2);
    let reaches = |hosts: &Hosts, from, to: &str| {
        let ssh = format!("ssh -oConnectTimeout=3 {to} hostname");
        hosts.sh(from, &ssh).finish().stdout.trim() == to
    };
    hosts.write("host1", "/tmp/mine", "1");
    assert_eq!(hosts.read("host2", "/tmp/mine"), "");
    assert_eq!(hosts.sh("host1", "pwd; command -v forte").finish().stdout, "/root\n");
    assert_eq!(hosts.processes("host2"), [""; 0]);

    hosts.cut("host1");
    assert!(!reaches(&hosts, "login", "host1"));
    hosts.restore("host1");
    hosts.cut_one_way("host2", "host1");
    assert!(!reaches(&hosts, "host2", "host1"));
    hosts.restore_one_way("host2", "host1");
    assert!(reaches(&hosts, "host2", "host1"));

    hosts.crash("host1");
    hosts.boot("host1");
    assert_eq!(hosts.read("host1", "/tmp/mine"), "1");
    let sshd = (hosts.lan.address("host1"), 22);
    hosts.on_network_of("host2", || std::net::TcpStream::connect(sshd)).unwrap();
}
