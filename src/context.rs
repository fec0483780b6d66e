//! What every command shares: the cluster that it talks to, and how it reports.

use std::{
    fmt::Display,
    io::{self, Write},
    path::PathBuf,
};

use serde::Serialize;

use crate::error::{Error, Result};

/// The options that every command takes.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Context {
    /// The cluster's directory [default: a rank's own runtime, or $FORTE_CLUSTER]
    #[arg(long, global = true, value_name = "DIR")]
    pub cluster: Option<PathBuf>,
    /// Print the API's objects
    #[arg(long, global = true)]
    pub json: bool,
}

impl Context {
    /// Prints `object` as one line of JSON under `--json`, and otherwise what `text` makes of it.
    pub fn report<T: Serialize, D: Display>(
        &self,
        object: &T,
        text: impl FnOnce(&T) -> D,
    ) -> Result<()> {
        if self.json {
            let line = serde_json::to_string(object).map_err(Error::io("write JSON"))?;
            print(line + "\n")
        } else {
            print(text(object))
        }
    }
}

/// Writes to stdout. Unlike `print!`, it does not panic when the reader has gone.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.to_string().as_bytes());
    written.and_then(|()| stdout.flush()).map_err(Error::Output)
}
