//! Which hosts a job has, from its options, an allocation, a default hostfile or this machine.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use forte_launcher::resources::{self, Allocation};
use forte_statemachine::{
    NodeName,
    placement::{DeclaredNode, Host, MapBy, Plan, hostfile, hostlist},
};

use super::{
    UsageError,
    draft::{Draft, Program},
};

/// The host options that hold for the whole job.
#[derive(Default)]
pub struct Options {
    /// From Hydra's `-f` and `-hosts`.
    pub hydra: Vec<DeclaredNode>,
    pub added: Vec<DeclaredNode>,
    pub default_file: Option<PathBuf>,
    pub no_local: bool,
    /// Run on this machine, whatever allocation, hostfile or cluster the environment names.
    pub only_here: bool,
    pub resources: BTreeMap<String, u32>,
}

/// Fills in the host lists of the job and its programs, and gives the nodes to start.
pub fn resolve(draft: &mut Draft, on_cluster: bool) -> Result<Vec<DeclaredNode>, UsageError> {
    let Draft { hosts: options, programs, spec, .. } = draft;
    if options.only_here {
        let host = Host::new(resources::host_name(), None);
        return Ok(vec![DeclaredNode { elastic: true, ..host.into() }]);
    }
    let plan = &mut spec.plan;
    let allocation = if on_cluster { None } else { Allocation::current()? };
    let is_hydra = follow_hydra(options, programs);

    // The programs' own lists, and their union, which a program without one gets.
    let mut own: Vec<_> = programs.iter().map(own_hosts).collect();
    let mut job = union(options, programs, &own);
    let one_hostfile = own.iter().filter(|hosts| !hosts.is_empty()).count() == 1
        && programs.iter().all(|program| program.listed.is_empty());
    if programs.len() == 1 || one_hostfile {
        own.iter_mut().for_each(Vec::clear);
    } else if (on_cluster || allocation.is_some()) && own.iter().any(Vec::is_empty) {
        job.clone_from(&options.hydra);
    }
    if job.is_empty() && !on_cluster {
        job = match &allocation {
            Some(Allocation { is_partial: true, .. })
                if programs.iter().any(|program| program.app.procs.is_none()) =>
            {
                return Err(UsageError::Conflict(
                    "Forte can use only the first part of a heterogeneous Slurm job; \
                     give -n or --host to run in that part",
                ));
            }
            _ => default_hosts(options, plan, allocation.as_ref())?,
        };
    }
    if job.is_empty() && !options.added.is_empty() {
        return Err(UsageError::Conflict("a cluster grows by `forte agent`, not by --add-host"));
    } else if on_cluster && !options.resources.is_empty() {
        return Err(UsageError::Conflict("a cluster's agents declare their own resources"));
    }
    for hosts in own.iter_mut().chain([&mut job]).filter(|hosts| !hosts.is_empty()) {
        hosts.extend(options.added.iter().cloned());
    }

    let mut nodes = Vec::new();
    let mut local = resources::host_name().into();
    if !on_cluster {
        let granted = allocation.iter().flat_map(|allocation| &allocation.nodes);
        let granted = BTreeSet::from_iter(granted.map(|node| node.host.name.clone()));
        let mut names = granted.iter().chain(job.iter().map(|node| &node.host.name));
        local = names.find(|name| resources::is_this_host(name.as_str())).cloned().unwrap_or(local);
        own.iter_mut().chain([&mut job]).for_each(|hosts| call_this_host(&local, &granted, hosts));
        nodes = match allocation {
            Some(allocation) => {
                within(allocation, own.iter().flatten().chain(&job), &options.added)?
            }
            None => hostfile::merge(job.iter().cloned()),
        };
        for node in &mut nodes {
            node.elastic |= is_hydra;
            node.resources.extend(options.resources.clone());
            if node.host.name == local {
                let mut known = BTreeSet::from_iter(
                    plan.sequence.iter().chain(plan.fault_groups.iter().flatten()),
                );
                known.extend(plan.rankfile.iter().map(|line| &line.host));
                known.retain(|name| resources::is_this_host(name.as_str()));
                node.aliases.extend(known.into_iter().cloned());
                node.aliases.extend([resources::host_name().into(), "localhost".into()]);
                node.aliases.retain(|alias| *alias != local);
            }
        }
    }
    if options.no_local {
        plan.exclude = vec![local, "localhost".into()];
    }
    let entries = |nodes: Vec<DeclaredNode>| nodes.into_iter().map(|node| node.host).collect();
    if !job.iter().any(|node| node.elastic) {
        plan.hosts = entries(job);
    }
    for (program, hosts) in programs.iter_mut().zip(own) {
        program.app.plan.hosts = entries(hosts);
    }
    Ok(nodes)
}

/// Hydra's own options bring its mapping: blocks of ranks, round and round, with no limit.
fn follow_hydra(options: &Options, programs: &mut [Program]) -> bool {
    let mut is_hydra = !options.hydra.is_empty();
    for policy in programs.iter_mut().map(|program| &mut program.policy) {
        if !options.hydra.is_empty() && policy.mapper.is_none() {
            policy.map_by.get_or_insert(MapBy::Block);
        }
        is_hydra |= policy.map_by == Some(MapBy::Block);
    }
    is_hydra
}

/// A program's `--host` replaces its hostfile.
fn own_hosts(program: &Program) -> Vec<DeclaredNode> {
    if program.listed.is_empty() { &program.filed } else { &program.listed }.clone()
}

/// Slots from `--host` add up across programs; a hostfile describes each host once.
fn union(options: &Options, programs: &[Program], own: &[Vec<DeclaredNode>]) -> Vec<DeclaredNode> {
    let mut all = options.hydra.clone();
    let mut known = BTreeSet::from_iter(options.hydra.iter().map(|node| &node.host.name));
    for (program, hosts) in programs.iter().zip(own) {
        let adds_up = !program.listed.is_empty() && options.hydra.is_empty();
        all.extend(
            hosts.iter().filter(|node| adds_up || !known.contains(&node.host.name)).cloned(),
        );
        known.extend(hosts.iter().map(|node| &node.host.name));
    }
    all
}

/// The allocation, or else the default hostfile's hosts, or else the implied ones. The hosts
/// that the default hostfile excludes are left out of any of these.
fn default_hosts(
    options: &Options,
    plan: &Plan,
    allocation: Option<&Allocation>,
) -> Result<Vec<DeclaredNode>, UsageError> {
    let file = resources::default_hostfile(options.default_file.as_deref())?;
    let hosts = match allocation {
        Some(allocation) => file.allowed(allocation.nodes.clone(), resources::is_this_host),
        None if file.lists_no_host() => {
            file.allowed(implied_hosts(options, plan), resources::is_this_host)
        }
        None => file.hosts(resources::is_this_host),
    };
    if hosts.is_empty() {
        return Err(UsageError::Conflict(
            "the default hostfile's ^ lines leave no host; name one with --host",
        ));
    }
    Ok(hosts)
}

/// The hosts of a rankfile or sequence, or else this machine.
fn implied_hosts(options: &Options, plan: &Plan) -> Vec<DeclaredNode> {
    let lines = plan.rankfile.iter().filter(|line| line.relative_host().is_none());
    let names = lines.map(|line| &line.host).chain(&plan.sequence);
    if names.clone().all(|name| resources::is_this_host(name.as_str())) {
        let elastic = options.added.is_empty();
        return vec![DeclaredNode { elastic, ..Host::new("localhost", None).into() }];
    }
    hostfile::merge(names.map(|name| Host::new(name.clone(), Some(1)).into()))
}

/// Gives this host one name, so that its slots and cores are not counted twice. A scheduler
/// may run several nodes on one machine, so those that it `granted` keep their names.
fn call_this_host(name: &NodeName, granted: &BTreeSet<NodeName>, hosts: &mut [DeclaredNode]) {
    let is_alias = |own: &NodeName| resources::is_this_host(own.as_str()) && !granted.contains(own);
    for node in hosts.iter_mut().filter(|node| is_alias(&node.host.name)) {
        node.aliases.push(std::mem::replace(&mut node.host.name, name.clone()));
    }
}

/// The nodes of `allocation` that are `named`, with the slots that it grants, and those `added`.
fn within<'a>(
    allocation: Allocation,
    named: impl Iterator<Item = &'a DeclaredNode>,
    added: &[DeclaredNode],
) -> Result<Vec<DeclaredNode>, UsageError> {
    let of_job = || allocation.nodes.iter().chain(&allocation.outside_step);
    let all = hostfile::merge(of_job().chain(added).cloned());
    let granted: BTreeMap<_, _> =
        all.iter().map(|node| (&node.host.name, node.host.slots)).collect();
    let mut nodes = hostfile::merge(named.cloned());
    for Host { name, slots, .. } in nodes.iter_mut().map(|node| &mut node.host) {
        *slots = *granted.get(name).ok_or_else(|| UsageError::NotAllocated {
            host: name.clone(),
            allocated: hostlist::compress(of_job().map(|node| &node.host.name)),
        })?;
    }
    Ok(nodes)
}
