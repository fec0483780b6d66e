//! The registry's own state: keys, leases and triggers, as a pure fold of [`Write`]s.
//!
//! A rejected write changes nothing and emits nothing.

mod json;
mod keys;
mod leases;
mod names;
mod selector;
mod triggers;
mod txn;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    json::Json,
    keys::{Entry, Keys},
    leases::{Lease, LeaseId, Leases},
    names::{Key, Tokens},
    selector::{Selector, TokenMode, ValueFilter},
    triggers::{Firing, Trigger, TriggerSpec, Triggers, When},
    txn::{Condition, Operation, Txn},
};
use crate::{Header, Invalid, Rejection, Seq, Version, event::Journal, limits};

/// A change to keys, leases or triggers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Write {
    /// Changes keys.
    Txn(Txn),
    /// Starts a lease, whose id is the reply's revision.
    GrantLease {
        /// How long it lasts from each renewal.
        ttl_ms: u64,
        /// The segment with which it ends at the latest.
        segment: Option<String>,
    },
    /// Starts a lease's time afresh.
    RenewLease(LeaseId),
    /// Ends a lease, and removes its keys.
    RevokeLease(LeaseId),
    /// Defines a trigger, or joins one that is defined alike.
    DefineTrigger(TriggerSpec),
    /// Removes a trigger.
    DeleteTrigger(String),
}

/// What a write did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Written {
    /// The `seq` of its last change, or the latest `seq` if it made none.
    pub revision: Seq,
    /// The value after each increment, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub counters: Vec<i64>,
    /// How many keys it removed.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub deleted: u64,
    /// What its last [`Operation::Delete`] removed. Retries forget this before the rest.
    #[serde(skip)]
    pub removed: Option<Arc<Entry>>,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// Keys, leases and triggers at one point in the sequence. Cheap to clone.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Store {
    pub(crate) journal: Journal,
    keys: Keys,
    leases: Leases,
    triggers: Triggers,
}

impl Store {
    /// The last event that this state reflects.
    pub fn seq(&self) -> Seq {
        self.journal.position.seq
    }

    /// The cluster version, whose rules the fold follows.
    pub fn version(&self) -> Version {
        self.journal.version.unwrap_or(Version::NEWEST)
    }

    /// The keys.
    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    /// The leases.
    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    /// The triggers.
    pub fn triggers(&self) -> &Triggers {
        &self.triggers
    }

    /// Refuses a write that is malformed or past a limit, before it is logged.
    pub(crate) fn check(&self, write: &Write) -> Result<(), Invalid> {
        match write {
            Write::Txn(txn) => txn.check(self.keys.bytes()),
            Write::GrantLease { ttl_ms, .. } => {
                if !(1..=limits::LEASE_TTL.as_millis()).contains(&u128::from(*ttl_ms)) {
                    let advice = "give between a millisecond and a year";
                    return Err(Invalid::malformed("time to live", &format!("{ttl_ms}ms"), advice));
                }
                Invalid::at_most(limits::LEASES, "leases", self.leases.count() + 1)
            }
            Write::DefineTrigger(spec) => {
                spec.check()?;
                let added = usize::from(self.triggers.get(&spec.name).is_none());
                Invalid::at_most(limits::TRIGGERS, "triggers", self.triggers.count() + added)
            }
            Write::DeleteTrigger(name) => names::check_path("trigger name", name),
            Write::RenewLease(_) | Write::RevokeLease(_) => Ok(()),
        }
    }

    /// Moves the clock on, never back, and ends the leases that are due.
    pub(crate) fn advance(&mut self, time: u64) {
        if time > self.journal.position.time {
            self.triggers.rest(time - self.journal.position.time);
            self.journal.position.time = time;
            self.expire_leases();
            self.judge_touched();
        }
    }

    pub(crate) fn apply(
        &mut self,
        write: Write,
        has_opened: &dyn Fn(u64, &str) -> bool,
    ) -> Result<Written, Rejection> {
        let written = self.change(write, has_opened);
        self.judge_touched();
        written
    }

    fn change(
        &mut self,
        write: Write,
        has_opened: &dyn Fn(u64, &str) -> bool,
    ) -> Result<Written, Rejection> {
        let mut deleted = 0;
        match write {
            Write::Txn(txn) => return self.transact(txn),
            Write::GrantLease { ttl_ms, segment } => self.grant_lease(ttl_ms, segment),
            Write::RenewLease(id) => self.renew_lease(id)?,
            Write::RevokeLease(id) => deleted = self.revoke_lease(id)?,
            Write::DefineTrigger(spec) => self.define_trigger(spec, has_opened)?,
            Write::DeleteTrigger(name) => self.delete_trigger(&name)?,
        }
        Ok(Written { revision: self.seq(), deleted, ..Written::default() })
    }

    pub(crate) fn drop_segment(&mut self, segment: &str) {
        let selector = Selector::prefix(format!("{segment}/"));
        self.delete_triggers_under(&selector.prefix);
        self.revoke_leases_of(segment);
        self.delete_matching(&selector);
        self.judge_touched();
    }

    /// Emits one of the registry's own events.
    fn announce(&mut self, kind: &str, name: &str, body: &impl Serialize) {
        #[derive(Serialize)]
        struct Typed<'a, T> {
            r#type: &'a str,
            #[serde(flatten)]
            body: T,
        }

        let header = Header { kind, name: Some(name), ..Header::default() };
        self.journal.emit(header, &Typed { r#type: kind, body });
    }
}
