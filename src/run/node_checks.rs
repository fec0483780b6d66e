//! What a standalone run checks once it knows its nodes, lest its job be smaller than was meant.

use std::collections::BTreeMap;

use forte_statemachine::{
    App, JobSpec, NodeName,
    placement::{DeclaredNode, GPU, NodeSpec},
};

use crate::{
    error::{Result, say},
    mpirun::{Counted, Invocation},
    torchrun::TorchrunError,
};

/// Refuses the job or says why it is smaller, given what the nodes have turned out to hold.
pub fn check<'a>(invocation: &Invocation, nodes: impl Iterator<Item = &'a NodeSpec>) -> Result<()> {
    let Invocation { spec, nodes: declared, client, .. } = invocation;
    let mut named = BTreeMap::new();
    for host in &spec.plan.hosts {
        let slots: &mut u32 = named.entry(&host.name).or_default();
        *slots = slots.saturating_add(host.slots.unwrap_or(0));
    }
    let mut shortage = None;
    for node in nodes {
        if let Some((counted, workers)) = client.counted_here {
            check_count(node, counted, workers)?;
        }
        shortage = shortage.or_else(|| slot_shortage(spec, node, &named));
        shortage = shortage.or_else(|| device_shortage(spec, declared, node));
    }
    if let Some(cause) = shortage.filter(|_| !client.quiet) {
        say(format!("the job has fewer ranks than slots: {cause}; give -n to choose its size"));
    }
    Ok(())
}

fn check_count(node: &NodeSpec, counted: Counted, workers: u32) -> Result<(), TorchrunError> {
    let (what, there) = match counted {
        Counted::Gpus => ("GPUs", Some(node.resources.get(GPU).copied().unwrap_or(0))),
        Counted::Cpus => ("CPUs", node.thread_slots),
    };
    match there.filter(|&there| there != workers) {
        Some(there) => {
            Err(TorchrunError::UnlikeNode { node: node.name.clone(), what, there, here: workers })
        }
        None => Ok(()),
    }
}

/// Says so if a job without a size names more slots on a node than its allocation has there.
fn slot_shortage(
    spec: &JobSpec,
    node: &NodeSpec,
    named: &BTreeMap<&NodeName, u32>,
) -> Option<String> {
    let counts_slots =
        |app: &App| app.procs.is_none() && spec.plan.policy_of(&app.plan).per_resource.is_none();
    let named = named.get(&node.name).filter(|&&named| named > node.slots && !node.elastic)?;
    spec.apps.iter().any(counts_slots).then(|| {
        format!("{} is listed with {named} slots, but was granted {}", node.name, node.slots)
    })
}

/// Says so if a program without a size has too few devices for a node's stated slots.
fn device_shortage(spec: &JobSpec, declared: &[DeclaredNode], node: &NodeSpec) -> Option<String> {
    let unsized_apps = spec.apps.iter().filter(|app| app.procs.is_none());
    let policies = unsized_apps.map(|app| spec.plan.policy_of(&app.plan));
    let mut needs = policies.filter(|it| it.per_resource.is_none()).flat_map(|it| &it.resources);
    needs.find_map(|(resource, &each)| {
        let devices = node.resources.get(resource).copied().unwrap_or(0);
        let ranks = devices.checked_div(each).filter(|&ranks| ranks < node.slots)?;
        // A slot for each core is no wish for so many ranks, but a node with none is a surprise.
        let has_stated = |it: &DeclaredNode| it.host.name == node.name && it.host.slots.is_some();
        let is_unused = ranks == 0 && declared.len() > 1;
        (is_unused || ranks > 0 && declared.iter().any(has_stated)).then(|| {
            format!("{} has {} slots, but {resource} for only {ranks} ranks", node.name, node.slots)
        })
    })
}
