//! One run on one node: brings its ranks to the state that the latest directive asks for.

mod ending;
mod leftovers;

use std::{
    io,
    os::fd::AsFd,
    rc::Rc,
    time::{Duration, Instant},
};

use forte_statemachine::{
    Abort, Directive, Exit, Leftovers as LeftoversReport, Rank, Report, RunId, Signal, Stdin,
};
use rustix::{
    event::{PollFd, PollFlags},
    process::{Pid, WaitStatus},
};

use self::leftovers::Leftovers;
use super::{
    capture::Capture,
    feed::Feed,
    launch::Launch,
    outlet::Outlet,
    program::Refusal,
    roster::{Member, Roster, State},
    stacks::Stacks,
    watchdog::Watchdog,
};
use crate::{
    node::{
        litter::Litter,
        nursery::ChildSignals,
        tree,
        wire::{FromShepherd, Order, Start, uptime},
    },
    pmi::{self, Notice},
    torch::MasterPort,
};

pub(super) struct Run {
    start: Box<Start>,
    litter: Litter,
    signals: Rc<ChildSignals>,
    roster: Roster,
    pub capture: Capture,
    pub feed: Feed,
    /// Gone once the run is released.
    pmi: Option<pmi::Server>,
    for_hub: Vec<pmi::Upstream>,
    watchdog: Option<Watchdog>,
    stacks: Option<Stacks>,
    master_port: MasterPort,
    /// Until when, by [`uptime`], ranks may run. `None` for a job with no lease.
    lease: Option<u64>,
    /// When to look at the lease again, while it has time left.
    lease_check: Option<Instant>,
    /// What has been done about the directives so far.
    stopped_by: Option<Signal>,
    grace_ends: Option<Instant>,
    signals_sent: u32,
    suspended: bool,
    leftovers: Leftovers,
    output_error: Option<String>,
}

impl Run {
    pub fn new(
        mut start: Box<Start>,
        litter: Litter,
        signals: Rc<ChildSignals>,
    ) -> io::Result<Self> {
        let now = Instant::now();
        let directive = std::mem::take(&mut start.directive);
        let assignment = &start.assignment;
        let (spec, seat) = (&assignment.spec, Rc::new(assignment.share.clone()));
        let spool = start.home.as_ref().map(|home| home.spool.clone());
        let outlet = Outlet::new(spool, start.room, spec.io.attached);
        let world = assignment.world.clone();
        let mut run = Self {
            roster: Roster::default(),
            capture: Capture::new(outlet, assignment.app_sizes != [1] || spec.parent.is_some())?,
            feed: spec.io.input.as_ref().map_or_else(Feed::default, Feed::of_whole),
            pmi: Some(pmi::Server::new(world, &seat, litter.scratch())?),
            for_hub: Vec::new(),
            watchdog: Watchdog::new(&spec.recovery, &litter, now)?,
            stacks: None,
            master_port: MasterPort::new(assignment)?,
            lease: spec.lease().map(|_| 0),
            lease_check: None,
            stopped_by: None,
            grace_ends: None,
            signals_sent: 0,
            suspended: false,
            leftovers: Leftovers::default(),
            output_error: None,
            litter,
            signals,
            start,
        };
        seat.ranks.iter().for_each(|rank| run.roster.enroll(rank, 0, seat.clone(), now));
        if run.master_port.to_report().is_some() {
            run.roster.changed(now, true);
        }
        run.obey(Order::Direct(directive), now);
        Ok(run)
    }

    pub fn id(&self) -> RunId {
        self.start.assignment.run
    }

    pub fn obey(&mut self, order: Order, now: Instant) {
        let Some(pmi) = &mut self.pmi else { return };
        match order {
            Order::Direct(directive) => {
                pmi.open_fences(directive.fences_open);
                self.follow(directive, now);
            }
            Order::Renew(until) => self.lease = self.lease.map(|before| before.max(until)),
            Order::Exchange(message) => pmi.deliver(message),
            Order::Resend => pmi.resend(),
            Order::Release => self.release(now),
        }
        self.serve_pmi(now);
    }

    fn follow(&mut self, directive: Directive, now: Instant) {
        self.roster.fences_opened(directive.fences_open);
        self.master_port.follow(&directive);
        for restart in &directive.restarts {
            let known = self.roster.members.get(&restart.rank);
            let is_next = known.is_none_or(|member| {
                member.incarnation < restart.incarnation
                    && !matches!(member.state, State::Running(_))
            });
            let seat = restart.seat.clone().map(Rc::new).or_else(|| Some(known?.seat.clone()));
            if let Some(seat) = seat.filter(|_| is_next) {
                let at = now + Duration::from(restart.delay);
                self.roster.enroll(restart.rank, restart.incarnation, seat, at);
            }
        }
        self.start.directive = directive;
    }

    /// Does whatever is due.
    pub fn advance(&mut self, now: Instant) {
        // First, so that a backlog from here on means that the ranks are being held back.
        self.capture.outlet.flush(now);
        if self.pmi.is_some() {
            self.enforce_lease(now);
            self.stop_as_directed(now);
            self.start_due(now);
            self.signal_as_directed();
            self.watch(now);
            self.tend_leftovers(now);
        }
        if self.roster.waiting().all(|(rank, _)| self.roster.members[&rank].incarnation > 0) {
            self.feed.pump();
            self.end_stalled_input(now);
        }
        self.capture.show_overdue(now);
        self.capture.outlet.flush(now);
        if self.output_error.is_none()
            && let Some(error) = self.capture.error()
        {
            self.output_error = Some(error);
            self.roster.changed(now, true);
        }
    }

    /// What a rank left running may read its input, but must not keep it from running ranks.
    fn end_stalled_input(&mut self, now: Instant) {
        let (assignment, patience) = (&self.start.assignment, self.grace());
        let is_shared = assignment.spec.io.stdin == Stdin::All;
        let others_wait = is_shared && !self.start.directive.ranks_ended && !self.suspended;
        let has_exited = |it: &Member| matches!(it.state, State::Exited { .. });
        let abandoned =
            |rank| others_wait && self.roster.members.get(&rank).is_some_and(has_exited);
        for rank in self.feed.remove_stalled(abandoned, patience, now) {
            let remark = format!(
                "on {}, ended the input of what rank {rank} left running: it read none for the \
                 --grace of {}, and other ranks were waiting",
                assignment.node, assignment.spec.ending.grace
            );
            self.capture.say(rank, &remark);
        }
    }

    /// When [`Self::advance`] next has work, if nothing happens before.
    pub fn due(&self, may_report: bool) -> Option<Instant> {
        let running = self.roster.any_running();
        let starts = self.startable().map(|(_, at)| at).filter(|_| self.may_start());
        let kills = self.roster.members.values().filter_map(|member| member.kill_at);
        let others = [
            self.roster.report_due.filter(|_| may_report && !self.withholds_report()),
            self.capture.outlet.due(),
            self.capture.due(),
            self.leftovers.due(),
            self.feed.stall_ends,
            self.stacks.as_ref().map(|stacks| stacks.deadline),
            self.watchdog.as_ref().filter(|_| running).map(|watchdog| watchdog.due),
            self.lease_check,
        ];
        others.into_iter().flatten().chain(starts).chain(kills).min()
    }

    pub fn pmi_readiness(&self) -> Option<PollFd<'_>> {
        self.pmi.as_ref().map(|pmi| PollFd::from_borrowed_fd(pmi.as_fd(), PollFlags::IN))
    }

    pub fn serve_pmi(&mut self, now: Instant) {
        let notices = self.pmi.as_mut().map(pmi::Server::poll);
        self.note(notices.unwrap_or_default(), now);
    }

    fn note(&mut self, notices: Vec<Notice>, now: Instant) {
        for notice in notices {
            match notice {
                Notice::Initialized(rank) => self.roster.initialized(rank, now),
                Notice::Fence { number, rank } => self.roster.fenced(number, rank, now),
                Notice::Finalized(rank) => self.roster.finalized(rank, now),
                Notice::Abort { rank, code, message } => {
                    let tail = self.capture.drain(rank, now);
                    let message = if message.is_empty() { tail } else { message };
                    self.roster.aborted(Abort { rank, code, message }, now);
                }
                Notice::Remark(rank, text) => self.capture.say(rank, &text),
                Notice::Cleanup(path) => self.litter.add(&path),
                Notice::Hub(message) => self.for_hub.push(message),
            }
        }
    }

    /// Takes note of the children that have ended.
    pub fn reap(&mut self, now: Instant) {
        let any_left =
            tree::reap(&self.signals.clone(), |pid, status| self.reaped(pid, status, now));
        self.leftovers.has_children = any_left;
        self.end_restart_delays(now);
    }

    fn reaped(&mut self, pid: Pid, status: WaitStatus, now: Instant) {
        let Some(rank) = self.roster.rank_of(pid) else {
            return self.stacks.iter_mut().for_each(|stacks| stacks.reaped(pid));
        };
        let signal = status.terminating_signal().and_then(|number| Signal::try_from(number).ok());
        let code = Exit::Code(status.exit_status().unwrap_or_default() as u8);
        self.exited(rank, signal.map_or(code, Exit::Signal), None, now);
    }

    fn exited(&mut self, rank: Rank, exit: Exit, cause: Option<String>, now: Instant) {
        let notices = self.pmi.as_mut().map(|pmi| pmi.rank_exited(rank));
        self.note(notices.unwrap_or_default(), now);
        let tail = self.capture.drain(rank, now);
        let failed = self.roster.exited(rank, exit, cause.unwrap_or(tail), now);
        // Otherwise a process that it left running may go on reading.
        if failed || self.roster.members.get(&rank).is_some_and(|member| member.stopped) {
            self.feed.remove(rank);
        }
        self.judge_leftovers_of(rank, failed, now);
    }

    fn lease_left(&self) -> Option<Duration> {
        self.lease.map(|until| Duration::from_millis(until.saturating_sub(uptime())))
    }

    /// Not while output is held back: each exit adds to it, so restarts would have no bound.
    fn may_start(&self) -> bool {
        let directive = &self.start.directive;
        self.pmi.is_some()
            && !directive.suspended
            && !self.master_port.is_awaited()
            && directive.stop.is_none()
            && !self.capture.is_blocked()
            && self.lease_left().is_none_or(|left| !left.is_zero())
    }

    /// The ranks that wait only for their time to start.
    fn startable(&self) -> impl Iterator<Item = (Rank, Instant)> {
        self.roster.waiting().filter(|(rank, _)| !self.leftovers.delays(*rank))
    }

    fn start_due(&mut self, now: Instant) {
        let due = self.startable().filter(|(_, at)| *at <= now);
        let due: Vec<_> = due.map(|(rank, _)| (rank, &self.roster.members[&rank])).collect();
        let wanted = !due.is_empty() && self.may_start();
        let Some(pmi) = self.pmi.as_mut().filter(|_| wanted) else { return };
        let mut launch = Launch {
            start: &self.start,
            capture: &mut self.capture,
            feed: &mut self.feed,
            pmi,
            watchdog: self.watchdog.as_ref(),
            master_port: &self.master_port,
        };
        self.leftovers.expect();
        for (rank, outcome) in launch.start_all(&due) {
            match outcome {
                Ok(pid) => self.roster.started(rank, pid, now),
                Err(Refusal(exit, cause)) => self.exited(rank, exit, Some(cause), now),
            }
        }
        // Ranks that are already gone can share the report of their start.
        self.reap(now);
    }

    fn signal_as_directed(&mut self) {
        let directive = &self.start.directive;
        for order in &directive.signals {
            if order.serial > self.signals_sent {
                self.signals_sent = order.serial;
                let aimed = self.roster.running().filter(|(rank, _)| order.ranks.contains(*rank));
                aimed.for_each(|(_, pid)| tree::signal_group(pid, order.signal.number()));
            }
        }
        // Suspended ranks may outlast their lease, but then go on only once it is renewed.
        let lapsed = self.suspended && self.lease_left() == Some(Duration::ZERO);
        let suspended = (directive.suspended || lapsed) && directive.stop.is_none();
        if std::mem::replace(&mut self.suspended, suspended) != suspended {
            // SIGTSTP could be ignored or discarded.
            let signal = if suspended { libc::SIGSTOP } else { libc::SIGCONT };
            let leaders = self.roster.running().map(|(_, pid)| pid);
            let groups = tree::descendants().filter_map(|process| Pid::from_raw(process.group));
            leaders.chain(groups).for_each(|group| tree::signal_group(group, signal));
        }
    }

    /// Asks for everything to be said again, for an agent that has just adopted this run.
    pub fn repeat_news(&mut self, now: Instant) {
        self.roster.changed(now, true);
        self.capture.outlet.repeat_news();
    }

    /// Messages that cannot be merged, and so cannot wait.
    pub fn take_exchanges(&mut self) -> impl Iterator<Item = FromShepherd> + use<> {
        std::mem::take(&mut self.for_hub).into_iter().map(FromShepherd::Exchange)
    }

    /// What has changed since the agent was last told.
    pub fn take_news(&mut self, now: Instant) -> impl Iterator<Item = FromShepherd> + use<> {
        let mut news = self.capture.outlet.take_news();
        news.extend(self.feed.news.take().map(FromShepherd::Fed));
        if !self.withholds_report() && self.roster.report_due.take_if(|due| *due <= now).is_some() {
            news.push(FromShepherd::Report(self.report()));
        }
        news.into_iter()
    }

    fn report(&self) -> Report {
        let leftovers = self.leftovers.reported;
        let may_write = self.roster.any_running() || leftovers == Some(LeftoversReport::Running);
        Report {
            master_port: self.master_port.to_report(),
            leftovers,
            output_bytes: (!may_write).then(|| self.capture.outlet.size()),
            output_error: self.output_error.clone(),
            ..self.roster.report()
        }
    }

    /// A job must not succeed before its output is stored, so its last exit waits for that.
    fn withholds_report(&self) -> bool {
        self.capture.outlet.awaits_room() && !self.roster.any_running() && self.stopped_by.is_none()
    }
}
