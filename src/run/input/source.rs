//! Reading this process's standard input, and reading it again for a job that restarts.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use bytes::Bytes;
use forte_launcher::output::INPUT_PIECE_BYTES;
use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, poll},
    fs::{FileType, fstat, makedev, tell},
    io::{Errno, pread},
    process::getpgrp,
    stdio::stdin,
    termios::tcgetpgrp,
};
use tokio::sync::mpsc;

/// How often a client in the background looks whether it has the terminal back.
const FOREGROUND_CHECK: Duration = Duration::from_millis(100);

/// The most of a stream that is kept for a later attempt.
const KEPT_BYTES: u64 = 64 << 20;

/// Standard input, which each attempt reads from its start.
pub struct Source {
    pieces: Pieces,
    /// How much has been taken from `pieces`.
    taken: u64,
    earlier: Earlier,
}

/// Where the input that has been taken can be had again.
enum Earlier {
    /// In the file, from this position on.
    File(u64),
    Memory(Vec<u8>),
    /// What was typed answered the rank that asked, so a new attempt goes on from there.
    Typed,
    Gone,
}

impl Source {
    pub fn open(may_restart: bool) -> io::Result<Self> {
        let earlier = if !may_restart {
            Earlier::Gone
        } else if is_file() {
            Earlier::File(tell(stdin())?)
        } else if stdin().is_terminal() {
            Earlier::Typed
        } else {
            Earlier::Memory(Vec::new())
        };
        Ok(Self { pieces: read_pieces()?, taken: 0, earlier })
    }

    pub fn has_given_any(&self) -> bool {
        self.taken > 0
    }

    /// The next piece for an attempt that has had `offset` bytes, or `None` at the end. Safe to
    /// cancel.
    pub async fn piece_at(&mut self, offset: u64) -> io::Result<Option<Bytes>> {
        let again = self.taken.saturating_sub(offset).min(INPUT_PIECE_BYTES as u64) as usize;
        match &self.earlier {
            _ if again == 0 => self.next_piece().await,
            Earlier::Typed => self.next_piece().await,
            Earlier::Memory(kept) => Ok(Some(kept[offset as usize..][..again].to_vec().into())),
            Earlier::File(start) => {
                let mut piece = vec![0; again];
                match pread(stdin(), &mut piece, start + offset)? {
                    0 => Err(io::Error::other("the file has become shorter")),
                    length => Ok(Some(Bytes::from(piece).slice(..length))),
                }
            }
            Earlier::Gone => Err(io::Error::other(
                "the job has restarted, and only 64 MiB of a pipe are kept for that; use a file",
            )),
        }
    }

    async fn next_piece(&mut self) -> io::Result<Option<Bytes>> {
        let Some(piece) = self.pieces.recv().await.transpose()? else { return Ok(None) };
        self.taken += piece.len() as u64;
        match &mut self.earlier {
            Earlier::Memory(_) if self.taken > KEPT_BYTES => self.earlier = Earlier::Gone,
            Earlier::Memory(kept) => kept.extend_from_slice(&piece),
            _ => {}
        }
        Ok(Some(piece))
    }
}

type Pieces = mpsc::Receiver<io::Result<Bytes>>;

/// Reads standard input to its end or its first error, on a thread that never delays the exit.
fn read_pieces() -> io::Result<Pieces> {
    let (sender, pieces) = mpsc::channel(1);
    std::thread::Builder::new().name("stdin".into()).spawn(move || {
        while let Some(piece) = read_piece().transpose() {
            let failed = piece.is_err();
            if sender.blocking_send(piece).is_err() || failed {
                break;
            }
        }
    })?;
    Ok(pieces)
}

/// What standard input has to give, or `None` at its end.
fn read_piece() -> io::Result<Option<Bytes>> {
    let mut piece = Vec::with_capacity(INPUT_PIECE_BYTES);
    loop {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None))?;
        // Reading a terminal from the background would stop the whole client.
        if stdin().is_terminal() && tcgetpgrp(stdin()).is_ok_and(|group| group != getpgrp()) {
            std::thread::sleep(FOREGROUND_CHECK);
            continue;
        }
        match rustix::io::read(stdin(), spare_capacity(&mut piece)) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            // `nohup` leaves a descriptor that cannot be read, and means no input by it.
            Ok(0) | Err(Errno::BADF) => return Ok(None),
            Ok(_) => return Ok(Some(piece.into())),
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Whether standard input is `/dev/null`, which ranks can open for themselves.
pub fn is_null() -> bool {
    kind() == Some((FileType::CharacterDevice, makedev(1, 3)))
}

pub fn is_file() -> bool {
    kind().is_some_and(|(kind, _)| kind == FileType::RegularFile)
}

fn kind() -> Option<(FileType, u64)> {
    fstat(stdin()).ok().map(|it| (FileType::from_raw_mode(it.st_mode), it.st_rdev))
}
