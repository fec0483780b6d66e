//! The fold against a model that has no indexes and takes no short cuts.

use std::collections::BTreeMap;

use proptest::{collection, option, prelude::*, sample::select, test_runner::RngSeed};
use uuid::Uuid;

use super::{Jobs, key};
use crate::{
    Condition, Entry, Json, Key, LeaseId, Operation, Selector, Seq, TokenMode, Tokens, TriggerSpec,
    Txn, Version, When, Write, encoding,
    fold::{Action, Command, State},
    replies::Guard,
};

#[derive(Clone, Default)]
struct Model {
    /// The kind and name of every event so far.
    events: Vec<(&'static str, String)>,
    keys: BTreeMap<Key, Entry>,
    /// Each lease's time to live and deadline.
    leases: BTreeMap<LeaseId, (u64, u64)>,
    /// Each trigger, whether its condition held when last judged, and whether it has fired.
    triggers: BTreeMap<String, (TriggerSpec, bool, bool)>,
}

impl Model {
    fn emit(&mut self, kind: &'static str, name: &impl ToString) -> Seq {
        self.events.push((kind, name.to_string()));
        Seq(self.events.len() as u64)
    }

    fn select(&self, Selector { prefix, tokens, mode, not, value }: &Selector) -> Vec<Entry> {
        let passes = |entry: &&Entry| {
            let shared = entry.tokens.intersection(tokens).count();
            let (all, only) = (shared == tokens.len(), shared == entry.tokens.len());
            let matched = match mode {
                TokenMode::All => all,
                TokenMode::Any => shared > 0,
                TokenMode::Exactly => all && only,
                TokenMode::Only => only && shared > 0,
            };
            entry.key.as_str().starts_with(prefix)
                && (tokens.is_empty() || matched != *not)
                && (value.is_none() || entry.value.as_i64().is_some_and(|number| number >= 1))
        };
        self.keys.values().filter(passes).cloned().collect()
    }

    fn delete(&mut self, doomed: impl IntoIterator<Item = Entry>) {
        for entry in doomed {
            self.keys.remove(&entry.key);
            self.emit("key.deleted", &entry.key);
        }
    }

    fn operate(&mut self, operation: Operation) -> Option<()> {
        match operation {
            Operation::Put { key, value, tokens, lease } => {
                lease.is_none_or(|id| self.leases.contains_key(&id)).then_some(())?;
                let revision = self.emit("key.put", &key);
                self.keys.insert(key.clone(), Entry { key, value, revision, tokens, lease });
            }
            Operation::Increment { key, by } => {
                let old = self.keys.get(&key).cloned();
                let count = old.as_ref().map_or(Some(0), |old| old.value.as_i64())?;
                let (tokens, lease) = old.map(|old| (old.tokens, old.lease)).unwrap_or_default();
                let value = count.checked_add(by)?.into();
                self.operate(Operation::Put { key, value, tokens, lease })?;
            }
            Operation::Delete { key } => self.delete(self.keys.get(&key).cloned()),
            Operation::DeleteMatching(selector) => self.delete(self.select(&selector)),
        }
        Some(())
    }

    fn end_lease(&mut self, id: LeaseId, kind: &'static str) -> Option<()> {
        self.leases.remove(&id)?;
        self.emit(kind, &id);
        let mut doomed = self.select(&Selector::default());
        doomed.retain(|entry| entry.lease == Some(id));
        self.delete(doomed);
        Some(())
    }

    fn expire(&mut self, now: u64) {
        let mut due: Vec<_> = self.leases.iter().map(|(id, (_, end))| (*end, *id)).collect();
        due.sort_unstable();
        for (_, id) in due.into_iter().filter(|(end, _)| *end <= now) {
            self.end_lease(id, "lease.expired");
        }
        self.judge();
    }

    fn judge(&mut self) {
        let count = |key: &Key| self.keys.get(key).and_then(|entry| entry.value.as_i64());
        for (spec, held, fired) in self.triggers.values_mut() {
            let holds = match &spec.when {
                When::AtLeast { key, at_least } => count(key).is_some_and(|n| n >= *at_least),
                When::AtMost { key, at_most } => count(key).is_some_and(|n| n <= *at_most),
                When::Equals { key, equals } => count(key) == Some(*equals),
                When::Equal { equal } => {
                    count(&equal[0]).is_some_and(|n| count(&equal[1]) == Some(n))
                }
                When::Gate { .. } => false,
            };
            if holds && !*held && (spec.repeat || !*fired) {
                *fired = true;
                self.events.push(("trigger.fired", spec.name.clone()));
            }
            *held = holds;
        }
    }

    /// The model after a write, unless the write is rejected.
    fn after(mut self, write: Write, now: u64) -> Option<Self> {
        match write {
            Write::Txn(Txn { conditions, operations }) => {
                for Condition { key, revision, .. } in conditions {
                    let found = self.keys.get(&key).map_or(Seq(0), |entry| entry.revision);
                    revision.map_or(found != Seq(0), |wanted| wanted == found).then_some(())?;
                }
                operations.into_iter().try_for_each(|operation| self.operate(operation))?;
            }
            Write::GrantLease { ttl_ms, .. } => {
                let id = LeaseId(self.emit("lease.granted", &(self.events.len() + 1)).0);
                self.leases.insert(id, (ttl_ms, now + ttl_ms));
            }
            Write::RenewLease(id) => {
                self.leases.get_mut(&id).map(|(ttl, end)| *end = now + *ttl)?
            }
            Write::RevokeLease(id) => self.end_lease(id, "lease.revoked")?,
            Write::DefineTrigger(spec) => match self.triggers.get(&spec.name) {
                Some((existing, ..)) => (*existing == spec).then_some(())?,
                None => {
                    self.emit("trigger.created", &spec.name);
                    self.triggers.insert(spec.name.clone(), (spec, false, false));
                }
            },
            Write::DeleteTrigger(name) => {
                self.triggers.remove(&name)?;
                self.emit("trigger.deleted", &name);
            }
        }
        self.judge();
        Some(self)
    }

    /// Points the lease ids that were drawn at random at leases that exist, most of the time.
    fn aim(&self, write: &mut Write) {
        let aim = |id: &mut LeaseId| *id = *self.leases.keys().nth(id.0 as usize).unwrap_or(id);
        match write {
            Write::RenewLease(id) | Write::RevokeLease(id) => aim(id),
            Write::Txn(txn) => txn.operations.iter_mut().for_each(|operation| {
                if let Operation::Put { lease: Some(id), .. } = operation {
                    aim(id);
                }
            }),
            _ => {}
        }
    }
}

fn keys() -> impl Strategy<Value = Key> {
    select(&["a/1", "a/1/x", "a/2", "a-b/1", "b/1", "b/2"]).prop_map(key)
}

fn tokens() -> impl Strategy<Value = Tokens> {
    collection::btree_set(select(&["red", "green", "blue"]).prop_map(String::from), 0..3)
}

fn selectors() -> impl Strategy<Value = Selector> {
    let modes = select(&[TokenMode::All, TokenMode::Any, TokenMode::Exactly, TokenMode::Only]);
    let parts = (select(&["", "a", "a/1", "b/"]), tokens(), modes, any::<(bool, bool)>());
    parts.prop_map(|(prefix, tokens, mode, (not, tested))| {
        let value = tested.then(|| ">=1".parse().unwrap());
        Selector { prefix: prefix.into(), tokens, mode, not, value }
    })
}

fn writes() -> impl Strategy<Value = Write> {
    let leases = || (0..2_u64).prop_map(LeaseId);
    let names = || select(&["t", "u", "v"]).prop_map(String::from);
    let values = select(&["0", "1", "2", "9223372036854775807", "\"text\""]);
    let put = (keys(), values, tokens(), option::weighted(0.2, leases()));
    let operation = prop_oneof![
        5 => put.prop_map(|(key, value, tokens, lease)| {
            Operation::Put { key, value: value.parse::<Json>().unwrap(), tokens, lease }
        }),
        4 => (keys(), -1..2_i64).prop_map(|(key, by)| Operation::Increment { key, by }),
        1 => keys().prop_map(|key| Operation::Delete { key }),
        1 => selectors().prop_map(Operation::DeleteMatching),
    ];
    let condition = (keys(), option::of(0..3_u64)).prop_map(|(key, revision)| Condition {
        key,
        revision: revision.map(Seq),
        value: None,
    });
    let txn = (option::weighted(0.2, condition), collection::vec(operation, 1..4));
    let when = prop_oneof![
        keys().prop_map(|key| When::AtLeast { key, at_least: 1 }),
        keys().prop_map(|key| When::AtMost { key, at_most: 0 }),
        keys().prop_map(|key| When::Equals { key, equals: 1 }),
        collection::vec(keys(), 2).prop_map(|equal| When::Equal { equal }),
    ];
    prop_oneof![
        12 => txn.prop_map(|(condition, operations)| {
            Write::Txn(Txn { conditions: Vec::from_iter(condition), operations })
        }),
        2 => (1..20_u64).prop_map(|ttl_ms| Write::GrantLease { ttl_ms, segment: None }),
        1 => leases().prop_map(Write::RenewLease),
        1 => leases().prop_map(Write::RevokeLease),
        3 => (names(), when, any::<bool>()).prop_map(|(name, when, repeat)| {
            Write::DefineTrigger(TriggerSpec { name, when, repeat, attach: Some("a/".into()) })
        }),
        1 => names().prop_map(Write::DeleteTrigger),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn the_fold_agrees_with_a_plain_model_through_repeats_and_snapshots(
        steps in collection::vec((writes(), selectors(), option::of(keys()), 0..8_u8), 1..60),
    ) {
        let (mut state, mut model) = (State::<Jobs>::default(), Model::default());
        let mut events = Vec::new();
        for (now, (mut write, selector, after, luck)) in (1..).zip(steps) {
            model.expire(now);
            model.aim(&mut write);
            let request = Uuid::from_u128(now.into());
            let action = Action::<super::Fact>::Write(write.clone(), None, 0);
            let guard = if now % 2 == 0 { Guard::dated(0) } else { Guard::keyed(7) };
            let command = Command { request, guard: Some(guard), time: now, action };
            let logged = command.encode(Version::NEWEST).unwrap();
            let command = || Command::decode(&logged, Version::NEWEST).unwrap().1;
            state.apply(Version::NEWEST, command());
            events.append(&mut state.store.journal.pending);
            if luck == 0 {
                state = encoding::read(&*encoding::to_vec(&state.frozen()).unwrap()).unwrap();
                state.thaw();
            }
            if luck <= 1 {
                state.apply(Version::NEWEST, command());
            }

            let expected = model.clone().after(write, now);
            prop_assert_eq!(state.written(request, guard).is_ok(), expected.is_some());
            model = expected.unwrap_or(model);
            let headers = events.iter().map(|event| event.header());
            let told: Vec<_> = headers.map(|it| (it.kind, it.name.unwrap().to_owned())).collect();
            prop_assert_eq!(&told, &model.events);
            prop_assert_eq!(state.store.seq(), Seq(told.len() as u64));

            let keys = state.store.keys();
            let mut selected = model.select(&selector);
            selected.retain(|entry| Some(&entry.key) > after.as_ref());
            let found = keys.select(&selector, after.as_ref().map(Key::as_str));
            prop_assert_eq!(found.map(|entry| (**entry).clone()).collect::<Vec<_>>(), selected);
            let mut segments: Vec<_> =
                model.keys.keys().filter_map(|key| key.as_str().split('/').next()).collect();
            segments.dedup();
            prop_assert_eq!(keys.segments(None).collect::<Vec<_>>(), segments);
            prop_assert_eq!(keys.bytes(), model.keys.values().map(Entry::bytes).sum::<usize>());
        }
    }
}
