//! What becomes of the processes that ranks leave running.
//!
//! | When | Then |
//! |---|---|
//! | A rank fails, is cancelled or is to restart | Its own are removed |
//! | Any other rank exits | They run on, until every rank of the job has exited |
//! | Every rank has exited | Those that hold the output get the grace, and are then removed |
//! | And then | The rest are kept if the job is standalone and has not failed, or else removed |
//! | The job is stopped | All are removed, once the ranks on this node have gone |
//!
//! A filter, which may have the ranks' output inside it, always gets the whole grace. If it is
//! then killed, the job cannot succeed.
//!
//! A [`Removal`] names every process that it signals. A job that leaves nothing never reads `/proc`.

mod removal;

use std::time::{Duration, Instant};

use forte_statemachine::{Leftovers as Reported, Rank, Signal};

use self::removal::{Reason, Removal, Round, Scope, Survey};
use super::Run;
use crate::node::{shepherd::inspect, tree, wire::FromShepherd};

/// From SIGTERM to SIGKILL, for a process that has had the grace or needs none. It is also how
/// long a filter has to finish after the grace, once its writers have been killed.
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// A slow reader pauses the grace only until this much more has been written, or else a process
/// that writes without end would hardly use any of it.
const EXCUSED_BYTES: u64 = 4 << 20;

#[derive(Debug, Default)]
pub(super) struct Leftovers {
    /// Whether the shepherd had any child left when it last reaped.
    pub has_children: bool,
    /// What the agent is told.
    pub reported: Option<Reported>,
    phase: Phase,
    removals: Vec<Removal>,
    has_lost_output: bool,
    /// Since when the job has been suspended or held back by a reader, which uses up no grace.
    paused: Option<Instant>,
    /// The size of the output when every rank had exited.
    final_size: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    /// Nothing is running.
    #[default]
    Empty,
    /// Ranks are running, here or on another node.
    Waiting,
    /// Every rank has exited, and the output may stay open until then.
    Grace(Instant),
    /// The grace is over, and the output is still open.
    RemovingHolders,
    /// The output is closed, and the rest may not outlive the job.
    Removing,
    /// The job is being stopped.
    Stopping,
    /// What is running has let go of the output, and may outlive the job.
    Kept,
}

impl Leftovers {
    /// Ranks are about to start.
    pub fn expect(&mut self) {
        (self.phase, self.has_children) = (Phase::Waiting, true);
    }

    /// When [`Run::tend_leftovers`] next has work, if nothing happens before.
    pub fn due(&self) -> Option<Instant> {
        let grace = if let Phase::Grace(ends) = self.phase { Some(ends) } else { None };
        self.removals.iter().map(Removal::due).chain(grace).min().filter(|_| self.paused.is_none())
    }

    /// Whether `rank` must not start yet, since what its last incarnation left is still running.
    pub fn delays(&self, rank: Rank) -> bool {
        self.removals.iter().any(|removal| removal.delays() == Some(rank))
    }

    fn set_paused(&mut self, is_paused: bool, now: Instant) {
        if is_paused {
            self.paused.get_or_insert(now);
        } else if let Some(pause) = self.paused.take().map(|since| now - since) {
            self.removals.iter_mut().for_each(|removal| removal.postpone(pause));
            if let Phase::Grace(ends) = &mut self.phase {
                *ends += pause;
            }
        }
    }
}

impl Run {
    /// Plans the removal of what a rank that has just exited left, unless that may run on.
    pub(super) fn judge_leftovers_of(&mut self, rank: Rank, failed: bool, now: Instant) {
        let Some(member) = self.roster.members.get(&rank) else { return };
        let Some(leader) = member.pid.filter(|_| self.stopped_by.is_none()) else { return };
        let assignment = &self.start.assignment;
        let app = assignment.spec.apps.get(assignment.world.app_of(rank) as usize);
        let restart = app.map(|app| app.restart).unwrap_or_default();
        let (signal, grace) = (assignment.spec.ending.signal, self.grace());
        let (reason, signal) = if member.stopped {
            (Reason::RankCancelled, signal)
        } else if restart.continuous || failed && restart != Default::default() {
            // Its next incarnation must not meet this one's children.
            (Reason::RankRestarts, Signal::KILL)
        } else if failed {
            (Reason::RankFailed, signal)
        } else {
            return;
        };
        let scope = Scope::Rank { rank, incarnation: member.incarnation, leader };
        self.leftovers.removals.push(Removal::new(scope, reason, signal, now, now + grace));
    }

    /// Lets the ranks restart whose leftovers have all gone. Call it when a child has ended.
    pub(super) fn end_restart_delays(&mut self, now: Instant) {
        let removals = &mut self.leftovers.removals;
        // One that is due is about to look for itself.
        let is_waiting = |removal: &Removal| removal.delays().is_some() && removal.due() > now;
        if removals.iter().any(is_waiting) {
            let survey = Survey::new(&self.roster, &self.capture, &self.feed);
            removals.retain(|removal| !is_waiting(removal) || removal.has_targets(&survey));
        }
    }

    /// Does whatever is due.
    pub(super) fn tend_leftovers(&mut self, now: Instant) {
        if self.leftovers.phase == Phase::Empty {
            return;
        }
        self.pause_if_held_up(now);
        if self.is_empty() {
            self.leftovers.removals.clear();
        }
        let is_vacant = !self.roster.any_running();
        if is_vacant && !self.is_empty() {
            self.plan_for_vacant_node(now);
        }
        if self.leftovers.due().is_some_and(|due| due <= now) {
            self.advance_removals(now);
            self.pause_if_held_up(now);
        }
        if is_vacant {
            self.settle(now);
            self.report_leftovers(now);
        }
    }

    fn pause_if_held_up(&mut self, now: Instant) {
        if !self.start.directive.ranks_ended || self.stopped_by.is_some() {
            return self.leftovers.set_paused(false, now);
        }
        let size = self.capture.outlet.size();
        let written = size - *self.leftovers.final_size.get_or_insert(size);
        // A filter whose writers have gone has only so much to pass on.
        let is_excused = written <= EXCUSED_BYTES
            || self.leftovers.removals.iter().any(Removal::has_only_filters);
        self.leftovers.set_paused(self.suspended || self.capture.is_blocked() && is_excused, now);
    }

    /// Whether nothing is left. A process that is no descendant can hold the output too, as the
    /// master of a shared ssh connection does.
    fn is_empty(&self) -> bool {
        !self.leftovers.has_children && (!self.capture.is_open() || self.stopped_by.is_some())
    }

    fn plan_for_vacant_node(&mut self, now: Instant) {
        if self.lease_left() == Some(Duration::ZERO) && !self.suspended {
            return self.kill_all(Reason::LeaseExpired, now);
        }
        if self.stopped_by == Some(Signal::KILL) {
            return self.kill_all(Reason::JobStopped, now);
        }
        if let Some(grace_ends) = self.grace_ends {
            if self.leftovers.phase != Phase::Stopping {
                let (why, signal) = (Reason::JobStopped, Signal::TERM);
                self.leftovers.phase = Phase::Stopping;
                self.leftovers.removals.push(Removal::new(
                    Scope::All,
                    why,
                    signal,
                    now,
                    grace_ends,
                ));
            }
            return;
        }
        if self.leftovers.phase == Phase::Waiting && self.start.directive.ranks_ended {
            self.leftovers.phase = Phase::Grace(now + self.grace());
            // A pause counts from here.
            self.leftovers.paused = self.leftovers.paused.and(Some(now));
        }
        let Phase::Grace(ends) = self.leftovers.phase else { return };
        if !self.capture.is_open() {
            self.remove_unless_kept(now, ends);
        } else if ends <= now && self.leftovers.paused.is_none() {
            let filters_end = now + 2 * self.grace().min(LAST_CHANCE);
            self.remove(
                Phase::RemovingHolders,
                Scope::Holders,
                Reason::GraceOver,
                now,
                filters_end,
            );
        }
    }

    /// Decides on the processes that do not hold the output. A filter may be writing to a file.
    fn remove_unless_kept(&mut self, now: Instant, grace_ends: Instant) {
        if self.start.directive.failed {
            self.remove(Phase::Removing, Scope::All, Reason::JobFailed, now, grace_ends);
        } else if self.start.home.is_some() {
            self.remove(Phase::Removing, Scope::All, Reason::OnCluster, now, grace_ends);
        } else {
            self.leftovers.phase = Phase::Kept;
        }
    }

    /// Gives the processes in `scope` their last chance, and filters until `filters_end`.
    fn remove(
        &mut self,
        next: Phase,
        scope: Scope,
        why: Reason,
        now: Instant,
        filters_end: Instant,
    ) {
        let kill_at = now + self.grace().min(LAST_CHANCE);
        let filter_time = filters_end.saturating_duration_since(kill_at);
        let removal = Removal::new(scope, why, Signal::TERM, now, kill_at);
        self.leftovers.phase = next;
        self.leftovers.removals.push(removal.with_filter_time(filter_time));
    }

    fn advance_removals(&mut self, now: Instant) {
        let survey = Survey::new(&self.roster, &self.capture, &self.feed);
        let mut round = Round::default();
        self.leftovers.removals.retain_mut(|removal| removal.advance(&survey, &mut round, now));
        self.leftovers.has_lost_output |= round.loses_output(&self.capture);

        let assignment = &self.start.assignment;
        let any_rank = self.roster.members.keys().next().copied().unwrap_or_default();
        for (rank, remark) in round.carry_out(&assignment.spec, &self.capture) {
            self.capture
                .say(rank.unwrap_or(any_rank), &format!("on {}, {remark}", assignment.node));
        }
    }

    /// Takes the steps that follow from removals having ended, on a node with no rank running.
    fn settle(&mut self, now: Instant) {
        let Leftovers { phase, removals, .. } = &mut self.leftovers;
        if *phase == Phase::RemovingHolders
            && !(self.capture.is_open() && removals.iter().any(Removal::is_of_holders))
        {
            removals.retain(|removal| !removal.is_of_holders());
            self.capture.close(now);
            self.remove_unless_kept(now, now);
        }
        let Leftovers { phase, removals, .. } = &mut self.leftovers;
        if *phase == Phase::Kept && !removals.is_empty() {
            let survey = Survey::new(&self.roster, &self.capture, &self.feed);
            removals.retain(|removal| removal.has_targets(&survey));
        }
        let has_killed_all =
            matches!(phase, Phase::Removing | Phase::Stopping) && removals.is_empty();
        if has_killed_all || self.is_empty() {
            self.sweep(now);
        }
    }

    /// Tells the agent whether the job has to wait for this node, which has no rank running.
    fn report_leftovers(&mut self, now: Instant) {
        let Leftovers { phase, removals, reported, has_lost_output, .. } = &mut self.leftovers;
        let news = match phase {
            Phase::Empty | Phase::Kept if removals.is_empty() && *has_lost_output => {
                Some(Reported::OutputLost)
            }
            Phase::Empty | Phase::Kept if removals.is_empty() => {
                reported.and(Some(Reported::Settled))
            }
            _ => Some(Reported::Running),
        };
        if std::mem::replace(reported, news) != news {
            self.roster.changed(now, true);
        }
    }

    /// Kills every process that may not outlive the run.
    pub(super) fn release_processes(&mut self, now: Instant) {
        let Leftovers { phase, removals, .. } = &self.leftovers;
        let may_outlive = *phase == Phase::Kept && removals.is_empty() && self.stopped_by.is_none();
        if *phase != Phase::Empty && !may_outlive {
            self.kill_all(Reason::GivenUp, now);
        }
    }

    /// Whether processes outlive the released run, and may outlive the job.
    pub fn is_keeping(&self) -> bool {
        self.leftovers.phase == Phase::Kept && self.leftovers.has_children
    }

    /// Tells the agent what is left of the released run.
    pub fn last_message(&self) -> FromShepherd {
        if self.is_keeping() {
            let names = inspect::describe(&Vec::from_iter(tree::descendants()));
            FromShepherd::Keeping(names.unwrap_or_else(|| "processes that cannot be named".into()))
        } else if self.leftovers.has_children {
            FromShepherd::Unusable
        } else {
            FromShepherd::Idle
        }
    }

    fn kill_all(&mut self, reason: Reason, now: Instant) {
        self.leftovers.removals = vec![Removal::new(Scope::All, reason, Signal::KILL, now, now)];
        self.advance_removals(now);
        self.roster.running().for_each(|(_, pid)| tree::signal_group(pid, libc::SIGKILL));
        self.sweep(now);
    }

    /// Waits until the processes that were killed are gone, and catches any that they forked.
    fn sweep(&mut self, now: Instant) {
        if self.leftovers.has_children {
            tree::sweep(|_| false);
            self.leftovers.has_children = tree::reap(&self.signals, |_, _| {});
        }
        self.leftovers.phase = Phase::Empty;
        self.leftovers.removals.clear();
        self.capture.close(now);
    }

    pub(super) fn grace(&self) -> Duration {
        self.start.assignment.spec.ending.grace.into()
    }
}
