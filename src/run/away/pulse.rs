//! How an agent learns that its launcher's host has vanished, which ssh would take a quarter of an
//! hour to notice.
//!
//! The launcher sends a pulse. Silence alone proves nothing, since a stopped launcher is silent too
//! and its job must survive that. So the agent then asks the launcher's kernel, by connecting to the
//! API's port and keeping that connection alive.

use std::{collections::BTreeSet, io, time::Duration};

use forte_launcher::{node::OnStop, protocol::ToAgent};
use forte_registry::net::Endpoint;
use rustix::net::sockopt;
use tokio::{
    net::TcpStream,
    sync::mpsc,
    time::{sleep, timeout},
};

const PERIOD: Duration = Duration::from_secs(2);
/// Longer than the launcher waits for an agent, so it has given the node up by then.
const MISSED: usize = 6;
const CONNECTING: Duration = Duration::from_secs(4);

/// The launcher's part: passes orders on, with a pulse in each pause, until either side ends.
pub async fn send(mut orders: mpsc::Receiver<ToAgent>, agent: mpsc::Sender<ToAgent>) {
    // It renews nothing.
    let pulse = || Some(ToAgent::Renew(0, Vec::new()));
    while let Some(order) = timeout(PERIOD, orders.recv()).await.unwrap_or_else(|_| pulse())
        && agent.send(order).await.is_ok()
    {}
}

/// The agent's part: passes orders on until either side ends, or the launcher at `api` is gone.
/// Says how the agent should then stop.
pub async fn watch(
    mut orders: mpsc::Receiver<ToAgent>,
    agent: mpsc::Sender<ToAgent>,
    api: Option<Endpoint>,
) -> OnStop {
    // The pulse starts once every host has answered.
    let (mut started, mut suspended) = (false, BTreeSet::new());
    loop {
        let order = tokio::select! {
            biased;
            order = orders.recv() => order,
            // After Ctrl-Z no rank runs, and a firewall might make the launcher seem gone.
            () = vanishing(api.as_ref()), if started && suspended.is_empty() => None,
        };
        let Some(order) = order else { return OnStop::EndJobs };
        started = true;
        match &order {
            ToAgent::Succeeded => return OnStop::SpareLeftovers,
            ToAgent::Direct(run, directive) if directive.suspended => _ = suspended.insert(*run),
            ToAgent::Direct(run, _) | ToAgent::Release(run) => _ = suspended.remove(run),
            _ => {}
        }
        if agent.send(order).await.is_err() {
            return OnStop::EndJobs;
        }
    }
}

async fn vanishing(api: Option<&Endpoint>) {
    // One by one, so that time in which this process did not run counts for little.
    for _ in 0..MISSED {
        sleep(PERIOD).await;
    }
    if let Some(api) = api {
        let _ = stay_connected(api).await;
    }
    // A launcher that has just been continued may close the connection before its next pulse.
    sleep(PERIOD).await;
}

/// A launcher that runs hangs up on a caller that says nothing. One that is stopped never does.
async fn stay_connected(api: &Endpoint) -> io::Result<()> {
    let tcp = timeout(CONNECTING, TcpStream::connect((api.host(), api.port()))).await??;
    sockopt::set_socket_keepalive(&tcp, true)?;
    sockopt::set_tcp_keepidle(&tcp, PERIOD)?;
    sockopt::set_tcp_keepintvl(&tcp, PERIOD)?;
    tcp.peek(&mut [0]).await.map(drop)
}
