//! What every command shares: the cluster that it talks to, and how it reports.

use std::{
    fmt::Display,
    io::{self, Write},
    path::PathBuf,
};

use forte_api::Client;
use serde::Serialize;

use crate::{
    access::Access,
    error::{Error, Result},
};

/// The options that every command takes.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Context {
    /// The cluster's directory [default: $FORTE_CLUSTER, or inside a rank its own runtime]
    #[arg(long, global = true, value_name = "DIR")]
    pub cluster: Option<PathBuf>,
    /// Print the API's objects
    #[arg(long, global = true)]
    pub json: bool,
}

impl Context {
    /// The directory of the selected cluster, if one is selected.
    pub fn cluster_dir(&self) -> Option<PathBuf> {
        let from_environment = || std::env::var_os("FORTE_CLUSTER").filter(|dir| !dir.is_empty());
        self.cluster.clone().or_else(|| from_environment().map(PathBuf::from))
    }

    /// The way in to the selected cluster, or else to the runtime that started this process.
    pub fn access(&self) -> Result<Access> {
        match self.cluster_dir() {
            Some(dir) => Ok(Access::read(&dir)?),
            None => Access::of_this_rank()?.ok_or(Error::NoCluster),
        }
    }

    pub fn client(&self) -> Result<Client> {
        Ok(self.access()?.client()?)
    }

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
