//! The `forte` command: wiring and presentation.

mod access;
mod agent;
mod allocator;
mod cluster;
mod command;
mod context;
mod daemon;
mod dashboard;
mod doctor;
mod error;
mod events;
mod follow;
mod gate;
mod home;
mod hosts;
mod install;
mod jobs;
mod logging;
mod machine;
mod mpirun;
mod nodes;
mod outpost;
mod registry;
mod run;
mod server;
mod table;
mod torchrun;

use std::process::ExitCode;

// The standard library's unwinder, linked in. Loading it as a shared library would add 2% to a launch.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code, reason = "the block declares nothing")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}

fn main() -> ExitCode {
    allocator::keep_freed_buffers();
    machine::run_within_limits(|| command::main(std::env::args_os().collect()))
}
