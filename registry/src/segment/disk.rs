//! Files and directories that only their owner can read, and that survive a power cut whole.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use uuid::Uuid;

use super::Error;

const STAGED: &str = "staged";

/// Names the file in an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T, Error>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { path: path.to_owned(), cause })
    }
}

pub(crate) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Durably creates `dir` and any missing parents, with mode 0700.
pub fn create_dir(dir: &Path) -> Result<(), Error> {
    let missing: Vec<_> = dir.ancestors().take_while(|dir| !dir.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o700).create(dir).at(dir)?;
    missing.into_iter().try_for_each(sync_parent)
}

/// Makes the creation, renaming or removal of `path` durable.
pub fn sync_parent(path: &Path) -> Result<(), Error> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let parent = parent.unwrap_or(Path::new("."));
    File::open(parent).and_then(|dir| dir.sync_all()).at(parent)
}

/// Durably gives `path` these contents and mode 0600. A crash leaves the old file or the new.
pub fn replace(path: &Path, contents: &[u8]) -> Result<(), Error> {
    let staged = Staged::new(path)?;
    staged.file().write_all(contents).at(path)?;
    staged.publish()
}

pub(super) fn list(dir: &Path, extension: &str) -> Result<Vec<PathBuf>, Error> {
    let entries = fs::read_dir(dir).at(dir)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>().at(dir)?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    Ok(paths)
}

/// Removes the [`Staged`] files that a crash left in `dir`.
pub(crate) fn remove_staged(dir: &Path) -> Result<(), Error> {
    list(dir, STAGED)?.iter().try_for_each(|path| fs::remove_file(path).at(path))
}

/// A file of mode 0600 that takes its name only when it is complete, and is removed if dropped.
#[derive(Debug)]
pub struct Staged {
    file: File,
    path: PathBuf,
    destination: PathBuf,
}

impl Staged {
    /// An empty file beside `destination`.
    pub fn new(destination: &Path) -> Result<Self, Error> {
        let path =
            destination.with_added_extension(format!("{}.{STAGED}", Uuid::new_v4().simple()));
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
        Ok(Self { file: file.at(destination)?, path, destination: destination.to_owned() })
    }

    /// The file, to write and read.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The name that it will take.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// Syncs the file, and durably puts it in place of any other of its name.
    pub fn publish(self) -> Result<(), Error> {
        self.file.sync_all().at(&self.destination)?;
        fs::rename(&self.path, &self.destination).at(&self.destination)?;
        sync_parent(&self.destination)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // Once published, there is nothing left under this name.
        fs::remove_file(&self.path).ok();
    }
}

/// Makes later reads see only what is on the disk or on its way there. After a failed sync, the
/// kernel may keep pages that it has given up writing, and no later sync would tell.
pub fn drop_cache(file: &File) -> io::Result<()> {
    match rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed) {
        // It is only advice, which a sandbox need not take.
        Err(rustix::io::Errno::NOSYS | rustix::io::Errno::PERM) => Ok(()),
        advised => Ok(advised?),
    }
}
