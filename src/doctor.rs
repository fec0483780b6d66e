//! `forte doctor`: what a job depends on, checked before a job finds out.

use std::{
    env,
    fmt::Display,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
    time::Duration,
};

use forte_launcher::{
    resources::read_hostfile,
    starters::{Failure, Outpost},
    system::{OWN_PROGRAM, ProcessTable, Role, missing_features, own_program, own_program_path},
};
use forte_statemachine::{NodeState, placement::hostfile};
use rustix::{
    fs::StatVfs,
    process::{Resource, getrlimit},
};
use serde::Serialize;

use crate::{
    context::{Context, word},
    error::{Error, FAILURE, Result},
    home::Home,
    hosts::StartOptions,
    machine,
    mpirun::UsageError,
    table::Table,
};

/// How long a program may take to give its version.
const PATIENCE: Duration = Duration::from_secs(10);

/// How long no host may answer before the rest count as silent.
const HOST_PATIENCE: Duration = Duration::from_secs(30);

/// MPI libraries keep their shared memory in files of several megabytes for each rank.
const ENOUGH_MIB: u64 = 256;

/// A hard limit below this is met by jobs of a few hundred ranks.
const ENOUGH_OF_A_LIMIT: u64 = 4096;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  forte doctor --hostfile hosts")]
pub struct Doctor {
    /// Also start Forte on each of these hosts, as a job would
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    #[command(flatten)]
    start: StartOptions,
}

#[derive(Serialize)]
struct Findings {
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: String,
    state: State,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Ok,
    /// Some jobs will not work.
    Warning,
    /// No job will.
    Failed,
}

fn check(name: impl Display, (state, detail): (State, String)) -> Check {
    Check { name: name.to_string(), state, detail }
}

impl Doctor {
    /// Exits with 1 if a check fails.
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let kernel = check("kernel", kernel());
        // The other checks need the same calls as a job.
        let checks =
            if kernel.state == State::Failed { Vec::new() } else { self.checks(context).await? };
        let checks: Vec<_> = [kernel].into_iter().chain(checks).collect();
        let failed = checks.iter().any(|check| check.state == State::Failed);
        context.report(&Findings { checks }, |findings| {
            let mut table = Table::new(["CHECK", "STATE", "DETAIL"]);
            for Check { name, state, detail } in &findings.checks {
                table.row([name, &word(state), detail]);
            }
            table
        })?;
        Ok(if failed { FAILURE.into() } else { ExitCode::SUCCESS })
    }

    async fn checks(&self, context: &Context) -> Result<Vec<Check>> {
        let cluster_dir = context.cluster_dir().filter(|dir| dir.is_dir());
        let mut checks = vec![
            check("trial job", trial_job().await),
            check("clusters", cluster_support(&cluster_dir.unwrap_or_else(env::temp_dir))),
            check("optional calls", optional_calls()),
            check("/proc", process_table()),
            check("loopback", loopback()),
            check("open files", limit(Resource::Nofile, "-n")),
            check("processes", limit(Resource::Nproc, "-u")),
            check("temporary files", directory(&env::temp_dir(), State::Failed)),
            check("shared memory", directory(Path::new("/dev/shm"), State::Warning)),
            check("MPI", mpi().await),
            check("mpirun", mpirun()),
            check("ssh", ssh().await),
        ];
        if context.cluster_dir().is_some() {
            let finding = cluster(context).await;
            checks
                .push(check("cluster", finding.unwrap_or_else(|e| (State::Failed, e.to_string()))));
        }
        checks.extend(self.hosts().await?);
        Ok(checks)
    }

    async fn hosts(&self) -> Result<Vec<Check>> {
        let Some(file) = &self.hostfile else { return Ok(Vec::new()) };
        let hosts = hostfile::merge(read_hostfile(file).map_err(UsageError::from)?);
        let mut checks = Vec::new();
        let note = |outcome: Result<Outpost, Failure>| {
            let (host, finding) = match outcome {
                Ok(Outpost { host, greeting, .. }) => (
                    host,
                    (State::Ok, format!("runs Forte, and calls itself {}", greeting.host_name)),
                ),
                Err(Failure { host, cause }) => {
                    (host, (State::Failed, one_line(&cause.to_string())))
                }
            };
            checks.push(check(format!("host {host}"), finding));
            Ok(())
        };
        let options = self.start.or(Default::default());
        self.start.reach(&Vec::from_iter(&hosts), &options, HOST_PATIENCE, note).await?;
        checks.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(checks)
    }
}

fn kernel() -> (State, String) {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    match machine::require(Role::Job) {
        Ok(()) => (State::Ok, format!("Linux {release}")),
        Err(error) => (State::Failed, error.to_string()),
    }
}

/// Runs a job whose one rank prints Forte's version, to find what no other check does.
async fn trial_job() -> (State, String) {
    let mut command = tokio::process::Command::new(own_program());
    command.arg0("forte").args(["run", "-n", "1", "--host", "localhost", OWN_PROGRAM, "--version"]);
    let output =
        command.env_remove("FORTE_CLUSTER").stdin(Stdio::null()).kill_on_drop(true).output();
    match tokio::time::timeout(PATIENCE, output).await {
        Ok(Ok(output)) if output.status.success() => (State::Ok, "a job runs here".into()),
        Ok(Ok(output)) => (State::Failed, one_line(&String::from_utf8_lossy(&output.stderr))),
        Ok(Err(error)) => (State::Failed, Error::io("start a process")(error).to_string()),
        Err(_) => (State::Failed, "a job does not end".into()),
    }
}

/// Whether a cluster could live in `directory`. Standalone jobs do not need that.
fn cluster_support(directory: &Path) -> (State, String) {
    match machine::require(Role::Cluster).and_then(|()| Home::at(directory)?.check_locks()) {
        Ok(()) => (State::Ok, format!("one can run in {}", directory.display())),
        Err(error) => (State::Warning, error.to_string()),
    }
}

fn optional_calls() -> (State, String) {
    let missing = missing_features().map(|(call, feature)| format!("{feature} needs {call}"));
    match missing.reduce(|one, other| one + "; " + &other) {
        Some(missing) => (State::Warning, format!("some are refused: {missing}")),
        None => (State::Ok, "none that a feature needs is refused".into()),
    }
}

fn process_table() -> (State, String) {
    match ProcessTable::current() {
        ProcessTable::Whole => (State::Ok, "shows every process".into()),
        ProcessTable::Partial => {
            (State::Ok, "hides some processes; jobs are removed all the same".into())
        }
        ProcessTable::Unusable => (State::Warning, ProcessTable::UNUSABLE.into()),
    }
}

fn loopback() -> (State, String) {
    match TcpListener::bind((Ipv4Addr::LOCALHOST, 0)) {
        Ok(_) => (State::Ok, "can listen at 127.0.0.1".into()),
        Err(error) => (State::Failed, format!("{error}; try `ip link set lo up`")),
    }
}

fn limit(resource: Resource, flag: &str) -> (State, String) {
    match getrlimit(resource).maximum {
        None => (State::Ok, "no hard limit".into()),
        Some(hard @ ENOUGH_OF_A_LIMIT..) => (State::Ok, format!("hard limit {hard}")),
        Some(hard) => (
            State::Warning,
            format!("hard limit {hard}; large jobs need more (`ulimit -H {flag}`)"),
        ),
    }
}

fn directory(path: &Path, if_unusable: State) -> (State, String) {
    let usable = tempfile::NamedTempFile::new_in(path).map(rustix::fs::fstatvfs);
    let free_mib = |space: StatVfs| space.f_bavail.saturating_mul(space.f_frsize) >> 20;
    let path = path.display();
    match usable.map(|space| space.map(free_mib)) {
        Ok(Ok(free @ ENOUGH_MIB..)) => (State::Ok, format!("{path}: {free} MiB free")),
        Ok(Ok(free)) => (State::Warning, format!("{path}: only {free} MiB free; MPI may run out")),
        Ok(Err(error)) => (State::Warning, format!("{path}: free space unknown: fstatfs: {error}")),
        Err(error) => (if_unusable, format!("{path} cannot be written: {error}")),
    }
}

async fn mpi() -> (State, String) {
    let (open_mpi, mpich) =
        tokio::join!(first_line("ompi_info", "--version"), first_line("mpichversion", "--version"));
    match open_mpi.into_iter().chain(mpich).reduce(|one, other| one + "; " + &other) {
        Some(found) => (State::Ok, found),
        None => {
            (State::Warning, "neither Open MPI nor MPICH is on PATH; other programs run".into())
        }
    }
}

fn mpirun() -> (State, String) {
    let path = env::var_os("PATH").unwrap_or_default();
    let found: Option<PathBuf> =
        env::split_paths(&path).map(|dir| dir.join("mpirun")).find(|program| program.is_file());
    let detail = match found {
        Some(link) if link.canonicalize().ok() == own_program_path().ok() => {
            format!("{} is Forte", link.display())
        }
        Some(other) => format!("{} is not Forte; `forte links DIR` makes one", other.display()),
        None => "none is on PATH; `forte links DIR` makes one".into(),
    };
    (State::Ok, detail)
}

async fn ssh() -> (State, String) {
    match first_line("ssh", "-V").await {
        Some(version) => (State::Ok, version),
        None => (State::Warning, "no client is on PATH, so other hosts cannot be reached".into()),
    }
}

async fn cluster(context: &Context) -> Result<(State, String)> {
    let view = context.access()?.impatient_client()?.cluster().await?;
    let servers_up = view.servers.iter().filter(|server| server.up).count();
    let nodes_up = view.nodes.iter().filter(|node| node.state != NodeState::Lost).count();
    let (servers, nodes) = (view.servers.len(), view.nodes.len());
    let counts =
        format!("{servers_up} of {servers} servers and {nodes_up} of {nodes} nodes are up");
    Ok(match view.leader {
        Some(_) if servers_up == servers && nodes_up == nodes => (State::Ok, counts),
        Some(_) => (State::Warning, counts + "; `forte cluster up DIR` restarts the others"),
        None => (State::Failed, counts + "; `forte cluster up DIR` restores a majority"),
    })
}

/// The first line that a program prints, on either stream.
async fn first_line(program: &str, argument: &str) -> Option<String> {
    let mut command = tokio::process::Command::new(program);
    let output = command.arg(argument).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(PATIENCE, output).await.ok()?.ok()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    text.lines().next().filter(|_| output.status.success()).map(one_line)
}

fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
