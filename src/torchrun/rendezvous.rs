//! One node's side of a rendezvous, held in a cluster's keys.
//!
//! For each round in which it has a seat, this process runs its own command line again, with the
//! seat in a variable. So the keys decide numbers and an address, and never what is executed.
//!
//! [`round`] decides, [`records`] stores, [`workers`] runs, and [`node`] joins the three.

mod node;
mod records;
mod round;
mod workers;

use std::{process::ExitCode, time::Duration};

use forte_api::Client;
use forte_launcher::{resources, starters::address_towards};
use forte_registry::LeaseId;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

pub use self::workers::Seating;
use self::{
    node::Node,
    records::Records,
    round::{Member, Terms},
    workers::Relay,
};
use super::{Torchrun, TorchrunError, options::Backend, refuse};
use crate::{
    command::block_on, context::Context, error::Result, follow::Signals, mpirun::Invocation,
};

/// How long a node that is leaving tries to say so. Its lease ends anyway.
const FAREWELL: Duration = Duration::from_secs(3);

/// Takes part in the job until it ends, and gives this node's exit status.
pub fn attend(
    options: &Torchrun,
    context: &Context,
    invocation: &Invocation,
    workers: u32,
) -> Result<ExitCode> {
    refuse([(
        invocation.spec.ending.timeout.is_some(),
        "--timeout",
        "each node would start its clock anew at every restart; type the command once",
    )])?;
    let ttl = Duration::from(invocation.spec.recovery.lease);
    let (address, port) = options.master();
    let name = match &options.rdzv_endpoint {
        Some(at) => (&options.rdzv_id, Some(&at.host), at.port),
        None => (&options.rdzv_id, address.as_ref(), port),
    };
    let name = serde_json::to_vec(&name).map_err(TorchrunError::Record)?;
    block_on(async {
        let client = context.client()?;
        let route = || client.endpoints().find_map(address_towards).map(|it| it.to_string());
        let address = address.or_else(|| options.local_addr.clone()).or_else(route);
        let granted = Instant::now();
        let id = client.grant_lease(ttl).await?.id;
        let me = Member {
            id,
            host: resources::host_name().to_string(),
            terms: Terms {
                nodes: options.nodes(),
                max_restarts: options.max_restarts,
                numbered: options.rdzv_backend == Backend::Static,
            },
            node_rank: options.node_rank.unwrap_or(0),
            workers,
            address: address.unwrap_or_else(|| resources::host_name().to_string()),
            port: 0,
            finished: None,
        };
        // From here on, the lease alone says how long to wait for the servers.
        let (client, relay) = (client.with_patience(Duration::MAX), Relay::default());
        let mut node = Node {
            records: Records::of(&name, &client),
            relay: &relay,
            me,
            waits: options.rdzv_conf.unwrap_or_default(),
            quiet: invocation.client.quiet,
            fixed_port: port.filter(|&port| port != 0),
            reservation: None,
            finished: None,
        };
        let signals = Signals::catch()?;
        let status = tokio::select! {
            biased;
            () = keep_lease(&client, id, granted, ttl) => Err(TorchrunError::LeaseLost.into()),
            status = relay.pass_on(signals) => Ok(status),
            status = node.take_part() => status,
        };
        node.conclude(matches!(status, Ok(0))).await;
        let _ = timeout(FAREWELL, node.records.leave(id)).await;
        status.map(ExitCode::from)
    })
}

/// Returns once the lease may have ended, which is before the other nodes can see that it has.
async fn keep_lease(client: &Client, id: LeaseId, mut renewed: Instant, ttl: Duration) {
    loop {
        sleep_until(renewed + ttl / 4).await;
        let asked = Instant::now();
        match timeout_at(renewed + ttl - ttl / 10, client.renew_lease(id)).await {
            Ok(Ok(_)) => renewed = asked,
            _ => return,
        }
    }
}
