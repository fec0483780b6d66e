//! A node's usable hardware as a tree, numbered without gaps as hwloc numbers it.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use super::{Level, MAX_CPUS, Topology};
use crate::CpuSet;

/// The objects of each level, and which of them each hardware thread is in.
pub(super) struct Layout {
    objects: [Vec<Object>; Level::COUNT],
    /// By thread, then by level.
    parents: Vec<[u32; Level::COUNT]>,
    /// Nodes that are alike bind ranks to the same few sets, so each is built once.
    sets: RefCell<BTreeMap<Vec<u32>, Rc<CpuSet>>>,
}

pub(super) struct Object {
    /// The kernel's numbers for its threads, shared by the ranks bound to it.
    pub cpus: Rc<CpuSet>,
    /// Its threads' positions in the layout, ascending. Never empty.
    pub threads: Vec<u32>,
}

impl Layout {
    pub fn new(topology: &Topology, allowed: Option<&CpuSet>) -> Self {
        let mut usable = topology.cpus().intersection(&(0..MAX_CPUS).into());
        if let Some(allowed) = allowed {
            usable = usable.intersection(allowed);
        }
        // For each CPU, the listed object of each level that has it. Those in none share one.
        let mut listed = vec![[0; Level::COUNT]; usable.last().map_or(0, |cpu| cpu as usize + 1)];
        for level in Level::all() {
            for (object, number) in topology.objects(level).iter().zip(1..) {
                for cpu in object.intersection(&usable).iter() {
                    listed[cpu as usize][level as usize] = number;
                }
            }
        }
        let mut cpus: Vec<u32> = usable.iter().collect();
        cpus.iter().for_each(|&cpu| listed[cpu as usize][Level::Hwthread as usize] = cpu);
        cpus.sort_by_key(|&cpu| listed[cpu as usize]);

        let mut parents = vec![[0; Level::COUNT]; cpus.len()];
        let objects = Level::all().map(|level| {
            let mut positions = vec![None; listed.len().max(topology.objects(level).len() + 1)];
            let mut members: Vec<Vec<u32>> = Vec::new();
            for (thread, &cpu) in cpus.iter().enumerate() {
                let number = listed[cpu as usize][level as usize] as usize;
                let position = *positions[number].get_or_insert(members.len());
                members.resize(members.len().max(position + 1), Vec::new());
                members[position].push(thread as u32);
                parents[thread][level as usize] = position as u32;
            }
            let object = |threads: Vec<u32>| Object {
                cpus: Rc::new(threads.iter().map(|&thread| cpus[thread as usize]).collect()),
                threads,
            };
            members.into_iter().map(object).collect()
        });
        Self { objects, parents, sets: RefCell::default() }
    }

    pub fn objects(&self, level: Level) -> &[Object] {
        &self.objects[level as usize]
    }

    /// The position, within `level`, of the object that has `thread`.
    pub fn position(&self, thread: u32, level: Level) -> u32 {
        self.parents[thread as usize][level as usize]
    }

    /// The object of `level` that has `thread`.
    pub fn around(&self, thread: u32, level: Level) -> &Object {
        &self.objects(level)[self.position(thread, level) as usize]
    }

    /// The objects of `level` that begin within `outer`.
    pub fn inside<'a>(
        &'a self,
        outer: &'a Object,
        level: Level,
    ) -> impl Iterator<Item = &'a Object> {
        self.beginning_at(&outer.threads, level)
    }

    /// The objects of `level` that begin at one of `threads`.
    pub fn beginning_at<'a>(
        &'a self,
        threads: &'a [u32],
        level: Level,
    ) -> impl Iterator<Item = &'a Object> + Clone {
        threads.iter().filter_map(move |&thread| {
            Some(self.around(thread, level)).filter(|object| object.threads[0] == thread)
        })
    }

    /// The kernel's numbers for `threads`.
    pub fn cpus(&self, threads: &[u32]) -> Rc<CpuSet> {
        let mut known = self.sets.borrow_mut();
        if let Some(cpus) = known.get(threads) {
            return Rc::clone(cpus);
        }
        let each =
            threads.iter().flat_map(|&thread| self.around(thread, Level::Hwthread).cpus.iter());
        Rc::clone(known.entry(threads.into()).or_insert(Rc::new(each.collect())))
    }
}
