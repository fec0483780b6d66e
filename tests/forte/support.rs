//! What the tests share. Every wait has a limit, and every process is removed by its id.

pub mod hosts;
mod http;
mod mount;
mod mpi;
mod process;
mod ranks;
mod site;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

pub use hosts::Hosts;
pub use http::{Http, column};
pub use mount::Mount;
pub use mpi::{Mpi, ON_LOOPBACK};
pub use process::{Drive, FORTE, Finished, Running, command, is_alive, process_state, signal};
pub use ranks::{AWAIT_GO, IDLE, noise, process_status};
pub use rustix::process::Signal;
pub use site::{MARK, Site, everywhere};

/// The limit for anything that should happen promptly. Generous, for busy machines.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll(PATIENCE, probe) {
        Some(value) => value,
        None => panic!("gave up waiting for {what}"),
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let value = probe();
        if value.is_some() || start.elapsed() > limit {
            return value;
        }
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(50)));
    }
}
