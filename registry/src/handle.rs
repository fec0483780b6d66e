//! The handle through which everything else uses the registry.

use std::{
    sync::{Arc, Once},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::sync::watch;
use uuid::Uuid;

use crate::{
    Caller, Error, Event, Filter, Leadership, Projection, Seq, Store, Subscription, Write, Written,
    fold::{Action, Command},
    history::History,
    member::Member,
    net::ServerId,
};

/// One member of a registry. Cheap to clone.
///
/// Reads are of this member's state; call [`barrier`](Self::barrier) first to make one
/// linearizable. A write may be retried, here or on another member, with the same request id.
pub struct Registry<P: Projection> {
    member: Arc<Member<P>>,
    leadership: Arc<watch::Sender<Leadership>>,
    expiry: Arc<Once>,
}

impl<P: Projection> Clone for Registry<P> {
    fn clone(&self) -> Self {
        Self {
            member: self.member.clone(),
            leadership: self.leadership.clone(),
            expiry: self.expiry.clone(),
        }
    }
}

impl<P: Projection> Registry<P> {
    /// A registry of one member, with no disk and no thread, that applies each write at once.
    pub fn in_memory() -> Self {
        let alone =
            Leadership { leader: Some(ServerId(1)), term: 1, leading: true, in_touch: true };
        Self {
            member: Arc::new(Member::new(History::default())),
            leadership: Arc::new(watch::Sender::new(alone)),
            expiry: Arc::new(Once::new()),
        }
    }

    /// Logs a fact. On return this member has applied it.
    pub async fn propose(&self, request: Uuid, fact: P::Fact) -> Result<P::Reply, Error> {
        self.commit(request, Action::Fact(fact)).await?;
        self.member.state.read().reply(request)
    }

    /// Changes keys, leases or triggers, unless the projection vetoes `caller`. On return this
    /// member has applied the write.
    pub async fn write(
        &self,
        request: Uuid,
        caller: Option<Caller>,
        write: Write,
    ) -> Result<Written, Error> {
        self.store(|store| store.check(&write))?;
        if matches!(write, Write::GrantLease { .. }) {
            self.expiry.call_once(|| drop(tokio::spawn(self.clone().expire_leases())));
        }
        let encoded = rmp_serde::to_vec(&write).map_err(|error| Error::Encode(error.into()))?;
        let checksum = crc32fast::hash(&encoded);
        self.commit(request, Action::Write(write, caller, checksum)).await?;
        self.member.state.read().written(request, checksum)
    }

    async fn commit(&self, request: Uuid, action: Action<P::Fact>) -> Result<(), Error> {
        self.member.fold([Command { request, time: now(), action }]);
        Ok(())
    }

    async fn expire_leases(self) {
        let mut deadline = self.member.deadline.subscribe();
        loop {
            let wait = deadline.borrow_and_update().map_or(u64::MAX, |at| at.saturating_sub(now()));
            if tokio::time::timeout(Duration::from_millis(wait), deadline.changed()).await.is_err()
            {
                let _ = self.commit(Uuid::nil(), Action::Tick).await;
            }
        }
    }

    /// Waits until this member has applied every write acknowledged before the call.
    pub async fn barrier(&self) -> Result<(), Error> {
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

    /// The latest event that this member has applied.
    pub fn seq(&self) -> Seq {
        self.member.history.seq()
    }

    /// Signalled after every applied batch, even one that emitted nothing.
    pub fn changes(&self) -> watch::Receiver<Seq> {
        self.member.history.changes.subscribe()
    }

    /// Who leads.
    pub fn leadership(&self) -> watch::Receiver<Leadership> {
        self.leadership.subscribe()
    }

    /// Follows the events after `after`.
    pub fn subscribe(&self, after: Seq, filter: Filter) -> Result<Subscription, Error> {
        Subscription::new(self.member.history.clone(), after, filter)
    }

    /// A job's events in order, up to and including `up_to`. It is all of them or
    /// [`Error::Compacted`]; for a job that never was, there are none.
    pub async fn events_of(&self, job: u64, up_to: Option<Seq>) -> Result<Vec<Event>, Error> {
        let mut events = self.member.history.events_of(job)?;
        events.retain(|event| up_to.is_none_or(|last| event.seq <= last));
        Ok(events)
    }

    /// The closing events of the jobs below `before` that retention has kept, highest job first.
    pub async fn closed_jobs(
        &self,
        before: Option<u64>,
        limit: usize,
    ) -> Result<Vec<Event>, Error> {
        self.member.history.closed_jobs(before.unwrap_or(u64::MAX), limit)
    }

    /// One job's closing event, which may answer even when [`events_of`](Self::events_of) cannot.
    pub async fn closing_event(&self, job: u64) -> Result<Option<Event>, Error> {
        let mut latest = self.closed_jobs(job.checked_add(1), 1).await?;
        Ok(latest.pop().filter(|event| event.job == Some(job)))
    }
}

/// Milliseconds since the epoch.
fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
