//! Reads the ranks' output into the spool.
//!
//! While the spool can take no more, nothing is read, so ranks wait in their own writes and memory
//! stays flat. The one exception is the bounded drain that follows a rank's exit.

use std::{
    collections::BTreeMap,
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Instant, SystemTime},
};

use forte_statemachine::Rank;
use rustix::{
    event::{Timespec, epoll},
    fs::{OFlags, fcntl_setfl},
    io::Errno,
    pipe::fcntl_getpipe_size,
};

use super::{
    lines::Lines,
    outlet::Outlet,
    output_files::{OutputFile, WriteError},
};
use crate::output::{Stream, record::Kind};

const READ_BYTES: usize = 64 << 10;

/// Records are gathered up to this before they are written, so that they stay in the CPU's cache.
const GATHER_BYTES: usize = 192 << 10;

/// The most streams that are read in one turn, which bounds the backlog.
const READS_PER_TURN: usize = 16;

/// More than a pseudo-terminal can hold.
const TERMINAL_BYTES: usize = 128 << 10;

/// How much of a rank's last words is kept for the summary of a failure.
const TAIL_BYTES: usize = 1024;
const TAIL_LINES: usize = 10;

/// Taps are never renumbered, so a number cannot come to mean another pipe.
type TapId = (Rank, u32);

#[derive(Debug)]
struct Tap {
    source: OwnedFd,
    lines: Lines,
    /// The rank's own output file.
    copy: Option<OutputFile>,
    keeps_tail: bool,
}

#[derive(Debug)]
pub(super) struct Capture {
    pub outlet: Outlet,
    epoll: OwnedFd,
    taps: BTreeMap<TapId, Tap>,
    taps_opened: u32,
    tails: BTreeMap<Rank, Vec<u8>>,
    /// When each rank last wrote anything.
    heard: BTreeMap<Rank, Instant>,
    has_company: bool,
    /// The first failure to write an output file.
    file_error: Option<WriteError>,
    /// No tap's unfinished line is due before this.
    due: Option<Instant>,
    buffer: Box<[MaybeUninit<u8>]>,
}

impl Capture {
    /// `has_company` says that the job has more than one rank.
    pub fn new(outlet: Outlet, has_company: bool) -> io::Result<Self> {
        Ok(Self {
            outlet,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            taps: BTreeMap::new(),
            taps_opened: 0,
            tails: BTreeMap::new(),
            heard: BTreeMap::new(),
            has_company,
            file_error: None,
            due: None,
            buffer: Box::new_uninit_slice(READ_BYTES),
        })
    }

    /// Reads `source` as one of `rank`'s streams from now on.
    pub fn tap(
        &mut self,
        rank: Rank,
        stream: Stream,
        source: OwnedFd,
        copy: Option<OutputFile>,
        keeps_tail: bool,
    ) -> io::Result<()> {
        self.taps_opened = self.taps_opened.wrapping_add(1);
        fcntl_setfl(&source, OFlags::NONBLOCK)?;
        let data = epoll::EventData::new_u64(u64::from(rank.0) << 32 | u64::from(self.taps_opened));
        epoll::add(&self.epoll, &source, data, epoll::EventFlags::IN)?;
        let lines = Lines::new(rank, stream, self.has_company);
        self.taps.insert((rank, self.taps_opened), Tap { source, lines, copy, keeps_tail });
        Ok(())
    }

    /// Adds a line of Forte's own to `rank`'s standard error.
    pub fn say(&mut self, rank: Rank, message: &str) {
        for piece in format!("forte: {message}\n").as_bytes().chunks(READ_BYTES) {
            self.outlet.backlog.push(Kind::REMARK, rank, SystemTime::now(), &[piece]);
        }
    }

    /// Whether a slow reader or a full disk is holding the ranks back.
    pub fn is_blocked(&self) -> bool {
        !self.outlet.backlog.bytes.is_empty()
    }

    /// Why some output was lost, which fails the job.
    pub fn error(&self) -> Option<String> {
        self.file_error.as_ref().map(ToString::to_string).or(self.outlet.error().cloned())
    }

    /// Whether any process could still write.
    pub fn is_open(&self) -> bool {
        !self.taps.is_empty()
    }

    /// This end of each stream that is still open.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.taps.values().map(|tap| tap.source.as_fd())
    }

    pub fn heard(&self, rank: Rank) -> Option<Instant> {
        self.heard.get(&rank).copied()
    }

    /// What to wait for: readable once a rank has written.
    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        (!self.is_blocked()).then(|| self.epoll.as_fd())
    }

    /// When [`Self::show_overdue`] next has work.
    pub fn due(&self) -> Option<Instant> {
        self.due.filter(|_| !self.is_blocked())
    }

    /// Reads once from each stream that has something.
    pub fn read_ready(&mut self, now: Instant) {
        let mut events = [MaybeUninit::uninit(); READS_PER_TURN];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for data in events.iter().map(|event| event.data.u64()) {
            self.read((Rank((data >> 32) as u32), data as u32), now);
            if self.outlet.backlog.bytes.len() >= GATHER_BYTES {
                self.outlet.flush(now);
            }
        }
    }

    /// Shows the unfinished lines that have waited long enough.
    pub fn show_overdue(&mut self, now: Instant) {
        if self.due().is_none_or(|due| due > now) {
            return;
        }
        let is_overdue = |tap: &Tap| tap.lines.due().is_some_and(|due| due <= now);
        let overdue = self.taps.iter().filter(|(_, tap)| is_overdue(tap));
        for id in overdue.map(|(id, _)| *id).collect::<Vec<_>>() {
            // The rest may be waiting in the pipe, if the delay was on this side.
            self.read(id, now);
            if let Some(tap) = self.taps.get_mut(&id).filter(|tap| is_overdue(tap)) {
                tap.lines.flush(&mut self.outlet.backlog);
            }
        }
        self.due = self.taps.values().filter_map(|tap| tap.lines.due()).min();
    }

    /// Reads all that `rank` wrote before it exited, and returns its last lines of stderr.
    pub fn drain(&mut self, rank: Rank, now: Instant) -> String {
        let ids: Vec<_> =
            self.taps.range((rank, 0)..=(rank, u32::MAX)).map(|(id, _)| *id).collect();
        ids.into_iter().for_each(|id| self.drain_tap(id, now));
        self.take_tail(rank)
    }

    /// Reads what is left in every stream, and closes them all.
    pub fn close(&mut self, now: Instant) {
        while let Some(&id) = self.taps.keys().next() {
            self.drain_tap(id, now);
            self.close_tap(id);
        }
    }

    fn take_tail(&mut self, rank: Rank) -> String {
        let tail = self.tails.remove(&rank).unwrap_or_default();
        let text = String::from_utf8_lossy(&tail);
        let lines: Vec<_> = text.trim_end().lines().collect();
        // A full tail starts in the middle of a line.
        let cut = usize::from(tail.len() == TAIL_BYTES && lines.len() > 1);
        lines[cut.max(lines.len().saturating_sub(TAIL_LINES))..].join("\n")
    }

    fn drain_tap(&mut self, id: TapId, now: Instant) {
        let mut drained = self.read(id, now);
        let Some(tap) = self.taps.get(&id).filter(|_| drained > 0) else { return };
        // Only as much as it can hold, since a child of the rank may go on writing.
        let capacity = fcntl_getpipe_size(&tap.source).unwrap_or(TERMINAL_BYTES);
        while drained <= capacity
            && let length @ 1.. = self.read(id, now)
        {
            drained += length;
        }
    }

    fn close_tap(&mut self, id: TapId) {
        if let Some(mut tap) = self.taps.remove(&id) {
            tap.lines.flush(&mut self.outlet.backlog);
            if let Some(Err(error)) = tap.copy.map(OutputFile::close) {
                self.file_error.get_or_insert(error);
            }
        }
    }

    fn read(&mut self, id: TapId, now: Instant) -> usize {
        let Some(tap) = self.taps.get_mut(&id) else { return 0 };
        let bytes = match rustix::io::read(&tap.source, &mut self.buffer[..]) {
            Ok((bytes, _)) if !bytes.is_empty() => &*bytes,
            Err(Errno::AGAIN | Errno::INTR) => return 0,
            // A pseudo-terminal ends with an error.
            _ => {
                self.close_tap(id);
                return 0;
            }
        };
        let (rank, length) = (id.0, bytes.len());
        self.heard.insert(rank, now);
        tap.lines.push(bytes, now, &mut self.outlet.backlog);
        self.due = self.due.into_iter().chain(tap.lines.due()).min();
        if tap.keeps_tail {
            let tail = self.tails.entry(rank).or_default();
            tail.extend_from_slice(&bytes[length.saturating_sub(TAIL_BYTES)..]);
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        }
        if let Some(Err(error)) = tap.copy.as_mut().map(|copy| copy.write(bytes)) {
            tap.copy = None;
            self.file_error.get_or_insert(error);
        }
        length
    }
}
