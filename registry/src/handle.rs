//! The handle through which everything else uses the registry.

mod upkeep;

use std::{
    io,
    sync::{Arc, Once, atomic::Ordering},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use crate::{
    Caller, Error, Event, Filter, Invalid, Leadership, LogPosition, OpenError, Projection,
    RequestId, Retention, Seq, ServerId, Store, Subscription, Version, Write, Written,
    fold::{Action, Command},
    history::{Archive, History},
    member::{Durable, Member},
    raft::{self, Replica},
    replies::Guard,
    request::Kind,
};

/// Events that may wait in memory for a disk that takes no more, before writes are refused.
const BACKLOG_BYTES: u64 = 256 << 20;

/// A member that had caught up this recently cannot be far behind, and may date requests.
const CURRENT_FOR: Duration = Duration::from_millis(250);

/// One member of a registry. Cheap to clone.
///
/// Reads are of this member's state; call [`barrier`](Self::barrier) first to make one
/// linearizable. A write may be retried, here or on another member, with the same request id.
pub struct Registry<P: Projection> {
    pub(crate) member: Arc<Member<P>>,
    log: Arc<Log>,
}

enum Log {
    /// No log at all. The task that expires leases starts with the first lease.
    Alone { leadership: watch::Sender<Leadership>, expiry: Once },
    Replicated {
        replica: Replica,
        /// This member has applied all that was acknowledged before then.
        caught_up: Mutex<Option<Instant>>,
    },
}

impl<P: Projection> Clone for Registry<P> {
    fn clone(&self) -> Self {
        Self { member: self.member.clone(), log: self.log.clone() }
    }
}

impl<P: Projection> Registry<P> {
    /// A registry of one member, with no disk and no thread, that applies each write at once.
    pub fn in_memory() -> Self {
        let alone =
            Leadership { leader: Some(ServerId(1)), term: 1, leading: true, in_touch: true };
        let log = Log::Alone { leadership: watch::Sender::new(alone), expiry: Once::new() };
        let member = Member::new(History::default(), Version::NEWEST);
        Self { member: Arc::new(member), log: Arc::new(log) }
    }

    /// Starts one server of a replicated registry, from whatever its directory holds. It runs
    /// until its [`replica`](Self::replica) is shut down.
    pub async fn open(config: raft::Config, retention: Retention) -> Result<Self, OpenError> {
        config.lock()?;
        let dir = config.dir.join("history");
        let opening = tokio::task::spawn_blocking(move || Archive::open(&dir, retention));
        let archive = Arc::new(opening.await.map_err(io::Error::from)??);
        let member =
            Arc::new(Member::new(History::archived_in(archive.clone()), config.newest_version));
        let machine = Durable { member: member.clone(), archive: archive.clone() };
        let replica = Replica::open(config, Arc::new(machine)).await?;
        let log = Log::Replicated { replica: replica.clone(), caught_up: Mutex::default() };
        let registry = Self { member, log: Arc::new(log) };
        tokio::spawn(registry.clone().keep_up(replica, archive, retention));
        Ok(registry)
    }

    /// The member of the Raft group, for peers' connections, membership and shutting down.
    /// An in-memory registry has none.
    pub fn replica(&self) -> Option<&Replica> {
        match &*self.log {
            Log::Alone { .. } => None,
            Log::Replicated { replica, .. } => Some(replica),
        }
    }

    /// Logs a fact. On return this member has applied it.
    pub async fn propose(&self, request: RequestId, fact: P::Fact) -> Result<P::Reply, Error> {
        let guard = self.guard(request.asking(&fact)?, |position| position.facts).await?;
        self.commit(Some((request.uuid, guard)), Action::Fact(fact)).await?;
        self.member.state.read().reply(request.uuid, guard)
    }

    /// The reply to an earlier try of a fact, if one is remembered. Ask this before refusing a
    /// repeat for a reason that did not hold at first. The id must say what it is asking.
    pub async fn earlier_reply(&self, request: RequestId) -> Result<Option<P::Reply>, Error> {
        self.barrier().await?;
        let guard = self.guard(request, |position| position.facts).await?;
        match self.member.state.read().reply(request.uuid, guard) {
            Err(Error::TooOld | Error::TooManyKeys) => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// Changes keys, leases or triggers, unless the projection vetoes `caller`. On return this
    /// member has applied the write.
    pub async fn write(
        &self,
        request: RequestId,
        caller: Option<Caller>,
        write: Write,
    ) -> Result<Written, Error> {
        let guard = self.guard(request.asking(&write)?, |position| position.writes).await?;
        let reply = || self.member.state.read().written(request.uuid, guard);
        if let Err(invalid) = self.store(|store| store.check(&write)) {
            // An earlier try may be what has filled the registry.
            self.barrier().await?;
            return reply().or(Err(invalid.into()));
        }
        if let (Log::Alone { expiry, .. }, Write::GrantLease { .. }) = (&*self.log, &write) {
            expiry.call_once(|| drop(tokio::spawn(self.clone().expire_leases())));
        }
        self.commit(Some((request.uuid, guard)), Action::Write(write, caller, 0)).await?;
        reply()
    }

    /// The date for a request that begins now, if this member is sure not to be far behind.
    pub fn recent_position(&self) -> Option<LogPosition> {
        let is_current = match &*self.log {
            Log::Alone { .. } => true,
            Log::Replicated { caught_up, .. } => {
                caught_up.lock().is_some_and(|at| at.elapsed() < CURRENT_FOR)
            }
        };
        is_current.then(|| self.member.state.read().position())
    }

    /// The date for a request that begins now. This member catches up first if it may be behind.
    pub async fn position(&self) -> Result<LogPosition, Error> {
        if let Some(position) = self.recent_position() {
            return Ok(position);
        }
        self.barrier().await?;
        Ok(self.member.state.read().position())
    }

    /// `count` picks the part of a position that counts this kind of request.
    async fn guard(&self, id: RequestId, count: fn(LogPosition) -> u64) -> Result<Guard, Error> {
        let began = match id.kind {
            Kind::Once => Some(self.position().await?),
            Kind::Dated(began) => Some(began),
            Kind::Keyed => None,
        };
        Ok(Guard { after: began.map(count), checksum: id.checksum, list: id.list })
    }

    /// Logs an action. One that is harmless to repeat needs no `request`.
    async fn commit(
        &self,
        request: Option<(Uuid, Guard)>,
        action: Action<P::Fact>,
    ) -> Result<(), Error> {
        let version = self.version_to_log().await?;
        self.commit_at(version, request, action).await
    }

    /// The cluster's version as far as this member knows. An empty log starts at the newest.
    async fn version_to_log(&self) -> Result<Version, Error> {
        let logged = || self.store(|store| store.journal.version);
        if logged().is_none() {
            // This member may only be behind.
            self.barrier().await?;
        }
        // The handshake refuses servers that support less than version 2.
        Ok(logged().unwrap_or(self.member.newest_version).max(Version::V2))
    }

    async fn commit_at(
        &self,
        version: Version,
        request: Option<(Uuid, Guard)>,
        action: Action<P::Fact>,
    ) -> Result<(), Error> {
        let (request, guard) = request.unzip();
        let command = Command { request: request.unwrap_or_default(), guard, time: now(), action };
        let Some(replica) = self.replica() else {
            self.member.fold([(version, command)]);
            return Ok(());
        };
        if self.member.history.events.backlog_bytes() > BACKLOG_BYTES {
            return Err(raft::Error::DiskFull.into());
        }
        let encoded = command.encode(version).map_err(|error| Error::Encode(error.into()))?;
        // A command that cannot be read back would stop every server, and again at each restart.
        // Writes always can be; of a projection's facts nothing is known.
        if matches!(command.action, Action::Fact(_)) {
            Command::<P::Fact>::decode(&encoded, version)
                .map_err(|error| Invalid::Unreadable(error.to_string()))?;
        }
        drop(command);
        let began = Instant::now();
        replica.propose(encoded.into()).await?;
        self.note_caught_up(began);
        Ok(())
    }

    fn note_caught_up(&self, with: Instant) {
        if let Log::Replicated { caught_up, .. } = &*self.log {
            let mut caught_up = caught_up.lock();
            *caught_up = caught_up.max(Some(with));
        }
    }

    /// Waits until this member has applied every write acknowledged before the call.
    pub async fn barrier(&self) -> Result<(), Error> {
        let Some(replica) = self.replica() else { return Ok(()) };
        let began = Instant::now();
        replica.read_barrier().await?;
        self.note_caught_up(began);
        Ok(())
    }

    /// Reads the projection. The fold waits meanwhile, so be brief, or clone what you need.
    /// Within `read`, [`seq`](Self::seq) is the position of that very state.
    pub fn view<R>(&self, read: impl FnOnce(&P) -> R) -> R {
        read(&self.member.state.read_recursive().projection)
    }

    /// Reads keys, leases and triggers. As for [`view`](Self::view), be brief.
    pub fn store<R>(&self, read: impl FnOnce(&Store) -> R) -> R {
        read(&self.member.state.read().store)
    }

    /// The cluster version, as far as this member has applied the log.
    pub fn version(&self) -> Version {
        self.member.state.read_recursive().store.version()
    }

    /// The latest event that this member has applied.
    pub fn seq(&self) -> Seq {
        self.member.history.events.seq()
    }

    /// Signalled after every applied batch, even one that emitted nothing.
    pub fn changes(&self) -> watch::Receiver<Seq> {
        self.member.history.changes.subscribe()
    }

    /// Who leads.
    pub fn leadership(&self) -> watch::Receiver<Leadership> {
        match &*self.log {
            Log::Alone { leadership, .. } => leadership.subscribe(),
            Log::Replicated { replica, .. } => replica.leadership(),
        }
    }

    /// Follows the events after `after`.
    pub fn subscribe(&self, after: Seq, filter: Filter) -> Result<Subscription, Error> {
        let last_of_version_1 =
            self.member.state.read_recursive().store.journal.last_of_version_1();
        Subscription::new(self.member.history.clone(), after, filter, last_of_version_1)
    }

    /// The last event that retention has discarded.
    pub fn discarded(&self) -> Seq {
        self.member.history.events.discarded()
    }

    /// How many subscriptions this member serves.
    pub fn subscribers(&self) -> usize {
        self.member.history.subscribers.load(Ordering::Relaxed)
    }

    /// A job's events in order, up to and including `up_to`. It is all of them or
    /// [`Error::Compacted`]; for a job that never was, there are none.
    pub async fn events_of(&self, job: u64, up_to: Option<Seq>) -> Result<Vec<Event>, Error> {
        let mut events = self.member.history.events_of(job).await?;
        events.retain(|event| up_to.is_none_or(|last| event.seq <= last));
        Ok(events)
    }

    /// The closing events of the jobs below `before` that retention has kept, highest job first.
    pub async fn closed_jobs(
        &self,
        before: Option<u64>,
        limit: usize,
    ) -> Result<Vec<Event>, Error> {
        self.member.history.closed_jobs(before.unwrap_or(u64::MAX), limit).await
    }
}

/// Milliseconds since the epoch.
fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
