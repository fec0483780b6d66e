//! What a reader needs to know of a job: where its spools are, and whether more may come.

use forte_statemachine::{Attempt, Job, JobId, Step};

use crate::output::Origin;

/// Changes whenever the outline does, and is cheap enough to check after every entry.
pub(super) type Version = (Attempt, bool, usize, usize, bool);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Outline {
    pub spools: Vec<Origin>,
    pub children: Vec<JobId>,
    /// The attempt that may still write, unless the job has ended.
    pub current: Option<Attempt>,
}

impl Outline {
    pub fn of(job: &Job) -> Self {
        let origin = |attempt, node: &_| Origin { job: job.id, attempt, node: Clone::clone(node) };
        let earlier = (0..).zip(&job.earlier).flat_map(|(attempt, run)| {
            run.nodes.iter().map(move |node| origin(Attempt(attempt), node))
        });
        let launched = job.run.shares.keys().filter(|_| job.run.step >= Step::Launch);
        Self {
            spools: earlier.chain(launched.map(|node| origin(job.attempt, node))).collect(),
            children: job.children.clone(),
            current: job.ended.is_none().then_some(job.attempt),
        }
    }

    pub fn version(job: &Job) -> Version {
        let launched = job.run.step >= Step::Launch;
        (job.attempt, launched, job.run.shares.len(), job.children.len(), job.ended.is_some())
    }
}
