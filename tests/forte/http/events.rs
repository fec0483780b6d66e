//! The event stream.

use super::*;

#[test]
fn every_server_tells_the_same_story_with_no_gap_and_resumes_it_anywhere() {
    let site = Site::cluster(2, 1);
    submit(&site.http(), &job(&site, 2, "true"));
    let servers: Vec<_> = site.endpoints().iter().map(|server| site.http_to(server)).collect();
    let story = servers[0].subscribe("/v1/events?after=0").until("job.ended");
    assert_eq!(column(&story, "seq"), json!((1..=story.len()).collect::<Vec<_>>()));

    for (seen, server) in (0..story.len()).zip(servers.iter().cycle()) {
        let resumed = server.with("Last-Event-ID", &seen.to_string());
        assert_eq!(resumed.subscribe("/v1/events?after=0").until("job.ended"), story[seen..]);
    }
    servers[0].with("Last-Event-ID", "soon").get("/v1/events").refuses(400, "invalid-header");
}

#[test]
fn filters_combine_and_without_after_a_stream_starts_now() {
    let site = Site::cluster(2, 1);
    let http = site.http();
    ended(&http, &submit(&http, &job(&site, 2, "true")));
    let mut from_now = http.subscribe("/v1/events?type=job.submitted,job.ended");
    let mut not_yet_submitted = http.subscribe("/v1/events?after=0&job=2&type=gate");
    ended(&http, &submit(&http, &job(&site, 2, "true")));

    assert_eq!(column(&from_now.until("job.ended"), "job"), json!([2, 2]));
    let opened: Vec<_> = not_yet_submitted.by_ref().take(3).collect();
    assert_eq!(column(&opened, "gate"), json!(["mapped", "launched", "terminated"]));
    assert_eq!(column(&opened, "job"), json!([2, 2, 2]));
    let on_node = http.subscribe("/v1/events?after=0&job=1&node=node2").until("rank.exited");
    assert_eq!(column(&on_node, "type"), json!(["rank.started", "rank.exited"]));
    assert_eq!(column(&on_node, "ranks"), json!(["1", "1"]));
}

#[test]
fn a_subscriber_that_stops_reading_holds_nobody_up_and_misses_nothing() {
    const PUTS: usize = 100;
    let site = Site::cluster(1, 1);
    let http = site.http();
    let stalled = http.subscribe("/v1/events?type=key");
    // Far more than the sockets between server and subscriber can hold.
    let value = json!("x".repeat(100_000)).to_string();
    let put = |_| http.send("PUT", "/v1/kv/app/big", &value).ok()["revision"].take();
    let revisions: Value = (0..PUTS).map(put).collect();
    assert_eq!(column(&stalled.take(PUTS).collect::<Vec<_>>(), "seq"), revisions);
}

#[test]
fn resuming_from_before_what_retention_has_kept_gives_410() {
    let site = Site::cluster_with("--servers 1 --nodes 0 --retain-age 0.1");
    let http = site.http();
    let revision = http.send("PUT", "/v1/kv/app/key", "1").ok()["revision"].take();
    // A stream that opens has no end, so only its status is read.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let dialer = forte_registry::net::Dialer::new(site.token().into());
    let client = forte_api::Client::new([site.endpoints()[0].parse().unwrap()], dialer);
    let from_start = forte_api::client::Call::get("/v1/events?after=0");
    wait_until("retention", || runtime.block_on(client.open(from_start.clone())).is_err());

    http.get("/v1/events?after=0").refuses(410, "compacted");
    assert_eq!(http.get("/v1/kv/app/key").ok()["revision"], revision);
}
