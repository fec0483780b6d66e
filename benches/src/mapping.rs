//! Mapping very large jobs: time against the number of ranks, and memory.

use std::{
    hint::black_box,
    io::{self, Read},
    process::Stdio,
    sync::Arc,
    time::Instant,
};

use forte_statemachine::placement::{
    AppPlan, Candidate, NodeSpec, Plan, Request, Topology, Usage, place,
};

use crate::harness::{Bench, Result, heading, largest, median, milliseconds, row};

const NODES: u32 = 10_000;
const TOPOLOGY: &str = "package:2 numa:2 core:50 pu:2";
const POLICIES: [&str; 7] =
    ["core", "slot", "node", "package:SPAN", "ppr:50:package", "slot:PE=2", "resilient"];

pub fn compare(bench: &Bench) -> Result<()> {
    let topology = Arc::new(TOPOLOGY.parse::<Topology>()?);
    let node = |number| NodeSpec {
        topology: Some(Arc::clone(&topology)),
        ..NodeSpec::new(format!("node{number}"), 100)
    };
    let (specs, usage) = (Vec::from_iter((1..=NODES).map(node)), &Usage::default());
    let nodes: Vec<_> = specs.iter().map(|spec| Candidate { spec, usage }).collect();

    heading(
        "Mapping and binding on 10,000 nodes, and the memory of a dry run with a million ranks",
        &["--map-by", "4 ranks", "250,000", "500,000", "1,000,000", "Memory"],
    );
    for policy in POLICIES {
        let mut plan = Plan { bind_by_default: true, ..Plan::default() };
        plan.policy.set_map_by(policy)?;
        let mut cells = vec![policy.to_owned()];
        for ranks in [4, 250_000, 500_000, 1_000_000] {
            let app = AppPlan::default();
            let request = Request { plan: &plan, apps: vec![(Some(ranks), &app)], bookmark: None };
            let mut times = Vec::new();
            for _ in 0..5 {
                let start = Instant::now();
                black_box(place(&request, &nodes)?);
                times.push(start.elapsed());
            }
            cells.extend(median(&mut times).map(milliseconds));
        }
        cells.push(format!("{} MiB", dry_run_memory(bench, policy)?));
        row(cells);
    }
    Ok(())
}

/// The peak of the whole process, read while it waits to write the rest of its map.
fn dry_run_memory(bench: &Bench, policy: &str) -> Result<u64> {
    let options = format!("--dry-run --json --host node[1-{NODES}]:100 --map-by {policy}");
    let mut command = bench.forte(&format!("mpirun {options} -n 1000000 --topology"));
    let mut child = command.args([TOPOLOGY, "app"]).stdout(Stdio::piped()).spawn()?;
    let mut map = child.stdout.take().ok_or("no pipe")?;
    map.read_exact(&mut [0; 4096])?;
    let peak = largest(&[child.id()], "VmHWM:");
    io::copy(&mut map, &mut io::sink())?;
    if child.wait()?.success() { peak } else { Err("the dry run failed".into()) }
}
