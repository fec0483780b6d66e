//! The command line of `forte run` and `forte mpirun`, turned into a job.
//!
//! It takes Open MPI 4's, Open MPI 5's and Hydra's spellings, which no option library does:
//! long options with one dash, options with two values, and several programs. One table
//! ([`options`]) drives the parser, the help and the suggestions. No option is ever ignored.

mod draft;
mod error;
mod hosts;
mod map;
mod options;
mod words;

use std::{ffi::OsString, path::PathBuf};

use forte_launcher::{output::Format, preload::Wanted};
use forte_statemachine::{JobSpec, RankSet, placement::DeclaredNode};

use self::draft::Draft;
pub use self::{
    error::UsageError,
    map::{dry_run, show_map},
    options::{described, port_range},
};
use crate::{
    context::{Context, print},
    error::Error,
    hosts::StartOptions,
    run::Timing,
};

/// The name that the command was called by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// `forte run`, which binds ranks only when an option asks for it.
    Run,
    /// `forte mpirun`, which has Open MPI's default binding.
    Mpirun,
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
    pub verbose: bool,
    /// Place the job on the cluster's nodes, and submit nothing.
    pub dry_run: bool,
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

/// A command line's error, and whether it asked for errors as JSON.
#[derive(Debug)]
pub struct Failure {
    pub error: Error,
    pub json: bool,
}

/// Reads the arguments after the command's name. `None` means that there is nothing left to
/// do: they asked for help, the version, or a dry run that needs no cluster.
pub fn parse(flavor: Flavor, args: &[OsString]) -> Result<Option<Invocation>, Failure> {
    let segments = words::split(args).map_err(|error| Failure {
        error: error.into(),
        json: args.iter().any(|arg| arg == "--json"),
    })?;
    let given = |name| segments.iter().any(|segment| segment.has(name));
    let interpret = || {
        if given("help") {
            return print(options::help(flavor)).map(|()| None);
        } else if given("version") {
            return print(concat!("forte ", env!("CARGO_PKG_VERSION"), "\n")).map(|()| None);
        }
        let draft = Draft::read(flavor, &segments, std::env::vars_os().collect())?;
        let topology = draft.topology.clone();
        let invocation = draft.finish()?;
        if invocation.client.dry_run && !invocation.nodes.is_empty() {
            return dry_run(&invocation, &map::assume_nodes(&invocation, topology)).map(|()| None);
        }
        Ok(Some(invocation))
    };
    interpret().map_err(|error| Failure { error, json: given("json") })
}
