//! The state machine as a projection of the registry's log. The two crates meet only here.

use std::{collections::VecDeque, sync::Arc};

use forte_registry::{Apply, Caller, Header, Projection};
use forte_statemachine::{
    Accepted, Change, Effect, Fact, GateState, Job, JobEvent, JobId, Rejection, RunId, State, Time,
};
use serde::{Deserialize, Serialize};

// The two crates do not know each other, so each names the newest version.
const _: () = assert!(State::NEWEST_VERSION == forte_registry::Version::NEWEST.0);

/// A job is mostly asked about just after it ends, so this many are kept to spare a replay.
const RECENT_JOBS: usize = 32;

/// Jobs and nodes, folded from the log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Jobs {
    /// Live jobs and nodes.
    pub state: State,
    /// A cache: the fold never reads it.
    #[serde(skip)]
    recent: VecDeque<Arc<Job>>,
}

impl Jobs {
    /// A job that is live or has only just ended.
    pub(crate) fn job(&self, id: JobId) -> Result<&Arc<Job>, Rejection> {
        let recent = || self.recent.iter().find(|job| job.id == id);
        self.state.live(id).or_else(|rejection| recent().ok_or(rejection))
    }

    fn carry_out(&mut self, effect: Effect, cx: &mut Apply<'_>) {
        match effect {
            Effect::Job(event) => publish(&event, cx),
            Effect::Node(event) => {
                let (kind, node) = (event.change.kind(), Some(event.node.as_str()));
                cx.emit(Header { kind, node, ..Header::default() }, &event);
            }
            Effect::RunOver(run) => cx.drop_segment(&run.segment()),
            Effect::Retired(job) => {
                self.recent.truncate(RECENT_JOBS - 1);
                self.recent.push_front(job);
            }
        }
    }
}

fn publish(event: &JobEvent, cx: &mut Apply<'_>) {
    let gate = event.change.gate().map(ToString::to_string);
    let header = Header {
        kind: event.change.kind(),
        job: Some(event.job.0),
        node: event.change.node().map(|node| node.as_str()),
        name: gate.as_deref(),
        closes: matches!(event.change, Change::Ended { .. }),
    };
    cx.emit(header, event);
}

impl Projection for Jobs {
    /// The head merges all that is waiting into one entry.
    type Fact = Vec<Fact>;
    /// The answer to the last fact; a client's entry has only one.
    type Reply = Result<Accepted, Rejection>;

    fn apply(&mut self, facts: Vec<Fact>, cx: &mut Apply<'_>) -> Self::Reply {
        let mut effects = Vec::new();
        self.state.set_version(cx.version().0);
        let reply = self.state.apply_entry(Time(cx.time()), facts, &mut effects);
        effects.into_iter().for_each(|effect| self.carry_out(effect, cx));
        reply
    }

    fn admits(&self, caller: &Caller) -> bool {
        self.state.run(RunId { job: caller.job.into(), attempt: caller.attempt.into() }).is_some()
    }

    fn has_opened(&self, job: u64, gate: &str) -> bool {
        let gate =
            gate.parse().ok().and_then(|name| self.state.job(job.into())?.run.gates.get(&name));
        gate.is_some_and(|gate| gate.rounds().any(|round| round.state == GateState::Open))
    }
}
