//! Standard input, from a client to the ranks that read it.
//!
//! Input goes one piece at a time, each numbered by its offset and sent again until it is
//! acknowledged, so a failover neither loses nor repeats a byte. Only a rank's first start reads
//! it: a restarted rank finds its input empty.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use bytes::Bytes;
use forte_statemachine::{Attempt, Job, JobId, NodeName, RunId, Stdin, Step};
use futures_util::future::try_join_all;
use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, poll},
    io::Errno,
    process::getpgrp,
    stdio::stdin,
    termios::tcgetpgrp,
};
use tokio::sync::mpsc;
use uuid::Uuid;

use super::reader::RETRY;
use crate::{
    Error, Runtime,
    node::{Answer, Call, Input, Request},
};

/// The largest piece of input.
pub const INPUT_PIECE_BYTES: usize = 256 << 10;

/// How often a client in the background looks whether it has the terminal back.
const FOREGROUND_CHECK: Duration = Duration::from_millis(100);

/// Why input stopped before its end.
#[derive(Debug, thiserror::Error)]
pub enum InputError<E> {
    /// This process's own input failed. The ranks have been told that it ended.
    #[error("cannot read standard input: {0}")]
    Read(#[from] io::Error),
    /// It could not be passed on.
    #[error(transparent)]
    Send(E),
}

/// Writes one piece to the ranks of `job`, waiting for them to start and to make room. Returns
/// whether any of them will read more.
pub async fn write_input(runtime: &Runtime, job: JobId, input: Input) -> Result<bool, Error> {
    let nodes = runtime.until(job, readers).await?;
    let run = RunId { job, attempt: Attempt(0) };
    let write = async |node: &NodeName| loop {
        let call = Call { run, over: false, request: Request::Write(input.clone()) };
        match runtime.call(node, call).await {
            Ok(Answer::Written) => return Ok(true),
            Ok(Answer::Closed) => return Ok(false),
            _ => tokio::time::sleep(RETRY).await,
        }
        if !runtime.job(job, |job| job.run_id() == run && job.runs_on(node)).await? {
            return Ok::<_, Error>(false);
        }
    };
    Ok(try_join_all(nodes.iter().map(write)).await?.contains(&true))
}

/// The nodes whose ranks read input, once that is known.
fn readers(job: &Job) -> Option<Vec<NodeName>> {
    let stdin = job.spec.io.stdin;
    if stdin == Stdin::None || job.attempt != Attempt(0) || job.ended.is_some() {
        return Some(Vec::new());
    }
    let shares = job.run.shares.iter().filter(|(_, share)| match stdin {
        Stdin::Rank(rank) => share.live.contains(rank),
        _ => !share.live.is_empty(),
    });
    (job.run.step >= Step::Launch).then(|| shares.map(|(node, _)| node.clone()).collect())
}

/// Gives this process's standard input to `send` piece by piece, until it ends or `send` says that
/// nobody reads it. It is read on a thread that never delays the process's exit.
pub async fn send_stdin<E, F: Future<Output = Result<bool, E>>>(
    send: impl Fn(Input) -> F,
) -> Result<(), InputError<E>> {
    let (writer, mut offset) = (Uuid::new_v4(), 0);
    let (pieces, mut read) = mpsc::channel(1);
    std::thread::Builder::new().name("stdin".into()).spawn(move || {
        while let piece = read_piece()
            && let more = piece.as_ref().is_ok_and(|piece| !piece.is_empty())
            && pieces.blocking_send(piece).is_ok()
            && more
        {}
    })?;
    let mut outcome = Ok(());
    while let Some(piece) = read.recv().await {
        // Ranks would wait for ever for an input that does not end.
        let bytes = piece.map_err(|error| outcome = Err(error.into())).unwrap_or_default();
        let (length, last) = (bytes.len() as u64, bytes.is_empty());
        if !send(Input { writer, offset, bytes, last }).await.map_err(InputError::Send)? {
            break;
        }
        offset += length;
    }
    outcome
}

/// What standard input has to give; nothing at its end.
fn read_piece() -> io::Result<Bytes> {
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
            Ok(_) | Err(Errno::BADF) => return Ok(piece.into()),
            Err(errno) => return Err(errno.into()),
        }
    }
}
