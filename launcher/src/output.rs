//! A job's output, from its nodes' spools to a reader's screen, and its input on the way back.
//!
//! Each run keeps a spool on each of its nodes: a bounded ring of records, addressed by offset.
//! Output never passes through the log, and servers keep nothing about their readers.

mod cursor;
mod format;
mod input;
mod printer;
mod reader;
pub(crate) mod record;
pub(crate) mod spool;

use std::time::Duration;

pub use self::{
    cursor::{Cursor, InvalidCursor},
    format::{Format, JsonGap, JsonText, Style},
    input::{INPUT_PIECE_BYTES, write_input},
    printer::{PrintError, Printer},
    reader::{Query, RemoteReader, keep_hold, read, relay},
    record::{Batch, Entry, Gap, Origin, Stream, Text},
    spool::{HOLD_WINDOW_BYTES, MIN_SPOOL_BYTES, Page},
};

/// How long to wait before asking an unreachable node again.
const RETRY: Duration = Duration::from_millis(50);
