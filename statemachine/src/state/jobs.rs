//! Folding a fact into a job, and all that follows for nodes, indexes and related jobs.

use std::{collections::VecDeque, sync::Arc};

use uuid::Uuid;

use super::{Effect, Transaction};
use crate::{
    Change, GateName, Job, JobEvent, JobId, JobSpec, Limit, NodeName, Rejection, RunId, Signal,
    Step, Time,
    fold::{Fold, Footprint},
};

/// What a change to one job means for its parent or a child.
enum Ripple {
    Cancel(Option<Signal>),
    Bookmark(NodeName),
    ChildEnded(Arc<Job>),
}

type Ripples = VecDeque<(JobId, Ripple)>;

impl Transaction<'_> {
    pub(super) fn submit(&mut self, spec: Arc<JobSpec>, uuid: Uuid) -> Result<JobId, Rejection> {
        spec.check()?;
        Limit::Jobs.require(self.state.jobs.len() < Limit::JOBS)?;
        let parent = spec.parent.map(|id| self.state.live(id)).transpose()?;
        if let Some(parent) = parent {
            Limit::Children.require(parent.children.len() < Limit::CHILDREN)?;
            // A tool may prepare its parent's nodes before that starts.
            let from = if spec.beside { Step::Allocate } else { Step::Launch };
            if !(from..=Step::Launch).contains(&parent.run.step) || parent.run.stop.is_some() {
                return Err(Rejection::NotRunning(parent.id));
            }
        }
        let parent = parent.map(|parent| parent.run_id());

        let id = JobId(self.state.last_job.0 + 1);
        let public = Arc::new(spec.without_secrets());
        let job = Job::new(id, uuid, public.clone(), self.now);
        let run = job.run_id();
        self.state.last_job = id;
        self.state.jobs.insert(id, Arc::new(job));
        self.state.secrets.insert(id, Arc::new(Arc::unwrap_or_clone(spec).without_plan()));
        self.tell(run, |fold| fold.emit(Change::Submitted { spec: public, uuid }))?;
        if let Some(parent) = parent {
            self.tell(parent, |fold| fold.emit(Change::ChildAdded { child: id }))?;
        }
        Ok(id)
    }

    pub(super) fn fail_over(&mut self, leader: u64, term: u64) -> Result<(), Rejection> {
        let launched = self.state.jobs(None).filter(|job| job.run.step == Step::Launch);
        for run in launched.map(Job::run_id).collect::<Vec<_>>() {
            self.tell(run, |fold| fold.emit(Change::Failover { leader, term }))?;
        }
        Ok(())
    }

    /// Lets `decide` emit events for a live job, then follows up on them.
    pub(super) fn fold<T>(
        &mut self,
        id: JobId,
        decide: impl FnOnce(&mut Fold<'_>) -> Result<T, Rejection>,
    ) -> Result<T, Rejection> {
        // A queue rather than recursion: a chain of children may be as long as a user likes.
        let mut ripples = Ripples::new();
        let answer = self.fold_one(id, &mut ripples, decide)?;
        while let Some((id, ripple)) = ripples.pop_front() {
            // An error only means that the relative has ended in the meantime.
            let _ = self.fold_one(id, &mut ripples, |fold| {
                match ripple {
                    Ripple::Cancel(signal) => fold.cancel(signal),
                    Ripple::Bookmark(node) => fold.emit(Change::Bookmarked { node }),
                    Ripple::ChildEnded(child) => fold.child_ended(&child),
                }
                Ok(())
            });
        }
        Ok(answer)
    }

    /// Like [`fold`](Self::fold), for a fact about one attempt.
    pub(super) fn fold_run(
        &mut self,
        run: RunId,
        decide: impl FnOnce(&mut Fold<'_>) -> Result<(), Rejection>,
    ) -> Result<(), Rejection> {
        self.state.live(run.job)?.require_attempt(run.attempt)?;
        self.fold(run.job, decide)
    }

    /// Like [`fold_run`](Self::fold_run), for a decision that cannot reject.
    pub(super) fn tell(
        &mut self,
        run: RunId,
        decide: impl FnOnce(&mut Fold<'_>),
    ) -> Result<(), Rejection> {
        self.fold_run(run, |fold| {
            decide(fold);
            Ok(())
        })
    }

    fn fold_one<T>(
        &mut self,
        id: JobId,
        ripples: &mut Ripples,
        decide: impl FnOnce(&mut Fold<'_>) -> Result<T, Rejection>,
    ) -> Result<T, Rejection> {
        let deadline = self.state.live(id)?.deadline();
        let shared = self.state.jobs.get_mut(&id).ok_or(Rejection::UnknownJob(id))?;
        let mut fold = Fold::new(Arc::make_mut(shared), self.now, self.state.version);
        let answer = decide(&mut fold)?;
        fold.progress();
        let (events, footprint) = fold.finish();

        let job = shared.clone();
        self.reindex(&job, deadline);
        if let Some(before) = footprint {
            self.move_resources(id, &before, &Footprint::of(&job));
        }
        if events.iter().any(|event| event.change.redirects_all_nodes()) {
            job.run.shares.keys().for_each(|node| self.touch(node));
        }
        for event in events {
            self.follow_up(&job, event, ripples);
        }
        Ok(answer)
    }

    fn reindex(&mut self, job: &Job, old_deadline: Option<Time>) {
        let state = &mut *self.state;
        let deadline = job.deadline().filter(|_| job.ended.is_none());
        if deadline != old_deadline {
            old_deadline.and_then(|at| state.deadlines.remove(&(at, job.id)));
            deadline.and_then(|at| state.deadlines.insert((at, job.id)));
        }
        let in_order = job.is_queued() && !job.is_urgent();
        for (index, belongs) in [(&mut state.queue, in_order), (&mut state.urgent, job.is_urgent())]
        {
            if belongs != index.contains(&job.id) {
                if belongs {
                    index.insert(job.id)
                } else {
                    index.remove(&job.id)
                };
                state.openings += 1;
            }
        }
    }

    fn follow_up(&mut self, job: &Arc<Job>, event: JobEvent, ripples: &mut Ripples) {
        let run = RunId { job: event.job, attempt: event.attempt };
        let children = job.live_children.iter().copied();
        let mut then = Vec::new();
        match &event.change {
            Change::Allocated { placement } => {
                self.state.allocations += 1;
                let moved = placement.bookmark.clone().filter(|_| !job.spec.beside);
                ripples.extend(job.spec.parent.zip(moved.map(Ripple::Bookmark)));
            }
            Change::Relocated { seat, .. } => {
                self.state.allocations += 1;
                self.touch(&seat.node);
            }
            Change::RankRestarting { node, .. } | Change::Abandoned { node } => {
                self.touch(node);
                self.state.openings += 1;
            }
            Change::Stopping { stop } => {
                ripples.extend(children.map(|child| (child, Ripple::Cancel(Some(stop.signal)))));
            }
            Change::ChildrenExpired => {
                ripples.extend(children.map(|child| (child, Ripple::Cancel(None))));
            }
            Change::Opened { gate: GateName::Terminated, .. } => {
                // Children may finish their work, unless their parent is about to run again.
                let all = job.will_restart();
                let doomed = |id: &JobId| all || self.state.job(*id).is_some_and(|j| j.spec.beside);
                ripples.extend(children.filter(doomed).map(|child| (child, Ripple::Cancel(None))));
            }
            Change::Restarting { .. } => then.push(Effect::RunOver(run)),
            Change::Ended { .. } => {
                self.state.jobs.remove(&job.id);
                self.state.secrets.remove(&job.id);
                ripples.extend(job.spec.parent.map(|id| (id, Ripple::ChildEnded(job.clone()))));
                then.extend([Effect::RunOver(run), Effect::Retired(job.clone())]);
            }
            _ => {}
        }
        self.effects.push(Effect::Job(event));
        self.effects.append(&mut then);
    }
}
