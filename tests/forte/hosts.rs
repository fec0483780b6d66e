//! Jobs and clusters across hosts. Here `ssh` is a script that runs its command on this machine, so
//! no host name is ever looked up; `ssh` and `slurm` use the real things.

mod clusters;
mod preload;
mod settings;
mod slurm;
mod ssh;

use std::{fs, ops::Deref, process::Command};

use crate::support::*;

/// Logs `CALLER HOST`, runs the test's hook, and gives each host a home of its own.
const MOCK_SSH: &str = r#"
for word; do host=$remote remote=$word; done
cd "$(dirname "$0")"
echo "${MOCK_HOST:-launcher} $host" >>ssh.log
echo "$*" >>ssh.arguments
. ./hook
mkdir -p "homes/$host"
unset XDG_CACHE_HOME SSH_CONNECTION
MOCK_HOST=$host HOME=$PWD/homes/$host exec sh -c "$remote"
"#;

/// A site with the mock, and the hosts `h1`, `h2` and so on in the file `hosts`.
struct Mock(Site);

impl Deref for Mock {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.0
    }
}

impl Mock {
    fn new(count: usize, hook: &str) -> Self {
        let site = Site::standalone();
        site.write("ssh", MOCK_SSH);
        site.write("hook", hook);
        site.write("hosts", (1..=count).map(|n| format!("h{n} slots=1\n")).collect::<String>());
        Self(site)
    }

    fn ssh_option(&self) -> String {
        format!("--ssh-command 'sh {}'", self.path("ssh").display())
    }

    fn options(&self) -> String {
        format!("--hostfile hosts {}", self.ssh_option())
    }

    fn across(&self, options: &str, script: &str) -> Command {
        self.run(&format!("{} {options}", self.options()), script)
    }

    fn calls(&self) -> Vec<String> {
        let mut calls: Vec<_> = self.read("ssh.log").lines().map(String::from).collect();
        calls.sort();
        calls
    }

    fn is_left_clean(&self) {
        wait_until("every process to end", || self.processes().is_empty());
        assert_eq!(fs::read_dir(self.path("tmp")).unwrap().count(), 0);
    }
}

#[test]
fn ranks_run_on_their_hosts_and_reach_the_runtime_over_tls() {
    let site = Mock::new(3, "echo 'Welcome!'; printf 'no newline'");
    site.write("hosts", "localhost slots=1\nme@h1.lab slots=1 port=2222\nh2:2\n");
    let script = r#"forte gate wait all; read -r line; echo $FORTE_NODE ${MOCK_HOST-} ${FORTE_ENDPOINTS%%:*} $line"#;
    let ran = site.across("--stdin all", script).feed("in\n").ok();
    assert_eq!(
        ran.sorted_lines(),
        ["h1.lab me@h1.lab https in", "h2 h2 https in", "h2 h2 https in", "localhost http in"]
    );
    assert_eq!(ran.stderr, "");
    assert_eq!(site.calls(), ["launcher h2", "launcher me@h1.lab"]);
    let arguments = site.read("ssh.arguments");
    assert!(
        arguments
            .contains("-T -x -oBatchMode=yes -oRemoteCommand=none -oPort=2222 me@h1.lab exec "),
        "{arguments}"
    );
    site.is_left_clean();
}

#[test]
fn a_failure_names_the_host_and_quotes_ssh() {
    let site =
        Mock::new(8, "[ $host != h5 ] || { echo 'Permission denied (publickey).' >&2; exit 255; }");
    let ran = site.across("", "touch ran").finish().exits(125);
    ran.says("host h5: sh ended (exit status: 255)").says("| Permission denied (publickey).");
    assert!(!site.path("ran").exists());
    site.is_left_clean();
}

#[test]
fn many_hosts_are_started_as_a_tree() {
    let site = Mock::new(8, "");
    assert_eq!(
        site.across("--fan-out 2", "echo $FORTE_NODE").finish().ok().sorted_lines().len(),
        8
    );
    let tree = ["h1 h2", "h1 h4", "h2 h3", "h5 h6", "h5 h8", "h6 h7", "launcher h1", "launcher h5"];
    assert_eq!(site.calls(), tree);
    site.is_left_clean();
}

#[test]
fn hosts_that_cannot_reach_each_other_are_started_directly() {
    let site = Mock::new(
        8,
        r#"[ -z "$MOCK_HOST" ] || { echo 'Host key verification failed.' >&2; exit 255; }"#,
    );
    let ran = site.across("--fan-out 2 --debug-daemons", "echo $FORTE_NODE").finish().ok();
    assert_eq!(ran.sorted_lines().len(), 8);
    ran.says("[h2] h1 could not start it").says("Host key verification failed.");
    assert_eq!(site.calls().iter().filter(|call| call.starts_with("launcher")).count(), 8);
}

#[test]
fn a_late_host_is_named_and_waited_for() {
    let site = Mock::new(3, "[ $host != h2 ] || until [ -e go ]; do sleep 0.05; done");
    let running = site.across("--show-progress --timing", "echo $FORTE_NODE").start();
    running.wait_for_stderr("waiting for h2\n");
    site.write("go", "");
    let ran = running.finish().ok().says("2 of 3 hosts started");
    assert_eq!(ran.sorted_lines(), ["h1", "h2", "h3"]);
    ran.says("ms  reaching 3 other host(s)").says("ms  starting the ranks");
}

#[test]
#[ignore = "needs script"]
fn a_terminal_shows_the_missing_hosts_on_one_line() {
    let site = Mock::new(3, "[ $host = h1 ] || until [ -e go ]; do sleep 0.05; done");
    let run = format!("forte run {} --stdin none echo ran", site.options());
    let running = site.command("script").args(["-qec", &run, "/dev/null"]).start();
    assert!(!running.wait_for_stdout("waiting for h[2-3]", 2).contains('\n'));
    site.write("go", "");
    assert!(running.finish().ok().stdout.contains("\r\x1b[Kran"));
}

#[test]
fn a_host_that_never_answers_is_given_up_on_or_interrupted() {
    let site = Mock::new(1, "echo 'Password:' >&2; sleep 600");
    site.across("--startup-timeout 1", "true").finish().exits(125).says("host h1: no answer in 1s");
    let running = site.across("--debug-daemons", "true").start();
    running.wait_for_stderr("[h1] Password:");
    running.signal(Signal::INT);
    running.finish().exits(130);
    site.is_left_clean();
}

#[test]
fn a_killed_launcher_leaves_nothing_on_any_host() {
    let site = Mock::new(3, "");
    let running = site.across("--fan-out 2", "setsid sleep 600 & echo up; sleep 600").start();
    running.wait_for_stdout("up", 3);
    running.signal(Signal::KILL);
    site.is_left_clean();
}

#[test]
fn a_job_never_waits_for_a_lost_host() {
    let site = Mock::new(2, "echo $$ >$host.pid");
    let running = site.across("-n 2 --max-restarts 3 --lease 2", "echo up; sleep 600").start();
    running.wait_for_stdout("up", 2);
    site.command("sh").args(["-c", "kill -KILL -$(cat h2.pid)"]).finish().ok();
    running
        .finish()
        .exits(125)
        .says("host h2: sh ended (signal: 9")
        .says("no healthy node has room for the ranks that ran on h2");
    site.is_left_clean();
}

#[test]
fn the_binary_is_copied_once_to_a_host_that_lacks_it() {
    let site = Mock::new(1, r#"rm -f "$LINK"; PATH=/usr/bin:/bin"#);
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let link = dir.path().join("forte");
    let run = || {
        fs::hard_link(FORTE, &link).unwrap();
        let arguments =
            shlex::split(&format!("run {} --debug-daemons true", site.options())).unwrap();
        site.command(&link).args(arguments).env("LINK", &link).finish().ok()
    };
    run().says("[h1] lacks this version");
    assert!(!run().stderr.contains("lacks"));
    let check = r#"cd homes/h1/.cache/forte && for copy in */*; do echo "${copy%/forte}  $copy"; done | sha256sum -c"#;
    site.command("sh").args(["-c", check]).finish().ok();
}

#[test]
fn another_version_and_an_unrelated_program_are_passed_over() {
    // To the real binary, it looks as if the launcher wanted another version.
    let hook = format!(
        r#"mkdir bin; ln -s /bin/true bin/forte; PATH=$PWD/bin:/usr/bin:/bin
        rm "$LINK"; echo 'exec {FORTE} $1 0.0.0' >"$LINK"; chmod +x "$LINK""#
    );
    let site = Mock::new(1, &hook);
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let link = dir.path().join("forte");
    fs::hard_link(FORTE, &link).unwrap();
    let arguments = shlex::split(&format!("run {} --debug-daemons true", site.options())).unwrap();
    site.command(&link).args(arguments).env("LINK", &link).finish().ok().says("lacks this version");
}

#[test]
fn bad_hosts_and_starters_are_refused_before_anything_runs() {
    let site = Mock::new(1, "");
    for host in ["-oProxyCommand=x", "h1;id", "$(id)@h1", "-lroot@h1"] {
        site.write("hosts", host);
        site.across("", "true").finish().exits(2);
    }
    site.write("hosts", "h1");
    site.across("--starter telnet", "true").finish().exits(2).says("choose local, ssh or slurm");
    site.across("--starter local", "true").finish().exits(2).says("h1 is not this host");
    site.run("--host h1 --ssh-command ./absent", "true").finish().exits(2).says("is not installed");
    site.across("--interface no-such0", "true").finish().exits(125).says("matches no-such0");
    assert_eq!(site.calls(), [""; 0]);
}

#[test]
fn doctor_tries_every_host_and_quotes_ssh_for_the_one_that_fails() {
    let site = Mock::new(2, "[ $host != h1 ] || { echo 'Permission denied' >&2; exit 255; }");
    let report = site.forte(&format!("doctor {}", site.options())).finish().exits(1).stdout;
    let row = |host| report.lines().find(|row| row.starts_with(host)).unwrap();
    assert!(row("host h1").contains("failed") && row("host h1").contains("Permission denied"));
    assert!(row("host h2").contains("runs Forte"), "{report}");
    site.is_left_clean();
}
