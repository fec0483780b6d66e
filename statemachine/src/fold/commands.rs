//! Clients' orders.

use super::Fold;
use crate::{Change, Command, RankSet, Rejection, Signal, Step, Stop, fact::check_checkpoint};

impl Fold<'_> {
    /// Carries out a command. One that is already in force succeeds and emits nothing.
    pub fn command(&mut self, command: Command) -> Result<(), Rejection> {
        match command {
            Command::Cancel { signal } => self.cancel(signal),
            Command::CancelRanks(ranks) => {
                self.require_running()?;
                self.require_ranks(&ranks)?;
                if !ranks.is_subset(&self.job.run.cancelled) {
                    self.emit(Change::RanksCancelled { ranks });
                }
            }
            Command::Signal { signal, ranks } => {
                self.require_running()?;
                let ranks = ranks.unwrap_or_else(|| (0..self.job.size()).into());
                self.require_ranks(&ranks)?;
                self.emit(Change::Signalled { signal, ranks });
            }
            Command::Suspend | Command::Resume => {
                self.require_running()?;
                match (command == Command::Suspend, self.job.run.suspended) {
                    (true, false) => self.emit(Change::Suspended),
                    (false, true) => self.emit(Change::Resumed),
                    _ => {}
                }
            }
            Command::Advance(to) => self.advance(to),
            Command::Release(gate) if self.job.held.contains(&gate) => {
                self.emit(Change::Released { gate });
            }
            Command::Release(gate) if self.job.spec.hold.contains(&gate) => {}
            Command::Release(gate) => return Err(Rejection::NotHeld(gate)),
            Command::Checkpoint { reference } => {
                check_checkpoint(&reference)?;
                self.emit(Change::Checkpointed { reference });
            }
        }
        Ok(())
    }

    pub fn cancel(&mut self, signal: Option<Signal>) {
        let signal = signal.unwrap_or(self.job.spec.ending.signal);
        let run = &self.job.run;
        // A job that has failed for good, or whose ranks have all finished, keeps its status.
        let undecided = run.failures.is_empty() && run.step < Step::Terminate;
        if self.job.cancelled.is_none() && (undecided || self.job.will_restart()) {
            self.emit(Change::Cancelled { signal });
        }
        self.advance(Step::Deallocate);
        self.stop(Stop { signal, timed_out: false });
    }

    fn advance(&mut self, to: Step) {
        if to > self.job.limit {
            self.emit(Change::Advanced { to });
        }
    }

    pub(super) fn require_running(&self) -> Result<(), Rejection> {
        match self.job.run.step {
            Step::Launch => Ok(()),
            _ => Err(Rejection::NotRunning(self.job.id)),
        }
    }

    pub(super) fn require_ranks(&self, ranks: &RankSet) -> Result<(), Rejection> {
        let size = self.job.size();
        match ranks.last() {
            Some(last) if last.0 < size => Ok(()),
            _ => Err(Rejection::UnknownRanks { ranks: ranks.clone(), size }),
        }
    }
}
