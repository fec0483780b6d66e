//! PMIx requests for the name service and for child jobs, in the hub's terms.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use bytes::Bytes;
use forte_statemachine::{OsText, Span};

use super::{
    codec::Value,
    request::{App, Infos},
};
use crate::pmi::{
    environment::{Variables, is_stale},
    message::{Call, Failure, Program, Published, Publisher, Spawn},
};

/// How long a lookup waits when it asks to wait but sets no limit.
const DEFAULT_PATIENCE_SECS: u64 = 24 * 60 * 60;
const PERSIST_UNTIL_FIRST_READ: u64 = 1;

/// Spawn options, and the MPI info keys that Open MPI made them from.
const INFO_KEYS: [(&str, &str); 11] = [
    ("pmix.wdir", "wdir"),
    ("pmix.host", "host"),
    ("pmix.hostfile", "hostfile"),
    ("pmix.addhost", "add-host"),
    ("pmix.addhostfile", "add-hostfile"),
    ("pmix.prefix", "ompi_prefix"),
    ("pmix.mapper", "mapper"),
    ("pmix.ppr", "ppr"),
    ("pmix.mapby", "map_by"),
    ("pmix.rankby", "rank_by"),
    ("pmix.bindto", "bind_to"),
];

fn string(bytes: &Bytes) -> Result<String, Failure> {
    String::from_utf8(bytes.to_vec()).or(Err(Failure::Invalid))
}

fn os_text(bytes: &[u8]) -> OsText {
    OsStr::from_bytes(bytes).into()
}

pub(super) fn publish(by: Publisher, infos: &Infos) -> Result<Call, Failure> {
    let mut names = Vec::new();
    for info in infos.0.iter().filter(|info| !info.key.starts_with(b"pmix.")) {
        let value = match &info.value {
            Value::Text(text) => Published::Text(string(text)?),
            Value::Binary(bytes) => Published::Binary(bytes.clone()),
            _ => return Err(Failure::Unsupported),
        };
        names.push((string(&info.key)?, value));
    }
    let once = infos.number("pmix.persist") == Some(PERSIST_UNTIL_FIRST_READ);
    Ok(Call::Publish { by, names, once })
}

pub(super) fn lookup(names: &[Bytes], infos: &Infos) -> Result<Call, Failure> {
    let limit = infos.number("pmix.timeout").filter(|&seconds| seconds > 0);
    let seconds = limit.map_or(DEFAULT_PATIENCE_SECS, |it| it.min(DEFAULT_PATIENCE_SECS));
    let patience = if infos.is_set("pmix.wait") { Span::from_secs(seconds) } else { Span::ZERO };
    Ok(Call::Lookup { names: names.iter().map(string).collect::<Result<_, _>>()?, patience })
}

pub(super) fn unpublish(names: &[Bytes]) -> Result<Call, Failure> {
    if names.is_empty() {
        return Err(Failure::Unsupported);
    }
    names.iter().map(string).collect::<Result<_, _>>().map(Call::Unpublish)
}

/// Open MPI 4 hands on its own variables, of which those that we `provided` suit only the parent.
pub(super) fn spawn(app: u32, job: &Infos, apps: &[App], provided: &Variables) -> Call {
    let program = |app: &App| {
        let argv = [&app.command].into_iter().chain(app.argv.iter().skip(1));
        let argv = argv.map(|argument| os_text(argument)).collect();
        let mut program = Program { argv, procs: app.procs, ..Program::default() };
        for assignment in &app.env {
            if let Some(equals) = memchr::memchr(b'=', assignment) {
                let (name, value) = (&assignment[..equals], &assignment[equals + 1..]);
                program.env.push((os_text(name), os_text(value)));
            }
        }
        if !app.cwd.is_empty() {
            program.info.insert("wdir".into(), os_text(&app.cwd));
        }
        for info in job.0.iter().chain(&app.infos.0) {
            let known = INFO_KEYS.iter().find(|(key, _)| info.key == key);
            match (&info.value, known) {
                (Value::Text(text), Some(&(_, key))) => {
                    program.info.insert(key.into(), os_text(text));
                }
                (Value::Variable(name, value), _) if info.key == "pmix.envar.set" => {
                    program.env.push((os_text(name), os_text(value)));
                }
                _ => {}
            }
        }
        program.env.retain(|(name, value)| {
            !is_stale(name) && !provided.iter().any(|ours| ours.0 == **name && ours.1 == **value)
        });
        program
    };
    Call::Spawn(Spawn { app, programs: apps.iter().map(program).collect(), ..Spawn::default() })
}
