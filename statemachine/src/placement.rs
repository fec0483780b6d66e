//! Which node, CPUs and devices each rank gets.
//!
//! [`place`] is a pure function of a request and of the nodes' specs and usage. It follows
//! Open MPI 5 where that runs a job, and Open MPI 4 where only that one does. Its result is
//! logged, so a change here never alters the meaning of an old log.
//!
//! No result passes a node's `max_slots` or gives a device out twice. Slots are passed, and
//! another job's bound CPUs are used, only where the job asks to oversubscribe or overload.
//!
//! A job goes through `pool` (its nodes), `sizing` (its ranks), `rules` (its defaults), a mapper
//! and `ranking`. Mappers only offer nodes to the `board`, which enforces every limit.

mod binding;
mod board;
mod directives;
mod error;
pub mod hostfile;
pub mod hostlist;
mod input;
mod layout;
mod listed;
mod lookalike;
mod mappers;
mod node;
mod plan;
mod policy;
mod pool;
pub mod rankfile;
mod ranking;
mod resilient;
mod rules;
mod share;
mod site;
mod sizing;
mod slot_list;
#[cfg(test)]
mod tests;
mod text;
mod topology;

pub use error::PlacementError;
pub use input::{InputError, LineError, numbered_lines};
pub use lookalike::Lookalike;
pub use node::{GPU, NodeSpec, Usage};
pub use plan::{AppPlan, DeclaredNode, Host, Mapper, Plan, Policy, RankEntry};
pub use policy::{BindTo, MapBy, PolicyError, RankBy};
pub use resilient::{Relocation, relocate, replace};
pub use share::{NodeShare, Placement};
pub use slot_list::SlotList;
pub use topology::{Level, Topology};

use std::rc::Rc;

use self::{
    board::Board,
    mappers::Task,
    pool::Pool,
    rules::{Fit, Rules},
    sizing::Program,
    topology::MAX_CPUS,
};
use crate::NodeName;

/// The most ranks that a job may have.
pub const MAX_RANKS: u32 = 1 << 22;

/// A job to place.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    /// Its hosts and options.
    pub plan: &'a Plan,
    /// Each program's number of ranks, if it was given, and its own hosts and options.
    pub apps: Vec<(Option<u32>, &'a AppPlan)>,
    /// The node to start from: where the mapping of the job's parent stopped.
    pub bookmark: Option<&'a NodeName>,
}

/// A node that ranks may be placed on.
#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    /// What it offers.
    pub spec: &'a NodeSpec,
    /// What other jobs hold there.
    pub usage: &'a Usage,
}

/// Maps, numbers and binds a job's ranks. Without a host list, `nodes` are tried in order.
pub fn place(request: &Request, nodes: &[Candidate]) -> Result<Placement, PlacementError> {
    let apps: Vec<&AppPlan> = request.apps.iter().map(|&(_, app)| app).collect();
    let pool = Pool::new(request.plan, &apps, nodes);
    let programs = prepare(&pool, request)?;
    map_job(&pool, &programs, Fit::Strict).or_else(|error| match error {
        PlacementError::NotEnoughCpus { .. } | PlacementError::PprExceeded { .. } => {
            map_job(&pool, &programs, Fit::Loose)
        }
        _ => Err(error),
    })
}

/// Chooses each program's mapper and nodes.
fn prepare<'a>(pool: &Pool<'a>, request: &Request<'a>) -> Result<Vec<Program<'a>>, PlacementError> {
    let mut programs = Vec::<Program>::new();
    // Programs without hosts of their own share one list, which may be long.
    let mut shared = None;
    for &(procs, app) in &request.apps {
        let mapper = rules::choose_mapper(pool.plan, pool.plan.policy_of(app))?;
        let nodes = match shared.as_ref().filter(|_| app.hosts.is_empty()) {
            Some(nodes) => Rc::clone(nodes),
            None => pool.in_order(pool.plan.hosts_of(app), request.bookmark)?.into(),
        };
        if app.hosts.is_empty() {
            shared = Some(Rc::clone(&nodes));
        }
        let sequence =
            if mapper == Mapper::Sequential { listed::sequence(pool, app)? } else { Vec::new() };
        programs.push(Program { procs, app, mapper, nodes, sequence });
    }
    Ok(programs)
}

fn map_job<'a>(
    pool: &'a Pool<'a>,
    programs: &[Program<'a>],
    fit: Fit,
) -> Result<Placement, PlacementError> {
    let plan = pool.plan;
    let mut board = Board::new(pool);
    let app_sizes = sizing::sizes(&mut board, programs)?;
    let job_size = app_sizes.iter().sum();
    let rankfile = listed::by_rank(&plan.rankfile)?;
    // Programs without hosts of their own read on in the job's sequence.
    let mut entries_read = 0;
    for (program, &size) in programs.iter().zip(&app_sizes) {
        let Program { app, mapper, nodes, sequence, .. } = program;
        let rules = Rules::new(plan, plan.policy_of(app), *mapper, job_size, fit)?;
        board.begin(&app.hosts, &rules);
        let first = board.next_rank;
        let (hosts, ranks) = (plan.hosts_of(app), first..first + size);
        let mut task = Task { board: &mut board, rules: &rules, hosts, nodes, ranks };
        if !matches!(mapper, Mapper::Sequential | Mapper::Rankfile) {
            sizing::check_room(&task)?;
        }
        match mapper {
            Mapper::RoundRobin => mappers::round_robin(&mut task)?,
            Mapper::PerResource => mappers::per_resource(&mut task)?,
            Mapper::Balanced => mappers::balanced(&mut task)?,
            Mapper::Resilient => resilient::spread(&mut task)?,
            Mapper::Rankfile => listed::rankfile(&mut task, &rankfile)?,
            Mapper::Sequential if app.hosts.is_empty() => {
                listed::sequential(&mut task, &sequence[entries_read..])?;
                entries_read += size as usize;
            }
            Mapper::Sequential => listed::sequential(&mut task, sequence)?,
        }
        if !task.is_done() {
            return Err(PlacementError::NotEnoughCpus { needed: size, bound: task.mapped() });
        }
        if let Some(rank_by) = rules.rank_by {
            ranking::number(&mut board, first, rank_by, &rules);
        }
    }
    Ok(Placement {
        mapper: programs.first().map(|program| program.mapper).unwrap_or_default(),
        app_sizes,
        bookmark: board.last_node.map(|node| pool.name(node).clone()),
        shares: board.into_shares(),
    })
}
