//! The queue: which waiting jobs to place now, and why the others wait.
//!
//! Jobs go in order of submission, and one that waits for other jobs' slots holds up all behind
//! it, so that a large job is never starved. One that waits for a missing node holds up nobody.

use std::sync::Arc;

use forte_statemachine::{
    Fact, Job, JobSpec, NodeState, Rank, State, Time,
    placement::{self, Placement, PlacementError},
};

use super::ledger::{Ledger, idle_unless};

/// How many jobs one pass looks at. It is run again after any progress.
pub const LOOKAHEAD: usize = 256;

/// When the last pass is out of date.
#[derive(Default)]
pub struct Schedule {
    openings: Option<u64>,
    /// When a job's back-off ends.
    pub retry_at: Option<Time>,
}

impl Schedule {
    pub fn is_stale(&self, state: &State, now: Time) -> bool {
        self.openings != Some(state.openings()) || self.retry_at.is_some_and(|at| at <= now)
    }
}

/// The deadlines that have passed.
pub fn overdue(state: &State, now: Time) -> impl Iterator<Item = Fact> {
    let passed = state.deadlines().take_while(move |(at, _)| *at <= now);
    passed.map(|(_, job)| Fact::DeadlinePassed(job))
}

/// Refuses a job that could not run even if every node were up and idle.
pub fn admit(state: &State, spec: &JobSpec) -> Result<(), PlacementError> {
    let nodes = Ledger::new(state, |_| idle_unless(false));
    match placement::place(&spec.request(None), &nodes.candidates()) {
        Err(error) if !awaits_a_new_node(&error, state) => Err(error),
        _ => Ok(()),
    }
}

fn awaits_a_new_node(error: &PlacementError, state: &State) -> bool {
    matches!(error, PlacementError::UnknownHost(_)) || state.nodes().next().is_none()
}

/// One pass over the waiting jobs. Unless `nodes_return`, none waits for a lost node.
pub fn plan(state: &State, now: Time, nodes_return: bool) -> (Schedule, Vec<Fact>) {
    let mut schedule = Schedule { openings: Some(state.openings()), retry_at: None };
    let mut jobs = state.urgent().chain(state.queue()).take(LOOKAHEAD).peekable();
    if jobs.peek().is_none() {
        return (schedule, Vec::new());
    }
    let ledger = Ledger::current(state);
    let mut pass =
        Pass { state, nodes_return, ledger, basis: state.allocations(), facts: Vec::new() };
    for job in jobs {
        let holds_up_the_queue = if !job.is_queued() {
            job.run.homeless.iter().for_each(|rank| pass.relocate(job, rank));
            false
        } else if job.run.not_before > now {
            schedule.retry_at = schedule.retry_at.into_iter().chain([job.run.not_before]).min();
            true
        } else {
            pass.place(job)
        };
        if holds_up_the_queue && !job.is_urgent() {
            break;
        }
    }
    (schedule, pass.facts)
}

struct Pass<'a> {
    state: &'a State,
    nodes_return: bool,
    /// Real usage, with this pass's placements added.
    ledger: Ledger<'a>,
    basis: u64,
    facts: Vec<Fact>,
}

impl<'a> Pass<'a> {
    /// Places a job, or says why not. Returns whether it waits for other jobs to end.
    fn place(&mut self, job: &Job) -> bool {
        let (run, state) = (job.run_id(), self.state);
        let placed = match job.spec.beside {
            true => self.fit(job, &Ledger::new(state, |node| idle_unless(node.lost))),
            false => self.fit(job, &self.ledger),
        };
        if let Ok(placement) = placed {
            if !job.spec.beside {
                placement.shares.iter().for_each(|share| self.ledger.take(share));
            }
            let (basis, placement) = (self.next_basis(), Arc::new(placement));
            self.facts.push(Fact::Placed { run, basis, placement });
            return false;
        }

        let hopeless = match self.fit(job, &self.at_best(job)) {
            Ok(_) => {
                self.delay(job, "waiting for other jobs to free slots, cores or devices".into());
                return true;
            }
            // A parent is blocked until its child starts, so a child never waits for nodes.
            Err(error) if job.spec.parent.is_some() => error,
            Err(error) => match admit(state, &job.spec) {
                Err(error) => error,
                Ok(()) if self.give_up_on_lost_node(job) => return false,
                Ok(()) => {
                    self.delay(job, missing_nodes(state, &error));
                    return false;
                }
            },
        };
        self.refuse(job, &hopeless);
        false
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
    fn at_best(&self, job: &Job) -> Ledger<'a> {
        let mut ledger = Ledger::new(self.state, |node| idle_unless(node.state() != NodeState::Up));
        let parent = |job: &Job| self.state.job(job.spec.parent?);
        for ancestor in std::iter::successors(parent(job), |job| parent(job)) {
            ancestor.holdings().iter().for_each(|share| ledger.take(share));
        }
        ledger
    }

    /// A later attempt keeps its ranks where they were, and is mapped anew only if it cannot.
    fn fit(&self, job: &Job, nodes: &Ledger) -> Result<Placement, PlacementError> {
        let parent = job.spec.parent.filter(|_| !job.spec.beside).and_then(|id| self.state.job(id));
        let request = job.spec.request(parent.and_then(|parent| parent.bookmark.as_ref()));
        let Some(previous) = &job.previous else {
            return placement::place(&request, &nodes.candidates());
        };
        let constrain = job.spec.recovery.constrain;
        let keep =
            |nodes: &Ledger| placement::replace(&request, previous, constrain, &nodes.candidates());
        keep(nodes).or_else(|error| match keep(&self.at_best(job)) {
            Ok(_) => Err(error),
            Err(_) => placement::place(&request, &nodes.candidates()),
        })
    }

    /// Moves a homeless rank if a node has room now, and fails its job if none ever will.
    fn relocate(&mut self, job: &Job, rank: Rank) {
        let Some(restarted) = job.run.restarted.get(&rank) else { return };
        if let Some(seat) = self.ledger.reseat(job, rank, restarted) {
            let (run, incarnation, basis) =
                (job.run_id(), restarted.incarnation, self.next_basis());
            return self.facts.push(Fact::Relocated { run, basis, rank, incarnation, seat });
        }
        let mut at_best =
            Ledger::new(self.state, |node| idle_unless(node.lost && !self.nodes_return));
        job.holdings().iter().for_each(|share| at_best.take(share));
        if at_best.reseat(job, rank, restarted).is_none() {
            self.refuse(job, &PlacementError::NoSpareNode(restarted.node.clone()));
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

/// Why a job that would fit the whole cluster does not fit the nodes that are up.
fn missing_nodes(state: &State, error: &PlacementError) -> String {
    const NAMED: usize = 8;
    if let PlacementError::UnknownHost(name) = error {
        return format!("waiting for node {name} to join the cluster");
    }
    let mut away = state.nodes().filter_map(|node| match node.state() {
        NodeState::Up => None,
        NodeState::Drained => Some(format!("{} (drained)", node.agent.spec.name)),
        NodeState::Lost => Some(format!("{} (lost)", node.agent.spec.name)),
    });
    match (away.by_ref().take(NAMED).collect::<Vec<_>>().join(", "), away.count()) {
        (named, _) if named.is_empty() => "waiting for a node to join the cluster".into(),
        (named, 0) => format!("waiting for nodes: {named}"),
        (named, more) => format!("waiting for nodes: {named} and {more} more"),
    }
}
