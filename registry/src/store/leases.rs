//! Leases: keys that go when their holder stops renewing.
//!
//! A deadline is a point in the log's own time, so no election or restart can postpone it.

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Store;
use crate::{Key, Rejection, number::number};

number! {
    /// A lease's number: the `seq` of the event that granted it.
    LeaseId
}

/// A promise to keep some keys until a deadline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    /// Its number.
    pub id: LeaseId,
    /// How long it lasts from each renewal, in milliseconds.
    pub ttl_ms: u64,
    /// When it ends unless renewed, in milliseconds since the epoch.
    pub expires_ms: u64,
    /// The segment with which it ends at the latest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub segment: Option<String>,
}

/// The live leases.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Leases {
    by_id: OrdMap<LeaseId, Lease>,
    by_deadline: OrdSet<(u64, LeaseId)>,
    by_segment: OrdSet<(String, LeaseId)>,
}

impl Leases {
    /// One lease.
    pub fn get(&self, id: LeaseId) -> Option<&Lease> {
        self.by_id.get(&id)
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub(crate) fn next_deadline(&self) -> Option<u64> {
        self.by_deadline.get_min().map(|(deadline, _)| *deadline)
    }

    fn insert(&mut self, lease: Lease) {
        self.by_deadline.insert((lease.expires_ms, lease.id));
        self.by_segment.extend(lease.segment.clone().map(|segment| (segment, lease.id)));
        self.by_id.insert(lease.id, lease);
    }

    fn remove(&mut self, id: LeaseId) -> Result<Lease, Rejection> {
        let lease = self.by_id.remove(&id).ok_or(Rejection::UnknownLease(id))?;
        self.by_deadline.remove(&(lease.expires_ms, id));
        if let Some(segment) = lease.segment.clone() {
            self.by_segment.remove(&(segment, id));
        }
        Ok(lease)
    }
}

impl Store {
    pub(super) fn grant_lease(&mut self, ttl_ms: u64, segment: Option<String>) {
        let id = LeaseId(self.seq().next().0);
        let lease = Lease { id, ttl_ms, expires_ms: self.deadline(ttl_ms), segment };
        self.announce_lease("lease.granted", &lease);
        self.leases.insert(lease);
    }

    pub(super) fn renew_lease(&mut self, id: LeaseId) -> Result<(), Rejection> {
        let lease = self.leases.remove(id)?;
        self.leases.insert(Lease { expires_ms: self.deadline(lease.ttl_ms), ..lease });
        Ok(())
    }

    pub(super) fn revoke_lease(&mut self, id: LeaseId) -> Result<u64, Rejection> {
        self.end_lease(id, "lease.revoked")
    }

    pub(super) fn revoke_leases_of(&mut self, segment: &str) {
        let of_segment = (segment.to_owned(), LeaseId(0))..=(segment.to_owned(), LeaseId(u64::MAX));
        let ids: Vec<_> = self.leases.by_segment.range(of_segment).map(|(_, id)| *id).collect();
        for id in ids {
            let _ = self.revoke_lease(id);
        }
    }

    pub(super) fn expire_leases(&mut self) {
        while let Some(&(deadline, id)) = self.leases.by_deadline.get_min()
            && deadline <= self.journal.position.time
            && self.end_lease(id, "lease.expired").is_ok()
        {}
    }

    /// Returns how many keys went with it.
    fn end_lease(&mut self, id: LeaseId, kind: &str) -> Result<u64, Rejection> {
        let lease = self.leases.remove(id)?;
        self.announce_lease(kind, &lease);
        let keys: Vec<Key> = self.keys.leased(id).cloned().collect();
        Ok(keys.iter().filter_map(|key| self.delete(key)).count() as u64)
    }

    fn deadline(&self, ttl_ms: u64) -> u64 {
        self.journal.position.time.saturating_add(ttl_ms)
    }

    /// The event's name lies in the lease's segment, so that it is as private as the keys there.
    fn announce_lease(&mut self, kind: &str, lease: &Lease) {
        let name = match &lease.segment {
            Some(segment) => format!("{segment}/{}", lease.id),
            None => lease.id.to_string(),
        };
        self.announce(kind, &name, lease);
    }
}
