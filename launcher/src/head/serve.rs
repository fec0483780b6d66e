//! Serving one agent's link: hearing it always, and giving it orders while this server leads.
//!
//! Orders are worked out from the state when the link has room for them, so a slow agent costs
//! nothing but its own delay.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use forte_statemachine::{Job, State};
use tokio::sync::{mpsc, watch};

use super::{
    Term, catch_up, liveness,
    orders::{self, Orders},
    session::Session,
};
use crate::{
    Runtime,
    protocol::{EndedJobs, FromAgent, Link, ToAgent},
};

pub(crate) async fn serve_agent(runtime: Runtime, link: Link<ToAgent, FromAgent>) {
    let Link { tx, mut rx } = link;
    let patience = runtime.config().node_timeout;
    let Ok(Some(FromAgent::Hello(agent))) = tokio::time::timeout(patience, rx.recv()).await else {
        return;
    };
    let name = agent.spec.name.clone();
    // Another agent under this name is either alive, or a dead host's half-open connection.
    if let Some(rival) = runtime.agents().get(&name).filter(|it| it.agent.epoch != agent.epoch) {
        let speaks = rival.closed.run_until_cancelled(rival.spoke.notified());
        if let Ok(Some(())) = tokio::time::timeout(patience, speaks).await {
            let _ = tx.send(ToAgent::NameTaken(name)).await;
            return;
        }
    }

    let session = Arc::new(Session::new(*agent, tx));
    runtime.agents().insert(&session);
    let (heartbeats, heartbeat) = watch::channel(0);
    tokio::select! {
        () = listen(&runtime, &session, &mut rx, heartbeats) => {}
        () = direct(&runtime, &session) => {}
        () = renew(&runtime, &session, heartbeat) => {}
        () = session.closed.cancelled() => {}
    }
    runtime.agents().remove(&session);
}

async fn listen(
    runtime: &Runtime,
    session: &Session,
    rx: &mut mpsc::Receiver<FromAgent>,
    heartbeats: watch::Sender<u64>,
) {
    let (agent, name) = (&session.agent, &session.agent.spec.name);
    while let Some(message) = rx.recv().await {
        session.heard.store(true, Relaxed);
        session.spoke.notify_waiters();
        // What is meant for a leader and misses it, the agent says again to the next.
        let term = runtime.term().borrow().clone();
        match (message, term) {
            (FromAgent::Answer(number, answer), _) => session.answer(number, answer),
            (FromAgent::Heartbeat(sent), Some(term)) => {
                if !runtime.view(|state| state.has_joined(agent)) {
                    term.inbox.join(agent.clone());
                }
                heartbeats.send_replace(sent);
            }
            (FromAgent::Report(run, report), Some(term)) => {
                term.inbox.report(run, name.clone(), report)
            }
            (FromAgent::Exchange { run, message }, Some(term)) => {
                // The hub is told to forget only the runs that have a world.
                if runtime.view(|state| state.run(run).map(|job| term.world(job, state))).is_some()
                {
                    term.hub.receive(run, name, message);
                }
            }
            (FromAgent::WhichEnded(mut jobs), Some(_)) => {
                runtime.view(|state| jobs.retain(|job| state.job(*job).is_none()));
                let (seq, discarded) = (runtime.registry().seq(), runtime.registry().discarded());
                session.post(ToAgent::Ended(EndedJobs { jobs, seq, discarded }));
            }
            (FromAgent::Hello(_) | FromAgent::Remark(_), _) | (_, None) => {}
        }
    }
}

/// Answers heartbeats with renewals, for a node that holds leases.
async fn renew(runtime: &Runtime, session: &Session, mut heartbeat: watch::Receiver<u64>) {
    let leases = |state: &State| orders::renewals(state, &session.agent);
    while heartbeat.changed().await.is_ok() {
        let (sent, term) = (*heartbeat.borrow_and_update(), runtime.registry().leadership());
        let before = *term.borrow();
        if runtime.view(leases).is_empty() {
            continue;
        }
        // Only the leader counts this node's silence, so only a proven leader may renew. A deposed
        // one passes the barrier too, but only by learning of the newer term.
        let runs = runtime.state(leases).await.unwrap_or_default();
        let after = *term.borrow();
        if before.leading && after.leading && before.term == after.term {
            session.post(ToAgent::Renew(sent, runs));
        }
    }
}

/// Gives orders during each term that this server leads, until the link breaks.
async fn direct(runtime: &Runtime, session: &Session) {
    let mut terms = runtime.term().subscribe();
    loop {
        let term = terms.borrow_and_update().clone();
        session.posted.lock().clear();
        tokio::select! {
            Some(_broken) = async { Some(direct_in(runtime, session, &*term?).await) } => return,
            _ = terms.changed() => {}
        }
    }
}

async fn direct_in(runtime: &Runtime, session: &Session, term: &Term) -> Option<()> {
    // A deposed leader may not know it yet, and a restarted agent cannot tell. Without this, it
    // could assign a run that the agent has finished and forgotten.
    catch_up(runtime).await;
    let (mut orders, mut members) = (Orders::new(session.agent.clone()), runtime.members());
    let heartbeat = liveness::heartbeat(runtime.config().node_timeout).into();
    let mut announce = true;
    loop {
        let endpoints = std::mem::take(&mut announce).then(|| {
            members.borrow_and_update().iter().map(|member| member.endpoint.clone()).collect()
        });
        // Taken first, so that each follows the assignment of the run that it is about.
        let posted = std::mem::take(&mut *session.posted.lock());
        let (lead, update) = runtime.view(|state| {
            let equip = |job: &Job| (term.world(job, state), runtime.rank_token(job.run_id()));
            let lead =
                endpoints.map(|endpoints| orders.lead(state, term.number, endpoints, heartbeat));
            (lead, orders.update(state, equip))
        });
        for message in lead.into_iter().chain(update).chain(posted) {
            session.tx.send(message).await.ok()?;
        }
        tokio::select! {
            () = session.woken.notified() => {}
            Ok(()) = members.changed() => announce = true,
        }
    }
}
