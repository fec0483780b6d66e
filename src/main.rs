//! The `forte` command: wiring and presentation.

mod access;
mod command;
mod context;
mod error;
mod table;

use std::process::ExitCode;

fn main() -> ExitCode {
    command::main(std::env::args_os().collect())
}
