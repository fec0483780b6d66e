//! The task that is an agent: it feeds events to the [`Core`] and carries out the effects.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use forte_registry::net::Endpoint;
use forte_statemachine::{Directive, Leftovers, Registration, RunId};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

use super::{
    Config, ENDING_PATIENCE, OnStop,
    calls::Parked,
    flock::{Flock, ShepherdId},
    ledger::Ledger,
    outbox::Outbox,
    spools::Spools,
};
use crate::{
    node::{
        Core, Effect, Error, LinkId, Nursery, Order,
        room::Room,
        wire::{self, FromShepherd, Start, ToShepherd, uptime},
    },
    pmi,
    protocol::{Assignment, FromAgent, Link, ToAgent},
};

/// How often calls and readers are checked for age.
pub(super) const TICK: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) enum Event {
    /// A new link, this node's address on it, and something to drop when it ends.
    Linked(Link<FromAgent, ToAgent>, IpAddr, oneshot::Sender<()>),
    /// A message, or the end of the connection.
    Server(LinkId, Option<ToAgent>),
    Shepherd(ShepherdId, Option<FromShepherd>),
}

pub(super) struct Worker {
    config: Config,
    pub core: Core,
    pub ledger: Ledger,
    pub spools: Spools,
    /// The room that every shepherd has been told of, or a later one.
    pub told_room: Room,
    /// When the leader was last asked which jobs have ended.
    pub asked_leader: Instant,
    pub flock: Flock,
    pub links: BTreeMap<LinkId, Outbox<FromAgent>>,
    links_made: u64,
    /// Standalone runs whose shepherds may be keeping processes, and have yet to say so.
    may_keep: BTreeSet<RunId>,
    pub parked: BTreeMap<RunId, Vec<Parked>>,
    inbox: mpsc::Sender<Event>,
    /// The servers, as last heard.
    pub endpoints: watch::Sender<Vec<Endpoint>>,
    failures: mpsc::Sender<Error>,
}

impl Worker {
    /// Opens the state directory, and adopts the shepherds that it records.
    pub fn new(
        config: Config,
        nursery: Nursery,
        inbox: mpsc::Sender<Event>,
        failures: mpsc::Sender<Error>,
    ) -> Result<Self, Error> {
        let ledger =
            config.state.as_deref().map_or_else(|| Ok(Ledger::in_memory()), Ledger::open)?;
        let slots = ledger.slots.clone();
        let runs: Vec<_> = slots.iter().flatten().copied().collect();
        let spools = Spools::open(ledger.spools(), config.output_share, &runs, Instant::now());
        let unusable =
            |cause| Error::State { directory: ledger.spools().unwrap_or_default(), cause };
        let mut worker = Self {
            core: Core::new(ledger.term, runs),
            spools: spools.map_err(unusable)?,
            told_room: Room::default(),
            asked_leader: Instant::now(),
            ledger,
            flock: Flock::new(nursery, inbox.clone()),
            links: BTreeMap::new(),
            links_made: 0,
            may_keep: BTreeSet::new(),
            parked: BTreeMap::new(),
            inbox,
            endpoints: watch::Sender::new(config.endpoints.clone()),
            failures,
            config,
        };
        for (slot, run) in
            slots.into_iter().enumerate().filter_map(|(slot, run)| Some((slot, run?)))
        {
            let home = worker.ledger.home(slot, run);
            if home.is_none_or(|home| worker.flock.adopt(slot, run, &home.socket).is_err()) {
                worker.unattended(run, false);
            }
        }
        Ok(worker)
    }

    /// Works until it is told to stop, and then does as [`Self::close`] says.
    pub async fn run(
        mut self,
        mut inbox: mpsc::Receiver<Event>,
        mut stop: oneshot::Receiver<OnStop>,
    ) -> (Nursery, Vec<String>) {
        let mut next_expiry = Instant::now() + TICK;
        let mut timer = std::pin::pin!(tokio::time::sleep_until(next_expiry.into()));
        loop {
            tokio::select! {
                Some(event) = inbox.recv() => self.handle(event),
                () = &mut timer => {
                    let now = Instant::now();
                    if next_expiry <= now {
                        self.expire(now);
                        self.tend_output(now);
                        next_expiry = now + TICK;
                    }
                    self.core.tick(uptime());
                    timer.as_mut().reset(next_expiry.into());
                }
                on_stop = &mut stop => {
                    let _ = timeout(ENDING_PATIENCE, self.hear_what_is_kept(&mut inbox)).await;
                    return self.close(on_stop.unwrap_or(OnStop::LeaveJobs));
                }
            }
            self.carry_out_effects();
            let until_tick = self
                .core
                .next_tick()
                .map(|due| Duration::from_millis(due.saturating_sub(uptime())));
            let tick = until_tick.map(|wait| tokio::time::Instant::now() + wait);
            // Rounding moves the same tick by a millisecond, which is not worth a new timer.
            if let Some(tick) =
                tick.filter(|tick| *tick + Duration::from_millis(2) < timer.deadline())
            {
                timer.as_mut().reset(tick);
            }
        }
    }

    /// A job can end before its shepherds have said what they keep, which [`Self::close`] needs.
    async fn hear_what_is_kept(&mut self, inbox: &mut mpsc::Receiver<Event>) {
        for &run in &self.may_keep {
            self.flock.send(run, ToShepherd::Order(Order::Release));
        }
        while !self.may_keep.is_empty()
            && let Some(event) = inbox.recv().await
        {
            if let Event::Shepherd(id, message) = event {
                self.hear_shepherd(id, message);
            }
        }
    }

    /// Closes every connection, and names the kept processes that do not live on.
    fn close(mut self, on_stop: OnStop) -> (Nursery, Vec<String>) {
        match on_stop {
            OnStop::SpareLeftovers => self.flock.spare_kept(),
            OnStop::LeaveJobs | OnStop::EndJobs => self.flock.kill_kept(|_| true),
        }
        let node = &self.config.spec.name;
        let name = |processes| {
            format!("on {node}, killed what was left running, as a failure followed: {processes}")
        };
        let remarks = self.flock.killed.drain(..).map(name).collect();
        (self.flock.into_nursery(), remarks)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Linked(link, address, ended) => {
                self.links_made += 1;
                let id = LinkId(self.links_made);
                let (mut outbox, pump) =
                    Outbox::pump(link, self.inbox.clone(), move |it| Event::Server(id, it));
                tokio::spawn(async move { (pump.await, drop(ended)) });
                let (spec, epoch) = (self.config.spec.clone(), self.ledger.epoch);
                let (pid, fabric) = (std::process::id(), pmi::has_fabric());
                outbox.send(FromAgent::Hello(Box::new(Registration {
                    spec,
                    epoch,
                    pid,
                    address,
                    fabric,
                })));
                self.links.insert(id, outbox);
            }
            Event::Server(link, Some(message)) => self.core.receive(link, message, uptime()),
            Event::Server(link, None) => {
                self.links.remove(&link);
                self.core.unlinked(link);
            }
            Event::Shepherd(id, message) => self.hear_shepherd(id, message),
        }
    }

    fn hear_shepherd(&mut self, id: ShepherdId, message: Option<FromShepherd>) {
        let Some(run) = self.flock.run_of(id) else { return self.flock.dismiss(id) };
        match message {
            Some(FromShepherd::Hello { version: wire::VERSION, run: Some(its) }) if its == run => {}
            Some(FromShepherd::Report(report)) => {
                let is_settled = report.leftovers.is_some_and(|it| it != Leftovers::Running);
                if is_settled && self.config.state.is_none() {
                    self.may_keep.insert(run);
                }
                self.core.reported(run, report);
            }
            Some(FromShepherd::Exchange(message)) => self.core.exchanged(run, message),
            Some(FromShepherd::Output { end, new_files }) => {
                self.spools.grew(run, end, &new_files);
                self.wake(run);
            }
            Some(FromShepherd::Records { offset, records }) => {
                self.spools.add_page(run, offset, records);
                self.wake(run);
            }
            Some(FromShepherd::NeedsRoom { bytes, keep_free }) => {
                self.find_room(run, bytes, keep_free);
            }
            Some(FromShepherd::Fed(fed)) => {
                self.flock.set_fed(id, fed);
                self.wake(run);
            }
            Some(FromShepherd::Idle) => {
                self.flock.rest(id);
                self.unattended(run, true);
            }
            Some(FromShepherd::Keeping(processes)) => {
                self.flock.keep(id, processes);
                self.unattended(run, true);
            }
            Some(FromShepherd::Unusable) => {
                self.flock.dismiss(id);
                self.unattended(run, true);
            }
            Some(FromShepherd::Hello { .. } | FromShepherd::SharedRecords { .. }) | None => {
                self.flock.dismiss(id);
                self.unattended(run, false);
            }
        }
    }

    /// A run's shepherd has `finished` it, or has died.
    fn unattended(&mut self, run: RunId, finished: bool) {
        self.may_keep.remove(&run);
        self.core.unattended(run);
        self.spools.end(run, finished);
        self.wake(run);
        self.spools.trim_memory();
    }

    fn carry_out_effects(&mut self) {
        while let effects = self.core.effects()
            && !effects.is_empty()
        {
            effects.into_iter().for_each(|effect| self.carry_out(effect));
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Send(link, message) => self.send(link, message),
            Effect::Follow(lead) => {
                self.ledger.term = lead.term;
                warn_unless_stored(self.ledger.store_header());
                if !lead.endpoints.is_empty() {
                    self.endpoints.send_replace(lead.endpoints);
                }
            }
            Effect::Start(assignment, directive) => self.start(*assignment, directive),
            Effect::Tell(run, order) => _ = self.flock.send(run, ToShepherd::Order(order)),
            Effect::Forget(run) => {
                if let Some(slot) = self.ledger.slots.iter().position(|slot| *slot == Some(run)) {
                    warn_unless_stored(self.ledger.record(slot, None));
                }
            }
            Effect::Serve(link, number, call) => self.serve(link, number, call),
            Effect::Ended(jobs) => self.spools.note_ended(jobs),
            Effect::Resign(name) => _ = self.failures.try_send(Error::NameTaken(name)),
        }
    }

    fn start(&mut self, assignment: Assignment, directive: Directive) {
        let run = assignment.run;
        // A new attempt must not meet what the last one, or its children, left.
        if run.attempt.0 > 0 {
            self.flock.kill_kept(|kept| kept.job >= run.job);
        }
        self.spools.begin(run, assignment.spec.io.attached, Instant::now());
        match self.flock.engage(run, &mut self.ledger) {
            Ok(slot) => {
                let endpoints: Vec<_> =
                    self.endpoints.borrow().iter().map(ToString::to_string).collect();
                let start = Start {
                    assignment,
                    directive,
                    endpoints: endpoints.join(","),
                    ca: self.config.ca.clone(),
                    room: self.spools.room(),
                    home: self.ledger.home(slot, run),
                };
                self.flock.send(run, ToShepherd::Start(start.into()));
                self.wake(run);
            }
            Err(error) => {
                self.core.reported(run, wire::not_started(assignment.share.ranks, &error));
                self.unattended(run, true);
            }
        }
    }

    pub fn send(&mut self, link: LinkId, message: FromAgent) {
        if let Some(outbox) = self.links.get_mut(&link) {
            outbox.send(message);
        }
    }
}

/// For writes that only tidy up or add a second line of defence.
pub(super) fn warn_unless_stored(outcome: std::io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "cannot write the agent's ledger");
    }
}
