//! One node's side of a rendezvous, held in a cluster's keys under `torchrun/v1/JOB/`.
//!
//! For each round in which it has a seat, this process runs its own command line again, with the
//! seat in a variable. So the keys decide numbers and an address, and never what is executed.

use std::{
    cell::Cell,
    future::pending,
    os::unix::process::{ExitStatusExt, parent_id},
    pin::pin,
    process::ExitCode,
    time::Duration,
};

use forte_api::{Client, CurrentKeys, KeyQuery, PutOptions, ReceivedEvent, WatchStart};
use forte_launcher::{resources, starters::address_towards, torch::Reservation};
use forte_registry::{Entry, Json, Key, LeaseId, Seq};
use forte_statemachine::TorchPart;
use futures_util::{StreamExt, future::OptionFuture, stream};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep_until, timeout, timeout_at},
};
use uuid::Uuid;

use super::{
    Torchrun, TorchrunError,
    options::{Backend, Waits},
    refuse,
    round::{End, Meeting, Member, Round, Terms},
};
use crate::{
    command::block_on,
    context::Context,
    error::{Error, FAILURE, Result, say},
    follow::{Caught, Signals, stop_this_process},
    mpirun::Invocation,
};

/// How long a node that is leaving tries to say so. Its lease ends anyway.
const FAREWELL: Duration = Duration::from_secs(3);

/// A node's place in one attempt.
#[derive(Serialize, Deserialize)]
pub struct Seating {
    pub part: TorchPart,
    pub master_addr: String,
    pub master_port: u16,
}

impl Seating {
    /// Holds the process id of the command that attends the rendezvous, and the seating.
    pub const VARIABLE: &str = "FORTE_TORCHRUN_SEATING";

    /// The seating that this process was started for, if any. It then dies with its parent.
    pub fn inherited() -> Result<Option<Self>> {
        let Ok(text) = std::env::var(Self::VARIABLE) else { return Ok(None) };
        let (parent, seating): (u32, Self) =
            serde_json::from_str(&text).map_err(TorchrunError::Record)?;
        set_parent_process_death_signal(Some(Signal::KILL)).map_err(Error::io("watch a parent"))?;
        if parent == parent_id() { Ok(Some(seating)) } else { Err(TorchrunError::LeaseLost.into()) }
    }
}

/// Takes part in the job until it ends, and gives this node's exit status.
pub fn attend(
    options: &Torchrun,
    context: &Context,
    invocation: &Invocation,
    workers: u32,
) -> Result<ExitCode> {
    refuse([(
        invocation.spec.ending.timeout.is_some(),
        "--timeout",
        "each node would start its clock anew at every restart; type the command once",
    )])?;
    let ttl = Duration::from(invocation.spec.recovery.lease);
    let (address, port) = options.master();
    let name = match &options.rdzv_endpoint {
        Some(at) => (&options.rdzv_id, Some(&at.host), at.port),
        None => (&options.rdzv_id, address.as_ref(), port),
    };
    let name = serde_json::to_vec(&name).map_err(TorchrunError::Record)?;
    let prefix = format!("torchrun/v1/{}/", Uuid::new_v5(&Uuid::NAMESPACE_OID, &name));
    block_on(async {
        let client = context.client()?;
        let route = || client.endpoints().find_map(address_towards).map(|it| it.to_string());
        let address = address.or_else(|| options.local_addr.clone()).or_else(route);
        let granted = Instant::now();
        let id = client.grant_lease(ttl).await?.id;
        let me = Member {
            id,
            host: resources::host_name().to_string(),
            terms: Terms {
                nodes: options.nodes(),
                max_restarts: options.max_restarts,
                numbered: options.rdzv_backend == Backend::Static,
            },
            node_rank: options.node_rank.unwrap_or(0),
            workers,
            address: address.unwrap_or_else(|| resources::host_name().to_string()),
            port: 0,
            finished: None,
        };
        // From here on, the lease alone says how long to wait for the servers.
        let (client, relay) = (client.with_patience(Duration::MAX), Relay::default());
        let mut node = Node {
            client: &client,
            relay: &relay,
            prefix,
            me,
            waits: options.rdzv_conf.unwrap_or_default(),
            quiet: invocation.client.quiet,
            fixed_port: port.filter(|&port| port != 0),
            reservation: None,
            meeting: Meeting::default(),
            revision: Seq(0),
        };
        let signals = Signals::catch()?;
        let status = tokio::select! {
            biased;
            () = keep_lease(&client, id, granted, ttl) => Err(TorchrunError::LeaseLost.into()),
            status = relay.pass_on(signals) => Ok(status),
            status = node.take_part() => status,
        };
        let _ = timeout(FAREWELL, node.leave()).await;
        status.map(ExitCode::from)
    })
}

/// Returns once the lease may have ended, which is before the other nodes can see that it has.
async fn keep_lease(client: &Client, id: LeaseId, mut renewed: Instant, ttl: Duration) {
    loop {
        sleep_until(renewed + ttl / 4).await;
        let asked = Instant::now();
        match timeout_at(renewed + ttl - ttl / 10, client.renew_lease(id)).await {
            Ok(Ok(_)) => renewed = asked,
            _ => return,
        }
    }
}

/// Hands signals to the process that runs this round's workers.
#[derive(Default)]
struct Relay {
    child: Cell<Option<Pid>>,
    /// The exit status for the first signal that asked for an end.
    interrupted: Cell<Option<u8>>,
}

impl Relay {
    fn send(&self, signal: Option<Signal>) {
        if let Some((child, signal)) = self.child.get().zip(signal) {
            let _ = kill_process(child, signal);
        }
    }

    /// Returns only if a signal asks for an end while there are no workers to wait for.
    async fn pass_on(&self, mut signals: Signals) -> u8 {
        loop {
            match signals.next().await {
                Caught::End(signal) if self.child.get().is_none() => return signal.exit_code(),
                Caught::End(signal) => {
                    self.interrupted.set(self.interrupted.get().or(Some(signal.exit_code())));
                    self.send(Signal::from_named_raw(signal.number()));
                }
                Caught::Pass(signal) => self.send(Signal::from_named_raw(signal.number())),
                Caught::Stop => {
                    self.send(Some(Signal::TSTP));
                    stop_this_process();
                }
                Caught::Continue => self.send(Some(Signal::CONT)),
            }
        }
    }
}

struct Node<'a> {
    client: &'a Client,
    relay: &'a Relay,
    prefix: String,
    me: Member,
    waits: Waits,
    quiet: bool,
    fixed_port: Option<u16>,
    reservation: Option<Reservation>,
    meeting: Meeting,
    /// That of the round's key, or 0 without one.
    revision: Seq,
}

/// The workers of one round. They are killed if this is dropped.
struct Workers {
    child: Child,
    round: u64,
    told_to_stop: bool,
}

impl Node<'_> {
    async fn take_part(&mut self) -> Result<u8> {
        self.publish().await?;
        let start = WatchStart { after: None, current: true };
        let events = self.client.watch(&self.everything(), start).await?;
        let mut events =
            pin!(stream::unfold(events, |mut it| async move { Some((it.next().await, it)) }));
        let (mut workers, mut status) = (None::<Workers>, FAILURE);
        let (mut watched, mut proposed) = (None, None);
        let (mut short_since, mut enough_since) = (None::<Instant>, None::<Instant>);
        let mut alarm = None;
        loop {
            let exit = OptionFuture::from(workers.as_mut().map(|it| it.child.wait()));
            tokio::select! {
                Some(exit) = exit => {
                    let exit = exit.map_err(Error::io("wait for the workers"))?;
                    self.relay.child.set(None);
                    if let Some(status) = self.relay.interrupted.get() {
                        return Ok(status);
                    }
                    if let Some(Workers { round, told_to_stop, .. }) = workers.take() {
                        let code = exit.code().or(exit.signal().map(|signal| 128 + signal));
                        let own = code.filter(|&code| code != 0 && !told_to_stop);
                        status = own.map_or(FAILURE, |code| code as u8);
                        self.finish(round, exit.success()).await?;
                    }
                }
                Some(event) = events.next() => self.note(&event?)?,
                () = ring(alarm) => {}
            }
            let (terms, now) = (self.me.terms, Instant::now());
            self.check_terms()?;

            if let Some(round) = self.meeting.round.clone() {
                let part = round.part_of(&self.me);
                let is_finished = self.me.finished.is_some_and(|(it, _)| it == round.number);
                let concerns_me = part.is_some() || watched == Some(round.number);
                match (&mut workers, &round.end, part) {
                    (Some(running), Some(_), _) if !running.told_to_stop => {
                        running.told_to_stop = true;
                        self.relay.send(Some(Signal::TERM));
                    }
                    (Some(_), ..) => {}
                    (None, Some(End::Succeeded), _) if concerns_me => return Ok(0),
                    (None, Some(End::Failed(why)), _) if concerns_me => {
                        self.tell(format!("the job failed with no restart left: {why}"));
                        return Ok(status);
                    }
                    (None, None, Some(part)) if !is_finished => {
                        workers = Some(self.start(&round, part)?);
                    }
                    (None, Some(_), Some(_)) if !is_finished => {
                        self.finish(round.number, false).await?;
                    }
                    _ => {}
                }
            }

            let running = self.meeting.current().filter(|round| round.end.is_none());
            watched = running.map(|round| round.number).or(watched);
            let is_waiting = running.is_none() && workers.is_none();
            let line = self.meeting.line_up(terms, &[]);
            let is_enough = line.len() >= terms.nodes.min as usize;
            short_since = (is_waiting && !is_enough).then(|| short_since.unwrap_or(now));
            let give_up = short_since.map(|since| since + self.waits.join);
            if give_up.is_some_and(|at| at <= now) {
                let met = line.iter().map(|it| it.host.as_str()).collect::<Vec<_>>().join(", ");
                return Err(TorchrunError::NotMet { wanted: terms.nodes.min, met }.into());
            }
            enough_since = is_enough.then(|| enough_since.unwrap_or(now));
            let last_call = enough_since.map(|since| since + self.waits.last_call);
            alarm = give_up.or(last_call).filter(|&at| at > now);

            let last_call_is_over = last_call.is_some_and(|at| at <= now);
            if let Some(next) = self.meeting.next(terms, last_call_is_over)
                && proposed.replace(self.revision) != Some(self.revision)
            {
                self.propose(&next).await?;
            }
        }
    }

    fn everything(&self) -> KeyQuery {
        KeyQuery { prefix: self.prefix.clone(), ..KeyQuery::default() }
    }

    fn key(&self, name: &str) -> Result<Key, TorchrunError> {
        Ok(format!("{}{name}", self.prefix).parse()?)
    }

    fn tell(&self, message: String) {
        if !self.quiet {
            say(message);
        }
    }

    /// The node that came first sets the terms.
    fn check_terms(&self) -> Result<(), TorchrunError> {
        let is_over = |round: &Round| matches!(round.end, Some(End::Succeeded | End::Failed(_)));
        match self.meeting.members.values().next() {
            Some(first)
                if first.terms != self.me.terms && !self.meeting.current().is_some_and(is_over) =>
            {
                Err(TorchrunError::OtherTerms(first.host.clone()))
            }
            _ => Ok(()),
        }
    }

    fn note(&mut self, event: &ReceivedEvent) -> Result<()> {
        #[derive(Deserialize)]
        struct Deleted {
            key: Key,
        }

        match event.kind() {
            "key.current" => {
                (self.meeting, self.revision) = (Meeting::default(), Seq(0));
                event.parse::<CurrentKeys>()?.entries.iter().try_for_each(|it| self.read(it))?;
            }
            "key.put" => self.read(&event.parse()?)?,
            "key.deleted" => match last_part(&event.parse::<Deleted>()?.key).parse::<LeaseId>() {
                Ok(id) => drop(self.meeting.members.remove(&id)),
                Err(_) => (self.meeting.round, self.revision) = (None, Seq(0)),
            },
            _ => {}
        }
        Ok(())
    }

    fn read(&mut self, entry: &Entry) -> Result<(), TorchrunError> {
        if last_part(&entry.key) != "round" {
            let member: Member = serde_json::from_str(entry.value.as_str())?;
            self.meeting.members.insert(member.id, member);
            return Ok(());
        }
        let round: Round = serde_json::from_str(entry.value.as_str())?;
        match round.end.as_ref().filter(|_| round.part_of(&self.me).is_some()) {
            Some(End::Restarts(why)) => self.tell(format!("restarting the job: {why}")),
            Some(End::Grows(host)) => self.tell(format!("restarting the job to take in {host}")),
            _ => {}
        }
        (self.meeting.round, self.revision) = (Some(round), entry.revision);
        Ok(())
    }

    /// Writes this node's record, with a new port on offer.
    async fn publish(&mut self) -> Result<()> {
        let reservation = Reservation::new().map_err(Error::io("reserve a port"))?;
        self.me.port = self.fixed_port.unwrap_or(reservation.port());
        self.reservation = Some(reservation);
        let record = Json::of(&self.me).map_err(TorchrunError::Record)?;
        let options = PutOptions { lease: Some(self.me.id), ..PutOptions::default() };
        self.client
            .put_with(&self.key(&format!("nodes/{}", self.me.id))?, &record, &options)
            .await?;
        Ok(())
    }

    async fn finish(&mut self, round: u64, succeeded: bool) -> Result<()> {
        self.me.finished = Some((round, succeeded));
        self.publish().await
    }

    /// Writes the round, unless another node has been quicker.
    async fn propose(&self, round: &Round) -> Result<()> {
        let record = Json::of(round).map_err(TorchrunError::Record)?;
        let options = PutOptions { if_revision: Some(self.revision), ..PutOptions::default() };
        match self.client.put_with(&self.key("round")?, &record, &options).await {
            Err(error) if error.code() != Some("condition-failed") => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn start(&self, round: &Round, part: TorchPart) -> Result<Workers> {
        let seating = Seating {
            part,
            master_addr: round.master_addr.clone(),
            master_port: round.master_port,
        };
        let seating = Json::of(&(std::process::id(), seating)).map_err(TorchrunError::Record)?;
        let mut args = std::env::args_os();
        let mut command = Command::new("/proc/self/exe");
        command.arg0(args.next().unwrap_or_default()).args(args);
        let child = command.env(Seating::VARIABLE, seating.as_str()).kill_on_drop(true).spawn();
        let child = child.map_err(Error::io("start the workers"))?;
        self.relay.child.set(child.id().and_then(|id| Pid::from_raw(id as i32)));
        Ok(Workers { child, round: round.number, told_to_stop: false })
    }

    /// Removes this node's record and, if that was the last, the round.
    async fn leave(&self) -> Result<()> {
        self.client.revoke_lease(self.me.id).await?;
        let left = self.client.keys(&self.everything(), &Default::default()).await?.entries;
        if let [only] = &left[..]
            && last_part(&only.key) == "round"
        {
            self.client.delete(&only.key, Some(only.revision)).await?;
        }
        Ok(())
    }
}

fn last_part(key: &Key) -> &str {
    key.as_str().rsplit('/').next().unwrap_or_default()
}

async fn ring(alarm: Option<Instant>) {
    match alarm {
        Some(at) => sleep_until(at).await,
        None => pending().await,
    }
}
