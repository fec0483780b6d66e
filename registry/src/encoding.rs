//! How commands, snapshots and exports are stored: a version byte, then MessagePack with named
//! fields, so that later releases can add some.

use std::io::{self, Read, Write};

use serde::{Serialize, de::DeserializeOwned};

use crate::Version;

/// Writes a value whose form is the same in every cluster version.
pub(crate) fn write(to: impl Write, value: &impl Serialize) -> io::Result<()> {
    write_versioned(to, Version::V1, value)
}

/// Writes a value that only a server which supports `version` may read.
pub(crate) fn write_versioned(
    mut to: impl Write,
    version: Version,
    value: &impl Serialize,
) -> io::Result<()> {
    to.write_all(&[version.0])?;
    rmp_serde::encode::write_named(&mut to, value).map_err(io::Error::other)
}

pub(crate) fn to_vec(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(512);
    write(&mut bytes, value).map(|()| bytes)
}

/// Reads one value, and no byte beyond it.
pub(crate) fn read<T: DeserializeOwned>(from: impl Read) -> io::Result<T> {
    read_versioned(from, Version::NEWEST)
}

/// As [`read`], for a server that supports versions up to `newest`.
pub(crate) fn read_versioned<T: DeserializeOwned>(
    mut from: impl Read,
    newest: Version,
) -> io::Result<T> {
    read_version(&mut from, newest)?;
    rmp_serde::from_read(from).map_err(io::Error::other)
}

/// Reads the byte that comes first, and fails if it is beyond `newest`.
pub(crate) fn read_version(mut from: impl Read, newest: Version) -> io::Result<Version> {
    let mut byte = [0];
    from.read_exact(&mut byte)?;
    let version = Version(byte[0]);
    version.require_within(newest)?;
    Ok(version)
}
