//! A job rank by rank. The job keeps ranges; rows are made only for whoever asks.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Job, Share};
use crate::{Exit, NodeName, Rank, RankSet};

/// One rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Proc {
    /// The rank.
    pub rank: Rank,
    /// Its node.
    pub node: NodeName,
    /// Its process id, once it has started.
    pub pid: Option<u32>,
    /// Its state.
    pub state: ProcState,
    /// Its exit status, once it has ended.
    pub exit_code: Option<u8>,
    /// How it ended.
    pub exit: Option<Exit>,
    /// The index of its program.
    pub app: usize,
    /// How often it has restarted in this attempt.
    pub restarts: u32,
}

/// A rank's state, in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProcState {
    /// It has a place, and has not started.
    Mapped,
    /// It is executing.
    Running,
    /// It is kept from executing.
    Suspended,
    /// Its next incarnation has not started.
    Restarting,
    /// It exited with status 0.
    Succeeded,
    /// It ended badly by itself.
    Failed,
    /// It was told to end.
    Killed,
    /// Its node or its shepherd was lost.
    Lost,
}

impl fmt::Display for ProcState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Job {
    /// The ranks within a range, in order.
    pub fn procs(&self, range: Range<u32>) -> Vec<Proc> {
        let wanted = RankSet::from(range);
        let mut procs = Vec::new();
        for (node, share) in &self.run.shares {
            let here = share.ranks.intersection(&wanted);
            procs.extend(here.iter().map(|rank| self.proc(rank, node, Some(share))));
        }
        let homeless = self.run.homeless.intersection(&wanted);
        procs.extend(
            homeless.iter().filter_map(|rank| {
                Some(self.proc(rank, &self.run.restarted.get(&rank)?.node, None))
            }),
        );
        procs.sort_unstable_by_key(|proc| proc.rank);
        procs
    }

    /// The nodes that hold any of these ranks, each with those that it holds.
    pub fn nodes_of<'a>(
        &'a self,
        ranks: &'a RankSet,
    ) -> impl Iterator<Item = (&'a NodeName, RankSet)> {
        let shares = self.run.shares.iter();
        let held = shares.map(|(node, share)| (node, share.ranks.intersection(ranks)));
        held.filter(|(_, held)| !held.is_empty())
    }

    fn proc(&self, rank: Rank, node: &NodeName, share: Option<&Share>) -> Proc {
        let exits = share.map_or(&[][..], |share| &share.exits);
        let exited = exits.iter().find(|exited| exited.ranks.contains(rank));
        let (pid, restarts) = (self.pid(rank), self.incarnation(rank));
        let state = match exited {
            Some(exited) if exited.exit == Exit::SUCCESS => ProcState::Succeeded,
            Some(exited) if exited.exit == Exit::Lost => ProcState::Lost,
            Some(exited) if exited.stopped => ProcState::Killed,
            Some(_) => ProcState::Failed,
            None if pid.is_none() && restarts > 0 => ProcState::Restarting,
            None if pid.is_none() => ProcState::Mapped,
            None if self.run.suspended => ProcState::Suspended,
            None => ProcState::Running,
        };
        let exit = exited.map(|exited| exited.exit);
        let (node, app) = (node.clone(), self.app_of(rank));
        Proc { rank, node, pid, state, exit_code: exit.map(Exit::code), exit, app, restarts }
    }
}
