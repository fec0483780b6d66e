//! A set of numbers kept as sorted ranges, and written as `2,5-7`.
//!
//! Its size follows the number of gaps, not of members, so "every rank of a
//! million" is one pair. `u32::MAX` is never a member, which lets a length fit a `u32`.

mod text;

use std::{marker::PhantomData, ops::Range};

pub use self::text::ParseRangeSetError;
use crate::Rank;

/// A set of ranks.
pub type RankSet = RangeSet<Rank>;

/// A set of CPUs, or of other things that a node numbers.
pub type CpuSet = RangeSet<u32>;

/// A set of numbers of type `T`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RangeSet<T> {
    /// Ascending, none empty, no two touching.
    ranges: Vec<Range<u32>>,
    len: u32,
    member: PhantomData<T>,
}

impl<T> RangeSet<T> {
    /// The empty set.
    pub const fn new() -> Self {
        Self { ranges: Vec::new(), len: 0, member: PhantomData }
    }

    /// How many members it has.
    pub fn len(&self) -> u32 {
        self.len
    }

    /// Whether it has no member.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its runs of consecutive members, ascending.
    pub fn ranges(&self) -> impl DoubleEndedIterator<Item = Range<u32>> + Clone + '_ {
        self.ranges.iter().cloned()
    }

    /// Adds every member of `other`.
    pub fn extend_with(&mut self, other: &Self) {
        if other.ranges.len() <= 1 {
            return other.ranges().for_each(|range| self.insert_range(range));
        }
        // The later ranges are set aside, so that they move once and not for every insertion.
        let own = std::mem::take(&mut self.ranges);
        self.ranges.reserve(own.len() + other.ranges.len());
        let mut later = &own[..];
        for range in other.ranges() {
            let (reached, rest) = later.split_at(later.partition_point(|it| it.start <= range.end));
            self.ranges.extend_from_slice(reached);
            self.insert_range(range);
            later = rest;
        }
        self.ranges.extend_from_slice(later);
    }

    /// Removes every member of `other`.
    pub fn subtract(&mut self, other: &Self) {
        other.ranges().for_each(|range| self.remove_range(range));
    }

    /// The members of either set.
    pub fn union(&self, other: &Self) -> Self {
        Self::from_ranges(self.ranges().chain(other.ranges()).collect())
    }

    /// The members of both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        let (few, many) =
            if self.ranges.len() <= other.ranges.len() { (self, other) } else { (other, self) };
        let mut both = Self::new();
        for range in few.ranges() {
            for hit in &many.ranges[many.overlapping(&range)] {
                both.insert_range(hit.start.max(range.start)..hit.end.min(range.end));
            }
        }
        both
    }

    /// The members that `other` lacks.
    pub fn difference(&self, other: &Self) -> Self {
        let mut rest = Self::new();
        for range in self.ranges() {
            let mut start = range.start;
            for hit in &other.ranges[other.overlapping(&range)] {
                rest.insert_range(start..hit.start);
                start = hit.end;
            }
            rest.insert_range(start..range.end);
        }
        rest
    }

    /// Whether `other` has every member of this set.
    pub fn is_subset(&self, other: &Self) -> bool {
        self.ranges.iter().all(|range| {
            other.ranges[other.overlapping(range)]
                .first()
                .is_some_and(|hit| hit.start <= range.start && range.end <= hit.end)
        })
    }

    /// Whether the sets have no member in common.
    pub fn is_disjoint(&self, other: &Self) -> bool {
        self.ranges.iter().all(|range| other.overlapping(range).is_empty())
    }

    /// Adds every number in `range`.
    pub fn insert_range(&mut self, range: Range<u32>) {
        if range.is_empty() {
            return;
        }
        match self.ranges.last_mut() {
            Some(last) if last.end > range.start => {}
            Some(last) if last.end == range.start => {
                self.len += range.end - range.start;
                last.end = range.end;
                return;
            }
            _ => {
                self.len += range.end - range.start;
                self.ranges.push(range);
                return;
            }
        }
        let touching =
            self.overlapping(&(range.start.saturating_sub(1)..range.end.saturating_add(1)));
        let merged = self.ranges[touching.clone()]
            .iter()
            .fold(range, |all, hit| all.start.min(hit.start)..all.end.max(hit.end));
        self.replace(touching, [merged]);
    }

    fn remove_range(&mut self, range: Range<u32>) {
        let hits = self.overlapping(&range);
        if !hits.is_empty() {
            let before = self.ranges[hits.start].start..range.start;
            let after = range.end..self.ranges[hits.end - 1].end;
            self.replace(hits, [before, after]);
        }
    }

    fn replace<const N: usize>(&mut self, positions: Range<usize>, with: [Range<u32>; N]) {
        let with = with.into_iter().filter(|range| !range.is_empty());
        let added: u32 = with.clone().map(|range| range.end - range.start).sum();
        let removed: u32 =
            self.ranges.splice(positions, with).map(|range| range.end - range.start).sum();
        self.len = self.len - removed + added;
    }

    /// The positions of the ranges that share a member with `range`.
    fn overlapping(&self, range: &Range<u32>) -> Range<usize> {
        let first = self.ranges.partition_point(|own| own.end <= range.start);
        first..first + self.ranges[first..].partition_point(|own| own.start < range.end)
    }

    fn from_ranges(mut ranges: Vec<Range<u32>>) -> Self {
        ranges.sort_by_key(|range| range.start);
        let mut set = Self::new();
        ranges.into_iter().for_each(|range| set.insert_range(range));
        set
    }
}

impl<T: From<u32> + Into<u32>> RangeSet<T> {
    /// Adds `item`, and says whether it was new.
    pub fn insert(&mut self, item: T) -> bool {
        let before = self.len;
        self.insert_range(single(item.into()));
        self.len != before
    }

    /// Removes `item`, and says whether it was there.
    pub fn remove(&mut self, item: T) -> bool {
        let before = self.len;
        self.remove_range(single(item.into()));
        self.len != before
    }

    /// Whether `item` is a member.
    pub fn contains(&self, item: T) -> bool {
        !self.overlapping(&single(item.into())).is_empty()
    }

    /// Its members, ascending.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = T> + Clone + '_ {
        self.ranges().flatten().map(T::from)
    }

    /// Its lowest member.
    pub fn first(&self) -> Option<T> {
        self.iter().next()
    }

    /// Its highest member.
    pub fn last(&self) -> Option<T> {
        self.iter().next_back()
    }

    /// How many members are below `item`, if it is a member.
    pub fn position(&self, item: T) -> Option<u32> {
        let item = item.into();
        let hit = self.overlapping(&single(item)).next()?;
        let before: u32 = self.ranges[..hit].iter().map(|range| range.end - range.start).sum();
        Some(before + (item - self.ranges[hit].start))
    }

    /// The member that has `position` members below it.
    pub fn nth(&self, mut position: u32) -> Option<T> {
        for range in self.ranges() {
            match position.checked_sub(range.end - range.start) {
                Some(rest) => position = rest,
                None => return Some(T::from(range.start + position)),
            }
        }
        None
    }
}

fn single(item: u32) -> Range<u32> {
    item..item.saturating_add(1)
}

impl<T> Default for RangeSet<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> From<Range<u32>> for RangeSet<T> {
    fn from(range: Range<u32>) -> Self {
        let mut set = Self::new();
        set.insert_range(range);
        set
    }
}

impl<T: Into<u32>> FromIterator<T> for RangeSet<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut runs: Vec<Range<u32>> = Vec::new();
        for item in items.into_iter().map(|item| single(item.into())) {
            match runs.last_mut() {
                Some(run) if run.end == item.start => run.end = item.end,
                _ => runs.push(item),
            }
        }
        Self::from_ranges(runs)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{collection::btree_set, prelude::*, test_runner::RngSeed};

    use super::*;

    fn set<'a>(items: impl IntoIterator<Item = &'a u32>) -> CpuSet {
        items.into_iter().copied().collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn behaves_as_a_plain_set(a in btree_set(0..40u32, 0..30), b in btree_set(0..40u32, 0..30)) {
            let (x, y) = (set(&a), set(b.iter().rev()));
            prop_assert_eq!(&x.iter().collect::<BTreeSet<_>>(), &a);
            prop_assert_eq!(x.len() as usize, a.len());
            prop_assert_eq!(&x.to_string().parse::<CpuSet>().unwrap(), &x);
            prop_assert_eq!(x.union(&y), set(a.union(&b)));
            prop_assert_eq!(x.intersection(&y), set(a.intersection(&b)));
            prop_assert_eq!(x.difference(&y), set(a.difference(&b)));
            prop_assert_eq!(x.is_subset(&y), a.is_subset(&b));
            prop_assert_eq!(x.is_disjoint(&y), a.is_disjoint(&b));
            let mut changed = x.clone();
            changed.extend_with(&y);
            prop_assert_eq!(&changed, &x.union(&y));
            changed.subtract(&x);
            prop_assert_eq!(&changed, &y.difference(&x));
            for item in 0..40 {
                let position = a.iter().position(|&own| own == item).map(|at| at as u32);
                prop_assert_eq!(x.position(item), position);
                prop_assert_eq!(x.nth(item), a.iter().nth(item as usize).copied());
                prop_assert_eq!(x.clone().remove(item), a.contains(&item));
                prop_assert_eq!(x.clone().insert(item), !x.contains(item));
            }
        }
    }
}
