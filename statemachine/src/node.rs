//! Nodes, as the log knows them.

use std::{collections::BTreeSet, net::IpAddr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    JobId, Time,
    placement::{NodeSpec, Usage},
};

/// An agent's account of itself and its node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    /// The node's name and resources.
    pub spec: NodeSpec,
    /// Stays the same for as long as the agent remembers which runs it has started.
    pub epoch: uuid::Uuid,
    /// The agent's process id.
    pub pid: u32,
    /// The address by which other nodes reach this one.
    pub address: IpAddr,
    /// Whether the node has InfiniBand or other fabric hardware.
    pub fabric: bool,
}

/// A node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    /// What its agent last said.
    pub agent: Registration,
    /// It has been silent for too long.
    pub lost: bool,
    /// It takes no new jobs.
    pub drained: bool,
    /// When it last joined or was lost.
    pub since: Time,
    /// What jobs hold on it.
    pub usage: Usage,
    /// The jobs that have a share of it.
    pub jobs: BTreeSet<JobId>,
    /// Its entry in the index of changed nodes.
    pub(crate) revision: u64,
}

/// A node's state, in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    /// It takes jobs.
    Up,
    /// It is in touch, but takes no new jobs.
    Drained,
    /// It has been silent for too long.
    Lost,
}

impl Node {
    pub(crate) fn new(agent: Registration, since: Time) -> Self {
        let (usage, jobs) = Default::default();
        Self { agent, lost: false, drained: false, since, usage, jobs, revision: 0 }
    }

    /// Its state, in a word.
    pub fn state(&self) -> NodeState {
        match (self.lost, self.drained) {
            (true, _) => NodeState::Lost,
            (false, true) => NodeState::Drained,
            (false, false) => NodeState::Up,
        }
    }
}
