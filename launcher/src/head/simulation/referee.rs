//! What really happened, and whether the log's account of it keeps Forte's promises.

use std::collections::{BTreeMap, BTreeSet};

use forte_statemachine::{
    Change, Effect, Exit, GateName, Job, JobEvent, JobId, JobState, Rank, RunId, State, Time,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    pub run: RunId,
    pub rank: Rank,
    pub incarnation: u32,
}

#[derive(Default)]
pub struct Referee {
    pub broken: Vec<String>,
    started: BTreeSet<Process>,
    running: BTreeMap<(JobId, Rank), Process>,
    fenced: BTreeSet<Process>,
    succeeded: BTreeSet<Process>,
    opened: BTreeSet<(RunId, GateName)>,
    events: Vec<(Time, JobEvent)>,
}

impl Referee {
    pub fn require(&mut self, holds: bool, broken: impl FnOnce() -> String) {
        self.broken.extend((!holds).then(broken));
    }

    pub fn started(&mut self, process: Process) {
        let is_first = self.started.insert(process);
        self.require(is_first, || format!("{process:?} started twice"));
        let rival = self.running.insert((process.run.job, process.rank), process);
        self.require(rival.is_none(), || format!("two copies run: {rival:?} and {process:?}"));
    }

    pub fn fenced(&mut self, process: Process) {
        self.fenced.insert(process);
    }

    pub fn exited(&mut self, process: Process, exit: Exit) {
        self.running.retain(|_, running| *running != process);
        self.succeeded.extend((exit == Exit::SUCCESS).then_some(process));
    }

    /// Checks what one entry led to.
    pub fn logged(&mut self, state: &State, now: Time, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Job(event) => {
                    self.events.push((now, event.clone()));
                    if let Change::Opened { gate, .. } = event.change {
                        self.check_gate(RunId { job: event.job, attempt: event.attempt }, gate);
                    }
                }
                Effect::Retired(job) => self.check_result(&job),
                Effect::Node(_) | Effect::RunOver(_) => {}
            }
        }
        let holdings: Vec<_> = state.jobs(None).flat_map(Job::holdings).collect();
        for node in state.nodes() {
            let spec = &node.agent.spec;
            let held = holdings.iter().filter(|it| it.node == spec.name).map(|it| it.ranks.len());
            let (held, counted) = (held.sum::<u32>(), node.usage.slots);
            self.require(held == counted && held <= spec.slots, || {
                format!(
                    "{} has {} slots, with {held} held and {counted} counted",
                    spec.name, spec.slots
                )
            });
        }
    }

    fn replay(&self, id: JobId) -> Job {
        let own = self.events.iter().filter(|(_, event)| event.job == id);
        Job::replay(id, own.map(|(time, event)| (*time, event.change.clone()))).unwrap()
    }

    fn check_gate(&mut self, run: RunId, gate: GateName) {
        let job = self.replay(run.job);
        let is_due = match gate {
            GateName::Launched => covers(&self.started, &job),
            GateName::Fence(_) => covers(&self.fenced, &job),
            // Only a cut-off node's ranks may outlive their attempt, and only without a lease.
            GateName::Terminated => self.running.values().filter(|it| it.run == run).all(|it| {
                let fate = job.procs(it.rank.0..it.rank.0 + 1)[0].exit;
                fate == Some(Exit::Lost) && job.spec.lease().is_none()
            }),
            _ => true,
        };
        let is_first = self.opened.insert((run, gate.clone()));
        self.require(is_first, || format!("gate {gate} of {run} opened twice"));
        self.require(is_due, || format!("gate {gate} of {run} opened early"));
    }

    fn check_result(&mut self, job: &Job) {
        self.require(self.replay(job.id) == *job, || format!("job {}: replay differs", job.id));
        let is_earned = job.state() != JobState::Succeeded || covers(&self.succeeded, job);
        self.require(is_earned, || format!("job {} succeeded, but not all its ranks did", job.id));
        let limit = job.spec.recovery.max_restarts;
        self.require(job.restarts <= limit, || format!("job {} restarted too often", job.id));
    }

    pub fn kinds(&self) -> impl Iterator<Item = &'static str> {
        self.events.iter().map(|(_, event)| event.change.kind())
    }

    pub fn story(&self) -> String {
        let line =
            |(time, event): &(Time, JobEvent)| format!("{} {}\n", time.0, serde_json::json!(event));
        self.events.iter().map(line).collect()
    }
}

/// Whether every rank of a job's current attempt is among these.
fn covers(processes: &BTreeSet<Process>, job: &Job) -> bool {
    let has = |rank| processes.iter().any(|it| (it.run, it.rank) == (job.run_id(), Rank(rank)));
    (0..job.size()).all(has)
}
