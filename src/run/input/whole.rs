//! Standard input as part of the job, for ranks that no client will be there to send it to: those
//! of a detached job, and those that restart.
//!
//! The input is copied without being consumed, so a shell's `while read` loop keeps its own.

use std::{
    io::{self, IsTerminal, Read},
    os::unix::fs::MetadataExt,
    time::Duration,
};

use forte_launcher::system::refused;
use forte_statemachine::{InputText, JobSpec, Stdin};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{FileType, fstat, tell},
    io::{ioctl_fionread, pread, retry_on_intr},
    pipe::{SpliceFlags, fcntl_setpipe_size, tee},
    process::getppid,
    stdio::stdin,
};

use crate::{error::Error, mpirun::UsageError};

/// How long the writer of a pipe has to finish, before a detached job is refused.
const DETACHED_WAIT: Duration = Duration::from_secs(2);

/// The same for a job that may restart, which is then sent its input as it comes.
const ATTACHED_WAIT: Duration = Duration::from_millis(200);

enum Found {
    /// Nothing that is meant for this command: a terminal, or an idle stream of the caller's.
    Nothing,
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
        Found::Unfinished if detached => {
            return Err(Error::Usage(UsageError::Conflict(
                "a detached job takes up to 1 MiB of standard input, which must have ended; have \
                 the job read a file, as in sh -c 'PROGRAM < FILE', or give --stdin none",
            )));
        }
        Found::Nothing | Found::Unfinished => {}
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
        FileType::Fifo => copy_pipe(wait),
        FileType::Socket if ioctl_fionread(stdin()).unwrap_or(0) == 0 => Ok(Found::Nothing),
        _ => Ok(Found::Unfinished),
    }
}

fn copy_file() -> io::Result<Found> {
    let start = tell(stdin())?;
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

fn copy_pipe(wait: Duration) -> io::Result<Found> {
    if ioctl_fionread(stdin())? == 0 && is_inherited() {
        return Ok(Found::Nothing);
    }
    // The writer can finish only if the pipe takes all of it. If it cannot grow, less fits.
    let _ = fcntl_setpipe_size(stdin(), InputText::MAX_BYTES);
    // With no event asked for, only the closing of the other end is reported.
    let mut closed = [PollFd::from_borrowed_fd(stdin(), PollFlags::empty())];
    let wait = Timespec::try_from(wait).ok();
    if retry_on_intr(|| poll(&mut closed, wait.as_ref()))? == 0 {
        return Ok(Found::Unfinished);
    }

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

/// Whether the caller has the same input, as in CI or over ssh, and so did not make it for this
/// command.
fn is_inherited() -> bool {
    let callers = getppid().and_then(|pid| std::fs::metadata(format!("/proc/{pid}/fd/0")).ok());
    let own = fstat(stdin()).ok();
    callers.zip(own).is_some_and(|(it, own)| (it.dev(), it.ino()) == (own.st_dev, own.st_ino))
}
