//! Finds ranks that have stopped making progress or hold too much memory.
//!
//! Output counts as progress, and so does CPU time. A rank that spins while deadlocked uses CPU
//! time too, so a rank may touch the file in `FORTE_PROGRESS`; from then on CPU time is ignored.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::DirBuilder,
    io,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use forte_statemachine::{Exit, Rank, Recovery, Span};
use rustix::process::Pid;

use super::{capture::Capture, inspect, memory::Gauge};
use crate::node::{
    litter::Litter,
    tree::{self, Process},
};

const PERIOD: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Watchdog {
    progress: Option<(Span, PathBuf)>,
    memory_limit: Option<u64>,
    /// By process id, each rank's last sign of progress, and when it was first seen.
    signs: BTreeMap<i32, (Sign, Instant)>,
    /// By process id, what is known of each rank's memory.
    gauges: BTreeMap<i32, Gauge>,
    pub due: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sign {
    Ticks(u64),
    Touched(SystemTime),
}

impl Watchdog {
    /// A watchdog, if the job asks for one.
    pub fn new(recovery: &Recovery, litter: &Litter, now: Instant) -> io::Result<Option<Self>> {
        let directory = || {
            let directory = litter.scratch().with_extension("progress");
            litter.add(&directory);
            DirBuilder::new().mode(0o700).create(&directory).map(|()| directory)
        };
        let progress = recovery.progress_timeout.map(|limit| directory().map(|it| (limit, it)));
        let (progress, memory_limit) = (progress.transpose()?, recovery.memory_limit);
        let wanted = progress.is_some() || memory_limit.is_some();
        let (signs, gauges) = Default::default();
        Ok(wanted.then_some(Self { progress, memory_limit, signs, gauges, due: now }))
    }

    pub fn progress_file(&self, rank: Rank) -> Option<PathBuf> {
        self.progress.as_ref().map(|(_, directory)| directory.join(rank.to_string()))
    }

    /// The ranks to kill, the longest stalled first. `excused` says that the ranks are being held
    /// up by Forte itself.
    pub fn check(
        &mut self,
        running: impl Iterator<Item = (Rank, Pid)>,
        capture: &Capture,
        excused: bool,
        now: Instant,
    ) -> Vec<(Rank, Exit, String)> {
        let (mut processes, running) = (by_rank(), Vec::from_iter(running));
        let mut daemons = match self.memory_limit {
            Some(_) => daemons_by_rank(&processes, &running),
            None => BTreeMap::new(),
        };
        let mut gauges = std::mem::take(&mut self.gauges);
        let before = std::mem::take(&mut self.signs);
        let mut verdicts = Vec::new();
        for (rank, pid) in running {
            let processes = processes.remove(&pid.as_raw_pid()).unwrap_or_default();
            let mut gauge = gauges.remove(&pid.as_raw_pid()).unwrap_or_default();
            // A daemon's memory is the rank's, but its CPU time is no sign of the rank's progress.
            let mut with_daemons = daemons.remove(&rank).unwrap_or_default();
            with_daemons.extend(&processes);
            let excess = self.memory_limit.and_then(|limit| gauge.over(limit, &with_daemons));
            self.gauges.insert(pid.as_raw_pid(), gauge);
            if let Some((bytes, limit)) = excess.zip(self.memory_limit) {
                let detail =
                    format!("it held {} MiB, and the limit is {} MiB", bytes >> 20, limit >> 20);
                verdicts.push((now, (rank, Exit::OverMemory, detail)));
            }
            let Some((limit, _)) = self.progress else { continue };
            let touched =
                self.progress_file(rank).and_then(|file| file.metadata().ok()?.modified().ok());
            let ticks = Sign::Ticks(processes.iter().map(|process| process.ticks).sum());
            let sign = touched.map_or(ticks, Sign::Touched);
            let unchanged =
                before.get(&pid.as_raw_pid()).filter(|(last, _)| *last == sign && !excused);
            let since = unchanged.map_or(now, |(_, since)| *since);
            self.signs.insert(pid.as_raw_pid(), (sign, since));
            let since = capture.heard(rank).map_or(since, |heard| heard.max(since));
            if now.duration_since(since) > Duration::from(limit) {
                verdicts.push((since, (rank, Exit::Stalled, format!("no progress for {limit}"))));
            }
        }
        // Reading the process table takes long on a large node, so keep it to a small share.
        self.due = now + PERIOD.max(now.elapsed() * 20);
        verdicts.sort_by_key(|(since, _)| *since);
        verdicts.into_iter().map(|(_, verdict)| verdict).collect()
    }
}

/// The processes that have left their rank's session and lost their parent.
fn daemons_by_rank(
    sessions: &BTreeMap<i32, Vec<Process>>,
    running: &[(Rank, Pid)],
) -> BTreeMap<Rank, Vec<Process>> {
    let leaders = BTreeSet::from_iter(running.iter().map(|(_, pid)| pid.as_raw_pid()));
    let mut daemons = BTreeMap::<_, Vec<_>>::new();
    for (_, processes) in sessions.iter().filter(|(session, _)| !leaders.contains(session)) {
        if let Some((rank, _)) = processes.iter().find_map(|it| inspect::origin(it.pid)) {
            daemons.entry(rank).or_default().extend(processes);
        }
    }
    daemons
}

/// Each rank's processes, by its process id. That is also its session, which orphans stay in,
/// provided that it was started with one of its own.
pub(super) fn by_rank() -> BTreeMap<i32, Vec<Process>> {
    let mut processes = BTreeMap::<_, Vec<_>>::new();
    for family in tree::families() {
        processes.entry(family[0].session).or_default().extend(family);
    }
    processes
}
