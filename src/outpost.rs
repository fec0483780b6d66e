//! `forte outpost`: what a starter runs on another host. It does the launcher's errands there.

use std::{ffi::OsString, process::ExitCode, sync::Arc};

use forte_launcher::{
    node::Nursery,
    starters::{Beacon, Cause, Network, Observer, Post, Switchboard, answer_shell},
};
use forte_registry::net::Endpoint;
use serde::{Deserialize, Serialize};

use crate::{
    cluster::{Order, Steward},
    command::block_on,
    daemon::stop_signal,
    error::{Error, Result},
    hosts::narrate,
    run::{AgentOrder, be_agent},
};

#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// Be an agent of a standalone run, for as long as the channel lasts.
    Agent(Box<AgentOrder>),
    /// Hold a port for a future server until the next [`Order`], and answer with its [`Beacon`].
    Listen(Network),
    /// Check that such a port can be reached at this endpoint.
    Probe(Beacon, Endpoint),
    Cluster(Box<Order>),
}

pub fn main(wanted_version: Option<&OsString>) -> ExitCode {
    match wanted_version.is_none_or(|version| answer_shell(version)) {
        true => serve().unwrap_or_else(|error| error.report(false)),
        false => ExitCode::FAILURE,
    }
}

fn serve() -> Result<ExitCode> {
    // Forked first, while this process is small and has one thread.
    let nursery = Nursery::fork().map_err(Error::io("run jobs here"))?;
    block_on(async {
        let observer: Observer = Arc::new(narrate);
        let mut post = Post::open(&observer).await?;
        // The step, and a cluster in it, must outlast the signals that Slurm sends it for ranks.
        drop(post.is_scheduled.then(stop_signal).transpose()?);
        let (mut steward, mut held) = (Steward::default(), Vec::new());
        loop {
            match post.next().await {
                Ok(Errand::Agent(order)) => return be_agent(post, *order, nursery).await,
                Ok(Errand::Listen(network)) => {
                    let opened = Switchboard::open(&network);
                    post.answer(opened.as_ref().map(Switchboard::beacon)).await?;
                    held.extend(opened);
                }
                Ok(Errand::Probe(beacon, endpoint)) => {
                    post.answer(beacon.probe(vec![endpoint]).await).await?;
                }
                Ok(Errand::Cluster(order)) => {
                    for switchboard in held.drain(..) {
                        switchboard.close().await;
                    }
                    post.answer(steward.obey(*order).await).await?;
                }
                Err(Cause::HungUp | Cause::Channel(_)) => break,
                Err(cause) => return Err(cause.into()),
            }
        }
        if post.is_scheduled {
            steward.outlive();
        }
        Ok(ExitCode::SUCCESS)
    })
}
