//! The replicated state, and the commands of which it is the fold.
//!
//! Nothing here reads a clock or does I/O. A command that may have been applied before is
//! skipped, so the layers below may deliver one any number of times.

use std::{io, mem, sync::Arc};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use uuid::Uuid;

use crate::{
    Apply, Caller, Entry, Error, LogPosition, Projection, Rejection, Seq, Store, Version, Write,
    Written, encoding,
    replies::{Capacity, Guard, Replies},
    window::Window,
};

// These sizes decide which commands are skipped, so they are part of what a log means. Facts
// have room of their own, which no amount of writes can take.
const FACTS_REMEMBERED: Capacity = Capacity { dated: 1 << 17, keyed: 1 << 20 };
const WRITES_REMEMBERED: Capacity = Capacity { dated: 1 << 18, keyed: 1 << 20 };
const REMOVED_BYTES_REMEMBERED: u64 = 16 << 20;

type WriteReply = Result<Written, Box<Rejection>>;

/// One entry of the log.
#[derive(Serialize, Deserialize)]
pub(crate) struct Command<F> {
    #[serde(rename = "id")]
    pub request: Uuid,
    /// Every fact and write has one, except in version 1.
    #[serde(rename = "if", default, skip_serializing_if = "Option::is_none")]
    pub guard: Option<Guard>,
    #[serde(rename = "at")]
    pub time: u64,
    #[serde(rename = "do")]
    pub action: Action<F>,
}

impl<F: Serialize + DeserializeOwned> Command<F> {
    /// The form in which it is logged.
    pub fn encode(&self, version: Version) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(512);
        encoding::write_versioned(&mut bytes, version, self)?;
        Ok(bytes)
    }

    /// Reads a command and its version, for a server that supports versions up to `newest`.
    pub fn decode(mut bytes: &[u8], newest: Version) -> io::Result<(Version, Self)> {
        let version = encoding::read_version(&mut bytes, newest)?;
        let command = rmp_serde::from_slice(bytes).map_err(|error| {
            io::Error::other(format!(
                "the log holds an entry that this Forte does not understand ({error}); \
                 start this server with the same release as the others"
            ))
        })?;
        Ok((version, command))
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Action<F> {
    /// A fact for the projection.
    Fact(F),
    /// A write, its caller, and in version 1 its checksum.
    Write(Write, Option<Caller>, u32),
    /// Only moves the clock on, so that leases expire in an idle registry, or raises the version.
    Tick,
    /// Discards history up to and including this event.
    Discard(Seq),
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub(crate) struct State<P: Projection> {
    pub projection: P,
    pub store: Store,
    /// The last event that retention has discarded.
    pub discarded: Seq,
    #[serde(default)]
    fact_replies: Replies<P::Reply>,
    #[serde(default)]
    write_replies: Replies<WriteReply>,
    /// What version 1 remembers. These two are emptied when it ends.
    facts: Window<P::Reply>,
    writes: Window<(u32, WriteReply)>,
    removed: Window<Arc<Entry>>,
}

impl<P: Projection> Default for State<P> {
    fn default() -> Self {
        Self {
            projection: P::default(),
            store: Store::default(),
            discarded: Seq::default(),
            fact_replies: Replies::default(),
            write_replies: Replies::default(),
            facts: Window::default(),
            writes: Window::default(),
            removed: Window::default(),
        }
    }
}

impl<P: Projection> State<P> {
    pub fn apply(&mut self, version: Version, command: Command<P::Fact>) {
        let Command { request, guard, time, action } = command;
        let was_version_1 = self.store.version() == Version::V1;
        self.store.journal.raise_version(version);
        self.store.advance(time);
        let now = self.store.journal.position.time;
        if was_version_1 && version > Version::V1 {
            self.adopt_replies_of_version_1(now);
            // A counter such as 3.0 meets a condition only from now on.
            self.store.judge_all_counters();
        }
        if !guard.is_none_or(|guard| self.admit_list(guard, now)) {
            return;
        }

        let Self { projection, store, removed, .. } = self;
        match action {
            Action::Fact(fact) => {
                let apply = || (projection.apply(fact, &mut Apply(store)), 1);
                if let Some(guard) = guard {
                    self.fact_replies.apply_once((request, guard), now, FACTS_REMEMBERED, apply);
                } else if self.facts.get(request).is_none() {
                    let (reply, weight) = apply();
                    self.facts.insert(request, reply, weight, FACTS_REMEMBERED.dated);
                }
            }
            Action::Write(write, caller, checksum) => {
                let apply = || {
                    let mut reply = apply_write(projection, store, write, caller).map_err(Box::new);
                    if let Some(entry) = reply.as_mut().ok().and_then(|it| it.removed.take()) {
                        let bytes = entry.bytes();
                        removed.insert(request, entry, bytes, REMOVED_BYTES_REMEMBERED);
                    }
                    let weight = 1 + reply.as_ref().map_or(0, |written| written.counters.len() / 8);
                    (reply, weight)
                };
                if let Some(guard) = guard {
                    self.write_replies.apply_once((request, guard), now, WRITES_REMEMBERED, apply);
                } else if self.writes.get(request).is_none() {
                    let (reply, weight) = apply();
                    self.writes.insert(request, (checksum, reply), weight, WRITES_REMEMBERED.dated);
                }
            }
            Action::Discard(through) => {
                self.discarded = self.discarded.max(through.min(self.store.seq()));
            }
            Action::Tick => {}
        }
    }

    /// Remembers the list that a write came in, if any. It is false if the write must be skipped,
    /// as when another list has used the id.
    fn admit_list(&mut self, guard: Guard, now: u64) -> bool {
        let Some((list, guard)) = guard.of_list() else { return true };
        let no_change = || (Ok(Written::default()), 1);
        self.write_replies.apply_once((list, guard), now, WRITES_REMEMBERED, no_change);
        self.write_replies.get(list, guard).is_ok()
    }

    /// A request from before the upgrade may be repeated after it.
    fn adopt_replies_of_version_1(&mut self, now: u64) {
        let (mut facts, mut writes) = (mem::take(&mut self.facts), mem::take(&mut self.writes));
        while let Some((request, reply)) = facts.evict_oldest() {
            self.fact_replies.adopt(request, now, None, reply);
        }
        while let Some((request, (checksum, reply))) = writes.evict_oldest() {
            self.write_replies.adopt(request, now, Some(checksum), reply);
        }
    }

    /// The date of a request that begins now.
    pub fn position(&self) -> LogPosition {
        LogPosition { facts: self.fact_replies.position(), writes: self.write_replies.position() }
    }

    /// The reply to a fact that has been folded.
    pub fn reply(&self, request: Uuid, guard: Guard) -> Result<P::Reply, Error> {
        self.fact_replies.get(request, guard).cloned()
    }

    /// The reply to a write that has been folded.
    pub fn written(&self, request: Uuid, guard: Guard) -> Result<Written, Error> {
        let list = guard.of_list().map(|(list, guard)| self.write_replies.get(list, guard));
        if let Some(Err(reused @ Error::Rejected(_))) = list {
            return Err(reused);
        }
        match self.write_replies.get(request, guard)? {
            Err(rejection) => Err(Rejection::clone(rejection).into()),
            Ok(written) if written.deleted == 0 => Ok(written.clone()),
            Ok(written) => {
                Ok(Written { removed: self.removed.get(request).cloned(), ..written.clone() })
            }
        }
    }

    /// A cheap copy that is good only for serializing.
    pub fn frozen(&self) -> Self {
        Self {
            projection: self.projection.clone(),
            store: self.store.clone(),
            discarded: self.discarded,
            fact_replies: self.fact_replies.frozen(),
            write_replies: self.write_replies.frozen(),
            facts: self.facts.frozen(),
            writes: self.writes.frozen(),
            removed: self.removed.frozen(),
        }
    }

    /// Makes a deserialized state usable.
    pub fn thaw(&mut self) {
        self.fact_replies.thaw();
        self.write_replies.thaw();
        self.facts.thaw();
        self.writes.thaw();
        self.removed.thaw();
    }
}

fn apply_write(
    projection: &impl Projection,
    store: &mut Store,
    write: Write,
    caller: Option<Caller>,
) -> Result<Written, Rejection> {
    if let Some(Caller { job, attempt }) = caller.filter(|it| !projection.admits(it)) {
        return Err(Rejection::StaleCaller { job, attempt });
    }
    store.apply(write, &|job, gate| projection.has_opened(job, gate))
}
