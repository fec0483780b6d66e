//! Reading one spool, one call at a time, until it ends or its node is given up.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::Progress;
use crate::{
    Runtime,
    node::{Answer, Call, Hold, Request},
    output::{Batch, Entry, Gap, Origin, Page, RETRY, record::decode},
};

/// How long a reader that does not follow waits for a node that is not known to be lost.
const GLANCE_PATIENCE: Duration = Duration::from_secs(2);

/// An attached reader, for which ranks wait.
#[derive(Clone, Copy)]
pub(super) struct Holder {
    pub reader: Uuid,
    pub remote: bool,
}

/// One spool being read.
pub(super) struct Lane {
    pub runtime: Runtime,
    pub origin: Origin,
    pub offset: u64,
    pub follow: bool,
    /// Where the spool ended when first read, so that a glance never chases a fast writer.
    pub until: Option<u64>,
    pub tail: Option<u64>,
    /// For a reader in this process, the offset moves with each call.
    pub hold: Option<(Holder, u64)>,
    /// Cancelled once the run is known to have ended.
    pub over: CancellationToken,
}

impl Lane {
    /// Reads until there is something to pass on.
    pub async fn step(mut self: Box<Self>) -> Progress {
        let mut unreachable_since = None;
        let (entries, last, goes_on) = loop {
            let over = self.over.is_cancelled();
            if self.is_hopeless(over, unreachable_since) {
                break (vec![Entry::Gap(Gap::Unreachable)], self.follow, false);
            }
            let just_ended = async {
                self.over.cancelled().await;
                sleep(RETRY).await;
            };
            let answer = tokio::select! {
                biased;
                answer = self.runtime.call(&self.origin.node, self.call(over)) => answer,
                // A node that never heard of the run would wait for it.
                () = just_ended, if !over => continue,
            };
            match answer {
                Ok(Answer::Page(page)) => break self.turn(page),
                Ok(Answer::Gap(gap)) => break (vec![Entry::Gap(gap)], true, false),
                Ok(_) if self.follow => unreachable_since = None,
                Ok(_) => break (Vec::new(), false, false),
                Err(_) => {
                    unreachable_since.get_or_insert_with(Instant::now);
                    sleep(RETRY).await;
                }
            }
        };
        let batch = Batch { origin: self.origin.clone(), entries, next: self.offset, last };
        Progress::Read(self, batch, goes_on)
    }

    fn call(&self, over: bool) -> Call {
        let hold = self.hold.map(|(Holder { reader, remote }, received)| Hold {
            reader,
            offset: if remote { received } else { self.offset },
        });
        // An ended run's spool is finished a moment later, and that is worth waiting for.
        let request =
            Request::Read { offset: self.offset, tail: self.tail, wait: self.follow || over, hold };
        Call { run: self.origin.run(), over, request }
    }

    /// The entries of `page`, whether they are the last, and whether the lane goes on.
    fn turn(
        &mut self,
        Page { offset, records, remaining, last }: Page,
    ) -> (Vec<Entry>, bool, bool) {
        let skipped = offset.saturating_sub(self.offset);
        let lost = (self.tail.take().is_none() && skipped > 0)
            .then_some(Gap::Overwritten { bytes: skipped });
        let mut entries = Vec::from_iter(lost.map(Entry::Gap));
        self.offset = offset.saturating_add(records.len() as u64);
        if decode(records, &mut entries).is_none() {
            entries.push(Entry::Gap(Gap::Unreadable));
            return (entries, true, false);
        }
        let until = *self.until.get_or_insert(self.offset.saturating_add(remaining));
        (entries, last, !last && (self.follow || self.over.is_cancelled() || self.offset < until))
    }

    /// Whether to give up on the node, which this server may have had no link to for a while.
    fn is_hopeless(&self, over: bool, unreachable_since: Option<Instant>) -> bool {
        let node = self.origin.node.as_str();
        let is_lost = || self.runtime.view(|state| state.node(node).is_none_or(|node| node.lost));
        // Agents dial every server, so by then another server is no more likely to reach it.
        let patience =
            if self.follow { 2 * self.runtime.config().node_timeout } else { GLANCE_PATIENCE };
        let is_overdue = unreachable_since.is_some_and(|since| since.elapsed() > patience);
        (over || !self.follow) && (is_overdue || is_lost())
    }
}
