//! What the log knows of a job's output. The output itself stays on the nodes.

use serde::{Deserialize, Serialize};

use super::{Job, Share};
use crate::{Attempt, Cause, Exit, Failure, NodeName, Step};

/// What is known of the output of one attempt on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeOutput {
    /// Its size, once the node has reported the exit of its last rank. Forte 0.1 logged none.
    pub bytes: Option<u64>,
    /// The attempt gave the node up, and the job went on without it.
    pub survived_loss: bool,
}

impl Share {
    pub(super) fn output(&self) -> NodeOutput {
        let bytes = self.output_bytes.filter(|_| self.live.is_empty());
        NodeOutput { bytes, survived_loss: self.abandoned }
    }
}

impl Job {
    /// Every attempt and node that may have output, earliest attempt first.
    pub fn output(&self) -> impl Iterator<Item = (Attempt, &NodeName, NodeOutput)> {
        let earlier = (0..).map(Attempt).zip(&self.earlier).flat_map(|(attempt, run)| {
            let known = |node| run.output.get(node).copied().unwrap_or_default();
            run.nodes.iter().map(move |node| (attempt, node, known(node)))
        });
        let launched = self.run.shares.iter().filter(|_| self.run.step >= Step::Launch);
        earlier.chain(launched.map(|(node, share)| {
            let survived_loss = share.abandoned && !self.fails_with(node);
            (self.attempt, node, NodeOutput { survived_loss, ..share.output() })
        }))
    }

    /// Whether the loss of `node` is a failure from which the job does not restart.
    fn fails_with(&self, node: &NodeName) -> bool {
        let is_loss = |failure: &Failure| {
            matches!(failure.cause, Cause::NodeLost | Cause::Exit { exit: Exit::Lost })
                && failure.nodes.contains(node)
        };
        !self.will_restart() && self.run.failures.iter().any(is_loss)
    }
}
