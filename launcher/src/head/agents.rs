//! The agents that this server has links to, leader or not.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use forte_statemachine::{Node, NodeName, Registration, State};
use parking_lot::{Mutex, RwLock};
use tokio::{
    runtime::{Builder, Handle},
    sync::{Notify, mpsc, oneshot, watch},
};
use tokio_util::sync::CancellationToken;

use crate::{
    node::{Answer, CALL_WAIT, Call},
    protocol::ToAgent,
};

/// An agent that falls this many posted messages behind loses its link, and starts afresh.
const MAX_POSTED: usize = 65_536;

/// How many agents the server's own thread serves.
const CROWD: usize = 64;

/// The nodes whose link has closed, and has not been made again.
pub(super) type Unlinked = Arc<BTreeSet<NodeName>>;

#[derive(Default)]
pub(crate) struct Agents {
    unlinked: watch::Sender<Unlinked>,
    sessions: RwLock<BTreeMap<NodeName, Arc<Session>>>,
    crowd: OnceLock<Option<Handle>>,
}

impl Agents {
    /// The thread that should serve one more agent, if not the caller's.
    ///
    /// A few agents are quickest on the server's own thread. Thousands that all speak at once would
    /// queue ahead of Raft's heartbeats there, and cost the leader its term.
    pub fn thread_for_next(&self) -> Option<&Handle> {
        if self.sessions.read().len() < CROWD {
            return None;
        }
        let start = || {
            let runtime = Builder::new_current_thread().enable_time().build().ok()?;
            let (handle, thread) =
                (runtime.handle().clone(), thread::Builder::new().name("agents".into()));
            thread
                .spawn(move || runtime.block_on(std::future::pending::<()>()))
                .ok()
                .map(|_| handle)
        };
        self.crowd.get_or_init(start).as_ref()
    }

    pub fn get(&self, node: &NodeName) -> Option<Arc<Session>> {
        self.sessions.read().get(node).cloned()
    }

    /// Whether a node's own agent has spoken since this was last asked.
    pub(super) fn has_heard(&self, node: &Node) -> bool {
        self.get(&node.agent.spec.name).is_some_and(|session| {
            session.agent.epoch == node.agent.epoch && session.heard.swap(false, Relaxed)
        })
    }

    /// Makes this the node's session, and closes any other.
    pub(super) fn insert(&self, session: &Arc<Session>) {
        let (name, mut sessions) = (&session.agent.spec.name, self.sessions.write());
        let replaced = sessions.insert(name.clone(), session.clone());
        self.unlinked.send_if_modified(|all| all.contains(name) && Arc::make_mut(all).remove(name));
        replaced.inspect(|replaced| replaced.closed.cancel());
    }

    pub(super) fn remove(&self, session: &Arc<Session>) {
        let (name, mut sessions) = (&session.agent.spec.name, self.sessions.write());
        if sessions.get(name).is_some_and(|current| Arc::ptr_eq(current, session)) {
            sessions.remove(name);
            self.unlinked.send_if_modified(|all| Arc::make_mut(all).insert(name.clone()));
        }
        session.closed.cancel();
    }

    /// A node that has yet to link to this server is not among them, so a new leader places at once.
    pub(super) fn unlinked(&self) -> watch::Receiver<Unlinked> {
        self.unlinked.subscribe()
    }

    pub(super) fn forget_removed_nodes(&self, state: &State) {
        let is_known = |name: &NodeName| state.node(name.as_str()).is_some();
        if !self.unlinked.borrow().iter().all(is_known) {
            self.unlinked.send_modify(|all| Arc::make_mut(all).retain(is_known));
        }
    }
}

/// One link to one agent.
pub(crate) struct Session {
    pub(super) agent: Registration,
    pub(super) tx: mpsc::Sender<ToAgent>,
    pub(super) heard: AtomicBool,
    pub(super) spoke: Notify,
    /// The node's orders may have changed, or a message has been posted.
    pub(super) woken: Notify,
    pub(super) closed: CancellationToken,
    pub(super) posted: Mutex<VecDeque<ToAgent>>,
    calls: Mutex<BTreeMap<u64, oneshot::Sender<Answer>>>,
    last_call: AtomicU64,
}

impl Session {
    pub(super) fn new(agent: Registration, tx: mpsc::Sender<ToAgent>) -> Self {
        let (heard, spoke, woken, closed, posted, calls, last_call) = Default::default();
        Self { agent, tx, heard, spoke, woken, closed, posted, calls, last_call }
    }

    pub fn wake(&self) {
        self.woken.notify_one();
    }

    /// Queues a message to follow the node's orders.
    pub fn post(&self, message: ToAgent) {
        let mut posted = self.posted.lock();
        if posted.len() < MAX_POSTED {
            posted.push_back(message)
        } else {
            self.closed.cancel()
        }
        self.wake();
    }

    /// The agent's answer, unless the link ends first or the agent is silent.
    pub async fn call(&self, call: Call) -> Option<Answer> {
        let (number, (reply, answer)) = (self.last_call.fetch_add(1, Relaxed), oneshot::channel());
        self.calls.lock().insert(number, reply);
        let _pending = Pending { session: self, number };
        let exchange = async {
            self.tx.send(ToAgent::Call(number, call)).await.ok()?;
            answer.await.ok()
        };
        let exchange = self.closed.run_until_cancelled(exchange);
        tokio::time::timeout(2 * CALL_WAIT, exchange).await.ok()??
    }

    pub(super) fn answer(&self, number: u64, answer: Answer) {
        if let Some(reply) = self.calls.lock().remove(&number) {
            // The caller may have given up.
            let _ = reply.send(answer);
        }
    }
}

/// Forgets a call whose caller has gone.
struct Pending<'a> {
    session: &'a Session,
    number: u64,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.session.calls.lock().remove(&self.number);
    }
}
