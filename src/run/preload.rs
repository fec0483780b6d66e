//! `--preload-*`. The job is held at its `mapped` gate while a small job beside it, with one rank
//! on each node, reads the files from its standard input. So this works wherever jobs do.
//!
//! If the client dies meanwhile, the small job fails for want of input, and the held one is then
//! cancelled by its `hold_timeout`.

use std::{
    io::{self, BufReader},
    process::ExitCode,
    time::Duration,
};

use forte_api::{Client, ClientError, EventQuery, JobQuery, NodeQuery};
use forte_launcher::{
    node::Input,
    output::INPUT_PIECE_BYTES,
    preload::{self, Bundle, Shelf, Wanted},
    resources::host_name,
    system::OWN_PROGRAM,
};
use forte_registry::Seq;
use forte_statemachine::{
    App, Change, GateName, Io, JobId, JobSpec, JobState, NodeState, Span, Stdin, placement::Host,
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    stdio::stdin,
};
use uuid::Uuid;

use crate::{
    context::all_pages,
    error::{Error, OWN_FAILURE, Result, say},
};

/// A rank's parent is a fork of the node's own Forte, wherever that is installed.
const UNPACK: [&str; 2] = [OWN_PROGRAM, "unpack"];
/// How long the client may be silent, unless the job has a start-up timeout.
const PATIENCE: Span = Span::from_secs(120);
/// Tells `unpack` that, in milliseconds.
const PATIENCE_VARIABLE: &str = "FORTE_PRELOAD_PATIENCE";

pub struct Shipment {
    bundle: Bundle,
    /// The job may be moved to any node.
    to_all_nodes: bool,
    /// The user holds the job too.
    stays_held: bool,
    patience: Span,
}

impl Shipment {
    /// Gathers the files, if any are wanted, and has `spec` wait for them and use them.
    pub fn prepare(wanted: &Wanted, spec: &mut JobSpec, client: &Client) -> Result<Option<Self>> {
        if !wanted.any() {
            return Ok(None);
        }
        let shelf = Shelf::of(client.token().ok_or(ClientError::NoEndpoints)?);
        let bundle = Bundle::gather(wanted, spec, shelf.lot())?;
        let stays_held = spec.hold.contains(&GateName::Mapped);
        spec.hold.extend((!stays_held).then_some(GateName::Mapped));
        // A node that lacks the directory has not had the files either.
        spec.cwd_or_home = false;
        let patience = spec.ending.startup_timeout.unwrap_or(PATIENCE);
        spec.ending.hold_timeout = (!stays_held).then_some(patience);
        Ok(Some(Self { bundle, to_all_nodes: spec.lease().is_some(), stays_held, patience }))
    }

    /// Once `job` has its nodes, sends them the files and lets it start. After a failure, cancel it.
    pub async fn deliver(self, client: &Client, job: JobId) -> Result<()> {
        let kinds = Some("job.allocated,job.ended".to_owned());
        let query = EventQuery { after: Some(Seq(0)), job: Some(job), kinds, ..Default::default() };
        if let Change::Ended { .. } = client.events(&query).await?.next().await?.parse()? {
            return Ok(());
        }
        let unpacker = client.submit(&self.unpacker(client, job).await?).await?.summary.id;
        let live = all_pages(async |after| {
            let query = JobQuery { active: Some(true), after, ..JobQuery::default() };
            client.jobs(&query).await.map(|page| (page.jobs, page.next))
        });
        let oldest = live.await?.iter().map(|job| job.id).fold(job, Ord::min);

        let (writer, mut offset) = (Uuid::new_v4(), 0);
        for piece in self.bundle.into_pieces(job, oldest, INPUT_PIECE_BYTES).chain([Ok(Vec::new())])
        {
            let piece = piece?;
            let (length, last) = (piece.len() as u64, piece.is_empty());
            if !client
                .write_input(unpacker, Input { writer, offset, bytes: piece.into(), last })
                .await?
            {
                break;
            }
            offset += length;
        }
        let unpacked = client.wait(unpacker).await?;
        match unpacked.summary.state {
            JobState::Succeeded if self.stays_held => Ok(()),
            JobState::Succeeded => Ok(client.release(job, &GateName::Mapped).await.map(drop)?),
            // Only with the job itself.
            JobState::Cancelled if client.job(job).await?.cancelled.is_some() => Ok(()),
            _ => Err(Error::NotPreloaded(unpacked.explanation)),
        }
    }

    async fn unpacker(&self, client: &Client, job: JobId) -> Result<JobSpec> {
        let patience = (PATIENCE_VARIABLE, self.patience.as_millis().to_string());
        let mut spec = JobSpec {
            env: Some([patience].into_iter().collect()),
            name: Some("preload".into()),
            apps: vec![App { argv: UNPACK.map(Into::into).into(), ..App::default() }],
            cwd: Some("/".into()),
            io: Io { stdin: Stdin::All, ..Io::default() },
            parent: Some(job),
            beside: true,
            ..JobSpec::default()
        };
        if self.to_all_nodes {
            let nodes = all_pages(async |after| {
                let query = NodeQuery { state: Some(NodeState::Up), after, limit: None };
                client.nodes(&query).await.map(|page| (page.nodes, page.next))
            });
            let nodes = nodes.await?.into_iter();
            spec.plan.hosts = nodes.map(|node| Host::new(node.spec.name, None)).collect();
        }
        Ok(spec)
    }
}

/// Standard input, which fails if it pauses for this long.
struct Impatient(Option<Timespec>);

impl io::Read for Impatient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match poll(&mut [PollFd::from_borrowed_fd(stdin(), PollFlags::IN)], self.0.as_ref())? {
            0 => Err(io::Error::new(io::ErrorKind::TimedOut, "the client has stopped sending")),
            _ => Ok(rustix::io::read(stdin(), buffer)?),
        }
    }
}

/// `forte unpack`: one rank of the job beside.
pub fn unpack() -> ExitCode {
    let patience = std::env::var(PATIENCE_VARIABLE).ok().and_then(|text| text.parse().ok());
    let input = Impatient(patience.and_then(|it| Duration::from_millis(it).try_into().ok()));
    let Err(error) = preload::unpack(BufReader::new(input)) else { return ExitCode::SUCCESS };
    say(format!("node {}: {error}", std::env::var("FORTE_NODE").unwrap_or_else(|_| host_name())));
    OWN_FAILURE.into()
}
