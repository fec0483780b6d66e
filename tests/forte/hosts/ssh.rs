//! OpenSSH, on hosts that share nothing else.

use serde_json::Value;

use crate::support::*;

fn are_left_clean(hosts: &Hosts) {
    for host in hosts.lan.names() {
        wait_until(&format!("{host}'s processes to end"), || hosts.processes(host).is_empty());
        assert_eq!(
            hosts.sh(host, "find /tmp /dev/shm -mindepth 1").finish().ok().stdout,
            "",
            "{host}"
        );
    }
}

const RUN_ON_FOUR: &str = "forte run --host host1:2,host2:2,host3:2,host4:2 --fan-out 2";
const CHECKED: &str = "ok size=8 sum=36 nodes=4\n";

#[test]
#[ignore = "needs root, OpenSSH and Open MPI"]
fn open_mpi_runs_across_four_hosts() {
    let hosts = Hosts::new(4);
    hosts.install(&Mpi::OpenMpi.check());
    hosts.write("login", "/root/.ssh/config", "RemoteCommand tmux\nRequestTTY force\n");
    assert_eq!(
        hosts.sh("login", &format!("{RUN_ON_FOUR} mpi_check 8 4")).finish().ok().stdout,
        CHECKED
    );
    are_left_clean(&hosts);
}

/// Over TCP, MPICH 4.0 often deadlocks in `MPI_Finalize`, under its own launcher too. So this
/// stops at the result.
#[test]
#[ignore = "needs root, OpenSSH and MPICH"]
fn mpich_4_communicates_across_four_hosts() {
    let hosts = Hosts::new(4);
    hosts.install(&Mpi::Mpich.build("tests/data/sum_and_wait.c"));
    let run = format!("{RUN_ON_FOUR} sum_and_wait");
    hosts.sh("login", &run).start().wait_for_stdout("sum=28\n", 8);
    are_left_clean(&hosts);
}

mod conda {
    use super::*;

    #[test]
    #[ignore = "needs root, OpenSSH and conda-forge's MPICH"]
    fn mpich_5_runs_across_four_hosts_that_lack_it() {
        let (hosts, program) = (Hosts::new(4), Mpi::Mpich5.check());
        let listing = command("ldd").arg(&program).finish().ok().stdout;
        let files = listing.split_whitespace().filter(|word| word.contains("/mpich5/lib/"));
        command("cp").args(files).arg(&program).arg(hosts.lan.path("login", "/root")).finish().ok();
        let run = format!(
            "LD_LIBRARY_PATH=/root {RUN_ON_FOUR} --preload-binary --preload-libs ./mpi_check 8 4"
        );
        assert_eq!(hosts.sh("login", &run).finish().ok().stdout, CHECKED);
        are_left_clean(&hosts);
    }
}

#[test]
#[ignore = "needs root, OpenSSH and a C compiler"]
fn a_bare_host_is_given_forte_the_program_its_libraries_and_its_files() {
    let hosts = Hosts::bare(1);
    let build = r#"mkdir -p work/libs && cd work && echo 42 >input && chmod 640 input &&
        echo 'int answer(void) { return 0; }' | cc -xc -shared -o libs/libanswer.so - &&
        echo 'int answer(void), system(const char *);
              int main(void) { return answer() + system("hostname; cat input; stat -c %a input"); }' |
        cc -xc -o app - -Llibs -lanswer"#;
    hosts.sh("login", build).finish().ok();
    // With a home that it cannot use, the host keeps Forte in its temporary directory.
    hosts.sh("host1", "touch .cache").finish().ok();
    let run = "cd work; LD_LIBRARY_PATH=libs forte run --host host1 --preload-binary \
               --preload-libs --preload-files input ./app";
    assert_eq!(hosts.sh("login", run).finish().ok().stdout, "host1\n42\n640\n");
    assert_eq!(hosts.sh("host1", "ls /tmp").finish().stdout, "forte-cache-0\n");
}

#[test]
#[ignore = "needs root and OpenSSH"]
fn a_host_that_cannot_be_used_says_why() {
    let hosts = Hosts::bare(4);
    let spoil = |host, how| {
        hosts.sh(host, how).finish().ok();
        hosts
            .forte("login", &format!("run --host {host} true"))
            .finish()
            .exits(125)
            .says(&format!("host {host}: "))
    };
    spoil("host1", "rm .ssh/authorized_keys").says("Permission denied (publickey,password");
    spoil("host2", "for it in /root /tmp; do mount -o remount,bind,noexec $it; done")
        .says("nowhere to keep Forte");
    spoil("host3", "mount --bind /dev/null /lib/*/libm.so.6")
        .says("cannot run this build")
        .says("libm.so.6");
    spoil("host4", "mkdir .cache; mount -t tmpfs -o size=1m tmpfs .cache").says("No space left");
    assert_eq!(hosts.sh("host4", "find .cache -type f").finish().stdout, "");
}

#[test]
#[ignore = "needs root, OpenSSH and curl"]
fn a_job_survives_its_leaders_host_vanishing_and_is_attached_from_another() {
    let mut hosts = Hosts::new(4);
    hosts.forte("host1", "cluster up lab --hostfile /mnt/hosts --slots 2").finish().ok();
    let status = hosts.forte("host4", "cluster status lab --json").finish().ok().json();
    let host_of = |server: &Value| {
        let is_there = |name: &&String| {
            server["endpoint"].as_str().unwrap().contains(&hosts.lan.address(name))
        };
        hosts.lan.names().iter().find(is_there).unwrap().clone()
    };
    let mut servers: Vec<_> = status["servers"].as_array().unwrap().iter().map(host_of).collect();
    assert_eq!(servers, ["host1", "host2", "host3"]);
    let leader = servers.remove(status["leader"].as_u64().unwrap() as usize - 1);

    let script =
        "echo before; until [ -e /mnt/go ]; do sleep 0.05; done; forte gate wait g; echo after";
    let run = format!("run --cluster lab --host {},host4 sh -c '{script}'", servers[0]);
    let client = hosts.forte(&leader, &run).start();
    client.wait_for_stdout("before", 2);
    hosts.crash(&leader);
    hosts.write("login", "/mnt/go", "");

    let fetch = "mkdir copy && scp -qO host4:lab/cluster.json host4:lab/ca.pem copy";
    hosts.sh("login", fetch).finish().ok();
    let attached = hosts.forte("login", "attach 1 --cluster copy").finish().ok();
    assert_eq!(attached.sorted_lines(), ["after", "after", "before", "before"]);

    hosts.boot(&leader);
    hosts.forte(&servers[0], "cluster up lab").finish().ok();
    let access: Value =
        serde_json::from_str(&hosts.read("login", "/root/copy/cluster.json")).unwrap();
    let (endpoint, token) =
        (access["endpoints"][0].as_str().unwrap(), access["token"].as_str().unwrap());
    let curl = |url: String| {
        let curl = format!(
            "curl -sS --cacert copy/ca.pem -H 'Authorization: Bearer {token}' {url}/v1/jobs/1"
        );
        hosts.sh("login", &curl).finish().ok().json()
    };
    assert_eq!(curl(endpoint.replace(&hosts.lan.address("host1"), "host1"))["state"], "succeeded");
    assert_eq!(curl(endpoint.replace("https", "http"))["error"]["code"], "tls-required");
    hosts.forte(&servers[1], "cluster down lab").finish().ok();
    are_left_clean(&hosts);
}

#[test]
#[ignore = "needs root and OpenSSH"]
fn a_replicated_job_survives_the_host_that_started_it() {
    let mut hosts = Hosts::new(3);
    let script = "echo before; until [ -e /mnt/go ]; do sleep 0.05; done; echo after";
    let run = format!("run --replicated ~/once --hostfile /mnt/hosts -N 1 sh -c '{script}'");
    let client = hosts.forte("login", &run).start();
    client.wait_for_stdout("before", 3);
    let hint = client.wait_for_stderr("run on host[1-3]:\n");
    hosts.crash("login");
    hosts.write("host2", "/mnt/go", "");
    assert_eq!(
        hosts
            .sh("host2", hint.lines().last().unwrap())
            .finish()
            .ok()
            .stdout
            .matches("after")
            .count(),
        3
    );
    hosts.boot("login");
    are_left_clean(&hosts);
    hosts.sh("host3", "test ! -e once").finish().ok();
}

#[test]
#[ignore = "needs root and OpenSSH"]
fn ranks_end_when_their_launchers_host_vanishes_but_not_while_it_is_stopped() {
    let mut hosts = Hosts::new(3);
    let launch = |from: &str, to: &str| {
        let script = "echo up; until [ -e /mnt/go ]; do sleep 0.2; done; echo done";
        let run = format!("forte run --host {to} sh -c '{script}' & echo $! >pid; wait $!");
        let launcher = hosts.sh(from, &run).start();
        launcher.wait_for_stdout("up", 1);
        launcher
    };
    let (stopped, _vanishing) = (launch("login", "host1"), launch("host2", "host3"));
    hosts.sh("login", "kill -STOP $(cat pid)").finish().ok();
    // It is silent for as long as the other, which is time enough to be given up on.
    hosts.crash("host2");
    let is_ssh = |name: &String| name.starts_with("sshd");
    wait_until("host3's ranks to end", || hosts.processes("host3").iter().all(is_ssh));
    let asked = hosts.sh("host1", "ss -Htn 'sport != 22'").finish().ok().stdout;
    assert!(asked.contains(&hosts.lan.address("login")), "{asked}");

    hosts.sh("login", "touch /mnt/go; kill -CONT $(cat pid)").finish().ok();
    assert_eq!(stopped.finish().ok().stdout, "up\ndone\n");
}

#[test]
#[ignore = "needs root and OpenSSH"]
fn hosts_find_the_network_that_they_share() {
    let hosts = Hosts::new(3);
    // Each has the same private IPv4 address, as with Docker, and only IPv6 leads anywhere.
    let names = hosts.lan.names().iter().zip(1..);
    let table: String =
        names.clone().map(|(name, number)| format!("fd77::{number} {name}\n")).collect();
    for (name, number) in names {
        hosts.write(name, "/etc/hosts", &table);
        let rewire = format!(
            "ip address flush dev eth0 scope global && ip address add fd77::{number}/64 dev eth0 nodad &&
             ip link add docker0 up type bridge && ip address add 172.17.0.1/16 dev docker0"
        );
        hosts.sh(name, &rewire).finish().ok();
    }
    let job = "-N 1 sh -c 'forte gate wait g; echo $FORTE_ENDPOINTS'";
    let ran = hosts
        .forte("login", &format!("run --hostfile /mnt/hosts --fan-out 1 --ports 7000-7001 {job}"))
        .finish();
    assert_eq!(ran.ok().sorted_lines(), ["https://[fd77::1]:7000"; 3]);

    let up = "cluster up lab --hostfile /mnt/hosts --ports 7100-7100";
    let refused = hosts.forte("login", &format!("{up} --interface docker0")).finish();
    refused.exits(125).says("host1 has no address that every host can reach");
    hosts.forte("login", up).finish().ok();
    let ran = hosts.forte("login", &format!("run --cluster lab {job}")).finish().ok();
    assert!(ran.stdout.contains("https://[fd77::3]:7100"), "{ran:?}");
}

#[test]
#[ignore = "needs root, OpenSSH and systemd-analyze"]
fn systemd_accepts_the_units() {
    let hosts = Hosts::bare(0);
    hosts.write(
        "login",
        "/root/forte-agent@.service",
        include_str!("../../../systemd/forte-agent@.service"),
    );
    hosts.write(
        "login",
        "/root/forte-server@.service",
        include_str!("../../../systemd/forte-server@.service"),
    );
    let verify = "XDG_RUNTIME_DIR=/tmp systemd-analyze --user verify ./forte-*@.service";
    let said = hosts.sh("login", verify).finish().ok().stderr;
    assert!(!said.contains("forte"), "{said}");
}
