//! One command's way to a cluster's hosts.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    ops::RangeInclusive,
    time::Duration,
};

use forte_launcher::starters::{Beacon, Cause, Failure, Network, NetworkError, Outpost};
use forte_registry::net::Endpoint;
use forte_statemachine::NodeName;
use futures_util::future::join_all;

use super::{
    Cluster, ClusterError,
    steward::{Agents, Duty, Order, Steward},
};
use crate::{error::Result, hosts::StartOptions, outpost::Errand};

/// How long to wait for hosts that a command can do without.
pub const BRIEFLY: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Crew {
    /// For a cluster on loopback.
    steward: Steward,
    outposts: BTreeMap<NodeName, Outpost>,
    /// The hosts that could not be reached.
    pub absent: Vec<Failure>,
}

impl Crew {
    /// Reaches as many as it can of the `wanted` hosts.
    pub async fn gather(
        cluster: &Cluster,
        show: &StartOptions,
        patience: Duration,
        wanted: impl Fn(&NodeName) -> bool,
    ) -> Result<Self> {
        let mut crew = Self::default();
        let Some(hosts) = &cluster.roster.hosts else { return Ok(crew) };
        let nodes = Vec::from_iter(cluster.roster.nodes.iter().filter(|it| wanted(&it.host.name)));
        let keep = |outcome: Result<Outpost, Failure>| {
            match outcome {
                Ok(outpost) => _ = crew.outposts.insert(outpost.host.clone(), outpost),
                Err(failure) => crew.absent.push(failure),
            }
            Ok(())
        };
        show.reach(&nodes, &hosts.options, patience, keep).await?;
        Ok(crew)
    }

    /// Fails if one of the `needed` hosts is absent.
    pub fn require(&mut self, needed: impl Fn(&NodeName) -> bool) -> Result<()> {
        let mut failures = self.absent.extract_if(.., |failure| needed(&failure.host));
        let Some(first) = failures.next() else { return Ok(()) };
        let others = failures.map(|failure| failure.host).collect();
        Err(ClusterError::Absent { first, others }.into())
    }

    pub fn is_absent(&self, host: &NodeName) -> bool {
        self.absent.iter().any(|failure| failure.host == *host)
    }

    /// Has every host do a duty. One host's failure does not hold the others back.
    pub async fn ask(&mut self, cluster: &Cluster, duty: Duty) -> Result<Agents> {
        if cluster.roster.hosts.is_none() {
            return self.steward.perform(cluster, None, &duty).await;
        }
        let is_for_servers = matches!(duty, Duty::Receive(_) | Duty::Restore);
        let outposts = self.outposts.values_mut();
        let outposts =
            outposts.filter(|it| !is_for_servers || cluster.roster.has_server_on(&it.host));
        let answers = outposts.map(async |outpost| {
            let host = outpost.host.clone();
            let order = Order { roster: cluster.roster.for_host(&host), host, duty: duty.clone() };
            outpost.ask::<Agents>(&Errand::Cluster(order.into())).await
        });
        let answers: Result<Vec<_>, _> = join_all(answers).await.into_iter().collect();
        Ok(answers?.concat())
    }

    /// A place for a new server on each of `hosts`, which every host can reach. `ports` are for a
    /// cluster on loopback, whose roster has none.
    pub async fn endpoints(
        &mut self,
        cluster: &Cluster,
        hosts: &[Option<NodeName>],
        ports: Option<RangeInclusive<u16>>,
    ) -> Result<Vec<Endpoint>> {
        let Some(spread) = &cluster.roster.hosts else {
            return Ok(free_endpoints(hosts.len(), ports.unwrap_or_else(lasting_ports))?);
        };
        let mut endpoints = Vec::new();
        for host in hosts.iter().flatten() {
            let mut network = spread.options.network.clone();
            network.ports.get_or_insert_with(lasting_ports);
            endpoints.push(self.endpoint(host, network).await?);
        }
        Ok(endpoints)
    }

    /// Tries the host's addresses in turn, from every host and from here.
    async fn endpoint(&mut self, host: &NodeName, network: Network) -> Result<Endpoint> {
        let stays_on_loopback = network.interface.is_none() && self.is_on_one_machine();
        let outpost = self.outposts.get_mut(host).ok_or(Failure::of(host, Cause::HungUp))?;
        let beacon: Beacon = outpost.ask(&Errand::Listen(network)).await?;
        if stays_on_loopback {
            return Ok(beacon.at(Ipv4Addr::LOCALHOST.into()));
        }
        let mut reasons = String::new();
        for endpoint in beacon.addresses.iter().map(|&address| beacon.at(address)) {
            let probe = Errand::Probe(beacon.clone(), endpoint.clone());
            let theirs = join_all(self.outposts.values_mut().map(|it| it.ask::<Endpoint>(&probe)));
            let (theirs, ours) = tokio::join!(theirs, beacon.probe(vec![endpoint.clone()]));
            match (theirs.into_iter().find_map(Result::err), ours) {
                (None, Ok(_)) => return Ok(endpoint),
                (Some(failure), _) => reasons += &format!("\n  {failure}"),
                (_, Err(error)) => reasons += &format!("\n  this host: {error}"),
            }
        }
        Err(ClusterError::NoCommonAddress { host: host.clone(), reasons }.into())
    }

    pub fn is_on_one_machine(&self) -> bool {
        self.outposts.values().all(|outpost| outpost.greeting.is_from_this_machine())
    }
}

/// Below the ports that the kernel hands out, so that a server that is down finds its own again.
/// The start is random, so that clusters that are founded at once do not meet.
fn lasting_ports() -> RangeInclusive<u16> {
    10_000 + uuid::Uuid::new_v4().as_fields().1 % 22_000..=32_767
}

/// Endpoints on loopback at which nothing listens.
fn free_endpoints(count: usize, ports: RangeInclusive<u16>) -> Result<Vec<Endpoint>, NetworkError> {
    let addresses = ports.clone().map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let free = addresses.filter(|address| TcpListener::bind(address).is_ok());
    let endpoints: Vec<_> = free.take(count).map(|address| Endpoint::of(address, false)).collect();
    if endpoints.len() == count { Ok(endpoints) } else { Err(NetworkError::NoPort(ports)) }
}
