//! The replicated state: the [`Machine`] trait, and what drives it for openraft.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
};
use parking_lot::Mutex;
use tokio::{sync::watch, task::spawn_blocking};

use super::{
    metrics::Metrics,
    snapshot::{self, Body, Header, format},
    stored::Position,
    types::{Entry, LogId, Snapshot, SnapshotMeta, StoredMembership, Types, entry_bytes},
};
use crate::{
    Version,
    segment::disk::{At, Staged},
};

/// How long applying a backlog may keep the runtime from heartbeats.
const TIME_SLICE: Duration = Duration::from_millis(2);

/// How far behind this server another may be, in entries, and still be compared with it.
const CHECKSUMS_KEPT: usize = 4096;

/// Writes a machine's state as it was when [`Machine::snapshot`] was called.
pub type StateWriter = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + Send>;

/// A deterministic state machine. It starts empty, is restored from the latest snapshot if there
/// is one, and is then given the later commands, again after every restart.
///
/// A machine may keep a history of its own on disk. Snapshots refer to it without copying it, and
/// it travels only to a server that lacks it.
pub trait Machine: Send + Sync + 'static {
    /// Applies committed commands, on the runtime, and says how many bytes of history they made.
    /// An error stops the replica.
    fn apply(&self, commands: &[Bytes]) -> io::Result<u64>;

    /// A checksum of all that it has done, which must be the same on every replica, if it has one.
    fn checksum(&self) -> Option<u32>;

    /// The newest cluster version that it supports.
    fn newest_version(&self) -> Version;

    /// Captures the state cheaply, between applies. The writer runs on a blocking thread, and must
    /// sync any history that the state refers to. If it fails, a later snapshot is tried.
    fn snapshot(&self) -> StateWriter;

    /// Replaces the state, between applies. May block.
    fn restore(&self, from: &mut dyn Read) -> io::Result<()>;

    /// Writes the history, at least up to the latest snapshot, while applies go on. May block.
    fn export_history(&self, to: &mut dyn Write) -> io::Result<()>;

    /// Durably replaces the history, just before a [`restore`](Self::restore). May block.
    fn import_history(&self, from: &mut dyn Read) -> io::Result<()>;
}

/// Drives a [`Machine`] and keeps its snapshot. Clones share everything.
#[derive(Clone)]
pub struct Applier(Arc<Shared>);

struct Shared {
    machine: Arc<dyn Machine>,
    path: PathBuf,
    metrics: Metrics,
    /// Held while the machine changes or is captured, so that it agrees with `applied`.
    turn: Mutex<()>,
    applied: watch::Sender<Header>,
    /// The index of each recent entry, and the machine's checksum after it.
    checksums: Mutex<VecDeque<(u64, u32)>>,
    /// Where the `snapshot` file stands. Held while that file is replaced or loaded.
    saved: Mutex<Option<Position>>,
    saved_bytes: AtomicU64,
    unsaved_bytes: AtomicU64,
}

impl Applier {
    /// Restores `machine` from the snapshot in `raft_dir`, if there is one. Blocks.
    pub fn open(machine: Arc<dyn Machine>, raft_dir: &Path, metrics: Metrics) -> io::Result<Self> {
        let applier = Self(Arc::new(Shared {
            machine,
            path: snapshot::path(raft_dir),
            metrics,
            turn: Mutex::default(),
            applied: watch::Sender::default(),
            checksums: Mutex::default(),
            saved: Mutex::default(),
            saved_bytes: AtomicU64::default(),
            unsaved_bytes: AtomicU64::default(),
        }));
        if applier.path().try_exists().at(applier.path())? {
            applier.load(&mut applier.0.saved.lock())?;
        }
        Ok(applier)
    }

    /// The `snapshot` file.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Where the machine stands. Do not hold on to it: applying waits.
    pub fn applied(&self) -> watch::Ref<'_, Header> {
        self.0.applied.borrow()
    }

    pub fn applied_index(&self) -> u64 {
        self.applied().last.map_or(0, |last| last.index)
    }

    pub fn newest_version(&self) -> Version {
        self.0.machine.newest_version()
    }

    /// The machine's checksum just after an entry, if that was applied lately.
    pub fn checksum_at(&self, index: u64) -> Option<u32> {
        let checksums = self.0.checksums.lock();
        let found = checksums.binary_search_by_key(&index, |(index, _)| *index).ok()?;
        Some(checksums[found].1)
    }

    fn record_checksum(&self, index: u64) {
        let Some(checksum) = self.0.machine.checksum() else { return };
        let mut checksums = self.0.checksums.lock();
        if checksums.len() == CHECKSUMS_KEPT {
            checksums.pop_front();
        }
        checksums.push_back((index, checksum));
    }

    pub async fn wait_for(&self, index: u64) {
        let reached = |applied: &Header| applied.last.is_some_and(|last| last.index >= index);
        self.0.applied.subscribe().wait_for(reached).await.ok();
    }

    /// Waiting for as much log as the last snapshot's size keeps the cost per write constant.
    pub fn is_snapshot_due(&self, after_bytes: u64) -> bool {
        self.0.unsaved_bytes.load(Relaxed) >= after_bytes.max(self.0.saved_bytes.load(Relaxed))
    }

    /// Writes a snapshot of the present state. Blocks.
    pub fn write_snapshot(&self, to: &mut dyn Write) -> io::Result<Header> {
        let (header, state) = {
            let _turn = self.0.turn.lock();
            (self.applied().clone(), self.0.machine.snapshot())
        };
        header.write(to)?;
        format::write_section(to, state)?;
        Ok(header)
    }

    /// Writes the section that makes a snapshot an archive. Blocks.
    pub fn write_history(&self, to: &mut dyn Write) -> io::Result<()> {
        format::write_section(to, |to| self.0.machine.export_history(to))
    }

    fn save(&self) -> io::Result<Header> {
        let covered_bytes = self.0.unsaved_bytes.load(Relaxed);
        let staged = Staged::new(self.path())?;
        let header = self.write_snapshot(&mut staged.file())?;
        let bytes = staged.file().metadata()?.len();
        staged.file().sync_all()?;
        let mut saved = self.0.saved.lock();
        // The leader may have sent a newer one meanwhile.
        if header.last >= *saved {
            staged.publish()?;
            *saved = header.last;
            self.0.saved_bytes.store(bytes, Relaxed);
            self.0.unsaved_bytes.fetch_sub(covered_bytes, Relaxed);
            self.0.metrics.snapshots.inc();
        }
        Ok(header)
    }

    fn install(&self, body: Body) -> io::Result<()> {
        let staged = match body {
            Body::Received(staged) => staged,
            Body::Stored(mut file) => {
                let staged = Staged::new(self.path())?;
                io::copy(&mut file, &mut staged.file())?;
                staged
            }
            Body::Omitted => return Err(io::ErrorKind::InvalidInput.into()),
        };
        let mut saved = self.0.saved.lock();
        staged.publish()?;
        self.load(&mut saved)
    }

    fn load(&self, saved: &mut Option<Position>) -> io::Result<()> {
        let (Shared { machine, .. }, path) = (&*self.0, self.path());
        let _turn = self.0.turn.lock();
        let file = File::options().read(true).write(true).open(path).at(path)?;
        let (_, mut sections) = Header::read(&file, path)?;
        sections.skip()?;
        let bytes = sections.offset();
        if sections.has_more()? {
            sections.section(|from| machine.import_history(from))?;
            file.set_len(bytes).and_then(|()| file.sync_all()).at(path)?;
        }
        let (header, mut sections) = Header::read(&file, path)?;
        sections.section(|from| machine.restore(from))?;
        header.last.inspect(|last| self.record_checksum(last.index));
        *saved = header.last;
        self.0.saved_bytes.store(bytes, Relaxed);
        self.0.applied.send_replace(header);
        Ok(())
    }

    fn current(&self) -> io::Result<Option<Snapshot>> {
        let saved = self.0.saved.lock();
        if saved.is_none() {
            return Ok(None);
        }
        let file = File::open(self.path()).at(self.path())?;
        let meta = Header::read(&file, self.path())?.0.meta()?;
        Ok(Some(Snapshot { meta, snapshot: Body::Stored(file) }))
    }

    fn apply_entry(&self, entry: &Entry) -> io::Result<()> {
        let _turn = self.0.turn.lock();
        let history_bytes = match &entry.payload {
            EntryPayload::Normal(commands) => self.0.machine.apply(&commands.0)?,
            _ => 0,
        };
        self.record_checksum(entry.log_id.index);
        // A restart has to read the one and make the other again.
        self.0.unsaved_bytes.fetch_add(history_bytes.max(entry_bytes(entry) as u64), Relaxed);
        self.0.applied.send_modify(|applied| {
            applied.last = Some(entry.log_id.into());
            if let EntryPayload::Membership(membership) = &entry.payload {
                applied.set_members(membership.into(), applied.last);
            }
        });
        Ok(())
    }

    async fn off_runtime<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let applier = self.clone();
        spawn_blocking(move || work(&applier)).await?
    }
}

impl RaftStateMachine<Types> for Applier {
    type SnapshotData = Body;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let meta = self.applied().meta()?;
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut slice_started = Instant::now();
        while let Some((entry, responder)) = entries.try_next().await? {
            if slice_started.elapsed() > TIME_SLICE {
                tokio::task::yield_now().await;
                slice_started = Instant::now();
            }
            self.apply_entry(&entry)?;
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, body: Body) -> io::Result<()> {
        self.off_runtime(|applier| applier.install(body)).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        self.off_runtime(Self::current).await
    }
}

impl RaftSnapshotBuilder<Types> for Applier {
    type SnapshotData = Body;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        // An error would stop the replica, though the log still has everything. A snapshot of
        // nothing is merely ignored.
        let header = self.off_runtime(Self::save).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot write a snapshot; keeping the log");
            Header::default()
        });
        Ok(Snapshot { meta: header.meta()?, snapshot: Body::Omitted })
    }
}
