//! A runtime for one job, in this process: a log in memory, the head and the agent.
//!
//! A short job is over in a few milliseconds, so nothing here starts a thread or sets a timer, and
//! the HTTP port that ranks are told of costs nothing more until one of them calls it.

use std::{future::pending, net::Ipv4Addr, process::ExitCode, time::Duration};

use forte_api::{Client, JobView};
use forte_launcher::{
    Config, Request, Runtime,
    node::{self, Agent, Nursery, OnStop},
    output::{self, Batch, Query},
    preload::Shelf,
    protocol::Link,
    resources, starters,
};
use forte_registry::{
    Registry,
    net::{Acceptor, ClusterId, Dialer, Endpoint, Token},
};
use forte_statemachine::{Command, JobId, JobSpec, RunId};
use futures_util::{Stream, TryStreamExt, future::join_all};
use tokio::net::TcpListener;

use super::{away::Away, node_checks};
use crate::{
    error::{Error, Result, say},
    follow::{Host, Signals},
    mpirun::Invocation,
};

struct Standalone {
    runtime: Runtime,
    client: Client,
    may_restart: bool,
}

pub fn run(invocation: &Invocation) -> Result<ExitCode> {
    let options = invocation.client.start.or(Default::default());
    let (here, elsewhere) = starters::here_and_away(&invocation.nodes, &options);
    let mut nodes = Vec::new();
    for declared in here {
        // Forked first, while this process is small and has one thread.
        let nursery = Nursery::fork().map_err(Error::io("run jobs here"))?;
        let machine =
            resources::this_machine(declared.host.name.clone(), invocation.needs_hardware);
        nodes.push((declared.describe(machine), nursery));
    }
    super::block_on_boxed(async || {
        let (mut signals, token) = (Signals::catch()?, Token::generate());
        let (host, endpoint) = Standalone::start(&invocation.spec, &token).await?;
        let mut away = tokio::select! {
            biased;
            away = Away::start(&elsewhere, &options, invocation, &host.runtime, &token) => away?,
            signal = signals.ending() => return Ok(signal.exit_code().into()),
        };
        let mut agents = Vec::new();
        for (spec, nursery) in nodes {
            let (endpoints, address) = (vec![endpoint.clone()], away.address);
            let agent = Agent::start(
                node::Config { endpoints, address, ..node::Config::new(spec) },
                nursery,
            )?;
            let (ours, theirs) = Link::pair();
            host.runtime.accept_agent(ours);
            agent.link(theirs);
            agents.push(agent);
        }
        tokio::select! {
            biased;
            () = host.wait_for_nodes(invocation.nodes.len()) => {}
            failure = away.lost() => return Err(failure.into()),
            signal = signals.ending() => return Ok(signal.exit_code().into()),
        }
        let checked = host.runtime.view(|state| {
            node_checks::check(invocation, state.nodes().map(|node| &node.agent.spec))
        });
        let status = tokio::select! {
            biased;
            status = async { checked?; super::see_through(&host, invocation, signals).await } => status,
            never = away.tell_of_losses() => match never {},
        };
        let mut succeeded = matches!(status, Ok(ExitCode::SUCCESS));
        if succeeded && let Some(verdict) = &invocation.client.verdict {
            succeeded = verdict.whole_job_succeeds().await;
        }
        let on_stop = if succeeded { OnStop::SpareLeftovers } else { OnStop::EndJobs };
        let stopping = join_all(agents.into_iter().map(|agent| agent.stop(on_stop)));
        let ((), remarks) = tokio::join!(away.stop(succeeded), stopping);
        remarks.into_iter().flatten().for_each(say);
        if invocation.client.preload.any() {
            Shelf::of(&token).clear();
        }
        status
    })
}

impl Standalone {
    async fn start(spec: &JobSpec, token: &Token) -> Result<(Self, Endpoint)> {
        let failed = || Error::io("listen on loopback");
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed())?;
        let endpoint = Endpoint::of(listener.local_addr().map_err(failed())?, false);
        let config = Config { nodes_return: false, ..Config::new(token.clone()) };
        let runtime = Runtime::start(Registry::in_memory(), config);
        let acceptor = Acceptor::new(ClusterId::generate(), token.clone());
        tokio::spawn(forte_api::serve(listener, acceptor, runtime.clone(), pending()));

        let client = Client::new([endpoint.clone()], Dialer::new(token.clone()));
        Ok((Self { runtime, client, may_restart: spec.may_restart() }, endpoint))
    }

    async fn wait_for_nodes(&self, count: usize) {
        let mut changes = self.runtime.registry().changes();
        while self.runtime.view(|state| state.nodes().count()) < count
            && changes.changed().await.is_ok()
        {}
    }
}

impl Host for Standalone {
    const OUTLIVES_CLIENT: bool = false;

    async fn submit(&self, spec: JobSpec) -> Result<JobId> {
        Ok(self.runtime.submit(Request::once(), spec).await?.id)
    }

    async fn command(&self, job: JobId, command: Command) -> Result<()> {
        let stops_this_process = command == Command::Suspend;
        self.runtime.command(Request::once(), job, command).await?;
        if stops_this_process {
            // Head and agent are about to stop too, and must pass the order on first. Each pause
            // gives every task a turn, however busy the machine is.
            for _ in 0..16 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        Ok(())
    }

    async fn wait(&self, job: JobId) -> Result<JobView> {
        Ok(self.runtime.until(job, |job| job.ended.map(|_| JobView::of(job))).await?)
    }

    fn output(&self, job: JobId, query: Query) -> impl Stream<Item = Result<Batch>> {
        output::read(self.runtime.clone(), job, query).err_into()
    }

    async fn write_input(&self, run: RunId, piece: node::Input) -> Result<bool> {
        Ok(output::write_input(&self.runtime, run, piece).await?)
    }

    fn client(&self) -> &Client {
        &self.client
    }

    async fn worth_narrating(&self) -> bool {
        self.may_restart
    }
}
