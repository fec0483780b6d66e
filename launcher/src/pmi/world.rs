//! A whole job, as MPI needs to see it.

mod layout;

use std::{collections::BTreeMap, iter, mem, ops::Range, sync::Arc};

use forte_statemachine::{Job, Node, Rank, RankSet, RunId, State, placement::Host};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use self::layout::Layout;

/// What every node knows of the whole job. Its size follows the irregularity of the placement,
/// not the number of ranks or nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct World {
    pub(super) run: RunId,
    /// Tells the job from one with the same id in another cluster on the same machine.
    pub(super) salt: u32,
    /// The same for all jobs that one job has spawned, and for that job.
    pub(crate) family: Uuid,
    /// Each program's ranks.
    pub(super) apps: Vec<Range<u32>>,
    pub(super) layout: Layout,
    pub(super) universe: u32,
    /// Whether every node has the same address, as in a loopback cluster or standalone.
    pub(super) one_address: bool,
    /// Whether start-up remedies are wanted.
    pub(super) tune: bool,
    /// Whether any of the job's nodes may have fabric hardware.
    pub(super) fabric: bool,
    /// The PMI-1 keys that the job's parent left for it, if a rank spawned it.
    pub(super) inherited: BTreeMap<String, String>,
}

impl World {
    /// The current attempt of a job that has been placed.
    pub fn of(job: &Job, state: &State) -> Self {
        let placement = job.run.placement.clone().unwrap_or_default();
        let slots = |node: &Node| if node.lost { 0 } else { node.agent.spec.slots };
        let listed = |host: &Host| host.slots.or(state.node(host.name.as_str()).map(slots));
        let universe = match job.spec.plan.hosts.as_slice() {
            [] => state.nodes().map(slots).fold(0, u32::saturating_add),
            hosts => hosts.iter().filter_map(listed).fold(0, u32::saturating_add),
        };
        let mut own_nodes = placement.shares.iter().map(|share| state.node(share.node.as_str()));
        let mut addresses = state.nodes().map(|node| node.agent.address);
        let first = addresses.next();
        let ancestors = iter::successors(Some(job), |job| state.job(job.spec.parent?));
        let ranks = |next: &mut u32, size: &u32| Some(mem::replace(next, *next + size)..*next);
        Self {
            run: job.run_id(),
            salt: job.uuid.as_fields().0,
            family: ancestors.last().unwrap_or(job).uuid,
            apps: placement.app_sizes.iter().scan(0, ranks).collect(),
            layout: Layout::new(placement.shares.iter().map(|share| &share.ranks)),
            universe: universe.max(placement.size()),
            tune: !job.spec.no_mpi_tuning,
            one_address: addresses.all(|address| Some(address) == first),
            fabric: own_nodes.any(|node| node.is_none_or(|node| node.agent.fabric)),
            inherited: job.spec.mpi_keys.clone(),
        }
    }

    pub(super) fn size(&self) -> u32 {
        self.apps.last().map_or(0, |app| app.end)
    }

    pub(super) fn ranks(&self) -> RankSet {
        (0..self.size()).into()
    }

    /// The index of the program that `rank` runs.
    pub(crate) fn app_of(&self, rank: Rank) -> u32 {
        self.apps.partition_point(|app| app.end <= rank.0) as u32
    }

    /// Whether the job is on one node, and was not spawned by a job that may be on another.
    pub(super) fn is_on_its_own(&self) -> bool {
        self.layout.nodes == 1 && self.inherited.is_empty()
    }

    /// The run's name in both protocols.
    ///
    /// Open MPI names shared-memory files by 16 bits of a hash of what precedes the `@` and 15 of
    /// what follows, so the salt goes into both.
    pub(super) fn namespace(&self) -> String {
        let (salt, RunId { job, attempt }) = (self.salt, self.run);
        format!("forte-{job}-{attempt}-{salt:08x}@{}", salt % 0x7fff + 1)
    }
}

/// The run that a namespace would name if it were of this cluster.
pub(super) fn run_named(namespace: &[u8]) -> Option<RunId> {
    let mut numbers = str::from_utf8(namespace).ok()?.strip_prefix("forte-")?.split('-');
    Some(RunId { job: numbers.next()?.parse().ok()?, attempt: numbers.next()?.parse().ok()? })
}

/// A job as one node sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct View {
    pub world: Arc<World>,
    /// The job's ranks on that node.
    pub local: RankSet,
}

#[cfg(test)]
impl World {
    /// Job 1, with one program and these ranks on each node.
    pub(super) fn on(nodes: &[RankSet]) -> Self {
        let size = nodes.iter().map(RankSet::len).sum();
        Self {
            run: RunId { job: 1.into(), attempt: 0.into() },
            salt: 7,
            family: Uuid::nil(),
            apps: iter::once(0..size).collect(),
            layout: Layout::new(nodes.iter()),
            universe: size,
            one_address: false,
            tune: true,
            fabric: false,
            inherited: BTreeMap::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_numbered_through_the_programs() {
        let world = World { apps: vec![0..2, 2..3, 3..5], ..World::on(&[(0..5).into()]) };
        let apps: Vec<_> = world.ranks().iter().map(|rank| world.app_of(rank)).collect();
        assert_eq!(apps, [0, 0, 1, 2, 2]);
    }
}
