//! The head: the part of the leader that turns what it sees into facts.
//!
//! It keeps nothing that matters. Each term starts from the log and from what agents say again,
//! and the fold rejects whatever a deposed head decided too late. The decisions themselves are
//! pure: [`schedule`] places jobs, [`liveness`] judges silence, and [`orders`] works out what to
//! tell a node. This file and [`serve`] only feed them.

mod agents;
mod inbox;
mod liveness;
mod orders;
mod schedule;
mod serve;
mod session;
#[cfg(test)]
mod simulation;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use forte_registry::{Leadership, RequestId};
use forte_statemachine::{Fact, Job, JobSpec, RunId, State, Step, Time};
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior};

pub(crate) use self::{agents::Agents, schedule::admit, serve::serve_agent};
use self::{inbox::Inbox, liveness::Liveness};
use crate::{Runtime, pmi};

/// The most facts of one kind in one entry. Queries wait while an entry is folded.
const BATCH: usize = 32;
/// The pause after a failed proposal, such as on a full disk.
const RETRY: Duration = Duration::from_millis(50);

/// What a leader holds for as long as it leads.
pub(crate) struct Term {
    number: u64,
    inbox: Inbox,
    hub: pmi::Hub,
    /// Built once for each launched run, and shared by all of its assignments.
    worlds: Mutex<BTreeMap<RunId, Arc<pmi::World>>>,
}

impl Term {
    fn world(&self, job: &Job, state: &State) -> Arc<pmi::World> {
        let mut worlds = self.worlds.lock();
        worlds.entry(job.run_id()).or_insert_with(|| Arc::new(pmi::World::of(job, state))).clone()
    }

    fn forget_finished_runs(&self, state: &State) {
        let is_over = |run: &RunId| state.run(*run).is_none_or(|job| job.run.step > Step::Launch);
        let over: Vec<_> = self.worlds.lock().extract_if(.., |run, _| is_over(run)).collect();
        over.into_iter().for_each(|(run, _)| self.hub.forget(run));
    }
}

/// Leads each term that this member wins.
pub(crate) async fn run(runtime: Runtime) {
    let mut leadership = runtime.registry().leadership();
    while let Ok(won) = leadership.wait_for(|now| now.leading).await.map(|now| *now) {
        tokio::select! {
            () = lead(&runtime, won) => {}
            _ = leadership.wait_for(|now| !now.leading || now.term != won.term) => {}
        }
        runtime.term().send_replace(None);
    }
}

async fn lead(runtime: &Runtime, won: Leadership) {
    // Until then, entries of earlier terms may be missing from the state.
    catch_up(runtime).await;
    let (number, hub) = (won.term, pmi::Hub::new(runtime.clone()));
    let term = Arc::new(Term { number, inbox: Inbox::default(), hub, worlds: Mutex::default() });
    runtime.term().send_replace(Some(term.clone()));
    tracing::info!(term = number, "leading");
    if let Some(leader) =
        won.leader.filter(|_| runtime.view(|state| state.jobs(None).next().is_some()))
    {
        term.inbox.judge(vec![Fact::HeadChanged { leader: leader.0, term: number }]);
    }
    tokio::join!(wake_sessions(runtime), watch_nodes(runtime, &term), propose(runtime, &term));
}

/// Waits until this server has applied all that is committed, however long that takes.
async fn catch_up(runtime: &Runtime) {
    while runtime.registry().barrier().await.is_err() {
        tokio::time::sleep(RETRY).await;
    }
}

/// Tells each session when its node's orders may have changed.
async fn wake_sessions(runtime: &Runtime) {
    let (mut changes, mut seen) = (runtime.registry().changes(), 0);
    loop {
        runtime.view(|state| {
            for (revision, node) in state.changed_nodes(seen) {
                runtime.agents().get(node).inspect(|session| session.wake());
                seen = revision;
            }
        });
        if changes.changed().await.is_err() {
            return;
        }
    }
}

/// Counts nodes' silence, but only over time in which this server could have heard them.
async fn watch_nodes(runtime: &Runtime, term: &Term) {
    let timeout = runtime.config().node_timeout;
    let period = liveness::heartbeat(timeout);
    let mut ticks = tokio::time::interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut liveness, leadership) = (Liveness::new(timeout), runtime.registry().leadership());
    loop {
        ticks.tick().await;
        let state = runtime.view(State::clone);
        term.forget_finished_runs(&state);
        runtime.agents().forget_removed_nodes(&state);
        if leadership.borrow().in_touch {
            // One tick counts as one period however late it is, so a pause here costs no node.
            let facts = liveness.tick(&state, period, |node| runtime.agents().has_heard(node));
            term.inbox.judge(facts);
        }
    }
}

/// Proposes one entry at a time, holding all that has come up since the last.
async fn propose(runtime: &Runtime, term: &Term) {
    let mut changes = runtime.registry().changes();
    let mut unlinked = runtime.agents().unlinked();
    let mut schedule = schedule::Schedule::default();
    loop {
        changes.mark_unchanged();
        schedule.avoid(unlinked.borrow_and_update().clone());
        let (state, now) = (runtime.view(State::clone), Time::from(SystemTime::now()));
        let mut facts = Vec::new();
        if schedule.is_stale(&state, now) {
            let mut front = state.urgent().chain(state.queue()).take(16);
            let is_long = front.any(|job| is_long_to_place(&state, &job.spec));
            let (state, nodes_return) = (state.clone(), runtime.config().nodes_return);
            let pass = move || (schedule.plan(&state, now, nodes_return), schedule);
            (facts, schedule) = compute(is_long, pass).await;
        }
        facts.extend(schedule::overdue(&state, now).take(BATCH));
        let wake_at = state.deadlines().map(|(at, _)| at).take(1).chain(schedule.retry_at).min();
        // A clone that is still held makes the fold copy what it changes.
        drop(state);

        // Judged against the newest state: a report can be quicker than the scheduler.
        let taken = term.inbox.take(BATCH);
        runtime.view(|state| facts.extend(taken.facts(state)));
        if !facts.is_empty() {
            if let Err(error) = runtime.registry().propose(RequestId::once(), facts).await {
                tracing::warn!(%error, "the head could not write to the log");
                term.inbox.put_back(taken);
                schedule = schedule::Schedule::default();
                tokio::time::sleep(RETRY).await;
            }
            continue;
        }
        // The wall clock can be stepped, so no sleep trusts it for long.
        let nap = wake_at.map(|at| Duration::from(at.since(now)).min(Duration::from_secs(1)));
        tokio::select! {
            _ = changes.changed() => {}
            _ = unlinked.changed() => {}
            () = term.inbox.filled() => {}
            () = async { tokio::time::sleep(nap.unwrap_or_default()).await }, if nap.is_some() => {}
        }
    }
}

/// Whether placing a job could hold up a thread that also carries heartbeats.
pub(crate) fn is_long_to_place(state: &State, spec: &JobSpec) -> bool {
    let ranks: u32 = spec.apps.iter().filter_map(|app| app.procs).sum();
    ranks > 10_000 || state.nodes().nth(256).is_some()
}

/// Runs `work` here, or on a thread of its own if it is long.
pub(crate) async fn compute<T: Send + 'static>(
    is_long: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if !is_long {
        return work();
    }
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
