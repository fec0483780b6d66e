//! Who belongs to a cluster. Every other settings file in its directory is derived from this.

use std::{
    fs::{self, File},
    io::ErrorKind,
    net::IpAddr,
    path::{Path, PathBuf},
};

use forte_launcher::{
    node::OutputShare,
    starters::{NetworkError, Options},
};
use forte_registry::net::{Authority, ClusterId, Endpoint, ServerId, Token};
use forte_statemachine::{NodeName, placement::DeclaredNode};
use serde::{Deserialize, Serialize};

use super::{ClusterError, steward::Which};
use crate::{
    access::{ACCESS_FILE, Access, CA_FILE},
    agent,
    error::Result,
    home::{Home, replace_file},
    server,
};

pub(super) const ROSTER_FILE: &str = "roster.json";

#[derive(Serialize, Deserialize)]
pub struct Roster {
    pub id: ClusterId,
    pub token: Token,
    /// The first servers, as every one of them must be told.
    pub founders: Vec<Seat>,
    /// The present servers, by id.
    pub servers: Vec<Seat>,
    pub nodes: Vec<DeclaredNode>,
    #[serde(default)]
    pub tuning: server::Tuning,
    #[serde(default)]
    pub output_share: OutputShare,
    /// Without it the nodes are only names, and everything runs here, on loopback.
    #[serde(default)]
    pub hosts: Option<Hosts>,
    /// The cluster is taken down once its job's result is collected.
    #[serde(default)]
    pub for_one_job: bool,
}

/// What a cluster on real hosts needs besides.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hosts {
    /// The cluster's directory on each host. A relative path starts at the home directory there.
    pub dir: PathBuf,
    pub authority: Authority,
    pub options: Options,
}

/// A server's place in the cluster.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub id: ServerId,
    pub endpoint: Endpoint,
    /// One of the nodes, in a cluster on real hosts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<NodeName>,
}

/// A cluster's directory and its roster.
pub struct Cluster {
    pub home: Home,
    pub roster: Roster,
    /// Keeps other commands from starting or stopping members meanwhile.
    pub(super) turn: Option<File>,
}

/// One server or agent, with all that it takes to start it.
pub struct Member {
    pub name: String,
    pub home: Home,
    pub role: Role,
}

pub enum Role {
    Server(server::Settings),
    Agent(agent::Settings),
}

impl Roster {
    pub fn has_server_on(&self, host: &NodeName) -> bool {
        self.servers.iter().any(|seat| seat.host.as_ref() == Some(host))
    }

    /// What one host is told. Only the servers' hosts learn of the other nodes.
    pub(super) fn for_host(&self, host: &NodeName) -> Self {
        let knows_all = self.has_server_on(host);
        let nodes = self.nodes.iter().filter(|node| knows_all || node.host.name == *host);
        Self {
            token: self.token.clone(),
            founders: self.founders.clone(),
            servers: self.servers.clone(),
            nodes: nodes.cloned().collect(),
            hosts: self.hosts.clone(),
            ..*self
        }
    }

    /// The hosts for `count` more servers: those with the fewest, in the order of the list.
    pub(super) fn hosts_for_servers(&self, count: usize) -> Vec<Option<NodeName>> {
        if self.hosts.is_none() {
            return vec![None; count];
        }
        let mut hosts = Vec::from_iter(self.nodes.iter().map(|node| Some(node.host.name.clone())));
        hosts.sort_by_key(|host| self.servers.iter().filter(|seat| seat.host == *host).count());
        hosts.into_iter().cycle().take(count).collect()
    }
}

impl Cluster {
    /// Opens a cluster to change it, once no other command is doing so.
    pub fn open(dir: &Path) -> Result<Self> {
        let turn = Self::read(dir)?.home.claim_in_turn()?;
        Ok(Self { turn: Some(turn), ..Self::read(dir)? })
    }

    /// Opens a cluster to look at it.
    pub(super) fn read(dir: &Path) -> Result<Self> {
        let home = Home::at(dir)?;
        if !home.join(ROSTER_FILE).exists() {
            Access::read(dir)?;
            return Err(ClusterError::NoRoster(dir.to_owned()).into());
        }
        Ok(Self { roster: home.load(ROSTER_FILE)?, home, turn: None })
    }

    /// Lets other commands change the cluster.
    pub fn give_up_turn(&mut self) {
        self.turn = None;
    }

    /// Writes the roster, and the clients' files from it.
    pub fn save(&self) -> Result<()> {
        self.home.save(ROSTER_FILE, &self.roster)?;
        self.save_access()
    }

    pub(super) fn save_access(&self) -> Result<()> {
        if let Some(certificate) = self.ca() {
            replace_file(&self.home.join(CA_FILE), certificate.as_bytes())?;
        }
        self.home.save(ACCESS_FILE, &self.access())
    }

    /// Fails if a file that is not this cluster's has the name of one of its own.
    pub(super) fn spares_other_files(&self) -> Result<(), ClusterError> {
        let marks = [(CA_FILE, self.ca()), (ROSTER_FILE, Some(self.roster.id.to_string()))];
        for (path, mark) in
            marks.into_iter().filter_map(|(name, mark)| Some((self.home.join(name), mark?)))
        {
            match fs::read_to_string(&path) {
                Ok(text) if text.contains(&mark) => {}
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                _ => return Err(ClusterError::InTheWay(path)),
            }
        }
        Ok(())
    }

    fn ca(&self) -> Option<String> {
        self.roster.hosts.as_ref().map(|hosts| hosts.authority.certificate.clone())
    }

    pub fn access(&self) -> Access {
        let endpoints = self.roster.servers.iter().map(|seat| seat.endpoint.clone()).collect();
        let ca = self.roster.hosts.as_ref().map(|_| self.home.join(CA_FILE));
        Access { endpoints, token: self.roster.token.clone(), ca }
    }

    /// Some of the members of `host`, which is the one that this process runs on.
    pub(super) fn members(&self, which: &Which, host: Option<&NodeName>) -> Result<Vec<Member>> {
        let seats = match which {
            Which::All | Which::Servers | Which::ServersBut(_) => &self.roster.servers[..],
            Which::Server(seat) => std::slice::from_ref(seat),
            _ => &[],
        };
        let is_wanted = |name: &NodeName| match which {
            Which::All | Which::Agents => host.is_none_or(|host| host == name),
            Which::Named(names) => host.is_none_or(|host| host == name) && names.contains(name),
            _ => false,
        };
        let is_spared = |seat: &Seat| matches!(which, Which::ServersBut(id) if *id == seat.id);
        let servers = seats.iter().filter(|seat| seat.host.as_ref() == host && !is_spared(seat));
        let agents = self.roster.nodes.iter().filter(|node| is_wanted(&node.host.name));
        servers.map(|seat| self.server(seat)).chain(agents.map(|it| Ok(self.agent(it)))).collect()
    }

    fn server(&self, seat: &Seat) -> Result<Member> {
        let Roster { id, token, founders, tuning, hosts, .. } = &self.roster;
        let settings = server::Settings {
            seat: seat.clone(),
            cluster: *id,
            token: token.clone(),
            founders: if founders.contains(seat) { founders.clone() } else { Vec::new() },
            tuning: *tuning,
            tls: hosts.as_ref().map(|hosts| hosts.tls_for(seat)).transpose()?,
        };
        Ok(self.member(seat.name(), Role::Server(settings)))
    }

    fn agent(&self, node: &DeclaredNode) -> Member {
        let (name, Access { endpoints, token, .. }) = (&node.host.name, self.access());
        let (cluster, ca) = (Some(self.roster.id), self.ca());
        let dir = if ca.is_some() { agent::directory_of(name) } else { name.to_string() };
        let (node, output_share) = (node.clone(), self.roster.output_share);
        let settings = agent::Settings { node, cluster, token, endpoints, ca, output_share };
        self.member(dir, Role::Agent(settings))
    }

    fn member(&self, name: String, role: Role) -> Member {
        Member { home: self.home.child(&name), name, role }
    }
}

impl Seat {
    /// The name of its directory.
    pub fn name(&self) -> String {
        format!("server{}", self.id)
    }
}

impl Hosts {
    /// A certificate for a server on this host, under every name that a client might use.
    fn tls_for(&self, seat: &Seat) -> Result<server::Tls, NetworkError> {
        let network = &self.options.network;
        let addresses = network.addresses()?;
        let names = [seat.endpoint.host().to_owned(), forte_launcher::resources::host_name()];
        let names = names.into_iter().chain(seat.host.iter().map(NodeName::to_string));
        let names = names.chain(addresses.iter().map(IpAddr::to_string));
        Ok(server::Tls {
            ca: self.authority.certificate.clone(),
            identity: self.authority.issue(names.filter(|name| name.is_ascii()))?,
            every_interface: network.interface.is_none() && !is_loopback(&seat.endpoint),
        })
    }
}

pub(super) fn is_loopback(endpoint: &Endpoint) -> bool {
    endpoint.host().parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
