//! PMI-1, the line protocol that MPICH speaks over an inherited socket.
//!
//! Version 1.2 adds barriers among groups of ranks, which MPICH 5 needs for MPI sessions.

mod shared_memory;
mod wire;

use std::{collections::BTreeMap, ffi::OsStr, os::unix::ffi::OsStrExt};

use bytes::Bytes;
use forte_statemachine::{OsText, Rank, RankSet, Span};

use self::wire::Command;
pub(super) use self::wire::{Parser, Request};
use super::{
    Notice,
    environment::{TOPOLOGY_KEY, TopologyFile},
    exchange::{Exchange, Operation, Outcome},
    message::{Answer, Call, Failure, Key, Meeting, Program, Published, Spawn},
    service::Step,
    world::View,
};

const MAX_KEY_BYTES: usize = 64;
const MAX_VALUE_BYTES: usize = 1024;

/// The reply that a waiting rank is owed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Owed {
    Barrier {
        tag: Option<u32>,
    },
    Get,
    Lookup,
    /// One that carries only a status, under this name.
    Status(&'static str),
}

impl Owed {
    pub fn reply(self, result: Result<Outcome, Failure>) -> Bytes {
        let name = match self {
            Self::Barrier { .. } => "barrier_out",
            Self::Get => "get_result",
            Self::Lookup => "lookup_result",
            Self::Status(name) => name,
        };
        match (self, result) {
            (Self::Barrier { tag: Some(tag) }, Err(failure)) => {
                line(name, format!("{} tag={tag}", refusal(&failure)))
            }
            (_, Err(failure)) => line(name, refusal(&failure)),
            (Self::Barrier { tag: Some(tag) }, _) => line(name, format!("rc=0 tag={tag}")),
            (_, Ok(Outcome::Value(value))) => line(name, [b"rc=0 value=", &*value].concat()),
            (_, Ok(Outcome::Answer(Answer::Found(found)))) => match found.first() {
                Some(listing)
                    if let Published::Text(port) = &listing.value
                        && !port.contains('\n') =>
                {
                    line(name, format!("rc=0 port={port}"))
                }
                _ => line(name, refusal(&Failure::NotFound)),
            },
            _ => line(name, "rc=0"),
        }
    }
}

fn line(name: &str, fields: impl AsRef<[u8]>) -> Bytes {
    [b"cmd=", name.as_bytes(), b" ", fields.as_ref(), b"\n"].concat().into()
}

fn refusal(failure: &Failure) -> String {
    format!("rc=-1 msg={}", failure.to_string().replace(char::is_whitespace, "_"))
}

/// Serves one request from `rank`.
pub(super) fn serve<T>(
    exchange: &mut Exchange<T>,
    topology: Option<&mut TopologyFile>,
    rank: Rank,
    request: &Request,
) -> Step<Owed> {
    let command = match request {
        Request::Line(command) => command,
        Request::Spawn(programs) => {
            let call = spawn(exchange.view().world.app_of(rank), programs);
            return wait(Owed::Status("spawn_result"), call.map(Operation::Call));
        }
    };
    let reply = |name, fields: &str| Step::Reply(line(name, format!("rc=0 {fields}").trim_end()));
    let world = &exchange.view().world;
    let service = || command.text("service").map(str::to_owned);
    match command.text("cmd").unwrap_or_default() {
        "init" => {
            let version = "pmi_version=1 pmi_subversion=2";
            if command.text("pmi_version") != Some("1") || !exchange.view().local.contains(rank) {
                let refusal = refusal(&Failure::Unsupported);
                return Step::Reply(line("response_to_init", format!("{refusal} {version}")));
            }
            exchange.initialize(rank);
            for path in shared_memory::named_after(exchange.view()) {
                exchange.notify(Notice::Cleanup(path));
            }
            reply("response_to_init", version)
        }
        "get_maxes" => {
            let maxes = format!("keylen_max={MAX_KEY_BYTES} vallen_max={MAX_VALUE_BYTES}");
            reply("maxes", &format!("kvsname_max=256 {maxes}"))
        }
        "get_appnum" => reply("appnum", &format!("appnum={}", world.app_of(rank))),
        "get_my_kvsname" => reply("my_kvsname", &format!("kvsname={}", world.namespace())),
        "get_universe_size" => reply("universe_size", &format!("size={}", world.universe)),
        "put" => Step::Reply(Owed::Status("put_result").reply(put(exchange, command))),
        "get" => get(exchange.view(), topology, command),
        "barrier_in" => barrier(exchange.view(), command),
        "publish_name" => {
            let port = command.text("port").map(|port| Published::Text(port.to_owned()));
            let call = |name| Call::Publish {
                by: exchange.view().publisher(rank),
                names: vec![name],
                once: false,
            };
            wait(Owed::Status("publish_result"), service().zip(port).map(call).map(Operation::Call))
        }
        "lookup_name" => {
            let call = |name| Call::Lookup { names: vec![name], patience: Span::ZERO };
            wait(Owed::Lookup, service().map(call).map(Operation::Call))
        }
        "unpublish_name" => {
            let call = |name| Operation::Call(Call::Unpublish(vec![name]));
            wait(Owed::Status("unpublish_result"), service().map(call))
        }
        "finalize" => {
            exchange.notify(Notice::Finalized(rank));
            reply("finalize_ack", "")
        }
        "abort" => {
            let message = command.field("message").cloned().unwrap_or_default();
            exchange.abort(rank, command.number("exitcode").unwrap_or(1), &message);
            Step::Silent
        }
        _ => Step::Reply(line("error", refusal(&Failure::Unsupported))),
    }
}

/// Starts an operation, or refuses a request that did not describe one.
fn wait(owed: Owed, operation: Option<Operation>) -> Step<Owed> {
    match operation {
        Some(operation) => Step::Wait(operation, owed),
        None => Step::Reply(owed.reply(Err(Failure::Invalid))),
    }
}

fn put<T>(exchange: &mut Exchange<T>, command: &Command) -> Result<Outcome, Failure> {
    let (key, value) = command.field("key").zip(command.field("value")).ok_or(Failure::Invalid)?;
    if key.len() > MAX_KEY_BYTES || value.len() > MAX_VALUE_BYTES {
        return Err(Failure::TooLarge);
    }
    if let Some(path) = command.text("value").and_then(shared_memory::announced_in) {
        exchange.notify(Notice::Cleanup(path));
    }
    exchange.put(Key::Named(key.clone()), value.clone(), value.clone())?;
    Ok(Outcome::Answer(Answer::Done))
}

fn get(view: &View, topology: Option<&mut TopologyFile>, command: &Command) -> Step<Owed> {
    let world = &view.world;
    let name = command.text("key").unwrap_or_default();
    let inherited = world.inherited.get(name);
    let value = match name {
        // Without it, MPICH exchanges host names instead.
        "PMI_process_mapping" => {
            Some(world.layout.process_mapping()).filter(|it| it.len() < MAX_VALUE_BYTES)
        }
        TOPOLOGY_KEY => topology.and_then(TopologyFile::path),
        _ if inherited.is_some() => inherited.cloned(),
        _ if name.starts_with("PMI_") => None,
        _ => {
            let key = command.field("key").cloned().map(Key::Named);
            let get = |key| Operation::Get { run: world.run, key, patient: false };
            return wait(Owed::Get, key.map(get));
        }
    };
    let value = value.map(|value| Outcome::Value(value.into()));
    Step::Reply(Owed::Get.reply(value.ok_or(Failure::NotFound)))
}

/// A group is `WORLD`, `NODE` or a list of ranks, with a tag after a colon.
fn barrier(view: &View, command: &Command) -> Step<Owed> {
    let Some(group) = command.text("group") else {
        return Step::Wait(Operation::Fence, Owed::Barrier { tag: None });
    };
    let (members, tag) = group.split_once(':').unwrap_or((group, "0"));
    let owed = Owed::Barrier { tag: tag.parse().ok() };
    let ranks = match members {
        // Threads may enter tagged barriers in any order, so those cannot be numbered.
        "WORLD" if tag == "0" => return Step::Wait(Operation::Fence, owed),
        "WORLD" => Some(view.world.ranks()),
        "NODE" => Some(view.local.clone()),
        list => list.split(',').map(|rank| rank.parse::<Rank>().ok()).collect(),
    };
    let ranks = ranks.filter(|ranks: &RankSet| ranks.is_subset(&view.world.ranks()));
    let meeting = |ranks| Meeting::new(tag.as_bytes(), [(view.world.run, ranks)].into());
    wait(owed, ranks.map(meeting).map(Operation::Meet))
}

fn spawn(app: u32, commands: &[Command]) -> Option<Call> {
    let os_text = |bytes: &Bytes| OsText::from(OsStr::from_bytes(bytes).to_owned());
    let text = |bytes: &Bytes| String::from_utf8(bytes.to_vec()).ok();
    let mut spawn = Spawn { app, ..Spawn::default() };
    for command in commands {
        let argv = [command.field("execname")?].into_iter().chain(command.numbered("arg"));
        let mut info = BTreeMap::new();
        for (key, value) in command.numbered("info_key_").zip(command.numbered("info_val_")) {
            info.insert(text(key)?, os_text(value));
        }
        for (key, value) in command.numbered("preput_key_").zip(command.numbered("preput_val_")) {
            spawn.keys.insert(text(key)?, text(value)?);
        }
        let (argv, procs) = (argv.map(os_text).collect(), command.number("nprocs")?);
        spawn.programs.push(Program { argv, procs, env: Vec::new(), info });
    }
    Some(Call::Spawn(spawn))
}
