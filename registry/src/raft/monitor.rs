//! A replica's background work: publishing leadership, compacting the log, and keeping in contact.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use openraft::{Instant as _, async_runtime::WatchReceiver, errors::Fatal};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::{
    Health, Leadership, Stop, checksums, failover, log::Space, peer::CallError, server::Server,
    types::Types,
};
use crate::net::{DialError, DialFailure, Refusal};

const TICK: Duration = Duration::from_millis(100);

/// The pause after a chore, so that one that keeps failing costs little.
const REST: Duration = Duration::from_secs(1);

/// Runs until the replica must stop, and says why.
pub async fn run(server: &Server, snapshot_after_bytes: u64) -> Stop {
    let failure = tokio::select! {
        reason = server.peers.stopping() => return reason,
        reason = checksums::until_diverged(server) => return reason,
        failure = publish_leadership(server) => failure,
        Err(failure) = failover::run(server) => failure,
        Err(failure) = compact(server, snapshot_after_bytes) => failure,
        failure = keep_in_contact(server) => failure,
        () = make_way_when_full(server) => Fatal::Stopped,
    };
    Stop::Failed(Arc::new(failure))
}

/// Returns when openraft has stopped.
async fn publish_leadership(server: &Server) -> Fatal<Types> {
    let (mut changes, all) = (server.raft.server_metrics(), server.raft.metrics());
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut elected = None;
    loop {
        let leadership = {
            let metrics = all.borrow_watched();
            if let Err(failure) = &metrics.running_state {
                return failure.clone();
            }
            let is_new = metrics.current_leader.is_some() && elected != Some(metrics.vote);
            if is_new {
                elected = Some(metrics.vote);
                server.metrics.elections.inc();
            }
            let is_leader = metrics.state.is_leader();
            if is_leader {
                let alone = metrics.membership_config.voter_ids().eq([server.id]);
                let silence = metrics.last_quorum_acked.map(|at| at.into_inner().elapsed());
                let silence = if is_new || alone { Some(Duration::ZERO) } else { silence };
                if let Some(at) = silence.and_then(|silence| Instant::now().checked_sub(silence)) {
                    server.peers.touch(at);
                }
            }
            // A follower that cannot store entries hears from the leader, but falls behind.
            let keeps_up = is_leader || *server.space.borrow() != Space::Exhausted;
            let in_touch = server.peers.in_touch() && keeps_up;
            Leadership {
                leader: metrics.current_leader.filter(|_| in_touch || !is_leader),
                term: metrics.current_term,
                leading: is_leader && in_touch,
                in_touch,
            }
        };
        publish(server, leadership);
        tokio::select! {
            _ = ticks.tick() => server.publish_members(),
            changed = changes.changed() => if changed.is_err() {
                return all.borrow_watched().running_state.clone().err().unwrap_or(Fatal::Stopped);
            },
        }
    }
}

pub fn publish(server: &Server, now: Leadership) {
    if server.leadership.send_if_modified(|before| std::mem::replace(before, now) != now) {
        let Leadership { leader, term, leading, in_touch } = now;
        tracing::info!(leader = leader.map(|id| id.0), term, in_touch, "leadership changed");
        server.metrics.term.set(term.cast_signed());
        server.metrics.leading.set(leading.into());
        server.metrics.in_touch.set(in_touch.into());
    }
}

/// Keeps the log since the snapshot before last, so that a follower that was briefly away needs no
/// snapshot.
async fn compact(server: &Server, after_bytes: u64) -> Result<(), Fatal<Types>> {
    let Server { raft, applier, .. } = server;
    let latest = || raft.metrics().borrow_watched().snapshot;
    loop {
        sleep(TICK).await;
        if applier.is_snapshot_due(after_bytes) {
            let previous = latest();
            if let Some(previous) = previous {
                raft.trigger().purge_log(previous.index).await?;
            }
            raft.trigger().snapshot().await?;
            let written = async {
                while latest() == previous {
                    sleep(TICK).await;
                }
            };
            tokio::time::timeout(REST, written).await.ok();
        }
    }
}

/// Pings every member until each has answered, which records its mark and readies a connection for
/// the next election, and again while cut off, which is how a removed server finds out.
async fn keep_in_contact(server: &Server) -> Fatal<Types> {
    let mut greeted = None;
    loop {
        let membership = server.membership();
        let in_touch = server.peers.in_touch();
        if greeted.as_ref() != Some(&membership) || !in_touch {
            server.peers.retain(|id| membership.get_node(id).is_some());
            let others = membership.nodes().filter(|(id, _)| **id != server.id);
            let answers = join_all(others.map(|(id, at)| server.peers.ping(*id, at))).await;
            refuse_other_protocols(server, &answers);
            greeted = answers.iter().all(Result::is_ok).then_some(membership);
        }
        sleep(REST).await;
    }
}

/// A server that starts beside members of another protocol stops, so that whoever started it learns
/// why. One that already serves goes on.
fn refuse_other_protocols(server: &Server, answers: &[Result<Health, CallError>]) {
    for answer in answers {
        if let Err(CallError::Dial(error)) = answer
            && let DialError { endpoint, failure: DialFailure::Refused(refusal) } = error
            && matches!(refusal, Refusal::Version { .. })
        {
            tracing::error!(%error, "a member runs an incompatible release");
            if !server.peers.in_touch() {
                server.peers.stop(Stop::Incompatible(endpoint.clone()));
            }
        }
    }
}

/// A leader whose disk is full makes way for one whose disk is not. Returns if the log has closed.
async fn make_way_when_full(server: &Server) {
    let mut space = server.space.clone();
    while space.wait_for(|space| *space != Space::Free).await.is_ok() {
        if server.leadership.borrow().leading {
            server.hand_over(None).await.ok();
        }
        sleep(REST).await;
    }
    // openraft reports why, once it has noticed.
    sleep(REST).await;
}
