//! Elects a leader without waiting for the timers, when there is plainly none.
//!
//! If the leader's connection closes and its port refuses a new one, its process is gone. Each
//! follower then ends its own lease and calls an election. This is safe even if the guess is wrong:
//! no read relies on a lease, and pre-vote lets an election start only if a majority agrees.

use std::{io::ErrorKind, time::Duration};

use openraft::{
    Instant as _, async_runtime::WatchReceiver, errors::Fatal, raft::TransferLeaderRequest,
};
use tokio::time::{Instant, sleep};

use super::{
    peer::CallError,
    server::Server,
    types::{Types, Vote},
};
use crate::net::{DialError, DialFailure, ServerId};

/// The head start that each voter has on the next, and the first pause between attempts.
const STAGGER: Duration = Duration::from_millis(2);

/// Pauses double this often, so that a slow network gets to finish a round.
const DOUBLINGS: u32 = 7;

/// A dead leader's last messages may still be arriving for this long.
const STRAGGLERS: Duration = Duration::from_millis(100);

/// Runs for as long as the replica does.
pub async fn run(server: &Server) -> Result<(), Fatal<Types>> {
    campaign(server, vote(server), None).await?;
    loop {
        server.leader_hung_up.notified().await;
        let vote = vote(server);
        let leader = vote.leader_id.node_id;
        if vote.committed && leader != server.id && is_gone(server, leader).await {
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
    for attempt in 0..DOUBLINGS {
        match server.peers.ping(leader, endpoint).await {
            Ok(_) | Err(CallError::TimedOut) => break,
            Err(CallError::Dial(DialError { failure: DialFailure::Io(error), .. }))
                if error.kind() == ErrorKind::ConnectionRefused =>
            {
                return true;
            }
            // A dying process closes its sockets one by one, and may not have reached its listener.
            Err(_) if attempt == 0 => {}
            Err(_) => sleep(STAGGER * (1 << attempt) / 2).await,
        }
    }
    false
}

/// Asks for pre-votes until anyone moves on from `stale`, or its leader turns out to be alive.
async fn campaign(
    server: &Server,
    stale: Vote,
    gone: Option<ServerId>,
) -> Result<(), Fatal<Types>> {
    let ahead = |id: &ServerId| *id < server.id && Some(*id) != gone;
    let rank = server.membership().voter_ids().filter(ahead).count() as u32;
    let quiet_from = Instant::now() + STRAGGLERS;
    let hears_leader = || {
        let contact = server.raft.server_metrics().borrow_watched().last_leader_contact;
        contact.is_some_and(|at| at.into_inner().elapsed() < quiet_from.elapsed())
    };
    let mut attempt = 0u32;
    // Asked of the core itself: its metrics lag while it syncs a vote, and another round then
    // would abandon the election that is under way.
    let is_open = || server.raft.with_raft_state(move |state| *state.vote_ref() == stale);
    while is_open().await? && !hears_leader() {
        if let Some(gone) = gone {
            // A transfer to the leader itself does nothing but end the lease.
            let end_lease = TransferLeaderRequest::new(stale, gone, None);
            server.raft.handle_transfer_leader(end_lease).await?.ok();
        }
        if attempt >= rank {
            server.raft.trigger().elect(true).await?;
        }
        sleep(STAGGER * (1 << attempt.saturating_sub(rank).min(DOUBLINGS))).await;
        attempt = attempt.saturating_add(1);
    }
    Ok(())
}
