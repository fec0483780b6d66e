//! The queue: which waiting jobs to place now, and why the others wait.
//!
//! Jobs go in order of submission, and one that waits for other jobs' slots holds up all behind
//! it, so that a large job is never starved. One that waits for a missing node holds up nobody.
//!
//! A node whose agent has hung up gets no new ranks, since they would fail with it. Until it is
//! declared lost it counts as busy, so an agent's restart costs no job its turn.

use std::{collections::BTreeSet, mem, sync::Arc};

use forte_statemachine::{
    Fact, Job, JobId, JobSpec, NodeState, Rank, Span, State, Time,
    placement::{self, Placement, PlacementError},
};

use super::{
    agents::Unlinked,
    ledger::{Ledger, idle_unless},
};

/// One pass stops after this many facts, and the next goes on.
const FACTS_PER_PASS: usize = 256;
/// How long a child waits for room. Its parent is blocked meanwhile, and may itself be what the
/// jobs in the way are waiting for.
const CHILD_PATIENCE: Span = Span::from_secs(10);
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
        let unlinked = self.unlinked.clone();
        let (ledger, basis) = (Ledger::current(state).without(&unlinked), state.allocations());
        let mut pass =
            Pass { state, now, nodes_return, unlinked, ledger, basis, facts: Vec::new() };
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

/// Why a job stays in the queue.
#[derive(Clone, Copy)]
enum Wait {
    ForJobs,
    ForNodes,
    Until(Time),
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

/// When a job stops waiting for a node that has never joined.
fn join_limit(job: &Job) -> Time {
    job.submitted + job.spec.ending.startup_timeout.unwrap_or(JOIN_PATIENCE)
}

struct Pass<'a> {
    state: &'a State,
    now: Time,
    nodes_return: bool,
    unlinked: Unlinked,
    /// Real usage, with this pass's placements added.
    ledger: Ledger<'a>,
    basis: u64,
    facts: Vec<Fact>,
}

impl<'a> Pass<'a> {
    /// Places a job, or says why not.
    fn place(&mut self, job: &Job) -> Option<Wait> {
        let (run, state) = (job.run_id(), self.state);
        let placed = match job.spec.beside {
            true => self.fit(job, &Ledger::new(state, |node| idle_unless(node.lost))),
            false => self.fit(job, &self.ledger),
        };
        let no_room = match placed {
            Ok(placement) => {
                if !job.spec.beside {
                    placement.shares.iter().for_each(|share| self.ledger.take(share));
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
                    && self.fit(job, &self.at_best(job).without(&self.unlinked)).is_err();
                self.delay(
                    job,
                    match needs_unlinked {
                        true => self.missing_nodes(&no_room),
                        false => "waiting for other jobs to free slots, cores or devices".into(),
                    },
                );
                return Some(patience.map_or(Wait::ForJobs, Wait::Until));
            }
            // A parent is blocked until its child starts, so a child never waits for nodes.
            Err(error) if job.spec.parent.is_some() => error,
            Err(error) => match admit(state, &job.spec) {
                Err(error) => error,
                Ok(())
                    if matches!(error, PlacementError::UnknownHost(_))
                        && join_limit(job) <= self.now =>
                {
                    error
                }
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

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use forte_statemachine::{Registration, Report, placement::NodeSpec};
    use serde_json::{Value, json};
    use uuid::Uuid;

    use super::*;

    #[derive(Default)]
    struct Queue(State, Schedule);

    impl Queue {
        fn tell(&mut self, now: Time, fact: Fact) {
            self.0.apply(now, fact, &mut Vec::new()).unwrap();
        }

        fn join(&mut self, name: &str) {
            let (spec, address) = (NodeSpec::new(name, 4), Ipv4Addr::LOCALHOST.into());
            let agent = Registration { spec, epoch: Uuid::nil(), pid: 1, address, fabric: false };
            self.tell(Time(0), Fact::NodeJoined(agent.into()));
        }

        fn submit(&mut self, procs: u32, mut spec: Value) {
            spec["apps"] = json!([{"argv": ["app"], "procs": procs, "restart": {"max_global": 1}}]);
            let spec = serde_json::from_value(spec).unwrap();
            self.tell(Time(0), Fact::Submitted { spec, uuid: Uuid::nil() });
        }

        /// Schedules until nothing more happens, and lists the jobs that then have a place.
        fn placed_at(&mut self, now: Time) -> Vec<u64> {
            while self.1.is_stale(&self.0, now) {
                for fact in self.1.plan(&self.0, now, true) {
                    // An earlier fact of the same pass may have ended its job.
                    let _ = self.0.apply(now, fact, &mut Vec::new());
                }
            }
            self.0.jobs(None).filter(|job| !job.is_queued()).map(|job| job.id.0).collect()
        }
    }

    #[test]
    fn any_number_of_jobs_that_await_a_node_hold_up_nobody() {
        let mut queue = Queue::default();
        queue.join("a");
        let spec = json!({"plan": {"hosts": [{"name": "b"}]}});
        (0..600).for_each(|_| queue.submit(4, spec.clone()));
        queue.submit(1, json!({}));
        assert_eq!(queue.placed_at(Time(0)), [601]);
        queue.join("b");
        assert_eq!(queue.placed_at(Time(0)), [1, 601]);
    }

    #[test]
    fn a_node_that_never_joins_is_not_awaited_for_ever() {
        let mut queue = Queue::default();
        queue.join("a");
        queue.submit(1, json!({"plan": {"hosts": [{"name": "mistyped"}]}}));
        for (now, waits) in [(Time(0), true), (Time(0) + JOIN_PATIENCE, false)] {
            assert!(queue.placed_at(now).is_empty());
            assert_eq!(queue.0.job(JobId(1)).is_some(), waits);
        }
    }

    #[test]
    fn of_two_jobs_that_need_each_others_slots_the_younger_gives_way() {
        let mut queue = Queue::default();
        ["a", "b"].into_iter().for_each(|node| queue.join(node));
        (0..2).for_each(|_| queue.submit(4, json!({})));
        assert_eq!(queue.placed_at(Time(0)), [1, 2]);
        for (job, node) in [(1, "a"), (2, "b")] {
            let run = queue.0.job(JobId(job)).unwrap().run_id();
            let report = Report { lost: true, ..Report::default() };
            queue.tell(Time(0), Fact::Reported { run, node: node.into(), report });
        }
        assert_eq!(queue.placed_at(Time(0)), [1]);
        assert!(queue.0.job(JobId(1)).unwrap().run.homeless.is_empty());
    }

    #[test]
    fn a_child_that_finds_no_room_is_refused_rather_than_left_to_block_its_parent() {
        let mut queue = Queue::default();
        queue.join("a");
        queue.submit(1, json!({}));
        queue.placed_at(Time(0));
        (0..2).for_each(|_| queue.submit(2, json!({"parent": 1})));
        assert_eq!(queue.placed_at(Time(0)), [1, 2]);
        assert!(queue.0.job(JobId(3)).is_some());
        assert_eq!(queue.placed_at(Time(0) + CHILD_PATIENCE), [1, 2]);
        assert!(queue.0.job(JobId(3)).is_none());
    }
}
