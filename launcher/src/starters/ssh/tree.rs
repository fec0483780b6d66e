//! Who runs ssh for whom.
//!
//! Hosts are split into as many groups as the fan-out allows. The first host of each group is
//! started, and then starts the rest of its group in the same way. Those call the launcher back,
//! so the tree carries nothing once they have, and losing one host loses no other. A host that
//! its relay cannot start is started directly.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use forte_statemachine::placement::DeclaredNode;
use futures_util::{
    FutureExt, StreamExt,
    future::join_all,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::Client;
use crate::starters::{
    Cause, Failure, Launch, Network, Notice, Observer, Outcome, Outpost, PATIENCE,
    bootstrap::within,
    outpost::{Caller, Ticket},
    switchboard::Number,
};

const FAN_OUT: usize = 64;
/// How many of the launcher's own connections may be logging in at once.
const LOGINS: usize = 128;
/// Short, since a firewall between nodes may drop packets and there is another way to try. It
/// outlasts a failed call back, so that the reason for that is heard.
const RELAY_PATIENCE: Duration = Duration::from_secs(15);

type Hosts<'a> = &'a [&'a DeclaredNode];

struct Tree<'a> {
    launch: &'a Launch,
    client: Client,
    logins: Semaphore,
}

pub(super) fn start<'a>(hosts: Hosts<'a>, launch: &'a Launch) -> BoxStream<'a, Outcome> {
    let (client, logins) = (Client::of(&launch.options), Semaphore::new(LOGINS));
    Arc::new(Tree { launch, client, logins }).grow(None, hosts)
}

impl<'a> Tree<'a> {
    /// The outcomes of `relay` and of `hosts`, which it is asked to start.
    fn grow(self: Arc<Self>, relay: Option<Outcome>, hosts: Hosts<'a>) -> BoxStream<'a, Outcome> {
        let fan_out = self.launch.options.fan_out.map_or(FAN_OUT, NonZeroUsize::get);
        let groups = hosts.chunks(hosts.len().div_ceil(fan_out).max(1));
        let (heads, rests): (Vec<_>, Vec<_>) = groups.filter_map(<[_]>::split_first).unzip();
        let branch = async move {
            let (own, relayed) = match relay {
                Some(Ok(mut relay)) => match self.delegate(&mut relay, &heads).await {
                    Ok(relayed) => (Some(relay.hand_over().await), relayed),
                    Err(failure) => (Some(Err(failure)), Vec::new()),
                },
                failed => (failed, Vec::new()),
            };
            let mut relayed = relayed.into_iter();
            let branches = heads.into_iter().zip(rests).map(|(head, rest)| {
                let (tree, relayed) = (self.clone(), relayed.next().flatten());
                let branch = async move {
                    let outcome = match relayed {
                        Some(outpost) => Ok(outpost),
                        None => tree.directly(head).await,
                    };
                    tree.grow(Some(outcome), rest)
                };
                branch.flatten_stream().boxed()
            });
            stream::iter(own).chain(stream::select_all(branches))
        };
        branch.flatten_stream().boxed()
    }

    async fn directly(&self, node: &DeclaredNode) -> Outcome {
        let (_turn, host) = (self.logins.acquire().await, &node.host.name);
        let connected = self.client.connect(node, PATIENCE, &self.launch.observer).await;
        let (process, shell) = connected.map_err(|cause| Failure::of(host, cause))?;
        Outpost::behind(process, shell.pipes, host, self.launch).await
    }

    /// The outposts that `relay` managed to start, in the order of `hosts`.
    async fn delegate(
        &self,
        relay: &mut Outpost,
        hosts: &[&&DeclaredNode],
    ) -> Result<Vec<Option<Outpost>>, Failure> {
        if hosts.is_empty() {
            return Ok(Vec::new());
        }
        let Ok(switchboard) = self.launch.switchboard().await else { return Ok(Vec::new()) };
        let calls: Vec<_> = hosts.iter().map(|node| switchboard.expect(&node.host.name)).collect();
        let order = Relay {
            client: self.client.clone(),
            hosts: hosts.iter().map(|&&node| node.clone()).collect(),
            number: switchboard.number(),
        };
        let reports: Vec<Result<(), String>> = relay.ask(&Some(&order)).await?;
        let relay = &relay.host;
        let meetings =
            order.hosts.iter().zip(calls).zip(reports).map(async |((node, call), report)| {
                let host = &node.host.name;
                if let Err(reason) = report {
                    let line =
                        format!("{relay} could not start it, so it is started directly: {reason}");
                    (self.launch.observer)(Notice::Said(host.as_str(), &line));
                    return None;
                }
                let call = within(RELAY_PATIENCE, call.map(|call| call.map_err(|_| Cause::HungUp)));
                Outpost::meet(call.await.ok()?, None, host, self.launch).await.ok()
            });
        Ok(join_all(meetings).await)
    }
}

/// An order to an outpost: start these hosts, and have them call this number.
#[derive(Serialize, Deserialize)]
pub(in crate::starters) struct Relay {
    client: Client,
    hosts: Vec<DeclaredNode>,
    number: Number,
}

impl Relay {
    /// Says for each host that it has called, or why not.
    pub async fn carry_out(
        &self,
        network: &Network,
        observer: &Observer,
    ) -> Vec<Result<(), String>> {
        let start = async |node: &DeclaredNode| {
            let (mut process, shell) = self.client.connect(node, RELAY_PATIENCE, observer).await?;
            let call = (self.number.clone(), Caller::Host(node.host.name.clone()));
            if let Err(cause) = shell.have_call_back(&Ticket::new(network, Some(call))).await {
                return Err(process.explain(cause).await);
            }
            process.release(true);
            Ok(())
        };
        let outcomes = join_all(self.hosts.iter().map(start)).await;
        outcomes.into_iter().map(|outcome| outcome.map_err(|cause| cause.to_string())).collect()
    }
}
