//! A cluster job's output stays on its nodes, within bounds, for any server to read.

use std::io::{BufRead, BufReader};

use forte_api::{Client, client::Call};
use forte_registry::net::Dialer;
use serde_json::Value;

use super::{assert_counted, counting, wait_until_held_back};
use crate::support::*;

fn get(site: &Site, path: &str) -> Value {
    let endpoints = site.endpoints().into_iter().map(|url| url.parse().unwrap());
    let client = Client::new(endpoints, Dialer::new(site.token().into()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(client.call(Call::get(path))).unwrap()
}

#[test]
fn logs_replay_filter_and_follow() {
    let site = Site::cluster(2, 2);
    let job = site.detach("-n 4", &format!("echo a$FORTE_RANK; {AWAIT_GO}; echo b$FORTE_RANK"));
    let following = site.forte(&format!("logs {job} --follow --rank 1,3")).start();
    let logs = || site.forte(&format!("logs {job}")).finish().ok();
    wait_until("every first line", || logs().sorted_lines() == ["a0", "a1", "a2", "a3"]);
    site.write("go", "");
    assert_eq!(following.finish().ok().sorted_lines(), ["a1", "a3", "b1", "b3"]);
    assert_eq!(logs().stdout.lines().count(), 8);
}

#[test]
fn http_pages_go_on_from_their_cursor() {
    let site = Site::cluster(2, 1);
    let job = site.detach("-n 2", &counting(10_000));
    let (mut text, mut cursor, mut pages) = (String::new(), String::new(), 0);
    loop {
        let page = get(&site, &format!("/v1/jobs/{job}/output?wait=true{cursor}"));
        text.extend(
            page["entries"].as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap()),
        );
        (cursor, pages) = (format!("&cursor={}", page["cursor"].as_str().unwrap()), pages + 1);
        if page["ended"] == true {
            break;
        }
    }
    assert!(pages > 2);
    assert_counted(text.lines(), 2, 10_000);

    let tail = get(&site, &format!("/v1/jobs/{job}/output?rank=1&tail=1000"));
    let tail: String =
        tail["entries"].as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap()).collect();
    assert!(tail.len() < 200_000 && tail.starts_with("1 ") && tail.ends_with("10000\n"));
}

#[test]
fn an_overflowing_spool_keeps_the_end_and_marks_the_rest() {
    let site = Site::cluster(1, 1);
    let job = site.detach("-n 1", "yes $(printf %0999d 0) | head -n 80000; echo last");
    site.wait_for_state(job, "succeeded");
    let logs = site.forte(&format!("logs {job}")).finish().ok().says("bytes were dropped");
    assert!((60 << 20..=64 << 20).contains(&logs.stdout.len()));
    assert!(logs.stdout.ends_with("0\nlast\n") && logs.stdout.find('\n') == Some(999));
}

#[test]
fn an_attached_reader_that_is_far_behind_loses_nothing_with_its_server() {
    let site = Site::cluster(1, 1);
    let (reader, writer) = std::io::pipe().unwrap();
    let script = format!("echo $$ > pid; exec {}", counting(450_000));
    let running = site.run("-n 1", &script).stdout(writer).start();
    wait_until_held_back(wait_for("the rank", || site.read("pid").trim().parse().ok()));
    // Whichever server is passing the output on dies with some of it in its buffers.
    for server in site.json("cluster status")["servers"].as_array().unwrap() {
        Site::kill(server);
        site.revive();
    }
    assert_counted(BufReader::new(reader).lines().map(Result::unwrap).take(450_000), 1, 450_000);
    assert_eq!(running.finish().ok().stderr, "");
}

#[test]
fn a_full_disk_costs_an_attached_reader_nothing() {
    let site = Site::cluster(1, 1);
    std::os::unix::fs::symlink("/dev/full", site.path("cluster/node1/state/output/1.0")).unwrap();
    let ran = site.run("-n 1", &counting(50_000)).finish().ok();
    assert_counted(ran.stdout.lines(), 1, 50_000);
}

#[test]
fn output_of_every_attempt_comes_in_order() {
    everywhere(|site| {
        let script = "echo $FORTE_ATTEMPT; [ $FORTE_ATTEMPT = 2 ]";
        let ran = site.spread(1, "--max-restarts 2 --restart-backoff 0", script).finish().ok();
        assert_eq!(ran.stdout, "0\n1\n2\n");
    });
}

mod slow {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_reader_holds_ranks_back_however_slow_but_not_once_it_is_dead() {
        let site = Site::cluster(1, 2);
        let script = "echo $$ > pid$FORTE_JOB; exec dd if=/dev/zero bs=64k count=2400 status=none";
        let stalled = |job: u32| {
            let (reader, writer) = std::io::pipe().unwrap();
            let running = site.run("-n 1", script).stdout(writer).start();
            let pid = || site.read(&format!("pid{job}")).trim().parse().ok();
            wait_until_held_back(wait_for("the rank", pid));
            (running, reader)
        };
        let ((slow, output), (dead, _unread)) = (stalled(1), stalled(2));
        std::thread::sleep(std::time::Duration::from_secs(3));
        dead.signal(Signal::KILL);
        site.wait_for_state(2, "succeeded");

        assert_eq!(site.json("status 1")["state"], "running");
        let read = std::io::copy(&mut output.take(2400 << 16), &mut std::io::sink());
        assert_eq!(read.unwrap(), 2400 << 16);
        assert_eq!(slow.finish().ok().stderr, "");
    }
}
