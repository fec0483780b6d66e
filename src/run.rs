//! `forte run` and `forte mpirun`: submit a job, here or to a cluster, and see it to its end.

mod away;
mod display;
mod preload;
mod replicated;
mod standalone;
mod timing;

use std::{ffi::OsString, process::ExitCode, time::Duration};

use forte_api::Client;
use forte_statemachine::{Command, JobId, Stdin};
use tokio::time::sleep;

use self::preload::Shipment;
pub use self::{
    away::{AgentOrder, be_agent},
    preload::unpack,
    timing::Timing,
};
use crate::{
    command::block_on,
    error::{Result, say},
    follow::{Account, Follower, Host, Signals},
    mpirun::{self, Flavor, Invocation},
};

/// How long a signal waits for a submission under way, so that the job can be cancelled.
const SUBMIT_GRACE: Duration = Duration::from_secs(2);

pub fn main(flavor: Flavor, args: &[OsString]) -> ExitCode {
    match mpirun::parse(flavor, args) {
        Ok(Some(invocation)) => {
            // Where ranks write, stdout is theirs alone.
            let options = &invocation.client;
            let json = options.context.json && (options.dry_run || options.detach);
            launch(invocation).unwrap_or_else(|error| error.report(json))
        }
        Ok(None) => ExitCode::SUCCESS,
        Err(failure) => failure.error.report(failure.json),
    }
}

/// Does what a parsed command line asks.
pub fn launch(mut invocation: Invocation) -> Result<ExitCode> {
    // Commands in a rank must reach its own runtime, and a `run` there must not queue behind it.
    if let Some(env) = invocation.spec.env.as_mut().filter(|env| env.get("FORTE_CLUSTER").is_some())
    {
        *env = env.iter().filter(|(name, _)| *name != "FORTE_CLUSTER").collect();
    }
    if let Some(dir) = &invocation.client.replicated {
        return block_on(replicated::run(dir, &invocation));
    }
    let context = &invocation.client.context;
    match context.cluster_dir().filter(|_| invocation.nodes.is_empty()) {
        Some(_) => {
            let client = context.client()?;
            block_on(context.unless_taken_down(on_cluster(
                &client,
                &invocation,
                Signals::catch,
                drop,
            )))
        }
        None => standalone::run(&invocation),
    }
}

async fn on_cluster(
    client: &Client,
    invocation: &Invocation,
    signals: impl FnOnce() -> Result<Signals>,
    submitted: impl FnOnce(JobId),
) -> Result<ExitCode> {
    if invocation.client.dry_run {
        display::dry_run(client, invocation).await?;
    } else if invocation.client.detach {
        let mut spec = invocation.spec.clone();
        let shipment = Shipment::prepare(&invocation.client.preload, &mut spec, client)?;
        let job = client.submit(&spec).await?;
        submitted(job.summary.id);
        if let Some(shipment) = shipment {
            let (id, mut signals) = (job.summary.id, signals()?);
            let given_up = tokio::select! {
                delivered = shipment.deliver(client, id) => delivered.err().map(Err),
                signal = signals.ending() => Some(Ok(signal.exit_code().into())),
            };
            if let Some(outcome) = given_up {
                client.cancel(id, &Default::default()).await.map(drop).unwrap_or_else(say);
                return outcome;
            }
        }
        invocation.client.context.report(&job, |job| format!("{}\n", job.summary.id))?;
    } else {
        return attend(client, invocation, signals()?, submitted).await;
    }
    Ok(ExitCode::SUCCESS)
}

async fn attend(
    host: &impl Host,
    invocation: &Invocation,
    mut signals: Signals,
    submitted: impl FnOnce(JobId),
) -> Result<ExitCode> {
    let Invocation { spec, client: options, .. } = invocation;
    let printer = display::printer(options)?;
    display::report_pid(options)?;
    let mut to_submit = spec.clone();
    let shipment = Shipment::prepare(&options.preload, &mut to_submit, host.client())?;
    options.timing.note("preparing to submit");
    let job = tokio::select! {
        biased;
        job = host.submit(to_submit) => job?,
        signal = async { (signals.ending().await, sleep(SUBMIT_GRACE).await).0 } => {
            say("the cluster has not answered; `forte jobs` will show whether it took the job");
            return Ok(signal.exit_code().into());
        }
    };
    submitted(job);
    let mut preloaded = Ok(());
    let input = async {
        if let Some(shipment) = shipment {
            preloaded = Box::pin(shipment.deliver(host.client(), job)).await;
            if preloaded.is_err() {
                let _ = host.command(job, Command::Cancel { signal: None }).await;
            }
        }
        if spec.io.stdin != Stdin::None
            && let Err(error) = host.forward_stdin(job).await
        {
            say(format!("the input is cut short: {error}"));
        }
        std::future::pending().await
    };
    let (ranks, account) = (options.output_ranks.clone(), Account::new(options.quiet));
    let follower = Follower { host, job, ranks, account, in_control: true };
    let status = tokio::select! {
        biased;
        status = follower.follow(printer, signals, display::preface(host.client(), job, invocation)) => status,
        never = input => never,
    };
    options.timing.report(host.client(), job).await.unwrap_or_else(say);
    preloaded.and(status)
}
