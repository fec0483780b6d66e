//! The whole state: live jobs, nodes, and the indexes that the head works from.
//!
//! [`State::apply`] is the fold. It reads no clock and does no I/O, and no fact can panic it.
//! Cloning is cheap, so a snapshot can be written while the fold goes on.

mod jobs;
mod nodes;

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::{
    Accepted, Fact, Job, JobEvent, JobId, JobSpec, Node, NodeEvent, NodeName, NodeState,
    Registration, Rejection, RunId, Time, fold::Version,
};

/// What the fold asks of its surroundings.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Publish an event about a job.
    Job(JobEvent),
    /// Publish an event about a node.
    Node(NodeEvent),
    /// Drop what a run kept in the registry.
    RunOver(RunId),
    /// This job has ended and left the state. Only its events hold it now.
    Retired(Arc<Job>),
}

/// Everything that the log says about live jobs and nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    jobs: OrdMap<JobId, Arc<Job>>,
    /// Each live job's spec with its environment, kept apart so that no view of a job holds it.
    secrets: OrdMap<JobId, Arc<JobSpec>>,
    nodes: OrdMap<NodeName, Arc<Node>>,
    last_job: JobId,
    allocations: u64,
    queue: OrdSet<JobId>,
    urgent: OrdSet<JobId>,
    deadlines: OrdSet<(Time, JobId)>,
    /// Each node once, under the revision at which its orders last changed.
    changed: OrdMap<u64, NodeName>,
    revision: u64,
    /// Counts the changes after which a job that did not fit might.
    openings: u64,
    node_changes: u64,
    /// The log keeps it, and gives it again before each entry.
    #[serde(skip)]
    version: Version,
}

impl State {
    /// The newest cluster version whose rules the fold knows.
    pub const NEWEST_VERSION: u8 = Version::NEWEST.0;

    /// Has the facts that follow folded by the rules of `version`, rather than the newest.
    pub fn set_version(&mut self, version: u8) {
        self.version = Version(version);
    }

    /// Applies the facts of one log entry in order, and gives the answer to the last.
    ///
    /// Each stands or falls alone, except that a placement was planned on top of those before it
    /// in its entry, and falls with them. Its `basis` cannot tell: a rival's would count the same.
    pub fn apply_entry(
        &mut self,
        now: Time,
        facts: Vec<Fact>,
        effects: &mut Vec<Effect>,
    ) -> Result<Accepted, Rejection> {
        let (mut answer, mut plan_holds) = (Ok(Accepted::Done), true);
        for fact in facts {
            let places = matches!(fact, Fact::Placed { .. } | Fact::Relocated { .. });
            answer = match places && !plan_holds {
                true => Err(Rejection::Outdated),
                false => self.apply(now, fact, effects),
            };
            plan_holds &= !places || answer.is_ok();
        }
        answer
    }

    /// Applies one fact, made at `now`. A rejected fact changes nothing and has no effects.
    pub fn apply(
        &mut self,
        now: Time,
        fact: Fact,
        effects: &mut Vec<Effect>,
    ) -> Result<Accepted, Rejection> {
        let mut tx = Transaction { state: self, now, effects };
        match fact {
            Fact::Submitted { spec, uuid } => return tx.submit(spec, uuid).map(Accepted::Job),
            Fact::Arrived(job, arrival) => return tx.fold(job, |fold| fold.arrive(arrival)),
            Fact::ByRank(run, fact) => {
                self.live(run.job)?.require_attempt(run.attempt)?;
                return self.apply(now, *fact, effects);
            }
            Fact::Commanded(job, command) => tx.fold(job, |fold| fold.command(command))?,
            Fact::Placed { run, basis, placement } => {
                tx.state.require_usable(basis, placement.shares.iter().map(|share| &share.node))?;
                tx.fold_run(run, |fold| fold.allocate(placement))?;
            }
            Fact::Relocated { run, basis, rank, incarnation, seat } => {
                tx.state.require_usable(basis, [&seat.node])?;
                tx.fold_run(run, |fold| fold.relocate(rank, incarnation, seat))?;
            }
            Fact::Delayed { run, reason } => tx.tell(run, |fold| fold.delay(reason))?,
            Fact::Unplaceable { run, code, reason } => {
                tx.tell(run, |fold| fold.refuse(code, reason))?;
            }
            Fact::Reported { run, node, report } => {
                tx.tell(run, |fold| fold.report(&node, &report))?;
            }
            Fact::DeadlinePassed(job) => tx.tell(tx.state.live(job)?.run_id(), |f| f.expire())?,
            Fact::HeadChanged { leader, term } => tx.fail_over(leader, term)?,
            Fact::NodeJoined(agent) => tx.join(*agent)?,
            Fact::NodeLost { node, since } => tx.lose(&node, since)?,
            Fact::LeaseRanOut { run, node, since } => {
                tx.state.require_unchanged(&node, true, since)?;
                tx.fold_run(run, |fold| fold.lease_ran_out(&node))?;
            }
            Fact::NodeCommanded(node, command) => tx.command_node(&node, command)?,
        }
        Ok(Accepted::Done)
    }

    /// A live job.
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(|job| &**job)
    }

    /// A live job, or whether it has ended or never was.
    pub fn live(&self, id: JobId) -> Result<&Arc<Job>, Rejection> {
        self.jobs.get(&id).ok_or(match (JobId(1)..=self.last_job).contains(&id) {
            true => Rejection::Ended(id),
            false => Rejection::UnknownJob(id),
        })
    }

    /// A live job, if this is its current attempt.
    pub fn run(&self, run: RunId) -> Option<&Job> {
        self.job(run.job).filter(|job| job.attempt == run.attempt)
    }

    /// The live jobs with ids below `before`, oldest first.
    pub fn jobs(&self, before: Option<JobId>) -> impl DoubleEndedIterator<Item = &Job> {
        self.jobs.range(..before.unwrap_or(JobId(u64::MAX))).map(|(_, job)| &**job)
    }

    /// A live job's spec for its nodes' eyes only: with the environment, and without the plan,
    /// which may list every host.
    pub fn secret_spec(&self, id: JobId) -> Option<&Arc<JobSpec>> {
        self.secrets.get(&id)
    }

    /// A node.
    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name).map(|node| &**node)
    }

    /// Every node, by name.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().map(|node| &**node)
    }

    /// Whether this very agent is a node's, and the node is not lost.
    pub fn has_joined(&self, agent: &Registration) -> bool {
        self.node(agent.spec.name.as_str()).is_some_and(|node| !node.lost && node.agent == *agent)
    }

    /// The jobs whose current attempt a node should be running.
    pub fn runs_on<'a>(&'a self, name: &'a NodeName) -> impl Iterator<Item = &'a Job> {
        let ids = self.node(name.as_str()).into_iter().flat_map(|node| &node.jobs);
        ids.filter_map(|id| self.job(*id)).filter(|job| job.runs_on(name))
    }

    /// The jobs that wait their turn to be placed, oldest first.
    pub fn queue(&self) -> impl Iterator<Item = &Job> {
        self.queue.iter().filter_map(|id| self.job(*id))
    }

    /// The jobs that go ahead of the queue: children, and jobs with ranks to move.
    pub fn urgent(&self) -> impl Iterator<Item = &Job> {
        self.urgent.iter().filter_map(|id| self.job(*id))
    }

    /// Whether `job` is the live job `ancestor`, or descends from it through live jobs.
    pub fn descends_from(&self, job: JobId, ancestor: JobId) -> bool {
        let mut line = vec![ancestor];
        while let Some(parent) = line.pop().and_then(|id| self.job(id)) {
            if parent.id == job || parent.children.binary_search(&job).is_ok() {
                return true;
            }
            line.extend(&parent.live_children);
        }
        false
    }

    /// Each job's next deadline, soonest first.
    pub fn deadlines(&self) -> impl Iterator<Item = (Time, JobId)> {
        self.deadlines.iter().copied()
    }

    /// How many placements and relocations have been accepted.
    pub fn allocations(&self) -> u64 {
        self.allocations
    }

    /// Changes whenever placing is worth another try.
    pub fn openings(&self) -> u64 {
        self.openings
    }

    /// Changes whenever a node joins, is lost, or is drained, resumed or removed.
    pub fn node_changes(&self) -> u64 {
        self.node_changes
    }

    /// The nodes whose orders have changed after `revision`, each with its own revision, in order.
    pub fn changed_nodes(&self, revision: u64) -> impl Iterator<Item = (u64, &NodeName)> {
        self.changed.range(revision.saturating_add(1)..).map(|(at, node)| (*at, node))
    }

    fn require_usable<'a>(
        &self,
        basis: u64,
        nodes: impl IntoIterator<Item = &'a NodeName>,
    ) -> Result<(), Rejection> {
        let answers = |name: &NodeName| {
            self.node(name.as_str()).is_some_and(|node| node.state() != NodeState::Lost)
        };
        match basis == self.allocations && nodes.into_iter().all(answers) {
            true => Ok(()),
            false => Err(Rejection::Outdated),
        }
    }

    /// Rejects a fact about a node that has joined or been lost since the head judged it.
    fn require_unchanged(&self, name: &NodeName, lost: bool, since: Time) -> Result<(), Rejection> {
        match self.node(name.as_str()) {
            Some(node) if (node.lost, node.since) == (lost, since) => Ok(()),
            _ => Err(Rejection::Outdated),
        }
    }
}

/// The state, while one fact is applied to it.
struct Transaction<'a> {
    state: &'a mut State,
    now: Time,
    effects: &'a mut Vec<Effect>,
}
