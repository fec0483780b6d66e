//! Judging silence: when a node is lost, and when its leases have surely run out.
//!
//! A new leader starts every count from zero, and time counts only as the caller feeds it in.
//! Both errors are on the side of waiting longer, which is what keeps leases safe.

use std::{collections::BTreeMap, time::Duration};

use forte_statemachine::{Fact, Node, NodeName, State};

/// Time for a shepherd to kill its ranks once its lease has expired.
const KILL_MARGIN: Duration = Duration::from_secs(1);

/// How often agents send heartbeats, and the head counts them.
pub fn heartbeat(node_timeout: Duration) -> Duration {
    (node_timeout / 10).max(Duration::from_millis(10))
}

/// How long each silent node has been silent.
pub struct Liveness {
    node_timeout: Duration,
    silences: BTreeMap<NodeName, Duration>,
}

impl Liveness {
    pub fn new(node_timeout: Duration) -> Self {
        Self { node_timeout, silences: BTreeMap::new() }
    }

    /// Adds `elapsed` to the silence of each node not `heard` since the last tick.
    pub fn tick(
        &mut self,
        state: &State,
        elapsed: Duration,
        mut heard: impl FnMut(&Node) -> bool,
    ) -> Vec<Fact> {
        let (earlier, mut facts) = (std::mem::take(&mut self.silences), Vec::new());
        for node in state.nodes().filter(|node| !heard(node)) {
            let (name, since) = (&node.agent.spec.name, node.since);
            let silence = earlier.get(name).copied().unwrap_or_default() + elapsed;
            self.silences.insert(name.clone(), silence);
            if !node.lost {
                let lost = Fact::NodeLost { node: name.clone(), since };
                facts.extend((silence >= self.node_timeout).then_some(lost));
                continue;
            }
            for job in state.runs_on(name) {
                let lease = Duration::from(job.spec.lease().unwrap_or_default());
                // A twentieth more covers any difference between the two clocks' rates.
                if silence >= lease + lease / 20 + KILL_MARGIN {
                    facts.push(Fact::LeaseRanOut { run: job.run_id(), node: name.clone(), since });
                }
            }
        }
        facts
    }
}
