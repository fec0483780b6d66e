//! What a PMIx client is told about a job and its ranks.

use std::{collections::HashMap, ops::Range, os::unix::ffi::OsStrExt, path::Path};

use forte_statemachine::Rank;

use super::codec::{Value, Writer};
use crate::pmi::{
    environment::{Locality, Machine, Variables},
    world::View,
};

/// In a larger job, a client hears at first only of the ranks on its own node, and asks about the
/// others as it needs to.
const MAX_RANKS_LISTED: u32 = 1024;

/// Writes the job's namespace, and then its entries and its ranks'.
pub(super) fn write_job(out: &mut Writer, view: &View, machine: &Machine) {
    let View { world, local } = view;
    out.one().text(world.namespace().as_bytes());
    write_job_entries(out, view);
    if let Some(leader) = local.first() {
        let peers: Vec<_> = local.iter().map(|rank| rank.to_string()).collect();
        out.entry("pmix.lpeers", &Value::text(peers.join(",")))
            .entry("pmix.lldr", &Value::Rank(leader.0))
            .entry("pmix.local.size", &Value::U32(local.len()))
            .entry("pmix.node.size", &Value::U32(local.len()));
    }
    let listed = if world.size() <= MAX_RANKS_LISTED { &world.ranks() } else { local };
    for rank in listed.iter() {
        let mut entries = out.nested();
        write_rank_entries(entries.one().u32(rank.0), view, rank, machine);
        out.entry("pmix.pblob", &Value::Binary(entries.finish()));
    }
}

pub(super) fn write_job_entries(out: &mut Writer, view: &View) {
    let world = &view.world;
    let list = |number: fn(&Range<u32>) -> u32| {
        let numbers: Vec<_> = world.apps.iter().map(|app| number(app).to_string()).collect();
        Value::text(numbers.join(" "))
    };
    out.entry("pmix.job.size", &Value::U32(world.size()))
        .entry("pmix.univ.size", &Value::U32(world.universe))
        .entry("pmix.max.size", &Value::U32(world.universe))
        .entry("pmix.num.nodes", &Value::U32(world.layout.nodes))
        .entry("pmix.job.napps", &Value::U32(world.apps.len() as u32))
        .entry("pmix.anlmap", &Value::text(world.layout.process_mapping()))
        .entry("OMPI_APP_SIZES", &list(|app| app.end - app.start))
        .entry("OMPI_FIRST_RANKS", &list(|app| app.start));
}

pub(super) fn write_rank_entries(out: &mut Writer, view: &View, rank: Rank, machine: &Machine) {
    out.entry("pmix.appnum", &Value::U32(view.world.app_of(rank)))
        .entry("pmix.nodeid", &Value::U32(view.world.layout.node_of(rank)));
    if let Some(position) = view.local.position(rank).and_then(|it| it.try_into().ok()) {
        out.entry("pmix.lrank", &Value::U16(position)).entry("pmix.nrank", &Value::U16(position));
        write_hostname(out, machine);
    }
}

pub(super) fn write_hostname(out: &mut Writer, machine: &Machine) {
    out.entry("pmix.hname", &Value::text(&*machine.hostname));
}

/// Tells Open MPI 5 the command line that Open MPI 4 reads from its variables. All ranks get the
/// same entries, so a job of several programs goes without.
pub(super) fn write_command(out: &mut Writer, view: &View, provided: &Variables) {
    let value = |name: &str| provided.iter().find(|it| it.0 == name).map(|it| it.1.as_bytes());
    if let Some(program) = value("OMPI_COMMAND").filter(|_| view.world.apps.len() == 1) {
        let line = [program, value("OMPI_ARGV").unwrap_or_default()].join(&b' ');
        out.entry("pmix.app.argv", &Value::text(line));
    }
}

/// Writes what only the job's own ranks on this node need to know.
pub(super) fn write_surroundings(
    out: &mut Writer,
    machine: &Machine,
    files: &Path,
    localities: &HashMap<Rank, Locality>,
) {
    for (rank, Locality { cpus, objects }) in localities {
        let mut entries = out.nested();
        entries.one().u32(rank.0).entry("pmix.locstr", &Value::text(&**objects));
        entries.entry("pmix.cpuset", &Value::text(format!("hwloc:{cpus}")));
        out.entry("pmix.pblob", &Value::Binary(entries.finish()));
    }
    let files = Value::text(files.as_os_str().as_bytes());
    out.entry("pmix.tmpdir", &files)
        .entry("pmix.nsdir", &files)
        .entry("pmix.tdir.rmclean", &Value::Bool(true));
    if machine.crowded {
        out.entry("pmix.ndosub", &Value::Bool(true));
    }
}
