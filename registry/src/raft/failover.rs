//! Elects a leader without waiting for the timers, when there is plainly none.
//!
//! If the leader's connection closes and its port refuses a new one, its process is gone. Each
//! follower then ends its own lease and calls an election. This is safe even if the guess is wrong:
//! no read relies on a lease, and pre-vote lets an election start only if a majority agrees.

use std::{io::ErrorKind, time::Duration};

use openraft::{async_runtime::WatchReceiver, errors::Fatal, raft::TransferLeaderRequest};
use tokio::time::{sleep, timeout};

use super::{
    peer::CallError,
    server::Server,
    types::{Types, Vote},
};
use crate::net::{DialError, DialFailure, ServerId};

/// The head start that each voter has on the next, and the first pause between its attempts.
const STAGGER: Duration = Duration::from_millis(2);

/// Pauses double, so that a slow network gets to finish a round. By the last, the timers are due.
const ATTEMPTS: u32 = 7;

const PROBE_DEADLINE: Duration = Duration::from_millis(250);

/// Runs for as long as the replica does.
pub async fn run(server: &Server) -> Result<(), Fatal<Types>> {
    campaign(server, vote(server), None).await?;
    loop {
        server.leader_hung_up.notified().await;
        let vote = vote(server);
        let leader = vote.leader_id.node_id;
        if vote.committed
            && leader != server.id
            && timeout(PROBE_DEADLINE, is_gone(server, leader)).await == Ok(true)
        {
            tracing::info!(%leader, "the leader's process is gone");
            campaign(server, vote, Some(leader)).await?;
        }
    }
}

fn vote(server: &Server) -> Vote {
    server.raft.server_metrics().borrow_watched().vote
}

async fn is_gone(server: &Server, leader: ServerId) -> bool {
    let membership = server.membership();
    let Some(endpoint) = membership.get_node(&leader) else { return false };
    loop {
        match server.peers.connect(leader, endpoint).await {
            Ok(_) => return false,
            Err(CallError::Dial(DialError { failure: DialFailure::Io(error), .. }))
                if error.kind() == ErrorKind::ConnectionRefused =>
            {
                return true;
            }
            // A dying process closes its sockets one by one, and may not have reached its listener.
            Err(_) => sleep(Duration::from_millis(1)).await,
        }
    }
}

/// Asks for pre-votes until someone, here or elsewhere, has moved on from `stale`.
async fn campaign(
    server: &Server,
    stale: Vote,
    gone: Option<ServerId>,
) -> Result<(), Fatal<Types>> {
    let ahead = |id: &ServerId| *id < server.id && Some(*id) != gone;
    let rank = server.membership().voter_ids().filter(ahead).count() as u32;
    for attempt in 0u32..rank + ATTEMPTS {
        if vote(server) != stale {
            break;
        }
        if let Some(gone) = gone {
            // A transfer to the leader itself does nothing but end the lease.
            let end_lease = TransferLeaderRequest::new(stale, gone, None);
            server.raft.handle_transfer_leader(end_lease).await?.ok();
        }
        if attempt >= rank {
            server.raft.trigger().elect(true).await?;
        }
        sleep(STAGGER * (1 << attempt.saturating_sub(rank))).await;
    }
    Ok(())
}
