//! A shepherd's connection to its agent. It never blocks, so a stuck agent cannot stop a lease
//! from being enforced.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
};

use bytes::{Buf, Bytes};
use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, sendmsg},
};

use crate::node::{
    shared_buffer::SharedBuffer,
    wire::{FromShepherd, ToShepherd},
};

const LENGTH_BYTES: usize = size_of::<u32>();
const READ_BYTES: usize = 64 << 10;

/// Less output than this is not worth the page faults of a shared buffer.
const SHARED_FROM_BYTES: usize = 16 << 10;

/// The most pieces that go into one write.
const PIECES: usize = 64;

#[derive(Debug)]
pub(super) struct Connection {
    socket: UnixStream,
    incoming: Vec<u8>,
    outgoing: VecDeque<Bytes>,
    buffer: Option<SharedBuffer>,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, incoming: Vec::new(), outgoing: VecDeque::new(), buffer: None }
    }

    pub fn with_buffer(self, buffer: Option<SharedBuffer>) -> Self {
        Self { buffer, ..self }
    }

    /// Whether the agent has yet to take what it was sent. News that can be merged then waits.
    pub fn is_backed_up(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Whether the agent has gone, even if messages from it are still unread.
    pub fn is_hung_up(&self) -> bool {
        let mut socket = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        poll(&mut socket, Some(&Timespec::default())) == Ok(1)
    }

    pub fn queue(&mut self, message: &FromShepherd) -> io::Result<()> {
        if let FromShepherd::Records { offset, records } = message
            && records.len() >= SHARED_FROM_BYTES
            && self.buffer.as_mut().is_some_and(|buffer| buffer.put(records))
        {
            let (offset, length) = (*offset, records.len());
            return self.queue(&FromShepherd::SharedRecords { offset, length });
        }
        let mut frame = vec![0; LENGTH_BYTES];
        rmp_serde::encode::write_named(&mut frame, message).map_err(io::Error::other)?;
        let records = message.records();
        let length = frame.len() - LENGTH_BYTES + records.map_or(0, Bytes::len);
        frame[..LENGTH_BYTES].copy_from_slice(&(length as u32).to_be_bytes());
        self.outgoing.push_back(frame.into());
        self.outgoing.extend(records.cloned());
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if !self.is_backed_up() {
            return Ok(());
        }
        let pieces = Vec::from_iter(self.outgoing.iter().take(PIECES).map(|it| IoSlice::new(it)));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let mut sent =
            match sendmsg(&self.socket, &pieces, &mut SendAncillaryBuffer::default(), flags) {
                Err(Errno::AGAIN) => 0,
                sent => sent?,
            };
        while let Some(piece) = self.outgoing.pop_front_if(|piece| piece.len() <= sent) {
            sent -= piece.len();
        }
        if let Some(piece) = self.outgoing.front_mut() {
            piece.advance(sent);
        }
        Ok(())
    }

    /// The messages that have arrived whole. An error means that the agent has gone.
    pub fn receive(&mut self) -> io::Result<Vec<ToShepherd>> {
        self.incoming.reserve(READ_BYTES);
        match recv(&self.socket, spare_capacity(&mut self.incoming), RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) | Err(Errno::AGAIN) => {}
            Err(errno) => return Err(errno.into()),
        }
        let (mut messages, mut unread) = (Vec::new(), &self.incoming[..]);
        while let Some((length, rest)) = unread.split_first_chunk::<LENGTH_BYTES>()
            && let Some((frame, rest)) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)
        {
            messages.push(rmp_serde::from_slice(frame).map_err(io::Error::other)?);
            unread = rest;
        }
        self.incoming.drain(..self.incoming.len() - unread.len());
        Ok(messages)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
