//! The listener for outposts that have no pipe to the launcher, and call it back.
//!
//! It has a CA and a token of its own, which are worth nothing once the launch is over.

use std::{collections::HashMap, sync::Arc, time::Duration};

use forte_registry::net::{
    Acceptor, Authority, Channel, ClusterId, Dialer, Incoming, Purpose, Token,
};
use forte_statemachine::NodeName;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::oneshot,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Beacon, Network, NetworkError, network::race};

/// The pause after a failure to accept, such as for want of descriptors.
const PAUSE: Duration = Duration::from_millis(50);

type Expected = Arc<Mutex<HashMap<NodeName, oneshot::Sender<Channel>>>>;

/// Listens until it is dropped.
#[derive(Debug)]
pub struct Switchboard {
    number: Number,
    expected: Expected,
    task: AbortOnDropHandle<()>,
}

/// All that a caller needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Number {
    beacon: Beacon,
    token: Token,
}

impl Switchboard {
    /// Starts to listen.
    pub fn open(network: &Network) -> Result<Self, NetworkError> {
        let (authority, token) = (Authority::generate()?, Token::generate());
        let acceptor = Acceptor::new(ClusterId::generate(), token.clone());
        let acceptor = acceptor.presenting(&authority.issue([""; 0])?)?;
        let (listener, beacon) = network.listen(authority.certificate)?;
        let expected = Expected::default();
        let task =
            AbortOnDropHandle::new(tokio::spawn(serve(listener, acceptor, expected.clone())));
        Ok(Self { number: Number { beacon, token }, expected, task })
    }

    /// Where it listens.
    pub fn beacon(&self) -> &Beacon {
        &self.number.beacon
    }

    /// Stops listening, and waits until the port is free.
    pub async fn close(self) {
        self.task.abort();
        let _ = self.task.await;
    }

    pub(super) fn number(&self) -> Number {
        self.number.clone()
    }

    /// The call from `host`. A call that nobody expects is hung up on.
    pub(super) fn expect(&self, host: &NodeName) -> oneshot::Receiver<Channel> {
        let (caller, call) = oneshot::channel();
        self.expected.lock().insert(host.clone(), caller);
        call
    }
}

async fn serve(listener: TcpListener, acceptor: Acceptor, expected: Expected) {
    loop {
        match listener.accept().await {
            Ok((tcp, _)) => _ = tokio::spawn(connect(tcp, acceptor.clone(), expected.clone())),
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}

async fn connect(tcp: TcpStream, acceptor: Acceptor, expected: Expected) -> Option<()> {
    let Incoming::Agent(mut channel) = acceptor.accept(tcp).await.ok()? else { return None };
    let host: NodeName = channel.recv().await.ok()??;
    expected.lock().remove(&host)?.send(channel).ok()
}

impl Number {
    /// Calls the switchboard, which then waits for the host's name.
    pub async fn call(&self) -> Result<Channel, NetworkError> {
        let dialer = &Dialer::new(self.token.clone()).trusting(&self.beacon.ca)?;
        race(self.beacon.candidates(), |at| async move { dialer.open(&at, Purpose::Agent).await })
            .await
    }
}
