//! `forte agent`: one node of a cluster.

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use forte_launcher::{
    node::{self, Agent, Nursery, OnStop, OutputShare},
    resources,
};
use forte_registry::net::{ClusterId, Endpoint, Token};
use forte_statemachine::{
    NodeName,
    placement::{DeclaredNode, Host, hostlist},
};
use serde::{Deserialize, Serialize};

use crate::{
    access::{Access, CA_FILE},
    command::block_on,
    daemon::{self, Daemon},
    error::{Error, Result},
    home::{Home, replace_file},
};

/// The file in an agent's directory that holds its [`Settings`].
pub const SETTINGS_FILE: &str = "agent.json";
/// The directory there in which it keeps track of its jobs and their output.
pub const STATE_DIR: &str = "state";

#[derive(clap::Args)]
pub struct AgentCommand {
    /// An agent's directory, or one with a copy of a cluster's cluster.json and ca.pem to join it
    dir: PathBuf,
    /// The name to join by [default: the host's]
    #[arg(long, value_parser = hostlist::host_name)]
    name: Option<NodeName>,
    /// The slots to join with [default: one for each core]
    #[arg(long, value_name = "S")]
    slots: Option<u32>,
    /// The share of the disk's free space that jobs' output may take [default: 50%]
    #[arg(long, value_name = "PERCENT")]
    output_share: Option<OutputShare>,
}

#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub node: DeclaredNode,
    pub cluster: Option<ClusterId>,
    pub token: Token,
    /// The servers that it last heard of.
    pub endpoints: Vec<Endpoint>,
    /// The certificate of the cluster's CA.
    #[serde(default)]
    pub ca: Option<String>,
    #[serde(default)]
    pub output_share: OutputShare,
}

/// The name of a real host's agent directory. A host may well be called `server1`.
pub fn directory_of(node: &NodeName) -> String {
    format!("agent-{node}")
}

impl AgentCommand {
    /// Works until SIGTERM or SIGINT. Its jobs go on, and the next agent here takes them over.
    pub fn execute(self) -> Result<ExitCode> {
        let nursery = Nursery::fork().map_err(Error::io("run jobs here"))?;
        let output_share = self.output_share;
        let is_set_up =
            self.name.is_none() && self.slots.is_none() && self.dir.join(SETTINGS_FILE).exists();
        let home = if is_set_up { Home::at(&self.dir)? } else { self.set_up()? };
        let (daemon, mut settings): (_, Settings) = Daemon::enter(home.path(), SETTINGS_FILE)?;
        settings.output_share = output_share.unwrap_or(settings.output_share);
        daemon.finish(block_on(work(&daemon, settings, nursery)))
    }

    /// Makes an agent's directory from what a client has.
    fn set_up(self) -> Result<Home> {
        let Access { endpoints, token, ca } = Access::read(&self.dir)?;
        let read =
            |ca: &Path| fs::read_to_string(ca).map_err(Error::io(format!("read {}", ca.display())));
        let ca = ca.as_deref().map(read).transpose()?;
        let name = self.name.unwrap_or_else(|| resources::host_name().to_ascii_lowercase().into());
        let home = Home::at(self.dir.join(directory_of(&name)))?;
        home.create()?;
        let _not_in_use = home.claim()?;
        let node = Host::new(name, self.slots).into();
        let output_share = self.output_share.unwrap_or_default();
        let settings = Settings { node, cluster: None, token, endpoints, ca, output_share };
        home.save(SETTINGS_FILE, &settings)?;
        Ok(home)
    }
}

async fn work(daemon: &Daemon, mut settings: Settings, nursery: Nursery) -> Result<()> {
    let Settings { node, cluster, token, endpoints, ca, output_share } = &settings;
    let stop = daemon::stop_signal()?;
    let mut config =
        node::Config::new(node.describe(resources::this_machine(node.host.name.clone(), true)));
    (config.state, config.endpoints) = (Some(daemon.home.join(STATE_DIR)), endpoints.clone());
    config.output_share = *output_share;
    if let Some(certificate) = ca {
        replace_file(config.ca.insert(daemon.home.join(CA_FILE)), certificate.as_bytes())?;
    }
    let access = Access { endpoints: Vec::new(), token: token.clone(), ca: config.ca.clone() };
    let dialer = cluster.iter().fold(access.dialer()?, |dialer, &id| dialer.in_cluster(id));
    let agent = Agent::start(config, nursery)?;
    agent.dial(dialer);

    // By its next start, every server that it was first told of may have been replaced.
    let mut servers = agent.endpoints();
    let remember = async {
        while let Ok(now) =
            servers.wait_for(|now| *now != settings.endpoints).await.map(|now| now.clone())
        {
            settings.endpoints = now;
            if let Err(error) = daemon.home.save(SETTINGS_FILE, &settings) {
                tracing::warn!(%error, "cannot remember the servers");
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        error = agent.failed() => return Err(error.into()),
        () = remember => {}
        () = stop => {}
    }
    agent.stop(OnStop::LeaveJobs).await;
    Ok(())
}
