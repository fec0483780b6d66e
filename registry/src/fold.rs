//! The replicated state, and the commands of which it is the fold.
//!
//! Nothing here reads a clock or does I/O. A command whose request id is still remembered is
//! skipped, so the layers below may deliver one any number of times.

use std::{io, sync::Arc};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use uuid::Uuid;

use crate::{
    Apply, Caller, Entry, Error, Projection, Rejection, Seq, Store, Version, Write, Written,
    encoding, window::Window,
};

// These sizes decide which commands are skipped, so they are part of what a log means. Facts
// have a window of their own, which no amount of key traffic can flush.
const FACTS_REMEMBERED: u64 = 1 << 17;
const WRITES_REMEMBERED: u64 = 1 << 18;
const REMOVED_BYTES_REMEMBERED: u64 = 16 << 20;

/// One entry of the log.
#[derive(Serialize, Deserialize)]
pub(crate) struct Command<F> {
    #[serde(rename = "id")]
    pub request: Uuid,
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
    /// A write, its caller, and a checksum that tells a retry from a reused request id.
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
    facts: Window<P::Reply>,
    writes: Window<(u32, Result<Written, Box<Rejection>>)>,
    removed: Window<Arc<Entry>>,
}

impl<P: Projection> Default for State<P> {
    fn default() -> Self {
        Self {
            projection: P::default(),
            store: Store::default(),
            discarded: Seq::default(),
            facts: Window::default(),
            writes: Window::default(),
            removed: Window::default(),
        }
    }
}

impl<P: Projection> State<P> {
    pub fn apply(&mut self, version: Version, Command { request, time, action }: Command<P::Fact>) {
        self.store.journal.raise_version(version);
        self.store.advance(time);
        match action {
            Action::Fact(fact) if self.facts.get(request).is_none() => {
                let reply = self.projection.apply(fact, &mut Apply(&mut self.store));
                self.facts.insert(request, reply, 1, FACTS_REMEMBERED);
            }
            Action::Write(write, caller, checksum) if self.writes.get(request).is_none() => {
                let mut reply = self.write(write, caller).map_err(Box::new);
                if let Some(entry) = reply.as_mut().ok().and_then(|written| written.removed.take())
                {
                    let bytes = entry.bytes();
                    self.removed.insert(request, entry, bytes, REMOVED_BYTES_REMEMBERED);
                }
                let weight = 1 + reply.as_ref().map_or(0, |written| written.counters.len() / 8);
                self.writes.insert(request, (checksum, reply), weight, WRITES_REMEMBERED);
            }
            Action::Discard(through) => {
                self.discarded = self.discarded.max(through.min(self.store.seq()));
            }
            Action::Fact(_) | Action::Write(..) | Action::Tick => {}
        }
    }

    fn write(&mut self, write: Write, caller: Option<Caller>) -> Result<Written, Rejection> {
        if let Some(Caller { job, attempt }) = caller.filter(|it| !self.projection.admits(it)) {
            return Err(Rejection::StaleCaller { job, attempt });
        }
        self.store.apply(write, &|job, gate| self.projection.has_opened(job, gate))
    }

    /// The reply to a fact that has been applied.
    pub fn reply(&self, request: Uuid) -> Result<P::Reply, Error> {
        self.facts.get(request).cloned().ok_or(Error::ReplyForgotten)
    }

    /// The reply to a write that has been applied.
    pub fn written(&self, request: Uuid, checksum: u32) -> Result<Written, Error> {
        match self.writes.get(request).ok_or(Error::ReplyForgotten)? {
            (first, _) if *first != checksum => Err(Rejection::RequestReused.into()),
            (_, Err(rejection)) => Err(Rejection::clone(rejection).into()),
            (_, Ok(written)) if written.deleted == 0 => Ok(written.clone()),
            (_, Ok(written)) => {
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
            facts: self.facts.frozen(),
            writes: self.writes.frozen(),
            removed: self.removed.frozen(),
        }
    }

    /// Makes a deserialized state usable.
    pub fn thaw(&mut self) {
        self.facts.thaw();
        self.writes.thaw();
        self.removed.thaw();
    }
}
