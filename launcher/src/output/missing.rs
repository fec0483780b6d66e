//! Finds out what is missing from an ended job's output, without reading it.

use std::{fmt, time::Duration};

use forte_statemachine::Job;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    Gap, Origin,
    reader::{Expected, Outline, lost_since},
};
use crate::{
    Runtime,
    node::{Answer, Call, Request},
};

/// A node that takes longer than this to answer counts as out of reach.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// A gap, and the spool that has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingOutput {
    /// The spool.
    #[serde(flatten)]
    pub origin: Origin,
    /// What is missing.
    pub gap: Gap,
}

impl fmt::Display for MissingOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Origin { job, attempt, node } = &self.origin;
        write!(f, "output of job {job} on {node}")?;
        if attempt.0 > 0 {
            write!(f, ", attempt {attempt}")?;
        }
        write!(f, ": {}", self.gap)
    }
}

/// Asks the nodes on which `job` wrote anything what they lack, if it has ended.
pub fn missing(runtime: Runtime, job: &Job) -> impl Future<Output = Vec<MissingOutput>> + use<> {
    let mut spools = job.ended.map(|_| Outline::of(job).spools).unwrap_or_default();
    spools.retain(|(_, expected)| !expected.is_reached(0));
    async move {
        let checks = spools.into_iter().map(|(origin, expected)| check(&runtime, origin, expected));
        join_all(checks).await.into_iter().flatten().collect()
    }
}

async fn check(runtime: &Runtime, origin: Origin, expected: Expected) -> Option<MissingOutput> {
    let request = Request::Check { bytes: expected.bytes };
    let call = runtime.call(&origin.node, Call { run: origin.run(), over: true, request });
    let (offset, told) = match timeout(ANSWER_TIMEOUT, call).await {
        Ok(Ok(Answer::Page(page))) if page.last => (page.offset, None),
        Ok(Ok(Answer::Gap(gap))) => (0, Some(gap)),
        // Its shepherd is still finishing it.
        Ok(Ok(_)) => return None,
        _ => (0, Some(Gap::Unreachable)),
    };
    let gap = expected.gap(offset, told, lost_since(runtime, &origin.node))?;
    Some(MissingOutput { origin, gap })
}
