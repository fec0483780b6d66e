//! The signals that a launcher acts on.

use std::{future::poll_fn, task::Poll};

use forte_statemachine::Signal;
use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{self, SignalKind};

use crate::error::{Error, Result};

/// What a signal asks for.
#[derive(Clone, Copy)]
pub enum Caught {
    /// End the job with this signal.
    End(Signal),
    /// Hand this signal to the ranks.
    Pass(Signal),
    Stop,
    Continue,
}

pub struct Signals {
    streams: Vec<(unix::Signal, Caught)>,
    /// Seen by [`Signals::ending`], and not yet acted on.
    held: Option<Signal>,
}

impl Signals {
    /// From now on, these signals wait to be read.
    pub fn catch() -> Result<Self> {
        let mut streams = Vec::new();
        for number in [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT] {
            let caught = match (number, Signal::try_from(number)) {
                (SIGHUP, _) if hang_ups_are_ignored() => continue,
                (_, Err(_)) => continue,
                (SIGTSTP, _) => Caught::Stop,
                (SIGCONT, _) => Caught::Continue,
                (SIGUSR1 | SIGUSR2, Ok(signal)) => Caught::Pass(signal),
                (_, Ok(signal)) => Caught::End(signal),
            };
            let stream = unix::signal(SignalKind::from_raw(number));
            streams.push((stream.map_err(Error::io("catch signals"))?, caught));
        }
        Ok(Self { streams, held: None })
    }

    /// The next signal. Cancel-safe.
    pub async fn next(&mut self) -> Caught {
        match self.held.take() {
            Some(signal) => Caught::End(signal),
            None => self.receive(|_| true).await,
        }
    }

    /// Waits for a signal that ends a job, and leaves it and all others to be read.
    pub async fn ending(&mut self) -> Signal {
        loop {
            if let Caught::End(signal) =
                self.receive(|caught| matches!(caught, Caught::End(_))).await
            {
                return *self.held.insert(signal);
            }
        }
    }

    /// Waits for such a signal other than a hang-up, of which a closing terminal may send two.
    pub async fn interruption(&mut self) {
        self.receive(|caught| matches!(caught, Caught::End(signal) if !is_hang_up(signal))).await;
    }

    async fn receive(&mut self, wanted: impl Fn(Caught) -> bool) -> Caught {
        poll_fn(|context| {
            let mut streams = self.streams.iter_mut().filter(|(_, caught)| wanted(*caught));
            streams
                .find_map(|(stream, caught)| {
                    stream.poll_recv(context).is_ready().then_some(*caught)
                })
                .map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

pub fn is_hang_up(signal: Signal) -> bool {
    signal.number() == SIGHUP
}

/// Whether this process was started under `nohup`.
#[allow(unsafe_code, reason = "no safe call reads a signal's disposition")]
fn hang_ups_are_ignored() -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Returns once this process has been stopped and continued.
pub fn stop_this_process() {
    use rustix::process::{Signal, getpid, kill_process};
    // A process may always signal itself.
    let _ = kill_process(getpid(), Signal::STOP);
}
