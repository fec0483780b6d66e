//! A typed client that fails over by itself.
//!
//! A request goes to the server that last answered, or to the leader if that server named it.
//! When a server refuses the connection, drops it, falls silent or answers 503, the same request,
//! under the same idempotency key, goes to the next one at once. The client pauses only after
//! every server has failed in turn, and dials no endpoint but those that it was given.

mod call;
mod connection;
mod error;
mod server;
#[cfg(test)]
mod tests;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use forte_registry::net::{Dialer, Endpoint, Token};
use http::{HeaderMap, HeaderName, HeaderValue};
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

pub use self::{
    call::{Call, segment},
    error::ClientError,
};
use self::{connection::Connection, server::Server};
use crate::{error::DISK_FULL, position::KnownPosition, registry::OpenBatch};

/// In a follower's replies: the leader's endpoint, which saves the client a hop.
pub(crate) const LEADER: HeaderName = HeaderName::from_static("forte-leader");

/// Marks the repeats of a write as one.
pub(crate) const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// In replies to writes, how far the log has come. In a write, how far it had before the first try.
pub(crate) const POSITION: HeaderName = HeaderName::from_static("forte-position");

/// Where to ask for that. Forte 0.1 has no such path.
const POSITION_PATH: &str = "/v1/position";

/// How long a request keeps trying, unless the client or the call says otherwise.
const PATIENCE: Duration = Duration::from_secs(15);

/// The longest pause between two rounds of all servers.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A cluster's or a standalone job's API. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    servers: Arc<[Server]>,
    preferred: Arc<AtomicUsize>,
    patience: Duration,
    position: Arc<KnownPosition>,
    pub(crate) batch: Arc<OpenBatch>,
}

impl Client {
    /// A client of the servers at `endpoints`, with the dialer's token. Connects on first use.
    pub fn new(endpoints: impl IntoIterator<Item = Endpoint>, dialer: Dialer) -> Self {
        let servers = endpoints.into_iter().map(|at| Server::new(at, dialer.clone())).collect();
        let (preferred, position, batch) = Default::default();
        Self { servers, preferred, patience: PATIENCE, position, batch }
    }

    /// Keeps trying for this long after a request first fails; 15 s by default. With zero, each
    /// server is tried once. With [`Duration::MAX`], a request outlasts any outage.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, batch: Arc::default(), ..self }
    }

    /// The token that it presents, unless it knows no server.
    pub fn token(&self) -> Option<&Token> {
        self.servers.first().map(Server::token)
    }

    /// The servers that this client knows.
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.servers.iter().map(Server::endpoint)
    }

    /// Makes a request whose reply is JSON.
    pub async fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T, ClientError> {
        Ok(serde_json::from_slice(&self.fetch(call).await?)?)
    }

    /// Makes a request and reads its whole reply.
    pub async fn fetch(&self, call: Call) -> Result<Bytes, ClientError> {
        Ok(self.fetch_with_source(call).await?.1)
    }

    /// As [`fetch`](Self::fetch), with the server that answered.
    pub(crate) async fn fetch_with_source(
        &self,
        mut call: Call,
    ) -> Result<(&Endpoint, Bytes), ClientError> {
        if call.dated {
            call.began = self.position(call.patient).await?;
        }
        let (index, body) = self.exchange(&call).await?;
        Ok((self.servers[index].endpoint(), body))
    }

    /// Gives the body of the reply, and the index of the server that sent it.
    async fn exchange(&self, call: &Call) -> Result<(usize, Bytes), ClientError> {
        let (index, (mut headers, body)) = self.retry(call, |server| server.fetch(call)).await?;
        self.follow_hint(&headers);
        if let Some(position) = headers.remove(POSITION) {
            self.position.set(position);
        }
        Ok((index, body))
    }

    /// The date for a write that begins now. A client that is busy knows it from its replies.
    async fn position(&self, patient: bool) -> Result<Option<HeaderValue>, ClientError> {
        if let Some(position) = self.position.recent() {
            return Ok(Some(position));
        }
        let mut call = Call::get(POSITION_PATH);
        call.patient = patient;
        match Box::pin(self.exchange(&call)).await {
            // Without a date, the write's key is kept like a caller's. It says best what is wrong.
            Ok(_) | Err(ClientError::Refused(_) | ClientError::OldServer(_)) => {
                Ok(self.position.recent())
            }
            Err(error) => Err(error),
        }
    }

    /// Makes a request whose reply is read as it comes. Only the opening is retried: after a
    /// transient error in mid-stream, open again from where the reader has got to.
    pub async fn open(&self, call: Call) -> Result<Download, ClientError> {
        let (index, (connection, reply)) = self.retry(&call, |server| server.open(&call)).await?;
        Ok(Download { client: self.clone(), index, connection, body: reply.into_body() })
    }

    /// Runs `attempt` on one server after another, and says which one succeeded.
    async fn retry<'a, T, F: Future<Output = Result<T, ClientError>>>(
        &'a self,
        call: &Call,
        attempt: impl Fn(&'a Server) -> F,
    ) -> Result<(usize, T), ClientError> {
        let patience = if call.patient { Duration::MAX } else { self.patience };
        let mut index = self.preferred.load(Relaxed);
        let mut failing_since = None;
        let mut failures = 0;
        let mut disk_full = None;
        loop {
            let server = self.servers.get(index).ok_or(ClientError::NoEndpoints)?;
            let round = failures / self.servers.len();
            let error = match server.unless_silent(round, attempt(server)).await {
                Ok(reply) => return Ok((index, reply)),
                Err(error) if error.is_transient() => error,
                Err(error) => return Err(Box::pin(server.explain(error)).await),
            };
            tracing::debug!(%error, "trying the next server");
            index = self.leave(index);
            failures += 1;
            let since = *failing_since.get_or_insert_with(Instant::now);
            if let ClientError::Refused(refusal) = &error
                && refusal.code == DISK_FULL
            {
                disk_full = Some(refusal.clone());
            }
            if failures % self.servers.len() == 0 {
                // No server had room, and unlike an election that does not pass by itself.
                if let Some(refusal) = disk_full.take().filter(|_| patience != Duration::MAX) {
                    return Err(refusal.into());
                }
                if since.elapsed() >= patience {
                    return Err(ClientError::Unavailable(Box::new(error)));
                }
                pause(round).await;
            }
        }
    }

    /// Turns away from a server that has failed, and returns the next one.
    fn leave(&self, index: usize) -> usize {
        self.servers[index].shun();
        let next = (index + 1) % self.servers.len();
        // If this fails, another request has already found a better server.
        let _ = self.preferred.compare_exchange(index, next, Relaxed, Relaxed);
        next
    }

    fn follow_hint(&self, headers: &HeaderMap) {
        let leader = headers.get(LEADER).and_then(|hint| hint.to_str().ok()?.parse().ok());
        let Some(leader) = leader else { return };
        let usable = |server: &Server| *server.endpoint() == leader && !server.is_shunned();
        if let Some(index) = self.servers.iter().position(usable) {
            self.preferred.store(index, Relaxed);
        }
    }
}

/// Waits a little before trying again, and longer after more `failures`.
pub(crate) async fn pause(failures: usize) {
    sleep(doubled(Duration::from_millis(1), failures, LONGEST_PAUSE)).await;
}

/// `first`, doubled `times` times, but no more than `limit`.
fn doubled(first: Duration, times: usize, limit: Duration) -> Duration {
    (first * (1 << times.min(16))).min(limit)
}

/// A reply that is still arriving.
pub struct Download {
    client: Client,
    index: usize,
    connection: Connection,
    body: Incoming,
}

impl Download {
    /// The next bytes, or `None` at the reply's proper end. Fails if the server dies or falls
    /// silent, and waits for ever on one that merely has nothing to say. Cancel-safe.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, ClientError> {
        let server = &self.client.servers[self.index];
        // Streams are idle most of the time, and there may be thousands: check on them slowly.
        let chunk = server.unless_silent(usize::MAX, self.connection.chunk(&mut self.body)).await;
        chunk.inspect_err(|_| self.abandon())
    }

    /// Has the next request go to another server.
    pub(crate) fn abandon(&self) {
        self.client.leave(self.index);
    }
}
