//! Making what runs agree with the roster, and waiting until it is ready.

use std::{collections::BTreeMap, time::Duration};

use forte_api::ClusterView;
use forte_statemachine::NodeState;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Cluster, ClusterError, Crew,
    steward::{Agents, Duty, Which},
};
use crate::error::Result;

const READY_WITHIN: Duration = Duration::from_secs(60);

impl Cluster {
    /// Saves the roster, starts whatever is down, and returns once every member takes part.
    ///
    /// If some hosts are absent, it does all that it can without them before it fails.
    pub async fn up(&self, crew: &mut Crew) -> Result<ClusterView> {
        self.save()?;
        let _ = std::fs::remove_file(self.home.join(super::DOWN_MARK));
        let mut agents = crew.ask(self, Duty::Start(Which::All)).await?;
        let is_absent = |host: &Option<_>| host.as_ref().is_some_and(|host| crew.is_absent(host));
        let mut servers = self.roster.servers.clone();
        servers.retain(|seat| !is_absent(&seat.host));
        if servers.len() * 2 <= self.roster.servers.len() {
            crew.require(|_| true)?;
        }

        let client = self.access().client()?.with_patience(Duration::ZERO);
        let (begun, mut has_looked_twice) = (Instant::now(), false);
        loop {
            // Without a majority the answer is slow, and a member may have died meanwhile.
            let missing = match timeout(Duration::from_secs(2), client.cluster()).await {
                Ok(Ok(view)) => match missing_from(&view, &servers, &agents) {
                    Some(missing) => missing,
                    None => return crew.require(|_| true).map(|()| view),
                },
                _ => "most of its servers".to_owned(),
            };
            crew.ask(self, Duty::Check).await?;
            // A member that had just been killed may have passed for running.
            if !has_looked_twice && begun.elapsed() > Duration::from_secs(1) {
                has_looked_twice = true;
                agents = crew.ask(self, Duty::Start(Which::All)).await?;
            }
            if begun.elapsed() > READY_WITHIN {
                return Err(ClusterError::NotReady { missing, dir: self.home.path().into() }.into());
            }
            sleep((begun.elapsed() / 8).min(Duration::from_millis(200))).await;
        }
    }
}

/// The first thing that keeps the cluster from being ready.
fn missing_from(view: &ClusterView, servers: &[super::Seat], agents: &Agents) -> Option<String> {
    if view.leader.is_none() {
        return Some("a leader".to_owned());
    }
    let is_down = |id| view.servers.iter().any(|server| server.id == id && !server.up);
    let joined = view.nodes.iter().filter(|node| node.state != NodeState::Lost);
    let joined: BTreeMap<_, _> = joined.map(|node| (&node.spec.name, &node.pid)).collect();
    let node = agents.iter().find(|(name, pid)| joined.get(name) != Some(&pid));
    let server = servers.iter().find(|seat| is_down(seat.id));
    server.map(super::Seat::name).or(node.map(|(name, _)| name.to_string()))
}
