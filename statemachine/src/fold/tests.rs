//! Stories told to the fold. After every fact, [`Story`] also checks the promises that always hold.

mod any_facts;
mod endings;
mod family;
mod gates;
mod output;
mod recovery;

use std::{collections::BTreeMap, net::Ipv4Addr, sync::Arc};

use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    placement::{self, Candidate, NodeShare, NodeSpec, Usage},
    *,
};

#[derive(Default)]
struct Story {
    state: State,
    now: Time,
    history: BTreeMap<JobId, Vec<(Time, Change)>>,
    unread: Vec<String>,
}

fn ranks(list: &str) -> RankSet {
    list.parse().unwrap()
}

fn agent(name: &str, epoch: u128) -> Box<Registration> {
    let (spec, epoch) = (NodeSpec::new(name, 2), Uuid::from_u128(epoch));
    Box::new(Registration {
        spec,
        epoch,
        pid: 1,
        address: Ipv4Addr::LOCALHOST.into(),
        fabric: false,
    })
}

fn exited(list: &str, exit: Exit) -> Report {
    Report { exited: vec![Exited::new(ranks(list), exit)], ..Report::default() }
}

impl Story {
    /// Nodes `a`, `b` and `c`, of two slots each.
    fn new() -> Self {
        let mut story = Self::default();
        for name in ["a", "b", "c"] {
            story.tell(Fact::NodeJoined(agent(name, 1))).unwrap();
        }
        story.events();
        story
    }

    fn tell(&mut self, fact: Fact) -> Result<Accepted, Rejection> {
        let logged = rmp_serde::from_slice(&rmp_serde::to_vec_named(&fact).unwrap()).unwrap();
        assert_eq!(fact, logged);
        let (before, mut effects) = (self.state.clone(), Vec::new());
        let answer = self.state.apply(self.now, logged, &mut effects);
        if answer.is_err() {
            assert_eq!(
                (&self.state, &effects),
                (&before, &Vec::new()),
                "a rejection did something"
            );
        }
        for effect in effects {
            match effect {
                Effect::Job(event) => self.record(&event),
                Effect::Node(event) => self.unread.push(event.change.kind().into()),
                Effect::Retired(job) => assert_eq!(self.job(job.id), *job),
                Effect::RunOver(run) => assert!(self.state.run(run).is_none()),
            }
        }
        self.check();
        answer
    }

    fn record(&mut self, event: &JobEvent) {
        let json = serde_json::to_string(event).unwrap();
        assert!(!json.contains("hunter2"), "an event holds the environment: {json}");
        let change = serde_json::from_str(&json).unwrap();
        self.history.entry(event.job).or_default().push((self.now, change));
        let gate = event.change.gate().map(|gate| format!(" {gate}"));
        self.unread.push(format!("{}{}", event.change.kind(), gate.unwrap_or_default()));
    }

    fn check(&self) {
        let snapshot = rmp_serde::to_vec_named(&self.state).unwrap();
        assert_eq!(rmp_serde::from_slice::<State>(&snapshot).unwrap(), self.state);
        let mut held: BTreeMap<NodeName, u32> = BTreeMap::new();
        for job in self.state.jobs(None) {
            assert_eq!(self.job(job.id), *job, "replay differs from the live job");
            assert_eq!(self.state.deadlines().find(|d| d.1 == job.id).map(|d| d.0), job.deadline());
            for share in job.holdings() {
                *held.entry(share.node).or_default() += share.ranks.len();
            }
        }
        for node in self.state.nodes() {
            assert_eq!(node.usage.slots, held.get(&node.agent.spec.name).copied().unwrap_or(0));
        }
    }

    /// A job as its events alone tell it.
    fn job(&self, id: JobId) -> Job {
        Job::replay(id, self.history[&id].clone()).unwrap()
    }

    fn result(&self, id: JobId) -> (JobState, Option<u8>) {
        let job = self.job(id);
        (job.state(), job.exit_code())
    }

    fn run(&self, id: JobId) -> RunId {
        self.job(id).run_id()
    }

    /// The events since this was last called.
    fn events(&mut self) -> Vec<String> {
        std::mem::take(&mut self.unread)
    }

    /// Submits four ranks, with `more` laid over the spec.
    fn submit(&mut self, more: Value) -> Result<JobId, Rejection> {
        let mut spec = json!({"apps": [{"argv": ["app"], "procs": 4}], "env": {"KEY": "hunter2"}});
        spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let spec = Arc::new(serde_json::from_value(spec).unwrap());
        match self.tell(Fact::Submitted { spec, uuid: Uuid::nil() })? {
            Accepted::Job(id) => Ok(id),
            other => panic!("{other:?}"),
        }
    }

    fn placing(&self, id: JobId) -> Option<Fact> {
        let (job, away) = (self.state.job(id)?, Usage::unavailable());
        let nodes = self.state.nodes().map(|node| Candidate {
            spec: &node.agent.spec,
            usage: if node.lost { &away } else { &node.usage },
        });
        let placement =
            placement::place(&job.spec.request(None), &nodes.collect::<Vec<_>>()).ok()?;
        let basis = self.state.allocations();
        Some(Fact::Placed { run: job.run_id(), basis, placement: placement.into() })
    }

    /// Places a job and starts all of its ranks.
    fn start(&mut self, id: JobId) {
        self.tell(self.placing(id).unwrap()).unwrap();
        for (node, share) in self.job(id).run.shares {
            let pids = share.ranks.iter().map(|rank| 100 + rank.0).collect();
            let started = vec![Started { ranks: share.ranks, pids, incarnation: 0 }];
            self.report(id, node.as_str(), Report { started, ..Report::default() });
        }
    }

    /// A running job with ranks 0-1 on `a` and 2-3 on `b`, unless `more` says otherwise.
    fn running(more: Value) -> (Self, JobId) {
        let mut story = Self::new();
        let job = story.submit(more).unwrap();
        story.start(job);
        story.events();
        (story, job)
    }

    fn report(&mut self, id: JobId, node: &str, report: Report) {
        self.tell(Fact::Reported { run: self.run(id), node: node.into(), report }).unwrap();
    }

    fn command(&mut self, id: JobId, command: Command) -> Result<Accepted, Rejection> {
        self.tell(Fact::Commanded(id, command))
    }

    /// Every shepherd obeys the order to stop.
    fn obey(&mut self, id: JobId) {
        let job = self.job(id);
        let signal = job.run.stop.expect("no order to stop").signal;
        for (node, share) in job.run.shares.iter().filter(|(_, share)| !share.live.is_empty()) {
            if !self.state.node(node.as_str()).unwrap().lost {
                let one = |rank| Exited {
                    stopped: true,
                    incarnation: job.incarnation(rank),
                    ..Exited::new([rank].into_iter().collect(), Exit::Signal(signal))
                };
                let exited = share.live.iter().map(one).collect();
                self.report(id, node.as_str(), Report { exited, ..Report::default() });
            }
        }
    }

    fn wait(&mut self, seconds: u64) {
        self.now = self.now + Span::from_secs(seconds);
        let due: Vec<_> = self.state.deadlines().filter(|(at, _)| *at <= self.now).collect();
        for (_, job) in due {
            self.tell(Fact::DeadlinePassed(job)).unwrap();
        }
    }

    fn since(&self, node: &str) -> Time {
        self.state.node(node).unwrap().since
    }

    fn lose(&mut self, node: &str) {
        self.tell(Fact::NodeLost { node: node.into(), since: self.since(node) }).unwrap();
    }

    fn moving(&self, id: JobId, rank: u32, node: &str) -> Fact {
        let (rank, job) = (Rank(rank), self.job(id));
        let seat = NodeShare::new(node, [rank].into_iter().collect());
        let (basis, incarnation) = (self.state.allocations(), job.incarnation(rank));
        Fact::Relocated { run: job.run_id(), basis, rank, incarnation, seat }
    }
}
