//! One connection's socket and its unsent replies.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
};

use bytes::{Buf, Bytes};
use rustix::{
    event::epoll::{self, EventData, EventFlags},
    io::Errno,
    net::{self, RecvFlags, SendAncillaryBuffer, SendFlags},
};

use crate::pmi::service::ConnectionId;

/// The most pieces in one write.
const MAX_PIECES: usize = 64;

/// The other end has gone.
pub(super) struct Closed;

/// A socket is not read while it has unsent replies, which bounds them.
pub(super) struct Socket {
    fd: OwnedFd,
    tcp: bool,
    id: EventData,
    unsent: VecDeque<Bytes>,
    awaited: EventFlags,
}

impl Socket {
    pub fn new(fd: OwnedFd, tcp: bool, id: ConnectionId, epoll: BorrowedFd) -> io::Result<Self> {
        let (id, awaited) = (EventData::new_u64(id.0), EventFlags::IN);
        epoll::add(epoll, &fd, id, awaited)?;
        Ok(Self { fd, tcp, id, unsent: VecDeque::new(), awaited })
    }

    /// What has arrived, which may be nothing.
    pub fn read<'a>(
        &mut self,
        buffer: &'a mut [MaybeUninit<u8>],
        epoll: BorrowedFd,
    ) -> Result<&'a [u8], Closed> {
        self.flush(epoll);
        if !self.unsent.is_empty() {
            return Ok(&[]);
        }
        match net::recv(&self.fd, buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(&[]),
            Ok((_, 0)) | Err(_) => Err(Closed),
            Ok(((bytes, _), _)) => {
                if self.tcp {
                    // The client leaves Nagle's algorithm on, so after a request that has no reply
                    // it would wait 40 ms for our acknowledgement.
                    net::sockopt::set_tcp_quickack(&self.fd, true).ok();
                }
                Ok(bytes)
            }
        }
    }

    pub fn queue(&mut self, bytes: Bytes) {
        self.unsent.push_back(bytes);
    }

    /// Sends what it can. If the other end has gone, what that wrote first can still be read.
    pub fn flush(&mut self, epoll: BorrowedFd) {
        while !self.unsent.is_empty() {
            let pieces: Vec<_> =
                self.unsent.iter().take(MAX_PIECES).map(|piece| IoSlice::new(piece)).collect();
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match net::sendmsg(&self.fd, &pieces, &mut SendAncillaryBuffer::default(), flags) {
                Ok(sent) => self.advance(sent),
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(_) => self.unsent.clear(),
            }
        }
        let awaited = if self.unsent.is_empty() { EventFlags::IN } else { EventFlags::OUT };
        if awaited != self.awaited && epoll::modify(epoll, &self.fd, self.id, awaited).is_ok() {
            self.awaited = awaited;
        }
    }

    fn advance(&mut self, mut sent: usize) {
        while let Some(piece) = self.unsent.pop_front_if(|piece| piece.len() <= sent) {
            sent -= piece.len();
        }
        if let Some(piece) = self.unsent.front_mut() {
            piece.advance(sent);
        }
    }

    /// Closing alone would leave it in the epoll set while a forked child holds a copy.
    pub fn close(self, epoll: BorrowedFd) {
        epoll::delete(epoll, &self.fd).ok();
    }
}
