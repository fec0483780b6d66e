//! The mappers that deal ranks out by a rule: round robin, per resource and balanced.

use super::{
    Host, MapBy, PlacementError,
    board::{Board, Limit},
    rules::Rules,
    site::Spot,
};

/// One program, to be mapped.
pub(super) struct Task<'t, 'a> {
    pub board: &'t mut Board<'a>,
    pub rules: &'t Rules<'a>,
    /// The host entries that hold for it, as written.
    pub hosts: &'a [Host],
    /// The nodes that it may use, in the order to try them.
    pub nodes: &'t [usize],
    /// Its first rank, and one past its last.
    pub ranks: std::ops::Range<u32>,
}

/// A node's place in a cycle over its objects.
struct Cycle {
    node: usize,
    next: usize,
}

type Outcome<T = ()> = Result<T, PlacementError>;

impl Task<'_, '_> {
    pub fn is_done(&self) -> bool {
        self.board.next_rank >= self.ranks.end
    }

    pub fn size(&self) -> u32 {
        self.ranks.end - self.ranks.start
    }

    pub fn mapped(&self) -> u32 {
        self.board.next_rank - self.ranks.start
    }

    pub fn seat(&mut self, node: usize, spot: Spot, limit: Limit) -> Outcome<bool> {
        Ok(!self.is_done() && self.board.seat(node, spot, limit, self.rules)?)
    }

    /// Puts a rank on the node's next object that has a free CPU, or else overloads one.
    fn seat_in_cycle(&mut self, cycle: &mut Cycle, limit: Limit) -> Outcome<bool> {
        if self.is_done() || self.board.capacity(cycle.node, limit, self.rules) == 0 {
            return Ok(false);
        }
        let objects = self.board.objects(cycle.node, self.rules);
        let spots: [fn(usize) -> Spot<'static>; 2] = [Spot::Free, Spot::Any];
        for spot in &spots[usize::from(objects == 1)..] {
            for _ in 0..objects {
                let object = cycle.next % objects;
                cycle.next = object + 1;
                if self.seat(cycle.node, spot(object), limit)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Gives each of `takers` a turn, again and again, dropping those that take nothing.
    pub fn in_turns<T>(
        &mut self,
        takers: impl IntoIterator<Item = T>,
        mut turn: impl FnMut(&mut Self, &mut T) -> Outcome<bool>,
    ) -> Outcome {
        let mut again = std::collections::VecDeque::new();
        let mut takers = takers.into_iter().fuse();
        while !self.is_done()
            && let Some(mut taker) = takers.next().or_else(|| again.pop_front())
        {
            if turn(self, &mut taker)? {
                again.push_back(taker);
            }
        }
        Ok(())
    }

    /// Fills each node's slots, then spreads what is left evenly, earlier nodes first.
    pub fn fill_nodes(&mut self) -> Outcome {
        let mut cycles = Vec::new();
        for &node in self.nodes {
            let mut cycle = Cycle { node, next: 0 };
            while self.seat_in_cycle(&mut cycle, Limit::Slots)? {}
            if self.is_done() {
                return Ok(());
            }
            cycles.push(cycle);
        }
        self.in_turns(cycles, |task, cycle| task.seat_in_cycle(cycle, Limit::Oversubscribed))
    }

    /// Gives the nodes one rank each in turn.
    fn deal_to_nodes(&mut self, limit: Limit) -> Outcome {
        self.in_turns(self.nodes, |task, &mut &node| task.seat(node, Spot::Any(0), limit))
    }

    /// Deals ranks to the nodes in turn, up to each one's share.
    fn share_among_nodes(&mut self) -> Outcome {
        let limit = Limit::Oversubscribed;
        let rooms =
            self.nodes.iter().map(|&node| (node, self.board.capacity(node, limit, self.rules)));
        let (nodes, rooms): (Vec<_>, Vec<_>) =
            rooms.filter(|&(_, room)| room > 0).take(self.size() as usize).unzip();
        self.in_turns(
            nodes.into_iter().zip(node_shares(&rooms, self.size())),
            |task, (node, share)| {
                let wanted = *share > 0;
                *share = share.saturating_sub(1);
                Ok(wanted && task.seat(*node, Spot::Any(0), limit)?)
            },
        )?;
        // A node may have run out of CPUs before its share was full.
        self.deal_to_nodes(limit)
    }

    /// Gives every object of every node one rank in turn.
    fn deal_to_objects(&mut self, limit: Limit) -> Outcome {
        self.in_turns(self.nodes, |task, &mut &node| {
            let before = task.mapped();
            if task.board.capacity(node, limit, task.rules) > 0 {
                for object in 0..task.board.objects(node, task.rules) {
                    task.seat(node, Spot::Any(object), limit)?;
                }
            }
            Ok(task.mapped() > before)
        })
    }

    /// Gives the host entries a block of ranks each in turn.
    fn deal_blocks(&mut self) -> Outcome {
        let pool = self.board.pool;
        let mut blocks: Vec<(usize, u32)> = match self.hosts {
            [] => self.nodes.iter().map(|&node| (node, pool.slots(node))).collect(),
            hosts => (hosts.iter())
                .filter_map(|host| Some((pool.find(&host.name)?, host.slots.unwrap_or(1))))
                .collect(),
        };
        blocks.retain(|&(node, _)| !pool.is_excluded(node));
        blocks
            .iter_mut()
            .for_each(|(_, size)| *size = self.rules.policy.per_resource.unwrap_or(*size));
        // On the job's own hosts, a program goes on from where the one before stopped.
        let lap = blocks.iter().fold(0_u32, |lap, &(_, size)| lap.saturating_add(size));
        let mut dealt =
            if self.hosts == pool.plan.hosts { self.ranks.start % lap.max(1) } else { 0 };
        self.in_turns(blocks, |task, &mut (node, size)| {
            let skipped = dealt.min(size);
            dealt -= skipped;
            for _ in skipped..size {
                if !task.seat(node, Spot::Any(0), Limit::Oversubscribed)? {
                    return Ok(false);
                }
            }
            Ok(size > 0)
        })
    }
}

/// How many of `ranks` each node gets when mapping by node: equal shares, as far as `rooms`
/// allow. Where small nodes cannot take theirs, Open MPI's versions pass the rest on differently.
fn node_shares(rooms: &[u32], ranks: u32) -> Vec<u32> {
    let (mut shares, mut left) = (vec![0; rooms.len()], ranks);
    // Version 5 makes two rounds, in which no node gets more than one before it.
    for _ in 0..2 {
        let mut each = left.checked_div(rooms.len() as u32).unwrap_or(0).max(1);
        for (share, &room) in shares.iter_mut().zip(rooms).filter(|(share, room)| **share < **room)
        {
            each = each.min(room - *share).min(left);
            (*share, left) = (*share + each, left - each);
        }
    }
    if left == 0 {
        return shares;
    }
    // It gives up there. Version 4 divides what is left again and again, earlier nodes first.
    let (mut shares, mut left) = (vec![0; rooms.len()], ranks);
    let mut takers: Vec<usize> = (0..rooms.len()).collect();
    while left > 0 && !takers.is_empty() {
        let (each, odd) = (left / takers.len() as u32, left as usize % takers.len());
        takers.retain(|&node| shares[node] < rooms[node]);
        for (turn, &node) in takers.iter().enumerate() {
            let more = (each + u32::from(turn < odd)).min(rooms[node] - shares[node]);
            (shares[node], left) = (shares[node] + more, left - more);
        }
    }
    shares
}

pub(super) fn round_robin(task: &mut Task) -> Outcome {
    match task.rules.map_by {
        MapBy::Node => task.share_among_nodes(),
        MapBy::Block => task.deal_blocks(),
        MapBy::Object(_) if task.rules.policy.span => task.deal_to_objects(Limit::Oversubscribed),
        MapBy::Object(_) | MapBy::Slot => task.fill_nodes(),
    }
}

pub(super) fn balanced(task: &mut Task) -> Outcome {
    task.deal_to_nodes(Limit::Slots)?;
    task.deal_to_nodes(Limit::Oversubscribed)
}

pub(super) fn per_resource(task: &mut Task) -> Outcome {
    let count = task.rules.policy.per_resource.unwrap_or(1);
    for &node in task.nodes {
        let left = task.size() - task.mapped();
        let capacity = task.board.capacity(node, Limit::Oversubscribed, task.rules);
        if left == 0 {
            break;
        } else if capacity == 0 {
            continue;
        }
        let objects = task.board.objects(node, task.rules);
        // Rather wait for a node that other jobs use than give it less than its count.
        let busy = task.board.pool.nodes[node].usage.slots > 0;
        if busy && capacity < count.saturating_mul(objects as u32).min(left) {
            continue;
        }
        for object in 0..objects {
            for _ in 0..count {
                if !task.seat(node, Spot::Any(object), Limit::Oversubscribed)? {
                    break;
                }
            }
        }
    }
    match task.is_done() {
        true => Ok(()),
        false => {
            Err(PlacementError::PprExceeded { count, needed: task.size(), room: task.mapped() })
        }
    }
}
