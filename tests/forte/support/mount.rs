//! Small real filesystems.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::PathBuf,
};

use super::{Drive, Site, command};

/// A filesystem that is mounted until this is dropped.
pub struct Mount(PathBuf);

impl Mount {
    /// `mount ARGUMENTS AT`, in the site's directory.
    pub fn new(site: &Site, arguments: &str, at: &str) -> Self {
        fs::create_dir_all(site.path(at)).unwrap();
        site.command("mount").args(arguments.split(' ')).arg(at).finish().ok();
        Self(site.path(at))
    }

    /// Takes all the space that is left, and gives it back when dropped.
    pub fn fill(&self) -> File {
        let mut filler = tempfile::tempfile_in(&self.0).unwrap();
        let full = io::copy(&mut io::repeat(1).take(1 << 30), &mut filler).unwrap_err();
        assert_eq!(full.kind(), io::ErrorKind::StorageFull);
        filler
    }

    /// The bytes that are free.
    pub fn free(&self) -> u64 {
        let stat = rustix::fs::statvfs(&self.0).unwrap();
        stat.f_bavail * stat.f_frsize
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        command("umount").arg("--lazy").arg(&self.0).finish();
    }
}
