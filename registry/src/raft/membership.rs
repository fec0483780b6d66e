//! Changes of members and of leader, as the leader makes them.
//!
//! Each is safe to repeat, and repeating one that was interrupted completes it.

use std::{collections::BTreeSet, time::Duration};

use openraft::{ChangeMembers, LogIdOptionExt, async_runtime::WatchReceiver};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::{ChangeError, Error, Leadership, server::Server};
use crate::net::{Endpoint, ServerId};

const POLL: Duration = Duration::from_millis(10);

/// The caller should ask again, of whoever leads by then.
const ASK_AGAIN: ChangeError = ChangeError::Unavailable(Error::NoLeader);

#[derive(Clone, Serialize, Deserialize)]
pub enum Change {
    Add(ServerId, Endpoint),
    Remove(ServerId),
    LeadBy(ServerId),
}

impl Server {
    /// Returns a log index at which the change has been made.
    pub async fn change(&self, change: &Change) -> Result<u64, ChangeError> {
        let _one_at_a_time = match change {
            Change::Add(..) | Change::Remove(_) => Some(self.changing.lock().await),
            Change::LeadBy(_) => None,
        };
        // Only a leader with a majority and a current state may judge the change.
        let policy = openraft::ReadPolicy::ReadIndex;
        self.raft.ensure_linearizable(policy).await.map_err(|_| ASK_AGAIN)?;
        match *change {
            Change::Add(id, ref endpoint) => self.add(id, endpoint).await?,
            Change::Remove(id) => self.remove(id).await?,
            Change::LeadBy(id) if id != self.id => self.hand_over(Some(id)).await?,
            Change::LeadBy(_) => {}
        }
        Ok(self.applier.applied_index())
    }

    pub fn next_id(&self) -> ServerId {
        let highest = self.applier.applied().highest_id;
        let highest = self.membership().nodes().map(|(id, _)| *id).fold(highest, Ord::max);
        ServerId(highest.0.saturating_add(1))
    }

    async fn add(&self, id: ServerId, endpoint: &Endpoint) -> Result<(), ChangeError> {
        let membership = self.membership();
        if membership.get_node(&id) != Some(endpoint) {
            let next = self.next_id();
            if id < next {
                return Err(ChangeError::IdUsed { id, next });
            }
            if let Some((&by, _)) = membership.nodes().find(|(_, used)| *used == endpoint) {
                return Err(ChangeError::EndpointUsed { endpoint: endpoint.clone(), by });
            }
            self.reach(id, endpoint).await?;
            self.edit(ChangeMembers::AddNodes([(id, endpoint.clone())].into())).await?;
        }
        // It votes only once it has the log; until then it cannot hold up a commit.
        let target = self.applier.applied_index();
        while id != self.id && self.replicated(id).ok_or(ASK_AGAIN)? <= target {
            self.reach(id, endpoint).await?;
            sleep(POLL).await;
        }
        self.edit(ChangeMembers::AddVoterIds([id].into())).await
    }

    async fn remove(&self, id: ServerId) -> Result<(), ChangeError> {
        let membership = self.membership();
        if membership.get_node(&id).is_none() {
            let is_former = id != ServerId(0) && id < self.next_id();
            return if is_former { Ok(()) } else { Err(ChangeError::NotAMember(id)) };
        }
        let staying: BTreeSet<_> = membership.voter_ids().filter(|&voter| voter != id).collect();
        let mut up = 0;
        for (&voter, endpoint) in membership.nodes().filter(|(id, _)| staying.contains(id)) {
            up += usize::from(voter == self.id || self.peers.ping(voter, endpoint).await.is_ok());
        }
        if up <= staying.len() / 2 {
            return Err(ChangeError::WouldLoseMajority(id));
        }
        if id == self.id {
            self.hand_over(None).await?;
            return Err(ASK_AGAIN);
        }
        self.edit(ChangeMembers::RemoveVoters([id].into())).await?;
        if self.membership().get_node(&id).is_some() {
            self.edit(ChangeMembers::RemoveNodes([id].into())).await?;
        }
        Ok(())
    }

    async fn edit(&self, edit: ChangeMembers<ServerId, Endpoint>) -> Result<(), ChangeError> {
        self.raft.change_membership(edit, false).await.map(drop).map_err(|_| ASK_AGAIN)
    }

    /// Waits for a server to answer, for as long as a proposal would wait.
    async fn reach(&self, id: ServerId, endpoint: &Endpoint) -> Result<(), ChangeError> {
        let deadline = Instant::now() + self.patience;
        while let Err(error) = self.peers.ping(id, endpoint).await {
            if Instant::now() >= deadline {
                return Err(ChangeError::Unreachable { id, reason: error.to_string() });
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// How many entries a follower is known to have, or `None` if this server does not lead it.
    fn replicated(&self, id: ServerId) -> Option<u64> {
        Some(self.raft.metrics().borrow_watched().replication.as_ref()?.get(&id)?.next_index())
    }

    /// Passes leadership to `to`, or to the follower with the longest log.
    pub async fn hand_over(&self, to: Option<ServerId>) -> Result<(), ChangeError> {
        let membership = self.membership();
        if let Some(id) = to.filter(|id| membership.get_node(id).is_none()) {
            return Err(ChangeError::NotAMember(id));
        }
        let mut candidates: Vec<_> = membership.voter_ids().filter(|&id| id != self.id).collect();
        candidates.retain(|&id| to.is_none_or(|to| to == id));
        candidates.sort_by_cached_key(|&id| self.replicated(id));
        while let Some(id) = candidates.pop() {
            // Writes pause during a transfer, so make sure of the successor first.
            if let Some(endpoint) = membership.get_node(&id)
                && self.peers.ping(id, endpoint).await.is_ok_and(|health| !health.disk_full)
            {
                return self.transfer(id, endpoint).await;
            }
        }
        Err(to.map_or(ChangeError::NoSuccessor, ChangeError::CannotLead))
    }

    async fn transfer(&self, to: ServerId, at: &Endpoint) -> Result<(), ChangeError> {
        let mut leadership = self.leadership.subscribe();
        let term = leadership.borrow().term;
        self.raft.trigger().transfer_leader(to).await.map_err(|_| ASK_AGAIN)?;
        let settled = |now: &Leadership| now.term > term && now.leader.is_some();
        // It may be stopping too.
        let gone = async {
            while self.peers.ping(to, at).await.is_ok() {
                sleep(POLL).await;
            }
        };
        tokio::select! {
            now = timeout(self.patience, leadership.wait_for(settled)) => match now {
                Ok(Ok(now)) if now.leader == Some(to) => Ok(()),
                _ => Err(ASK_AGAIN),
            },
            () = gone => Err(ASK_AGAIN),
        }
    }
}
