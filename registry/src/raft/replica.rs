//! The handle to one member of a cluster.

use std::{fmt, io, sync::Arc};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::{
    sync::{Notify, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    Backup, ChangeError, Config, Error, Health, Leadership, MAX_COMMAND_BYTES, Machine, Member,
    OpenError, Status, Stop,
    batch::{Batcher, Kind},
    config,
    identity::Identity,
    log::{Log, LogFiles},
    machine::Applier,
    membership::Change,
    metrics::Metrics,
    monitor,
    peer::{
        Network, Peers,
        message::{Errand, Response},
    },
    server::Server,
    snapshot,
    stored::{self, Content, Members, Position, Record},
    types::Raft,
};
use crate::net::{Channel, Endpoint, ServerId};

/// One member of a cluster. Clones share it, and dropping the last stops it abruptly.
#[derive(Clone)]
pub struct Replica(Arc<Handle>);

struct Handle {
    server: Arc<Server>,
    proposals: Batcher,
    reads: Batcher,
    /// Set once the replica has let go of its files.
    stopped: watch::Receiver<Option<Stop>>,
}

impl Replica {
    /// Loads the data directory, or founds it, and starts. It does not wait for a leader.
    pub(crate) async fn open(config: Config, machine: Arc<dyn Machine>) -> Result<Self, OpenError> {
        let metrics = Metrics::new();
        let loading = (config.clone(), metrics.clone());
        let loading = spawn_blocking(move || load(&loading.0, machine, loading.1));
        let (identity, files, applier) = loading.await.map_err(io::Error::from)??;
        let (log, writing) = Log::start(files, metrics.clone())?;
        let peers = Peers::new(&config, identity);
        let network = Network { peers: peers.clone(), applier: applier.clone() };
        let starting =
            Raft::new(config.id, Arc::new(config::for_openraft()), network, log, applier.clone());
        let server = Arc::new(Server {
            id: config.id,
            raft: Box::pin(starting).await.map_err(io::Error::other)?,
            applier,
            peers,
            metrics,
            patience: config.patience,
            space: writing.space,
            leadership: watch::Sender::default(),
            members: watch::Sender::default(),
            leader_hung_up: Notify::new(),
            changing: tokio::sync::Mutex::default(),
        });
        // The core reports the stored membership and vote before it takes its first request.
        server.raft.is_initialized().await.map_err(io::Error::other)?;
        server.publish_members();

        let (announce, stopped) = watch::channel(None);
        let running = server.clone();
        tokio::spawn(async move {
            let reason = monitor::run(&running, config.snapshot_after_bytes).await;
            running.peers.stop(reason.clone());
            let term = running.leadership.borrow().term;
            monitor::publish(&running, Leadership { term, ..Leadership::default() });
            writing.give_up.cancel();
            running.raft.shutdown().await.ok();
            running.peers.retain(|_| false);
            writing.ended.await.ok();
            drop(config);
            announce.send_replace(Some(reason));
        });
        let proposals = Batcher::spawn(server.clone(), Kind::Proposals);
        let reads = Batcher::spawn(server.clone(), Kind::Reads);
        Ok(Self(Arc::new(Handle { server, proposals, reads, stopped })))
    }

    /// Has `command` committed, and returns once this member has applied it.
    pub(crate) async fn propose(&self, command: Bytes) -> Result<(), Error> {
        if command.len() > MAX_COMMAND_BYTES {
            return Err(Error::TooLarge { bytes: command.len() });
        }
        self.0.proposals.submit(command).await
    }

    /// Returns once this member has applied every command acknowledged, anywhere, before the call.
    pub(crate) async fn read_barrier(&self) -> Result<(), Error> {
        self.0.reads.submit(Bytes::new()).await
    }

    /// Answers another server on `channel`, until it closes or this replica stops.
    pub async fn serve(&self, channel: Channel) {
        let server = &self.0.server;
        self.unless_stopped(Box::pin(server.serve(channel))).await.ok();
    }

    /// This server.
    pub fn id(&self) -> ServerId {
        self.0.server.id
    }

    /// Who leads, now and as it changes.
    pub fn leadership(&self) -> watch::Receiver<Leadership> {
        self.0.server.leadership.subscribe()
    }

    /// The members, in order of id, now and as they change.
    pub fn members(&self) -> watch::Receiver<Vec<Member>> {
        self.0.server.members.subscribe()
    }

    /// Where the leader listens, if one is known and it is not this server.
    pub fn other_leader(&self) -> Option<Endpoint> {
        let server = &self.0.server;
        let leader = server.leadership.borrow().leader.filter(|&leader| leader != server.id)?;
        server.membership().get_node(&leader).cloned()
    }

    /// This server's view of the cluster. It asks nobody.
    pub fn status(&self) -> Status {
        let server = &self.0.server;
        server.publish_members();
        let members = server.members.borrow().clone();
        let leadership = *server.leadership.borrow();
        Status { id: server.id, leadership, members, next_id: server.next_id() }
    }

    /// Asks every member how it is, waiting a second at most. It needs no leader.
    pub async fn survey(&self) -> Vec<(Member, Option<Health>)> {
        let server = &self.0.server;
        let asking = self.status().members.into_iter().map(|member| async move {
            let health = if member.id == server.id {
                Some(server.health())
            } else {
                server.peers.ping(member.id, &member.endpoint).await.ok()
            };
            (member, health)
        });
        join_all(asking).await
    }

    /// Adds the `raft_*` metrics to `registry`.
    pub fn register_metrics(&self, registry: &mut prometheus_client::registry::Registry) {
        self.0.server.metrics.clone().register(registry);
    }

    /// Adds a running server that was started with no bootstrap members and an id from
    /// [`Status::next_id`]. Returns once it has caught up and votes.
    pub async fn add_server(&self, id: ServerId, endpoint: Endpoint) -> Result<(), ChangeError> {
        self.change(Change::Add(id, endpoint)).await
    }

    /// Removes a server for good, moving leadership off it first. If it is running, it stops.
    pub async fn remove_server(&self, id: ServerId) -> Result<(), ChangeError> {
        self.change(Change::Remove(id)).await
    }

    /// Has `to` lead.
    pub async fn transfer_leadership(&self, to: ServerId) -> Result<(), ChangeError> {
        self.change(Change::LeadBy(to)).await
    }

    /// A backup that holds every command acknowledged before the call.
    pub async fn backup(&self) -> Result<Backup, Error> {
        self.read_barrier().await?;
        Ok(Backup::of(self.0.server.applier.clone()))
    }

    /// Stops, handing leadership over first if another server can take it. Keep passing peers to
    /// [`serve`](Self::serve) until it returns: the successor may need this server's vote.
    pub async fn shutdown(&self) {
        let server = &self.0.server;
        if server.leadership.borrow().leading {
            server.hand_over(None).await.ok();
        }
        server.peers.stop(Stop::Requested);
        self.stopped().await;
    }

    /// Waits until the replica has stopped and closed its files, for whatever reason.
    pub async fn stopped(&self) -> Stop {
        let mut stopped = self.0.stopped.clone();
        let reason = stopped.wait_for(Option::is_some).await.ok().and_then(|stop| stop.clone());
        reason.unwrap_or(Stop::Requested)
    }

    /// Leaves only the elections that need no timer.
    #[cfg(test)]
    pub(super) fn stop_election_timer(&self) {
        self.0.server.raft.runtime_config().elect(false);
    }

    async fn change(&self, change: Change) -> Result<(), ChangeError> {
        let server = &self.0.server;
        let is_quick = matches!(change, Change::LeadBy(_));
        let errand = Errand::Change(change);
        let asking = server.ask_leader(&errand, |response| match response {
            Response::Changed(outcome) if outcome != Err(Error::NoLeader.into()) => Some(outcome),
            _ => None,
        });
        // Catching up takes as long as it takes, so wait while there is a majority.
        let giving_up = async {
            sleep(server.patience).await;
            while !is_quick && self.read_barrier().await.is_ok() {
                sleep(server.patience).await;
            }
        };
        let index = tokio::select! {
            outcome = self.unless_stopped(Box::pin(asking)) => outcome??,
            () = giving_up => return Err(Error::NoLeader.into()),
        };
        let learned = async {
            match errand {
                // A server that was removed never applies that.
                Errand::Change(Change::Remove(id)) if id == server.id => {}
                Errand::Change(Change::LeadBy(id)) => {
                    self.leadership().wait_for(|now| now.leader == Some(id)).await.ok();
                }
                _ => server.applier.wait_for(index).await,
            }
        };
        // The change is made either way.
        timeout(server.patience, learned).await.ok();
        Ok(())
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        tokio::select! {
            biased;
            _ = self.0.server.peers.stopping() => Err(Error::Stopped),
            outcome = work => Ok(outcome),
        }
    }
}

fn load(
    config: &Config,
    machine: Arc<dyn Machine>,
    metrics: Metrics,
) -> Result<(Identity, LogFiles, Applier), OpenError> {
    config.lock()?;
    let dir = config.raft_dir();
    let (identity, files) = match Identity::load(config)? {
        Some(identity) => (identity, LogFiles::open(&dir)?),
        None => found(config)?,
    };
    if files.purged().is_some() {
        stored::require(&snapshot::path(&dir))?;
    }
    Ok((identity, files, Applier::open(machine, &dir, metrics)?))
}

/// Every founder writes the same first entry. Unlike openraft's `initialize`, this starts no
/// election, so a founder that comes late does not unseat the leader.
fn found(config: &Config) -> Result<(Identity, LogFiles), OpenError> {
    let Config { id, bootstrap, .. } = config;
    if !bootstrap.is_empty() && !bootstrap.contains_key(id) {
        return Err(OpenError::NotAFounder(*id));
    }
    let dir = config.raft_dir();
    let mut files = LogFiles::create(&dir)?;
    if files.vote().is_some() {
        stored::require(&Identity::path(&dir))?;
    }
    if files.is_empty() && !bootstrap.is_empty() {
        let content = Content::Members(Members::all_voting(bootstrap.clone()));
        files.append(&[Record { at: Position::default(), content }])?;
        files.sync()?;
    }
    let identity = Identity::new(*id);
    identity.save(&dir)?;
    Ok((identity, files))
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.server.peers.stop(Stop::Requested);
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replica").field(&self.id()).finish()
    }
}
