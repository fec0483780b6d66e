//! Changes to a running cluster's servers. Any of them can be run again after an interruption.

use std::{fs, path::PathBuf, process::ExitCode, time::Duration};

use forte_api::{Client, ClientError, ServersView};
use forte_registry::{
    net::ServerId,
    raft::{ChangeError, RestoreError},
};
use tokio::time::sleep;

use super::{Cluster, Seat, backup, server_table, up};
use crate::{
    context::Context,
    error::{Error, OWN_FAILURE, Result, USAGE, say},
};

#[derive(clap::Subcommand)]
pub enum AdminCommand {
    /// Start one more server, and give it a vote once it has caught up
    AddServer,
    /// Take a server out of the cluster for good, stop it and delete its data
    RemoveServer {
        /// The server, as `forte cluster status` numbers it
        id: ServerId,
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
        up: up::Up,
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
    #[error("this backup cannot be used: {0}")]
    BadBackup(std::io::Error),
    #[error(transparent)]
    Restore(#[from] RestoreError),
}

impl AdminError {
    /// The code in the JSON error object, and the exit status.
    pub fn class(&self) -> (&'static str, u8) {
        match self {
            Self::Change(_) => ("invalid-change", USAGE),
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
    async fn add_server(&mut self) -> Result<ServersView> {
        let client = self.access().client()?;
        let view = client.servers().await?;
        let is_unfinished = |seat: &&Seat| match view.servers.iter().find(|it| it.id == seat.id) {
            Some(server) => !server.voter,
            None => seat.id >= view.next_id,
        };
        let seat = match self.roster.servers.iter().find(is_unfinished) {
            Some(seat) => seat.clone(),
            None => {
                let seat = Seat { id: view.next_id, endpoint: up::free_endpoints(1)?.remove(0) };
                self.roster.servers.push(seat.clone());
                seat
            }
        };
        self.enlist(&client, seat).await
    }

    async fn remove_server(&mut self, id: ServerId) -> Result<ServersView> {
        let view = self.access().client()?.remove_server(id).await?;
        if let Some(seat) = self.unseat(id).await? {
            self.save()?;
            let home = self.server(&seat).home;
            if home.path().exists() {
                let deleted = fs::remove_dir_all(home.path());
                deleted.map_err(Error::io(format!("delete {}", home.path().display())))?;
            }
        }
        Ok(view)
    }

    /// The new server takes the old one's endpoint, so that clients and agents need no news of it,
    /// but not its id: the old one may have promised what the new one knows nothing of.
    async fn repair(&mut self, id: ServerId) -> Result<ServersView> {
        let unknown = || AdminError::Change(ChangeError::NotAMember(id));
        self.roster.servers.iter().find(|seat| seat.id == id).ok_or_else(unknown)?;
        let client = self.access().client()?;
        let view = client.remove_server(id).await.map_err(|error| match error {
            ClientError::Unavailable(_) => Error::from(AdminError::NothingToRepairFrom(error)),
            error => error.into(),
        })?;
        let old = self.unseat(id).await?.ok_or_else(unknown)?;
        let unused = self.roster.servers.iter().map(|seat| ServerId(seat.id.0 + 1));
        let new = Seat { id: unused.fold(view.next_id, Ord::max), ..old.clone() };
        self.roster.servers.push(new.clone());
        let view = self.enlist(&client, new.clone()).await?;
        let left = self.server(&old).home;
        say(format!(
            "server {} replaces server {id}; {} can be deleted",
            new.id,
            left.path().display()
        ));
        Ok(view)
    }

    /// Stops a server that the cluster has let go, and takes it off the roster.
    async fn unseat(&mut self, id: ServerId) -> Result<Option<Seat>> {
        let seat = self.roster.servers.extract_if(.., |seat| seat.id == id).last();
        if let Some(seat) = &seat {
            self.server(seat).stop().await?;
        }
        Ok(seat)
    }

    /// Starts a new server of the roster and has the cluster add it. The roster is saved first, so
    /// that no process runs that `forte cluster down` would miss.
    async fn enlist(&self, client: &Client, seat: Seat) -> Result<ServersView> {
        self.save()?;
        let server = self.server(&seat);
        let mut started = server.pid().is_none().then(|| server.start()).transpose()?;
        let dying = async {
            loop {
                if let Some(Err(last_words)) = started.as_mut().map(|server| server.check()) {
                    return last_words;
                }
                sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            added = client.add_server(seat.id, seat.endpoint) => Ok(added?),
            last_words = dying => Err(last_words.into()),
        }
    }
}
