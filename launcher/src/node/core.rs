//! An agent's decisions, with no clock or I/O: messages in, [`Effect`]s out.
//!
//! The core starts each run at most once, obeys only the newest leader, and tells each new leader
//! everything. Whoever drives it carries out the effects in order.

use std::collections::{BTreeMap, BTreeSet};

use forte_statemachine::{Directive, JobId, NodeName, Report, RunId, Span};

use super::{Call, Order};
use crate::{
    pmi,
    protocol::{Assignment, EndedJobs, FromAgent, Lead, ToAgent},
};

/// How many released runs are remembered, in case an assignment is repeated or overtaken.
const REMEMBERED: usize = 1024;

/// Tells an agent's links apart. A new connection has a new number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(pub u64);

/// Something for an agent to do.
#[derive(Debug)]
pub enum Effect {
    /// Send this to a server.
    Send(LinkId, FromAgent),
    /// Record the leader's term, so that a restart does not forget it, and dial its servers.
    Follow(Lead),
    /// Record the run, and only then give it to a shepherd.
    Start(Box<Assignment>, Directive),
    /// Pass this on to the run's shepherd.
    Tell(RunId, Order),
    /// Erase the record of the run.
    Forget(RunId),
    /// Answer this call, now or later.
    Serve(LinkId, u64, Call),
    /// Delete the output that may go now that these jobs have ended.
    Ended(EndedJobs),
    /// Exit: another agent has this name.
    Resign(NodeName),
}

/// What an agent knows.
#[derive(Debug, Default)]
pub struct Core {
    term: u64,
    leader: Option<(LinkId, Span)>,
    last_heartbeat: u64,
    runs: BTreeMap<RunId, Run>,
    forgotten: BTreeSet<RunId>,
    effects: Vec<Effect>,
}

#[derive(Debug, Default)]
struct Run {
    report: Report,
    lease: Option<Span>,
    released: bool,
}

impl Core {
    /// An agent with this on record. Each run's shepherd then either reports or is found gone.
    pub fn new(term: u64, runs: impl IntoIterator<Item = RunId>) -> Self {
        let runs = runs.into_iter().map(|run| (run, Run::default())).collect();
        Self { term, runs, ..Self::default() }
    }

    /// What has to be done since this was last asked.
    pub fn effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// A server has said something. `now` is in milliseconds, by a clock that never steps.
    pub fn receive(&mut self, link: LinkId, message: ToAgent, now: u64) {
        match message {
            ToAgent::Call(number, call) => self.effects.push(Effect::Serve(link, number, call)),
            ToAgent::NameTaken(name) => self.effects.push(Effect::Resign(name)),
            ToAgent::Lead(lead) if lead.term >= self.term => self.follow(link, lead, now),
            ToAgent::Lead(_) | ToAgent::Succeeded => {}
            _ if self.leader.is_none_or(|(leader, _)| leader != link) => {}
            ToAgent::Assign(assignment, directive) => self.assign(assignment, directive, now),
            ToAgent::Direct(run, directive) => self.tell(run, Order::Direct(directive)),
            ToAgent::Exchange { run, message } => self.tell(run, Order::Exchange(message)),
            ToAgent::Ended(jobs) => self.effects.push(Effect::Ended(jobs)),
            ToAgent::Release(run) => self.release(run),
            ToAgent::Renew(sent, runs) => {
                for run in runs {
                    if let Some(lease) = self.runs.get(&run).and_then(|run| run.lease) {
                        self.tell(run, Order::Renew(sent.min(now) + lease.as_millis()));
                    }
                }
            }
        }
    }

    /// A link has ended.
    pub fn unlinked(&mut self, link: LinkId) {
        self.leader.take_if(|(leader, _)| *leader == link);
    }

    /// A shepherd has sent its run's report.
    pub fn reported(&mut self, run: RunId, report: Report) {
        if let Some(known) = self.runs.get_mut(&run) {
            known.report = report;
            self.send_report(run);
        }
    }

    /// A shepherd's PMI server has something for the hub.
    pub fn exchanged(&mut self, run: RunId, message: pmi::Upstream) {
        self.send(FromAgent::Exchange { run, message });
    }

    /// Asks the leader, if there is one, which of these jobs have ended.
    pub fn ask_which_ended(&mut self, jobs: Vec<JobId>) {
        self.send(FromAgent::WhichEnded(jobs));
    }

    /// A run no longer has a shepherd, because that has finished, died or never came to be.
    pub fn unattended(&mut self, run: RunId) {
        match self.runs.get_mut(&run) {
            Some(Run { released: true, .. }) => self.forget(run),
            Some(known) => {
                known.report.lost = true;
                self.send_report(run);
            }
            None => {}
        }
    }

    /// When [`Self::tick`] next has work.
    pub fn next_tick(&self) -> Option<u64> {
        let (_, heartbeat) = self.leader?;
        let leases = self.runs.values().filter_map(|run| Some(run.lease?.as_millis() / 4));
        Some(self.last_heartbeat + leases.fold(heartbeat.as_millis(), u64::min).max(1))
    }

    /// Time has passed.
    pub fn tick(&mut self, now: u64) {
        if self.next_tick().is_some_and(|due| due <= now) {
            self.beat(now);
        }
    }

    fn beat(&mut self, now: u64) {
        self.last_heartbeat = now;
        self.send(FromAgent::Heartbeat(now));
    }

    fn follow(&mut self, link: LinkId, lead: Lead, now: u64) {
        (self.term, self.leader) = (lead.term, Some((link, lead.heartbeat)));
        let wanted: BTreeSet<_> = lead.runs.iter().copied().collect();
        self.effects.push(Effect::Follow(lead));
        self.beat(now);
        for run in self.runs.keys().copied().collect::<Vec<_>>() {
            if wanted.contains(&run) {
                self.send_report(run);
                self.tell(run, Order::Resend);
            } else {
                self.release(run);
            }
        }
    }

    fn assign(&mut self, assignment: Box<Assignment>, directive: Directive, now: u64) {
        let (run, lease) = (assignment.run, assignment.spec.lease());
        match self.runs.get_mut(&run) {
            Some(known) if !known.released => {
                known.lease = lease;
                self.tell(run, Order::Direct(directive));
            }
            None if !self.forgotten.contains(&run) => {
                self.runs.insert(run, Run { lease, ..Run::default() });
                self.effects.push(Effect::Start(assignment, directive));
            }
            // It has been here, and nothing may start twice.
            _ => {
                return self
                    .send(FromAgent::Report(run, Report { lost: true, ..Report::default() }));
            }
        }
        if lease.is_some() {
            self.beat(now);
        }
    }

    fn release(&mut self, run: RunId) {
        self.tell(run, Order::Release);
        match self.runs.get_mut(&run) {
            Some(known) if known.report.lost => self.forget(run),
            Some(known) => (known.released, known.lease) = (true, None),
            None => {}
        }
    }

    fn forget(&mut self, run: RunId) {
        self.runs.remove(&run);
        if self.forgotten.len() == REMEMBERED {
            self.forgotten.pop_first();
        }
        self.forgotten.insert(run);
        self.effects.push(Effect::Forget(run));
    }

    fn tell(&mut self, run: RunId, order: Order) {
        if self.runs.get(&run).is_some_and(|run| !run.released && !run.report.lost) {
            self.effects.push(Effect::Tell(run, order));
        }
    }

    fn send_report(&mut self, run: RunId) {
        let news = self.runs.get(&run).filter(|it| !it.released && it.report != Report::default());
        if let Some(known) = news {
            self.send(FromAgent::Report(run, known.report.clone()));
        }
    }

    fn send(&mut self, message: FromAgent) {
        self.effects.extend(self.leader.map(|(link, _)| Effect::Send(link, message)));
    }
}
