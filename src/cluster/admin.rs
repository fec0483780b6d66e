//! Changes to a running cluster's servers. Any of them can be run again after an interruption.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use forte_api::{Client, ClientError, ServersView};
use forte_registry::{
    net::ServerId,
    raft::{ChangeError, RestoreError},
};
use forte_statemachine::{NodeName, NodeState};
use tokio::time::{Instant, sleep};

use super::{
    Cluster, Crew, Seat, Up, backup,
    crew::BRIEFLY,
    server_table,
    steward::{Duty, Which},
};
use crate::{
    context::Context,
    error::{Error, OWN_FAILURE, Result, USAGE, say},
    hosts::StartOptions,
};

const POLL: Duration = Duration::from_millis(50);

#[derive(clap::Subcommand)]
pub enum AdminCommand {
    /// Start one more server, and give it a vote once it has caught up
    AddServer,
    /// Take a server out of the cluster for good, stop it and delete its data
    RemoveServer {
        /// The server, as `forte cluster status` numbers it
        id: ServerId,
    },
    /// Take an idle node out of the cluster for good, stop its agent and delete its jobs' output
    RemoveNode {
        /// The node, as `forte nodes` names it
        name: NodeName,
    },
    /// Replace a server whose data is damaged or lost with one rebuilt from the others
    Repair {
        /// The server, as `forte cluster status` numbers it
        id: ServerId,
    },
    /// Move leadership to another server
    Transfer {
        /// The new leader [default: the follower that lags least]
        id: Option<ServerId>,
    },
    /// Save the cluster's state and history, while it runs, to a file that only you can read
    Backup {
        /// A file that does not exist yet
        file: PathBuf,
    },
    /// Start a new cluster from a backup
    #[command(after_help = "Example:\n  forte cluster restore monday.backup ~/demo2 --nodes 3")]
    Restore {
        /// What `forte cluster backup` wrote
        file: PathBuf,
        #[command(flatten)]
        up: Box<Up>,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error(transparent)]
    Change(#[from] ChangeError),
    #[error(
        "{0}. A server is rebuilt from a majority of the others: start them, or else use \
         `forte cluster restore`"
    )]
    NothingToRepairFrom(ClientError),
    #[error("{0} exists; choose another name for the backup")]
    Exists(PathBuf),
    #[error("{0} already holds a cluster; restore into a new directory")]
    Occupied(PathBuf),
    #[error("{0} runs a server; first use `forte cluster add-server` and `remove-server`")]
    HasServer(NodeName),
    #[error("{0} is drained now, but still has jobs; try again once they have ended")]
    HasJobs(NodeName),
    #[error("this backup cannot be used: {0}")]
    BadBackup(std::io::Error),
    #[error(transparent)]
    Restore(#[from] RestoreError),
}

impl AdminError {
    /// The code in the JSON error object, and the exit status.
    pub fn class(&self) -> (&'static str, u8) {
        match self {
            Self::Change(_) | Self::HasServer(_) | Self::HasJobs(_) => ("invalid-change", USAGE),
            Self::Exists(_) | Self::Occupied(_) => ("exists", USAGE),
            Self::BadBackup(_) => ("invalid-backup", USAGE),
            Self::NothingToRepairFrom(_) => ("unavailable", OWN_FAILURE),
            Self::Restore(_) => ("io", OWN_FAILURE),
        }
    }
}

impl AdminCommand {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let open = || Cluster::open(&context.cluster_dir().ok_or(Error::NoCluster)?);
        let view = match self {
            Self::AddServer => open()?.add_server().await?,
            Self::RemoveServer { id } => open()?.remove_server(id).await?,
            Self::RemoveNode { name } => {
                open()?.remove_node(&name).await?;
                return Ok(ExitCode::SUCCESS);
            }
            Self::Repair { id } => open()?.repair(id).await?,
            Self::Transfer { id } => transfer(&context.client()?, id).await?,
            Self::Backup { file } => return backup::save(context, &file).await,
            Self::Restore { file, up } => return backup::restore(context, &file, &up).await,
        };
        context.report(&view, |view| server_table(&view.servers, view.leader))?;
        Ok(ExitCode::SUCCESS)
    }
}

async fn transfer(client: &Client, id: Option<ServerId>) -> Result<ServersView> {
    let id = match id {
        Some(id) => id,
        None => {
            let ServersView { servers, leader, .. } = client.servers().await?;
            let fit =
                servers.iter().filter(|server| server.up && server.voter && !server.disk_full);
            let best =
                fit.filter(|server| Some(server.id) != leader).min_by_key(|server| server.lag);
            best.ok_or(AdminError::Change(ChangeError::NoSuccessor))?.id
        }
    };
    Ok(client.transfer_leadership(id).await?)
}

impl Cluster {
    /// The servers' hosts, which keep copies of the roster, and one more.
    async fn crew_with(&self, host: Option<&NodeName>) -> Result<Crew> {
        let wanted = |name: &NodeName| Some(name) == host || self.roster.has_server_on(name);
        Crew::gather(self, &StartOptions::default(), BRIEFLY, wanted).await
    }

    async fn add_server(&mut self) -> Result<ServersView> {
        let client = self.access().client()?;
        let view = client.servers().await?;
        let is_unfinished = |seat: &&Seat| match view.servers.iter().find(|it| it.id == seat.id) {
            Some(server) => !server.voter,
            None => seat.id >= view.next_id,
        };
        let unfinished = self.roster.servers.iter().find(is_unfinished).cloned();
        let host = match &unfinished {
            Some(seat) => seat.host.clone(),
            None => self.roster.hosts_for_servers(1).pop().flatten(),
        };
        let mut crew = self.crew_with(host.as_ref()).await?;
        crew.require(|name| Some(name) == host.as_ref())?;
        let seat = match unfinished {
            Some(seat) => seat,
            None => {
                let endpoint =
                    crew.endpoints(self, std::slice::from_ref(&host), None).await?.remove(0);
                self.roster.servers.push_mut(Seat { id: view.next_id, endpoint, host }).clone()
            }
        };
        self.enlist(&client, &mut crew, seat).await
    }

    async fn remove_server(&mut self, id: ServerId) -> Result<ServersView> {
        let view = self.access().client()?.remove_server(id).await?;
        let mut crew = self.crew_with(None).await?;
        if let Some(seat) = self.unseat(&mut crew, id).await? {
            self.publish(&mut crew).await?;
            crew.ask(self, Duty::Delete(Which::Server(seat))).await?;
        }
        Ok(view)
    }

    /// The new server takes the old one's endpoint, so that clients and agents need no news of it,
    /// but not its id: the old one may have promised what the new one knows nothing of.
    async fn repair(&mut self, id: ServerId) -> Result<ServersView> {
        let unknown = || AdminError::Change(ChangeError::NotAMember(id));
        let seat = self.roster.servers.iter().find(|seat| seat.id == id).ok_or_else(unknown)?;
        let mut crew = self.crew_with(None).await?;
        crew.require(|name| Some(name) == seat.host.as_ref())?;
        let client = self.access().client()?;
        let view = client.remove_server(id).await.map_err(|error| match error {
            ClientError::Unavailable(_) => Error::from(AdminError::NothingToRepairFrom(error)),
            error => error.into(),
        })?;
        let old = self.unseat(&mut crew, id).await?.ok_or_else(unknown)?;
        let unused = self.roster.servers.iter().map(|seat| ServerId(seat.id.0 + 1));
        let new = Seat { id: unused.fold(view.next_id, Ord::max), ..old.clone() };
        self.roster.servers.push(new.clone());
        let view = self.enlist(&client, &mut crew, new.clone()).await?;
        let left = self.home.join(&old.name());
        say(format!("server {} replaces server {id}; {} can be deleted", new.id, left.display()));
        Ok(view)
    }

    /// Stops a server that the cluster has let go, and takes it off the roster.
    async fn unseat(&mut self, crew: &mut Crew, id: ServerId) -> Result<Option<Seat>> {
        let seat = self.roster.servers.extract_if(.., |seat| seat.id == id).last();
        if let Some(seat) = &seat {
            crew.ask(self, Duty::Stop(Which::Server(seat.clone()))).await?;
        }
        Ok(seat)
    }

    /// Starts a new server of the roster and has the cluster add it. The roster is saved first, so
    /// that no process runs that `forte cluster down` would miss.
    async fn enlist(&self, client: &Client, crew: &mut Crew, seat: Seat) -> Result<ServersView> {
        self.save()?;
        crew.ask(self, Duty::Start(Which::Server(seat.clone()))).await?;
        let dying = async {
            loop {
                sleep(POLL).await;
                crew.ask(self, Duty::Check).await?;
            }
        };
        tokio::select! {
            added = client.add_server(seat.id, seat.endpoint) => Ok(added?),
            last_words = dying => last_words,
        }
    }

    /// Saves the roster, here and on the hosts of `crew`.
    async fn publish(&self, crew: &mut Crew) -> Result<()> {
        self.save()?;
        crew.ask(self, Duty::Start(Which::Named(Vec::new()))).await.map(drop)
    }

    /// The node's host may be gone for good.
    async fn remove_node(&mut self, name: &NodeName) -> Result<()> {
        if self.roster.has_server_on(name) {
            return Err(AdminError::HasServer(name.clone()).into());
        }
        let client = self.access().client()?;
        if !client.drain_node(name.as_str()).await?.jobs.is_empty() {
            return Err(AdminError::HasJobs(name.clone()).into());
        }
        let (mut crew, only) =
            (self.crew_with(Some(name)).await?, Which::Named(vec![name.clone()]));
        crew.ask(self, Duty::Stop(only.clone())).await?;
        // The servers forget only a node that they have given up on.
        let deadline = Instant::now() + self.roster.tuning.node_timeout() * 2;
        while client.node(name.as_str()).await?.state != NodeState::Lost
            && Instant::now() < deadline
        {
            sleep(POLL).await;
        }
        client.remove_node(name.as_str()).await?;
        crew.ask(self, Duty::Delete(only)).await?;
        self.roster.nodes.retain(|node| node.host.name != *name);
        self.publish(&mut crew).await
    }
}
