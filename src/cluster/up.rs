//! `forte cluster up`: from its options to a roster. [`Cluster::up`] makes what runs agree with it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use clap::value_parser;
use forte_launcher::{
    node::OutputShare,
    resources::{Allocation, read_hostfile},
    starters::{NetworkError, Options},
    system::Role,
};
use forte_registry::net::{Authority, ClusterId, ServerId, Token};
use forte_statemachine::placement::{DeclaredNode, Host, InputError, hostfile, hostlist};

use super::{
    Cluster, ClusterError, Crew, Seat,
    roster::{Hosts, ROSTER_FILE, Roster, is_loopback},
    steward::{Duty, Which},
};
use crate::{
    access::ACCESS_FILE,
    context::Context,
    error::{Result, say},
    home::Home,
    hosts::StartOptions,
    machine,
    mpirun::{UsageError, resource_count},
    server::Tuning,
};

const EXAMPLES: &str = "\
Examples:
  forte cluster up ~/demo --nodes 3 --slots 4    on this machine
  forte cluster up ~/lab --hostfile hosts        over ssh, with TLS
  forte cluster up ~/lab                         restarts whatever is down";

#[derive(Default, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Up {
    /// Where the cluster keeps its settings, logs and history, on each of its hosts
    pub(super) dir: PathBuf,
    /// Servers; 3 outlast the loss of one, and 5 of two [default: 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=9))]
    servers: Option<u16>,
    /// Nodes on this machine, named node1, node2 and so on; a cluster can gain some [default: 1]
    #[arg(long, value_name = "N", group = "where", value_parser = value_parser!(u16).range(0..=1024))]
    nodes: Option<u16>,
    /// The hosts to run on, the first with the servers; a cluster can gain some
    #[arg(long, value_name = "FILE", group = "where")]
    hostfile: Option<PathBuf>,
    /// The same, as a list such as a,b:4,node[01-16]
    #[arg(long, value_name = "HOSTS", group = "where", value_parser = parse_hosts)]
    host: Option<std::vec::Vec<DeclaredNode>>,
    /// The same, from the batch job that this runs in
    #[arg(long, group = "where")]
    allocation: bool,
    /// Slots of each new node [default: one for each core]
    #[arg(long, value_name = "S", value_parser = value_parser!(u32).range(1..))]
    slots: Option<u32>,
    /// A countable resource of each new node, such as gpu=4
    #[arg(long = "resource", value_name = "NAME=COUNT", value_parser = resource_count)]
    resources: Vec<(String, u32)>,
    /// The share of each node's free disk space that jobs' output may take [default: 50%]
    #[arg(long, value_name = "PERCENT")]
    output_share: Option<OutputShare>,
    #[command(flatten)]
    tuning: Tuning,
    #[arg(skip)]
    for_one_job: bool,
    #[command(flatten)]
    start: StartOptions,
}

fn parse_hosts(text: &str) -> Result<Vec<DeclaredNode>, InputError> {
    hostlist::entries(text, None)
}

impl Up {
    /// The cluster of `forte run --replicated`.
    pub fn for_one_job(dir: &Path, hosts: &[DeclaredNode], start: &StartOptions) -> Self {
        let (dir, host, start) = (dir.to_owned(), Some(hosts.to_vec()), start.clone());
        Self { dir, host, start, for_one_job: true, ..Self::default() }
    }

    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let (cluster, crew) = self.enrol().await?;
        Self::start(&cluster, crew, context).await
    }

    /// Brings up all that the roster lists, and says so.
    pub(super) async fn start(
        cluster: &Cluster,
        mut crew: Crew,
        context: &Context,
    ) -> Result<ExitCode> {
        let view = cluster.up(&mut crew).await?;
        if !context.json {
            let dir = cluster.home.path().to_string_lossy();
            let dir = shlex::try_quote(&dir).unwrap_or_default();
            say(format!("the cluster is up; to use it, export FORTE_CLUSTER={dir}"));
        }
        context.acknowledge(&view)?;
        Ok(ExitCode::SUCCESS)
    }

    /// Founds the cluster or opens it, adds the nodes that it lacks, and reaches its hosts.
    /// Nothing is saved yet, so a failure changes nothing.
    pub async fn enrol(&self) -> Result<(Cluster, Crew)> {
        let (listed, home) = (self.listed()?, Home::at(&self.dir)?);
        machine::require(Role::Cluster)?;
        home.create_unless_used()?;
        home.check_locks()?;
        let turn = Some(home.claim_in_turn()?);
        let is_new = !home.join(ROSTER_FILE).exists();
        if is_new && home.join(ACCESS_FILE).exists() {
            return Err(ClusterError::InTheWay(home.join(ACCESS_FILE)).into());
        }
        let roster =
            if is_new { self.found(&home, listed.is_some())? } else { home.load(ROSTER_FILE)? };
        let mut cluster = Cluster { home, roster, turn };
        cluster.spares_other_files()?;
        let known = cluster.roster.nodes.len();
        self.amend(&mut cluster, listed, is_new)?;
        let added =
            Vec::from_iter(cluster.roster.nodes[known..].iter().map(|it| it.host.name.clone()));

        // A known host may be down, but a new one that cannot be reached is likely a mistake.
        let mut crew = Crew::gather(&cluster, &self.start, Duration::MAX, |_| true).await?;
        crew.require(|host| added.contains(host))?;
        if is_new {
            self.seat_founders(&mut cluster, &mut crew).await?;
            crew.ask(&cluster, Duty::Survey(Which::Servers)).await?;
        } else if cluster.roster.servers.iter().any(|seat| is_loopback(&seat.endpoint))
            && !crew.is_on_one_machine()
        {
            return Err(ClusterError::OnLoopback.into());
        }
        crew.ask(&cluster, Duty::Survey(Which::Named(added))).await?;
        Ok((cluster, crew))
    }

    /// The real hosts that the options name, if they name any.
    fn listed(&self) -> Result<Option<Vec<DeclaredNode>>> {
        let entries = match (&self.hostfile, &self.host) {
            (Some(file), _) => read_hostfile(file).map_err(UsageError::from)?,
            (_, Some(hosts)) => hosts.clone(),
            _ if self.allocation => Allocation::current()
                .map_err(UsageError::from)?
                .map(|it| it.nodes)
                .unwrap_or_default(),
            _ => return Ok(None),
        };
        if entries.is_empty() {
            return Err(ClusterError::NoHosts.into());
        }
        Ok(Some(hostfile::merge(entries)))
    }

    fn found(&self, home: &Home, on_hosts: bool) -> Result<Roster> {
        let within_home = std::env::home_dir().and_then(|own| home.path().strip_prefix(own).ok());
        let dir = within_home.unwrap_or(home.path()).to_owned();
        let authority =
            on_hosts.then(Authority::generate).transpose().map_err(NetworkError::from)?;
        Ok(Roster {
            id: ClusterId::generate(),
            token: Token::generate(),
            founders: Vec::new(),
            servers: Vec::new(),
            nodes: Vec::new(),
            tuning: Tuning::default(),
            output_share: OutputShare::default(),
            hosts: authority.map(|authority| Hosts { dir, authority, options: Options::default() }),
            for_one_job: self.for_one_job,
        })
    }

    fn amend(
        &self,
        cluster: &mut Cluster,
        listed: Option<Vec<DeclaredNode>>,
        is_new: bool,
    ) -> Result<(), ClusterError> {
        let roster = &mut cluster.roster;
        if self.for_one_job && !roster.for_one_job {
            return Err(ClusterError::AnotherCluster(cluster.home.path().into()));
        }
        if !is_new && self.servers.is_some_and(|count| usize::from(count) != roster.servers.len()) {
            return Err(ClusterError::ServerCount(roster.servers.len()));
        }
        roster.tuning = self.tuning.or(roster.tuning);
        if let Some(share) = self.output_share.filter(|share| *share != roster.output_share) {
            roster.output_share = share;
            if !is_new {
                say("agents that are running keep their --output-share until they next start");
            }
        }
        // The founders' ports can be chosen on loopback too, and the same line must work again.
        let for_hosts = StartOptions { ports: None, ..self.start.clone() };
        let listed = match (&mut roster.hosts, listed) {
            (Some(_), _) if self.nodes.is_some() => return Err(ClusterError::OnHosts),
            (Some(hosts), listed) => {
                hosts.options = self.start.or(hosts.options.clone());
                listed.unwrap_or_default()
            }
            (None, Some(_)) => return Err(ClusterError::OnLoopback),
            (None, None) if for_hosts.or(Options::default()) != Options::default() => {
                return Err(ClusterError::NoHosts);
            }
            (None, None) => (1..=self.nodes.unwrap_or(is_new.into()))
                .map(|number| Host::new(format!("node{number}"), None).into())
                .collect(),
        };
        let known: BTreeMap<_, _> =
            roster.nodes.iter().map(|it| it.host.name.clone()).zip(0..).collect();
        for mut node in listed {
            node.host.slots = node.host.slots.or(self.slots);
            node.resources = self.resources.iter().cloned().chain(node.resources).collect();
            match known.get(&node.host.name) {
                None => roster.nodes.push(node),
                Some(&at) if roster.hosts.is_some() => roster.nodes[at] = node,
                Some(_) => {}
            }
        }
        Ok(())
    }

    async fn seat_founders(&self, cluster: &mut Cluster, crew: &mut Crew) -> Result<()> {
        let hosts = cluster.roster.hosts_for_servers(self.servers.unwrap_or(3).into());
        if cluster.roster.hosts.is_some() && cluster.roster.nodes.len() < 3 {
            say("with fewer than three hosts, the cluster outlasts a server but not every host");
        }
        let endpoints = crew.endpoints(cluster, &hosts, self.start.ports.clone()).await?;
        let seat = |(id, (endpoint, host))| Seat { id: ServerId(id), endpoint, host };
        cluster.roster.founders = (1..).zip(endpoints.into_iter().zip(hosts)).map(seat).collect();
        cluster.roster.servers = cluster.roster.founders.clone();
        Ok(())
    }
}
