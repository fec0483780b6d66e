//! A starter's program, such as `ssh`: cut off from the terminal, with its last words kept.

use std::{collections::VecDeque, process::Stdio, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process_group, setrlimit};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command},
    task::JoinHandle,
    time::timeout,
};

use super::{Cause, Notice, Observer};

const KEPT_LINES: usize = 12;
/// Three pipes, the process, and calls to the API, with room to spare.
const DESCRIPTORS_PER_HOST: u64 = 8;
const LINE_BYTES: u64 = 1024;
/// How long a program that has closed its output gets to exit and say why.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// A running program. It is ended when dropped, unless it has been released.
pub(super) struct Process {
    program: String,
    child: Child,
    said: Arc<Mutex<VecDeque<String>>>,
    listening: JoinHandle<()>,
    released: bool,
}

/// A program's standard input and output.
pub(super) struct Pipes {
    pub input: ChildStdin,
    pub output: BufReader<ChildStdout>,
}

impl Process {
    /// Starts `command` on behalf of `host`.
    #[allow(unsafe_code, reason = "the standard library cannot yet start a session")]
    pub fn spawn(
        mut command: Command,
        host: &str,
        observer: &Observer,
    ) -> Result<(Self, Pipes), Cause> {
        let program = command.as_std().get_program().to_string_lossy().into_owned();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // With no terminal, nothing can prompt for a password, and Ctrl-C reaches only Forte.
        // SAFETY: `setsid` is one system call, which is safe between `fork` and `exec`.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let mut child = command.spawn().map_err(|error| Cause::Spawn(program.clone(), error))?;
        let (Some(input), Some(output), Some(errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Cause::HungUp);
        };
        let said = Arc::default();
        let listening =
            tokio::spawn(listen(errors, host.into(), observer.clone(), Arc::clone(&said)));
        let process = Self { program, child, said, listening, released: false };
        Ok((process, Pipes { input, output: BufReader::new(output) }))
    }

    /// Whether to leave it to end by itself, as it does after the outposts behind it.
    pub fn release(&mut self, released: bool) {
        self.released = released;
    }

    /// Adds the program's own account to a failure of the talk with it.
    pub async fn explain(&mut self, cause: Cause) -> Cause {
        match cause {
            Cause::Silent(waited, _) => Cause::Silent(waited, self.said()),
            Cause::HungUp | Cause::Channel(_) => {
                let ending = match timeout(LAST_WORDS, self.child.wait()).await {
                    Ok(Ok(status)) => format!("ended ({status})"),
                    _ => format!("stopped answering ({cause})"),
                };
                if !self.listening.is_finished() {
                    let _ = timeout(LAST_WORDS, &mut self.listening).await;
                }
                Cause::Ended { program: self.program.clone(), ending, said: self.said() }
            }
            other => other,
        }
    }

    fn said(&self) -> String {
        self.said.lock().make_contiguous().join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A child that has been waited for has no id, so this is never another process's group.
        let group = self.child.id().and_then(|id| Pid::from_raw(id as i32));
        if let Some(group) = group.filter(|_| !self.released) {
            let _ = kill_process_group(group, Signal::TERM);
        }
    }
}

async fn listen(
    errors: ChildStderr,
    host: String,
    observer: Observer,
    said: Arc<Mutex<VecDeque<String>>>,
) {
    let mut errors = BufReader::with_capacity(LINE_BYTES as usize, errors);
    while let Some(line) = next_line(&mut errors).await {
        observer(Notice::Said(&host, &line));
        let mut said = said.lock();
        if said.len() == KEPT_LINES {
            said.pop_front();
        }
        said.push_back(line);
    }
}

/// The next line, or the next piece of a long one.
pub(super) async fn next_line(from: &mut (impl AsyncBufRead + Unpin)) -> Option<String> {
    let mut line = Vec::new();
    let length = from.take(LINE_BYTES).read_until(b'\n', &mut line).await.ok()?;
    (length > 0).then(|| String::from_utf8_lossy(&line).trim_end().to_owned())
}

/// Lifts the soft limit on descriptors, but only if need be: ranks may inherit it.
pub(super) fn make_room_for(hosts: usize) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current.is_some_and(|limit| limit < hosts as u64 * DESCRIPTORS_PER_HOST) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    }
}

/// Says so if `program` is neither a file nor on `PATH`.
pub(super) fn find_program(program: &str) -> Result<(), String> {
    let found =
        crate::preload::locate(program.as_ref(), std::env::var_os("PATH").as_deref(), ".".as_ref());
    found.map(drop).ok_or_else(|| format!("{program} is not installed"))
}
