//! `forte cluster up`: makes what runs agree with the roster, and waits until it is ready.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    ops::Range,
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use clap::value_parser;
use forte_api::ClusterView;
use forte_registry::net::{ClusterId, Endpoint, ServerId, Token};
use forte_statemachine::{
    NodeState,
    placement::{DeclaredNode, Host},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Cluster, ClusterError, Seat,
    roster::{Member, ROSTER_FILE, Roster},
    start::Started,
};
use crate::{
    access::ACCESS_FILE,
    context::Context,
    error::{Result, say},
    home::Home, server::Tuning,
};

/// Below the ports that the kernel hands out, so that a server that is down finds its own again.
const PORTS: Range<u16> = 10_000..32_768;

const READY_WITHIN: Duration = Duration::from_secs(60);

const EXAMPLES: &str = "\
Examples:
  forte cluster up ~/demo --nodes 3 --slots 4
  forte cluster up ~/demo                        restarts whatever is down";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Up {
    /// Where the cluster keeps its settings, logs and history
    pub(super) dir: PathBuf,
    /// Servers; 3 outlast the loss of one, and 5 of two [default: 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=9))]
    servers: Option<u16>,
    /// Nodes, named node1, node2 and so on; an existing cluster can gain some [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(0..=1024))]
    nodes: Option<u16>,
    /// Slots of each new node [default: one for each core]
    #[arg(long, value_name = "S", value_parser = value_parser!(u32).range(1..))]
    slots: Option<u32>,
    /// A countable resource of each new node, such as gpu=4
    #[arg(long = "resource", value_name = "NAME=COUNT", value_parser = parse_resource)]
    resources: Vec<(String, u32)>,
    #[command(flatten)]
    tuning: Tuning,
}

fn parse_resource(text: &str) -> Result<(String, u32), &'static str> {
    let parsed = text.split_once('=').and_then(|(name, count)| Some((name.into(), count.parse().ok()?)));
    parsed.ok_or("expected a name and a count, as in gpu=4")
}

impl Up {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        Self::start(&self.enrol()?, context).await
    }

    /// Saves the roster, and brings up all that it lists.
    pub(super) async fn start(cluster: &Cluster, context: &Context) -> Result<ExitCode> {
        cluster.save()?;
        let view = cluster.up().await?;
        if !context.json {
            let dir = cluster.home.path().to_string_lossy();
            let dir = shlex::try_quote(&dir).unwrap_or_default();
            say(format!("the cluster is up; to use it, export FORTE_CLUSTER={dir}"));
        }
        context.acknowledge(&view)?;
        Ok(ExitCode::SUCCESS)
    }

    /// Founds the cluster or opens it, and adds the nodes that it lacks.
    pub(super) fn enrol(&self) -> Result<Cluster> {
        let home = Home::at(&self.dir)?;
        // A directory that holds the user's own files keeps its mode.
        if fs::read_dir(home.path()).map_or(true, |mut entries| entries.next().is_none()) {
            home.create()?;
        }
        let turn = home.claim_in_turn()?;
        let is_new = !home.join(ROSTER_FILE).exists();
        let mut roster = if is_new { self.found()? } else { home.load(ROSTER_FILE)? };
        if self.servers.is_some_and(|count| usize::from(count) != roster.servers.len()) {
            return Err(ClusterError::ServerCount(roster.servers.len()).into());
        }
        let known = roster.nodes.len();
        let wanted = self.nodes.map_or(is_new.into(), usize::from);
        roster.nodes.extend((known..wanted).map(|index| self.node(index + 1)));
        roster.tuning = self.tuning.or(roster.tuning);

        let cluster = Cluster { home, roster, _turn: Some(turn) };
        let mut new: Vec<_> = cluster.agents().skip(known).map(|agent| agent.name).collect();
        if is_new {
            new.extend(cluster.servers().map(|server| server.name).chain([ACCESS_FILE.into()]));
        }
        if let Some(taken) = new.iter().map(|name| cluster.home.join(name)).find(|path| path.exists()) {
            return Err(ClusterError::InTheWay(taken).into());
        }
        Ok(cluster)
    }

    fn found(&self) -> Result<Roster> {
        let endpoints = free_endpoints(self.servers.unwrap_or(3).into())?;
        let seat = |(id, endpoint)| Seat { id: ServerId(id), endpoint };
        let servers: Vec<_> = (1..).zip(endpoints).map(seat).collect();
        Ok(Roster {
            id: ClusterId::generate(),
            token: Token::generate(),
            founders: servers.clone(),
            servers,
            nodes: Vec::new(),
            tuning: Tuning::default(),
        })
    }

    fn node(&self, number: usize) -> DeclaredNode {
        let host = Host::new(format!("node{number}"), self.slots);
        DeclaredNode { resources: self.resources.iter().cloned().collect(), ..host.into() }
    }
}

/// Endpoints on loopback at which nothing listens, from a random port on.
pub fn free_endpoints(count: usize) -> Result<Vec<Endpoint>, ClusterError> {
    let first = uuid::Uuid::new_v4().as_fields().0 as usize % PORTS.len();
    let ports = PORTS.cycle().skip(first).take(PORTS.len());
    let addresses = ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let free = addresses.filter(|address| TcpListener::bind(address).is_ok());
    let endpoints: Vec<_> = free.take(count).map(|address| Endpoint::of(address, false)).collect();
    if endpoints.len() == count { Ok(endpoints) } else { Err(ClusterError::NoPort) }
}

impl Cluster {
    /// Starts whatever is down, and returns once every member takes part.
    pub async fn up(&self) -> Result<ClusterView> {
        let down = self.servers().chain(self.agents()).filter(|member| member.pid().is_none());
        let mut started = down.map(Member::start).collect::<Result<Vec<_>>>()?;
        let client = self.access().client()?.with_patience(Duration::ZERO);
        let begun = Instant::now();
        loop {
            // Without a majority the answer is slow, and a member may have died meanwhile.
            let view = timeout(Duration::from_secs(2), client.cluster()).await;
            let missing = match view {
                Ok(Ok(view)) => match self.missing_from(&view) {
                    Some(missing) => missing,
                    None => return Ok(view),
                },
                _ => "most of its servers".to_owned(),
            };
            started.iter_mut().try_for_each(Started::check)?;
            if begun.elapsed() > READY_WITHIN {
                return Err(ClusterError::NotReady { missing, dir: self.home.path().into() }.into());
            }
            sleep((begun.elapsed() / 8).min(Duration::from_millis(200))).await;
        }
    }

    /// The first thing that keeps the cluster from being ready.
    fn missing_from(&self, view: &ClusterView) -> Option<String> {
        if view.leader.is_none() {
            return Some("a leader".to_owned());
        }
        let absent = view.servers.iter().find(|server| !server.up);
        let has_joined = |agent: &Member| {
            let node = view.nodes.iter().find(|node| node.spec.name.as_str() == agent.name);
            node.is_some_and(|node| node.state != NodeState::Lost && Some(node.pid) == agent.pid())
        };
        absent
            .map(|server| format!("server{}", server.id))
            .or_else(|| self.agents().find(|agent| !has_joined(agent)).map(|agent| agent.name))
    }
}
