//! One server's runtime: the way in for clients and agents, and the home of the head.
//!
//! Every method works on any server. Reads are linearizable, and a write may be retried anywhere
//! with the same request id.

mod access;
mod gates;
mod history;
mod submit;

use std::{sync::Arc, time::Duration};

use forte_registry::{
    Registry, RequestId,
    net::{Channel, Token},
    raft::{Member, Replica},
};
use forte_statemachine::{
    Accepted, Command, Fact, Job, JobId, NodeCommand, NodeName, Rejection, State,
};
use tokio::{runtime::Handle, sync::watch};
use uuid::Uuid;

pub use self::{
    access::{Principal, reader_token},
    gates::Passage,
};
use crate::{
    Error, Jobs,
    head::{self, Agents, Term},
    node,
    protocol::{FromAgent, Link, ToAgent},
};

/// A runtime's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// The owner's token, from which all others are derived.
    pub token: Token,
    /// How long a node may be silent before it is lost.
    pub node_timeout: Duration,
    /// Whether a lost node may come back, so that it is worth waiting for. Not in standalone.
    pub nodes_return: bool,
}

impl Config {
    /// The default of [`node_timeout`](Self::node_timeout).
    pub const NODE_TIMEOUT: Duration = Duration::from_secs(10);

    /// The default settings.
    pub fn new(token: Token) -> Self {
        Self { token, node_timeout: Self::NODE_TIMEOUT, nodes_return: true }
    }
}

/// A registry with jobs, a head for whenever it leads, and its links to agents. Cheap to clone.
#[derive(Clone)]
pub struct Runtime(Arc<Shared>);

struct Shared {
    registry: Registry<Jobs>,
    config: Config,
    agents: Agents,
    term: watch::Sender<Option<Arc<Term>>>,
}

/// What goes with a write.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The same for every retry of one write.
    pub id: RequestId,
    /// Who asks. The fold refuses a rank's write once its attempt is over, even if its token was
    /// good a moment ago.
    pub principal: Principal,
}

impl Request {
    /// A write of the owner's that will not be retried.
    pub fn once() -> Self {
        Self { id: RequestId::once(), principal: Principal::Owner }
    }

    /// A write that may be retried under `key`.
    pub fn keyed(key: Uuid, principal: Principal) -> Self {
        Self { id: RequestId::keyed(key), principal }
    }
}

impl Runtime {
    /// Starts the head, which works whenever this member leads, until the tokio runtime ends.
    pub fn start(registry: Registry<Jobs>, config: Config) -> Self {
        let (agents, term) = Default::default();
        let runtime = Self(Arc::new(Shared { registry, config, agents, term }));
        tokio::spawn(head::run(runtime.clone()));
        runtime
    }

    /// The registry underneath.
    pub fn registry(&self) -> &Registry<Jobs> {
        &self.0.registry
    }

    /// Serves an agent until its link ends.
    pub fn accept_agent(&self, link: Link<ToAgent, FromAgent>) {
        tokio::spawn(head::serve_agent(self.clone(), link));
    }

    /// Serves an agent that has connected over the network.
    pub fn accept_remote_agent(&self, channel: Channel) {
        let _thread = self.agents().thread_for_next().map(Handle::enter);
        self.accept_agent(channel.into());
    }

    /// Orders something of a job.
    pub async fn command(
        &self,
        request: Request,
        job: JobId,
        command: Command,
    ) -> Result<(), Error> {
        self.propose(request, Fact::Commanded(job, command)).await.map(drop)
    }

    /// Orders something of a node.
    pub async fn node_command(
        &self,
        id: RequestId,
        node: NodeName,
        command: NodeCommand,
    ) -> Result<(), Error> {
        let request = Request { id, principal: Principal::Owner };
        self.propose(request, Fact::NodeCommanded(node, command)).await.map(drop)
    }

    /// Reads live jobs and nodes. The fold waits meanwhile, so be brief; a clone is cheap.
    pub async fn state<R>(&self, read: impl FnOnce(&State) -> R) -> Result<R, Error> {
        self.registry().barrier().await?;
        Ok(self.view(read))
    }

    /// Like [`state`](Self::state), but at once and perhaps behind the leader.
    pub fn view<R>(&self, read: impl FnOnce(&State) -> R) -> R {
        self.registry().view(|jobs| read(&jobs.state))
    }

    /// Reads a job, live or ended.
    pub async fn job<R>(&self, id: JobId, read: impl FnOnce(&Job) -> R) -> Result<R, Error> {
        self.registry().barrier().await?;
        let job = self.watch_job(id, |job| Some(job.clone())).await?;
        Ok(read(&job))
    }

    /// Looks at a job now and after each change, until `look` has an answer. The fold waits for
    /// each look, so be brief.
    ///
    /// If it has none for the ended job, the result is [`Rejection::Ended`].
    pub async fn until<R>(
        &self,
        id: JobId,
        mut look: impl FnMut(&Job) -> Option<R>,
    ) -> Result<R, Error> {
        self.registry().barrier().await?;
        self.watch_job(id, |job| look(job)).await
    }

    async fn watch_job<R>(
        &self,
        id: JobId,
        mut look: impl FnMut(&Arc<Job>) -> Option<R>,
    ) -> Result<R, Error> {
        let (mut changes, mut leadership) =
            (self.registry().changes(), self.registry().leadership());
        loop {
            changes.mark_unchanged();
            let seen = self.registry().view(|jobs| jobs.job(id).map(|job| (look(job), job.ended)));
            match seen {
                Ok((Some(answer), _)) => return Ok(answer),
                Ok((None, None)) => {}
                Ok((None, Some(_))) => return Err(Rejection::Ended(id).into()),
                Err(ended @ Rejection::Ended(_)) => {
                    return look(&Arc::new(self.replay(id, None).await?)).ok_or(ended.into());
                }
                Err(unknown) => return Err(unknown.into()),
            }
            tokio::select! {
                _ = changes.changed() => {}
                _ = leadership.changed() => {}
            }
            // A server that is cut off would never see the change. The barrier waits out an
            // election, and otherwise fails so that the client asks elsewhere.
            if !leadership.borrow_and_update().in_touch {
                self.registry().barrier().await?;
            }
        }
    }

    /// Asks something of a node's agent. Safe to cancel.
    pub(crate) async fn call(
        &self,
        node: &NodeName,
        call: node::Call,
    ) -> Result<node::Answer, Error> {
        let answer = async { self.agents().get(node)?.call(call).await };
        answer.await.ok_or_else(|| Error::Unreachable(node.clone()))
    }

    /// Sends a message to a node's agent, after those sent before it, without waiting.
    ///
    /// It is lost only with the link, and a new link starts with a [`ToAgent::Lead`].
    pub(crate) fn send(&self, node: &NodeName, message: ToAgent) {
        if let Some(session) = self.agents().get(node) {
            session.post(message);
        }
    }

    async fn propose(&self, request: Request, fact: Fact) -> Result<Accepted, Error> {
        fact.check()?;
        let fact = match request.principal {
            Principal::Rank(run) => Fact::ByRank(run, fact.into()),
            Principal::Owner | Principal::Reader => fact,
        };
        Ok(self.registry().propose(request.id, vec![fact]).await??)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn agents(&self) -> &Agents {
        &self.0.agents
    }

    /// The term that this server leads, once its state has caught up.
    pub(crate) fn term(&self) -> &watch::Sender<Option<Arc<Term>>> {
        &self.0.term
    }

    /// Every server. A standalone runtime has none to dial.
    pub(crate) fn members(&self) -> watch::Receiver<Vec<Member>> {
        self.registry().replica().map_or_else(|| watch::channel(Vec::new()).1, Replica::members)
    }
}

/// The remembered reply to a request id belongs to another kind of request.
fn request_reused() -> Error {
    Error::Registry(forte_registry::Rejection::RequestReused.into())
}
