//! The files that a shepherd's ranks may leave behind.
//!
//! The list lives in memory that the shepherd shares with its nursery, so that whichever of them
//! survives can delete the files.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read, Seek, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    rand::{GetRandomFlags, getrandom},
};

#[derive(Debug)]
pub(super) struct Litter {
    scratch: PathBuf,
    /// Further paths, each ended by a NUL.
    list: File,
}

impl Litter {
    pub fn new() -> io::Result<Self> {
        // Straight from the kernel, since forks share the state of any generator in this process.
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let temporary = Some(std::env::temp_dir()).filter(|it| it.is_absolute());
        let name = format!("forte-{:016x}", u64::from_ne_bytes(random));
        Ok(Self {
            scratch: temporary.unwrap_or_else(|| "/tmp".into()).join(name),
            list: memfd_create(c"forte-litter", MemfdFlags::CLOEXEC)?.into(),
        })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { scratch: self.scratch.clone(), list: self.list.try_clone()? })
    }

    /// A name for the run's temporary directory. Whoever needs the directory first creates it.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    /// Adds a file or a directory to the list.
    pub fn add(&self, path: &Path) {
        let _ = (&self.list).write_all(&[path.as_os_str().as_bytes(), b"\0"].concat());
    }

    /// Deletes everything, and empties the list.
    pub fn remove(&mut self) {
        let _ = fs::remove_dir_all(&self.scratch);
        if self.list.stream_position().is_ok_and(|length| length > 0) {
            let mut paths = Vec::new();
            let _ = self.list.rewind().and_then(|()| self.list.read_to_end(&mut paths));
            for path in paths.split(|&byte| byte == 0).map(OsStr::from_bytes) {
                let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
            }
            let _ = self.list.set_len(0).and_then(|()| self.list.rewind());
        }
    }
}

impl AsFd for Litter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.list.as_fd()
    }
}
