//! What a replica needs to start, and its timers.

use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use openraft::SnapshotPolicy;

use super::{OpenError, types::Endpoints};
use crate::{
    Version,
    net::{Dialer, ServerId},
    segment::disk::{self, At},
};

/// How to run one member.
#[derive(Clone, Debug)]
pub struct Config {
    /// This server.
    pub id: ServerId,
    /// The server's data directory. The replica locks it, and keeps its files under `raft/`.
    pub dir: PathBuf,
    /// Reaches the other members.
    pub dialer: Dialer,
    /// The first members, the same on each of them; read only while `dir` is new. Empty for a
    /// server that waits to be added to a running cluster.
    pub bootstrap: Endpoints,
    /// How long a proposal or read waits for a majority.
    pub patience: Duration,
    /// How much log is applied before a snapshot, unless the last snapshot is larger than this.
    pub snapshot_after_bytes: u64,
    /// The newest cluster version that this server supports. Only tests change it.
    pub(crate) newest_version: Version,
    lock: Arc<OnceLock<File>>,
}

impl Config {
    /// A configuration with the default patience and snapshot size.
    pub fn new(
        id: ServerId,
        dir: impl Into<PathBuf>,
        dialer: Dialer,
        bootstrap: Endpoints,
    ) -> Self {
        Self {
            id,
            dir: dir.into(),
            dialer,
            bootstrap,
            patience: Duration::from_secs(5),
            snapshot_after_bytes: 32 << 20,
            newest_version: Version::NEWEST,
            lock: Arc::default(),
        }
    }

    /// Creates and locks the data directory, unless this configuration already has. The lock is
    /// held until the replica has stopped and every clone of the configuration is dropped.
    pub fn lock(&self) -> Result<(), OpenError> {
        if self.lock.get().is_none() {
            let file = lock(&self.dir)?;
            self.lock.get_or_init(|| file);
        }
        Ok(())
    }

    pub(super) fn raft_dir(&self) -> PathBuf {
        raft_dir(&self.dir)
    }
}

pub fn raft_dir(data_dir: &Path) -> PathBuf {
    data_dir.join("raft")
}

pub fn lock(data_dir: &Path) -> Result<File, OpenError> {
    let dir = raft_dir(data_dir);
    disk::create_dir(&dir)?;
    let file = File::open(&dir).at(&dir)?;
    // A killed server closes its port a moment before it lets go of its lock.
    for _ in 0..50 {
        match file.try_lock() {
            Ok(()) => {
                disk::remove_staged(&dir)?;
                return Ok(file);
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(error)) => Err(error).at(&dir)?,
        }
    }
    Err(OpenError::Locked(data_dir.to_owned()))
}

pub fn for_openraft() -> openraft::Config {
    openraft::Config {
        // Followers wait out a lease of the maximum and then a timeout in this range, so a silent
        // leader is replaced after 400 to 500 ms, by which time it has missed eight heartbeats.
        heartbeat_interval: 50,
        election_timeout_min: 150,
        election_timeout_max: 250,
        enable_pre_vote: Some(true),
        backoff: Some("10ms 20ms ...100ms".into()),
        // The monitor snapshots and purges by bytes; openraft could only count entries.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        max_payload_entries: 4096,
        // Without this, a follower that dropped a tail which it took for torn could never catch up.
        allow_log_reversion: Some(true),
        ..openraft::Config::default()
    }
}
