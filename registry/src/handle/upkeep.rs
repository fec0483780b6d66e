//! What a member does unasked. Every step may fail, and is then tried again.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::{Registry, now};
use crate::{
    Error, Projection, Retention,
    fold::Action,
    history::{Archive, blocking},
    raft::Replica,
};

const TIDY_EVERY: Duration = Duration::from_millis(250);
const ASK_VERSIONS_EVERY: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Timers do not follow the wall clock when it steps, so a long wait looks at it now and then.
const LONGEST_WAIT_MS: u64 = 1000;

impl<P: Projection> Registry<P> {
    pub(super) async fn keep_up(
        self,
        replica: Replica,
        archive: Arc<Archive>,
        retention: Retention,
    ) {
        tokio::select! {
            () = self.clone().expire_leases() => {}
            () = self.track_majority() => {}
            () = repeat("raise the cluster version", || self.raise_version(&replica)) => {}
            () = repeat("write history", || flush_when_due(archive.clone())) => {}
            () = repeat("tidy history", || self.tidy(archive.clone(), retention)) => {}
            _ = replica.stopped() => {}
        }
        self.set_cut_off(true);
    }

    /// While this member leads, logs the time whenever a lease is due.
    pub(super) async fn expire_leases(self) {
        let (mut deadline, mut leadership) = (self.member.deadline.subscribe(), self.leadership());
        while leadership.wait_for(|leadership| leadership.leading).await.is_ok() {
            let left = deadline.borrow_and_update().map(|at| at.saturating_sub(now()));
            match left {
                None => drop(deadline.changed().await),
                Some(0) => {
                    if self.commit(None, Action::Tick).await.is_err() {
                        sleep(RETRY_AFTER).await;
                    }
                }
                Some(left) => {
                    let wait = Duration::from_millis(left.min(LONGEST_WAIT_MS));
                    drop(timeout(wait, deadline.changed()).await);
                }
            }
        }
    }

    /// As the leader, logs the newest version that every member supports, if that is news.
    pub(crate) async fn raise_version(&self, replica: &Replica) -> Result<(), Error> {
        sleep(ASK_VERSIONS_EVERY).await;
        let logged = || self.store(|store| store.journal.version);
        let is_behind = logged().is_some_and(|logged| logged < self.member.newest_version);
        if !is_behind || !self.leadership().borrow().leading {
            return Ok(());
        }
        // A member that does not answer counts as `None`, which is less than any version.
        let answers = replica.survey().await.into_iter();
        let supported = answers.map(|(_, health)| Some(health?.newest_version)).min().flatten();
        if let Some(version) = supported.filter(|_| supported > logged()) {
            self.commit_at(version, None, Action::Tick).await?;
            tracing::info!(%version, "raised the cluster version");
        }
        Ok(())
    }

    async fn track_majority(&self) {
        let mut leadership = self.leadership();
        loop {
            self.set_cut_off(!leadership.borrow_and_update().in_touch);
            if leadership.changed().await.is_err() {
                return;
            }
        }
    }

    fn set_cut_off(&self, cut_off: bool) {
        self.member.history.cut_off.store(cut_off, Ordering::Release);
        self.member.history.announce();
    }

    async fn tidy(&self, archive: Arc<Archive>, retention: Retention) -> Result<(), Error> {
        sleep(TIDY_EVERY).await;
        let due = blocking(move || {
            archive.compact()?;
            archive.index()?;
            retention.due(archive.events(), now())
        });
        match due.await? {
            Some(through) if self.leadership().borrow().leading => {
                self.commit(None, Action::Discard(through)).await
            }
            _ => Ok(()),
        }
    }
}

async fn flush_when_due(archive: Arc<Archive>) -> Result<(), Error> {
    archive.flush_due.notified().await;
    blocking(move || Ok(archive.flush()?)).await
}

async fn repeat<F: Future<Output = Result<(), Error>>>(what: &str, step: impl Fn() -> F) {
    loop {
        if let Err(error) = step().await {
            tracing::warn!(%error, "cannot {what}");
            sleep(RETRY_AFTER).await;
        }
    }
}
