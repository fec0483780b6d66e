//! A whole cluster in one thread, under faults that a seed decides.
//!
//! The fold, the head's decisions and the agent's core are the real ones. Raft is reduced to what
//! it promises: one log, which a proposal may reach late or never, even from a deposed head.
//! Links delay and repeat messages, and lose them by breaking. Servers, agents, shepherds and whole
//! nodes crash at any point. [`Referee`] knows what really ran, and checks the log against it.
//!
//! `FORTE_SEEDS=0..100000 cargo test --release -p forte-launcher simulation` runs more seeds.

mod host;
mod leader;
mod referee;

use std::{collections::VecDeque, ops::Range, sync::Arc};

use forte_statemachine::{Command, Fact, JobId, State, Time};
use serde_json::json;
use uuid::Uuid;

use self::{host::Host, leader::Leader, referee::Referee};

/// Milliseconds in one step.
const STEP: u64 = 100;
const NODE_TIMEOUT: u64 = 2000;
const FAULTS_END: u64 = 20_000;
const DEADLINE: u64 = 600_000;
const NODES: usize = 4;
const JOBS: u64 = 6;

/// A defect put in on purpose, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    AgentForgetsItsRuns,
    AgentKeepsItsEpochOverAReboot,
    ShepherdIgnoresItsLease,
    ShepherdClaimsArrivalsEarly,
    HeadCountsSilenceTooFast,
    HeadDropsUnloggedReports,
    HeadPlacesOnABusyNode,
}

/// The clock, the dice and the referee, which every part shares.
struct World {
    now: u64,
    dice: u64,
    bug: Option<Bug>,
    referee: Referee,
}

impl World {
    /// A number below `bound`, by SplitMix64.
    fn roll(&mut self, bound: u64) -> u64 {
        self.dice = self.dice.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.dice ^ (self.dice >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }

    /// True once in so many times, until the faults end.
    fn fault(&mut self, once_in: u64) -> bool {
        self.now < FAULTS_END && self.roll(once_in) == 0
    }

    /// When something that is sent now arrives.
    fn arrival(&mut self) -> u64 {
        self.now + if self.fault(20) { self.roll(3000) } else { 0 }
    }

    fn has(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }
}

/// One direction of a link. It keeps order, as TCP does.
struct Wire<T>(VecDeque<(u64, T)>);

impl<T: serde::Serialize + serde::de::DeserializeOwned> Wire<T> {
    fn send(&mut self, message: T, world: &mut World) {
        if world.fault(30) {
            self.0.push_back((world.arrival(), copy(&message)));
        }
        self.0.push_back((world.arrival(), message));
    }

    fn receive(&mut self, now: u64) -> Option<T> {
        self.0.pop_front_if(|(at, _)| *at <= now).map(|(_, message)| message)
    }
}

/// A value, after a trip through the format of the log, of snapshots and of links.
fn copy<T: serde::Serialize + serde::de::DeserializeOwned>(value: &T) -> T {
    rmp_serde::from_slice(&rmp_serde::to_vec_named(value).unwrap()).unwrap()
}

/// The committed log, and the state at its end.
#[derive(Default)]
struct Log {
    entries: Vec<(Time, Vec<Fact>)>,
    state: State,
}

impl Log {
    fn append(&mut self, mut facts: Vec<Fact>, world: &mut World) {
        if let Some(Fact::Placed { placement, .. }) = facts.first_mut()
            && world.has(Bug::HeadPlacesOnABusyNode)
        {
            Arc::make_mut(placement).shares[0].node = "n0".into();
        }
        let (now, mut effects) = (Time(world.now), Vec::new());
        let _ = self.state.apply_entry(now, facts.clone(), &mut effects);
        self.entries.push((now, facts));
        world.referee.logged(&self.state, now, effects);
    }
}

/// A server's copy of the state, which may lag.
#[derive(Default)]
struct Replica {
    state: State,
    applied: usize,
}

impl Replica {
    fn catch_up(&mut self, log: &Log) {
        for (time, facts) in &log.entries[self.applied..] {
            let _ = self.state.apply_entry(*time, facts.clone(), &mut Vec::new());
        }
        self.applied = log.entries.len();
    }
}

fn random_job(world: &mut World) -> Fact {
    // MPI jobs restart whole or not at all.
    let kinds = [
        ("mpi", 0, json!({})),
        ("mpi", 2, json!({})),
        ("plain", 1, json!({})),
        ("plain", 0, json!({"max_local": 1})),
        ("plain", 0, json!({"max_local": 1, "max_global": 2})),
    ];
    let (program, max_restarts, restart) = &kinds[world.roll(5) as usize];
    let spec = json!({
        "apps": [{"argv": [program], "procs": 1 + world.roll(5), "restart": restart}],
        "recovery": {"max_restarts": max_restarts, "lease": 1 + world.roll(5)},
        "ending": {"timeout": (world.roll(8) == 0).then_some(4), "keep_going": world.roll(6) == 0},
        "parent": (world.roll(6) == 0).then(|| 1 + world.roll(JOBS)),
    });
    Fact::Submitted { spec: Arc::new(serde_json::from_value(spec).unwrap()), uuid: Uuid::nil() }
}

/// Runs one seed. Returns the referee, with its findings.
fn simulate(seed: u64, bug: Option<Bug>) -> Referee {
    let world = &mut World { now: 0, dice: seed, bug, referee: Referee::default() };
    let mut log = Log::default();
    let mut hosts: Vec<_> = (0..NODES).map(Host::new).collect();
    let mut follower = Replica::default();
    // The newest leads. One before it is deposed, and has not noticed.
    let mut leaders = vec![Leader::new(1, Replica::default())];
    let (mut term, mut submitted, mut outage_ends) = (1, 0, 0);

    while world.now < DEADLINE && world.referee.broken.is_empty() {
        world.now += STEP;
        if submitted < JOBS && world.now > 500 && world.roll(15) == 0 {
            log.append(vec![random_job(world)], world);
            submitted += 1;
        }
        if world.fault(200) {
            let job = JobId(1 + world.roll(JOBS));
            log.append(vec![Fact::Commanded(job, Command::Cancel { signal: None })], world);
        }
        if world.fault(40) {
            // The follower restarts from a snapshot, and the next leader from that.
            follower.catch_up(&log);
            follower.state = copy(&follower.state);
            let successor = Replica { state: follower.state.clone(), applied: follower.applied };
            leaders.drain(..leaders.len() - world.roll(2) as usize);
            term += 1;
            leaders.push(Leader::new(term, successor));
            outage_ends = world.now + if world.fault(5) { world.roll(6000) } else { 0 };
        }
        if leaders.len() > 1 && world.roll(20) == 0 {
            leaders.remove(0);
        }
        for leader in &mut leaders {
            let leads = leader.term == term;
            if !leads || world.now >= outage_ends {
                leader.step(leads, &mut log, &mut hosts, world);
            }
        }
        hosts.iter_mut().for_each(|host| host.step(world));

        let is_idle = log.state.jobs(None).next().is_none() && hosts.iter().all(Host::is_idle);
        if submitted == JOBS && is_idle {
            follower.catch_up(&log);
            world.referee.require(follower.state == log.state, || "replicas disagree".into());
            return std::mem::take(&mut world.referee);
        }
    }
    let live: Vec<_> =
        log.state.jobs(None).map(|job| (job.id, job.state(), job.run.waiting.clone())).collect();
    world.referee.require(false, || format!("jobs or shepherds never ended: {live:?}"));
    std::mem::take(&mut world.referee)
}

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("FORTE_SEEDS") else { return 0..200 };
    let (first, end) = range.split_once("..").expect("FORTE_SEEDS is a range such as 0..1000");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn every_promise_holds_under_faults() {
    let mut seen = std::collections::BTreeSet::new();
    for seed in seeds() {
        let referee = simulate(seed, None);
        assert_eq!(referee.broken.first(), None, "seed {seed}, after:\n{}", referee.story());
        seen.extend(referee.kinds());
    }
    for kind in
        ["job.restarting", "rank.relocated", "job.node_abandoned", "job.child_ended", "gate.failed"]
    {
        assert!(seen.contains(kind) || seeds().count() < 100, "no seed led to {kind}");
    }
}

#[test]
fn planted_bugs_are_caught() {
    for (bug, symptom) in [
        (Bug::AgentForgetsItsRuns, "started twice"),
        (Bug::AgentKeepsItsEpochOverAReboot, "started twice"),
        (Bug::ShepherdIgnoresItsLease, "two copies"),
        (Bug::ShepherdClaimsArrivalsEarly, "opened early"),
        (Bug::HeadCountsSilenceTooFast, "two copies"),
        (Bug::HeadDropsUnloggedReports, "never ended"),
        (Bug::HeadPlacesOnABusyNode, "slots"),
    ] {
        let shows =
            |seed| simulate(seed, Some(bug)).broken.first().is_some_and(|it| it.contains(symptom));
        assert!((0..200).any(shows), "{bug:?} went unnoticed");
    }
}
