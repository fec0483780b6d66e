//! What to tell one agent: the difference between what it should run and what it has been told.

use std::{collections::BTreeMap, sync::Arc};

use forte_registry::net::{Endpoint, Token};
use forte_statemachine::{
    Directive, Job, NodeName, RankSet, Registration, RunId, Span, State, placement::NodeShare,
};

use crate::{
    pmi::World,
    protocol::{Assignment, Lead, ToAgent},
    torch::Briefing,
};

/// What one agent has been told over one link, in one term.
pub struct Orders {
    agent: Registration,
    told: BTreeMap<RunId, Directive>,
}

impl Orders {
    pub fn new(agent: Registration) -> Self {
        Self { agent, told: BTreeMap::new() }
    }

    /// The claim that comes before any order.
    pub fn lead(
        &self,
        state: &State,
        term: u64,
        endpoints: Vec<Endpoint>,
        heartbeat: Span,
    ) -> ToAgent {
        let runs = runs_for(state, &self.agent).map(Job::run_id).collect();
        ToAgent::Lead(Lead { term, runs, endpoints, heartbeat })
    }

    /// Orders that bring the agent up to date. Releases come first, to make room.
    pub fn update(
        &mut self,
        state: &State,
        equip: impl Fn(&Job) -> (Arc<World>, Token),
    ) -> Vec<ToAgent> {
        let (mut stale, mut orders) = (std::mem::take(&mut self.told), Vec::new());
        let node = &self.agent.spec.name;
        for job in runs_for(state, &self.agent) {
            let (run, directive) = (job.run_id(), job.directive(node));
            match stale.remove(&run) {
                Some(told) if told == directive => {}
                Some(_) => orders.push(ToAgent::Direct(run, directive.clone())),
                None => {
                    let assignment = assignment(state, job, node, equip(job));
                    orders.push(ToAgent::Assign(assignment.into(), directive.clone()));
                }
            }
            self.told.insert(run, directive);
        }
        stale.into_keys().map(ToAgent::Release).chain(orders).collect()
    }
}

fn assignment(
    state: &State,
    job: &Job,
    node: &NodeName,
    (world, token): (Arc<World>, Token),
) -> Assignment {
    let no_ranks = || NodeShare::new(node.clone(), RankSet::default());
    Assignment {
        run: job.run_id(),
        node: node.clone(),
        spec: state.secret_spec(job.id).unwrap_or(&job.spec).clone(),
        app_sizes: job.run.placement.iter().flat_map(|it| it.app_sizes.clone()).collect(),
        share: job.first_share(node).cloned().unwrap_or_else(no_ranks),
        world,
        token,
        checkpoint: job.checkpoint.clone(),
        torch: Briefing::of(job, node, state),
    }
}

/// The leases that an agent's heartbeat renews. A lost node must first join again, because the
/// head may be about to give its ranks to another.
pub fn renewals(state: &State, agent: &Registration) -> Vec<RunId> {
    let leased = runs_for(state, agent).filter(|job| job.spec.lease().is_some());
    leased.filter(|_| state.has_joined(agent)).map(Job::run_id).collect()
}

/// The jobs that an agent should be running. One with another epoch would start them anew.
fn runs_for<'a>(state: &'a State, agent: &'a Registration) -> impl Iterator<Item = &'a Job> {
    let name = &agent.spec.name;
    let is_known = state.node(name.as_str()).is_some_and(|node| node.agent.epoch == agent.epoch);
    state.runs_on(name).filter(move |_| is_known)
}
