//! Calls to other servers.
//!
//! A connection carries one call at a time and then returns to a pool. So a heartbeat never queues
//! behind entries, no task stands between a caller and its socket, and a call is cancelled by
//! dropping it. Concurrent proposals and reads share a call by being batched.

pub mod message;
mod network;
mod pace;

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

use self::message::{Greeting, Request, Response};
pub use self::network::Network;
use super::{Config, Health, Stop, identity::Identity};
use crate::net::{Channel, ChannelError, DialError, Dialer, Endpoint, Purpose, ServerId};

/// Enough for entries, heartbeats, proposals, reads and a vote.
const IDLE_CONNECTIONS: usize = 5;

/// How long a server may go without a majority before it counts as cut off.
const TOUCH: Duration = Duration::from_secs(2);

/// How long word from a follower counts as current.
const RECENTLY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Channel(#[from] ChannelError),
    #[error("the connection closed")]
    Closed,
    #[error("no answer in time")]
    TimedOut,
    #[error("the answer does not fit the request")]
    Mismatched,
    #[error("server {found} listens where server {expected} should")]
    OtherServer { expected: ServerId, found: ServerId },
    #[error("server {0} has lost its data; rebuild it with `forte cluster repair`")]
    Wiped(ServerId),
    #[error("cannot read a snapshot: {0}")]
    Snapshot(#[from] io::Error),
}

pub struct Peers {
    id: ServerId,
    dialer: Dialer,
    raft_dir: PathBuf,
    identity: Mutex<Identity>,
    /// Held while the identity file is written.
    saving: tokio::sync::Mutex<()>,
    peers: Mutex<BTreeMap<ServerId, Peer>>,
    /// When this server last knew of a leader with a majority.
    touched: Mutex<Option<Instant>>,
    stop: watch::Sender<Option<Stop>>,
}

#[derive(Default)]
struct Peer {
    idle: Vec<Channel>,
    /// When it last answered this server as its leader, and whether its disk was full.
    followed: Option<(Instant, bool)>,
    /// When it last brought this server a write or read of its clients.
    asked: Option<Instant>,
}

impl Peers {
    pub fn new(config: &Config, identity: Identity) -> Arc<Self> {
        Arc::new(Self {
            id: config.id,
            dialer: config.dialer.clone(),
            raft_dir: config.raft_dir(),
            identity: Mutex::new(identity),
            saving: tokio::sync::Mutex::default(),
            peers: Mutex::default(),
            touched: Mutex::default(),
            stop: watch::Sender::default(),
        })
    }

    /// Asks the replica to stop. The first reason stands.
    pub fn stop(&self, reason: Stop) {
        self.stop.send_modify(|stop| _ = stop.get_or_insert(reason));
    }

    pub async fn stopping(&self) -> Stop {
        let mut stop = self.stop.subscribe();
        let reason = stop.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
        reason.unwrap_or(Stop::Requested)
    }

    pub fn touch(&self, at: Instant) {
        let mut touched = self.touched.lock();
        *touched = touched.max(Some(at));
    }

    pub fn in_touch(&self) -> bool {
        self.touched.lock().is_some_and(|at| at.elapsed() < TOUCH)
    }

    /// Whether the disk of a follower is full, or `None` if it has not answered lately.
    pub fn is_follower_full(&self, id: ServerId) -> Option<bool> {
        let (at, disk_full) = self.peers.lock().get(&id)?.followed?;
        (at.elapsed() < RECENTLY).then_some(disk_full)
    }

    pub fn note_errand(&self, from: ServerId) {
        self.peers.lock().entry(from).or_default().asked = Some(Instant::now());
    }

    fn has_clients(&self, id: ServerId) -> bool {
        let asked = self.peers.lock().get(&id).and_then(|peer| peer.asked);
        asked.is_some_and(|at| at.elapsed() < RECENTLY)
    }

    /// Closes the idle connections to all but `members`.
    pub fn retain(&self, is_member: impl Fn(&ServerId) -> bool) {
        self.peers.lock().retain(|id, _| is_member(id));
    }

    /// Makes a call that is safe to repeat. It has no deadline.
    pub async fn call(
        &self,
        to: ServerId,
        endpoint: &Endpoint,
        request: &Request,
    ) -> Result<Response, CallError> {
        loop {
            let idle = self.peers.lock().get_mut(&to).and_then(|peer| peer.idle.pop());
            let (mut channel, may_be_stale) = match idle {
                Some(channel) => (channel, true),
                None => (Box::pin(self.connect(to, endpoint)).await?, false),
            };
            match exchange(&mut channel, request).await {
                Ok(response) => {
                    let mut peers = self.peers.lock();
                    let peer = peers.entry(to).or_default();
                    if let Response::Appended { disk_full, .. } = response {
                        peer.followed = Some((Instant::now(), disk_full));
                    }
                    if peer.idle.len() < IDLE_CONNECTIONS {
                        peer.idle.push(channel);
                    }
                    return Ok(response);
                }
                Err(_) if may_be_stale => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub async fn call_within(
        &self,
        limit: Duration,
        to: ServerId,
        endpoint: &Endpoint,
        request: &Request,
    ) -> Result<Response, CallError> {
        timeout(limit, self.call(to, endpoint, request)).await.unwrap_or_else(|_| {
            // The idle connections went over the same link, and would each take as long to fail.
            self.peers.lock().entry(to).or_default().idle.clear();
            Err(CallError::TimedOut)
        })
    }

    pub async fn ping(&self, to: ServerId, endpoint: &Endpoint) -> Result<Health, CallError> {
        match self.call_within(RECENTLY, to, endpoint, &Request::Ping).await? {
            Response::Pong(health) => Ok(health),
            Response::Removed => {
                self.stop(Stop::Removed);
                Err(CallError::Closed)
            }
            _ => Err(CallError::Mismatched),
        }
    }

    /// A new connection, on which both ends have been recognized.
    pub async fn connect(&self, to: ServerId, endpoint: &Endpoint) -> Result<Channel, CallError> {
        let mut channel = self.dialer.open(endpoint, Purpose::Peer).await?;
        channel.send(&self.greeting(to)).await?;
        let reply: Greeting = channel.recv().await?.ok_or(CallError::Closed)?;
        if reply.from != to {
            return Err(CallError::OtherServer { expected: to, found: reply.from });
        }
        self.recognize(&reply).await?;
        Ok(channel)
    }

    /// The other side of [`connect`](Self::connect). Returns who is calling.
    pub async fn welcome(&self, channel: &mut Channel) -> Result<ServerId, CallError> {
        let greeting: Greeting = channel.recv().await?.ok_or(CallError::Closed)?;
        channel.send(&self.greeting(greeting.from)).await?;
        if greeting.to != self.id {
            return Err(CallError::OtherServer { expected: greeting.to, found: self.id });
        }
        self.recognize(&greeting).await?;
        Ok(greeting.from)
    }

    fn greeting(&self, to: ServerId) -> Greeting {
        let Identity { mark, peers, .. } = &*self.identity.lock();
        Greeting { from: self.id, to, mark: *mark, your_mark: peers.get(&to).copied() }
    }

    async fn recognize(&self, greeting: &Greeting) -> Result<(), CallError> {
        let Greeting { mark, your_mark: known, .. } = self.greeting(greeting.from);
        if greeting.your_mark.is_some_and(|expected| expected != mark) {
            self.stop(Stop::Wiped);
            return Err(CallError::Wiped(self.id));
        }
        match known {
            Some(known) if known != greeting.mark => return Err(CallError::Wiped(greeting.from)),
            Some(_) => return Ok(()),
            None => {}
        }
        let _saving = self.saving.lock().await;
        let identity = {
            let mut identity = self.identity.lock();
            if identity.peers.insert(greeting.from, greeting.mark).is_some() {
                return Ok(());
            }
            identity.clone()
        };
        let dir = self.raft_dir.clone();
        // Refusing a peer because the disk is full would risk more than forgetting it does.
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || identity.save(&dir)).await {
            tracing::warn!(%error, "cannot record a new peer");
        }
        Ok(())
    }
}

async fn exchange(channel: &mut Channel, request: &Request) -> Result<Response, CallError> {
    channel.send(request).await?;
    channel.recv().await?.ok_or(CallError::Closed)
}
