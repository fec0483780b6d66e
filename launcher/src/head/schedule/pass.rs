//! One pass over the queue, job by job: place it, say why it waits, or refuse it for good.
//!
//! Each placement counts against the jobs after it, although none is in the log yet.

use std::sync::Arc;

use forte_statemachine::{
    App, Fact, Job, NodeState, Rank, Span, State, Time,
    placement::{self, Placement, PlacementError, Request},
};

use super::{Capacity, Unlinked, admit, join_limit};

/// How long a child waits for room. Its parent is blocked meanwhile, and may itself be what the
/// jobs in the way are waiting for.
pub const CHILD_PATIENCE: Span = Span::from_secs(10);

/// Why a job stays in the queue.
#[derive(Clone, Copy)]
pub enum Wait {
    ForJobs,
    ForNodes,
    Until(Time),
}

pub struct Pass<'a> {
    state: &'a State,
    now: Time,
    nodes_return: bool,
    unlinked: Unlinked,
    /// Real usage, with this pass's placements added.
    capacity: Capacity<'a>,
    /// The count of placements that the next one is based on.
    basis: u64,
    /// What has been decided so far.
    pub facts: Vec<Fact>,
}

impl<'a> Pass<'a> {
    pub fn new(state: &'a State, now: Time, nodes_return: bool, unlinked: Unlinked) -> Self {
        let (capacity, basis) = (Capacity::current(state).without(&unlinked), state.allocations());
        Self { state, now, nodes_return, unlinked, capacity, basis, facts: Vec::new() }
    }

    /// Places a job, or says why not.
    pub fn place(&mut self, job: &Job) -> Option<Wait> {
        let (run, state) = (job.run_id(), self.state);
        let placed = match job.spec.beside {
            true => self.fit(job, &Capacity::idle(state, |node| node.lost)),
            false => self.fit_whole(job, &self.capacity),
        };
        let no_room = match placed {
            Ok(placement) => {
                if !job.spec.beside {
                    placement.shares.iter().for_each(|share| self.capacity.take(share));
                }
                let (basis, placement) = (self.next_basis(), Arc::new(placement));
                self.facts.push(Fact::Placed { run, basis, placement });
                return None;
            }
            Err(error) => error,
        };

        let patience =
            job.spec.parent.map(|_| job.submitted.max(job.run.not_before) + CHILD_PATIENCE);
        let hopeless = match self.fit(job, &self.at_best(job)) {
            Ok(_) if patience.is_some_and(|end| end <= self.now) => no_room,
            Ok(_) => {
                let needs_unlinked = !self.unlinked.is_empty()
                    && self.fit_whole(job, &self.at_best(job).without(&self.unlinked)).is_err();
                let reason = match needs_unlinked {
                    true => self.missing_nodes(&no_room),
                    false => "waiting for other jobs to free slots, cores or devices".into(),
                };
                self.delay(job, reason);
                return Some(patience.map_or(Wait::ForJobs, Wait::Until));
            }
            // A parent is blocked until its child starts, so a child never waits for nodes.
            Err(error) if job.spec.parent.is_some() => error,
            Err(error) => match admit(state, &job.spec) {
                Err(error) => error,
                Ok(()) if self.has_waited_out(job, &error) => error,
                Ok(()) if self.give_up_on_lost_node(job) => return None,
                Ok(()) => {
                    self.delay(job, self.missing_nodes(&error));
                    return Some(Wait::ForNodes);
                }
            },
        };
        self.refuse(job, &hopeless);
        None
    }

    /// Whether a job has waited long enough for a node that has never joined.
    fn has_waited_out(&self, job: &Job, error: &PlacementError) -> bool {
        matches!(error, PlacementError::UnknownHost(_)) && join_limit(job) <= self.now
    }

    /// Fails a job that lacks room, if a node is lost and never coming back.
    fn give_up_on_lost_node(&mut self, job: &Job) -> bool {
        let gone = self.state.nodes().find(|node| node.lost && !self.nodes_return);
        let error = gone.map(|node| PlacementError::NoSpareNode(node.agent.spec.name.clone()));
        error.inspect(|error| self.refuse(job, error)).is_some()
    }

    fn refuse(&mut self, job: &Job, error: &PlacementError) {
        let (code, reason) = (error.code().into(), error.to_string());
        self.facts.push(Fact::Unplaceable { run: job.run_id(), code, reason });
    }

    /// The nodes that are up, once every job has ended that can end before this one starts.
    fn at_best(&self, job: &Job) -> Capacity<'a> {
        let mut capacity = Capacity::idle(self.state, |node| node.state() != NodeState::Up);
        let parent = |job: &Job| self.state.job(job.spec.parent?);
        for ancestor in std::iter::successors(parent(job), |job| parent(job)) {
            ancestor.holdings().iter().for_each(|share| capacity.take(share));
        }
        capacity
    }

    /// Like `fit`, for `nodes` with no room on the unlinked ones. A job that takes its size from
    /// the nodes must not shrink because an agent happens to be restarting.
    fn fit_whole(&self, job: &Job, nodes: &Capacity) -> Result<Placement, PlacementError> {
        let placement = self.fit(job, nodes)?;
        if !self.unlinked.is_empty()
            && job.spec.apps.iter().any(|app| app.procs.is_none())
            && let Ok(whole) = self.fit(job, &self.at_best(job))
        {
            return same_size(placement, &whole);
        }
        Ok(placement)
    }

    /// A later attempt keeps its ranks where they were, and is mapped anew only if it cannot.
    fn fit(&self, job: &Job, nodes: &Capacity) -> Result<Placement, PlacementError> {
        let parent = job.spec.parent.filter(|_| !job.spec.beside).and_then(|id| self.state.job(id));
        let request = job.spec.request(parent.and_then(|parent| parent.bookmark.as_ref()));
        let Some(previous) = &job.previous else {
            let placement = placement::place(&request, &nodes.candidates())?;
            return self.check_named_hosts(job, &request, placement);
        };
        let constrain = job.spec.recovery.constrain;
        let keep = |nodes: &Capacity| {
            placement::replace(&request, previous, constrain, &nodes.candidates())
        };
        keep(nodes).or_else(|error| match keep(&self.at_best(job)) {
            Ok(_) => Err(error),
            Err(_) => placement::place(&request, &nodes.candidates()),
        })
    }

    /// A job that takes its size from the hosts that it names does not start without one of them.
    fn check_named_hosts(
        &self,
        job: &Job,
        request: &Request,
        placement: Placement,
    ) -> Result<Placement, PlacementError> {
        let spec = &job.spec;
        let counts_hosts = |app: &App| {
            app.procs.is_none() && !(spec.plan.hosts.is_empty() && app.plan.hosts.is_empty())
        };
        if !spec.beside
            && spec.apps.iter().any(counts_hosts)
            && self.state.nodes().any(|node| node.state() != NodeState::Up)
            && let Ok(whole) =
                placement::place(request, &Capacity::idle(self.state, |_| false).candidates())
        {
            return same_size(placement, &whole);
        }
        Ok(placement)
    }

    /// Moves a homeless rank if a node has room now, and fails its job if none ever will.
    pub fn relocate(&mut self, job: &Job, rank: Rank) {
        let Some(restarted) = job.run.restarted.get(&rank) else { return };
        if let Some(seat) = self.capacity.reseat(job, rank, restarted) {
            let (run, incarnation, basis) =
                (job.run_id(), restarted.incarnation, self.next_basis());
            return self.facts.push(Fact::Relocated { run, basis, rank, incarnation, seat });
        }
        let mut at_best = Capacity::idle(self.state, |node| node.lost && !self.nodes_return);
        // Jobs with ranks to move could wait for each other's slots, so the younger gives way.
        let stuck = self.state.urgent().take_while(|other| other.id <= job.id);
        stuck.flat_map(Job::holdings).for_each(|share| at_best.take(&share));
        if at_best.reseat(job, rank, restarted).is_none() {
            self.refuse(job, &PlacementError::NoSpareNode(restarted.node.clone()));
        }
    }

    /// Why a job that would fit the whole cluster does not fit the nodes that are up.
    fn missing_nodes(&self, error: &PlacementError) -> String {
        const NAMED: usize = 8;
        if let PlacementError::UnknownHost(name) = error {
            return format!("waiting for node {name} to join the cluster");
        }
        let mut away = self.state.nodes().filter_map(|node| match node.state() {
            NodeState::Up => self
                .unlinked
                .get(&node.agent.spec.name)
                .map(|name| format!("{name} (not connected)")),
            NodeState::Drained => Some(format!("{} (drained)", node.agent.spec.name)),
            NodeState::Lost => Some(format!("{} (lost)", node.agent.spec.name)),
        });
        match (away.by_ref().take(NAMED).collect::<Vec<_>>().join(", "), away.count()) {
            (named, _) if named.is_empty() => "waiting for a node to join the cluster".into(),
            (named, 0) => format!("waiting for nodes: {named}"),
            (named, more) => format!("waiting for nodes: {named} and {more} more"),
        }
    }

    fn delay(&mut self, job: &Job, reason: String) {
        if job.run.waiting.as_ref() != Some(&reason) {
            self.facts.push(Fact::Delayed { run: job.run_id(), reason });
        }
    }

    fn next_basis(&mut self) -> u64 {
        self.basis += 1;
        self.basis - 1
    }
}

fn same_size(placement: Placement, whole: &Placement) -> Result<Placement, PlacementError> {
    if placement.app_sizes == whole.app_sizes {
        return Ok(placement);
    }
    let [needed, free] = [whole, &placement].map(|it| it.app_sizes.iter().sum());
    Err(PlacementError::NotEnoughSlots { needed, free })
}
