//! Keeping a link to every server.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use forte_registry::net::{Dialer, Endpoint, Purpose};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::task::AbortOnDropHandle;

use super::worker::Event;
use crate::node::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(super) struct Dial {
    pub dialer: Dialer,
    /// The address to announce, unless it is loopback and the server is not.
    pub address: IpAddr,
    pub inbox: mpsc::Sender<Event>,
    pub failures: mpsc::Sender<Error>,
    /// Some server has accepted this agent, so a refusal is that server's problem.
    pub accepted: Arc<AtomicBool>,
}

impl Dial {
    /// Dials whichever servers `endpoints` names, until the agent stops.
    pub async fn all(self, mut endpoints: watch::Receiver<Vec<Endpoint>>) {
        let mut tasks = Vec::<(Endpoint, AbortOnDropHandle<()>)>::new();
        loop {
            let wanted = endpoints.borrow_and_update().clone();
            tasks.retain(|(endpoint, _)| wanted.contains(endpoint));
            for endpoint in wanted {
                if tasks.iter().all(|(known, _)| *known != endpoint) {
                    let task = tokio::spawn(self.clone().one(endpoint.clone()));
                    tasks.push((endpoint, AbortOnDropHandle::new(task)));
                }
            }
            if endpoints.changed().await.is_err() {
                return;
            }
        }
    }

    async fn one(self, endpoint: Endpoint) {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.dialer.open(&endpoint, Purpose::Agent).await {
                Ok(channel) => {
                    self.accepted.store(true, Relaxed);
                    let ((alive, ended), since) = (oneshot::channel(), Instant::now());
                    let address = self.address_towards(&endpoint).await.unwrap_or(self.address);
                    let _ = self.inbox.send(Event::Linked(channel.into(), address, alive)).await;
                    let _ = ended.await;
                    tracing::info!(%endpoint, "lost the link to a server");
                    if since.elapsed() > LONGEST_PAUSE {
                        pause = FIRST_PAUSE;
                    }
                }
                Err(error) if !error.is_transient() && !self.accepted.load(Relaxed) => {
                    let _ = self.failures.try_send(error.into());
                }
                Err(error) => tracing::debug!(%error, "cannot reach a server"),
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// The address from which this node reaches a server. Connecting a UDP socket sends nothing.
    async fn address_towards(&self, endpoint: &Endpoint) -> Option<IpAddr> {
        if !self.address.is_loopback() {
            return None;
        }
        let mut servers = tokio::net::lookup_host((endpoint.host(), endpoint.port())).await.ok()?;
        let route = |server: SocketAddr| {
            let any: IpAddr = if server.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let socket = UdpSocket::bind((any, 0)).ok()?;
            socket.connect(server).and_then(|()| socket.local_addr()).ok()
        };
        servers.find_map(route).map(|local| local.ip()).filter(|address| !address.is_loopback())
    }
}
