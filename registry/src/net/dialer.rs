//! The calling side of a connection.

use std::{fmt, io};

use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;

use super::{
    Channel, ClusterId, Endpoint, MAX_FRAME_BYTES, PROTOCOL_VERSION, Purpose, Refusal, Stream,
    TlsError, Token,
    handshake::{DEADLINE, Hello, MAX_HELLO_BYTES},
    stream, tls,
};

/// Connects to a cluster's servers. Cheap to make and to clone.
#[derive(Clone)]
pub struct Dialer {
    token: Token,
    cluster: Option<ClusterId>,
    tls: Option<TlsConnector>,
}

/// A connection that could not be made.
#[derive(Debug, thiserror::Error)]
#[error("cannot connect to {endpoint}: {failure}")]
pub struct DialError {
    /// What was dialled.
    pub endpoint: Endpoint,
    /// What went wrong.
    pub failure: DialFailure,
}

/// The cause of a [`DialError`].
#[derive(Debug, thiserror::Error)]
pub enum DialFailure {
    /// The network, or nothing listening.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The server is frozen or out of reach.
    #[error("no answer in {DEADLINE:?}")]
    TimedOut,
    /// The connection ended during the handshake.
    #[error("the handshake was cut short; check that this is a Forte server, and its scheme")]
    NoHandshake,
    /// An `http://` endpoint on another host.
    #[error("it is not on loopback, so the token would travel unencrypted; use https://")]
    PlainOffLoopback,
    /// An `https://` endpoint, and nothing to check it against.
    #[error("no CA certificate was given; put the cluster's ca.pem beside cluster.json")]
    NoAuthority,
    /// The server is not of the cluster that the CA belongs to.
    #[error("its certificate is not from this cluster's CA ({0}); check ca.pem and the endpoint")]
    Certificate(rustls::CertificateError),
    /// The server said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl DialError {
    /// Whether the same call may succeed later; if not, the configuration is wrong.
    pub fn is_transient(&self) -> bool {
        use DialFailure::{Io, NoHandshake, TimedOut};
        matches!(self.failure, Io(_) | TimedOut | NoHandshake)
    }
}

impl Dialer {
    /// A dialer for plain connections, to whichever cluster accepts `token`.
    pub fn new(token: Token) -> Self {
        Self { token, cluster: None, tls: None }
    }

    /// Has every other cluster refuse this dialer's channels.
    pub fn in_cluster(self, cluster: ClusterId) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    /// Allows `https://` endpoints, trusting only the CA certificate in `ca_pem`.
    pub fn trusting(self, ca_pem: &str) -> Result<Self, TlsError> {
        Ok(Self { tls: Some(tls::connector(ca_pem)?), ..self })
    }

    /// The token that this dialer presents.
    pub fn token(&self) -> &Token {
        &self.token
    }

    /// A connection with no handshake of Forte's own, ready for HTTP.
    pub async fn connect(&self, endpoint: &Endpoint) -> Result<Stream, DialError> {
        within_deadline(endpoint, self.stream(endpoint)).await
    }

    /// A channel that the server has accepted for `purpose`.
    pub async fn open(&self, endpoint: &Endpoint, purpose: Purpose) -> Result<Channel, DialError> {
        within_deadline(endpoint, self.channel(endpoint, purpose)).await
    }

    async fn stream(&self, endpoint: &Endpoint) -> Result<Stream, DialFailure> {
        let tcp = TcpStream::connect((endpoint.host(), endpoint.port())).await?;
        tcp.set_nodelay(true)?;
        if !endpoint.is_tls() {
            let allowed = stream::is_loopback(&tcp)?;
            return allowed.then(|| Stream::plain(tcp)).ok_or(DialFailure::PlainOffLoopback);
        }
        stream::keep_alive(&tcp)?;
        let connector = self.tls.as_ref().ok_or(DialFailure::NoAuthority)?;
        let connecting = connector.connect(tls::server_name().map_err(io::Error::other)?, tcp);
        // Boxed, so that TLS's large state does not swell the futures of plain connections.
        Box::pin(connecting).await.map(Stream::encrypted).map_err(|error| match error.downcast() {
            Ok(rustls::Error::InvalidCertificate(problem)) => DialFailure::Certificate(problem),
            _ => DialFailure::NoHandshake,
        })
    }

    async fn channel(&self, endpoint: &Endpoint, purpose: Purpose) -> Result<Channel, DialFailure> {
        let mut channel = Channel::new(self.stream(endpoint).await?);
        let Self { token, cluster, .. } = self.clone();
        let hello = Hello { version: PROTOCOL_VERSION, cluster, token, purpose };
        channel.limit_incoming(MAX_HELLO_BYTES);
        channel.send(&hello).await.map_err(|_| DialFailure::NoHandshake)?;
        let verdict: Option<Result<(), Refusal>> = channel.recv().await.unwrap_or_default();
        verdict.ok_or(DialFailure::NoHandshake)??;
        channel.limit_incoming(MAX_FRAME_BYTES);
        Ok(channel)
    }
}

async fn within_deadline<T>(
    endpoint: &Endpoint,
    dialling: impl Future<Output = Result<T, DialFailure>>,
) -> Result<T, DialError> {
    let outcome = timeout(DEADLINE, dialling).await.unwrap_or(Err(DialFailure::TimedOut));
    outcome.map_err(|failure| DialError { endpoint: endpoint.clone(), failure })
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialer").field("cluster", &self.cluster).finish_non_exhaustive()
    }
}
