//! The command tree, and the way from a command line to an exit status.

use std::{ffi::OsString, process::ExitCode};

use clap::{Parser, Subcommand};

use crate::{context::Context, error::Result};

/// Launch and supervise parallel jobs, with no single point of failure.
#[derive(Parser)]
#[command(name = "forte", version, max_term_width = 100)]
pub struct Cli {
    #[command(flatten)]
    context: Context,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {}

impl Command {
    async fn execute(self, context: &Context) -> Result<ExitCode> {
        match self {}
    }
}

/// Parses and executes a command line.
pub fn main(args: Vec<OsString>) -> ExitCode {
    let Cli { context, command } = Cli::parse_from(args);
    let Some(command) = command else { return ExitCode::SUCCESS };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime
        .map_err(crate::error::Error::io("start"))
        .and_then(|runtime| runtime.block_on(command.execute(&context)))
        .unwrap_or_else(|error| error.report(context.json))
}
