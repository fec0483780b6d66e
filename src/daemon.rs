//! What servers and agents share: a directory of their own, a log in it, and a way to be stopped.

use std::{path::Path, process::ExitCode};

use serde::de::DeserializeOwned;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    error::{Error, Result},
    home::Home,
    logging,
};

pub struct Daemon {
    pub home: Home,
}

impl Daemon {
    /// Reads the settings in `dir`, claims it, and starts the log there.
    pub fn enter<S: DeserializeOwned>(dir: &Path, settings_file: &str) -> Result<(Self, S)> {
        let home = Home::at(dir)?;
        let settings = home.load(settings_file)?;
        // Never given up, so that whoever sees the claim go knows that the process has ended.
        std::mem::forget(home.claim()?);
        let daemon = Self { home };
        logging::start(daemon.home.join("log"))?;
        Ok((daemon, settings))
    }

    /// Has the log say how the process ended.
    pub fn finish(&self, outcome: Result<()>) -> Result<ExitCode> {
        outcome.inspect_err(|error| tracing::error!(%error, "failed"))?;
        tracing::info!("stopped");
        Ok(ExitCode::SUCCESS)
    }
}

/// Completes at SIGTERM or SIGINT. Both are caught from the moment of this call.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let catch = |kind| signal(kind).map_err(Error::io("catch signals"));
    // A scheduler sends these to all of a step's processes, for its ranks. They stay caught.
    drop((catch(SignalKind::user_defined1())?, catch(SignalKind::user_defined2())?));
    let (mut term, mut int) = (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = int.recv() => {}
        }
    })
}
