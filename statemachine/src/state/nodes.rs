//! Facts about nodes, and the accounts of what jobs hold on them.

use std::sync::Arc;

use super::{Effect, Transaction};
use crate::{
    JobId, Node, NodeChange, NodeCommand, NodeEvent, NodeName, Registration, Rejection, Time,
    fold::Footprint,
};

impl Transaction<'_> {
    pub(super) fn join(&mut self, agent: Registration) -> Result<(), Rejection> {
        let (name, slots, now) = (agent.spec.name.clone(), agent.spec.slots, self.now);
        if self.state.has_joined(&agent) {
            return Ok(());
        }
        // An agent that has forgotten the node's runs would start them again.
        let known = self.state.node(name.as_str()).map(|node| node.agent.epoch);
        if known != Some(agent.epoch) && self.state.runs_on(&name).next().is_some() {
            return Err(Rejection::NodeInUse(name));
        }
        match self.node_mut(&name) {
            Some(node) => (node.agent, node.lost, node.since) = (agent, false, now),
            None => drop(self.state.nodes.insert(name.clone(), Arc::new(Node::new(agent, now)))),
        }
        self.announce(&name, NodeChange::Joined { slots });
        Ok(())
    }

    pub(super) fn lose(&mut self, name: &NodeName, since: Time) -> Result<(), Rejection> {
        self.state.require_unchanged(name, false, since)?;
        let now = self.now;
        let node = self.node_mut(name).ok_or(Rejection::Outdated)?;
        (node.lost, node.since) = (true, now);
        let jobs = node.jobs.clone();
        self.announce(name, NodeChange::Lost);
        for id in jobs {
            // An earlier job's failure may have ended this one, if they are related.
            if let Some(job) = self.state.job(id) {
                self.tell(job.run_id(), |fold| fold.node_lost(name))?;
            }
        }
        Ok(())
    }

    pub(super) fn command_node(
        &mut self,
        name: &NodeName,
        command: NodeCommand,
    ) -> Result<(), Rejection> {
        let node = self.node_mut(name).ok_or_else(|| Rejection::UnknownNode(name.clone()))?;
        match (command, node.drained) {
            (NodeCommand::Drain, true) | (NodeCommand::Resume, false) => {}
            (NodeCommand::Drain, false) => {
                node.drained = true;
                self.announce(name, NodeChange::Drained);
            }
            (NodeCommand::Resume, true) => {
                node.drained = false;
                self.announce(name, NodeChange::Resumed);
            }
            (NodeCommand::Remove, _) if node.lost && node.jobs.is_empty() => {
                let revision = node.revision;
                self.state.changed.remove(&revision);
                self.state.nodes.remove(name);
                self.announce(name, NodeChange::Removed);
            }
            (NodeCommand::Remove, _) => return Err(Rejection::NodeInUse(name.clone())),
        }
        Ok(())
    }

    /// Returns what a job held, and takes what it holds now.
    pub(super) fn move_resources(&mut self, job: JobId, before: &Footprint, after: &Footprint) {
        // When one rank moves, nearly every share keeps its place in the list, and is left alone.
        for share in differing(&before.holdings, &after.holdings) {
            self.update(&share.node, |node| node.usage.release(share));
        }
        for share in differing(&after.holdings, &before.holdings) {
            self.update(&share.node, |node| node.usage.take(share));
        }
        for name in before.nodes.difference(&after.nodes) {
            self.update(name, |node| node.jobs.remove(&job));
            self.touch(name);
        }
        for name in after.nodes.difference(&before.nodes) {
            self.update(name, |node| node.jobs.insert(job));
        }
        self.state.openings += 1;
    }

    /// Notes that a node's orders may have changed.
    pub(super) fn touch(&mut self, name: &NodeName) {
        let revision = self.state.revision + 1;
        if let Some(node) = self.node_mut(name) {
            let earlier = std::mem::replace(&mut node.revision, revision);
            self.state.changed.remove(&earlier);
            self.state.changed.insert(revision, name.clone());
            self.state.revision = revision;
        }
    }

    fn announce(&mut self, name: &NodeName, change: NodeChange) {
        self.touch(name);
        self.state.openings += 1;
        self.state.node_changes += 1;
        self.effects.push(Effect::Node(NodeEvent { change, node: name.clone() }));
    }

    fn update<T>(&mut self, name: &NodeName, change: impl FnOnce(&mut Node) -> T) {
        self.node_mut(name).map(change);
    }

    fn node_mut(&mut self, name: &NodeName) -> Option<&mut Node> {
        self.state.nodes.get_mut(name).map(Arc::make_mut)
    }
}

/// The items that `other` does not have at the same position.
fn differing<'a, T: PartialEq>(items: &'a [T], other: &'a [T]) -> impl Iterator<Item = &'a T> {
    items.iter().enumerate().filter(|(at, item)| other.get(*at) != Some(item)).map(|(_, item)| item)
}
