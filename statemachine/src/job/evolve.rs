//! Applying events to a job.

use std::{mem, sync::Arc};

use uuid::Uuid;

use super::{EarlierRun, Job, Restarted, Run, Share};
use crate::{
    Attempt, Change, Exited, Failure, GateName, JobId, JobSpec, NodeName, Rank, RankSet, Signalled,
    Span, Step, Time, placement::Placement,
};

/// A directive repeats this many signals, for an agent that was out of touch.
const SIGNALS_KEPT: usize = 64;
/// Distinct causes of failure that an attempt lists.
const FAILURES_KEPT: usize = 64;

impl Job {
    /// A job as its first event leaves it.
    pub(crate) fn new(id: JobId, uuid: Uuid, spec: Arc<JobSpec>, now: Time) -> Self {
        Self {
            id,
            uuid,
            attempt: Attempt(0),
            run: Run::default(),
            limit: spec.stop_after.unwrap_or(Step::Deallocate),
            submitted: now,
            started: None,
            ended: None,
            cancelled: None,
            held: spec.hold.iter().cloned().collect(),
            restarts: 0,
            checkpoint: None,
            earlier: Vec::new(),
            previous: None,
            bookmark: None,
            children: Vec::new(),
            live_children: Default::default(),
            lost_output: None,
            spec,
        }
    }

    /// Rebuilds a job from its events, or from the first few to see it as it was.
    pub fn replay(id: JobId, events: impl IntoIterator<Item = (Time, Change)>) -> Option<Self> {
        let mut events = events.into_iter();
        let (submitted, Change::Submitted { spec, uuid }) = events.next()? else { return None };
        let mut job = Self::new(id, uuid, spec, submitted);
        events.for_each(|(time, change)| job.evolve(time, &change));
        Some(job)
    }

    pub(crate) fn evolve(&mut self, now: Time, change: &Change) {
        let (size, run) = (self.size(), &mut self.run);
        match change {
            Change::Submitted { .. } | Change::Failover { .. } => {}
            Change::Waiting { reason } => run.waiting = Some(reason.clone()),
            Change::Advanced { to } => self.limit = *to,
            Change::Allocated { placement } => {
                self.bookmark = placement.bookmark.clone();
                run.allocate(placement);
            }
            Change::Mapped => {
                run.step = Step::Map;
                run.arrive(&GateName::Mapped, &(0..size).into(), now);
            }
            Change::Launching => {
                run.step = Step::Launch;
                self.started.get_or_insert(now);
                run.gates.enter(&GateName::Launched, 0, now);
                run.gates.enter(&GateName::Terminated, 0, now);
            }
            Change::PortReserved { port } => run.master_port = Some(*port),
            Change::Started { started, .. } => {
                started.ranks.iter().zip(&started.pids).for_each(|(r, pid)| run.set_pid(r, *pid));
                run.arrive(&GateName::Launched, &started.ranks, now);
            }
            Change::Exited { node, exited, output_bytes } => {
                let before_launch = (run.step < Step::Launch).then_some(0);
                run.note_output(node, output_bytes.or(before_launch));
                run.exit(node, exited, now);
            }
            Change::RankRestarting { node, exited, elsewhere, counted, output_bytes } => {
                run.note_output(node, *output_bytes);
                for rank in exited.ranks.iter() {
                    let earlier = if *counted { exited.incarnation } else { 0 };
                    let delay = self.spec.recovery.delay(earlier);
                    run.restart(rank, node, *elsewhere, *counted, delay);
                }
            }
            Change::Relocated { rank, seat } => {
                run.homeless.remove(*rank);
                let share = run.shares.entry(seat.node.clone()).or_default();
                share.ranks.insert(*rank);
                share.live.insert(*rank);
                if let Some(restarted) = run.restarted.get_mut(rank) {
                    restarted.left = Some(mem::replace(&mut restarted.node, seat.node.clone()));
                    restarted.seat = Some(seat.clone());
                }
            }
            Change::RanksCancelled { ranks } => run.cancelled.extend_with(ranks),
            Change::LeftoversRunning { node } => {
                run.leftovers.insert(node.clone());
                run.shares.entry(node.clone()).and_modify(|share| share.output_bytes = None);
            }
            Change::RanksEnded => run.ranks_ended = true,
            Change::LeftoversSettled { node, lost_output, output_bytes } => {
                if let Some(share) = run.shares.get(node).filter(|_| *lost_output) {
                    self.lost_output.get_or_insert_with(|| (node.clone(), share.ranks.clone()));
                }
                run.leftovers.remove(node);
                run.note_output(node, *output_bytes);
            }
            Change::Arrived { gate, round, ranks, deadline, data, request } => {
                if let Some(round) = run.gates.enter(gate, *round, now) {
                    round.arrived.extend_with(ranks);
                    round.deadline = round.deadline.into_iter().chain(*deadline).min();
                    round.data.extend(ranks.first().zip(data.clone()));
                    round.requests.extend(*request);
                }
                run.gates.prune(gate, size);
            }
            Change::Opened { gate, round } => {
                run.gates.settle(gate, *round, now, None);
                if *gate == GateName::Terminated {
                    run.step = Step::Terminate;
                }
            }
            Change::GateFailed { gate, round, failure } => {
                run.gates.settle(gate, *round, now, Some(failure.clone()));
            }
            Change::Released { gate } => _ = self.held.remove(gate),
            Change::Signalled { signal, ranks } => {
                let serial = run.signals.last().map_or(1, |last| last.serial.saturating_add(1));
                run.signals.push(Signalled { serial, signal: *signal, ranks: ranks.clone() });
                run.signals.drain(..run.signals.len().saturating_sub(SIGNALS_KEPT));
            }
            Change::Suspended => run.suspended = true,
            Change::Resumed => run.suspended = false,
            Change::Checkpointed { reference } => self.checkpoint = Some(reference.clone()),
            Change::Faulted { failure } => self.record(failure),
            Change::Cancelled { signal } => self.cancelled = Some(*signal),
            Change::Stopping { stop } => run.stop = Some(*stop),
            Change::Abandoned { node } => {
                let share = run.shares.entry(node.clone()).or_default();
                share.abandoned = true;
                // Ranks that were still running may have written more.
                share.output_bytes = share.output().bytes;
                run.leftovers.remove(node);
            }
            Change::ChildAdded { child } => {
                self.children.push(*child);
                self.live_children.insert(*child);
            }
            Change::Bookmarked { node } => self.bookmark = Some(node.clone()),
            Change::ChildEnded { child } => {
                self.live_children.remove(child);
                run.child_ended = now;
            }
            Change::ChildrenExpired => run.children_expired = true,
            Change::Restarting { after, counted } => {
                let over = mem::replace(run, Run { not_before: *after, ..Run::default() });
                self.attempt.0 = self.attempt.0.saturating_add(1);
                self.restarts += u32::from(*counted);
                self.previous = over.placement.or(self.previous.take());
                let output = over.shares.iter().map(|(node, share)| (node.clone(), share.output()));
                self.earlier.push(EarlierRun {
                    output: output.collect(),
                    nodes: over.shares.into_keys().collect(),
                    failure: over.failures.into_iter().next(),
                });
            }
            Change::Ended { .. } => {
                run.step = Step::Deallocate;
                self.ended = Some(now);
            }
        }
    }

    fn record(&mut self, new: &Failure) {
        // What ends the job's restarts is the reason that it ends, even if it came later.
        let decides = self.will_restart() && !new.cause.is_worth_retrying();
        let failures = &mut self.run.failures;
        if let Some(known) = failures.iter_mut().find(|known| known.cause == new.cause) {
            known.ranks.extend_with(&new.ranks);
            known.nodes.extend(new.nodes.iter().cloned());
        } else {
            failures.insert(if decides { 0 } else { failures.len() }, new.clone());
            failures.truncate(FAILURES_KEPT);
        }
    }
}

impl Run {
    fn allocate(&mut self, placement: &Arc<Placement>) {
        self.step = Step::Allocate;
        self.waiting = None;
        self.pids = vec![0; placement.size() as usize];
        for (index, placed) in placement.shares.iter().enumerate() {
            let (ranks, live) = (placed.ranks.clone(), placed.ranks.clone());
            let share = Share { index: Some(index), ranks, live, ..Share::default() };
            self.shares.insert(placed.node.clone(), share);
        }
        self.placement = Some(placement.clone());
    }

    fn arrive(&mut self, gate: &GateName, ranks: &RankSet, now: Time) {
        if let Some(round) = self.gates.enter(gate, 0, now) {
            round.arrived.extend_with(ranks);
        }
    }

    fn set_pid(&mut self, rank: Rank, pid: u32) {
        if let Some(known) = self.pids.get_mut(rank.0 as usize) {
            *known = pid;
        }
    }

    fn note_output(&mut self, node: &NodeName, bytes: Option<u64>) {
        if let Some(share) = self.shares.get_mut(node) {
            share.output_bytes = bytes.or(share.output_bytes);
        }
    }

    fn exit(&mut self, node: &NodeName, exited: &Exited, now: Time) {
        self.homeless.subtract(&exited.ranks);
        self.arrive(&GateName::Terminated, &exited.ranks, now);
        let share = self.shares.entry(node.clone()).or_default();
        share.ranks.extend_with(&exited.ranks);
        share.live.subtract(&exited.ranks);
        let alike =
            |known: &&mut Exited| (known.exit, known.stopped) == (exited.exit, exited.stopped);
        match share.exits.iter_mut().find(alike) {
            Some(known) => known.ranks.extend_with(&exited.ranks),
            None => share.exits.push(Exited { detail: String::new(), ..exited.clone() }),
        }
    }

    fn restart(&mut self, rank: Rank, node: &NodeName, moves: bool, counted: bool, delay: Span) {
        self.set_pid(rank, 0);
        let restarted = self.restarted.entry(rank).or_insert_with(|| Restarted {
            incarnation: 0,
            node: node.clone(),
            left: None,
            seat: None,
            local: 0,
            global: 0,
            delay,
        });
        restarted.incarnation = restarted.incarnation.saturating_add(1);
        restarted.delay = delay;
        if !moves {
            restarted.local += u32::from(counted);
            return;
        }
        restarted.local = 0;
        restarted.global += u32::from(counted);
        self.homeless.insert(rank);
        if let Some(share) = self.shares.get_mut(node) {
            share.ranks.remove(rank);
            share.live.remove(rank);
        }
    }
}
