//! Cuts one stream of one rank into records that end where its lines do.
//!
//! What follows the last newline waits for the rest of its line, but only briefly if it looks like
//! a prompt or a progress bar.

use std::time::{Duration, Instant, SystemTime};

use forte_statemachine::Rank;

use crate::output::{
    Stream,
    record::{Kind, Records},
};

/// How long an unfinished line waits.
const PROMPT_WAIT: Duration = Duration::from_millis(50);

/// How long it waits when the rest is sitting in the rank's own buffer.
const BUFFER_WAIT: Duration = Duration::from_secs(60);

/// Buffered output arrives in multiples of this, cut wherever the buffer happened to fill.
const BUFFER_BYTES: usize = 4096;

/// A line longer than this is passed on in pieces, for the reader to join.
const PIECE_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Lines {
    rank: Rank,
    stream: Stream,
    /// Other ranks' lines could land in the middle of this one's.
    has_company: bool,
    unfinished: Vec<u8>,
    /// When to give up on the current line's end; set whenever a line is unfinished.
    due: Option<Instant>,
}

impl Lines {
    pub fn new(rank: Rank, stream: Stream, has_company: bool) -> Self {
        Self { rank, stream, has_company, unfinished: Vec::new(), due: None }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Takes the bytes of one read, and appends to `records` what can be shown.
    pub fn push(&mut self, bytes: &[u8], now: Instant, records: &mut Records) {
        let (whole, rest) = bytes.split_at(memchr::memrchr(b'\n', bytes).map_or(0, |at| at + 1));
        if !whole.is_empty() {
            self.emit(whole, false, records);
            self.due = None;
        }
        if rest.is_empty() {
            return;
        }
        if self.unfinished.len() + rest.len() >= PIECE_BYTES {
            self.emit(rest, true, records);
        } else {
            self.unfinished.extend_from_slice(rest);
        }
        let soon = now + PROMPT_WAIT;
        self.due = Some(if bytes.len() < BUFFER_BYTES {
            // Small writes do not put it off, or a busy progress bar would never be seen.
            self.due.map_or(soon, |due| due.min(soon))
        } else if self.has_company
            && bytes.len().is_multiple_of(BUFFER_BYTES)
            && !rest.contains(&b'\r')
        {
            now + BUFFER_WAIT
        } else {
            soon
        });
    }

    /// Appends the unfinished line, if there is one.
    pub fn flush(&mut self, records: &mut Records) {
        if self.due.take().is_some() {
            self.emit(&[], false, records);
        }
    }

    fn emit(&mut self, bytes: &[u8], continues: bool, records: &mut Records) {
        let kind = Kind { stream: self.stream, continues, is_remark: false };
        records.push(kind, self.rank, SystemTime::now(), &[&self.unfinished, bytes]);
        self.unfinished.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::output::{Entry, record::decode};

    fn lines() -> Lines {
        Lines::new(Rank(0), Stream::Stdout, true)
    }

    #[test]
    fn a_busy_progress_bar_is_due_from_its_first_byte() {
        let (mut lines, start) = (lines(), Instant::now());
        lines.push(b"1%\r", start, &mut Records::default());
        lines.push(b"2%\r", start + PROMPT_WAIT / 2, &mut Records::default());
        assert_eq!(lines.due(), Some(start + PROMPT_WAIT));
    }

    #[test]
    fn a_line_cut_by_a_full_buffer_waits_for_the_next_one() {
        let (mut lines, start) = (lines(), Instant::now());
        lines.push(&b"ab\n".repeat(2000)[..BUFFER_BYTES], start, &mut Records::default());
        assert_eq!(lines.due(), Some(start + BUFFER_WAIT));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn records_keep_every_byte_and_end_with_lines(
            lengths in prop::collection::vec(
                prop_oneof![9 => 0..300usize, 1 => 0..200_000usize],
                1..30,
            ),
            read_bytes in 100..70_000usize,
            with_checksums: bool,
        ) {
            let written = lengths.iter().map(|&length| vec![b'x'; length]);
            let written = written.collect::<Vec<_>>().join(&b'\n');
            let (mut lines, mut records, mut entries) = (lines(), Records::default(), Vec::new());
            records.with_checksums = with_checksums;
            for bytes in written.chunks(read_bytes) {
                lines.push(bytes, Instant::now(), &mut records);
            }
            lines.flush(&mut records);
            decode(records.bytes.into(), &mut entries).unwrap();
            let mut seen = Vec::new();
            for entry in entries {
                let Entry::Text(text) = entry else { panic!("a gap") };
                seen.extend_from_slice(&text.bytes);
                let at_end = seen.len() == written.len();
                prop_assert!(text.continues || text.bytes.ends_with(b"\n") || at_end);
            }
            prop_assert!(seen == written);
        }
    }
}
