//! The keys, in order, with indexes by token and by lease.

use std::{iter, ops::Bound, sync::Arc};

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

use crate::{Json, Key, LeaseId, Selector, Seq, TokenMode, Tokens};

/// Roughly what a key costs in memory beyond its text. The fold counts with it, so it is fixed.
const OVERHEAD_BYTES: usize = 200;

/// A key and what it holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    /// The path.
    pub key: Key,
    /// The value.
    pub value: Json,
    /// The `seq` of the event that last wrote it.
    pub revision: Seq,
    /// Its labels.
    #[serde(default, skip_serializing_if = "Tokens::is_empty")]
    #[schema(value_type = Vec<String>)]
    pub tokens: Tokens,
    /// The lease with which it ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<LeaseId>,
}

impl Entry {
    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        let tokens: usize = self.tokens.iter().map(String::len).sum();
        OVERHEAD_BYTES + self.key.as_str().len() + self.value.as_str().len() + tokens
    }
}

/// All keys at one moment. Cheap to clone, so a long scan need hold no lock.
#[derive(Clone, Default)]
pub struct Keys {
    entries: OrdMap<Key, Arc<Entry>>,
    by_token: OrdSet<(Arc<str>, Key)>,
    by_lease: OrdSet<(LeaseId, Key)>,
    bytes: usize,
}

impl Keys {
    /// One key.
    pub fn get(&self, key: &str) -> Option<&Arc<Entry>> {
        self.entries.get(key)
    }

    /// The sum of [`Entry::bytes`].
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The selected keys in order, beyond `after` if it is given.
    pub fn select<'a>(
        &'a self,
        selector: &'a Selector,
        after: Option<&str>,
    ) -> impl Iterator<Item = &'a Arc<Entry>> + use<'a> {
        let start = match after {
            // The least text that sorts after it.
            Some(after) if *after >= *selector.prefix => Key::unchecked(&format!("{after}\0")),
            _ => Key::unchecked(&selector.prefix),
        };
        self.candidates(selector, start)
            .take_while(|entry| entry.key.as_str().starts_with(&selector.prefix))
            .filter(|entry| selector.admits_tokens(&entry.tokens))
            .filter(|entry| selector.admits_value(&entry.value))
    }

    /// The segments that hold keys, beyond `after` if it is given.
    pub fn segments(&self, after: Option<&str>) -> impl Iterator<Item = &str> {
        let following = |segment: Option<&str>| {
            // `0` is the character after `/`.
            let start = segment.map_or_else(String::new, |segment| format!("{segment}0"));
            let bounds = (Bound::Included(start.as_str()), Bound::Unbounded);
            let (key, _) = self.entries.range::<_, str>(bounds).next()?;
            key.as_str().split('/').next()
        };
        iter::successors(following(after), move |segment| following(Some(segment)))
    }

    /// The keys that end with a lease.
    pub fn leased(&self, lease: LeaseId) -> impl Iterator<Item = &Key> {
        let from_first = self.by_lease.range((lease, Key::unchecked(""))..);
        from_first.take_while(move |(id, _)| *id == lease).map(|(_, key)| key)
    }

    /// Entries from `start` on, among which are all that the selector's tokens admit.
    fn candidates<'a>(
        &'a self,
        selector: &'a Selector,
        start: Key,
    ) -> Box<dyn Iterator<Item = &'a Arc<Entry>> + 'a> {
        if selector.tokens.is_empty() || selector.not {
            return Box::new(self.entries.range(start..).map(|(_, entry)| entry));
        }
        let mut lists: Vec<_> =
            selector.tokens.iter().map(|token| self.labelled(token, &start).peekable()).collect();
        let needs_all = matches!(selector.mode, TokenMode::All | TokenMode::Exactly);
        // Merges the lists. Where all tokens are needed, it leaps to the furthest list's key.
        Box::new(iter::from_fn(move || {
            let heads = lists.iter_mut().map(|list| list.peek().copied());
            let key = match needs_all {
                true => heads.collect::<Option<Vec<_>>>()?.into_iter().max()?,
                false => heads.flatten().min()?,
            };
            for (list, token) in lists.iter_mut().zip(&selector.tokens) {
                if list.peek().is_some_and(|head| *head < key) {
                    *list = self.labelled(token, key).peekable();
                }
                list.next_if_eq(&key);
            }
            self.entries.get(key)
        }))
    }

    fn labelled<'a>(
        &'a self,
        token: &'a str,
        start: &Key,
    ) -> impl Iterator<Item = &'a Key> + use<'a> {
        let from_start = self.by_token.range((Arc::from(token), start.clone())..);
        from_start.take_while(move |(held, _)| **held == *token).map(|(_, key)| key)
    }

    /// Returns the entry that it replaces.
    pub(super) fn insert(&mut self, entry: Arc<Entry>) -> Option<Arc<Entry>> {
        let old = self.entries.insert(entry.key.clone(), entry.clone());
        if let Some(old) = &old {
            self.unindex(old);
        }
        self.bytes += entry.bytes();
        for token in &entry.tokens {
            self.by_token.insert((token.as_str().into(), entry.key.clone()));
        }
        if let Some(lease) = entry.lease {
            self.by_lease.insert((lease, entry.key.clone()));
        }
        old
    }

    pub(super) fn remove(&mut self, key: &Key) -> Option<Arc<Entry>> {
        self.entries.remove(key).inspect(|old| self.unindex(old))
    }

    fn unindex(&mut self, entry: &Entry) {
        self.bytes -= entry.bytes();
        for token in &entry.tokens {
            self.by_token.remove(&(token.as_str().into(), entry.key.clone()));
        }
        if let Some(lease) = entry.lease {
            self.by_lease.remove(&(lease, entry.key.clone()));
        }
    }
}

/// Only the entries are stored; the indexes follow from them.
impl Serialize for Keys {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.entries.values())
    }
}

impl<'de> Deserialize<'de> for Keys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut keys = Self::default();
        for entry in Vec::deserialize(deserializer)? {
            keys.insert(entry);
        }
        Ok(keys)
    }
}
