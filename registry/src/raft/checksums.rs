//! Comparing the replicas' checksums, so that one whose fold has gone another way stops.
//!
//! This stays out of the log. A wrong checksum in there would stop the healthy servers too, and
//! again at every restart.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::{Stop, server::Server};
use crate::net::{Endpoint, ServerId};

const COMPARE_EVERY: Duration = Duration::from_secs(1);

/// With as many servers against it as for it, a server waits this many rounds for one more to
/// answer, or for the others to stop.
const TIES_TOLERATED: u32 = 4;

/// Returns once this server differs from others, and is not on the larger side.
pub async fn until_diverged(server: &Server) -> Stop {
    let mut confirmed = None;
    let mut ties = 0;
    loop {
        sleep(COMPARE_EVERY).await;
        let applied = server.applier.applied_index();
        if confirmed == Some(applied) {
            continue;
        }
        let membership = server.membership();
        let others = membership.nodes().filter(|(id, _)| **id != server.id);
        let asking = others.map(async |(id, at)| (*id, agrees_with(server, *id, at).await));
        let answers = join_all(asking).await;
        let those = |verdict| answers.iter().filter(move |(_, agrees)| *agrees == Some(verdict));
        let agreeing = 1 + those(true).count();
        let differing: Vec<_> = those(false).map(|(id, _)| *id).collect();

        confirmed = (agreeing > answers.len()).then_some(applied);
        ties = if differing.len() == agreeing { ties + 1 } else { 0 };
        let Some(&from) = differing.first() else { continue };
        tracing::error!(?differing, agreeing, "the servers' events differ");
        if differing.len() > agreeing || ties > TIES_TOLERATED {
            return Stop::Diverged { from };
        }
    }
}

/// Whether another server's checksum is the same as this one's was at the same entry, if known.
async fn agrees_with(server: &Server, id: ServerId, endpoint: &Endpoint) -> Option<bool> {
    let health = server.peers.ping(id, endpoint).await.ok()?;
    timeout(COMPARE_EVERY, server.applier.wait_for(health.applied)).await.ok()?;
    Some(server.applier.checksum_at(health.applied)? == health.checksum?)
}
