//! What becomes of ranks: nodes' reports, lost nodes, and restarts of single ranks.

use super::Fold;
use crate::{
    Cause, Change, Exit, Exited, Failure, GateName, Job, Leftovers, NodeName, Rank, RankRecovery,
    RankSet, Rejection, Report, Started, Step,
};

impl Job {
    /// A report less what this job already knows, and less what the node has no say in.
    ///
    /// The fold applies it to every report. So does the head, to keep repeats out of the log.
    pub fn news(&self, node: &NodeName, report: &Report) -> Report {
        let Some(share) = self.run.shares.get(node).filter(|_| self.runs_on(node)) else {
            return Report::default();
        };
        let is_current = |rank, incarnation| self.incarnation(rank) == incarnation;
        let fresh = |gate, ranks: &RankSet| {
            self.run.gates.yet_to_arrive(&gate, &ranks.intersection(&share.live))
        };
        let started = report.started.iter().map(|&Started { ref ranks, ref pids, incarnation }| {
            let is_new = |&(rank, pid): &(Rank, u32)| {
                pid != 0
                    && share.live.contains(rank)
                    && is_current(rank, incarnation)
                    && self.pid(rank).is_none()
            };
            let (ranks, pids): (Vec<_>, _) = ranks.iter().zip(pids.clone()).filter(is_new).unzip();
            Started { ranks: ranks.into_iter().collect(), pids, incarnation }
        });
        let exited = report.exited.iter().map(|exited| {
            let live = exited.ranks.intersection(&share.live);
            let ranks = live.iter().filter(|rank| is_current(*rank, exited.incarnation)).collect();
            Exited { ranks, ..exited.clone() }
        });
        let fences = report.fences.iter().map(|(n, ranks)| (*n, fresh(GateName::Fence(*n), ranks)));
        let abort = report.abort.as_ref().filter(|abort| share.live.contains(abort.rank));
        let exited: Vec<_> = exited.filter(|exited| !exited.ranks.is_empty()).collect();
        let is_awaited = self.run.leftovers.contains(node);
        let leftovers = report.leftovers.filter(|leftovers| match leftovers {
            // Only with a new exit, so that a stale report cannot make the job wait for ever.
            Leftovers::Running => !is_awaited && !exited.is_empty(),
            Leftovers::Settled => is_awaited,
            Leftovers::OutputLost => is_awaited || !exited.is_empty(),
        });
        let ends_output = !exited.is_empty() || leftovers.is_some();
        let has_lost_output =
            self.run.failures.iter().any(|failure| {
                failure.cause == Cause::OutputNotStored && failure.nodes.contains(node)
            });
        Report {
            started: started.filter(|started| !started.ranks.is_empty()).collect(),
            initialized: fresh(GateName::Initialized, &report.initialized),
            fences: fences.filter(|(_, ranks)| !ranks.is_empty()).collect(),
            finalized: fresh(GateName::Finalized, &report.finalized),
            abort: abort.filter(|_| self.run.stop.is_none()).cloned(),
            exited,
            leftovers,
            master_port: (report.master_port)
                .filter(|_| self.run.master_port.is_none() && share.live.contains(Rank(0))),
            output_bytes: report.output_bytes.filter(|_| ends_output),
            output_error: report.output_error.clone().filter(|_| !has_lost_output),
            lost: report.lost,
        }
    }
}

/// What happens to a rank that has exited.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Ends,
    EndsUnfinalized,
    Restarts { elsewhere: bool, counted: bool },
}

impl Fold<'_> {
    pub fn report(&mut self, node: &NodeName, report: &Report) {
        let news = self.job.news(node, report);
        if let Some(port) = news.master_port {
            self.emit(Change::PortReserved { port });
        }
        for started in news.started {
            self.emit(Change::Started { node: node.clone(), started });
        }
        let initialized = self.reach(GateName::Initialized, &news.initialized);
        let restartable = |rank: &Rank| self.job.rank_recovery(*rank) != RankRecovery::default();
        let misconfigured: RankSet = initialized.iter().filter(restartable).collect();
        self.fail_on(node, Cause::MpiRankRestart, misconfigured, String::new());
        for (number, ranks) in &news.fences {
            self.reach(GateName::Fence(*number), ranks);
        }
        self.reach(GateName::Finalized, &news.finalized);
        // Gates that the ranks passed open before anything that their exits bring about.
        self.settle_gates();

        if let Some(abort) = news.abort {
            let ranks = [abort.rank].into_iter().collect();
            self.fail_on(node, Cause::Aborted { code: abort.code }, ranks, abort.message);
        }
        if let Some(detail) = news.output_error {
            self.fail_on(node, Cause::OutputNotStored, self.ranks_on(node), detail);
        }
        for exited in news.exited {
            self.exit(node, &exited, Cause::Exit { exit: exited.exit }, news.output_bytes);
        }
        if let Some(leftovers) = news.leftovers {
            self.note_leftovers(node, leftovers, news.output_bytes);
        }
        if news.lost {
            self.abandon(node, Cause::Exit { exit: Exit::Lost }, "Forte's shepherd process died");
        }
    }

    fn note_leftovers(&mut self, node: &NodeName, leftovers: Leftovers, output_bytes: Option<u64>) {
        if leftovers == Leftovers::Running {
            return self.emit(Change::LeftoversRunning { node: node.clone() });
        }
        let lost_output = leftovers == Leftovers::OutputLost;
        self.emit(Change::LeftoversSettled { node: node.clone(), lost_output, output_bytes });
    }

    /// Keeps a job that has lost output from succeeding. Until then, the loss prevents no restart.
    pub(super) fn fail_if_output_was_lost(&mut self) {
        let would_succeed = self.job.run.failures.is_empty() && self.job.cancelled.is_none();
        if let Some((node, ranks)) = self.job.lost_output.clone().filter(|_| would_succeed) {
            self.fail_on(&node, Cause::FilterKilled, ranks, String::new());
        }
    }

    /// A node has gone silent. Ranks under a lease may still be running there.
    pub fn node_lost(&mut self, node: &NodeName) {
        let Some(share) = self.job.run.shares.get(node) else { return };
        let (live, step) = (share.live.clone(), self.job.run.step);
        // What a rank left running may be the program itself, under a wrapper script that has died.
        let is_vacant = live.is_empty() && !self.job.run.leftovers.contains(node);
        if step < Step::Launch {
            self.fail_on(node, Cause::NodeLost, live, String::new());
        } else if self.job.spec.lease().is_none() || is_vacant {
            self.abandon(node, Cause::NodeLost, "");
        } else if self.job.run.stop.is_none() {
            let stays = |rank: &Rank| self.job.rank_recovery(*rank).max_global == 0;
            let stranded = live.iter().filter(stays).collect();
            self.fail_on(node, Cause::NodeLost, stranded, String::new());
        }
    }

    pub fn lease_ran_out(&mut self, node: &NodeName) -> Result<(), Rejection> {
        self.require_running()?;
        self.abandon(node, Cause::NodeLost, "");
        Ok(())
    }

    /// Expects nothing more from a node, whose remaining ranks are lost.
    fn abandon(&mut self, node: &NodeName, cause: Cause, detail: &str) {
        if !self.job.runs_on(node) {
            return;
        }
        self.emit(Change::Abandoned { node: node.clone() });
        let live = self.live_on(node);
        let (stopped, cancelled) = (self.job.run.stop.is_some(), &self.job.run.cancelled);
        let groups =
            split(&live, |rank| (self.job.incarnation(rank), stopped || cancelled.contains(rank)));
        for ((incarnation, stopped), ranks) in groups {
            let exited =
                Exited { ranks, incarnation, exit: Exit::Lost, stopped, detail: detail.into() };
            self.exit(node, &exited, cause.clone(), None);
        }
    }

    fn exit(&mut self, node: &NodeName, exited: &Exited, cause: Cause, output_bytes: Option<u64>) {
        let live = exited.ranks.intersection(&self.live_on(node));
        for (fate, ranks) in split(&live, |rank| self.fate(rank, exited)) {
            let (exited, node) = (Exited { ranks: ranks.clone(), ..exited.clone() }, node.clone());
            if let Fate::Restarts { elsewhere, counted } = fate {
                self.emit(Change::RankRestarting {
                    node,
                    exited,
                    elsewhere,
                    counted,
                    output_bytes,
                });
                continue;
            }
            let failed = !exited.stopped && exited.exit != Exit::SUCCESS;
            let detail = exited.detail.clone();
            self.emit(Change::Exited { node: node.clone(), exited, output_bytes });
            // A rank that has aborted may exit before it is stopped, which is no second failure.
            let aborted = |it: &Failure| {
                matches!(it.cause, Cause::Aborted { .. }) && ranks.is_subset(&it.ranks)
            };
            if self.job.run.failures.iter().any(aborted) {
                continue;
            }
            if fate == Fate::EndsUnfinalized {
                self.fail_on(&node, Cause::Unfinalized, ranks, detail);
            } else if failed {
                self.fail_on(&node, cause.clone(), ranks, detail);
            }
        }
    }

    fn fate(&self, rank: Rank, exited: &Exited) -> Fate {
        let run = &self.job.run;
        if exited.stopped || run.cancelled.contains(rank) {
            return Fate::Ends;
        }
        let reached = |gate| run.gates.arrived(&gate).is_some_and(|ranks| ranks.contains(rank));
        if exited.exit == Exit::SUCCESS
            && reached(GateName::Initialized)
            && !reached(GateName::Finalized)
        {
            return Fate::EndsUnfinalized;
        }
        let allowed = self.job.rank_recovery(rank);
        if run.stop.is_some() || allowed == RankRecovery::default() {
            return Fate::Ends;
        }
        let (local, global) = run.restarted.get(&rank).map_or((0, 0), |r| (r.local, r.global));
        let restarts = |elsewhere, counted| Fate::Restarts { elsewhere, counted };
        match exited.exit {
            Exit::SUCCESS if allowed.continuous => restarts(false, false),
            Exit::LeaseExpired => restarts(false, false),
            Exit::Lost if allowed.max_global > 0 => restarts(true, false),
            Exit::SUCCESS | Exit::Lost => Fate::Ends,
            exit if !exit.is_worth_retrying() => Fate::Ends,
            _ if local < allowed.max_local => restarts(false, true),
            _ if global < allowed.max_global => restarts(true, true),
            _ => Fate::Ends,
        }
    }

    fn ranks_on(&self, node: &NodeName) -> RankSet {
        self.job.run.shares.get(node).map(|share| share.ranks.clone()).unwrap_or_default()
    }

    fn live_on(&self, node: &NodeName) -> RankSet {
        self.job.run.shares.get(node).map(|share| share.live.clone()).unwrap_or_default()
    }

    /// Records a failure of these ranks of one node, if there are any.
    fn fail_on(&mut self, node: &NodeName, cause: Cause, ranks: RankSet, detail: String) {
        if !ranks.is_empty() {
            self.record(Failure { cause, ranks, nodes: [node.clone()].into(), detail });
        }
    }
}

/// Groups ranks by a key, in the order in which the keys first appear.
fn split<K: PartialEq>(ranks: &RankSet, key: impl Fn(Rank) -> K) -> Vec<(K, RankSet)> {
    let mut groups: Vec<(K, RankSet)> = Vec::new();
    for rank in ranks.iter() {
        let key = key(rank);
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, group)) => _ = group.insert(rank),
            None => groups.push((key, [rank].into_iter().collect())),
        }
    }
    groups
}
