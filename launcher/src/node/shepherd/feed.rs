//! Writes standard input to the ranks that read it.
//!
//! One piece is in hand at a time, and is acknowledged once every such rank's pipe has taken it.
//! That is all the flow control: the slowest reader sets the pace. A job that carries its whole
//! input has that as its only piece, which stays in hand for ranks that start later.

use std::{
    collections::BTreeMap,
    io,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use bytes::Bytes;
use forte_statemachine::{InputText, Rank};
use rustix::{
    fs::{OFlags, fcntl_setfl, fstat},
    io::Errno,
};
use uuid::Uuid;

use crate::node::{Input, wire::Fed};

#[derive(Debug, Default)]
pub(super) struct Feed {
    /// Each reader's pipe, and how much of the piece it has taken.
    pipes: BTreeMap<Rank, (OwnedFd, usize)>,
    piece: Option<Input>,
    is_whole: bool,
    /// How far each writer has got, so that a repeated piece is not written twice.
    written: BTreeMap<Uuid, u64>,
    /// What the agent has yet to be told.
    pub news: Option<Fed>,
    /// Every pipe that a rank was given, so that none is taken for a filter's input.
    pub inodes: Vec<u64>,
    /// When to close the full pipes of ranks that have exited, unless one takes something before.
    pub stall_ends: Option<Instant>,
}

impl Feed {
    pub fn of_whole(input: &InputText) -> Self {
        let bytes = Bytes::copy_from_slice(input.as_bytes());
        let piece = Input { writer: Uuid::nil(), offset: 0, bytes, last: true };
        Self { piece: Some(piece), is_whole: true, ..Self::default() }
    }

    pub fn add(&mut self, rank: Rank, pipe: OwnedFd) -> io::Result<()> {
        fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        self.inodes.push(fstat(&pipe)?.st_ino);
        self.pipes.insert(rank, (pipe, 0));
        Ok(())
    }

    pub fn remove(&mut self, rank: Rank) {
        self.pipes.remove(&rank);
    }

    /// Closes the pipes that have kept the others waiting for `patience`, if all of them are
    /// `abandoned`. Returns their ranks.
    pub fn remove_stalled(
        &mut self,
        abandoned: impl Fn(Rank) -> bool,
        patience: Duration,
        now: Instant,
    ) -> Vec<Rank> {
        let length = self.piece.as_ref().map_or(0, |piece| piece.bytes.len());
        let full = self.pipes.iter().filter(|(_, (_, taken))| *taken < length);
        let full: Vec<_> = full.map(|(rank, _)| *rank).collect();
        if self.is_whole || full.is_empty() || !full.iter().copied().all(abandoned) {
            self.stall_ends = None;
        } else if *self.stall_ends.get_or_insert(now + patience) <= now {
            self.stall_ends = None;
            full.iter().for_each(|&rank| self.remove(rank));
            self.pump();
            return full;
        }
        Vec::new()
    }

    /// Takes a piece, unless one is in hand. Its writer then asks again.
    pub fn offer(&mut self, input: Input) {
        match self.written.get(&input.writer) {
            _ if self.is_whole => self.news = Some(Fed::Closed),
            Some(&end) if end >= input.end() => self.news = Some(Fed::Through(input.writer, end)),
            _ => _ = self.piece.get_or_insert(input),
        }
    }

    /// The pipes to wait for.
    pub fn full_pipes(&self) -> impl Iterator<Item = &OwnedFd> {
        let length = self.piece.as_ref().map_or(0, |piece| piece.bytes.len());
        self.pipes.values().filter(move |(_, taken)| *taken < length).map(|(pipe, _)| pipe)
    }

    /// Writes what the pipes will take. Call it only once the ranks have been started.
    pub fn pump(&mut self) {
        let Some(piece) = &self.piece else { return };
        self.pipes.retain(|_, (pipe, taken)| {
            match rustix::io::write(&*pipe, &piece.bytes[*taken..]) {
                Ok(0) | Err(Errno::AGAIN) => {}
                Ok(length) => (*taken, self.stall_ends) = (*taken + length, None),
                Err(_) => return false,
            }
            !piece.last || *taken < piece.bytes.len()
        });
        if !self.is_whole && self.full_pipes().next().is_none() {
            let (writer, end) = (piece.writer, piece.end());
            self.written.insert(writer, end);
            self.news =
                Some(if self.pipes.is_empty() { Fed::Closed } else { Fed::Through(writer, end) });
            self.pipes.values_mut().for_each(|(_, taken)| *taken = 0);
            self.piece = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_piece_is_acknowledged_but_written_once() {
        let (reader, pipe) = io::pipe().unwrap();
        let mut feed = Feed::default();
        feed.add(Rank(0), pipe.into()).unwrap();
        let writer = Uuid::nil();
        for (offset, bytes, last) in [(0, "ab", false), (0, "ab", false), (2, "c", true)] {
            feed.offer(Input { writer, offset, bytes: bytes.into(), last });
            feed.pump();
            assert_eq!(
                feed.news.take(),
                Some(if last { Fed::Closed } else { Fed::Through(writer, 2) })
            );
        }
        assert_eq!(io::read_to_string(reader).unwrap(), "abc");
    }
}
