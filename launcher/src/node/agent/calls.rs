//! Answering servers' calls. One that has no answer yet waits until its run has news.

use std::time::Instant;

use forte_statemachine::RunId;

use super::worker::{TICK, Worker};
use crate::{
    node::{
        Answer, CALL_WAIT, Call, LinkId, Request,
        wire::{Fed, ToShepherd},
    },
    output::Page,
    protocol::FromAgent,
};

/// A call that is waiting.
#[derive(Debug)]
pub(super) struct Parked {
    link: LinkId,
    number: u64,
    call: Call,
    since: Instant,
    /// The run's shepherd has been told what it needs to know of the call.
    passed_on: bool,
}

impl Worker {
    pub(super) fn serve(&mut self, link: LinkId, number: u64, call: Call) {
        let now = Instant::now();
        self.answer_or_park(Parked { link, number, call, since: now, passed_on: false }, now);
    }

    /// Looks again at the calls that wait for `run`.
    pub(super) fn wake(&mut self, run: RunId) {
        let now = Instant::now();
        for parked in self.parked.remove(&run).unwrap_or_default() {
            self.answer_or_park(parked, now);
        }
    }

    /// Answers calls that have waited long enough.
    pub(super) fn expire(&mut self, now: Instant) {
        let stale = self.parked.iter().filter(|(_, calls)| calls.iter().any(|it| it.is_stale(now)));
        stale.map(|(run, _)| *run).collect::<Vec<_>>().into_iter().for_each(|run| self.wake(run));
    }

    fn answer_or_park(&mut self, mut parked: Parked, now: Instant) {
        let run = parked.call.run;
        if !parked.passed_on {
            parked.passed_on = self.pass_on(&parked.call, now);
        }
        match self.answer(&parked.call).or_else(|| parked.is_stale(now).then_some(Answer::Pending))
        {
            Some(answer) => self.send(parked.link, FromAgent::Answer(parked.number, answer)),
            None => self.parked.entry(run).or_default().push(parked),
        }
    }

    fn pass_on(&mut self, &Call { run, ref request, .. }: &Call, now: Instant) -> bool {
        match request {
            Request::Read { hold: None, .. } | Request::Check { .. } => true,
            Request::Read { hold: Some(hold), .. } | Request::Hold(hold) => {
                let before = self.spools.holds.oldest(run);
                self.spools.hold(run, *hold, now);
                let held = self.spools.holds.oldest(run);
                held.is_some() && (held == before || self.flock.send(run, ToShepherd::Hold(held)))
            }
            Request::Write(input) => self.flock.send(run, ToShepherd::Input(input.clone())),
        }
    }

    fn answer(&mut self, &Call { run, over, ref request }: &Call) -> Option<Answer> {
        match request {
            Request::Hold(_) => Some(Answer::Pending),
            Request::Read { offset, tail, wait, hold } => {
                let offset = tail.map_or(*offset, |bytes| self.spools.tail(run, bytes));
                match self.spools.read(run, offset, over, self.ledger.expired) {
                    Ok(page) if !page.last => {
                        let has_news = !page.records.is_empty() || page.offset > offset;
                        (has_news || !wait).then_some(Answer::Page(page))
                    }
                    // A reader has the last records only once it asks for what follows them.
                    Ok(page) if hold.is_some() && !page.records.is_empty() => {
                        Some(Answer::Page(Page { last: false, ..page }))
                    }
                    last => {
                        hold.inspect(|hold| self.spools.holds.release(run, hold.reader));
                        Some(last.map_or_else(Answer::Gap, Answer::Page))
                    }
                }
            }
            Request::Check { bytes } => {
                let checked = self.spools.check(run, *bytes, self.ledger.expired);
                Some(checked.map_or_else(Answer::Gap, Answer::Page))
            }
            Request::Write(input) => match self.flock.fed(run) {
                Some(Fed::Through(writer, end)) if writer == input.writer && end >= input.end() => {
                    Some(Answer::Written)
                }
                fed => (fed == Some(Fed::Closed) || over || self.spools.has_ended(run))
                    .then_some(Answer::Closed),
            },
        }
    }
}

impl Parked {
    fn is_stale(&self, now: Instant) -> bool {
        now - self.since >= CALL_WAIT - TICK
    }
}
