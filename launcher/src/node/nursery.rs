//! The nursery: a small, single-threaded process that forks shepherds and cleans up after them.
//!
//! Forking a process this small costs far less than executing the binary again. It is also a
//! subreaper, so when a shepherd is killed, whatever its ranks left behind lands here and is
//! removed before the agent hears of it. It ends once its agent and all its shepherds have.

mod system;

use std::{
    collections::HashMap,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
    process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid},
};

pub(super) use self::system::ChildSignals;
use super::{
    litter::{Litter, temporary_name},
    shared_buffer::SharedBuffer,
    shepherd::{self, refuse},
    socket, tree,
};
use crate::system::{Role, check_calls};

/// How long the nursery may neglect its shepherds to tell the agent why it cannot have another.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(1);

/// The agent's handle on its nursery.
#[derive(Debug)]
pub struct Nursery {
    pid: Pid,
    requests: UnixStream,
    /// A shepherd that was forked at once, so that its start overlaps the agent's.
    first: Option<(UnixStream, Option<SharedBuffer>)>,
    temporary_file: PathBuf,
}

impl Nursery {
    /// Starts the nursery. Call it early, while this process is small: every shepherd is a copy.
    /// From here on, soft limits that were meant for ranks no longer bind this process.
    pub fn fork() -> io::Result<Self> {
        check_calls(Role::Job).map_err(io::Error::other)?;
        crate::resources::lift_limits();
        Self::fork_with(temporary_name()?)
    }

    fn fork_with(temporary_file: PathBuf) -> io::Result<Self> {
        let (requests, their_requests) = UnixStream::pair()?;
        let (first, their_first) = UnixStream::pair()?;
        let (their_buffer, buffer) = SharedBuffer::pair().unzip();
        let pid = system::fork(|| {
            match system::detach(c"forte-nursery", [their_requests.as_fd(), their_first.as_fd()]) {
                Ok(()) => serve(their_requests, their_first.into(), their_buffer)?,
                Err(error) => {
                    // Now, or a request could be taken and never answered.
                    drop(their_requests);
                    refuse(their_first.into(), &error, None);
                }
            }
            let _ = std::fs::remove_file(&temporary_file);
            Ok(())
        })?;
        Ok(Self { pid, requests, first: Some((first, buffer)), temporary_file })
    }

    /// A name for one file of the agent's, which is deleted at the end however the agent ends.
    pub fn temporary_file(&self) -> &Path {
        &self.temporary_file
    }

    /// A connection to a new, idle shepherd. If none can be forked, its run is reported as not started.
    pub(super) fn shepherd(&mut self) -> io::Result<(UnixStream, Option<SharedBuffer>)> {
        if let Some(first) = self.first.take() {
            return Ok(first);
        }
        let (ours, theirs) = UnixStream::pair()?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let rights = [theirs.as_fd()];
        control.push(SendAncillaryMessage::ScmRights(&rights));
        let flags = SendFlags::NOSIGNAL;
        match sendmsg(&self.requests, &[IoSlice::new(&[0])], &mut control, flags) {
            Err(rustix::io::Errno::PIPE) => {
                // Someone killed the nursery. Its shepherds carry on without it.
                let _ = waitpid(Some(self.pid), WaitOptions::NOHANG);
                *self = Self::fork_with(self.temporary_file.clone())?;
                self.shepherd()
            }
            sent => Ok(sent.map(|_| (ours, None))?),
        }
    }

    /// Waits until the nursery and all its shepherds are gone. Close their connections first.
    pub(super) async fn close(self) -> io::Result<()> {
        let Self { pid, requests, first, .. } = self;
        drop(first);
        socket::hang_up(requests).await?;
        waitpid(Some(pid), WaitOptions::empty())?;
        Ok(())
    }
}

/// What the nursery keeps of a shepherd.
struct Ward {
    litter: Litter,
    /// Held open, so that the agent sees it close only after the clean-up.
    _connection: OwnedFd,
}

fn serve(requests: UnixStream, first: OwnedFd, buffer: Option<SharedBuffer>) -> io::Result<()> {
    let signals = ChildSignals::new()?;
    let original = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: original.maximum, ..original });
    let mut wards = HashMap::new();
    wards.extend(bear(first, buffer, None));
    let mut agent_alive = true;
    while agent_alive || !wards.is_empty() {
        let mut ready =
            [PollFd::new(&signals, PollFlags::IN), PollFd::new(&requests, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut ready[..1 + usize::from(agent_alive)], None))?;
        let [ended, requested] = ready.map(|fd| !fd.revents().is_empty());
        if ended {
            let mut killed = Vec::new();
            tree::reap(&signals, |pid, status| {
                killed.extend(wards.remove(&pid).filter(|_| status.exit_status() != Some(0)));
            });
            if !killed.is_empty() {
                tree::sweep(|pid| wards.contains_key(&pid));
                killed.iter_mut().for_each(|ward| ward.litter.remove_for_shepherd());
            }
        }
        if requested {
            match receive(&requests) {
                Some(connection) => {
                    wards.extend(connection.and_then(|it| bear(it, None, Some(REFUSAL_PATIENCE))))
                }
                None => agent_alive = false,
            }
        }
    }
    Ok(())
}

/// The next request, or `None` once the agent has gone. A request loses its connection when this
/// process is out of descriptors.
fn receive(requests: &UnixStream) -> Option<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received = recvmsg(requests, &mut [IoSliceMut::new(&mut [0])], &mut control, flags).ok()?;
    let connection = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
        _ => None,
    });
    (received.bytes > 0).then_some(connection)
}

fn bear(
    connection: OwnedFd,
    buffer: Option<SharedBuffer>,
    patience: Option<Duration>,
) -> Option<(Pid, Ward)> {
    let forked = Litter::new().and_then(|litter| {
        let pid = system::fork(|| {
            let connection = connection.try_clone()?;
            system::become_shepherd(connection.as_fd())?;
            shepherd::serve(connection.into(), buffer, litter.clone())
        })?;
        Ok((pid, litter))
    });
    match forked {
        Ok((pid, litter)) => Some((pid, Ward { litter, _connection: connection })),
        Err(error) => {
            refuse(connection, &error, patience);
            None
        }
    }
}
