//! One node's loop: after each change, start or stop its workers, and propose the next round.

use std::{future::pending, pin::pin};

use forte_launcher::torch::Reservation;
use futures_util::{StreamExt, future::OptionFuture};
use tokio::time::{Instant, sleep_until};

use super::{
    records::Records,
    round::{End, Member, Round},
    workers::{Exit, Relay, Workers},
};
use crate::{
    error::{Error, FAILURE, Result, say},
    torchrun::{TorchrunError, options::Waits},
};

pub struct Node<'a> {
    pub records: Records<'a>,
    pub relay: &'a Relay,
    pub me: Member,
    pub waits: Waits,
    pub quiet: bool,
    /// Without it, each round gets a free port.
    pub fixed_port: Option<u16>,
    pub reservation: Option<Reservation>,
    /// The last round's workers, which have exited and wait for that round's result.
    pub finished: Option<Workers<'a>>,
}

/// Since when too few nodes, and enough of them, have been there.
#[derive(Default)]
struct Clocks {
    short_since: Option<Instant>,
    enough_since: Option<Instant>,
}

impl<'a> Node<'a> {
    /// Gives this node's exit status once the job has ended.
    pub async fn take_part(&mut self) -> Result<u8> {
        self.publish().await?;
        let mut events = pin!(self.records.watch().await?);
        let (mut workers, mut own_status) = (None::<Workers>, FAILURE);
        let (mut clocks, mut alarm, mut watched) = (Clocks::default(), None, None);
        loop {
            tokio::select! {
                Some(exit) = OptionFuture::from(workers.as_mut().map(Workers::wait)) => match exit? {
                    Exit::Interrupted(status) => return Ok(status),
                    Exit::Finished { round, succeeded, status } => {
                        (self.finished, own_status) = (workers.take(), status);
                        self.finish(round, succeeded).await?;
                    }
                },
                Some(event) = events.next() => {
                    let before = self.records.meeting.round.clone();
                    self.records.note(&event?)?;
                    self.tell_of_restart(before.as_ref());
                }
                () = ring(alarm) => {}
            }
            self.check_terms()?;
            let round = self.records.meeting.round.as_ref();
            let may_succeed = |round: &Round| {
                self.me.finished == Some((round.number, true))
                    && matches!(round.end, None | Some(End::Succeeded))
            };
            if !round.is_some_and(may_succeed) {
                self.conclude(false).await;
            }
            if let Some(succeeded) = self.follow_round(&mut workers, watched).await? {
                return Ok(if succeeded { 0 } else { own_status });
            }
            let running = self.records.meeting.current().filter(|round| round.end.is_none());
            watched = running.map(|round| round.number).or(watched);
            alarm = self.muster(&mut clocks, running.is_none() && workers.is_none()).await?;
        }
    }

    /// Passes a round's result on to its workers' process, if that is waiting for it.
    pub async fn conclude(&mut self, succeeded: bool) {
        if let Some(workers) = self.finished.take() {
            workers.conclude(succeeded).await;
        }
    }

    /// Makes the workers agree with the round, and says whether the job succeeded once it has
    /// ended. A spare heeds only the end of the round that it has `watched`.
    async fn follow_round(
        &mut self,
        workers: &mut Option<Workers<'a>>,
        watched: Option<u64>,
    ) -> Result<Option<bool>> {
        let Some(round) = &self.records.meeting.round else { return Ok(None) };
        let part = round.part_of(&self.me);
        let is_finished = self.me.finished.is_some_and(|(it, _)| it == round.number);
        let concerns_me = part.is_some() || watched == Some(round.number);
        match (&mut *workers, &round.end, part) {
            (Some(running), Some(_), _) => running.stop(),
            (None, Some(End::Succeeded), _) if concerns_me => return Ok(Some(true)),
            (None, Some(End::Failed(why)), _) if concerns_me => {
                self.tell(format!("the job failed with no restart left: {why}"));
                return Ok(Some(false));
            }
            (None, None, Some(part)) if !is_finished => {
                *workers = Some(Workers::start(round, part, self.relay)?);
            }
            (None, Some(_), Some(_)) if !is_finished => self.finish(round.number, false).await?,
            _ => {}
        }
        Ok(None)
    }

    /// Proposes the next round if it is due, and gives the time at which to look again.
    async fn muster(&mut self, clocks: &mut Clocks, is_idle: bool) -> Result<Option<Instant>> {
        let (terms, now) = (self.me.terms, Instant::now());
        let line = self.records.meeting.line_up(terms, &[]);
        let is_enough = line.len() >= terms.nodes.min as usize;
        clocks.short_since = (is_idle && !is_enough).then(|| clocks.short_since.unwrap_or(now));
        clocks.enough_since = is_enough.then(|| clocks.enough_since.unwrap_or(now));
        let give_up = clocks.short_since.map(|since| since + self.waits.join);
        let last_call = clocks.enough_since.map(|since| since + self.waits.last_call);
        if give_up.is_some_and(|at| at <= now) {
            let met = line.iter().map(|it| it.host.as_str()).collect::<Vec<_>>().join(", ");
            return Err(TorchrunError::NotMet { wanted: terms.nodes.min, met }.into());
        }
        if let Some(next) = self.records.meeting.next(terms, last_call.is_some_and(|at| at <= now))
        {
            self.records.propose(&next).await?;
        }
        Ok(give_up.or(last_call).filter(|&at| at > now))
    }

    /// The node that came first sets the terms.
    fn check_terms(&self) -> Result<(), TorchrunError> {
        let is_over = |round: &Round| matches!(round.end, Some(End::Succeeded | End::Failed(_)));
        match self.records.meeting.members.values().next() {
            Some(first)
                if first.terms != self.me.terms
                    && !self.records.meeting.current().is_some_and(is_over) =>
            {
                Err(TorchrunError::OtherTerms(first.host.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Writes this node's record, with a new port on offer.
    async fn publish(&mut self) -> Result<()> {
        let reservation = Reservation::new().map_err(Error::io("reserve a port"))?;
        self.me.port = self.fixed_port.unwrap_or(reservation.port());
        self.reservation = Some(reservation);
        self.records.publish(&self.me).await
    }

    async fn finish(&mut self, round: u64, succeeded: bool) -> Result<()> {
        self.me.finished = Some((round, succeeded));
        self.publish().await
    }

    fn tell_of_restart(&self, before: Option<&Round>) {
        let round = self.records.meeting.round.as_ref();
        let news =
            round.filter(|&round| Some(round) != before && round.part_of(&self.me).is_some());
        match news.and_then(|round| round.end.as_ref()) {
            Some(End::Restarts(why)) => self.tell(format!("restarting the job: {why}")),
            Some(End::Grows(host)) => self.tell(format!("restarting the job to take in {host}")),
            _ => {}
        }
    }

    fn tell(&self, message: String) {
        if !self.quiet {
            say(message);
        }
    }
}

async fn ring(alarm: Option<Instant>) {
    match alarm {
        Some(at) => sleep_until(at).await,
        None => pending().await,
    }
}
