//! Reads the ranks' output into the spool.
//!
//! While the spool can take no more, nothing is read, so ranks wait in their own writes and memory
//! stays flat. The one exception is the bounded drain that follows a rank's exit.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Instant,
};

use forte_statemachine::Rank;
use rustix::{
    event::{Timespec, epoll},
    fs::{OFlags, fcntl_setfl},
    io::Errno,
};

use super::{lines::Lines, outlet::Outlet};
use crate::output::Stream;

const READ_BYTES: usize = 64 << 10;

/// Records are gathered up to this before they are written, so that they stay in the CPU's cache.
const GATHER_BYTES: usize = 192 << 10;

/// A rank's exit drains this many reads: as much as a pipe can hold, if a child goes on writing.
const DRAIN_READS: usize = 256;
const DRAIN_BYTES: usize = 1 << 20;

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
    copy: Option<File>,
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
        copy: Option<File>,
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
        let mut lines = Lines::new(rank, Stream::Stderr, false);
        for piece in format!("forte: {message}\n").as_bytes().chunks(READ_BYTES) {
            lines.push(piece, Instant::now(), &mut self.outlet.backlog);
        }
    }

    /// Whether an attached reader is holding the ranks back.
    pub fn is_blocked(&self) -> bool {
        !self.outlet.backlog.is_empty()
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
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for data in events.iter().map(|event| event.data.u64()) {
            self.read((Rank((data >> 32) as u32), data as u32), now);
            if self.outlet.backlog.len() >= GATHER_BYTES {
                self.outlet.flush();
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
        let mut drained = 0;
        for _ in 0..DRAIN_READS {
            match self.read(id, now) {
                length if length > 0 && drained < DRAIN_BYTES => drained += length,
                _ => break,
            }
        }
    }

    fn close_tap(&mut self, id: TapId) {
        if let Some(mut tap) = self.taps.remove(&id) {
            tap.lines.flush(&mut self.outlet.backlog);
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
        if let Some(Err(error)) = tap.copy.as_mut().map(|copy| copy.write_all(bytes)) {
            tap.copy = None;
            self.say(rank, &format!("rank {rank}'s output file is incomplete: {error}"));
        }
        length
    }
}
