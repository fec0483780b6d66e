//! Sees a job to its end, as `run` and `attach` do: its output, signals for it, and its result.
//!
//! Output, result, orders and signals each have a future of their own, so a stuck reader or an
//! unreachable cluster never keeps a signal from being acted on.

mod account;
mod host;
mod interrupts;
mod signals;

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use forte_api::JobView;
use forte_launcher::output::{Entry, Printer, Query};
use forte_statemachine::{Command, JobId, RankSet, Signal};
use futures_util::{
    FutureExt, TryStreamExt,
    future::{Fuse, FusedFuture, LocalBoxFuture},
};
use tokio::{sync::mpsc, time::sleep};

use self::interrupts::{Interrupts, Response};
pub use self::{
    account::{Account, describe, rank_offset},
    host::Host,
    signals::{Caught, Signals, is_hang_up, stop_this_process},
};
use crate::error::{Error, OWN_FAILURE, Result, say};

/// How long output may take to drain once a job has ended and the user wants to leave.
const DRAIN_LIMIT: Duration = Duration::from_secs(3);

/// Orders that may wait for the cluster. More can only be repeats.
const WAITING_ORDERS: usize = 64;

pub struct Follower<'a, H> {
    pub host: &'a H,
    pub job: JobId,
    /// Whose output to show; everyone's by default.
    pub ranks: Option<RankSet>,
    /// What to add to a rank to show it, if the job is one node's part of a larger one.
    pub rank_offset: u32,
    pub account: Account,
    /// Whether signals and a closed pipe act on the job. Otherwise they only end the following.
    pub in_control: bool,
}

/// How the following ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    /// The job has ended, and this is the status to exit with.
    Ended(u8),
    /// This signal made the client leave without the job's result.
    Left(Signal),
}

impl Parting {
    pub fn status(self) -> u8 {
        match self {
            Self::Ended(status) => status,
            Self::Left(signal) => signal.exit_code(),
        }
    }
}

/// Where the following stands.
struct Progress {
    orders: mpsc::Sender<Command>,
    interrupts: Interrupts,
    suspended: bool,
    ended: Option<JobView>,
    output_error: Option<Error>,
}

impl Progress {
    fn order(&self, command: Command) {
        if self.ended.is_none() {
            let _ = self.orders.try_send(command);
        }
    }
}

impl<H: Host> Follower<'_, H> {
    /// No output is shown until `preface` has had its say.
    pub async fn follow(
        self,
        printer: Printer,
        signals: &mut Signals,
        preface: LocalBoxFuture<'_, Result<()>>,
    ) -> Result<Parting> {
        let (orders, queue) = mpsc::channel(WAITING_ORDERS);
        let (interrupts, suspended, ended, output_error) = Default::default();
        let mut progress = Progress { orders, interrupts, suspended, ended, output_error };

        let output = async {
            preface.await.unwrap_or_else(say);
            let ranks = self.ranks.clone();
            let query = Query { ranks, follow: true, attach: true, ..Query::default() };
            let batches = self.host.output(self.job, query).map_ok(|mut batch| {
                for entry in &mut batch.entries {
                    if let Entry::Text(text) = entry {
                        text.rank.0 = text.rank.0.saturating_add(self.rank_offset);
                    }
                }
                batch
            });
            Ok(printer.print_all(batches).await?)
        };
        let mut output = pin!(output.fuse());
        let mut ending = pin!(self.host.wait(self.job).fuse());
        let mut delivery = pin!(self.deliver(queue));
        let mut narration = pin!(self.account.narrate(self.host, self.job).fuse());
        let mut draining = pin!(Fuse::terminated());

        while progress.ended.is_none() || !output.is_terminated() {
            tokio::select! {
                biased;
                caught = signals.next() => {
                    if let Some(signal) = self.react(caught, &mut progress) {
                        return Ok(Parting::Left(signal));
                    }
                }
                printed = &mut output => match printed {
                    Err(error @ Error::Output(_)) if !self.in_control => return Err(error),
                    Err(error @ Error::Output(_)) => {
                        progress.order(Command::Cancel { signal: None });
                        progress.output_error = Some(error);
                    }
                    printed => progress.output_error = printed.err(),
                },
                view = &mut ending => progress.ended = Some(view?),
                error = &mut delivery => return Err(error),
                () = &mut draining => {
                    say("left before all of the job's output was shown");
                    break;
                }
                () = &mut narration => {}
            }
            let wants_to_leave = progress.interrupts.first().is_some();
            if wants_to_leave && progress.ended.is_some() && draining.is_terminated() {
                draining.set(sleep(DRAIN_LIMIT).fuse());
            }
        }
        self.conclude(progress).map(Parting::Ended)
    }

    /// Acts on a signal, and gives it back if this process is to leave at once.
    fn react(&self, caught: Caught, progress: &mut Progress) -> Option<Signal> {
        let (job, is_running) = (self.job, progress.ended.is_none());
        match caught {
            Caught::End(signal) => {
                let hung_up = is_hang_up(signal) && H::OUTLIVES_CLIENT;
                let response = match self.in_control && !hung_up {
                    true => progress.interrupts.respond(signal, Instant::now()),
                    false => Response::Leave,
                };
                match response {
                    Response::Cancel(signal) => {
                        progress.order(Command::Cancel { signal: Some(signal) });
                        if signal == Signal::INT && is_running {
                            self.account.tell("stopping the job; press Ctrl-C again to kill it");
                        }
                    }
                    Response::Leave if H::OUTLIVES_CLIENT && is_running => {
                        self.account.tell(format!("left job {job}; see `forte attach {job}`"));
                    }
                    Response::Leave | Response::Ignore => {}
                }
                return (response == Response::Leave).then_some(signal);
            }
            Caught::Stop if self.in_control && is_running => {
                progress.suspended = true;
                progress.order(Command::Suspend);
            }
            Caught::Stop => signals::stop_this_process(),
            Caught::Continue if std::mem::take(&mut progress.suspended) => {
                progress.order(Command::Resume);
            }
            Caught::Pass(signal) if self.in_control => {
                progress.order(Command::Signal { signal, ranks: None });
            }
            Caught::Continue | Caught::Pass(_) => {}
        }
        None
    }

    /// Carries out orders in turn, and returns only if the job cannot be cancelled.
    async fn deliver(&self, mut queue: mpsc::Receiver<Command>) -> Error {
        loop {
            let Some(command) = queue.recv().await else { return std::future::pending().await };
            let cancels = matches!(command, Command::Cancel { .. });
            let suspends = command == Command::Suspend;
            match self.host.command(self.job, command).await {
                Err(error) if error.code() == "job-ended" => {}
                Err(error) if cancels => return Error::NotCancelled(self.job, Box::new(error)),
                Err(error) => self.account.tell(error),
                Ok(()) => {}
            }
            // Another order means that the user has already gone on.
            if suspends && queue.is_empty() {
                signals::stop_this_process();
            }
        }
    }

    fn conclude(&self, progress: Progress) -> Result<u8> {
        let Progress { interrupts, ended, output_error, .. } = progress;
        let status = ended.as_ref().and_then(|job| job.summary.exit_code).unwrap_or(OWN_FAILURE);
        if let Some(job) =
            ended.filter(|_| !output_error.as_ref().is_some_and(Error::is_reader_gone))
        {
            self.account.conclude(&job, interrupts.first().is_some());
        }
        match (output_error, interrupts.first()) {
            (Some(error), None) if status == 0 || matches!(error, Error::Output(_)) => Err(error),
            (Some(error), None) => {
                say(error);
                Ok(status)
            }
            // Success would hide that the output may have been cut short.
            (_, Some(signal)) if status == 0 => Ok(signal.exit_code()),
            _ => Ok(status),
        }
    }
}
