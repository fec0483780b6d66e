//! Replies to PMIx requests.

use bytes::Bytes;
use forte_statemachine::{Rank, RunId};

use super::{
    Client, Pmix,
    codec::{Info, Proc, Value, Writer},
    job_info,
};
use crate::pmi::{
    exchange::{Exchange, Outcome},
    message::{Answer, Failure, Listing, Published},
    service::Step,
};

/// A `pmix_status_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Status(pub i32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const MALFORMED: Self = Self(-20);
    pub const UNSUPPORTED: Self = Self(-47);

    /// The start of a reply.
    fn then(self, client: Client) -> Writer {
        let mut out = client.writer();
        out.one().i32(self.0);
        out
    }

    /// A whole reply.
    pub fn alone(self, client: Client) -> Bytes {
        self.then(client).finish()
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::TimedOut => Self(-24),
            Failure::Unavailable => Self(-25),
            Failure::Invalid => Self(-27),
            Failure::TooLarge => Self(-29),
            Failure::NotFound => Self(-46),
            Failure::Unsupported => Self::UNSUPPORTED,
            Failure::Duplicate => Self(-53),
            Failure::NotStarted(_) => Self(-181),
            Failure::Abandoned => Self(-200),
        }
    }
}

/// The reply that a waiting client is owed.
#[derive(Debug)]
pub(in crate::pmi) enum Owed {
    /// The status, and whatever the hub answered.
    Answer,
    /// Everything about one rank.
    Entries(RunId, Rank),
    /// A description of each of the other jobs.
    Connected(Vec<RunId>),
    Group {
        procs: Vec<Proc>,
        context: u64,
    },
    /// Whatever this message is owed, now that another job is known.
    Retry(Bytes),
}

impl Pmix {
    /// Goes on with a request whose operation has ended.
    pub fn resume<T>(
        &mut self,
        exchange: &mut Exchange<T>,
        client: Client,
        owed: Owed,
        result: Result<Outcome, Failure>,
    ) -> Step<Owed> {
        let world = &exchange.view().world;
        let mut out = Status::SUCCESS.then(client);
        match (owed, result) {
            (Owed::Entries(run, rank), result) => {
                return Step::Reply(self.about_rank(exchange, client, run, rank, result));
            }
            (_, Err(failure)) => out = Status::from(failure).then(client),
            (Owed::Retry(body), Ok(_)) => return self.serve(exchange, client, body),
            (Owed::Answer, Ok(Outcome::Answer(Answer::Job(child)))) => {
                job_info::write_job(&mut out, &child, &self.machine);
            }
            (Owed::Answer, Ok(Outcome::Answer(Answer::Found(found)))) => {
                write_listings(&mut out, found);
            }
            (Owed::Answer, Ok(_)) => {}
            (Owed::Connected(runs), Ok(_)) => {
                let others = runs.into_iter().filter(|&run| run != world.run);
                for other in others.filter_map(|run| exchange.view_of(run)) {
                    let mut job = out.nested();
                    job_info::write_job(&mut job, other, &self.machine);
                    out.one().binary(&job.finish());
                }
            }
            (Owed::Group { procs, context }, Ok(_)) => {
                if client.major >= 5 {
                    procs.iter().fold(out.list(procs.len()), Writer::proc);
                }
                if client.major >= 6 {
                    out.one().raw(&[true.into()]);
                }
                out.one().size(context);
            }
        }
        Step::Reply(out.finish())
    }

    /// A client is sent all that is known of a rank, and looks for the key itself.
    fn about_rank<T>(
        &self,
        exchange: &Exchange<T>,
        client: Client,
        run: RunId,
        rank: Rank,
        offer: Result<Outcome, Failure>,
    ) -> Bytes {
        let offer = match &offer {
            Ok(Outcome::Value(offer)) => offer.strip_prefix(&[client.encoding as u8]),
            _ => Some(&[][..]),
        };
        let Some((view, offer)) = exchange.view_of(run).zip(offer) else {
            return Status::UNSUPPORTED.alone(client);
        };
        let proc = Proc { namespace: view.world.namespace().into(), rank: rank.0 };
        with_entries(client, &proc, |out| {
            job_info::write_rank_entries(out, view, rank, &self.machine);
            out.raw(offer);
        })
    }
}

fn write_listings(out: &mut Writer, found: Vec<Listing>) {
    out.list(found.len());
    for Listing { name, value, by } in found {
        let value = match value {
            Published::Text(text) => Value::text(text),
            Published::Binary(bytes) => Value::Binary(bytes),
        };
        let by = Proc { namespace: by.namespace.into(), rank: by.rank.0 };
        out.proc(&by).text(name.as_bytes()).value(&value);
    }
}

/// The reply to a get.
pub(super) fn with_entries(client: Client, proc: &Proc, write: impl FnOnce(&mut Writer)) -> Bytes {
    let mut entries = client.writer();
    write(entries.one().proc(proc));
    let mut out = Status::SUCCESS.then(client);
    out.one().binary(&entries.finish());
    out.finish()
}

/// MPI sessions ask for process sets, of which there are none beyond those that MPI defines.
pub(super) fn to_query(client: Client, keys: &[Bytes]) -> Bytes {
    let answer = |key: &Bytes| match &**key {
        b"pmix.qry.psetnum" => Some(Info::new("pmix.qry.psetnum", Value::Size(0))),
        b"pmix.qry.psets" => Some(Info::new("pmix.qry.psets", Value::text(""))),
        _ => None,
    };
    let Some(answers) = keys.iter().map(answer).collect::<Option<Vec<_>>>() else {
        return Status::UNSUPPORTED.alone(client);
    };
    let mut out = Status::SUCCESS.then(client);
    answers.iter().fold(out.list(answers.len()), Writer::info);
    out.finish()
}
