//! The Rust client under faults, and the examples of clients.

use forte_api::{Client, EventQuery, JobQuery};
use forte_registry::net::Dialer;
use forte_statemachine::JobSpec;

use super::*;

/// Submits jobs one by one, with `fault` done to the leader halfway, while a subscriber and a
/// waiter that began on that leader look on.
fn outlasts(fault: Signal) {
    const JOBS: u64 = 10;
    let site = Site::cluster(1, 2);
    let leader = site.leader();
    let mut endpoints = site.endpoints();
    endpoints.sort_by_key(|endpoint| leader["endpoint"] != **endpoint);
    let connect = || {
        let endpoints = endpoints.iter().map(|endpoint| endpoint.parse().unwrap());
        Client::new(endpoints, Dialer::new(site.token().into())).with_patience(PATIENCE)
    };
    let spec = |script| serde_json::from_value::<JobSpec>(job(&site, 1, script)).unwrap();

    let story = async {
        let (client, waiter) = (connect(), connect());
        let mut events = connect().events(&EventQuery::default()).await.unwrap();
        let long = client.submit(&spec(UNTIL_GO)).await.unwrap().summary.id;
        let waiting = tokio::spawn(async move { waiter.wait(long).await });
        for id in 2..=JOBS {
            if id == JOBS / 2 {
                signal(leader["pid"].as_u64().unwrap() as u32, fault);
            }
            assert_eq!(client.submit(&spec("true")).await.unwrap().summary.id.0, id);
        }
        site.write("go", "");
        assert_eq!(waiting.await.unwrap().unwrap().summary.exit_code, Some(0));

        let (mut last, mut ends) = (None, 0);
        while ends < JOBS {
            let event = events.next().await.unwrap();
            assert!(last.replace(event.seq).is_none_or(|last| last.next() == event.seq));
            ends += u64::from(event.kind() == "job.ended");
        }
        assert_eq!(client.jobs(&JobQuery::default()).await.unwrap().jobs.len() as u64, JOBS);
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, story).await }).unwrap();
}

#[test]
fn the_client_outlasts_a_killed_leader() {
    outlasts(Signal::KILL);
}

#[test]
fn the_client_outlasts_a_frozen_leader() {
    outlasts(Signal::STOP);
}

#[test]
fn the_client_outlasts_a_leader_that_stops_in_good_order() {
    outlasts(Signal::TERM);
}

#[test]
#[ignore = "needs python3"]
fn the_python_subscriber_follows_a_job_across_the_death_of_its_server() {
    let site = Site::cluster(1, 2);
    let id = site.detach("-n 2", &format!("{UNTIL_GO}; forte gate wait later"));
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/subscriber.py");
    let subscriber = site.command("python3").args([example, &id.to_string()]).start();
    subscriber.wait_for_stdout("launched", 1);
    Site::kill(&site.json("cluster status")["servers"][0]);
    site.write("go", "");
    let expected = "gate mapped opened\ngate launched opened\ngate later opened\n\
        gate terminated opened\njob 1 succeeded\n";
    assert_eq!(subscriber.finish().ok().stdout, expected);
}

#[path = "../../../examples/client.rs"]
#[allow(dead_code, reason = "its main function reads this process's environment")]
mod example;

#[tokio::test]
async fn the_rust_example_runs_a_job_and_reports_its_gates() {
    let site = Site::cluster(1, 2);
    let mut printed = Vec::new();
    example::run(&site.path("cluster"), &mut printed).await.unwrap();
    let expected = "gate mapped opened\ngate launched opened\ngate terminated opened\n\
        rank 0 ran on node1\nrank 1 ran on node1\njob 1 succeeded\n";
    assert_eq!(String::from_utf8(printed).unwrap(), expected);
}
