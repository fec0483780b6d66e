//! The command line of `forte run` and `forte mpirun`, turned into a job.
//!
//! It takes Open MPI 4's, Open MPI 5's and Hydra's spellings, which no option library does:
//! long options with one dash, options with two values, and several programs. One table
//! ([`options`]) drives the parser, the help and the suggestions. No option is ever ignored.

mod draft;
mod error;
mod hosts;
mod options;
mod words;

use std::{ffi::OsString, path::PathBuf, sync::Arc};

use forte_launcher::{output::Format, preload::Wanted};
use forte_statemachine::{
    JobSpec, RankSet,
    placement::{DeclaredNode, Topology},
};

use self::{draft::Draft, words::Segment};
pub use self::{
    error::UsageError,
    options::{described, help, port_range, resource_count},
};
use crate::{
    context::Context,
    hosts::StartOptions,
    run::{Timing, Verdict},
};

/// The name that the command was called by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// `forte run`, which binds ranks only when an option asks for it.
    Run,
    /// `forte mpirun`, which has Open MPI's default binding.
    Mpirun,
    /// `forte torchrun`, which heeds none of the variables that steer MPI's launchers.
    Torchrun,
}

/// A job, and what the client is to do around it.
#[derive(Debug)]
pub struct Invocation {
    pub spec: JobSpec,
    /// The hosts to start, each once. Empty if the job goes to a running cluster.
    pub nodes: Vec<DeclaredNode>,
    /// Whether placing the job looks at those hosts' cores or devices.
    pub needs_hardware: bool,
    pub client: ClientOptions,
}

/// The options that are no part of the job.
#[derive(Debug, Default)]
pub struct ClientOptions {
    pub context: Context,
    pub detach: bool,
    pub quiet: bool,
    /// Show the job's map, and submit nothing.
    pub dry_run: bool,
    /// The hardware that a dry run gives every node.
    pub topology: Option<Arc<Topology>>,
    pub format: Format,
    /// The ranks whose output is shown; all if absent.
    pub output_ranks: Option<RankSet>,
    /// Where the formatted output goes in place of stdout.
    pub output_file: Option<PathBuf>,
    pub display: MapDisplay,
    /// List each rank's node, program and pid once all have started.
    pub proctable: bool,
    pub timing: Timing,
    /// Where to write the client's pid: a file, `-` for stdout or `+` for stderr.
    pub report_pid: Option<PathBuf>,
    pub replicated: Option<PathBuf>,
    pub start: StartOptions,
    pub preload: Wanted,
    /// Where to ask for the whole job's result, if this is one node's part of it.
    pub verdict: Option<Verdict>,
    /// What was counted on this machine to size the job. Every node must have as many.
    pub counted_here: Option<(Counted, u32)>,
}

/// What torchrun can start one worker for.
#[derive(Clone, Copy, Debug)]
pub enum Counted {
    Gpus,
    Cpus,
}

/// What to say about a job once it is mapped.
#[derive(Clone, Copy, Debug, Default)]
pub struct MapDisplay {
    pub map: bool,
    pub bindings: bool,
    pub allocation: bool,
}

impl MapDisplay {
    pub fn any(self) -> bool {
        self.map || self.bindings || self.allocation
    }
}

/// The arguments after the command's name, split into programs and their options.
pub struct CommandLine(Vec<Segment>);

impl CommandLine {
    pub fn split(args: &[OsString]) -> Result<Self, UsageError> {
        words::split(args).map(Self)
    }

    /// Whether the option `name` is given.
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|segment| segment.has(name))
    }

    /// The job. This reads the environment and the files that are named, and starts nothing.
    pub fn invocation(&self, flavor: Flavor) -> Result<Invocation, UsageError> {
        self.draft(flavor)?.finish()
    }

    /// The same job on this machine, whatever hosts or cluster the environment names.
    pub fn invocation_here(&self, flavor: Flavor) -> Result<Invocation, UsageError> {
        let mut draft = self.draft(flavor)?;
        draft.hosts.only_here = true;
        draft.finish()
    }

    fn draft(&self, flavor: Flavor) -> Result<Draft, UsageError> {
        Draft::read(flavor, &self.0, std::env::vars_os().collect())
    }
}
