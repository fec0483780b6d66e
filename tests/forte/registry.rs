//! Keys, leases and triggers, from a shell, from a rank and over HTTP.

mod faults;
mod linearizability;
mod retries;
mod values;

use forte_api::{Client, ClientError, KeyQuery, NamePaging, PutOptions, client::Call};
use forte_registry::{Json, Key, Seq, limits, net::Dialer};
use futures_util::{future::join_all, poll};
use serde_json::{Value, json};

use crate::support::*;

fn servers_only() -> Site {
    Site::cluster_with("--nodes 0")
}

/// A client of these servers, with the owner's token.
fn client_of(site: &Site, endpoints: &[String]) -> Client {
    let endpoints = endpoints.iter().map(|endpoint| endpoint.parse().unwrap());
    Client::new(endpoints, Dialer::new(site.token().into())).with_patience(PATIENCE)
}

fn client(site: &Site) -> Client {
    client_of(site, &site.endpoints())
}

fn key(path: &str) -> Key {
    path.parse().unwrap()
}

/// Runs a shell script that must succeed, and returns what it printed.
#[track_caller]
fn shell(site: &Site, script: &str) -> String {
    site.command("sh").args(["-ec", script]).finish().ok().stdout
}

#[track_caller]
fn listed(site: &Site, arguments: &str) -> String {
    let page = site.json(&format!("kv list {arguments}"));
    let keys =
        page["entries"].as_array().unwrap().iter().map(|entry| entry["key"].as_str().unwrap());
    keys.collect::<Vec<_>>().join(" ")
}

/// The status and code of a refusal.
#[track_caller]
fn refusal<T: std::fmt::Debug>(outcome: Result<T, ClientError>) -> String {
    match outcome {
        Err(ClientError::Refused(error)) => format!("{} {}", error.status.as_u16(), error.code),
        other => panic!("not refused: {other:?}"),
    }
}

#[test]
fn a_shell_can_write_read_count_and_swap() {
    let site = servers_only();
    let printed = shell(
        &site,
        r#"forte kv put app/word 'two words'; forte kv get app/word
        forte kv put app/number -1.10; forte kv get app/number
        forte kv put 'app/ü ?#%/x' --string '{'; forte kv get 'app/ü ?#%/x'
        printf '\357\273\277{\r\n  "a": 1\r\n}\r\n' | forte kv put app/file -; forte kv get app/file
        forte kv increment app/n 5; forte kv decrement app/n
        echo '{"conditions": [{"key": "app/n", "where": "=4"}], "operations": [
            {"increment": {"key": "app/n", "by": 6}}, {"delete": {"key": "app/word"}}]}' | forte kv txn"#,
    );
    assert_eq!(printed, "two words\n-1.10\n{\n{\"a\": 1}\n5\n4\n10\n");

    let revision = &site.json("kv put app/lock me --if-revision 0")["revision"];
    site.forte("kv put app/lock you --if-revision 0").finish().exits(2).says("does not hold");
    site.forte("kv increment app/lock").finish().exits(2).says("whole number");
    assert_eq!(site.json(&format!("kv delete app/lock --if-revision {revision}"))["value"], "me");
    site.forte("kv get app/word").finish().exits(2).says("there is no key app/word");
    site.forte("kv put word 1").finish().exits(2).says("start with a segment");
    site.forte("kv put app/x '{\"a\":'").finish().exits(2).says("--string");
    site.forte("kv delete --prefix ''").finish().exits(2).says("whole segment");
    site.forte("kv put job.mine/x 1").finish().exits(2).says("reserved");
}

#[test]
fn keys_are_found_by_prefix_tokens_and_value() {
    let site = servers_only();
    shell(
        &site,
        r#"forte kv put a/1 1 --token red; forte kv put a/2 2 --token red,big
        forte kv put a/3 3 --token blue; forte kv put b/4 '{"state": "ready"}'"#,
    );
    for (query, keys) in [
        ("a/", "a/1 a/2 a/3"),
        ("--token red", "a/1 a/2"),
        ("--token big --token blue --match any", "a/2 a/3"),
        ("--token red --match exactly", "a/1"),
        ("--token red,blue --match only", "a/1 a/3"),
        ("--token red --not", "a/3 b/4"),
        ("--where '>=2'", "a/2 a/3"),
        ("--where /state=ready", "b/4"),
    ] {
        assert_eq!(listed(&site, query), keys, "{query}");
    }
    assert_eq!(
        shell(&site, "forte kv segments; forte kv delete --prefix a/ --token red"),
        "a\nb\n2 deleted\n"
    );
    assert_eq!(listed(&site, ""), "a/3 b/4");
}

#[test]
fn a_watch_gives_the_current_matches_and_then_every_change() {
    let site = servers_only();
    shell(&site, "forte kv put a/old 1; forte kv put b/old 1");
    let watch = site.forte("kv watch a/ --current").start();
    watch.wait_for_stdout("a/old", 1);

    shell(
        &site,
        "forte kv put b/new 2; lease=$(forte kv lease grant 1h); forte kv put a/new 2 --lease $lease
        forte kv lease renew $lease; forte kv lease status $lease; forte kv lease revoke $lease",
    );

    let printed = watch.wait_for_stdout("deleted a/new\n", 1);
    let changes: Vec<_> = printed.lines().map(|line| line.split_once(' ').unwrap().1).collect();
    assert_eq!(changes, ["put a/old 1", "put a/new 2", "deleted a/new"]);
}

#[test]
fn ranks_meet_at_a_trigger_that_carries_what_they_published() {
    everywhere(|site| {
        let script = r#"set -e; s=$FORTE_SEGMENT
            forte trigger create ready --key $s/count --at-least 3 --attach $s/port/
            forte kv put $s/port/$FORTE_RANK 500$FORTE_RANK
            forte kv increment $s/count >/dev/null
            forte trigger wait ready --json"#;
        let finished = site.run("-n 3", script).finish().ok();
        assert_eq!(finished.sorted_lines().len(), 3);
        for line in finished.sorted_lines() {
            let fired = &serde_json::from_str::<Value>(line).unwrap()["fired"];
            let ports: Vec<_> =
                fired["values"].as_array().unwrap().iter().map(|it| &it["value"]).collect();
            assert_eq!(
                (&fired["count"], ports),
                (&json!(1), vec![&json!(5000), &json!(5001), &json!(5002)])
            );
        }
        if site.is_cluster() {
            assert_eq!(listed(site, ""), "");
            assert_eq!(site.json("trigger list")["triggers"], json!([]));
        }
    });
}

#[test]
fn a_rank_reaches_its_own_segment_and_shared_ones_and_no_other() {
    let site = Site::cluster(1, 2);
    shell(&site, "forte trigger create started --gate launched --job 1");
    site.forte("trigger wait started --timeout 10ms").finish().exits(124);
    site.detach(
        "-n 1",
        "forte kv put $FORTE_SEGMENT/secret 1; forte kv lease grant 1h >lease
        forte trigger create mine --gate never; forte kv increment shared/ready; sleep 600",
    );
    shell(
        &site,
        "forte trigger wait started; forte trigger create ready --key shared/ready --equals 1
        forte trigger wait ready",
    );

    let script = r#"set -e
        for command in 'kv get job.1.0/secret' 'kv put job.1.0/x 1' 'kv list job.1.0/' \
            'kv delete --prefix job.1.0/' 'kv watch job.1.0/' "kv lease revoke $(cat lease)" \
            'trigger status job.1.0/mine' 'trigger create t --gate launched --job 1' \
            'trigger create t --key shared/ready --equals 1 --attach job.1.0/'
        do forte $command --json | grep -o '"forbidden"'
        done | wc -l
        forte trigger create mine --gate other; forte kv put $FORTE_SEGMENT/own 1
        forte kv segments; forte kv list | cut -d' ' -f1; forte trigger list | cut -d' ' -f1"#;
    let printed = site.run("-n 1", script).finish().ok().stdout.replace('\n', " ");
    assert_eq!(
        printed,
        "9 job.2.0 shared KEY job.2.0/own shared/ready TRIGGER job.2.0/mine ready started "
    );
    assert_eq!(listed(&site, ""), "job.1.0/secret shared/ready");
}

#[test]
fn a_new_attempt_sees_no_key_of_the_old_and_the_old_takes_no_more_writes() {
    let site = Site::cluster(1, 1);
    let script = r#"forte kv increment $FORTE_SEGMENT/count; [ $FORTE_ATTEMPT = 1 ]"#;
    assert_eq!(site.run("-n 1 --max-restarts 1", script).finish().ok().stdout, "1\n1\n");
    site.forte("kv put job.1.0/count 2").finish().exits(2).says("not running");
}

#[tokio::test]
async fn writes_that_share_a_request_each_get_their_own_outcome_even_if_the_first_is_dropped() {
    let site = servers_only();
    let (client, lock) = (client(&site), key("app/lock"));
    let if_absent = PutOptions { if_revision: Some(Seq(0)), ..PutOptions::default() };
    let take = async |number: i64| client.put_with(&lock, &number.into(), &if_absent).await;
    let (other, value) = (key("app/other"), 1.into());

    let mut dropped = Box::pin(client.put(&other, &value));
    let mut rivals = Box::pin(join_all((0..200).map(&take)));
    assert!(poll!(&mut dropped).is_pending() && poll!(&mut rivals).is_pending());
    drop(dropped);

    let holder = |outcomes: &[Result<_, _>]| outcomes.iter().position(Result::is_ok).unwrap();
    let mut outcomes = rivals.await;
    let winner = holder(&outcomes);
    assert_eq!(client.get(&lock).await.unwrap().value, (winner as i64).into());
    outcomes.remove(winner).unwrap();
    assert!(outcomes.into_iter().all(|outcome| refusal(outcome) == "409 condition-failed"));
}

#[tokio::test]
async fn http_gives_the_stated_shapes_pages_and_refusals() {
    let site = servers_only();
    let client = client(&site);
    let call =
        async |call: Call, body: &str| client.call::<Value>(call.bytes(body.to_owned())).await;

    let revision = call(Call::put("/v1/kv/app/a/b"), "[1,\n2]").await.unwrap()["revision"].take();
    let entry = json!({"key": "app/a/b", "value": [1, 2], "revision": revision});
    assert_eq!(call(Call::get("/v1/kv/app/a/b"), "").await.unwrap(), entry);
    let page = json!({"entries": [entry], "revision": revision, "next": null});
    assert_eq!(call(Call::get("/v1/kv?prefix=app/"), "").await.unwrap(), page);
    let trigger = r#"{"name":"ready","when":{"key":"app/count","at_least":3}}"#;
    assert_eq!(call(Call::post("/v1/triggers"), trigger).await.unwrap()["fired"], Value::Null);

    // Both carry one idempotency key.
    let (add, delete) = (Call::post("/v1/kv/app/count"), Call::delete("/v1/kv/app/a/b"));
    for _ in 0..2 {
        assert_eq!(call(add.clone(), r#"{"increment":2}"#).await.unwrap()["value"], 2);
        assert_eq!(call(delete.clone(), "").await.unwrap()["value"], json!([1, 2]));
    }

    let large = format!("\"{}\"", "x".repeat(limits::VALUE_BYTES - 2));
    let half_bad = r#"{"operations":[{"delete":{"key":"app/count"}},{"put":{"key":"a/b","value":1,"lease":999}}]}"#;
    for (request, body, expected) in [
        (Call::put("/v1/kv/app/count?if_revision=1"), "1", "409 condition-failed"),
        (Call::put("/v1/kv/app/x"), "{", "400 malformed-json"),
        (Call::put("/v1/kv/app/x"), &format!("[{large}]"), "413 too-large"),
        (Call::get("/v1/kv?token=red"), "", "400 invalid-query"),
        (Call::delete("/v1/kv/app/x"), "", "404 unknown-key"),
        (Call::post("/v1/txn"), half_bad, "404 unknown-lease"),
        (Call::post("/v1/triggers"), &trigger.replace('3', "4"), "409 trigger-exists"),
        (Call::post("/v1/triggers"), &trigger.replace("at_least", "above"), "400 invalid-body"),
        (add, r#"{"increment":3}"#, "409 idempotency-key-reused"),
    ] {
        assert_eq!(refusal(call(request, body).await), expected);
    }
    assert_eq!(client.get(&key("app/count")).await.unwrap().value, Json::from(2));

    let query = KeyQuery { prefix: "p/".into(), ..KeyQuery::default() };
    for n in 0..5 {
        client.put(&key(&format!("p/{n}")), &n.into()).await.unwrap();
    }
    let mut paging = NamePaging { after: None, limit: Some(2) };
    for (count, next) in [(2, Some("p/1")), (2, Some("p/3")), (1, None)] {
        let page = client.keys(&query, &paging).await.unwrap();
        paging.after = page.next.map(|key| key.to_string());
        assert_eq!((page.entries.len(), paging.after.as_deref()), (count, next));
    }
}
