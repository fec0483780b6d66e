//! A standalone run's agents on other hosts.
//!
//! An agent's link is its outpost's channel, so it needs no open port, and its job ends there
//! whenever the launcher does. Only ranks that call the API connect to the launcher, over TLS.

mod agent;
mod pulse;

use std::{
    convert::Infallible,
    future::pending,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use forte_launcher::{
    Runtime,
    preload::Shelf,
    protocol::{FromAgent, Link, ToAgent},
    starters::{Beacon, Cause, Failure, NetworkError, Options, Outpost},
};
use forte_registry::net::{Acceptor, Authority, Channel, ClusterId, Endpoint, Token};
use forte_statemachine::{State, placement::DeclaredNode};
use futures_util::future::try_join_all;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

pub use self::agent::{AgentOrder, be_agent};
use crate::{
    error::{Result, say},
    mpirun::Invocation,
    outpost::Errand,
};

/// How long the launcher waits for the agents to clean up. They finish without it too.
const LEAVING: Duration = Duration::from_secs(3);

/// The launcher's end.
pub struct Away {
    /// This host's address, as the others see it.
    pub address: IpAddr,
    links: JoinSet<Result<(), Failure>>,
    /// Set at the end, to whether the job succeeded.
    ending: watch::Sender<Option<bool>>,
    /// Cancelled if the agents' last words are not worth waiting for.
    leaving: CancellationToken,
    runtime: Runtime,
    has_preloaded: bool,
}

impl Away {
    /// Starts an agent on each of `nodes`, and links it to `runtime`.
    pub async fn start(
        nodes: &[&DeclaredNode],
        options: &Options,
        invocation: &Invocation,
        runtime: &Runtime,
        token: &Token,
    ) -> Result<Self> {
        let Invocation { client, spec, .. } = invocation;
        let mut away = Self {
            address: Ipv4Addr::LOCALHOST.into(),
            links: JoinSet::new(),
            ending: watch::Sender::new(None),
            leaving: CancellationToken::new(),
            runtime: runtime.clone(),
            has_preloaded: client.preload.any(),
        };
        if nodes.is_empty() {
            return Ok(away);
        }
        let api = serve_api(options, runtime, token)?;
        let patience = spec.ending.startup_timeout.map_or(Duration::MAX, Into::into);
        let mut outposts = Vec::new();
        let keep =
            |outcome: Result<Outpost, Failure>| Ok(outcome.map(|outpost| outposts.push(outpost))?);
        client.start.reach(nodes, options, patience, keep).await?;
        client.timing.note(format_args!("reaching {} other host(s)", nodes.len()));

        let mut nodes = nodes.to_vec();
        nodes.sort_by_key(|node| &node.host.name);
        outposts.sort_by(|a, b| a.host.cmp(&b.host));
        let order = async |(outpost, node): (&mut Outpost, &DeclaredNode), address| {
            let order = AgentOrder {
                node: node.clone(),
                address,
                needs_hardware: invocation.needs_hardware,
                api: api.clone(),
                shelf: client.preload.any().then(|| Shelf::of(token)),
            };
            outpost.ask::<Option<Endpoint>>(&Errand::Agent(order.into())).await
        };
        // Only the other hosts can tell this one's address, which an agent here needs too.
        let (here, others): (Vec<_>, Vec<_>) = (outposts.iter_mut().zip(nodes))
            .partition(|(outpost, _)| outpost.greeting.is_from_this_machine());
        let seen_at = try_join_all(others.into_iter().map(|it| order(it, None))).await?;
        let seen_at = seen_at.into_iter().flatten();
        let mut seen_at = seen_at.filter_map(|endpoint| endpoint.host().parse::<IpAddr>().ok());
        away.address = seen_at.find(|it| !it.is_loopback()).unwrap_or(away.address);
        let address = Some(away.address).filter(|it| !it.is_loopback());
        try_join_all(here.into_iter().map(|it| order(it, address))).await?;

        for outpost in outposts {
            let (ours, theirs) = Link::pair();
            runtime.accept_agent(ours);
            let (ending, leaving) = (away.ending.subscribe(), away.leaving.clone());
            away.links.spawn(outpost.converse(|channel| carry(theirs, channel, ending, leaving)));
        }
        Ok(away)
    }

    /// The next host whose link breaks.
    pub async fn lost(&mut self) -> Failure {
        match self.links.join_next().await {
            Some(Ok(Err(failure))) => failure,
            _ => pending().await,
        }
    }

    /// Says why each link breaks. What that means for the job is for the head to judge.
    pub async fn tell_of_losses(&mut self) -> Infallible {
        loop {
            say(self.lost().await);
        }
    }

    /// Has every agent finish, and remove what is left of the job unless it `succeeded`.
    pub async fn stop(self, succeeded: bool) {
        self.ending.send_replace(Some(succeeded));
        // After a success the agents have just themselves left to remove, and nothing to say.
        // A lost host's ssh would not end by itself.
        let is_tidy = |state: &State| state.nodes().all(|node| !node.lost);
        if succeeded && !self.has_preloaded && self.runtime.view(is_tidy) {
            self.leaving.cancel();
        }
        if !self.links.is_empty() {
            let _ = timeout(LEAVING, self.links.join_all()).await;
        }
    }
}

fn serve_api(options: &Options, runtime: &Runtime, token: &Token) -> Result<Beacon, NetworkError> {
    let authority = Authority::generate()?;
    let (listener, beacon) = options.network.listen(authority.certificate.clone())?;
    let identity = authority.issue(beacon.addresses.iter().map(IpAddr::to_string))?;
    let acceptor = Acceptor::new(ClusterId::generate(), token.clone()).presenting(&identity)?;
    tokio::spawn(forte_api::serve(listener, acceptor, runtime.clone(), pending()));
    Ok(beacon)
}

async fn carry(
    link: Link<FromAgent, ToAgent>,
    channel: Channel,
    mut ending: watch::Receiver<Option<bool>>,
    leaving: CancellationToken,
) -> Result<(), Cause> {
    let ((mut sender, mut receiver), (to_agent, pulsed)) = (channel.split(), mpsc::channel(1));
    tokio::spawn(pulse::send(link.rx, to_agent));
    let link = Link { tx: link.tx, rx: pulsed };
    let succeeded = tokio::select! {
        biased;
        end = ending.wait_for(Option::is_some) => end.is_ok_and(|end| *end == Some(true)),
        broken = link.carry(&mut sender, &mut receiver) => {
            return Err(broken.err().map_or(Cause::HungUp, Into::into));
        }
    };
    if succeeded {
        sender.queue(&ToAgent::Succeeded)?;
    }
    sender.close().await?;
    drop(sender);
    while let Some(message) =
        leaving.run_until_cancelled(receiver.recv()).await.transpose()?.flatten()
    {
        if let FromAgent::Remark(remark) = message {
            say(remark);
        }
    }
    Ok(())
}
