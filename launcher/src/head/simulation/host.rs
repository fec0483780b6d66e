//! A node: the real agent's core, with shepherds whose ranks are only records.

use std::{collections::BTreeMap, net::Ipv4Addr};

use forte_statemachine::{
    Directive, Exit, Exited, Rank, RankSet, Registration, Report, RunId, Started,
    placement::NodeSpec,
};
use uuid::Uuid;

use super::{Bug, Wire, World, referee::Process};
use crate::{
    node::{Core, Effect, LinkId, Order},
    protocol::{Assignment, FromAgent, ToAgent},
};

pub struct Link {
    pub down: Wire<ToAgent>,
    pub up: Wire<FromAgent>,
}

pub struct Host {
    agent: Registration,
    core: Core,
    links: BTreeMap<LinkId, Link>,
    links_made: u64,
    /// The agent's ledger: the newest term, and the runs on record.
    recorded: (u64, Vec<RunId>),
    shepherds: BTreeMap<RunId, Shepherd>,
    cut_until: u64,
    /// When an agent that is down starts again.
    restart_at: Option<u64>,
}

impl Host {
    pub fn new(index: usize) -> Self {
        let (spec, epoch) =
            (NodeSpec::new(format!("n{index}"), 2), Uuid::from_u64_pair(index as u64, 0));
        let agent = Registration {
            spec,
            epoch,
            pid: 1,
            address: Ipv4Addr::LOCALHOST.into(),
            fabric: false,
        };
        let (core, links, links_made, recorded, shepherds, cut_until, restart_at) =
            Default::default();
        Self { agent, core, links, links_made, recorded, shepherds, cut_until, restart_at }
    }

    pub fn is_idle(&self) -> bool {
        self.shepherds.is_empty()
    }

    pub fn is_reachable(&self, now: u64) -> bool {
        self.restart_at.is_none() && now >= self.cut_until
    }

    pub fn dial(&mut self, now: u64) -> Option<(LinkId, Registration)> {
        self.is_reachable(now).then(|| {
            self.links_made += 1;
            let link = Link { down: Wire(Default::default()), up: Wire(Default::default()) };
            self.links.insert(LinkId(self.links_made), link);
            (LinkId(self.links_made), self.agent.clone())
        })
    }

    pub fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(&id)
    }

    pub fn step(&mut self, world: &mut World) {
        self.suffer(world);
        if self.restart_at.take_if(|at| *at <= world.now).is_some() {
            self.restart(world);
        }
        for (run, shepherd) in &mut self.shepherds {
            shepherd.step(world);
            if self.restart_at.is_none() && std::mem::take(&mut shepherd.has_news) {
                self.core.reported(*run, shepherd.report(world));
            }
        }
        if self.is_reachable(world.now) {
            for (id, link) in &mut self.links {
                while let Some(message) = link.down.receive(world.now) {
                    self.core.receive(*id, message, world.now);
                }
            }
        }
        self.core.tick(world.now);
        while let effects = self.core.effects()
            && !effects.is_empty()
        {
            effects.into_iter().for_each(|effect| self.carry_out(effect, world));
        }
    }

    fn suffer(&mut self, world: &mut World) {
        if world.fault(250) {
            self.cut_until = world.now + world.roll(9000);
        }
        if world.fault(100) {
            std::mem::take(&mut self.links).into_keys().for_each(|id| self.core.unlinked(id));
        }
        if let Some(run) = self.shepherds.keys().next().copied().filter(|_| world.fault(400)) {
            self.end_shepherd(run, world);
        }
        let reboots = world.fault(600);
        if reboots {
            self.shepherds
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|run| self.end_shepherd(run, world));
            self.recorded = Default::default();
            if !world.has(Bug::AgentKeepsItsEpochOverAReboot) {
                self.agent.epoch = Uuid::from_u128(self.agent.epoch.as_u128() + 1);
            }
        }
        if reboots || world.fault(200) {
            (self.core, self.links) = Default::default();
            self.restart_at = Some(world.now + world.roll(3000));
        }
    }

    fn restart(&mut self, world: &World) {
        if world.has(Bug::AgentForgetsItsRuns) {
            self.recorded.1.clear();
        }
        self.agent.pid += 1;
        self.core = Core::new(self.recorded.0, self.recorded.1.clone());
        for run in &self.recorded.1 {
            match self.shepherds.get_mut(run) {
                Some(shepherd) => shepherd.has_news = true,
                None => self.core.unattended(*run),
            }
        }
    }

    fn end_shepherd(&mut self, run: RunId, world: &mut World) {
        if let Some(mut shepherd) = self.shepherds.remove(&run) {
            shepherd.end(|_, _| true, Exit::Lost, false, world);
            self.core.unattended(run);
        }
    }

    fn carry_out(&mut self, effect: Effect, world: &mut World) {
        match effect {
            Effect::Send(id, message) => {
                if let Some(link) = self.links.get_mut(&id) {
                    link.up.send(message, world);
                }
            }
            Effect::Follow(lead) => self.recorded.0 = lead.term,
            Effect::Start(assignment, directive) => {
                self.recorded.1.push(assignment.run);
                self.shepherds.insert(assignment.run, Shepherd::new(&assignment, directive));
            }
            Effect::Tell(run, Order::Release) => self.end_shepherd(run, world),
            Effect::Tell(run, order) => match (self.shepherds.get_mut(&run), order) {
                (Some(shepherd), Order::Direct(directive)) => shepherd.directive = directive,
                (Some(Shepherd { lease: Some(lease), .. }), Order::Renew(until)) => {
                    *lease = until.max(*lease);
                }
                _ => {}
            },
            Effect::Forget(run) => self.recorded.1.retain(|known| *known != run),
            Effect::Serve(..) | Effect::Ended(_) | Effect::Resign(_) => {}
        }
    }
}

struct Shepherd {
    run: RunId,
    is_mpi: bool,
    /// The steps that a rank takes on average. Some jobs must outlast a lease.
    lifetime: u64,
    directive: Directive,
    lease: Option<u64>,
    ranks: BTreeMap<Rank, Member>,
    has_news: bool,
}

#[derive(Default)]
struct Member {
    incarnation: u32,
    started: bool,
    in_fence: bool,
    exit: Option<(Exit, bool)>,
}

impl Shepherd {
    fn new(assignment: &Assignment, directive: Directive) -> Self {
        Self {
            run: assignment.run,
            is_mpi: *assignment.spec.apps[0].argv[0] == *"mpi",
            lifetime: if assignment.run.job.0.is_multiple_of(3) { 100 } else { 20 },
            directive,
            lease: assignment.spec.lease().map(|_| 0),
            ranks: assignment.share.ranks.iter().map(|rank| (rank, Member::default())).collect(),
            has_news: false,
        }
    }

    fn step(&mut self, world: &mut World) {
        for next in &self.directive.restarts {
            if self.ranks.get(&next.rank).is_none_or(|known| known.incarnation < next.incarnation) {
                self.ranks.insert(
                    next.rank,
                    Member { incarnation: next.incarnation, ..Member::default() },
                );
            }
        }
        if let Some(stop) = self.directive.stop {
            return self.end(|_, _| true, Exit::Signal(stop.signal), true, world);
        }
        if self.lease.is_some_and(|until| until <= world.now)
            && !world.has(Bug::ShepherdIgnoresItsLease)
        {
            return self.end(|_, member| member.started, Exit::LeaseExpired, false, world);
        }
        let mut leaving = None;
        for (&rank, member) in self.ranks.iter_mut().filter(|(_, member)| member.exit.is_none()) {
            let process = Process { run: self.run, rank, incarnation: member.incarnation };
            if !std::mem::replace(&mut member.started, true) {
                world.referee.started(process);
                self.has_news = true;
            } else if world.fault(3 * self.lifetime) {
                leaving = Some((rank, Exit::Code(1)));
            } else if self.is_mpi && self.directive.fences_open == 0 {
                if !member.in_fence && world.roll(3) == 0 {
                    world.referee.fenced(process);
                    (member.in_fence, self.has_news) = (true, true);
                }
            } else if world.roll(self.lifetime) == 0 {
                leaving = Some((rank, Exit::SUCCESS));
            }
        }
        if let Some((leaver, exit)) = leaving {
            self.end(|rank, _| rank == leaver, exit, false, world);
        }
    }

    fn end(
        &mut self,
        chosen: impl Fn(Rank, &Member) -> bool,
        exit: Exit,
        stopped: bool,
        world: &mut World,
    ) {
        for (&rank, member) in &mut self.ranks {
            if member.exit.is_none() && chosen(rank, member) {
                let exit = if member.started { exit } else { Exit::NeverStarted };
                world
                    .referee
                    .exited(Process { run: self.run, rank, incarnation: member.incarnation }, exit);
                (member.exit, self.has_news) = (Some((exit, stopped)), true);
            }
        }
    }

    fn report(&self, world: &World) -> Report {
        let (mut report, mut fenced) = (Report::default(), RankSet::default());
        for (&rank, &Member { incarnation, started, in_fence, exit }) in &self.ranks {
            let ranks: RankSet = [rank].into_iter().collect();
            if in_fence || self.is_mpi && world.has(Bug::ShepherdClaimsArrivalsEarly) {
                fenced.insert(rank);
            }
            report.started.extend(started.then(|| Started {
                ranks: ranks.clone(),
                pids: vec![1],
                incarnation,
            }));
            report.exited.extend(exit.map(|(exit, stopped)| Exited {
                incarnation,
                stopped,
                ..Exited::new(ranks, exit)
            }));
        }
        report.fences.push((1, fenced));
        report
    }
}
