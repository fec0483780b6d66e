//! Reading one spool, one call at a time, until it ends or its node is given up.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use uuid::Uuid;

use super::{Progress, outline::Expected};
use crate::{
    Runtime,
    node::{Answer, Call, Hold, Request},
    output::{Batch, Entry, Gap, Origin, Page, RETRY, record::decode},
};

/// How long a reader that does not follow waits for a node that is not known to be lost.
const UNREACHABLE_TIMEOUT: Duration = Duration::from_secs(2);

/// An attached reader, for which output is kept.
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
    /// Where the spool ended when first read. A reader that does not follow stops there.
    pub until: Option<u64>,
    pub tail: Option<u64>,
    /// For a reader in this process, the offset moves with each call.
    pub hold: Option<(Holder, u64)>,
    pub expected: watch::Receiver<Expected>,
}

/// What comes after a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    /// More of this spool.
    More,
    /// Nothing for this reader, though a later one may get more.
    Stop,
    /// The end of the spool.
    End,
}

impl Lane {
    /// Reads until there is something to pass on.
    pub async fn step(mut self: Box<Self>) -> Progress {
        let (entries, next) = self.read().await;
        let last = next == Next::End;
        let batch = Batch { origin: self.origin.clone(), entries, next: self.offset, last };
        Progress::Read(self, batch, next)
    }

    async fn read(&mut self) -> (Vec<Entry>, Next) {
        let mut unreachable_since = None;
        loop {
            let over = self.expected.borrow().over;
            let has_all = over && self.expected.borrow().is_reached(self.offset);
            // One more call would only end this reader's claim on what it has read.
            let has_claim = self.hold.is_some() && self.offset > 0 && unreachable_since.is_none();
            if has_all && !has_claim {
                return (Vec::new(), Next::End);
            }
            if self.is_hopeless(over, unreachable_since) {
                let next = if self.follow { Next::End } else { Next::Stop };
                return (self.gap(Some(Gap::Unreachable)), next);
            }
            let call = self.call(over);
            let answer = tokio::select! {
                biased;
                answer = self.runtime.call(&self.origin.node, call) => answer,
                // A node that never heard of the run would wait for it.
                Ok(_) = self.expected.wait_for(|expected| expected.over), if !over => continue,
            };
            match answer {
                Ok(Answer::Page(page)) => return self.take_page(page),
                Ok(Answer::Gap(gap)) => return (self.gap(Some(gap)), Next::End),
                Ok(_) if self.follow || over => unreachable_since = None,
                Ok(_) => return (Vec::new(), Next::Stop),
                Err(_) => {
                    unreachable_since.get_or_insert_with(Instant::now);
                    sleep(RETRY).await;
                }
            }
        }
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

    fn take_page(&mut self, page: Page) -> (Vec<Entry>, Next) {
        let mut entries = Vec::new();
        let skipped = page.offset.saturating_sub(self.offset);
        if self.tail.take().is_none() && skipped > 0 {
            entries.push(Entry::Gap(Gap::Overwritten { bytes: skipped }));
        }
        self.offset = page.offset.saturating_add(page.records.len() as u64);
        let is_valid = decode(page.records, &mut entries).is_some();
        if page.last || !is_valid {
            entries.extend(self.gap((!is_valid).then_some(Gap::Unreadable)));
            return (entries, Next::End);
        }
        let until = *self.until.get_or_insert(self.offset.saturating_add(page.remaining));
        let goes_on = self.follow || self.expected.borrow().over || self.offset < until;
        (entries, if goes_on { Next::More } else { Next::Stop })
    }

    /// What is missing from here on, if anything is.
    fn gap(&self, told: Option<Gap>) -> Vec<Entry> {
        let lost_since = super::lost_since(&self.runtime, &self.origin.node);
        Vec::from_iter(self.expected.borrow().gap(self.offset, told, lost_since).map(Entry::Gap))
    }

    /// Whether to give up on the node, which this server may have had no link to for a while.
    fn is_hopeless(&self, over: bool, unreachable_since: Option<Instant>) -> bool {
        let node = self.origin.node.as_str();
        let is_lost = || self.runtime.view(|state| state.node(node).is_none_or(|node| node.lost));
        // Agents dial every server, so by then another server is no more likely to reach it.
        let timeout =
            if self.follow { 2 * self.runtime.config().node_timeout } else { UNREACHABLE_TIMEOUT };
        let is_overdue = unreachable_since.is_some_and(|since| since.elapsed() > timeout);
        (over || !self.follow) && (is_overdue || is_lost())
    }
}
