//! The listening side of a connection.

use std::{fmt, io};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use super::{
    Channel, ChannelError, ClusterId, Identity, MAX_FRAME_BYTES, Purpose, Refusal, Stream,
    TlsError, Token,
    handshake::{DEADLINE, Hello, MAX_HELLO_BYTES},
    stream, tls,
};

/// The type of the record that opens every TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;

/// The high byte of a hello's length. No HTTP method starts with it.
const HELLO: u8 = 0;

const USE_HTTPS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\
    content-type: application/json\r\n\r\n\
    {\"error\":{\"code\":\"tls-required\",\"message\":\"off loopback, use https://\"}}\n";

/// Sorts the connections to a server's port. Cheap to clone.
#[derive(Clone)]
pub struct Acceptor {
    cluster: ClusterId,
    token: Token,
    tls: Option<TlsAcceptor>,
}

/// A connection whose kind is known.
#[derive(Debug)]
pub enum Incoming {
    /// Nothing has been read from it, and nobody is authenticated yet.
    Http(Stream),
    /// Another server of this cluster.
    Peer(Channel),
    /// An agent of this cluster.
    Agent(Channel),
}

/// Why a connection was dropped. None of these concerns the listener.
#[derive(Debug, thiserror::Error)]
pub enum AcceptError {
    /// The caller left without a word, as port probes do.
    #[error("the caller hung up")]
    HungUp,
    /// The caller did not finish its handshake.
    #[error("no handshake in {DEADLINE:?}")]
    TimedOut,
    /// Plain text from another host.
    #[error("the caller is not on loopback and did not use TLS")]
    PlainOffLoopback,
    /// TLS, to a server that has no certificate.
    #[error("the caller used TLS, but this server has no certificate")]
    NoCertificate,
    /// The caller has been told why.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The socket or TLS failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The hello was malformed.
    #[error(transparent)]
    Channel(#[from] ChannelError),
}

impl Acceptor {
    /// Accepts plain connections from loopback; peers and agents must present `token`.
    pub fn new(cluster: ClusterId, token: Token) -> Self {
        Self { cluster, token, tls: None }
    }

    /// Also accepts TLS, from anywhere.
    pub fn presenting(self, identity: &Identity) -> Result<Self, TlsError> {
        Ok(Self { tls: Some(tls::acceptor(identity)?), ..self })
    }

    /// Finds out what `tcp` is. This waits for the caller, so give each connection its own task.
    pub async fn accept(&self, tcp: TcpStream) -> Result<Incoming, AcceptError> {
        timeout(DEADLINE, self.sort(tcp)).await.unwrap_or(Err(AcceptError::TimedOut))
    }

    async fn sort(&self, tcp: TcpStream) -> Result<Incoming, AcceptError> {
        let (stream, first_byte) = self.secure(tcp).await?;
        if first_byte != HELLO {
            return Ok(Incoming::Http(stream));
        }
        let mut channel = Channel::new(stream);
        channel.limit_incoming(MAX_HELLO_BYTES);
        let hello: Hello = channel.recv().await?.ok_or(AcceptError::HungUp)?;
        let verdict = hello.check(self.cluster, &self.token);
        channel.send(&verdict).await?;
        verdict?;
        channel.limit_incoming(MAX_FRAME_BYTES);
        Ok(match hello.purpose {
            Purpose::Peer => Incoming::Peer(channel),
            Purpose::Agent => Incoming::Agent(channel),
        })
    }

    /// Sets up TLS if the caller asks for it, and peeks at the first byte inside.
    async fn secure(&self, mut tcp: TcpStream) -> Result<(Stream, u8), AcceptError> {
        tcp.set_nodelay(true)?;
        let mut first = [0];
        if tcp.peek(&mut first).await? == 0 {
            return Err(AcceptError::HungUp);
        }
        if first[0] == TLS_HANDSHAKE {
            stream::keep_alive(&tcp)?;
            let acceptor = self.tls.as_ref().ok_or(AcceptError::NoCertificate)?;
            let mut tls = Box::pin(acceptor.accept(tcp)).await?;
            let first = *tls.fill_buf().await?.first().ok_or(AcceptError::HungUp)?;
            return Ok((Stream::encrypted(tls), first));
        }
        if !stream::is_loopback(&tcp)? {
            tcp.write_all(USE_HTTPS).await?;
            tcp.shutdown().await?;
            // Closing with the request unread would reset the connection and lose the answer.
            tokio::io::copy(&mut tcp, &mut tokio::io::sink()).await?;
            return Err(AcceptError::PlainOffLoopback);
        }
        Ok((Stream::plain(tcp), first[0]))
    }
}

impl fmt::Debug for Acceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acceptor").field("cluster", &self.cluster).finish_non_exhaustive()
    }
}
