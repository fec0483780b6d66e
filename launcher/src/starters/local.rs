//! Outposts on this host, as plain child processes.

use std::os::unix::process::CommandExt;

use forte_statemachine::placement::DeclaredNode;
use futures_util::{
    StreamExt,
    stream::{BoxStream, FuturesUnordered},
};

use super::{
    Failure, Launch, OUTPOST_COMMAND, Options, Outcome, Outpost, Starter, process::Process,
};
use crate::{
    resources::{is_this_host, pass_on_limits},
    system::own_program_path,
};

pub(super) struct Local;

impl Starter for Local {
    fn name(&self) -> &'static str {
        "local"
    }

    fn priority(&self) -> u8 {
        100
    }

    fn usable(&self, hosts: &[&DeclaredNode], _: &Options) -> Result<(), String> {
        let other = hosts.iter().find(|node| !is_this_host(node.host.name.as_str()));
        other.map_or(Ok(()), |node| Err(format!("{} is not this host", node.host.name)))
    }

    fn start<'a>(
        &self,
        hosts: &'a [&'a DeclaredNode],
        launch: &'a Launch,
    ) -> BoxStream<'a, Outcome> {
        hosts.iter().map(|node| start(node, launch)).collect::<FuturesUnordered<_>>().boxed()
    }
}

async fn start(node: &DeclaredNode, launch: &Launch) -> Outcome {
    let host = &node.host.name;
    let mut command = std::process::Command::new(own_program_path().unwrap_or_default());
    // This process may have been called as `mpirun`.
    pass_on_limits(&mut command).arg0("forte").arg(OUTPOST_COMMAND);
    let (process, pipes) = Process::spawn(command.into(), host.as_str(), &launch.observer)
        .map_err(|cause| Failure::of(host, cause))?;
    Outpost::behind(process, pipes, host, launch).await?.hand_over().await
}
