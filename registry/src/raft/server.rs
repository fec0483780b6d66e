//! The running member that every task of a replica shares, and its answers to other servers.

use std::{
    io::{self, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use openraft::{ReadPolicy, async_runtime::WatchReceiver, errors::Fatal};
use tokio::{
    sync::{Notify, watch},
    task::spawn_blocking,
};

use super::{
    Error, Health, Leadership, Member,
    log::Space,
    machine::Applier,
    metrics::Metrics,
    peer::{
        CallError, Peers,
        message::{Errand, Request, Response},
    },
    snapshot::{self, Body},
    types::{Commands, Raft, Snapshot, StoredMembership, Types, Vote},
};
use crate::{
    net::{Channel, ChannelError, ServerId},
    segment::disk::Staged,
};

/// The pause before asking the same leader again.
const RETRY: Duration = Duration::from_millis(20);

pub struct Server {
    pub id: ServerId,
    pub raft: Raft,
    pub applier: Applier,
    pub peers: Arc<Peers>,
    pub metrics: Metrics,
    pub patience: Duration,
    pub space: watch::Receiver<Space>,
    pub leadership: watch::Sender<Leadership>,
    pub members: watch::Sender<Vec<Member>>,
    /// Notified when a connection from the leader closes.
    pub leader_hung_up: Notify,
    /// Held by the leader through a change of members.
    pub changing: tokio::sync::Mutex<()>,
}

/// Why a peer's connection was dropped.
#[derive(Debug, thiserror::Error)]
enum ServeError {
    #[error(transparent)]
    Channel(#[from] ChannelError),
    #[error("cannot take the leader's snapshot: {0}")]
    Archive(#[from] io::Error),
    #[error(transparent)]
    Stopped(#[from] Fatal<Types>),
    #[error(transparent)]
    Raft(#[from] openraft::errors::RaftError<Types>),
}

impl Server {
    /// The newest membership in the log.
    pub fn membership(&self) -> Arc<StoredMembership> {
        self.raft.server_metrics().borrow_watched().membership_config.clone()
    }

    pub fn publish_members(&self) {
        let membership = self.membership();
        let members = membership.nodes().map(|(&id, endpoint)| Member {
            id,
            endpoint: endpoint.clone(),
            voter: membership.voter_ids().any(|voter| voter == id),
        });
        let now: Vec<_> = members.collect();
        self.members.send_if_modified(|before| std::mem::replace(before, now) != *before);
    }

    pub fn is_disk_full(&self) -> bool {
        *self.space.borrow() != Space::Free
    }

    pub fn health(&self) -> Health {
        let applied = self.applier.applied_index();
        Health {
            pid: std::process::id(),
            applied,
            disk_full: self.is_disk_full(),
            checksum: self.applier.checksum_at(applied),
            newest_version: self.applier.newest_version(),
        }
    }

    /// Puts `errand` to the leader, which may be this server, until `settle` accepts a response.
    /// It follows leadership as it moves, and has no deadline.
    pub async fn ask_leader<T>(
        &self,
        errand: &Errand,
        settle: impl Fn(Response) -> Option<T>,
    ) -> T {
        let mut leadership = self.leadership.subscribe();
        loop {
            let leader = leadership.borrow_and_update().leader;
            let asking = async {
                if let Some(leader) = leader
                    && let Some(outcome) = self.ask(leader, errand).await.and_then(&settle)
                {
                    return Some(outcome);
                }
                tokio::time::sleep(RETRY).await;
                None
            };
            let outcome = tokio::select! {
                biased;
                outcome = asking => outcome,
                _ = leadership.changed() => None,
            };
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    async fn ask(&self, leader: ServerId, errand: &Errand) -> Option<Response> {
        if leader == self.id {
            return Some(self.run_errand(errand).await);
        }
        let membership = self.membership();
        let request = Request::ForLeader(errand.clone());
        self.peers.call(leader, membership.get_node(&leader)?, &request).await.ok()
    }

    /// Answers a peer until either end closes.
    pub async fn serve(&self, mut channel: Channel) {
        let from = match self.peers.welcome(&mut channel).await {
            Ok(from) => from,
            Err(error @ CallError::Wiped(_)) => return tracing::warn!(%error, "refused a server"),
            Err(error) => return tracing::debug!(%error, "refused a server"),
        };
        match self.answer_all(from, &mut channel).await {
            Err(error @ ServeError::Archive(_)) => tracing::warn!(%error),
            Err(error) => tracing::debug!(%error, %from, "lost a server's connection"),
            Ok(()) => {}
        }
        if self.leadership.borrow().leader == Some(from) {
            self.leader_hung_up.notify_one();
        }
    }

    async fn answer_all(&self, from: ServerId, channel: &mut Channel) -> Result<(), ServeError> {
        let mut archive = None;
        while let Some(request) = channel.recv().await? {
            let response = tokio::select! {
                biased;
                response = self.answer(from, request, &mut archive) => response?,
                // A caller that gives up says so by closing.
                _ = channel.recv::<()>() => break,
            };
            channel.send(&response).await?;
        }
        Ok(())
    }

    async fn answer(
        &self,
        from: ServerId,
        request: Request,
        archive: &mut Option<Staged>,
    ) -> Result<Response, ServeError> {
        let Self { raft, .. } = self;
        Ok(match request {
            Request::Append { request, in_touch } => {
                if in_touch {
                    self.peers.touch(Instant::now());
                }
                let verdict = raft.append_entries(request).await?.into();
                Response::Appended { verdict, disk_full: self.is_disk_full() }
            }
            Request::Vote(request) => Response::Voted(raft.vote(request).await?),
            Request::PreVote(request) => Response::Voted(raft.pre_vote(request).await?),
            Request::TransferLeader(request) => {
                Response::Transferred(raft.handle_transfer_leader(request).await?)
            }
            Request::ArchivePiece(piece) => {
                *archive = Some(self.extend_archive(archive.take(), piece).await?);
                Response::PieceStored
            }
            Request::InstallArchive(vote) => Box::pin(self.install(archive.take(), vote)).await?,
            Request::Ping if self.is_former_member(from) => Response::Removed,
            Request::Ping => Response::Pong(self.health()),
            Request::ForLeader(errand) => {
                self.peers.note_errand(from);
                self.run_errand(&errand).await
            }
        })
    }

    async fn run_errand(&self, errand: &Errand) -> Response {
        match errand {
            Errand::Propose(commands) => Response::Index(self.commit(commands.clone()).await),
            Errand::ReadIndex => {
                let confirmed = self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await;
                let index = confirmed.map(|confirmed| confirmed.read_log_id().index());
                Response::Index(index.map_err(|_| Error::NoLeader))
            }
            Errand::Change(change) => Response::Changed(Box::pin(self.change(change)).await),
        }
    }

    async fn commit(&self, commands: Commands) -> Result<u64, Error> {
        if self.lacks_space() {
            return Err(Error::DiskFull);
        }
        let written = self.raft.client_write(commands).await.map_err(|_| Error::NoLeader)?;
        Ok(written.log_id.index)
    }

    /// Whether a voter's disk is full, or `None` if this leader has not heard from it lately.
    pub fn is_voter_full(&self, id: ServerId) -> Option<bool> {
        if id == self.id { Some(self.is_disk_full()) } else { self.peers.is_follower_full(id) }
    }

    /// Whether full disks leave no majority that can store more.
    fn lacks_space(&self) -> bool {
        self.membership().get_joint_config().iter().any(|voters| {
            let count =
                |full| voters.iter().filter(|&&id| self.is_voter_full(id) == Some(full)).count();
            count(true) > 0 && count(false) <= voters.len() / 2
        })
    }

    /// Ids only grow, so one that is behind the applied state and not in it is gone for good.
    fn is_former_member(&self, id: ServerId) -> bool {
        let applied = self.applier.applied();
        id <= applied.highest_id && !applied.members.endpoints.contains_key(&id)
    }

    async fn extend_archive(
        &self,
        archive: Option<Staged>,
        piece: bytes::Bytes,
    ) -> io::Result<Staged> {
        let applier = self.applier.clone();
        spawn_blocking(move || {
            let archive = archive.map_or_else(|| Staged::new(applier.path()), Ok)?;
            archive.file().write_all(&piece)?;
            Ok(archive)
        })
        .await?
    }

    async fn install(&self, archive: Option<Staged>, vote: Vote) -> Result<Response, ServeError> {
        let check = || {
            let archive = archive.ok_or(io::ErrorKind::UnexpectedEof)?;
            let header = snapshot::verify_archive(archive.file(), archive.destination())?;
            archive.file().sync_all()?;
            io::Result::Ok(Snapshot { meta: header.meta()?, snapshot: Body::Received(archive) })
        };
        let snapshot = spawn_blocking(check).await.map_err(io::Error::from)??;
        Ok(Response::Installed(self.raft.install_full_snapshot(vote, snapshot).await?))
    }
}
