//! Has gdb write each rank's stacks to the rank's standard error, before a timeout stops it.

use std::{
    collections::VecDeque,
    ffi::OsStr,
    path::Path,
    rc::Rc,
    time::{Duration, Instant},
};

use forte_statemachine::{JobSpec, Rank};
use rustix::{
    pipe::{PipeFlags, pipe_with},
    process::Pid,
};

use super::{
    capture::Capture,
    environment::Environment,
    launch::c_string,
    program::{self, Refusal},
    spawn::{Command, Image, Spawner},
    watchdog::by_rank,
};
use crate::{node::tree, output::Stream};

/// Each gdb may need gigabytes for a large program's symbols.
const AT_ONCE: usize = 4;

/// How long a node spends on stacks, at most.
const PATIENCE: Duration = Duration::from_secs(60);

/// How many of a rank's processes are shown, counting wrapper scripts.
const PROCESSES: usize = 4;

#[derive(Debug)]
pub(super) struct Stacks {
    waiting: VecDeque<(Rank, Vec<Pid>)>,
    debuggers: Vec<Pid>,
    last_started: Rank,
    pub deadline: Instant,
}

impl Stacks {
    pub fn new(running: impl Iterator<Item = (Rank, Pid)>, now: Instant) -> Self {
        let processes = by_rank();
        let with_processes = |(rank, pid): (Rank, Pid)| {
            let own = processes.get(&pid.as_raw_pid()).into_iter().flatten();
            (rank, own.map(|process| process.pid).take(PROCESSES).collect())
        };
        Self {
            waiting: running.map(with_processes).collect(),
            debuggers: Vec::new(),
            last_started: Rank::default(),
            deadline: now + PATIENCE,
        }
    }

    pub fn reaped(&mut self, pid: Pid) {
        self.debuggers.retain(|&debugger| debugger != pid);
    }

    /// Starts as many debuggers as may run, and says whether any work is left.
    pub fn advance(&mut self, spec: &JobSpec, capture: &mut Capture, now: Instant) -> bool {
        while self.debuggers.len() < AT_ONCE
            && let Some((rank, pids)) = self.waiting.pop_front()
        {
            match start_gdb(rank, &pids, spec, capture) {
                Ok(debugger) => {
                    self.debuggers.push(debugger);
                    self.last_started = rank;
                }
                Err(Refusal(_, why)) => {
                    capture.say(rank, &format!("cannot collect stacks: {why}"));
                    self.waiting.clear();
                }
            }
        }
        if !self.debuggers.is_empty() && self.deadline <= now {
            let (ranks, limit) = (self.debuggers.len() + self.waiting.len(), PATIENCE.as_secs());
            let remark = format!("stacks of {ranks} rank(s) here are incomplete after {limit} s");
            capture.say(self.last_started, &remark);
        }
        !self.debuggers.is_empty() && now < self.deadline
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        self.debuggers.iter().for_each(|&debugger| tree::signal_group(debugger, libc::SIGKILL));
    }
}

fn start_gdb(
    rank: Rank,
    pids: &[Pid],
    spec: &JobSpec,
    capture: &mut Capture,
) -> Result<Pid, Refusal> {
    let environment = Environment::submitted(spec, &Default::default());
    let root = Path::new("/");
    let gdb = program::find(OsStr::new("gdb"), environment.get("PATH"), root)?;
    let mut arguments = Vec::from(["gdb", "-batch", "-nx"].map(String::from));
    for pid in pids.iter().map(|pid| pid.as_raw_pid()) {
        let heading = format!("echo forte: stacks of rank {rank}, process {pid}:\\n");
        let commands =
            [&heading, &format!("attach {pid}"), "thread apply all backtrace", "detach", "file"];
        arguments.extend(commands.into_iter().flat_map(|command| ["-ex".into(), command.into()]));
    }
    let image = Rc::new(Image {
        path: c_string(&gdb)?,
        arguments: arguments.iter().map(c_string).collect::<Result<_, _>>()?,
        environment: environment.entries(),
        directory: c_string(root)?,
        limits: Vec::new(),
        umask: None,
        own_session: false,
        debuggable: false,
        stop_at_start: false,
    });
    let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
    capture.tap(rank, Stream::Stderr, ours, None, false)?;
    let command =
        Command { image, environment: Vec::new(), cpus: Vec::new(), binding_required: false };
    let mut spawner = Spawner::new(1);
    let theirs = Rc::new(theirs);
    spawner.start((), command, vec![(theirs.clone(), 1), (theirs, 2)]);
    let ((), outcome) = spawner.finish().remove(0);
    outcome.map_err(|(step, error)| program::explain(step, &error, &gdb, root))
}
