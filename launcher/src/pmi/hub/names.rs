//! MPI's name service, kept in the registry so that it outlives a leader.
//!
//! A name is the key `mpi/NAME`, which ends with the run that published it. Its value records
//! which calls published and took it, so that a repeated call finds its own work.

use std::time::Duration;

use forte_registry::{
    Condition, Error, Json, Key, LeaseId, Operation, Rejection, RequestId, Seq, Tokens, Txn, Write,
    limits,
};
use forte_statemachine::Span;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use super::Caller;
use crate::pmi::message::{Failure, Listing, Published, Publisher};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b':');

/// A name's value in the registry.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    value: Published,
    by: Publisher,
    call: Uuid,
    /// The first lookup takes it.
    #[serde(default)]
    once: bool,
    #[serde(default)]
    taken_by: Option<Uuid>,
}

/// A name as it stands.
struct Slot {
    key: Key,
    revision: Seq,
    lease: Option<LeaseId>,
    record: Option<Record>,
}

impl Slot {
    /// The record, unless some call other than this one has taken it.
    fn available_to(&self, call: Uuid) -> Option<&Record> {
        self.record.as_ref().filter(|record| record.taken_by.is_none_or(|taker| taker == call))
    }

    fn put(&self, record: &Record, lease: Option<LeaseId>) -> Result<Operation, Failure> {
        let value = Json::of(record).or(Err(Failure::Invalid))?;
        Ok(Operation::Put { key: self.key.clone(), value, tokens: Tokens::new(), lease })
    }
}

impl Caller {
    pub async fn publish(
        &self,
        by: &Publisher,
        names: &[(String, Published)],
        once: bool,
    ) -> Result<(), Failure> {
        let lease = self.lease(by).await?;
        for (name, value) in names {
            let record = Record {
                value: value.clone(),
                by: by.clone(),
                call: self.id,
                once,
                taken_by: None,
            };
            let publish = |slot: &Slot| match &slot.record {
                Some(old) if old.call == self.id => Ok(Some((None, ()))),
                // Several clients may queue at one port.
                Some(old) if old.taken_by.is_none() && old.once && once => Ok(None),
                Some(old) if old.taken_by.is_none() => Err(Failure::Duplicate),
                _ => Ok(Some((Some(slot.put(&record, Some(lease))?), ()))),
            };
            self.update(name, None, publish).await?;
        }
        Ok(())
    }

    pub async fn lookup(&self, names: &[String], patience: Span) -> Result<Vec<Listing>, Failure> {
        let deadline = Instant::now() + Duration::from_millis(patience.as_millis());
        let mut found = Vec::new();
        for name in names {
            let look = |slot: &Slot| match slot.available_to(self.id) {
                Some(record) if record.once && record.taken_by.is_none() => {
                    let taken = Record { taken_by: Some(self.id), ..record.clone() };
                    Ok(Some((Some(slot.put(&taken, slot.lease)?), taken)))
                }
                Some(record) => Ok(Some((None, record.clone()))),
                None if patience == Span::ZERO => Err(Failure::NotFound),
                None => Ok(None),
            };
            let Record { value, by, .. } = self.update(name, Some(deadline), look).await?;
            found.push(Listing { name: name.clone(), value, by });
        }
        Ok(found)
    }

    pub async fn unpublish(&self, names: &[String]) -> Result<(), Failure> {
        for name in names {
            let withdraw = |slot: &Slot| match slot.available_to(self.id) {
                Some(record) => {
                    let taken = Record { taken_by: Some(self.id), ..record.clone() };
                    Ok(Some((Some(slot.put(&taken, slot.lease)?), ())))
                }
                None => Err(Failure::NotFound),
            };
            self.update(name, None, withdraw).await?;
        }
        Ok(())
    }

    /// A lease that ends with the caller's run. Its request id makes calls share one.
    async fn lease(&self, by: &Publisher) -> Result<LeaseId, Failure> {
        let request = Uuid::new_v5(&Uuid::nil(), by.namespace.as_bytes());
        let ttl_ms = limits::LEASE_TTL.as_millis() as u64;
        let grant = Write::GrantLease { ttl_ms, segment: Some(self.run.segment()) };
        Ok(LeaseId(self.write(RequestId::keyed(request), grant).await?.0))
    }

    /// Asks `decide` about a name, again after each change, until it has a result. What it wants
    /// written with that result is written only if the name has not changed meanwhile.
    async fn update<R>(
        &self,
        name: &str,
        deadline: Option<Instant>,
        decide: impl Fn(&Slot) -> Result<Option<(Option<Operation>, R)>, Failure>,
    ) -> Result<R, Failure> {
        let registry = self.runtime.registry();
        let key = format!("mpi/{}", utf8_percent_encode(name, ESCAPED));
        let key: Key = key.parse().or(Err(Failure::Invalid))?;
        let mut changes = registry.changes();
        registry.barrier().await?;
        loop {
            changes.mark_unchanged();
            let entry = registry.store(|store| store.keys().get(key.as_str()).cloned());
            let slot = Slot {
                key: key.clone(),
                revision: entry.as_ref().map(|entry| entry.revision).unwrap_or_default(),
                lease: entry.as_ref().and_then(|entry| entry.lease),
                record: entry.and_then(|entry| serde_json::from_str(entry.value.as_str()).ok()),
            };
            match decide(&slot)? {
                Some((None, result)) => return Ok(result),
                Some((Some(operation), result)) => {
                    let unchanged =
                        Condition { key: slot.key, revision: Some(slot.revision), value: None };
                    let txn = Txn { conditions: vec![unchanged], operations: vec![operation] };
                    match self.write(RequestId::once(), Write::Txn(txn)).await {
                        Err(Error::Rejected(Rejection::ConditionFailed { .. })) => {}
                        written => return Ok(written.map(|_| result)?),
                    }
                }
                None => {
                    let changed = match deadline {
                        Some(deadline) => timeout_at(deadline, changes.changed())
                            .await
                            .or(Err(Failure::TimedOut))?,
                        None => changes.changed().await,
                    };
                    changed.or(Err(Failure::Unavailable))?;
                }
            }
        }
    }

    /// Writes as the caller's run, so that nothing is written once that has ended.
    async fn write(&self, request: RequestId, write: Write) -> Result<Seq, Error> {
        let caller = forte_registry::Caller { job: self.run.job.0, attempt: self.run.attempt.0 };
        Ok(self.runtime.registry().write(request, Some(caller), write).await?.revision)
    }
}
