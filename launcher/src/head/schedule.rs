//! The queue: which waiting jobs to place now, and why the others wait.
//!
//! Jobs go in order of submission, and one that waits for other jobs' slots holds up all behind
//! it, so that a large job is never starved. One that waits for a missing node holds up nobody.
//!
//! A node whose agent has hung up gets no new ranks, since they would fail with it. Until it is
//! declared lost it counts as busy, so an agent's restart costs no job its turn.

mod capacity;
mod pass;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, mem, sync::Arc};

use forte_statemachine::{
    Fact, Job, JobId, JobSpec, Span, State, Time,
    placement::{self, PlacementError},
};

use self::{
    capacity::Capacity,
    pass::{Pass, Wait},
};
use super::agents::Unlinked;

/// One pass stops after this many facts, and the next goes on.
const FACTS_PER_PASS: usize = 256;
/// How long a job waits for a node that has never joined: it may be booting, or its name mistyped.
const JOIN_PATIENCE: Span = Span::from_secs(60);

/// What one pass leaves for the next.
#[derive(Default)]
pub struct Schedule {
    openings: Option<u64>,
    /// When a job's back-off, or a child's patience, ends.
    pub retry_at: Option<Time>,
    /// The jobs that are not worth trying until `node_changes` moves on.
    awaiting_nodes: BTreeSet<JobId>,
    node_changes: u64,
    last_pass: Time,
    unlinked: Unlinked,
}

impl Schedule {
    pub fn is_stale(&self, state: &State, now: Time) -> bool {
        self.openings != Some(state.openings()) || self.retry_at.is_some_and(|at| at <= now)
    }

    /// Keeps new ranks off these nodes.
    pub fn avoid(&mut self, unlinked: Unlinked) {
        if !Arc::ptr_eq(&self.unlinked, &unlinked) {
            (self.unlinked, self.openings) = (unlinked, None);
        }
    }

    fn retry_by(&mut self, time: Time) {
        self.retry_at = self.retry_at.into_iter().chain([time]).min();
    }

    /// One pass over the waiting jobs. Unless `nodes_return`, none waits for a lost node.
    pub fn plan(&mut self, state: &State, now: Time, nodes_return: bool) -> Vec<Fact> {
        (self.openings, self.retry_at) = (Some(state.openings()), None);
        let earlier = mem::take(&mut self.awaiting_nodes);
        let last_pass = mem::replace(&mut self.last_pass, now);
        let same_nodes =
            mem::replace(&mut self.node_changes, state.node_changes()) == state.node_changes();
        let mut jobs = state.urgent().chain(state.queue()).peekable();
        if jobs.peek().is_none() {
            return Vec::new();
        }
        let mut pass = Pass::new(state, now, nodes_return, self.unlinked.clone());
        for job in jobs {
            let join_by = join_limit(job);
            let is_out_of_time = last_pass < join_by && join_by <= now;
            let wait = if !job.is_queued() {
                job.run.homeless.iter().for_each(|rank| pass.relocate(job, rank));
                None
            } else if job.run.not_before > now {
                Some(Wait::Until(job.run.not_before))
            } else if same_nodes && earlier.contains(&job.id) && !is_out_of_time {
                Some(Wait::ForNodes)
            } else {
                pass.place(job)
            };
            match wait {
                Some(Wait::ForNodes) => {
                    self.awaiting_nodes.insert(job.id);
                    if join_by > now {
                        self.retry_by(join_by);
                    }
                }
                Some(Wait::Until(time)) => self.retry_by(time),
                Some(Wait::ForJobs) | None => {}
            }
            if matches!(wait, Some(Wait::ForJobs | Wait::Until(_))) && !job.is_urgent() {
                break;
            }
            if pass.facts.len() >= FACTS_PER_PASS {
                self.openings = None;
                break;
            }
        }
        pass.facts
    }
}

/// The deadlines that have passed.
pub fn overdue(state: &State, now: Time) -> impl Iterator<Item = Fact> {
    let passed = state.deadlines().take_while(move |(at, _)| *at <= now);
    passed.map(|(_, job)| Fact::DeadlinePassed(job))
}

/// Refuses a job that could not run even if every node were up and idle.
pub fn admit(state: &State, spec: &JobSpec) -> Result<(), PlacementError> {
    let nodes = Capacity::idle(state, |_| false);
    match placement::place(&spec.request(None), &nodes.candidates()) {
        Err(error) if !awaits_a_new_node(&error, state) => Err(error),
        _ => Ok(()),
    }
}

fn awaits_a_new_node(error: &PlacementError, state: &State) -> bool {
    matches!(error, PlacementError::UnknownHost(_)) || state.nodes().next().is_none()
}

/// When a job stops waiting for a node that has never joined.
fn join_limit(job: &Job) -> Time {
    job.submitted + job.spec.ending.startup_timeout.unwrap_or(JOIN_PATIENCE)
}
