//! Showing where a job's ranks go: `--dry-run`, `--display-map` and `--report-bindings`.

use std::io::{self, BufWriter, Write};

use forte_api::MappedRank;
use forte_launcher::resources;
use forte_statemachine::{
    CpuSet, NodeState, Rank,
    placement::{self, Candidate, NodeShare, NodeSpec, Placement, Usage, hostlist},
};
use serde::{Serialize, Serializer};

use crate::{
    command::block_on,
    context::{print, print_to_stderr},
    error::{Error, Result},
    mpirun::{Invocation, UsageError},
    nodes::all_nodes,
    table::{Table, or_dash, plain, plain_lines, plural},
};

/// Prints the map that the job would get, were its nodes idle.
pub fn dry_run(job: &Invocation) -> Result<()> {
    let nodes =
        if job.nodes.is_empty() { block_on(cluster_nodes(job))? } else { assumed_nodes(job) };
    let usage = &Usage::default();
    let nodes: Vec<_> = nodes.iter().map(|spec| Candidate { spec, usage }).collect();
    let placed = placement::place(&job.spec.request(None), &nodes).map_err(UsageError::from)?;
    if !job.client.context.json {
        return print(map_table(job, &placed));
    }
    // Streamed, since a million ranks are far larger as text than as a placement.
    let write = || {
        let mut stdout = BufWriter::new(io::stdout().lock());
        serde_json::to_writer(&mut stdout, &Map { mapper: placed.mapper, ranks: &placed })?;
        writeln!(stdout)?;
        stdout.flush()
    };
    write().map_err(Error::Output)
}

/// The job's own nodes, each taken to have `--topology`, or else this machine's hardware.
fn assumed_nodes(job: &Invocation) -> Vec<NodeSpec> {
    let hardware = match job.client.topology.clone() {
        Some(topology) => NodeSpec::with_hardware("localhost".into(), topology, None),
        None => resources::this_machine("localhost".into(), true),
    };
    job.nodes.iter().map(|node| node.describe(hardware.clone())).collect()
}

async fn cluster_nodes(job: &Invocation) -> Result<Vec<NodeSpec>> {
    let (client, mut nodes) = (job.client.context.client()?, Vec::new());
    for node in all_nodes(&client, Some(NodeState::Up)).await? {
        // A list leaves out the hardware, which takes a request for each node.
        let whole =
            if job.needs_hardware { client.node(node.spec.name.as_str()).await? } else { node };
        nodes.push(whole.spec);
    }
    Ok(nodes)
}

/// Writes to stderr what the options asked to see of a job that has been mapped.
pub fn show_map(job: &Invocation, placed: &Placement) {
    let display = job.client.display;
    let mut text = String::new();
    if display.allocation {
        text += &allocation_table(job, placed);
    }
    if display.map {
        text += &map_table(job, placed);
    }
    for MappedRank { rank, node, cpus, .. } in seats(placed).filter(|_| display.bindings) {
        let to = cpus.map(CpuSet::from_iter).map_or("not bound".into(), |cpus| {
            format!("bound to {} {cpus}", plural("CPU", cpus.len() as usize))
        });
        text += &plain_lines(&format!("forte: rank {rank} on {node} is {to}"));
        text.push('\n');
    }
    print_to_stderr(text);
}

#[derive(Serialize)]
struct Map<'a> {
    mapper: placement::Mapper,
    #[serde(serialize_with = "each_seat")]
    ranks: &'a Placement,
}

fn each_seat<S: Serializer>(placed: &Placement, to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(seats(placed))
}

/// Every rank, in order.
fn seats(placed: &Placement) -> impl Iterator<Item = MappedRank> {
    let mut ranks: Vec<(Rank, u32, &NodeShare)> = (placed.shares.iter())
        .flat_map(|share| {
            share.ranks.iter().zip(0..).map(move |(rank, local)| (rank, local, share))
        })
        .collect();
    ranks.sort_unstable_by_key(|&(rank, ..)| rank);
    ranks.into_iter().map(|(rank, local_rank, share)| MappedRank {
        rank,
        app: placed.app_of(rank).unwrap_or(0),
        node: share.node.clone(),
        local_rank,
        node_rank: share.node_rank(local_rank),
        cpus: share.cpus(local_rank).map(|cpus| cpus.iter().collect()),
        devices: share
            .devices(local_rank)
            .map(|(name, ids)| (name.into(), ids.iter().collect()))
            .collect(),
    })
}

fn map_table(job: &Invocation, placed: &Placement) -> String {
    let mut table = Table::new(["RANK", "NODE", "LOCAL", "CPUS", "DEVICES", "PROGRAM"]);
    for MappedRank { rank, app, node, local_rank, cpus, devices, .. } in seats(placed) {
        let devices =
            devices.into_iter().map(|(name, ids)| format!("{name}:{}", CpuSet::from_iter(ids)));
        let devices = or_dash(devices.reduce(|all, next| format!("{all} {next}")));
        let program = or_dash(job.spec.apps.get(app).and_then(|app| app.argv.first()));
        let cpus = cpus.map_or("any".into(), |cpus| CpuSet::from_iter(cpus).to_string());
        table.row([&rank, &node, &local_rank, &cpus, &devices, &program]);
    }
    let nodes = |oversubscribed_only: bool| {
        let shares =
            placed.shares.iter().filter(|share| share.oversubscribed || !oversubscribed_only);
        plain(&hostlist::compress(shares.map(|share| &share.node)))
    };
    let (size, mapper) = (placed.size(), placed.mapper);
    let ranks = plural("rank", size as usize);
    let mut text = format!("{size} {ranks} on {}, placed by {mapper}\n", nodes(false));
    if placed.shares.iter().any(|share| share.oversubscribed) {
        text += &format!("Oversubscribed: {}\n", nodes(true));
    }
    text + &table.to_string()
}

/// The hosts that were named, or on a cluster those that the job got.
fn allocation_table(job: &Invocation, placed: &Placement) -> String {
    let mut table = Table::new(["NODE", "SLOTS", "MAX_SLOTS"]);
    for host in job.nodes.iter().map(|node| &node.host) {
        let slots = host.slots.map_or("all".into(), |slots| slots.to_string());
        table.row([&host.name, &slots, &or_dash(host.max_slots)]);
    }
    for share in placed.shares.iter().filter(|_| job.nodes.is_empty()) {
        table.row([&share.node, &share.ranks.len(), &"-"]);
    }
    table.to_string()
}
