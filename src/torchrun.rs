//! `forte torchrun`: torchrun's command line, turned into a job.
//!
//! Typed once, it is an ordinary job whose ranks get torchrun's variables. Typed on every node,
//! each command runs its own workers as a standalone job, and what the nodes must agree on goes
//! through a cluster's keys ([`rendezvous`]). This module tells the two apart, and [`job`] builds
//! what either runs.

mod error;
mod job;
mod options;
mod passed;
mod rendezvous;

use std::process::ExitCode;

use forte_launcher::resources;
use forte_statemachine::{NodeName, TorchPart, placement::MAX_RANKS};

pub use self::{error::TorchrunError, options::Torchrun};
use self::{
    job::Where,
    options::{Backend, Nodes, Workers},
    rendezvous::Seating,
};
use crate::{
    command::block_on, context::Context, error::Result, mpirun::Invocation, nodes::all_nodes,
};

/// torchrun's port, for nodes that have no means to agree on a free one.
const DEFAULT_PORT: u16 = 29500;

/// The options of Forte's that make sense only for a job that is typed once.
const FOR_WHOLE_JOBS: [&str; 4] = ["host", "hostfile", "replicated", "detach"];

impl Torchrun {
    pub fn execute(mut self, context: &Context) -> Result<ExitCode> {
        if self.standalone {
            (self.rdzv_backend, self.rdzv_endpoint, self.rdzv_id) = (Backend::Static, None, None);
        }
        match self.sign_of_every_node() {
            Some(sign) => self.run_own_part(context, sign),
            None => self.run_whole_job(context),
        }
    }

    fn nodes(&self) -> Nodes {
        self.nnodes.unwrap_or(Nodes { min: 1, max: 1 })
    }

    /// The option which shows that the other nodes have commands of their own.
    fn sign_of_every_node(&self) -> Option<&'static str> {
        let several = self.nodes().max > 1;
        let signs = [
            ("--node-rank", self.node_rank.is_some()),
            ("--master-addr", several && self.master_addr.is_some()),
            ("--rdzv-endpoint", several && self.rdzv_endpoint.is_some()),
            ("--rdzv-backend", several && self.rdzv_backend != Backend::Static),
        ];
        signs.into_iter().find_map(|(option, given)| given.then_some(option))
    }

    /// The option for which those nodes must agree on something.
    fn need_of_agreement(&self) -> Option<&'static str> {
        let Nodes { min, max } = self.nodes();
        let needs = [
            ("--rdzv-backend", self.rdzv_backend != Backend::Static),
            ("--rdzv-conf", self.rdzv_conf.is_some()),
            ("--max-restarts", self.max_restarts > 0),
            ("--nnodes MIN:MAX", min < max),
        ];
        needs.into_iter().find_map(|(option, given)| (given && max > 1).then_some(option))
    }

    fn run_whole_job(&self, context: &Context) -> Result<ExitCode> {
        let (Nodes { min, max }, workers) = (self.nodes(), self.workers()?);
        let every_host =
            self.nnodes.is_none() && self.passed.first_of(&["host", "hostfile"]).is_some();
        let several = every_host || max > 1;
        refuse([
            (
                min < max,
                "--nnodes",
                "a range is for a command that is typed on every node, with --rdzv-backend c10d; \
                 here, give one number",
            ),
            (self.standalone && several, "--standalone", "it is for one node; leave it out"),
            (
                several && (self.local_addr.is_some() || self.master_addr.is_some()),
                if self.local_addr.is_some() { "--local-addr" } else { "--master-addr" },
                "Forte finds rank 0's address itself; choose a network with --interface",
            ),
        ])?;
        // A cluster, an allocation or a hostfile that only the environment names moves nothing.
        let is_sent_away = context.cluster.is_some()
            || self.passed.first_of(&["host", "hostfile"]).is_some()
            || self.passed.first_of(&["detach"]).is_some()
                && self.passed.first_of(&["replicated"]).is_none();
        let place = match every_host {
            true => Where::EveryHost,
            false if several || is_sent_away => Where::Nodes(max),
            false => Where::Here,
        };
        let mut invocation = self.invocation(context, workers, place)?;
        let Invocation { spec, nodes, client, needs_hardware } = &mut invocation;
        if let Some(counted) = self.counted().filter(|_| nodes.len() > 1) {
            (client.counted_here, *needs_hardware) = (Some((counted, workers)), true);
        }
        if (1..max as usize).contains(&nodes.len()) {
            return Err(TorchrunError::TooFewHosts { wanted: max, known: nodes.len() }.into());
        }
        let runs_here = nodes.iter().any(|node| resources::is_this_host(node.host.name.as_str()));
        refuse([(
            !runs_here && !matches!(self.nproc_per_node, Workers::Count(_)),
            "--nproc-per-node",
            "this machine is not one of the job's, so its devices say nothing; give a number",
        )])?;
        // torchrun knows no slots. Only a cluster, which other jobs share, holds it to them.
        if !nodes.is_empty() {
            spec.plan.oversubscribe = Some(true);
        } else if spec.plan.oversubscribe != Some(true) {
            spec.plan.exclude = block_on(nodes_too_small(context, workers, max))?;
        }
        for slots in spec.plan.hosts.iter_mut().flat_map(|host| &mut host.slots) {
            *slots = workers.max(*slots);
        }
        spec.recovery.max_restarts = self.max_restarts;
        self.launch(invocation, workers, self.torch())
    }

    fn run_own_part(&self, context: &Context, sign: &'static str) -> Result<ExitCode> {
        let (nodes, workers) = (self.nodes().max, self.workers()?);
        if let Some(option) = self.passed.first_of(&FOR_WHOLE_JOBS) {
            return Err(TorchrunError::TypedOnEveryNode { option, sign }.into());
        }
        let node_rank = self.node_rank.filter(|_| self.rdzv_backend == Backend::Static);
        refuse([
            (self.standalone && nodes > 1, "--standalone", "it is for one node; leave it out"),
            (node_rank >= Some(nodes), "--node-rank", "it must be less than --nnodes"),
            (
                self.rdzv_backend == Backend::Static && self.nodes().min < nodes,
                "--nnodes",
                "a range needs --rdzv-backend c10d, which gives out the node ranks",
            ),
            (nodes.saturating_mul(workers) > MAX_RANKS, "--nnodes", "that is too many workers"),
        ])?;
        let mut invocation = self.invocation(context, workers, Where::Here)?;

        let mut torch = self.torch();
        if nodes == 1 {
            invocation.spec.recovery.max_restarts = self.max_restarts;
            return self.launch(invocation, workers, torch);
        }
        let Seating { part, master_addr, master_port } =
            match (Seating::inherited()?, self.need_of_agreement()) {
                (Some((seating, verdict)), _) => {
                    invocation.client.verdict = Some(verdict);
                    seating
                }
                (None, Some(option)) if context.cluster_dir().is_none() => {
                    return Err(TorchrunError::NeedsCluster(option).into());
                }
                (None, Some(_)) => return rendezvous::attend(self, context, &invocation, workers),
                (None, None) => self.fixed_seating(workers)?,
            };
        (torch.master_addr, torch.master_port) = (Some(master_addr), Some(master_port));
        torch.run_id.get_or_insert_with(|| "none".into());
        torch.part = Some(part);
        self.launch(invocation, workers, torch)
    }

    /// This node's place, where its own command line says it all.
    fn fixed_seating(&self, workers: u32) -> Result<Seating> {
        let (nodes, node_rank) = (self.nodes().max, self.node_rank.unwrap_or(0));
        let (address, port) = self.master();
        refuse([(
            port == Some(0),
            "--master-port",
            "the other nodes cannot guess a free port; give them all the same one",
        )])?;
        Ok(Seating {
            part: TorchPart {
                rank_offset: node_rank * workers,
                world_size: nodes * workers,
                node_rank,
                nodes,
                ..TorchPart::default()
            },
            master_addr: address.unwrap_or_else(|| "127.0.0.1".into()),
            master_port: port.unwrap_or(DEFAULT_PORT),
        })
    }
}

/// The cluster's nodes that cannot hold so many workers. The mapper would give each a part.
async fn nodes_too_small(context: &Context, workers: u32, wanted: u32) -> Result<Vec<NodeName>> {
    let nodes = all_nodes(&context.client()?, None).await?;
    let (small, large): (Vec<_>, Vec<_>) =
        nodes.into_iter().partition(|node| node.spec.slots < workers);
    refuse([(
        !small.is_empty() && large.len() < wanted as usize,
        "--nproc-per-node",
        "too few of the cluster's nodes have that many slots; lower it, or give --oversubscribe",
    )])?;
    Ok(small.into_iter().map(|node| node.spec.name).collect())
}

/// Fails with the first of these that holds: an option, and why it cannot be honoured.
fn refuse<const N: usize>(
    cases: [(bool, &'static str, &'static str); N],
) -> Result<(), TorchrunError> {
    match cases.into_iter().find(|&(holds, ..)| holds) {
        Some((_, option, why)) => Err(TorchrunError::Refused { option, why }),
        None => Ok(()),
    }
}
