//! What waits to be proposed. A newer message replaces an older one, so it stays bounded.

use std::collections::{BTreeMap, VecDeque, btree_map::Entry};

use forte_statemachine::{Fact, NodeName, Registration, Report, RunId, State};
use parking_lot::Mutex;
use tokio::sync::Notify;

type Reporter = (RunId, NodeName);

#[derive(Default)]
pub(super) struct Inbox {
    waiting: Mutex<Waiting>,
    filled: Notify,
}

#[derive(Default)]
struct Waiting {
    joins: BTreeMap<NodeName, Registration>,
    reports: BTreeMap<Reporter, Report>,
    /// The first failure to reach the log decides a job's status, so order of arrival is kept.
    order: VecDeque<Reporter>,
    verdicts: Vec<Fact>,
}

/// What has been taken for one entry.
pub(super) struct Taken {
    joins: Vec<Registration>,
    reports: Vec<(Reporter, Report)>,
    verdicts: Vec<Fact>,
}

impl Inbox {
    pub fn join(&self, agent: Registration) {
        self.waiting.lock().joins.insert(agent.spec.name.clone(), agent);
        self.filled.notify_one();
    }

    pub fn report(&self, run: RunId, node: NodeName, report: Report) {
        let (reporter, mut waiting) = ((run, node), self.waiting.lock());
        if waiting.reports.insert(reporter.clone(), report).is_none() {
            waiting.order.push_back(reporter);
        }
        self.filled.notify_one();
    }

    /// Replaces the head's own findings. Each tick repeats those that still stand.
    pub fn judge(&self, verdicts: Vec<Fact>) {
        self.waiting.lock().verdicts = verdicts;
        self.filled.notify_one();
    }

    pub async fn filled(&self) {
        self.filled.notified().await;
    }

    /// Takes up to `limit` joins and as many reports.
    pub fn take(&self, limit: usize) -> Taken {
        let Waiting { joins, reports, order, verdicts } = &mut *self.waiting.lock();
        let first = order.drain(..limit.min(order.len()));
        let taken = Taken {
            reports: first.filter_map(|reporter| reports.remove_entry(&reporter)).collect(),
            joins: std::iter::from_fn(|| Some(joins.pop_first()?.1)).take(limit).collect(),
            verdicts: std::mem::take(verdicts),
        };
        if !order.is_empty() || !joins.is_empty() {
            self.filled.notify_one();
        }
        taken
    }

    /// Returns reports that did not reach the log. Heartbeats and ticks bring back the rest.
    pub fn put_back(&self, taken: Taken) {
        let Waiting { reports, order, .. } = &mut *self.waiting.lock();
        for (reporter, report) in taken.reports.into_iter().rev() {
            if let Entry::Vacant(vacant) = reports.entry(reporter.clone()) {
                vacant.insert(report);
                order.push_front(reporter);
            }
        }
    }
}

impl Taken {
    /// The facts among it that are news to `state`.
    pub fn facts(&self, state: &State) -> impl Iterator<Item = Fact> {
        let joins = self.joins.iter().filter(|agent| !state.has_joined(agent));
        let reports = self.reports.iter().filter_map(|((run, node), report)| {
            let report = state.run(*run)?.news(node, report);
            (report != Report::default()).then(|| Fact::Reported {
                run: *run,
                node: node.clone(),
                report,
            })
        });
        let joins = joins.map(|agent| Fact::NodeJoined(agent.clone().into()));
        joins.chain(reports).chain(self.verdicts.iter().cloned())
    }
}
