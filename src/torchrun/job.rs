//! The job that torchrun's options describe, built through `forte run`'s own parser.

use std::{ffi::OsString, process::ExitCode};

use forte_launcher::resources;
use forte_statemachine::{
    Rank, Torch,
    placement::{GPU, MAX_RANKS},
};
use uuid::Uuid;

use super::{
    Torchrun,
    options::{Backend, Workers},
    refuse,
    rendezvous::Seating,
};
use crate::{
    context::Context,
    error::{Result, say},
    mpirun::{CommandLine, Counted, Flavor, Invocation},
    run,
};

const RUN_PATH: &str =
    "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')";

/// Where one command's workers run.
#[derive(Clone, Copy)]
pub(super) enum Where {
    Here,
    /// On so many nodes of the listed hosts, the allocation or the cluster.
    Nodes(u32),
    EveryHost,
}

fn gpus() -> Option<u32> {
    resources::this_machine(resources::host_name().into(), true).resources.get(GPU).copied()
}

impl Torchrun {
    /// Where the command line has rank 0 listen. As in torchrun, only the static backend asks.
    pub(super) fn master(&self) -> (Option<String>, Option<u16>) {
        match (self.rdzv_backend, &self.rdzv_endpoint) {
            (Backend::Static, Some(at)) => (Some(at.host.clone()), at.port.or(self.master_port)),
            (Backend::Static, None) => (self.master_addr.clone(), self.master_port),
            _ => (None, None),
        }
    }

    pub(super) fn torch(&self) -> Torch {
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

    pub(super) fn workers(&self) -> Result<u32> {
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

    /// What [`workers`](Self::workers) counts, unless it is given a number.
    pub(super) fn counted(&self) -> Option<Counted> {
        match self.nproc_per_node {
            Workers::Count(_) => None,
            Workers::Auto if gpus().is_none() => Some(Counted::Cpus),
            Workers::Cpu => Some(Counted::Cpus),
            Workers::Gpu | Workers::Auto => Some(Counted::Gpus),
        }
    }

    /// What `forte run` makes of the same job.
    pub(super) fn invocation(
        &self,
        context: &Context,
        workers: u32,
        place: Where,
    ) -> Result<Invocation> {
        let grace = (self.shutdown_timeout.map(|seconds| seconds.to_string()))
            .or_else(|| std::env::var("TORCH_ELASTIC_SHUTDOWN_TIMEOUT").ok());
        let mut args = Vec::<OsString>::new();
        let mut set = |option: &str, value: OsString| args.extend([option.into(), value]);
        set("--bind-to", "none".into());
        set("--grace", grace.as_deref().unwrap_or("30").into());
        set("--npernode", workers.to_string().into());
        let nodes = match place {
            Where::Here => Some(1),
            Where::Nodes(count) => Some(count),
            Where::EveryHost => None,
        };
        if let Some(nodes) = nodes {
            set("-n", (u64::from(nodes) * u64::from(workers)).to_string().into());
        }
        if let Some(dir) = &context.cluster {
            set("--cluster", dir.into());
        }
        args.extend(self.passed.words());
        // The script's arguments go round that parser, to which a colon means something.
        args.push("script".into());
        let line = CommandLine::split(&args)?;
        let mut invocation = match place {
            Where::Here => line.invocation_here(Flavor::Torchrun)?,
            Where::Nodes(_) | Where::EveryHost => line.invocation(Flavor::Torchrun)?,
        };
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

    pub(super) fn launch(
        &self,
        mut invocation: Invocation,
        workers: u32,
        torch: Torch,
    ) -> Result<ExitCode> {
        let Invocation { spec, client, nodes, .. } = &mut invocation;
        run::withhold(spec, Seating::VARIABLE);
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
