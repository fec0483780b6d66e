//! The agent: a node's link between the servers and its shepherds.

mod calls;
mod dial;
mod flock;
mod ledger;
mod outbox;
mod output;
mod spools;
mod worker;

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    time::Duration,
};

use forte_registry::net::{DialError, Dialer, Endpoint};
use forte_statemachine::{NodeName, placement::NodeSpec};
use futures_util::future::join_all;
use tokio::{
    sync::{Mutex, mpsc, oneshot, watch},
    task::JoinHandle,
};

use self::{
    dial::Dial,
    worker::{Event, Worker},
};
use super::{Nursery, OutputShare, socket};
use crate::protocol::{FromAgent, Link, ToAgent};

/// How long ending a node's jobs may take before the agent stops waiting for it.
const ENDING_PATIENCE: Duration = Duration::from_secs(15);

/// An agent's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// The node's name and resources.
    pub spec: NodeSpec,
    /// Where to keep spools and the record of runs. Without it the agent is standalone: nothing
    /// touches the disk, and its jobs end with it.
    pub state: Option<PathBuf>,
    /// The servers to dial and to name in `FORTE_ENDPOINTS`, until a leader names others.
    pub endpoints: Vec<Endpoint>,
    /// The file for `FORTE_CA`.
    pub ca: Option<PathBuf>,
    /// The address by which other nodes reach this one. If it is loopback, an agent that dials a
    /// server elsewhere uses the address that it dials from.
    pub address: IpAddr,
    /// How much of the free space in the state directory output may take.
    pub output_share: OutputShare,
}

impl Config {
    /// The default settings of a standalone agent.
    pub fn new(spec: NodeSpec) -> Self {
        Self {
            spec,
            state: None,
            endpoints: Vec::new(),
            ca: None,
            address: Ipv4Addr::LOCALHOST.into(),
            output_share: OutputShare::default(),
        }
    }
}

/// Why an agent cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Its state directory cannot be read or written.
    #[error("cannot use the state directory {}: {cause}", directory.display())]
    State {
        /// The directory.
        directory: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// Another agent has its state directory.
    #[error("another agent is using {}; stop it, or give this one its own directory", .0.display())]
    StateInUse(PathBuf),
    /// Another agent has its name.
    #[error("another live agent is already node {0}; give this one another name")]
    NameTaken(NodeName),
    /// The servers will not have it.
    #[error(transparent)]
    Refused(#[from] DialError),
}

/// What becomes of an agent's jobs when it stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnStop {
    /// They run on, for the next agent in the same state directory to adopt.
    LeaveJobs,
    /// Their processes are killed and their temporary files removed.
    EndJobs,
    /// As `EndJobs`, but a standalone job has succeeded, so what it left running lives on.
    SpareLeftovers,
}

/// A running agent. Dropping it is like [`stop`](Self::stop) with [`OnStop::LeaveJobs`].
#[derive(Debug)]
pub struct Agent {
    worker: JoinHandle<(Nursery, Vec<String>)>,
    stop: oneshot::Sender<OnStop>,
    inbox: mpsc::Sender<Event>,
    endpoints: watch::Receiver<Vec<Endpoint>>,
    failures: (mpsc::Sender<Error>, Mutex<mpsc::Receiver<Error>>),
    address: IpAddr,
    state: Option<PathBuf>,
}

impl Agent {
    /// Starts an agent with no links, within a tokio runtime.
    pub fn start(config: Config, nursery: Nursery) -> Result<Self, Error> {
        let ((inbox, events), (stop, stopped)) = (mpsc::channel(256), oneshot::channel());
        let (failures, failed) = mpsc::channel(1);
        let (address, state) = (config.address, config.state.clone());
        let worker = Worker::new(config, nursery, inbox.clone(), failures.clone())?;
        let endpoints = worker.endpoints.subscribe();
        let worker = tokio::spawn(worker.run(events, stopped));
        Ok(Self {
            worker,
            stop,
            inbox,
            endpoints,
            failures: (failures, failed.into()),
            address,
            state,
        })
    }

    /// Serves one server over `link`. The result resolves when the link ends, and may be dropped.
    pub fn link(&self, link: Link<FromAgent, ToAgent>) -> JoinHandle<()> {
        let (inbox, address, (alive, ended)) =
            (self.inbox.clone(), self.address, oneshot::channel());
        tokio::spawn(async move {
            let _ = inbox.send(Event::Linked(link, address, alive)).await;
            let _ = ended.await;
        })
    }

    /// Keeps a link to every server from now on.
    pub fn dial(&self, dialer: Dialer) {
        let (inbox, failures) = (self.inbox.clone(), self.failures.0.clone());
        let dial =
            Dial { dialer, address: self.address, inbox, failures, accepted: Default::default() };
        tokio::spawn(dial.all(self.endpoints.clone()));
    }

    /// The servers that it knows of, as leaders name them.
    pub fn endpoints(&self) -> watch::Receiver<Vec<Endpoint>> {
        self.endpoints.clone()
    }

    /// Resolves when the agent has no hope of serving, and should be stopped.
    pub async fn failed(&self) -> Error {
        match self.failures.1.lock().await.recv().await {
            Some(error) => error,
            None => std::future::pending().await,
        }
    }

    /// Stops the agent. With [`OnStop::EndJobs`], it returns once no process of any job is left.
    ///
    /// The result is for the user: it names processes that were killed after their run's output
    /// had ended. Only a standalone agent has any.
    pub async fn stop(self, on_stop: OnStop) -> Vec<String> {
        let _ = self.stop.send(on_stop);
        let Ok((nursery, remarks)) = self.worker.await else { return Vec::new() };
        if on_stop != OnStop::LeaveJobs {
            if let Some(state) = &self.state {
                end_jobs(state).await;
            }
            let _ = tokio::time::timeout(ENDING_PATIENCE, nursery.close()).await;
        }
        remarks
    }
}

/// Ends the jobs that a stopped or dead agent left in `state`, and waits until they are gone.
pub async fn end_jobs(state: &Path) {
    // A shepherd that loses its agent and cannot be found again ends its run.
    let end = async |path: PathBuf| -> io::Result<()> {
        let connection = socket::at(&path, UnixStream::connect);
        fs::remove_file(&path)?;
        socket::hang_up(connection?).await
    };
    let sockets = fs::read_dir(ledger::sockets(state)).into_iter().flatten().flatten();
    let _ = tokio::time::timeout(ENDING_PATIENCE, join_all(sockets.map(|it| end(it.path())))).await;
}
