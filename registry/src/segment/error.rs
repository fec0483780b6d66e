//! What can go wrong with a stored file. Each error names the file, where there is one.

use std::{io, path::PathBuf};

use super::disk;

/// Why stored data could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operating system refused.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// Data that had been synced is no longer what was written.
    #[error("{} is damaged at offset {offset}: {problem}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// Where the first bad record starts.
        offset: u64,
        /// What is wrong there.
        problem: &'static str,
    },
    /// A later release wrote the file.
    #[error("{} has format version {version}; it needs a newer Forte", path.display())]
    Version {
        /// The file.
        path: PathBuf,
        /// The version that it states.
        version: u32,
    },
    /// The record asked for is gone.
    #[error("records before number {first} have been purged")]
    Purged {
        /// The oldest record that remains.
        first: u64,
    },
}

impl Error {
    /// Whether freeing disk space would help.
    pub fn is_disk_full(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if disk::is_full(cause))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Io { cause, .. } => cause.kind(),
            Error::Damaged { .. } | Error::Version { .. } => io::ErrorKind::InvalidData,
            Error::Purged { .. } => io::ErrorKind::NotFound,
        };
        Self::new(kind, error)
    }
}
