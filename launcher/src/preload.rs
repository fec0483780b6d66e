//! Shipping files to nodes that do not share a file system with the user.
//!
//! A [`Bundle`] is one stream of bytes: a manifest, and then each file's contents. [`unpack`] reads
//! it on a node. A file appears there whole and verified or not at all, and only ever inside the
//! directory that the manifest gives for it, whatever its name and whatever links are in the way.

mod bundle;
mod shelf;
#[cfg(test)]
mod tests;
mod unpack;

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use forte_statemachine::OsText;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

pub use self::{
    bundle::{Bundle, Wanted},
    shelf::{Lot, Shelf},
    unpack::unpack,
};

const FORMAT: u32 = 1;

/// Why files could not be gathered or unpacked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A source is missing or unreadable.
    #[error("cannot preload {0}: {1}")]
    Source(PathBuf, io::Error),
    /// A source is a device, pipe or socket.
    #[error("cannot preload {0}: it is neither a file nor a directory")]
    Special(PathBuf),
    /// Two sources have one destination.
    #[error("cannot preload both {0} and {1}, which would land on the same name")]
    Clash(PathBuf, PathBuf),
    /// A program is not on this host.
    #[error("cannot preload {0}: it is not in PATH, nor in the working directory")]
    NoProgram(OsText),
    /// The dynamic loader cannot find one of a program's libraries.
    #[error("cannot preload the libraries of {0}: {1} is not found; check LD_LIBRARY_PATH")]
    NoLibrary(PathBuf, String),
    /// A destination cannot be written.
    #[error("cannot write {0}: {1}")]
    Destination(PathBuf, io::Error),
    /// An entry's path, or a link on it, leads elsewhere.
    #[error("will not write {0}: a link, a file or `..` is in place of one of its directories")]
    Escapes(PathBuf),
    /// What arrived is not what was hashed.
    #[error("{0} arrived damaged or cut short; did it change while it was being sent?")]
    Damaged(PathBuf),
    /// The stream does not start with a manifest.
    #[error("the list of files cannot be read: {0}")]
    Manifest(#[from] rmp_serde::decode::Error),
    /// The stream is of a later format.
    #[error("the files were sent by a newer release of Forte; upgrade this node")]
    Newer,
}

#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    version: u32,
    lot: Option<Lot>,
    /// Contents follow in the order of these and their entries.
    directories: Vec<Directory>,
}

#[derive(Serialize, Deserialize)]
struct Directory {
    path: OsText,
    entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    /// Within its directory.
    path: OsText,
    mode: u32,
    /// A subdirectory has none.
    contents: Option<Digest>,
}

/// What identifies a file's contents.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Digest {
    /// SHA-256, as `sha256sum` prints it.
    pub hash: String,
    pub size: u64,
}

impl Digest {
    pub fn of(path: &Path) -> io::Result<Self> {
        Self::copying(File::open(path)?, io::sink())
    }

    fn copying(mut from: impl Read, mut to: impl Write) -> io::Result<Self> {
        let (mut context, mut size, mut buffer) = (Context::new(&SHA256), 0, vec![0; 64 << 10]);
        while let length @ 1.. = from.read(&mut buffer)? {
            context.update(&buffer[..length]);
            to.write_all(&buffer[..length])?;
            size += length as u64;
        }
        let hash = context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Self { hash, size })
    }
}

/// The file that running `name` in `directory` would execute.
pub(crate) fn locate(name: &OsStr, path: Option<&OsStr>, directory: &Path) -> Option<PathBuf> {
    let path = path.filter(|_| !name.as_encoded_bytes().contains(&b'/'));
    let entries = path.into_iter().flat_map(std::env::split_paths).chain([PathBuf::new()]);
    entries.map(|entry| directory.join(entry).join(name)).find(|file| file.is_file())
}
