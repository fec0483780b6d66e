//! What a series of ending signals means: ask the job to stop, kill it, or give up on it.

use std::time::{Duration, Instant};

use forte_statemachine::Signal;

/// Quicker than any finger. `timeout` and others signal both a process and its group.
const ECHO: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Response {
    Cancel(Signal),
    Leave,
    Ignore,
}

#[derive(Default)]
pub(super) struct Interrupts {
    /// The first signal, and when the last that counted came.
    seen: Option<(Signal, Instant)>,
    killed: bool,
}

impl Interrupts {
    pub fn first(&self) -> Option<Signal> {
        self.seen.map(|(signal, _)| signal)
    }

    /// Only Ctrl-C cuts the grace short: a supervisor that repeats its SIGTERM does not mean that.
    pub fn respond(&mut self, signal: Signal, now: Instant) -> Response {
        match &mut self.seen {
            None => {
                self.seen = Some((signal, now));
                Response::Cancel(signal)
            }
            Some((_, last)) if signal != Signal::INT || now < *last + ECHO => Response::Ignore,
            Some(_) if self.killed => Response::Leave,
            Some((_, last)) => {
                (*last, self.killed) = (now, true);
                Response::Cancel(Signal::KILL)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Response::*, *};

    fn responses<const N: usize>(signals: [(Signal, u64); N]) -> [Response; N] {
        let (mut interrupts, start) = (Interrupts::default(), Instant::now());
        signals.map(|(signal, at)| interrupts.respond(signal, start + Duration::from_millis(at)))
    }

    #[test]
    fn ctrl_c_stops_then_kills_then_leaves() {
        let presses = [0, 200, 400].map(|at| (Signal::INT, at));
        assert_eq!(responses(presses), [Cancel(Signal::INT), Cancel(Signal::KILL), Leave]);
    }

    #[test]
    fn neither_an_echo_nor_a_repeated_term_cuts_the_grace_short() {
        let signals = [(Signal::INT, 0), (Signal::INT, 1), (Signal::TERM, 5000)];
        assert_eq!(responses(signals), [Cancel(Signal::INT), Ignore, Ignore]);
    }
}
