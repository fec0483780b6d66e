//! Standard input reaches the chosen ranks exactly, at their pace.

use std::{
    fs::File,
    io::Write,
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use crate::support::*;

#[test]
fn input_goes_to_one_rank_or_all_or_none() {
    everywhere(|site| {
        for (option, expected) in [
            ("", ["0 hi", "1", "2"]),
            ("--stdin 1", ["0", "1 hi", "2"]),
            ("--stdin all", ["0 hi", "1 hi", "2 hi"]),
            ("--stdin none", ["0", "1", "2"]),
        ] {
            let ran = site.spread(3, option, "echo $FORTE_RANK $(cat)").feed("hi\n").ok();
            assert_eq!(ran.sorted_lines(), expected, "{option}");
        }
    });
}

#[test]
fn input_of_any_size_arrives_intact_from_a_file_or_a_pipe() {
    everywhere(|site| {
        for length in [0, 105_000, 20_000_000] {
            site.write("bytes", noise(length));
            let mut compare = site.spread(2, "--stdin all", "cmp - bytes");
            compare.stdin(File::open(site.path("bytes")).unwrap()).finish().ok();
            compare.feed(noise(length)).ok();
        }
    });
}

#[test]
fn a_rank_that_does_not_read_yet_holds_the_writer_back() {
    everywhere(|site| {
        let script = format!("echo ready; {AWAIT_GO}; wc -c");
        let mut running = site.spread(1, "", &script).stdin(Stdio::piped()).start();
        let (mut stdin, written) = (running.stdin(), &AtomicUsize::new(0));
        running.wait_for_stdout("ready", 1);
        thread::scope(|scope| {
            scope.spawn(move || {
                for _ in 0..100 {
                    stdin.write_all(&[0; 100_000]).unwrap();
                    written.fetch_add(100_000, Relaxed);
                }
            });
            thread::sleep(Duration::from_millis(500));
            let early = written.load(Relaxed);
            site.write("go", "");
            assert!(early < 2 << 20, "{early} bytes were taken");
        });
        assert_eq!(running.finish().ok().stdout, "ready\n10000000\n");
    });
}

#[test]
fn a_dialogue_works_and_open_input_does_not_delay_the_end() {
    everywhere(|site| {
        let script = "printf 'name? '; read name; echo hello $name";
        let mut running = site.spread(1, "", script).stdin(Stdio::piped()).start();
        let mut stdin = running.stdin();
        running.wait_for_stdout("name? ", 1);
        stdin.write_all(b"world\n").unwrap();
        assert_eq!(running.finish().ok().stdout, "name? hello world\n");
    });
}

#[test]
fn input_that_cannot_be_read_ends_and_fails_a_job_that_would_have_succeeded() {
    everywhere(|site| {
        let ran = site.shell("forte run -n 1 cat < tmp").finish();
        ran.exits(125).says("cannot read standard input");
        site.shell("forte run -n 1 sh -c 'cat; exit 3' < tmp").finish().exits(3);
    });
}

#[test]
fn a_hang_up_ends_the_input_from_a_pipe_even_for_a_job_that_has_yet_to_start() {
    let site = Site::cluster(1, 1);
    let mut first = site.run("-n 1", "cat; echo end").stdin(Stdio::piped()).start();
    let mut open = first.stdin();
    open.write_all(b"line\n").unwrap();
    first.wait_for_stdout("line", 1);
    let queued = site.run("-n 1", "cat").stdin(Stdio::piped()).start();
    queued.wait_for_stderr("is waiting");
    queued.signal(Signal::HUP);
    queued.wait_for_stderr("left job 2");
    first.signal(Signal::HUP);
    first.finish().exits(129);
    queued.finish().exits(129);
    assert_eq!(site.forte("attach 1").finish().ok().stdout, "line\nend\n");
    site.forte("wait 2").finish().ok();
}

#[test]
fn a_hang_up_loses_none_of_the_input_from_a_file() {
    let site = Site::cluster(1, 1);
    site.write("bytes", noise(4_000_000));
    let mut run = site.run("-n 1", &format!("echo ready; {AWAIT_GO}; cmp - bytes"));
    let running = run.stdin(File::open(site.path("bytes")).unwrap()).start();
    running.wait_for_stdout("ready", 1);
    running.signal(Signal::HUP);
    running.wait_for_stderr("left job 1");
    site.write("go", "");
    running.finish().exits(129);
    site.forte("wait 1").finish().ok();
}

#[test]
fn a_hang_up_loses_none_of_the_input_that_a_pipe_still_has_to_give() {
    let site = Site::cluster(1, 1);
    site.write("bytes", noise(4_000_000));
    let mut run = site.run("-n 1", &format!("echo ready; {AWAIT_GO}; cmp - bytes"));
    let (reader, pipe) = std::io::pipe().unwrap();
    let _writing = site.shell("cat bytes").stdout(pipe).start();
    let running = run.stdin(reader).start();
    running.wait_for_stdout("ready", 1);
    running.signal(Signal::HUP);
    running.wait_for_stderr("left job 1");
    site.write("go", "");
    site.forte("wait 1").finish().ok();
}

#[test]
fn a_detached_job_gets_its_input_or_is_refused() {
    let site = Site::cluster(1, 2);
    site.write("bytes", noise(300_000));
    site.write("large", noise(2_000_000));
    for line in [
        "forte run --detach -n 1 cmp - bytes < bytes",
        "cat bytes | forte run --detach -n 2 --stdin all cmp - bytes",
        "(sleep 0.5; cat bytes) | timeout 60 forte run --detach -n 1 cmp - bytes",
        "forte run --detach -n 1 --stdin none cmp - /dev/null < large",
    ] {
        let job = site.shell(line).finish().ok().stdout;
        site.forte(&format!("wait {job}")).finish().ok();
        assert_eq!(site.json(&format!("status {job}"))["spec"]["io"].get("input"), None);
    }
    for line in ["forte run --detach -n 1 cat < large", "yes | forte run --detach -n 1 cat"] {
        site.shell(line).finish().exits(2).says("--stdin none");
    }
}

#[test]
fn detached_jobs_leave_a_shell_its_input() {
    let site = Site::cluster(1, 1);
    let each = "while read line; do forte run --detach -n 1 echo $line; done";
    assert_eq!(site.shell(each).feed("a\nb\n").ok().stdout, "1\n2\n");
    site.write("list", "a\nb\n");
    assert_eq!(site.shell(&format!("{each} < list")).finish().ok().stdout, "3\n4\n");
    // As in CI, where every command inherits a pipe that nobody writes to or closes.
    let idle = site.shell("forte run --detach -n 1 cat; true").stdin(Stdio::piped()).start();
    assert_eq!(idle.finish().ok().stdout, "5\n");
    site.forte("wait 5").finish().ok();
    // As over ssh, which keeps its end open whether or not it has anything to send.
    let over_ssh = site.run("--detach -n 1", "cat").stdin(Stdio::piped()).start();
    over_ssh.finish().ok().says("the job gets none");
}

#[test]
fn a_rank_that_restarts_gets_its_input_again_or_the_run_fails() {
    everywhere(|site| {
        site.write("small", "hello\n");
        site.write("large", noise(2_000_000));
        let script = "wc -c; [ $FORTE_ATTEMPT$FORTE_RESTARTS != 00 ]";
        for options in ["-n 1 --max-restarts 1", "-n 1 --max-local-restarts 1"] {
            let run = |file| {
                site.run(options, script).stdin(File::open(site.path(file)).unwrap()).finish()
            };
            assert_eq!(run("small").ok().stdout, "6\n6\n");
            if options.contains("local") {
                run("large").exits(125).says("restarted without its standard input");
            } else {
                assert_eq!(run("large").ok().stdout, "2000000\n2000000\n");
                let piped = site.run(options, script).feed(noise(2_000_000));
                assert_eq!(piped.ok().stdout, "2000000\n2000000\n");
            }
        }
    });
}

#[test]
fn input_that_comes_after_a_restart_follows_what_came_before() {
    everywhere(|site| {
        let script = "[ $FORTE_ATTEMPT = 1 ] && exec cat; read line; exit 1";
        let mut running = site.run("-n 1 --max-restarts 1", script).stdin(Stdio::piped()).start();
        let mut stdin = running.stdin();
        stdin.write_all(b"early\n").unwrap();
        running.wait_for_stdout("early", 1);
        stdin.write_all(b"late\n").unwrap();
        drop(stdin);
        assert_eq!(running.finish().ok().stdout, "early\nlate\n");
        let unread = "yes | forte run -n 1 --max-restarts 1 sh -c '[ $FORTE_ATTEMPT = 1 ]'";
        site.shell(unread).finish().ok();
    });
}

#[test]
fn a_rank_may_leave_its_input_unread() {
    everywhere(|site| {
        assert_eq!(site.shell("yes | forte run -n 1 head -n 1").finish().ok().stdout, "y\n");
    });
}

#[test]
fn without_forwarding_a_shell_loop_keeps_its_input() {
    everywhere(|site| {
        let mut each =
            site.shell("while read line; do forte run -n 1 --stdin none echo $line; done");
        assert_eq!(each.feed("a\nb\nc\n").ok().stdout, "a\nb\nc\n");
    });
}

#[test]
fn input_survives_the_loss_of_servers_and_of_the_agent() {
    let site = Site::cluster(1, 1);
    let bytes = noise(4_000_000);
    site.write("bytes", &bytes);
    let script = format!("(head -c 1000000; touch part; {AWAIT_GO}; cat) | cmp - bytes");
    let running = site.run("-n 1", &script).stdin(File::open(site.path("bytes")).unwrap()).start();
    wait_until("part of the input to be read", || site.path("part").exists());
    let status = site.json("cluster status");
    for member in status["servers"].as_array().unwrap().iter().chain([&status["nodes"][0]]) {
        Site::kill(member);
        site.revive();
    }
    site.write("go", "");
    running.finish().ok();
}
