//! Which hosts a slow launch is waiting for: one live line on a terminal, and rare lines in a log.

use std::{
    cell::Cell,
    collections::BTreeSet,
    io::{self, IsTerminal},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use forte_launcher::starters::Notice;
use forte_statemachine::{NodeName, placement::hostlist};

use crate::{context::print_to_stderr, error::say};

/// A quicker launch shows nothing.
const SLOW: Duration = Duration::from_secs(1);
/// Unasked, a log gets its first line only after this, and each next after twice as long.
const SLOW_FOR_A_LOG: Duration = Duration::from_secs(5);
const CLEAR_LINE: &str = "\r\x1b[K";
const NAMES_SHOWN: usize = 200;

pub struct Progress {
    tally: Tally,
    total: usize,
    begun: Instant,
    asked_for: bool,
    next_line: Cell<Duration>,
    drawn: Cell<bool>,
}

#[derive(Clone)]
pub struct Tally(Arc<Mutex<State>>);

struct State {
    missing: BTreeSet<NodeName>,
    copying: bool,
    changed: Instant,
}

impl Tally {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note(&self, notice: Notice) {
        let mut state = self.state();
        match notice {
            Notice::Arrived(host) => _ = state.missing.remove(host),
            Notice::Copying(_) => state.copying = true,
            Notice::Said(..) => return,
        }
        state.changed = Instant::now();
    }
}

impl Progress {
    pub fn new(hosts: impl Iterator<Item = NodeName>, asked_for: bool) -> Self {
        let (missing, begun) = (BTreeSet::from_iter(hosts), Instant::now());
        let first = if asked_for || io::stderr().is_terminal() { SLOW } else { SLOW_FOR_A_LOG };
        Self {
            total: missing.len(),
            tally: Tally(Arc::new(Mutex::new(State { missing, copying: false, changed: begun }))),
            begun,
            asked_for,
            next_line: first.into(),
            drawn: false.into(),
        }
    }

    pub fn tally(&self) -> Tally {
        self.tally.clone()
    }

    /// The time since any host got further.
    pub fn idle(&self) -> Duration {
        self.tally.state().changed.elapsed()
    }

    pub fn show(&self) {
        let (state, elapsed) = (self.tally.state(), self.begun.elapsed());
        if elapsed < self.next_line.get() || state.missing.is_empty() {
            return;
        }
        let line = format!(
            "{} of {} hosts started after {}s{}; waiting for {:.NAMES_SHOWN$}",
            self.total - state.missing.len(),
            self.total,
            elapsed.as_secs(),
            if state.copying { ", copying Forte" } else { "" },
            hostlist::compress(&state.missing),
        );
        if let Ok(size) = rustix::termios::tcgetwinsize(io::stderr()) {
            // A line that wraps could not be drawn over.
            let width = usize::from(size.ws_col).checked_sub(1).unwrap_or(79);
            print_to_stderr(format_args!("{CLEAR_LINE}{:.width$}", format!("forte: {line}")));
            self.drawn.set(true);
        } else {
            say(line);
            self.next_line.set(elapsed + if self.asked_for { SLOW } else { elapsed });
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.drawn.get() {
            print_to_stderr(CLEAR_LINE);
        }
    }
}
