//! The dashboard, in a real browser.

mod browser;

use serde_json::json;

use self::browser::Browser;
use crate::{
    http::{UNTIL_GO, ended, job, submit, until},
    support::*,
};

const ENTER_KEY: &str = "\u{e007}";
const HOME_KEY: &str = "\u{e011}";

/// Opens a fresh link, and gives the server that it leads to.
fn sign_in(site: &Site) -> (Browser, String) {
    let (browser, link) = (Browser::start(site), site.forte("dashboard").finish().ok().stdout);
    browser.visit(link.trim());
    browser.sees("#link", "live");
    (browser, link.split_once("/#").unwrap().0.into())
}

#[test]
#[ignore = "needs Chromium, ChromeDriver and curl"]
fn it_shows_why_a_job_is_stuck_outlasts_its_server_and_replays_the_past() {
    let site = Site::cluster(4, 8);
    let (browser, server) = sign_in(&site);
    assert_eq!(browser.evaluate("location.href"), format!("{server}/"));
    browser.sees("[aria-label=Servers]", "leader");
    browser.sees("[aria-label=Nodes]", "node4");

    let script = format!(
        "[ $FORTE_RANK = 0 ] && echo 'reading the mesh'; forte gate wait mesh
        case $FORTE_RANK in 17|20) echo 'waiting for /scratch' >&2; {UNTIL_GO};; esac
        forte gate wait solve"
    );
    site.detach("-n 32 --job-name ocean-model", &script);
    browser.sees("[aria-label=Jobs] tbody", "running");
    browser.click("a[href='#/jobs/1']");
    browser.sees(".explanation", "gate solve: 30 of 32; missing ranks 17 and 20 on node3, for ");
    browser.sees("[aria-label=Ranks]", "2 missing");
    browser.sees(".output", "waiting for /scratch");
    assert_eq!(browser.errors(), json!([]));

    let own = wait_for("the dashboard's server to answer", || {
        let servers = site.json("cluster status")["servers"].take();
        servers.as_array()?.iter().find(|it| it["endpoint"] == server && it["up"] == true).cloned()
    });
    site.forte(&format!("cluster transfer {}", own["id"])).finish().ok();
    Site::kill(&own);
    browser.sees("[aria-label=Timeline]", "failover to server");
    browser.photograph("job");
    site.write("go", "");
    browser.sees(".explanation", "succeeded after");
    browser.sees("[aria-label=Ranks]", "32 succeeded");

    browser.sees(".scrubber", "job.ended");
    browser.press("[aria-label=Replay]", HOME_KEY);
    browser.sees(".explanation", "queued for 0 ms");
    browser.click(".scrubber button");
    browser.sees(".explanation", "succeeded after");
    browser.click("[aria-label=Timeline] button");
    wait_until("the trace", || site.read("job-1.trace.json").contains("traceEvents"));
    browser.press("input[aria-label=Ranks]", &format!("0{ENTER_KEY}"));
    let output = "document.querySelector('.output').innerText";
    wait_until("rank 0 alone", || browser.evaluate(output) == "reading the mesh");
    browser.click(".brand");
    browser.sees("[aria-label=Servers]", "down");
}

#[test]
#[ignore = "needs Chromium, ChromeDriver and curl"]
fn names_and_output_stay_text() {
    const MARKUP: &str = "<img id=planted src=x><b>bold</b>";
    let site = Site::cluster(2, 2);
    let http = site.http();
    let script =
        format!("echo '{MARKUP}'; forte gate wait '{MARKUP}'; echo '{MARKUP}' >&2; exit 1");
    let mut spec = job(&site, 1, &script);
    spec["name"] = MARKUP.into();
    ended(&http, &submit(&http, &spec));

    let (browser, _) = sign_in(&site);
    browser.sees("[aria-label=Jobs]", MARKUP);
    browser.click("a[href='#/jobs/1']");
    for place in ["h1", ".explanation", "[aria-label=Gates]", ".timeline", ".output"] {
        browser.sees(place, MARKUP);
    }
    assert_eq!(browser.evaluate("document.querySelectorAll('#planted, b').length"), 0);
    assert_eq!(browser.errors(), json!([]));
    browser.photograph("failed");
}

#[test]
#[ignore = "needs Chromium, ChromeDriver and curl"]
fn it_draws_100_000_ranks_and_turns_a_stranger_away() {
    let site = Site::cluster(4, 25_000);
    let http = site.http();
    let mut spec = job(&site, 100_000, "true");
    spec["stop_after"] = "map".into();
    until(&http, &submit(&http, &spec), |job| job["step"] == "map");

    let (browser, server) = sign_in(&site);
    browser.sees("[aria-label=Jobs]", "100,000");
    browser.photograph("overview");
    browser.click("a[href='#/jobs/1']");
    browser.sees("[aria-label=Ranks]", "100,000 mapped");
    let painted = "(({width, height}, pen) => pen.getImageData(0, 0, width, height).data \
        .filter((alpha, at) => at % 4 == 3 && alpha == 255).length) \
        (document.querySelector('canvas'), document.querySelector('canvas').getContext('2d'))";
    assert!(browser.evaluate(painted).as_u64().unwrap() >= 100_000);
    browser.photograph("large");

    browser.evaluate("sessionStorage.clear()");
    browser.visit(&format!("{server}/#ticket=0"));
    browser.sees("main", "this link has been used, or is too old");
}
