//! The options that choose hosts, and map, rank and bind.

use std::path::Path;

use forte_launcher::resources::{read_fault_groups, read_hostfile, read_rankfile};
use forte_statemachine::placement::{
    DeclaredNode, GPU, InputError, Level, MapBy, Mapper, RankBy, SlotList, hostlist,
};

use super::{Applied, BadValue, Draft, Opt, Values, expected, opt, set};

#[rustfmt::skip]
pub const HOSTS: &[Opt] = &[
    opt("host H", "LIST", "This program's hosts, as in a,b:4,node[01-64]:8\nA name alone has one slot, and NAME:* all of them",
        |d, v| list(&mut d.program.listed, v, Some(1))),
    opt("hostfile machinefile", "FILE", "Hosts, one a line: \"a slots=4 max_slots=8\" or \"a:4\"",
        |d, v| file(&mut d.program.filed, v)),
    opt("hosts hostlist", "LIST", "Hosts that take blocks of ranks in turn, as under Hydra",
        |d, v| list(&mut d.hosts.hydra, v, None)),
    opt("f", "FILE", "The same, from a hostfile", |d, v| file(&mut d.hosts.hydra, v)),
    opt("add-host", "LIST", "Hosts on top of the job's others", |d, v| list(&mut d.hosts.added, v, Some(1))),
    opt("add-hostfile", "FILE", "The same, from a hostfile", |d, v| file(&mut d.hosts.added, v)),
    opt("default-hostfile", "FILE", "The hostfile to use if no hosts are named",
        |d, v| set(&mut d.hosts.default_file, v.path()?)),
    opt("nolocal", "", "Run no rank on this machine", |d, _| set(&mut d.hosts.no_local, true)),
    opt("oversubscribe", "", "Allow more ranks on a node than it has slots",
        |d, _| set(&mut d.spec.plan.oversubscribe, true)),
    opt("nooversubscribe", "", "Refuse that, even with no hosts named",
        |d, _| set(&mut d.spec.plan.oversubscribe, false)),
    opt("use-hwthread-cpus", "", "Count hardware threads, not cores, as CPUs and slots",
        |d, _| set(&mut d.spec.plan.hwthreads, true)),
    opt("resource", "NAME=N", "Declare that each host has N devices, as in gpu=4", |d, v| {
        d.hosts.resources.extend([resource_count(v.text()?)?]);
        Ok(())
    }),
];

#[rustfmt::skip]
pub const MAPPING: &[Opt] = &[
    opt("map-by mapby", "POLICY",
        "slot, node, an OBJECT, ppr:N:OBJECT, seq, rankfile or\npe-list=CORES, then :PE=N, :SPAN, :OVERSUBSCRIBE, :NOLOCAL,\n\
         :HWTCPUS, :ORDERED or :FILE=FILE. An OBJECT is board, package,\nnuma, l3cache, l2cache, l1cache, core or hwthread",
        |d, v| map_by(d, v.text()?)),
    opt("rank-by rankby", "ORDER", "slot, node, fill, span or an OBJECT",
        |d, v| set(&mut d.program.policy.rank_by, v.text()?.parse::<RankBy>()?)),
    opt("bind-to bindto binding", "OBJECT|none", "What to bind ranks to, then :overload-allowed or :if-supported",
        |d, v| bind_to(d, v.text()?)),
    opt("mapper", "NAME", "round_robin, per_resource, balanced, sequential, rankfile or\nresilient [default: the first that the options call for]",
        |d, v| set(&mut d.program.policy.mapper, v.text()?.parse::<Mapper>()?)),
    opt("npernode N", "N", "Put N ranks on each node",
        |d, v| set(&mut d.program.counted, (v.count()?, MapBy::Node))),
    opt("ppn perhost", "N", "Give the hosts N ranks each in turn, as under Hydra",
        |d, v| set(&mut d.program.counted, (v.count()?, MapBy::Block))),
    opt("cpus-per-rank cpus-per-proc", "N", "Bind each rank to N cores",
        |d, v| set(&mut d.program.policy.cpus_per_rank, v.count()?)),
    opt("stride", "N", "The step between those cores",
        |d, v| set(&mut d.program.policy.stride, v.count()?)),
    opt("cpu-set cpu-list slot-list", "CORES", "Bind ranks to these cores, as in 0,2-3 or PACKAGE:CORES",
        |d, v| set(&mut d.program.policy.cpu_list, v.text()?.parse::<SlotList>()?)),
    opt("rankfile rf", "FILE", "Place ranks by lines such as \"rank 0=a slot=1:0-2\"",
        |d, v| set(&mut d.spec.plan.rankfile, read_rankfile(&v.path()?)?)),
    opt("fault-groups", "FILE", "Spread ranks over groups of hosts that fail together, one a line",
        |d, v| set(&mut d.spec.plan.fault_groups, read_fault_groups(&v.path()?)?)),
    opt("gpus-per-rank gpus-per-proc", "N", "Give each rank N GPUs of its own", |d, v| {
        d.program.policy.resources.insert(GPU.into(), v.number()?);
        Ok(())
    }),
    opt("resource-per-rank", "NAME=N", "Give each rank N devices of another kind", |d, v| {
        d.program.policy.resources.extend([resource_count(v.text()?)?]);
        Ok(())
    }),
];

#[rustfmt::skip]
pub const SHORTHANDS: &[Opt] = &[
    opt("byslot", "", "--map-by slot", |d, _| map_by(d, "slot")),
    opt("bynode", "", "--map-by node", |d, _| map_by(d, "node")),
    opt("byboard", "", "--map-by board", |d, _| map_by(d, "board")),
    opt("bysocket", "", "--map-by package", |d, _| map_by(d, "package")),
    opt("bycore", "", "--map-by core", |d, _| map_by(d, "core")),
    opt("loadbalance", "", "--mapper balanced", |d, _| map_by(d, "balanced")),
    opt("pernode", "", "--map-by ppr:1:node", |d, _| set(&mut d.program.counted, (1, MapBy::Node))),
    opt("nperboard", "N", "--map-by ppr:N:board",
        |d, v| set(&mut d.program.counted, (v.count()?, MapBy::Object(Level::Board)))),
    opt("npersocket", "N", "--map-by ppr:N:package",
        |d, v| set(&mut d.program.counted, (v.count()?, MapBy::Object(Level::Package)))),
    opt("ppr", "N:OBJECT", "--map-by ppr:N:OBJECT", |d, v| map_by(d, &format!("ppr:{}", v.text()?))),
    opt("bind-to-none", "", "--bind-to none", |d, _| bind_to(d, "none")),
    opt("bind-to-socket", "", "--bind-to package", |d, _| bind_to(d, "package")),
    opt("bind-to-core", "", "--bind-to core", |d, _| bind_to(d, "core")),
];

fn list(hosts: &mut Vec<DeclaredNode>, values: Values, bare_slots: Option<u32>) -> Applied {
    let entries = hostlist::entries(values.text()?, bare_slots)?;
    if entries.is_empty() {
        return Err(expected(values.raw(), "a list of hosts"));
    }
    extend(hosts, entries)
}

fn file(hosts: &mut Vec<DeclaredNode>, values: Values) -> Applied {
    extend(hosts, read_hostfile(&values.path()?)?)
}

fn extend(hosts: &mut Vec<DeclaredNode>, more: Vec<DeclaredNode>) -> Applied {
    if hosts.len() + more.len() > hostlist::MAX_HOSTS {
        return Err(InputError::TooManyHosts.into());
    }
    hosts.extend(more);
    Ok(())
}

/// Reads `NAME=N`.
pub fn resource_count(text: &str) -> Result<(String, u32), BadValue> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let pair =
        pair.and_then(|(name, count)| Some((name.to_ascii_lowercase(), count.parse().ok()?)));
    pair.ok_or_else(|| expected(text, "a name and a number, as in gpu=4"))
}

fn map_by(draft: &mut Draft, text: &str) -> Applied {
    let modifiers = draft.program.policy.set_map_by(text)?;
    let plan = &mut draft.spec.plan;
    modifiers.apply_to(plan);
    draft.hosts.no_local |= modifiers.no_local;
    match modifiers.file.as_ref().map(Path::new) {
        Some(path) if draft.program.policy.mapper == Some(Mapper::Rankfile) => {
            plan.rankfile = read_rankfile(path)?;
        }
        Some(path) => {
            plan.sequence = read_hostfile(path)?.into_iter().map(|entry| entry.host.name).collect();
        }
        None => {}
    }
    Ok(())
}

fn bind_to(draft: &mut Draft, text: &str) -> Applied {
    draft.client.display.bindings |= draft.program.policy.set_bind_to(text)?;
    Ok(())
}
