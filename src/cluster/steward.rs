//! What is done to a cluster on one host: by this process on loopback, and otherwise by an outpost.

use std::{
    fs,
    io::{ErrorKind, Write},
    path::Path,
};

use bytes::Bytes;
use forte_launcher::preload::Shelf;
use forte_registry::{ServerId, raft};
use forte_statemachine::NodeName;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::{
    AdminError, Cluster, ClusterError, Seat,
    roster::{Member, ROSTER_FILE, Role, Roster},
    start::Started,
};
use crate::{
    access::{ACCESS_FILE, Access, AccessError, CA_FILE},
    error::{Error, Result},
    home::{Home, LOCK_FILE},
    server::DATA_DIR,
};

#[derive(Clone, Serialize, Deserialize)]
pub enum Duty {
    /// Check that nothing is in the way of these new members.
    Survey(Which),
    /// Store the cluster's files, and start those that are down.
    Start(Which),
    /// Fail if one of those has died since.
    Check,
    Stop(Which),
    /// Delete the data of members that have stopped. With all go the cluster's own files.
    Delete(Which),
    /// Keep the next piece of a backup.
    Receive(Bytes),
    /// Give the servers the state in that backup.
    Restore,
}

/// Some of a host's members.
#[derive(Clone, Serialize, Deserialize)]
pub enum Which {
    All,
    Servers,
    /// The servers other than this one.
    ServersBut(ServerId),
    Agents,
    /// It may already be off the roster.
    Server(Seat),
    /// The agents of these nodes.
    Named(Vec<NodeName>),
}

/// A duty, as it is sent to an outpost.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub(super) roster: Roster,
    pub(super) host: NodeName,
    pub(super) duty: Duty,
}

/// The process of each agent that a duty started or found running.
pub type Agents = Vec<(NodeName, u32)>;

#[derive(Default)]
pub struct Steward {
    started: Vec<Started>,
    backup: Option<NamedTempFile>,
}

impl Steward {
    pub async fn obey(&mut self, Order { roster, host, duty }: Order) -> Result<Agents> {
        let dir = roster.hosts.as_ref().map_or(Path::new(""), |hosts| &hosts.dir);
        let home = Home::at(std::env::home_dir().unwrap_or_default().join(dir))?;
        let cluster = Cluster { home, roster, turn: None };
        match Access::read(cluster.home.path()) {
            Ok(found) if found.token == cluster.roster.token => {}
            Err(AccessError::Missing(_)) => {}
            _ => return Err(ClusterError::AnotherCluster(cluster.home.path().into()).into()),
        }
        cluster.spares_other_files()?;
        if let Duty::Start(_) | Duty::Receive(_) = duty {
            cluster.home.create_unless_used()?;
        }
        if let Duty::Start(_) = duty {
            cluster.save_access()?;
            if cluster.roster.has_server_on(&host) {
                cluster.home.save(ROSTER_FILE, &cluster.roster)?;
            }
        }
        self.perform(&cluster, Some(&host), &duty).await
    }

    pub(super) async fn perform(
        &mut self,
        cluster: &Cluster,
        host: Option<&NodeName>,
        duty: &Duty,
    ) -> Result<Agents> {
        let members = |which| cluster.members(which, host);
        match duty {
            Duty::Survey(which) => {
                if let Some(member) = members(which)?.iter().find(|it| it.home.path().exists()) {
                    return Err(ClusterError::InTheWay(member.home.path().into()).into());
                }
            }
            Duty::Start(which) => return self.start(members(which)?, cluster.roster.for_one_job),
            Duty::Check => self.started.iter_mut().try_for_each(Started::check)?,
            Duty::Stop(which) => {
                let stopping = members(which)?;
                join_all(stopping.iter().map(Member::stop))
                    .await
                    .into_iter()
                    .collect::<Result<()>>()?;
                if let Which::Agents = which {
                    Shelf::of(&cluster.roster.token).clear();
                }
            }
            Duty::Delete(which) => {
                members(which)?.iter().try_for_each(|member| delete(member.home.path()))?;
                if let Which::All = which {
                    delete_own_files(&cluster.home);
                }
            }
            Duty::Receive(piece) => {
                let backup = self
                    .backup
                    .take()
                    .map_or_else(|| NamedTempFile::new_in(cluster.home.path()), Ok);
                let stored = backup.and_then(|file| self.backup.insert(file).write_all(piece));
                stored.map_err(Error::io("store the backup"))?;
            }
            Duty::Restore => {
                let founders = cluster.roster.founders.iter();
                let founders = founders.map(|seat| (seat.id, seat.endpoint.clone())).collect();
                let backup = self.backup.take();
                for Member { home, role, .. } in members(&Which::Servers)? {
                    if let (Role::Server(settings), Some(backup)) = (role, &backup) {
                        raft::restore(
                            backup.path(),
                            &home.join(DATA_DIR),
                            settings.seat.id,
                            &founders,
                        )
                        .map_err(AdminError::from)?;
                    }
                }
            }
        }
        Ok(Agents::new())
    }

    fn start(&mut self, members: Vec<Member>, for_one_job: bool) -> Result<Agents> {
        let mut agents = Agents::new();
        for member in members {
            let node = match &member.role {
                Role::Agent(settings) => Some(settings.node.host.name.clone()),
                Role::Server(_) => None,
            };
            // One that was started a moment ago may not have claimed its directory yet.
            let own = self.started.iter().find(|started| started.is(&member));
            let pid = match own.map_or_else(|| member.pid(), |own| Ok(Some(own.pid())))? {
                Some(pid) => pid,
                None => self.started.push_mut(member.start(for_one_job)?).pid(),
            };
            agents.extend(node.map(|node| (node, pid)));
        }
        Ok(agents)
    }

    /// Blocks until all that it started has exited.
    pub fn outlive(self) {
        self.started.into_iter().for_each(Started::wait);
    }
}

fn delete(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        deleted => deleted.map_err(Error::io(format!("delete {}", dir.display()))),
    }
}

/// Leaves the directory if it holds anything else.
pub(super) fn delete_own_files(home: &Home) {
    for name in [ROSTER_FILE, ACCESS_FILE, CA_FILE, LOCK_FILE] {
        let _ = fs::remove_file(home.join(name));
    }
    let _ = fs::remove_dir(home.path());
}
