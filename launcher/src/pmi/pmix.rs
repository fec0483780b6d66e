//! PMIx, as OpenPMIx's client library speaks it to a server over loopback TCP.

mod calls;
mod codec;
mod frame;
mod job_info;
mod reply;
mod request;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use forte_statemachine::{Rank, RankSet, RunId};

use self::{
    codec::{Encoding, Info, Proc, Value, Writer},
    frame::Hello,
    reply::Status,
    request::{Infos, Request},
};
pub(super) use self::{
    frame::{Tag, header, next_hello, next_message},
    reply::Owed,
};
use super::{
    Notice,
    environment::{Locality, Machine, Variables},
    exchange::{Exchange, Operation},
    message::{Call, Failure, Key, Meeting},
    service::Step,
    world::{self, View},
};

/// Stands for every rank of a job.
const WILDCARD: u32 = u32::MAX - 1;
/// Stands for every rank of a job on the caller's node.
const LOCAL_PEERS: u32 = u32::MAX - 4;

/// A rank's connection, once it has said hello.
#[derive(Clone, Copy, Debug)]
pub(super) struct Client {
    pub rank: Rank,
    major: u32,
    encoding: Encoding,
}

impl Client {
    fn writer(self) -> Writer {
        Writer::new(self.encoding)
    }
}

/// What a rank offers to others, as encoded entries.
#[derive(Default)]
struct Offer {
    near: Bytes,
    far: Bytes,
    /// What it brought to each group that it joined.
    groups: Vec<u8>,
}

/// Why a request cannot start.
enum Obstacle {
    Refused(Failure),
    /// It names a job that the hub must first describe.
    Unknown(RunId),
}

impl From<Failure> for Obstacle {
    fn from(failure: Failure) -> Self {
        Self::Refused(failure)
    }
}

/// The PMIx side of a node's server.
pub(super) struct Pmix {
    machine: Machine,
    /// Where ranks may keep files.
    directory: PathBuf,
    /// The same for every rank, and large.
    job_info: HashMap<Encoding, Bytes>,
    offers: HashMap<Rank, Offer>,
    /// The variables that we set for the job's ranks.
    pub provided: Variables,
    pub localities: HashMap<Rank, Locality>,
}

impl Pmix {
    pub fn new(machine: Machine, directory: PathBuf) -> Self {
        Self {
            machine,
            directory,
            job_info: HashMap::new(),
            offers: HashMap::new(),
            provided: Vec::new(),
            localities: HashMap::new(),
        }
    }

    /// Answers a hello, and admits the client if it is one of this node's ranks.
    pub fn greet<T>(exchange: &mut Exchange<T>, hello: Bytes) -> (Bytes, Option<Client>) {
        let view = exchange.view();
        let client = Hello::parse(hello)
            .filter(|hello| hello.namespace == view.world.namespace())
            .map(|Hello { rank, major, encoding, .. }| Client { rank: Rank(rank), major, encoding })
            .filter(|client| view.local.contains(client.rank));
        let Some(client) = client else {
            return (Status::UNSUPPORTED.0.to_be_bytes().to_vec().into(), None);
        };
        exchange.initialize(client.rank);
        let (status, index) = (Status::SUCCESS.0.to_be_bytes(), client.rank.0.to_be_bytes());
        ([status, index].concat().into(), Some(client))
    }

    /// Serves one message.
    pub fn serve<T>(
        &mut self,
        exchange: &mut Exchange<T>,
        client: Client,
        body: Bytes,
    ) -> Step<Owed> {
        let Ok(request) = Request::parse(body.clone(), client.encoding) else {
            return Step::Reply(Status::MALFORMED.alone(client));
        };
        match self.start(exchange, client, request) {
            Ok(step) => step,
            Err(Obstacle::Refused(failure)) => Step::Reply(Status::from(failure).alone(client)),
            Err(Obstacle::Unknown(run)) => {
                Step::Wait(Operation::Call(Call::Describe(run)), Owed::Retry(body))
            }
        }
    }

    fn start<T>(
        &mut self,
        exchange: &mut Exchange<T>,
        client: Client,
        request: Request,
    ) -> Result<Step<Owed>, Obstacle> {
        let rank = client.rank;
        let success = || Step::Reply(Status::SUCCESS.alone(client));
        let call = |call| Step::Wait(Operation::Call(call), Owed::Answer);
        let meet = |meeting, owed| Step::Wait(Operation::Meet(meeting), owed);
        let meeting = |purpose: &[u8], procs: &[Proc]| {
            members(exchange, procs).map(|members| Meeting::new(purpose, members))
        };
        Ok(match request {
            Request::JobInfo => Step::Reply(self.job_info(exchange, client)),
            Request::Abort { status, message } => {
                exchange.abort(rank, status, &message);
                success()
            }
            Request::Commit { near, far } => {
                let offer = self.offers.entry(rank).or_default();
                offer.near = near.unwrap_or_else(|| offer.near.clone());
                offer.far = far.unwrap_or_else(|| offer.far.clone());
                self.put_offer(exchange, client)?;
                success()
            }
            Request::Fence(procs) => match procs.as_slice() {
                [Proc { namespace, rank: WILDCARD }]
                    if *namespace == exchange.view().world.namespace() =>
                {
                    Step::Wait(Operation::Fence, Owed::Answer)
                }
                _ => meet(meeting(b"fence", &procs)?, Owed::Answer),
            },
            Request::Get(proc, infos) => self.get(exchange, client, &proc, &infos)?,
            Request::Finalize => {
                exchange.notify(Notice::Finalized(rank));
                success()
            }
            Request::Publish(infos) => {
                call(calls::publish(exchange.view().publisher(rank), &infos)?)
            }
            Request::Lookup(names, infos) => call(calls::lookup(&names, &infos)?),
            Request::Unpublish(names) => call(calls::unpublish(&names)?),
            Request::Spawn(job, apps) => {
                call(calls::spawn(exchange.view().world.app_of(rank), &job, &apps, &self.provided))
            }
            Request::Connect(procs) => {
                let meeting = meeting(b"connect", &procs)?;
                let jobs = meeting.members.keys().copied().collect();
                meet(meeting, Owed::Connected(jobs))
            }
            Request::Disconnect(procs) => meet(meeting(b"disconnect", &procs)?, Owed::Answer),
            // A failure ends the job, so there is never an event to deliver.
            Request::RegisterEvents => success(),
            Request::DeregisterEvents => Step::Silent,
            Request::Query(keys) => Step::Reply(reply::to_query(client, &keys)),
            Request::JobControl(infos) => {
                for path in paths_to_clean(&infos)? {
                    exchange.notify(Notice::Cleanup(path));
                }
                success()
            }
            Request::ConstructGroup(name, procs, infos) => {
                let meeting = meeting(&[b"construct ", &*name].concat(), &procs)?;
                // Every node derives the same id, so no failover can split a group.
                let round = exchange.next_round(&meeting);
                let context = meeting.id.as_u64_pair().1.wrapping_add(round.into());
                self.add_group_info(exchange, client, context, &infos)?;
                meet(meeting, Owed::Group { procs, context })
            }
            Request::DestructGroup(name, procs) => {
                meet(meeting(&[b"destruct ", &*name].concat(), &procs)?, Owed::Answer)
            }
            Request::Unsupported => return Err(Failure::Unsupported.into()),
        })
    }

    fn job_info<T>(&mut self, exchange: &Exchange<T>, client: Client) -> Bytes {
        let encode = || {
            let mut out = client.writer();
            job_info::write_job(&mut out, exchange.view(), &self.machine);
            job_info::write_command(&mut out, exchange.view(), &self.provided);
            job_info::write_surroundings(
                &mut out,
                &self.machine,
                &self.directory,
                &self.localities,
            );
            out.finish()
        };
        self.job_info.entry(client.encoding).or_insert_with(encode).clone()
    }

    /// Stores a rank's offer, after a byte that says how it is encoded.
    fn put_offer<T>(&mut self, exchange: &mut Exchange<T>, client: Client) -> Result<(), Failure> {
        let offer = self.offers.entry(client.rank).or_default();
        let [near, far] = [&offer.near, &offer.far].map(|entries| {
            let mut out = client.writer();
            job_info::write_hostname(out.raw(&[client.encoding as u8]), &self.machine);
            out.raw(entries).raw(&offer.groups);
            out.finish()
        });
        exchange.put(Key::Rank(client.rank), near, far)
    }

    /// Offers what a rank brings to a group, qualified by the group's context id.
    fn add_group_info<T>(
        &mut self,
        exchange: &mut Exchange<T>,
        client: Client,
        context: u64,
        infos: &Infos,
    ) -> Result<(), Failure> {
        let Some(Value::Infos(brought)) = infos.get("pmix.grp.info") else { return Ok(()) };
        let within = Info { qualifier: true, ..Info::new("pmix.grp.ctxid", Value::Size(context)) };
        let mut out = client.writer();
        for info in brought {
            out.entry("pmix.qual.val", &Value::Infos(vec![info.clone(), within.clone()]));
        }
        self.offers.entry(client.rank).or_default().groups.extend(out.finish());
        self.put_offer(exchange, client)
    }

    fn get<T>(
        &self,
        exchange: &Exchange<T>,
        client: Client,
        proc: &Proc,
        infos: &Infos,
    ) -> Result<Step<Owed>, Obstacle> {
        let view = job_of(exchange, proc)?;
        let (run, rank) = (view.world.run, Rank(proc.rank));
        if rank.0 < view.world.size() {
            let patient = !infos.is_set("pmix.immediate");
            let get = Operation::Get { run, key: Key::Rank(rank), patient };
            Ok(Step::Wait(get, Owed::Entries(run, rank)))
        } else if run == exchange.view().world.run {
            // The client already has all that there is about its job as a whole.
            Err(Failure::NotFound.into())
        } else {
            let proc = Proc { rank: WILDCARD, ..proc.clone() };
            let job = |out: &mut Writer| job_info::write_job_entries(out, view);
            Ok(Step::Reply(reply::with_entries(client, &proc, job)))
        }
    }
}

fn job_of<'a, T>(exchange: &'a Exchange<T>, proc: &Proc) -> Result<&'a View, Obstacle> {
    let run = world::run_named(&proc.namespace).ok_or(Failure::NotFound)?;
    let view = exchange.view_of(run).ok_or(Obstacle::Unknown(run))?;
    if proc.namespace == view.world.namespace() { Ok(view) } else { Err(Failure::NotFound.into()) }
}

/// The ranks that a list names, in a form that does not depend on how it names them.
fn members<T>(
    exchange: &Exchange<T>,
    procs: &[Proc],
) -> Result<BTreeMap<RunId, RankSet>, Obstacle> {
    let mut members = BTreeMap::<RunId, RankSet>::new();
    for procs in procs.chunk_by(|a, b| a.namespace == b.namespace) {
        let view = job_of(exchange, &procs[0])?;
        let (size, ranks) = (view.world.size(), members.entry(view.world.run).or_default());
        let mut listed = Vec::new();
        for proc in procs {
            match proc.rank {
                WILDCARD => ranks.insert_range(0..size),
                LOCAL_PEERS => ranks.extend_with(&view.local),
                rank if rank < size => listed.push(Rank(rank)),
                _ => return Err(Failure::Invalid.into()),
            }
        }
        ranks.extend_with(&listed.into_iter().collect());
    }
    Ok(members)
}

/// The files and whole trees that a job-control request wants deleted when the job ends.
fn paths_to_clean(infos: &Infos) -> Result<Vec<PathBuf>, Failure> {
    let paths = |key| match infos.get(key) {
        Some(Value::Text(list)) => list.split(|&byte| byte == b',').collect(),
        _ => Vec::new(),
    };
    let (files, trees) = (paths("pmix.reg.cleanup"), paths("pmix.reg.cleanupdir"));
    let spares_some = ["pmix.clnup.empty", "pmix.clnup.ignore", "pmix.clnup.lvtop"];
    let whole =
        infos.is_set("pmix.clnup.recurse") && !spares_some.iter().any(|it| infos.is_set(it));
    if (files.is_empty() && trees.is_empty()) || !(trees.is_empty() || whole) {
        return Err(Failure::Unsupported);
    }
    let absolute = |path| Some(Path::new(OsStr::from_bytes(path))).filter(|it| it.is_absolute());
    let paths = files.into_iter().chain(trees).map(|path| absolute(path).map(Path::to_owned));
    paths.collect::<Option<_>>().ok_or(Failure::Invalid)
}
