//! A head for one term: the real decisions, fed as `head.rs` and `serve.rs` feed them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use forte_statemachine::{Fact, Registration, Time};

use super::{Bug, Host, Log, NODE_TIMEOUT, Replica, World};
use crate::{
    head::{
        inbox::{Inbox, Taken},
        liveness::{self, Liveness},
        orders::{self, Orders},
        schedule::{self, Schedule},
    },
    node::LinkId,
    pmi,
    protocol::{FromAgent, ToAgent},
};

pub struct Leader {
    pub term: u64,
    replica: Replica,
    inbox: Inbox,
    schedule: Schedule,
    liveness: Liveness,
    sessions: BTreeMap<usize, Session>,
    /// The entry that it waits for, and when that reaches the log.
    proposal: Option<(u64, Vec<Fact>, Taken)>,
}

struct Session {
    link: LinkId,
    agent: Registration,
    orders: Orders,
    heard: bool,
}

const TIMEOUT: Duration = Duration::from_millis(NODE_TIMEOUT);

impl Leader {
    pub fn new(term: u64, replica: Replica) -> Self {
        let (inbox, schedule, sessions, proposal) = Default::default();
        Self {
            term,
            replica,
            inbox,
            schedule,
            liveness: Liveness::new(TIMEOUT),
            sessions,
            proposal,
        }
    }

    /// A deposed head goes on deciding from a stale state, but passes no barrier.
    pub fn step(&mut self, leads: bool, log: &mut Log, hosts: &mut [Host], world: &mut World) {
        self.await_proposal(log, world);
        if leads {
            self.replica.catch_up(log);
        }
        for (index, host) in hosts.iter_mut().enumerate() {
            self.serve(leads, index, host, world);
        }
        let period = liveness::heartbeat(TIMEOUT);
        if leads && world.now.is_multiple_of(period.as_millis() as u64) {
            let elapsed =
                if world.has(Bug::HeadCountsSilenceTooFast) { 4 * period } else { period };
            self.inbox.judge(self.liveness.tick(&self.replica.state, elapsed, |node| {
                let mut sessions = self.sessions.values_mut();
                let own = sessions.find(|session| session.agent.epoch == node.agent.epoch);
                own.is_some_and(|session| std::mem::take(&mut session.heard))
            }));
        }
        if self.proposal.is_none() {
            self.propose(world);
        }
    }

    fn await_proposal(&mut self, log: &mut Log, world: &mut World) {
        let Some((_, facts, taken)) = self.proposal.take_if(|(at, ..)| *at <= world.now) else {
            return;
        };
        // A proposal that times out may or may not have been committed.
        let timed_out = world.fault(15);
        if !timed_out || world.fault(2) {
            log.append(facts, world);
        }
        if timed_out {
            self.schedule = Schedule::default();
            if !world.has(Bug::HeadDropsUnloggedReports) {
                self.inbox.put_back(taken);
            }
        }
    }

    fn propose(&mut self, world: &mut World) {
        let (state, now, mut facts) = (&self.replica.state, Time(world.now), Vec::new());
        if self.schedule.is_stale(state, now) {
            facts = self.schedule.plan(state, now, true);
        }
        let taken = self.inbox.take(usize::MAX);
        facts.extend(schedule::overdue(state, now).chain(taken.facts(state)));
        if !facts.is_empty() {
            self.proposal = Some((world.arrival(), facts, taken));
        }
    }

    fn serve(&mut self, leads: bool, index: usize, host: &mut Host, world: &mut World) {
        let state = &self.replica.state;
        self.sessions.retain(|at, session| *at != index || host.link(session.link).is_some());
        if leads
            && !self.sessions.contains_key(&index)
            && let Some((link, agent)) = host.dial(world.now)
        {
            let orders = Orders::new(agent.clone());
            let lead =
                orders.lead(state, self.term, Vec::new(), liveness::heartbeat(TIMEOUT).into());
            host.link(link).unwrap().down.send(lead, world);
            self.sessions.insert(index, Session { link, agent, orders, heard: false });
        }
        let is_reachable = host.is_reachable(world.now);
        let Some(session) = self.sessions.get_mut(&index) else { return };
        let link = host.link(session.link).unwrap();

        let equip = |job: &_| (Arc::new(pmi::World::of(job, state)), "token".into());
        for order in session.orders.update(state, equip) {
            link.down.send(order, world);
        }
        while is_reachable && let Some(message) = link.up.receive(world.now) {
            session.heard = true;
            match message {
                FromAgent::Heartbeat(_) if !state.has_joined(&session.agent) => {
                    self.inbox.join(session.agent.clone());
                }
                FromAgent::Heartbeat(sent) if leads => {
                    link.down
                        .send(ToAgent::Renew(sent, orders::renewals(state, &session.agent)), world);
                }
                FromAgent::Report(run, report) => {
                    self.inbox.report(run, session.agent.spec.name.clone(), report);
                }
                _ => {}
            }
        }
    }
}
