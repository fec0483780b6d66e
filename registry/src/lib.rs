//! A replicated log with keys, leases, triggers and subscriptions. It knows nothing of jobs.
//!
//! [`Registry`] is the way in. Each member folds the same log into the same state: the registry's
//! own [`Store`], and one [`Projection`] of the user's. Both emit [`Event`]s into one gap-free
//! sequence, which subscribers follow and history keeps.
//!
//! ```text
//! propose, write ──▶ log ──▶ fold ──▶ state ──▶ view, store
//!                              └────▶ events ──▶ subscribe, events_of, closed_jobs
//! ```
//!
//! # Contract
//!
//! - A write is acknowledged once a majority has synced it and this member has applied it.
//! - One that ends in an [`Error`] may still take effect. Repeat it, on any member, under the same
//!   [`RequestId`]: it is applied once.
//! - A read is of this member's state, and is linearizable after a [`Registry::barrier`].
//! - An event has the same [`Seq`] on every member, so a subscriber can resume on any of them. One
//!   that asks for what [`Retention`] has discarded gets an error, never a gap.
//!
//! [`raft`] holds a server's settings, membership and backups, and [`net`] the connections that
//! all of Forte's processes use. [`Registry::in_memory`] needs neither.

mod encoding;
mod error;
mod event;
mod fold;
mod handle;
mod history;
pub mod limits;
mod member;
pub mod net;
mod number;
mod projection;
pub mod raft;
mod replies;
mod request;
mod segment;
mod store;
mod subscription;
#[cfg(test)]
mod tests;
mod version;
mod window;

pub use self::{
    error::{Error, Invalid, Rejection},
    event::{Event, Header, Seq},
    handle::Registry,
    history::Retention,
    net::ServerId,
    projection::{Apply, Caller, Projection},
    raft::{Leadership, OpenError},
    request::{LogPosition, RequestId},
    segment::{Error as StorageError, disk::Staged},
    store::{
        Condition, Entry, Firing, Json, Key, Keys, Lease, LeaseId, Leases, Operation, Selector,
        Store, TokenMode, Tokens, Trigger, TriggerSpec, Triggers, Txn, ValueFilter, When, Write,
        Written,
    },
    subscription::{Filter, Subscription},
    version::Version,
};
