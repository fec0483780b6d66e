//! The agents that this server has links to, leader or not.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    thread,
};

use forte_statemachine::{Node, NodeName, State};
use parking_lot::RwLock;
use tokio::{
    runtime::{Builder, Handle},
    sync::watch,
};

use super::session::Session;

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

    /// A node that has yet to link here is not among them, so a new leader places at once.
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
