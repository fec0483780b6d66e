//! A job's output, from its nodes' spools to a reader's screen, and its input on the way back.
//!
//! Each run keeps a spool on each of its nodes: a series of records, addressed by offset. The log
//! holds only each spool's size, and servers keep nothing about their readers.

mod cursor;
mod format;
mod input;
mod missing;
mod printer;
mod reader;
pub(crate) mod record;
pub(crate) mod spool_file;

use std::{
    io,
    os::fd::{BorrowedFd, IntoRawFd},
    time::Duration,
};

pub use self::{
    cursor::{Cursor, InvalidCursor},
    format::{Format, JsonText, Style},
    input::{INPUT_PIECE_BYTES, write_input},
    missing::{MissingOutput, missing},
    printer::{Destination, PrintError, Printer},
    reader::{Query, RemoteReader, keep_hold, read, relay},
    record::{Batch, Entry, Gap, Origin, Page, Stream, Text},
};

/// How much of a spool that is not on disk an agent keeps, and how far ranks may then get ahead of
/// an attached reader.
pub(crate) const MEMORY_BYTES: u64 = 4 << 20;

/// How far a reader can always get past the offset that it holds.
pub const HOLD_WINDOW_BYTES: u64 = MEMORY_BYTES - 2 * record::PAGE_BYTES as u64;

/// How long to wait before asking an unreachable node again.
const RETRY: Duration = Duration::from_millis(50);

/// Finds out whether earlier writes to `file` have failed after all. NFS reports a full disk or
/// quota only when a descriptor is closed, and dropping one ignores the result.
#[allow(unsafe_code)]
pub(crate) fn check_writes(file: BorrowedFd<'_>) -> io::Result<()> {
    let copy = file.try_clone_to_owned()?.into_raw_fd();
    // SAFETY: the copy has no other owner, and is closed once.
    if unsafe { libc::close(copy) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
