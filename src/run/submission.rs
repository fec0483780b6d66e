//! One job's way from its submission to its exit status, standalone or on a cluster.

use std::{cell::Cell, future::pending, pin::pin, process::ExitCode, time::Duration};

use forte_launcher::output::Printer;
use forte_statemachine::{Command, JobId};
use futures_util::{
    FutureExt,
    future::{join, maybe_done},
};
use tokio::time::sleep;

use super::{display, input::Feeder, preload::Shipment};
use crate::{
    context::print,
    error::{Error, OWN_FAILURE, Result, say},
    follow::{Account, Follower, Host, Parting, Signals, is_hang_up, rank_offset},
    mpirun::Invocation,
};

/// How long a signal waits for a submission under way, so that the job can be cancelled.
const SUBMIT_GRACE: Duration = Duration::from_secs(2);

/// A job that `host` has accepted.
pub struct Submission<'a, H> {
    pub job: JobId,
    host: &'a H,
    invocation: &'a Invocation,
    printer: Printer,
    /// The files that the job waits for.
    shipment: Option<Shipment>,
}

impl<'a, H: Host> Submission<'a, H> {
    /// Does whatever could fail beforehand, and submits the job.
    pub async fn make(
        host: &'a H,
        invocation: &'a Invocation,
        signals: &mut Signals,
    ) -> Result<Self> {
        let (mut spec, options) = (invocation.spec.clone(), &invocation.client);
        let printer = display::printer(options)?;
        display::report_pid(options)?;
        let shipment = Shipment::prepare(&options.preload, &mut spec, host.client())?;
        options.timing.note("preparing to submit");
        let job = tokio::select! {
            biased;
            job = host.submit(spec) => job?,
            signal = async { (signals.ending().await, sleep(SUBMIT_GRACE).await).0 } => {
                return Err(Error::Unanswered(signal));
            }
        };
        Ok(Self { job, host, invocation, printer, shipment })
    }

    /// Prints the job's id, once it needs nothing more from this process.
    pub async fn detach(self, mut signals: Signals) -> Result<ExitCode> {
        let Self { job, host, invocation, shipment, .. } = self;
        let preloaded = Cell::new(Ok(()));
        tokio::select! {
            biased;
            () = preload(host, job, shipment, &preloaded) => preloaded.replace(Ok(()))?,
            signal = signals.ending() => {
                cancel(host, job).await;
                return Ok(signal.exit_code().into());
            }
        }
        match &invocation.client.context {
            context if context.json => context.acknowledge(&host.client().job(job).await?)?,
            _ => print(format_args!("{job}\n"))?,
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Gives the job its files and input while following it, and gives its status.
    pub async fn attend(self, mut signals: Signals) -> Result<ExitCode> {
        let Self { job, host, invocation, printer, shipment } = self;
        let Invocation { spec, client: options, .. } = invocation;
        let follower = Follower {
            host,
            job,
            ranks: options.output_ranks.clone(),
            rank_offset: rank_offset(spec),
            account: Account::new(options.quiet),
            in_control: true,
        };
        let preface = Box::pin(display::preface(host.client(), job, invocation));
        let preloaded = Cell::new(Ok(()));
        let feeder = Feeder::new(host, job, spec);
        let parting = {
            let preloading = preload(host, job, shipment, &preloaded);
            let mut supplying = pin!(maybe_done(join(preloading, feeder.feed())));
            let parting = tokio::select! {
                biased;
                parting = follower.follow(printer, &mut signals, preface) => parting,
                never = supplying.as_mut().then(|()| pending()) => never,
            };
            // The job goes on after a hang-up, and would wait for ever for what is yet to come.
            if matches!(parting, Ok(Parting::Left(signal)) if is_hang_up(signal)) {
                feeder.hang_up();
                tokio::select! {
                    () = supplying => {}
                    () = signals.interruption() => {}
                }
            }
            parting
        };
        options.timing.report(host.client(), job).await.unwrap_or_else(say);
        preloaded.into_inner()?;
        match parting? {
            Parting::Ended(0) if feeder.missed_input().await? => Ok(OWN_FAILURE.into()),
            parting => Ok(parting.status().into()),
        }
    }
}

/// Sends the job its files, without which it must not start. A failure is on record before the
/// job can end of it.
async fn preload(
    host: &impl Host,
    job: JobId,
    shipment: Option<Shipment>,
    outcome: &Cell<Result<()>>,
) {
    if let Some(shipment) = shipment
        && let Err(error) = Box::pin(shipment.deliver(host.client(), job)).await
    {
        outcome.set(Err(error));
        cancel(host, job).await;
    }
}

async fn cancel(host: &impl Host, job: JobId) {
    host.command(job, Command::Cancel { signal: None }).await.unwrap_or_else(say);
}
