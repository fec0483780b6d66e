//! The process that runs one round's workers: this command line again, with a seat in a variable.

use std::{
    cell::Cell,
    os::unix::process::{ExitStatusExt, parent_id},
};

use forte_registry::Json;
use forte_statemachine::TorchPart;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use tokio::process::{Child, Command};

use super::round::Round;
use crate::{
    error::{Error, FAILURE, Result},
    follow::{Caught, Signals, stop_this_process},
    run::{Judge, Verdict},
    torchrun::TorchrunError,
};

/// A node's place in one attempt.
#[derive(Serialize, Deserialize)]
pub struct Seating {
    pub part: TorchPart,
    pub master_addr: String,
    pub master_port: u16,
}

impl Seating {
    /// Holds the process id of the command that attends the rendezvous, the seating, and the
    /// descriptor of a [`Verdict`].
    pub const VARIABLE: &str = "FORTE_TORCHRUN_SEATING";

    /// The seating that this process was started for, if any. It then dies with its parent.
    pub fn inherited() -> Result<Option<(Self, Verdict)>> {
        let Ok(text) = std::env::var(Self::VARIABLE) else { return Ok(None) };
        let (parent, seating, descriptor): (u32, Self, i32) =
            serde_json::from_str(&text).map_err(TorchrunError::Record)?;
        set_parent_process_death_signal(Some(Signal::KILL)).map_err(Error::io("watch a parent"))?;
        if parent != parent_id() {
            return Err(TorchrunError::LeaseLost.into());
        }
        let verdict = Verdict::inherit(descriptor).map_err(Error::io("reach the parent"))?;
        Ok(Some((seating, verdict)))
    }
}

/// The workers of one round. They are killed if this is dropped.
pub struct Workers<'a> {
    child: Child,
    judge: Judge,
    relay: &'a Relay,
    round: u64,
    told_to_stop: bool,
}

/// How a round's workers ended.
pub enum Exit {
    /// This command was signalled, and is to exit with this status.
    Interrupted(u8),
    /// `status` is what this command exits with, should the job fail now.
    Finished { round: u64, succeeded: bool, status: u8 },
}

impl<'a> Workers<'a> {
    pub fn start(round: &Round, part: TorchPart, relay: &'a Relay) -> Result<Self> {
        let seating = Seating {
            part,
            master_addr: round.master_addr.clone(),
            master_port: round.master_port,
        };
        let (judge, verdict) = Verdict::pair().map_err(Error::io("start the workers"))?;
        let seating = Json::of(&(std::process::id(), seating, verdict.descriptor()))
            .map_err(TorchrunError::Record)?;
        let mut args = std::env::args_os();
        let mut command = Command::new(forte_launcher::system::own_program());
        command.arg0(args.next().unwrap_or_default()).args(args);
        forte_launcher::resources::pass_on_limits(command.as_std_mut());
        let child = command.env(Seating::VARIABLE, seating.as_str()).kill_on_drop(true).spawn();
        let child = child.map_err(Error::io("start the workers"))?;
        relay.child.set(child.id().and_then(|id| Pid::from_raw(id as i32)));
        Ok(Self { child, judge, relay, round: round.number, told_to_stop: false })
    }

    /// Asks them to stop, once.
    pub fn stop(&mut self) {
        if !std::mem::replace(&mut self.told_to_stop, true) {
            self.relay.send(Some(Signal::TERM));
        }
    }

    /// Waits until the workers have exited. After a success their process waits for
    /// [`Self::conclude`]. Cancel-safe.
    pub async fn wait(&mut self) -> Result<Exit> {
        let (succeeded, code) = tokio::select! {
            true = self.judge.part_succeeds() => (true, None),
            exit = self.child.wait() => {
                let exit = exit.map_err(Error::io("wait for the workers"))?;
                (exit.success(), exit.code().or(exit.signal().map(|signal| 128 + signal)))
            }
        };
        self.relay.child.set(None);
        if let Some(status) = self.relay.interrupted.get() {
            return Ok(Exit::Interrupted(status));
        }
        let own = code.filter(|&code| code != 0 && !self.told_to_stop);
        let status = own.map_or(FAILURE, |code| code as u8);
        Ok(Exit::Finished { round: self.round, succeeded, status })
    }

    /// Lets what the workers left running live on if the whole job `succeeded`, or has it killed.
    pub async fn conclude(mut self, succeeded: bool) {
        self.judge.announce(succeeded).await;
        let _ = self.child.wait().await;
    }
}

/// Hands signals to the process that runs this round's workers.
#[derive(Default)]
pub struct Relay {
    child: Cell<Option<Pid>>,
    /// The exit status for the first signal that asked for an end.
    interrupted: Cell<Option<u8>>,
}

impl Relay {
    fn send(&self, signal: Option<Signal>) {
        if let Some((child, signal)) = self.child.get().zip(signal) {
            let _ = kill_process(child, signal);
        }
    }

    /// Returns only if a signal asks for an end while there are no workers to wait for.
    pub async fn pass_on(&self, mut signals: Signals) -> u8 {
        loop {
            match signals.next().await {
                Caught::End(signal) if self.child.get().is_none() => return signal.exit_code(),
                Caught::End(signal) => {
                    self.interrupted.set(self.interrupted.get().or(Some(signal.exit_code())));
                    self.send(Signal::from_named_raw(signal.number()));
                }
                Caught::Pass(signal) => self.send(Signal::from_named_raw(signal.number())),
                Caught::Stop => {
                    self.send(Some(Signal::TSTP));
                    stop_this_process();
                }
                Caught::Continue => self.send(Some(Signal::CONT)),
            }
        }
    }
}
