//! One stream over all the spools of a job: its nodes, its attempts and its children.
//!
//! Each spool is a lane with one call in flight, so each keeps its order and none starves another.
//! An attempt's lanes start when those of the attempt before have ended.

mod lane;
mod outline;

use std::collections::{BTreeMap, BTreeSet};

use forte_statemachine::{Attempt, Job, JobId, NodeName, RankSet, RunId, Time};
use futures_util::{
    FutureExt, Stream, StreamExt,
    future::{BoxFuture, join_all},
    stream::FuturesUnordered,
};
use tokio::sync::watch;
use uuid::Uuid;

pub(super) use self::outline::{Expected, Outline};
use self::{
    lane::{Holder, Lane, Next},
    outline::Version,
};
use super::{Batch, Cursor, Entry, Origin};
use crate::{
    Error, Runtime,
    node::{Call, Hold, Request},
};

/// What to read.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// Only these ranks, and nothing from child jobs.
    pub ranks: Option<RankSet>,
    /// Go on until the job has ended, rather than stop at what has been written so far.
    pub follow: bool,
    /// Have the nodes keep what this reader has yet to receive.
    pub attach: bool,
    /// Where to start.
    pub cursor: Cursor,
    /// Skip all but about this many bytes of each spool that the cursor has not been in.
    pub tail: Option<u64>,
}

/// An attached reader that is somewhere else. Only its cursor says what it has received, so a
/// stream for it stalls after [`HOLD_WINDOW_BYTES`](super::HOLD_WINDOW_BYTES) from one spool.
pub type RemoteReader = Uuid;

/// The output of `job`, for a reader in this process.
pub fn read(
    runtime: Runtime,
    job: JobId,
    query: Query,
) -> impl Stream<Item = Result<Batch, Error>> + Send {
    let holder = query.attach.then(|| Holder { reader: Uuid::new_v4(), remote: false });
    Reader::new(runtime, job, query, holder).into_stream()
}

/// The output of `job`, to be passed on to `reader` if that is attached.
pub fn relay(
    runtime: Runtime,
    job: JobId,
    query: Query,
    reader: Option<RemoteReader>,
) -> impl Stream<Item = Result<Batch, Error>> + Send {
    let holder = reader.map(|reader| Holder { reader, remote: true });
    Reader::new(runtime, job, query, holder).into_stream()
}

/// Tells the nodes of `job` that `reader` is still there, at `cursor`.
pub async fn keep_hold(runtime: &Runtime, job: JobId, reader: RemoteReader, cursor: &Cursor) {
    let (mut jobs, mut calls) = (vec![job], Vec::new());
    while let Some(job) = jobs.pop() {
        // Without a quorum there is no barrier, and that is when a reader most needs its hold.
        let outline = match runtime.view(|state| state.job(job).map(Outline::of)) {
            Some(live) => Ok(live),
            None => runtime.job(job, Outline::of).await,
        };
        let Ok(outline) = outline else { continue };
        jobs.extend(outline.children);
        for (origin, _) in outline.spools {
            let Some(offset) = cursor.offset(&origin) else { continue };
            let call = Call {
                run: origin.run(),
                over: false,
                request: Request::Hold(Hold { reader, offset }),
            };
            calls.push(async move { runtime.call(&origin.node, call).await });
        }
    }
    // A node that is out of reach is not counting the reader's silence either.
    join_all(calls).await;
}

/// When a node was lost, if it still is.
pub(super) fn lost_since(runtime: &Runtime, node: &NodeName) -> Option<Time> {
    runtime.view(|state| Some(state.node(node.as_str()).filter(|node| node.lost)?.since))
}

enum Progress {
    Outlined(Result<(Outline, Option<Watch>), Error>),
    Read(Box<Lane>, Batch, Next),
}

type Watch = BoxFuture<'static, Progress>;

struct Reader {
    runtime: Runtime,
    job: JobId,
    query: Query,
    holder: Option<Holder>,
    pending: FuturesUnordered<BoxFuture<'static, Progress>>,
    jobs: BTreeSet<JobId>,
    /// Spools that have been seen, and those of them that wait for an earlier attempt's.
    seen: BTreeMap<Origin, watch::Sender<Expected>>,
    waiting: BTreeSet<Origin>,
    /// The number of lanes being read, for each run that has any.
    reading: BTreeMap<RunId, usize>,
}

impl Reader {
    fn new(runtime: Runtime, job: JobId, query: Query, holder: Option<Holder>) -> Self {
        let (pending, jobs, seen, waiting, reading) = Default::default();
        let mut reader =
            Self { runtime, job, query, holder, pending, jobs, seen, waiting, reading };
        reader.include(job);
        reader
    }

    fn into_stream(self) -> impl Stream<Item = Result<Batch, Error>> + Send {
        futures_util::stream::try_unfold(self, |mut reader| async move {
            Ok(reader.next().await?.map(|batch| (batch, reader)))
        })
    }

    async fn next(&mut self) -> Result<Option<Batch>, Error> {
        while let Some(progress) = self.pending.next().await {
            match progress {
                Progress::Outlined(outlined) => {
                    let (outline, watch) = outlined?;
                    self.pending.extend(watch.filter(|_| self.query.follow));
                    self.take_in(outline);
                }
                Progress::Read(lane, mut batch, next) => {
                    if let Some(ranks) = &self.query.ranks {
                        self.keep_only(ranks, &mut batch, &lane.expected.borrow());
                    }
                    if next == Next::More {
                        self.pending.push(lane.step().boxed());
                    } else {
                        self.finish_lane(lane.origin.run());
                    }
                    return Ok(Some(batch));
                }
            }
        }
        Ok(None)
    }

    fn keep_only(&self, ranks: &RankSet, batch: &mut Batch, expected: &Expected) {
        let is_own = batch.origin.job == self.job;
        let may_have_them = expected.ranks.as_ref().is_none_or(|there| !there.is_disjoint(ranks));
        batch.entries.retain(|entry| match entry {
            Entry::Text(text) => is_own && (text.is_remark || ranks.contains(text.rank)),
            Entry::Gap(_) => is_own && may_have_them,
        });
    }

    fn include(&mut self, job: JobId) {
        if self.jobs.insert(job) {
            self.pending.push(watch_outline(self.runtime.clone(), job, None));
        }
    }

    fn take_in(&mut self, Outline { spools, children, .. }: Outline) {
        // Children are read even when filtered out, or they would be held back for this reader.
        children.into_iter().for_each(|child| self.include(child));
        for (origin, expected) in spools {
            if let Some(known) = self.seen.get(&origin) {
                known.send_replace(expected);
            } else if self.query.cursor.offset(&origin).is_some() {
                self.seen.insert(origin.clone(), watch::Sender::new(expected));
                self.waiting.insert(origin);
            }
        }
        self.start_lanes();
    }

    fn finish_lane(&mut self, run: RunId) {
        self.reading.entry(run).and_modify(|lanes| *lanes -= 1);
        if self.reading.get(&run) == Some(&0) {
            self.reading.remove(&run);
            self.start_lanes();
        }
    }

    fn start_lanes(&mut self) {
        for origin in std::mem::take(&mut self.waiting) {
            let run = origin.run();
            if self.reading.range(RunId { attempt: Attempt(0), ..run }..run).next().is_some() {
                self.waiting.insert(origin);
                continue;
            }
            let Some(expected) = self.seen.get(&origin).map(watch::Sender::subscribe) else {
                continue;
            };
            *self.reading.entry(run).or_default() += 1;
            let offset = self.query.cursor.offset(&origin).unwrap_or_default();
            let lane = Lane {
                runtime: self.runtime.clone(),
                origin,
                offset,
                follow: self.query.follow,
                until: None,
                tail: self.query.tail.filter(|_| offset == 0),
                hold: self.holder.map(|holder| (holder, offset)),
                expected,
            };
            self.pending.push(Box::new(lane).step().boxed());
        }
    }
}

/// Outlines `job` once it differs from `known`, with a watch for its next change.
fn watch_outline(runtime: Runtime, job: JobId, known: Option<Version>) -> Watch {
    Box::pin(async move {
        let changed = |job: &Job| {
            let version = Some(Outline::version(job));
            (version != known).then(|| (Outline::of(job), version))
        };
        Progress::Outlined(runtime.until(job, changed).await.map(|(outline, version)| {
            let next = (!outline.has_ended).then(|| watch_outline(runtime.clone(), job, version));
            (outline, next)
        }))
    })
}
