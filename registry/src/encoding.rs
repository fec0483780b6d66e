//! How commands, snapshots and exports are stored: a version byte, then MessagePack with named
//! fields, so that later releases can add some.

use std::io::{self, Read, Write};

use serde::{Serialize, de::DeserializeOwned};

const VERSION: u8 = 1;

pub(crate) fn write(mut to: impl Write, value: &impl Serialize) -> io::Result<()> {
    to.write_all(&[VERSION])?;
    rmp_serde::encode::write_named(&mut to, value).map_err(io::Error::other)
}

pub(crate) fn to_vec(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(512);
    write(&mut bytes, value).map(|()| bytes)
}

/// Reads one value, and no byte beyond it.
pub(crate) fn read<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    check_version(&mut from)?;
    rmp_serde::from_read(from).map_err(io::Error::other)
}

pub(crate) fn from_slice<T: DeserializeOwned>(mut bytes: &[u8]) -> io::Result<T> {
    check_version(&mut bytes)?;
    rmp_serde::from_slice(bytes).map_err(io::Error::other)
}

fn check_version(mut from: impl Read) -> io::Result<()> {
    let mut version = [0];
    from.read_exact(&mut version)?;
    match version {
        [VERSION] => Ok(()),
        [other] => Err(io::Error::other(format!("format version {other} needs a newer Forte"))),
    }
}
