//! The way in to a cluster: its `cluster.json`, or what a rank finds in its environment.

use std::{
    env, fs, io,
    net::{TcpStream, ToSocketAddrs},
    path::{Path, PathBuf},
    time::Duration,
};

use forte_api::Client;
use forte_registry::net::{Dialer, Endpoint, InvalidEndpoint, TlsError, Token};
use serde::{Deserialize, Serialize};

/// The file in a cluster's directory that clients read.
pub const ACCESS_FILE: &str = "cluster.json";
/// The certificate of the cluster's CA, beside that file, if the cluster uses TLS.
pub const CA_FILE: &str = "ca.pem";

/// How long a server on a busy machine may take to answer.
pub const SLOW_ANSWER: Duration = Duration::from_secs(2);

/// All that a client needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Access {
    pub endpoints: Vec<Endpoint>,
    pub token: Token,
    #[serde(skip)]
    pub ca: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    #[error("there is no cluster in {0}; start one with `forte cluster up {0}`")]
    Missing(PathBuf),
    #[error("cannot read {0}: {1}")]
    Unreadable(PathBuf, io::Error),
    #[error("{0} is not a cluster's access file: {1}")]
    Malformed(PathBuf, serde_json::Error),
    #[error("FORTE_ENDPOINTS: {0}")]
    Endpoint(#[from] InvalidEndpoint),
    #[error("FORTE_ENDPOINTS is set but FORTE_TOKEN is not; set both, or give --cluster DIR")]
    NoToken,
    #[error(transparent)]
    Tls(#[from] TlsError),
}

impl Access {
    /// Reads a cluster's directory.
    pub fn read(dir: &Path) -> Result<Self, AccessError> {
        let path = dir.join(ACCESS_FILE);
        let text = fs::read_to_string(&path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => AccessError::Missing(dir.to_owned()),
            _ => AccessError::Unreadable(path.clone(), error),
        })?;
        let access: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| AccessError::Malformed(path, error))?;
        let tls = access.endpoints.iter().any(Endpoint::is_tls);
        Ok(Self { ca: tls.then(|| dir.join(CA_FILE)), ..access })
    }

    /// The runtime that started this process as a rank, if any did.
    pub fn of_this_rank() -> Result<Option<Self>, AccessError> {
        let Ok(endpoints) = env::var("FORTE_ENDPOINTS") else { return Ok(None) };
        Ok(Some(Self {
            endpoints: endpoints.split(',').map(str::parse).collect::<Result<_, _>>()?,
            token: env::var("FORTE_TOKEN").map_err(|_| AccessError::NoToken)?.into(),
            ca: env::var_os("FORTE_CA").map(PathBuf::from),
        }))
    }

    /// Whether no server is running, as opposed to slow or out of reach.
    pub fn is_down(&self) -> bool {
        let refuses = |address| {
            TcpStream::connect_timeout(&address, Duration::from_secs(1))
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        };
        self.endpoints.iter().all(|at| {
            (at.host(), at.port()).to_socket_addrs().is_ok_and(|mut found| found.all(refuses))
        })
    }

    pub fn dialer(&self) -> Result<Dialer, AccessError> {
        let dialer = Dialer::new(self.token.clone());
        let Some(ca) = &self.ca else { return Ok(dialer) };
        let pem = fs::read_to_string(ca).map_err(|e| AccessError::Unreadable(ca.clone(), e))?;
        Ok(dialer.trusting(&pem)?)
    }

    pub fn client(&self) -> Result<Client, AccessError> {
        Ok(Client::new(self.endpoints.clone(), self.dialer()?))
    }

    /// A client for a look at the cluster's health, which waits for a slow server but no outage.
    pub fn impatient_client(&self) -> Result<Client, AccessError> {
        Ok(self.client()?.with_patience(if self.is_down() { Duration::ZERO } else { SLOW_ANSWER }))
    }
}
