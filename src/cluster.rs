//! `forte cluster`: a cluster kept in one directory.
//!
//! ```text
//! DIR/cluster.json   endpoints and token, for clients
//! DIR/ca.pem         the certificate that they trust, on real hosts
//! DIR/roster.json    who belongs to it
//! DIR/server1/       a server's settings, log and data
//! DIR/node1/         an agent's settings, log and spooled output
//! ```
//!
//! On real hosts, each has such a directory with its own members in it. A command gathers a
//! [`Crew`] of outposts, and each one's [`Steward`] does there what this process does on loopback.

mod admin;
mod backup;
mod crew;
mod down;
mod ready;
mod roster;
mod start;
mod steward;
mod up;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use forte_api::{Client, ClientError, ClusterView, ServerView};
use forte_launcher::starters::Failure;
use forte_registry::ServerId;
use forte_statemachine::{NodeName, placement::hostlist};
use futures_util::future::join_all;
use tokio::time::timeout;

pub use self::{
    admin::AdminError,
    crew::Crew,
    down::{DOWN_MARK, collected},
    roster::{Cluster, Seat},
    steward::{Order, Steward},
    up::Up,
};
use crate::{
    access::{Access, SLOW_ANSWER},
    context::Context,
    error::{Error, OWN_FAILURE, Result, USAGE, say},
    hosts::StartOptions,
    nodes::node_table,
    table::{Table, or_dash},
};

#[derive(clap::Subcommand)]
pub enum ClusterCommand {
    /// Start servers and agents in the background, or restart whichever are down
    Up(Box<Up>),
    /// Show the servers, the leader and the nodes
    Status { dir: Option<PathBuf> },
    /// End every job, and stop every server and agent; the history stays in the directory
    Down {
        dir: Option<PathBuf>,
        #[command(flatten)]
        start: Box<StartOptions>,
    },
    #[command(flatten)]
    Admin(admin::AdminCommand),
}

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("{0} is in the way of a new cluster; choose another directory")]
    InTheWay(PathBuf),
    #[error("this cluster has {0} server(s); leave out --servers, or start another cluster")]
    ServerCount(usize),
    #[error("{0} was not made by `forte cluster up`, so its processes cannot be managed from here")]
    NoRoster(PathBuf),
    #[error("{0} holds another cluster; take that down and delete it, or choose another directory")]
    AnotherCluster(PathBuf),
    #[error("no hosts are named; give --hostfile, --host, or --allocation inside a batch job")]
    NoHosts,
    #[error("this cluster is on loopback, so other hosts cannot join it; start another cluster")]
    OnLoopback,
    #[error("this cluster is on real hosts; add more with --hostfile or --host, not --nodes")]
    OnHosts,
    #[error("{first}{}", also(others))]
    Absent { first: Failure, others: Vec<NodeName> },
    #[error("host {host} has no address that every host can reach{reasons}")]
    NoCommonAddress { host: NodeName, reasons: String },
    #[error("{member} stopped while starting: {said}")]
    Stopped { member: String, said: String },
    #[error("the cluster is still not ready, for want of {missing}; see the logs in {dir}")]
    NotReady { missing: String, dir: PathBuf },
}

fn also(hosts: &[NodeName]) -> String {
    if hosts.is_empty() {
        String::new()
    } else {
        format!("\nalso failed: {}", hostlist::compress(hosts))
    }
}

impl ClusterError {
    /// The code in the JSON error object, and the exit status.
    pub fn class(&self) -> (&'static str, u8) {
        match self {
            Self::AnotherCluster(_)
            | Self::NoHosts
            | Self::OnLoopback
            | Self::OnHosts
            | Self::InTheWay(_)
            | Self::ServerCount(_)
            | Self::NoRoster(_) => ("invalid-cluster", USAGE),
            Self::Absent { .. }
            | Self::NoCommonAddress { .. }
            | Self::Stopped { .. }
            | Self::NotReady { .. } => ("not-started", OWN_FAILURE),
        }
    }
}

impl ClusterCommand {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Up(up) => up.execute(context).await,
            Self::Admin(command) => command.execute(context).await,
            Self::Status { dir } => {
                status(&Context { cluster: dir.or(context.cluster.clone()), ..context.clone() })
                    .await
            }
            Self::Down { dir, start } => {
                let dir = dir.or(context.cluster_dir()).ok_or(Error::NoCluster)?;
                let mut cluster = Cluster::open(&dir)?;
                if let Some(hosts) = &mut cluster.roster.hosts {
                    hosts.options = start.or(hosts.options.clone());
                }
                cluster.down(&start, false).await.map(|()| ExitCode::SUCCESS)
            }
        }
    }
}

async fn status(context: &Context) -> Result<ExitCode> {
    let access = context.access()?;
    let (view, status) = match access.impatient_client()?.cluster().await {
        Ok(view) if view.leader.is_none() => {
            (second_opinion(access).await?.unwrap_or(view), ExitCode::SUCCESS)
        }
        Ok(view) => (view, ExitCode::SUCCESS),
        Err(error @ ClientError::Unavailable(_)) => {
            let Some(Ok(cluster)) = context.cluster_dir().as_deref().map(Cluster::read) else {
                return Err(error.into());
            };
            say(format!(
                "no server answers; try `forte cluster up {}`",
                cluster.home.path().display()
            ));
            (all_down(&cluster), OWN_FAILURE.into())
        }
        Err(error) => return Err(error.into()),
    };
    context.report(&view, describe)?;
    Ok(status)
}

/// A server that is cut off knows of no leader, though the others may have one.
async fn second_opinion(access: Access) -> Result<Option<ClusterView>> {
    let dialer = access.dialer()?;
    let views = access.endpoints.into_iter().map(async |endpoint| {
        let client = Client::new([endpoint], dialer.clone()).with_patience(Duration::ZERO);
        timeout(SLOW_ANSWER, client.cluster()).await.ok()?.ok()
    });
    Ok(join_all(views).await.into_iter().flatten().find(|view| view.leader.is_some()))
}

fn all_down(cluster: &Cluster) -> ClusterView {
    let servers = cluster.roster.servers.iter().map(|server| ServerView {
        id: server.id,
        endpoint: server.endpoint.clone(),
        pid: None,
        up: false,
        voter: true,
        lag: None,
        disk_full: false,
        newest_version: None,
    });
    let (nodes, jobs) = Default::default();
    ClusterView { leader: None, term: 0, version: None, servers: servers.collect(), nodes, jobs }
}

fn server_table(all: &[ServerView], leader: Option<ServerId>) -> Table<5> {
    let mut servers = Table::new(["SERVER", "STATE", "ENDPOINT", "LAG", "PID"]);
    for server in all {
        let state = match server {
            ServerView { up: false, .. } => "down",
            ServerView { disk_full: true, .. } => "disk-full",
            ServerView { voter: false, .. } => "learner",
            _ if leader == Some(server.id) => "leader",
            _ => "follower",
        };
        let (lag, pid) = (or_dash(server.lag), or_dash(server.pid));
        servers.row([&server.id, &state, &server.endpoint, &lag, &pid]);
    }
    servers
}

fn describe(view: &ClusterView) -> String {
    let servers = server_table(&view.servers, view.leader);
    let caveat = view.leader.map_or("No leader: most of the servers must be up.\n", |_| "");
    format!("{servers}{caveat}\n{}", node_table(&view.nodes))
}
