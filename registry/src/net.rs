//! Connections between Forte's processes.
//!
//! A server has one port, shared by HTTP clients, Raft peers and agents. They are told apart by
//! their first byte, after TLS if there is any. Peers and agents then prove that they belong to
//! the cluster and go on over a [`Channel`].
//!
//! Plain text never leaves loopback: both [`Dialer`] and [`Acceptor`] refuse it.

mod acceptor;
mod channel;
mod dialer;
mod endpoint;
mod handshake;
mod ids;
mod stream;
#[cfg(test)]
mod tests;
mod tls;

pub use acceptor::{AcceptError, Acceptor, Incoming};
use channel::MAX_FRAME_BYTES;
pub use channel::{Channel, ChannelError, Receiver, Sender};
pub use dialer::{DialError, DialFailure, Dialer};
pub use endpoint::{Endpoint, InvalidEndpoint};
pub use handshake::{PROTOCOL_VERSION, Purpose, Refusal};
pub use ids::{ClusterId, ServerId, Token};
pub use stream::Stream;
pub use tls::{Authority, Identity, TlsError};
