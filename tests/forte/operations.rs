//! Running the servers: changing them, repairing them, backing them up, and failing disks.

mod disks;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

use forte_api::Client;
use forte_registry::{Seq, net::Dialer};
use serde_json::{Value, json};

use crate::support::*;

const LOG: &str = "data/raft/log/00000000000000000000.seg";

/// Small enough that a few dozen writes purge the log.
const SNAPSHOT_OFTEN: &str = "--snapshot-after-bytes 2000";

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

fn client(site: &Site) -> Client {
    let endpoints = site.endpoints().into_iter().map(|endpoint| endpoint.parse().unwrap());
    Client::new(endpoints, Dialer::new(site.token().into()))
}

/// Adds 1 to a counter until `stop` says so, failing if any request does. The count shows a write
/// that was lost and one that was applied twice alike.
fn count_up(site: &Site, mut stop: impl FnMut(i64) -> bool) -> i64 {
    let (client, key) = (client(site), "test/count".parse().unwrap());
    block_on(async {
        let mut count = client.increment(&key, 0).await.unwrap().value;
        while !stop(count) {
            count += 1;
            assert_eq!(client.increment(&key, 1).await.unwrap().value, count);
        }
        count
    })
}

/// Runs each of `steps` with writes going on before, during and after it.
fn under_load<T>(site: &Site, steps: impl IntoIterator<Item = T>, mut run: impl FnMut(T)) -> i64 {
    struct Finish<'a>(&'a AtomicBool);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (done, writes) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            count_up(site, |_| {
                writes.fetch_add(1, Relaxed);
                done.load(Relaxed)
            })
        });
        let some_writes = || {
            let goal = writes.load(Relaxed) + 10;
            wait_until("some writes", || writes.load(Relaxed) >= goal || writer.is_finished());
        };
        let finish = Finish(&done);
        for step in steps {
            some_writes();
            run(step);
        }
        some_writes();
        drop(finish);
        writer.join().unwrap()
    })
}

fn servers(site: &Site) -> Vec<Value> {
    serde_json::from_value(site.json("cluster status")["servers"].take()).unwrap()
}

fn server(site: &Site, id: u64) -> Value {
    servers(site).into_iter().find(|server| server["id"] == id).unwrap()
}

fn voters(site: &Site) -> Vec<u64> {
    let all = servers(site);
    assert!(all.iter().all(|server| server["voter"] == true && server["up"] == true), "{all:?}");
    all.iter().map(|server| server["id"].as_u64().unwrap()).collect()
}

/// Checks the counter, and that the history holds its every step, at each server.
fn assert_every_server_has(site: &Site, count: i64) {
    for endpoint in site.endpoints() {
        let client = Client::new([endpoint.parse().unwrap()], Dialer::new(site.token().into()));
        block_on(async {
            let entry = client.get(&"test/count".parse().unwrap()).await.unwrap();
            assert_eq!(entry.value.as_str(), count.to_string(), "at {endpoint}");
            let query = forte_api::EventQuery { after: Some(Seq(0)), ..Default::default() };
            let mut events = client.events(&query).await.unwrap();
            for seq in 1..=entry.revision.0 {
                assert_eq!(events.next().await.unwrap().seq.0, seq, "at {endpoint}");
            }
        });
    }
}

#[test]
fn servers_come_and_go_while_no_write_fails() {
    let site = Site::cluster_with(&format!("--nodes 0 --servers 2 {SNAPSHOT_OFTEN}"));
    let steps = ["add-server", "transfer 1", "remove-server 1", "add-server", "transfer"];
    let count = under_load(&site, steps, |step| drop(site.json(&format!("cluster {step}"))));
    assert_eq!(voters(&site), [2, 3, 4]);
    assert_eq!((site.endpoints().len(), site.processes().len()), (3, 3));
    assert!(!site.path("cluster/server1").exists());
    assert_every_server_has(&site, count);

    site.forte("cluster down").finish().ok();
    site.revive();
    assert_every_server_has(&site, count);
}

#[test]
fn leadership_goes_where_it_is_sent_and_unsafe_changes_are_refused() {
    let site = Site::cluster_with("--nodes 0");
    for id in [3, 1, 1] {
        assert_eq!(site.json(&format!("cluster transfer {id}"))["leader"], id);
    }
    Site::kill(&server(&site, 3));
    assert_eq!(site.json("cluster transfer")["leader"], 2);
    site.forte("cluster transfer 3").finish().exits(2).says("server 3 cannot lead");
    site.forte("cluster transfer 9").finish().exits(2).says("server 9 is not a member");
    site.forte("cluster repair 9").finish().exits(2).says("server 9 is not a member");
    site.forte("cluster remove-server 1").finish().exits(2).says("no majority would be up");
    site.forte("cluster repair 1").finish().exits(2).says("no majority would be up");
    assert_eq!(server(&site, 1)["up"], true);
}

#[test]
fn a_rolling_restart_fails_no_request() {
    let site = Site::cluster_with("--nodes 0");
    let count = under_load(&site, 1..=3, |id| {
        site.json(&format!("cluster transfer {id}"));
        let pid = server(&site, id)["pid"].as_u64().unwrap() as u32;
        signal(pid, Signal::TERM);
        wait_until("the server to stop", || !is_alive(pid));
        site.revive();
    });
    assert_every_server_has(&site, count);
}

#[test]
fn a_damaged_log_is_refused_by_name_and_rebuilt_from_the_peers() {
    let site = Site::cluster_with(&format!("--nodes 0 {SNAPSHOT_OFTEN}"));
    count_up(&site, |count| count == 200);
    Site::kill(&server(&site, 2));
    let log = site.path("cluster/server2").join(LOG);
    let mut bytes = fs::read(&log).unwrap();
    bytes[50] ^= 1;
    fs::write(&log, &bytes).unwrap();
    let refusal = site.forte("cluster up cluster").finish().exits(125);
    refusal.says(&format!("server2/{LOG} is damaged at offset 28")).says("forte cluster repair");

    let endpoints = site.endpoints();
    let count = under_load(&site, [2], |id| drop(site.json(&format!("cluster repair {id}"))));
    assert_eq!(voters(&site), [1, 3, 4]);
    assert_eq!(server(&site, 4)["endpoint"], endpoints[1]);
    assert!(fs::read(&log).unwrap() == bytes, "the evidence was not left alone");
    assert_every_server_has(&site, count);
}

#[test]
fn a_server_whose_data_was_deleted_does_not_rejoin_until_it_is_repaired() {
    let site = Site::cluster_with("--nodes 0");
    let count = count_up(&site, |count| count == 10);
    Site::kill(&server(&site, 3));
    fs::remove_dir_all(site.path("cluster/server3/data")).unwrap();
    site.forte("cluster up cluster").finish().exits(125).says("forte cluster repair");
    site.json("cluster repair 3");
    assert_eq!(voters(&site), [1, 2, 4]);
    assert_every_server_has(&site, count);
}

#[test]
fn a_backup_is_private_and_starts_a_new_cluster_with_the_keys_and_history() {
    let old = Site::cluster_with("--nodes 0");
    let count = count_up(&old, |count| count == 50);
    let written = old.json("cluster backup saved");
    let backup = fs::read(old.path("saved")).unwrap();
    assert_eq!(written, json!({"file": "saved", "bytes": backup.len()}));
    assert_eq!(old.path("saved").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    count_up(&old, |now| now > count);
    old.forte("cluster backup saved").finish().exits(2).says("saved exists");
    old.forte("cluster restore saved cluster").finish().exits(2).says("already holds a cluster");

    let new = Site::standalone();
    new.write("short", &backup[..backup.len() - 1]);
    new.forte("cluster restore short cluster").finish().exits(2).says("short is damaged");
    assert!(!new.path("cluster").exists());
    new.write("saved", backup);
    new.forte("cluster restore saved cluster --nodes 0").finish().ok();
    assert_ne!(new.token(), old.token());
    assert_every_server_has(&new, count);
    assert_every_server_has(&new, count_up(&new, |now| now > count));
}

#[test]
#[ignore = "needs root, ip and curl"]
fn plain_text_is_refused_off_loopback_by_servers_and_by_clients() {
    const SCRIPT: &str = "
        ip link set lo up && ip address add 192.0.2.1/32 dev lo || exit
        forte server . &
        curl -s --noproxy '*' --retry 60 --retry-delay 1 --retry-connrefused $FORTE_ENDPOINTS/healthz
        forte jobs";
    let (site, endpoint) = (Site::standalone(), "http://192.0.2.1:7400");
    let cluster = forte_registry::net::ClusterId::generate();
    let settings = json!({"id": 1, "endpoint": endpoint, "cluster": cluster, "token": "secret"});
    site.write("server.json", settings.to_string());
    let mut isolated = site.command("unshare");
    isolated.args(["--net", "--pid", "--fork", "sh", "-c", SCRIPT]);
    isolated.envs([("FORTE_ENDPOINTS", endpoint), ("FORTE_TOKEN", "secret")]);
    let refused = isolated.finish().exits(125).says("the token would travel unencrypted");
    assert_eq!(refused.json()["error"]["code"], "tls-required");
}
