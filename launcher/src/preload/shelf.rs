//! Where preloaded programs go when the user names no directory, and how they go away again.
//!
//! A job has one command line for all its nodes, so the path must be the same on each, and known
//! before any is chosen: `/tmp/forte-RUNTIME-RANDOM`. A file there says which job it is for.

use std::{
    fs, io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use forte_registry::net::Token;
use forte_statemachine::JobId;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

const TEMPORARY: &str = "/tmp";
const JOB_FILE: &str = ".job";

/// The directories of one cluster's or standalone run's jobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shelf(Uuid);

/// One job's directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lot {
    shelf: Shelf,
    id: Uuid,
    /// The job, and the oldest that has not ended.
    jobs: Option<(JobId, JobId)>,
}

impl Shelf {
    /// The shelf of the runtime that `owner` is the token of. Its name is a hash of that.
    pub fn of(owner: &Token) -> Self {
        Self(Uuid::new_v5(&Uuid::NAMESPACE_OID, owner.expose().as_bytes()))
    }

    /// A name for a new job's directory.
    pub fn lot(&self) -> Lot {
        Lot { shelf: self.clone(), id: Uuid::new_v4(), jobs: None }
    }

    fn prefix(&self) -> String {
        format!("forte-{:08x}-", self.0.as_fields().0)
    }

    /// Deletes every job's directory on this node.
    pub fn clear(&self) {
        self.remove(|_| true);
    }

    fn remove(&self, is_stale: impl Fn(&Path) -> bool) {
        let prefix = self.prefix();
        for entry in fs::read_dir(TEMPORARY).into_iter().flatten().flatten() {
            let path = entry.path();
            if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())
                && is_ours(&path)
                && is_stale(&path)
            {
                let _ = fs::remove_dir_all(path);
            }
        }
    }
}

fn is_ours(path: &Path) -> bool {
    let user = rustix::process::geteuid().as_raw();
    path.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == user)
}

impl Lot {
    pub(super) fn path(&self) -> PathBuf {
        Path::new(TEMPORARY).join(format!("{}{}", self.shelf.prefix(), self.id.simple()))
    }

    pub(super) fn assign(&mut self, job: JobId, oldest_live: JobId) {
        self.jobs = Some((job, oldest_live));
    }

    /// Creates the directory, and deletes those of jobs that have surely ended.
    pub(super) fn create(&self) -> io::Result<()> {
        let path = self.path();
        // Nodes that share a machine share this too.
        let made = fs::DirBuilder::new().mode(0o700).create(&path);
        made.or_else(|error| if is_ours(&path) { Ok(()) } else { Err(error) })?;
        let Some((job, oldest_live)) = self.jobs else { return Ok(()) };
        self.shelf.remove(|other| {
            let job = fs::read_to_string(other.join(JOB_FILE)).unwrap_or_default();
            job.parse().is_ok_and(|job: JobId| job < oldest_live)
        });
        fs::write(path.join(JOB_FILE), job.to_string())
    }
}
