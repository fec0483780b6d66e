//! An outpost as the agent of a standalone run.

use std::{
    fs::File, future::pending, io::Write, net::IpAddr, os::unix::fs::OpenOptionsExt, path::Path,
    process::ExitCode, time::Duration,
};

use forte_launcher::{
    node::{self, Agent, Nursery, OnStop},
    preload::Shelf,
    protocol::{FromAgent, Link},
    resources,
    starters::{Beacon, Post, address_towards},
};
use forte_statemachine::placement::DeclaredNode;
use futures_util::FutureExt;
use rustix::{
    io::Errno,
    process::{WaitOptions, getpid, set_child_subreaper, wait},
};
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, time::timeout};

use super::pulse;
use crate::{
    daemon::stop_signal,
    error::{Error, Result, say},
};

/// How long an agent looks for the launcher's best address. Most jobs never use it.
const LOCATING: Duration = Duration::from_secs(1);

/// How long an agent tries to tell its launcher what it has killed.
const LAST_WORDS: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct AgentOrder {
    pub(super) node: DeclaredNode,
    /// How other nodes reach this one, if the way to the launcher does not tell.
    pub(super) address: Option<IpAddr>,
    pub(super) needs_hardware: bool,
    pub(super) api: Beacon,
    pub(super) shelf: Option<Shelf>,
}

/// Serves the launcher until it ends or vanishes, and then ends its jobs.
pub async fn be_agent(mut post: Post, order: AgentOrder, nursery: Nursery) -> Result<ExitCode> {
    let AgentOrder { node, address, needs_hardware, api, shelf } = order;
    let stop = stop_signal()?;
    let located = timeout(LOCATING, api.locate()).await.ok().and_then(Result::ok);
    let endpoint = located.or_else(|| api.candidates().into_iter().next());
    let ca = nursery.temporary_file().to_owned();
    store_certificate(&api.ca, &ca);

    let spec = node.describe(resources::this_machine(node.host.name.clone(), needs_hardware));
    let mut config = node::Config::new(spec);
    let address = address.or_else(|| endpoint.as_ref().and_then(address_towards));
    config.address = address.unwrap_or(config.address);
    (config.endpoints, config.ca) = (Vec::from_iter(endpoint.clone()), Some(ca));
    let agent = Agent::start(config, nursery)?;
    post.answer(Ok::<_, Error>(&endpoint)).await?;

    let (mut sender, mut receiver) = post.channel.split();
    let ((ours, theirs), (to_agent, watched)) = (Link::pair(), mpsc::channel(1));
    agent.link(Link { tx: ours.tx, rx: watched });
    // When the channel ends, the watch still has the launcher's last messages to read.
    let carrying = theirs.carry(&mut sender, &mut receiver).then(|_| pending());
    let on_stop = tokio::select! {
        never = carrying => never,
        on_stop = pulse::watch(ours.rx, to_agent, endpoint) => on_stop,
        // At its time limit Slurm signals all of a step's processes. The ranks need time to save.
        () = stop, if !post.is_scheduled => OnStop::EndJobs,
    };
    // A scheduler kills what a step has left, so the step lasts as long as those processes do.
    let outlives_job = post.is_scheduled && on_stop == OnStop::SpareLeftovers;
    if outlives_job {
        set_child_subreaper(Some(getpid())).map_err(Error::io("adopt the job's processes"))?;
    }
    // The launcher may be gone, so failing to tell it is no error.
    for remark in agent.stop(on_stop).await {
        let _ = sender.queue(&FromAgent::Remark(remark));
    }
    let _ = timeout(LAST_WORDS, sender.close()).await;
    shelf.iter().for_each(Shelf::clear);
    while outlives_job && matches!(wait(WaitOptions::empty()), Ok(_) | Err(Errno::INTR)) {}
    Ok(ExitCode::SUCCESS)
}

/// Puts the CA's certificate where ranks can read it. Most never do, so a failure ends no job.
fn store_certificate(text: &str, path: &Path) {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    if let Err(error) = file.and_then(|mut file| file.write_all(text.as_bytes())) {
        let error = Error::io(format!("write {}", path.display()))(error);
        say(format!("{error}; ranks on this host cannot use Forte's API"));
    }
}
