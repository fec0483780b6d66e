//! What every command shares: the cluster that it talks to, and how it reports.

use std::{
    fmt::Display,
    io::{self, Write},
    path::PathBuf,
};

use forte_api::{Client, ClientError};
use forte_launcher::system::Role;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    access::Access,
    cluster::DOWN_MARK,
    error::{Error, Result},
    machine,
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
        machine::require(Role::Client)?;
        match self.cluster_dir() {
            Some(dir) => Ok(Access::read(&dir)?),
            None => Access::of_this_rank()?.ok_or(Error::NoCluster),
        }
    }

    /// A client, which waits through an outage unless `cluster down` is its cause.
    pub fn client(&self) -> Result<Client> {
        let access = self.access()?;
        match self.cluster_dir() {
            Some(dir) if dir.join(DOWN_MARK).exists() && access.is_down() => Err(Error::Down(dir)),
            _ => Ok(access.client()?),
        }
    }

    /// Waits for `work`, which would sit out any outage, unless `cluster down` is the cause.
    pub async fn unless_taken_down<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mark = self.cluster_dir().map(|dir| dir.join(DOWN_MARK));
        // An older mark says nothing: the servers may have been started by hand since.
        let Some(mark) = mark.filter(|mark| !mark.exists()) else { return work.await };
        let marked = async {
            while !mark.exists() {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = marked => Err(Error::TakenDown),
        }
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

    /// Prints `object` under `--json`, and otherwise nothing.
    pub fn acknowledge(&self, object: &impl Serialize) -> Result<()> {
        self.report(object, |_| "")
    }
}

/// Writes to stdout. Unlike `print!`, it does not panic when the reader has gone.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.to_string().as_bytes());
    written.and_then(|()| stdout.flush()).map_err(Error::Output)
}

/// Writes to stderr, in one piece.
pub fn print_to_stderr(text: impl Display) {
    // With stderr gone there is nobody left to tell.
    let _ = io::stderr().write_all(text.to_string().as_bytes());
}

/// Every row of a paged list. `page` gives the rows after a cursor, and the next cursor.
pub async fn all_pages<Row, Cursor>(
    page: impl AsyncFn(Option<Cursor>) -> Result<(Vec<Row>, Option<Cursor>), ClientError>,
) -> Result<Vec<Row>> {
    let (mut rows, mut next) = page(None).await?;
    while next.is_some() {
        let more;
        (more, next) = page(next).await?;
        rows.extend(more);
    }
    Ok(rows)
}

/// Reads a state or a step by the word that the API has for it.
pub fn variant<T: DeserializeOwned>(word: &str) -> serde_json::Result<T> {
    serde_json::from_value(word.to_lowercase().into())
}

/// The word that the API has for a state or a step.
pub fn word(variant: &impl Serialize) -> String {
    std::fmt::from_fn(|f| variant.serialize(f)).to_string()
}
