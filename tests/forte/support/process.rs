//! Running a program under a time limit.

use std::{
    ffi::OsStr,
    fs,
    io::{Read, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, ChildStdin, Command, Stdio},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;

use super::{PATIENCE, poll};

/// The binary under test.
pub const FORTE: &str = env!("CARGO_BIN_EXE_forte");

/// A command in a process group of its own, with no input, captured output and no `FORTE_*`.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"FORTE_") {
            command.env_remove(name);
        }
    }
    command
}

/// Ways to run a command made by [`command`] or by a site.
pub trait Drive {
    /// Starts it in the background.
    fn start(&mut self) -> Running;

    /// Runs it to its end.
    #[track_caller]
    fn finish(&mut self) -> Finished {
        self.start().finish()
    }

    /// Runs it to its end, with `input` on a pipe as its stdin.
    fn feed(&mut self, input: impl Into<Vec<u8>>) -> Finished;
}

impl Drive for Command {
    fn start(&mut self) -> Running {
        let mut child = self.spawn().unwrap_or_else(|error| panic!("{self:?}: {error}"));
        Running {
            line: format!("{:?} {:?}", self.get_program(), self.get_args().collect::<Vec<_>>()),
            stdout: Capture::of(child.stdout.take()),
            stderr: Capture::of(child.stderr.take()),
            child,
        }
    }

    fn feed(&mut self, input: impl Into<Vec<u8>>) -> Finished {
        let mut running = self.stdin(Stdio::piped()).start();
        let (mut stdin, input) = (running.stdin(), input.into());
        thread::spawn(move || stdin.write_all(&input));
        running.finish()
    }
}

/// What has come through a pipe so far.
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn of(pipe: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = bytes.clone();
        let reader = thread::spawn(move || {
            let Some(mut pipe) = pipe else { return };
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                sink.lock().unwrap().extend_from_slice(&buffer[..count]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}

/// A program in the background. Its process group is killed if it is dropped while running.
pub struct Running {
    line: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    /// Its process id, which is also its group's.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal.
    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    /// Sends a signal to its whole process group, as a terminal does.
    pub fn signal_group(&self, which: Signal) {
        kill_process_group(Pid::from_child(&self.child), which).unwrap();
    }

    /// Its stdin, if that was set to a pipe.
    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("stdin is a pipe")
    }

    /// Its stdout so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Its stderr so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits until `text` has appeared `count` times on stdout, and returns stdout.
    #[track_caller]
    pub fn wait_for_stdout(&self, text: &str, count: usize) -> String {
        self.wait_for_text(&self.stdout, text, count)
    }

    /// Waits until `text` has appeared on stderr, and returns stderr.
    #[track_caller]
    pub fn wait_for_stderr(&self, text: &str) -> String {
        self.wait_for_text(&self.stderr, text, 1)
    }

    #[track_caller]
    fn wait_for_text(&self, capture: &Capture, text: &str, count: usize) -> String {
        let enough = || capture.text().matches(text).count() >= count;
        poll(PATIENCE, || (capture.reader.is_finished() || enough()).then_some(()));
        assert!(enough(), "expected {count} of {text:?} from {}", self.describe());
        capture.text()
    }

    /// Waits until it has exited and its pipes are closed.
    #[track_caller]
    pub fn finish(self) -> Finished {
        self.finish_within(PATIENCE)
    }

    /// The same, with another limit.
    #[track_caller]
    pub fn finish_within(mut self, limit: Duration) -> Finished {
        let ended = poll(limit, || {
            let drained = self.stdout.reader.is_finished() && self.stderr.reader.is_finished();
            drained.then(|| self.child.try_wait().unwrap()).flatten()
        });
        let Some(status) = ended else { panic!("no end after {limit:?} to {}", self.describe()) };
        let (stdout, stderr) = (self.stdout(), self.stderr());
        let bytes = std::mem::take(&mut *self.stdout.bytes.lock().unwrap());
        let status = status.code().or(status.signal().map(|signal| -signal)).unwrap();
        Finished { line: self.line.clone(), status, stdout, stderr, bytes }
    }

    fn describe(&self) -> String {
        describe(&self.line, &self.stdout(), &self.stderr())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

fn describe(line: &str, stdout: &str, stderr: &str) -> String {
    format!("{line}\n--- stdout\n{stdout:.4000}\n--- stderr\n{stderr:.4000}")
}

/// How a program ended.
#[derive(Debug)]
pub struct Finished {
    line: String,
    /// Its exit status, or minus the signal that killed it.
    pub status: i32,
    /// Its stdout as text.
    pub stdout: String,
    /// Its stderr as text.
    pub stderr: String,
    /// Its stdout, byte for byte.
    pub bytes: Vec<u8>,
}

impl Finished {
    /// Requires this exit status.
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}", describe(&self.line, &self.stdout, &self.stderr));
        self
    }

    /// Requires success.
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Requires this text on stderr.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let said = self.stderr.contains(text);
        assert!(said, "no {text:?} from {}", describe(&self.line, &self.stdout, &self.stderr));
        self
    }

    /// Its stdout as one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("{error}: {}", describe(&self.line, &self.stdout, &self.stderr)),
        }
    }

    /// The lines of its stdout, sorted, since ranks write in any order.
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

/// Sends a signal to a process that the test started.
#[track_caller]
pub fn signal(pid: u32, which: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), which).unwrap();
}

/// A process's state as `ps` shows it: `R`, `S`, `T` (stopped), `Z` and so on.
pub fn process_state(pid: u32) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// Whether a process exists and is no zombie.
pub fn is_alive(pid: u32) -> bool {
    process_state(pid).is_some_and(|state| !matches!(state, 'Z' | 'X'))
}
