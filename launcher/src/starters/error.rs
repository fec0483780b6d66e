//! Why hosts could not be started.

use std::{io, ops::RangeInclusive, sync::Arc, time::Duration};

use forte_registry::net::{ChannelError, DialError, TlsError};
use forte_statemachine::NodeName;

use super::Interface;

/// No starter fits.
#[derive(Debug, thiserror::Error)]
pub enum ChoiceError {
    /// The name is not a starter's.
    #[error("there is no starter called {0:?}; choose local, ssh or slurm")]
    Unknown(String),
    /// Each starter that was considered has a reason.
    #[error("the hosts cannot be started from here ({})", .0.join("; "))]
    Unusable(Vec<String>),
}

/// A host that has no outpost, or no longer has one.
#[derive(Debug, thiserror::Error)]
#[error("host {host}: {cause}")]
pub struct Failure {
    /// The host.
    pub host: NodeName,
    /// What went wrong, perhaps for several hosts at once.
    pub cause: Arc<Cause>,
}

impl Failure {
    /// The failure of one host.
    pub fn of(host: &NodeName, cause: impl Into<Cause>) -> Self {
        Self { host: host.clone(), cause: Arc::new(cause.into()) }
    }
}

/// The cause of a [`Failure`].
#[derive(Debug, thiserror::Error)]
pub enum Cause {
    /// The starter's program could not be executed.
    #[error("cannot run {0}: {1}")]
    Spawn(String, io::Error),
    /// The starter's program gave up, or lost its connection.
    #[error("{program} {ending}{}", quoted(said))]
    Ended {
        /// Such as `ssh`.
        program: String,
        /// How it ended.
        ending: String,
        /// The last that it wrote to stderr.
        said: String,
    },
    /// Nothing came back in time.
    #[error("no answer in {}{}", humantime::format_duration(*.0), quoted(.1))]
    Silent(Duration, String),
    /// The host was reached, and says why it cannot go on.
    #[error("{0}")]
    Declined(String),
    /// This program's own file could not be read.
    #[error("cannot read Forte's own binary in order to copy it: {0}")]
    OwnBinary(io::Error),
    /// The other end closed its channel.
    #[error("the connection was closed")]
    HungUp,
    /// The channel broke.
    #[error(transparent)]
    Channel(#[from] ChannelError),
    /// Nothing could listen or be reached.
    #[error(transparent)]
    Network(#[from] NetworkError),
}

fn quoted(said: &str) -> String {
    said.lines().map(|line| format!("\n  | {line}")).collect()
}

/// Why this host cannot listen, or cannot reach a listener.
#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    /// `--interface` matches nothing here.
    #[error("no interface that is up matches {0}; there are: {1}")]
    NoInterface(Interface, String),
    /// Every port of `--ports` is taken.
    #[error("no port from {} to {} is free; widen --ports", .0.start(), .0.end())]
    NoPort(RangeInclusive<u16>),
    /// The socket could not be set up.
    #[error("cannot listen for connections: {0}")]
    Listen(#[from] io::Error),
    /// The listener has only loopback.
    #[error("the host to connect to has no network address")]
    NoAddress,
    /// None of a listener's addresses answered. This is the last error.
    #[error("{0}; check the firewall, or choose with --interface and --ports")]
    Unreachable(#[from] DialError),
    /// A certificate could not be made or read.
    #[error(transparent)]
    Tls(#[from] TlsError),
}
