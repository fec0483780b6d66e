//! One server as a client sees it: its idle connections, and whether it is alive.

use std::time::Duration;

use bytes::Bytes;
use forte_registry::net::{Dialer, Endpoint, Token};
use http::{HeaderMap, Response};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{Call, ClientError, Connection, POSITION_PATH, doubled};
use crate::{ApiError, error::ErrorBody};

/// A reply that takes longer than this makes the client check that the server is alive. Twice
/// this is less than an election, so a frozen leader costs no more than its replacement.
const FIRST_CHECK: Duration = Duration::from_millis(75);

/// Checks grow sparser up to this, so that long waits are cheap.
const SPARSEST_CHECK: Duration = Duration::from_secs(2);

/// For this long after a failure, other servers' word that this one leads is ignored: they may
/// reach it when the client cannot.
const SHUNNED_FOR: Duration = Duration::from_secs(1);

/// Connections beyond this many are closed after use.
const MAX_IDLE: usize = 512;

pub(super) struct Server {
    endpoint: Endpoint,
    dialer: Dialer,
    host: Bytes,
    authorization: Bytes,
    idle: Mutex<Vec<Connection>>,
    failed_at: Mutex<Option<Instant>>,
    /// Locked during a check, so that one check serves all who wait.
    checked_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Server {
    pub fn new(endpoint: Endpoint, dialer: Dialer) -> Self {
        Self {
            host: endpoint.authority().into(),
            authorization: format!("Bearer {}", dialer.token().expose()).into(),
            endpoint,
            dialer,
            idle: Mutex::default(),
            failed_at: Mutex::default(),
            checked_at: tokio::sync::Mutex::default(),
        }
    }

    pub fn token(&self) -> &Token {
        self.dialer.token()
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Notes a failure. The idle connections have probably failed too.
    pub fn shun(&self) {
        *self.failed_at.lock() = Some(Instant::now());
        self.idle.lock().clear();
    }

    pub fn is_shunned(&self) -> bool {
        self.failed_at.lock().is_some_and(|failed| failed.elapsed() < SHUNNED_FOR)
    }

    /// Sends `call` and reads the whole of a successful reply.
    pub async fn fetch(&self, call: &Call) -> Result<(HeaderMap, Bytes), ClientError> {
        let (mut connection, reply) = self.open(call).await?;
        let (head, body) = reply.into_parts();
        let body = connection.collect(body).await?;
        self.keep(connection);
        Ok((head.headers, body))
    }

    /// Sends `call` and reads the head of a successful reply.
    pub async fn open(&self, call: &Call) -> Result<(Connection, Response<Incoming>), ClientError> {
        let (mut connection, reply) = self.send(call).await?;
        let status = reply.status();
        if status.is_success() {
            return Ok((connection, reply));
        }
        let body = connection.collect(reply.into_body()).await?;
        self.keep(connection);
        Err(ClientError::Refused(match serde_json::from_slice(&body) {
            Ok(ErrorBody { error }) => ApiError { status, ..error },
            // hyper refuses an oversized or malformed head by itself, with no body.
            Err(_) => ApiError::new(status, "http", format!("{} says {status}", self.endpoint)),
        }))
    }

    /// Blames the server's release, if it did not understand a request and is of Forte 0.1.
    pub async fn explain(&self, error: ClientError) -> ClientError {
        let ClientError::Refused(refusal) = error else { return error };
        if matches!(&*refusal.code, "invalid-body" | "invalid-query" | "unknown-path") {
            let probe = Call::get(POSITION_PATH);
            let answer = timeout(SPARSEST_CHECK, self.fetch(&probe)).await;
            if matches!(answer, Ok(Err(error)) if error.code() == Some("unknown-path")) {
                return ClientError::OldServer(refusal);
            }
        }
        refusal.into()
    }

    async fn send(&self, call: &Call) -> Result<(Connection, Response<Incoming>), ClientError> {
        let request = || call.request(&self.host, &self.authorization);
        let idle = self.idle.lock().pop();
        // An idle connection may have been closed long ago, which says nothing of the server now.
        if let Some(mut connection) = idle
            && let Ok(reply) = connection.send(request()?).await
        {
            return Ok((connection, reply));
        }
        let stream = Box::pin(self.dialer.connect(&self.endpoint)).await?;
        let mut connection = Box::pin(Connection::over(stream)).await?;
        let reply = connection.send(request()?).await?;
        Ok((connection, reply))
    }

    fn keep(&self, connection: Connection) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE && connection.is_reusable() {
            idle.push(connection);
        }
    }

    /// Waits for `work` for as long as the server shows life. Each `leniency` doubles the time
    /// that it has to show it, so that servers which are merely slow are not left for ever.
    pub async fn unless_silent<T>(
        &self,
        leniency: usize,
        work: impl Future<Output = Result<T, ClientError>>,
    ) -> Result<T, ClientError> {
        let silence = async {
            let mut interval = doubled(FIRST_CHECK, leniency, SPARSEST_CHECK);
            loop {
                sleep(interval).await;
                if timeout(interval, Box::pin(self.check(interval))).await != Ok(true) {
                    return Err(ClientError::Silent(self.endpoint.clone()));
                }
                interval = doubled(interval, 1, SPARSEST_CHECK);
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            silent = silence => silent,
        }
    }

    /// Whether the server has answered a check, in any way, within the last `interval` or now.
    async fn check(&self, interval: Duration) -> bool {
        let mut checked_at = self.checked_at.lock().await;
        if checked_at.is_some_and(|checked| checked.elapsed() < interval) {
            return true;
        }
        let answer = self.fetch(&Call::get("/healthz")).await;
        let alive = matches!(answer, Ok(_) | Err(ClientError::Refused(_)));
        *checked_at = alive.then(Instant::now);
        alive
    }
}
