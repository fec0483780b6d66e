//! A job's output, from its nodes' spools to a reader's screen, and its input on the way back.
//!
//! Each run keeps a spool on each of its nodes: a bounded ring of records, addressed by offset.
//! Output never passes through the log, and servers keep nothing about their readers.

mod format;
mod printer;
pub(crate) mod record;
pub(crate) mod spool;

pub use format::{Format, JsonGap, JsonText, Style};
pub use printer::{PrintError, Printer};
pub use record::{Batch, Entry, Gap, Origin, Stream, Text};
pub use spool::{HOLD_WINDOW_BYTES, MIN_SPOOL_BYTES, Page};
