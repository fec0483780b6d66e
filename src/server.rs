//! `forte server`: one member of the replicated log, with the HTTP API.

use std::{io, path::Path, process::ExitCode, time::Duration};

use forte_launcher::{Config, Runtime, starters::listen_everywhere};
use forte_registry::{
    Registry, Retention,
    net::{Acceptor, ClusterId, Dialer, Endpoint, Identity, Token},
    raft::{self, Stop},
};
use forte_statemachine::Span;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use serde::{Deserialize, Serialize};
use tokio::{
    net::TcpListener,
    time::{Instant, sleep},
};

use crate::{
    access::AccessError,
    cluster::Seat,
    command::block_on,
    daemon::{self, Daemon},
    error::{Error, Result},
};

/// The file in a server's directory that holds its [`Settings`].
pub const SETTINGS_FILE: &str = "server.json";
/// The directory there that holds the replicated log and the history.
pub const DATA_DIR: &str = "data";
/// A server that has just been killed may let go of its directory a moment before its port.
const PORT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Settings {
    #[serde(flatten)]
    pub seat: Seat,
    pub cluster: ClusterId,
    pub token: Token,
    /// The cluster's first servers; none for a server that is added later.
    #[serde(default)]
    pub founders: Vec<Seat>,
    #[serde(default)]
    pub tuning: Tuning,
    #[serde(default)]
    pub tls: Option<Tls>,
}

/// What a server needs off loopback.
#[derive(Serialize, Deserialize)]
pub struct Tls {
    /// The certificate of the cluster's CA.
    pub ca: String,
    pub identity: Identity,
    /// Whether to listen at all of the host's addresses, and not only at the endpoint's.
    pub every_interface: bool,
}

/// What all of a cluster's servers are told alike. Each adopts a change when it next starts.
#[derive(Clone, Copy, Default, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct Tuning {
    /// The silence after which a node is lost [default: 10s]
    #[arg(long, value_name = "DURATION")]
    node_timeout: Option<Span>,
    /// How long history is kept [default: 30days]
    #[arg(long, value_name = "DURATION")]
    retain_age: Option<Span>,
    /// How much history is kept [default: 1 GiB]
    #[arg(long, value_name = "BYTES")]
    retain_bytes: Option<u64>,
    /// How much log is applied between snapshots
    #[arg(long, value_name = "BYTES", hide = true)]
    snapshot_after_bytes: Option<u64>,
}

impl Tuning {
    /// These settings, with `earlier` ones where none is given.
    pub fn or(self, earlier: Self) -> Self {
        Self {
            node_timeout: self.node_timeout.or(earlier.node_timeout),
            retain_age: self.retain_age.or(earlier.retain_age),
            retain_bytes: self.retain_bytes.or(earlier.retain_bytes),
            snapshot_after_bytes: self.snapshot_after_bytes.or(earlier.snapshot_after_bytes),
        }
    }

    pub fn node_timeout(self) -> Duration {
        self.node_timeout.map_or(Config::NODE_TIMEOUT, Into::into)
    }

    fn retention(self) -> Retention {
        let Retention { age, bytes } = Retention::default();
        Retention {
            age: self.retain_age.map_or(age, Into::into),
            bytes: self.retain_bytes.unwrap_or(bytes),
        }
    }
}

/// Serves until SIGTERM or SIGINT, and then hands leadership over before it stops.
pub fn main(dir: &Path) -> Result<ExitCode> {
    let (daemon, settings) = Daemon::enter(dir, SETTINGS_FILE)?;
    crate::allocator::favour_throughput();
    // sled leaves the modes of its files to this.
    umask(0o077.into());
    forte_launcher::resources::lift_limits();
    // Every agent, client and subscriber takes a descriptor.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })
        .map_err(Error::io("raise the limit on open files"))?;
    daemon.finish(block_on(serve(&daemon, settings)))
}

async fn serve(daemon: &Daemon, settings: Settings) -> Result<()> {
    let Settings { seat: Seat { id, endpoint, .. }, cluster, token, founders, tuning, tls } =
        settings;
    let stop = daemon::stop_signal()?;

    let mut dialer = Dialer::new(token.clone()).in_cluster(cluster);
    let mut acceptor = Acceptor::new(cluster, token.clone());
    if let Some(Tls { ca, identity, .. }) = &tls {
        dialer = dialer.trusting(ca).map_err(AccessError::from)?;
        acceptor = acceptor.presenting(identity).map_err(AccessError::from)?;
    }
    let founders = founders.into_iter().map(|seat| (seat.id, seat.endpoint)).collect();
    let listener = listen(&endpoint, tls.is_some_and(|tls| tls.every_interface)).await;
    let listener = listener.map_err(Error::io(format!("listen at {endpoint}")))?;
    let mut config = raft::Config::new(id, daemon.home.join(DATA_DIR), dialer, founders);
    config.snapshot_after_bytes =
        tuning.snapshot_after_bytes.unwrap_or(config.snapshot_after_bytes);
    let registry = Registry::open(config, tuning.retention()).await?;
    let config = Config { node_timeout: tuning.node_timeout(), ..Config::new(token) };
    let runtime = Runtime::start(registry.clone(), config);
    tracing::info!(%id, %endpoint, "serving");

    let mut reason = Stop::Requested;
    let stopped = async {
        let Some(replica) = registry.replica() else { return };
        tokio::select! {
            () = stop => {}
            stop = replica.stopped() => reason = stop,
        }
    };
    forte_api::serve(listener, acceptor, runtime, stopped).await;
    match reason {
        Stop::Requested | Stop::Removed => Ok(()),
        failure => Err(failure.into()),
    }
}

async fn listen(endpoint: &Endpoint, every_interface: bool) -> io::Result<TcpListener> {
    let deadline = Instant::now() + PORT_PATIENCE;
    loop {
        let bound = match every_interface {
            true => listen_everywhere(endpoint.port()),
            false => TcpListener::bind((endpoint.host(), endpoint.port())).await,
        };
        match bound {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                sleep(PORT_PATIENCE / 100).await;
            }
            bound => return bound,
        }
    }
}
