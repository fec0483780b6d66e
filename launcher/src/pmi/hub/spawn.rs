//! `MPI_Comm_spawn` as the submission of a child job.

use std::path::{Path, PathBuf};

use forte_statemachine::{
    App, Ending, GateName, GateState, Io, Job, JobSpec, OsText, Stdin,
    placement::{AppPlan, Host, InputError, MapBy, Policy, PolicyError, hostlist},
};

use super::Caller;
use crate::{
    Error,
    pmi::message::{Failure, Program, Spawn},
};

/// An info key that cannot be followed.
#[derive(Debug, thiserror::Error)]
enum InfoError {
    #[error(transparent)]
    Hosts(#[from] InputError),
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error("{0:?} is not a number of ranks for each resource; write 2:node or 1:package")]
    PerResource(String),
}

impl Caller {
    /// Answers once the child's ranks are executing.
    pub async fn spawn(&self, spawn: &Spawn) -> Result<Job, Failure> {
        let refused = |reason: &dyn std::fmt::Display| Failure::NotStarted(reason.to_string());
        let job = self.run.job;
        let parent = self.runtime.state(|state| state.secret_spec(job).cloned()).await?;
        let (parent, spawn) = (parent.ok_or(Failure::NotFound)?, spawn.clone());
        // An info key may name a hostfile.
        let spec = tokio::task::spawn_blocking(move || child_of(&parent, spawn)).await;
        let spec = spec.or(Err(Failure::Unavailable))?.map_err(|error| refused(&error))?;
        let child = match self.runtime.submit(self.id, JobSpec { parent: Some(job), ..spec }).await
        {
            Ok(child) => child,
            Err(Error::Registry(error)) => return Err(error.into()),
            Err(error) => return Err(refused(&error)),
        };
        let launched = |child: &Job| match child.run.failures.first() {
            _ if child.run.gates.state(&GateName::Launched) == Some(GateState::Open) => {
                Some(Ok(child.clone()))
            }
            Some(failure) => Some(Err(refused(failure))),
            None => child.ended.map(|_| Err(refused(&"it was cancelled"))),
        };
        self.runtime.until(child, launched).await?
    }
}

/// The runtime gives the child its parent's plan, and starts mapping it at the parent's bookmark.
fn child_of(parent: &JobSpec, spawn: Spawn) -> Result<JobSpec, InfoError> {
    let apps = spawn.programs.into_iter().map(|program| app(parent, spawn.app, program));
    Ok(JobSpec {
        apps: apps.collect::<Result<_, _>>()?,
        env: parent.env.clone(),
        cwd: parent.cwd.clone(),
        ending: Ending { timeout: None, ..parent.ending.clone() },
        io: Io { stdin: Stdin::None, output_filename: None, ..parent.io.clone() },
        mpi_keys: spawn.keys,
        no_mpi_tuning: parent.no_mpi_tuning,
        verbose: parent.verbose,
        ..JobSpec::default()
    })
}

fn app(parent: &JobSpec, spawner: u32, program: Program) -> Result<App, InfoError> {
    let Program { argv, procs, env, info } = program;
    let text = |key: &str| info.get(key).map(|value| value.to_string_lossy());
    let spawner = parent.apps.get(spawner as usize);
    let home = spawner.and_then(|app| app.cwd.as_ref()).or(parent.cwd.as_ref());
    let resolve = |path: &OsText| home.map_or(Path::new(""), |it| Path::new(&**it)).join(&**path);

    let mut nodes = Vec::new();
    for list in ["host", "hosts", "add-host"].into_iter().filter_map(text) {
        nodes.extend(hostlist::entries(&list, None)?);
    }
    let hosts: Vec<Host> = nodes.into_iter().map(|node| node.host).collect();

    let mut policy = Policy {
        mapper: text("mapper").map(|text| text.parse()).transpose()?,
        map_by: text("map_by").map(|text| text.parse()).transpose()?,
        rank_by: text("rank_by").map(|text| text.parse()).transpose()?,
        bind_to: text("bind_to").map(|text| text.parse()).transpose()?,
        ..Policy::default()
    };
    if let Some(pattern) = text("ppr") {
        let invalid = || InfoError::PerResource(pattern.to_string());
        let (count, resource) = pattern.split_once(':').ok_or_else(invalid)?;
        policy.per_resource = Some(count.parse().map_err(|_| invalid())?);
        policy.map_by = Some(if resource == "n" { MapBy::Node } else { resource.parse()? });
    }

    let inherited = spawner.iter().flat_map(|app| &app.env).flat_map(|env| env.iter());
    let inherited = inherited.map(|(name, value)| (name.into(), value.into()));
    Ok(App {
        argv,
        procs: Some(procs),
        env: Some(inherited.chain(env).collect()),
        cwd: info.get("wdir").map(resolve).map(PathBuf::into).or(home.cloned()),
        prefix: info.get("ompi_prefix").or(spawner.and_then(|app| app.prefix.as_ref())).cloned(),
        plan: AppPlan { hosts, policy: (policy != Policy::default()).then(|| policy.into()) },
        ..App::default()
    })
}
