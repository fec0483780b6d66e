//! How a run that is one node's part of a larger job learns whether the whole job has succeeded.
//!
//! The run writes one byte once its own ranks have succeeded. Its parent answers with one byte if
//! the whole job has, and otherwise hangs up. Until then, what the ranks left running stays in the
//! run's care, and so ends with it however it ends.

use std::{
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::net,
    },
};

use rustix::io::{FdFlags, fcntl_setfd};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

/// The run's end.
#[derive(Debug)]
pub struct Verdict(net::UnixStream);

/// The parent's end.
pub struct Judge(UnixStream);

impl Verdict {
    /// Both ends. The next program that is started inherits the run's.
    pub fn pair() -> io::Result<(Judge, Self)> {
        let (ours, theirs) = UnixStream::pair()?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        Ok((Judge(ours), Self(theirs.into_std()?)))
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Takes the descriptor that the parent has named. Call it once, before opening any other.
    #[allow(unsafe_code, reason = "the standard library cannot take an inherited descriptor")]
    pub fn inherit(descriptor: RawFd) -> io::Result<Self> {
        // SAFETY: this request touches no memory, and fails unless the descriptor is open.
        if unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: it is open, and was inherited, so nothing else in this process owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor) }.into()))
    }

    /// Says that this part has succeeded, and waits to hear whether the whole job has.
    pub async fn whole_job_succeeds(&self) -> bool {
        let ask = async {
            let mut socket = UnixStream::from_std(self.0.try_clone()?)?;
            socket.write_u8(1).await?;
            socket.read_u8().await
        };
        ask.await.is_ok()
    }
}

impl Judge {
    /// Waits until the run's part has succeeded, or the run has gone. Cancel-safe.
    pub async fn part_succeeds(&mut self) -> bool {
        self.0.read_u8().await.is_ok()
    }

    pub async fn announce(mut self, succeeded: bool) {
        if succeeded {
            // A run that has gone has nothing to spare.
            let _ = self.0.write_u8(1).await;
        }
    }
}
