//! `forte run` and `forte mpirun`: submit a job, here or to a cluster, and see it to its end.
//!
//! [`main`] parses, [`launch`] chooses where the job runs, and a [`Submission`] does the rest,
//! through the same [`Host`] methods in every case.
//!
//! An `Err` from here means that no rank has had stdout, so `--json` may print it there.

mod away;
mod display;
mod input;
mod map;
mod node_checks;
mod preload;
mod replicated;
mod standalone;
mod submission;
mod timing;
mod verdict;

use std::{ffi::OsString, process::ExitCode};

use forte_statemachine::{JobId, JobSpec, Stdin};

use self::submission::Submission;
pub use self::{
    away::{AgentOrder, be_agent},
    preload::unpack,
    timing::Timing,
    verdict::{Judge, Verdict},
};
use crate::{
    command::block_on,
    context::{Context, print},
    error::{Error, Result},
    follow::{Host, Signals},
    mpirun::{self, CommandLine, Flavor, Invocation},
};

pub fn main(flavor: Flavor, args: &[OsString]) -> ExitCode {
    let line = match CommandLine::split(args) {
        Ok(line) => line,
        Err(error) => return Error::from(error).report(args.iter().any(|arg| arg == "--json")),
    };
    let status = if line.has("help") {
        print(mpirun::help(flavor)).map(|()| ExitCode::SUCCESS)
    } else if line.has("version") {
        print(concat!("forte ", env!("CARGO_PKG_VERSION"), "\n")).map(|()| ExitCode::SUCCESS)
    } else {
        line.invocation(flavor).map_err(Error::from).and_then(launch)
    };
    status.unwrap_or_else(|error| error.report(line.has("json")))
}

/// Does what a parsed command line asks.
pub fn launch(mut invocation: Invocation) -> Result<ExitCode> {
    forte_launcher::resources::lift_limits();
    // Commands in a rank must reach its own runtime, and a `run` there must not queue behind it.
    withhold(&mut invocation.spec, "FORTE_CLUSTER");
    if input::is_null() {
        invocation.spec.io.stdin = Stdin::None;
    }
    let options = &invocation.client;
    if !options.dry_run {
        input::add_whole_input(&mut invocation.spec, options.detach)?;
    }
    if options.dry_run {
        map::dry_run(&invocation).map(|()| ExitCode::SUCCESS)
    } else if let Some(dir) = &options.replicated {
        block_on_boxed(|| replicated::run(dir, &invocation))
    } else if options.context.cluster_dir().is_some() && invocation.nodes.is_empty() {
        block_on_boxed(async || {
            on_cluster(&options.context, &invocation, Signals::catch()?, &drop).await
        })
    } else {
        standalone::run(&invocation)
    }
}

/// Keeps a large future out of the caller's stack frame, every page of which costs a standalone
/// launch a page fault.
#[inline(never)]
fn block_on_boxed<F: Future<Output = Result<ExitCode>>>(
    make: impl FnOnce() -> F,
) -> Result<ExitCode> {
    block_on(Box::pin(make()))
}

/// Keeps one of the submitter's variables from the ranks.
pub fn withhold(spec: &mut JobSpec, variable: &str) {
    if let Some(env) = spec.env.as_mut().filter(|env| env.get(variable).is_some()) {
        *env = env.iter().filter(|(name, _)| *name != variable).collect();
    }
}

async fn on_cluster(
    context: &Context,
    invocation: &Invocation,
    mut signals: Signals,
    announce: &dyn Fn(JobId),
) -> Result<ExitCode> {
    let client = context.client()?;
    let submission = Submission::make(&client, invocation, &mut signals).await?;
    announce(submission.job);
    if invocation.client.detach {
        return submission.detach(signals).await;
    }
    let status = context.unless_taken_down(submission.attend(signals)).await;
    Ok(status.unwrap_or_else(|error| error.report(false)))
}

/// Runs the job on a runtime in this process.
async fn see_through(
    host: &impl Host,
    invocation: &Invocation,
    mut signals: Signals,
) -> Result<ExitCode> {
    let submission = Submission::make(host, invocation, &mut signals).await?;
    Ok(submission.attend(signals).await.unwrap_or_else(|error| error.report(false)))
}
