//! Simulated agents: they speak the real protocol to every server, and start no process.
//!
//! Each needs a descriptor for every server, so a fleet is spread over copies of this program.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    ops::Range,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use forte_launcher::protocol::{FromAgent, Link, ToAgent};
use forte_registry::net::{Dialer, Endpoint, Purpose};
use forte_statemachine::{
    Directive, Exit, Exited, RankSet, Registration, Report, RunId, Started, placement::NodeSpec,
};
use futures_util::future::join_all;
use tokio::{io::AsyncReadExt, sync::mpsc, time};
use uuid::Uuid;

use crate::harness::{Result, access};

/// The slots of each node.
pub const SLOTS: u32 = 100;
/// The fences that each simulated MPI job passes.
const FENCES: u32 = 2;
const NODES_PER_PROCESS: usize = 2500;
const REDIAL: Duration = Duration::from_millis(500);

/// The part of a fleet that one process runs.
#[derive(clap::Args)]
pub struct Part {
    cluster: PathBuf,
    first: u32,
    end: u32,
}

/// The processes of a fleet. They exit when their standard input closes.
pub struct Fleet(Vec<Child>);

impl Fleet {
    /// Starts agents for this many nodes of the cluster in `dir`.
    pub fn start(dir: &Path, nodes: u32) -> Result<Self> {
        let mut fleet = Self(Vec::new());
        for first in (0..nodes).step_by(NODES_PER_PROCESS) {
            let range = [first, nodes.min(first + NODES_PER_PROCESS as u32)].map(|n| n.to_string());
            let mut command = Command::new(std::env::current_exe()?);
            fleet.0.push(command.arg("fleet").arg(dir).args(range).stdin(Stdio::piped()).spawn()?);
        }
        Ok(fleet)
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

impl Part {
    /// Runs the agents until standard input closes.
    pub fn run(self) -> Result<()> {
        // Real agents would have cores of their own, and not take the servers' turns.
        rustix::process::nice(19)?;
        let (endpoints, dialer) = access(&self.cluster)?;
        let numbers: Range<u32> = self.first..self.end;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            for number in numbers {
                tokio::spawn(agent(number, endpoints.clone(), dialer.clone()));
            }
            tokio::io::stdin().read_to_end(&mut Vec::new()).await?;
            Ok(())
        })
    }
}

type Heard = (mpsc::Sender<FromAgent>, ToAgent);

async fn agent(number: u32, endpoints: Vec<Endpoint>, dialer: Dialer) {
    let hello = Registration {
        spec: NodeSpec::new(format!("sim{number:05}"), SLOTS),
        epoch: Uuid::from_u128(number.into()),
        pid: std::process::id(),
        address: Ipv4Addr::LOCALHOST.into(),
        fabric: false,
    };
    let (heard, inbox) = mpsc::channel(16);
    let links = endpoints.iter().map(|endpoint| keep_link(endpoint, &dialer, &hello, &heard));
    tokio::join!(join_all(links), obey(inbox));
}

async fn keep_link(
    to: &Endpoint,
    dialer: &Dialer,
    hello: &Registration,
    heard: &mpsc::Sender<Heard>,
) {
    loop {
        if let Ok(channel) = dialer.open(to, Purpose::Agent).await {
            let Link { tx, mut rx } = Link::from(channel);
            let _ = tx.send(FromAgent::Hello(hello.clone().into())).await;
            while let Some(message) = rx.recv().await {
                let _ = heard.send((tx.clone(), message)).await;
            }
        }
        time::sleep(REDIAL).await;
    }
}

async fn obey(mut inbox: mpsc::Receiver<Heard>) {
    let (mut term, mut leader) = (0, None);
    let mut runs = BTreeMap::<RunId, RankSet>::new();
    let mut heartbeats = time::interval(Duration::from_secs(1));
    loop {
        let mut replies = Vec::new();
        tokio::select! {
            _ = heartbeats.tick() => replies.push(FromAgent::Heartbeat(0)),
            Some((from, message)) = inbox.recv() => match message {
                ToAgent::Lead(lead) if lead.term >= term => {
                    (term, leader) = (lead.term, Some(from));
                    runs.retain(|run, _| lead.runs.contains(run));
                    heartbeats = time::interval(lead.heartbeat.into());
                }
                ToAgent::Assign(assignment, directive) => {
                    let (run, ranks) = (assignment.run, assignment.share.ranks);
                    replies.push(FromAgent::Report(run, report(&ranks, &directive)));
                    runs.insert(run, ranks);
                }
                ToAgent::Direct(run, directive) => {
                    let reported = runs.get(&run).map(|ranks| report(ranks, &directive));
                    replies.extend(reported.map(|report| FromAgent::Report(run, report)));
                }
                ToAgent::Release(run) => _ = runs.remove(&run),
                _ => {}
            },
        }
        for (leader, reply) in leader.iter().cycle().zip(replies) {
            let _ = leader.send(reply).await;
        }
    }
}

/// Ranks that go as far as they can at once: to the next fence, or else to their end.
fn report(ranks: &RankSet, directive: &Directive) -> Report {
    let pids = ranks.iter().map(|rank| 1000 + rank.0).collect();
    let started = vec![Started { ranks: ranks.clone(), pids, incarnation: 0 }];
    let mut report = Report { started, initialized: ranks.clone(), ..Report::default() };
    if directive.fences_open < FENCES && directive.stop.is_none() {
        report.fences.push((directive.fences_open + 1, ranks.clone()));
    } else {
        report.finalized = ranks.clone();
        report.exited.push(Exited::new(ranks.clone(), Exit::SUCCESS));
    }
    report
}
