//! The mappers that are told each rank's node: sequential and rankfile.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    AppPlan, BindTo, PlacementError, RankEntry, board::Limit, mappers::Task, pool::Pool, site::Spot,
};
use crate::Rank;

/// The node of each entry that the sequential mapper reads for `app`.
pub(super) fn sequence(pool: &Pool, app: &AppPlan) -> Result<Vec<usize>, PlacementError> {
    let hosts = pool.plan.hosts_of(app);
    let mut nodes = if !pool.plan.sequence.is_empty() && app.hosts.is_empty() {
        pool.plan.sequence.iter().map(|name| pool.require(name)).collect::<Result<_, _>>()?
    } else if hosts.is_empty() {
        pool.listed(hosts)
    } else {
        hosts.iter().map(|host| pool.require(&host.name)).collect::<Result<_, _>>()?
    };
    nodes.retain(|&node| !pool.is_excluded(node));
    Ok(nodes)
}

/// Gives each rank the next of `entries`.
pub(super) fn sequential(task: &mut Task, entries: &[usize]) -> Result<(), PlacementError> {
    let needed = task.size();
    let Some(entries) = entries.get(..needed as usize) else {
        return Err(PlacementError::NotEnoughSeqEntries { needed, entries: entries.len() as u32 });
    };
    entries.iter().try_for_each(|&node| insist(task, node, Spot::Any(0)))
}

pub(super) fn by_rank(lines: &[RankEntry]) -> Result<BTreeMap<Rank, &RankEntry>, PlacementError> {
    let mut by_rank = BTreeMap::new();
    match lines.iter().find(|line| by_rank.insert(line.rank, *line).is_some()) {
        Some(repeat) => Err(PlacementError::RankfileDuplicateRank(repeat.rank)),
        None => Ok(by_rank),
    }
}

/// Follows the rankfile. With a CPU list, the ranks that it leaves out take free slots.
pub(super) fn rankfile(
    task: &mut Task,
    lines: &BTreeMap<Rank, &RankEntry>,
) -> Result<(), PlacementError> {
    let pool = task.board.pool;
    let hosts = pool.listed(task.hosts);
    let allowed: BTreeSet<usize> = hosts.iter().copied().collect();
    let node_of = |line: &RankEntry| {
        let node = line.relative_host().map_or(pool.find(&line.host), |at| hosts.get(at).copied());
        node.filter(|node| allowed.contains(node)).ok_or_else(|| {
            PlacementError::RankfileUnknownHost { rank: line.rank, host: line.host.clone() }
        })
    };
    // Ranks that the file leaves out must not take the slots of those further down.
    let mut promised = BTreeMap::<usize, u32>::new();
    for (_, line) in lines.range(Rank(task.ranks.start)..Rank(task.ranks.end)) {
        *promised.entry(node_of(line)?).or_default() += 1;
    }
    let mut spare = hosts.iter().copied().peekable();
    for rank in task.ranks.clone().map(Rank) {
        let Some(line) = lines.get(&rank) else {
            if task.rules.policy.cpu_list.is_none() {
                return Err(PlacementError::RankfileMissingRank(rank));
            }
            let is_full = |node: &usize| {
                task.board.room(*node, Limit::Slots) <= promised.get(node).copied().unwrap_or(0)
            };
            while spare.next_if(is_full).is_some() {}
            let node = spare.peek().copied().unwrap_or(hosts[rank.0 as usize % hosts.len()]);
            insist(task, node, Spot::Any(0))?;
            continue;
        };
        let node = node_of(line)?;
        promised.entry(node).and_modify(|count| *count -= 1);
        let policy = task.rules.policy;
        let list = line.slots.as_ref().filter(|_| policy.bind_to != Some(BindTo::None));
        let layout = task.board.layout(node);
        match list.map(|list| (list, layout.and_then(|all| list.resolve(&all, task.rules.unit)))) {
            Some((_, Some(units))) => insist(task, node, Spot::Threads(&units.concat()))?,
            Some((list, None)) if !policy.if_supported => {
                let (list, node) = (list.to_string(), pool.name(node).clone());
                return Err(PlacementError::RankfileNoSuchCpu { rank, list, node });
            }
            _ => insist(task, node, Spot::Any(0))?,
        }
    }
    Ok(())
}

/// Puts the next rank on `node`, or says why it does not fit.
fn insist(task: &mut Task, node: usize, spot: Spot) -> Result<(), PlacementError> {
    if task.seat(node, spot, Limit::Oversubscribed)? {
        return Ok(());
    }
    let (board, needed, room) = (&task.board, task.size(), task.mapped());
    let mut wanted = task.rules.policy.resources.iter();
    let short = wanted.find(|&(resource, &count)| board.device_room(node, resource, count) == 0);
    Err(match (board.room(node, Limit::Oversubscribed), short) {
        (0, _) if board.pool.may_oversubscribe(node) => {
            PlacementError::MaxSlotsExceeded { needed, room }
        }
        (0, _) => PlacementError::NodeFull(board.pool.name(node).clone()),
        (_, Some((resource, _))) => {
            PlacementError::NotEnoughResources { resource: resource.clone(), needed, room }
        }
        (_, None) => PlacementError::NotEnoughCpus { needed, bound: room },
    })
}
