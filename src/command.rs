//! The command tree, and the way from a command line to an exit status.
//!
//! `run` and `mpirun` have a parser of their own, and are recognised before clap builds anything.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use forte_launcher::system::Role;

use crate::{
    agent::AgentCommand,
    cluster::ClusterCommand,
    context::Context,
    dashboard::Dashboard,
    doctor::Doctor,
    error::{Error, Result},
    events::Events,
    gate::GateCommand,
    install,
    jobs::JobCommand,
    machine,
    mpirun::Flavor,
    nodes::{NodeCommand, Nodes},
    outpost,
    registry::{Kv, TriggerCommand},
    run, server,
    torchrun::Torchrun,
};

const EXAMPLES: &str = "\
Examples:
  forte run -n 4 ./app                         on this machine, with no set-up
  forte cluster up ~/demo --nodes 3 --slots 4
  export FORTE_CLUSTER=~/demo
  forte run --detach -n 12 ./app               prints the job's id
  forte status 1 --watch";

/// Launch and supervise parallel jobs, with no single point of failure.
#[derive(Parser)]
#[command(name = "forte", version, max_term_width = 100, after_help = EXAMPLES)]
pub struct Cli {
    #[command(flatten)]
    context: Context,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a job, on this machine or on a cluster; see `forte run --help`
    Run,
    /// The same, with Open MPI's default binding
    Mpirun,
    /// Run a PyTorch job, with torchrun's options
    Torchrun(Box<Torchrun>),
    #[command(flatten)]
    Client(Box<ClientCommand>),
    /// Be one server of a cluster; `cluster up` starts these
    Server {
        /// The server's directory, which holds server.json
        dir: PathBuf,
    },
    /// Be one node of a cluster; `cluster up` starts these, and more can join
    Agent(AgentCommand),
    /// What receives preloaded files on a node
    #[command(hide = true)]
    Unpack,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages to a directory
    Man { dir: PathBuf },
    /// Make links to this program named mpirun, mpiexec and torchrun
    #[command(after_help = "Example:\n  forte links ~/.local/bin")]
    Links { dir: PathBuf },
}

/// The commands that talk to a runtime.
#[derive(Subcommand)]
enum ClientCommand {
    #[command(flatten)]
    Job(JobCommand),
    /// Follow what happens, or run a command for each event
    Events(Events),
    /// Wait for the job's other ranks, or release a held gate
    #[command(subcommand)]
    Gate(GateCommand),
    /// List nodes
    Nodes(Nodes),
    /// Drain, resume, remove or inspect a node
    #[command(subcommand)]
    Node(NodeCommand),
    /// Read, write and watch keys
    #[command(subcommand)]
    Kv(Kv),
    /// Have the servers watch for a condition
    #[command(subcommand)]
    Trigger(TriggerCommand),
    /// Start, inspect or stop a cluster
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Print a link that signs in to the dashboard
    Dashboard(Dashboard),
    /// Check limits, directories, MPI, ssh, hosts and the cluster
    Doctor(Doctor),
}

impl ClientCommand {
    async fn execute(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Job(command) => command.execute(context).await,
            Self::Events(command) => command.execute(context).await,
            Self::Gate(command) => command.execute(context).await,
            Self::Nodes(command) => command.execute(context).await,
            Self::Node(command) => command.execute(context).await,
            Self::Kv(command) => command.execute(context).await,
            Self::Trigger(command) => command.execute(context).await,
            Self::Doctor(command) => command.execute(context).await,
            Self::Cluster(command) => command.execute(context).await,
            Self::Dashboard(command) => command.execute(context).await,
        }
    }
}

/// Parses and executes a command line.
pub fn main(mut args: Vec<OsString>) -> ExitCode {
    let called_as = args.first().and_then(|path| Path::new(path).file_stem()?.to_str());
    match called_as {
        Some("mpirun" | "mpiexec") => args.insert(1, "mpirun".into()),
        Some("torchrun") => args.insert(1, "torchrun".into()),
        _ => {}
    }
    if let Some((flavor, args)) = as_launch(args.get(1..).unwrap_or_default()) {
        return run::main(flavor, &args);
    }
    if args.get(1).is_some_and(|word| word == forte_launcher::starters::OUTPOST_COMMAND) {
        return outpost::main(args.get(2));
    }
    execute(args)
}

/// Kept apart, since its stack frame takes a dozen page faults that a launch can do without.
#[inline(never)]
fn execute(args: Vec<OsString>) -> ExitCode {
    let Cli { context, command } = Cli::parse_from(args);
    let status = match command {
        Command::Run => Ok(run::main(Flavor::Run, &[])),
        Command::Mpirun => Ok(run::main(Flavor::Mpirun, &[])),
        Command::Torchrun(command) => command.execute(&context),
        Command::Client(command) => block_on(command.execute(&context)),
        Command::Server { dir } => {
            machine::require(Role::Cluster).and_then(|()| server::main(&dir))
        }
        Command::Agent(command) => machine::require(Role::Cluster).and_then(|()| command.execute()),
        Command::Unpack => Ok(run::unpack()),
        Command::Completions { shell } => install::completions(shell),
        Command::Man { dir } => install::man_pages(&dir),
        Command::Links { dir } => install::links(&dir),
    };
    status.unwrap_or_else(|error| error.report(context.json))
}

/// If these arguments launch a job: the launcher's own, with any common options before them.
fn as_launch(args: &[OsString]) -> Option<(Flavor, Vec<OsString>)> {
    let flavor = |word: &OsStr| match word.to_str()? {
        "run" => Some(Flavor::Run),
        "mpirun" => Some(Flavor::Mpirun),
        _ => None,
    };
    let mut at = 0;
    loop {
        match args.get(at)?.as_encoded_bytes() {
            b"help" => return Some((flavor(args.get(at + 1)?)?, vec!["--help".into()])),
            b"--cluster" => at += 2,
            word if word == b"--json" || word.starts_with(b"--cluster=") => at += 1,
            _ => return Some((flavor(&args[at])?, [&args[..at], &args[at + 1..]].concat())),
        }
    }
}

/// Runs `work` on this thread, and does not wait for what it leaves behind, such as a stuck write.
// Inlined, every caller's frame would hold every future that it might run.
#[inline(never)]
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Error::io("start"))?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
