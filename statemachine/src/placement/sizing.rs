//! How many ranks each program has, and whether the slots could hold them at all.

use std::rc::Rc;

use super::{
    AppPlan, Level, MAX_RANKS, MapBy, Mapper, PlacementError,
    board::{Board, Limit},
    mappers::Task,
    rules::{Fit, Rules},
};

/// A program, with the nodes and the mapper that it gets.
pub(super) struct Program<'a> {
    pub procs: Option<u32>,
    pub app: &'a AppPlan,
    pub mapper: Mapper,
    pub nodes: Rc<[usize]>,
    /// The sequential mapper's entries.
    pub sequence: Vec<usize>,
}

/// A program without a count gets all that its hosts hold, less what the other programs
/// take of the same hosts, or else its count for each resource. Other jobs do not count: the job waits for them.
pub(super) fn sizes(board: &mut Board, programs: &[Program]) -> Result<Vec<u32>, PlacementError> {
    let mut taken: u64 = programs.iter().filter_map(|program| program.procs).map(u64::from).sum();
    let mut sizes = Vec::with_capacity(programs.len());
    for program in programs {
        sizes.push(match program.procs {
            Some(0) => return Err(PlacementError::BadRankCount(0)),
            Some(procs) => u64::from(procs),
            None => {
                let shared = match program.mapper {
                    Mapper::Rankfile => true,
                    Mapper::PerResource => false,
                    _ => program.app.hosts.is_empty(),
                };
                let size = room_for(board, program)?.saturating_sub(if shared { taken } else { 0 });
                taken += size.max(1);
                size.max(1)
            }
        });
    }
    match sizes.iter().sum() {
        total if total == 0 || total > u64::from(MAX_RANKS) => {
            Err(PlacementError::BadRankCount(total))
        }
        _ => Ok(sizes.into_iter().map(|size| size as u32).collect()),
    }
}

fn room_for(board: &mut Board, program: &Program) -> Result<u64, PlacementError> {
    let pool = board.pool;
    match program.mapper {
        Mapper::Rankfile => return Ok(pool.plan.rankfile.len() as u64),
        Mapper::Sequential => return Ok(program.sequence.len() as u64),
        _ => {}
    }
    let policy = pool.plan.policy_of(program.app);
    let rules = Rules::new(pool.plan, policy, program.mapper, 0, Fit::Strict)?;
    let hosts = pool.plan.hosts_of(program.app);
    if rules.map_by == MapBy::Block && !hosts.is_empty() {
        let blocks = hosts.iter().map(|host| policy.per_resource.or(host.slots).unwrap_or(1));
        return Ok(blocks.map(u64::from).sum());
    }
    let (mut total, mut listed_cpus) = (0_u64, u64::MAX);
    for (&node, slots) in program.nodes.iter().zip(pool.listed_slots(hosts, &program.nodes)) {
        if !pool.nodes[node].usage.is_available() {
            continue;
        }
        if let Some(count) = policy.per_resource {
            total = total.saturating_add(u64::from(count) * board.objects(node, &rules) as u64);
            continue;
        }
        let mut room = slots;
        for (resource, &count) in &policy.resources {
            let devices = pool.nodes[node].spec.resources.get(resource).copied().unwrap_or(0);
            room = room.min(devices.checked_div(count).unwrap_or(u32::MAX));
        }
        let width = policy.cpus_per_rank.unwrap_or(1);
        if (width > 1 || policy.cpu_list.is_some())
            && rules.binding.is_some()
            && let Some(layout) = board.layout(node)
        {
            let objects = layout.objects(rules.level().min(Level::Core)).iter();
            let groups = objects.map(|object| layout.inside(object, rules.unit).count() as u32);
            room = room.min(groups.map(|units| units / width).sum());
            if let Some(units) =
                policy.cpu_list.as_ref().and_then(|l| l.resolve(&layout, rules.unit))
            {
                listed_cpus = units.len() as u64 / u64::from(width);
            }
        }
        total += u64::from(room);
    }
    Ok(total.min(listed_cpus))
}

/// Refuses a program that needs more slots or devices than are free, before any is taken.
pub(super) fn check_room(task: &Task) -> Result<(), PlacementError> {
    let (board, needed) = (&task.board, task.size());
    let nodes = || task.nodes.iter().copied();
    let room = |node| board.room(node, Limit::Oversubscribed);

    match short_of(needed, nodes().map(room)) {
        Some(room) if nodes().any(|node| board.pool.may_oversubscribe(node)) => {
            return Err(PlacementError::MaxSlotsExceeded { needed, room });
        }
        Some(free) => return Err(PlacementError::NotEnoughSlots { needed, free }),
        None => {}
    }

    let capacities = nodes().map(|node| board.capacity(node, Limit::Oversubscribed, task.rules));
    match short_of(needed, capacities) {
        Some(room) => {
            let names: Vec<_> = task.rules.policy.resources.keys().map(String::as_str).collect();
            Err(PlacementError::NotEnoughResources { resource: names.join(" and "), needed, room })
        }
        None => Ok(()),
    }
}

/// The sum of `rooms` if it is less than `needed`. It reads no further than it must.
fn short_of(needed: u32, mut rooms: impl Iterator<Item = u32>) -> Option<u32> {
    rooms.try_fold(0_u32, |sum, room| Some(sum.saturating_add(room)).filter(|&sum| sum < needed))
}
