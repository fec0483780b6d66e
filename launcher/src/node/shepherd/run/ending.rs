//! Every way in which a shepherd ends ranks.

use std::time::{Duration, Instant};

use forte_statemachine::{Exit, JobSpec, Rank, RankSet, Signal};

use super::{Run, Stacks, State};
use crate::{
    node::{shepherd::alarm, tree},
    protocol::Assignment,
};

/// A machine's sleep stops timers but not a lease, so look at least this often.
const LEASE_CHECK: Duration = Duration::from_secs(1);

/// "ranks 2,5-7", by the numbers that users know if the job is one node's part of a larger one.
pub(super) fn name_ranks(ranks: &RankSet, spec: &JobSpec) -> String {
    let offset = spec.torch.as_ref().and_then(|it| it.part).map_or(0, |it| it.rank_offset);
    let ranks: RankSet = ranks.iter().map(|it| Rank(it.0.saturating_add(offset))).collect();
    format!("rank{} {ranks}", if ranks.len() == 1 { "" } else { "s" })
}

impl Run {
    pub(super) fn stop_as_directed(&mut self, now: Instant) {
        let (spec, directive) = (self.start.assignment.spec.clone(), &self.start.directive);
        let (stop, cancelled) = (directive.stop, directive.cancelled.clone());
        self.name_cancelled(&cancelled);
        self.stop_ranks(|rank| cancelled.contains(rank), spec.ending.signal, now);

        if let Some(stop) = stop {
            if self.stopped_by.replace(stop.signal).is_none()
                && stop.timed_out
                && spec.debug.stacks_on_timeout
            {
                self.stacks = Some(Stacks::new(self.roster.running(), now));
            }
            let capture = &mut self.capture;
            self.stacks.take_if(|stacks| !stacks.advance(&spec, capture, now) || !stop.timed_out);
            if self.stacks.is_none() {
                self.grace_ends.get_or_insert(now + Duration::from(spec.ending.grace));
                self.stop_ranks(|_| true, stop.signal, now);
            }
        }
        for member in self.roster.members.values_mut() {
            if let State::Running(pid) = member.state
                && member.kill_at.take_if(|at| *at <= now).is_some()
            {
                member.signalled = Some(Signal::KILL);
                tree::signal_group(pid, libc::SIGKILL);
            }
        }
    }

    /// Cancelled ranks leave no trace in the job's status, so their end is told in its output.
    fn name_cancelled(&mut self, cancelled: &RankSet) {
        let is_new = |rank: &Rank| cancelled.contains(*rank) && !self.roster.members[rank].stopped;
        let ranks: RankSet = self.roster.running().map(|(rank, _)| rank).filter(is_new).collect();
        if let Some(first) = ranks.first() {
            let Assignment { node, spec, .. } = &self.start.assignment;
            let (signal, who) = (spec.ending.signal, name_ranks(&ranks, spec));
            self.capture.say(first, &format!("on {node}, sent {signal} to cancelled {who}"));
        }
    }

    /// Asks the chosen ranks to stop, unless they have been asked; SIGKILL is sent regardless.
    fn stop_ranks(&mut self, chosen: impl Fn(Rank) -> bool, signal: Signal, now: Instant) {
        let kill_at = now + Duration::from(self.start.assignment.spec.ending.grace);
        let mut unstarted = Vec::new();
        for (&rank, member) in self.roster.members.iter_mut().filter(|(rank, _)| chosen(**rank)) {
            match member.state {
                State::Exited { .. } => continue,
                State::Waiting(_) => unstarted.push(rank),
                State::Running(_) if signal == Signal::KILL => member.kill_at = Some(now),
                State::Running(_) if member.stopped => {}
                State::Running(pid) => {
                    tree::signal_group(pid, signal.number());
                    // A stopped process would not run its handler.
                    tree::signal_group(pid, libc::SIGCONT);
                    (member.signalled, member.kill_at) = (Some(signal), Some(kill_at));
                }
            }
            member.stopped = true;
        }
        unstarted.into_iter().for_each(|rank| self.exited(rank, Exit::NeverStarted, None, now));
    }

    /// Kills a running rank, and reports `exit` in place of the signal.
    fn condemn(&mut self, rank: Rank, exit: Exit, detail: String) {
        if let Some(member) = self.roster.members.get_mut(&rank)
            && let State::Running(pid) = member.state
        {
            member.verdict.get_or_insert((exit, detail));
            member.signalled = Some(Signal::KILL);
            tree::signal_group(pid, libc::SIGKILL);
        }
    }

    pub(super) fn enforce_lease(&mut self, now: Instant) {
        let Some(left) = self.lease_left() else { return };
        // From the same reading as the alarm, so that an armed alarm is never slept through.
        self.lease_check = (!left.is_zero()).then(|| now + left.min(LEASE_CHECK));
        let stays_suspended = self.suspended && self.start.directive.suspended;
        alarm::set(Some(left).filter(|left| !left.is_zero() && !stays_suspended));
        if left.is_zero() && !self.suspended {
            for (rank, _) in self.roster.running().collect::<Vec<_>>() {
                self.condemn(rank, Exit::LeaseExpired, String::new());
            }
        }
    }

    pub(super) fn watch(&mut self, now: Instant) {
        let spec = &self.start.assignment.spec;
        let excused = self.suspended || self.capture.is_blocked() || spec.debug.stop_at_start;
        let Some(watchdog) = self.watchdog.as_mut().filter(|it| it.due <= now) else { return };
        let watched = self.roster.running().filter(|(rank, _)| !self.roster.members[rank].stopped);
        for (rank, exit, detail) in watchdog.check(watched, &self.capture, excused, now) {
            self.condemn(rank, exit, detail);
        }
    }

    /// Removes every file of the run but its spool, and every process that may not outlive it.
    pub fn release(&mut self, now: Instant) {
        self.stacks = None;
        self.lease_check = None;
        if self.lease.take().is_some() {
            alarm::set(None);
        }
        self.release_processes(now);
        self.roster = Default::default();
        self.pmi = None;
        self.litter.remove();
    }

    /// Whether the run is released and all of its output is in the spool.
    pub fn is_finished(&self) -> bool {
        self.pmi.is_none() && !self.capture.is_blocked()
    }
}
