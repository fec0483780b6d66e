//! `forte run` and `forte mpirun`: submit a job, here or to a cluster, and see it to its end.

mod display;
mod standalone;

use std::{ffi::OsString, process::ExitCode, time::Duration};

use forte_api::Client;
use forte_statemachine::Stdin;
use tokio::time::sleep;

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
            let json = invocation.client.context.json && invocation.client.dry_run;
            launch(invocation).unwrap_or_else(|error| error.report(json))
        }
        Ok(None) => ExitCode::SUCCESS,
        Err(failure) => failure.error.report(failure.json),
    }
}

/// Does what a parsed command line asks.
pub fn launch(mut invocation: Invocation) -> Result<ExitCode> {
    // Commands in a rank must reach its own runtime, and a `run` there must not queue behind it.
    if let Some(env) = invocation.spec.env.as_mut().filter(|env| env.get("FORTE_CLUSTER").is_some()) {
        *env = env.iter().filter(|(name, _)| *name != "FORTE_CLUSTER").collect();
    }
    match invocation.client.context.cluster_dir() {
        Some(_) => block_on(on_cluster(&invocation.client.context.client()?, &invocation)),
        None => standalone::run(&invocation),
    }
}

async fn on_cluster(client: &Client, invocation: &Invocation) -> Result<ExitCode> {
    if invocation.client.dry_run {
        display::dry_run(client, invocation).await?;
    } else if invocation.client.detach {
        let job = client.submit(&invocation.spec).await?;
        invocation.client.context.report(&job, |job| format!("{}\n", job.summary.id))?;
    } else {
        return attend(client, invocation, Signals::catch()?).await;
    }
    Ok(ExitCode::SUCCESS)
}

async fn attend(host: &impl Host, invocation: &Invocation, mut signals: Signals) -> Result<ExitCode> {
    let Invocation { spec, client: options, .. } = invocation;
    let printer = display::printer(options)?;
    display::report_pid(options)?;
    let job = tokio::select! {
        biased;
        job = host.submit(spec.clone()) => job?,
        signal = async { (signals.ending().await, sleep(SUBMIT_GRACE).await).0 } => {
            say("the cluster has not answered; `forte jobs` will show whether it took the job");
            return Ok(signal.exit_code().into());
        }
    };
    let input = async {
        if spec.io.stdin != Stdin::None
            && let Err(error) = host.forward_stdin(job).await
        {
            say(format!("the input is cut short: {error}"));
        }
        std::future::pending().await
    };
let (ranks, account) = (options.output_ranks.clone(), Account::new(options.quiet));
    let follower = Follower { host, job, ranks, account, in_control: true };
    tokio::select! {
        biased;
        status = follower.follow(printer, signals, display::preface(host.client(), job, invocation)) => status,
        never = input => never,
    }
}
