//! `MPI_Comm_spawn` as the submission of a child job.

use std::path::{Path, PathBuf};

use forte_statemachine::{
    App, Ending, GateName, GateState, Io, Job, JobSpec, OsText, State, Stdin,
    placement::{AppPlan, Host, InputError, Plan, Policy, PolicyError, hostlist},
};

use super::Caller;
use crate::{
    Error, Principal, Request,
    pmi::message::{Failure, Program, Spawn},
    resources::{ResourceError, read_hostfile},
};

/// An info key that cannot be followed.
#[derive(Debug, thiserror::Error)]
enum InfoError {
    #[error(transparent)]
    Hosts(#[from] InputError),
    #[error(transparent)]
    Hostfile(#[from] ResourceError),
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error("a child job cannot be mapped with NOLOCAL or FILE; give it a `host` key instead")]
    Modifier,
}

impl Caller {
    /// Answers once the child's ranks are executing.
    pub async fn spawn(&self, spawn: &Spawn) -> Result<Job, Failure> {
        let refused = |reason: &dyn std::fmt::Display| Failure::NotStarted(reason.to_string());
        let job = self.run.job;
        let whole = |state: &State| {
            let plan = state.job(job)?.spec.plan.clone();
            Some(JobSpec { plan, ..JobSpec::clone(state.secret_spec(job)?) })
        };
        let parent = self.runtime.state(whole).await?;
        let (parent, spawn) = (parent.ok_or(Failure::NotFound)?, spawn.clone());
        // An info key may name a hostfile.
        let spec = tokio::task::spawn_blocking(move || child_of(&parent, spawn)).await;
        let spec = spec.or(Err(Failure::Unavailable))?.map_err(|error| refused(&error))?;
        let request = Request::keyed(self.id, Principal::Rank(self.run));
        let child = match self.runtime.submit(request, JobSpec { parent: Some(job), ..spec }).await
        {
            Ok(child) => child.id,
            Err(Error::Registry(error)) => return Err(error.into()),
            Err(error) => return Err(refused(&error)),
        };
        let launched = |child: &Job| match child.run.failures.first() {
            _ if child.run.gates.state(&GateName::Launched) == Some(GateState::Open) => {
                Some(Ok(child.clone()))
            }
            Some(failure) => Some(Err(refused(&format_args!("{failure}: {}", failure.detail)))),
            None => child.ended.map(|_| Err(refused(&"it was cancelled"))),
        };
        self.runtime.until(child, launched).await?
    }
}

fn child_of(parent: &JobSpec, spawn: Spawn) -> Result<JobSpec, InfoError> {
    let mut plan = Plan::default();
    let apps = spawn.programs.into_iter().map(|it| app(parent, spawn.app, it, &mut plan));
    let apps = apps.collect::<Result<_, _>>()?;
    // The runtime gives the parent's whole plan to a child that has none of its own.
    if plan != Plan::default() {
        (plan.hosts, plan.exclude) = (parent.plan.hosts.clone(), parent.plan.exclude.clone());
    }
    Ok(JobSpec {
        apps,
        plan,
        env: parent.env.clone(),
        user_variables: parent.user_variables.clone(),
        cwd: parent.cwd.clone(),
        cwd_or_home: parent.cwd_or_home,
        ending: Ending { timeout: None, hold_timeout: None, ..parent.ending.clone() },
        io: Io { stdin: Stdin::None, input: None, ..parent.io.clone() },
        mpi_keys: spawn.keys,
        no_mpi_tuning: parent.no_mpi_tuning,
        verbose: parent.verbose,
        ..JobSpec::default()
    })
}

fn app(
    parent: &JobSpec,
    spawner: u32,
    program: Program,
    plan: &mut Plan,
) -> Result<App, InfoError> {
    let Program { argv, procs, env, info } = program;
    let text = |key: &str| info.get(key).map(|value| value.to_string_lossy());
    let spawner = parent.apps.get(spawner as usize);
    let home = spawner.and_then(|app| app.cwd.as_ref()).or(parent.cwd.as_ref());
    let resolve = |path: &OsText| home.map_or(Path::new(""), |it| Path::new(&**it)).join(&**path);

    let mut nodes = Vec::new();
    for list in ["host", "hosts", "add-host"].into_iter().filter_map(text) {
        nodes.extend(hostlist::entries(&list, None)?);
    }
    for path in ["hostfile", "add-hostfile"].into_iter().filter_map(|key| info.get(key)) {
        nodes.extend(read_hostfile(&resolve(path))?);
    }
    let hosts: Vec<Host> = nodes.into_iter().map(|node| node.host).collect();

    let mut policy = Policy {
        mapper: text("mapper").map(|text| text.parse()).transpose()?,
        rank_by: text("rank_by").map(|text| text.parse()).transpose()?,
        ..Policy::default()
    };
    // Open MPI 4 writes `pernode` as `1:n`.
    let ppr = text("ppr").map(|ppr| match ppr.strip_suffix(":n") {
        Some(count) => format!("ppr:{count}:node"),
        None => format!("ppr:{ppr}"),
    });
    if let Some(map_by) = text("map_by").as_deref().or(ppr.as_deref()) {
        let modifiers = policy.set_map_by(map_by)?;
        if modifiers.no_local || modifiers.file.is_some() {
            return Err(InfoError::Modifier);
        }
        modifiers.apply_to(plan);
    }
    if let Some(bind_to) = text("bind_to") {
        policy.set_bind_to(&bind_to)?;
    }

    let own_cwd = spawner.and_then(|app| app.cwd.clone());
    let cwd = info.get("wdir").map(resolve).map(PathBuf::into).or(own_cwd);
    let inherited = spawner.iter().flat_map(|app| &app.env).flat_map(|env| env.iter());
    let inherited = inherited.map(|(name, value)| (name.into(), value.into()));
    Ok(App {
        argv,
        procs: Some(procs),
        env: Some(inherited.chain(env).collect()),
        env_only: spawner.and_then(|app| app.env_only.clone()),
        // Open MPI names the current directory unasked, and another node may lack that.
        cwd: cwd.filter(|cwd| Some(cwd) != parent.cwd.as_ref()),
        prefix: info.get("ompi_prefix").or(spawner.and_then(|app| app.prefix.as_ref())).cloned(),
        plan: AppPlan { hosts, policy: (policy != Policy::default()).then(|| policy.into()) },
        ..App::default()
    })
}
