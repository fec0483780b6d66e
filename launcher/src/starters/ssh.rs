//! Outposts over ssh, with the system's client and the user's configuration.

mod tree;

use std::time::Duration;

use forte_statemachine::placement::DeclaredNode;
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

pub(super) use self::tree::Relay;
use super::{
    Cause, Launch, Observer, Options, Outcome, Starter,
    bootstrap::{SHELL, Shells},
    process::{Process, find_program},
};

pub(super) struct Ssh;

impl Starter for Ssh {
    fn name(&self) -> &'static str {
        "ssh"
    }

    fn priority(&self) -> u8 {
        10
    }

    fn usable(&self, _: &[&DeclaredNode], options: &Options) -> Result<(), String> {
        match Client::of(options).0.first() {
            Some(program) => find_program(program),
            None => Err("--ssh-command is empty or has an unclosed quote".into()),
        }
    }

    fn start<'a>(
        &self,
        hosts: &'a [&'a DeclaredNode],
        launch: &'a Launch,
    ) -> BoxStream<'a, Outcome> {
        tree::start(hosts, launch)
    }
}

/// The words that stand for `ssh`.
#[derive(Clone, Serialize, Deserialize)]
struct Client(Vec<String>);

impl Client {
    fn of(options: &Options) -> Self {
        Self(shlex::split(options.ssh_command.as_deref().unwrap_or("ssh")).unwrap_or_default())
    }

    /// Hostfiles and host lists admit no name or user that could pass for an option.
    fn command(&self, node: &DeclaredNode) -> Command {
        let mut words = self.0.iter();
        let mut command = Command::new(words.next().map_or("", String::as_str));
        // No terminal, which would mangle the stream, no X11, and no prompt, not even in a window.
        command
            .args(words)
            .args(["-T", "-x", "-oBatchMode=yes"])
            .env("SSH_ASKPASS_REQUIRE", "never");
        // A `RemoteCommand` in the user's configuration would have ssh refuse ours.
        command.arg("-oRemoteCommand=none");
        command.args(node.port.map(|port| format!("-oPort={port}")));
        let user = node.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        command.arg(format!("{user}{}", node.host.name)).arg(format!("exec {}", SHELL.join(" ")));
        command
    }

    /// Starts an outpost on `node`, which is then waiting for its ticket.
    async fn connect<'a>(
        &self,
        node: &'a DeclaredNode,
        patience: Duration,
        observer: &'a Observer,
    ) -> Result<(Process, Shells<'a>), Cause> {
        let host = node.host.name.as_str();
        let (mut process, pipes) = Process::spawn(self.command(node), host, observer)?;
        let mut shell = Shells { pipes, count: 1, host, observer, patience };
        match shell.bootstrap().await {
            Ok(()) => Ok((process, shell)),
            Err(cause) => Err(process.explain(cause).await),
        }
    }
}
