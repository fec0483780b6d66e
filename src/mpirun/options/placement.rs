//! The options that choose hosts, and map, rank and bind.

use std::path::Path;

use forte_launcher::resources::{read_fault_groups, read_hostfile, read_rankfile};
use forte_statemachine::placement::{
    BindTo, DeclaredNode, GPU, Level, MapBy, Mapper, PolicyError, RankBy, SlotList, hostlist,
};

use super::{Applied, BadValue, Draft, Opt, Values, count, expected, opt, set};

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
        d.hosts.resources.extend([resource(v)?]);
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
        d.program.policy.resources.extend([resource(v)?]);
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
        return Err(forte_statemachine::placement::InputError::TooManyHosts.into());
    }
    hosts.extend(more);
    Ok(())
}

fn resource(values: Values) -> Result<(String, u32), BadValue> {
    let text = values.text()?;
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let pair = pair.and_then(|(name, count)| Some((name.to_ascii_lowercase(), count.parse().ok()?)));
    pair.ok_or_else(|| expected(text, "a name and a number, as in gpu=4"))
}

fn unknown(word: &str, kind: &'static str, choices: &'static str) -> BadValue {
    PolicyError::Unknown { word: word.into(), kind, choices }.into()
}

/// The words of a policy. Open MPI 4 separates modifiers by commas, which lists also have.
fn words(policy: &str) -> impl Iterator<Item = &str> {
    policy.split(':').flat_map(|part| {
        let lower = part.to_ascii_lowercase();
        let is_list = lower.starts_with("pe-list=") || lower.starts_with("file=");
        part.split(move |letter| letter == ',' && !is_list)
    })
}

fn map_by(draft: &mut Draft, text: &str) -> Applied {
    let mut words = words(text).peekable();
    let policy = &mut draft.program.policy;
    // In `:OVERSUBSCRIBE` and `pe-list=0,1` there are only modifiers.
    let first = words.next_if(|word| !word.contains('=')).unwrap_or("").to_ascii_lowercase();
    if !first.is_empty() {
        (policy.mapper, policy.map_by, policy.per_resource, policy.span) = (None, None, None, false);
    }
    match first.as_str() {
        "" => {}
        "ppr" => {
            let (each, object) = (words.next().zip(words.next()))
                .ok_or_else(|| expected(text, "complete; write ppr:2:node or ppr:1:package"))?;
            (policy.per_resource, policy.map_by) = (Some(count(each)?), Some(object.parse()?));
        }
        word => match word.parse() {
            Ok(mapper) => policy.mapper = Some(mapper),
            Err(_) => policy.map_by = Some(word.parse()?),
        },
    }
    for word in words.filter(|word| !word.is_empty()) {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        let plan = &mut draft.spec.plan;
        match (name.to_ascii_lowercase().as_str(), policy.mapper) {
            ("pe", _) => policy.cpus_per_rank = Some(count(value)?),
            ("pe-list", _) => policy.cpu_list = Some(value.parse()?),
            ("file", Some(Mapper::Rankfile)) => plan.rankfile = read_rankfile(Path::new(value))?,
            ("file", Some(Mapper::Sequential)) => {
                let entries = read_hostfile(Path::new(value))?;
                plan.sequence = entries.into_iter().map(|entry| entry.host.name).collect();
            }
            _ => match word.to_ascii_lowercase().as_str() {
                "span" => policy.span = true,
                "ordered" => policy.ordered = true,
                "oversubscribe" => plan.oversubscribe = Some(true),
                "nooversubscribe" => plan.oversubscribe = Some(false),
                "hwtcpus" => plan.hwthreads = true,
                "corecpus" => plan.hwthreads = false,
                "nolocal" => draft.hosts.no_local = true,
                // Child jobs always inherit the plan.
                "inherit" => {}
                _ => {
                    let choices = "PE=N, SPAN, OVERSUBSCRIBE, NOOVERSUBSCRIBE, NOLOCAL, HWTCPUS, \
                                   CORECPUS, ORDERED, and FILE=FILE after seq or rankfile";
                    return Err(unknown(word, "mapping modifier", choices));
                }
            },
        }
    }
    Ok(())
}

fn bind_to(draft: &mut Draft, text: &str) -> Applied {
    let policy = &mut draft.program.policy;
    let mut words = words(text);
    match words.next().unwrap_or("").to_ascii_lowercase().as_str() {
        "" => {}
        "cpu-list" | "cpulist" => policy.bind_to = Some(BindTo::Object(Level::Core)),
        object => policy.bind_to = Some(object.parse()?),
    }
    for word in words {
        match word.to_ascii_lowercase().as_str() {
            "overload-allowed" | "overload" | "oversubscribe-allowed" => policy.overload = true,
            "no-overload" => policy.overload = false,
            "if-supported" => policy.if_supported = true,
            "ordered" => policy.ordered = true,
            "report" => draft.client.display.bindings = true,
            // Hydra's core:2.
            digits if digits.parse::<u32>().is_ok() => policy.cpus_per_rank = Some(count(digits)?),
            _ => {
                let choices = "overload-allowed, no-overload, if-supported, ordered, report";
                return Err(unknown(word, "binding modifier", choices));
            }
        }
    }
    Ok(())
}
