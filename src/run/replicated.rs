//! `--replicated`: a cluster for one job, on that job's own hosts.

use std::{path::Path, process::ExitCode};

use forte_statemachine::JobId;

use crate::{
    cluster::{self, Cluster, Up},
    context::Context,
    error::{OWN_FAILURE, Result, say},
    follow::Signals,
    mpirun::Invocation,
};

pub async fn run(dir: &Path, invocation: &Invocation) -> Result<ExitCode> {
    let mut signals = Signals::catch()?;
    let (mut cluster, mut crew) = {
        let up = Up::for_one_job(dir, &invocation.nodes, &invocation.client.start);
        tokio::select! {
            enrolled = up.enrol() => enrolled?,
            signal = signals.ending() => return Ok(signal.exit_code().into()),
        }
    };
    let started = tokio::select! {
        started = cluster.up(&mut crew) => started.map(|_| None),
        signal = signals.ending() => Ok(Some(signal.exit_code().into())),
    };
    drop(crew);
    cluster.give_up_turn();
    invocation.client.timing.note("bringing the cluster up");

    let status = match started {
        Ok(None) => {
            let context =
                Context { cluster: Some(dir.into()), ..invocation.client.context.clone() };
            let announce = |job| announce(&cluster, job, invocation);
            super::on_cluster(&context, invocation, signals, &announce).await
        }
        interrupted => {
            cluster.dismantle(true).await;
            return interrupted.map(Option::unwrap_or_default);
        }
    };
    if status.is_err() || !invocation.client.detach {
        // The cluster's files hold the only copy of whatever output has not been shown.
        let has_shown_all = invocation.client.output_ranks.is_none()
            && !matches!(status, Ok(status) if status == OWN_FAILURE.into());
        cluster::collected(Some(dir), has_shown_all).await;
    }
    status
}

fn announce(cluster: &Cluster, job: JobId, invocation: &Invocation) {
    if !invocation.client.quiet {
        let (hosts, dir) = cluster.whereabouts();
        say(format!(
            "job {job} outlives this command; to attach, run on {hosts}:\n  \
             forte attach {job} --cluster {dir}"
        ));
    }
}
