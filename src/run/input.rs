//! This process's standard input, on its way to a job. However it stops, the ranks see it end.

use std::{
    cell::Cell,
    future::pending,
    io::{self, IsTerminal},
    time::Duration,
};

use bytes::Bytes;
use forte_launcher::{node::Input, output::INPUT_PIECE_BYTES};
use forte_statemachine::{JobId, Stdin};
use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, poll},
    fs::{FileType, fstat, makedev},
    io::Errno,
    process::getpgrp,
    stdio::stdin,
    termios::tcgetpgrp,
};
use tokio::sync::{Notify, mpsc};
use uuid::Uuid;

use crate::{
    error::{Error, say},
    follow::Host,
};

/// How often a client in the background looks whether it has the terminal back.
const FOREGROUND_CHECK: Duration = Duration::from_millis(100);

/// Why input stopped before its end.
#[derive(Debug, thiserror::Error)]
enum InputError {
    #[error("cannot read standard input: {0}")]
    Read(#[from] io::Error),
    #[error(transparent)]
    Send(#[from] Error),
}

pub struct Feeder<'a, H> {
    host: &'a H,
    job: JobId,
    readers: Stdin,
    hung_up: Notify,
    cut_short: Cell<bool>,
}

impl<'a, H: Host> Feeder<'a, H> {
    pub fn new(host: &'a H, job: JobId, readers: Stdin) -> Self {
        Self { host, job, readers, hung_up: Notify::new(), cut_short: Cell::new(false) }
    }

    /// Returns once the ranks have been told that their input has ended, or no longer read it.
    pub async fn feed(&self) {
        if self.readers == Stdin::None {
            return;
        }
        let abandoned = async {
            self.hung_up.notified().await;
            // A pipe or a terminal goes with the session, but a file can still be sent whole.
            if kind().is_some_and(|(kind, _)| kind == FileType::RegularFile) {
                pending::<()>().await;
            }
        };
        let sent = tokio::select! {
            biased;
            sent = self.send_all() => sent,
            () = abandoned => Ok(()),
        };
        if let Err(error) = sent {
            self.cut_short.set(matches!(error, InputError::Read(_)));
            say(format!("the input is cut short: {error}"));
        }
        // Only now, so that a failure is on record before the ranks can finish.
        let end = Input { writer: Uuid::new_v4(), offset: 0, bytes: Bytes::new(), last: true };
        if let Err(error) = self.host.write_input(self.job, end).await {
            say(format!("cannot end the job's input: {error}"));
        }
    }

    /// Sends everything but the end, for as long as any rank reads it.
    async fn send_all(&self) -> Result<(), InputError> {
        let (writer, mut offset, mut pieces) = (Uuid::new_v4(), 0, read_pieces()?);
        while let Some(bytes) = pieces.recv().await.transpose()? {
            let length = bytes.len() as u64;
            let piece = Input { writer, offset, bytes, last: false };
            if !self.host.write_input(self.job, piece).await? {
                break;
            }
            offset += length;
        }
        Ok(())
    }

    /// Has [`Feeder::feed`] wait for no more input than is already there.
    pub fn hang_up(&self) {
        self.hung_up.notify_one();
    }

    /// Whether the ranks got only part of the input, because the rest could not be read.
    pub fn is_cut_short(&self) -> bool {
        self.cut_short.get()
    }
}

/// Reads standard input to its end or its first error, on a thread that never delays the exit.
fn read_pieces() -> io::Result<mpsc::Receiver<io::Result<Bytes>>> {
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

fn kind() -> Option<(FileType, u64)> {
    fstat(stdin()).ok().map(|it| (FileType::from_raw_mode(it.st_mode), it.st_rdev))
}
