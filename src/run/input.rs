//! This process's standard input, on its way to a job. However it stops, the ranks see it end.

mod whole;

use std::{
    cell::Cell,
    io::{self, IsTerminal},
    time::Duration,
};

use bytes::Bytes;
use forte_api::RankQuery;
use forte_launcher::{node::Input, output::INPUT_PIECE_BYTES};
use forte_statemachine::{JobId, JobSpec, Stdin};
use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, poll},
    fs::{FileType, fstat, makedev},
    io::Errno,
    process::getpgrp,
    stdio::stdin,
    termios::tcgetpgrp,
};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

pub use self::whole::add_whole_input;
use crate::{
    error::{Error, say},
    follow::Host,
    jobs::all_procs,
};

/// How often a client in the background looks whether it has the terminal back.
const FOREGROUND_CHECK: Duration = Duration::from_millis(100);

/// After a hang-up, input that has had nothing to give for this long counts as ended.
const IDLE_AFTER_HANG_UP: Duration = Duration::from_secs(1);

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
    may_restart: bool,
    hung_up: CancellationToken,
    has_read: Cell<bool>,
    cut_short: Cell<bool>,
}

impl<'a, H: Host> Feeder<'a, H> {
    pub fn new(host: &'a H, job: JobId, spec: &JobSpec) -> Self {
        Self {
            host,
            job,
            readers: if spec.io.input.is_some() { Stdin::None } else { spec.io.stdin },
            may_restart: spec.may_restart(),
            hung_up: CancellationToken::new(),
            has_read: Cell::new(false),
            cut_short: Cell::new(false),
        }
    }

    /// Returns once the ranks have been told that their input has ended, or no longer read it.
    pub async fn feed(&self) {
        if self.readers == Stdin::None {
            return;
        }
        if let Err(error) = self.send_all().await {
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
        while let Some(bytes) = self.next_piece(&mut pieces).await.transpose()? {
            self.has_read.set(true);
            let length = bytes.len() as u64;
            let piece = Input { writer, offset, bytes, last: false };
            if !self.host.write_input(self.job, piece).await? {
                break;
            }
            offset += length;
        }
        Ok(())
    }

    async fn next_piece(&self, pieces: &mut Pieces) -> Option<io::Result<Bytes>> {
        let idle = async {
            self.hung_up.cancelled().await;
            sleep(IDLE_AFTER_HANG_UP).await;
        };
        // A file is never idle, however slow its disk.
        let may_idle = kind().is_none_or(|(kind, _)| kind != FileType::RegularFile);
        tokio::select! {
            biased;
            piece = pieces.recv() => piece,
            () = idle, if may_idle => None,
        }
    }

    /// Has [`Feeder::feed`] go on only for as long as input keeps coming.
    pub fn hang_up(&self) {
        self.hung_up.cancel();
    }

    /// Whether the ranks of the ended job finished without all of the input. The user is told why.
    pub async fn missed_input(&self) -> Result<bool, Error> {
        // What is typed answers the rank that asked for it.
        let was_sent = self.has_read.get() && !stdin().is_terminal();
        if self.may_restart && was_sent && self.has_restarted_reader().await? {
            say(
                "a rank restarted without its standard input, which can be given again only if it \
                 is 1 MiB at most and has ended at the start; have the job read a file, as in \
                 sh -c 'PROGRAM < FILE', or give --stdin none",
            );
            return Ok(true);
        }
        Ok(self.cut_short.get())
    }

    async fn has_restarted_reader(&self) -> Result<bool, Error> {
        let client = self.host.client();
        if client.job(self.job).await?.summary.attempt.0 > 0 {
            return Ok(true);
        }
        let procs = all_procs(client, self.job, &RankQuery::default()).await?;
        Ok(procs.iter().any(|proc| proc.restarts > 0 && self.readers.includes(proc.rank)))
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

fn kind() -> Option<(FileType, u64)> {
    fstat(stdin()).ok().map(|it| (FileType::from_raw_mode(it.st_mode), it.st_rdev))
}
