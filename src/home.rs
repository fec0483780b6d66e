//! Directories of Forte's own, which only their owner can read: a cluster's, a server's, an agent's.
//!
//! A process claims its directory with a POSIX lock. The kernel drops that lock with the process,
//! children do not inherit it, and it names its holder, so no stale process id is ever signalled.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{FlockOperation, fcntl_lock},
    io::{Errno, retry_on_intr},
    process::{FlockType, Pid, PidfdFlags, Signal, fcntl_getlk, pidfd_open, pidfd_send_signal},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::error::{Error, Result};

/// The version of the settings files that this release writes.
const FORMAT: u32 = 1;
pub const LOCK_FILE: &str = "forte.lock";

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

#[derive(Debug, thiserror::Error)]
pub enum HomeError {
    #[error("{0} is in use by another forte process")]
    InUse(PathBuf),
    #[error("{0} cannot be read: {1}")]
    Malformed(PathBuf, serde_json::Error),
    #[error("{0} was written by a newer release of Forte; upgrade this one")]
    Newer(PathBuf),
}

#[derive(Serialize, serde::Deserialize)]
struct Versioned<T> {
    #[serde(default)]
    version: u32,
    #[serde(flatten)]
    settings: T,
}

impl Home {
    pub fn at(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        std::path::absolute(path).map(Self).map_err(Error::io(format!("find {path:?}")))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.join(name))
    }

    fn failed_to<E: Into<io::Error>>(&self, verb: &str, name: &str) -> impl FnOnce(E) -> Error {
        Error::io(format!("{verb} {}", self.join(name).display()))
    }

    pub fn create(&self) -> Result<()> {
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        made.and_then(|()| fs::set_permissions(&self.0, Permissions::from_mode(0o700)))
            .map_err(self.failed_to("create", ""))
    }

    /// The same, but a directory that holds the user's own files keeps its mode.
    pub fn create_unless_used(&self) -> Result<()> {
        let is_used = fs::read_dir(&self.0).is_ok_and(|mut entries| entries.next().is_some());
        if is_used { Ok(()) } else { self.create() }
    }

    /// Creates or empties a file.
    pub fn create_file(&self, name: &str) -> Result<File> {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        options.open(self.join(name)).map_err(self.failed_to("create", name))
    }

    pub fn save(&self, name: &str, settings: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string_pretty(&Versioned { version: FORMAT, settings });
        replace_file(
            &self.join(name),
            (text.map_err(self.failed_to("write", name))? + "\n").as_bytes(),
        )
    }

    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let path = self.join(name);
        let text = fs::read_to_string(&path).map_err(self.failed_to("read", name))?;
        match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
            Ok(Versioned { version: ..=FORMAT, settings }) => Ok(settings),
            Ok(_) => Err(HomeError::Newer(path).into()),
            Err(error) => Err(HomeError::Malformed(path, error).into()),
        }
    }

    /// Makes the directory this process's alone, for as long as the result is kept.
    pub fn claim(&self) -> Result<File> {
        self.lock(FlockOperation::NonBlockingLockExclusive)
    }

    /// The same, but waits for its turn.
    pub fn claim_in_turn(&self) -> Result<File> {
        self.lock(FlockOperation::LockExclusive)
    }

    fn lock(&self, how: FlockOperation) -> Result<File> {
        let file = self.create_file(LOCK_FILE)?;
        match fcntl_lock(&file, how) {
            Err(Errno::AGAIN | Errno::ACCESS) => Err(HomeError::InUse(self.0.clone()).into()),
            locked => locked.map(|()| file).map_err(self.failed_to("lock", LOCK_FILE)),
        }
    }

    /// The other process on this machine that has claimed the directory, if any has.
    pub fn holder(&self) -> Option<Pid> {
        let file = File::open(self.join(LOCK_FILE)).ok()?;
        fcntl_getlk(&file, &FlockType::WriteLock.into()).ok()??.pid
    }

    /// Ends that process with `signal`, or after `grace` with SIGKILL, and waits until it is gone.
    pub async fn evict(&self, signal: Signal, grace: Duration) -> Result<()> {
        let evict = async {
            let Some(pid) = self.holder() else { return Ok(()) };
            let process = Arc::new(pidfd_open(pid, PidfdFlags::empty())?);
            // Asked again, in case the id passed to another process before it was pinned.
            if self.holder() == Some(pid) {
                pidfd_send_signal(&process, signal)?;
                let watched = process.clone();
                let mut gone = tokio::task::spawn_blocking(move || {
                    retry_on_intr(|| poll(&mut [PollFd::new(&watched, PollFlags::IN)], None))
                });
                if tokio::time::timeout(grace, &mut gone).await.is_err() {
                    pidfd_send_signal(&process, Signal::KILL)?;
                    gone.await??;
                }
            }
            io::Result::Ok(())
        };
        match evict.await {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => Ok(()),
            outcome => outcome.map_err(self.failed_to("stop the process in", "")),
        }
    }
}

/// Replaces a file with one that only its owner can read: whole or not at all, and durably.
pub fn replace_file(path: &Path, contents: &[u8]) -> Result<()> {
    let replace = || -> io::Result<()> {
        let dir = std::path::absolute(path)?.with_file_name("");
        let mut draft = tempfile::NamedTempFile::new_in(&dir)?;
        draft.write_all(contents)?;
        draft.as_file().sync_data()?;
        draft.persist(path)?;
        File::open(dir)?.sync_all()
    };
    replace().map_err(Error::io(format!("write {}", path.display())))
}
