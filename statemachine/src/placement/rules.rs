//! A policy with every default filled in.

use super::{BindTo, Level, MapBy, Mapper, PlacementError, Plan, Policy, RankBy, layout::Layout};

/// How closely an attempt keeps to Open MPI 5, which refuses some jobs that version 4 runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fit {
    Strict,
    /// A rank's CPUs may straddle packages, or be shared if oversubscribing; a CPU list takes
    /// any number of ranks; and binding that nobody insisted on is dropped.
    Loose,
}

pub(super) struct Rules<'a> {
    pub policy: &'a Policy,
    pub mapper: Mapper,
    pub map_by: MapBy,
    /// `None` numbers ranks in the order in which they were mapped.
    pub rank_by: Option<RankBy>,
    pub binding: Option<Binding>,
    /// What counts as one CPU.
    pub unit: Level,
    pub fit: Fit,
    /// Whether a CPU may be claimed again once all are taken.
    pub overload: bool,
    /// Whether ranks are bound to threads, though slots and mapping count cores.
    splits_cores: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Binding {
    pub level: Level,
    /// Whether ranks must not run unbound instead.
    pub required: bool,
}

/// The mapper named, or else the first by priority that the options call for.
pub(super) fn choose_mapper(plan: &Plan, policy: &Policy) -> Result<Mapper, PlacementError> {
    let counts = [
        (policy.per_resource, "the number of ranks per resource"),
        (policy.cpus_per_rank, "the number of CPUs per rank"),
        (policy.stride, "the stride"),
    ];
    if let Some((_, what)) = counts.into_iter().find(|&(count, _)| count == Some(0)) {
        return Err(PlacementError::Zero(what));
    }
    let counted = policy.per_resource.is_some() && policy.map_by != Some(MapBy::Block);
    let by_priority = [
        (Mapper::Rankfile, !plan.rankfile.is_empty(), Some("a rankfile")),
        (Mapper::PerResource, counted, Some("a count, as in --map-by ppr:2:node")),
        (Mapper::Resilient, !plan.fault_groups.is_empty(), None),
        (Mapper::Sequential, !plan.sequence.is_empty(), None),
    ];
    for (mapper, called_for, needs) in by_priority {
        match (policy.mapper, called_for, needs) {
            (None, true, _) => return Ok(mapper),
            (Some(named), false, Some(needs)) if named == mapper => {
                return Err(PlacementError::MapperLacksInput { mapper, needs });
            }
            _ => {}
        }
    }
    Ok(policy.mapper.unwrap_or_default())
}

impl<'a> Rules<'a> {
    pub fn new(
        plan: &Plan,
        policy: &'a Policy,
        mapper: Mapper,
        job_size: u32,
        fit: Fit,
    ) -> Result<Self, PlacementError> {
        let width = policy.cpus_per_rank.unwrap_or(1);
        let bind_to = match policy.bind_to {
            Some(BindTo::Object(level)) => Some(level),
            _ => None,
        };
        let by_thread = plan.hwthreads
            || bind_to == Some(Level::Hwthread)
            || policy.map_by == Some(MapBy::Object(Level::Hwthread));
        let unit = if by_thread { Level::Hwthread } else { Level::Core };
        let explicit_cpus = width > 1 || policy.cpu_list.is_some();

        let map_by = match (mapper, policy.map_by) {
            (Mapper::RoundRobin | Mapper::PerResource, Some(map_by)) => map_by,
            (Mapper::RoundRobin, None) if explicit_cpus => MapBy::Slot,
            (Mapper::RoundRobin, None) => MapBy::Object(bind_to.unwrap_or(unit)),
            _ => MapBy::Slot,
        };
        let mapped = match map_by {
            MapBy::Object(level) => Some(level),
            _ => None,
        };
        match (mapped, bind_to) {
            (Some(level), _) if width > 1 && level >= unit => {
                return Err(PlacementError::PeExceedsObject { level, cpus: width });
            }
            (_, Some(level)) if width > 1 && level < Level::Core => {
                return Err(PlacementError::ConflictingBinding(level));
            }
            _ => {}
        }

        let required = (bind_to.is_some() || explicit_cpus) && !policy.if_supported;
        let by_default = plan.bind_by_default || (mapped.is_some() && policy.map_by.is_some());
        let level = if policy.cpu_list.is_some() {
            Some(unit)
        } else if policy.bind_to.is_some() {
            bind_to
        } else if width > 1 {
            Some(unit)
        } else if plan.oversubscribe == Some(true) {
            None
        } else if policy.cpus_per_rank.is_some() {
            Some(unit)
        } else if by_default && mapper != Mapper::Rankfile {
            let narrow = job_size <= 2 || mapper == Mapper::Sequential;
            Some(mapped.unwrap_or(if narrow { unit } else { Level::Numa }))
        } else {
            None
        };
        let binding = level
            .filter(|_| required || fit == Fit::Strict)
            .map(|level| Binding { level, required });

        let rank_by = match (mapper, policy.rank_by, map_by) {
            (Mapper::Sequential | Mapper::Rankfile, ..) => None,
            (_, Some(rank_by), _) => Some(rank_by),
            (Mapper::Resilient, ..) | (.., MapBy::Block) => None,
            (Mapper::RoundRobin, _, MapBy::Node) => Some(RankBy::Node),
            (.., MapBy::Object(_)) if policy.span => Some(RankBy::Span(None)),
            (.., MapBy::Object(_)) => Some(RankBy::Fill(None)),
            _ => Some(RankBy::Slot),
        };
        let oversubscribed_cpus =
            fit == Fit::Loose && width > 1 && plan.oversubscribe == Some(true);
        let overload = policy.overload || (oversubscribed_cpus && bind_to.is_none());
        let splits_cores = bind_to == Some(Level::Hwthread) && !plan.hwthreads && mapped != bind_to;
        Ok(Self { policy, mapper, map_by, rank_by, binding, unit, fit, overload, splits_cores })
    }

    /// The order on one node. Version 5 refuses to bind wider than it maps, or to one of a core's
    /// threads unless threads count as CPUs. Such jobs are numbered as version 4 does: as mapped.
    pub fn order_on(&self, rank_by: RankBy, layout: Option<&Layout>) -> RankBy {
        let has_threads = layout
            .is_some_and(|all| all.objects(Level::Hwthread).len() > all.objects(Level::Core).len());
        let is_wider = matches!(self.policy.bind_to, Some(BindTo::Object(to)) if to < self.level());
        let is_version_4 = is_wider || (self.splits_cores && has_threads);
        match rank_by {
            _ if self.policy.rank_by.is_some() || !is_version_4 => rank_by,
            RankBy::Span(_) => RankBy::Fill(None),
            RankBy::Fill(_) => RankBy::Slot,
            other => other,
        }
    }

    /// The kind of object that each rank is mapped to within its node.
    pub fn level(&self) -> Level {
        match self.map_by {
            MapBy::Object(level) => level,
            _ => Level::Board,
        }
    }

    /// Whether the result depends on the nodes' hardware.
    pub fn needs_layout(&self) -> bool {
        let counts_objects = self.policy.span
            || self.mapper == Mapper::PerResource
            || matches!(self.rank_by, Some(RankBy::Span(_)));
        self.binding.is_some()
            || self.mapper == Mapper::Rankfile
            || (counts_objects && self.level() != Level::Board)
    }
}
