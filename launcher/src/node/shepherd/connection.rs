//! A shepherd's connection to its agent. It never blocks, so a stuck agent cannot stop a lease
//! from being enforced.

use std::{
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
};

use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{RecvFlags, SendFlags, recv, send},
};

use crate::node::wire::{FromShepherd, ToShepherd};

const LENGTH_BYTES: usize = size_of::<u32>();
const READ_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Connection {
    socket: UnixStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, incoming: Vec::new(), outgoing: Vec::new() }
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
        let frame = rmp_serde::to_vec_named(message).map_err(io::Error::other)?;
        self.outgoing.extend((frame.len() as u32).to_be_bytes());
        self.outgoing.extend(frame);
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if self.is_backed_up() {
            match send(&self.socket, &self.outgoing, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => {}
                sent => drop(self.outgoing.drain(..sent?)),
            }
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
