//! Gathers concurrent proposals into one log entry, and concurrent reads into one round.
//!
//! One batch is under way at a time. The next holds whatever arrived meanwhile, so a lone caller
//! waits for nobody, and the cost of a round is shared as widely as the load allows.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    Error,
    log::Space,
    peer::message::{Errand, Response},
    server::Server,
    types::{Commands, OVERHEAD_BYTES},
};

/// The largest command that a replica takes.
pub const MAX_COMMAND_BYTES: usize = 64 << 20;

/// A batch of this size takes no further commands.
const BATCH_BYTES: usize = 512 << 10;

/// Further callers wait for a place, with their deadlines running.
const QUEUED: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Proposals,
    Reads,
}

pub struct Batcher {
    queue: mpsc::Sender<Waiter>,
    patience: Duration,
}

struct Waiter {
    command: Bytes,
    deadline: Instant,
    done: oneshot::Sender<Result<(), Error>>,
}

impl Batcher {
    /// Starts a task that ends when the replica stops.
    pub fn spawn(server: Arc<Server>, kind: Kind) -> Self {
        let (queue, waiters) = mpsc::channel(QUEUED);
        let patience = server.patience;
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = run(&server, kind, waiters) => {}
                _ = server.peers.stopping() => {}
            }
        });
        Self { queue, patience }
    }

    pub async fn submit(&self, command: Bytes) -> Result<(), Error> {
        let (done, outcome) = oneshot::channel();
        let waiter = Waiter { command, deadline: Instant::now() + self.patience, done };
        self.queue.send(waiter).await.map_err(|_| Error::Stopped)?;
        outcome.await.unwrap_or(Err(Error::Stopped))
    }
}

async fn run(server: &Server, kind: Kind, mut queue: mpsc::Receiver<Waiter>) {
    let mut batch: Vec<Waiter> = Vec::new();
    let mut company = Company::default();
    loop {
        if batch.is_empty() {
            let Some(first) = queue.recv().await else { return };
            batch.push(first);
        }
        let size = |waiter: &Waiter| waiter.command.len() + OVERHEAD_BYTES;
        let mut bytes: usize = batch.iter().map(size).sum();
        while bytes < BATCH_BYTES
            && let Some(waiter) = company.next(&mut queue, batch.len()).await
        {
            bytes += size(&waiter);
            batch.push(waiter);
        }

        let started = Instant::now();
        for expired in batch.extract_if(.., |waiter| waiter.deadline <= started) {
            expired.done.send(Err(Error::NoLeader)).ok();
        }
        let Some(deadline) = batch.iter().map(|waiter| waiter.deadline).min() else { continue };
        let errand = match kind {
            Kind::Reads => Errand::ReadIndex,
            Kind::Proposals => {
                Errand::Propose(Commands(batch.iter().map(|one| one.command.clone()).collect()))
            }
        };
        // When the oldest waiter's time runs out, the others go round again.
        if let Ok(outcome) = timeout_at(deadline, complete(server, &errand)).await {
            if kind == Kind::Proposals && outcome.is_ok() {
                server.metrics.commit_seconds.observe(started.elapsed().as_secs_f64());
                company.expect(batch.len() + queue.len());
            }
            for waiter in batch.drain(..) {
                waiter.done.send(outcome).ok();
            }
        }
    }
}

/// Writers that each wait for one write before the next fall into two camps, one of which always
/// arrives just after the other's batch has left. Waiting a moment for them halves the commits.
#[derive(Default)]
struct Company {
    /// How many writers there were as the last batch ended, and until when they are waited for.
    expected: Option<(usize, Instant)>,
    /// Batches that go without waiting, because the last wait was in vain.
    distrust: u32,
}

impl Company {
    const PATIENCE: Duration = Duration::from_millis(1);
    const DISTRUST: u32 = 32;

    fn expect(&mut self, writers: usize) {
        self.distrust = self.distrust.saturating_sub(1);
        self.expected = (self.distrust == 0).then(|| (writers, Instant::now() + Self::PATIENCE));
    }

    /// One more for a batch that has `present` so far, if one is queued or worth waiting for.
    async fn next<T>(&mut self, queue: &mut mpsc::Receiver<T>, present: usize) -> Option<T> {
        if let Ok(queued) = queue.try_recv() {
            return Some(queued);
        }
        let (_, until) = self
            .expected
            .filter(|&(writers, until)| present < writers && Instant::now() < until)?;
        timeout_at(until, queue.recv())
            .await
            .inspect_err(|_| self.distrust = Self::DISTRUST)
            .ok()?
    }
}

async fn complete(server: &Server, errand: &Errand) -> Result<(), Error> {
    let settle = |response| match response {
        Response::Index(outcome) if outcome != Err(Error::NoLeader) => Some(outcome),
        _ => None,
    };
    let index = server.ask_leader(errand, settle).await?;
    let mut space = server.space.clone();
    tokio::select! {
        biased;
        () = server.applier.wait_for(index) => Ok(()),
        // This server will not get there, so let the caller try another.
        true = async { space.wait_for(|space| *space == Space::Exhausted).await.is_ok() } => {
            Err(Error::NoLeader)
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_batch_waits_only_for_writers_that_it_has_reason_to_expect() {
        let ((_writers, mut queue), mut company) = (mpsc::channel::<()>(1), Company::default());
        let mut waits = |company: &mut Company, present| {
            company.expected = company.expected.map(|(writers, at)| (writers, at + HOUR));
            company.next(&mut queue, present).now_or_never().is_none()
        };
        assert!(!waits(&mut company, 1));
        company.expect(2);
        assert!(waits(&mut company, 1) && !waits(&mut company, 2));

        company.distrust = Company::DISTRUST;
        company.expect(2);
        assert!(!waits(&mut company, 1));
    }

    const HOUR: Duration = Duration::from_hours(1);
}
