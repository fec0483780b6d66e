//! Removing a set of processes in steps, and naming each one that is signalled.
//!
//! A filter, such as `tee`, ends by itself once its writers have gone, and would lose what it holds
//! if it were signalled with them. So only the others are asked to end. A filter gets no signal
//! until its time is over, and then SIGKILL.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use forte_statemachine::{JobSpec, Rank, RankSet, Signal};
use rustix::{
    io::Errno,
    process::{Pid, test_kill_process},
};

use crate::node::{
    shepherd::{
        capture::Capture,
        feed::Feed,
        inspect::{self, Channels},
        roster::Roster,
        run::ending::name_ranks,
    },
    tree::{self, Process},
};

/// How long a removal waits for a process that has only just been forked, and how often it looks.
const START_UP_WAIT: Duration = Duration::from_millis(500);
const START_UP_CHECK: Duration = Duration::from_millis(5);

/// Which processes a removal is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    /// Those that one incarnation of a rank started.
    Rank {
        rank: Rank,
        incarnation: u32,
        leader: Pid,
    },
    /// Those that could still write to the output.
    Holders,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reason {
    RankFailed,
    RankCancelled,
    RankRestarts,
    GraceOver,
    OnCluster,
    JobFailed,
    JobStopped,
    LeaseExpired,
    GivenUp,
}

impl Reason {
    fn explain(self, ranks: &RankSet, spec: &JobSpec) -> String {
        let who = name_ranks(ranks, spec);
        match self {
            Self::RankFailed => format!("what failed {who} left running"),
            Self::RankCancelled => format!("what cancelled {who} left running"),
            Self::RankRestarts => format!("what {who} left running, which a restart must not meet"),
            Self::GraceOver => {
                format!("what still held the output after the --grace of {}", spec.ending.grace)
            }
            Self::OnCluster => "what was left running, as nothing outlives a cluster's job".into(),
            Self::JobFailed => "what was left running, as the job has failed".into(),
            Self::JobStopped => "what was left running, as the job is being stopped".into(),
            Self::LeaseExpired => "what was left running, as the job's lease has run out".into(),
            Self::GivenUp => "what was left running, as the job has left this node".into(),
        }
    }
}

/// A descendant of the shepherd that is no part of a running rank.
struct Leftover {
    process: Process,
    /// The first of its ancestors below the shepherd, and the rank that that one names.
    head: Process,
    origin: Option<(Rank, u32)>,
    /// It is a filter, or works for one.
    is_filter: bool,
    holds_output: bool,
    /// The signal that it got as a member of a rank's process group.
    signalled: Option<Signal>,
}

impl Leftover {
    /// Whether it may have yet to open its streams, and so cannot be told from a filter.
    fn is_starting(&self) -> bool {
        self.process.pid == self.head.pid && self.process.is_runnable && self.process.ticks < 2
    }
}

/// The leftovers at one moment.
pub(super) struct Survey(Vec<Leftover>);

impl Survey {
    pub fn new(roster: &Roster, capture: &Capture, feed: &Feed) -> Self {
        let mut found = Vec::new();
        for family in tree::families().iter().filter(|it| roster.rank_of(it[0].pid).is_none()) {
            let origin = inspect::origin(family[0].pid);
            found.extend(family.iter().map(|&process| (process, family[0], origin)));
        }
        if found.is_empty() {
            return Self(Vec::new());
        }
        let output = capture.sources().filter_map(inspect::writing_end).collect();
        let channels_of = |(process, ..): &(_, _, _)| Channels::of(process, &feed.inodes, &output);
        let channels: Vec<_> = found.iter().map(channels_of).collect();
        let mut filters = BTreeSet::new();
        // A parent comes before its children.
        for ((process, ..), channels) in found.iter().zip(&channels) {
            if channels.is_filter() || filters.contains(&process.parent) {
                filters.insert(process.pid.as_raw_pid());
            }
        }
        let (holders, groups) = (inspect::holders(&channels, output), roster.signalled_groups());
        let leftover = |(index, (process, head, origin)): (usize, (Process, _, _))| Leftover {
            process,
            head,
            origin,
            is_filter: filters.contains(&process.pid.as_raw_pid()),
            holds_output: holders[index],
            signalled: groups.get(&process.group).copied(),
        };
        Self(found.into_iter().enumerate().map(leftover).collect())
    }
}

#[derive(Debug)]
pub(super) struct Removal {
    scope: Scope,
    reason: Reason,
    signal: Signal,
    step: Step,
    begun: Instant,
    kill_at: Instant,
    /// How much longer than the others a filter may run.
    filter_time: Duration,
    /// A process that is dying stays in the table for a while, and is named only once.
    killed: BTreeSet<i32>,
}

#[derive(Debug, PartialEq, Eq)]
enum Step {
    /// Signal all but the filters, at this time.
    Signal(Instant),
    Kill,
    /// The others have been killed already.
    KillFilters,
}

impl Removal {
    pub fn new(
        scope: Scope,
        reason: Reason,
        signal: Signal,
        now: Instant,
        kill_at: Instant,
    ) -> Self {
        let (step, filter_time, killed) = (Step::Signal(now), Duration::ZERO, BTreeSet::new());
        Self { scope, reason, signal, step, begun: now, kill_at, filter_time, killed }
    }

    pub fn with_filter_time(self, filter_time: Duration) -> Self {
        Self { filter_time, ..self }
    }

    pub fn due(&self) -> Instant {
        if let Step::Signal(at) = self.step { at.min(self.kill_at) } else { self.kill_at }
    }

    pub fn postpone(&mut self, pause: Duration) {
        self.kill_at += pause;
    }

    pub fn has_only_filters(&self) -> bool {
        self.step == Step::KillFilters
    }

    /// The rank whose next incarnation has to wait for this removal.
    pub fn delays(&self) -> Option<Rank> {
        match self.scope {
            Scope::Rank { rank, .. } if self.reason == Reason::RankRestarts => Some(rank),
            _ => None,
        }
    }

    pub fn is_of_holders(&self) -> bool {
        self.scope == Scope::Holders
    }

    pub fn has_targets(&self, survey: &Survey) -> bool {
        survey.0.iter().any(|it| self.covers(it))
    }

    fn covers(&self, Leftover { head, origin, holds_output, .. }: &Leftover) -> bool {
        match self.scope {
            Scope::Rank { rank, incarnation, leader } => {
                [head.group, head.session].contains(&leader.as_raw_pid())
                    || *origin == Some((rank, incarnation))
            }
            Scope::Holders => *holds_output,
            Scope::All => true,
        }
    }

    /// Adds the signals that are due to `round`, and says whether more are to come.
    pub fn advance(&mut self, survey: &Survey, round: &mut Round, now: Instant) -> bool {
        let targets: Vec<_> = survey.0.iter().filter(|it| self.covers(it)).collect();
        let pid = |it: &&Leftover| it.process.pid.as_raw_pid();
        let (filters, others): (Vec<&Leftover>, Vec<_>) =
            targets.iter().copied().partition(|it| it.is_filter);
        let is_first_look = matches!(self.step, Step::Signal(_));
        round.found_no_holder |= self.is_of_holders() && targets.is_empty() && is_first_look;
        if self.kill_at <= now && !filters.is_empty() && !self.filter_time.is_zero() {
            self.kill(others.into_iter(), round);
            self.kill_at = now + std::mem::take(&mut self.filter_time);
            self.step = Step::KillFilters;
            return true;
        }
        if self.kill_at <= now {
            // Each look may find processes that were forked during the one before.
            return self.kill(targets.into_iter(), round);
        }
        // An earlier removal may be giving these time to save their work.
        let own: Vec<_> = others.into_iter().filter(|it| round.seen.insert(pid(it))).collect();
        if is_first_look {
            self.step = self.signal_others(own, round, now);
        }
        !targets.is_empty() || self.scope == Scope::All
    }

    /// Returns the next step.
    fn signal_others(&mut self, others: Vec<&Leftover>, round: &mut Round, now: Instant) -> Step {
        if now < self.begun + START_UP_WAIT && others.iter().any(|it| it.is_starting()) {
            return Step::Signal(now + START_UP_CHECK);
        }
        if self.signal != Signal::KILL {
            others.into_iter().for_each(|it| self.ask_to_end(it, round));
        } else if self.kill(others.into_iter(), round) {
            return Step::Signal(now);
        }
        Step::Kill
    }

    fn ask_to_end(&self, leftover: &Leftover, round: &mut Round) {
        // A shell has its background commands ignore SIGINT.
        let is_heeded = |signal: &Signal| !leftover.process.ignores(signal.number());
        if leftover.signalled.filter(is_heeded).is_none() {
            let signal = Some(self.signal).filter(is_heeded).unwrap_or(Signal::TERM);
            round.add(self, signal, leftover);
        }
    }

    /// Says whether any of `targets` had not been killed before.
    fn kill<'a>(&mut self, targets: impl Iterator<Item = &'a Leftover>, round: &mut Round) -> bool {
        let known = self.killed.len();
        for leftover in targets.filter(|it| it.signalled != Some(Signal::KILL)) {
            if self.killed.insert(leftover.process.pid.as_raw_pid()) {
                round.kills_filter |= leftover.is_filter;
                round.add(self, Signal::KILL, leftover);
            }
        }
        self.killed.len() > known
    }
}

/// The signals that are due at one moment. Those with one reason share a remark.
#[derive(Default)]
pub(super) struct Round {
    /// A filter that the ranks wrote through has not finished in time.
    kills_filter: bool,
    found_no_holder: bool,
    seen: BTreeSet<i32>,
    signals: BTreeMap<(Reason, i32), Recipients>,
}

struct Recipients {
    signal: Signal,
    ranks: RankSet,
    processes: Vec<Process>,
}

impl Round {
    /// Whether output may be lost. A holder that cannot be found may be a filter.
    pub fn loses_output(&self, capture: &Capture) -> bool {
        self.kills_filter || self.has_hidden_holder(capture)
    }

    /// Behind a slow reader, a stream stays open after its last writer has gone.
    fn has_hidden_holder(&self, capture: &Capture) -> bool {
        self.found_no_holder && capture.sources().any(inspect::has_writer)
    }

    fn add(&mut self, removal: &Removal, signal: Signal, leftover: &Leftover) {
        let none = || Recipients { signal, ranks: RankSet::default(), processes: Vec::new() };
        let recipients = self.signals.entry((removal.reason, signal.number())).or_insert_with(none);
        recipients.processes.push(leftover.process);
        if let Scope::Rank { rank, .. } = removal.scope {
            recipients.ranks.insert(rank);
        }
    }

    /// Sends the signals. Returns what to tell the user, each remark with the rank that it is about.
    pub fn carry_out(self, spec: &JobSpec, capture: &Capture) -> Vec<(Option<Rank>, String)> {
        let mut remarks = Vec::new();
        if self.has_hidden_holder(capture) {
            let why = Reason::GraceOver.explain(&RankSet::default(), spec);
            remarks
                .push((None, format!("cannot find {why}; anything more that it writes is lost")));
        }
        for ((reason, _), Recipients { signal, ranks, processes }) in &self.signals {
            let why = reason.explain(ranks, spec);
            let (refused, sent): (Vec<_>, Vec<_>) =
                processes.iter().partition(|it| test_kill_process(it.pid) == Err(Errno::PERM));
            let sent =
                inspect::describe(sent).map(|names| format!("sent {signal} to {why}: {names}"));
            let refused = inspect::describe(refused).map(|names| {
                format!("cannot send {signal} to {why}: {names}; it runs on as another user")
            });
            remarks.extend(sent.into_iter().chain(refused).map(|text| (ranks.first(), text)));
        }
        for Recipients { signal, processes, .. } in self.signals.values() {
            for process in processes {
                tree::signal_process(process.pid, signal.number());
                // A stopped process would not run its handler.
                tree::signal_process(process.pid, libc::SIGCONT);
            }
        }
        remarks
    }
}
