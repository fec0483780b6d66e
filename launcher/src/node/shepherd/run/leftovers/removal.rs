//! Removing a set of processes in steps, and naming each one that is signalled.
//!
//! A filter, such as `tee`, ends by itself once its writers have gone, and would lose what it holds
//! if it were signalled with them. So the others are signalled first, the filters a little later,
//! and whatever is left gets SIGKILL.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use forte_statemachine::{JobSpec, Rank, RankSet, Signal};
use rustix::{
    io::Errno,
    process::{Pid, test_kill_process},
};

use super::LAST_CHANCE;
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
        let channels: Vec<_> =
            found.iter().map(|(process, ..)| Channels::of(process.pid, &feed.inodes)).collect();
        let output = capture.sources().filter_map(inspect::writing_end).collect();
        let (holders, groups) = (inspect::holders(&channels, output), roster.signalled_groups());
        let leftover = |(index, (process, head, origin)): (usize, (Process, _, _))| Leftover {
            process,
            head,
            origin,
            is_filter: channels[index].is_filter(),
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
    step_at: Instant,
    begun: Instant,
    kill_at: Instant,
    /// A process that is dying stays in the table for a while, and is named only once.
    killed: BTreeSet<i32>,
}

#[derive(Debug)]
enum Step {
    SignalOthers,
    SignalFilters(BTreeSet<i32>),
    Kill,
}

impl Removal {
    pub fn new(
        scope: Scope,
        reason: Reason,
        signal: Signal,
        now: Instant,
        kill_at: Instant,
    ) -> Self {
        let (step, killed) = (Step::SignalOthers, BTreeSet::new());
        Self { scope, reason, signal, step, step_at: now, begun: now, kill_at, killed }
    }

    pub fn due(&self) -> Instant {
        self.step_at.min(self.kill_at)
    }

    pub fn postpone(&mut self, pause: Duration) {
        self.step_at += pause;
        self.kill_at += pause;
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
        if self.is_of_holders() && targets.is_empty() && matches!(self.step, Step::SignalOthers) {
            // It may be a filter, for all that is known.
            (round.has_hidden_holder, round.kills_filter) = (true, true);
        }
        if self.kill_at <= now {
            // Each look may find processes that were forked during the one before.
            return self.kill(targets.into_iter(), round);
        }
        // An earlier removal may be giving these time to save their work.
        let own: Vec<_> = targets.iter().copied().filter(|it| round.seen.insert(pid(it))).collect();
        let may_wait = matches!(self.step, Step::SignalOthers) && now < self.begun + START_UP_WAIT;
        if may_wait && own.iter().any(|it| it.is_starting()) {
            self.step_at = now + START_UP_CHECK;
        } else if self.step_at <= now {
            (self.step, self.step_at) = self.take_step(own, round, now);
        }
        !targets.is_empty() || self.scope == Scope::All
    }

    /// Returns the next step and its time.
    fn take_step(
        &mut self,
        own: Vec<&Leftover>,
        round: &mut Round,
        now: Instant,
    ) -> (Step, Instant) {
        let pid = |it: &&Leftover| it.process.pid.as_raw_pid();
        let (filters, others): (Vec<_>, Vec<_>) = own.into_iter().partition(|it| it.is_filter);
        match &self.step {
            Step::SignalOthers if self.signal == Signal::KILL => {
                match self.kill(others.into_iter(), round) {
                    true => (Step::SignalOthers, now),
                    false => (Step::Kill, self.kill_at),
                }
            }
            Step::SignalOthers => {
                others.into_iter().for_each(|it| self.ask_to_end(it, round));
                (Step::SignalFilters(filters.iter().map(pid).collect()), now + LAST_CHANCE)
            }
            Step::SignalFilters(spared) => {
                let spared = filters.into_iter().filter(|it| spared.contains(&pid(it)));
                spared.for_each(|it| self.ask_to_end(it, round));
                (Step::Kill, self.kill_at)
            }
            Step::Kill => (Step::Kill, self.kill_at),
        }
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
                round.kills_filter |= self.is_of_holders() && leftover.is_filter;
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
    pub kills_filter: bool,
    has_hidden_holder: bool,
    seen: BTreeSet<i32>,
    signals: BTreeMap<(Reason, i32), Recipients>,
}

struct Recipients {
    signal: Signal,
    ranks: RankSet,
    processes: Vec<Process>,
}

impl Round {
    fn add(&mut self, removal: &Removal, signal: Signal, leftover: &Leftover) {
        let none = || Recipients { signal, ranks: RankSet::default(), processes: Vec::new() };
        let recipients = self.signals.entry((removal.reason, signal.number())).or_insert_with(none);
        recipients.processes.push(leftover.process);
        if let Scope::Rank { rank, .. } = removal.scope {
            recipients.ranks.insert(rank);
        }
    }

    /// Sends the signals. Returns what to tell the user, each remark with the rank that it is about.
    pub fn carry_out(self, spec: &JobSpec) -> Vec<(Option<Rank>, String)> {
        let mut remarks = Vec::new();
        if self.has_hidden_holder {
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
