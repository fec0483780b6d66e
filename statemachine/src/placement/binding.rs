//! Choosing CPUs for the ranks of one job on one node.
//!
//! A rank claims the first free CPU of the object that it is mapped to, and is bound to
//! the object around that CPU. So an object takes as many ranks as it has CPUs.

use std::rc::Rc;

use super::{
    Level, SlotList,
    layout::{Layout, Object},
    rules::{Fit, Rules},
};
use crate::CpuSet;

pub(super) struct Cpus {
    pub layout: Rc<Layout>,
    /// By thread: whether a rank of this job or another has claimed it.
    claimed: Vec<bool>,
    /// What other jobs are bound to.
    held: CpuSet,
}

pub(super) struct Claim {
    /// The first thread claimed.
    pub thread: u32,
    pub cpus: Rc<CpuSet>,
}

/// A CPU list, resolved for one node.
pub(super) struct Listed {
    units: Vec<Vec<u32>>,
    pub threads: Vec<u32>,
    cpus: Rc<CpuSet>,
}

impl Listed {
    pub fn new(list: &SlotList, layout: &Layout, unit: Level) -> Option<Self> {
        let mut units = list.resolve(layout, unit)?;
        let mut seen = CpuSet::new();
        units.retain(|unit| seen.insert(unit[0]));
        let threads = units.concat();
        Some(Self { cpus: layout.cpus(&threads), threads, units })
    }
}

impl Cpus {
    pub fn new(layout: Rc<Layout>, held: &CpuSet) -> Self {
        let threads = layout.objects(Level::Hwthread);
        let claimed = threads.iter().map(|thread| !thread.cpus.is_disjoint(held)).collect();
        Self { layout, claimed, held: held.clone() }
    }

    /// Claims CPUs within `object` for one rank.
    pub fn claim(&mut self, object: &Object, level: Level, rules: &Rules) -> Option<Claim> {
        let layout = Rc::clone(&self.layout);
        if rules.policy.cpus_per_rank.is_some_and(|width| width > 1) {
            let within_package = rules.fit == Fit::Strict && rules.level() == Level::Board;
            let mut scopes = match within_package {
                true => layout.objects(Level::Package).iter(),
                false => std::slice::from_ref(object).iter(),
            };
            return scopes.find_map(|scope| {
                let units = layout.beginning_at(self.unclaimed_part(scope), rules.unit);
                self.claim_several(units.map(|unit| &unit.threads[..]), rules)
            });
        }
        let mut units = layout.beginning_at(self.unclaimed_part(object), rules.unit);
        let unit = units.find(|unit| self.is_free(&unit.threads))?;
        self.mark(&unit.threads, true);
        let cpus = &layout.around(unit.threads[0], level).cpus;
        let cpus = match cpus.is_disjoint(&self.held) {
            true => Rc::clone(cpus),
            false => Rc::new(cpus.difference(&self.held)),
        };
        Some(Claim { thread: unit.threads[0], cpus })
    }

    /// Claims CPUs for one rank from a CPU list.
    pub fn claim_listed(&mut self, list: &Listed, rules: &Rules) -> Option<Claim> {
        if rules.policy.ordered || rules.policy.cpus_per_rank.is_some() {
            return self.claim_several(list.units.iter().map(Vec::as_slice), rules);
        }
        let thread = *list.threads.first().filter(|_| list.cpus.is_disjoint(&self.held))?;
        match list.units.iter().find(|unit| self.is_free(unit)) {
            Some(unit) => self.mark(unit, true),
            None if rules.fit == Fit::Loose => {}
            None => return None,
        }
        Some(Claim { thread, cpus: Rc::clone(&list.cpus) })
    }

    /// Claims `threads`, even if ranks of this job have them.
    pub fn claim_exactly(&mut self, threads: &[u32]) -> Option<Claim> {
        let cpus = Some(self.layout.cpus(threads)).filter(|cpus| cpus.is_disjoint(&self.held))?;
        self.mark(threads, true);
        Some(Claim { thread: *threads.first()?, cpus })
    }

    /// Lets `threads` be claimed again, for a job that allows overloading.
    pub fn reopen(&mut self, threads: &[u32]) {
        self.mark(threads, false);
        if !self.held.is_empty() {
            self.held.subtract(&self.layout.cpus(threads));
        }
    }

    fn claim_several<'a>(
        &mut self,
        mut units: impl Iterator<Item = &'a [u32]> + Clone,
        rules: &Rules,
    ) -> Option<Claim> {
        let width = rules.policy.cpus_per_rank.unwrap_or(1) as usize;
        let stride = rules.policy.stride.unwrap_or(1) as usize;
        // Each series of steps is tried once; the one that begins lowest wins.
        let mut best: Option<(usize, Vec<&[u32]>)> = None;
        for offset in 0..stride {
            let steps = units.clone().zip(offset..).step_by(stride);
            let mut free = steps.filter(|(unit, _)| self.is_free(unit)).take(width).peekable();
            let start = free.peek().map_or(usize::MAX, |&(_, position)| position);
            let free: Vec<_> = free.map(|(unit, _)| unit).collect();
            if free.len() == width && best.as_ref().is_none_or(|&(lowest, _)| start < lowest) {
                best = Some((start, free));
            }
            if units.next().is_none() {
                break;
            }
        }
        self.claim_exactly(&best?.1.concat())
    }

    /// The threads of `object`, from its first that is not claimed.
    fn unclaimed_part<'a>(&self, object: &'a Object) -> &'a [u32] {
        let claimed = object.threads.iter().take_while(|&&thread| self.claimed[thread as usize]);
        &object.threads[claimed.count()..]
    }

    fn is_free(&self, threads: &[u32]) -> bool {
        threads.iter().all(|&thread| !self.claimed[thread as usize])
    }

    fn mark(&mut self, threads: &[u32], claimed: bool) {
        threads.iter().for_each(|&thread| self.claimed[thread as usize] = claimed);
    }
}
