//! Standard input, from a client to the ranks that read it.
//!
//! Input goes one piece at a time, each numbered by its offset and sent again until it is
//! acknowledged, so a failover neither loses nor repeats a byte. Each attempt of a job has its own
//! input. A single rank that restarts finds its input empty.

use forte_statemachine::{Attempt, Job, NodeName, RunId, Stdin, Step};
use futures_util::future::try_join_all;

use super::RETRY;
use crate::{
    Error, Runtime,
    node::{Answer, Call, Input, Request},
};

/// The largest piece of input.
pub const INPUT_PIECE_BYTES: usize = 256 << 10;

/// Writes one piece to the ranks of `run`, waiting for them to start and to make room. Returns
/// whether any of them will read more.
pub async fn write_input(runtime: &Runtime, run: RunId, input: Input) -> Result<bool, Error> {
    let nodes = runtime.until(run.job, |job| readers(job, run.attempt)).await?;
    let write = async |node: &NodeName| loop {
        let call = Call { run, over: false, request: Request::Write(input.clone()) };
        match runtime.call(node, call).await {
            Ok(Answer::Written) => return Ok(true),
            Ok(Answer::Closed) => return Ok(false),
            _ => tokio::time::sleep(RETRY).await,
        }
        if !runtime.job(run.job, |job| job.run_id() == run && job.runs_on(node)).await? {
            return Ok::<_, Error>(false);
        }
    };
    Ok(try_join_all(nodes.iter().map(write)).await?.contains(&true))
}

/// The nodes whose ranks read input, once that is known.
fn readers(job: &Job, attempt: Attempt) -> Option<Vec<NodeName>> {
    let stdin = job.spec.io.stdin;
    if stdin == Stdin::None || job.attempt > attempt || job.ended.is_some() {
        return Some(Vec::new());
    }
    // A process that a rank left running may be reading in its place.
    let shares = job.run.shares.iter().filter(|(node, share)| {
        let is_active = !share.live.is_empty() || job.run.leftovers.contains(*node);
        is_active && share.ranks.iter().any(|rank| stdin.includes(rank))
    });
    let has_started = job.attempt == attempt && job.run.step >= Step::Launch;
    has_started.then(|| shares.map(|(node, _)| node.clone()).collect())
}
