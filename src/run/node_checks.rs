//! What a standalone run checks once it knows its nodes, lest its job be smaller than was meant.

use forte_statemachine::{
    JobSpec,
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
    let mut first_short = None;
    for node in nodes {
        if let Some((counted, workers)) = client.counted_here {
            check_count(node, counted, workers)?;
        }
        first_short = first_short.or_else(|| shortage(spec, declared, node));
    }
    first_short.filter(|_| !client.quiet).into_iter().for_each(say);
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

/// Says so if a program without a size leaves some of a node's stated slots empty.
fn shortage(spec: &JobSpec, declared: &[DeclaredNode], node: &NodeSpec) -> Option<String> {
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
            format!(
                "the job has fewer ranks than slots: {} has {} slots, but {resource} for only \
                 {ranks} ranks; give -n to choose the size",
                node.name, node.slots
            )
        })
    })
}
