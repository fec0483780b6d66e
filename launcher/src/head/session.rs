//! One link to one agent, as the rest of the server sees it: a way to post messages and make calls.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use forte_statemachine::Registration;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::{
    node::{Answer, CALL_WAIT, Call},
    protocol::ToAgent,
};

/// An agent that falls this many posted messages behind loses its link, and starts afresh.
const MAX_POSTED: usize = 65_536;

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
