//! Placement with failure in mind: spreading ranks over fault groups, and finding new
//! nodes for ranks whose own have failed. The candidates given are the healthy nodes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use super::{
    AppPlan, Candidate, Host, Mapper, NodeShare, Placement, PlacementError, Plan, Request,
    board::{Board, Limit},
    mappers::Task,
    pool::Pool,
    rules::{Fit, Rules},
    share::PerRank,
    site::Spot,
};
use crate::{NodeName, Rank, RankSet};

/// The fault groups among `nodes`, least loaded first. A node in none is a group of its own.
fn groups(pool: &Pool, nodes: &[usize], load: impl Fn(usize) -> u32) -> Vec<Vec<usize>> {
    let allowed: BTreeSet<usize> = nodes.iter().copied().collect();
    let members = |group: &Vec<NodeName>| -> Vec<usize> {
        group.iter().filter_map(|name| pool.find(name)).filter(|at| allowed.contains(at)).collect()
    };
    let mut groups: Vec<_> = pool.plan.fault_groups.iter().map(members).collect();
    let grouped: BTreeSet<usize> = groups.iter().flatten().copied().collect();
    groups.extend(nodes.iter().filter(|node| !grouped.contains(node)).map(|&node| vec![node]));
    groups.retain(|group| !group.is_empty());
    groups.sort_by_cached_key(|group| {
        let total: u64 = group.iter().map(|&node| u64::from(load(node))).sum();
        (u128::from(total) << 32) / group.len() as u128
    });
    groups
}

/// Gives the fault groups a rank each in turn, always on the group's least loaded node.
pub(super) fn spread(task: &mut Task) -> Result<(), PlacementError> {
    let pool = task.board.pool;
    let load = |board: &Board, node| board.ranks_on(node) + pool.nodes[node].usage.slots;
    for limit in [Limit::Slots, Limit::Oversubscribed] {
        let heap = |group: Vec<usize>| -> BinaryHeap<_> {
            let members = group.into_iter().enumerate();
            members.map(|(order, node)| Reverse((load(task.board, node), order, node))).collect()
        };
        let groups = groups(pool, task.nodes, |node| load(task.board, node));
        task.in_turns(groups.into_iter().map(heap).collect::<Vec<_>>(), |task, group| {
            while let Some(Reverse((load, order, node))) = group.pop() {
                if task.seat(node, Spot::Any(0), limit)? {
                    group.push(Reverse((load + 1, order, node)));
                    return Ok(true);
                }
            }
            Ok(false)
        })?;
    }
    Ok(())
}

/// One rank that must leave its node.
#[derive(Clone, Copy, Debug)]
pub struct Relocation<'a> {
    /// Its job's plan.
    pub plan: &'a Plan,
    /// Its program's plan.
    pub app: &'a AppPlan,
    /// The rank.
    pub rank: Rank,
    /// How many ranks its job has.
    pub job_size: u32,
    /// The node that it failed on.
    pub from: &'a NodeName,
    /// The node that it was moved from before that.
    pub previous: Option<&'a NodeName>,
    /// The nodes that run other ranks of its job.
    pub peers: &'a [NodeName],
    /// Whether it must stay on the hosts listed for its program.
    pub constrain: bool,
}

/// Chooses a node for a moved rank. The usage given must no longer count that rank.
///
/// With fault groups it leaves every group of its old node, for the least loaded other.
/// Without, it prefers an idle node, then one without peers, and only then goes back.
pub fn relocate(moved: &Relocation, nodes: &[Candidate]) -> Result<NodeShare, PlacementError> {
    let plan = without_quotas(moved.plan);
    let app = AppPlan { hosts: any_slots(&moved.app.hosts), ..moved.app.clone() };
    let pool = Pool::new(&plan, &[&app], nodes);
    let load = |node: usize| nodes[node].usage.slots;
    let mut choices = pool.listed(if moved.constrain { plan.hosts_of(&app) } else { &[] });
    if plan.fault_groups.is_empty() {
        let peers: BTreeSet<&NodeName> = moved.peers.iter().collect();
        choices.sort_by_cached_key(|&node| {
            let name = pool.name(node);
            (name == moved.from, Some(name) == moved.previous, peers.contains(name), load(node))
        });
    } else {
        let failed = failed_with(&pool, moved.from);
        choices.retain(|node| !failed.contains(node));
        let mut groups = groups(&pool, &choices, load);
        groups.iter_mut().for_each(|group| group.sort_by_key(|&node| load(node)));
        choices = groups.concat();
    }
    let ranks = RankSet::from_iter([moved.rank]);
    let seat = |&node: &usize| reseat(&pool, node, &[(&app, 1)], moved.job_size, &ranks);
    let within_slots = choices.iter().filter(|&&node| pool.room(node).slots > 0);
    (within_slots.chain(&choices).find_map(seat))
        .ok_or_else(|| PlacementError::NoSpareNode(moved.from.clone()))
}

/// Places a job again with the ranks grouped as before. Each share stays on its node if it
/// still fits there, and otherwise moves whole to a node that the job did not use.
///
/// The usage given must no longer count the job. Listed hosts are tried first, and with
/// `constrain` no others are.
pub fn replace(
    request: &Request,
    before: &Placement,
    constrain: bool,
    nodes: &[Candidate],
) -> Result<Placement, PlacementError> {
    let plan = without_quotas(request.plan);
    let apps: Vec<AppPlan> = (request.apps.iter())
        .map(|(_, app)| AppPlan { hosts: any_slots(&app.hosts), ..(*app).clone() })
        .collect();
    let pool = Pool::new(&plan, &apps.iter().collect::<Vec<_>>(), nodes);
    let by_name: BTreeMap<_, _> = (0..nodes.len()).map(|node| (pool.name(node), node)).collect();
    let mut used: BTreeSet<usize> =
        before.shares.iter().filter_map(|share| by_name.get(&share.node).copied()).collect();

    let mut after = before.clone();
    for share in &mut after.shares {
        let mut counts = BTreeMap::<usize, u32>::new();
        for app in share.ranks.iter().filter_map(|rank| before.app_of(rank)) {
            *counts.entry(app).or_default() += 1;
        }
        let counts: Vec<_> =
            counts.iter().filter_map(|(&app, &count)| Some((apps.get(app)?, count))).collect();
        let fit = |node: usize| {
            transplant(&pool, node, share)
                .or_else(|| reseat(&pool, node, &counts, before.size(), &share.ranks))
        };
        if let Some(kept) = by_name.get(&share.node).and_then(|&node| fit(node)) {
            *share = kept;
            continue;
        }
        let hosts = counts.first().map_or(&plan.hosts[..], |(app, _)| plan.hosts_of(app));
        let listed: BTreeSet<usize> = pool.listed(hosts).into_iter().collect();
        let failed = failed_with(&pool, &share.node);
        let mut spares = pool.listed(if constrain { hosts } else { &[] });
        spares.retain(|node| !used.contains(node));
        spares.sort_by_cached_key(|node| {
            (!listed.contains(node), failed.contains(node), nodes[*node].usage.slots)
        });
        let (node, moved) = (spares.into_iter().find_map(|node| Some((node, fit(node)?))))
            .ok_or_else(|| PlacementError::NoSpareNode(share.node.clone()))?;
        used.insert(node);
        *share = moved;
    }
    Ok(after)
}

/// A host list's slots shaped the first map; recovery goes by the nodes' own.
fn any_slots(hosts: &[Host]) -> Vec<Host> {
    hosts.iter().map(|host| Host { slots: None, ..host.clone() }).collect()
}

fn without_quotas(plan: &Plan) -> Plan {
    Plan { hosts: any_slots(&plan.hosts), ..plan.clone() }
}

/// The node `name`, and those that share a fault group with it.
fn failed_with(pool: &Pool, name: &NodeName) -> BTreeSet<usize> {
    let own = (0..pool.nodes.len()).find(|&node| pool.name(node) == name);
    let is_it = |member: &NodeName| {
        member.as_str().eq_ignore_ascii_case(name.as_str())
            || (own.is_some() && pool.find(member) == own)
    };
    let groups = pool.plan.fault_groups.iter().filter(|group| group.iter().any(is_it));
    groups.flatten().filter_map(|member| pool.find(member)).chain(own).collect()
}

/// `share` on `node` with the same CPUs, if those and enough slots and devices are free.
fn transplant(pool: &Pool, node: usize, share: &NodeShare) -> Option<NodeShare> {
    let Candidate { spec, usage } = pool.nodes[node];
    let count = share.ranks.len();
    let cpus = share.bindings.union();
    let has_cpus = cpus.is_empty()
        || (spec.topology.as_ref().is_some_and(|topology| cpus.is_subset(&topology.cpus()))
            && spec.cpus.as_ref().is_none_or(|allowed| cpus.is_subset(allowed))
            && cpus.is_disjoint(&usage.cpus));
    let room = pool.room(node);
    if !has_cpus || count > if pool.may_oversubscribe(node) { room.max } else { room.slots } {
        return None;
    }
    let devices = share.devices.iter().map(|(resource, held)| {
        let free = usage.free_devices(spec, resource);
        let dealt = PerRank::deal(&free, held.iter().map(|devices| devices.len()));
        (held.union().len() <= free.len()).then(|| (resource.clone(), dealt))
    });
    Some(NodeShare {
        node: spec.name.clone(),
        oversubscribed: usage.slots.saturating_add(count) > pool.slots(node),
        confined_to: spec.confinement(),
        devices: devices.collect::<Option<_>>()?,
        node_ranks: usage.free_node_ranks(count),
        ..share.clone()
    })
}

/// A share for `ranks` on `node`, bound afresh: so many ranks of each program, in order.
fn reseat(
    pool: &Pool,
    node: usize,
    counts: &[(&AppPlan, u32)],
    job_size: u32,
    ranks: &RankSet,
) -> Option<NodeShare> {
    [Fit::Strict, Fit::Loose].into_iter().find_map(|fit| {
        let mut board = Board::new(pool);
        for &(app, count) in counts {
            let policy = pool.plan.policy_of(app);
            let rules = Rules::new(pool.plan, policy, Mapper::RoundRobin, job_size, fit).ok()?;
            let ranks = board.next_rank..board.next_rank + count;
            let mut task =
                Task { board: &mut board, rules: &rules, hosts: &[], nodes: &[node], ranks };
            task.fill_nodes().ok().filter(|()| task.is_done())?;
        }
        Some(NodeShare { ranks: ranks.clone(), ..board.into_shares().pop()? })
    })
}
