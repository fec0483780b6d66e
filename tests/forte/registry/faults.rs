//! What survives dead leaders, lost majorities, retention and damage.

use std::{fs, slice, time::Duration};

use forte_api::{Client, EventQuery, Events, KeyQuery, PutOptions, WatchStart, client::Call};
use forte_registry::{Entry, Json, Seq, TriggerSpec, When};
use futures_util::future::try_join_all;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::{client, client_of, key, refusal, servers_only};
use crate::support::*;

fn each_server(site: &Site) -> Vec<Client> {
    site.endpoints().iter().map(|endpoint| client_of(site, slice::from_ref(endpoint))).collect()
}

fn servers(site: &Site) -> Vec<Value> {
    serde_json::from_value(site.json("cluster status")["servers"].take()).unwrap()
}

async fn follow(client: &Client, after: u64) -> Events {
    client.events(&EventQuery { after: Some(Seq(after)), ..EventQuery::default() }).await.unwrap()
}

/// The events up to and including `last`.
async fn until(events: &mut Events, last: Seq) -> Vec<Value> {
    let mut seen = Vec::new();
    while events.cursor() < Some(last) {
        seen.push(timeout(PATIENCE, events.next()).await.unwrap().unwrap().parse().unwrap());
    }
    seen
}

fn text(bytes: usize) -> Json {
    Json::of(&"x".repeat(bytes)).unwrap()
}

#[tokio::test]
async fn through_failovers_each_write_counts_once_and_each_trigger_fires_once() {
    let site = servers_only();
    let (client, count) = (client(&site), key("app/count"));
    let mut subscriber = follow(&client, 0).await;
    let when = When::Equal { equal: vec![count.clone(), key("app/goal")] };
    let spec = TriggerSpec { name: "met".into(), when, repeat: true, attach: None };
    client.define_trigger(&spec).await.unwrap();

    for _ in 0..3 {
        client.increment(&key("app/goal"), 40).await.unwrap();
        let (leader, add) = (site.leader(), async |_| client.increment(&count, 1).await);
        // The leader dies with the other increments under way.
        let kill = async { add(0).await.inspect(|_| Site::kill(&leader)) };
        tokio::try_join!(kill, try_join_all((1..40).map(&add))).unwrap();
        site.revive();
    }

    let last = client.trigger("met").await.unwrap().fired.unwrap().revision;
    let events = until(&mut subscriber, last).await;
    assert!(events.iter().map(|event| event["seq"].as_u64().unwrap()).eq(1..=last.0));
    let counts = events.iter().filter(|event| event["key"] == "app/count");
    assert!(counts.map(|event| event["value"].as_u64().unwrap()).eq(1..=120));
    let firings = events.iter().filter(|event| event["type"] == "trigger.fired");
    assert_eq!(
        firings.map(|event| &event["counters"]["app/count"]).collect::<Vec<_>>(),
        [40, 80, 120]
    );
    for server in each_server(&site) {
        assert_eq!(until(&mut follow(&server, 0).await, last).await, events);
    }
}

#[tokio::test]
async fn elections_do_not_postpone_a_lease() {
    let site = servers_only();
    let (client, lock) = (client(&site), key("app/lock"));
    let (start, ttl) = (Instant::now(), Duration::from_secs(4));
    let lease = Some(client.grant_lease(ttl).await.unwrap().id);
    client
        .put_with(&lock, &1.into(), &PutOptions { lease, ..PutOptions::default() })
        .await
        .unwrap();

    // A timer that each new leader started afresh would never run out.
    while client.get(&lock).await.is_ok() {
        assert!(start.elapsed() < 5 * ttl, "the lease has not expired");
        site.kill_leader();
        site.revive();
        sleep(Duration::from_millis(500)).await;
    }

    assert!(start.elapsed() >= ttl);
    assert_eq!(refusal(client.get(&lock).await), "404 unknown-key");
}

#[tokio::test]
async fn a_server_without_a_majority_ends_its_streams_and_answers_no_read() {
    let site = servers_only();
    let alone = each_server(&site).remove(0);
    client(&site).put(&key("app/k"), &1.into()).await.unwrap();
    let mut stream = alone.open(Call::get("/v1/watch")).await.unwrap();

    servers(&site)[1..].iter().for_each(Site::kill);

    let mut said = Vec::new();
    while let Some(chunk) = timeout(PATIENCE, stream.chunk()).await.unwrap().unwrap() {
        said.extend(chunk);
    }
    let said = String::from_utf8(said).unwrap();
    assert!(said.contains("event: error") && said.contains("cut off"), "{said}");
    let alone = alone.with_patience(Duration::ZERO);
    assert!(alone.get(&key("app/k")).await.unwrap_err().is_transient());
}

#[tokio::test]
async fn a_subscriber_that_stalls_holds_up_no_write_and_misses_none() {
    let site = servers_only();
    let (client, value) = (client(&site), text(500_000));
    let mut stalled = client.watch(&KeyQuery::default(), WatchStart::default()).await.unwrap();

    // More than the sockets and the server's memory of recent events hold together.
    let mut revisions = Vec::new();
    for _ in 0..40 {
        revisions.push(client.put(&key("app/large"), &value).await.unwrap());
    }

    for revision in revisions {
        let entry: Entry = stalled.next().await.unwrap().parse().unwrap();
        assert!(entry.revision == revision && entry.value == value);
    }
}

#[tokio::test]
async fn after_snapshots_and_retention_any_server_resumes_anywhere_or_says_too_old() {
    let site = Site::cluster_with("--nodes 1 --retain-bytes 50000 --snapshot-after-bytes 20000");
    let (client, value) = (client(&site), text(2000));
    let long_job = site.detach("-n 1", "while [ ! -e end ]; do sleep 0.05; done");
    site.wait_for_state(long_job, "running");
    let running = client.put(&key("app/k"), &value).await.unwrap();

    // This server misses more than the log keeps, and so catches up by snapshot.
    site.kill_leader();
    for _ in 0..200 {
        client.put(&key("app/k"), &value).await.unwrap();
    }
    site.write("end", "");
    site.wait_for_state(long_job, "succeeded");
    let last = client.put(&key("app/k"), &value).await.unwrap();
    let from = |after| EventQuery { after: Some(Seq(after)), ..EventQuery::default() };
    let start = Instant::now();
    // 25 of these values are more than retention allows.
    while client.events(&from(last.0 - 40)).await.is_ok() {
        assert!(start.elapsed() < PATIENCE, "nothing is discarded");
        sleep(Duration::from_millis(50)).await;
    }
    site.revive();
    servers(&site).iter().for_each(Site::kill);
    site.revive();

    for server in each_server(&site) {
        let mut resumed = 0;
        for after in last.0 - 45..last.0 {
            match server.events(&from(after)).await {
                Ok(mut events) => {
                    let seen = until(&mut events, last).await;
                    assert!(
                        seen.iter().map(|it| it["seq"].as_u64().unwrap()).eq(after + 1..=last.0)
                    );
                    resumed += 1;
                }
                Err(error) => {
                    assert_eq!((refusal::<()>(Err(error)), resumed), ("410 compacted".into(), 0))
                }
            }
        }
        assert!((15..40).contains(&resumed), "{resumed}");
        let then = Call::get(format!("/v1/jobs/{long_job}?at={running}"));
        assert_eq!(server.call::<Value>(then).await.unwrap()["state"], "running");
    }
}

#[tokio::test]
async fn a_missing_or_damaged_sled_directory_is_rebuilt_with_nothing_lost() {
    let site = Site::cluster(1, 1);
    for code in 0..3 {
        site.run("-n 1", &format!("exit {code}")).finish().exits(code);
    }
    let history = async |server: &Client| {
        let paths = ["/v1/jobs", "/v1/jobs/2", "/v1/jobs/2/procs", "/v1/jobs/3/gates"];
        try_join_all(paths.map(|path| server.call::<Value>(Call::get(path)))).await.unwrap()
    };
    let mut before = Vec::new();
    for server in each_server(&site) {
        before = history(&server).await;
    }
    assert_eq!(before[0]["jobs"].as_array().unwrap().len(), 3);

    servers(&site).iter().for_each(Site::kill);
    let sled = |server: u32| site.path(format!("cluster/server{server}/data/history/sled"));
    fs::remove_dir_all(sled(1)).unwrap();
    fs::write(sled(2).join("db"), [0xa5; 70_000]).unwrap();
    fs::write(sled(3).join("conf"), "rubbish").unwrap();
    site.revive();

    for server in each_server(&site) {
        assert_eq!(history(&server).await, before);
    }
}
