//! Real servers, agents and jobs on separate hosts, under one fault after another.
//!
//! `CHAOS_FAULTS=1000 cargo test --release --test forte chaos -- --ignored` makes the run longer.

use std::{fs, os::unix::fs::FileExt, thread::sleep, time::Duration};

use serde_json::Value;

use crate::support::*;

const SERVER_HOSTS: [&str; 3] = ["host1", "host2", "host3"];
const JOB_HOSTS: [&str; 2] = ["host4", "host5"];

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillServer,
    PauseServer,
    CutServer,
    CutServerOneWay,
    FillDisk,
    DamageLog,
    KillAgent,
    PauseAgent,
    CutNode,
    KillAllServers,
}

const FAULTS: [Fault; 10] = [
    Fault::KillServer,
    Fault::PauseServer,
    Fault::CutServer,
    Fault::CutServerOneWay,
    Fault::FillDisk,
    Fault::DamageLog,
    Fault::KillAgent,
    Fault::PauseAgent,
    Fault::CutNode,
    Fault::KillAllServers,
];

struct Lab(Hosts);

impl Lab {
    fn start() -> Self {
        let lab = Self(Hosts::new(5));
        for host in SERVER_HOSTS {
            lab.sh(host, "mkdir lab && mount -t tmpfs -o size=192m,mode=700 none lab");
        }
        let options = "--slots 2 --node-timeout 120 --snapshot-after-bytes 200000";
        lab.sh("host4", &format!("forte cluster up lab --hostfile /mnt/hosts {options}"));
        lab.sh("login", "ssh host4 tar -c lab/cluster.json lab/ca.pem | tar -x");
        lab
    }

    fn sh(&self, host: &str, script: &str) -> Finished {
        self.0.sh(host, script).finish().ok()
    }

    /// Starts a client on `login`, which no fault touches.
    fn client(&self, script: &str) -> Running {
        self.0.sh("login", &format!("export FORTE_CLUSTER=/root/lab; {script}")).start()
    }

    /// The status, once every server is up and one leads.
    fn healthy(&self) -> Value {
        wait_for("the cluster to heal", || {
            let status = self.0.forte("host4", "cluster status lab --json").finish().json();
            let servers = status["servers"].as_array()?;
            let is_well = |server: &Value| server["up"] == true && server["disk_full"] == false;
            (servers.iter().all(is_well) && !status["leader"].is_null()).then_some(status)
        })
    }

    fn host_of(&self, server: &Value) -> &'static str {
        let endpoint = server["endpoint"].as_str().unwrap();
        SERVER_HOSTS.into_iter().find(|host| endpoint.contains(&self.0.lan.address(host))).unwrap()
    }

    fn kill(&self, host: &str, process: &Value) {
        let pid = &process["pid"];
        self.sh(
            host,
            &format!("kill -KILL {pid}; while [ -e /proc/{pid}/exe ]; do sleep 0.01; done"),
        );
    }

    fn pause(&self, host: &str, process: &Value, length: Duration) {
        self.sh(host, &format!("kill -STOP {}", process["pid"]));
        sleep(length);
        self.sh(host, &format!("kill -CONT {}", process["pid"]));
    }

    fn cut(&self, host: &str, length: Duration) {
        self.0.cut(host);
        sleep(length);
        self.0.restore(host);
    }

    /// Brings a fault about, and undoes it. `turn` varies its victim and its length.
    fn inflict(&self, fault: Fault, turn: usize) {
        let status = self.healthy();
        let servers = status["servers"].as_array().unwrap();
        let leader = servers.iter().position(|server| server["id"] == status["leader"]).unwrap();
        // Two victims in three are the leader.
        let at = leader + [0, 0, 1][turn % 3];
        let (server, other) = (&servers[at % 3], &servers[(at + 1 + turn % 2) % 3]);
        let (host, node) = (self.host_of(server), JOB_HOSTS[turn % 2]);
        let agent =
            status["nodes"].as_array().unwrap().iter().find(|it| it["name"] == node).unwrap();
        let length = Duration::from_millis([800, 100, 500, 1200, 300][turn % 5]);
        let revive = || self.sh("host4", "forte cluster up lab");
        match fault {
            Fault::KillServer => {
                self.kill(host, server);
                revive();
            }
            Fault::PauseServer => self.pause(host, server, length),
            Fault::CutServer => self.cut(host, length),
            Fault::CutServerOneWay => {
                let ends = [host, self.host_of(other)];
                let (from, to) = (ends[turn / 2 % 2], ends[1 - turn / 2 % 2]);
                self.0.cut_one_way(from, to);
                sleep(length);
                self.0.restore_one_way(from, to);
            }
            Fault::FillDisk => {
                self.sh(host, "! cat /dev/zero > lab/filler");
                sleep(length);
                self.sh(host, "rm lab/filler");
            }
            Fault::DamageLog => {
                self.kill(host, server);
                let (id, dir) = (&server["id"], format!("/root/lab/server{}", server["id"]));
                let log = fs::read_dir(self.0.lan.path(host, &format!("{dir}/data/raft/log")));
                let oldest = log.unwrap().map(|entry| entry.unwrap().path()).min().unwrap();
                fs::File::options()
                    .write(true)
                    .open(oldest)
                    .unwrap()
                    .write_all_at(&[0; 64], 12)
                    .unwrap();
                self.0.forte("host4", "cluster up lab").finish().exits(125).says("is damaged at");
                self.sh("host4", &format!("forte --cluster lab cluster repair {id}"));
                self.sh(host, &format!("rm -r {dir}"));
            }
            Fault::KillAgent => {
                self.kill(node, agent);
                revive();
            }
            Fault::PauseAgent => self.pause(node, agent, length),
            Fault::CutNode => self.cut(node, length),
            Fault::KillAllServers => {
                servers.iter().for_each(|server| self.kill(self.host_of(server), server));
                revive();
            }
        }
    }
}

fn counts_from_one(numbers: impl Iterator<Item = u64>) -> u64 {
    (1..).zip(numbers).map(|(expected, found)| assert_eq!(found, expected)).count() as u64
}

#[test]
#[ignore = "needs root, iproute2 and OpenSSH"]
fn no_acknowledged_write_job_event_or_line_is_lost() {
    let faults = std::env::var("CHAOS_FAULTS").map_or(FAULTS.len(), |count| count.parse().unwrap());
    let lab = Lab::start();
    let repeat = |step: &str| format!("set -e; until [ -e /mnt/stop ]; do {step}; sleep 0.1; done");
    let run = format!("forte run --host {}", JOB_HOSTS.join(","));

    let events = lab.client("exec forte events --after 0 --json");
    let writer = lab.client(&repeat("forte kv increment chaos/count"));
    let short = "echo $FORTE_JOB $FORTE_RANK | tee -a /mnt/ran; forte gate wait both";
    let short_jobs = lab.client(&repeat(&format!("{run} sh -c '{short}'")));
    let long = repeat("i=$((i + 1)); echo $FORTE_RANK $i");
    let long_job =
        lab.client(&format!("exec {run} sh -c '{long}; echo $i > /mnt/last$FORTE_RANK'"));
    long_job.wait_for_stdout(" 1\n", 2);

    for number in 0..faults {
        let (fault, turn) = (FAULTS[number % FAULTS.len()], number / FAULTS.len());
        eprintln!("fault {number}: {fault:?}");
        lab.inflict(fault, turn);
        for client in [&writer, &short_jobs] {
            let before = client.stdout().len();
            wait_until("work to go on", || {
                assert!(is_alive(client.pid()), "a client failed: {}", client.stderr());
                client.stdout().len() > before
            });
        }
    }
    lab.0.write("login", "/mnt/stop", "");

    let writes = counts_from_one(writer.finish().ok().stdout.lines().map(|it| it.parse().unwrap()));
    let stored = lab.client("forte kv get chaos/count").finish().ok();
    assert_eq!(stored.json(), writes);

    let (shown, ran) = (short_jobs.finish().ok(), lab.0.read("login", "/mnt/ran"));
    let mut ran: Vec<_> = ran.lines().collect();
    ran.sort_unstable();
    assert_eq!(shown.sorted_lines(), ran);
    assert!(ran.is_sorted_by(|a, b| a < b), "a rank ran twice");
    assert_eq!(
        ran.iter().filter(|line| line.ends_with(" 1")).count(),
        ran.len() / 2,
        "jobs shrank"
    );

    let output = long_job.finish().ok().stdout;
    for rank in ["0", "1"] {
        let own = output.lines().filter_map(|line| line.strip_prefix(rank)?.trim().parse().ok());
        let last = lab.0.read("login", &format!("/mnt/last{rank}"));
        assert_eq!(counts_from_one(own), last.trim().parse::<u64>().unwrap());
    }

    lab.client("forte kv put chaos/the-end 1").finish().ok();
    let seen = events.wait_for_stdout("chaos/the-end", 1);
    let seen: Vec<Value> = seen.lines().map_while(|line| serde_json::from_str(line).ok()).collect();
    let count = counts_from_one(seen.iter().map(|event| event["seq"].as_u64().unwrap()));
    let succeeded = seen.iter().filter(|event| event["state"] == "succeeded").count();
    assert_eq!(succeeded, ran.len() / 2 + 1);
    eprintln!("{faults} faults: {writes} writes, {succeeded} jobs and {count} events, none lost");
}
