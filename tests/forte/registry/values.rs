//! A user's JSON comes back as it was given, is compared exactly, and stops no reader.

use super::*;

/// Values that a tree of 64-bit numbers would change, or could not hold.
const AWKWARD: [&str; 9] = [
    "null",
    "-1e-5",
    "12e4567",
    "1.10",
    "12345678901234567890123",
    "-0",
    r#"{"b":1E2, "a":"\u00e9","b":[]}"#,
    r#"["\ud800"]"#,
    r#"{"z":1,"$serde_json::private::RawValue":"x"}"#,
];

#[test]
fn a_key_is_shown_as_stored_by_every_reader() {
    let site = servers_only();
    let deep = "[".repeat(5000) + &"]".repeat(5000);
    for (seq, value) in (0..).step_by(5).zip(AWKWARD.into_iter().chain([&*deep])) {
        let printed = |command: &str| site.forte(command).finish().ok().stdout;
        site.forte("kv put a/k").arg(value).finish().ok();
        printed("trigger create t --key n/n --at-least 0 --attach a/");
        printed("kv put n/n 1");

        let after = format!("--after {seq} --count 4");
        assert_eq!(printed("kv get a/k"), format!("{value}\n"));
        for command in [
            "kv get a/k --json".to_owned(),
            "kv list a/".to_owned(),
            "kv list a/ --json".to_owned(),
            "trigger wait t".to_owned(),
            "trigger list --json".to_owned(),
            format!("events {after} --json"),
            format!("events {after} --exec cat"),
        ] {
            assert!(printed(&command).contains(value), "{command}: {value:.50}");
        }
        assert!(printed(&format!("events {after}")).contains(&format!("value={value:.100}")));
        site.forte("kv watch a/ --current").start().wait_for_stdout(value, 1);
        printed("trigger delete t");
    }
}

#[test]
fn what_a_rank_brings_to_a_gate_comes_back_as_given() {
    let script = r#"for value; do forte gate wait g --data "$value"; done
        forte gate wait g --json --data 1e999 | grep -o '"data".*'"#;
    everywhere(|site| {
        let ran = site.run("-n 1", script).arg("sh").args(AWKWARD).finish().ok();
        let brought = AWKWARD.map(|value| format!("{{\"0\":{value}}}\n")).concat();
        assert_eq!(ran.stdout, brought + "\"data\":{\"0\":1e999}}\n");
        if !site.is_cluster() {
            return;
        }

        // The job is now read back from its events, by a server that has replayed the log.
        let leader = site.kill_leader();
        site.revive();
        let http = site.http_to(leader["endpoint"].as_str().unwrap());
        let events = site.forte("events --job 1").finish().ok().stdout;
        for value in AWKWARD {
            assert!(events.contains(&format!("data={value} ")), "{value} in {events}");
        }
        let end = site.json("kv list")["revision"].take();
        let gates = http.get(&format!("/v1/jobs/1/gates?at={end}")).ok();
        assert!(
            gates["gates"].as_array().unwrap().iter().any(|gate| gate["round"] == AWKWARD.len())
        );
        http.get("/v1/jobs/1/timeline").ok();
    });
}

#[test]
fn filters_conditions_and_triggers_compare_exactly() {
    let site = servers_only();
    let printed = shell(
        &site,
        r#"forte kv put a/0 123456789012345678901234567890
        forte kv put a/1 123456789012345678901234567891
        forte kv put a/state '{"state":"ready","x":1e999}'
        forte kv delete --prefix a/ --where =123456789012345678901234567890
        forte trigger create large --key a/1 --at-least 3
        forte kv put b/float 2.9999999999999999999
        forte trigger create float --key b/float --at-least 3"#,
    );
    assert_eq!(printed, "1 deleted\n");
    let listed = |filter| shell(&site, &format!("forte kv list a/ {filter} | grep -o '^a/[^ ]*'"));
    assert_eq!(listed(""), "a/1\na/state\n");
    assert_eq!(listed("--where /state=ready"), "a/state\n");
    assert_eq!(listed("--where '/x>9e998'"), "a/state\n");

    let guarded = |test| json!({"conditions": [{"key": "a/1", "where": test}], "operations": []});
    let http = site.http();
    http.post("/v1/txn", guarded(">123456789012345678901234567890")).ok();
    http.post("/v1/txn", guarded("=1.2345678901234567e29")).refuses(409, "condition-failed");

    let is_armed = |name: &str| site.json(&format!("trigger status {name}"))["armed"] == true;
    assert!(!is_armed("large") && is_armed("float"));
    shell(&site, "forte kv put b/float 3.0");
    assert!(!is_armed("float"));
}

#[test]
fn a_watch_is_told_when_a_key_no_longer_matches_and_of_no_key_that_never_did() {
    let site = servers_only();
    shell(
        &site,
        "forte kv put a/k ready --token up
        forte kv put a/other broken; forte kv put a/other worse
        forte kv put a/k broken; forte kv put a/k worse
        forte kv put a/k ready --token up",
    );
    for filter in ["--where =ready", "--token up"] {
        // It starts after the put that matched, as a watch that resumes does.
        let watch = site.forte(&format!("kv watch a/ --after 1 {filter}")).start();
        let told = watch.wait_for_stdout("\n", 2);
        assert_eq!(told, "4 unmatched a/k \"broken\"\n6 put a/k \"ready\"\n");
    }
    let told = site.http().subscribe("/v1/watch?after=0&where=%3Dready").until("key.unmatched");
    assert_eq!(column(&told, "value"), json!(["ready", "broken"]));
}

#[test]
fn what_would_select_too_much_or_wait_for_ever_is_refused() {
    let site = Site::cluster(1, 1);
    let http = site.http();
    shell(&site, "forte kv put a/k 1; forte run -n 1 true");

    site.forte("kv delete --prefix a/ --token ''").finish().exits(2).says("cannot be empty");
    let delete = json!({"delete_matching": {"prefix": "a/", "tokens": [], "match": "any"}});
    http.post("/v1/txn", json!({"operations": [delete]})).refuses(400, "malformed");
    assert_eq!(listed(&site, "a/"), "a/k");

    http.get("/v1/events?after=1000").refuses(409, "unknown-event");
    http.with("Last-Event-ID", "1000").get("/v1/watch").refuses(409, "unknown-event");
    let late = json!({"name": "late", "when": {"gate": "launched", "job": 1}});
    http.post("/v1/triggers", late).refuses(409, "job-ended");
}

#[test]
fn waiting_for_a_trigger_that_left_values_out_is_no_success() {
    let site = servers_only();
    for n in 0..5 {
        site.forte(&format!("kv put a/{n} -")).feed("x".repeat(1_000_000)).ok();
    }
    shell(&site, "forte kv put n/n 1; forte trigger create t --key n/n --equals 1 --attach a/");
    let waited = site.forte("trigger wait t --json").finish().exits(125).says("more keys matched");
    assert_eq!(waited.json()["fired"]["truncated"], true);
}

#[test]
fn a_listing_of_several_pages_shows_no_half_of_a_transaction() {
    let site = servers_only();
    for n in 0..10 {
        site.forte(&format!("kv put a/m{n} -")).feed("x".repeat(1_000_000)).ok();
    }
    let both = ["a/a", "a/z"].map(|key| json!({"increment": {"key": key, "by": 1}}));
    let http = site.http();
    let advance = || http.post("/v1/txn", json!({"operations": both})).ok();
    advance();

    let listed = std::thread::scope(|scope| {
        let listing = scope.spawn(|| site.json("kv list a/"));
        while !listing.is_finished() {
            advance();
        }
        listing.join().unwrap()
    });

    assert_eq!(listed["entries"][11]["key"], "a/z");
    assert_eq!(listed["entries"][0]["value"], listed["entries"][11]["value"]);
}

#[test]
fn a_mistyped_number_in_a_filter_is_refused_wherever_it_is_given() {
    let site = servers_only();
    shell(&site, "forte kv put q/n 5; forte kv put q/text 5,0");
    for command in ["kv delete --prefix q/", "kv list q/", "kv watch q/", "kv watch q/ --current"] {
        for test in ["!=5,0", ">=3 && <10", "<010"] {
            site.forte(command).args(["--where", test]).finish().exits(2).says("double quotes");
        }
    }
    let http = site.http();
    http.get("/v1/kv?where=!=1e+5").refuses(400, "malformed");
    let guarded = json!({"conditions": [{"key": "q/n", "where": "!=5,0"}], "operations": []});
    http.post("/v1/txn", guarded).refuses(400, "malformed");
    let reserved = r#"{"$serde_json::private::RawValue":"1"}"#;
    site.forte("kv put q/k").arg(reserved).finish().exits(2).says("reserved name");
    site.forte("kv delete --prefix q/ --where").arg(format!("!={reserved}")).finish().exits(2);
    assert_eq!(listed(&site, "q/"), "q/n q/text");
    assert_eq!(listed(&site, r#"q/ --where '="5,0"'"#), "q/text");
}

#[test]
fn text_is_told_from_broken_json_and_from_a_mistyped_option() {
    let site = Site::standalone();
    let script = r#"forte gate wait g --data '[::1]:8080'
        forte gate wait g --string --data '[1]'
        forte kv put a/k '[INFO] started'; forte kv get a/k
        forte kv put a/k -- --text; forte kv get a/k
        for bad in '[1,2' '[a,b]' '[{"a":1}}' --strnig; do forte kv put a/k "$bad" || echo $?; done"#;
    let printed = site.run("-n 1", script).finish().ok().stdout;
    let gates = "{\"0\":\"[::1]:8080\"}\n{\"0\":\"[1]\"}\n";
    assert_eq!(printed, format!("{gates}[INFO] started\n--text\n2\n2\n2\n2\n"));
}
