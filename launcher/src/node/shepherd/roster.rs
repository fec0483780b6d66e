//! What has become of each of a run's ranks on this node, and the report that says so.
//!
//! Each report costs a log entry, so news waits a moment for more, unless somebody is waiting for
//! it: a failure, or the last local arrival at a gate.

use std::{
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use forte_statemachine::{
    Abort, Exit, Exited, Rank, RankSet, Report, Signal, Started, placement::NodeShare,
};
use rustix::process::Pid;

/// How long news that nobody waits for may wait for more.
const GATHER: Duration = Duration::from_millis(40);

/// How long the news of a start waits, so that a tiny job needs only one report.
const START_GATHER: Duration = Duration::from_millis(4);

/// A rank's newest incarnation.
#[derive(Debug)]
pub(super) struct Member {
    pub incarnation: u32,
    pub seat: Rc<NodeShare>,
    pub state: State,
    pub pid: Option<Pid>,
    /// It has been told to stop.
    pub stopped: bool,
    /// The signal that its whole process group got, to end it.
    pub signalled: Option<Signal>,
    /// When its grace runs out.
    pub kill_at: Option<Instant>,
    /// Why the shepherd killed it, which is reported in place of the signal.
    pub verdict: Option<(Exit, String)>,
}

#[derive(Debug)]
pub(super) enum State {
    /// To be started at this time.
    Waiting(Instant),
    Running(Pid),
    Exited {
        order: u64,
        exit: Exit,
        detail: String,
    },
}

#[derive(Debug, Default)]
pub(super) struct Roster {
    pub members: BTreeMap<Rank, Member>,
    by_pid: BTreeMap<i32, Rank>,
    exits: u64,
    initialized: RankSet,
    finalized: RankSet,
    fences: BTreeMap<u32, RankSet>,
    abort: Option<Abort>,
    /// When the agent should next get a report.
    pub report_due: Option<Instant>,
}

impl Roster {
    /// Expects an incarnation of `rank`, in place of any earlier one.
    pub fn enroll(&mut self, rank: Rank, incarnation: u32, seat: Rc<NodeShare>, at: Instant) {
        let state = State::Waiting(at);
        let member = Member {
            incarnation,
            seat,
            state,
            pid: None,
            stopped: false,
            signalled: None,
            kill_at: None,
            verdict: None,
        };
        self.members.insert(rank, member);
        self.initialized.remove(rank);
        self.finalized.remove(rank);
    }

    pub fn running(&self) -> impl Iterator<Item = (Rank, Pid)> + '_ {
        self.members.iter().filter_map(|(rank, member)| match member.state {
            State::Running(pid) => Some((*rank, pid)),
            _ => None,
        })
    }

    pub fn waiting(&self) -> impl Iterator<Item = (Rank, Instant)> + '_ {
        self.members.iter().filter_map(|(rank, member)| match member.state {
            State::Waiting(at) => Some((*rank, at)),
            _ => None,
        })
    }

    pub fn any_running(&self) -> bool {
        !self.by_pid.is_empty()
    }

    pub fn rank_of(&self, pid: Pid) -> Option<Rank> {
        self.by_pid.get(&pid.as_raw_pid()).copied()
    }

    /// The ranks' process groups that were told to end, each with the signal that it got.
    pub fn signalled_groups(&self) -> BTreeMap<i32, Signal> {
        let signalled = |member: &Member| Some((member.pid?.as_raw_pid(), member.signalled?));
        self.members.values().filter_map(signalled).collect()
    }

    pub fn started(&mut self, rank: Rank, pid: Pid, now: Instant) {
        if let Some(member) = self.members.get_mut(&rank) {
            (member.state, member.pid) = (State::Running(pid), Some(pid));
            self.by_pid.insert(pid.as_raw_pid(), rank);
            self.report_by(now + START_GATHER);
        }
    }

    /// Says whether the rank failed. `detail` is kept only then.
    pub fn exited(&mut self, rank: Rank, exit: Exit, mut detail: String, now: Instant) -> bool {
        let Some(member) = self.members.get_mut(&rank) else { return false };
        if let State::Running(pid) = member.state {
            self.by_pid.remove(&pid.as_raw_pid());
        }
        let unfinalized = self.initialized.contains(rank) && !self.finalized.contains(rank);
        let failed = !member.stopped && (exit != Exit::SUCCESS || unfinalized);
        if !failed {
            detail.clear();
        }
        let (exit, detail) = member.verdict.take().unwrap_or((exit, detail));
        self.exits += 1;
        (member.state, member.kill_at) = (State::Exited { order: self.exits, exit, detail }, None);
        self.changed(now, failed || !self.any_running());
        failed
    }

    pub fn initialized(&mut self, rank: Rank, now: Instant) {
        if self.initialized.insert(rank) {
            self.changed(now, self.is_everyone(&self.initialized));
        }
    }

    pub fn finalized(&mut self, rank: Rank, now: Instant) {
        if self.finalized.insert(rank) {
            // Their exits follow at once, and can share the report.
            self.changed(now, false);
        }
    }

    pub fn fenced(&mut self, number: u32, rank: Rank, now: Instant) {
        if self.fences.entry(number).or_default().insert(rank) {
            self.changed(now, self.is_everyone(&self.fences[&number]));
        }
    }

    pub fn fences_opened(&mut self, count: u32) {
        self.fences.retain(|&number, _| number > count);
    }

    pub fn aborted(&mut self, abort: Abort, now: Instant) {
        self.abort.get_or_insert(abort);
        self.changed(now, true);
    }

    pub fn changed(&mut self, now: Instant, urgent: bool) {
        self.report_by(if urgent { now } else { now + GATHER });
    }

    fn report_by(&mut self, due: Instant) {
        self.report_due = Some(self.report_due.map_or(due, |earlier| earlier.min(due)));
    }

    fn is_everyone(&self, ranks: &RankSet) -> bool {
        ranks.len() as usize >= self.members.len()
    }

    pub fn report(&self) -> Report {
        let mut started = BTreeMap::<u32, Started>::new();
        let mut exits = Vec::new();
        for (&rank, member) in &self.members {
            let Member { incarnation, pid, stopped, .. } = *member;
            if let Some(pid) = pid {
                let group = started.entry(incarnation).or_default();
                group.incarnation = incarnation;
                group.ranks.insert(rank);
                group.pids.push(pid.as_raw_pid() as u32);
            }
            if let State::Exited { order, exit, detail } = &member.state {
                exits.push((*order, rank, (incarnation, *exit, stopped), detail));
            }
        }
        exits.sort_unstable_by_key(|(order, ..)| *order);
        let mut exited = Vec::<Exited>::new();
        for (_, rank, (incarnation, exit, stopped), detail) in exits {
            // Ranks' last words differ, but reasons for not starting tell one fault from another.
            let started = self.members[&rank].pid.is_some();
            let same = exited.iter_mut().find(|group| {
                (group.incarnation, group.exit, group.stopped) == (incarnation, exit, stopped)
                    && (started || group.detail == *detail)
            });
            match same {
                Some(group) => _ = group.ranks.insert(rank),
                None => {
                    let (ranks, detail) = ([rank].into_iter().collect(), detail.clone());
                    exited.push(Exited { ranks, incarnation, exit, stopped, detail });
                }
            }
        }
        Report {
            started: started.into_values().collect(),
            initialized: self.initialized.clone(),
            fences: self.fences.clone().into_iter().collect(),
            finalized: self.finalized.clone(),
            abort: self.abort.clone(),
            exited,
            ..Report::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn running(ranks: u32, now: Instant) -> Roster {
        let (mut roster, seat) =
            (Roster::default(), Rc::new(NodeShare::new("a", (0..ranks).into())));
        for rank in 0..ranks {
            roster.enroll(Rank(rank), 0, seat.clone(), now);
            roster.started(Rank(rank), Pid::from_raw(100 + rank as i32).unwrap(), now);
        }
        roster.report_due = None;
        roster
    }

    #[test]
    fn the_last_arrival_is_reported_at_once_and_a_straggler_soon() {
        let now = Instant::now();
        let mut roster = running(2, now);
        roster.fenced(1, Rank(0), now);
        assert_eq!(roster.report_due, Some(now + GATHER));
        roster.fenced(1, Rank(1), now);
        assert_eq!(roster.report_due, Some(now));
    }

    #[test]
    fn the_same_fault_is_reported_once_and_the_first_fault_first() {
        let now = Instant::now();
        let mut roster = running(4, now);
        for (rank, code) in [(3, 2), (0, 1), (1, 2)] {
            roster.exited(Rank(rank), Exit::Code(code), format!("from {rank}"), now);
        }
        assert_eq!(roster.report_due, Some(now));
        let groups = roster.report().exited.into_iter();
        let groups: Vec<_> = groups.map(|it| (it.ranks.to_string(), it.detail)).collect();
        assert_eq!(groups, [("1,3".into(), "from 3".into()), ("0".into(), "from 0".to_owned())]);
    }
}
