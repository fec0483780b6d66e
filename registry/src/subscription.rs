//! Subscriptions: a cursor into history, and a filter.
//!
//! Nothing is queued for a subscriber, so a slow one slows no one. It gets every event that passes
//! its filter, once and in order, or an error that says why it cannot.

mod version1;

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use self::version1::OldPuts;
use crate::{
    Error, Event, Invalid, Json, Selector, Seq, Tokens,
    history::{History, Stretch, blocking},
    limits,
};

/// A subscriber that has caught up rests this long for each subscriber that the server has, which
/// is a few times the cost of serving one. A crowd then takes events in batches and leaves time for
/// writes, while the first event after a lull still goes out at once.
const REST_PER_SUBSCRIBER: Duration = Duration::from_micros(30);
/// Timers are no finer than this, so a few subscribers do not rest at all.
const SHORTEST_REST: Duration = Duration::from_millis(2);
const LONGEST_REST: Duration = Duration::from_millis(100);

const UNMATCHED: &str = "key.unmatched";

/// Which events a subscriber wants: those that pass every test given. The default passes all.
#[derive(Clone, Default)]
pub struct Filter {
    /// Any of these types, such as `gate.opened`, or families of types, such as `gate`.
    pub kinds: Vec<String>,
    /// Events of this job.
    pub job: Option<u64>,
    /// Events about this node.
    pub node: Option<String>,
    /// Events about the key, gate or trigger of this name.
    pub name: Option<String>,
    /// Events about these keys. A deletion has no value, and passes any test of one. A put after
    /// which a key no longer passes is given as `key.unmatched`.
    pub keys: Option<Selector>,
}

impl Filter {
    fn admits_header(&self, event: &Event) -> bool {
        if self.job.is_some() && self.job != event.job {
            return false;
        }
        let header = event.header();
        let is_of = |kind: &str| {
            header
                .kind
                .strip_prefix(kind)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let is_selected = |keys: &Selector| {
            is_of("key") && header.name.is_some_and(|key| key.starts_with(&keys.prefix))
        };
        (self.kinds.is_empty() || self.kinds.iter().any(|kind| is_of(kind)))
            && (self.node.is_none() || self.node.as_deref() == header.node)
            && (self.name.is_none() || self.name.as_deref() == header.name)
            && self.keys.as_ref().is_none_or(is_selected)
    }

    /// The costly half, which parses the event, and so runs with no lock held.
    fn judge_body(&self, event: &Event) -> Verdict {
        #[derive(Deserialize)]
        struct Body {
            #[serde(default, deserialize_with = "Json::deserialize_some")]
            value: Option<Json>,
            #[serde(default)]
            tokens: Tokens,
            previous: Option<Seq>,
        }

        let Some(keys) = self.keys.as_ref().filter(|keys| keys.is_filtered()) else {
            return Verdict::Passes;
        };
        let Ok(Body { value, tokens, previous }) = serde_json::from_slice(event.json()) else {
            return Verdict::Passes;
        };
        if keys.admits_tokens(&tokens) && value.is_none_or(|value| keys.admits_value(&value)) {
            return Verdict::Passes;
        }
        Verdict::Fails { previous }
    }
}

#[derive(PartialEq)]
enum Verdict {
    Passes,
    /// With the put that this event replaces, if it replaces one.
    Fails {
        previous: Option<Seq>,
    },
}

/// A place in the sequence of events, from which to read on.
pub struct Subscription {
    history: Arc<History>,
    changes: watch::Receiver<Seq>,
    filter: Filter,
    cursor: Seq,
    resting_until: Option<Instant>,
    /// Only while a filtered watch is among the events of version 1.
    old_puts: Option<OldPuts>,
}

impl Subscription {
    pub(crate) fn new(
        history: Arc<History>,
        after: Seq,
        filter: Filter,
        last_of_version_1: Seq,
    ) -> Result<Self, Error> {
        let subscribers = history.subscribers.fetch_add(1, Ordering::Relaxed) + 1;
        let changes = history.changes.subscribe();
        let is_filtered = filter.keys.as_ref().is_some_and(Selector::is_filtered);
        let old_puts =
            (is_filtered && after < last_of_version_1).then(|| OldPuts::new(last_of_version_1));
        let subscription =
            Self { history, changes, filter, cursor: after, resting_until: None, old_puts };
        Invalid::at_most(limits::SUBSCRIBERS, "subscribers on this server", subscribers)?;
        subscription.filter.keys.as_ref().map_or(Ok(()), Selector::check)?;
        subscription.check().map(|()| subscription)
    }

    /// The last event looked at. Resuming after it misses nothing, and it moves on even while no
    /// event passes the filter, which keeps a quiet subscriber ahead of retention.
    pub fn cursor(&self) -> Seq {
        self.cursor
    }

    /// Waits for the next events, of which there is at least one. Safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<Event>, Error> {
        loop {
            if let Some(end) = self.resting_until {
                sleep_until(end).await;
            }
            self.changes.mark_unchanged();
            self.check()?;
            self.recall_old_puts().await?;
            let Stretch { mut events, through } = self.scan(self.cursor).await?;
            let last_old = self.old_puts.as_ref().map_or(Seq(0), |old| old.last);
            let newer = events.split_off(events.partition_point(|event| event.seq <= last_old));
            let newer = self.filter_bodies(newer).await?;
            // This changes the subscription, so no wait may come before the cursor moves.
            let mut events = self.filter_old_events(events, through);
            events.extend(newer);
            let caught_up = through >= self.history.events.seq();
            self.resting_until =
                (caught_up && through > self.cursor).then(|| self.rest()).flatten();
            self.cursor = through;
            if !events.is_empty() {
                return Ok(events);
            }
            if caught_up {
                // The sender lives in the history that this subscription holds.
                let _ = self.changes.changed().await;
            } else {
                tokio::task::yield_now().await;
            }
        }
    }

    async fn filter_bodies(&self, events: Vec<Event>) -> Result<Vec<Event>, Error> {
        if self.filter.keys.is_none() {
            return Ok(events);
        }
        let mut passed = Vec::with_capacity(events.len());
        for event in events {
            match self.filter.judge_body(&event) {
                Verdict::Passes => passed.push(event),
                Verdict::Fails { previous: Some(put) } if self.may_have_passed(put).await? => {
                    passed.push(event.with_kind(UNMATCHED));
                }
                Verdict::Fails { .. } => {}
            }
        }
        Ok(passed)
    }

    /// History is asked, so that a subscriber needs no memory of its keys and can resume anywhere.
    async fn may_have_passed(&self, put: Seq) -> Result<bool, Error> {
        let events = self.history.events.clone();
        let found = match events.is_only_on_disk(put) {
            true => blocking(move || events.get(put)).await,
            false => events.get(put),
        };
        match found {
            Ok(event) => Ok(self.filter.judge_body(&event) == Verdict::Passes),
            Err(Error::Compacted { .. }) => Ok(true),
            Err(error) => Err(error),
        }
    }

    fn rest(&self) -> Option<Instant> {
        let rest = REST_PER_SUBSCRIBER * self.history.subscribers.load(Ordering::Relaxed) as u32;
        (rest >= SHORTEST_REST).then(|| Instant::now() + rest.min(LONGEST_REST))
    }

    async fn scan(&self, after: Seq) -> Result<Stretch, Error> {
        let events = &self.history.events;
        if let Some(stretch) = events.scan_recent(after, |event| self.filter.admits_header(event)) {
            return Ok(stretch);
        }
        let (events, filter) = (events.clone(), self.filter.clone());
        blocking(move || events.scan(after, |event| filter.admits_header(event))).await
    }

    fn check(&self) -> Result<(), Error> {
        if self.history.cut_off.load(Ordering::Acquire) {
            return Err(Error::CutOff);
        }
        let through = self.history.events.discarded();
        if self.cursor < through { Err(Error::Compacted { through }) } else { Ok(()) }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.history.subscribers.fetch_sub(1, Ordering::Relaxed);
    }
}
