//! Telling the agent why it gets no shepherd, which would otherwise look like a shepherd's death.

use std::{
    io,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::connection::Connection;
use crate::{
    node::wire::{self, FromShepherd, ToShepherd},
    system::limit_hint,
};

/// Waits for the run that the agent sends on `connection`, and reports that it cannot start.
pub(in crate::node) fn refuse(connection: OwnedFd, error: &io::Error, patience: Option<Duration>) {
    let error = io::Error::other(format!("{error}{}", limit_hint(error)));
    let (mut agent, begun) = (Connection::new(connection.into()), Instant::now());
    let mut answer = || -> io::Result<()> {
        loop {
            let left = patience.map(|patience| patience.saturating_sub(begun.elapsed()));
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            if poll(&mut [PollFd::new(&agent, PollFlags::IN)], left.as_ref())? == 0 {
                return Ok(());
            }
            if let Some(ToShepherd::Start(start)) = agent.receive()?.into_iter().next() {
                let report = wire::not_started(start.assignment.share.ranks, &error);
                agent.queue(&FromShepherd::Report(report))?;
                return agent.flush();
            }
        }
    };
    // The agent has gone, and there is nobody left to tell.
    let _ = answer();
}
