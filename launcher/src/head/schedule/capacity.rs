//! The nodes with a usage to place against: the real one, or one that asks "what if".

use std::{borrow::Cow, collections::BTreeSet};

use forte_statemachine::{
    Job, Node, NodeName, NodeState, Rank, Restarted, State,
    placement::{self, Candidate, NodeShare, Relocation, Usage},
};

/// Every node, by name.
pub struct Capacity<'a>(Vec<(&'a Node, Cow<'a, Usage>)>);

impl<'a> Capacity<'a> {
    /// The nodes as they are.
    pub fn current(state: &'a State) -> Self {
        let usage = |node: &'a Node| match node.state() {
            NodeState::Up => Cow::Borrowed(&node.usage),
            _ => Cow::Owned(Usage::unavailable()),
        };
        Self(state.nodes().map(|node| (node, usage(node))).collect())
    }

    /// The nodes as if no job ran, with no room on any that `is_away`.
    pub fn idle(state: &'a State, is_away: impl Fn(&Node) -> bool) -> Self {
        let usage = |node| if is_away(node) { Usage::unavailable() } else { Usage::default() };
        Self(state.nodes().map(|node| (node, Cow::Owned(usage(node)))).collect())
    }

    /// The same, with no room on these nodes.
    pub fn without(mut self, nodes: &BTreeSet<NodeName>) -> Self {
        for node in nodes {
            self.usage(node).into_iter().for_each(|usage| *usage = Usage::unavailable());
        }
        self
    }

    pub fn candidates(&self) -> Vec<Candidate<'_>> {
        self.0.iter().map(|(node, usage)| Candidate { spec: &node.agent.spec, usage }).collect()
    }

    pub fn take(&mut self, share: &NodeShare) {
        self.usage(&share.node).into_iter().for_each(|usage| usage.take(share));
    }

    /// Trades the place that a homeless rank still holds for a new one, if there is any.
    pub fn reseat(&mut self, job: &Job, rank: Rank, restarted: &Restarted) -> Option<NodeShare> {
        let first = || Some(job.first_share(&restarted.node)?.only(&[rank].into_iter().collect()));
        let held = restarted.seat.clone().or_else(first)?;
        let peers = job.run.shares.iter().filter(|(_, share)| !share.live.is_empty());
        let moved = Relocation {
            plan: &job.spec.plan,
            app: &job.spec.apps.get(job.app_of(rank))?.plan,
            rank,
            job_size: job.size(),
            from: &restarted.node,
            previous: restarted.left.as_ref(),
            peers: &peers.map(|(node, _)| node.clone()).collect::<Vec<_>>(),
            constrain: job.spec.recovery.constrain,
        };
        self.usage(&held.node)?.release(&held);
        // A node runs each attempt at most once, so one that was given up cannot take it again.
        let (away, mut nodes) = (Usage::unavailable(), self.candidates());
        for node in &mut nodes {
            if job.run.shares.get(&node.spec.name).is_some_and(|share| share.abandoned) {
                node.usage = &away;
            }
        }
        let seat = placement::relocate(&moved, &nodes).ok();
        self.take(seat.as_ref().unwrap_or(&held));
        seat
    }

    fn usage(&mut self, name: &NodeName) -> Option<&mut Usage> {
        let at = self.0.binary_search_by_key(&name, |(node, _)| &node.agent.spec.name).ok()?;
        Some(self.0[at].1.to_mut())
    }
}
