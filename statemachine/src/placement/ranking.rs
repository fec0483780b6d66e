//! Numbering a program's mapped ranks.
//!
//! Every order is a series of laps over the nodes. A node gives up its ranks in an order
//! of its own, some in each lap, so the work is linear in the ranks but for a sort per node.

use super::{Level, RankBy, board::Board, rules::Rules, site::Site};

/// Renumbers the ranks from `first` on, which carry the order in which they were mapped.
pub(super) fn number(board: &mut Board, first: u32, rank_by: RankBy, rules: &Rules) {
    let mut orders = Vec::new();
    let mut lap_starts: Vec<u32> = Vec::new();
    board.for_each_site(|site| {
        let order = order_on(site, first, rank_by, rules);
        for &(lap, _) in &order {
            lap_starts.resize(lap_starts.len().max(lap as usize + 1), 0);
            lap_starts[lap as usize] += 1;
        }
        orders.push(order);
    });
    let mut next = first;
    for start in &mut lap_starts {
        next += std::mem::replace(start, next);
    }
    let mut orders = orders.into_iter();
    board.for_each_site(|site| {
        for (lap, seat) in orders.next().unwrap_or_default() {
            site.seats[seat as usize].rank = lap_starts[lap as usize];
            lap_starts[lap as usize] += 1;
        }
    });
}

/// The lap and the seat of each of the program's ranks on `site`, in order.
fn order_on(site: &Site, first: u32, rank_by: RankBy, rules: &Rules) -> Vec<(u32, u32)> {
    let layout = site.cpus.as_ref().map(|cpus| &*cpus.layout);
    let rank_by = rules.order_on(rank_by, layout);
    let level = match rank_by {
        _ if rules.level() == Level::Board => Level::Board,
        RankBy::Slot | RankBy::Node => Level::Board,
        RankBy::Fill(level) | RankBy::Span(level) => level.unwrap_or(rules.level()),
        RankBy::Object(level) => level,
    };
    let mut seen = vec![0_u32; layout.map_or(1, |layout| layout.objects(level).len())];
    let start = site.seats.partition_point(|seat| seat.rank < first);
    let mut keys: Vec<_> = (site.seats[start..].iter().zip(start as u32..))
        .map(|(seat, position)| {
            let object = layout.map_or(0, |layout| layout.position(seat.thread, level));
            let turn = seen[object as usize];
            seen[object as usize] += 1;
            match rank_by {
                RankBy::Slot | RankBy::Fill(_) => (0, object, turn, position),
                RankBy::Object(_) => (0, turn, object, position),
                RankBy::Node | RankBy::Span(_) => (turn, object, 0, position),
            }
        })
        .collect();
    keys.sort();
    keys.iter().map(|&(lap, .., position)| (lap, position)).collect()
}
