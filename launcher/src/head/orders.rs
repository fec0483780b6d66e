//! What to tell one node: the difference between what it should run and what it has been told.

use std::collections::BTreeMap;

use forte_statemachine::{Directive, Job, Registration, RunId, State};

/// One thing to tell a node.
#[derive(Debug)]
pub enum Order<'a> {
    Assign(&'a Job, Directive),
    Direct(RunId, Directive),
    Release(RunId),
}

/// What one agent has been told over one link, in one term.
#[derive(Default)]
pub struct Orders {
    told: BTreeMap<RunId, Directive>,
}

/// The jobs that an agent should be running. One with another epoch would start them anew.
pub fn runs_for<'a>(state: &'a State, agent: &'a Registration) -> impl Iterator<Item = &'a Job> {
    let name = &agent.spec.name;
    let is_known = state.node(name.as_str()).is_some_and(|node| node.agent.epoch == agent.epoch);
    state.runs_on(name).filter(move |_| is_known)
}

/// The leases that an agent's heartbeat renews. A lost node must first join again, because the
/// head may be about to give its ranks to another.
pub fn renewals(state: &State, agent: &Registration) -> Vec<RunId> {
    let leased = runs_for(state, agent).filter(|job| job.spec.lease().is_some());
    leased.filter(|_| state.has_joined(agent)).map(Job::run_id).collect()
}

impl Orders {
    /// Orders that bring the agent up to date. Releases come first, to make room.
    pub fn update<'a>(&mut self, state: &'a State, agent: &'a Registration) -> Vec<Order<'a>> {
        let (mut stale, mut orders) = (std::mem::take(&mut self.told), Vec::new());
        for job in runs_for(state, agent) {
            let (run, directive) = (job.run_id(), job.directive(&agent.spec.name));
            match stale.remove(&run) {
                None => orders.push(Order::Assign(job, directive.clone())),
                Some(told) if told != directive => {
                    orders.push(Order::Direct(run, directive.clone()))
                }
                Some(_) => {}
            }
            self.told.insert(run, directive);
        }
        stale.into_keys().map(Order::Release).chain(orders).collect()
    }
}
