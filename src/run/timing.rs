//! `--timing`: where a launch's time went.

use std::{
    cell::RefCell,
    fmt::{Display, Write},
    time::{Duration, Instant},
};

use forte_api::{Client, GateQuery};
use forte_statemachine::{GateName, GateState, JobId};

use crate::error::{Result, say};

/// Does nothing unless it has been started.
#[derive(Debug, Default)]
pub struct Timing(Option<RefCell<Phases>>);

#[derive(Debug)]
struct Phases {
    last: Instant,
    done: Vec<(String, Duration)>,
}

impl Timing {
    pub fn started() -> Self {
        Self(Some(Phases { last: Instant::now(), done: Vec::new() }.into()))
    }

    /// Ends a phase of this process's own work.
    pub fn note(&self, phase: impl Display) {
        if let Some(mut phases) = self.0.as_ref().map(RefCell::borrow_mut) {
            let took = std::mem::replace(&mut phases.last, Instant::now()).elapsed();
            phases.done.push((phase.to_string(), took));
        }
    }

    /// Prints those phases, and then the job's own, by the clock of its log.
    pub async fn report(&self, client: &Client, job: JobId) -> Result<()> {
        let Some(mut phases) = self.0.as_ref().map(|it| it.borrow().done.clone()) else {
            return Ok(());
        };
        let mut last = client.job(job).await?.summary.submitted;
        let gates = client.gates(job, &GateQuery::default()).await?.gates;
        let mut settled = Vec::from_iter(
            gates
                .iter()
                .filter(|it| it.state == GateState::Open)
                .filter_map(|it| Some((it.settled?, &it.name))),
        );
        settled.sort_by_key(|&(time, _)| time);
        for (time, gate) in settled {
            let phase = match gate {
                GateName::Mapped => "queueing, mapping and preloading".to_owned(),
                GateName::Launched => "starting the ranks".to_owned(),
                GateName::Terminated => "running to the end".to_owned(),
                gate => format!("running to the gate {gate}"),
            };
            phases.push((phase, time.since(std::mem::replace(&mut last, time)).into()));
        }
        phases.push(("in all".to_owned(), phases.iter().map(|&(_, took)| took).sum()));
        let mut table = "where the time went:".to_owned();
        for (phase, took) in phases {
            let _ = write!(table, "\n{:>10.1} ms  {phase}", took.as_secs_f64() * 1e3);
        }
        say(table);
        Ok(())
    }
}
