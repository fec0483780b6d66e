//! A server's one port: HTTP clients, Raft peers and agents.
//!
//! Nothing is built until the first HTTP connection, since a standalone job rarely gets one.

mod router;
mod service;
#[cfg(test)]
mod tests;

use std::{
    ops::Deref,
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::Router;
use forte_launcher::Runtime;
use forte_registry::{
    Seq,
    net::{Acceptor, Incoming, Stream},
};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Mutex,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub(crate) use self::router::Routes;
use crate::{ApiError, dashboard::Tickets, metrics::Tally};

/// A connection that sends no request for this long is closed.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

/// The most that a request's line and headers may hold together.
const MAX_HEAD_BYTES: usize = 64 << 10;

/// How long requests under way may take to finish once the server is stopping.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);

/// `accept` fails when descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// What every handler is given. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Api(Arc<Shared>);

pub(crate) struct Shared {
    pub runtime: Runtime,
    /// Cancelled when the server begins to stop. Replies that could last must end on it.
    pub stopping: CancellationToken,
    pub tickets: Tickets,
    pub tally: Mutex<Tally>,
}

impl Deref for Api {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Api {
    /// Waits for `work`, unless this server stops or loses the majority first. Then the caller is
    /// sent elsewhere, where it would otherwise wait for news that cannot arrive.
    pub async fn long_wait<T, E: Into<ApiError>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, ApiError> {
        let mut leadership = self.runtime.registry().leadership();
        tokio::select! {
            biased;
            outcome = work => outcome.map_err(Into::into),
            () = self.stopping.cancelled() => Err(ApiError::stopping()),
            true = async { leadership.wait_for(|known| !known.in_touch).await.is_ok() } => {
                Err(forte_registry::Error::CutOff.into())
            }
        }
    }
}

struct Port {
    acceptor: Acceptor,
    runtime: Runtime,
    stopping: CancellationToken,
    /// The latest event when serving began, from which the metrics count.
    began_at: Seq,
    http: OnceLock<(Api, Router)>,
    connections: TaskTracker,
}

/// Serves every kind of connection on `listener` until `shutdown` completes, and then stops the
/// runtime's registry.
///
/// Stopping fails no request. Those under way get a moment to finish, long waits and streams are
/// sent to other servers, and a leader hands over while it can still hear its peers.
pub async fn serve(
    listener: TcpListener,
    acceptor: Acceptor,
    runtime: Runtime,
    shutdown: impl Future<Output = ()>,
) {
    let (stopping, http, connections) = Default::default();
    let began_at = runtime.registry().seq();
    let port = Arc::new(Port { acceptor, runtime, stopping, began_at, http, connections });
    tokio::select! {
        () = port.accept_all(listener) => {}
        () = port.stop_after(shutdown) => {}
    }
}

impl Port {
    async fn accept_all(self: &Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((tcp, _)) => drop(tokio::spawn(self.clone().sort(tcp))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn stop_after(&self, shutdown: impl Future<Output = ()>) {
        shutdown.await;
        self.stopping.cancel();
        self.connections.close();
        if timeout(DRAIN_LIMIT, self.connections.wait()).await.is_err() {
            tracing::debug!(connections = self.connections.len(), "cutting replies short");
        }
        if let Some(replica) = self.runtime.registry().replica() {
            replica.shutdown().await;
        }
    }

    async fn sort(self: Arc<Self>, tcp: TcpStream) {
        let runtime = &self.runtime;
        match self.acceptor.accept(tcp).await {
            Ok(Incoming::Http(stream)) => {
                self.connections.track_future(self.speak_http(stream)).await;
            }
            Ok(Incoming::Agent(channel)) => runtime.accept_remote_agent(channel),
            Ok(Incoming::Peer(channel)) => {
                if let Some(replica) = runtime.registry().replica() {
                    replica.serve(channel).await;
                }
            }
            Err(error) => tracing::debug!(%error, "dropped a connection"),
        }
    }

    async fn speak_http(&self, stream: Stream) {
        let (api, router) = self.http.get_or_init(|| {
            let api = Api(Arc::new(Shared {
                runtime: self.runtime.clone(),
                stopping: self.stopping.clone(),
                tickets: Tickets::default(),
                tally: Mutex::new(Tally::new(self.began_at)),
            }));
            (api.clone(), router::build(api))
        });
        let service = service_fn(|request| service::respond(api, router, request));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_LIMIT)
            .max_header_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        let mut connection = pin!(connection);
        // A token of its own, so that connections do not contend for one lock.
        let stopping = self.stopping.child_token();
        let ended = tokio::select! {
            biased;
            ended = connection.as_mut() => ended,
            () = stopping.cancelled() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = ended {
            tracing::trace!(%error, "an HTTP connection ended badly");
        }
    }
}
