//! The files of `--output-filename`: `DIR/JOB/rank.N/stdout` and `stderr`.
//!
//! Job ids repeat, since every standalone job is job 1. So a job's directory holds a marker that
//! names the run, and one from another run is moved aside. A job's nodes may share the directory
//! and do this all at once, with no lock.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use forte_statemachine::{JobId, Rank};
use uuid::Uuid;

use crate::output::{Stream, check_writes};

const MARKER_PREFIX: &str = ".run-";

/// Each try can lose a race against another node, which then leaves the directory right.
const TRIES: usize = 4;

/// A job's directory, with no other run's files in it.
#[derive(Clone, Debug)]
pub(super) struct OutputDirectory(PathBuf);

impl OutputDirectory {
    /// `run` tells this job from others with the same id.
    pub fn claim(parent: &Path, job: JobId, run: Uuid) -> io::Result<Self> {
        let directory = parent.join(job.to_string());
        let marker_name = format!("{MARKER_PREFIX}{}", run.simple());
        let marker = directory.join(&marker_name);
        // Every node uses this name, so only the first one's rename succeeds.
        let aside = parent.join(format!("{job}.before-{:08x}", run.as_fields().0));
        let attempt = || -> io::Result<()> {
            fs::create_dir_all(&directory)?;
            if holds_a_run(&directory)? && !marker.exists() {
                fs::rename(&directory, &aside)?;
                fs::create_dir_all(&directory)?;
            }
            File::create(&marker).map(drop)
        };
        if marker.exists() {
            return Ok(Self(directory));
        }
        // A later run may have moved this one aside while it was still running.
        let prefix = format!("{job}.before-");
        let siblings = fs::read_dir(parent).into_iter().flatten().flatten();
        let moved =
            siblings.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
        if let Some(own) = moved.map(|entry| entry.path()).find(|it| it.join(&marker_name).exists())
        {
            return Ok(Self(own));
        }
        (1..TRIES).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()))?;
        Ok(Self(directory))
    }

    /// A restarted rank adds to its own files.
    pub fn open(&self, rank: Rank, stream: Stream) -> io::Result<(File, PathBuf)> {
        let directory = self.0.join(format!("rank.{rank}"));
        fs::create_dir_all(&directory)?;
        let path = directory.join(stream.to_string());
        Ok((File::options().create(true).append(true).open(&path)?, path))
    }
}

fn holds_a_run(directory: &Path) -> io::Result<bool> {
    let mut names = fs::read_dir(directory)?.flatten().map(|entry| entry.file_name());
    Ok(names.any(|name| {
        let name = name.to_string_lossy();
        name.starts_with(MARKER_PREFIX) || name.starts_with("rank.")
    }))
}

/// One stream's file.
#[derive(Debug)]
pub(super) struct OutputFile {
    pub file: File,
    pub path: PathBuf,
}

/// A write to an [`OutputFile`] that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}", path.display())]
pub(super) struct WriteError {
    path: PathBuf,
    cause: io::Error,
}

impl OutputFile {
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), WriteError> {
        self.file.write_all(bytes).map_err(|cause| WriteError { path: self.path.clone(), cause })
    }

    pub fn close(self) -> Result<(), WriteError> {
        check_writes(self.file.as_fd()).map_err(|cause| WriteError { path: self.path, cause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_share_a_directory_move_an_earlier_run_aside_once() {
        let parent = tempfile::tempdir().unwrap();
        let write = |rank, run: u128| {
            let run = Uuid::from_u128(run << 96);
            let directory = OutputDirectory::claim(parent.path(), JobId(1), run).unwrap();
            directory.open(Rank(rank), Stream::Stdout).unwrap();
        };
        let entries = |name: &str| fs::read_dir(parent.path().join(name)).unwrap().count();
        (0..9).for_each(|rank| write(rank, 1));
        for run in 2..50 {
            std::thread::scope(|scope| {
                (0..8).for_each(|rank| _ = scope.spawn(move || write(rank, run)))
            });
            assert_eq!(entries("1"), 1 + 8);
        }
        write(9, 1);
        assert_eq!(entries("1.before-00000002"), 1 + 10);
    }
}
