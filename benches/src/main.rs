//! Forte timed side by side with its peers. Each comparison prints a Markdown table.
//!
//! `cargo build --release --workspace && target/release/forte-benches all`

mod breadth;
pub mod etcd;
mod failover;
pub mod harness;
mod launch;
mod mapping;
mod mpi;
mod output;
mod registry;
mod scale;
pub mod ssh;
mod throughput;
mod torchrun;

use std::process::ExitCode;

use clap::{Parser, builder::PossibleValuesParser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::{Bench, Result};

type Comparison = fn(&Bench) -> Result<()>;

const COMPARISONS: &[(&str, Comparison)] = &[
    // In the order in which `all` runs them.
    ("launch", launch::compare),
    ("torchrun", torchrun::compare),
    ("mapping", mapping::compare),
    ("open-mpi-4", |bench| mpi::OPEN_MPI_4.start_up(bench)),
    ("open-mpi-5", |bench| mpi::OPEN_MPI_5.start_up(bench)),
    ("mpich-4", |bench| mpi::MPICH_4.start_up(bench)),
    ("mpich-5", |bench| mpi::MPICH_5.start_up(bench)),
    ("mpi-running", mpi::running_speed),
    ("output", output::compare),
    ("stored-output", output::stored),
    ("footprint", output::footprint),
    ("ssh-cold", ssh::cold),
    ("ssh-warm", ssh::warm),
    ("srun", ssh::srun),
    ("keys", registry::keys),
    ("subscribers", registry::subscribers),
    ("gates", registry::gates),
    ("memory", registry::memory),
    ("retention", registry::retention),
    ("throughput", throughput::compare),
    ("scale", scale::nodes),
    ("history", scale::history),
    ("breadth", breadth::compare),
    ("failover", failover::compare),
];

/// Time Forte side by side with its peers.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Cli {
    #[command(subcommand)]
    helper: Option<Helper>,
    /// What to compare
    #[arg(required = true, value_parser = PossibleValuesParser::new(
        COMPARISONS.iter().map(|(name, _)| *name).chain(["all"])
    ))]
    comparisons: Vec<String>,
    #[command(flatten)]
    bench: Bench,
}

/// What a comparison runs in a process of its own.
#[derive(clap::Subcommand)]
enum Helper {
    #[command(hide = true)]
    Fleet(scale::fleet::Part),
}

fn main() -> ExitCode {
    let Cli { helper, comparisons, bench } = Cli::parse();
    // Hundreds of ranks or subscribers take more descriptors than the usual soft limit.
    let files = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }) {
        eprintln!("cannot raise the limit on open files: {error}");
    }
    if let Some(Helper::Fleet(part)) = helper {
        let outcome = part.run().inspect_err(|error| eprintln!("fleet: {error}"));
        return ExitCode::from(u8::from(outcome.is_err()));
    }
    let mut status = ExitCode::SUCCESS;
    for (name, compare) in COMPARISONS {
        if comparisons.iter().any(|chosen| chosen == name || chosen == "all")
            && let Err(error) = compare(&bench)
        {
            eprintln!("{name}: {error}");
            status = ExitCode::FAILURE;
        }
    }
    status
}
