//! The receiving side. Below a destination, every step is taken by descriptor and follows no link.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
    path::{Component, Path},
};

use rustix::{
    fs::{AtFlags, Mode, OFlags, fchmod, mkdirat, open, openat, renameat, unlinkat},
    io::Errno,
};
use uuid::Uuid;

use super::{Digest, Directory, Entry, Error, FORMAT, Manifest};

/// The bits of a mode that are kept: no file becomes set-user-id on another host.
const PERMISSIONS: u32 = 0o777;
const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// Writes out the bundle that `stream` carries.
///
/// A file that is already right is not touched, which makes this harmless on the user's own host
/// and on a shared file system.
pub fn unpack(mut stream: impl Read) -> Result<(), Error> {
    let Manifest { version, lot, directories } = rmp_serde::from_read(&mut stream)?;
    if version > FORMAT {
        return Err(Error::Newer);
    }
    if let Some(lot) = lot {
        lot.create().map_err(|error| Error::Destination(lot.path(), error))?;
    }
    for Directory { path, entries } in directories {
        let root = Path::new(&*path);
        fs::create_dir_all(root).map_err(|error| Error::Destination(root.into(), error))?;
        entries.iter().try_for_each(|entry| place(root, entry, &mut stream))?;
    }
    Ok(())
}

fn place(root: &Path, entry: &Entry, stream: &mut impl Read) -> Result<(), Error> {
    let (path, mode) = (Path::new(&*entry.path), entry.mode & PERMISSIONS);
    let whole = root.join(path);
    let is_plain = |part| matches!(part, Component::Normal(_));
    let Some(name) = path.file_name().filter(|_| path.components().all(is_plain)) else {
        return Err(Error::Escapes(whole));
    };
    let failed = |error: io::Error| match Errno::from_io_error(&error) {
        Some(Errno::LOOP | Errno::NOTDIR) => Error::Escapes(whole.clone()),
        _ => Error::Destination(whole.clone(), error),
    };
    let Some(digest) = &entry.contents else {
        if whole.is_dir() {
            return Ok(());
        }
        // Its owner must be able to fill it.
        let keep_mode = |made| set_mode(made, mode | 0o700);
        return descend(root, path).and_then(keep_mode).map_err(failed);
    };
    let mut contents = stream.take(digest.size);
    if is_already(&whole, mode, digest) {
        return io::copy(&mut contents, &mut io::sink()).map(drop).map_err(failed);
    }

    let directory = descend(root, path.parent().unwrap_or("".as_ref())).map_err(failed)?;
    let draft = format!(".forte-{}", Uuid::new_v4().simple());
    let write = || -> io::Result<bool> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(openat(&directory, &draft, flags, Mode::RUSR | Mode::WUSR)?);
        if Digest::copying(contents, &file)? != *digest {
            return Ok(false);
        }
        set_mode(&file, mode)?;
        // A program cannot be executed while it is open for writing.
        drop(file);
        renameat(&directory, &draft, &directory, name)?;
        Ok(true)
    };
    let written = write();
    let _ = unlinkat(&directory, &draft, AtFlags::empty());
    written.map_err(failed)?.then_some(()).ok_or(Error::Damaged(whole))
}

fn set_mode(file: impl AsFd, mode: u32) -> io::Result<()> {
    fchmod(file, Mode::from_raw_mode(mode))
        .map_err(|errno| io::Error::other(format!("fchmod: {errno}")))
}

fn is_already(path: &Path, mode: u32, digest: &Digest) -> bool {
    let looks_right = |found: fs::Metadata| {
        found.is_file()
            && found.len() == digest.size
            && found.permissions().mode() & PERMISSIONS == mode
    };
    fs::metadata(path).is_ok_and(looks_right) && Digest::of(path).is_ok_and(|own| own == *digest)
}

/// Opens the directory `path` below `root`, creating what is missing.
fn descend(root: &Path, path: &Path) -> io::Result<OwnedFd> {
    path.iter().try_fold(open(root, DIRECTORY, Mode::empty())?, |parent, name| {
        match mkdirat(&parent, name, Mode::from_raw_mode(PERMISSIONS)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(openat(&parent, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?)
    })
}
