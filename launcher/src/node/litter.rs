//! The files that a shepherd's ranks may leave behind.
//!
//! The shepherd keeps the list in memory, and a copy in a temporary file whose name its nursery
//! knows, so that whichever of them survives can delete the files. Most jobs add nothing to it.

use std::{
    cell::RefCell,
    ffi::OsStr,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    rc::Rc,
};

use rustix::{
    process::geteuid,
    rand::{GetRandomFlags, getrandom},
};

/// Its clones within one process are the same list.
#[derive(Clone, Debug)]
pub(super) struct Litter {
    scratch: PathBuf,
    list: Rc<RefCell<List>>,
}

#[derive(Debug)]
struct List {
    /// Each ended by a NUL.
    paths: Vec<u8>,
    copy_name: PathBuf,
    copy: Option<File>,
}

/// A name in the temporary directory that nobody can guess.
pub(super) fn temporary_name() -> io::Result<PathBuf> {
    // Straight from the kernel, since forks share the state of any generator in this process.
    let mut random = [0; 8];
    if getrandom(&mut random, GetRandomFlags::empty()).is_err() {
        File::open("/dev/urandom")?.read_exact(&mut random)?;
    }
    let temporary = Some(std::env::temp_dir()).filter(|it| it.is_absolute());
    let name = format!("forte-{:016x}", u64::from_ne_bytes(random));
    Ok(temporary.unwrap_or_else(|| "/tmp".into()).join(name))
}

impl Litter {
    pub fn new() -> io::Result<Self> {
        let scratch = temporary_name()?;
        let list =
            List { paths: Vec::new(), copy_name: scratch.with_extension("list"), copy: None };
        Ok(Self { scratch, list: Rc::new(list.into()) })
    }

    /// A name for the run's temporary directory. Whoever needs the directory first creates it.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    /// Adds a file or a directory to the list.
    pub fn add(&self, path: &Path) {
        let list = &mut *self.list.borrow_mut();
        if list.paths.is_empty() {
            let mut options = File::options();
            list.copy = options.write(true).create_new(true).mode(0o600).open(&list.copy_name).ok();
        }
        let entry = [path.as_os_str().as_bytes(), b"\0"].concat();
        list.copy.take_if(|copy| copy.write_all(&entry).is_err());
        list.paths.extend(entry);
    }

    /// Deletes everything, and empties the list.
    pub fn remove(&mut self) {
        let _ = fs::remove_dir_all(&self.scratch);
        let list = &mut *self.list.borrow_mut();
        if list.paths.is_empty() {
            return;
        }
        // A path without its NUL was cut short, and may name a directory above the one meant.
        let entries = list.paths.split_inclusive(|&byte| byte == 0);
        for path in entries.filter_map(|entry| entry.strip_suffix(b"\0")).map(OsStr::from_bytes) {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
        let _ = fs::remove_file(&list.copy_name);
        (list.paths, list.copy) = (Vec::new(), None);
    }

    /// The same, in the nursery, for a shepherd that has died.
    pub fn remove_for_shepherd(&mut self) {
        let copy_name = self.list.borrow().copy_name.clone();
        self.list.borrow_mut().paths = read_own_file(&copy_name).unwrap_or_default();
        self.remove();
        let _ = fs::remove_file(copy_name);
    }
}

/// Another user may have put a file or a link under the name, to have this user's files deleted.
fn read_own_file(path: &Path) -> Option<Vec<u8>> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    file.metadata().ok().filter(|it| it.uid() == geteuid().as_raw() && it.nlink() == 1)?;
    let mut contents = Vec::new();
    file.read_to_end(&mut contents).ok().map(|_| contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nursery_deletes_what_a_dead_shepherd_listed_but_no_path_that_was_cut_short() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("left");
        fs::write(&file, "").unwrap();
        let mut litter = Litter::new().unwrap();
        litter.add(&file);
        litter.list.borrow_mut().paths.clear();
        let mut copy = litter.list.borrow_mut().copy.take().unwrap();
        copy.write_all(directory.path().as_os_str().as_bytes()).unwrap();

        litter.remove_for_shepherd();
        assert!(!file.exists() && directory.path().exists());
        assert!(!litter.list.borrow().copy_name.exists());
    }
}
