//! The `forte` command: wiring and presentation.

mod access;
mod command;
mod context;
mod doctor;
mod error;
mod table;
mod agent;
mod cluster;
mod daemon;
mod dashboard;
mod events;
mod follow;
mod gate;
mod home;
mod install;
mod jobs;
mod logging;
mod mpirun;
mod nodes;
mod registry;
mod run;
mod server;

use std::process::ExitCode;

fn main() -> ExitCode {
    command::main(std::env::args_os().collect())
}
