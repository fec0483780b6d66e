//! Directories of Forte's own, which only their owner can read: a cluster's, a server's, an agent's.
//!
//! A process claims its directory with a POSIX lock. The kernel drops that lock with the process,
//! children do not inherit it, and it names its holder, so no stale process id is ever signalled.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use forte_launcher::system::lock_refused;
use rustix::{
    fs::{FlockOperation, fcntl_lock, flock},
    io::Errno,
    process::{Flock, FlockType, Pid, Signal, fcntl_getlk, kill_process},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};

/// The version of the settings files that this release writes.
const FORMAT: u32 = 1;
pub const LOCK_FILE: &str = "forte.lock";

/// How long a killed process may take to go, as when it is stuck on a dead file server.
const KILL_PATIENCE: Duration = Duration::from_secs(60);
/// The longest time between two looks at a process that is stopping.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

#[derive(Debug, thiserror::Error)]
pub enum HomeError {
    #[error("{0} is in use by another forte process")]
    InUse(PathBuf),
    #[error(
        "{0} is in use by a process in another PID namespace or on another machine; \
         run this command where the cluster was started"
    )]
    OutOfReach(PathBuf),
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
            locked => locked.map(|()| file).map_err(|errno| self.no_locks("fcntl", errno)),
        }
    }

    fn no_locks(&self, call: &str, errno: Errno) -> Error {
        self.failed_to("lock files in", "")(lock_refused(call, errno.into()))
    }

    /// Checks that servers and agents could take every kind of lock that they use here.
    pub fn check_locks(&self) -> Result<()> {
        // With a name, since many file systems and sandboxes refuse O_TMPFILE.
        let file =
            tempfile::NamedTempFile::new_in(&self.0).map_err(self.failed_to("write in", ""))?;
        let operations = [FlockOperation::NonBlockingLockExclusive, FlockOperation::LockExclusive];
        let tested = fcntl_getlk(&file, &FlockType::WriteLock.into());
        let locked =
            tested.and_then(|_| operations.into_iter().try_for_each(|how| fcntl_lock(&file, how)));
        // On NFS the two kinds of lock are one, and would be in each other's way.
        let unlocked = locked.and_then(|()| fcntl_lock(&file, FlockOperation::NonBlockingUnlock));
        unlocked.map_err(|errno| self.no_locks("fcntl", errno))?;
        flock(file, operations[0]).map_err(|errno| self.no_locks("flock", errno))
    }

    /// The lock that another process has on the directory, if any has.
    fn foreign_lock(&self) -> Result<Option<Flock>> {
        let file = match File::open(self.join(LOCK_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(self.failed_to("open", LOCK_FILE))?,
        };
        fcntl_getlk(&file, &FlockType::WriteLock.into())
            .map_err(|errno| self.no_locks("fcntl", errno))
    }

    /// The other process that has claimed the directory, if any has.
    pub fn holder(&self) -> Result<Option<Pid>> {
        let out_of_reach = || HomeError::OutOfReach(self.0.clone()).into();
        self.foreign_lock()?.map(|lock| lock.pid.ok_or_else(out_of_reach)).transpose()
    }

    /// Ends that process with `signal`, or after `grace` with SIGKILL, and waits until it is gone.
    pub async fn evict(&self, signal: Signal, grace: Duration) -> Result<()> {
        let Some(pid) = self.holder()? else { return Ok(()) };
        for (signal, patience) in [(signal, grace), (Signal::KILL, KILL_PATIENCE)] {
            // It held the lock an instant ago, so its id has not passed to another process.
            match kill_process(pid, signal) {
                Ok(()) | Err(Errno::SRCH) => {}
                Err(errno) => return Err(self.failed_to("kill the process in", "")(errno)),
            }
            let begun = Instant::now();
            while begun.elapsed() < patience {
                sleep((begun.elapsed() / 8).min(LONGEST_PAUSE)).await;
                if self.holder()? != Some(pid) {
                    return Ok(());
                }
            }
        }
        Err(self.failed_to("kill the process in", "")(io::ErrorKind::TimedOut))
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
