//! Triggers: named conditions that the fold itself watches.
//!
//! A trigger fires when its condition becomes true, as judged at the end of a write. Because it
//! fires inside the fold, it does so once on every server, whatever fails over.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::Bound,
    slice,
    sync::Arc,
};

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Store,
    names::{check_confined, check_path},
};
use crate::{Entry, Invalid, Json, Key, Keys, Rejection, Selector, Seq, Version, limits};

// What one firing may carry, and the latest firings of all triggers together. Unlike the limits,
// these are part of what a log means.
const CARRIED_BYTES: usize = 4 << 20;
const ALL_CARRIED_BYTES: usize = 256 << 20;
/// Firings may carry `ALL_CARRIED_BYTES` in a burst, and this much a millisecond in the long run.
const CARRIED_BYTES_PER_MS: usize = 16 << 10;

/// What a trigger waits for, and what it carries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TriggerSpec {
    /// Its name. One of the form `SEGMENT/NAME` is removed with that segment.
    pub name: String,
    /// Its condition.
    pub when: When,
    /// Whether it fires each time the condition becomes true, or only the first.
    #[serde(default)]
    pub repeat: bool,
    /// A prefix, within one segment, whose keys it carries when it fires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attach: Option<String>,
}

/// A trigger's condition. A counter that is absent or no number meets none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "`when` takes `key` with one of `at_least`, `at_most` and `equals` \
    (a whole number); or `equal` (a list of keys); or `gate`, with or without `job`")]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum When {
    /// A counter is at or above a level.
    AtLeast { key: Key, at_least: i64 },
    /// A counter is at or below a level.
    AtMost { key: Key, at_most: i64 },
    /// A counter is exactly at a level.
    Equals { key: Key, equals: i64 },
    /// Several counters are equal.
    Equal { equal: Vec<Key> },
    /// A gate of this name opens, in the given job or in any.
    Gate {
        gate: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        job: Option<u64>,
    },
}

impl When {
    /// The counters that it watches.
    pub fn counters(&self) -> &[Key] {
        match self {
            Self::AtLeast { key, .. } | Self::AtMost { key, .. } | Self::Equals { key, .. } => {
                slice::from_ref(key)
            }
            Self::Equal { equal } => equal,
            Self::Gate { .. } => &[],
        }
    }

    fn holds(&self, keys: &Keys, version: Version) -> bool {
        // Version 1 saw no number but a whole one of 64 bits, with no point or exponent.
        let is_seen = |value: &&Json| version >= Version::V2 || value.as_i64().is_some();
        let value = |key: &Key| keys.get(key.as_str()).map(|entry| &entry.value).filter(is_seen);
        let Some(first) = self.counters().first().and_then(value) else { return false };
        let is = |test: fn(Ordering) -> bool, other: &Json| {
            first.compare_numbers(other).is_some_and(test)
        };
        match self {
            Self::AtLeast { at_least, .. } => is(Ordering::is_ge, &Json::from(*at_least)),
            Self::AtMost { at_most, .. } => is(Ordering::is_le, &Json::from(*at_most)),
            Self::Equals { equals, .. } => is(Ordering::is_eq, &Json::from(*equals)),
            Self::Equal { equal } => {
                equal.iter().all(|key| value(key).is_some_and(|other| is(Ordering::is_eq, other)))
            }
            Self::Gate { .. } => false,
        }
    }

    fn subjects(&self) -> Vec<Subject> {
        match self {
            Self::AtLeast { key, at_least: level }
            | Self::AtMost { key, at_most: level }
            | Self::Equals { key, equals: level } => vec![Subject::Level(key.clone(), *level)],
            Self::Equal { equal } => equal.iter().cloned().map(Subject::Counter).collect(),
            Self::Gate { gate, job } => vec![Subject::Gate(*job, gate.clone())],
        }
    }
}

fn count(keys: &Keys, key: &Key) -> Option<i64> {
    keys.get(key.as_str())?.value.as_i64()
}

impl TriggerSpec {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        check_path("trigger name", &self.name)?;
        let counters = self.when.counters();
        Invalid::at_most(limits::STEPS, "counters in a trigger", counters.len())?;
        counters.iter().try_for_each(Key::check)?;
        self.attach.as_deref().map_or(Ok(()), check_confined)?;
        match &self.when {
            When::Equal { equal } if equal.len() < 2 => {
                Err(Invalid::malformed("trigger", &self.name, "`equal` needs two keys or more"))
            }
            When::Gate { gate, .. } => check_path("gate name", gate),
            _ => Ok(()),
        }
    }
}

/// A trigger and what has become of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Trigger {
    /// Its definition.
    #[serde(flatten)]
    pub spec: TriggerSpec,
    /// Whether it will fire as soon as its condition holds.
    pub armed: bool,
    /// Its latest firing, for latecomers.
    #[schema(value_type = Option<Firing>)]
    pub fired: Option<Arc<Firing>>,
}

impl Trigger {
    /// The size of the values in its latest firing.
    pub fn carried_bytes(&self) -> usize {
        self.fired.iter().flat_map(|firing| &firing.values).map(|entry| entry.bytes()).sum()
    }
}

/// What a trigger saw when it fired: the body of a `trigger.fired` event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Firing {
    /// The trigger's name.
    pub trigger: String,
    /// The `seq` of the event.
    pub revision: Seq,
    /// Which firing this is, from 1.
    pub count: u64,
    /// Its counters, if they are whole numbers of 64 bits.
    #[schema(value_type = BTreeMap<String, i64>)]
    pub counters: BTreeMap<Key, i64>,
    /// The job whose gate opened.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<u64>,
    /// The keys under its attached prefix.
    #[schema(value_type = Vec<Entry>)]
    pub values: Vec<Arc<Entry>>,
    /// Whether there were more values than there was room to carry.
    pub truncated: bool,
}

/// Something whose change may fire a trigger.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Subject {
    /// A counter that reaches, passes or leaves this level.
    Level(Key, i64),
    Counter(Key),
    Gate(Option<u64>, String),
}

/// All triggers. Cheap to clone.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Triggers {
    by_name: OrdMap<String, Trigger>,
    /// The triggers that may yet fire, so that a write looks only at its own.
    watchers: OrdMap<Subject, OrdSet<String>>,
    /// The sum of [`Trigger::carried_bytes`].
    carried: usize,
    /// What firings have carried lately. It drains as the log's time passes.
    #[serde(default)]
    burst: usize,
    /// The keys that the current write has changed, and what they counted before it.
    #[serde(skip)]
    touched: BTreeMap<Key, Option<i64>>,
}

impl Triggers {
    /// One trigger.
    pub fn get(&self, name: &str) -> Option<&Trigger> {
        self.by_name.get(name)
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    /// The triggers whose names sort after `name`, in order.
    pub fn after(&self, name: &str) -> impl Iterator<Item = &Trigger> {
        let bounds = (Bound::Excluded(name.to_owned()), Bound::Unbounded);
        self.by_name.range(bounds).map(|(_, trigger)| trigger)
    }

    pub(super) fn rest(&mut self, millis: u64) {
        self.burst =
            self.burst.saturating_sub(CARRIED_BYTES_PER_MS.saturating_mul(millis as usize));
    }

    /// Call this before changing a key.
    pub(super) fn touch(&mut self, key: &Key, keys: &Keys) {
        if !self.watchers.is_empty() {
            self.touched.entry(key.clone()).or_insert_with(|| count(keys, key));
        }
    }

    fn watching(&self, spans: impl IntoIterator<Item = [Subject; 2]>) -> BTreeSet<String> {
        let sets = spans.into_iter().flat_map(|[first, last]| self.watchers.range(first..=last));
        sets.flat_map(|(_, names)| names).cloned().collect()
    }

    fn unwatch(&mut self, spec: &TriggerSpec) {
        for subject in spec.when.subjects() {
            if let Some(names) = self.watchers.get_mut(&subject) {
                names.remove(&spec.name);
                if names.is_empty() {
                    self.watchers.remove(&subject);
                }
            }
        }
    }
}

impl Store {
    /// Defining a trigger again in the same way joins it, so that every rank may do so.
    pub(super) fn define_trigger(
        &mut self,
        spec: TriggerSpec,
        has_opened: &dyn Fn(u64, &str) -> bool,
    ) -> Result<(), Rejection> {
        match self.triggers.get(&spec.name) {
            Some(existing) if existing.spec == spec => return Ok(()),
            Some(_) => return Err(Rejection::TriggerExists(spec.name)),
            None => self.announce("trigger.created", &spec.name, &spec),
        }
        for subject in spec.when.subjects() {
            self.triggers.watchers.entry(subject).or_default().insert(spec.name.clone());
        }
        let trigger = Trigger { spec: spec.clone(), armed: true, fired: None };
        self.triggers.by_name.insert(spec.name.clone(), trigger);
        match spec.when {
            When::Gate { gate, job: Some(job) } if has_opened(job, &gate) => {
                self.fire(&spec.name, Some(job));
            }
            _ => self.judge(&spec.name),
        }
        Ok(())
    }

    pub(super) fn delete_trigger(&mut self, name: &str) -> Result<(), Rejection> {
        let trigger = self.triggers.by_name.remove(name);
        let trigger = trigger.ok_or_else(|| Rejection::UnknownTrigger(name.into()))?;
        self.triggers.unwatch(&trigger.spec);
        self.triggers.carried -= trigger.carried_bytes();
        self.announce("trigger.deleted", name, &trigger.spec);
        Ok(())
    }

    pub(super) fn delete_triggers_under(&mut self, prefix: &str) {
        let names = self.triggers.after(prefix).map(|trigger| trigger.spec.name.clone());
        for name in names.take_while(|name| name.starts_with(prefix)).collect::<Vec<_>>() {
            let _ = self.delete_trigger(&name);
        }
    }

    pub(crate) fn gate_opened(&mut self, job: Option<u64>, gate: &str) {
        let of = |job| [job; 2].map(|job| Subject::Gate(job, gate.into()));
        for name in self.triggers.watching([of(job), of(None)]) {
            self.fire(&name, job);
        }
    }

    /// Fires or rearms each trigger whose counters have changed.
    pub(super) fn judge_touched(&mut self) {
        let spans = mem::take(&mut self.triggers.touched).into_iter().flat_map(|(key, before)| {
            let levels = match (before, count(&self.keys, &key)) {
                (Some(before), Some(after)) => [before.min(after), before.max(after)],
                _ => [i64::MIN, i64::MAX],
            };
            let crossed = levels.map(|level| Subject::Level(key.clone(), level));
            [crossed, [key.clone(), key].map(Subject::Counter)]
        });
        for name in self.triggers.watching(spans) {
            self.judge(&name);
        }
    }

    /// Fires or rearms every trigger on counters that may yet fire.
    pub(crate) fn judge_all_counters(&mut self) {
        let watchers = self.triggers.watchers.iter();
        let of_counters = watchers.filter(|(subject, _)| !matches!(subject, Subject::Gate(..)));
        let names: BTreeSet<_> = of_counters.flat_map(|(_, names)| names).cloned().collect();
        for name in names {
            self.judge(&name);
        }
    }

    fn judge(&mut self, name: &str) {
        let version = self.version();
        let Some(trigger) = self.triggers.by_name.get_mut(name) else { return };
        if !trigger.spec.when.holds(&self.keys, version) {
            trigger.armed = true;
        } else if trigger.armed {
            self.fire(name, None);
        }
    }

    fn fire(&mut self, name: &str, job: Option<u64>) {
        let Some(before) = self.triggers.by_name.remove(name) else { return };
        self.triggers.carried -= before.carried_bytes();
        let Trigger { spec, fired, .. } = before;
        let counters = spec.when.counters().iter();
        let (values, truncated) = self.attached(spec.attach.as_deref());
        let firing = Arc::new(Firing {
            trigger: name.into(),
            revision: self.seq().next(),
            count: fired.map_or(0, |last| last.count) + 1,
            counters: counters
                .filter_map(|key| Some((key.clone(), count(&self.keys, key)?)))
                .collect(),
            job,
            values,
            truncated,
        });
        self.announce("trigger.fired", name, &firing);
        if !spec.repeat {
            self.triggers.unwatch(&spec);
        }
        // Each opening of a gate is a new occasion; a counter must first leave its level.
        let armed = spec.repeat && matches!(spec.when, When::Gate { .. });
        let after = Trigger { spec, armed, fired: Some(firing) };
        self.triggers.carried += after.carried_bytes();
        self.triggers.burst += after.carried_bytes();
        self.triggers.by_name.insert(name.into(), after);
    }

    /// The entries under `prefix` that there is room for, and whether some were left out.
    fn attached(&self, prefix: Option<&str>) -> (Vec<Arc<Entry>>, bool) {
        let Some(selector) = prefix.map(Selector::prefix) else { return (Vec::new(), false) };
        let taken = self.triggers.carried.max(self.triggers.burst);
        let room = ALL_CARRIED_BYTES.saturating_sub(taken).min(CARRIED_BYTES);
        let mut bytes = 0;
        let fitting = self.keys.select(&selector, None).take_while(|entry| {
            bytes += entry.bytes();
            bytes <= room
        });
        (fitting.cloned().collect(), bytes > room)
    }
}
