//! `forte agent`: one node of a cluster.

use std::{path::Path, process::ExitCode};

use forte_launcher::node::{self, Agent, Jobs, Nursery};
use forte_registry::net::{ClusterId, Dialer, Endpoint, Token};
use forte_statemachine::placement::DeclaredNode;
use serde::{Deserialize, Serialize};

use crate::{
    command::block_on,
    daemon::{self, Daemon},
    error::{Error, Result},
};

/// The file in an agent's directory that holds its [`Settings`].
pub const SETTINGS_FILE: &str = "agent.json";
/// The directory there in which it keeps track of its jobs and their output.
pub const STATE_DIR: &str = "state";

#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub node: DeclaredNode,
    pub cluster: ClusterId,
    pub token: Token,
    pub endpoints: Vec<Endpoint>,
}

/// Works until SIGTERM or SIGINT. Its jobs go on, and the next agent here takes them over.
pub fn main(dir: &Path) -> Result<ExitCode> {
    let nursery = Nursery::fork().map_err(Error::io("fork"))?;
    let (daemon, settings) = Daemon::enter(dir, SETTINGS_FILE)?;
    daemon.finish(block_on(work(&daemon, settings, nursery)))
}

async fn work(daemon: &Daemon, settings: Settings, nursery: Nursery) -> Result<()> {
    let Settings { node, cluster, token, endpoints } = settings;
    let stop = daemon::stop_signal()?;
    let spec = node.describe(forte_launcher::resources::this_machine(node.host.name.clone(), true));
    let state = Some(daemon.home.join(STATE_DIR));
    let agent = Agent::start(node::Config { state, endpoints, ..node::Config::new(spec) }, nursery)?;
    agent.dial(Dialer::new(token).in_cluster(cluster));
    tokio::select! {
        error = agent.failed() => return Err(error.into()),
        () = stop => {}
    }
    agent.stop(Jobs::Leave).await;
    Ok(())
}
