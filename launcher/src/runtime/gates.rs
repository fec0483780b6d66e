//! Waiting at a user's gate, in one round however often the waiter reconnects.

use std::sync::Arc;

use forte_registry::RequestId;
use forte_statemachine::{
    Accepted, Arrival, Attempt, Change, Fact, GateName, Job, JobEvent, JobId, Rejection, Round,
};
use uuid::Uuid;

use super::{Request, Runtime};
use crate::Error;

/// How a round of a user's gate ended.
#[derive(Clone, Debug)]
pub struct Passage {
    /// The attempt that it belongs to.
    pub attempt: Attempt,
    /// The number of ranks that it expected.
    pub size: u32,
    /// The round, which is open or has failed.
    pub round: Round,
}

impl Runtime {
    /// Enters a rank at a user's gate, and answers when its round opens or fails.
    pub async fn arrive(
        &self,
        request: Request,
        job: JobId,
        arrival: Arrival,
    ) -> Result<Passage, Error> {
        let gate = arrival.gate.clone();
        let Accepted::Round(attempt, number) = self.enter(request, job, arrival).await? else {
            return Err(super::request_reused());
        };
        let look = |job: &Arc<Job>| {
            if job.attempt != attempt {
                let stale = Rejection::StaleAttempt { stale: attempt, current: job.attempt };
                return Some(Err(stale.into()));
            }
            match job.run.gates.get(&gate).and_then(|gate| gate.round(number)) {
                Some(round) if round.settled.is_none() => None,
                Some(round) => {
                    Some(Ok(Passage { attempt, size: job.size(), round: round.clone() }))
                }
                None => Some(Err(Error::RoundForgotten(gate.clone()))),
            }
        };
        // The proposal has brought this member up to date, so no barrier is needed.
        self.watch_job(job, look).await?
    }

    /// A wait may outlast the log's memory of requests, so the job itself records them.
    async fn enter(
        &self,
        request: Request,
        job: JobId,
        arrival: Arrival,
    ) -> Result<Accepted, Error> {
        let uuid = request.id.uuid;
        let arrival = Arrival { request: request.id.may_be_repeated().then_some(uuid), ..arrival };
        match self.propose(request, Fact::Arrived(job, arrival.clone())).await {
            Err(Error::Registry(forte_registry::Error::TooOld)) => {}
            outcome => return outcome,
        }
        if let Some(accepted) = self.find_arrival(job, &arrival.gate, uuid).await? {
            return Ok(accepted);
        }
        // No try has got through, and no try under the old date ever can.
        let afresh = Request { id: RequestId::once(), ..request };
        self.propose(afresh, Fact::Arrived(job, arrival)).await
    }

    /// The round that a request has entered, if it has entered one.
    async fn find_arrival(
        &self,
        job: JobId,
        gate: &GateName,
        uuid: Uuid,
    ) -> Result<Option<Accepted>, Error> {
        let in_kept_round = |job: &Job| {
            let round = job.run.gates.get(gate)?.round_entered_by(uuid)?;
            Some(Accepted::Round(job.attempt, round.number))
        };
        if let Some(accepted) = self.job(job, in_kept_round).await? {
            return Ok(Some(accepted));
        }
        let name = gate.to_string();
        let events = self.registry().events_of(job.0, None).await?;
        for event in events.iter().rev().filter(|event| event.header().name == Some(&name)) {
            let JobEvent { change, attempt, .. } =
                serde_json::from_slice(event.json()).map_err(|error| Error::History(job, error))?;
            if let Change::Arrived { round, request, .. } = change
                && request == Some(uuid)
            {
                return Ok(Some(Accepted::Round(attempt, round)));
            }
        }
        Ok(None)
    }
}
