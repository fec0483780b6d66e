//! The leader's end of MPI start-up: exchange data and meetings in memory, and the calls that
//! need the replicated state. Nothing here outlives a term; servers resend what a new hub needs.

mod board;
mod names;
mod spawn;

use std::{collections::HashMap, time::Duration};

use forte_statemachine::{Job, NodeName, RunId, Step};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use uuid::Uuid;

pub(super) use self::board::{Board, Post};
use super::{
    Downstream, Upstream, World,
    message::{Answer, Call, Failure, FromHub, ToHub},
    world::View,
};
use crate::{Error, Runtime, protocol::ToAgent};

/// How long to wait before trying a call again when the log could not be written.
const RETRY: Duration = Duration::from_millis(100);

/// Serves every shepherd's PMI server for one term.
pub(crate) struct Hub {
    runtime: Runtime,
    board: Mutex<Board>,
    /// Each run's unanswered calls, which end when they are dropped.
    calls: Mutex<HashMap<RunId, JoinSet<()>>>,
}

impl Hub {
    pub fn new(runtime: Runtime) -> Self {
        Self { runtime, board: Mutex::default(), calls: Mutex::default() }
    }

    /// Takes a message from a run's server on `node`. It does not block.
    pub fn receive(&self, run: RunId, node: &NodeName, Upstream(message): Upstream) {
        let named: Vec<_> = match message {
            ToHub::Call(id, call) => {
                let caller = Caller { runtime: self.runtime.clone(), run, id };
                let mut calls = self.calls.lock();
                let calls = calls.entry(run).or_default();
                while calls.try_join_next().is_some() {}
                calls.spawn(answer(caller, node.clone(), call));
                return;
            }
            ToHub::Fetch(ref query) => vec![query.run],
            ToHub::Arrive { ref meeting, .. } => meeting.members.keys().copied().collect(),
            ToHub::Share(..) | ToHub::Exited(_) => Vec::new(),
        };
        let post = self.board.lock().receive((run, node.clone()), message);
        self.send(post);
        // No word will come of a run that is already over.
        let is_running = |job: &Job| job.run.step == Step::Launch;
        for other in named {
            if !self.runtime.view(|state| state.run(other).is_some_and(is_running)) {
                self.forget(other);
            }
        }
    }

    /// Drops what is kept for a run whose ranks have all gone.
    pub fn forget(&self, run: RunId) {
        self.calls.lock().remove(&run);
        let post = self.board.lock().forget(run);
        self.send(post);
    }

    fn send(&self, post: Post) {
        for ((run, node), message) in post {
            self.runtime.send(&node, ToAgent::Exchange { run, message: Downstream(message) });
        }
    }
}

/// One call from one run.
struct Caller {
    runtime: Runtime,
    run: RunId,
    /// Stays the same when the call is resent, so that its effect happens once.
    id: Uuid,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Registry(error) => error.into(),
            _ => Self::NotFound,
        }
    }
}

impl From<forte_registry::Error> for Failure {
    fn from(error: forte_registry::Error) -> Self {
        match error {
            forte_registry::Error::Invalid(_) | forte_registry::Error::Rejected(_) => Self::Invalid,
            _ => Self::Unavailable,
        }
    }
}

async fn answer(caller: Caller, node: NodeName, call: Call) {
    let answer = loop {
        match caller.attempt(&node, &call).await {
            Err(Failure::Unavailable) => tokio::time::sleep(RETRY).await,
            answer => break answer,
        }
    };
    let message = Downstream(FromHub::Answer(caller.id, answer));
    caller.runtime.send(&node, ToAgent::Exchange { run: caller.run, message });
}

impl Caller {
    async fn attempt(&self, node: &NodeName, call: &Call) -> Result<Answer, Failure> {
        let described = |job: Job| {
            let world = self.runtime.view(|state| World::of(&job, state)).into();
            let local = job.first_share(node).map(|share| share.ranks.clone());
            Answer::Job(View { world, local: local.unwrap_or_default() })
        };
        match call {
            Call::Describe(run) => {
                let job = self.runtime.state(|state| state.run(*run).cloned()).await?;
                job.filter(|job| job.size() > 0).map(described).ok_or(Failure::NotFound)
            }
            Call::Spawn(spawn) => self.spawn(spawn).await.map(described),
            Call::Publish { by, names, once } => {
                self.publish(by, names, *once).await.map(|()| Answer::Done)
            }
            Call::Lookup { names, patience } => {
                self.lookup(names, *patience).await.map(Answer::Found)
            }
            Call::Unpublish(names) => self.unpublish(names).await.map(|()| Answer::Done),
        }
    }
}
