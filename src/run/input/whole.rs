//! Standard input as part of the job, for ranks that no client will be there to send it to: those
//! of a detached job, and those that restart.
//!
//! The input is copied without being consumed, so a shell's `while read` loop keeps its own.

use std::{
    io::{self, IsTerminal, Read},
    time::Duration,
};

use forte_launcher::system::refused;
use forte_statemachine::{InputText, JobSpec, Stdin};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{FileType, fstat, tell},
    io::{ioctl_fionread, pread, retry_on_intr},
    net::{RecvFlags, recv},
    pipe::{SpliceFlags, fcntl_setpipe_size, tee},
    stdio::stdin,
};

use super::origin::Origin;
use crate::{
    error::{Error, say},
    mpirun::UsageError,
};

/// How long the writer of a pipe has to finish, before a detached job is refused.
const DETACHED_WAIT: Duration = Duration::from_secs(2);

/// The same for a job that may restart, which is then sent its input as it comes.
const ATTACHED_WAIT: Duration = Duration::from_millis(200);

enum Found {
    /// Nothing that is meant for this command: a terminal, or a session's idle stream.
    Nothing,
    /// The caller has kept its end open, and has sent nothing.
    Silent,
    Whole(Vec<u8>),
    /// More than a job can carry, or a stream that has not ended.
    Unfinished,
}

/// Makes standard input part of `spec` if the job needs that.
pub fn add_whole_input(spec: &mut JobSpec, detached: bool) -> Result<(), Error> {
    if spec.io.stdin == Stdin::None || !detached && !spec.may_restart() {
        return Ok(());
    }
    let wait = if detached { DETACHED_WAIT } else { ATTACHED_WAIT };
    match find(wait).map_err(Error::io("read standard input"))? {
        Found::Whole(bytes) if bytes.is_empty() => spec.io.stdin = Stdin::None,
        Found::Whole(bytes) => spec.io.input = Some(bytes.into()),
        Found::Nothing if detached => spec.io.stdin = Stdin::None,
        Found::Silent if detached => {
            say(
                "nothing has come on standard input, so the job gets none; --stdin none skips the wait",
            );
            spec.io.stdin = Stdin::None;
        }
        Found::Unfinished if detached => {
            return Err(Error::Usage(UsageError::Conflict(
                "a detached job takes up to 1 MiB of standard input, which must have ended; have \
                 the job read a file, as in sh -c 'PROGRAM < FILE', or give --stdin none",
            )));
        }
        Found::Nothing | Found::Silent | Found::Unfinished => {}
    }
    Ok(())
}

fn find(wait: Duration) -> io::Result<Found> {
    let is_write_only = rustix::fs::fcntl_getfl(stdin())?.contains(rustix::fs::OFlags::WRONLY);
    if is_write_only || stdin().is_terminal() {
        return Ok(Found::Nothing);
    }
    match FileType::from_raw_mode(fstat(stdin())?.st_mode) {
        FileType::RegularFile => copy_file(),
        kind @ (FileType::Fifo | FileType::Socket) => copy_stream(kind, wait),
        _ => Ok(Found::Unfinished),
    }
}

fn copy_file() -> io::Result<Found> {
    let start = tell(stdin()).map_err(refused("lseek"))?;
    let mut bytes = vec![0; InputText::MAX_BYTES + 1];
    let mut length = 0;
    while length < bytes.len() {
        match pread(stdin(), &mut bytes[length..], start + length as u64)? {
            0 => {
                bytes.truncate(length);
                return Ok(Found::Whole(bytes));
            }
            more => length += more,
        }
    }
    Ok(Found::Unfinished)
}

fn copy_stream(kind: FileType, wait: Duration) -> io::Result<Found> {
    if !becomes(PollFlags::IN, Duration::ZERO)? {
        match Origin::of_stdin() {
            Origin::Session => return Ok(Found::Nothing),
            Origin::Caller if !becomes(PollFlags::IN, wait / 2)? => return Ok(Found::Silent),
            Origin::Caller | Origin::Pipeline => {}
        }
    }
    // The writer can finish only if the pipe takes all of it. If it cannot grow, less fits.
    let _ = fcntl_setpipe_size(stdin(), InputText::MAX_BYTES);
    if !becomes(PollFlags::RDHUP, wait)? {
        return Ok(Found::Unfinished);
    }
    if kind == FileType::Socket { copy_socket() } else { copy_pipe() }
}

/// Waits for an event on standard input. The closing of a pipe's other end always counts.
fn becomes(event: PollFlags, wait: Duration) -> io::Result<bool> {
    let mut watched = [PollFd::from_borrowed_fd(stdin(), event)];
    let wait = Timespec::try_from(wait).ok();
    Ok(retry_on_intr(|| poll(&mut watched, wait.as_ref()))? > 0)
}

fn copy_socket() -> io::Result<Found> {
    let mut bytes = vec![0; InputText::MAX_BYTES + 1];
    let (length, _) = recv(stdin(), &mut bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
    bytes.truncate(length);
    Ok(if length <= InputText::MAX_BYTES { Found::Whole(bytes) } else { Found::Unfinished })
}

fn copy_pipe() -> io::Result<Found> {
    let length = ioctl_fionread(stdin())? as usize;
    let (mut copy, writer) = io::pipe()?;
    let _ = fcntl_setpipe_size(&writer, InputText::MAX_BYTES);
    let copied = tee(stdin(), &writer, InputText::MAX_BYTES, SpliceFlags::NONBLOCK)
        .map_err(refused("tee"))?;
    drop(writer);
    let mut bytes = Vec::new();
    copy.read_to_end(&mut bytes)?;
    Ok(if copied == length { Found::Whole(bytes) } else { Found::Unfinished })
}
