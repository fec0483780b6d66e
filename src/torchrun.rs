//! `forte torchrun`: torchrun's command line, turned into a job.
//!
//! Typed once, it is an ordinary job whose ranks get torchrun's variables. Typed on every node,
//! each command runs its own workers as a standalone job, and what the nodes must agree on goes
//! through a cluster's keys ([`rendezvous`]).

mod error;
mod options;
mod passed;
mod rendezvous;
mod round;

use std::{ffi::OsString, process::ExitCode};

use forte_api::NodeQuery;
use forte_launcher::resources;
use forte_statemachine::{
    NodeName, Rank, Torch, TorchPart,
    placement::{DeclaredNode, GPU, Host, MAX_RANKS},
};
use uuid::Uuid;

pub use self::{error::TorchrunError, options::Torchrun};
use self::{
    options::{Backend, Nodes, Workers},
    rendezvous::Seating,
};
use crate::{
    command::block_on,
    context::{Context, all_pages},
    error::{Result, say},
    mpirun::{self, Flavor, Invocation},
    run,
};

/// torchrun's port, for nodes that have no means to agree on a free one.
const DEFAULT_PORT: u16 = 29500;

/// The options of Forte's that make sense only for a job that is typed once.
const FOR_WHOLE_JOBS: [&str; 4] = ["host", "hostfile", "replicated", "detach"];

const RUN_PATH: &str =
    "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')";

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
        let mut invocation = self.invocation(context, workers, (!every_host).then_some(max))?;
        let Invocation { spec, nodes, .. } = &mut invocation;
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
        let mut invocation = self.invocation(context, workers, Some(1))?;
        let host = resources::host_name();
        invocation.nodes =
            vec![DeclaredNode { elastic: true, ..Host::new(host.clone(), None).into() }];
        invocation.spec.plan.hosts.clear();

        let mut torch = self.torch();
        if nodes == 1 {
            invocation.spec.recovery.max_restarts = self.max_restarts;
            return self.launch(invocation, workers, torch);
        }
        let Seating { part, master_addr, master_port } =
            match (Seating::inherited()?, self.need_of_agreement()) {
                (Some(seating), _) => seating,
                (None, Some(option)) if context.cluster_dir().is_none() => {
                    return Err(TorchrunError::NeedsCluster(option).into());
                }
                (None, Some(_)) => return rendezvous::attend(self, context, &invocation, workers),
                (None, None) => self.fixed_seating(workers)?,
            };
        (torch.master_addr, torch.master_port) = (Some(master_addr), Some(master_port));
        torch.run_id.get_or_insert_with(|| "none".into());
        torch.part = Some(part);
        let quiet = invocation.client.quiet;
        let status = self.launch(invocation, workers, torch)?;
        if status != ExitCode::SUCCESS && !quiet {
            let TorchPart { node_rank, rank_offset, .. } = part;
            say(format!(
                "{host} is node {node_rank}, so its rank 0 is the global rank {rank_offset}"
            ));
        }
        Ok(status)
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

    /// Where the command line has rank 0 listen. As in torchrun, only the static backend asks.
    fn master(&self) -> (Option<String>, Option<u16>) {
        match (self.rdzv_backend, &self.rdzv_endpoint) {
            (Backend::Static, Some(at)) => (Some(at.host.clone()), at.port.or(self.master_port)),
            (Backend::Static, None) => (self.master_addr.clone(), self.master_port),
            _ => (None, None),
        }
    }

    fn torch(&self) -> Torch {
        let (address, port) = self.master();
        Torch {
            role: self.role.clone(),
            run_id: self.rdzv_id.clone(),
            master_addr: address.or_else(|| self.local_addr.clone()),
            master_port: port.filter(|&port| port != 0),
            virtual_local_rank: self.virtual_local_rank,
            part: None,
        }
    }

    fn workers(&self) -> Result<u32> {
        let machine = || resources::this_machine(resources::host_name().into(), true);
        let gpus = || machine().resources.get(GPU).copied();
        let cpus = || std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        let workers = match self.nproc_per_node {
            Workers::Count(count) => count,
            Workers::Cpu => cpus(),
            Workers::Gpu => gpus().unwrap_or(0),
            Workers::Auto => gpus().unwrap_or_else(cpus),
        };
        let too_few = |list: String| list.split(',').count() < workers as usize;
        refuse([
            (workers == 0, "--nproc-per-node", "this machine has no GPU"),
            (
                self.virtual_local_rank && std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(too_few),
                "--virtual-local-rank",
                "CUDA_VISIBLE_DEVICES lists fewer GPUs than there are workers",
            ),
        ])?;
        Ok(workers)
    }

    /// What `forte run` makes of the same job, on so many nodes or else on every listed host.
    fn invocation(
        &self,
        context: &Context,
        workers: u32,
        nodes: Option<u32>,
    ) -> Result<Invocation> {
        let grace = (self.shutdown_timeout.map(|seconds| seconds.to_string()))
            .or_else(|| std::env::var("TORCH_ELASTIC_SHUTDOWN_TIMEOUT").ok());
        let mut args = Vec::<OsString>::new();
        let mut set = |option: &str, value: OsString| args.extend([option.into(), value]);
        set("--bind-to", "none".into());
        set("--grace", grace.as_deref().unwrap_or("30").into());
        set("--npernode", workers.to_string().into());
        if let Some(nodes) = nodes {
            set("-n", (u64::from(nodes) * u64::from(workers)).to_string().into());
        }
        if let Some(dir) = &context.cluster {
            set("--cluster", dir.into());
        }
        args.extend(self.passed.words());
        // The script's arguments go round that parser, to which a colon means something.
        args.push("script".into());
        let parsed = mpirun::parse(Flavor::Run, &args).map_err(|failure| failure.error)?;
        let mut invocation = parsed.ok_or(mpirun::UsageError::NoProgram(""))?;
        let argv: Vec<_> = self.argv()?.into_iter().map(Into::into).collect();
        invocation.spec.apps.iter_mut().for_each(|app| app.argv.clone_from(&argv));
        invocation.client.context.json = context.json;
        Ok(invocation)
    }

    fn argv(&self) -> Result<Vec<OsString>> {
        refuse([
            (self.module && self.no_python, "--module", "it needs Python; leave out --no-python"),
            (
                self.script.iter().any(|word| word.to_string_lossy().contains("${local_rank}")),
                "${local_rank}",
                "every worker gets the same arguments; have it read LOCAL_RANK",
            ),
        ])?;
        let flags: &[&str] = match (self.run_path, self.no_python, self.module) {
            (true, ..) => &["-u", "-c", RUN_PATH],
            (_, true, _) => return Ok(self.script.clone()),
            (_, _, true) => &["-u", "-m"],
            _ => &["-u"],
        };
        let python = std::env::var_os("PYTHON_EXEC").unwrap_or_else(|| "python3".into());
        let flags = flags.iter().map(OsString::from);
        Ok([python].into_iter().chain(flags).chain(self.script.iter().cloned()).collect())
    }

    fn launch(&self, mut invocation: Invocation, workers: u32, torch: Torch) -> Result<ExitCode> {
        let Invocation { spec, client, nodes, .. } = &mut invocation;
        spec.env = spec
            .env
            .as_ref()
            .map(|env| env.iter().filter(|(name, _)| *name != Seating::VARIABLE).collect());
        (spec.torch, spec.no_mpi_tuning) = (Some(torch), true);

        if self.log_dir.is_some() || self.tee || self.redirects {
            // Several runs, and several nodes' commands, may share one directory.
            let base = self.log_dir.clone().unwrap_or_else(std::env::temp_dir);
            let dir = base.join(format!("torchrun-{}", Uuid::new_v4().simple()));
            if self.log_dir.is_none() && !client.quiet {
                say(format!("the workers' logs are in {}", dir.display()));
            }
            spec.io.output_filename = Some(dir.into());
        }
        client.format.tag |= self.tee;
        if self.redirects && !self.tee {
            client.output_ranks = Some(Default::default());
        } else if let Some(shown) = self.local_ranks_filter.as_ref().filter(|it| !it.is_empty()) {
            let hosts = nodes.len().max(spec.plan.hosts.len()) as u32;
            let size = spec.apps.iter().find_map(|app| app.procs);
            let ranks = 0..size.unwrap_or(hosts.saturating_mul(workers)).min(MAX_RANKS);
            let is_shown = |rank: &u32| shown.contains(Rank(rank % workers));
            client.output_ranks = Some(ranks.filter(is_shown).map(Rank).collect());
        }
        run::launch(invocation)
    }
}

/// The cluster's nodes that cannot hold so many workers. The mapper would give each a part.
async fn nodes_too_small(context: &Context, workers: u32, wanted: u32) -> Result<Vec<NodeName>> {
    let client = context.client()?;
    let nodes = all_pages(async |after| {
        let page = client.nodes(&NodeQuery { state: None, after, limit: None }).await?;
        Ok((page.nodes, page.next))
    });
    let (small, large): (Vec<_>, Vec<_>) =
        nodes.await?.into_iter().partition(|node| node.spec.slots < workers);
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
