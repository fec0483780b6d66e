//! Taking a job in: completing its spec, and refusing at once what can never run.

use std::sync::Arc;

use forte_statemachine::{
    Accepted, Fact, Io, Job, JobSpec, Rejection, Stdin,
    placement::{Host, Plan},
};
use uuid::Uuid;

use super::{Request, Runtime};
use crate::{Error, head};

impl Runtime {
    /// Submits a job. Once this returns, the job survives whatever the cluster survives.
    pub async fn submit(&self, request: Request, spec: JobSpec) -> Result<Arc<Job>, Error> {
        // The fact itself differs from try to try, by its random uuid at least.
        let request = Request { id: request.id.asking(&spec)?, ..request };
        let accepted = match self.prepare(spec).await {
            Ok(spec) => {
                self.propose(request, Fact::Submitted { spec, uuid: Uuid::new_v4() }).await?
            }
            // An earlier try may have been accepted, before the nodes or the parent changed.
            Err(refusal) => self.registry().earlier_reply(request.id).await?.ok_or(refusal)??,
        };
        match accepted {
            // This member is up to date by now, so no barrier is needed.
            Accepted::Job(id) => self.watch_job(id, |job| Some(job.clone())).await,
            _ => Err(super::request_reused()),
        }
    }

    async fn prepare(&self, mut spec: JobSpec) -> Result<Arc<JobSpec>, Error> {
        spec.check().map_err(Rejection::from)?;
        if let Some(parent) = spec.parent {
            self.state(|state| state.live(parent).map(|parent| inherit(&mut spec, parent)))
                .await??;
        }
        let spec = Arc::new(spec);
        if self.admit(&spec).await.is_err() {
            // Only a refusal is worth a barrier: this server may not know of every node yet.
            self.registry().barrier().await?;
            self.admit(&spec).await?;
        }
        Ok(spec)
    }

    async fn admit(&self, spec: &Arc<JobSpec>) -> Result<(), Error> {
        let (state, spec) = (self.view(Clone::clone), spec.clone());
        let is_long = head::is_long_to_place(&state, &spec);
        Ok(head::compute(is_long, move || head::admit(&state, &spec)).await?)
    }
}

/// Fills in what a child, or a tool beside a job, leaves to its parent.
fn inherit(spec: &mut JobSpec, parent: &Job) {
    spec.umask = spec.umask.or(parent.spec.umask);
    if spec.beside {
        if spec.plan.hosts.is_empty() {
            let shares = parent.run.shares.iter().filter(|(_, share)| !share.abandoned);
            spec.plan.hosts = shares.map(|(node, _)| Host::new(node.clone(), None)).collect();
        }
        let once = spec.plan.hosts.iter().map(|host| Host::new(host.name.clone(), Some(1)));
        spec.plan = Plan { hosts: once.collect(), ..Plan::default() };
        spec.apps.iter_mut().for_each(|app| (app.procs, app.plan) = Default::default());
        return;
    }
    for (&limit, &value) in &parent.spec.limits {
        spec.limits.entry(limit).or_insert(value);
    }
    spec.recovery.memory_limit = spec.recovery.memory_limit.or(parent.spec.recovery.memory_limit);
    // The parent's reader shows the child's output too.
    if spec.io == Io::default() {
        spec.io = Io { stdin: Stdin::None, ..parent.spec.io.clone() };
    }
    if spec.plan == Plan::default() {
        // What names the parent's own ranks, or counts them, would not fit the child.
        let (sequence, rankfile) = Default::default();
        spec.plan = Plan { sequence, rankfile, ..parent.spec.plan.clone() };
        (spec.plan.policy.mapper, spec.plan.policy.per_resource) = (None, None);
    }
}
