//! Transactions: conditions, and then operations that take effect together or not at all.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Store,
    names::{check_confined, check_tokens},
};
use crate::{
    Entry, Invalid, Json, Key, LeaseId, Rejection, Selector, Seq, Tokens, ValueFilter, Version,
    Written, limits,
};

/// Operations that are applied in order and as one, if every condition holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Txn {
    /// What must be true beforehand.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// What to do.
    pub operations: Vec<Operation>,
}

/// A test of one key. Every part that is given must hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    /// The key.
    pub key: Key,
    /// Its revision, where 0 means that it is absent. Without this, the key must exist.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<Seq>,
    /// A test of its value.
    #[serde(default, rename = "where", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, example = "/state=ready")]
    pub value: Option<ValueFilter>,
}

/// One change to the keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Operation {
    /// Replaces a key's value, tokens and lease.
    Put {
        /// The key.
        key: Key,
        /// Its value.
        value: Json,
        /// Its labels.
        #[serde(default, skip_serializing_if = "Tokens::is_empty")]
        #[schema(value_type = Vec<String>)]
        tokens: Tokens,
        /// The lease with which it ends.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        lease: Option<LeaseId>,
    },
    /// Adds to a counter, which starts from 0 and keeps its tokens and lease.
    Increment {
        /// The counter.
        key: Key,
        /// What to add; negative to decrement.
        by: i64,
    },
    /// Removes a key, if it exists.
    Delete {
        /// The key.
        key: Key,
    },
    /// Removes every selected key. The prefix must lie within one segment.
    DeleteMatching(Selector),
}

impl Operation {
    /// A put with no tokens and no lease.
    pub fn put(key: Key, value: Json) -> Self {
        Self::Put { key, value, tokens: Tokens::new(), lease: None }
    }
}

impl From<Operation> for Txn {
    fn from(operation: Operation) -> Self {
        Self { conditions: Vec::new(), operations: vec![operation] }
    }
}

impl Txn {
    /// Every key and prefix that it tests or changes.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let changed = self.operations.iter().map(|operation| match operation {
            Operation::Put { key, .. }
            | Operation::Increment { key, .. }
            | Operation::Delete { key } => key.as_str(),
            Operation::DeleteMatching(selector) => &selector.prefix,
        });
        self.conditions.iter().map(|condition| condition.key.as_str()).chain(changed)
    }

    /// Checks names and sizes, given how many bytes are stored already.
    pub(super) fn check(&self, stored: usize) -> Result<(), Invalid> {
        let steps = self.conditions.len() + self.operations.len();
        Invalid::at_most(limits::STEPS, "conditions and operations", steps)?;
        for Condition { key, value, .. } in &self.conditions {
            key.check()?;
            value.as_ref().map_or(Ok(()), ValueFilter::check)?;
        }
        // Each of these scans its whole prefix while every server's fold waits.
        let scans = self.operations.iter().filter(
            |operation| matches!(operation, Operation::DeleteMatching(it) if it.is_filtered()),
        );
        Invalid::at_most(1, "deletions by tokens or value in a transaction", scans.count())?;
        let mut added = 0;
        for operation in &self.operations {
            match operation {
                Operation::Put { key, value, tokens, .. } => {
                    key.check()?;
                    check_tokens(tokens)?;
                    let bytes = value.as_str().len();
                    Invalid::at_most(limits::VALUE_BYTES, "bytes in a value", bytes)?;
                    added += bytes;
                }
                Operation::Increment { key, .. } => {
                    key.check()?;
                    added += size_of::<i64>();
                }
                Operation::Delete { key } => key.check()?,
                Operation::DeleteMatching(selector) => {
                    check_confined(&selector.prefix)?;
                    selector.check()?;
                }
            }
        }
        Invalid::at_most(limits::TRANSACTION_BYTES, "bytes of values in a transaction", added)?;
        match added {
            // A full registry must still let its users make room.
            0 => Ok(()),
            _ => Invalid::at_most(limits::STORED_BYTES, "bytes of keys in all", stored + added),
        }
    }
}

impl Store {
    pub(super) fn transact(&mut self, txn: Txn) -> Result<Written, Rejection> {
        txn.conditions.into_iter().try_for_each(|condition| self.require(condition))?;
        // An operation fails before it changes anything, so a lone one needs no way back, and
        // spares the copying that a checkpoint would cause.
        let checkpoint =
            (txn.operations.len() > 1).then(|| (self.keys.clone(), self.journal.position));
        let mut written = Written::default();
        let outcome = txn.operations.into_iter().try_for_each(|op| self.operate(op, &mut written));
        if let (Err(_), Some((keys, position))) = (&outcome, checkpoint) {
            self.keys = keys;
            self.journal.rewind(position);
        }
        outcome.map(|()| Written { revision: self.seq(), ..written })
    }

    fn require(&self, condition: Condition) -> Result<(), Rejection> {
        let entry = self.keys.get(condition.key.as_str());
        let revision = entry.map(|entry| entry.revision).unwrap_or_default();
        let value_passes = |filter: ValueFilter| {
            entry.is_some_and(|entry| filter.under(self.version()).admits(&entry.value))
        };
        if condition.revision.map_or(entry.is_some(), |expected| expected == revision)
            && condition.value.is_none_or(value_passes)
        {
            return Ok(());
        }
        Err(Rejection::ConditionFailed { key: condition.key, revision })
    }

    fn operate(&mut self, operation: Operation, written: &mut Written) -> Result<(), Rejection> {
        match operation {
            Operation::Put { key, value, tokens, lease } => {
                if let Some(id) = lease.filter(|id| self.leases.get(*id).is_none()) {
                    return Err(Rejection::UnknownLease(id));
                }
                self.put(key, value, tokens, lease);
            }
            Operation::Increment { key, by } => written.counters.push(self.increment(key, by)?),
            Operation::Delete { key } => {
                written.removed = self.delete(&key);
                written.deleted += u64::from(written.removed.is_some());
            }
            Operation::DeleteMatching(mut selector) => {
                selector.value = selector.value.map(|filter| filter.under(self.version()));
                written.deleted += self.delete_matching(&selector);
            }
        }
        Ok(())
    }

    fn put(&mut self, key: Key, value: Json, tokens: Tokens, lease: Option<LeaseId>) {
        #[derive(Serialize)]
        struct Put<'a> {
            #[serde(flatten)]
            entry: &'a Entry,
            /// The revision that it replaces, by which a watch knows whether the key used to match.
            #[serde(skip_serializing_if = "Option::is_none")]
            previous: Option<Seq>,
        }

        let entry = Arc::new(Entry { key, value, revision: self.seq().next(), tokens, lease });
        self.triggers.touch(&entry.key, &self.keys);
        let replaced = self.keys.insert(entry.clone());
        let previous = replaced.filter(|_| self.version() >= Version::V2).map(|old| old.revision);
        self.announce("key.put", entry.key.as_str(), &Put { entry: &entry, previous });
    }

    fn increment(&mut self, key: Key, by: i64) -> Result<i64, Rejection> {
        let (count, tokens, lease) = match self.keys.get(key.as_str()) {
            Some(entry) => (entry.value.as_i64(), entry.tokens.clone(), entry.lease),
            None => (Some(0), Tokens::new(), None),
        };
        let count = count.ok_or_else(|| Rejection::NotACounter(key.clone()))?;
        let sum = count.checked_add(by).ok_or_else(|| Rejection::Overflow(key.clone()))?;
        self.put(key, sum.into(), tokens, lease);
        Ok(sum)
    }

    pub(super) fn delete(&mut self, key: &Key) -> Option<Arc<Entry>> {
        #[derive(Serialize)]
        struct Deleted<'a> {
            key: &'a Key,
            #[serde(skip_serializing_if = "Tokens::is_empty")]
            tokens: &'a Tokens,
        }

        self.triggers.touch(key, &self.keys);
        let entry = self.keys.remove(key)?;
        self.announce("key.deleted", key.as_str(), &Deleted { key, tokens: &entry.tokens });
        Some(entry)
    }

    pub(super) fn delete_matching(&mut self, selector: &Selector) -> u64 {
        let keys: Vec<_> =
            self.keys.select(selector, None).map(|entry| entry.key.clone()).collect();
        keys.iter().filter_map(|key| self.delete(key)).count() as u64
    }
}
