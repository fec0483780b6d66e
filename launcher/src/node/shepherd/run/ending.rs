//! Every way in which a shepherd ends ranks, and the removal of what they leave behind.

use std::time::{Duration, Instant};

use forte_statemachine::{Exit, Rank, Signal};
use rustix::process::kill_process;

use super::{Run, Stacks, State};
use crate::node::{shepherd::alarm, tree};

/// How long a background process may go on writing after the last rank has exited by itself.
const LAST_WORDS: Duration = Duration::from_millis(250);

/// A machine's sleep stops timers but not a lease, so look at least this often.
const LEASE_CHECK: Duration = Duration::from_secs(1);

/// Whether the ranks have descendants that are still alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Leftovers {
    None,
    Possible,
    /// The ranks are gone, and the rest have until then.
    Lingering(Instant),
}

impl Leftovers {
    pub fn deadline(self) -> Option<Instant> {
        match self {
            Self::Lingering(deadline) => Some(deadline),
            _ => None,
        }
    }
}

impl Run {
    pub(super) fn stop_as_directed(&mut self, now: Instant) {
        let (spec, directive) = (self.start.assignment.spec.clone(), &self.start.directive);
        let (stop, cancelled) = (directive.stop, directive.cancelled.clone());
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
                self.stop_ranks(|_| true, stop.signal, now);
            }
        }
        for member in self.roster.members.values_mut() {
            if let State::Running(pid) = member.state
                && member.kill_at.take_if(|at| *at <= now).is_some()
            {
                tree::signal_group(pid, libc::SIGKILL);
            }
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
                    member.kill_at = Some(kill_at);
                    self.grace_ends = Some(kill_at);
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

    /// Whether the last exit is being kept from the agent until nothing is left behind.
    pub(super) fn is_lingering(&self) -> bool {
        self.leftovers.deadline().is_some()
    }

    /// Once the ranks are gone, gives what they left running a short while, and then removes it.
    ///
    /// In a job that is being stopped, that is the rest of the grace period: a wrapper script dies
    /// at once, while the program under it may still be saving its work.
    pub(super) fn clear_leftovers(&mut self, now: Instant) {
        if self.roster.any_running() || self.leftovers == Leftovers::None {
            return;
        }
        let grace = self.stopped_by.zip(self.grace_ends);
        if self.leftovers == Leftovers::Possible {
            if let Some((signal, _)) = grace {
                let signalled = |it: &tree::Process| {
                    self.roster.has_group(it.group) && !it.ignores(signal.number())
                };
                for process in tree::descendants().filter(|process| !signalled(process)) {
                    let _ = kill_process(process.pid, rustix::process::Signal::TERM);
                }
            }
            let deadline = grace.map_or(now + LAST_WORDS, |(_, deadline)| deadline);
            self.leftovers = Leftovers::Lingering(
                deadline.min(now + self.lease_left().unwrap_or(deadline - now)),
            );
        }
        let is_silent = grace.is_none() && !self.capture.is_open();
        if is_silent
            || self.stopped_by == Some(Signal::KILL)
            || self.leftovers.deadline() <= Some(now)
        {
            self.sweep(now);
        }
    }

    fn sweep(&mut self, now: Instant) {
        if std::mem::replace(&mut self.leftovers, Leftovers::None) != Leftovers::None {
            tree::sweep(|_| false);
        }
        self.capture.close(now);
    }

    /// Removes every process and file of the run but its spool.
    pub fn release(&mut self, now: Instant) {
        self.stacks = None;
        self.roster.running().for_each(|(_, pid)| tree::signal_group(pid, libc::SIGKILL));
        self.lease_check = None;
        if self.lease.take().is_some() {
            alarm::set(None);
        }
        self.sweep(now);
        self.roster = Default::default();
        self.pmi = None;
        self.litter.remove();
    }

    /// Whether the run is released and all of its output is in the spool.
    pub fn is_finished(&self) -> bool {
        self.pmi.is_none() && !self.capture.is_blocked()
    }
}
